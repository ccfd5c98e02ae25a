"""The mesh of devices, and how arrays are laid over it."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")

AXIS = "data"
ROWS = PartitionSpec(AXIS)  # each device has some of the rows
REPLICATED = PartitionSpec()  # each device has the whole array


def describe_devices() -> str:
    return f"devices: {jax.device_count()} × {jax.devices()[0].device_kind} on {jax.process_count()} host(s)"


def make_mesh(devices: Sequence[Any]) -> Mesh:
    """One axis, on which each host's devices are neighbours."""
    return Mesh(np.array(sorted(devices, key=lambda device: device.process_index)), (AXIS,))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, REPLICATED)


def state_shardings(shapes: T, mesh: Mesh, shard: bool) -> T:
    """With `shard`, splits each matrix whose rows the devices can share equally."""

    def sharding(x: jax.ShapeDtypeStruct) -> NamedSharding:
        split = shard and x.ndim == 2 and x.shape[0] % mesh.size == 0
        return NamedSharding(mesh, ROWS if split else REPLICATED)

    return jax.tree.map(sharding, shapes)


def with_shardings(shapes: T, shardings: T) -> T:
    return jax.tree.map(lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), shapes, shardings)


def from_hosts(rows: T, mesh: Mesh) -> T:
    """Global arrays from each host's own rows."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(NamedSharding(mesh, ROWS), x), rows)


def to_host(tree: T) -> T:
    """The whole of each global array, as NumPy, on every host."""
    if jax.process_count() > 1:
        return multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(np.array, tree)
