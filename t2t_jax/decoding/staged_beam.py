"""The beam search of `beam.py` with less work: it sorts fewer logits, and can leave finished rows behind."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t2t_jax.decoding.beam import Beams, BeamSearch, Extensions, length_penalty
from t2t_jax.decoding.search import Hypotheses, ReorderFn, State, StepFn, check_limits, gather_beams

BLOCK_SIZE = 64  # of logits, where that divides the vocabulary


def beam_search(
    step: StepFn,
    state: State,
    limits: Int[Array, " B"],
    *,
    max_length: int,
    eos_id: int,
    beam_size: int = 4,
    alpha: float = 0.6,
    nbest: int = 1,
    penalty: Callable[[Array, float], Array] = length_penalty,
    prefix: Int[Array, "B _"] | None = None,
    min_length: int = 0,
    banned_ids: Sequence[int] = (),
    reorder: ReorderFn = gather_beams,
    shrink_to: Sequence[int] = (),
    grow: tuple[int, Callable[[State], State]] | None = None,
) -> Hypotheses:
    """Searches any model for its best outputs, by log P / penalty(length, alpha).

    Args:
        step: From (state, previous tokens [B, W], position) to (logits [B, W, V], state).
        state: What `step` starts from: a tree of arrays with a leading axis of B.
        limits: Each row's most tokens, [B]. A hypothesis that reaches the limit ends there.
        max_length: A static bound on `limits`, T.
        eos_id: The end token.
        beam_size: The number of live hypotheses a row, W. With 1 the search is greedy.
        alpha: The exponent of the penalty.
        nbest: How many hypotheses to return for each row, at most W.
        penalty: `length_penalty`, `power_penalty`, or another function that grows with the length.
        prefix: Tokens that each row must start with, [B, any], padded with -1.
        min_length: The number of tokens that must come before the end token.
        banned_ids: Tokens that never come. Like `prefix`, they leave the others' probabilities as they are.
        reorder: Makes hypothesis w of `state` go on from hypothesis `parents[:, w]`. The default suits a
            state whose arrays are all [B, W, ...].
        shrink_to: Falling numbers of rows. As soon as the unfinished rows fit in one, the search goes on with
            those alone. The result is the same, but `step` is compiled for each number.
        grow: (n, function), if `state` has room for only n steps and the function makes room for the rest.
            It is applied at the last number of `shrink_to`, so rows that are unfinished after n steps go on
            in groups of that size.

    Returns:
        Each row's `nbest` hypotheses, best first, with ids of shape [B, nbest, T].

    Examples:
        >>> def step(state, previous, position):  # after token 0 comes 1, then 2, then the end token
        ...     return 10 * jax.nn.one_hot((previous + 1) % 3, 3), state
        >>> beam_search(step, None, jnp.array([4]), max_length=4, eos_id=0, beam_size=2).ids.tolist()
        [[[1, 2, 0, 0]]]
    """
    check_limits(limits, prefix)
    if not 1 <= nbest <= beam_size:
        raise ValueError(f"nbest must be from 1 to beam_size ({beam_size}), not {nbest}")
    search = BeamSearch(
        step=step,
        max_length=max_length,
        eos_id=eos_id,
        beam_size=beam_size,
        alpha=alpha,
        nbest=nbest,
        penalty=penalty,
        min_length=min_length,
        banned_ids=banned_ids,
        reorder=reorder,
        select=best_extensions_by_block,
    )
    room, make_room = grow or (max_length, lambda state: state)

    def finish(position: Array | int, beams: Beams, smaller_sizes: Sequence[int]) -> Hypotheses:
        """Takes `beams` from `position` to the end."""
        if len(smaller_sizes) == 0:
            beams = beams._replace(model_state=make_room(beams.model_state))
            _, beams = search.advance_while(lambda _, beams: ~beams.done.all(), position, beams)
            return beams.finished
        size, *still_smaller = smaller_sizes

        def needs_all_rows(position: Array, beams: Beams) -> Array:
            return (jnp.sum(~beams.done) > size) & (position < room)

        position, beams = search.advance_while(needs_all_rows, position, beams)

        # One group holds all the unfinished rows, unless the state ran out of room first.
        def finish_group(loop: tuple[Array, Hypotheses]) -> tuple[Array, Hypotheses]:
            done, finished = loop
            rows = jnp.argsort(done)[:size]  # unfinished rows sort first
            group = jax.tree.map(lambda x: x[rows], beams._replace(done=done, finished=finished))
            found = finish(position, group, still_smaller)
            return done.at[rows].set(True), jax.tree.map(lambda old, new: old.at[rows].set(new), finished, found)

        def any_unfinished(loop: tuple[Array, Hypotheses]) -> Array:
            done, _ = loop
            return ~done.all()

        _, finished = jax.lax.while_loop(any_unfinished, finish_group, (beams.done, beams.finished))
        return finished

    start = search.start(state, limits, prefix)
    return finish(0, jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, start), shrink_to)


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
