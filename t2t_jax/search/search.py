"""What a search needs of a model, what it gives back, and the steps that all searches share."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jaxtyping import Array, Bool, Float, Int

WILDCARD = -2  # in a prefix, which is padded with -1: any one of `wildcard_ids`
State = Any  # a tree of arrays, each with a leading axis of B
Position = Int[Array, ""] | Int[Array, " B"]  # one for all rows, except in a pool, where each has its own
Progress = Any  # a search's own state: a NamedTuple of such trees, with `model_state`, `finished` and `done`
StepFn = Callable[[State, Int[Array, "B W"], Position], tuple[Float[Array, "B W V"], State]]
"""From (state, previous tokens, position) to (logits, state). The previous tokens at position 0 are zeros."""
ReorderFn = Callable[[State, Int[Array, "B W"]], State]
"""From (state, parents) to the state in which hypothesis w goes on from hypothesis `parents[:, w]`."""


class Hypotheses(NamedTuple):
    """A search's output for B rows. Beam search puts the best first. A missing hypothesis has a score of -inf."""

    ids: Int[Array, "B W T"]
    lengths: Int[Array, "B W"]  # counting the end token, which one that was cut off at its limit lacks
    log_probs: Float[Array, "B W"]
    scores: Float[Array, "B W"]  # what they are ranked by


export.register_namedtuple_serialization(Hypotheses, serialized_name="t2t_jax.Hypotheses")


class LiveRows(NamedTuple):
    """Gives each live hypothesis of [B, W] one of N rows. What is computed for the others means nothing."""

    sentences: Int[Array, " N"]
    beams: Int[Array, " N"]
    row_of: Int[Array, "B W"]

    @classmethod
    def of(cls, is_live: Bool[Array, "B W"], count: int) -> "LiveRows":
        row_of = jnp.cumsum(is_live).reshape(is_live.shape) - 1
        places = jnp.argmax(row_of.reshape(1, -1) == jnp.arange(count)[:, None], axis=1)
        return cls(*jnp.divmod(places, is_live.shape[1]), row_of.clip(0, count - 1))

    def collect(self, x: Array) -> Array:
        """From [B, W, ...] to [N, ...]."""
        return x[self.sentences, self.beams]

    def spread(self, x: Array) -> Array:
        """From [N, ...] to [B, W, ...]."""
        return x[self.row_of]


StepLiveFn = Callable[[State, Int[Array, "B W"], Position, LiveRows], tuple[Float[Array, "N V"], State]]
"""A `StepFn` with logits for some hypotheses only. A sentence without any must be able to take that step later."""


class Decoder(NamedTuple):
    """All that a search needs of a model."""

    step: Callable[..., tuple[Array, State]]  # a `StepFn`, or for a `LiveSearch` a `StepLiveFn`
    state: State  # before the first step
    reorder: ReorderFn
    is_full: Callable[[State, Position], Bool[Array, " B"]] | None = None  # for a `LiveSearch`


class Constraint(Protocol):
    """Rules for a search's output. It must be hashable, because a search is compiled for it."""

    @property
    def banned_ids(self) -> tuple[int, ...]: ...

    def apply(self, decoder: Decoder, word_counts: Int[Array, "B W"]) -> Decoder:
        """A decoder that gives no probability to what the rules forbid, for sources with this many words."""


def combine(decoders: Sequence[Decoder]) -> Decoder:
    """The decoder that predicts the mean of these decoders' probabilities. Its state is the tuple of theirs."""

    def step(states: State, *arguments: Any) -> tuple[Array, State]:
        outputs = [decoder.step(state, *arguments) for decoder, state in zip(decoders, states, strict=True)]
        logits, next_states = zip(*outputs, strict=True)
        return mean_of_probabilities(logits), next_states

    def reorder(states: State, parents: Array) -> State:
        return tuple(decoder.reorder(state, parents) for decoder, state in zip(decoders, states, strict=True))

    first_is_full = decoders[0].is_full  # All the states fill alike.
    is_full = first_is_full and (lambda states, position: first_is_full(states[0], position))
    return Decoder(step, tuple(decoder.state for decoder in decoders), reorder, is_full)


def mean_of_probabilities(logits: Sequence[Float[Array, "... V"]]) -> Float[Array, "... V"]:
    """From each model's logits to the logits of their mean distribution. A single model's stay as they are."""
    if len(logits) == 1:
        return logits[0]
    log_probs = jnp.stack([jax.nn.log_softmax(each) for each in logits])
    return jax.nn.logsumexp(log_probs, axis=0) - math.log(len(logits))


def gather_beams(state: State, parents: Int[Array, "B W"]) -> State:
    """Picks hypotheses from a tree whose arrays are all [B, W, ...]."""

    def take(x: Array) -> Array:
        return jnp.take_along_axis(x, parents.reshape(parents.shape + (1,) * (x.ndim - 2)), axis=1, mode="clip")

    return jax.tree.map(take, state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepwiseSearch(abc.ABC):
    """What beam search and sampling share: a model's step, and the rules for its output that `beam_search` lists."""

    step: StepFn
    max_length: int
    eos_id: int
    min_length: int = 0
    banned_ids: Sequence[int] | Int[Array, " _"] = ()
    wildcard_ids: Sequence[int] = ()
    no_repeat_ngram: int = 0

    @abc.abstractmethod
    def advance(self, position: Position, progress: Progress, /) -> Progress:
        """Chooses the tokens at `position`."""

    def finish(self, progress: Progress) -> Hypotheses:
        """Advances from the start until every row is done."""

        def goes_on(loop: tuple[Array, Progress]) -> Array:
            _, progress = loop
            return ~progress.done.all()

        def advance(loop: tuple[Array, Progress]) -> tuple[Array, Progress]:
            position, progress = loop
            return position + 1, self.advance(position, progress)

        _, progress = jax.lax.while_loop(goes_on, advance, (jnp.int32(0), progress))
        return progress.finished

    def takes_step(self, progress: Progress) -> Bool[Array, " B"]:
        """The rows that `advance` can take one step further."""
        return ~progress.done

    def is_full(self, progress: Progress, position: Position, cache_steps: int) -> Bool[Array, " B"]:
        """The rows in which a model's state for `cache_steps` steps cannot hold the step at `position`."""
        return position >= cache_steps

    def restrict(
        self,
        logits: Float[Array, "B W V"],
        position: Position,
        prefix: Int[Array, "B _"] | None,
        written: Int[Array, "B W T"],
    ) -> Float[Array, "B W V"]:
        """Sets the logits of tokens that may not come next to -inf. `written` has the tokens so far."""
        ids, position = jnp.arange(logits.shape[-1]), jnp.reshape(position, (-1, 1, 1))
        restricted = logits
        if self.min_length or len(self.banned_ids):  # adding only zeros would still copy the logits
            ends_too_early = (ids == self.eos_id) & (position < self.min_length)
            restricted = logits + jnp.where(_is_one_of(self.banned_ids, len(ids)) | ends_too_early, -jnp.inf, 0)
        if 0 < self.no_repeat_ngram <= written.shape[-1]:
            restricted = _without_repeats(restricted, written, position, self.no_repeat_ngram)
        if prefix is None or prefix.shape[1] == 0:
            return restricted
        is_next = jnp.arange(prefix.shape[1]) == position
        if len(self.wildcard_ids):
            at_wildcard = (is_next & (prefix[:, None, :] == WILDCARD)).any(axis=-1, keepdims=True)
            restricted = jnp.where(at_wildcard & ~_is_one_of(self.wildcard_ids, len(ids)), -jnp.inf, restricted)
        forced_id = jnp.where(is_next, prefix[:, None, :], -1).max(axis=-1, keepdims=True)
        return jnp.where(forced_id >= 0, jnp.where(ids == forced_id, logits, -jnp.inf), restricted)


def _is_one_of(ids: Sequence[int] | Array, vocab_size: int) -> Bool[Array, " V"]:
    """Ids that are outside the vocabulary are ignored."""
    indices = ids if isinstance(ids, jax.Array) else np.asarray(ids, np.int32)
    return jnp.zeros(vocab_size, bool).at[indices].set(True, mode="drop", wrap_negative_indices=False)


def _without_repeats(
    logits: Float[Array, "B W V"], written: Int[Array, "B W T"], position: Int[Array, "#B 1 1"], size: int
) -> Float[Array, "B W V"]:
    """Bans each token that would complete an n-gram of this size that its hypothesis already has."""
    starts = written.shape[-1] - size + 1
    is_repeat = jnp.arange(starts) + size <= position
    for at in range(size - 1):
        latest = jnp.take_along_axis(written, position - (size - 1) + at, axis=2, mode="clip")
        is_repeat = is_repeat & (written[..., at : at + starts] == latest)
    banned = jnp.where(is_repeat, written[..., size - 1 :], logits.shape[-1])  # JAX drops an index past the end.
    rows, beams, _ = jnp.indices(banned.shape, sparse=True)
    return logits.at[rows, beams, banned].set(-jnp.inf, mode="drop")


def filled(like: Int[Array, " B"], shape: tuple[int, ...], value: float, dtype: Any) -> Array:
    """[B, *shape] of `value`, spread over devices as `like` is, which a loop's state must be from the start."""
    return jnp.zeros_like(like, dtype).reshape(-1, *(1,) * len(shape)) + jnp.full(shape, value, dtype)


def check_limits(limits: Int[Array, " B"], prefix: Int[Array, "B _"] | None) -> None:
    if jnp.ndim(limits) != 1 or not jnp.issubdtype(jnp.result_type(limits), jnp.integer):
        raise ValueError(f"limits must be one integer a row, not {jnp.result_type(limits)}{jnp.shape(limits)}")
    if prefix is not None and (jnp.ndim(prefix) != 2 or prefix.shape[0] != limits.shape[0]):
        raise ValueError(f"prefix must be [{limits.shape[0]}, length], not {jnp.shape(prefix)}")


def check_logits(logits: Array, previous: Array) -> None:
    if logits.shape[:-1] != previous.shape:
        raise ValueError(f"step must return logits of shape {(*previous.shape, 'V')}, not {logits.shape}")
