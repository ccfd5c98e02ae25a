"""Packed rows of random ids, for testing and timing devices without a corpus."""

import numpy as np

from t2t_jax.batch import Batch, Tokens

SENTENCE_TOKENS = 30  # about the mean of WMT's


def random_batch(rows: int, row_lengths: tuple[int, int], vocab_size: int, seed: int = 0) -> Batch:
    """Rows with several sentences of unequal lengths, of which each ends in up to a twentieth of padding."""
    rng = np.random.default_rng(seed)
    sentences = max(2, min(row_lengths) // SENTENCE_TOKENS)
    source, target = (_random_side(rng, rows, length, sentences, vocab_size) for length in row_lengths)
    return Batch(source, target)


def _random_side(rng: np.random.Generator, rows: int, length: int, sentences: int, vocab_size: int) -> Tokens:
    tokens = Tokens(*np.zeros((3, rows, length), np.int32))
    for row in range(rows):
        used = length - rng.integers(0, max(1, length // 20), endpoint=True)
        ends = [*np.sort(rng.choice(np.arange(1, used), sentences - 1, replace=False)), used]
        for segment, (start, end) in enumerate(zip([0, *ends], ends, strict=False), 1):
            tokens.ids[row, start:end] = rng.integers(0, vocab_size, end - start)
            tokens.segments[row, start:end] = segment
            tokens.positions[row, start:end] = np.arange(end - start)
    return tokens
