"""The encoder inside a classifier, which learns whether 1 comes before 2."""

import flax.linen as nn
import jax
import numpy as np
import optax

import t2t_jax


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, tokens: t2t_jax.Tokens) -> jax.Array:
        config = t2t_jax.ModelConfig(num_layers=1, d_model=32, d_ff=64, num_heads=2)
        encoded = t2t_jax.Transformer(config, vocab_size=8).encode(tokens)  # makes no decoder weights
        return nn.Dense(2)(encoded.mean(axis=1, where=tokens.segments[..., None] > 0))


def examples(count: int) -> tuple[t2t_jax.Tokens, np.ndarray]:
    rows = [rng.permutation(rng.integers(4, 9)).tolist() for _ in range(count)]
    return t2t_jax.pad(rows, length=8), np.array([row.index(1) < row.index(2) for row in rows], np.int32)


@jax.jit
def update(params: dict, moments: optax.OptState, tokens: t2t_jax.Tokens, labels: np.ndarray) -> tuple:
    def loss(params: dict) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, tokens), labels).mean()

    updates, moments = optimizer.update(jax.grad(loss)(params), moments)
    return optax.apply_updates(params, updates), moments


rng, model, optimizer = np.random.default_rng(0), Classifier(), optax.adam(3e-3)
params = jax.jit(model.init)(jax.random.key(0), examples(1)[0])
moments = optimizer.init(params)
for _ in range(400):
    params, moments = update(params, moments, *examples(32))
tokens, labels = examples(500)
print(f"accuracy {np.mean(jax.jit(model.apply)(params, tokens).argmax(-1) == labels):.3f}")
