"""Runs the programs on any number of sentences: sorted into batches of a few shapes, and put back in order."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from t2t_jax.batch import pad
from t2t_jax.decoding.search import Hypotheses
from t2t_jax.inference.programs import Models, Rows, Search, compiled_score, compiled_search
from t2t_jax.model.transformer import Params

T = TypeVar("T")
Ids = Sequence[int]
BATCH_TOKENS = 8192  # source tokens times hypotheses, on each device
CPU_ROWS, ACCELERATOR_ROWS = 32, 128  # the most on each device
CPU_BATCHES = 4  # the most that run at once, each with a cache of its own
SCORING_WIDTH = 4  # scoring holds all of a batch's logits, so it takes the rows of a beam this wide


class Request(NamedTuple):
    """One sentence to search for."""

    ids: Ids
    line_number: int = 0
    word_count: int = 0
    prefix: Ids | None = None  # what the output must start with


class _Group(NamedTuple):
    """The sentences of one batch, and its shape."""

    indices: list[int]
    rows: int
    length: int

    def pick(self, values: Sequence[T], filler: T) -> list[T]:
        """A value for each row."""
        return [values[index] for index in self.indices] + [filler] * (self.rows - len(self.indices))


def bucket(length: int) -> int:
    """The padded length: 16, 24, 32, 64, 128, ..."""
    if 16 < length <= 24:
        return 24
    return max(16, 1 << (length - 1).bit_length())


def search_ids(search: Search, params: Params, mesh: Mesh, requests: Sequence[Request]) -> list[Hypotheses]:
    """The hypotheses for each request, as NumPy arrays without the axis of rows."""
    seed = 0
    if search.sampling:  # the seed travels with the rows, so that another one needs no compiling
        seed = search.sampling.seed
        search = dataclasses.replace(search, sampling=dataclasses.replace(search.sampling, seed=0))
    prefix_lengths = [len(request.prefix) for request in requests if request.prefix is not None]

    def launch(group: _Group) -> Hypotheses:
        picked, prefix = group.pick(requests, Request([])), None
        if prefix_lengths:
            forced = pad([request.prefix or [] for request in picked], bucket(max(prefix_lengths)))
            prefix = np.where(forced.segments, forced.ids, -1)
        rows: Any = {
            "source": pad([request.ids for request in picked], group.length),
            "seeds": np.full(group.rows, seed, np.int32),
            "line_numbers": np.array([request.line_number for request in picked], np.int32),
            "word_counts": np.array([request.word_count for request in picked], np.int32),
            "prefix": prefix,
        }
        return compiled_search(search, mesh, params, Rows(**rows))

    return _run([len(request.ids) for request in requests], search.width, mesh, launch)


def score_ids(
    model: Models,
    params: Params,
    mesh: Mesh,
    sources: Sequence[Ids],
    targets: Sequence[Ids],
    absent_ids: tuple[int, ...] = (),
) -> list[float]:
    """log P(target | source) for each pair."""

    def launch(group: _Group) -> Any:
        source, target = (pad(group.pick(side, []), group.length) for side in (sources, targets))
        return compiled_score(model, absent_ids, mesh, params, source, target)

    lengths = [max(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
    return [float(score) for score in _run(lengths, SCORING_WIDTH, mesh, launch)]


def _groups(lengths: Sequence[int], width: int, mesh: Mesh) -> Iterator[_Group]:
    """Longest first. A length has only two shapes: one for a line or two, as typed, and one for more."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    most_rows = CPU_ROWS if _on_cpu(mesh) else ACCELERATOR_ROWS
    if len(order) <= 2 * mesh.size:
        most_rows = 1
    start = 0
    while start < len(order):
        length = bucket(lengths[order[start]])
        rows = mesh.size * min(most_rows, max(1, BATCH_TOKENS // (length * width)))
        yield _Group(order[start : start + rows], rows, length)
        start += rows


def _run(lengths: Sequence[int], width: int, mesh: Mesh, launch: Callable[[_Group], Any]) -> list[Any]:
    """Launches a program for each group, and returns each sentence's row of its result."""
    groups = list(_groups(lengths, width, mesh))
    if _on_cpu(mesh) and len(groups) > 1:  # a step's operations are too small to keep several cores busy
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, CPU_BATCHES)) as pool:
            outputs = list(pool.map(lambda group: jax.device_get(launch(group)), groups))
    else:
        outputs = jax.device_get([launch(group) for group in groups])
    results: list[Any] = [None] * len(lengths)
    for group, output in zip(groups, outputs, strict=True):
        arrays, structure = jax.tree.flatten(output)
        for row, index in enumerate(group.indices):
            results[index] = jax.tree.unflatten(structure, [array[row] for array in arrays])
    return results


def _on_cpu(mesh: Mesh) -> bool:
    return mesh.devices[0].platform == "cpu"
