"""Rotary positions and a gated feed-forward block, trained on the demo by our trainer.

Usage: python examples/rotary.py WORKDIR
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp

import t2t_jax
from t2t_jax import Memory, ModelConfig, Tokens


def rotate(x: jax.Array, tokens: Tokens) -> jax.Array:
    """Turns each pair of channels of x, [B, H, L, d_k], by an angle that grows with the token's position."""
    waves = t2t_jax.sinusoidal_positions(tokens.positions, x.shape[-1])[:, None].astype(x.dtype)
    sin, cos, (first, second) = waves[..., 0::2], waves[..., 1::2], jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


class RotaryAttention(t2t_jax.MultiHeadAttention):
    def attend(
        self, queries: jax.Array, memory: Memory, mask: jax.Array, train: bool, tokens: Tokens, memory_tokens: Tokens
    ) -> jax.Array:
        keys = rotate(memory.keys.mT, memory_tokens).mT  # a Memory holds its keys transposed
        return super().attend(rotate(queries, tokens), Memory(keys, memory.values), mask, train)


class GatedFeedForward(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate, value = jnp.split(nn.Dense(2 * self.config.d_ff, dtype=x.dtype)(x), 2, axis=-1)
        return nn.Dense(self.config.d_model, dtype=x.dtype)(nn.swish(gate) * value)


class NoPositions(nn.Module):
    config: ModelConfig

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return x


config = t2t_jax.load_config("demo", ["train.steps=300", "train.schedule=inverse_sqrt", "train.learning_rate=0.004"])
parts = t2t_jax.Parts(attention=RotaryAttention, feed_forward=GatedFeedForward, positions=NoPositions)
model, workdir = t2t_jax.Transformer(config.model, config.vocab.size, parts), sys.argv[1]

t2t_jax.check_variant(model)
t2t_jax.train(config.replace({"train.steps": 100}), workdir, model=model, test=False)
results = t2t_jax.train(config, workdir, model=model)  # goes on from step 100
print(f"BLEU {results['test']['bleu']:.1f}")
print(t2t_jax.load(workdir, model=model).translate(["The dog has seen the cat."])[0])
