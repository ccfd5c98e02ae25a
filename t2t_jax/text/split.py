"""Cuts a line that is too long for the model."""

import re
from collections.abc import Callable, Iterator

from t2t_jax.text.languages import language_code

_WINDOW = 10_000  # characters given to sentencex at once: on some text, its time grows with the square


def split_line(line: str, fits: Callable[[str], bool], language: str | None = None) -> list[str]:
    """Cuts a line at its sentence ends, and then halves any sentence until it fits.

    Args:
        line: Clean text.
        fits: Says whether a piece is short enough.
        language: The text's language in any spelling, for its abbreviations. By default English ones are known.

    Returns:
        The pieces in order, without the spaces between them.
    """
    code = language_code(language) if language else "en"
    pieces = []
    for sentence in _sentences(line, code):
        parts = [sentence] if fits(sentence) else _quoted_sentences(sentence, code)
        for part in parts:
            pieces += _halve(part, fits)
    return pieces


def _sentence_ends(text: str, code: str) -> Iterator[int]:
    import sentencex

    start = 0
    while start < len(text):
        window = text[start : start + _WINDOW]
        lengths = [len(sentence) for sentence in sentencex.segment(code, window)] or [len(window)]
        if start + _WINDOW < len(text):  # The window's last sentence may go on.
            lengths = lengths[:-1] or [window.rfind(" ") + 1 or len(window)]
        for length in lengths:
            start += length
            yield start


def _cut(text: str, ends: Iterator[int]) -> list[str]:
    pieces, start = [], 0
    for end in ends:
        if piece := text[start:end].strip():
            pieces.append(piece)
        start = end
    return pieces


def _sentences(text: str, code: str) -> list[str]:
    return _cut(text, _sentence_ends(text, code))


def _quoted_sentences(text: str, code: str) -> list[str]:
    """sentencex keeps a quotation or a bracket whole, so here it does not get to see the opening mark."""
    unquoted = re.sub(r"""(?<!\w)["'“„«»‘(\[]|[「『（]""", "_", text, count=1)
    return _cut(text, _sentence_ends(unquoted, code))


def _halve(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Cuts at the space nearest the middle, or at the middle if there is no space."""
    if len(text) == 1 or fits(text):
        return [text]
    middle = len(text) // 2
    spaces = [place for place in (text.rfind(" ", 0, middle), text.find(" ", middle)) if place > 0]
    cut = min(spaces, key=lambda place: abs(place - middle), default=middle)
    return _halve(text[:cut], fits) + _halve(text[cut:].lstrip(), fits)
