"""Deals sentences into queues, and sizes the pool that works through each (see `search/pool.py`)."""

import bisect
import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

from t2t_jax.decode.network import Network, cache_width
from t2t_jax.decode.packing import padded_length
from t2t_jax.decode.programs import Search, steps_live
from t2t_jax.devices.hardware import compute_dtype, memory_limit, usable_cores
from t2t_jax.search.fast import ROW_MULTIPLE
from t2t_jax.search.pool import PoolShape

CPU_WORKERS = 4  # the most programs that run at once, each with a cache of its own
NARROW = 128  # Up to this d_model, reading the cache is so much of a CPU's step that it is kept shorter.
SHORTEST_PACKED_ROW = 128
FEW_LEFT = 96  # So few sentences join the pool of longer ones, which spares a program and a pool that runs empty.
MOST_POOL_FILLS = 48  # in one queue, whose results stay on the device until it ends
APART = 1 / 6  # the cache slots for each live hypothesis beside the best, over the padded source's length


class Capacity(NamedTuple):
    """How much each device takes on at once. The defaults are an accelerator's."""

    devices: int
    workers: int = 1  # programs that run at once
    pool_sizes: tuple[int, ...] = (96, 384, 2304)  # in hypotheses
    pool_fills: int = 1  # A larger pool is taken if there are sentences to fill it this many times.
    one_by_one: int = 2  # Up to this many sentences, a pool has a single slot.
    pool_bytes: int = 2 << 30
    refills: int = 16  # New sentences enter a pool in this many parts.
    length_ratio: float = 3  # the output that a cache holds, over the padded source's length
    queue_tokens: int = 1 << 18  # of padded sources
    packed_tokens: int = 4096  # that the encoder, or scoring, takes at once

    @classmethod
    def of(cls, network: Network) -> "Capacity":
        capacity, device = cls(network.mesh.size), network.mesh.devices[0]
        if device.platform != "cpu":
            limit = memory_limit(device)
            return capacity._replace(pool_bytes=limit // 8) if limit else capacity
        is_narrow = all(member.model.config.d_model <= NARROW for member in network.members)
        return capacity._replace(
            workers=min(usable_cores(), CPU_WORKERS),  # one step is too small to keep several cores busy
            pool_sizes=(48, 96),
            pool_fills=3,
            one_by_one=3,
            pool_bytes=1 << 30,
            refills=24,
            length_ratio=1.5 if is_narrow else 2,
            queue_tokens=1 << 15,
            packed_tokens=512,
        )


class PackedShape(NamedTuple):
    """The rows that each device encodes for one queue."""

    rows: int
    length: int
    rows_at_once: int


class Queue(NamedTuple):
    """The sentences of one launch, longest first, which go to the devices in turn."""

    indices: list[int]
    length: int  # of the padded sources
    pool: PoolShape
    packed: PackedShape

    @property
    def device_rows(self) -> int:
        """The most sentences for each device. They fit the packed rows, however long they are."""
        rows = min(self.packed.rows * (self.packed.length // self.length), MOST_POOL_FILLS * self.pool.slots)
        return rows - rows % self.pool.refill


class Planner(NamedTuple):
    network: Network
    search: Search
    padded_prefix: int
    capacity: Capacity

    def queues(self, lengths: Mapping[int, int]) -> list[Queue]:
        """The queues for sentences with these indices and lengths, the one with the most work first.

        Each worker gets an equal share of every length, so all finish together.
        """
        order, workers = sorted(lengths, key=lambda index: -lengths[index]), self.capacity.workers
        shares = [self._for_one_worker(order[worker::workers], lengths) for worker in range(workers)]
        return sorted((queue for share in shares for queue in share), key=lambda queue: -queue.length)

    def _for_one_worker(self, order: list[int], lengths: Mapping[int, int]) -> list[Queue]:
        waiting, queues, devices = collections.deque(order), [], self.capacity.devices

        def next_length() -> int:
            return padded_length(lengths[waiting[0]]) if waiting else 0

        def pool_for(length: int, indices: list[int]) -> PoolShape:
            return self.pool_shape(length, math.ceil(len(indices) / devices), math.ceil(len(order) / devices))

        while waiting:
            length, indices = next_length(), []
            while next_length() == length:
                indices.append(waiting.popleft())
            few_are_left = len(waiting) <= FEW_LEFT * devices and length <= 2 * next_length()
            if few_are_left and pool_for(length, indices).slots > 1:
                indices += waiting
                waiting.clear()
            pool = pool_for(length, indices)
            if pool.slots > 1:
                indices += _take_fillers(waiting, lengths, [lengths[index] for index in indices], pool.slots * devices)
            elif length <= SHORTEST_PACKED_ROW:
                length, pool = SHORTEST_PACKED_ROW, self._shared_single_pool()
            queue = Queue(indices, length, pool, self._packed_shape(length, pool))
            launches = math.ceil(len(indices) / (queue.device_rows * devices))
            queues += [queue._replace(indices=indices[first::launches]) for first in range(launches)]
        return queues

    def pool_shape(self, length: int, sentences: int, of_all_lengths: int) -> PoolShape:
        """The pool for this many sentences on each device, whose sources are padded to `length`."""
        capacity, width, cache_steps = self.capacity, self.search.width, self._cache_steps(length)
        sizes = [max(1, hypotheses // width) for hypotheses in capacity.pool_sizes]
        slots = sizes[max(0, bisect.bisect(sizes, sentences / capacity.pool_fills) - 1)]
        while slots > 1 and slots * self._slot_bytes(length, cache_steps) > capacity.pool_bytes:
            slots //= 2
        if sentences <= capacity.one_by_one and (length > SHORTEST_PACKED_ROW or of_all_lengths <= capacity.one_by_one):
            slots = 1
        return PoolShape(slots, max(1, slots // capacity.refills), cache_steps)

    def _shared_single_pool(self) -> PoolShape:
        """A sentence that is searched alone loses little to padding, so all short ones share one roomy program."""
        length = SHORTEST_PACKED_ROW
        roomy = min(self.search.longest_output(length, self.padded_prefix), 2 * length)
        return PoolShape(slots=1, refill=1, cache_steps=max(roomy, self._cache_steps(length)))

    def _cache_steps(self, length: int) -> int:
        """Every step reads the whole cache, so it is sized for most outputs. A longer one is searched again."""
        longest, width = self.search.longest_output(length, self.padded_prefix), self.search.width
        if self.search.constraint:
            return longest
        usual = int(self.capacity.length_ratio * length) + self.padded_prefix
        steps = min(longest, max(usual, 2 * self.search.decode.min_length))
        if not steps_live(self.search, self.network):
            return steps
        # Live hypotheses share most of their past. The longer the source, the longer they may keep apart.
        cache_slots = ROW_MULTIPLE * math.ceil((steps + (width - 1) * APART * length) / ROW_MULTIPLE)
        return min(longest, max(2, cache_slots // width))

    def _slot_bytes(self, length: int, cache_steps: int) -> int:
        """One sentence's keys and values, and a few copies of its logits."""
        width, total = self.search.width, 0
        tokens = length * (width // cache_width(width)) + cache_steps * width
        for member in self.network.members:
            config = member.model.config
            numbers = tokens * config.decoder_layers * config.kv_heads * (config.key_size + config.value_size)
            total += numbers * compute_dtype(config).itemsize + 3 * 4 * width * member.model.vocab_size
        return total

    def _packed_shape(self, length: int, pool: PoolShape) -> PackedShape:
        if pool.slots == 1:
            return PackedShape(rows=self.capacity.one_by_one, length=length, rows_at_once=1)
        row_length = max(SHORTEST_PACKED_ROW, length)
        at_once = max(1, self.capacity.packed_tokens // row_length)
        rows = max(pool.slots, self.capacity.queue_tokens // row_length)
        return PackedShape(at_once * math.ceil(rows / at_once), row_length, at_once)


def _take_fillers(waiting: collections.deque[int], lengths: Mapping[int, int], own: list[int], slots: int) -> list[int]:
    """The shortest sentences, for the slots that a pool would leave idle. `own` has its sentences' lengths."""
    while_the_longest_lasts = slots * max(own) - sum(own)
    while_the_last_ones_end = slots * min(own) // 2
    idle_steps, fillers = max(while_the_longest_lasts, while_the_last_ones_end), []
    while waiting and lengths[waiting[-1]] < idle_steps:
        fillers.append(waiting.pop())
        idle_steps -= lengths[fillers[-1]]
    return fillers[::-1]
