"""How a device gets whole weights from sharded ones, under the update's `shard_map`, and gives back their gradients.

With `train.shard_optimizer`, it gathers all weights before an update. With `train.shard_weights`, it gathers each
where the model reads it (Rajbhandari et al., 2020), and so never holds all of them or of their gradients.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array

from t2t_jax.devices.parallel import AXIS, REPLICATED
from t2t_jax.model.transformer import Params
from t2t_jax.training.trainable import names_of, select


class Gathering(NamedTuple):
    specs: Params  # how each weight is sharded
    dtypes: Params  # the type in which each is sent between devices
    by_layer: bool

    def before_update(self, params: Params) -> Params:
        def prepare(x: Array, spec: PartitionSpec, dtype: str) -> Array:
            if spec == REPLICATED:
                return jax.lax.pcast(x, AXIS, to="varying")
            return x if self.by_layer else _gather(x, _axis_of(spec), dtype)

        return jax.tree.map(prepare, params, self.specs, self.dtypes)

    def for_model(self, params: Params) -> Params:
        """The embedding is gathered once, since both stacks and the loss read it."""
        if not self.by_layer:
            return params

        def box(x: Array, spec: PartitionSpec, dtype: str) -> Array | _Shard:
            return x if spec == REPLICATED else _Shard(x, _axis_of(spec), dtype)

        boxed = jax.tree.map(box, params, self.specs, self.dtypes)
        return boxed | {"embedding": nn.meta.unbox(boxed["embedding"])}

    def reduce(self, gradients: Params) -> Params:
        def total(x: Array, spec: PartitionSpec) -> Array:
            if spec == REPLICATED:
                return jax.lax.psum(x, AXIS)
            return x if self.by_layer else _scatter(x, _axis_of(spec))

        return jax.tree.map(total, gradients, select(self.specs, names_of(gradients)))


class _Shard(struct.PyTreeNode, nn.meta.AxisMetadata):
    """This device's part of a weight. Flax unboxes it when a module asks for the weight."""

    part: Array
    axis: int = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)

    def unbox(self) -> Array:
        return _gather(self.part, self.axis, self.dtype)

    def replace_boxed(self, val: Any) -> "_Shard":
        raise NotImplementedError("a model does not write its weights")

    def add_axis(self, index: int, params: dict) -> "_Shard":
        raise NotImplementedError("train.shard_weights does not work with a part that maps or scans over its weights")

    remove_axis = add_axis


def _axis_of(spec: PartitionSpec) -> int:
    return tuple(spec).index(AXIS)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gather(part: Array, axis: int, dtype: str) -> Array:
    """The weight is sent in `dtype`, but its gradient is summed without that rounding."""
    return jax.lax.all_gather(part.astype(dtype), AXIS, axis=axis, tiled=True).astype(part.dtype)


def _scatter(whole: Array, axis: int) -> Array:
    return jax.lax.psum_scatter(whole, AXIS, scatter_dimension=axis, tiled=True)


_gather.defvjp(
    lambda part, axis, dtype: (_gather(part, axis, dtype), None), lambda axis, dtype, _, whole: (_scatter(whole, axis),)
)
