"""The compiled programs that search and score one batch, on all of this host's devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from t2t_jax import parallel
from t2t_jax.batch import Tokens
from t2t_jax.config import DecodeConfig
from t2t_jax.decoding.beam import length_penalty, power_penalty
from t2t_jax.decoding.ensemble import combine, mean_of_probabilities
from t2t_jax.decoding.sampling import sample
from t2t_jax.decoding.search import Constraint, Decoder, Hypotheses
from t2t_jax.decoding.staged_beam import beam_search
from t2t_jax.errors import InputError
from t2t_jax.model.cache import Cache
from t2t_jax.model.transformer import Params, Transformer

Models = Transformer | tuple[Transformer, ...]  # An ensemble is a tuple, and so are its params.
USUAL_EXTRA_LENGTH = 8  # most output is at most this much longer than its padded source


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Asks for random draws in place of beam search.

    Attributes:
        temperature: Divides the logits. Above 1, draws vary more.
        top_k: Draws from this many of the likeliest tokens.
        top_p: Draws from the fewest likeliest tokens whose probabilities add up to this.
        seed: With a line's number, it fixes that line's draws.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (0 < self.temperature < np.inf and 0 < self.top_p <= 1 and (self.top_k is None or self.top_k > 0)):
            raise InputError("sampling needs a temperature above 0, top-k of at least 1 and top-p in (0, 1]")
        if not 0 <= self.seed < 2**31:
            raise InputError(f"the seed must be from 0 to {2**31 - 1}")


@dataclasses.dataclass(frozen=True)
class Search:
    """All that a search is compiled for, but for its shapes."""

    model: Models
    decode: DecodeConfig
    eos_id: int
    banned_ids: tuple[int, ...] = ()
    absent_ids: tuple[int, ...] = ()  # left out of the softmax
    nbest: int = 1
    sampling: Sampling | None = None  # its seed is not used: each row brings its own
    constraint: Constraint | None = None

    @property
    def width(self) -> int:
        """The number of live hypotheses a row."""
        return self.nbest if self.sampling else self.decode.beam_size


class Rows(NamedTuple):
    """One batch for a search, with one sentence a row."""

    source: Tokens
    seeds: Int[Array, " B"]  # for sampling
    line_numbers: Int[Array, " B"]  # for sampling
    word_counts: Int[Array, " B"]  # for a constraint
    prefix: Int[Array, "B _"] | None  # padded with -1


@functools.partial(jax.jit, static_argnums=(0, 1))
def compiled_search(search: Search, mesh: Mesh, params: Params, rows: Rows) -> Hypotheses:
    """Each device searches its own rows, and stops when they are done."""
    on_cpu = mesh.devices[0].platform == "cpu"
    return _on_each_device(functools.partial(_search, search, on_cpu), mesh, params, rows)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def compiled_score(
    model: Models, absent_ids: tuple[int, ...], mesh: Mesh, params: Params, source: Tokens, target: Tokens
) -> Float[Array, " B"]:
    """log P(target | source) for each row."""

    def score(params: Params, source: Tokens, target: Tokens) -> Array:
        logits = mean_of_probabilities(
            [
                _without(absent_ids, jnp.asarray(member.apply({"params": weights}, source, target)))
                for member, weights in _members(model, params)
            ]
        )
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), target.ids[..., None], axis=-1)[..., 0]
        return jnp.sum(log_probs, axis=-1, where=target.segments > 0)

    return _on_each_device(score, mesh, params, source, target)


def _search(search: Search, on_cpu: bool, params: Params, rows: Rows) -> Hypotheses:
    decode, (row_count, source_length) = search.decode, rows.source.ids.shape
    lengths = rows.source.segments.sum(axis=1)
    limits = jnp.where(lengths > 0, lengths + decode.max_extra_length, 0)
    max_length = source_length + decode.max_extra_length
    if rows.prefix is not None:
        limits += (rows.prefix >= 0).sum(axis=1)
        max_length += rows.prefix.shape[1]

    # A CPU gains from leaving finished rows behind, and from a cache that starts only as long as most output is.
    shrink_to, room = [], max_length
    if on_cpu and not search.sampling:
        shrink_to = [size for size in (row_count // 2, row_count // 8) if size > 1]
    if shrink_to and not search.constraint:
        room = min(max_length, source_length + USUAL_EXTRA_LENGTH)

    members = _members(search.model, params)
    decoder = combine([_decoder(search, member, weights, rows.source, room) for member, weights in members])
    banned_ids = search.banned_ids
    if search.constraint:
        decoder = search.constraint.apply(decoder, rows.word_counts[:, None].repeat(search.width, axis=1))
        banned_ids += search.constraint.banned_ids
    common: dict[str, Any] = {
        "max_length": max_length,
        "eos_id": search.eos_id,
        "banned_ids": banned_ids,
        "prefix": rows.prefix,
        "min_length": 1,
    }
    if sampling := search.sampling:
        keys = jax.vmap(lambda seed, line: jax.random.fold_in(jax.random.key(seed), line))(
            rows.seeds, rows.line_numbers
        )
        shaping: dict[str, Any] = {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
        }
        return sample(decoder.step, decoder.state, limits, keys, num_samples=search.nbest, **common | shaping)
    return beam_search(
        decoder.step,
        decoder.state,
        limits,
        beam_size=decode.beam_size,
        alpha=decode.alpha,
        nbest=search.nbest,
        penalty=length_penalty if decode.length_penalty == "paper" else power_penalty,
        reorder=decoder.reorder,
        shrink_to=shrink_to,
        grow=(room, lambda caches: tuple(cache.grow(max_length) for cache in caches)) if room < max_length else None,
        **common,
    )


def _members(model: Models, params: Params) -> list[tuple[Transformer, Params]]:
    """Each model of an ensemble with its weights. A single model is an ensemble of one."""
    return list(zip(model, params, strict=True)) if isinstance(model, tuple) else [(model, params)]


def _decoder(search: Search, model: Transformer, params: Params, source: Tokens, steps: int) -> Decoder:
    """A model as a search sees it, with room for this many steps."""

    def step(cache: Cache, previous: Array, position: Array) -> tuple[Array, Cache]:
        logits, cache = model.bind({"params": params}).step(cache, previous, position)
        return _without(search.absent_ids, logits), cache

    return Decoder(step, model.bind({"params": params}).start(source, steps, search.width), Cache.reorder)


def _without(ids: tuple[int, ...], logits: Float[Array, "... V"]) -> Float[Array, "... V"]:
    return jnp.where(np.isin(np.arange(logits.shape[-1]), ids), -jnp.inf, logits) if ids else logits


def _on_each_device(function: Callable[..., Any], mesh: Mesh, params: Params, *rows: Any) -> Any:
    specs = (parallel.REPLICATED, *[parallel.ROWS] * len(rows))
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=parallel.ROWS, check_vma=False)(params, *rows)
