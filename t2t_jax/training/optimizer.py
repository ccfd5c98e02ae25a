"""The optimizer and its learning rate (paper, section 5.3)."""

import jax
import jax.numpy as jnp
import optax

from t2t_jax.config import Config
from t2t_jax.model.transformer import Params


def paper_schedule(d_model: int, warmup_steps: int = 4000) -> optax.Schedule:
    """Equation 3, as a function of the number of updates made so far."""

    def rate(count: jax.typing.ArrayLike) -> jax.Array:
        step = jnp.asarray(count, jnp.float32) + 1
        return d_model**-0.5 * jnp.minimum(step**-0.5, step * warmup_steps**-1.5)

    return rate


def make_schedule(config: Config) -> optax.Schedule:
    """Warm-up to `train.learning_rate` (by default the paper's peak), then the chosen decay."""
    train = config.train
    paper = paper_schedule(config.model.d_model, train.warmup_steps)
    paper_peak = (config.model.d_model * train.warmup_steps) ** -0.5
    peak = train.learning_rate or paper_peak
    if train.schedule == "inverse_sqrt":
        return lambda count: paper(count) * (peak / paper_peak)
    decay_steps = max(1, train.steps - train.warmup_steps)
    return lambda count: peak * jnp.minimum((count + 1) / train.warmup_steps, (train.steps - count) / decay_steps)


def make_optimizer(config: Config) -> optax.GradientTransformation:
    """The paper's Adam; or Muon for the layers' matrices, with Adam for the rest."""
    train, schedule = config.train, make_schedule(config)
    adam = optax.adamw(
        schedule,
        train.adam_b1,
        train.adam_b2,
        train.adam_epsilon,
        weight_decay=train.weight_decay,
        mask=lambda params: jax.tree.map(lambda x: jnp.ndim(x) == 2, params),
    )
    if train.optimizer == "adam":
        return adam

    def labels(params: Params) -> Params:
        return jax.tree.map_with_path(lambda path, _: "muon" if path[-1].key == "kernel" else "adam", params)

    # consistent_rms gives Muon's updates the size of Adam's, so that one rate serves both.
    # With "aol" preconditioning, three Newton-Schulz steps train as well as the usual five.
    muon = optax.contrib.muon(
        schedule, ns_steps=3, preconditioning="aol", weight_decay=train.weight_decay, consistent_rms=0.2
    )
    return optax.partition({"muon": muon, "adam": adam}, labels)
