"""Translates the lines of a document sentence by sentence and keeps their layout, or else takes each line whole."""

import functools
import html
import re
from collections.abc import Sequence

from t2t_jax.translate.alignment import Stretch, copied, join_links
from t2t_jax.translate.documents import layout
from t2t_jax.translate.documents.inline import Model, TranslateSegments, translate_sentences
from t2t_jax.translate.documents.layout import Part
from t2t_jax.translate.documents.masking import Masker
from t2t_jax.translate.documents.protected import between, is_letter, protected_spans
from t2t_jax.translate.segments import Result, Segment, all_shortfalls, by_rank, join_hypotheses
from t2t_jax.translate.sentences import sentence_ranges

_TAG_START = re.compile(r"<(?=([^\s\d]\w*))")


def translate_whole_lines(model: Model, segments: Sequence[Segment]) -> list[Result]:
    """The result for each line, of which the model sees the layout and the markup too."""
    lines = [segment._replace(text=model.masker.tidy(segment.text)) for segment in segments]
    return translate_sentences(model, lines, [()] * len(lines))


def translate_lines(model: Model, language: str | None, segments: Sequence[Segment]) -> list[Result]:
    """The result for each line. `language` is that of the source, if it is known."""
    lines = [_take_apart(segment, model.masker, language) for segment in segments]
    sentences, spans = [], []
    for segment, parts in zip(segments, lines, strict=True):
        for number, part in enumerate(part for part in parts if not part.is_copied):
            sentences.append(segment._replace(text=part.text, prefix=None if number else segment.prefix))
            spans.append(part.spans)
    guarded = model._replace(translate=functools.partial(_without_forged_tags, model.translate))
    found = iter(translate_sentences(guarded, sentences, spans))
    return [_put_together(parts, [next(found) for part in parts if not part.is_copied]) for parts in lines]


def _take_apart(segment: Segment, masker: Masker, language: str | None) -> list[Part]:
    text = _tidy(layout.one_line(segment.text), masker)
    parts = layout.take_apart(text, language) if text.strip() else []
    if parts and segment.prefix and not _suits_first_sentence(segment.prefix, parts, language):
        return [Part(text, is_copied=False)]
    return parts


def _tidy(line: str, masker: Masker) -> str:
    """Tidies what is not protected. A character reference that helps to spell a word becomes its character."""
    if "&" not in line and masker.tidy(line) == line:
        return line
    spans = protected_spans(line)
    texts = between(line, spans)
    tidied, text = [], texts[0]
    for span, before, after in zip(spans, texts, texts[1:], strict=False):
        kept = line[span.start : span.end]
        if kept.startswith("&") and _spells_a_word(before[-1:], html.unescape(kept), after[:1]):
            text += html.unescape(kept) + after
        else:
            tidied += [masker.tidy(text), kept]
            text = after
    return "".join([*tidied, masker.tidy(text)])


def _spells_a_word(before: str, character: str, after: str) -> bool:
    """As in `caf&eacute;` and `don&#39;t`."""
    if character.isalpha():
        return bool(is_letter(before) or is_letter(after))
    return character in ("'", "’", "\u00ad") and bool(is_letter(before) and is_letter(after))


def _suits_first_sentence(prefix: str, parts: Sequence[Part], language: str | None) -> bool:
    """If not, the prefix would be lost, or would repeat what comes later in the line."""
    is_plain = len(sentence_ranges(prefix, language)) <= 1 and not protected_spans(prefix)
    return is_plain and not all(part.is_copied for part in parts)


def _without_forged_tags(translate: TranslateSegments, segments: Sequence[Segment]) -> list[Result]:
    """`translate`, except that what the model writes cannot start a tag, unless it was shown that very start."""

    def guarded(text: str, segment: Segment) -> str:
        shown = f"{segment.text} {segment.prefix or ''}"
        return _TAG_START.sub(lambda start: "<" if f"<{start[1]}" in shown else "‹", text)

    results = translate(segments)
    for index, (segment, result) in enumerate(zip(segments, results, strict=True)):
        if any("<" in hypothesis.text for hypothesis in result.nbest):
            results[index] = result._replace(
                nbest=[each._replace(text=guarded(each.text, segment)) for each in result.nbest],
                chunks=[[each._replace(target=guarded(each.target, segment)) for each in own] for own in result.chunks],
            )
    return results


def _put_together(parts: Sequence[Part], results: Sequence[Result]) -> Result:
    source, nbest = "".join(part.text for part in parts), []
    for hypotheses in by_rank(results):
        remaining, stretches = iter(hypotheses), []
        for part in parts:
            hypothesis = None if part.is_copied else next(remaining)
            if hypothesis and hypothesis.text:
                stretches.append(Stretch(part.text, hypothesis.text, hypothesis.alignment))
            else:
                stretches.append(copied(part.text))
        text = layout.put_together(parts, [stretch.target for stretch in stretches])
        nbest.append(join_hypotheses(hypotheses, text, join_links(stretches, source, text)))
    return Result(nbest, all_shortfalls(results))
