"""The model's one input type.

Shapes throughout the package: B rows, S source length, T target length, L either length, D width,
H heads, V vocabulary, W beams.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Tokens(NamedTuple):
    """Rows of token ids, each holding one sentence or several. All three are integer arrays [B, L]."""

    ids: Any
    segments: Any  # 1 for a row's first sentence, 2 for its second, ...; 0 for padding
    positions: Any  # from 0 in each sentence


class Batch(NamedTuple):
    """Sentence pairs: a segment of a source row belongs to the same segment of that target row."""

    source: Tokens
    target: Tokens


def pad(sentences: Sequence[Sequence[int]], length: int | None = None) -> Tokens:
    """One sentence a row, padded to `length` or to the longest."""
    lengths = np.array([len(sentence) for sentence in sentences], np.int32)
    longest = int(lengths.max(initial=1))
    if length is not None and length < longest:
        raise ValueError(f"length is {length}, but a sentence has {longest} tokens")
    positions = np.arange(length or longest, dtype=np.int32)
    real = positions < lengths[:, None]
    ids = np.zeros(real.shape, np.int32)
    ids[real] = [token for sentence in sentences for token in sentence]
    return Tokens(ids, real.astype(np.int32), positions * real)


def check_tokens(name: str, tokens: Tokens) -> None:
    if not isinstance(tokens, Tokens):
        raise TypeError(f"{name} must be Tokens (see t2t_jax.pad), not {type(tokens).__name__}")
    for field, array in tokens._asdict().items():
        if not np.issubdtype(getattr(array, "dtype", object), np.integer):
            raise TypeError(f"{name}.{field} must be an integer array")
        if array.ndim != 2 or array.shape != tokens.ids.shape:
            raise ValueError(f"{name}.{field} must be [rows, length] like its two fellows, not {array.shape}")
