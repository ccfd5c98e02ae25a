"""Takes a line of a document apart into what is translated and what is copied, and puts it together again."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from t2t_jax.translate.documents.protected import (
    Span,
    between,
    has_letters,
    partners,
    protected_spans,
    spans_within,
    without_spans,
)
from t2t_jax.translate.sentences import GERMAN_MONTHS, is_unspaced, sentence_ranges, space_between

_INDENT_AND_BULLETS = re.compile(
    rf"""\s*+ (?:
        (?: [•◦▪‣●■・\uf0b7] | \d{{1,3}}、 | （\d{{1,3}}） ) \s*+
      | (?: [-*+>\#|·§\u2010-\u2015\u2043\u2190-\u2bff\ufe0f\U0001f300-\U0001faff]++      # dashes, arrows, emoji
          | \d{{1,3}} (?:\.\d{{1,3}}){{0,5}} \. (?!\s+(?:{GERMAN_MONTHS})\b)              # 1. and 2.1., but no date
          | (?!\d{{1,3}}(?:\.\d{{3}})+\s) \d{{1,3}} (?:\.\d{{1,3}}){{2,5}}                  # 2.1.3, but not 1.000.000
          | \(? (?:\d{{1,3}}|[A-Za-z]|[ivx]{{2,4}}|[IVX]{{2,4}}) \)
          | (?:[a-h]|[ivx]{{1,4}}|[IVX]{{2,4}}) \. (?!\s+\w\.)                            # a. and iv., but not d. h.
          | \[ (?:[ xX]|\d{{1,3}}) \]
        ) \s++
    )*+""",
    re.VERBOSE,
)
_LINE_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class Part(NamedTuple):
    """A stretch of a line. A line's parts, in order, spell the line."""

    text: str
    is_copied: bool
    spans: Sequence[Span] = ()  # the protected spans inside a sentence


def one_line(text: str) -> str:
    """The text with spaces for its line breaks, and without those that end it."""
    return _LINE_BREAKS.sub(" ", text.rstrip("\r\n"))


def take_apart(line: str, language: str | None = None) -> list[Part]:
    """Finds a line's sentences.

    Args:
        line: One line of a document.
        language: Its language in any spelling, for its abbreviations.

    Returns:
        The sentences that have words to translate, and as copied parts all that lies before, between and after them.
    """
    bullets = _INDENT_AND_BULLETS.match(line)
    margin = bullets[0] if bullets else ""
    body = line[len(margin) :]
    spans = protected_spans(body)
    parts, position = [Part(margin, is_copied=True)], 0
    for start, end in _sentence_ranges(body, spans, language):
        own = [Span(span.start - start, span.end - start, span.kind) for span in spans_within(spans, start, end)]
        sentence = body[start:end]
        has_words = any(map(has_letters, between(sentence, own)))
        parts += [Part(body[position:start], is_copied=True), Part(sentence, not has_words, own)]
        position = end
    return [part for part in [*parts, Part(body[position:], is_copied=True)] if part.text]


def _sentence_ranges(text: str, spans: Sequence[Span], language: str | None) -> Iterator[tuple[int, int]]:
    """Markup at a sentence's edge is left outside it, unless its partner is inside."""
    plain = without_spans(text, spans, word="Xx")
    ranges = [
        (plain.origins[block.start() + start], plain.origins[block.start() + end - 1] + 1)
        for block in re.finditer(".+", plain.text)
        for start, end in sentence_ranges(block[0], language)
    ]
    partner_of, position = partners(spans), 0
    for (start, end), (next_start, _) in zip(ranges, [*ranges[1:], (len(text), 0)], strict=False):
        start = max(start, position)
        for span in spans_within(spans, start, end):
            end = max(end, span.end)
            partner = partner_of.get(span)
            if partner and position <= partner.start and partner.end <= next_start:
                start, end = min(start, partner.start), max(end, partner.end)
        if start < end:
            yield start, end
            position = end


def put_together(parts: Sequence[Part], texts: Sequence[str]) -> str:
    """Joins the output for a line.

    Args:
        parts: The line's parts.
        texts: For each part, its translation, or its own text if it is copied.

    Returns:
        The line, with the source's spaces except where only one of the two languages writes spaces.
    """
    output = []
    for index, (part, text) in enumerate(zip(parts, texts, strict=True)):
        if _is_space_between_sentences(parts, index) and not space_between(texts[index - 1], texts[index + 1]):
            continue
        if index > 0 and _needs_new_space(parts[index - 1], part, texts[index - 1], text):
            output.append(" ")
        output.append(text)
    return "".join(output)


def _is_space_between_sentences(parts: Sequence[Part], index: int) -> bool:
    if not 0 < index < len(parts) - 1 or parts[index].text.strip(" "):
        return False
    return not parts[index - 1].is_copied and not parts[index + 1].is_copied


def _needs_new_space(left: Part, right: Part, left_text: str, right_text: str) -> bool:
    """Whether two parts touch only because the source's script has no spaces."""
    if left_text[-1:].isspace() or right_text[:1].isspace() or not space_between(left_text, right_text):
        return False
    if left.is_copied and right.is_copied:
        return False
    if left.is_copied:
        return is_unspaced(right.text[0]) and not is_unspaced(right_text[0]) and left_text[-1] not in "([>"
    if right.is_copied:
        is_closing = right_text.startswith(("]", "</")) or is_unspaced(right_text[0])
        return is_unspaced(left.text[-1]) and not is_unspaced(left_text[-1]) and not is_closing
    return True
