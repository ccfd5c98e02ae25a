"""A translator's weights: plain JAX data for its caller, and a copy on each device for its own programs."""

import operator
from typing import Any

import flax
import jax
from jax.sharding import Mesh

from t2t_jax.decode.precision import Matrices, rounded_matrices
from t2t_jax.devices import parallel
from t2t_jax.model.transformer import Params


class DeviceWeights:
    """Each form is made when it is first needed, so a process can load a model and fork before JAX has started.

    Attributes:
        held: The arrays as they are now, NumPy's or JAX's.
    """

    def __init__(self, params: Params) -> None:
        self.held: Params = flax.core.unfreeze(params)  # in dicts of our own, since `plain` changes them
        self._replicas: Params = None
        self._replicated: list[jax.Array] = []  # the arrays that those are copies of
        self._matrices: dict[str | None, Matrices] = {}  # made from those too, for the latest type of products

    def plain(self) -> Params:
        """JAX arrays that are tied to no device and no mesh, unless they were given so."""
        if not all(isinstance(x, jax.Array) for x in jax.tree.leaves(self.held)):
            with jax.ensure_compile_time_eval():  # a function that is being traced may be the first to ask
                _move_to_device(self.held)
        return self.held

    def replicas(self, mesh: Mesh) -> Params:
        """The weights on every device of `mesh`. On the device that holds the plain ones, the two share memory."""
        params = self.plain()
        arrays = jax.tree.leaves(params)
        if len(arrays) != len(self._replicated) or not all(map(operator.is_, arrays, self._replicated)):
            with parallel.outside_callers_mesh():
                self._replicas, self._replicated = jax.device_put(params, parallel.replicated(mesh)), arrays
            self._matrices = {}
        return self._replicas

    def matrices(self, mesh: Mesh, products: str | None) -> Matrices:
        """`rounded_matrices`, on every device of `mesh`."""
        replicas = self.replicas(mesh)
        if (matrices := self._matrices.get(products)) is None:
            with parallel.outside_callers_mesh():
                matrices = jax.device_put(rounded_matrices(replicas, products), parallel.replicated(mesh))
            self._matrices = {products: matrices}
        return matrices

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceWeights, (jax.device_get(self.held),)


def _move_to_device(params: dict[str, Any]) -> None:
    """In place and one array at a time, so that the weights are never all held twice."""
    for name, value in params.items():
        if isinstance(value, dict):
            _move_to_device(value)
        else:
            params[name] = jax.block_until_ready(jax.device_put(value))
