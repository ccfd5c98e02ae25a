"""Opens whatever a user may give as a MODEL."""

import logging
from collections.abc import Sequence
from pathlib import Path

from t2t_jax import files
from t2t_jax.data.stored_vocab import load_vocabulary
from t2t_jax.errors import InputError
from t2t_jax.model.transformer import Transformer, param_shapes
from t2t_jax.storage.model_folder import CONFIG, Trained, is_model_folder, read_model
from t2t_jax.storage.retention import last_regular
from t2t_jax.storage.work_folder import WorkFolder

log = logging.getLogger(__name__)


def load_model(folder: Path) -> Trained:
    """A model folder; or a work folder's finished model, or else its latest checkpoint."""
    if not (folder / CONFIG).exists():
        problem = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder}: is not a model folder or a work folder ({problem})")
    if "model_type" in files.read_json(folder / CONFIG):
        raise InputError(f"{folder}: is in transformers' format; convert it with `t2t-jax import`")
    if is_model_folder(folder):
        return read_model(folder)
    work = WorkFolder(folder)
    return read_model(work.model) if (work.model / CONFIG).exists() else load_average(work, 1)


def load_average(work: WorkFolder, last: int) -> Trained:
    """The mean of a work folder's last checkpoints (paper, section 6.1), or of all if it has fewer."""
    if last < 1:
        raise InputError(f"the number of checkpoints to average must be at least 1, not {last}")
    config = work.stored_config()
    if not (steps := last_regular(work.saved_steps(), config.train, last)):
        raise InputError(f"{work.checkpoints}: holds no checkpoint")
    return load_checkpoints(work, steps)


def load_checkpoints(work: WorkFolder, steps: Sequence[int]) -> Trained:
    """The mean of the checkpoints of these steps."""
    from t2t_jax.storage.checkpoints import mean_params  # Orbax is slow to load

    log.info("weights: %s %s", "the mean of steps" if len(steps) > 1 else "step", ", ".join(map(str, steps)))
    config, vocabulary = work.stored_config(), load_vocabulary(work.data, work.stored_tokens())
    shapes = param_shapes(Transformer(config.model, len(vocabulary)))
    return Trained(config, vocabulary, mean_params(work.checkpoints, steps, shapes))
