"""Which pairs come when: a function of the seed and the position that takes no memory, so a run resumes at once."""

import hashlib
import math
import random
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Item = TypeVar("Item")


def shuffled(size: int, *seed: int | str, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Items `start` to `stop` of the permutation of range(size) that `seed` picks.

    A Feistel network permutes the numbers of 2·half bits; it is applied until the result is below `size`.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.frombuffer(hashlib.sha512(" ".join(map(str, seed)).encode()).digest(), "<u8")
    items = np.arange(start, size if stop is None else min(stop, size), dtype=np.uint64)
    pending = np.arange(len(items))
    while len(pending):
        left, right = items[pending] >> half, items[pending] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        items[pending] = (left << half) | right
        pending = pending[items[pending] >= size]
    return items.astype(np.int64)


class Chance:
    """Random draws, by the only two means that Python and NumPy promise to keep the same in every version."""

    def __init__(self, *seed: int | str) -> None:
        self._random = random.Random(" ".join(map(str, seed))).random
        self._bits = np.random.PCG64(int(self._random() * 2**53))

    def pick(self, items: Sequence[Item]) -> Item:
        return items[int(self._random() * len(items))]

    def uniform(self, count: int) -> np.ndarray:
        return (self._bits.random_raw(count) >> np.uint64(11)).astype(np.int64) * 2.0**-53

    def below(self, limits: np.ndarray) -> np.ndarray:
        return (self.uniform(len(limits)) * limits).astype(np.int64)


class Mixture(NamedTuple):
    """Corpora that lie end to end in a token store, each to supply a share of the pairs whatever its size."""

    sizes: Sequence[int]
    weights: Sequence[float]

    def pairs(self, seed: int, start: int, stop: int) -> np.ndarray:
        """The numbers of about `stop - start` pairs, for that stretch of an endless stream.

        Each corpus goes through its own pairs again and again, in a new order each time, at its own pace.
        """
        drawn, first_pair = [], 0
        for corpus, (size, weight) in enumerate(zip(self.sizes, self.weights, strict=True)):
            share = weight / sum(self.weights)
            drawn.append(first_pair + _stretch(size, math.ceil(start * share), math.ceil(stop * share), seed, corpus))
            first_pair += size
        pairs = np.concatenate(drawn)
        return pairs[shuffled(len(pairs), seed, "mixture", start)] if len(pairs) else pairs


def _stretch(size: int, start: int, stop: int, seed: int, corpus: int) -> np.ndarray:
    """Items `start` to `stop` of one permutation of range(size) after another, though not in their order."""
    first_round, skipped = divmod(start, size)
    last_round, taken = divmod(stop, size)
    if first_round == last_round:
        return shuffled(size, seed, "corpus", corpus, first_round, start=skipped, stop=taken)
    whole_rounds = last_round - first_round - 1
    return np.concatenate(
        [
            shuffled(size, seed, "corpus", corpus, first_round, start=skipped),
            np.arange(size * whole_rounds) % size,
            shuffled(size, seed, "corpus", corpus, last_round, stop=taken),
        ]
    )
