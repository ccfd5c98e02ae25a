"""Rows of a table, on any kind of mesh."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def look_up(table: Float[Array, "V D"], ids: Int[Array, "..."]) -> Float[Array, "... D"]:
    """table[ids], sharded as `ids` is, which an Explicit mesh must be told."""
    table, sharding = jnp.asarray(table), jax.typeof(ids).sharding
    if not any(sharding.spec):
        return table.at[ids].get(mode="clip")
    # A table made outside the mesh must join it, or the gradient's scatter has no sharding to take.
    table = jax.sharding.reshard(table, sharding.update(spec=jax.typeof(table).sharding.spec))
    return table.at[ids].get(mode="clip", out_sharding=sharding)
