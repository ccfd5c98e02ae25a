"""Takes a line of a document apart into what is translated and what is copied, and puts it together again."""

import html
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from t2t_jax.text.masking import Masker
from t2t_jax.text.placing import Snippet
from t2t_jax.text.protecting import protected_spans
from t2t_jax.text.sentences import GERMAN_MONTHS, halve, is_unspaced, sentence_ranges, space_between
from t2t_jax.text.spans import (
    Markup,
    Span,
    between,
    has_letters,
    is_letter,
    partners,
    quotes_and_brackets,
    spans_within,
    without_spans,
)

_INDENT_AND_BULLETS = re.compile(
    rf"""\s*+ (?>(?:
        (?: [•◦▪‣●■・\uf0b7] | \d{{1,3}}、 | （\d{{1,3}}） ) \s*+
      | (?: [-*+>\#|·§\u2010-\u2015\u2043\u2190-\u2bff\ufe0f\U0001f300-\U0001faff]++      # dashes, arrows, emoji
          | \d{{1,3}} (?:\.\d{{1,3}}){{0,5}} \. (?!\s+(?:{GERMAN_MONTHS})\b)              # 1. and 2.1., but no date
          | (?!\d{{1,3}}(?:\.\d{{3}})+\s) \d{{1,3}} (?:\.\d{{1,3}}){{2,5}}                  # 2.1.3, but not 1.000.000
          | \(? (?:\d{{1,3}}|[A-Za-z]|[ivx]{{2,4}}|[IVX]{{2,4}}) \)
          | (?:[a-h]|[ivx]{{1,4}}|[IVX]{{2,4}}) \. (?!\s+\w\.)                            # a. and iv., but not d. h.
          | \[ (?:[ xX]|\d{{1,3}}) \]
        ) \s++
    )*)""",
    re.VERBOSE,
)
# Words, commas and a final stop. Such a line has no bullet and no span, and is one sentence.
_PLAIN_SENTENCE = re.compile(r"(?!WEBVTT)[A-Za-zÀ-ÖØ-öø-ž]++(?>(?:(?:,? |['-])[0-9A-Za-zÀ-ÖØ-öø-ž]++)+)[.!?]?")
_LINE_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class Part(NamedTuple):
    """A sentence, or text to copy. A line is the concatenation of its parts."""

    text: str
    is_copied: bool
    spans: Sequence[Span] = ()  # the protected spans inside a sentence
    is_fragment: bool = False  # whether its sentence was cut, being too long for the model


def one_line(text: str) -> str:
    """The text with spaces for its line breaks, and without those that end it."""
    return _LINE_BREAKS.sub(" ", text.rstrip("\r\n"))


def tidy(line: str, masker: Masker) -> str:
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


def take_apart(
    line: str, language: str | None = None, markup: Sequence[Markup] = (), fits: Callable[[str], bool] = bool
) -> list[Part]:
    """Finds a line's sentences.

    Args:
        line: One line of a document.
        language: Its language in any spelling, for its abbreviations.
        markup: The spans that the document's parser has found.
        fits: Says whether the model can take a text whole.

    Returns:
        The sentences that have words to translate, and as copied parts all that lies before, between and after them.
    """
    if _PLAIN_SENTENCE.fullmatch(line) and fits(line):
        return [Part(line, is_copied=False)]
    bullets = _INDENT_AND_BULLETS.match(line)
    margin = bullets[0] if bullets else ""
    body = line[len(margin) :]
    spans = protected_spans(body, markup)
    ranges = list(_sentence_ranges(body, spans, language, fits))
    if len(ranges) > 1:  # The model would drop or complete a quote whose partner is in another sentence.
        strays = [span for start, end, _ in ranges for span in quotes_and_brackets(body, start, end, spans).strays]
        spans = sorted([*spans, *strays], key=lambda span: span.start)
    return [Part(margin, is_copied=True)][: len(margin)] + _as_parts(body, spans, ranges)


def cut(part: Part, offsets: Iterable[int]) -> list[Part]:
    """A sentence in several parts, which end at these offsets."""
    bounds = list(itertools.pairwise([0, *offsets, len(part.text)]))
    ranges = [(end - len(part.text[start:end].lstrip()), end, False) for start, end in bounds]
    strays = [
        span for start, end, _ in ranges for span in quotes_and_brackets(part.text, start, end, part.spans).strays
    ]
    return _as_parts(part.text, sorted([*part.spans, *strays], key=lambda span: span.start), ranges)


def part_of(text: str, spans: Sequence[Span], start: int, end: int) -> Part:
    """Some of a text with its spans. It is copied if it has no words."""
    own = [span._replace(start=span.start - start, end=span.end - start) for span in spans_within(spans, start, end)]
    return Part(text[start:end], not any(map(has_letters, between(text[start:end], own))), own)


def as_phrase(part: Part, translation: Sequence[Snippet]) -> list[Snippet]:
    """Some words that were translated alone, without an added full stop. Empty if the model made up a sentence."""
    *snippets, last = translation
    if not (last.is_copied or part.text.rstrip().endswith((".", "。"))):
        last = last._replace(text=last.text.rstrip(".。"))
    count = len("".join(snippet.text for snippet in [*snippets, last]).split())
    is_spaced = not is_unspaced(part.text.strip()[0])
    return [] if count == 0 or (is_spaced and count >= 2 * len(part.text.split())) else [*snippets, last]


def _as_parts(text: str, spans: Sequence[Span], ranges: Iterable[tuple[int, int, bool]]) -> list[Part]:
    parts, position = [], 0
    for start, end, is_fragment in ranges:
        sentence = part_of(text, spans, start, end)._replace(is_fragment=is_fragment)
        parts += [Part(text[position:start], is_copied=True), sentence]
        position = end
    return [part for part in [*parts, Part(text[position:], is_copied=True)] if part.text]


def _sentence_ranges(
    text: str, spans: Sequence[Span], language: str | None, fits: Callable[[str], bool]
) -> Iterator[tuple[int, int, bool]]:
    """Markup at a sentence's edge is left outside it, unless its partner is inside."""
    plain = without_spans(text, spans, word="Xx")
    ranges = []
    for block in re.finditer(".+", plain.text):
        for start, end in sentence_ranges(block[0], language):
            sentence = block[0][start:end]
            fragments = halve(sentence, fits) if has_letters(sentence) else [sentence]
            for fragment in fragments:
                first = block[0].index(fragment, start)
                start = first + len(fragment)
                offsets = plain.origins[block.start() + first : block.start() + start]
                ranges.append((offsets[0], offsets[-1] + 1, len(fragments) > 1))
    partner_of, position = partners(spans), 0
    for (start, end, is_fragment), (next_start, *_) in zip(ranges, [*ranges[1:], (len(text), 0, False)], strict=False):
        start = max(start, position)
        for span in spans_within(spans, start, end):
            end = max(end, span.end)
            partner = partner_of.get(span)
            if partner and position <= partner.start and partner.end <= next_start:
                start, end = min(start, partner.start), max(end, partner.end)
        if start < end:
            yield start, end, is_fragment
            position = end


def put_together(parts: Sequence[Part], outputs: Sequence[Sequence[Snippet]]) -> list[Snippet]:
    """Joins the translations of the parts that are not copied, and the others.

    The line keeps the source's spaces, except where only one of the two languages writes spaces.
    """
    if len(parts) == len(outputs) == 1:
        return list(outputs[0])
    remaining = iter(outputs)
    written = [[Snippet(part.text, 0, is_copied=True)] if part.is_copied else next(remaining) for part in parts]
    texts = ["".join(snippet.text for snippet in snippets) for snippets in written]
    line, start = [], 0
    for index, part in enumerate(parts):
        if index > 0 and _needs_new_space(parts[index - 1], part, texts[index - 1], texts[index]):
            line.append(Snippet(" ", start))
        if not _is_space_between_sentences(parts, index) or space_between(texts[index - 1], texts[index + 1]):
            line += [snippet._replace(origin=start + snippet.origin) for snippet in written[index]]
        start += len(part.text)
    return line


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
