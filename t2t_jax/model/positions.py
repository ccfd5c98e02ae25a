"""Positional encoding (paper, section 3.5)."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def sinusoidal_positions(positions: Int[Array, "..."], d_model: int) -> Float[Array, "... D"]:
    """Channel 2i is sin(position / 10000^(2i / d_model)), and channel 2i + 1 is its cosine.

    Args:
        positions: Integers of any shape, counted from 0.
        d_model: The number of channels, D, which must be even.

    Returns:
        A float32 vector for each position: [..., D].

    Examples:
        >>> sinusoidal_positions(jnp.array(0), d_model=4).tolist()
        [0.0, 1.0, 0.0, 1.0]
    """
    if d_model % 2:
        raise ValueError(f"d_model must be even, not {d_model}")
    frequencies = np.float32(10000.0 ** (-np.arange(0, d_model, 2) / d_model))
    angles = jnp.asarray(positions)[..., None] * frequencies
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*angles.shape[:-1], d_model)
