"""From the pieces of a document to the lines that are translated, and back.

In such a line, `<g1>…</g1>` stands for markup around words, and `<x2/>` for anything that is copied whole.
"""

import bisect
import enum
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from t2t_jax.base.errors import InputError
from t2t_jax.translate.documents.protected import NUMBERED_TAG, has_letters
from t2t_jax.translate.sentences import UNSPACED

log = logging.getLogger(__name__)

_TAG = NUMBERED_TAG.pattern
_LIKE_A_TAG = r"</?[A-Za-z][^<>]{0,200}>"
_SENTENCE_END = re.compile(r"""(?:\w{4}\.|[!?。！？])["'”’)]?$""")  # A shorter word may be "Mrs."
_CONTROLS = re.compile("[\0-\x08\n-\x1f\x85\u2028\u2029]+")


class Job(NamedTuple):
    """What an adapter gets besides its document."""

    translate: Callable[[str, int], str]  # from a segment and the number of its line
    name: str = "the document"
    source_language: str | None = None  # as a standard tag, such as pt-BR
    target_language: str | None = None

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {cause}")

    def warn(self, line: int, what: str) -> None:
        log.warning(f"line {line} {what}")


UNCHANGED = Job(lambda segment, _: segment)


class Kind(enum.Enum):
    TEXT = enum.auto()
    TRANSLATION = enum.auto()  # new text, which has no source and must be escaped
    WRAP = enum.auto()  # a line's end that counts as a space
    WORD = enum.auto()  # what is copied, but has a place in its sentence, such as code
    GAP = enum.auto()  # what ends a segment unless the sentence plainly goes on, such as <br>
    OPEN = enum.auto()
    CLOSE = enum.auto()
    WALL = enum.auto()  # what ends a segment


class Piece(NamedTuple):
    """A stretch of a document. The sources of its pieces, in order, spell it."""

    kind: Kind
    source: str
    text: str = ""  # what a reader sees of TEXT and TRANSLATION
    name: str = ""  # which an OPEN shares with its CLOSE
    label: str = ""  # by which a link of Markdown may find its target

    @property
    def is_prose(self) -> bool:
        return has_letters(self.text)


SPACE = Piece(Kind.TEXT, "", " ")  # follows a line break, to part the words beside it


def scan(
    source: str, markup: re.Pattern[str], as_piece: Callable[[re.Match[str]], Piece], unescape: Callable[[str], str]
) -> list[Piece]:
    """A piece for each match of `markup`, and text between them."""
    pieces, position = [], 0
    for match in [*markup.finditer(source), None]:
        if text := source[position : match.start() if match else None]:
            pieces.append(Piece(Kind.TEXT, text, unescape(text)))
        if match:
            pieces.append(as_piece(match))
            position = match.end()
    return pieces


def write(pieces: Sequence[Piece], escape: Callable[[str], str]) -> str:
    return "".join(escape(piece.text) if piece.kind is Kind.TRANSLATION else piece.source for piece in pieces)


def translate_pieces(pieces: Sequence[Piece], line: int, job: Job) -> list[Piece]:
    """The pieces, which start on `line`, with their prose translated. Those of a segment that is unchanged stay."""
    runs = [pieces]
    for find_cuts in (_stops, _unpaired_tags, _outer_tags):
        runs = [part for run in runs for part in _cut(run, find_cuts(run))]
    output: list[Piece] = []
    for run in runs:
        output += _translate_run(run, line, job) if any(piece.is_prose for piece in run) else run
        line += _count_lines(run)
    return output


def _count_lines(pieces: Sequence[Piece]) -> int:
    return sum(piece.source.count("\n") for piece in pieces)


def _cut(run: Sequence[Piece], cuts: set[int]) -> Iterator[Sequence[Piece]]:
    """The stretches between the pieces at `cuts`, and those pieces."""
    for _, indices in itertools.groupby(range(len(run)), cuts.__contains__):
        yield [run[index] for index in indices]


def _stops(run: Sequence[Piece]) -> set[int]:
    """The walls, and the gaps and ends of lines at which no sentence goes on."""
    goes_on = [False] * (len(run) + 1)
    for index, piece in reversed(list(enumerate(run))):
        if start := piece.text.lstrip()[:1]:
            goes_on[index] = start.islower() or start in ",.;:!?)"
        else:
            goes_on[index] = piece.kind is Kind.WORD or (piece.kind is not Kind.WALL and goes_on[index + 1])
    cuts, words = set(), ""
    for index, piece in enumerate(run):
        is_gap = piece.kind is Kind.GAP and not (words and goes_on[index])
        is_end = piece.kind is Kind.WRAP and _SENTENCE_END.search(words) and not goes_on[index]
        if piece.kind is Kind.WALL or is_gap or is_end:
            cuts.add(index)
            words = ""
        else:
            words = "code" if piece.kind is Kind.WORD else (words + piece.text.strip())[-8:]
    return cuts


def _unpaired_tags(run: Sequence[Piece]) -> set[int]:
    """They must stay where they are, since they reach beyond the run."""
    cuts: set[int] = set()
    opened: list[int] = []
    for index, piece in enumerate(run):
        if piece.kind is Kind.OPEN:
            opened.append(index)
        elif piece.kind is Kind.CLOSE and opened and run[opened[-1]].name == piece.name:
            opened.pop()
        elif piece.kind is Kind.CLOSE:
            cuts.update(opened, [index])
            opened = []
    return cuts.union(opened)


def _outer_tags(run: Sequence[Piece]) -> set[int]:
    """The tags that have no sentence around them, such as those of a row of links."""
    depths = list(itertools.accumulate((piece.kind is Kind.OPEN) - (piece.kind is Kind.CLOSE) for piece in run))
    prose = [index for index, piece in enumerate(run) if piece.is_prose]
    of_sentences = [depths[index] for index in prose]
    for before, index in itertools.pairwise(prose):
        if run[index].text.lstrip()[0].islower():
            of_sentences.append(min(depths[before:index]))
    outer = min(of_sentences, default=0)
    return {
        index
        for index, (piece, depth) in enumerate(zip(run, depths, strict=True))
        if (piece.kind is Kind.OPEN and depth <= outer) or (piece.kind is Kind.CLOSE and depth < outer)
    }


def _translate_run(run: Sequence[Piece], line: int, job: Job) -> Sequence[Piece]:
    units = _units(run)
    first, *_, last = [index for index, unit in enumerate(units) if _is_in_sentence(unit)] * 2
    before, after = (list(itertools.chain(*edge)) for edge in (units[:first], units[last + 1 :]))
    wrapped, markup, wraps = _with_tags(units[first : last + 1])
    spaced = re.sub(f"(?<={UNSPACED})\n(?={UNSPACED})", "", wrapped).replace("\n", " ")
    segment = spaced.strip()
    line += _count_lines(before)
    translation = _CONTROLS.sub(" ", job.translate(segment, line)).strip()
    if translation == segment:
        return run
    if not re.sub(_TAG, "", translation).strip() or _nesting(translation) != _nesting(segment):
        job.warn(line, "is left as it is, since its translation is empty or has lost its markup")
        return run
    margin, _, end = spaced.partition(segment)
    output = before
    for part in re.split(f"({_TAG}|\n)", margin + _wrap_like(wrapped, translation) + end):
        if part == "\n":
            output.append(next(wraps))
        elif part:
            output += markup.get(part, [Piece(Kind.TRANSLATION, "", part)])
    return output + after


def _units(run: Sequence[Piece]) -> list[Sequence[Piece]]:
    """Each piece by itself, except that a pair of tags with no prose in it is one unit."""
    prose_so_far = list(itertools.accumulate(piece.is_prose for piece in run))
    ends, opened = {}, []
    for index, piece in enumerate(run):
        if piece.kind is Kind.OPEN:
            opened.append(index)
        elif piece.kind is Kind.CLOSE and prose_so_far[start := opened.pop()] == prose_so_far[index]:
            ends[start] = index
    units, start = [], 0
    while start < len(run):
        units.append(run[start : ends.get(start, start) + 1])
        start += len(units[-1])
    return units


def _is_in_sentence(unit: Sequence[Piece]) -> bool:
    """False for what is better left off a segment's ends: space, an icon, or a heading's ¶."""
    if len(unit) > 1:
        return any(piece.kind is Kind.WORD or any(map(str.isalnum, piece.text)) for piece in unit)
    return unit[0].kind in (Kind.WORD, Kind.OPEN, Kind.CLOSE) or bool(unit[0].text.strip())


def _with_tags(units: Sequence[Sequence[Piece]]) -> tuple[str, dict[str, Sequence[Piece]], Iterator[Piece]]:
    """The units as text with a line feed for each wrap; what its tags stand for; and the wraps."""
    markup: dict[str, Sequence[Piece]] = {}
    wraps: list[Piece] = []
    parts, opened, numbers = [], [], itertools.count(1)

    def tag(spelling: str, pieces: Sequence[Piece]) -> str:
        markup[spelling] = pieces
        return spelling

    def hide(text: re.Match[str]) -> str:
        return tag(f"<x{next(numbers)}/>", [Piece(Kind.TRANSLATION, "", text[0])])

    # Text that looks like a tag could be taken for one of ours, or cross a pair of them.
    hidden = _LIKE_A_TAG if any(unit[-1].kind is Kind.OPEN for unit in units) else _TAG
    for is_text, group in itertools.groupby(units, lambda unit: unit[0].kind is Kind.TEXT):
        if is_text:
            parts.append(re.sub(hidden, hide, _CONTROLS.sub(" ", "".join(piece.text for [piece] in group))))
            continue
        for unit in group:
            kind = unit[0].kind if len(unit) == 1 else Kind.WORD
            if kind is Kind.WRAP:
                wraps += unit
                parts.append("\n")
            elif kind is Kind.OPEN:
                opened.append(next(numbers))
                parts.append(tag(f"<g{opened[-1]}>", unit))
            else:
                parts.append(tag(f"</g{opened.pop()}>" if kind is Kind.CLOSE else f"<x{next(numbers)}/>", unit))
    return "".join(parts), markup, iter(wraps)


def _nesting(segment: str) -> list[tuple[str, str]]:
    """Each tag with the pair that it is in or that it closes, in no particular order."""
    found, opened = [], [""]
    for tag in re.findall(_TAG, segment):
        found.append((tag, opened[-1]))
        if tag.startswith("<g"):
            opened.append(tag)
        elif tag.startswith("</") and len(opened) > 1:
            opened.pop()
    return sorted(found)


def _wrap_like(source: str, translation: str) -> str:
    """Breaks the translation into as many lines as the source, in about its proportions, if it has enough words.

    Every new line starts with a letter, which is markup in no format.
    """
    spaces = [space.start() for space in re.finditer(r"(?<! ) (?=[^\W\d_])", translation)]
    goals = [end.start() * len(translation) / len(source) for end in re.finditer("\n", source)][: len(spaces)]
    halfway = [(left + right) / 2 for left, right in itertools.pairwise(spaces)]
    characters, chosen = list(translation), -1
    for done, goal in enumerate(goals):
        nearest, last_possible = bisect.bisect(halfway, goal), len(spaces) - len(goals) + done
        chosen = min(max(nearest, chosen + 1), last_possible)
        characters[spaces[chosen]] = "\n"
    return "".join(characters)
