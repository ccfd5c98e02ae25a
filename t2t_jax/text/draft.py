"""A translation as a list of words, each with its attention over the source. Stand-ins and terms are found here.

A place is a position in a text, counted in characters other than spaces. `start` and `end` are places in the source.
"""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import regex

from t2t_jax.base.clean import clean
from t2t_jax.data.terms import annotate
from t2t_jax.text.alignment import Attention, Stretch
from t2t_jax.text.glossary import Term, is_form_of
from t2t_jax.text.masking import STAND_IN, Masked
from t2t_jax.text.protecting import protected_spans
from t2t_jax.text.sentences import WORD, has_punctuation, is_unspaced
from t2t_jax.text.spans import OBJECT, Span, SpanKind, outside
from t2t_jax.text.spelling import upper, with_capital

# Thresholds on the share of a target word's attention that goes to some source words.
# They were chosen on Multi30k's validation text.
BELONGS = 0.4  # Above this, the word is part of their translation.
ONLY_THEIRS = 0.5  # Above this, it translates nothing else, and may be replaced.
AT_LEAST = 0.3  # Above this, it is replaced if no other word has a larger share.
LONG_WORD = 5  # letters. A shorter word is less likely to translate one that is this long.
TAKEN = -1e6  # the score of a word that no run may have
UNRELATED = 0.15  # Below this, it has nothing to do with them.
MIN_PART = 3  # the fewest letters of a part of a compound
_NO_BREAK = re.compile(r"(?<=[^\s«])[\u00a0\u202f](?=[^\s»:;!?])")  # not those that French sets before its marks
_OPENING, _MIDDLE, _CLOSING = (re.escape(mark.strip()) for mark in annotate("\0", "\0").split("\0"))
_WORD = regex.compile(f"{OBJECT}++|{WORD.pattern}", regex.V1)
_ANNOTATION = re.compile(rf"{_OPENING}(?:.*? {_MIDDLE} )?|{_CLOSING}")  # all of one but the wanted term


@dataclasses.dataclass
class Word:
    """A word or a punctuation mark of the translation."""

    text: str
    origin: int  # the offset in the sentence of the word that it is linked to
    space_before: str
    attention: np.ndarray  # cumulative over the places of the source
    place: int  # in the translation
    offset: int  # likewise
    term_end: int = 0  # If it holds a wanted term: the number of its letters up to the term's end.
    is_stand_in: bool = False  # It is written as the span that it stands for, or not at all.
    stands_for: Span | None = None

    def share(self, start: int, end: int) -> float:
        """The share of its attention that goes to this range of the source."""
        return float(self.attention[end] - self.attention[start])

    @property
    def is_mark(self) -> bool:
        return not (self.text[0].isalnum() or self.term_end or self.is_stand_in)


class Draft:
    """The words of a sentence's translation. Places are those of the sentence, as `Masked` counts them.

    Attributes:
        prefix: The words that were forced, which stay as they are.
        words: The others.
        missing_terms: The sentence's terms that the translation lacks.
        has_guessed: Whether any method has needed `attention` and had none, and so has taken the words to keep their
            order. The caller then makes a new draft with attention.
    """

    def __init__(self, masked: Masked, translation: Stretch, language: str | None, attention: Attention | None) -> None:
        self.masked = masked
        self._language, self.text = language, translation.target
        self._source = "".join(masked.shown.split())  # a character for each place
        lengths = list(map(len, WORD.findall(masked.shown)))
        self._word_lengths = np.repeat(lengths, lengths)  # for each place
        self._has_attention, self.has_guessed = attention is not None, False
        self._attention = attention or Attention.in_order(self._source, translation.target)
        self.prefix, self.words = self._read(translation)
        self._find_stand_ins()
        self.missing_terms = [term for term in masked.terms if not self._claim(term)]
        self._split_compounds()
        self._keep_no_break_spaces()
        self._restore_capitals()

    def belonging(self, start: int, end: int) -> np.ndarray:
        """A score for each word, which is positive if the word helps to translate this range of the source."""
        scores = self.likenesses(start, end) - BELONGS
        if has_punctuation(self._source[start:end]):
            return scores
        beside = np.pad(scores, 1, constant_values=-1)  # A mark may lie within a run, but is no reason for one.
        as_marks = np.minimum(beside[:-2], beside[2:]).clip(max=0) - 0.1
        return np.where([word.is_mark for word in self.words], as_marks, scores)

    def is_related(self, start: int, end: int, first: int, last: int) -> bool:
        """Whether any of these words helps to translate this range of the source."""
        shares = zip(self.words[first:last], self._shares(start, end)[first:last], strict=True)
        needs_word = any(map(str.isalnum, self._source[start:end]))
        least = UNRELATED if end - start > MIN_PART else UNRELATED / 3  # An article may have merged with a word.
        return any(share >= least for word, share in shares if not (word.is_mark and needs_word))

    def with_part_for(self, start: int, end: int, is_free: np.ndarray) -> int | None:
        """The word whose token attends most to this range, as in a compound. None if it is taken or attends little."""
        tokens = self._attention.target_tokens
        rows = self._attention.before(tokens, len(self._source))
        best = int(np.argmax(shares := rows[:, end] - rows[:, start]))
        at = int(np.searchsorted([word.place for word in self.words], tokens[best].mean(), side="right")) - 1
        return at if at >= 0 and shares[best] >= AT_LEAST and is_free[at] and not self.words[at].is_mark else None

    def word_after(self, place: int) -> tuple[int, int]:
        """The places of the source word that starts here."""
        return place, place + int(self._word_lengths[place:][:1].sum())

    def word_before(self, place: int) -> tuple[int, int]:
        """The places of the source word that ends here."""
        return place - int(self._word_lengths[:place][-1:].sum()), place

    def rival_share(self, word: Word, term: Term, min_length: int) -> float:
        """A word's most attention to any other source word of this length, over its attention to the term."""
        ends = list(itertools.accumulate(map(len, WORD.findall(self.masked.shown)), initial=0))
        others = [(start, end) for start, end in itertools.pairwise(ends) if end <= term.start or start >= term.end]
        shares = [word.share(start, end) for start, end in others if end - start >= min_length]
        return max(shares, default=0) / max(word.share(term.start, term.end), 1e-9)

    def hyphenated_parts(self, word: Word) -> list[Word]:
        """The parts of a word between its hyphens, each with its own attention."""
        ranges = np.array([part.span() for part in re.finditer("[^-]+|^-", word.text)])
        rows = self._attention.before(word.place + ranges, len(self._source))
        return [
            Word(word.text[start:end], word.origin, "", row, word.place + start, word.offset + start)
            for (start, end), row in zip(ranges.tolist(), rows, strict=True)
        ]

    def replaceable(self, start: int, end: int, is_free: np.ndarray) -> tuple[int, int]:
        """The run of free words that translates this range of the source. It is empty if the model left that out."""
        is_free = is_free & ~np.array([word.is_stand_in or word.is_mark for word in self.words], bool)
        first, last = best_run(np.where(is_free, self.likenesses(start, end) - ONLY_THEIRS, TAKEN))
        return (first, last) if any(self._shares(start, end)[first:last] >= AT_LEAST) else (first, first)

    def best_gap(self, start: int, end: int, gaps: Sequence[int], at_space: bool = True) -> int:
        """Where to insert a span or a term for this range of the source, judged by attention."""
        if start == end and start in (0, len(self._source)):
            return gaps[-1 if start else 0]
        leanings = self._shares(0, start) - self._shares(end, len(self._source))
        scores = np.cumsum([0.0, *leanings])
        scores[1:-1] -= [at_space and not word.space_before for word in self.words[1:]]
        return max(gaps, key=scores.__getitem__)

    def keep_apart(self, first: int, last: int, span: Span) -> None:
        """Adds the spaces that a span needs in the place of these words. A link in "X-Shirt" would be another link."""
        text, later = self.masked.sentence[span.start : span.end], self.words[last : last + 2]
        if not _has_span(text, text):
            return
        before = _joined(self.words[max(0, first - 2) : first]) + self.words[first].space_before
        if not _has_span(before + text, text):
            self.words[first].space_before = " "
        if later and not _has_span(text + _joined(later), text):
            later[0].space_before = " "

    def likenesses(self, start: int, end: int) -> np.ndarray:
        """Each word's attention to this range. It is discounted for short words, since articles attend to nouns."""
        shortest = self._word_lengths[start:end].min(initial=LONG_WORD)
        lengths = np.array([LONG_WORD if is_unspaced(word.text[0]) else len(word.text) for word in self.words])
        return self._shares(start, end) * np.minimum(1, lengths / shortest)

    def _shares(self, start: int, end: int) -> np.ndarray:
        self.has_guessed = not self._has_attention
        return np.array([word.share(start, end) for word in self.words])

    def _read(self, translation: Stretch) -> tuple[list[Word], list[Word]]:
        source, target, links = translation
        forced = len(clean(self.masked.prefix))
        matches = list(_WORD.finditer(target[:forced] + self._without_stand_ins(target[forced:])))
        ends = np.cumsum([0, *(len(match[0]) for match in matches)])
        rows = self._attention.before(np.stack([ends[:-1], ends[1:]], axis=1), len(self._source))
        if matches and has_punctuation(matches[-1][0][-1]) and has_punctuation(self._source[-1]):
            rows[-1] = np.arange(len(self._source) + 1) == len(self._source)  # The two final stops go together.
        source_places = list(itertools.accumulate(map(len, source.split()), initial=0))
        linked_places = {target_word: source_places[source_word] for source_word, target_word in links}
        words, spaces = [], 0
        for match, row, place in zip(matches, rows, ends, strict=False):
            text, space_before = target[match.start() : match.end()], " " * target.endswith(" ", 0, match.start())
            spaces += len(space_before)
            origin = self.masked.origin(linked_places.get(spaces, 0))
            words.append(Word(text, origin, space_before, row, place, match.start(), is_stand_in=text != match[0]))
        count = sum(match.start() < forced for match in matches)
        return words[:count], words[count:]

    def _without_stand_ins(self, text: str) -> str:
        """The text with `OBJECT` over each stand-in, and over the model's own placeholders and marks of terms."""
        stand_ins = set(self.masked.stand_ins.values())
        ranges = [found.span() for found in STAND_IN.finditer(text) if found[0] in stand_ins]
        if self.masked.stand_ins:
            ranges += [span[:2] for span in protected_spans(text) if text[span.start] in "{%$"]
        if self.masked.is_annotated:
            ranges += [found.span() for found in _ANNOTATION.finditer(text)]
        for start, end in ranges:
            text = text[:start] + re.sub(r"\S", OBJECT, text[start:end]) + text[end:]
        return text

    def _find_stand_ins(self) -> None:
        """Matches each span to its stand-in in the translation: in order, or by attention if their numbers differ."""
        for letter in filter(None, dict.fromkeys(self.masked.stand_ins.values())):
            own = [span for span, its_letter in self.masked.stand_ins.items() if its_letter == letter]
            copies = [at for at, word in enumerate(self.words) if word.is_stand_in and word.text == letter]
            if letter.isdigit() and not copies:  # The model may have garbled it.
                copies = [at for at, word in enumerate(self.words) if self._is_invented_number(word)]
            are_as_many = len(copies) == len(own)
            for span in own[: len(copies)]:
                at = copies[0]
                if not are_as_many:
                    at = max(copies, key=self._shares(*self.masked.places(span.start, span.end)).__getitem__)
                copies.remove(at)
                self.words[at].stands_for, self.words[at].is_stand_in = span, True
                self.keep_apart(at, at + 1, span)

    def _is_invented_number(self, word: Word) -> bool:
        return word.text.isdigit() and not word.is_stand_in and word.text not in re.findall(r"\d+", self.masked.shown)

    def _claim(self, term: Term) -> bool:
        """Whether the model has written a term for its own source words. Whole words get the term's spelling."""
        own, words = WORD.findall(term.wanted), self.prefix + self.words
        self.has_guessed = not self._has_attention
        shares = [word.share(term.start, term.end) for word in words]
        is_long = np.array([len(word.text) > MIN_PART or is_unspaced(word.text[0]) for word in self.words], bool)
        rivals = self.likenesses(term.start, term.end)[is_long].max(initial=0) if self._has_attention else 0
        best, found = -1.0, None
        for at in range(len(words) - len(own) + 1):
            run, share = words[at : at + len(own)], max(shares[at : at + len(own)])
            is_exact = [_folded(word.text) for word in run] == list(map(_folded, own))
            if any(word.is_stand_in or (word.term_end and is_exact) for word in run) or share <= best:
                continue
            if is_exact and (share >= UNRELATED or rivals < ONLY_THEIRS):
                best, found = share, (at, True)
            elif share >= UNRELATED and all(map(is_form_of, own, (word.text for word in run))):
                best, found = share, (at, False)
        if not found:
            return False
        first, is_exact = found
        for at, text in enumerate(own, first):
            start = words[at].text.casefold().find(text.casefold())
            words[at].term_end = len(words[at].text) if start < 0 else start + len(text)
            if is_exact and at >= len(self.prefix):  # It belongs to the term alone, whatever its attention says.
                words[at].text = self.cased(text, at - len(self.prefix))
                words[at].attention = np.interp(range(len(self._source) + 1), term[:2], (0, 1))
        return True

    def _split_compounds(self) -> None:
        """Splits a word that translates the words of two pairs of tags, as with `<a>privacy</a> <b>policy</b>`."""
        tags = [span for span in self.masked.spans if span.kind.is_tag]
        for at in range(len(tags) - 3) if self._has_attention and self.words else ():
            if [tag.kind is SpanKind.OPENING for tag in tags[at : at + 4]] == [True, False, True, False]:
                left, right = (self.masked.places(tags[i].end, tags[i + 1].start) for i in (at, at + 2))
                index = int(np.argmax(self.likenesses(*left)))
                if index == np.argmax(self.likenesses(*right)) and self.words[index].text.isalpha():
                    self.words[index : index + 1] = self._halves(self.words[index], left, right)

    def _halves(self, word: Word, left: tuple[int, int], right: tuple[int, int]) -> list[Word]:
        """Splits a compound where one half attends most to `left` and the other to `right`, if there is such a cut."""
        best, halves = UNRELATED, [word]
        for cut in np.round(self._attention.target_tokens[:, 0]).astype(int) - word.place:
            if MIN_PART <= cut <= len(word.text) - MIN_PART:
                rows = self._attention.before(
                    word.place + np.array([[0, cut], [cut, len(word.text)]]), len(self._source)
                )
                head = dataclasses.replace(word, text=word.text[:cut], attention=rows[0])
                tail = Word(word.text[cut:], word.origin, "", rows[1], word.place + cut, word.offset + cut)
                share = max(min(one.share(*left), other.share(*right)) for one, other in ((head, tail), (tail, head)))
                if share > best:
                    best, halves = share, [head, tail]
        return halves

    def _keep_no_break_spaces(self) -> None:
        """Restores each no-break space, beside the same word as in the source or else where attention suggests."""
        for space in outside(_NO_BREAK.finditer(self.masked.sentence), self.masked.spans):
            place = self.masked.place(space.start())
            left, right = self._source[slice(*self.word_before(place))], self._source[place:]
            gaps = [at for at, word in enumerate(self.words) if at and word.space_before == " "]
            after_same = [at for at in gaps if self.words[at - 1].text == left]
            before_same = [at for at in gaps if len(self.words[at].text) > 1 and right.startswith(self.words[at].text)]
            if gaps and not (left.isdigit() and right[:1].isdigit() and not after_same):
                self.words[self.best_gap(place, place, after_same or before_same or gaps)].space_before = space[0]

    def cased(self, term: str, at: int) -> str:
        """A term in lower case gets a capital where a sentence starts, if the source has one there."""
        previous = [word for word in self.prefix + self.words[:at] if word.text not in "\"'„“«(¿¡"][-1:]
        starts_sentence = not previous or previous[0].text in ".!?"
        had_capital = not previous or any(word.text[0].isupper() for word in self.words[at : at + 1])
        needs_capital = term.islower() and starts_sentence and had_capital and not self._source[0].islower()
        return with_capital(term, self._language) if needs_capital else term

    def _restore_capitals(self) -> None:
        runs = [best_run(self.belonging(start, end)) for start, end in self.masked.shouts]
        as_written = {word for word in re.findall(r"\w+", self.masked.sentence) if not word.replace("ß", "").isupper()}
        for first, last in [(0, len(self.words))] if self.masked.is_in_capitals else runs:
            for word in self.words[first:last]:  # Capitals would make 100 mW a billion times as much.
                parts = re.split(r"(\w+)", word.text)
                word.text = "".join(part if part in as_written else upper(part, self._language) for part in parts)


def best_run(scores: np.ndarray, from_start: bool = False, to_end: bool = False) -> tuple[int, int]:
    """The first index of the run with the highest sum, and the one after its last. It is empty only if all is taken."""
    sums = np.cumsum([0, *scores])
    gains = sums[1:] - (0 if from_start else np.minimum.accumulate(sums[:-1]))
    last = len(scores) if to_end or not len(scores) else 1 + int(np.argmax(gains))
    if last == 0 or gains[last - 1] < TAKEN / 2:
        return (last, last) if to_end else (0, 0)
    return 0 if from_start else int(np.argmin(sums[:last])), last


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _joined(words: Sequence[Word]) -> str:
    return "".join(word.space_before + word.text for word in words)


def _has_span(text: str, span_text: str) -> bool:
    return any(text[span.start : span.end] == span_text for span in protected_spans(text))
