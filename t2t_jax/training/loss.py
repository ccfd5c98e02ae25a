"""Cross-entropy with label smoothing (paper, section 5.4)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t2t_jax.batch import Tokens, check_tokens


class LossSums(NamedTuple):
    """Sums over real tokens. Add those of all devices and micro-batches, then divide once."""

    loss: Float[Array, ""]
    nll: Float[Array, ""]  # the loss without smoothing
    tokens: Float[Array, ""]


def cross_entropy(logits: Float[Array, "B T V"], target: Tokens, label_smoothing: float = 0.1) -> LossSums:
    """The target distribution has 1 - ε on the label and ε / (V - 1) on every other id."""
    check_tokens("target", target)
    if logits.shape[:-1] != target.ids.shape:
        raise ValueError(f"logits {logits.shape} must be target's shape {target.ids.shape} plus one axis")
    # As one matrix, which is how the model makes them, the logits need no copy.
    rows = logits.astype(jnp.float32).reshape(-1, logits.shape[-1])
    loss, nll = _token_losses(rows, target.ids.ravel(), label_smoothing)
    real = target.segments.ravel() > 0
    return LossSums(jnp.sum(loss * real), jnp.sum(nll * real), jnp.sum(real, dtype=jnp.float32))


def _forward(logits: Array, labels: Array, smoothing: float) -> tuple[Array, Array, Array]:
    other = smoothing / (logits.shape[-1] - 1)
    normalizer = jax.nn.logsumexp(logits, axis=-1)
    label = jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]
    loss = normalizer - (1 - smoothing - other) * label - other * logits.sum(axis=-1)
    return loss, normalizer - label, normalizer


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _token_losses(logits: Float[Array, "... V"], labels: Int[Array, "..."], smoothing: float) -> tuple:
    return _forward(logits, labels, smoothing)[:2]


@_token_losses.defjvp
def _token_losses_jvp(smoothing: float, primals: tuple, tangents: tuple) -> tuple:
    """The gradient is softmax minus target, in one pass over the logits; autodiff would take several."""
    logits, labels = primals
    loss, nll, normalizer = _forward(logits, labels, smoothing)
    probabilities = jnp.exp(logits - normalizer[..., None])
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    smoothed = jnp.where(is_label, 1 - smoothing, smoothing / (logits.shape[-1] - 1))
    return (loss, nll), tuple(((probabilities - q) * tangents[0]).sum(axis=-1) for q in (smoothed, is_label))
