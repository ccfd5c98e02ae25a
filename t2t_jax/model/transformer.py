"""The encoder-decoder (paper, figure 1)."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t2t_jax.batch import Tokens, check_tokens, pad
from t2t_jax.config import ModelConfig
from t2t_jax.model.attention import Memory, grow_memory
from t2t_jax.model.dropout import Dropout
from t2t_jax.model.embedding import Embedding
from t2t_jax.model.layers import DecoderLayer, EncoderLayer, layer_norm

Params = Any  # a nested dict of float32 arrays


class Cache(NamedTuple):
    """What the decoder keeps between steps, for W hypotheses a sentence.

    Step t fills the W slots from t·W, and slots never move: a hypothesis attends to those that its
    ancestors filled. All of a sentence's hypotheses share its source memory. The fields are not public.
    """

    source: tuple[Memory, ...]  # one a layer
    source_mask: Bool[Array, "B 1 S"]
    target: tuple[Memory, ...]
    ancestors: Bool[Array, "B W slots"]

    def reorder(self, parents: Int[Array, "B W"]) -> "Cache":
        """Lets hypothesis w go on from hypothesis `parents[:, w]`."""
        return self._replace(ancestors=jnp.take_along_axis(self.ancestors, parents[..., None], axis=1))

    def grow(self, max_length: int) -> "Cache":
        """Makes room for `max_length` steps in all. A step's attention costs as much for an empty slot."""
        slots = max_length * self.ancestors.shape[1]
        ancestors = jnp.pad(self.ancestors, ((0, 0), (0, 0), (0, slots - self.ancestors.shape[2])))
        return self._replace(target=tuple(grow_memory(memory, slots) for memory in self.target), ancestors=ancestors)


def same_sentence(queries: Tokens, keys: Tokens) -> Bool[Array, "B T S"]:
    return queries.segments[:, :, None] == keys.segments[:, None, :]


class Transformer(nn.Module):
    """Logits for each target token, given the source and the target tokens before it.

    Both sides end with the end token and have no start token: the model shifts the target itself.
    With `train=True` it needs a "dropout" key.
    """

    config: ModelConfig
    vocab_size: int

    def setup(self) -> None:
        config = self.config
        self.embedding = Embedding(config, self.vocab_size)
        self.dropout = Dropout(config.dropout)
        self.encoder = [EncoderLayer(config) for _ in range(config.num_layers)]
        self.decoder = [DecoderLayer(config) for _ in range(config.decoder_layers)]
        if config.pre_norm:
            self.encoder_norm, self.decoder_norm = layer_norm(config), layer_norm(config)

    def __call__(self, source: Tokens, target: Tokens, train: bool = False) -> Float[Array, "B T V"]:
        return self.decode(self.encode(source, train), source, target, train)

    def encode(self, source: Tokens, train: bool = False) -> Float[Array, "B S D"]:
        check_tokens("source", source)
        x = self.dropout(self.embedding(source.ids, source.positions), train)
        mask = same_sentence(source, source)
        for layer in self.encoder:
            x = layer(x, mask, train)
        return self.encoder_norm(x) if self.config.pre_norm else x

    def decode(
        self, encoded: Float[Array, "B S D"], source: Tokens, target: Tokens, train: bool = False
    ) -> Float[Array, "B T V"]:
        check_tokens("target", target)
        if len(target.ids) != len(source.ids):
            raise ValueError(f"source has {len(source.ids)} rows, but target has {len(target.ids)}")
        previous = jnp.roll(target.ids, 1, axis=1)
        x = self.dropout(self.embedding(previous, target.positions, decoder=True), train)
        self_mask = same_sentence(target, target) & jnp.tri(target.ids.shape[1], dtype=bool)
        cross_mask = same_sentence(target, source)
        for layer in self.decoder:
            x, _ = layer(x, encoded, self_mask, cross_mask, train)
        return self._logits(x)

    def start(self, source: Tokens, max_length: int, beam_size: int = 1) -> Cache:
        """Encodes one sentence a row, and makes room for `max_length` calls of `step`."""
        encoded, mask = self.encode(source), source.segments[:, None, :] > 0
        memories = tuple(layer.cross_attention.memorize(encoded) for layer in self.decoder)
        memories = jax.lax.optimization_barrier(memories)  # or XLA moves the keys' transpose into the search's loop
        empty = tuple(Memory(keys[..., :0], values[:, :, :0]) for keys, values in memories)
        return Cache(memories, mask, empty, mask[..., :0].repeat(beam_size, axis=1)).grow(max_length)

    def step(
        self, cache: Cache, previous: Int[Array, "B W"], position: Int[Array, ""] | int
    ) -> tuple[Float[Array, "B W V"], Cache]:
        """Logits for the token at `position`, given the one before it (ignored at position 0)."""
        rows, beams, slots = cache.ancestors.shape
        if previous.shape != (rows, beams):
            raise ValueError(f"previous must be [{rows}, {beams}] to match the cache, not {previous.shape}")
        x = self.embedding(previous, jnp.full((1, 1), position), decoder=True)
        slot = position * beams
        ancestors = cache.ancestors | (jnp.arange(slots) == slot + jnp.arange(beams)[:, None])
        target = []
        for layer, source, past in zip(self.decoder, cache.source, cache.target, strict=True):
            x, memory = layer(x, source, ancestors, cache.source_mask, past=past, slot=slot)
            target.append(memory)
        return self._logits(x), cache._replace(target=tuple(target), ancestors=ancestors)

    def _logits(self, x: Float[Array, "... D"]) -> Float[Array, "... V"]:
        return self.embedding.logits(self.decoder_norm(x) if self.config.pre_norm else x)


def init_params(model: Transformer, key: Array) -> Params:
    """Fresh parameters, to be used as `model.apply({"params": params}, ...)`."""
    return model.init(key, pad([[0]]), pad([[0]]))["params"]


def param_shapes(model: Transformer) -> Params:
    return jax.eval_shape(lambda: init_params(model, jax.random.key(0)))
