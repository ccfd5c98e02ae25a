"""Finds a beam's best extensions: plainly, and then without sorting all the logits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t2t_jax.search.search import gather_beams

BLOCK_SIZE = 64  # of logits, where that divides the vocabulary


class Extensions(NamedTuple):
    """For each row, K ways to make a hypothesis one token longer, best first."""

    log_probs: Float[Array, "B K"]
    parents: Int[Array, "B K"]  # which hypothesis is extended
    tokens: Int[Array, "B K"]


def best_extensions(logits: Float[Array, "B W V"], offsets: Float[Array, "B W"], count: int) -> Extensions:
    """The `count` best in each row, where an extension's log-probability is its logit plus its parent's offset."""
    rows, _, vocab_size = logits.shape
    log_probs, indices = jax.lax.top_k((logits + offsets[..., None]).reshape(rows, -1), count)
    return Extensions(log_probs, parents=indices // vocab_size, tokens=indices % vocab_size)


def best_extensions_by_block(logits: Float[Array, "B W V"], offsets: Float[Array, "B W"], count: int) -> Extensions:
    """`best_extensions`, sorting only the `count` blocks with the highest maxima, in which the best must lie."""
    blocks = in_blocks(logits)
    sentences, _, blocks_a_beam, size = blocks.shape

    def take(parents: Array, numbers: Array) -> Array:
        return gather_beams(blocks.reshape(sentences, -1, size), parents * blocks_a_beam + numbers)

    return _best_of_blocks(blocks.max(axis=-1), take, offsets, count)


def best_extensions_of_rows(
    logits: Float[Array, "V N"], row_of: Int[Array, "B W"], offsets: Float[Array, "B W"], count: int
) -> Extensions:
    """The same for logits with a column for each computed row. `row_of` says which one each hypothesis has."""
    blocks = in_blocks(logits, axis=0)

    def take(parents: Array, numbers: Array) -> Array:
        return blocks[numbers, :, gather_beams(row_of, parents)]

    return _best_of_blocks(blocks.max(axis=1).T[row_of], take, offsets, count)


def _best_of_blocks(
    maxima: Float[Array, "B W blocks"], take: Callable[[Array, Array], Array], offsets: Float[Array, "B W"], count: int
) -> Extensions:
    """`take` gives the logits of some blocks, from the beam that each belongs to and its number there."""
    sentences, beam_size, blocks_a_beam = maxima.shape
    maxima = (maxima + offsets[..., None]).reshape(sentences, -1)
    _, best_blocks = jax.lax.top_k(maxima, min(count, beam_size * blocks_a_beam))
    parents, block_numbers = jnp.divmod(best_blocks, blocks_a_beam)
    candidates = take(parents, block_numbers) + gather_beams(offsets, parents)[..., None]
    size = candidates.shape[-1]
    log_probs, picks = jax.lax.top_k(candidates.reshape(sentences, -1), count)
    parents, block_numbers = gather_beams((parents, block_numbers), picks // size)
    return Extensions(log_probs, parents, tokens=block_numbers * size + picks % size)


def in_blocks(logits: Array, axis: int = -1) -> Array:
    """Cuts the vocabulary's axis into two: blocks, and the ids in a block. The last block is padded with -inf."""
    axis %= logits.ndim
    vocab_size = logits.shape[axis]
    size = _block_size(vocab_size)
    padding = [(0, -vocab_size % size if each == axis else 0) for each in range(logits.ndim)]
    padded = jnp.pad(logits, padding, constant_values=-jnp.inf)
    return padded.reshape(*logits.shape[:axis], -1, size, *logits.shape[axis + 1 :])


def _block_size(vocab_size: int) -> int:
    """A divisor of the vocabulary near `BLOCK_SIZE`, if there is one, because padding costs a copy."""
    divisors = [size for size in range(16, 257) if vocab_size % size == 0]
    return min(divisors, key=lambda size: abs(size - BLOCK_SIZE), default=BLOCK_SIZE)
