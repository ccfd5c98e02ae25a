"""Which word of a target translates which of its source, as far as counts in a sample of the pairs can tell."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t2t_jax.data.augment.pieces import Words
from t2t_jax.data.augment.ragged import ranges

MOST_MEETINGS = 4_000_000  # of a source word and a target word in one pair; it bounds time and memory
FEWEST_LINKS = 3
LEAST_SHARE_OF_RARER, LEAST_SHARE_OF_COMMONER = 0.5, 0.05  # of the two words' occurrences, that must be linked


class Links(NamedTuple):
    """Words that translate each other, in the order of the sources."""

    source: Words
    target: Words
    occurrences: np.ndarray  # of the source word, in the sample


class _Entries(NamedTuple):
    """One side's words, in the order of their hashes."""

    hash: np.ndarray
    occurrences: np.ndarray
    meaning: np.ndarray  # a number that translations share, or -1


class Lexicon:
    """Gives one meaning to words that are often each other's best match in a pair, by Dice's coefficient."""

    def __init__(self, sources: Words, targets: Words) -> None:
        meetings = _meetings(sources, targets)
        counted = [side.hash[: met.max(initial=-1) + 1] for side, met in zip((sources, targets), meetings, strict=True)]
        distinct = (np.unique(side, return_inverse=True, return_counts=True) for side in counted)
        hashes, kinds, counts = zip(*distinct, strict=True)
        meanings = [np.full(len(each), -1) for each in hashes]
        numbers = itertools.count()
        for source, target in _translations(meetings, kinds, counts):
            known = meanings[0][source], meanings[1][target]
            if min(known) < 0:  # so blauen can join blue and blaue, but two meanings never merge
                meanings[0][source] = meanings[1][target] = max(known) if max(known) >= 0 else next(numbers)
        self.size = next(numbers)
        self._sides = [
            _Entries(*(field[meaning >= 0] for field in (hash_, count, meaning)))
            for hash_, count, meaning in zip(hashes, counts, meanings, strict=True)
        ]

    def links(self, sources: Words, targets: Words) -> Links:
        """The words whose meaning comes exactly once on each side of their pair."""
        keys, words, counts = [], [], []
        for side, entries in zip((sources, targets), self._sides, strict=True):
            entry = entries.hash.searchsorted(side.hash)
            known = np.flatnonzero(entry < len(entries.hash))
            known = known[entries.hash[entry[known]] == side.hash[known]]
            key = side.sentence[known] * self.size + entries.meaning[entry[known]]
            key, first, times = np.unique(key, return_index=True, return_counts=True)
            keys.append(key[times == 1])
            words.append(known[first[times == 1]])
            counts.append(entries.occurrences[entry[words[-1]]])
        _, ours, theirs = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
        order = np.argsort(words[0][ours])
        ours, theirs = ours[order], theirs[order]
        return Links(sources.take(words[0][ours]), targets.take(words[1][theirs]), counts[0][ours])


def _meetings(sources: Words, targets: Words) -> tuple[np.ndarray, np.ndarray]:
    """Each source word with each target word of its pair, up to the limit."""
    first = targets.sentence.searchsorted(sources.sentence)
    partners = targets.sentence.searchsorted(sources.sentence, side="right") - first
    partners = partners[partners.cumsum() <= MOST_MEETINGS]
    return np.repeat(np.arange(len(partners)), partners), ranges(first[: len(partners)], partners)


def _translations(
    meetings: tuple[np.ndarray, np.ndarray], kinds: Sequence[np.ndarray], counts: Sequence[np.ndarray]
) -> list[tuple[int, int]]:
    """Kinds of source and target words, the most often linked first."""
    met = kinds[0][meetings[0]] * len(counts[1]) + kinds[1][meetings[1]]
    couples, couple, together = np.unique(met, return_inverse=True, return_counts=True)
    source, target = np.divmod(couples, len(counts[1]))
    dice = (together / (counts[0][source] + counts[1][target]))[couple]
    is_link = np.ones(len(dice), bool)
    for words, side in zip(meetings, kinds, strict=True):
        best = np.zeros(len(side))
        np.maximum.at(best, words, dice)
        is_link &= dice == best[words]
    links = np.bincount(couple[is_link], minlength=len(couples))
    rarer, commoner = np.sort([counts[0][source], counts[1][target]], axis=0)
    needed = np.maximum(FEWEST_LINKS, np.maximum(LEAST_SHARE_OF_RARER * rarer, LEAST_SHARE_OF_COMMONER * commoner))
    kept = np.flatnonzero(links >= needed)
    kept = kept[np.argsort(-links[kept], kind="stable")]
    return list(zip(source[kept].tolist(), target[kept].tolist(), strict=True))
