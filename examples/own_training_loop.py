"""A training loop of one's own under `pmap`, on the trainer's batches: the model learns to reverse its input."""

import functools

import jax
import numpy as np
import optax

import t2t_jax

VOCAB_SIZE, EOS, ROW_LENGTH, ROWS_A_DEVICE = 12, 0, 12, 8
devices, key = jax.local_device_count(), jax.random.key(0)
config = t2t_jax.Config(
    model={"num_layers": 1, "d_model": 32, "d_ff": 64, "num_heads": 2, "dropout": 0.0},
    data={"max_length": ROW_LENGTH},
    train={"batch_tokens": devices * ROWS_A_DEVICE * ROW_LENGTH},
)
model, optimizer = t2t_jax.Transformer(config.model, VOCAB_SIZE), optax.adam(5e-3)

digits = np.random.default_rng(0).integers(1, VOCAB_SIZE, (5000, 5)).tolist()
sources, targets = [[*row, EOS] for row in digits], [[*reversed(row), EOS] for row in digits]
batches = t2t_jax.batches(sources, targets, config=config)  # or t2t_jax.batches("runs/mine")

step = functools.partial(t2t_jax.train_step, model=model, optimizer=optimizer, label_smoothing=0.0, axis_name="i")
step = jax.pmap(step, axis_name="i", in_axes=(0, 0, None))
start = jax.pmap(lambda _: t2t_jax.init_state(t2t_jax.init_params(model, key), optimizer))
state = start(np.arange(devices))
for count in range(1, 301):
    shards = jax.tree.map(lambda x: x.reshape(devices, ROWS_A_DEVICE, ROW_LENGTH), next(batches))
    state, sums = step(state, shards, key)
    loss = np.asarray(sums.loss)[0] / np.asarray(sums.tokens)[0]  # every device holds the same sums
    if count % 100 == 0:
        print(f"step {count}, data position {tuple(batches.position)}: loss {loss:.3f}")
