"""ICU messages, such as `{n, plural, one {# dog} other {# dogs}}`.

Each branch is translated as a line of its own, and so is the text around the choice, with a placeholder for it.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from t2t_jax.translate.documents.inline import TranslateSegments
from t2t_jax.translate.documents.protected import between, protected_spans
from t2t_jax.translate.segments import Result, Segment, all_shortfalls, by_rank, join_hypotheses

MAX_DEPTH = 20
_CHOICE = re.compile(r"\{\s*+[\w.]++\s*+,\s*+(?P<type>plural|selectordinal|select)\s*+,(?:\s*+offset:\s*+\d++)?")
_KEY = re.compile(r"\s*+[^\s{}]++\s*+\{")
_END = re.compile(r"\s*+\}")
_ARGUMENT = r"\{[^{}]*+\}"
_SYNTAX = re.compile(rf"''|(?P<quoted>'[{{}}#][^']*+')|{_CHOICE.pattern}|{_ARGUMENT}|[{{}}#]")
_REFERENCE = re.compile("\\{(\\d+)\ufdd0\\}")  # a placeholder that holds a noncharacter, and so is no user's
_FINAL_STOP = re.compile(r"[.?!。？！]\s*$")


class _Entry(NamedTuple):
    """Some of a message. It may hold references to earlier entries."""

    text: str
    is_prose: bool


class _MalformedError(Exception):
    """The line is no ICU message after all."""


def translate_messages(segments: Sequence[Segment], translate: TranslateSegments) -> list[Result]:
    """The result for each line. Those that are no ICU messages go to `translate` as they are."""
    messages = [None if segment.prefix else _read_message(segment.text) for segment in segments]
    lines = []
    for segment, entries in zip(segments, messages, strict=True):
        lines += [segment._replace(text=each.text) for each in entries if each.is_prose] if entries else [segment]
    found = iter(translate(lines))
    return [
        _write_message(entries, [next(found) for each in entries if each.is_prose]) if entries else next(found)
        for entries in messages
    ]


def _read_message(line: str) -> list[_Entry] | None:
    """The line's entries, of which the last is the whole."""
    if not _CHOICE.search(line) or "\ufdd0" in line:
        return None
    code = [span for span in protected_spans(line) if line[span.start] in "<`"]
    if not any(map(_CHOICE.search, between(line, code))):
        return None
    entries: list[_Entry] = []
    try:
        _read_prose(line, 0, entries, depth=0, has_number=False)
    except _MalformedError:
        return None
    return entries


def _read_prose(line: str, position: int, entries: list[_Entry], depth: int, has_number: bool) -> int:
    """Adds the entries of the line or of a branch, and returns where it ends. In a plural, `#` is the number."""
    texts = []
    while (token := _SYNTAX.search(line, position)) and token[0] not in "{}":
        texts.append(line[position : token.start()])
        position = token.end()
        if token["type"]:
            position = _read_choice(token, entries, depth + 1, has_number or token["type"] != "select")
            texts.append(_last_reference(entries))
        elif token["quoted"] or (token[0] == "#" and has_number):
            entries.append(_Entry(token[0], is_prose=False))
            texts.append(_last_reference(entries))
        else:
            texts.append("'" if token[0] == "''" else token[0])
    if (token[0] if token else "") != ("}" if depth else ""):
        raise _MalformedError
    end = token.start() if token else len(line)
    entries.append(_Entry("".join(texts) + line[position:end], is_prose=True))
    return end


def _read_choice(start: re.Match[str], entries: list[_Entry], depth: int, has_number: bool) -> int:
    line, position, texts = start.string, start.end(), [start[0]]
    while depth <= MAX_DEPTH and (key := _KEY.match(line, position)):
        position = _read_prose(line, key.end(), entries, depth, has_number) + 1
        texts += [key[0], _last_reference(entries), "}"]
    if not (end := _END.match(line, position)):
        raise _MalformedError
    entries.append(_Entry("".join([*texts, end[0]]), is_prose=False))
    return end.end()


def _last_reference(entries: Sequence[_Entry]) -> str:
    return f"{{{len(entries) - 1}\ufdd0}}"


def _write_message(entries: Sequence[_Entry], results: Sequence[Result]) -> Result:
    """`results` are those of its prose. A message gets no word alignment."""
    nbest = []
    for hypotheses in by_rank(results):
        translations = (hypothesis.text for hypothesis in hypotheses)
        texts: list[str] = []
        for entry in entries:
            text = _as_prose(next(translations), entry.text) if entry.is_prose else entry.text
            texts.append(_REFERENCE.sub(lambda reference: texts[int(reference[1])], text))  # noqa: B023
        nbest.append(join_hypotheses(hypotheses, texts[-1], []))
    return Result(nbest, all_shortfalls(results))


def _as_prose(translation: str, source: str) -> str:
    """The translation with no syntax of the model's own, and no stop after what was half a sentence."""
    arguments = {*re.findall(f"{_ARGUMENT}|#", source)}
    text = re.sub(f"{_ARGUMENT}|[{{}}#]", lambda found: found[0] if found[0] in arguments else "", translation)
    if not _FINAL_STOP.search(source):
        text = _FINAL_STOP.sub(lambda stop: stop[0][1:], text)
    return re.sub("'(?=[{#']|$)|(?<=})'", "’", text)  # There an apostrophe would start a quotation, or lengthen one.
