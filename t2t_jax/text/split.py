"""Cuts a line that is too long for the model."""

import re
from collections.abc import Callable

_SENTENCE_END = re.compile(r"""[.!?…।؟]+["'”“’»«)\]]*(?= )|[。！？]+[」』”）]*""")


def split_line(line: str, fits: Callable[[str], bool]) -> list[str]:
    """Cuts at sentence ends. A sentence that does not fit is halved until it does, between words if it can be."""
    ends = [
        match.end() for match in _SENTENCE_END.finditer(line) if not line[match.end() + 1 : match.end() + 2].islower()
    ]
    sentences = (line[start:end].strip() for start, end in zip([0, *ends], [*ends, None], strict=True))
    return [piece for sentence in sentences if sentence for piece in _halve(sentence, fits)]


def _halve(text: str, fits: Callable[[str], bool]) -> list[str]:
    if len(text) == 1 or fits(text):
        return [text]
    middle = len(text) // 2
    spaces = [place for place in (text.rfind(" ", 0, middle), text.find(" ", middle)) if place > 0]
    cut = min(spaces, key=lambda place: abs(place - middle), default=middle)
    return _halve(text[:cut], fits) + _halve(text[cut:].lstrip(), fits)
