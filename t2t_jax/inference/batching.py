"""Runs the model on sentences of token ids: sorted into a few shapes, spread over devices, and back in order."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from t2t_jax import parallel
from t2t_jax.batch import Tokens, pad
from t2t_jax.config import DecodeConfig
from t2t_jax.decoding.beam import beam_search, gather_beams, length_penalty, power_penalty
from t2t_jax.decoding.brackets import SINK, TreeState, only_trees
from t2t_jax.decoding.sampling import sample
from t2t_jax.decoding.search import Hypotheses, StepFn
from t2t_jax.errors import InputError
from t2t_jax.model.cache import Cache
from t2t_jax.model.transformer import Params, Transformer

Ids = Sequence[int]
BATCH_TOKENS = 8192  # source tokens times hypotheses, on each device
CPU_BATCHES = 4  # the most that run at once, each with a cache of its own


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Asks for random draws in place of beam search."""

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
    """All that fixes a compiled search, but for its shapes."""

    model: Transformer
    decode: DecodeConfig
    eos_id: int
    banned_ids: tuple[int, ...] = ()
    nbest: int = 1
    sampling: Sampling | None = None
    tree_kinds: tuple[int, ...] | None = None  # for parsing

    @property
    def width(self) -> int:
        return self.nbest if self.sampling else self.decode.beam_size


def bucket(length: int) -> int:
    """16, 24, 32, 64, 128, ..."""
    return 24 if 16 < length <= 24 else max(16, 1 << (length - 1).bit_length())


def _on_cpu(mesh: Mesh) -> bool:
    return mesh.devices[0].platform == "cpu"


def _batches(lengths: Sequence[int], width: int, mesh: Mesh) -> Iterator[tuple[list[int], int, int]]:
    """Yields (indices, rows, padded length), longest first. Each length has two row counts: full, and one."""
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    most = 1 if len(order) <= 2 * mesh.size else 32 if _on_cpu(mesh) else 128
    start = 0
    while start < len(order):
        length = bucket(lengths[order[start]])
        rows = mesh.size * min(most, max(1, BATCH_TOKENS // (length * width)))
        yield order[start : start + rows], rows, length
        start += rows


def _run(
    lengths: Sequence[int], width: int, mesh: Mesh, launch: Callable[[Callable[..., list], int], Any]
) -> list[Any]:
    """Calls `launch(pick, length)` for each batch, where `pick(values, filler)` gives the batch's rows."""
    batches = list(_batches(lengths, width, mesh))

    def start(batch: tuple[list[int], int, int]) -> Any:
        indices, rows, length = batch
        return launch(lambda values, filler: [values[i] for i in indices] + [filler] * (rows - len(indices)), length)

    if _on_cpu(mesh) and len(batches) > 1:  # a step's operations are too small to keep several cores busy
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, CPU_BATCHES)) as pool:
            outputs = list(pool.map(lambda batch: jax.device_get(start(batch)), batches))
    else:
        outputs = jax.device_get(list(map(start, batches)))
    results: list[Any] = [None] * len(lengths)
    for (indices, _, _), output in zip(batches, outputs, strict=True):
        leaves, structure = jax.tree.flatten(output)
        for row, index in enumerate(indices):
            results[index] = jax.tree.unflatten(structure, [leaf[row] for leaf in leaves])
    return results


def search_ids(
    search: Search,
    params: Params,
    mesh: Mesh,
    sources: Sequence[Ids],
    numbers: Sequence[int] | None = None,
    prefixes: Sequence[Ids] | None = None,
) -> list[Hypotheses]:
    """The hypotheses for each source. Its number seeds its draws, or for parsing is its count of words."""

    def launch(pick: Callable[..., list], length: int) -> Hypotheses:
        prefix = None
        if prefixes is not None:
            forced = pad(pick(prefixes, []), bucket(max(map(len, prefixes))))
            prefix = np.where(forced.segments, forced.ids, -1)
        return compiled_search(
            search,
            mesh,
            params,
            pad(pick(sources, []), length),
            np.array(pick(numbers or [0] * len(sources), 0), np.int32),
            prefix,
        )

    return _run([len(source) for source in sources], search.width, mesh, launch)


def score_ids(
    model: Transformer, params: Params, mesh: Mesh, sources: Sequence[Ids], targets: Sequence[Ids]
) -> list[float]:
    """log P(target | source) for each pair."""

    def launch(pick: Callable[..., list], length: int) -> Array:
        return compiled_score(model, mesh, params, pad(pick(sources, []), length), pad(pick(targets, []), length))

    lengths = [max(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
    return [float(score) for score in _run(lengths, 4, mesh, launch)]


def _on_each_device(function: Callable[..., Any], mesh: Mesh, params: Params, *rows: Any) -> Any:
    specs = (parallel.REPLICATED, *[parallel.ROWS] * len(rows))
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=parallel.ROWS, check_vma=False)(params, *rows)


@functools.partial(jax.jit, static_argnums=(0, 1))
def compiled_score(model: Transformer, mesh: Mesh, params: Params, source: Tokens, target: Tokens) -> Array:
    def score(params: Params, source: Tokens, target: Tokens) -> Array:
        log_probs = jax.nn.log_softmax(jnp.asarray(model.apply({"params": params}, source, target)))
        chosen = jnp.take_along_axis(log_probs, target.ids[..., None], axis=-1)[..., 0]
        return jnp.sum(chosen * target.segments, axis=-1)

    return _on_each_device(score, mesh, params, source, target)


@functools.partial(jax.jit, static_argnums=(0, 1))
def compiled_search(
    search: Search, mesh: Mesh, params: Params, source: Tokens, numbers: Array, prefix: Array | None
) -> Hypotheses:
    """Each device searches its own rows, and stops when they are done."""
    return _on_each_device(functools.partial(_search, search, _on_cpu(mesh)), mesh, params, source, numbers, prefix)


def _search(
    search: Search, on_cpu: bool, params: Params, source: Tokens, numbers: Array, prefix: Array | None
) -> Hypotheses:
    model, decode = search.model.bind({"params": params}), search.decode
    rows, max_length = source.ids.shape[0], source.ids.shape[1] + decode.max_extra_length
    lengths = source.segments.sum(axis=1)
    limits = jnp.where(lengths > 0, lengths + decode.max_extra_length, 0)
    if prefix is not None:
        limits, max_length = limits + (prefix >= 0).sum(axis=1), max_length + prefix.shape[1]
    step: StepFn = functools.partial(search.model.apply, {"params": params}, method="step")  # type: ignore[assignment]
    # A CPU gains from leaving out finished rows, and from a cache that starts as long as most output is.
    sizes = [size for size in (rows // 2, rows // 8) if size > 1] if on_cpu and not search.sampling else []
    room = min(max_length, source.ids.shape[1] + 8) if sizes and not search.tree_kinds else max_length
    state: Any = model.start(source, room, search.width)
    reorder: Callable[[Any, Array], Any] = Cache.reorder
    banned_ids = search.banned_ids
    if search.tree_kinds:
        words = numbers[:, None].repeat(search.width, axis=1)
        step, state = only_trees(step, search.tree_kinds), TreeState(state, words, jnp.zeros_like(words))
        reorder, banned_ids = _reorder_trees, (*banned_ids, search.tree_kinds.index(SINK))
    common: dict[str, Any] = {"max_length": max_length, "eos_id": search.eos_id, "banned_ids": banned_ids}
    common |= {"prefix": prefix, "min_length": 1}
    if search.sampling:
        options = dataclasses.asdict(search.sampling)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(options.pop("seed")), numbers)
        return sample(step, state, limits, keys, num_samples=search.nbest, **options, **common)
    return beam_search(
        step,
        state,
        limits,
        beam_size=decode.beam_size,
        alpha=decode.alpha,
        nbest=search.nbest,
        penalty=length_penalty if decode.length_penalty == "paper" else power_penalty,
        reorder=reorder,
        shrink_to=sizes,
        grow=(room, lambda cache: cache.grow(max_length)) if room < max_length else None,
        **common,
    )


def _reorder_trees(state: TreeState, parents: Array) -> TreeState:
    return TreeState(state.inner.reorder(parents), *gather_beams(state[1:], parents))
