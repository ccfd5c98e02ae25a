"""One update: `train_step` for a loop of one's own, and `build_training` for ours, over all devices."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from t2t_jax.base.batch import Batch, Tokens
from t2t_jax.config import Config
from t2t_jax.devices import parallel
from t2t_jax.devices.hardware import training_compiler_options
from t2t_jax.devices.parallel import AXIS, REPLICATED, ROWS
from t2t_jax.model.custom import ModelMaker, build_model, used_rounded
from t2t_jax.model.transformer import Params, Transformer, init_params
from t2t_jax.training.layout import Layout, settle_dtype
from t2t_jax.training.loss_scale import LossScale, first_scale
from t2t_jax.training.objective import LossSums, Objective, Sums, Terms, choose_objective, consistency_objective
from t2t_jax.training.optimizer import clip_and_freeze, make_optimizer

MOST_CONSTANT_BYTES = 1 << 18  # in a compiled update; the stock model's tables of positions are far smaller


class TrainState(NamedTuple):
    """Everything that an update changes."""

    params: Params
    optimizer: optax.OptState
    step: Int[Array, ""]  # the updates so far, skipped ones included
    skipped: Int[Array, ""]  # updates left out because they were not finite


def init_state(params: Params, optimizer: optax.GradientTransformation) -> TrainState:
    """Returns the state before the first update, from initial weights and an optax optimizer."""
    return TrainState(params, optimizer.init(params), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))


def train_step(
    state: TrainState,
    batch: Batch,
    key: Array,
    *,
    model: Transformer,
    optimizer: optax.GradientTransformation,
    label_smoothing: float = 0.1,
    micro_batches: int = 1,
    axis_name: str | None = None,
    loss_scale: ArrayLike = 1.0,
) -> tuple[TrainState, LossSums]:
    """Makes one update on the mean loss per target token.

    Args:
        state: From `init_state`, or from the last update.
        batch: Source rows [B, S] and target rows [B, T].
        key: Seeds dropout. It may be the same at every step.
        model: The model that `state.params` belong to.
        optimizer: The optimizer that `state` was made with.
        label_smoothing: ε, as in `cross_entropy`.
        micro_batches: Takes the rows in this many parts, one after another, to save memory. It must divide B.
        axis_name: Under `pmap` or `shard_map`, the axis that splits the rows.
        loss_scale: For float16: multiplies the summed loss before it is differentiated, and is divided out again.
            Take a power of two such as 16, and halve it when an update is skipped.

    Returns:
        The new state, and the batch's loss before the update. An update that is not finite is skipped,
        counted in the state, and reported as a loss of NaN.
    """
    params, key = state.params, jax.random.fold_in(key, state.step)
    if axis_name is not None:
        params = jax.lax.pcast(params, axis_name, to="varying")  # or shard_map sums the gradients as well
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
    objective = choose_objective(model, label_smoothing, jax.default_backend())
    gradients, sums = accumulate_gradients(objective, model, params, batch, key, micro_batches, loss_scale)
    if axis_name is not None:
        gradients, sums = jax.lax.psum((gradients, sums), axis_name)
    state, sums = apply_gradients(state, gradients, sums, optimizer, loss_scale)
    return state, LossSums(sums.loss, sums.nll, sums.tokens)


def accumulate_gradients(
    objective: Objective,
    model: Transformer,
    params: Params,
    batch: Batch,
    key: Array,
    micro_batches: int,
    loss_scale: ArrayLike = 1.0,
) -> tuple[Params, Sums]:
    """The gradient of `loss_scale` times the summed loss, and the sums, added up over the micro-batches."""
    if not isinstance(batch, Batch):
        raise TypeError(f"batch must be a Batch, not {type(batch).__name__}")
    if (rows := batch.target.ids.shape[0]) % micro_batches:
        raise ValueError(f"micro_batches ({micro_batches}) must divide the {rows} rows")

    def loss(params: Params, batch: Batch, key: Array) -> tuple[Array, Sums]:
        sums = Sums.of(objective(model, params, batch, key))
        return sums.loss * loss_scale, sums

    gradient = jax.grad(loss, has_aux=True)
    if micro_batches == 1:
        return gradient(params, batch, key)

    def add(total: tuple[Params, Sums], part: tuple[Batch, Array]) -> tuple[tuple[Params, Sums], Terms]:
        """The terms are stacked, and added afterwards, since their names are not known beforehand."""
        gradients, sums = gradient(params, *part)
        return jax.tree.map(jnp.add, total, (gradients, sums._replace(terms={}))), sums.terms

    # Every n-th row goes to the same micro-batch, so that rows which are split over devices stay where they are.
    parts = jax.tree.map(lambda x: x.reshape(-1, micro_batches, x.shape[1]).swapaxes(0, 1), batch)
    zero = jnp.zeros_like(batch.target.ids, jnp.float32).sum()  # varies over devices as the sums do
    nothing = jax.tree.map(jnp.zeros_like, params), Sums(zero, zero, zero, terms={})
    (gradients, sums), terms = jax.lax.scan(add, nothing, (parts, jax.random.split(key, micro_batches)))
    return gradients, sums._replace(terms=jax.tree.map(jnp.sum, terms))


def apply_gradients(
    state: TrainState, gradients: Params, sums: Sums, optimizer: optax.GradientTransformation, loss_scale: ArrayLike
) -> tuple[TrainState, Sums]:
    """Divides summed gradients by the scale and the number of tokens, and updates, unless something is not finite."""
    finite = jnp.isfinite(sums.loss + _squared_norm(gradients))
    gradients = jax.tree.map(lambda x: x / (jnp.maximum(sums.tokens, 1) * loss_scale), gradients)
    updates, moments = optimizer.update(gradients, state.optimizer, state.params)
    updated = optax.apply_updates(state.params, updates), moments
    params, moments = optax.tree.where(finite, updated, (state.params, state.optimizer))
    state = TrainState(params, moments, state.step + 1, state.skipped + ~finite)
    return state, sums._replace(loss=jnp.where(finite, sums.loss, jnp.nan))


def _squared_norm(tree: Params) -> Array:
    """Arrays of one layout are added up first, which takes a GPU a few kernels in place of two for each array."""
    by_layout: dict[tuple, Array] = {}
    for x in jax.tree.leaves(tree):
        layout = x.shape, jax.typeof(x).sharding.spec
        by_layout[layout] = by_layout.get(layout, 0.0) + x * x
    return jnp.stack([squares.sum() for squares in by_layout.values()]).sum()


class Custom(NamedTuple):
    """A researcher's own parts. What is None is the stock one."""

    model: ModelMaker | None = None
    optimizer: optax.GradientTransformation | None = None
    objective: Objective | None = None


STOCK = Custom()
Update = Callable[[TrainState, Batch, LossScale | None], tuple[TrainState, Sums, LossScale | None]]
"""The loss that it reports is NaN if the update was skipped, unless that was for an overflow of the loss scale."""


class Training(NamedTuple):
    """A run's jitted functions on a mesh."""

    start: Any  # (params or None) -> TrainState
    step: Any  # an `Update`, which donates the state
    refresh: Any  # TrainState -> TrainState, with a fresh optimizer; it donates the state too
    shapes: TrainState  # with shardings


def build_training(config: Config, vocab_size: int, mesh: Mesh, micro_batches: int, custom: Custom = STOCK) -> Training:
    """The trainer's own update: what `train_step` does, but over global arrays, with a state that may be sharded.

    Each device gathers the weights once, works through its rows alone, and takes part in one reduction
    of the gradients, which leaves it with the part that it updates.
    """
    device, train = mesh.devices[0], config.train
    model = build_model(settle_dtype(config, device).model, vocab_size, custom.model)
    if custom.objective:
        objective = custom.objective
    elif train.passes > 1:
        objective = consistency_objective(train)
    else:
        objective = choose_objective(model, train.label_smoothing, device.platform)
    optimizer = clip_and_freeze(custom.optimizer, config) if custom.optimizer else make_optimizer(config)

    def start(params: Params | None) -> TrainState:
        return init_state(params or init_params(model, jax.random.key(train.seed)), optimizer)

    shapes = jax.eval_shape(start, None)
    shardings = parallel.state_shardings(shapes, mesh, train.shard_optimizer)
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings.params)

    def gather(x: Array, spec: PartitionSpec, is_used_rounded: bool) -> Array:
        if spec == REPLICATED:
            return jax.lax.pcast(x, AXIS, to="varying")
        travels_rounded = is_used_rounded and not custom.objective  # which may read the weights itself
        sent = x.astype(model.config.dtype) if travels_rounded else x
        return jax.lax.all_gather(sent, AXIS, tiled=True).astype(x.dtype)

    def reduce(x: Array, spec: PartitionSpec) -> Array:
        return jax.lax.psum(x, AXIS) if spec == REPLICATED else jax.lax.psum_scatter(x, AXIS, tiled=True)

    @jax.shard_map(mesh=mesh, in_specs=(specs, ROWS, REPLICATED, REPLICATED), out_specs=(specs, REPLICATED))
    def summed_gradients(params: Params, batch: Batch, key: Array, scale: LossScale | None) -> tuple[Params, Sums]:
        params = jax.tree.map(gather, params, specs, used_rounded(model, params))
        key = jax.random.fold_in(key, jax.lax.axis_index(AXIS))
        gradients, sums = accumulate_gradients(
            objective, model, params, batch, key, micro_batches, scale.value if scale else 1.0
        )
        return jax.tree.map(reduce, gradients, specs), jax.lax.psum(sums, AXIS)

    def step(
        state: TrainState, batch: Batch, scale: LossScale | None = None
    ) -> tuple[TrainState, Sums, LossScale | None]:
        key = jax.random.fold_in(jax.random.key(train.seed), state.step)
        if train.both_directions_steps:
            batch = mix_directions(batch, state.step, train.both_directions_steps)
        # The model sees to the precision of its own products. This reaches the optimizer's too, such as Muon's.
        with jax.default_matmul_precision("highest") if model.config.dtype == "float32" else contextlib.nullcontext():
            gradients, sums = summed_gradients(state.params, batch, key, scale)
            state, reported = apply_gradients(state, gradients, sums, optimizer, scale.value if scale else 1.0)
        if scale is None:
            return state, reported, None
        scale = scale.after_update(loss_is_finite=jnp.isfinite(sums.loss), was_made=jnp.isfinite(reported.loss))
        return state, reported._replace(loss=jnp.where(scale.overflowed, sums.loss, reported.loss)), scale

    return Training(
        start=jax.jit(start, out_shardings=shardings),
        step=_jit_update(step, shardings, mesh),
        refresh=jax.jit(
            lambda state: with_fresh_optimizer(state, optimizer),
            donate_argnums=0,
            keep_unused=True,
            out_shardings=shardings,
        ),
        shapes=parallel.with_shardings(shapes, shardings),
    )


def _jit_update(update: Callable[..., Any], state_shardings: TrainState, mesh: Mesh) -> Any:
    everywhere, options = parallel.replicated(mesh), training_compiler_options(mesh.devices[0])
    shardings = state_shardings, everywhere, everywhere
    return jax.jit(update, donate_argnums=0, out_shardings=shardings, compiler_options=options)


def trace_update(training: Training, config: Config, mesh: Mesh, layout: Layout) -> jax.stages.Traced:
    """The step, traced from shapes alone. `train`, `check` and `plan` all compile this."""
    return training.step.trace(*_arguments(training, config, mesh, layout))


def _arguments(training: Training, config: Config, mesh: Mesh, layout: Layout) -> tuple[Any, ...]:
    """The shapes and shardings of the step's arguments."""
    rows, sharding = layout.device_rows * mesh.size, NamedSharding(mesh, ROWS)
    source, target = (jax.ShapeDtypeStruct((rows, n), np.int32, sharding=sharding) for n in config.data.row_lengths)
    batch = Batch(Tokens(source, source, source), Tokens(target, target, target))
    scale = first_scale(settle_dtype(config, mesh.devices[0]).model)
    scale = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype, sharding=parallel.replicated(mesh)), scale)
    return training.shapes, batch, scale


def compile_update(training: Training, config: Config, mesh: Mesh, layout: Layout) -> Update:
    """The compiled step. Large arrays that it closes over, such as a teacher's weights, become its arguments.

    As constants they would be written into the program, for the compiler to copy and to compute with.
    """
    traced = trace_update(training, config, mesh, layout)
    if sum(x.nbytes for x in traced.jaxpr.consts) <= MOST_CONSTANT_BYTES:
        return traced.lower().compile()

    def step(state: TrainState, batch: Batch, scale: LossScale | None, constants: list[Array]) -> Any:
        results = jax.core.eval_jaxpr(traced.jaxpr.jaxpr, constants, *jax.tree.leaves((state, batch, scale)))
        return jax.tree.unflatten(traced.out_tree, results)

    constants = jax.device_put(traced.jaxpr.consts, parallel.replicated(mesh))
    jitted = _jit_update(step, jax.tree.map(lambda x: x.sharding, training.shapes), mesh)
    compiled = jitted.lower(*_arguments(training, config, mesh, layout), constants).compile()
    return lambda state, batch, scale: compiled(state, batch, scale, constants)


def mix_directions(batch: Batch, step: Int[Array, ""], phase_steps: int) -> Batch:
    """Swaps the sides of every other row, while fewer than `phase_steps` updates have been made.

    In that first phase the model learns to translate both ways, with no tag (Gao et al., 2022). Rows are packed and
    shuffled anew in each epoch, so each pair comes in either direction by chance.
    """
    rows = jnp.arange(len(batch.source.ids))[:, None]
    swapped = (step < phase_steps) & ((rows + step) % 2 == 1)
    reverse = Batch(source=batch.target, target=batch.source)
    return jax.tree.map(lambda backward, forward: jnp.where(swapped, backward, forward), reverse, batch)


def with_fresh_optimizer(state: TrainState, optimizer: optax.GradientTransformation) -> TrainState:
    """The state that the wanted direction starts from. Only the place in the rate's schedule is kept."""

    def is_schedule(node: optax.OptState) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    fresh = optimizer.init(state.params)
    merged = jax.tree.map(
        lambda old, new: old if is_schedule(old) else new, state.optimizer, fresh, is_leaf=is_schedule
    )
    return state._replace(optimizer=merged)
