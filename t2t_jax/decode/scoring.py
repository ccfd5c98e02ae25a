"""Runs a model on pairs of a source and a given target, for their log-probabilities and their attention."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jaxtyping import Array, Float

from t2t_jax.base.batch import Tokens
from t2t_jax.base.errors import InputError
from t2t_jax.decode.batching import run_all
from t2t_jax.decode.compiling import Compiled
from t2t_jax.decode.network import Network, without
from t2t_jax.decode.packing import Ids, fill_rows, packed, padded_length
from t2t_jax.decode.queues import SHORTEST_PACKED_ROW, Capacity
from t2t_jax.search.search import mean_of_probabilities

MOST_LOGITS = 1 << 27  # on a device at once


class Details(NamedTuple):
    """JAX's arrays for packed rows, or NumPy's for one pair."""

    log_probs: Any  # [T]
    attention: Any  # [T, S]: how much each target token has to do with each source token


export.register_namedtuple_serialization(Details, serialized_name="t2t_jax.Details")


def details(network: Network, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[Details]:
    return _run(Details._fields, network, sources, targets)


def log_probabilities(network: Network, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[np.ndarray]:
    """Those of each pair's target tokens."""
    return [each.log_probs for each in _run(("log_probs",), network, sources, targets)]


def attention(network: Network, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[np.ndarray]:
    """Each pair's [T, S] weights, which word alignments are read from."""
    return [each.attention for each in _run(("attention",), network, sources, targets)]


def score_program(wanted: tuple[str, ...], network: Network, source: Tokens, target: Tokens) -> Details:
    """For packed rows. A field that is not wanted is empty, and is not computed."""

    def on_one_device(network: Network, source: Tokens, target: Tokens) -> Details:
        outputs = [
            member.model.apply({"params": member.params}, source, target, mutable="intermediates")
            for member in network.members
        ]
        logits = mean_of_probabilities([without(network.absent_ids, logits) for logits, _ in outputs])
        log_probs = jnp.take_along_axis(logits, target.ids[..., None], axis=-1)[..., 0] - jax.nn.logsumexp(logits, -1)
        weights = jnp.zeros((len(source.ids), 0, 0))
        if "attention" in wanted:
            recorded = zip(network.members, (recorded for _, recorded in outputs), strict=True)
            weights = jnp.stack([_aligning(each, m.model.config.decoder_layers) for m, each in recorded]).mean(axis=0)
        return Details(log_probs if "log_probs" in wanted else log_probs[:, :0], weights)

    return network.on_each_device(on_one_device, source, target)


def _aligning(recorded: Mapping[str, Any], layers: int) -> Float[Array, "B T S"]:
    """The mean over the heads of the cross attention in the last layer but one. The first layer's aligns badly."""
    layer = layers - 2 if layers > 2 else layers - 1
    try:
        (weights,) = recorded["intermediates"][f"decoder_{layer}"]["cross_attention"]["weights"]
    except KeyError:
        raise InputError(
            "word alignments need cross attention that records its weights, as the stock one does"
        ) from None
    return weights.mean(axis=1)


class _Batch(NamedTuple):
    rows: list[list[int]]  # the indices of the pairs in each
    row_count: int
    lengths: tuple[int, int]  # of the source's rows and the target's


def _run(wanted: tuple[str, ...], network: Network, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[Details]:
    sources = [ids if len(ids) else [0] for ids in sources]  # or its target would attend to its neighbours
    sizes = [(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
    capacity = Capacity.of(network)

    def run(batch: _Batch, program: Compiled) -> dict[int, Details]:
        indices = [index for row in batch.rows for index in row]
        numbers = iter(range(len(indices)))
        rows = [[next(numbers) for _ in row] for row in batch.rows]
        source, target = (
            packed([side[index] for index in indices], rows, (batch.row_count, length))
            for side, length in zip((sources, targets), batch.lengths, strict=True)
        )
        output, found = jax.device_get(program(source.tokens, target.tokens)), {}
        for index, source_start, target_start in zip(indices, source.starts, target.starts, strict=True):
            row, source_at = divmod(source_start, batch.lengths[0])
            target_at, (source_length, target_length) = target_start - row * batch.lengths[1], sizes[index]
            own_source, own_target = (
                slice(source_at, source_at + source_length),
                slice(target_at, target_at + target_length),
            )
            found[index] = Details(
                output.log_probs[row, own_target], output.attention[row, own_target, own_source].copy()
            )
        return found

    jobs = []
    for batch in _batches(sizes, network, capacity):
        shapes = (Tokens(*[jax.ShapeDtypeStruct((batch.row_count, n), np.int32)] * 3) for n in batch.lengths)
        jobs.append(functools.partial(run, batch, Compiled(score_program, wanted, network, *shapes)))
    results = {index: each for found in run_all(jobs, capacity.workers) for index, each in found.items()}
    return [results[index] for index in range(len(sizes))]


def _row_length(longest: int) -> int:
    return max(SHORTEST_PACKED_ROW, padded_length(longest))


def _batches(sizes: Sequence[tuple[int, int]], network: Network, capacity: Capacity) -> Iterator[_Batch]:
    """Pairs share rows with those whose longer side is about as long."""
    groups = collections.defaultdict(list)
    for index, size in enumerate(sizes):
        groups[_row_length(max(size))].append(index)
    tokens = min(capacity.packed_tokens, MOST_LOGITS // network.members[0].model.vocab_size)
    for indices in groups.values():
        source_length, target_length = (_row_length(max(sizes[index][side] for index in indices)) for side in (0, 1))
        lengths = source_length, target_length
        rows = [[indices[at] for at in row] for row in fill_rows([sizes[index] for index in indices], lengths)]
        count = capacity.devices * (max(1, tokens // max(lengths)) if len(rows) > capacity.devices else 1)
        yield from (_Batch(rows[first : first + count], count, lengths) for first in range(0, len(rows), count))
