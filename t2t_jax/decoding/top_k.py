"""Finds a beam's best extensions without sorting all the logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t2t_jax.decoding.beam import Extensions
from t2t_jax.decoding.search import gather_beams

BLOCK_SIZE = 64  # of logits, where that divides the vocabulary


def best_extensions_by_block(logits: Float[Array, "B W V"], offsets: Float[Array, "B W"], count: int) -> Extensions:
    """`best_extensions`, sorting only the `count` blocks with the highest maxima, in which the best must lie."""
    row_of = jnp.arange(offsets.size).reshape(offsets.shape)
    return best_extensions_of_rows(logits.reshape(offsets.size, -1), row_of, offsets, count)


def best_extensions_of_rows(
    logits: Float[Array, "N V"], row_of: Int[Array, "B W"], offsets: Float[Array, "B W"], count: int
) -> Extensions:
    """The same, where `row_of` says which row of `logits` each hypothesis has."""
    (sentences, beam_size), vocab_size = offsets.shape, logits.shape[-1]
    size = _block_size(vocab_size)
    blocks_a_beam = -(-vocab_size // size)
    logits = jnp.pad(logits, ((0, 0), (0, blocks_a_beam * size - vocab_size)), constant_values=-jnp.inf)
    blocks = logits.reshape(-1, blocks_a_beam, size)
    maxima = (blocks.max(axis=-1)[row_of] + offsets[..., None]).reshape(sentences, -1)
    _, best_blocks = jax.lax.top_k(maxima, min(count, beam_size * blocks_a_beam))
    parents, block_numbers = jnp.divmod(best_blocks, blocks_a_beam)
    candidates = blocks[gather_beams(row_of, parents), block_numbers] + gather_beams(offsets, parents)[..., None]
    log_probs, picks = jax.lax.top_k(candidates.reshape(sentences, -1), count)
    parents, block_numbers = gather_beams((parents, block_numbers), picks // size)
    return Extensions(log_probs, parents, tokens=block_numbers * size + picks % size)


def _block_size(vocab_size: int) -> int:
    """A divisor of the vocabulary near `BLOCK_SIZE`, if there is one, because padding costs a copy."""
    divisors = [size for size in range(16, 257) if vocab_size % size == 0]
    return min(divisors, key=lambda size: abs(size - BLOCK_SIZE), default=BLOCK_SIZE)
