"""Keeps a search to linearised trees over the right number of words (paper, section 6.3)."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from t2t_jax.decoding.search import State, StepFn

OTHER, OPEN, CLOSE, WORD, END, SINK = range(6)  # what a token is. The search must ban the one SINK.


class TreeState(NamedTuple):
    inner: State
    words_left: Int[Array, "B W"]
    depth: Int[Array, "B W"]


def only_trees(step: StepFn, token_kinds: Sequence[int]) -> StepFn:
    """Wraps `step` for a `TreeState`.

    The probability of what may not come goes to the sink. Were it shared among the rest, a hypothesis
    that the rules force along would look better than the model finds it.
    """
    kinds = np.array(token_kinds)

    def constrained(state: TreeState, previous: Array, position: Array) -> tuple[Array, TreeState]:
        logits, inner = step(state.inner, previous, position)
        last = jnp.where(position > 0, jnp.asarray(kinds)[previous], OTHER)
        left, depth = state.words_left - (last == WORD), state.depth + (last == OPEN) - (last == CLOSE)
        rules = {
            OPEN: left > 0,
            WORD: (left > 0) & (depth > 0),
            CLOSE: (last != OPEN) & (depth > (left > 0)),
            END: (left == 0) & (depth == 0),
        }
        allowed = sum(rule[..., None] & (kinds == kind) for kind, rule in rules.items()) > 0
        lost = jax.nn.logsumexp(jnp.where(allowed, -jnp.inf, logits), axis=-1, keepdims=True)
        return jnp.where(allowed, logits, jnp.where(kinds == SINK, lost, -jnp.inf)), TreeState(inner, left, depth)

    return constrained
