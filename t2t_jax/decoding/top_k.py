"""Finds a beam's best extensions without sorting all the logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from t2t_jax.decoding.beam import Extensions
from t2t_jax.decoding.search import gather_beams

BLOCK_SIZE = 64  # of logits, where that divides the vocabulary


def best_extensions_by_block(logits: Float[Array, "B W V"], offsets: Float[Array, "B W"], count: int) -> Extensions:
    """`best_extensions`, sorting only the `count` blocks with the highest maxima, in which the best must lie."""
    rows, beam_size, vocab_size = logits.shape
    size = _block_size(vocab_size)
    blocks_a_beam = -(-vocab_size // size)
    logits = jnp.pad(logits, ((0, 0), (0, 0), (0, blocks_a_beam * size - vocab_size)), constant_values=-jnp.inf)
    blocks, block_offsets = logits.reshape(rows, -1, size), offsets.repeat(blocks_a_beam, axis=1)
    _, best_blocks = jax.lax.top_k(blocks.max(axis=-1) + block_offsets, min(count, beam_size * blocks_a_beam))
    candidates = gather_beams(blocks, best_blocks) + gather_beams(block_offsets, best_blocks)[..., None]
    log_probs, picks = jax.lax.top_k(candidates.reshape(rows, -1), count)
    block = gather_beams(best_blocks, picks // size)
    return Extensions(log_probs, parents=block // blocks_a_beam, tokens=block % blocks_a_beam * size + picks % size)


def _block_size(vocab_size: int) -> int:
    """A divisor of the vocabulary near `BLOCK_SIZE`, if there is one, because padding costs a copy."""
    divisors = [size for size in range(16, 257) if vocab_size % size == 0]
    return min(divisors, key=lambda size: abs(size - BLOCK_SIZE), default=BLOCK_SIZE)
