"""Several models searched as one."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from t2t_jax.decoding.search import Decoder, State


def mean_of_probabilities(logits: Sequence[Float[Array, "... V"]]) -> Float[Array, "... V"]:
    """From each model's logits to the logits of their mean distribution. A single model's stay as they are."""
    if len(logits) == 1:
        return logits[0]
    log_probs = jnp.stack([jax.nn.log_softmax(each) for each in logits])
    return jax.nn.logsumexp(log_probs, axis=0) - math.log(len(logits))


def combine(decoders: Sequence[Decoder]) -> Decoder:
    """The decoder that predicts the mean of these decoders' probabilities. Its state is the tuple of theirs."""

    def step(states: State, previous: Array, position: Array) -> tuple[Array, State]:
        outputs = [decoder.step(state, previous, position) for decoder, state in zip(decoders, states, strict=True)]
        logits, next_states = zip(*outputs, strict=True)
        return mean_of_probabilities(logits), next_states

    def reorder(states: State, parents: Array) -> State:
        return tuple(decoder.reorder(state, parents) for decoder, state in zip(decoders, states, strict=True))

    return Decoder(step, tuple(decoder.state for decoder in decoders), reorder)
