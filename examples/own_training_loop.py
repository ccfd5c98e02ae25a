"""A training loop of one's own under `pmap`: the model learns to reverse its input."""

import functools

import jax
import numpy as np
import optax

import t2t_jax

VOCAB_SIZE, EOS, ROWS_A_DEVICE = 12, 0, 16
config = t2t_jax.ModelConfig(num_layers=1, d_model=32, d_ff=64, num_heads=2, dropout=0.0)
model, optimizer = t2t_jax.Transformer(config, VOCAB_SIZE), optax.adam(5e-3)
devices, rng, key = jax.local_device_count(), np.random.default_rng(0), jax.random.key(0)


def next_batch() -> t2t_jax.Batch:
    digits = rng.integers(1, VOCAB_SIZE, (devices * ROWS_A_DEVICE, 5)).tolist()
    source, target = (t2t_jax.pad([[*row[::order], EOS] for row in digits]) for order in (1, -1))
    return jax.tree.map(lambda x: x.reshape(devices, ROWS_A_DEVICE, -1), t2t_jax.Batch(source, target))


step = functools.partial(t2t_jax.train_step, model=model, optimizer=optimizer, label_smoothing=0.0, axis_name="i")
step = jax.pmap(step, axis_name="i", in_axes=(0, 0, None))
start = jax.pmap(lambda _: t2t_jax.init_state(t2t_jax.init_params(model, key), optimizer))
state = start(np.arange(devices))
for count in range(1, 301):
    state, sums = step(state, next_batch(), key)
    loss = np.asarray(sums.loss)[0] / np.asarray(sums.tokens)[0]  # every device holds the same sums
    if count % 100 == 0:
        print(f"step {count}: loss {loss:.3f}")
