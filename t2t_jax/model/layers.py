"""The encoder and decoder layers (paper, sections 3.1 and 3.3)."""

import functools
from collections.abc import Callable

import flax.linen as nn
from jaxtyping import Array, Bool, Float, Int

from t2t_jax.config import ModelConfig
from t2t_jax.model.attention import Memory, MultiHeadAttention, write_memory
from t2t_jax.model.dense import Dense, compute_dtype
from t2t_jax.model.dropout import Dropout

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "swish": nn.swish,
    "gelu": functools.partial(nn.gelu, approximate=False),
}


def layer_norm(config: ModelConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.norm_epsilon, compute_dtype(config))  # its statistics are float32


class FeedForward(nn.Module):
    """Equation 2."""

    config: ModelConfig

    def setup(self) -> None:
        self.inner = Dense(self.config, self.config.d_ff)
        self.output = Dense(self.config, self.config.d_model, scale=self.config.init_scale)

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return self.output(ACTIVATIONS[self.config.activation](self.inner(x)))


class Residual(nn.Module):
    """LayerNorm(x + Dropout(Sublayer(x))). With `pre_norm`, the norm moves to the sub-layer's input."""

    config: ModelConfig

    def setup(self) -> None:
        self.norm = layer_norm(self.config)
        self.dropout = Dropout(self.config.dropout)

    def enter(self, x: Array) -> Array:
        return self.norm(x) if self.config.pre_norm else x

    def __call__(self, x: Array, sublayer_output: Array, train: bool) -> Array:
        x = x + self.dropout(sublayer_output, train)
        return x if self.config.pre_norm else self.norm(x)


class EncoderLayer(nn.Module):
    """Self-attention, then the feed-forward block."""

    config: ModelConfig

    def setup(self) -> None:
        self.self_attention, self.self_residual = MultiHeadAttention(self.config), Residual(self.config)
        self.feed_forward, self.feed_residual = FeedForward(self.config), Residual(self.config)

    def __call__(
        self, x: Float[Array, "B S D"], mask: Bool[Array, "B S S"] | None = None, train: bool = False
    ) -> Float[Array, "B S D"]:
        y = self.self_residual.enter(x)
        x = self.self_residual(x, self.self_attention(y, y, mask, train), train)
        return self.feed_residual(x, self.feed_forward(self.feed_residual.enter(x)), train)


class DecoderLayer(nn.Module):
    """Masked self-attention, attention to the encoder's output, then the feed-forward block."""

    config: ModelConfig

    def setup(self) -> None:
        self.self_attention, self.self_residual = MultiHeadAttention(self.config), Residual(self.config)
        self.cross_attention, self.cross_residual = MultiHeadAttention(self.config), Residual(self.config)
        self.feed_forward, self.feed_residual = FeedForward(self.config), Residual(self.config)

    def __call__(
        self,
        x: Float[Array, "B T D"],
        encoded: Memory | Float[Array, "B S D"],
        self_mask: Bool[Array, "B T _"],
        cross_mask: Bool[Array, "B T S"] | None = None,
        train: bool = False,
        past: Memory | None = None,
        slot: Int[Array, ""] | int = 0,
    ) -> tuple[Float[Array, "B T D"], Memory]:
        """Returns the output and the self-attention's memory: that of `x`, written into `past` at `slot`."""
        y = self.self_residual.enter(x)
        memory = self.self_attention.memorize(y)
        if past is not None:
            memory = write_memory(past, memory, slot)
        x = self.self_residual(x, self.self_attention(y, memory, self_mask, train), train)
        y = self.cross_residual.enter(x)
        x = self.cross_residual(x, self.cross_attention(y, encoded, cross_mask, train), train)
        return self.feed_residual(x, self.feed_forward(self.feed_residual.enter(x)), train), memory
