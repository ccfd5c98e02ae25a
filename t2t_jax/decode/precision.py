"""The number types of a search, and its matrices in the form that the processor multiplies fastest."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, Shaped

from t2t_jax.base.errors import InputError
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
from t2t_jax.model.custom import describe_variant
from t2t_jax.model.dense import Dense
from t2t_jax.model.embedding import Embedding
from t2t_jax.model.transformer import Params, Transformer

Precision = Literal["float32", "bfloat16", "float16", "int8"]
WIDE = 512  # From this d_model on, a CPU's search spends most of its time in matrix products.
FEW_ROWS = 96  # With more, the weights are worth rearranging, and transposing the result is not.
WHOLE_TILES = 32, 64  # In bfloat16, any other number of rows is slow on the right side of a product.
INT8_LIMIT = 127
SOURCE_MEMORY = ["cross_attention", "key"], ["cross_attention", "value"]


class NumberTypes(NamedTuple):
    """What a search computes in."""

    activations: str  # its `model.dtype`
    products: str | None = None  # that of each `Matrix`; None if the model's own products are used
    cache: str | None = None  # that of the decoder's keys and values; None for that of the activations


def check_precision(precision: str | None) -> None:
    if precision is not None and precision not in get_args(Precision):
        raise InputError(f"`precision` must be one of {', '.join(get_args(Precision))}, not {precision!r}")


def number_types(model: Transformer, device: Device, precision: str | None, is_exact: bool) -> NumberTypes:
    """By default, a lower precision is taken where it is faster, but not for the exact search or a `model.dtype`."""
    config, asked = model.config, precision or compute_dtype(model.config).name
    if precision == "float16" and not config.fits_float16:
        raise InputError("this model's activations overflow float16", "choose another `precision`")
    if describe_variant(model):  # A user's own parts may use the weights in any way.
        if asked == "int8":
            raise InputError("a custom model cannot search in int8", "choose another `precision`")
        return NumberTypes(asked)
    may_lower = precision is None and config.dtype == "auto" and not is_exact
    if device.platform != "cpu":
        fastest = training_dtype(device)
        fastest = "float32" if fastest == "float16" and not config.fits_float16 else fastest
        return NumberTypes(fastest, "int8") if asked == "int8" else NumberTypes(fastest if may_lower else asked)
    if asked == "float16":
        return NumberTypes(asked)
    # A CPU gains from fewer bits only in products and in the cache, so the rest of the model stays in float32.
    cache = "bfloat16" if cpu_stores_bfloat16() else None
    if may_lower and config.d_model >= WIDE:
        return NumberTypes("float32", "bfloat16" if cpu_is_faster_in_bfloat16() else "float32", cache)
    return NumberTypes("float32", asked, None if asked == "float32" else cache)


class Matrix(NamedTuple):
    """Wᵀ, rounded. A CPU reads a product's left side in place, but rearranges its right side at every call."""

    rows: Shaped[Array, "out in"]
    scales: Float[Array, "out 1"] | None  # for int8: what a row's integers are multiples of


Matrices = dict[str, Matrix]  # by the path of their module, such as "decoder_0/feed_forward/inner"


def rounded_matrices(params: Params, products: str | None) -> Matrices:
    """The matrices for products in this type, made on the host so that nothing is compiled.

    In float32 only those of a decoder's step are copied, since the others meet enough rows to repay rearranging.
    """
    if products is None:
        return {}
    table = params["embedding"].get("output_table", params["embedding"]["table"])
    matrices = {"embedding": Matrix(table, None) if table.dtype == products else _rounded(np.asarray(table), products)}
    for (*module, name), weights in flatten_dict(params).items():
        reads_source = module[0].startswith("encoder_") or module[1:] in SOURCE_MEMORY
        if name == "kernel" and not (reads_source and products == "float32"):
            matrices["/".join(module)] = _rounded(np.asarray(weights).T, products)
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
    rows, dtype = x.reshape(-1, x.shape[-1]), matrix.rows.dtype.name
    count = len(rows)
    if count == 1 and dtype != "float32":  # XLA multiplies a single vector by a slow loop of its own.
        rows = jnp.pad(rows, [(0, 1), (0, 0)])
    vectors = _rounded(rows, dtype)
    weights_go_left = count in WHOLE_TILES if dtype == "bfloat16" else count <= FEW_ROWS
    y = _product(matrix, vectors).T if weights_go_left else _product(vectors, matrix)
    return y[:count].reshape(*x.shape[:-1], -1)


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
        if called == "__call__" and isinstance(module, Dense) and (matrix := matrices.get("/".join(module.path))):
            return _dense(module, args[0], matrix)
        if called == "logits" and isinstance(module, Embedding):
            logits = multiply(args[0], matrices["embedding"])
            return logits + module.bias if module.config.logits_bias else logits
        if cache and isinstance(module, MultiHeadAttention) and called == "memorize" and _is_in_decoder(module):
            return Memory(*(each.astype(cache) for each in method(*args, **kwargs)))
        if cache and isinstance(module, MultiHeadAttention) and called == "attend" and _is_in_decoder(module):
            return method(_not_transposed(args[0].astype(cache)), *args[1:], **kwargs)
        return method(*args, **kwargs)

    return intercept


def _not_transposed(x: Array) -> Array:
    """The same array. If XLA sees a transposed operand, it widens both sides of a CPU's product to float32."""
    return compute_once(x.ravel()).reshape(x.shape)


def _is_in_decoder(module: nn.Module) -> bool:
    return module.path[0].startswith("decoder_")


def _dense(layer: Dense, x: Array, matrix: Matrix) -> Array:
    kernel, bias = layer.weights(matrix.rows.shape[1])
    y = multiply(join_heads(x) if layer.split == "input" else x, matrix).astype(kernel.dtype)
    return layer.finish(x, split_heads(y, layer.heads) if layer.split == "output" else y, bias)
