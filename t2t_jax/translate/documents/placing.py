"""Puts into a translation what its model was not shown: spans, tags, capitals and wanted terms.

The spans form a tree. From the root down, each pair of tags takes the run of words that attends most to its source
words, within its parent's run. So each span comes back once and under the same parent, whatever the model wrote.
"""

import bisect
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from t2t_jax.translate.alignment import Attention, Stretch, count_places
from t2t_jax.translate.documents.masking import OBJECT, STAND_IN, Masked
from t2t_jax.translate.documents.protected import Kind, Span, is_letter, protected_spans, spans_within
from t2t_jax.translate.glossary import Term
from t2t_jax.translate.sentences import WORD, is_unspaced
from t2t_jax.translate.spelling import upper, with_capital

BELONGS = float(os.environ.get("BELONGS", 0.4))  # A word belongs to the source words that get this share of its attention.
IS_ONLY = float(os.environ.get("IS_ONLY", 0.5))  # It may be replaced by them if they get this share.
STAND_IN_WEIGHT = 10  # in words, for or against a run
TAKEN = -1e6
MIN_STEM = 4  # letters of a wanted term that the model may give an ending


class Piece(NamedTuple):
    """Some text of the output."""

    text: str
    origin: int  # the offset in the sentence of what it comes from
    span: Span | None = None
    space_before: bool = False
    space_after: bool | None = None  # None leaves it to the next piece


@dataclasses.dataclass
class _Word:
    """A word or a punctuation mark of the translation."""

    text: str
    origin: int
    space_before: bool
    attention: np.ndarray  # for each place of the source, the share that goes to what lies before it
    is_stand_in: bool = False
    stands_for: Span | None = None
    is_term: bool = False


@dataclasses.dataclass
class _Node:
    """A lone span, or a pair with what lies inside. A pair that goes on beyond this chunk lacks that end."""

    start: int
    end: int
    lone: Span | None = None
    opening: Span | None = None
    closing: Span | None = None
    children: list["_Node"] = dataclasses.field(default_factory=list)


class _Run(NamedTuple):
    """The words that a node takes. With none, it goes between two."""

    first: int
    last: int  # one beyond
    node: _Node


class Placement:
    """The output for one chunk of a sentence, which is usually the whole of it.

    Args:
        masked: The sentence.
        offsets: The chunk's part of it.
        stretch: What the model was shown of that, and what it wrote.
        attention: Theirs. Without it, the order of the words is guessed, and `has_guessed` says if that mattered.
        forced: How many characters at the start of the translation are a prefix, which must stay as it is.
        language: The target language, if it is known.
    """

    def __init__(
        self,
        masked: Masked,
        offsets: range,
        stretch: Stretch,
        attention: Attention | None,
        forced: int,
        language: str | None,
    ) -> None:
        self._masked, self._offsets, self._stretch, self._language = masked, offsets, stretch, language
        self._spans = spans_within(masked.spans, offsets.start, offsets.stop)
        self._first_place, self._places = masked.place(offsets.start), count_places(stretch.source)
        self._pair_ends = {at for span in self._spans if _is_pair_end(span) for at in range(span.start, span.end)}
        self._has_attention, self.has_guessed = attention is not None, False
        self._prefix, self._words = self._read(attention or Attention.in_order(stretch.source, stretch.target), forced)

    def pieces(self) -> list[Piece]:
        if self._stretch.target == self._stretch.source and not (self._masked.terms or self._prefix):
            return [Piece(self._masked.sentence[self._offsets.start : self._offsets.stop].strip(), self._offsets.start)]
        self._find_stand_ins()
        self._put_in_terms()
        self._restore_capitals()
        pieces = [_as_piece(word) for word in self._prefix]
        root = self._tree()
        waiting = self._fill(_Run(0, len(self._words), root))[::-1]
        while waiting:  # No recursion, since pairs may be nested to any depth.
            item = waiting.pop()
            if isinstance(item, Piece):
                pieces.append(item)
            else:
                waiting += reversed(self._expand(item))
        return _write(pieces)

    def _read(self, attention: Attention, forced: int) -> tuple[list[_Word], list[_Word]]:
        """The words of the prefix, and the others."""
        source, target, links = self._stretch
        letters = set(self._masked.stand_ins.values())
        hidden = STAND_IN.sub(lambda found: OBJECT if found[0] in letters else found[0], target)
        for span in protected_spans(target) if letters else ():  # A placeholder of the model's own would be one too many.
            if span.start >= forced and target[span.start] in "{%$":
                hidden = hidden[: span.start] + re.sub(r"\S", OBJECT, target[span.start : span.end]) + hidden[span.end :]
        matches = list(WORD.finditer(hidden))
        ends = np.cumsum([0, *(len(match[0]) for match in matches)])
        rows = attention.before(np.stack([ends[:-1], ends[1:]], axis=1), self._places)
        if matches and not matches[-1][0].isalnum() and not source[-1:].isalnum():  # The two final stops go together.
            rows[-1] = np.arange(self._places + 1) == self._places
        source_starts = list(itertools.accumulate(map(len, source.split()), initial=self._first_place))
        linked = {target_word: source_starts[source_word] for source_word, target_word in links}
        words, number = [], 0
        for match, row in zip(matches, rows, strict=True):
            space_before = target[match.start() - 1 : match.start()].isspace()
            number += space_before
            origins = self._masked.origins
            origin = origins[min(linked.get(number, self._first_place), len(origins) - 1)]
            text = target[match.start() : match.end()]
            words.append(_Word(text, origin, space_before, row, is_stand_in=text != match[0]))
        count = sum(match.start() < forced for match in matches)
        return words[:count], words[count:]

    def _shares(self, start: int, end: int, first: int = 0, last: int | None = None) -> np.ndarray:
        """For each of these words, the share of its attention that goes to these places of the sentence."""
        self.has_guessed = not self._has_attention
        start, end = (min(max(0, place - self._first_place), self._places) for place in (start, end))
        return np.array([word.attention[end] - word.attention[start] for word in self._words[first:last]])

    def _places_of(self, part: Span | _Node) -> tuple[int, int]:
        return self._masked.place(part.start), self._masked.place(part.end)

    def _starts_here(self, place: int) -> bool:
        return 0 <= place - self._first_place < self._places

    def _find_stand_ins(self) -> None:
        """Gives each span the copy of its letter, or of several copies the one that attends to it most."""
        spans = [span for span in self._spans if span.kind.is_word]
        letters = [self._masked.stand_ins[span] for span in spans]
        for span, letter in zip(spans, letters, strict=True):
            copies = [at for at, word in enumerate(self._words) if word.text == letter and not word.stands_for]
            if len(copies) > 1 or (copies and letters.count(letter) > 1):
                copies.sort(key=self._shares(*self._places_of(span)).__getitem__)
            if copies:
                self._words[copies[-1]].stands_for = span
                self._keep_apart(copies[-1], self._masked.sentence[span.start : span.end])

    def _keep_apart(self, at: int, text: str) -> None:
        """A link that has grown, as it would in "X-Shirt", is another link."""
        word, later = self._words[at], self._words[at + 1 : at + 3]
        before = _joined(self._words[max(0, at - 2) : at]) + " " * word.space_before
        if not _holds_span(before + text, text):
            word.space_before = True
        if later and not _holds_span(text + _joined(later), text):
            later[0].space_before = True

    def _put_in_terms(self) -> None:
        """A term that the model has not written takes the place of what it wrote for the source's term."""
        terms = [term for term in self._masked.terms if self._starts_here(term.start)]
        for term in [term for term in terms if not self._mark_if_written(term)]:
            first, last = self._best_run(self._shares(term.start, term.end) - IS_ONLY + self._keeping_words())
            if os.environ.get("TERMS") == "letter" and (qs := [at for at, w in enumerate(self._words) if w.text == "Q"]):
                first, last = qs[0], qs[0] + 1
            elif first < last and self._shares(term.start, term.end, first, last).max() < float(os.environ.get("FLOOR", 0)):
                first = last
            if first == last:
                first = last = self._best_gap(term.start, term.end, range(len(self._words) + 1))
            replaced = self._words[first:last]
            text = term.wanted
            if first == 0 and not self._prefix and text.islower() and self._stretch.target[:1].isupper():
                text = with_capital(text, self._language) if self._stretch.source[:1].isupper() else text
            places = np.arange(self._places + 1) + self._first_place
            attention = np.clip((places - term.start) / (term.end - term.start), 0, 1)
            space_before = replaced[0].space_before if replaced else not is_unspaced(text[0])
            origin = self._masked.origins[term.start]
            self._words[first:last] = [_Word(text, origin, space_before, attention, is_term=True)]
            for later in self._words[first + 1 : first + 2]:
                later.space_before |= bool(is_letter(later.text) and is_letter(text[-1]))

    def _mark_if_written(self, term: Term) -> bool:
        """Whether the model has written the term itself, perhaps with an ending. It then gets the glossary's case."""
        wanted = WORD.findall(term.wanted)
        *others, final = (word.casefold() for word in wanted)
        words = self._prefix + self._words
        for first in range(len(words) - len(others)):
            found = words[first : first + len(wanted)]
            *written, written_last = (word.text.casefold() for word in found)
            is_same = written_last == final or (len(final) >= MIN_STEM and written_last.startswith(final) and len(written_last) - len(final) <= int(os.environ.get("ENDING", 2)))
            if written == others and is_same and not any(word.is_term or word.is_stand_in for word in found):
                for at, (word, text) in enumerate(zip(found, wanted, strict=True), first):
                    word.is_term = True
                    if at >= len(self._prefix) and not (at == 0 and text.islower()):
                        word.text = text + word.text[len(text) :] if len(word.text) > len(text) + 0 else text
                return True
        return False

    def _keeping_words(self) -> np.ndarray:
        """Scores that keep a run off what must not be replaced."""
        return np.array(
            [TAKEN * (word.is_term or word.is_stand_in or not word.text[0].isalnum()) for word in self._words]
        )

    def _restore_capitals(self) -> None:
        runs = [(0, len(self._words))] if self._masked.is_in_capitals else []
        for start, end in self._masked.shouts:
            if self._starts_here(start):
                runs.append(self._best_run(self._shares(start, end) - BELONGS - self._are_marks()))
        for first, last in runs:
            for word in self._words[first:last]:
                word.text = upper(word.text, self._language)

    def _are_marks(self) -> np.ndarray:
        return np.array([not word.text[0].isalnum() for word in self._words]) * 0.5

    def _tree(self) -> _Node:
        start, end = self._offsets.start, self._offsets.stop
        path = [_Node(start, end)]
        for span in self._spans:
            if span.kind is Kind.OPENING:
                path.append(_Node(span.start, end, opening=span))
                path[-2].children.append(path[-1])
            elif span.kind is not Kind.CLOSING:
                path[-1].children.append(_Node(span.start, span.end, lone=span))
            elif len(path) > 1:
                node = path.pop()
                node.end, node.closing = span.end, span
            else:  # All so far lies in a pair that began before this chunk.
                path[0].children = [_Node(start, span.end, closing=span, children=path[0].children)]
        return path[0]

    def _expand(self, run: _Run) -> list[Piece | _Run]:
        node, words = run.node, self._words[run.first : run.last]
        if node.lone and words:
            return [self._piece(node.lone)._replace(space_before=words[0].space_before)]
        if all(word.is_stand_in and not _holds(node, word.stands_for) for word in words):
            return list(self._as_in_source(node))
        opening, closing = ([self._piece(span)] if span else [] for span in (node.opening, node.closing))
        return [*opening, *self._fill(run), *closing]

    def _fill(self, run: _Run) -> list[Piece | _Run]:
        """The run's words, with its node's children among them."""
        items: list[Piece | _Run] = []
        position = run.first
        for child in [*self._share_out(run), None]:
            words = self._words[position : child.first if child else run.last]
            items += [_as_piece(word) for word in words if not word.is_stand_in]
            if child:
                items.append(child)
                position = child.last
        return items

    def _share_out(self, run: _Run) -> list[_Run]:
        """A run for each of the node's children, in the translation's order. None overlaps another."""
        children = run.node.children
        taken = np.zeros(len(self._words))
        gaps = set(range(run.first, run.last + 1))
        runs = []
        for child in sorted(children, key=self._urgency):
            first, last = self._run_for(child, run, taken)
            if first < last:
                taken[first:last] = TAKEN
                gaps -= set(range(first + 1, last))
            if not child.lone and not child.opening:
                gaps -= set(range(last))
            elif not child.lone and not child.closing:
                gaps -= set(range(first + 1, run.last + 1))
            runs.append(_Run(first, last, child))
        for index, (first, last, child) in enumerate(runs):
            if first == last and (child.lone or (child.opening and child.closing)):
                gap = self._best_gap(*self._places_of(child), sorted(gaps), self._parts_words(child))
                runs[index] = _Run(gap, gap, child)
        return sorted(runs, key=lambda each: (each.first, each.last, each.node.start))

    def _urgency(self, node: _Node) -> tuple[int, int]:
        """First the pairs that must reach an edge. Then the shortest, which have least choice."""
        start, end = self._places_of(node)
        return (2 if node.lone else 1 if node.opening and node.closing else 0), end - start

    def _run_for(self, node: _Node, parent: _Run, taken: np.ndarray) -> tuple[int, int]:
        first, last = parent.first, parent.last
        words, (start, end) = self._words[first:last], self._places_of(node)
        if node.lone:
            for at, word in enumerate(words, first):
                if word.stands_for == node.lone and not taken[at]:
                    return at, at + 1
            if start == end or any(word.stands_for == node.lone for word in self._words):
                return first, first
            scores = self._shares(start, end) - IS_ONLY + self._keeping_words() + taken  # for what it was garbled to
            best = self._best_run(scores[first:last])
            return (first + best[0], first + best[1]) if scores[first:last][slice(*best)].sum() > 0 else (first, first)
        if start == end:
            return (first, first) if node.closing else (last, last)
        if (start, end) == self._places_of(parent.node):
            return first, last
        scores = self._shares(start, end, first, last) - BELONGS + taken[first:last]
        has_marks = not "".join(self._stretch.source.split())[max(0, start - self._first_place) : end - self._first_place].isalnum()
        for at, word in enumerate(words):
            if word.is_stand_in:
                scores[at] += STAND_IN_WEIGHT if _holds(node, word.stands_for) else -STAND_IN_WEIGHT
            elif not has_marks and not word.text[0].isalnum():
                scores[at] -= 1
        best = self._best_run(scores, from_start=not node.opening, to_end=not node.closing)
        return first + best[0], first + best[1]

    @staticmethod
    def _best_run(scores: np.ndarray, from_start: bool = False, to_end: bool = False) -> tuple[int, int]:
        """The run with the highest sum. It is empty only if all are taken."""
        sums = np.cumsum([0, *scores])
        lowest = np.zeros(len(scores)) if from_start else np.minimum.accumulate(sums[:-1])
        gains = sums[1:] - lowest
        last = len(scores) if to_end or not len(scores) else 1 + int(np.argmax(gains))
        if not last or gains[last - 1] < TAKEN / 2:
            return (last, last) if to_end else (0, 0)
        return 0 if from_start else int(np.argmin(sums[:last])), last

    def _best_gap(self, start: int, end: int, gaps: Sequence[int], at_space: bool = True) -> int:
        """The gap that best parts the words for what comes before these places from those for what comes after."""
        lean = self._shares(0, start) - self._shares(end, self._first_place + self._places)
        spaces = [True, *(word.space_before or not word.text[0].isalnum() for word in self._words[1:]), True]
        if at_space:
            spaces = [True, *(word.space_before for word in self._words[1:]), True]
        sums = np.cumsum([0, *lean]) + np.array(spaces[: len(lean) + 1]) * at_space
        return max(gaps, key=sums.__getitem__)

    def _parts_words(self, node: _Node) -> bool:
        after = self._neighbour(node.end, 1)
        return after.isspace() or after.isalnum()

    def _neighbour(self, offset: int, step: int) -> str:
        """The sentence's first character from here that is not of a pair's tag."""
        while offset in self._pair_ends:
            offset += step
        return self._masked.sentence[offset : offset + 1] if offset >= 0 else ""

    def _as_in_source(self, node: _Node) -> Iterator[Piece]:
        """A node that has no words of the translation, with the source's spaces around it."""
        sentence, (start, end) = self._masked.sentence, self._places_of(node)
        before, after = self._neighbour(node.start - 1, -1), self._neighbour(node.end, 1)
        if start < end:
            space_before, space_after = not is_unspaced(before), not is_unspaced(after)
        else:
            space_before, space_after = not before.strip(), True if after.isspace() else False if is_letter(after) else None
        pieces, position = [], node.start
        for span in spans_within(self._spans, node.start, node.end):
            if span.kind is Kind.ORDERED:
                pieces += [Piece(sentence[position : span.start], position), self._piece(span)]
                position = span.end
        pieces.append(Piece(sentence[position : node.end], position))
        pieces = [piece for piece in pieces if piece.text]
        pieces[0] = pieces[0]._replace(space_before=space_before)
        pieces[-1] = pieces[-1]._replace(space_after=space_after)
        yield from pieces

    def _piece(self, span: Span) -> Piece:
        return Piece(self._masked.sentence[span.start : span.end], span.start, span)


def _as_piece(word: _Word) -> Piece:
    return Piece(word.text, word.origin, space_before=word.space_before)


def _joined(words: Sequence[_Word]) -> str:
    return "".join(" " * word.space_before + word.text for word in words)


def _holds_span(text: str, span_text: str) -> bool:
    return any(text[span.start : span.end] == span_text for span in protected_spans(text))


def _holds(node: _Node, span: Span | None) -> bool:
    return span is not None and node.start <= span.start < node.end


def _is_pair_end(span: Span) -> bool:
    return span.kind in (Kind.OPENING, Kind.CLOSING)


def _write(pieces: Sequence[Piece]) -> list[Piece]:
    """The pieces with the spaces between them, which stay outside pairs, and with `%s` and its like in order."""
    ordered = iter(sorted((piece for piece in pieces if _is(piece, Kind.ORDERED)), key=lambda piece: piece.origin))
    written: list[Piece] = []
    openings: list[Piece] = []
    space: bool | None = None
    for piece in pieces:
        if _is(piece, Kind.OPENING):
            openings.append(piece)
            continue
        if not _is(piece, Kind.CLOSING):
            if space is None:
                space = piece.space_before
            elif space:
                space = piece.space_before or piece.text[0].isalnum() or piece.span is not None
            if space and written:
                written.append(Piece(" ", piece.origin))
            space = piece.space_after
        written += [*openings, next(ordered) if _is(piece, Kind.ORDERED) else piece]
        openings = []
    return written + openings


def _is(piece: Piece, kind: Kind) -> bool:
    return piece.span is not None and piece.span.kind is kind
