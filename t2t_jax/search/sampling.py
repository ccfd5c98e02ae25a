"""Seeded sampling."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt

from t2t_jax.search.search import (
    Hypotheses,
    Position,
    State,
    StepFn,
    StepwiseSearch,
    check_limits,
    check_logits,
    filled,
)
from t2t_jax.search.top_k import in_blocks

PROBABILITY_BITS = 30  # A float32 from 0 to 1 uses no higher bit.


def sample(
    step: StepFn,
    state: State,
    limits: Int[Array, " B"],
    key: Array,
    *,
    max_length: int,
    eos_id: int,
    num_samples: int = 1,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    prefix: Int[Array, "B _"] | None = None,
    min_length: int = 0,
    banned_ids: Sequence[int] = (),
    wildcard_ids: Sequence[int] = (),
    no_repeat_ngram: int = 0,
) -> Hypotheses:
    """Draws outputs at random from any model. The arguments that are not listed are those of `beam_search`.

    Args:
        key: One JAX random key, or one for each row, [B], which makes a row's draws independent of its batch.
        num_samples: The number of independent samples for each row. It is the size W of the arrays that `step` gets.
        temperature: Divides the logits.
        top_k: Draws from this many of the likeliest tokens.
        top_p: Draws from the fewest likeliest tokens whose probabilities add up to this.

    Returns:
        The draws in no order, with ids of shape [B, W, max_length]. Their score is the model's own log-probability.
    """
    check_limits(limits, prefix)
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    if not 0 < top_p <= 1 or (top_k is not None and top_k < 1):
        raise ValueError(f"top_p must be in (0, 1] and top_k at least 1, not {top_p} and {top_k}")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.ndim == 0:
        key = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.zeros_like(limits) + jnp.arange(limits.shape[0]))
    sampler = Sampler(
        step=step,
        max_length=max_length,
        eos_id=eos_id,
        num_samples=num_samples,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_length=min_length,
        banned_ids=banned_ids,
        wildcard_ids=wildcard_ids,
        no_repeat_ngram=no_repeat_ngram,
        key_type=jax.random.key_impl(key),
    )
    return sampler.finish(sampler.start(state, limits, prefix, key))


class Draws(NamedTuple):
    """The state of W draws for each of B rows."""

    model_state: State
    key_data: UInt[Array, "B _"]
    previous: Int[Array, "B W"]
    finished: Hypotheses  # as far as they have been drawn
    live: Bool[Array, "B W"]
    done: Bool[Array, " B"]
    limits: Int[Array, " B"]
    prefix: Int[Array, "B _"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler(StepwiseSearch):
    """The settings that `sample` describes, and its steps."""

    num_samples: int = 1
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    key_type: Any = None  # the generator that the keys are for, if not JAX's default

    def start(
        self, model_state: State, limits: Int[Array, " B"], prefix: Int[Array, "B _"] | None, keys: Array
    ) -> Draws:
        limits = jnp.minimum(limits, self.max_length)
        zeros = filled(limits, (self.num_samples,), 0, jnp.int32)
        ids = filled(limits, (self.num_samples, self.max_length), 0, jnp.int32)
        return Draws(
            model_state=model_state,
            key_data=jax.random.key_data(keys),
            previous=zeros,
            finished=Hypotheses(ids, zeros, zeros.astype(jnp.float32), zeros.astype(jnp.float32)),
            live=zeros < limits[:, None],
            done=limits <= 0,
            limits=limits,
            prefix=prefix,
        )

    def advance(self, position: Position, draws: Draws) -> Draws:
        logits, model_state = self.step(draws.model_state, draws.previous, position)
        check_logits(logits, draws.previous)
        logits = logits.astype(jnp.float32)
        allowed = self.restrict(logits, position, draws.prefix, draws.finished.ids)
        allowed = truncate(allowed / self.temperature, self.top_k, self.top_p)
        positions = jnp.zeros_like(draws.limits) + position
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(draws.key_data, impl=self.key_type), positions)
        tokens = jax.vmap(_draw)(keys, allowed)

        log_prob = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0] - jax.nn.logsumexp(logits, axis=-1)
        log_probs = draws.finished.log_probs + jnp.where(draws.live, log_prob, 0)
        is_written = draws.live[..., None] & (jnp.arange(self.max_length) == positions[:, None, None])
        ids = jnp.where(is_written, tokens[..., None], draws.finished.ids)
        finished = Hypotheses(ids, draws.finished.lengths + draws.live, log_probs, scores=log_probs)
        live = draws.live & (tokens != self.eos_id) & (positions + 1 < draws.limits)[:, None]
        return draws._replace(
            model_state=model_state, previous=tokens, finished=finished, live=live, done=~live.any(axis=1)
        )


def _draw(key: Array, logits: Float[Array, "W V"]) -> Int[Array, " W"]:
    """Draws a block of ids and then an id in it, which takes far fewer random numbers than one for each id."""
    block_key, id_key = jax.random.split(key)
    blocks = in_blocks(logits)
    numbers = jax.random.categorical(block_key, jax.nn.logsumexp(blocks, axis=-1))
    block = jnp.take_along_axis(blocks, numbers[:, None, None], axis=1)[:, 0]
    return (numbers * blocks.shape[-1] + jax.random.categorical(id_key, block)).astype(jnp.int32)


def truncate(logits: Float[Array, "... V"], top_k: int | None, top_p: float) -> Float[Array, "... V"]:
    """Keeps the `top_k` likeliest tokens, and of those the fewest whose share reaches `top_p`."""
    if top_k is not None and top_k < logits.shape[-1]:
        best, _ = jax.lax.top_k(logits, top_k)
        logits = jnp.where(logits >= best[..., -1:], logits, -jnp.inf)
    if top_p < 1:
        shares = jax.nn.softmax(logits)
        logits = jnp.where(shares >= _smallest_share_kept(shares, top_p), logits, -jnp.inf)
    return logits


def _smallest_share_kept(shares: Float[Array, "... V"], top_p: float) -> Float[Array, "... 1"]:
    """The highest threshold at which the shares that reach it add up to `top_p`.

    Sorting the vocabulary would take longer than the model's step. Positive floats are ordered as their bits are, so
    the threshold is found one bit at a time.
    """

    def try_bit(count: Array, bits: Array) -> Array:
        higher = bits | (jnp.int32(1) << (PROBABILITY_BITS - 1 - count.astype(jnp.int32)))
        kept = shares.sum(axis=-1, keepdims=True, where=shares >= higher.view(jnp.float32))
        return jnp.where(kept >= top_p, higher, bits)

    no_bits = jnp.zeros_like(shares[..., :1], jnp.int32)
    return jax.lax.fori_loop(jnp.int32(0), PROBABILITY_BITS, try_bit, no_bits).view(jnp.float32)
