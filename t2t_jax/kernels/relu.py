"""A ReLU that keeps one array for the backward pass."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.custom_jvp
def relu(x: Array) -> Array:
    """max(0, x). The backward pass of `jax.nn.relu` reads the input, so both input and output are stored."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    output = relu(*primals)
    # XLA would rewrite "output > 0" as a test of the input.
    return output, jnp.where(output != 0, *tangents, 0)
