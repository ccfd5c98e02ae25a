"""Many sequences of ids in one array, so that a window's sentences are changed without a loop over them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[7, 2] and [2, 3] give [7, 8, 2, 3, 4]."""
    places = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    places += np.arange(len(places))
    return places


class Ragged:
    """Sequences that lie end to end in `ids`."""

    def __init__(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        self.ids, self.lengths = ids, lengths
        self.ends = lengths.cumsum()
        self.starts = self.ends - lengths

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "Ragged":
        ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int32)
        return cls(ids, np.fromiter(map(len, sequences), np.int64))

    @classmethod
    def cut(cls, ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """These stretches of `ids`."""
        return cls(ids[ranges(starts, lengths)].astype(np.int32, copy=False), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, indices: np.ndarray) -> "Ragged":
        return Ragged.cut(self.ids, self.starts[indices], self.lengths[indices])

    def places(self, indices: np.ndarray) -> np.ndarray:
        """Where these sequences are in `ids`."""
        return ranges(self.starts[indices], self.lengths[indices])

    def owners(self, places: np.ndarray) -> np.ndarray:
        """The sequence that each of these places is in."""
        return self.ends.searchsorted(places, side="right")

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each sequence, the sum of its ids' `values`."""
        sums = np.zeros(len(self.ids) + 1, np.int64)
        values[self.ids].cumsum(out=sums[1:])
        return sums[self.ends] - sums[self.starts]

    def lengths_after(self, edits: "Edits") -> np.ndarray:
        growth = edits.new.lengths - (edits.stop - edits.start)
        return self.lengths + np.bincount(edits.sentence, growth, len(self)).astype(np.int64)

    def edited(self, edits: "Edits") -> "Ragged":
        edits = edits.take(np.lexsort((edits.stop, edits.start, edits.sentence)))
        removed = edits.stop - edits.start
        kept = np.delete(self.ids, ranges(edits.start, removed))
        places_in_kept = np.repeat(edits.stop - removed.cumsum(), edits.new.lengths)
        return Ragged(np.insert(kept, places_in_kept, edits.new.ids), self.lengths_after(edits))


class Edits(NamedTuple):
    """Stretches of a `Ragged`'s `ids`, none of which overlaps another, and what is to take the place of each."""

    sentence: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    new: Ragged

    @classmethod
    def together(cls, parts: Sequence["Edits"]) -> "Edits":
        sentence, start, stop, new = zip(NO_EDITS, *parts, strict=True)
        ids, lengths = np.concatenate([each.ids for each in new]), np.concatenate([each.lengths for each in new])
        return cls(np.concatenate(sentence), np.concatenate(start), np.concatenate(stop), Ragged(ids, lengths))

    def take(self, indices: np.ndarray) -> "Edits":
        return Edits(self.sentence[indices], self.start[indices], self.stop[indices], self.new.take(indices))


NO_EDITS = Edits(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64), Ragged.of([]))
Pairs = Sequence[Ragged]  # the sources and the targets
PairEdits = tuple[Edits, Edits]
