"""The position-wise feed-forward block (paper, section 3.3)."""

import functools
from collections.abc import Callable

import flax.linen as nn
from jaxtyping import Array, Float

from t2t_jax.config import ModelConfig
from t2t_jax.kernels.relu import relu
from t2t_jax.model.dense import Dense

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "swish": nn.swish,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
}


class FeedForward(nn.Module):
    """Equation 2: max(0, xW₁ + b₁)W₂ + b₂."""

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        self.inner = Dense(config, config.d_ff, config.feed_forward_bias)
        self.output = Dense(config, config.d_model, config.feed_forward_bias, config.init_scale)

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """Maps each vector of `x`, [..., D], on its own, to a vector of the same size."""
        activation = ACTIVATIONS[self.config.activation]
        return self.output(activation(self.inner(x)))
