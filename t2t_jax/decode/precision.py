"""The number types of a search, and its matrices in the form that the processor multiplies fastest."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, Shaped

from t2t_jax.base.errors import InputError
from t2t_jax.config import ModelConfig
from t2t_jax.devices.hardware import (
    Device,
    compute_dtype,
    cpu_is_faster_in_bfloat16,
    cpu_stores_bfloat16,
    training_dtype,
)
from t2t_jax.kernels.attention import compute_once
from t2t_jax.kernels.products import join_heads, split_heads
from t2t_jax.model.attention import Memory, MultiHeadAttention
from t2t_jax.model.dense import Dense
from t2t_jax.model.embedding import Embedding
from t2t_jax.model.transformer import Params

Precision = Literal["float32", "bfloat16", "float16", "int8"]
WIDE = 512  # From this d_model on, a CPU's search spends most of its time in matrix products.
FEW_ROWS = 96  # With more, the weights are worth rearranging, and transposing the result is not.
INT8_LIMIT = 127


class NumberTypes(NamedTuple):
    """What a search computes in."""

    activations: str  # its `model.dtype`
    products: str | None = None  # that of each `Matrix`; None if the model's own products are used
    cache: str | None = None  # that of the decoder's keys and values; None for that of the activations


def check_precision(precision: str | None) -> None:
    if precision is not None and precision not in get_args(Precision):
        raise InputError(f"`precision` must be one of {', '.join(get_args(Precision))}, not {precision!r}")


def number_types(config: ModelConfig, device: Device, precision: str | None, is_exact: bool) -> NumberTypes:
    """By default, a lower precision is taken where it is faster, but not for the exact search or a `model.dtype`."""
    if precision == "float16" and not config.fits_float16:
        raise InputError("this model's activations overflow float16", "choose another `precision`")
    may_lower = precision is None and config.dtype == "auto" and not is_exact
    asked = precision or compute_dtype(config).name
    if device.platform != "cpu":
        fastest = training_dtype(device)
        fastest = "float32" if fastest == "float16" and not config.fits_float16 else fastest
        if asked == "int8":
            return NumberTypes(fastest, products="int8")
        return NumberTypes(fastest if may_lower else asked)
    # A CPU gains from fewer bits only in products and in the cache, so the rest of the model stays in float32.
    if asked == "float16":
        return NumberTypes(asked)
    cache = "bfloat16" if cpu_stores_bfloat16() else None
    if asked != "float32":
        return NumberTypes("float32", products=asked, cache=cache)
    if config.d_model < WIDE:
        return NumberTypes("float32")
    if may_lower:
        return NumberTypes("float32", "bfloat16" if cpu_is_faster_in_bfloat16() else "float32", cache=cache)
    return NumberTypes("float32", products="float32")


class Matrix(NamedTuple):
    """Wᵀ, rounded. A CPU reads a product's left side in place, but rearranges its right side at every call."""

    rows: Shaped[Array, "out in"]
    scales: Float[Array, "out 1"] | None  # for int8: what a row's integers are multiples of


Matrices = dict[str, Matrix]  # by the path of their module, such as "decoder_0/feed_forward/inner"


def rounded_matrices(params: Params, products: str | None) -> Matrices:
    """The matrices for products in this type, made on the host so that nothing is compiled.

    In float32 only those of a decoder's step are copied, since the others meet enough rows to repay rearranging.
    """
    matrices: Matrices = {}
    flat = flatten_dict(params, sep="/") if products else {}
    for path, weights in flat.items():
        module, _, name = path.rpartition("/")
        is_in_step = module.startswith("decoder_") and not module.endswith(
            ("cross_attention/key", "cross_attention/value")
        )
        if name == "kernel" and weights.ndim == 2 and (is_in_step or products != "float32"):
            matrices[module] = _rounded(np.asarray(weights).T, products)
    if (table := flat.get("embedding/output_table", flat.get("embedding/table"))) is not None:
        is_ready = table.dtype == products
        matrices["embedding"] = Matrix(table, None) if is_ready else _rounded(np.asarray(table), products)
    return matrices


def _rounded(rows: Any, dtype: Any) -> Matrix:
    """For NumPy's arrays and JAX's."""
    if dtype != "int8":
        return Matrix(rows.astype(jnp.dtype(dtype)), None)
    rows = rows.astype(np.float32)
    scales = (abs(rows).max(axis=1, keepdims=True) / INT8_LIMIT).clip(np.finfo(np.float32).tiny)
    return Matrix((rows / scales).round().astype(np.int8), scales)


def multiply(x: Float[Array, "... in"], matrix: Matrix) -> Float[Array, "... out"]:
    """xW in float32, with each row of x rounded as those of the matrix are."""
    vectors = _rounded(x.reshape(-1, x.shape[-1]), matrix.rows.dtype.name)
    y = _product(vectors, matrix) if len(vectors.rows) > FEW_ROWS else _product(matrix, vectors).T
    return y.reshape(*x.shape[:-1], -1)


def _product(left: Matrix, right: Matrix) -> Float[Array, "left right"]:
    """Each row of one times each row of the other. The barrier keeps XLA from swapping the two sides."""
    if left.scales is None or right.scales is None:
        return compute_once(jnp.inner(left.rows, right.rows, preferred_element_type=jnp.float32))
    integers = compute_once(jnp.inner(left.rows, right.rows, preferred_element_type=jnp.int32))
    return integers * left.scales * right.scales.T


def interceptor(matrices: Matrices, cache: str | None) -> Callable[..., Any]:
    """For `nn.intercept_methods`: has a model use these matrices, and keep its decoder's cache in this type."""

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext) -> Any:
        module, called = context.module, context.method_name
        if called not in ("__call__", "logits", "memorize", "attend") or kwargs or not module.scope:
            return method(*args, **kwargs)
        path = "/".join(module.path)
        if type(module) is Dense and path in matrices:
            return _dense(module, args[0], matrices[path])
        if isinstance(module, Embedding) and called == "logits" and path in matrices:
            logits = multiply(args[0], matrices[path])
            return logits + module.bias if module.config.logits_bias else logits
        if cache and isinstance(module, MultiHeadAttention) and path.startswith("decoder_"):
            if called == "memorize":
                return Memory(*(each.astype(cache) for each in method(*args)))
            if called == "attend":
                return method(args[0].astype(cache), *args[1:])
        return method(*args)

    return intercept


def _dense(layer: Dense, x: Array, matrix: Matrix) -> Array:
    kernel, bias = layer.weights(matrix.rows.shape[1])
    y = multiply(join_heads(x) if layer.split == "input" else x, matrix).astype(kernel.dtype)
    return layer.finish(x, split_heads(y, layer.heads) if layer.split == "output" else y, bias)
