"""One update as a pure function, for a loop of one's own. `update.py` makes the trainer's from the same parts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from t2t_jax.base.batch import Batch
from t2t_jax.devices.hardware import target_device
from t2t_jax.model.custom import ModelMaker
from t2t_jax.model.transformer import Params, Transformer
from t2t_jax.training.kernel_choice import with_tried_kernels
from t2t_jax.training.objective import LossSums, Objective, Sums, Terms, choose_objective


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

    On a GPU, the first call tests the GPU kernels and chooses among them, unless the model's settings name them.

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
    if not isinstance(batch, Batch):
        raise TypeError(f"batch must be a Batch, not {type(batch).__name__}")
    params, key = state.params, jax.random.fold_in(key, state.step)
    if axis_name is not None:
        params = jax.lax.pcast(params, axis_name, to="varying")  # or shard_map sums the gradients as well
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
    model = with_tried_kernels(model, batch, has_own_rows=axis_name is not None)
    objective = choose_objective(model, label_smoothing, target_device().platform)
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
    squared_norm, divisor = _squared_norm(gradients), jnp.maximum(sums.tokens, 1) * loss_scale
    finite = jnp.isfinite(sums.loss + squared_norm)
    gradients = jax.tree.map(lambda x: x / divisor, gradients)
    updates, moments = optimizer.update(gradients, state.optimizer, state.params)
    updated = optax.apply_updates(state.params, updates), moments
    params, moments = optax.tree.where(finite, updated, (state.params, state.optimizer))
    state = TrainState(params, moments, state.step + 1, state.skipped + ~finite)
    return state, sums._replace(loss=jnp.where(finite, sums.loss, jnp.nan), grad_norm=jnp.sqrt(squared_norm) / divisor)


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
