"""The encoder and decoder layers (paper, section 3.1)."""

import flax.linen as nn
from jaxtyping import Array, Bool, Float, Int

from t2t_jax.base.batch import Tokens
from t2t_jax.config import ModelConfig
from t2t_jax.model.attention import Mask, Memory
from t2t_jax.model.cache import Places, write_memory
from t2t_jax.model.dropout import Dropout
from t2t_jax.model.parts import PAPER, Parts


class Residual(nn.Module):
    """LayerNorm(x + Dropout(Sublayer(x))). With `pre_norm`, the norm moves to the sub-layer's input."""

    config: ModelConfig
    parts: Parts = PAPER

    def setup(self) -> None:
        self.norm = self.parts.with_settings(self.config).norm(self.config)
        self.dropout = Dropout(self.config.dropout)

    def sublayer_input(self, x: Array) -> Array:
        return self.norm(x) if self.config.pre_norm else x

    def __call__(self, x: Array, sublayer_output: Array, train: bool) -> Array:
        x = x + self.dropout(sublayer_output, train)
        return x if self.config.pre_norm else self.norm(x)


class EncoderLayer(nn.Module):
    """Self-attention, then the feed-forward block."""

    config: ModelConfig
    parts: Parts = PAPER

    def setup(self) -> None:
        parts = self.parts.with_settings(self.config)
        self.self_attention = parts.attention(self.config)
        self.self_residual = Residual(self.config, self.parts)
        self.feed_forward = parts.feed_forward(self.config)
        self.feed_residual = Residual(self.config, self.parts)

    def __call__(
        self, x: Float[Array, "B S D"], mask: Mask | None = None, train: bool = False, tokens: Tokens | None = None
    ) -> Float[Array, "B S D"]:
        """Runs the layer.

        Args:
            x: The source's vectors: [B, S, D].
            mask: [B, S, S], true where a token may attend to another.
            train: Whether dropout is on.
            tokens: The source's segments and positions, which are handed to attention.

        Returns:
            [B, S, D].
        """
        y = self.self_residual.sublayer_input(x)
        x = self.self_residual(x, self.self_attention(y, y, mask, train, tokens, tokens), train)

        y = self.feed_residual.sublayer_input(x)
        return self.feed_residual(x, self.feed_forward(y), train)


class DecoderLayer(nn.Module):
    """Masked self-attention, attention to the encoder's output, then the feed-forward block."""

    config: ModelConfig
    parts: Parts = PAPER

    def setup(self) -> None:
        parts = self.parts.with_settings(self.config)
        self.self_attention = parts.attention(self.config)
        self.self_residual = Residual(self.config, self.parts)
        self.cross_attention = (parts.cross_attention or parts.attention)(self.config)
        self.cross_residual = Residual(self.config, self.parts)
        self.feed_forward = parts.feed_forward(self.config)
        self.feed_residual = Residual(self.config, self.parts)

    def __call__(
        self,
        x: Float[Array, "B T D"],
        encoded: Memory | Float[Array, "B S D"],
        self_mask: Mask,
        cross_mask: Bool[Array, "B T S"] | None = None,
        train: bool = False,
        past: Memory | None = None,
        slot: Int[Array, "*B"] | int | Places = 0,
        tokens: Tokens | None = None,
        source_tokens: Tokens | None = None,
        past_tokens: Tokens | None = None,
    ) -> tuple[Float[Array, "B T D"], Memory]:
        """Runs the layer on whole sentences or, given `past`, on one step of a search.

        Args:
            x: The target's vectors: [B, T, D].
            encoded: The encoder's output, [B, S, D], or the cross attention's keys and values for it, as a `Memory`.
            self_mask: [B, T, T], true where a token may attend to another. With `past`, it is [B, T, slots].
            cross_mask: [B, T, S], true where a target token may attend to a source token.
            train: Whether dropout is on.
            past: The self-attention's keys and values from earlier steps.
            slot: The index in `past` at which the keys and values of `x` are written.
            tokens: The segments and positions of `x`, which are handed to attention.
            source_tokens: The same for `encoded`.
            past_tokens: The same for the slots of `past`.

        Returns:
            The output, [B, T, D], and the self-attention's memory, which is the next step's `past`.
        """
        y = self.self_residual.sublayer_input(x)
        memory = self.self_attention.memorize(y, tokens)  # `jit` drops this where nothing uses it
        if past is None:
            x = self.self_residual(x, self.self_attention(y, y, self_mask, train, tokens, tokens), train)
        else:
            memory = write_memory(past, memory, slot)
            x = self.self_residual(x, self.self_attention(y, memory, self_mask, train, tokens, past_tokens), train)

        y = self.cross_residual.sublayer_input(x)
        x = self.cross_residual(x, self.cross_attention(y, encoded, cross_mask, train, tokens, source_tokens), train)

        y = self.feed_residual.sublayer_input(x)
        return self.feed_residual(x, self.feed_forward(y), train), memory
