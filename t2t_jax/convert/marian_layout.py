"""How our parameters correspond to those of transformers' Marian."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from t2t_jax.config import ModelConfig

EPSILON = 1e-5  # of Marian's LayerNorm, which is not a setting there
SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
TABLE, LOGITS_BIAS = "model.shared.weight", "final_logits_bias"
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}


class Counterpart(NamedTuple):
    """One parameter under its two names. Marian's matrices are the transposes of ours."""

    ours: str
    marian: str
    channel_axis: int | None  # the axis of ours that runs over d_model's channels, which Marian orders differently


def marian_channels(d_model: int) -> np.ndarray:
    """Our channels in Marian's order, which has all the sines and then all the cosines."""
    return np.concatenate([np.arange(0, d_model, 2), np.arange(1, d_model, 2)])


def counterparts(config: ModelConfig) -> Iterator[Counterpart]:
    """Every parameter of the layers."""
    for stack, count in (("encoder", config.num_layers), ("decoder", config.decoder_layers)):
        for number in range(count):
            ours, marian = f"{stack}_{number}", f"model.{stack}.layers.{number}"
            yield from _attention(f"{ours}/self", f"{marian}.self_attn")
            if stack == "decoder":
                yield from _attention(f"{ours}/cross", f"{marian}.encoder_attn")
            yield from _linear(f"{ours}/feed_forward/inner", f"{marian}.fc1")
            yield from _linear(f"{ours}/feed_forward/output", f"{marian}.fc2")
            yield from _norm(f"{ours}/feed_residual/norm", f"{marian}.final_layer_norm")


def _attention(ours: str, marian: str) -> Iterator[Counterpart]:
    for our_name, marian_name in _PROJECTIONS.items():
        yield from _linear(f"{ours}_attention/{our_name}", f"{marian}.{marian_name}")
    yield from _norm(f"{ours}_residual/norm", f"{marian}_layer_norm")


def _linear(ours: str, marian: str) -> Iterator[Counterpart]:
    writes_channels = ours.endswith("output")  # the others read them
    yield Counterpart(f"{ours}/kernel", f"{marian}.weight", 1 if writes_channels else 0)
    yield Counterpart(f"{ours}/bias", f"{marian}.bias", 0 if writes_channels else None)


def _norm(ours: str, marian: str) -> Iterator[Counterpart]:
    yield Counterpart(f"{ours}/scale", f"{marian}.weight", 0)
    yield Counterpart(f"{ours}/bias", f"{marian}.bias", 0)


def reorder_channels(x: np.ndarray, order: np.ndarray, axis: int | None) -> np.ndarray:
    return x if axis is None else x.take(order, axis)
