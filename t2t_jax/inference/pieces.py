"""Checks a user's lines, and cuts them into pieces that the model can take."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from t2t_jax.config import DataConfig
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.errors import InputError
from t2t_jax.text.clean import clean
from t2t_jax.text.lines import MAX_LINE_BYTES
from t2t_jax.text.split import split_line

log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """A line, or a part of one that is too long."""

    line: int  # its index among the lines
    text: str
    ids: list[int]


def checked_lines(name: str, sentences: Iterable[str], first_line: int = 1) -> list[str]:
    """The sentences as a list, or an error that names the argument or the line."""
    if isinstance(sentences, str | bytes):
        raise TypeError(f"{name} must be a list of strings, not one string")
    lines = list(sentences)
    for number, line in enumerate(lines, first_line):
        if not isinstance(line, str):
            raise TypeError(f"{name} must be strings, but number {number} is {type(line).__name__}")
        try:
            size = len(line.encode())
        except UnicodeEncodeError as error:
            raise InputError(f"line {number} is not valid Unicode ({error.reason})") from error
        if size > MAX_LINE_BYTES:
            raise InputError(f"line {number} is longer than the limit of {MAX_LINE_BYTES:,} bytes")
    return lines


def cut_lines(lines: list[str], vocabulary: Vocabulary, config: DataConfig, first_line: int) -> list[Piece]:
    """One piece for each line that fits in `data.max_length`, several for a longer one, and none for a blank one."""
    language = config.languages[0] if config.languages else None

    def fits(text: str) -> bool:
        [ids] = vocabulary.encode([text])
        return len(ids) < config.max_length  # which leaves room for a tag

    pieces = []
    for index, (line, ids) in enumerate(zip(map(clean, lines), vocabulary.encode(lines), strict=True)):
        if len(ids) <= config.max_length:
            pieces += [Piece(index, line, ids)] if line else []
            continue
        tag, text = vocabulary.split_tag(line)
        parts = [f"{tag} {part}" for part in split_line(text, fits, language)]
        pieces += [Piece(index, *part) for part in zip(parts, vocabulary.encode(parts), strict=True)]
        log.warning(
            f"line {first_line + index} has {len(ids):,} tokens, more than the model's {config.max_length}; "
            f"it is taken in {len(parts):,} pieces"
        )
    return pieces
