"""Where a missing term is to be forced, and whether the translation that the model then writes may be used.

A new translation must keep every word of the earlier one, except the word that the term replaces.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t2t_jax.text.draft import MIN_PART, Draft, Word
from t2t_jax.text.glossary import Term
from t2t_jax.text.sentences import WORD, space_between

LONGEST_ARTICLE = 5  # letters
LIKELY = 0.2  # A word with less likeness to the term, such as a preposition, is not replaced.
COMPOUND = 0.5  # A word that attends to another word this much, relative to the term, translates both.
AGREEMENT = 3  # By so many characters the text after a term may grow or shrink, in order to agree with it.
LONGEST_ADDITION = 20  # characters that the model may add for words beside the term, beyond those that it replaces
_STEM = re.compile(r"\b(\w{4})\w+")  # of a word that is longer than most function words
_ENDING = re.compile(r"-?([^\W\d_]*)")


class Forced(NamedTuple):
    """A translation that has the term."""

    text: str
    term_end: int  # an offset in the text
    rank: int  # of the hypothesis that it comes from


class Forcing(NamedTuple):
    """A translation, divided where a term belongs."""

    term: Term
    before: str
    wanted: str  # the term, with a capital if it starts the sentence
    replaced: str  # what the model wrote for it, or nothing if it left the term's words out
    after: str
    article: slice | None  # a short word of `before`, which the model may choose anew to agree with the term
    is_compound: bool = False  # whether `replaced` also translates another word
    forces_next_word: bool = False

    @property
    def prefix(self) -> str:
        """The text that the new translation must start with."""
        next_word = WORD.search(self.after) if self.forces_next_word else None
        return self.before + self.wanted + (self.after[: next_word.end()] if next_word else "")

    @property
    def is_word_for_word(self) -> bool:
        """Whether the term can simply take the place of `replaced`."""
        return bool(self.replaced) and not self.is_compound

    def choose(self, hypotheses: Sequence[str]) -> Forced | None:
        """The first of the new translations that loses no word, or else its start with the earlier one's end.

        It is None if the other half of a compound would be lost. It is also None if the model has only used the term
        inside other words, since the article then agrees with those. Forcing the next word too prevents that.
        """
        term, earliest = re.compile(re.escape(self.wanted)), max(0, len(self.before) - LONGEST_ARTICLE)
        ends = [(at, found.end()) for at, text in enumerate(hypotheses) if (found := term.search(text, earliest))]
        intact = [(at, end) for at, end in ends if self._has_known_ending(hypotheses[at][end:])]
        for at, end in intact:
            if self._loses_nothing(hypotheses[at][end:]):
                return Forced(hypotheses[at], end, at)
        for at, end in intact:
            if (tail := self._with_earlier_end(hypotheses[at][end:])) and self._loses_nothing(tail):
                return Forced(hypotheses[at][:end] + tail, end, at)
        if self.is_compound or (ends and not intact and self.article and not self.forces_next_word):
            return None
        at, head = next(((at, hypotheses[at][:end]) for at, end in intact or ends), (0, self.before + self.wanted))
        return Forced(head + self.after, len(head), at)

    def _has_known_ending(self, tail: str) -> bool:
        """Whether any letters that are joined to the term are an inflection, or a word of the earlier translation."""
        ending = _ENDING.match(tail) if space_between(self.wanted, tail) else None
        letters = ending[1].casefold() if ending else ""
        if not letters or (tail[0] == "-" and not self.is_word_for_word):
            return True
        if len(letters) <= 2:
            return self.replaced.endswith(letters[-1])
        parts = {letters[linking:] for linking in range(3) if len(letters) - linking > MIN_PART}
        earlier = self.replaced + self.after if self.is_compound else self.after
        return any(part in earlier.casefold() for part in parts)

    def _loses_nothing(self, tail: str) -> bool:
        """Whether this text after the term has the earlier one's words, and room for the rest of a compound."""
        least = MIN_PART if self.is_compound else -AGREEMENT
        most = AGREEMENT if self.is_word_for_word else len(self.replaced) + LONGEST_ADDITION
        has_stems = all(stem in tail.casefold() for stem in _STEM.findall(self.after.casefold()))
        return has_stems and least <= len(tail) - len(self.after) <= most

    def _with_earlier_end(self, tail: str) -> str | None:
        """The text after the term up to where it first agrees with the earlier translation, and from there that one."""
        for next_word in itertools.islice(WORD.finditer(self.after), 2):  # The first may have joined the term.
            if same := next((word for word in WORD.finditer(tail) if word[0] == next_word[0]), None):
                added = tail[: same.start()]
                repeats = set(_STEM.findall(added)) & set(_STEM.findall(self.after[next_word.start() :]))
                return None if repeats else added + self.after[next_word.start() :]
        return None


def plan_forcing(draft: Draft, term: Term, settled: int) -> Forcing | None:
    """Decides where to force a term. None if the model has merged this use of the term with another.

    The first `settled` characters of the translation hold terms that were forced before, and stay.
    """
    words, text = draft.words, draft.text
    earliest = sum(_end(word) <= settled for word in words)
    is_free = np.array([at >= earliest and word.term_end < len(word.text) for at, word in enumerate(words)], bool)
    first, last = draft.replaceable(term.start, term.end, is_free)
    if any(draft.likenesses(term.start, term.end)[first:last] >= LIKELY):
        return _replacing(draft, term, first, last, earliest, settled)
    at = draft.with_part_for(term.start, term.end, is_free)
    if at is not None and len(words[at].text) > LONGEST_ARTICLE:
        return _replacing(draft, term, at, at + 1, earliest, settled)
    if re.search(rf"\b{re.escape(term.wanted)}\b", text, re.IGNORECASE):
        return None
    return _inserting(draft, term, draft.best_gap(term.start, term.end, range(earliest, len(words) + 1)), earliest)


def _inserting(draft: Draft, term: Term, gap: int, earliest: int) -> Forcing:
    start = draft.words[gap].offset if gap < len(draft.words) else len(draft.text)
    before, wanted, after = draft.text[:start], draft.cased(term.wanted, gap), draft.text[start:]
    before += space_between(before, wanted) * (before[-1:] not in ' („«"')
    after = space_between(wanted, after) * (after[:1] not in ' .,;:!?)…"“”»') + after
    return Forcing(term, before, wanted, "", after, _article(draft, earliest, gap))


def _replacing(draft: Draft, term: Term, first: int, last: int, earliest: int, settled: int) -> Forcing:
    """The term replaces these words, except for the parts of them that hyphens set off and that translate others."""
    words, text, wanted = draft.words[first:last], draft.text, draft.cased(term.wanted, first)
    start, other_term = words[0].offset, words[0].term_end
    if start < settled or 0 < other_term <= len(words[0].text) - MIN_PART:  # a compound of two terms
        start, end = max(settled, start + other_term), _end(words[-1])
        return Forcing(term, f"{text[:start]}-", wanted, text[start:end], text[end:], None)

    parts = [part for word in words for part in draft.hyphenated_parts(word)]
    own = [part for part in parts if draft.rival_share(part, term, 1) < 1] if len(parts) > len(words) else []
    is_compound = not own and any(
        len(word.text) > LONGEST_ARTICLE and draft.rival_share(word, term, MIN_PART + 1) >= COMPOUND for word in words
    )
    start, end = (own or words)[0].offset, _end((own or words)[-1])
    article = _article(draft, earliest, first)
    return Forcing(term, text[:start], wanted, text[start:end], text[end:], article, is_compound)


def _end(word: Word) -> int:
    return word.offset + len(word.text)


def _article(draft: Draft, earliest: int, term_at: int) -> slice | None:
    for word in reversed(draft.words[max(earliest, term_at - 2) : term_at]):
        if word.text.isalpha() and len(word.text) <= LONGEST_ARTICLE and not (word.term_end or word.is_stand_in):
            return slice(word.offset, _end(word))
    return None
