"""The output projection and the loss as one operation.

The logits, [tokens, V], are by far the largest array of an update. Here they keep the type that the model
computes in, and are read once, to make their exponentials. Both gradients are products with those.
Whatever needs only the label's logit, or the sum of all logits, is computed without the array. Sums are float32.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t2t_jax.kernels.cross_entropy import smoothed_loss
from t2t_jax.kernels.look_up import look_up
from t2t_jax.kernels.products import multiply_transposed, precision

# In bfloat16, exponentials are taken relative to the label's logit plus OFFSET, which saves the pass that would
# find the largest logit. A logit more than OFFSET + LIMIT above the label's counts as that much above it, so
# nothing overflows, and the result is exact for any label with a probability above e^-100.
OFFSET, LIMIT = 40.0, 60.0


def projected_token_losses(
    x: Float[Array, "N D"],
    table: Float[Array, "V D"],
    bias: Float[Array, " V"] | None,
    labels: Int[Array, " N"],
    smoothing: float,
) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    """`token_losses` of the logits x · tableᵀ + bias: each token's loss with smoothing, and without."""
    wide = x.astype(jnp.float32)
    label_logit = jnp.sum(wide * look_up(table, labels), axis=-1)
    logit_sum = jnp.sum(wide * table.sum(axis=0), axis=-1)
    if bias is not None:
        label_logit += look_up(bias[:, None], labels)[:, 0]
        logit_sum += bias.sum()
    others, shift = _sum_of_others(x, table.astype(x.dtype), bias, labels, label_logit)
    nll = jnp.log(others + jnp.exp(label_logit - shift)) + (shift - label_logit)
    return smoothed_loss(nll, label_logit, logit_sum, smoothing, len(table)), nll


def _exponentials(x: Array, table: Array, bias: Array | None, labels: Array, label_logit: Array) -> tuple[Array, Array]:
    """exp(logit - shift) as [N, V], and each row's shift.

    The label's own is left out, so that its gradient, the small difference p - (1 - ε), is taken in float32.
    """
    logits = multiply_transposed(x, table, x.dtype).astype(jnp.float32)
    if bias is not None:
        logits += bias
    shift = logits.max(axis=-1) if x.dtype == jnp.float32 else label_logit + OFFSET
    is_label = labels[:, None] == jnp.arange(len(table))
    exponentials = jnp.where(is_label, 0, jnp.exp(jnp.minimum(logits - shift[:, None], LIMIT)))
    return exponentials.astype(x.dtype), shift


@jax.custom_jvp
def _sum_of_others(
    x: Array, table: Array, bias: Array | None, labels: Array, label_logit: Array
) -> tuple[Array, Array]:
    """Σ exp(logit - shift) over all ids but the label, and the shift, which counts as a constant."""
    exponentials, shift = _exponentials(x, table, bias, labels, label_logit)
    return exponentials.sum(axis=-1, dtype=jnp.float32), shift


@_sum_of_others.defjvp
def _sum_of_others_jvp(primals: tuple, tangents: tuple) -> tuple:
    (x, table, bias, _, _), (x_change, table_change, bias_change, _, _) = primals, tangents
    exponentials, shift = _exponentials(*primals)

    def weighted(rows: Array) -> Array:
        return jnp.matmul(exponentials, rows.astype(x.dtype), precision=precision(x.dtype)).astype(jnp.float32)

    change = jnp.sum(weighted(table) * x_change, axis=-1) + jnp.sum(weighted(table_change) * x, axis=-1)
    if bias is not None:
        change += weighted(bias_change)
    return (exponentials.sum(axis=-1, dtype=jnp.float32), shift), (change, jnp.zeros_like(shift))
