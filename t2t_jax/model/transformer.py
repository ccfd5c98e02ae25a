"""The encoder-decoder (paper, figure 1)."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from t2t_jax.base.batch import Tokens, check_tokens, pad
from t2t_jax.config import ModelConfig
from t2t_jax.model import fused
from t2t_jax.model.attention import BiasedMask, Mask
from t2t_jax.model.bart_embedding import BartEmbedding
from t2t_jax.model.cache import Cache, Places, claim_slots, empty_cache, slot_tokens
from t2t_jax.model.dropout import Dropout
from t2t_jax.model.embedding import Embedding
from t2t_jax.model.layers import DecoderLayer, EncoderLayer
from t2t_jax.model.parts import PAPER, Parts

Params = Any  # a nested dict of float32 arrays


def same_sentence(queries: Tokens, keys: Tokens) -> Bool[Array, "B T S"]:
    """The mask that keeps the sentences of a packed row apart."""
    return queries.segments[:, :, None] == keys.segments[:, None, :]


class Transformer(nn.Module):
    """The paper's model. Sentences end with the end token. They need no start token: the model shifts the target.

    Attributes:
        config: The sizes and options of the network.
        vocab_size: The number of ids, V.
        parts: Your own attention, feed-forward block, norm or positions, in place of the paper's.

    Examples:
        >>> model = Transformer(ModelConfig(num_layers=1, d_model=8, d_ff=16, num_heads=2), vocab_size=10)
        >>> params = init_params(model, jax.random.key(0))
        >>> model.apply({"params": params}, pad([[5, 6, 0]]), pad([[7, 0]])).shape
        (1, 2, 10)
    """

    config: ModelConfig
    vocab_size: int
    parts: Parts = PAPER

    def setup(self) -> None:
        config, parts = self.config, self.parts.with_settings(self.config)
        encoder_layer, decoder_layer = EncoderLayer, DecoderLayer
        if config.remat:  # the static argument is `train`, counting `self` as 0
            encoder_layer = nn.remat(EncoderLayer, static_argnums=(3,))  # type: ignore[assignment]
            decoder_layer = nn.remat(DecoderLayer, static_argnums=(5,))  # type: ignore[assignment]
        embedding = BartEmbedding if config.embedding_norm else Embedding
        self.embedding = embedding(config, self.vocab_size, self.parts)
        self.dropout = Dropout(config.dropout)
        self.encoder = [encoder_layer(config, self.parts) for _ in range(config.num_layers)]
        self.decoder = [decoder_layer(config, self.parts) for _ in range(config.decoder_layers)]
        if config.pre_norm:
            self.encoder_norm = parts.norm(config)
            self.decoder_norm = parts.norm(config)
        self.encoder_positions = parts.position_bias(config) if parts.position_bias else None
        self.decoder_positions = parts.position_bias(config) if parts.position_bias else None

    def __call__(self, source: Tokens, target: Tokens, train: bool = False) -> Float[Array, "B T V"]:
        """Predicts each target token from the source and the target tokens before it.

        Args:
            source: [B, S].
            target: [B, T].
            train: Whether dropout is on, which needs a "dropout" key.

        Returns:
            Float32 logits: [B, T, V].
        """
        return self.decode(self.encode(source, train), source, target, train)

    def encode(self, source: Tokens, train: bool = False) -> Float[Array, "B S D"]:
        """The left half of figure 1: from `source`, [B, S], to a vector for each of its tokens, [B, S, D]."""
        check_tokens("source", source)
        x = self.dropout(self.embedding(source.ids, source.positions), train)
        mask = self._self_mask(same_sentence(source, source), causal=False)
        if train and fused.is_wanted(self):
            return fused.encode(self, x, source, mask)
        for layer in self.encoder:
            x = layer(x, mask, train, source)
        return self.encoder_norm(x) if self.config.pre_norm else x

    def decode(
        self, encoded: Float[Array, "B S D"], source: Tokens, target: Tokens, train: bool = False
    ) -> Float[Array, "B T V"]:
        """The right half of figure 1: from `encode`'s result and `target`, [B, T], to logits, [B, T, V]."""
        return self.logits(self.decoder_output(encoded, source, target, train))

    def decoder_output(
        self, encoded: Float[Array, "B S D"], source: Tokens, target: Tokens, train: bool = False
    ) -> Float[Array, "B T D"]:
        """`decode` up to the output projection: a vector for each target token, [B, T, D]."""
        check_tokens("target", target)
        if target.ids.shape[0] != source.ids.shape[0]:
            raise ValueError(f"source has {source.ids.shape[0]} rows, but target has {target.ids.shape[0]}")
        inputs = target._replace(ids=jnp.roll(target.ids, 1, axis=1))  # "shifted right"
        x = self.dropout(self.embedding(inputs.ids, inputs.positions, decoder=True), train)
        self_mask = self._self_mask(
            same_sentence(target, target) & jnp.tri(target.ids.shape[1], dtype=bool), causal=True
        )
        cross_mask = same_sentence(target, source)
        if train and fused.is_wanted(self):
            return fused.decode(self, x, inputs, self_mask, encoded, source, cross_mask)
        for layer in self.decoder:
            x, _ = layer(x, encoded, self_mask, cross_mask, train, tokens=inputs, source_tokens=source)
        return self.decoder_norm(x) if self.config.pre_norm else x

    def logits(self, x: Float[Array, "... D"]) -> Float[Array, "... V"]:
        """The output projection: from the decoder's output, [..., D], to float32 logits, [..., V]."""
        return self.embedding.logits(x)

    def start(self, source: Tokens, max_length: int, beam_size: int = 1) -> Cache:
        """Encodes the source for a search.

        Args:
            source: [B, S], with one sentence a row.
            max_length: The number of steps to make room for.
            beam_size: The number of hypotheses for each sentence, W.

        Returns:
            The cache for the first call of `step`.
        """
        encoded = self.encode(source)
        memories = tuple(layer.cross_attention.memorize(encoded, source) for layer in self.decoder)
        return empty_cache(source, memories, max_length, beam_size)

    def step(
        self, cache: Cache, previous: Int[Array, "B W"], position: Int[Array, "*B"] | int
    ) -> tuple[Float[Array, "B W V"], Cache]:
        """Predicts one more token for each hypothesis.

        Args:
            cache: From `start`, or from the last step.
            previous: Each hypothesis's last token, [B, W]. It is ignored at position 0.
            position: The position of the token to predict, counted from 0. It is a scalar, or an array [B].

        Returns:
            Float32 logits, [B, W, V], and the cache for the next step. If the cache is full, the logits are NaN.
        """
        rows, beam_size, slots = cache.ancestors.shape
        room = slots // beam_size
        if not isinstance(position, jax.core.Tracer) and not 0 <= np.min(position) <= np.max(position) < room:
            raise ValueError(f"position is {position}, but the cache has room for {room} steps; see Cache.grow")
        if previous.shape != (rows, beam_size):
            raise ValueError(f"previous must be [{rows}, {beam_size}] to match the cache, not {previous.shape}")
        positions = jnp.reshape(position, (-1, 1))
        tokens = Tokens(previous, jnp.ones_like(previous), jnp.zeros_like(previous) + positions)
        x, slot = self.embedding(previous, positions, decoder=True), position * beam_size
        cache = cache._replace(ancestors=claim_slots(cache, slot))
        x, cache = self._step_output(x, tokens, cache, slot, slot_tokens(cache))
        has_room = (positions >= 0) & (positions < room)
        x = jnp.where(has_room[..., None], x, jnp.nan)  # under `jit`, no error can be raised
        return self.logits(x), cache

    def _step_output(
        self,
        x: Float[Array, "B W D"],
        tokens: Tokens,
        cache: Cache,
        slot: Int[Array, "*B"] | int | Places,
        slots: Tokens,
    ) -> tuple[Float[Array, "B W D"], Cache]:
        """The part of `step` between the embedding of `tokens`, `x`, and the output projection.

        Their keys and values go to `slot`, which they have claimed. `slots` says what each slot then stands for.
        """
        offsets, target = (slots.positions - tokens.positions[:, :1])[:, None], []
        self_mask = self._self_mask(cache.ancestors, causal=True, offsets=offsets)
        context = {"tokens": tokens, "source_tokens": cache.source_tokens, "past_tokens": slots}
        for layer, source, past in zip(self.decoder, cache.source, cache.target, strict=True):
            x, memory = layer(x, source, self_mask, cache.source_mask, False, past, slot, **context)
            target.append(memory)
        x = self.decoder_norm(x) if self.config.pre_norm else x
        return x, cache._replace(target=tuple(target))

    def _self_mask(self, allowed: Bool[Array, "B T S"], causal: bool, offsets: Array | None = None) -> Mask:
        """`allowed`, with the stack's position bias if it has one. `offsets` is by default that of whole rows."""
        position_bias = self.decoder_positions if causal else self.encoder_positions
        if position_bias is None:
            return allowed
        if offsets is None:  # within a sentence, places are as far apart as positions
            places = jnp.arange(allowed.shape[-1])
            offsets = (places - places[:, None])[None]
        return BiasedMask(allowed, position_bias(offsets, causal))


def init_params(model: Transformer, key: Array) -> Params:
    """Draws initial weights.

    Args:
        model: The model that they are for.
        key: A JAX random key.

    Returns:
        A nested dict of float32 arrays, to be used as `model.apply({"params": params}, ...)`.
    """
    return model.init(key, pad([[0]]), pad([[0]]))["params"]


def param_shapes(model: Transformer) -> Params:
    """The weights' shapes. They are the same for any `dtype`, and naming one saves asking the devices for theirs."""
    config = model.config.model_copy(update={"dtype": "float32"})
    if type(model) is Transformer and model.parts == PAPER:
        return jax.tree.map(lambda shape: shape, _stock_shapes(config, model.vocab_size))  # in dicts of its own
    return _trace_shapes(model.clone(config=config))


def _trace_shapes(model: Transformer) -> Params:
    return jax.eval_shape(lambda: init_params(model, jax.random.key(0)))


@functools.lru_cache(maxsize=32)  # a run asks many times
def _stock_shapes(config: ModelConfig, vocab_size: int) -> Params:
    """The layers of a stack are alike, and tracing one is quicker than tracing all."""
    shallow = config.model_copy(update={"num_layers": 1, "num_decoder_layers": 1})
    shapes = _trace_shapes(Transformer(shallow, vocab_size))
    for stack, depth in ("encoder", config.num_layers), ("decoder", config.decoder_layers):
        shapes |= {f"{stack}_{layer}": shapes[f"{stack}_0"] for layer in range(depth)}
    return shapes
