"""Translates sentences whole: masks each, has the model translate what is shown, and puts back what was not."""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from t2t_jax.translate.alignment import Attention, Link, Stretch, count_places
from t2t_jax.translate.documents.draft import Chunk, Draft
from t2t_jax.translate.documents.masking import Masked, Masker
from t2t_jax.translate.documents.placing import Piece, place_spans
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


def translate_sentences(model: Model, segments: Sequence[Segment], spans: Sequence[Sequence[Span]]) -> list[Result]:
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
    outputs = iter(_write([chunk for own in chunks.values() for chunk in own], model))
    for (index, rank), own in chunks.items():
        nbest = results[index].nbest
        nbest[rank] = _joined(nbest[rank], segments[index].text, [next(outputs) for _ in own])
    return results


def _chunks(segment: Segment, masked: Masked, result: Result, rank: int, language: str | None) -> list[Chunk]:
    hypothesis = result.nbest[rank]
    stretches = result.chunks[rank] if result.chunks else [Stretch(masked.shown, hypothesis.text, hypothesis.alignment)]
    places = itertools.accumulate(count_places(stretch.source) for stretch in stretches[:-1])
    cuts = [0, *map(masked.cut_before, places), len(masked.sentence)]
    return [
        Chunk(segment._replace(text=stretch.source), masked, range(start, end), stretch, language)
        for (start, end), stretch in zip(itertools.pairwise(cuts), stretches, strict=True)
    ]


def _write(chunks: Sequence[Chunk], model: Model) -> list[list[Piece]]:
    """The output for each. The model runs again, for its attention, only on those that cannot do without."""
    outputs, guessed = [], {}
    for index, chunk in enumerate(chunks):
        start, end = chunk.offsets.start, chunk.offsets.stop
        if chunk.stretch.target == chunk.stretch.source and not (chunk.masked.terms or chunk.segment.prefix):
            outputs.append([Piece(chunk.masked.sentence[start:end].rstrip(), start, is_copied=True)])
            continue
        draft = Draft(chunk, None)
        outputs.append(place_spans(chunk, draft))
        if draft.has_guessed:
            guessed[index] = chunk
    if guessed:
        sources, targets = zip(*((chunk.segment, chunk.stretch.target) for chunk in guessed.values()), strict=True)
        for (index, chunk), attention in zip(guessed.items(), model.attend(sources, targets), strict=True):
            outputs[index] = place_spans(chunk, Draft(chunk, attention))
    return outputs


def _joined(hypothesis: DetailedTranslation, sentence: str, outputs: Sequence[list[Piece]]) -> DetailedTranslation:
    pieces: list[Piece] = []
    for output in filter(None, outputs):
        pieces += [Piece(space_between(pieces[-1].text if pieces else "", output[0].text), 0), *output]
    text = "".join(piece.text for piece in pieces)
    return hypothesis._replace(text=text, alignment=_links(pieces, sentence, text) if hypothesis.tokens else [])


def _links(pieces: Sequence[Piece], sentence: str, text: str) -> list[Link]:
    """Links each word of the output to the word of the sentence that its first character comes from."""
    origins = [piece.origin + at * piece.is_copied for piece in pieces for at in range(len(piece.text))]
    source_ends = [word.end() for word in re.finditer(r"\S+", sentence)]
    return [
        (bisect.bisect_right(source_ends, origins[word.start()]), number)
        for number, word in enumerate(re.finditer(r"\S+", text))
    ]
