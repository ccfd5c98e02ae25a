"""Settles `model.attention_kernel` by trying the fused kernel on the device at hand."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t2t_jax.base.batch import Tokens
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, ModelConfig
from t2t_jax.data.packing import random_batch
from t2t_jax.devices import parallel
from t2t_jax.devices.hardware import Device, training_compiler_options
from t2t_jax.kernels.attention import why_not_fused
from t2t_jax.model.attention import MultiHeadAttention
from t2t_jax.model.parts import PAPER
from t2t_jax.model.transformer import same_sentence

TOLERANCE = 0.05  # of an array's largest value. Rounding to bfloat16 costs about 0.01, and a wrong mask about 1.
TRIAL_ROWS = 4


class Choice(NamedTuple):
    kernel: str  # "cudnn" or "plain"
    reason: str
    fused_is_broken: bool = False  # it should work here, but fails or gives wrong results


def fused_obstacle(config: Config, device: Device) -> str | None:
    """What keeps this run from using the fused kernel, if anything. It is an error if the config insists."""
    obstacle = why_not_fused(config.model, config.data.row_lengths, device)
    if obstacle and config.model.attention_kernel == "cudnn":
        raise InputError(f"model.attention_kernel = 'cudnn' {obstacle}; 'auto' takes plain attention there")
    return obstacle


def choose_attention(config: Config) -> Choice:
    """The same on every host. All hosts must call it, with the dtype settled."""
    if config.model.attention_kernel == "plain":
        return Choice("plain", "as set")
    obstacle = fused_obstacle(config, jax.local_devices()[0])
    if failures := list(filter(None, parallel.gather(obstacle or fused_failure(config)))):
        return Choice("plain", f"cuDNN's kernel {failures[0]}", fused_is_broken=not obstacle)
    return Choice("cudnn", "it agrees with plain attention")


def fused_failure(config: Config) -> str | None:
    """What goes wrong, if anything, with a layer's values and gradients under the model's three masks."""
    lengths = config.data.row_lengths
    source, target = random_batch(TRIAL_ROWS, lengths, vocab_size=2)
    source.segments[-1] = target.segments[-1] = 0  # a row of padding, as when devices cannot share the rows equally
    cases = [
        _case(source, source, same_sentence(source, source), config.model),
        _case(target, target, same_sentence(target, target) & np.tri(lengths[1], dtype=bool), config.model),
        _case(target, source, same_sentence(target, source), config.model),
    ]
    reference = _layer(config.model, dtype="float32", attention_kernel="plain")
    fused = _layer(config.model, attention_kernel="cudnn")
    try:
        error = np.max([relative_error(fused(case), reference(case)) for case in cases])
    except Exception as failure:  # JAX, XLA and cuDNN each have errors of their own
        cause = str(failure).strip().partition("\n")[0][:200]
        return f"fails on this device ({type(failure).__name__}: {cause})"
    return None if error <= TOLERANCE else f"gives other results than plain attention (by {error:.0%})"


def relative_error(actual: Any, expected: Any) -> float:
    """The largest difference between two trees, as a share of their largest value. NaN if any value is not finite."""
    errors = []
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        found, wanted = np.asarray(found, np.float32), np.asarray(wanted, np.float32)
        errors.append(np.abs(found - wanted).max() / np.abs(wanted).max() if np.isfinite(found).all() else np.nan)
    return float(np.max(errors))


class _Case(NamedTuple):
    """The inputs of one attention layer, and the gradient that comes back to it."""

    params: Any
    x: Any
    memory: Any
    mask: Any
    real: Any  # [B, T, 1]: false for padding, whose output nothing reads
    output_gradient: Any


def _case(queries: Tokens, keys: Tokens, mask: Any, config: ModelConfig) -> _Case:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    x, memory = normal(*queries.ids.shape, config.d_model), normal(*keys.ids.shape, config.d_model)
    shapes = jax.eval_shape(_attention(config).init, jax.random.key(0), x, memory)
    params = jax.tree.map(lambda kernel: normal(*kernel.shape) / kernel.shape[0] ** 0.5, shapes)
    return jax.device_put(_Case(params, x, memory, mask, queries.segments[..., None] > 0, normal(*x.shape)))


def _attention(config: ModelConfig, **changes: str) -> MultiHeadAttention:
    config = config.model_copy(update={"attention_bias": False, **changes})
    return PAPER.with_settings(config).attention(config)


def _layer(config: ModelConfig, **changes: str) -> Callable[[_Case], Any]:
    """A function that gives a layer's output and all its gradients."""
    layer = _attention(config, **changes)

    @functools.partial(jax.jit, compiler_options=training_compiler_options(jax.local_devices()[0]))
    def forward_and_backward(case: _Case) -> Any:
        def forward(params: Any, x: Any, memory: Any) -> Any:
            return jnp.asarray(layer.apply(params, x, memory, case.mask, True), jnp.float32) * case.real

        output, backward = jax.vjp(forward, case.params, case.x, case.memory)
        return output, backward(case.output_gradient)

    return forward_and_backward
