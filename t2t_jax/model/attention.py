"""Attention (paper, section 3.2)."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from t2t_jax.config import ModelConfig
from t2t_jax.model.dropout import Dropout


class Memory(NamedTuple):
    """What a query can attend to."""

    keys: Float[Array, "B H S d_k"]
    values: Float[Array, "B H S d_v"]


def compute_dtype(config: ModelConfig) -> jnp.dtype:
    if config.dtype == "auto":
        return jnp.dtype("float32" if jax.default_backend() == "cpu" else "bfloat16")
    return jnp.dtype(config.dtype)


class Dense(nn.Dense):
    """Multiplies as one matrix: given more axes, XLA's CPU backend copies each gradient to transpose it."""

    def __call__(self, inputs: Array) -> Array:
        return super().__call__(inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:-1], -1)


def dense(config: ModelConfig, features: int, use_bias: bool = True, scale: float = 1.0) -> nn.Dense:
    """A linear map with Glorot-uniform weights, times `scale`."""
    glorot = nn.initializers.variance_scaling(scale**2, "fan_avg", "uniform")
    return Dense(features, use_bias, compute_dtype(config), kernel_init=glorot)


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
        self.query = dense(config, config.num_heads * config.key_size, config.attention_bias)
        self.key = dense(config, config.num_heads * config.key_size, config.attention_bias)
        self.value = dense(config, config.num_heads * config.value_size, config.attention_bias)
        self.output = dense(config, config.d_model, config.attention_bias, config.init_scale)
        self.dropout = Dropout(config.attention_dropout)

    def memorize(self, x: Float[Array, "B S D"]) -> Memory:
        return Memory(self._split_heads(self.key(x)), self._split_heads(self.value(x)))

    def __call__(
        self,
        x: Float[Array, "B T D"],
        memory: Memory | Float[Array, "B S D"],
        mask: Bool[Array, "B T S"] | None = None,
        train: bool = False,
    ) -> Float[Array, "B T D"]:
        keys, values = memory if isinstance(memory, Memory) else self.memorize(memory)
        queries = self._split_heads(self.query(x))
        mask = None if mask is None else mask[:, None]
        if train and self.config.attention_kernel == "cudnn":
            q, k, v = (array.swapaxes(1, 2) for array in (queries, keys, values))
            heads = jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn")
        else:
            weights = attention_weights(queries, keys, mask)
            self.sow("intermediates", "weights", weights)
            heads = (self.dropout(weights.astype(values.dtype), train) @ values).swapaxes(1, 2)
        return self.output(heads.reshape(*x.shape[:2], -1))

    def _split_heads(self, x: Float[Array, "B L _"]) -> Float[Array, "B H L _"]:
        return x.reshape(*x.shape[:2], self.config.num_heads, -1).swapaxes(1, 2)
