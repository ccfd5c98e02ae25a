"""The parts of the model, which settings choose and a researcher can replace."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from t2t_jax.base.errors import InputError
from t2t_jax.config import ModelConfig
from t2t_jax.devices.hardware import compute_dtype
from t2t_jax.model import variants
from t2t_jax.model.attention import MultiHeadAttention
from t2t_jax.model.feed_forward import FeedForward
from t2t_jax.model.sharded import LayerNorm


def layer_norm(config: ModelConfig) -> nn.Module:
    return LayerNorm(config.norm_epsilon, compute_dtype(config))  # its statistics are float32


@dataclasses.dataclass(frozen=True)
class Parts:
    """What a `Transformer` is built from. Each is a class or a function that makes a Flax module from a `ModelConfig`.

    A part that is left out is the one that the settings choose, and so by default the paper's.

    Attributes:
        attention: A subclass of `MultiHeadAttention`, most simply one that overrides `attend`.
        feed_forward: Maps [..., D] to [..., D].
        norm: Maps [..., D] to [..., D].
        positions: Its arguments are the scaled embeddings, [B, L, D], and their positions. It returns [B, L, D]. The
            positions are [B, L], except in a search, where they are [B, 1] or [1, 1]. By default, the encoding that
            `model.positions` names is added.
        cross_attention: The decoder's attention to the source. By default, `attention` is used there too.
        position_bias: Returns a bias, [B, H, T, S], that is added to the self-attention scores. Its first argument is
            each key's position minus its query's position, [B, T, S] or [1, T, S]. Its second argument is true in the
            decoder, where attention is causal.
    """

    attention: Callable[[ModelConfig], MultiHeadAttention] = MultiHeadAttention
    feed_forward: Callable[[ModelConfig], nn.Module] = FeedForward
    norm: Callable[[ModelConfig], nn.Module] = layer_norm
    positions: Callable[[ModelConfig], nn.Module] | None = None
    cross_attention: Callable[[ModelConfig], MultiHeadAttention] | None = None
    position_bias: Callable[[ModelConfig], nn.Module] | None = None

    def with_settings(self, config: ModelConfig) -> "Parts":
        """Fills in the missing parts from `config`. It raises an error if a given part contradicts a setting."""
        parts = self
        for name, part in _chosen_by(config).items():
            if getattr(self, name) == getattr(PAPER, name):
                parts = dataclasses.replace(parts, **{name: part})
            elif part is not MultiHeadAttention:
                raise InputError(f"the model's settings choose its {name} ({part.__name__}), and so do its parts")
        return parts


PAPER = Parts()


def _chosen_by(config: ModelConfig) -> dict[str, Any]:
    """The parts in which the settings leave the paper."""
    chosen: dict[str, Any] = {}
    if config.norm == "rms":
        chosen["norm"] = variants.rms_norm
    if config.gated:
        chosen["feed_forward"] = variants.GatedFeedForward
    if config.kv_heads != config.num_heads:
        chosen["attention"] = chosen["cross_attention"] = variants.GroupedQueryAttention
    if config.positions == "rotary":
        chosen["positions"], chosen["attention"] = variants.NoPositions, variants.RotaryAttention
        chosen.setdefault("cross_attention", MultiHeadAttention)  # a distance between two sentences means nothing
    if config.positions == "relative":
        chosen["positions"], chosen["position_bias"] = variants.NoPositions, variants.RelativeBias
    if config.positions == "fairseq":
        chosen["positions"] = variants.FairseqPositions
    return chosen
