"""Opens whatever a user may give as a MODEL."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import TrainConfig
from t2t_jax.data.vocab_files import load_vocabulary
from t2t_jax.model.custom import ModelMaker, build_model
from t2t_jax.model.transformer import param_shapes
from t2t_jax.store.model_folder import CONFIG, Trained, is_model_folder, read_model
from t2t_jax.store.work_folder import WorkFolder

log = logging.getLogger(__name__)


class StoredCheckpoint(NamedTuple):
    work: WorkFolder
    step: int


def checkpoint_of(folder: Path) -> StoredCheckpoint | None:
    """The checkpoint that a path such as DIR/checkpoints/1500 names, if it has that form."""
    folder = folder if files.is_remote(folder) else folder.absolute()
    work = WorkFolder(folder.parent.parent)
    if not (folder.name.isdecimal() and folder.parent == work.checkpoints and work.config.exists()):
        return None
    if int(folder.name) not in (steps := work.saved_steps()):
        raise InputError(f"{folder}: there is no such checkpoint; the run has {', '.join(map(str, steps)) or 'none'}")
    return StoredCheckpoint(work, int(folder.name))


def load_model(folder: Path, model: ModelMaker | None = None) -> Trained:
    """A model folder; one checkpoint; or a work folder's finished model, or else its best or latest checkpoint."""
    if checkpoint := checkpoint_of(folder):
        return load_checkpoints(checkpoint.work, [checkpoint.step], model)
    if not (folder / CONFIG).exists():
        problem = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder}: is not a model folder or a work folder ({problem})")
    if "model_type" in files.read_json(folder / CONFIG):
        raise InputError(f"{folder}: is in transformers' format; convert it with `t2t-jax import`")
    if is_model_folder(folder):
        return read_model(folder, model)
    work = WorkFolder(folder)
    has_model = (work.model / CONFIG).exists()  # without results, it is from before the run was extended
    if not (has_model and work.results.exists()) and (best := _best_checkpoint(work)) is not None:
        return load_checkpoints(work, [best], model)
    return read_model(work.model, model) if has_model else load_average(work, 1, model)


def _best_checkpoint(work: WorkFolder) -> int | None:
    """By the log, which unlike a checkpoint has the figures of the latest step. None unless the run selects."""
    train = work.stored_config().train
    if train.select == "last":
        return None
    saved_steps = work.saved_steps()
    return next((step for step in rank(work.validations(), train) if step in saved_steps), None)


def merit(figures: Mapping[str, Any], config: TrainConfig) -> float:
    """The figure that `train.select` names, signed so that more is better."""
    value = figures.get(config.select)
    if value is None or math.isnan(value):
        return -math.inf
    return -value if config.select == "valid_loss" else value


def is_candidate(step: int, config: TrainConfig) -> bool:
    """A model of the phase in both directions is never the final one. The one that the run starts from may be."""
    return step == 0 or step > config.both_directions_steps


def rank(figures: Mapping[int, Mapping[str, Any]], config: TrainConfig) -> list[int]:
    """The validated steps, best first, and of equals the earlier: a tie is no progress."""
    steps = (step for step in figures if is_candidate(step, config))
    return sorted(steps, key=lambda step: (-merit(figures[step], config), step))


def load_average(work: WorkFolder, last: int, model: ModelMaker | None = None) -> Trained:
    """The mean of a work folder's last checkpoints (paper, section 6.1), or of all if it has fewer."""
    if last < 1:
        raise InputError(f"the number of checkpoints to average must be at least 1, not {last}")
    config = work.stored_config()
    if not (steps := last_regular(work.saved_steps(), config.train, last)):
        raise InputError(f"{work.checkpoints}: holds no checkpoint")
    return load_checkpoints(work, steps, model)


def load_checkpoints(work: WorkFolder, steps: Sequence[int], model: ModelMaker | None = None) -> Trained:
    """The mean of the checkpoints of these steps."""
    from t2t_jax.store.checkpoints import mean_params  # Orbax is slow to load

    log.info(
        "the weights are %s %s", "the mean of steps" if len(steps) > 1 else "from step", ", ".join(map(str, steps))
    )
    config, vocabulary = work.stored_config(), load_vocabulary(work.data, work.stored_tokens())
    shapes = param_shapes(build_model(config.model, len(vocabulary), model))
    return Trained(config, vocabulary, mean_params(work.checkpoints, steps, shapes))


def last_regular(steps: Sequence[int], config: TrainConfig, count: int) -> list[int]:
    """The last `count` of sorted `steps`, less the start and earlier saves on a signal, which are no part of a mean."""
    regular = [step for step in steps if (step > 0 and step % config.checkpoint_every == 0) or step == steps[-1]]
    return regular[-count:]
