"""What the model is shown of a sentence: plain words in ordinary case, and a stand-in for each span that is a word.

Tags are left out, and `placing` puts them back. `Click <b>Save</b> to keep %d files.` is shown as
`Click Save to keep 6 files.`
"""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from t2t_jax.base.clean import composed
from t2t_jax.data.terms import STAND_INS, annotate
from t2t_jax.text.alignment import count_places
from t2t_jax.text.glossary import Glossary, Term
from t2t_jax.text.spans import ANY_NUMBER, OBJECT, Span, is_letter, without_spans
from t2t_jax.text.spelling import Respelling, Speller

_CASED = "0-9A-Za-zÀ-ÖØ-öø-\u052f"  # Other scripts may touch a stand-in, as a Korean particle does.
STAND_IN = re.compile(f"(?<![{_CASED}])[{STAND_INS}](?![{_CASED}])|[0-9]+")
NUMBER_STAND_INS = "654789"  # Small models copy the first ones best.


class Masked(NamedTuple):
    """A sentence, and what the model is shown of it. A place is a count of the characters shown, without spaces."""

    sentence: str
    spans: Sequence[Span]
    prefix: str  # which will start the translation
    shown: str
    origins: Sequence[int]  # for each place, where its character comes from in the sentence
    stand_ins: dict[Span, str]  # a capital letter, or for a number a number
    terms: Sequence[Term]  # by places
    is_annotated: bool  # whether the wanted terms are shown
    shouts: Sequence[tuple[int, int]]  # the places of each phrase in capitals
    is_in_capitals: bool

    def place(self, offset: int) -> int:
        """The place of an offset in the sentence."""
        return bisect.bisect_left(self.origins, offset)

    def places(self, start: int, end: int) -> tuple[int, int]:
        return self.place(start), self.place(end)

    def origin(self, place: int) -> int:
        """The offset in the sentence of a place's character."""
        return self.origins[min(place, len(self.origins) - 1)]


class Masker(NamedTuple):
    """All that decides what one model is shown."""

    speller: Speller | None
    glossary: Glossary | None
    reads_terms: bool  # whether the model was trained to take wanted terms in its source
    has_room: Callable[[str], bool]  # whether it can take this text whole

    def tidy(self, text: str) -> str:
        """The text in NFC, without invisible characters."""
        return composed(self.speller.visible(text) if self.speller else text)

    def fits(self, text: str) -> bool:
        """Whether the model can take what it would be shown of this text, which has no spans."""
        return self.has_room(text) or self.has_room(self.mask(text, (), "").shown)

    def mask(self, sentence: str, spans: Sequence[Span], prefix: str) -> Masked:
        plain = without_spans(sentence, spans, OBJECT)
        respelling = self.speller.respell(plain.text) if self.speller else Respelling()
        terms = self.glossary.find(plain.text) if self.glossary else []
        if not (spans or respelling.words or terms):
            origins = list(itertools.compress(range(len(sentence)), map(str.strip, sentence)))  # all but spaces
            return Masked(sentence, (), prefix, " ".join(sentence.split()), origins, {}, (), False, (), False)

        cells = list(plain.text)  # what is shown for each character
        for start, end, word in respelling.words:
            cells[start:end] = _spread(word, end - start)
        is_annotated = False
        if terms and self.reads_terms:
            annotated = cells.copy()
            for start, end, wanted in terms:
                annotated[start:end] = _spread(annotate("".join(cells[start:end]), wanted), end - start)
            if self.has_room("".join(annotated).replace(OBJECT, STAND_INS[0])):
                cells, is_annotated = annotated, True

        taken = STAND_IN.findall(" ".join(["".join(cells), prefix, *(term.wanted for term in terms)]))
        stand_ins = _stand_ins([span for span in spans if span.kind.is_word], set(taken))
        for span, letter in stand_ins.items():
            at = plain.text.index(OBJECT, bisect.bisect_left(plain.origins, span.start))
            before, after = plain.text[at - 1 : at], plain.text[at + 1 : at + 2]
            has_ending = letter.isdigit() and after.isalpha()  # as in 1990s
            is_apart = bool(is_letter(before) or before == OBJECT), bool(is_letter(after) and not has_ending)
            cells[at] = " " * is_apart[0] + letter + " " * is_apart[1]

        widths = list(map(count_places, cells))
        places = list(itertools.accumulate(widths, initial=0))
        return Masked(
            sentence=sentence,
            spans=spans,
            prefix=prefix,
            shown=" ".join("".join(cells).split()),
            origins=[origin for origin, width in zip(plain.origins, widths, strict=True) for _ in range(width)],
            stand_ins=stand_ins,
            terms=[Term(places[start], places[end], wanted) for start, end, wanted in terms],
            is_annotated=is_annotated,
            shouts=[(places[start], places[end]) for start, end in respelling.shouts],
            is_in_capitals=respelling.is_in_capitals,
        )


def _stand_ins(spans: Sequence[Span], taken: set[str]) -> dict[Span, str]:
    """A stand-in for each span, avoiding those in `taken`. If there are too few, they are reused."""
    asked = {span.number for span in spans} - {ANY_NUMBER, "", *taken}
    letters, numbers = ([each for each in pool if each not in taken | asked] for pool in (STAND_INS, NUMBER_STAND_INS))
    next_letter, next_number = itertools.cycle(letters or [""]), itertools.cycle(numbers or letters or [""])
    return {
        span: span.number if span.number in asked else next(next_number if span.number else next_letter)
        for span in spans
    }


def _spread(text: str, count: int) -> list[str]:
    """The text in this many pieces of about one length."""
    return [text[len(text) * index // count : len(text) * (index + 1) // count] for index in range(count)]
