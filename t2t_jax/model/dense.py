"""Linear maps, and the precision in which they run."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from t2t_jax.config import ModelConfig

Split = Literal["input", "output"] | None  # the side that is [B H L size] in place of [B L H·size]


def compute_dtype(config: ModelConfig) -> jnp.dtype:
    if config.dtype == "auto":
        return jnp.dtype("float32" if jax.default_backend() == "cpu" else "bfloat16")
    return jnp.dtype(config.dtype)


def multiply(x: Array, kernel: Float[Array, "in out"], split: Split, heads: int) -> Array:
    """One product, with no transpose of the heads for a TPU to carry out."""
    if split == "input":
        return jnp.einsum("bhlk,hkd->bld", x, kernel.reshape(heads, -1, kernel.shape[1]))
    if split == "output":
        return jnp.einsum("bld,dhk->bhlk", x, kernel.reshape(len(kernel), heads, -1))
    return x @ kernel


def multiply_flat(x: Array, kernel: Float[Array, "in out"], split: Split, heads: int) -> Array:
    """The same between two matrices. Given more axes, XLA's CPU backend copies each gradient to transpose it."""
    if split == "input":
        x = x.swapaxes(1, 2).reshape(len(x), -1, len(kernel))
    y = (x.reshape(-1, len(kernel)) @ kernel).reshape(*x.shape[:-1], -1)
    return y.reshape(*y.shape[:2], heads, -1).swapaxes(1, 2) if split == "output" else y


class Dense(nn.Module):
    """xW + b, with Glorot-uniform first weights times `scale`."""

    config: ModelConfig
    features: int
    use_bias: bool = True
    scale: float = 1.0
    split: Split = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dtype, heads = compute_dtype(self.config), self.config.num_heads
        shape = x.shape[-1] * (heads if self.split == "input" else 1), self.features
        kernel = self.param("kernel", nn.initializers.variance_scaling(self.scale**2, "fan_avg", "uniform"), shape)
        product = multiply_flat if dtype == jnp.float32 else multiply  # float32 is what CPUs compute in
        y = product(x.astype(dtype), kernel.astype(dtype), self.split, heads)
        if not self.use_bias:
            return y
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(dtype)
        return y + (bias.reshape(heads, 1, -1) if self.split == "output" else bias)
