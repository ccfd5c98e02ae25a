"""Searches for any number of sentences: deals them into queues, and runs the two programs on each."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from t2t_jax.base.batch import Tokens, pad
from t2t_jax.decode.compiling import Compiled
from t2t_jax.decode.network import Network
from t2t_jax.decode.packing import Ids, fill_rows, packed, padded_length
from t2t_jax.decode.programs import Knobs, Rows, Search, encode_program, search_program
from t2t_jax.decode.queues import Capacity, Planner, Queue
from t2t_jax.devices.hardware import compute_dtype
from t2t_jax.search.pool import Outcome
from t2t_jax.search.search import Hypotheses

T = TypeVar("T")


class Request(NamedTuple):
    """One sentence to search for."""

    ids: Ids
    prefix: Ids | None = None  # what the output must start with, which may end in a `WILDCARD`
    word_count: int = 0  # for a constraint
    # These three fix its random draws.
    seed: int = 0
    line_number: int = 0
    place_in_line: int = 0  # among the sentences of its line


def search_ids(network: Network, search: Search, requests: Sequence[Request]) -> Iterator[tuple[int, Hypotheses]]:
    """Each request's index, and its hypotheses as NumPy arrays without the axis of rows, as soon as they are found."""
    longest = max((len(each.prefix) for each in requests if each.prefix is not None), default=0)
    padded_prefix = longest if longest <= 1 else padded_length(longest)  # A forced first token needs no padding.
    planner = Planner(network, search, padded_prefix, Capacity.of(network))
    may_overflow = any(compute_dtype(member.model.config) == np.float16 for member in network.members)
    overflowed, planned_lengths = [], {index: len(request.ids) for index, request in enumerate(requests)}
    while planned_lengths:
        launches = [Launch(planner, queue, requests) for queue in planner.queues(planned_lengths)]
        planned_lengths = {}
        for launch, outcome in zip(launches, run_all(launches, planner.capacity.workers), strict=True):
            for index, row in launch.row_of.items():
                found = Hypotheses(*(array[row] for array in outcome.hypotheses))
                if outcome.outgrew_pool[row]:  # It starts again, in the pool for longer sentences.
                    planned_lengths[index] = 2 * launch.queue.length
                elif may_overflow and np.isnan(found.scores).any():
                    overflowed.append(index)
                else:
                    yield index, found
    if overflowed:
        for number, found in search_ids(network.in_float32(), search, [requests[index] for index in overflowed]):
            yield overflowed[number], found


class Launch:
    """The search for one queue. Its programs start to compile when it is made, and it runs when it is called."""

    def __init__(self, planner: Planner, queue: Queue, requests: Sequence[Request]) -> None:
        network, search, devices = planner.network, planner.search, planner.capacity.devices
        shares = [queue.indices[device::devices] for device in range(devices)]
        self.queue = queue
        self.row_of = {
            index: device * queue.device_rows + turn
            for device, share in enumerate(shares)
            for turn, index in enumerate(share)
        }
        inputs = [_device_inputs(planner, queue, [requests[index] for index in share]) for share in shares]
        self._source, self._rows = jax.tree.map(lambda *arrays: np.concatenate(arrays), *inputs)
        knobs: Any = np.full(devices, search.decode.alpha, np.float32), np.full(devices, search.avoided_id, np.int32)
        self._knobs = Knobs(*knobs)

        self.encode = Compiled(encode_program, queue.packed.rows_at_once, network, self._source)
        if network.is_custom:  # Only compiling tells what its encoder returns.
            encoded = self.encode.executable().out_info
        else:
            configs = (member.model.config for member in network.members)
            encoded = tuple(jax.ShapeDtypeStruct((self._source.ids.size, c.d_model), compute_dtype(c)) for c in configs)
        settings = search.without_knobs(), queue.pool
        self.search = Compiled(search_program, settings, network, self._rows, encoded, self._knobs)

    def __call__(self) -> Outcome:
        return self.search(self._rows, self.encode(self._source), self._knobs)


def _device_inputs(planner: Planner, queue: Queue, requests: list[Request]) -> tuple[Tokens, Rows]:
    """One device's sentences: packed for the encoder, and one to a row for the search."""
    sources, shape, search = [request.ids for request in requests], queue.packed, planner.search
    rows = fill_rows([[len(ids)] for ids in sources], [shape.length])
    source, starts = packed(sources, rows, (shape.rows, shape.length))
    prefix = None
    if planner.padded_prefix:
        forced = pad([request.prefix or [] for request in requests], planner.padded_prefix)
        prefix = np.where(forced.segments, forced.ids, -1)
    min_length_ratio = search.decode.min_length_ratio if search.width > 1 else 0.0
    as_array = functools.partial(np.array, dtype=np.int32)
    arrays: Any = {
        "source": pad(sources, queue.length),
        "starts": starts,
        "seeds": as_array([request.seed for request in requests]),
        "line_numbers": as_array([request.line_number for request in requests]),
        "places_in_line": as_array([request.place_in_line for request in requests]),
        "word_counts": as_array([request.word_count for request in requests]),
        "floors": as_array([min_length_ratio * len(ids[:-1]) for ids in sources]),
        "prefix": prefix,
    }

    def with_padding(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, np.zeros((queue.device_rows - len(x), *x.shape[1:]), x.dtype)])

    return source, jax.tree.map(with_padding, Rows(**arrays))


def run_all(jobs: Sequence[Callable[[], T]], workers: int) -> Iterator[T]:
    """Each job's result as NumPy arrays. Later jobs run while the caller is busy with those."""
    threads = concurrent.futures.ThreadPoolExecutor(workers)
    try:
        yield from threads.map(lambda job: jax.device_get(job()), jobs)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
