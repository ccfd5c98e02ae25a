"""Which pairs come when. The order is a function of the seed and the position, so a run resumes at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t2t_jax.data.shuffle import shuffled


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
