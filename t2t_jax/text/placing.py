"""Places a sentence's spans in its translation.

The spans form a tree. From the root down, each pair of tags takes the run of words that attends most to its source
words, within its parent's run. So each span comes back once and under the same parent, whatever the model wrote. A
pair for which no related word is left gets its contents translated alone.
"""

import bisect
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from t2t_jax.text.draft import TAKEN, Draft, Word, best_run
from t2t_jax.text.masking import Masked
from t2t_jax.text.sentences import is_unspaced
from t2t_jax.text.spans import OBJECT, Span, SpanKind, is_letter, spans_within, without_spans

STAND_IN_WEIGHT = 10  # for a run that has one of its own, and against one that has another's


class Snippet(NamedTuple):
    """Some text of the output."""

    text: str
    origin: int  # the offset in the sentence of what it comes from
    is_copied: bool = False
    kind: SpanKind | None = None
    space_before: str = ""
    space_after: bool | None = None  # None leaves it to the next snippet


@dataclasses.dataclass
class _Node:
    """A lone span, or a pair with what lies inside. A pair that goes on beyond the sentence lacks that end."""

    start: int
    end: int
    lone: Span | None = None
    opening: Span | None = None
    closing: Span | None = None
    children: list["_Node"] = dataclasses.field(default_factory=list)

    @property
    def reaches_start(self) -> bool:
        return not (self.lone or self.opening)

    @property
    def reaches_end(self) -> bool:
        return not (self.lone or self.closing)

    def holds(self, span: Span | None) -> bool:
        return span is not None and self.start <= span.start < self.end


class _Run(NamedTuple):
    """The words of the translation that belong to a node. If there are none, the node goes between two words."""

    first: int
    last: int  # one beyond
    node: _Node


class Placed(NamedTuple):
    """A sentence's translation with its spans."""

    snippets: list[Snippet]
    omitted: list[tuple[int, int]]  # the offsets of the contents of each pair that has no word in the translation


def place_spans(draft: Draft, contents: Mapping[tuple[int, int], Sequence[Snippet]]) -> Placed:
    """`contents` has translations for omitted pairs, by their offsets. One without keeps the source's words."""
    placer = _Placer(draft, contents)
    snippets = list(map(_as_snippet, draft.prefix))
    waiting = placer.fill(_Run(0, len(draft.words), _tree(draft.masked)))[::-1]
    while waiting:  # No recursion, since pairs may be nested to any depth.
        item = waiting.pop()
        if isinstance(item, Snippet):
            snippets.append(item)
        else:
            waiting += reversed(placer.expand(item))
    text = without_spans(draft.masked.sentence, draft.masked.spans, OBJECT).text
    lead, trail = ([Snippet(" ", 0)] * edge.isspace() for edge in (text[:1], text[-1:]))  # as in `Go.<b> Stay</b>`
    return Placed([*lead, *_with_spaces(snippets), *trail], placer.omitted)


def _tree(masked: Masked) -> _Node:
    start, end = 0, len(masked.sentence)
    path = [_Node(start, end)]
    for span in masked.spans:
        if span.kind is SpanKind.OPENING:
            path.append(_Node(span.start, end, opening=span))
            path[-2].children.append(path[-1])
        elif span.kind is not SpanKind.CLOSING:
            path[-1].children.append(_Node(span.start, span.end, lone=span))
        elif len(path) > 1:
            node = path.pop()
            node.end, node.closing = span.end, span
        else:  # All so far lies in a pair that began before the sentence.
            path[0].children = [_Node(start, span.end, closing=span, children=path[0].children)]
    return path[0]


class _Placer:
    def __init__(self, draft: Draft, contents: Mapping[tuple[int, int], Sequence[Snippet]]) -> None:
        masked, self._contents = draft.masked, contents
        self.omitted: list[tuple[int, int]] = []
        self._masked, self._draft, self._words = masked, draft, draft.words
        self._shown_spans = [span for span in masked.spans if masked.stand_ins.get(span)]
        tags = (range(span.start, span.end) for span in masked.spans if span.kind.is_tag)
        self._outside_tags = sorted(set(range(len(masked.sentence))).difference(*tags))

    def expand(self, run: _Run) -> Sequence[Snippet | _Run]:
        """What is written for a node."""
        node, words = run.node, self._words[run.first : run.last]
        if node.lone and words:
            return [self._copy(*node.lone[:3])._replace(space_before=words[0].space_before)]
        if not words:
            return self._without_words(node)
        inside = self.fill(run)
        if self._has_text(node) and not any(isinstance(item, Snippet) or self._has_text(item.node) for item in inside):
            return self._without_words(node)
        opening, closing = ([self._copy(*span[:3])] if span else [] for span in (node.opening, node.closing))
        return [*opening, *inside, *closing]

    def _has_text(self, node: _Node) -> bool:
        """Whether the model was shown more of it than stand-ins."""
        start, end = self._places(node)
        return end - start > len(spans_within(self._shown_spans, node.start, node.end))

    def fill(self, run: _Run) -> list[Snippet | _Run]:
        """The run's words, with its node's children among them."""
        items: list[Snippet | _Run] = []
        position = run.first
        for child in self._share_out(run):
            items += [*self._plain_words(position, child.first), child]
            position = child.last
        return [*items, *self._plain_words(position, run.last)]

    def _plain_words(self, first: int, last: int) -> list[Snippet]:
        return [_as_snippet(word) for word in self._words[first:last] if not word.is_stand_in]

    def _share_out(self, parent: _Run) -> list[_Run]:
        """A run for each child, in the translation's order. None overlaps another."""
        is_free = np.zeros(len(self._words), bool)
        is_free[parent.first : parent.last] = True
        gaps, runs = set(range(parent.first, parent.last + 1)), []
        for node in sorted(parent.node.children, key=self._urgency):
            first, last = self._for_lone(node.lone, is_free) if node.lone else self._for_pair(node, parent, is_free)
            is_free[first:last] = False
            gaps -= set(range(0 if node.reaches_start else first + 1, parent.last + 1 if node.reaches_end else last))
            runs.append(_Run(first, last, node))
        for index, (first, last, node) in enumerate(runs):
            if first == last and not (node.reaches_start or node.reaches_end):
                _, after = self._neighbours(node)
                gap = self._after_its_word(node, gaps) or self._draft.best_gap(
                    *self._places(node), sorted(gaps), after.isspace() or after.isalnum()
                )
                runs[index] = _Run(gap, gap, node)
        return sorted(runs, key=lambda run: (run.first, run.last, run.node.start))

    def _after_its_word(self, node: _Node, gaps: set[int]) -> int | None:
        """The gap after the translation of the word that a suffix is attached to."""
        if not node.lone or node.lone.kind is not SpanKind.SUFFIX:
            return None
        places = self._draft.word_before(self._masked.place(node.start))
        first, last = self._draft.replaceable(*places, np.ones(len(self._words), bool))
        return last if first < last and last in gaps else None

    def _urgency(self, node: _Node) -> tuple[bool, bool, int]:
        """First come the pairs that must reach an edge, and then the shortest, which have least choice."""
        start, end = self._places(node)
        return not (node.reaches_start or node.reaches_end), node.lone is not None, end - start

    def _for_lone(self, span: Span, is_free: np.ndarray) -> tuple[int, int]:
        """Its stand-in, or if the model has not copied that, what it wrote for it."""
        for at, word in enumerate(self._words):
            if word.stands_for == span:
                return at, at + int(is_free[at])
        if not span.kind.is_word:
            return 0, 0
        is_free = is_free & np.array([not word.term_end for word in self._words], bool)
        first, last = self._draft.replaceable(*self._masked.places(span.start, span.end), is_free)
        if first < last:
            self._draft.keep_apart(first, last, span)
        return first, last

    def _for_pair(self, node: _Node, parent: _Run, is_free: np.ndarray) -> tuple[int, int]:
        start, end = self._places(node)
        if start == end:
            return (parent.last, parent.last) if node.reaches_end else (parent.first, parent.first)
        if (start, end) == self._places(parent.node):
            return parent.first, parent.last
        weights = [word.is_stand_in * (1 if node.holds(word.stands_for) else -1) for word in self._words]
        scores = np.where(is_free, self._draft.belonging(start, end) + STAND_IN_WEIGHT * np.array(weights), TAKEN)
        first, last = best_run(scores[parent.first : parent.last], node.reaches_start, node.reaches_end)
        first, last = parent.first + first, parent.first + last
        if 1 in weights[first:last] or self._draft.is_related(start, end, first, last):
            return first, last
        is_whole = node.opening and node.closing
        if is_whole and (at := self._draft.with_part_for(start, end, is_free)) is not None and not weights[at]:
            return at, at + 1
        return (parent.last, parent.last) if node.reaches_end else (parent.first, parent.first)

    def _without_words(self, node: _Node) -> list[Snippet]:
        """A node that has no words of the translation. If it had none in the source either, it keeps its spaces."""
        inside = (node.opening.end if node.opening else node.start, node.closing.start if node.closing else node.end)
        if node.lone:
            snippets = [self._copy(*node.lone[:3])]
        else:
            self.omitted.append(inside)
            translated = [each._replace(origin=inside[0] + each.origin) for each in self._contents.get(inside, ())]
            contents = translated or [self._copy(*inside)]
            snippets = [self._copy(node.start, inside[0]), *contents, self._copy(inside[1], node.end)]
            snippets = [snippet._replace(space_before="", space_after=None) for snippet in snippets if snippet.text]
            snippets = [each._replace(kind=None) if each.kind and each.kind.is_tag else each for each in snippets]
        before, after = self._neighbours(node)
        start, end = self._places(node)
        space_after: bool | None
        if start < end:
            space_before, space_after = not is_unspaced(before), not is_unspaced(after)
        else:
            space_before, space_after = not before.strip(), False if is_letter(after) else after.isspace() or None
        snippets[0] = snippets[0]._replace(space_before=" " * space_before)
        snippets[-1] = snippets[-1]._replace(space_after=space_after)
        return snippets

    def _neighbours(self, node: _Node) -> tuple[str, str]:
        """The sentence's characters before and after a node, without regard to the tags of pairs."""
        first, last = (bisect.bisect_left(self._outside_tags, offset) for offset in (node.start, node.end))
        before, after = self._outside_tags[max(0, first - 1) : first], self._outside_tags[last : last + 1]
        return "".join(self._masked.sentence[at] for at in before), "".join(self._masked.sentence[at] for at in after)

    def _places(self, node: _Node) -> tuple[int, int]:
        return self._masked.places(node.start, node.end)

    def _copy(self, start: int, end: int, kind: SpanKind | None = None) -> Snippet:
        return Snippet(self._masked.sentence[start:end], start, is_copied=True, kind=kind)


def _as_snippet(word: Word) -> Snippet:
    return Snippet(word.text, word.origin, space_before=word.space_before)


def _with_spaces(snippets: Sequence[Snippet]) -> list[Snippet]:
    """The spaces stay outside pairs, as Markdown needs."""
    written: list[Snippet] = []
    openings: list[Snippet] = []
    wanted: bool | None = None  # by the last snippet
    for snippet in snippets:
        if snippet.kind is SpanKind.OPENING:
            openings.append(snippet)
            continue
        if snippet.kind is not SpanKind.CLOSING:
            has_space = (
                snippet.space_before if wanted is None else wanted and (snippet.space_before or _is_word(snippet))
            )
            if has_space and written:
                written.append(Snippet(snippet.space_before or " ", snippet.origin))
            wanted = snippet.space_after
        written += [*openings, snippet]
        openings = []
    return written + openings


def _is_word(snippet: Snippet) -> bool:
    return snippet.is_copied or snippet.text[0].isalnum()
