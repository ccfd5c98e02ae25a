"""The weights that a run does not train. They are stored once, beside the checkpoints, which hold only the others.

The devices may have them in 16 bits, so the host keeps the exact ones for validating and saving.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from t2t_jax.devices import parallel
from t2t_jax.model.custom import build_model
from t2t_jax.model.lora import merged
from t2t_jax.model.transformer import Params, param_shapes
from t2t_jax.store.checkpoints import Checkpoint, Subset, with_frozen, write_frozen
from t2t_jax.training.run import Run
from t2t_jax.training.step import TrainState
from t2t_jax.training.trainable import Names, join, names_of, select, trained_names
from t2t_jax.training.update import Training


class Frozen(NamedTuple):
    trained: Names
    saved: Names  # the weights that a checkpoint holds; see `saved_in`
    arrays: Params  # the weights that are not trained, on the host
    digest: str | None  # of the stored file, if there is one

    def to_save(self, params: Params) -> tuple[Params, dict[str, Any] | None]:
        """A checkpoint's weights, and its `Subset` if it needs one."""
        saved = select(join(params, self.arrays), self.saved)
        shapes = {name: list(x.shape) for name, x in flatten_dict(saved, sep="/").items()}
        return saved, Subset(sorted(self.trained), shapes, self.digest)._asdict() if self.arrays else None

    def model_params(self, params: Params) -> Params:
        """From the state's weights to an ordinary model's, on the host. All hosts must call it."""
        return merged(join(parallel.to_host(select(params, self.trained)), self.arrays))


def trained_in(run: Run, checkpoint: Checkpoint | None) -> Names:
    """The weights that a run trains. A resumed LoRA run keeps training any new weights, besides its adapters."""
    shapes = param_shapes(build_model(run.device_config.model, len(run.data.vocabulary), run.custom.model))
    new = checkpoint.subset["saved"] if checkpoint and checkpoint.subset else run.new_weights
    return trained_names(shapes, run.config.train, new)


def saved_in(checkpoint: Checkpoint | None, trained: Names) -> Names:
    """The weights that a run's checkpoints hold: those that it trains, and any that its checkpoints held before."""
    return trained | names_of(checkpoint.params) if checkpoint else trained


def first_state(
    run: Run, training: Training, trained: Names, checkpoint: Checkpoint | None
) -> tuple[TrainState, Frozen]:
    """The state from the checkpoint, or else from the initial model or random weights. All hosts must call it."""
    if checkpoint is None:
        given = run.initial.params if run.initial else {}
        state = training.start(given or None)
        arrays = _frozen_arrays(join(state.params, given), trained)
        digest = parallel.on_first_host(lambda: write_frozen(run.work.checkpoints, arrays))
        return state, Frozen(trained, trained, arrays, digest)

    subset, saved = Subset(**checkpoint.subset) if checkpoint.subset else None, saved_in(checkpoint, trained)
    if subset is None and trained == saved:  # Nothing is frozen, and nothing was.
        return TrainState(checkpoint.params, *checkpoint.optimizer), Frozen(trained, saved, arrays={}, digest=None)

    # `train.freeze` may have changed, so the state is built anew. Weights that were trained before keep their moments.
    params = with_frozen(run.work.checkpoints, subset, parallel.to_host(checkpoint.params))
    optimizer, step, skipped = checkpoint.optimizer
    stored_moments = dict(jax.tree.leaves_with_path(optimizer))
    needed = dict(jax.tree.leaves_with_path(training.shapes.optimizer))
    unused = [array for path, array in stored_moments.items() if path not in needed]
    for array in [*jax.tree.leaves(checkpoint.params), *unused]:  # frees device memory for the new state
        array.delete()
    fresh = training.start(params)
    moments = jax.tree.map_with_path(lambda path, initial: stored_moments.get(path, initial), fresh.optimizer)
    frozen = Frozen(trained, saved, _frozen_arrays(params, trained), subset.frozen_digest if subset else None)
    return TrainState(fresh.params, moments, step, skipped), frozen


def _frozen_arrays(params: Params, trained: Names) -> Params:
    """The weights that are not trained, on the host and in float32."""

    def on_host(array: Any) -> np.ndarray:
        return np.asarray(array if isinstance(array, np.ndarray) else parallel.to_host(array), np.float32)

    return jax.tree.map(on_host, select(params, names_of(params) - trained))
