"""Matrix products, written in the form that each kind of processor runs best."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from t2t_jax.config import ModelConfig

Split = Literal["input", "output"] | None  # the side that is [B H L size] in place of [B L H·size]


def precision(dtype: jnp.dtype) -> jax.lax.Precision | None:
    """Left to their default, float32 products are rounded to bfloat16 on a TPU and to TF32 on a GPU."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def project(x: Array, kernel: Float[Array, "in out"], split: Split, config: ModelConfig) -> Array:
    """xW, where one side may be split into heads."""
    fused = config.attention_kernel == "cudnn"
    if fused and split == "output":
        # Or XLA merges the products for queries, keys and values, and then copies each out of the result for cuDNN.
        x, kernel = jax.lax.optimization_barrier((x, kernel))
    flat = fused or x.dtype == jnp.float32
    return (multiply_flat if flat else multiply_by_head)(x, kernel, split, config.num_heads)


def multiply_by_head(x: Array, kernel: Float[Array, "in out"], split: Split, heads: int) -> Array:
    """One product that also moves the heads' axis, so that a TPU has no transpose to carry out."""
    if split == "input":
        return jnp.einsum("bhlk,hkd->bld", x, kernel.reshape(heads, -1, kernel.shape[1]))
    if split == "output":
        return jnp.einsum("bld,dhk->bhlk", x, kernel.reshape(len(kernel), heads, -1))
    return x @ kernel


def multiply_flat(x: Array, kernel: Float[Array, "in out"], split: Split, heads: int) -> Array:
    """A product of two matrices, with the heads' axis moved by a transpose.

    Given more axes, XLA's CPU backend copies each gradient to transpose it. On a GPU, this transpose and
    the one that cuDNN's attention needs cancel.
    """
    if split == "input":
        x = x.swapaxes(1, 2).reshape(len(x), -1, len(kernel))
    y = jnp.matmul(x.reshape(-1, len(kernel)), kernel, precision=precision(x.dtype)).reshape(*x.shape[:-1], -1)
    if split == "output":
        y = y.reshape(*y.shape[:2], heads, -1).swapaxes(1, 2)
    return y


def multiply_transposed(x: Float[Array, "... D"], table: Float[Array, "V D"], dtype: DTypeLike) -> Array:
    """x · tableᵀ as one product of two matrices, with its result in `dtype`."""
    rows = x.reshape(-1, x.shape[-1])
    y = jnp.einsum("nd,vd->nv", rows, table.astype(x.dtype), precision=precision(x.dtype), preferred_element_type=dtype)
    return y.reshape(*x.shape[:-1], -1)
