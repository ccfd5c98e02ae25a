"""Packs sentences into rows, as training does, so that the encoder and scoring spend little on padding."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t2t_jax.base.batch import Tokens

Ids = Sequence[int]


class Packed(NamedTuple):
    tokens: Tokens
    starts: np.ndarray  # where each sentence begins, counting through all the rows


def packed(sentences: Sequence[Ids], rows: Sequence[Sequence[int]], shape: tuple[int, int]) -> Packed:
    """Arrays of this shape, whose rows hold the sentences with these indices. Any further rows are padding."""
    tokens, starts = Tokens(*np.zeros((3, shape[0] * shape[1]), np.int32)), np.zeros(len(sentences), np.int32)
    segments = np.zeros_like(starts)
    for number, row in enumerate(rows):
        start = number * shape[1]
        for segment, index in enumerate(row, 1):
            starts[index], segments[index] = start, segment
            start += len(sentences[index])
    lengths = np.array([len(sentence) for sentence in sentences], np.int32)
    positions = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    places = np.repeat(starts, lengths) + positions
    tokens.ids[places] = np.fromiter(itertools.chain.from_iterable(sentences), np.int32)
    tokens.segments[places] = np.repeat(segments, lengths)
    tokens.positions[places] = positions
    return Packed(Tokens(*(array.reshape(shape) for array in tokens)), starts)


def fill_rows(sizes: Sequence[Sequence[int]], row_lengths: Sequence[int]) -> list[list[int]]:
    """Groups indices into rows. `sizes` has each one's length on each side: the source, or the source and target.

    A row takes the longest that are left for as long as they fit, and then the shortest.
    """
    waiting, rows = collections.deque(sorted(range(len(sizes)), key=lambda index: -sum(sizes[index]))), []

    def fits(index: int, space: Sequence[int]) -> bool:
        return all(size <= left for size, left in zip(sizes[index], space, strict=True))

    while waiting:
        row, space = [], row_lengths
        while waiting and (fits(waiting[0], space) or fits(waiting[-1], space)):
            row.append(waiting.popleft() if fits(waiting[0], space) else waiting.pop())
            space = [left - size for left, size in zip(space, sizes[row[-1]], strict=True)]
        rows.append(row)
    return rows


def padded_length(length: int) -> int:
    """The few lengths that programs are compiled for: 32, 64, 128, 192, 256, 384, 512, 768, ..."""
    power_of_two = max(32, 1 << (length - 1).bit_length())
    return power_of_two * 3 // 4 if 128 < length <= power_of_two * 3 // 4 else power_of_two
