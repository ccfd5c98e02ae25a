"""Label-smoothed cross-entropy of given logits, with a gradient that takes one pass over them."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def smoothed_loss(nll: Array, label_logit: Array, logit_sum: Array, smoothing: float, vocab_size: int) -> Array:
    """The cross-entropy with 1 - ε on the label and ε / (V - 1) on every other id, from three numbers a token."""
    others_mean = (logit_sum - label_logit) / (vocab_size - 1)
    return nll + jnp.where(smoothing > 0, smoothing * (label_logit - others_mean), 0)  # at ε = 0, a logit may be -inf


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def token_losses(
    logits: Float[Array, "N V"], labels: Int[Array, " N"], smoothing: float
) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    """Each token's loss with smoothing, and without."""
    return _losses(logits, jax.nn.logsumexp(logits, axis=-1), labels, smoothing)


@token_losses.defjvp
def _token_losses_jvp(smoothing: float, primals: tuple, tangents: tuple) -> tuple:
    """The gradient is softmax minus target. Autodiff would take several passes over the logits to find that."""
    (logits, labels), (change, _) = primals, tangents
    normalizer = jax.nn.logsumexp(logits, axis=-1)
    probabilities = jnp.exp(logits - normalizer[:, None])
    is_label = labels[:, None] == jnp.arange(logits.shape[-1])
    smoothed = jnp.where(is_label, 1 - smoothing, smoothing / (logits.shape[-1] - 1))
    loss_change = ((probabilities - smoothed) * change).sum(axis=-1)
    nll_change = ((probabilities - is_label) * change).sum(axis=-1)
    return _losses(logits, normalizer, labels, smoothing), (loss_change, nll_change)


def _losses(logits: Array, normalizer: Array, labels: Array, smoothing: float) -> tuple[Array, Array]:
    label_logit = jnp.take_along_axis(logits, labels[:, None], axis=-1, mode="clip")[:, 0]
    nll = normalizer - label_logit
    return smoothed_loss(nll, label_logit, logits.sum(axis=-1), smoothing, logits.shape[-1]), nll
