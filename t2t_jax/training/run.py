"""A `Run`: all that the result of training depends on. `new_run` and `resumed_run` each make a whole one."""

import dataclasses

from t2t_jax.config import Config
from t2t_jax.data.prepared import Prepared
from t2t_jax.store.model_folder import Trained
from t2t_jax.store.work_folder import RunRecord, WorkFolder
from t2t_jax.training.changes import alters_figures
from t2t_jax.training.step import Custom


@dataclasses.dataclass(frozen=True)
class Run:
    """Its settings are final and checked, and its data is in place."""

    work: WorkFolder
    record: RunRecord  # what the work folder is to store
    device_config: Config  # `config` with the number type and the kernels chosen for the devices at hand
    data: Prepared
    custom: Custom
    profile: tuple[int, int] | None  # the first and last step to trace
    initial: Trained | None = None  # the model that a new run is initialised from; `record.start` has its path
    new_weights: frozenset[str] = frozenset()  # those that the initial model lacks, in whole or in part
    first_step: int = 0  # the step of the checkpoint that it resumes from
    has_finished: bool = False  # whether it has ended before, early or not, and the command does not extend it

    @property
    def config(self) -> Config:
        """As it is stored, so that the run can resume on other devices."""
        return self.record.config

    def is_due(self, every: int, step: int) -> bool:
        """Whether a task that runs `every` so many steps, and after the last step, is due after this one."""
        return step > 0 and (step % every == 0 or step == self.config.train.steps)

    def has_changed(self, figure: str) -> bool:
        """Whether a change since the latest checkpoint gives this validation figure another meaning."""
        return any(alters_figures(change, figure) for change in self.record.changes if change.step == self.first_step)

    @property
    def is_scored_anew(self) -> bool:
        """Whether a change since the latest checkpoint gives the figure that selects the model another meaning."""
        return self.has_changed(self.config.train.select)
