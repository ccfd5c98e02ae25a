"""A model or an ensemble as the compiled programs take it, and the `Decoder` that a search makes of a model."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from t2t_jax.decode.precision import Matrices, interceptor
from t2t_jax.devices import parallel
from t2t_jax.devices.hardware import compute_dtype
from t2t_jax.kernels.attention import compute_once
from t2t_jax.model.cache import Cache
from t2t_jax.model.custom import describe_variant, used_rounded
from t2t_jax.model.transformer import Params, Transformer
from t2t_jax.search.search import Decoder, Position, gather_beams

# In a shared cache nothing is ever copied, but each hypothesis reads the slots of all, so the cost is the square.
WIDEST_SHARED_CACHE = 16
STATIC = {"static": True}  # A program is compiled for each value of such a field.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Member:
    """One model, with its weights. `precision.py` describes the last two fields."""

    model: Transformer = dataclasses.field(metadata=STATIC)
    params: Params
    matrices: Matrices = dataclasses.field(default_factory=dict)
    cache_dtype: str | None = dataclasses.field(default=None, metadata=STATIC)

    @contextlib.contextmanager
    def bound(self) -> Iterator[Transformer]:
        """The model, whose methods can be called in this context."""
        rounding = nn.intercept_methods(interceptor(self.matrices, self.cache_dtype))
        with rounding if self.matrices else contextlib.nullcontext():
            yield self.model.bind({"params": self.params})

    def cast_once(self) -> "Member":
        """With its matrices in the type that it computes in, or a loop would cast them at every step."""
        dtype = compute_dtype(self.model.config)
        if dtype == jnp.float32 or self.matrices:
            return self

        def cast(x: Array, is_rounded: bool) -> Array:
            return compute_once(x.astype(dtype)) if is_rounded else x

        return dataclasses.replace(self, params=jax.tree.map(cast, self.params, used_rounded(self.model, self.params)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """The models of an ensemble, or a single one, with their weights on every device of a mesh."""

    members: tuple[Member, ...]
    mesh: Mesh = dataclasses.field(metadata=STATIC)
    absent_ids: tuple[int, ...] = dataclasses.field(default=(), metadata=STATIC)  # left out of the softmax

    @property
    def is_custom(self) -> bool:
        """Whether a model has a class or a part of the user's own."""
        return any(describe_variant(member.model) for member in self.members)

    def on_each_device(self, function: Callable[..., Any], *rows: Any) -> Any:
        """`function(network, *rows)`, where each device has its own share of the rows."""
        specs = (parallel.REPLICATED, *[parallel.ROWS] * len(rows))
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=parallel.ROWS, check_vma=False)
        return mapped(dataclasses.replace(self, members=tuple(each.cast_once() for each in self.members)), *rows)

    def in_float32(self) -> "Network":
        def widened(model: Transformer) -> Transformer:
            return model.clone(config=model.config.model_copy(update={"dtype": "float32"}))

        return dataclasses.replace(self, members=tuple(Member(widened(m.model), m.params) for m in self.members))


def cache_width(width: int) -> int:
    """The `beam_size` to start a cache with, for a search with this many hypotheses a row."""
    return width if width <= WIDEST_SHARED_CACHE else 1


def model_decoder(member: Member, cache: Cache, width: int, absent_ids: tuple[int, ...]) -> Decoder:
    """A model as a search with `width` hypotheses a row sees it."""

    def step(cache: Cache, previous: Array, position: Position) -> tuple[Array, Cache]:
        with member.bound() as model:
            logits, cache = model.step(cache, previous, position)
        return without(absent_ids, logits), cache

    if cache_width(width) == width:
        return Decoder(step, cache, Cache.reorder)

    # Each hypothesis gets a cache of its own, which the model sees as a row.
    def step_each(caches: Cache, previous: Array, position: Position) -> tuple[Array, Cache]:
        rows = len(previous)
        caches = jax.tree.map(lambda x: x.reshape(rows * width, *x.shape[2:]), caches)
        position = jnp.repeat(position, width) if jnp.ndim(position) else position
        logits, caches = step(caches, previous.reshape(-1, 1), position)
        return logits.reshape(rows, width, -1), jax.tree.map(lambda x: x.reshape(rows, width, *x.shape[1:]), caches)

    def reorder(caches: Cache, parents: Array) -> Cache:
        return caches._replace(target=gather_beams(caches.target, parents))

    return Decoder(step_each, jax.tree.map(lambda x: x[:, None].repeat(width, axis=1), cache), reorder)


def without(ids: tuple[int, ...], logits: Float[Array, "... V"]) -> Float[Array, "... V"]:
    """The logits, with no probability for these ids."""
    return jnp.where(np.isin(np.arange(logits.shape[-1]), ids), -jnp.inf, logits) if ids else logits
