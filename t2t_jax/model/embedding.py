"""Embeddings and positions (paper, sections 3.4 and 3.5)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t2t_jax.config import ModelConfig
from t2t_jax.model.dense import compute_dtype


def sinusoidal_positions(positions: Int[Array, "..."], d_model: int) -> Float[Array, "... D"]:
    """Channel 2i is sin(position / 10000^(2i / d_model)), and channel 2i + 1 is its cosine."""
    if d_model % 2:
        raise ValueError(f"d_model must be even, not {d_model}")
    angles = jnp.asarray(positions)[..., None] * np.float32(10000.0 ** (-np.arange(0, d_model, 2) / d_model))
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*angles.shape[:-1], d_model)


def look_up(table: Float[Array, "V D"], ids: Int[Array, "..."]) -> Float[Array, "... D"]:
    """table[ids], sharded as `ids` is, which an Explicit mesh must be told."""
    table, sharding = jnp.asarray(table), jax.typeof(ids).sharding
    if not any(sharding.spec):
        return table.at[ids].get(mode="clip")
    # A table made outside the mesh must join it, or the gradient's scatter has no sharding to take.
    table = jax.sharding.reshard(table, sharding.update(spec=jax.typeof(table).sharding.spec))
    return table.at[ids].get(mode="clip", out_sharding=sharding)


class Embedding(nn.Module):
    """The one matrix that embeds both languages and makes the logits."""

    config: ModelConfig
    vocab_size: int

    def setup(self) -> None:
        config = self.config
        normal = nn.initializers.normal(config.d_model**-0.5)
        self.table = self.param("table", normal, (self.vocab_size, config.d_model))
        if config.positions == "learned":
            self.positions = self.param("positions", normal, (config.max_positions, config.d_model))
        if config.logits_bias:
            self.bias = self.param("bias", nn.initializers.zeros, (self.vocab_size,))

    def __call__(
        self, ids: Int[Array, "B L"], positions: Int[Array, "B L"], decoder: bool = False
    ) -> Float[Array, "B L D"]:
        """The decoder's input at position 0 is a zero vector, whatever `ids` holds there."""
        config = self.config
        x = look_up(self.table, ids)
        if decoder:
            start = 0 if config.start_id is None else self.table[config.start_id]
            x = jnp.where((positions == 0)[..., None], start, x)
        if config.positions == "learned":
            x = (x + look_up(self.positions, positions)) * config.d_model**0.5
        else:
            x = x * config.d_model**0.5 + sinusoidal_positions(positions, config.d_model)
        return x.astype(compute_dtype(config))

    def logits(self, x: Float[Array, "... D"]) -> Float[Array, "... V"]:
        rows, table = x.reshape(-1, x.shape[-1]), self.table.astype(x.dtype)
        logits = jnp.einsum("nd,vd->nv", rows, table, preferred_element_type=jnp.float32).reshape(*x.shape[:-1], -1)
        return logits + self.bias if self.config.logits_bias else logits
