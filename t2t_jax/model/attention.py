"""Attention (paper, section 3.2)."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import export
from jaxtyping import Array, Bool, Float

from t2t_jax.base.batch import Tokens
from t2t_jax.config import ModelConfig
from t2t_jax.kernels import log_slower_form
from t2t_jax.kernels.attention import fused_attention
from t2t_jax.kernels.products import einsum
from t2t_jax.model.dense import Dense, apply_together
from t2t_jax.model.dropout import Dropout


def scaled_dot_product_attention(
    queries: Float[Array, "... T d_k"],
    keys: Float[Array, "... S d_k"],
    values: Float[Array, "... S d_v"],
    mask: Bool[Array, "... T S"] | None = None,
    *,
    bias: Float[Array, "... T S"] | None = None,
    on_weights: Callable[[Array], Array] | None = None,
) -> Float[Array, "... T d_v"]:
    """Equation 1: softmax(QKᵀ / √d_k) V. The softmax is always in float32.

    Args:
        queries: Q, as [..., T, d_k].
        keys: K, as [..., S, d_k].
        values: V, as [..., S, d_v].
        mask: [..., T, S], true where a query may attend to a key.
        bias: [..., T, S], added to the scaled scores. The paper has none.
        on_weights: A function, such as dropout, that is applied to the attention weights [..., T, S].

    Returns:
        For each query, a weighted mean of the values: [..., T, d_v].

    Examples:
        >>> queries, keys, values = jnp.ones((1, 4)), jnp.ones((2, 4)), jnp.array([[1.0], [3.0]])
        >>> scaled_dot_product_attention(queries, keys, values).tolist()
        [[2.0]]
    """
    if queries.shape[-1] != keys.shape[-1]:
        raise ValueError(f"queries {queries.shape} and keys {keys.shape} must end in the same d_k")
    if keys.shape[-2] != values.shape[-2]:
        raise ValueError(f"keys {keys.shape} and values {values.shape} must have the same length")
    if mask is not None and mask.dtype != bool:
        raise TypeError(f"mask must be boolean (true where a query may attend), not {mask.dtype}")
    d_k = queries.shape[-1]
    scores = einsum("...td,...ds->...ts", queries, keys.mT, jnp.float32) * d_k**-0.5
    if bias is not None:
        scores += bias
    if mask is not None:
        # Not -inf, which would give NaN for a query with nothing to attend to, as padding may be.
        scores = jnp.where(mask, scores, -1e30)
    weights = jax.nn.softmax(scores)
    if on_weights is not None:
        weights = on_weights(weights)
    return einsum("...ts,...sd->...td", weights.astype(values.dtype), values, jnp.float32).astype(values.dtype)


class Memory(NamedTuple):
    """What queries attend to: the keys and values of S tokens, projected for each head."""

    keys: Float[Array, "B H d_k S"]  # Kᵀ, so that the product QKᵀ reads a cache in place
    values: Float[Array, "B H S d_v"]


class BiasedMask(NamedTuple):
    """The mask that self-attention gets in a model with `Parts.position_bias`."""

    allowed: Bool[Array, "B T S"]
    bias: Float[Array, "B H T S"]

    def __and__(self, other: Bool[Array, "B T S"]) -> "BiasedMask":
        return self._replace(allowed=self.allowed & other)


Mask = Bool[Array, "B T S"] | BiasedMask
export.register_namedtuple_serialization(Memory, serialized_name="t2t_jax.Memory")


class MultiHeadAttention(nn.Module):
    """Concat(head₁, …, head_h) Wᴼ, where each head is Equation 1 on its own projections (section 3.2.2)."""

    config: ModelConfig

    def setup(self) -> None:
        config, bias = self.config, self.config.attention_bias
        heads, kv_heads = config.num_heads, config.kv_heads  # the same, in the paper
        self.query = Dense(config, heads * config.key_size, bias, split="output", heads=heads)
        self.key = Dense(config, kv_heads * config.key_size, bias, split="output", heads=kv_heads)
        self.value = Dense(config, kv_heads * config.value_size, bias, split="output", heads=kv_heads)
        self.output = Dense(config, config.d_model, bias, config.init_scale, split="input", heads=heads)
        self.dropout = Dropout(config.attention_dropout)

    def __call__(
        self,
        x: Float[Array, "B T D"],
        memory: Memory | Float[Array, "B S D"],
        mask: Mask | None = None,
        train: bool = False,
        tokens: Tokens | None = None,
        memory_tokens: Tokens | None = None,
    ) -> Float[Array, "B T D"]:
        """Lets each vector of `x` attend to `memory`.

        Args:
            x: What the queries are made from: [B, T, D].
            memory: What the keys and values are made from, [B, S, D], or `memorize`'s result for it.
            mask: [B, T, S] or [T, S], true where a query may attend to a key.
            train: Whether dropout is on.
            tokens: The segments and positions of `x`. The paper's attention has no use for them, but a variant may.
            memory_tokens: The same for `memory`.

        Returns:
            [B, T, D].
        """
        if isinstance(memory, Memory):
            queries = self.query(x)
        elif train and self._has_the_papers_projections():
            queries, memory = self._project_together(x, memory)
        else:
            queries, memory = self.query(x), self.memorize(memory, memory_tokens)
        return self.output(self.attend(queries, memory, mask, train, tokens, memory_tokens))

    def memorize(self, x: Float[Array, "B S D"], tokens: Tokens | None = None) -> Memory:
        """Projects `x`, [B, S, D], to keys and values. Decoding does this once for a token, and keeps the result."""
        return Memory(self.key(x).mT, self.value(x))

    def attend(
        self,
        queries: Float[Array, "B H T d_k"],
        memory: Memory,
        mask: Mask | None,
        train: bool,
        tokens: Tokens | None = None,
        memory_tokens: Tokens | None = None,
    ) -> Float[Array, "B H T d_v"]:
        """Applies Equation 1 in every head, to queries [B, H, T, d_k]. The other arguments are as in `__call__`.

        It returns [B, H, T, d_v]. In a search, axis T holds the hypotheses, which all have the same position, and
        self-attention's axis S holds the cache's slots. So read positions from `tokens.positions`, and never from an
        array index.
        """
        keys, values = memory.keys.mT, memory.values
        allowed, bias = mask if isinstance(mask, BiasedMask) else (mask, None)
        if allowed is not None:
            allowed = jnp.expand_dims(jnp.atleast_2d(allowed), -3)  # the same for all heads
        if self._is_fused(mask, train):
            return fused_attention(queries, keys, values, allowed)

        def record_and_drop(weights: Float[Array, "B H T S"]) -> Float[Array, "B H T S"]:
            self.sow("intermediates", "weights", jax.lax.collapse(weights, 1, -2))  # heads may come in groups
            return self.dropout(weights.astype(queries.dtype), train)

        return scaled_dot_product_attention(queries, keys, values, allowed, bias=bias, on_weights=record_and_drop)

    def _is_fused(self, mask: Mask | None, train: bool) -> bool:
        return train and self.config.attention_kernel == "cudnn" and not isinstance(mask, BiasedMask)

    def _has_the_papers_projections(self) -> bool:
        if type(self) is MultiHeadAttention:
            return True
        if not type(self).__module__.startswith("t2t_jax."):
            reason = f"{type(self).__name__} may have projections of its own"
            log_slower_form("queries, keys and values take a product each, which is slower", reason)
        return False

    def _project_together(self, x: Array, memory: Array) -> tuple[Array, Memory]:
        """`self.query(x)` and `self.memorize(memory)`, with one product for all that share an input."""
        if x is memory:
            queries, keys, values = apply_together([self.query, self.key, self.value], x)
        else:
            queries, (keys, values) = self.query(x), apply_together([self.key, self.value], memory)
        return queries, Memory(keys.mT, values)
