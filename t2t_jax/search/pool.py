"""Runs a search over many sentences, with no row waiting for the longest.

A pool has a fixed number of slots, each with one sentence at a position of its own. When a sentence's search ends,
the next sentence in the queue takes its slot. So one small program serves a queue of any length.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from t2t_jax.search.search import Hypotheses, Progress, State, StepwiseSearch


class PoolShape(NamedTuple):
    slots: int  # the sentences that are searched at once
    refill: int  # how many new sentences enter at once
    cache_steps: int  # the model's state for one sentence holds this many steps of W hypotheses


class Outcome(NamedTuple):
    """What a pool gives for each of the Q sentences of its queue."""

    hypotheses: Hypotheses
    outgrew_pool: Bool[Array, " Q"]  # if so, its search was broken off, and its hypotheses do not count


class _Pool(NamedTuple):
    progress: Progress
    positions: Int[Array, " B"]
    sentences: Int[Array, " B"]  # each slot's index in the queue


def search_queue(
    search: StepwiseSearch, shape: PoolShape, queue: State, count: Int[Array, ""], start: Callable[[State], Progress]
) -> Outcome:
    """Searches for the first `count` sentences of a queue.

    Args:
        search: Its `step` gets a position for each row.
        shape: The pool's sizes.
        queue: Arrays with a row for each of Q sentences, where Q is a multiple of `shape.refill`.
        count: How many of them are real. `start` must give the others a limit of 0.
        start: From some rows of `queue` to their search's state before the first step.
    """
    capacity = len(jax.tree.leaves(queue)[0])

    def is_free(pool: _Pool) -> Bool[Array, " B"]:
        return pool.progress.done | search.is_full(pool.progress, pool.positions, shape.cache_steps)

    def advance(pool: _Pool) -> _Pool:
        """A slot that is free, or that has to wait, is shown to the search as done, and stays as it is."""
        moves = search.takes_step(pool.progress._replace(done=is_free(pool)))
        new = search.advance(pool.positions, pool.progress._replace(done=~moves))
        progress = _where(moves, new._replace(model_state=None), pool.progress._replace(model_state=None))
        return _Pool(progress._replace(model_state=new.model_state), pool.positions + moves, pool.sentences)

    def admit(pool: _Pool, first: Array) -> _Pool:
        sentences = first + jnp.arange(shape.refill)
        newcomers = _Pool(start(_rows(queue, first, shape.refill)), jnp.zeros_like(sentences), sentences)
        (slots,) = jnp.nonzero(is_free(pool), size=shape.refill)
        return jax.tree.map(lambda old, new: old.at[slots].set(new, unique_indices=True), pool, newcomers)

    def refill_and_advance(turn: Array, state: tuple[_Pool, Outcome]) -> tuple[_Pool, Outcome]:
        pool, outcome = state
        first = turn * shape.refill
        wanted = jnp.where(first + shape.refill < count, shape.refill, shape.slots)  # in the end, all of them
        pool = jax.lax.while_loop(lambda pool: is_free(pool).sum() < wanted, advance, admit(pool, first))
        # What is written for a search that is still under way is overwritten when it has ended.
        found = Outcome(pool.progress.finished, outgrew_pool=~pool.progress.done)
        return pool, jax.tree.map(lambda old, new: old.at[pool.sentences].set(new), outcome, found)

    shapes = jax.eval_shape(start, _rows(queue, 0, shape.refill))
    empty = _zeros(shapes, shape.slots)._replace(done=jnp.ones(shape.slots, bool))
    nowhere = jnp.full(shape.slots, capacity)  # JAX drops what is written past an array's end
    pool = _Pool(empty, positions=jnp.zeros_like(nowhere), sentences=nowhere)
    outcome = Outcome(_zeros(shapes.finished, capacity), outgrew_pool=jnp.zeros(capacity, bool))
    turns = (count + shape.refill - 1) // shape.refill
    _, outcome = jax.lax.fori_loop(0, turns, refill_and_advance, (pool, outcome))
    return outcome


def _rows(tree: State, first: Array | int, count: int) -> State:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, count), tree)


def _where(condition: Bool[Array, " B"], one: State, other: State) -> State:
    return jax.tree.map(lambda x, y: jnp.where(condition.reshape(-1, *(1,) * (x.ndim - 1)), x, y), one, other)


def _zeros(shapes: State, rows: int) -> State:
    return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), shapes)
