"""Translates lines sentence by sentence, and keeps their layout."""

import bisect
import re
from collections.abc import Sequence

from t2t_jax.base.clean import clean
from t2t_jax.text import layout
from t2t_jax.text.alignment import Link
from t2t_jax.text.layout import Part
from t2t_jax.text.masking import Masker
from t2t_jax.text.placing import Snippet
from t2t_jax.text.protecting import protected_spans
from t2t_jax.text.sentences import sentence_ranges, split_line
from t2t_jax.text.spans import Markup, Passage
from t2t_jax.translate.chunks import Model
from t2t_jax.translate.ladder import Output, translate_parts
from t2t_jax.translate.segments import Result, Segment


def translate_lines(model: Model, segments: Sequence[Segment]) -> list[Result]:
    """The result for each line."""
    lines = [_take_apart(segment, model) for segment in segments]
    return list(map(_as_result, segments, lines, translate_parts(model, segments, lines)))


def _take_apart(segment: Segment, model: Model) -> list[Part]:
    language, masker = model.plan.source_language, model.masker(segment.tags)
    if model.plan.split == "long":  # It is here only for its glossary.
        return _as_written(segment.text, masker, language)
    text = layout.tidy(layout.one_line(segment.text), masker)
    parts = layout.take_apart(text, language, segment.markup, masker.fits) if text.strip() else []
    if parts and segment.prefix and not _suits_first_sentence(segment.prefix, parts, language):
        return _as_written(segment.text, masker, language)
    return parts


def _as_written(line: str, masker: Masker, language: str | None) -> list[Part]:
    """The line as one part, with its layout and its markup, unless it is too long for the model."""
    text = clean(line)
    if masker.fits(text):
        return [Part(text, is_copied=not text)]
    parts: list[Part] = []
    for chunk in split_line(text, masker.fits, language):
        parts += [Part(" ", is_copied=True), Part(chunk, is_copied=False, is_fragment=True)]
    return parts[1:]


def _suits_first_sentence(prefix: str, parts: Sequence[Part], language: str | None) -> bool:
    """If not, the prefix would be lost, or would repeat what comes later in the line."""
    is_plain = len(sentence_ranges(prefix, language)) <= 1 and not protected_spans(prefix)
    return is_plain and not all(part.is_copied for part in parts)


def _as_result(segment: Segment, parts: Sequence[Part], outputs: Sequence[Output]) -> Result:
    source = "".join(part.text for part in parts)
    nbest, markup = [], []
    for hypothesis, snippets, _ in outputs:
        markup.append(_markup_in_order(snippets, Passage(source, segment.markup)) if segment.markup else ())
        has_details = hypothesis.tokens or not hypothesis.ids
        links = _links(snippets, source, hypothesis.text) if has_details else []
        nbest.append(hypothesis._replace(alignment=links) if links else hypothesis)
    return Result(nbest, outputs[0].shortfalls, markup)


def _markup_in_order(snippets: Sequence[Snippet], source: Passage) -> tuple[Markup, ...]:
    """The source's markup, in the order in which the output has it."""
    markup_at = source.markup_by_offset()
    copied = (each.origin + at for each in snippets if each.is_copied for at in range(len(each.text)))
    return tuple(markup_at[offset] for offset in copied if offset in markup_at)


def _links(snippets: Sequence[Snippet], source: str, text: str) -> list[Link]:
    """Links each word of the output to the word of the source that its first character comes from."""
    origins = [snippet.origin + at * snippet.is_copied for snippet in snippets for at in range(len(snippet.text))]
    source_ends = [word.end() for word in re.finditer(r"\S+", source)]
    words = re.finditer(r"\S+", text)
    return sorted((bisect.bisect_right(source_ends, origins[word.start()]), n) for n, word in enumerate(words))
