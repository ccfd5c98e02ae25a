"""Compiles the trainer's update into the program that the loop launches: one update, or several in a row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from t2t_jax.base.batch import Batch, Tokens
from t2t_jax.config import Config
from t2t_jax.devices import parallel
from t2t_jax.devices.parallel import ROWS
from t2t_jax.training.layout import Layout, settle_dtype
from t2t_jax.training.loss_scale import LossScale, first_scale
from t2t_jax.training.objective import Sums
from t2t_jax.training.step import TrainState
from t2t_jax.training.update import Training, jit_update

MOST_CONSTANT_BYTES = 1 << 18  # in a compiled update; the stock model's tables of positions are far smaller
Update = Callable[[TrainState, Batch, LossScale | None], tuple[TrainState, Sums, LossScale | None]]
"""The loss that it reports is NaN if the update was skipped, unless that was for an overflow of the loss scale.

Where the layout has several updates a launch, it takes `stack_batches`'s result, and gives sums with a first axis.
"""


def launches_ahead(platform: str) -> int:
    """How many launches the host sends before it reads the loss of an earlier one, so that the devices never wait.

    A CPU gains nothing by that, and would hold the scratch memory of two updates.
    """
    return 0 if platform == "cpu" else 1


def trace_update(training: Training, config: Config, mesh: Mesh, layout: Layout) -> jax.stages.Traced:
    """One step, traced from shapes alone. `train`, `check` and `plan` all compile this."""
    return training.step.trace(*_arguments(training, config, mesh, layout._replace(updates_a_launch=1)))


def compile_update(training: Training, config: Config, mesh: Mesh, layout: Layout) -> Update:
    """The compiled step. Large arrays that it closes over, such as a teacher's weights, become its arguments.

    As constants they would be written into the program, for the compiler to copy and to compute with.
    """
    traced = trace_update(training, config, mesh, layout)
    if layout.updates_a_launch == 1 and sum(x.nbytes for x in traced.jaxpr.consts) <= MOST_CONSTANT_BYTES:
        return traced.lower().compile()
    compiled = compile_launch(traced, training, config, mesh, layout)
    constants = jax.device_put(traced.jaxpr.consts, parallel.replicated(mesh))
    return lambda state, batch, scale: compiled(state, batch, scale, constants)


def compile_launch(traced: jax.stages.Traced, training: Training, config: Config, mesh: Mesh, layout: Layout) -> Any:
    """The traced step, as often as the layout says, with its constants as a last argument."""

    def step(state: TrainState, batch: Batch, scale: LossScale | None, constants: list[Array]) -> Any:
        results = jax.core.eval_jaxpr(traced.jaxpr.jaxpr, constants, *jax.tree.leaves((state, batch, scale)))
        return jax.tree.unflatten(traced.out_tree, results)

    launch = _repeated(step, traced.out_info[1]) if layout.updates_a_launch > 1 else step
    everywhere = parallel.replicated(mesh)
    constants = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere) for x in traced.jaxpr.consts]
    jitted = jit_update(launch, jax.tree.map(lambda x: x.sharding, training.shapes), mesh)
    return jitted.lower(*_arguments(training, config, mesh, layout), constants).compile()


def _repeated(step: Callable[..., Any], sums: Sums) -> Callable[..., Any]:
    """One program for any number of batches, so that a launch can end anywhere. `sums` has the shapes of `step`'s."""

    def steps(state: TrainState, batches: Batch, scale: LossScale | None, constants: list[Array]) -> Any:
        def advance(number: Array, carried: tuple) -> tuple:
            state, history, scale = carried
            state, sums, scale = step(state, jax.tree.map(lambda x: x[:, number], batches), scale, constants)
            return state, jax.tree.map(lambda each, one: each.at[number].set(one), history, sums), scale

        is_real = (batches.target.segments > 0).any(axis=(0, 2))
        history = jax.tree.map(lambda x: jnp.zeros(is_real.shape, x.dtype), sums)
        return jax.lax.fori_loop(0, is_real.sum(), advance, (state, history, scale))

    return steps


def _arguments(training: Training, config: Config, mesh: Mesh, layout: Layout) -> tuple[Any, ...]:
    """The shapes and shardings of the step's arguments."""
    axes, sharding = [layout.device_rows * mesh.size], NamedSharding(mesh, ROWS)
    axes += [layout.updates_a_launch] if layout.updates_a_launch > 1 else []
    source, target = (jax.ShapeDtypeStruct((*axes, n), np.int32, sharding=sharding) for n in config.data.row_lengths)
    batch = Batch(Tokens(source, source, source), Tokens(target, target, target))
    scale = first_scale(settle_dtype(config, mesh.devices[0]).model)
    scale = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype, sharding=parallel.replicated(mesh)), scale)
    return training.shapes, batch, scale


def stack_batches(batches: list[Batch], layout: Layout) -> Batch:
    """What a launch takes: one batch, or arrays [rows, updates, length] in which batches of padding come last."""
    if layout.updates_a_launch == 1:
        return batches[0]
    padding = [jax.tree.map(np.zeros_like, batches[0])] * (layout.updates_a_launch - len(batches))
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *batches, *padding)


def unstack_sums(sums: Sums, count: int) -> list[Sums]:
    """Waits for a launch of `count` updates, and returns the sums of each on the host."""
    arrays, structure = jax.tree.flatten(jax.device_get(sums))
    return [jax.tree.unflatten(structure, [np.ravel(x)[number] for x in arrays]) for number in range(count)]
