"""The two programs of a search: one encodes a queue of sentences, and the other searches for their outputs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import export
from jaxtyping import Array, Float, Int

from t2t_jax.base.batch import Tokens
from t2t_jax.base.errors import InputError
from t2t_jax.config import DecodeConfig
from t2t_jax.decode.live_step import can_step_live, live_decoder
from t2t_jax.decode.network import Member, Network, cache_width, model_decoder
from t2t_jax.model.cache import Cache
from t2t_jax.search.beam import BeamSearch, length_penalty, power_penalty
from t2t_jax.search.fast import FastSearch, LiveSearch, drops_hypotheses
from t2t_jax.search.pool import Outcome, PoolShape, search_queue
from t2t_jax.search.sampling import Sampler
from t2t_jax.search.search import Constraint, Decoder, Progress, combine

export.register_namedtuple_serialization(Outcome, serialized_name="t2t_jax.Outcome")


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Asks for random draws in place of beam search.

    Attributes:
        temperature: Divides the logits. Above 1, draws vary more.
        top_k: Draws from this many of the likeliest tokens.
        top_p: Draws from the fewest likeliest tokens whose probabilities add up to this.
        seed: The random seed. A line's samples depend only on this seed and the line's number.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (0 < self.temperature < math.inf and 0 < self.top_p <= 1 and (self.top_k is None or self.top_k > 0)):
            raise InputError("sampling needs a temperature above 0, top-k of at least 1 and top-p in (0, 1]")
        if not 0 <= self.seed < 2**31:
            raise InputError(f"the seed must be from 0 to {2**31 - 1}")


@dataclasses.dataclass(frozen=True)
class Search:
    """All that the devices need to know of a search. A program is compiled for each value, but see `Knobs`."""

    decode: DecodeConfig
    eos_id: int
    banned_ids: tuple[int, ...] = ()
    avoided_id: int = -1  # one more that is banned, for a second attempt
    wildcard_ids: tuple[int, ...] = ()  # those that may come where a prefix has a `WILDCARD`
    constraint: Constraint | None = None
    nbest: int = 1  # how many hypotheses come back for each sentence
    sampling: Sampling | None = None  # without its seed, so that another seed needs no compiling
    forced_length: int = 0  # of the ids that lead every output, such as a language's code
    max_positions: int | None = None  # of a model that cannot write more tokens

    def longest_output(self, source_length: int, prefix_length: int) -> int:
        """As in transformers, `decode.max_length` also counts a start token and an end token."""
        longest = source_length + self.decode.max_extra_length + prefix_length
        if self.decode.max_length:
            longest = self.decode.max_length - 2
        return min(longest, self.max_positions or longest)

    def without_knobs(self) -> "Search":
        """With the same values for all the settings that reach the program as arrays."""
        decode = self.decode.model_copy(update={"alpha": 0.0, "min_length_ratio": 0.0})
        return dataclasses.replace(self, decode=decode, avoided_id=-1)

    @property
    def width(self) -> int:
        """The number of live hypotheses a sentence."""
        return self.nbest if self.sampling else self.decode.beam_size


class Knobs(NamedTuple):
    """The settings of a `Search` that reach its program as arrays, so that other values need no compiling."""

    alpha: Float[Array, " devices"]
    avoided_id: Int[Array, " devices"]


class Rows(NamedTuple):
    """The sentences of a queue, one to a row. Rows of padding come last on each device."""

    source: Tokens
    starts: Int[Array, " B"]  # where each source is in the encoder's output
    seeds: Int[Array, " B"]  # for sampling
    line_numbers: Int[Array, " B"]  # for sampling
    places_in_line: Int[Array, " B"]  # for sampling
    word_counts: Int[Array, " B"]  # for a constraint
    floors: Int[Array, " B"]  # the fewest tokens of the output, for a beam
    prefix: Int[Array, "B _"] | None  # padded with -1


Encoded = tuple[Float[Array, "tokens D"], ...]  # each model's encoding of packed rows, laid end to end


def encode_program(rows_at_once: int, network: Network, source: Tokens) -> Encoded:
    """Encodes packed rows, a few at a time, up to the first ones that are only padding."""

    def on_one_device(network: Network, source: Tokens) -> Encoded:
        @jax.jit  # so that it is traced once
        def encode(first: Array) -> Encoded:
            rows = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, rows_at_once), source)
            return tuple(jax.lax.collapse(_encode(member, rows), 0, 2) for member in network.members)

        def encode_next(turn: Array, encoded: Encoded) -> Encoded:
            first = turn.astype(jnp.int32) * rows_at_once
            write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first * length, axis=0)
            return tuple(map(write, encoded, encode(first)))

        rows, length = source.ids.shape
        empty = tuple(jnp.zeros((rows * length, *x.shape[1:]), x.dtype) for x in encode(jnp.int32(0)))
        batches = (source.segments[::rows_at_once, 0] > 0).sum()
        return jax.lax.fori_loop(0, batches, encode_next, empty)

    return network.on_each_device(on_one_device, source)


def _encode(member: Member, source: Tokens) -> Float[Array, "B S D"]:
    with member.bound() as model:
        return model.encode(source)


def search_program(
    settings: tuple[Search, PoolShape], network: Network, queue: Rows, encoded: Encoded, knobs: Knobs
) -> Outcome:
    """Each device works through its own rows of the queue, with a pool of its own."""
    search, pool = settings

    def on_one_device(network: Network, queue: Rows, encoded: Encoded, knobs: Knobs) -> Outcome:
        @jax.jit  # so that it is traced once
        def start_caches(rows: Rows) -> tuple[Cache, ...]:
            members = zip(network.members, encoded, strict=True)
            return tuple(_start_cache(*each, rows, cache_width(search.width)) for each in members)

        def decoder_for(rows: Rows) -> Decoder:
            return _decoder(search, network, rows, [cache.grow(pool.cache_steps) for cache in start_caches(rows)])

        def start(rows: Rows) -> Progress:
            state, limits = decoder_for(rows).state, _limits(search, rows)
            if isinstance(stepwise, Sampler):
                return stepwise.start(state, limits, rows.prefix, _keys(rows))
            return stepwise.start(state, limits, rows.prefix, rows.floors)

        decoder = decoder_for(jax.tree.map(lambda x: x[: pool.refill], queue))  # of which only the functions are used
        stepwise = _stepwise_search(search, decoder, queue, knobs)
        return search_queue(stepwise, pool, queue, queue.source.segments[:, 0].sum(), start)

    return network.on_each_device(on_one_device, queue, encoded, knobs)


def _start_cache(member: Member, encoded: Float[Array, "tokens D"], rows: Rows, width: int) -> Cache:
    """The model's own `start`, whose call of `encode` is answered from the queue's encoding."""

    def already_encoded(method: Callable[..., Any], args: Any, kwargs: Any, call: nn.module.InterceptorContext) -> Any:
        if call.method_name == "encode" and not call.module.path:
            return encoded[rows.starts[:, None] + rows.source.positions]
        return method(*args, **kwargs)

    with member.bound() as model, nn.intercept_methods(already_encoded):
        return model.start(rows.source, 0, width)


def _decoder(search: Search, network: Network, rows: Rows, caches: list[Cache]) -> Decoder:
    """All the models and any constraint as one decoder."""
    one_decoder = live_decoder if steps_live(search, network) else functools.partial(model_decoder, width=search.width)
    members = zip(network.members, caches, strict=True)
    decoder = combine([one_decoder(member, cache, absent_ids=network.absent_ids) for member, cache in members])
    if search.constraint is None:
        return decoder
    return search.constraint.apply(decoder, rows.word_counts[:, None].repeat(search.width, axis=1))


def steps_live(search: Search, network: Network) -> bool:
    """Whether the models are to compute only the hypotheses that a fast search keeps."""
    if search.decode.search != "fast" or search.sampling or search.constraint:
        return False
    suits_beam = drops_hypotheses(search.width, search.nbest) and cache_width(search.width) == search.width
    return suits_beam and all(can_step_live(member.model) for member in network.members)


def _stepwise_search(search: Search, decoder: Decoder, rows: Rows, knobs: Knobs) -> BeamSearch | Sampler:
    decode, padded_prefix = search.decode, 0 if rows.prefix is None else rows.prefix.shape[1]
    settings: dict[str, Any] = {
        "step": decoder.step,
        "max_length": search.longest_output(rows.source.ids.shape[1], padded_prefix),
        "min_length": max(1 + search.forced_length, decode.min_length - 1),
        "no_repeat_ngram": decode.no_repeat_ngram,
        "eos_id": search.eos_id,
        "banned_ids": jnp.append(jnp.array(search.banned_ids, jnp.int32), knobs.avoided_id),
        "wildcard_ids": search.wildcard_ids,
    }
    if draws := search.sampling:
        settings |= {"temperature": draws.temperature, "top_k": draws.top_k, "top_p": draws.top_p}
        return Sampler(**settings, num_samples=search.nbest)
    settings |= {
        "reorder": decoder.reorder,
        "beam_size": decode.beam_size,
        "alpha": knobs.alpha[0],
        "penalty": length_penalty if decode.length_penalty == "paper" else power_penalty,
        "nbest": search.nbest,
        "forced_length": search.forced_length,
        "early_stopping": decode.early_stopping,
    }
    if decoder.is_full:
        return LiveSearch(**settings, state_is_full=decoder.is_full)
    return FastSearch(**settings) if decode.search == "fast" else BeamSearch(**settings)


def _limits(search: Search, rows: Rows) -> Int[Array, " B"]:
    """The most tokens of each row's output. A row of padding has none."""
    lengths = rows.source.segments.sum(axis=1)
    if search.decode.max_length:
        return jnp.where(lengths > 0, search.longest_output(0, 0), 0)
    prefix_lengths = 0 if rows.prefix is None else (rows.prefix >= 0).sum(axis=1)
    return jnp.where(lengths > 0, lengths + search.decode.max_extra_length + prefix_lengths, 0)


def _keys(rows: Rows) -> Array:
    """A line's first sentence takes the line's own key, so that it is drawn as it would be alone."""

    def sentence_key(seed: Array, line_number: Array, place_in_line: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(seed), line_number)
        return jnp.where(place_in_line == 0, key, jax.random.fold_in(key, -place_in_line))

    return jax.vmap(sentence_key)(rows.seeds, rows.line_numbers, rows.places_in_line)
