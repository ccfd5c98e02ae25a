"""Dropout with a cheap mask (paper, section 5.4)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32


def random_bits(key: Array, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Each element's index, hashed under `key` by two multiply-and-shift rounds.

    JAX's Threefry is built to a cryptographic standard that a mask has no use for, and costs more than
    the layer that it masks.
    """
    words = jax.random.key_data(key)
    bits = jnp.uint32(0)
    for axis, size in enumerate(shape):
        bits = bits * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    bits = bits * jnp.uint32(0x9E3779B1) + words[0]
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) + words[-1]
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)


class Dropout(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        if not train or self.rate == 0:
            return x
        keep = random_bits(self.make_rng("dropout"), x.shape) >= jnp.uint32(int(self.rate * 2**32))
        return x * jnp.where(keep, 1 / (1 - self.rate), 0).astype(x.dtype)
