"""Attention (paper, section 3.2)."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t2t_jax.config import ModelConfig
from t2t_jax.model.dense import Dense
from t2t_jax.model.dropout import Dropout


class Memory(NamedTuple):
    """What a query can attend to."""

    keys: Float[Array, "B H d_k S"]  # Kᵀ, or each decoding step would transpose them all again
    values: Float[Array, "B H S d_v"]


def write_memory(past: Memory, new: Memory, slot: Int[Array, ""] | int) -> Memory:
    write = jax.lax.dynamic_update_slice_in_dim
    return Memory(write(past.keys, new.keys, slot, axis=3), write(past.values, new.values, slot, axis=2))


def grow_memory(memory: Memory, slots: int) -> Memory:
    none, more = (0, 0), (0, slots - memory.values.shape[2])
    return Memory(jnp.pad(memory.keys, (none, none, none, more)), jnp.pad(memory.values, (none, none, more, none)))


def attention_weights(
    queries: Float[Array, "... T d_k"], keys: Float[Array, "... S d_k"], mask: Bool[Array, "... T S"] | None = None
) -> Float[Array, "... T S"]:
    """softmax(QKᵀ / √d_k) in float32, over the keys that `mask` allows."""
    if queries.shape[-1] != keys.shape[-1]:
        raise ValueError(f"queries {queries.shape} and keys {keys.shape} must end in the same d_k")
    if mask is not None and mask.dtype != bool:
        raise TypeError(f"mask must be boolean (true where a query may attend), not {mask.dtype}")
    scores = jnp.einsum("...td,...sd->...ts", queries, keys, preferred_element_type=jnp.float32)
    scores *= queries.shape[-1] ** -0.5
    # Finite, so that a query with nothing to attend to, which is padding, gives no NaN.
    return jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, -1e30))


def scaled_dot_product_attention(
    queries: Float[Array, "... T d_k"],
    keys: Float[Array, "... S d_k"],
    values: Float[Array, "... S d_v"],
    mask: Bool[Array, "... T S"] | None = None,
) -> Float[Array, "... T d_v"]:
    """Equation 1."""
    if keys.shape[-2] != values.shape[-2]:
        raise ValueError(f"keys {keys.shape} and values {values.shape} must have the same length")
    return attention_weights(queries, keys, mask).astype(values.dtype) @ values


class MultiHeadAttention(nn.Module):
    """Section 3.2.2. Keys and values are projected apart from their use, so that decoding can keep them."""

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        self.query = Dense(config, config.num_heads * config.key_size, config.attention_bias, split="output")
        self.key = Dense(config, config.num_heads * config.key_size, config.attention_bias, split="output")
        self.value = Dense(config, config.num_heads * config.value_size, config.attention_bias, split="output")
        self.output = Dense(config, config.d_model, config.attention_bias, config.init_scale, split="input")
        self.dropout = Dropout(config.attention_dropout)

    def memorize(self, x: Float[Array, "B S D"]) -> Memory:
        return Memory(self.key(x).mT, self.value(x))

    def __call__(
        self,
        x: Float[Array, "B T D"],
        memory: Memory | Float[Array, "B S D"],
        mask: Bool[Array, "B T S"] | None = None,
        train: bool = False,
    ) -> Float[Array, "B T D"]:
        keys, values = memory if isinstance(memory, Memory) else self.memorize(memory)
        queries, keys = self.query(x), keys.mT
        mask = None if mask is None else mask[:, None]
        if train and self.config.attention_kernel == "cudnn":
            q, k, v = (array.swapaxes(1, 2) for array in (queries, keys, values))
            heads = jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn").swapaxes(1, 2)
        else:
            weights = attention_weights(queries, keys, mask)
            self.sow("intermediates", "weights", weights)
            heads = self.dropout(weights.astype(values.dtype), train) @ values
        return self.output(heads)
