"""One update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int

from t2t_jax import parallel
from t2t_jax.batch import Batch
from t2t_jax.config import Config
from t2t_jax.model.dense import compute_dtype
from t2t_jax.model.transformer import Params, Transformer, init_params
from t2t_jax.training.loss import LossSums, cross_entropy
from t2t_jax.training.optimizer import make_optimizer


class TrainState(NamedTuple):
    """Everything that an update changes."""

    params: Params
    optimizer: optax.OptState
    step: Int[Array, ""]
    skipped: Int[Array, ""]  # updates left out because they were not finite


def init_state(params: Params, optimizer: optax.GradientTransformation) -> TrainState:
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
) -> tuple[TrainState, LossSums]:
    """One update on the mean loss per target token.

    An update that is not finite is skipped, counted in the state, and reported as a loss of NaN.
    `key` seeds dropout and may be the same at every step. Under `pmap` or `shard_map`, pass the name of
    the axis that splits the rows.
    """
    params, key = state.params, jax.random.fold_in(key, state.step)
    if axis_name is not None:
        params = jax.lax.pcast(params, axis_name, to="varying")  # or shard_map sums the gradients as well
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
    gradients, sums = _accumulate(params, batch, key, model, label_smoothing, micro_batches)
    if axis_name is not None:
        gradients, sums = jax.lax.psum((gradients, sums), axis_name)
    return _update(state, gradients, sums, optimizer)


class Training(NamedTuple):
    """A run's jitted functions on a mesh."""

    start: Any  # (params or None) -> TrainState
    step: Any  # (TrainState, Batch) -> (TrainState, LossSums), donating the state
    shapes: TrainState  # with shardings


def build_training(config: Config, vocab_size: int, mesh: Mesh, micro_batches: int) -> Training:
    """`train_step` over global arrays, with a state that may be sharded.

    Each device gathers the weights once, works through its rows alone, and takes part in one reduction
    of the gradients, which leaves it with the part that it updates.
    """
    model, optimizer, train = Transformer(config.model, vocab_size), make_optimizer(config), config.train

    def start(params: Params | None) -> TrainState:
        return init_state(params or init_params(model, jax.random.key(train.seed)), optimizer)

    shapes = jax.eval_shape(start, None)
    shardings = parallel.state_shardings(shapes, mesh, train.shard_optimizer)
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings.params)

    def gather(x: Array, spec: PartitionSpec) -> Array:
        if not any(spec):
            return jax.lax.pcast(x, parallel.AXIS, to="varying")
        whole = jax.lax.all_gather(x.astype(compute_dtype(model.config)), parallel.AXIS, tiled=True)
        return whole.astype(x.dtype)

    def reduce(x: Array, spec: PartitionSpec) -> Array:
        return jax.lax.psum_scatter(x, parallel.AXIS, tiled=True) if any(spec) else jax.lax.psum(x, parallel.AXIS)

    @jax.shard_map(
        mesh=mesh, in_specs=(specs, parallel.ROWS, parallel.REPLICATED), out_specs=(specs, parallel.REPLICATED)
    )
    def summed_gradients(params: Params, batch: Batch, key: Array) -> tuple[Params, LossSums]:
        params = jax.tree.map(gather, params, specs)
        key = jax.random.fold_in(key, jax.lax.axis_index(parallel.AXIS))
        gradients, sums = _accumulate(params, batch, key, model, train.label_smoothing, micro_batches)
        return jax.tree.map(reduce, gradients, specs), jax.lax.psum(sums, parallel.AXIS)

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, LossSums]:
        key = jax.random.fold_in(jax.random.key(train.seed), state.step)
        gradients, sums = summed_gradients(state.params, batch, key)
        return _update(state, gradients, sums, optimizer)

    return Training(
        jax.jit(start, out_shardings=shardings),
        jax.jit(step, donate_argnums=0, out_shardings=(shardings, parallel.replicated(mesh))),
        parallel.with_shardings(shapes, shardings),
    )


def _accumulate(
    params: Params, batch: Batch, key: Array, model: Transformer, label_smoothing: float, micro_batches: int
) -> tuple[Params, LossSums]:
    """The gradient of the summed loss, with the rows taken in `micro_batches` turns."""
    if not isinstance(batch, Batch):
        raise TypeError(f"batch must be a Batch, not {type(batch).__name__}")
    if len(batch.target.ids) % micro_batches:
        raise ValueError(f"micro_batches ({micro_batches}) must divide the {len(batch.target.ids)} rows")

    def loss(params: Params, batch: Batch, key: Array) -> tuple[Array, LossSums]:
        logits = model.apply({"params": params}, *batch, train=True, rngs={"dropout": key})
        sums = cross_entropy(jnp.asarray(logits), batch.target, label_smoothing)
        return sums.loss, sums

    gradient = jax.grad(loss, has_aux=True)
    if micro_batches == 1:
        return gradient(params, batch, key)

    def add(total: tuple[Params, LossSums], turn: tuple[Batch, Array]) -> tuple[tuple[Params, LossSums], None]:
        return jax.tree.map(jnp.add, total, gradient(params, *turn)), None

    turns = jax.tree.map(lambda x: x.reshape(-1, micro_batches, x.shape[1]).swapaxes(0, 1), batch)
    zero = jnp.zeros_like(batch.target.ids, jnp.float32).sum()  # varies over devices as the sums do
    start = jax.tree.map(jnp.zeros_like, params), LossSums(zero, zero, zero)
    return jax.lax.scan(add, start, (turns, jax.random.split(key, micro_batches)))[0]


def _update(
    state: TrainState, gradients: Params, sums: LossSums, optimizer: optax.GradientTransformation
) -> tuple[TrainState, LossSums]:
    gradients = jax.tree.map(lambda x: x / jnp.maximum(sums.tokens, 1), gradients)
    finite = jnp.isfinite(sums.loss + optax.tree.norm(gradients))
    updates, moments = optimizer.update(gradients, state.optimizer, state.params)
    new = optax.apply_updates(state.params, updates), moments
    params, moments = optax.tree.where(finite, new, (state.params, state.optimizer))
    state = TrainState(params, moments, state.step + 1, state.skipped + ~finite)
    return state, sums._replace(loss=jnp.where(finite, sums.loss, jnp.nan))
