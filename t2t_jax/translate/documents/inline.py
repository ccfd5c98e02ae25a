"""Translates sentences whole: masks each, has the model translate what is shown, and places what was not."""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from t2t_jax.base.clean import clean
from t2t_jax.data.tags import target_languages
from t2t_jax.translate.alignment import Attention, Link, Stretch, count_places
from t2t_jax.translate.documents.masking import Masked, Masker
from t2t_jax.translate.documents.placing import Piece, Placement
from t2t_jax.translate.documents.protected import Span
from t2t_jax.translate.segments import DetailedTranslation, Result, Segment
from t2t_jax.translate.sentences import space_between

TranslateSegments = Callable[[Sequence[Segment]], list[Result]]


class Model(NamedTuple):
    """What this package needs of a model."""

    translate: TranslateSegments
    attend: Callable[[Sequence[Segment], Sequence[str]], list[Attention]]  # for sources and their translations
    masker: Masker
    target_language: str | None  # of a segment whose tags name none


class _Chunk(NamedTuple):
    """One translation of a masked sentence, or of a part of one that was too long for the model."""

    segment: Segment
    masked: Masked
    offsets: range
    stretch: Stretch
    language: str | None

    def place(self, attention: Attention | None) -> Placement:
        forced = len(clean(self.segment.prefix or "")) if self.offsets.start == 0 else 0
        return Placement(self.masked, self.offsets, self.stretch, attention, forced, self.language)


def translate_sentences(
    model: Model, segments: Sequence[Segment], spans: Sequence[Sequence[Span]]
) -> list[Result]:
    """The result for each segment, which has these protected spans."""
    masks = [model.masker.mask(each.text, own, each.prefix or "") for each, own in zip(segments, spans, strict=True)]
    shown = [each._replace(text=masked.shown) if masked else each for each, masked in zip(segments, masks, strict=True)]
    results = model.translate(shown)
    chunks = {
        (index, rank): _chunks(shown[index], masked, results[index], rank, model.target_language)
        for index, masked in enumerate(masks)
        if masked
        for rank in range(len(results[index].nbest))
    }
    pieces = iter(_place([chunk for own in chunks.values() for chunk in own], model))
    for (index, rank), own in chunks.items():
        nbest = results[index].nbest
        nbest[rank] = _restored(nbest[rank], segments[index].text, [next(pieces) for _ in own])
    return results


def _chunks(segment: Segment, masked: Masked, result: Result, rank: int, usual_language: str | None) -> list[_Chunk]:
    hypothesis = result.nbest[rank]
    stretches = result.chunks[rank] if result.chunks else [Stretch(masked.shown, hypothesis.text, hypothesis.alignment)]
    language = next(iter(target_languages(segment.tags)), usual_language)
    cuts = [0]
    for place in itertools.accumulate(count_places(stretch.source) for stretch in stretches[:-1]):
        cuts.append(max(cuts[-1], masked.cut_before(place)))
    ranges = itertools.starmap(range, itertools.pairwise([*cuts, len(masked.sentence)]))
    return [
        _Chunk(segment._replace(text=stretch.source), masked, offsets, stretch, language)
        for offsets, stretch in zip(ranges, stretches, strict=True)
    ]


def _place(chunks: Sequence[_Chunk], model: Model) -> list[list[Piece]]:
    """The model runs again, for its attention, only on the chunks that cannot do without."""
    pieces, guessed = [], []
    for index, chunk in enumerate(chunks):
        placement = chunk.place(None)
        pieces.append(placement.pieces())
        if placement.has_guessed:
            guessed.append(index)
    if guessed:
        found = model.attend([chunks[i].segment for i in guessed], [chunks[i].stretch.target for i in guessed])
        for index, attention in zip(guessed, found, strict=True):
            pieces[index] = chunks[index].place(attention).pieces()
    return pieces


def _restored(hypothesis: DetailedTranslation, sentence: str, chunks: Sequence[list[Piece]]) -> DetailedTranslation:
    pieces: list[Piece] = []
    for own in filter(None, chunks):
        if pieces and space_between(pieces[-1].text, own[0].text):
            pieces.append(Piece(" ", 0))
        pieces += own
    text = "".join(piece.text for piece in pieces)
    return hypothesis._replace(text=text, alignment=_links(pieces, sentence, text) if hypothesis.tokens else [])


def _links(pieces: Sequence[Piece], sentence: str, text: str) -> list[Link]:
    """Links each word of the output to the word of the sentence that its first character comes from."""
    origins = [piece.origin + at * bool(piece.span) for piece in pieces for at in range(len(piece.text))]
    source_ends = [word.end() for word in re.finditer(r"\S+", sentence)]
    return [
        (bisect.bisect_right(source_ends, origins[word.start()]), number)
        for number, word in enumerate(re.finditer(r"\S+", text))
    ]
