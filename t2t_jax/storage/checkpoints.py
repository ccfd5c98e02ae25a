"""Orbax checkpoints: `checkpoints/STEP/` holds `params`, `optimizer` and `progress`."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from t2t_jax import files, parallel
from t2t_jax.config import TrainConfig
from t2t_jax.errors import InputError
from t2t_jax.model.transformer import Params

log = logging.getLogger(__name__)


def _absolute(folder: Path) -> str:
    return str(folder if files.is_remote(folder) else folder.resolve())


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """Orbax and TensorStore raise many kinds of error, with pages of detail."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, ExceptionGroup) as error:
        raise InputError(f"{what}: {str(error).strip().splitlines()[0][:300]}") from error


def saved_steps(folder: Path) -> list[int]:
    """The checkpoints that were written to the end."""
    if not folder.exists():
        return []
    return sorted(found.step for found in ocp.step.standard_name_format().find_all(_absolute(folder)))


def _last_regular(steps: Sequence[int], config: TrainConfig, count: int) -> list[int]:
    """Leaves out saves made on a signal, so that an interruption never changes the final average."""
    return [step for step in steps if step % config.checkpoint_every == 0 or step == steps[-1]][-count:]


def steps_to_average(folder: Path, config: TrainConfig, last: int) -> list[int]:
    if last < 1:
        raise InputError(f"the number of checkpoints to average must be at least 1, not {last}")
    steps = _last_regular(saved_steps(folder), config, last)
    if not steps:
        raise InputError(f"{folder}: holds no checkpoint")
    log.info("weights: %s %s", "the mean of steps" if steps[1:] else "step", ", ".join(map(str, steps)))
    return steps


def mean_params(folder: Path, steps: Sequence[int], shapes: Params) -> Params:
    """Reads one checkpoint at a time. With several hosts, all must call it."""
    mesh = parallel.make_mesh(jax.devices())
    target = parallel.with_shardings(shapes, parallel.state_shardings(shapes, mesh, shard=False))
    total = jax.tree.map(lambda x: np.zeros(x.shape, np.float64), shapes)
    with ocp.StandardCheckpointer() as reader:
        for step in steps:
            with _explained(f"{folder / str(step)}: cannot be read"):
                params = reader.restore(f"{_absolute(folder)}/{step}/params", target)
            total = jax.tree.map(np.add, total, parallel.to_host(params))
    return jax.tree.map(lambda x: (x / len(steps)).astype(np.float32), total)


@dataclasses.dataclass
class _KeepRegular:
    config: TrainConfig

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = sorted(checkpoint.step for checkpoint in checkpoints)
        spare = bool(steps) and steps[-1] % self.config.checkpoint_every != 0 and steps[-1] != self.config.steps
        kept = _last_regular(steps, self.config, self.config.keep_checkpoints + spare)
        others = [step for step in reversed(steps) if step not in kept]  # as of an earlier checkpoint_every
        kept += others[: max(0, self.config.keep_checkpoints - len(kept))]
        return [checkpoint.step in kept for checkpoint in checkpoints]


class Checkpoints:
    """Saves in the background. A save that fails raises from the next call."""

    def __init__(self, folder: Path, config: TrainConfig) -> None:
        self.folder = folder
        options = ocp.CheckpointManagerOptions(preservation_policy=_KeepRegular(config), cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(_absolute(folder), options=options)

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, params: Params, optimizer: Any, progress: dict[str, Any]) -> None:
        items = {"params": ocp.args.StandardSave(params), "optimizer": ocp.args.StandardSave(optimizer)}
        with self._saving():
            self._manager.save(step, args=ocp.args.Composite(**items, progress=ocp.args.JsonSave(progress)), force=True)

    def restore(self, params: Params, optimizer: Any) -> tuple[Params, Any, dict[str, Any]]:
        """The latest checkpoint, in the shapes and shardings that the arguments have."""
        items = {"params": ocp.args.StandardRestore(params), "optimizer": ocp.args.StandardRestore(optimizer)}
        with _explained(f"{self.folder / str(self.latest)}: is damaged; remove it to resume from an earlier one"):
            saved = self._manager.restore(
                self.latest, args=ocp.args.Composite(**items, progress=ocp.args.JsonRestore())
            )
        return saved["params"], saved["optimizer"], saved["progress"]

    def check(self) -> None:
        with self._saving():
            self._manager.check_for_errors()

    def close(self) -> None:
        """Waits for the last save."""
        with self._saving():
            self._manager.close()

    def _saving(self) -> contextlib.AbstractContextManager[None]:
        return _explained(f"{self.folder}: a checkpoint could not be saved")
