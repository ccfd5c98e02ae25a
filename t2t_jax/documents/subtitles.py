"""SubRip and WebVTT. Only the text of cues changes.

The libraries for them write a file anew, and take a damaged cue for text or drop it, so the cues are found here.
"""

import html
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from t2t_jax.documents.pieces import SPACE, Job, Piece, PieceKind, scan, translate_pieces, write

MAX_CUES = 5  # that one sentence is taken to run over
MAX_PAUSE = 2  # seconds between two of them

_SRT_TIME = r"\d+:\d\d?:\d\d?(?:[,.:]\d+)?"
_SRT_CUE_START = re.compile(rf"^((?: *\d+[ \t]*\n+)? *{_SRT_TIME} *--> *{_SRT_TIME}(?!\S).*)", re.MULTILINE)
_DAMAGED_SRT_CUE = re.compile(
    r"^(?:[ \t]*\n *\d+[ \t]*$| *\d+:\d(?:.{0,40}->|[\d:,.]*[,.]\d+\W+\d+:\d\d))", re.MULTILINE
)
_VTT_TIME = r"(?:\d+:)?\d\d?:\d\d?\.\d+"
_VTT_TIMING = re.compile(rf"[ \t]*{_VTT_TIME}[ \t]*-->[ \t]*{_VTT_TIME}(?!\S).*")
_VTT_TIME_TAG = re.compile(f"<{_VTT_TIME}>")
_VTT_HEADER = re.compile(r"\s*WEBVTT(?!\S)")
_VTT_OTHER_BLOCK = re.compile(r"\s*(?:(?:WEBVTT|NOTE|STYLE|REGION)(?!\S)|\Z)")

_SRT_TAG = r"</?(?i:[ibus]|font|br)\b[^<>\n]*>"
_VTT_TAG = r"<(?!\s)[^<>\n]*>"
_OVERRIDE = r"\{(?:\\|[A-Za-z]:)[^{}\n]*\}"  # such as {\an8}
_DASH = r"[-‐–—](?!\d)[ \t]*"
_SPEAKER = rf"(?:<[^<>\n]*>)*(?:{_DASH}|>>|&gt;&gt;|[A-Z][A-Z .]{{1,30}}:)"
_SAME_STYLE_ON_EACH_LINE = re.compile(r"(<[^<>\n]+>)[^<>\n]*(</\w+>)(?:\n\1[^<>\n]*\2)+")
_READ_AS_SRT = re.compile(rf"(?={_SRT_TAG}|{_OVERRIDE}).|(?<=\d) *-(?=[- ]*> *\d)")
_STANDS_ALONE = re.compile(r"</?v\b|[♪♫]|\n[ \t]*\n")
_VOICE = re.compile(r"\s*(?:<v\b[^<>\n]*>\s*)?")
_SPACE_OR_TAG = re.compile(r"(?P<space>\s+)|<[^<>\n]*>")
_ENDS_NO_SENTENCE = re.compile(r"(?:(?P<inner>,|\b[a-zß-öø-ÿа-я]+)|\w)\s*$")
_PAIRED_TAG = re.compile(r"<(?P<closes>/?)(?P<name>[ibusc]|font|lang|ruby|rt)\b[^<>\n]*>", re.IGNORECASE)


class _Cue(NamedTuple):
    part: int  # the index of its text among the parts of the file
    line: int
    timing: str


class _Framed(NamedTuple):
    """A cue's text, and the spaces and the tags of a voice around it."""

    before: str
    text: str
    after: str


class _Syntax(NamedTuple):
    tag: str
    unescape: Callable[[str], str]
    escape: Callable[[str], str]


def translate_srt(document: str, job: Job) -> str:
    parts = _SRT_CUE_START.split(document)  # what is before the cues, and then each one's start and text
    if parts[0].strip():
        raise job.error(_first_line(parts[0]), "expected a cue: its number, and 00:00:01,000 --> 00:00:04,000")
    cues, line = [], 1
    for index, part in enumerate(parts):
        if index and index % 2 == 0:
            if damaged := _DAMAGED_SRT_CUE.search(part, 1):
                place = line + part.count("\n", 0, damaged.end())
                raise job.error(place, "this cue lacks a valid line such as 00:00:01,000 --> 00:00:04,000")
            cues.append(_Cue(index, line, parts[index - 1]))
        line += part.count("\n")
    return _translate_cues(parts, cues, job, _Syntax(_SRT_TAG, str, _escape_srt))


def translate_vtt(document: str, job: Job) -> str:
    if document.strip() and not _VTT_HEADER.match(document):
        raise job.error(1, "a WebVTT file must start with WEBVTT")
    parts: list[str] = []
    cues, line = [], 1
    for block in re.split(r"(\n\n+)", document):  # It is one cue, or several if the empty lines are missing.
        own = re.split(r"(?m)^(.*-->.*)$", block)  # what is before the cues, and then each one's times and text
        is_identifier = len(own) > 1 and "\n" not in own[0].strip()
        if not is_identifier and not _VTT_OTHER_BLOCK.match(block):
            raise job.error(line, "this cue lacks a line such as 00:01.000 --> 00:04.000, or has an empty line in it")
        for index, part in enumerate(own):
            if index % 2 and not _VTT_TIMING.fullmatch(part):
                raise job.error(line, "a line with --> must give a cue's times, as in 00:01.000 --> 00:04.000")
            if index and index % 2 == 0:
                cues.append(_Cue(len(parts), line, parts[-1]))
            parts.append(part)
            line += part.count("\n")
    return _translate_cues(parts, cues, job, _Syntax(_VTT_TAG, html.unescape, lambda text: html.escape(text, False)))


def _translate_cues(parts: list[str], cues: Sequence[_Cue], job: Job, syntax: _Syntax) -> str:
    """The cues of one sentence are translated together, and its lines are shared out among them."""
    for group in _groups(parts, cues):
        framed = [_framed(parts[cue.part]) for cue in group]
        texts = [each.text for each in framed]
        line = group[0].line + _first_line(parts[group[0].part]) - 1
        if len(group) == 1:
            shares = [_with_times_in_order(texts[0], _translate_cue(texts[0], line, job, *syntax))]
        else:  # A time belongs to its cue, wherever its word goes.
            whole = _VTT_TIME_TAG.sub("", "\n".join(texts))
            translation = _translate_cue(whole, line, job, *syntax)
            shares = texts if translation == whole else list(map(_with_times_of, texts, _share_out(translation, texts)))
        for cue, own, share in zip(group, framed, shares, strict=True):
            parts[cue.part] = own.before + share + own.after
    return "".join(parts)


def _framed(part: str) -> _Framed:
    start = _VOICE.match(part)
    before = start[0] if start else ""
    text = part[len(before) :].rstrip().removesuffix("</v>").rstrip()
    return _Framed(before, text, part[len(before) + len(text) :])


def _groups(parts: Sequence[str], cues: Sequence[_Cue]) -> Iterator[list[_Cue]]:
    group: list[_Cue] = []
    for cue, following in itertools.zip_longest(cues, cues[1:]):
        group.append(cue)
        is_near = following and _seconds(following.timing)[0] - _seconds(cue.timing)[1] <= MAX_PAUSE
        if not (
            is_near and len(group) < MAX_CUES and _goes_on(_framed(parts[cue.part]), _framed(parts[following.part]))
        ):
            yield group
            group = []


def _seconds(timing: str) -> list[float]:
    """When a cue starts and ends."""
    times = re.findall(r"(?:(\d{1,9}):)?(\d\d?):(\d\d?)(?:[,.:](\d{1,9}))?", timing)
    return [3600 * int(h or 0) + 60 * int(m) + float(f"{s}.{fraction}") for h, m, s, fraction in times]


def _goes_on(cue: _Framed, following: _Framed) -> bool:
    """Whether a sentence plainly runs from one cue into the next."""
    texts = [cue.text, following.text]
    if following.before.strip() not in ("", cue.before.strip()):  # another voice
        return False
    if any(_STANDS_ALONE.search(each) or _closed([each]) != [each] for each in texts):
        return False
    words, later = (_PAIRED_TAG.sub("", _VTT_TIME_TAG.sub("", each)).strip() for each in texts)
    end = _ENDS_NO_SENTENCE.search(words[-40:])
    starts_anew = not later[:1].isalnum() or re.match(_SPEAKER, later)
    repeats_a_line = later.partition("\n")[0] == words.rpartition("\n")[2]  # as captions that scroll do
    return bool(end and not (starts_anew or repeats_a_line) and (end["inner"] or later[0].islower()))


def _share_out(translation: str, sources: Sequence[str]) -> list[str]:
    """Each cue gets as many lines as it had. If there are too few, one line stays up through several cues."""
    lines = _closed(translation.split("\n")) if translation.count("\n") + 1 < len(sources) else translation.split("\n")
    ends = list(itertools.accumulate(source.count("\n") + 1 for source in sources))
    shares, start = [], 0
    for later, end in zip(reversed(range(len(ends))), ends, strict=True):
        stop = max(start + 1, min(round(end * len(lines) / ends[-1]), len(lines) - later))
        shares.append("\n".join(lines[min(start, len(lines) - 1) : stop]))
        start = stop
    return _closed(shares)


def _closed(texts: Sequence[str]) -> list[str]:
    """The texts, each of which closes the tags that are open at its end. The next opens them again."""
    closed: list[str] = []
    opened: list[re.Match[str]] = []
    for text in texts:
        start = "".join(tag[0] for tag in opened)
        for tag in _PAIRED_TAG.finditer(text):
            if not tag["closes"]:
                opened.append(tag)
            elif opened:
                opened.pop()
        closed.append(start + text + "".join(f"</{tag['name']}>" for tag in reversed(opened)))
    return closed


def _with_times_of(source: str, translation: str) -> str:
    """Puts each of the source's times before the word that is about as far into the translation."""
    first, *rest = _VTT_TIME_TAG.split(source)
    words_before = list(itertools.accumulate(len(_PAIRED_TAG.sub("", text).split()) for text in [first, *rest]))
    starts = [0, *(found.end() for found in _SPACE_OR_TAG.finditer(translation) if found["space"]), len(translation)]
    written, position = [], 0
    for time, count in zip(_VTT_TIME_TAG.findall(source), words_before, strict=False):
        start = starts[math.ceil(count * (len(starts) - 1) / max(1, words_before[-1]))]
        written += [translation[position:start], time]
        position = start
    return "".join([*written, translation[position:]])


def _with_times_in_order(source: str, translation: str) -> str:
    """The times inside a cue must rise, wherever their words have gone."""
    times = iter(_VTT_TIME_TAG.findall(source))
    return _VTT_TIME_TAG.sub(lambda time: next(times, time[0]), translation)


def _translate_cue(
    text: str, line: int, job: Job, tag: str, unescape: Callable[[str], str], escape: Callable[[str], str]
) -> str:
    """Each speaker's lines are translated together, and then wrapped again."""
    style = _SAME_STYLE_ON_EACH_LINE.fullmatch(text.strip())
    is_one_style = style and not re.search(f"\n{_SPEAKER}", text)
    wrap = re.escape(f"{style[2]}\n{style[1]}") if style and is_one_style else r"(?<![ \t])[ \t]*+\n"
    line_starts = rf"\n(?>(?:[ \t]*\n)+)|\n(?={_SPEAKER})|(?:^|(?<=[>}}]))(?:{_DASH}|>>|&gt;&gt;)"
    wall = rf"{line_starts}|[♪♫]|</?v\b[^<>\n]*>|{_OVERRIDE}"
    markup = re.compile(f"(?P<WALL>{wall})|(?P<WRAP>{wrap})|{tag}", re.MULTILINE)
    pieces = []
    for piece in scan(text, markup, _as_piece, unescape):
        pieces += [piece, SPACE] if piece.name == "br" else [piece]
    return write(translate_pieces(pieces, line, job), escape)


def _as_piece(match: re.Match[str]) -> Piece:
    if match.lastgroup:
        return Piece(PieceKind[match.lastgroup], match[0])
    name = re.split(r"[^a-z]", match[0].lower().lstrip("</"))[0]
    kind = PieceKind.GAP if name in ("", "br") else PieceKind.CLOSE if match[0].startswith("</") else PieceKind.OPEN
    return Piece(kind, match[0], name=name)


def _escape_srt(text: str) -> str:
    """SubRip has no escapes, so an invisible word joiner breaks up what would be read as a tag or as times."""
    return _READ_AS_SRT.sub("\\g<0>\u2060", text)


def _first_line(text: str) -> int:
    return 1 + text.count("\n", 0, len(text) - len(text.lstrip()))
