"""Spans: the parts of a text that a translation must keep byte for byte. `protecting` finds them."""

import bisect
import enum
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from t2t_jax.text.sentences import QUOTE, UNSPACED_LETTERS

LETTER = rf"[^\W{UNSPACED_LETTERS}]"  # or a digit, of a script that puts spaces between its words
ANY_NUMBER = "#"  # for a span that holds a number whose value is unknown
OBJECT = "\ufffc"  # Unicode's character for something that is not text
_QUOTE_OR_BRACKET = re.compile(rf"{QUOTE}|[()]")
STOPS = ".,;:!?)”"  # punctuation that follows a word without a space
is_letter = re.compile(f"(?!_){LETTER}").match  # of a text's first character


class SpanKind(enum.Enum):
    """What a span is to the sentence around it."""

    WORD = enum.auto()  # It acts as a word, as a link or `{name}` does.
    ORDERED = enum.auto()  # It acts as a word, and must keep its order among others, as `%s` must.
    POINT = enum.auto()  # It lies between words, as `<br>` or an emoji does.
    SUFFIX = enum.auto()  # It is attached to the word before it, as a footnote's mark is.
    OPENING = enum.auto()
    CLOSING = enum.auto()
    BORDER = enum.auto()  # No sentence goes across `<td>` or `</p>`.

    @property
    def is_word(self) -> bool:
        return self in (SpanKind.WORD, SpanKind.ORDERED)

    @property
    def is_tag(self) -> bool:
        return self in (SpanKind.OPENING, SpanKind.CLOSING)


class Span(NamedTuple):
    """A protected part of a text."""

    start: int
    end: int
    kind: SpanKind
    number: str = ""  # If it holds a number: one to show the model in its place, or `ANY_NUMBER`.


class Markup(NamedTuple):
    """A span that a document's parser has found. In the text, one `OBJECT` holds its place."""

    kind: SpanKind
    key: int  # by which its document knows it
    number: str = ""  # as in `Span`


class Passage(NamedTuple):
    """Some of a document's prose, or its translation."""

    text: str
    markup: tuple[Markup, ...] = ()  # for each `OBJECT` in the text

    def markup_by_offset(self) -> dict[int, Markup]:
        return dict(zip((found.start() for found in re.finditer(OBJECT, self.text)), self.markup, strict=False))

    def expand(self, contents: Mapping[int, "Passage"]) -> "Passage":
        """The passage with each piece of markup replaced by the passage that `contents` has for its key."""
        first, *texts = self.text.split(OBJECT, len(self.markup))
        inner = [contents[each.key] for each in self.markup]
        text = first + "".join(content.text + after for content, after in zip(inner, texts, strict=True))
        return Passage(text, tuple(each for content in inner for each in content.markup))


def between(text: str, spans: Sequence[Span]) -> list[str]:
    """The text before each span, and the text after the last."""
    starts, ends = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(text)]
    return [text[start:end] for start, end in zip(starts, ends, strict=True)]


def spans_within(spans: Sequence[Span], start: int, end: int) -> Sequence[Span]:
    """Those that start in this range."""
    first, last = (bisect.bisect_left(spans, place, key=lambda span: span.start) for place in (start, end))
    return spans[first:last]


def outside(matches: Iterable[Any], spans: Sequence[Span]) -> Iterator[Any]:
    """Those of a pattern's matches that overlap no span."""
    for match in matches:
        following = bisect.bisect_right(spans, match.start(), key=lambda span: span.end)
        if following == len(spans) or spans[following].start >= match.end():
            yield match


class Enclosures(NamedTuple):
    """A sentence's quotation marks and brackets."""

    pairs: list[tuple[int, int]]  # the offsets of the two marks
    strays: list[Span]  # those that have no partner in it


def quotes_and_brackets(text: str, start: int, end: int, spans: Sequence[Span]) -> Enclosures:
    """Those in this range of the text, outside its spans."""
    pairs, strays = [], []
    opened: list[int] = []
    for mark in outside(_QUOTE_OR_BRACKET.finditer(text, start, end), spans):
        before, after = text[max(start, mark.start() - 1) : mark.start()], text[mark.end() : min(end, mark.end() + 1)]
        if mark[0] in "(「『„" or (before in " ([" and (after.strip(" ,.") or mark[0] == "«")):
            opened.append(mark.start())
        elif opened and (text[opened[-1]] == "(") == (mark[0] == ")"):
            pairs.append((opened.pop(), mark.start()))
        else:
            strays.append(mark.start())
    return Enclosures(pairs, [Span(at, at + 1, SpanKind.POINT) for at in strays + opened])


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def partners(spans: Sequence[Span]) -> dict[Span, Span]:
    """For each end of a pair that has no border inside, the other end."""
    found: dict[Span, Span] = {}
    openings: list[Span] = []
    for span in spans:
        if span.kind is SpanKind.OPENING:
            openings.append(span)
        elif span.kind is SpanKind.CLOSING and openings:
            opening = openings.pop()
            found |= {opening: span, span: opening}
        elif span.kind is SpanKind.BORDER:
            openings.clear()
    return found


class Plain(NamedTuple):
    """A text as it reads, without its spans."""

    text: str
    origins: Sequence[int]  # where each character comes from in the whole text


def without_spans(text: str, spans: Sequence[Span], word: str) -> Plain:
    """The text with `word` for each span that stands for one, a line break for each border, and nothing for others."""
    if not spans:
        return Plain(text, range(len(text)))
    characters: list[str] = []
    origins: list[int] = []

    def add(more: str, their_origins: Sequence[int], is_apart: bool) -> None:
        if is_apart and more[0] in STOPS and characters[-1:] == [" "]:  # "a dog 😀." reads "a dog."
            del characters[-1], origins[-1]
        elif is_apart and is_letter(more) and characters and (is_letter(characters[-1]) or characters[-1] in STOPS):
            characters.append(" ")
            origins.append(their_origins[0])
        characters.extend(more)
        origins.extend(their_origins)

    position, is_apart, previous = 0, False, None
    for span in [*spans, Span(len(text), len(text), SpanKind.POINT)]:
        if position < span.start:
            add(text[position : span.start], range(position, span.start), is_apart)
            is_apart, previous = False, None
        if span.kind.is_word or span.kind is SpanKind.BORDER:
            shown = word if span.kind.is_word else "\n"
            add(shown, [span.start] * len(shown), is_apart)
            is_apart = False
        elif span.kind in (SpanKind.POINT, SpanKind.SUFFIX) or (previous, span.kind) == (
            SpanKind.CLOSING,
            SpanKind.OPENING,
        ):
            is_apart = True
        position, previous = span.end, span.kind
    return Plain("".join(characters), origins)
