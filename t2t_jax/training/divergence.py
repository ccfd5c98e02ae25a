"""Tells a run that has diverged from one that has had a bad batch, and ends it."""

import math
from typing import Any, NoReturn

from t2t_jax.base.errors import Diverged
from t2t_jax.store.checkpoints import Checkpoints
from t2t_jax.training.monitor import Progress
from t2t_jax.training.run import Run

# A run has diverged if its loss is this many times that of uniform guessing, or of the first update if that is more.
# An untrained model's can be twice the uniform one, since tied embeddings make it predict its own input.
TRAINING_FACTOR = 2
VALIDATION_FACTOR = 10  # higher, because an overfitted model also has a high validation loss


class Divergence:
    """Its checks raise `Diverged`. They depend on nothing that differs between hosts."""

    def __init__(self, run: Run, progress: Progress, checkpoints: Checkpoints, stored: dict[str, Any] | None) -> None:
        self._train, self._progress, self._checkpoints = run.config.train, progress, checkpoints
        self._first_step = progress.step
        self._uniform_loss = math.log(len(run.data.vocabulary))
        self._untrained_loss: float = stored["untrained_loss"] if stored else self._uniform_loss
        self._ruined_step: int | None = None  # since which the weights have given nothing but bad losses

    def to_json(self) -> dict[str, Any]:
        return {"untrained_loss": self._untrained_loss}

    @property
    def is_suspected(self) -> bool:
        """Whether the weights are not to be saved or validated. A last update that was only skipped does no harm."""
        was_skipped = self._progress.skipped_in_a_row > 0 and self._progress.step < self._train.steps
        return was_skipped or self._ruined_step is not None

    def check_update(self, loss: float) -> None:
        """Takes the unsmoothed loss per token of the update just recorded, which is that of the weights before it."""
        step, skipped = self._progress.step, self._progress.skipped_in_a_row
        if step == 1 and math.isfinite(loss):
            self._untrained_loss = max(self._uniform_loss, loss)
        if loss <= TRAINING_FACTOR * self._untrained_loss:
            self._ruined_step = None
        elif self._ruined_step is None:
            self._ruined_step = step - 1
        bad_updates = 0 if self._ruined_step is None else step - self._ruined_step
        if max(skipped, bad_updates) >= self._train.max_skipped or (bad_updates and step == self._train.steps):
            self._fail(f"{skipped} updates in a row were not finite" if skipped else self._describe("the loss", loss))

    def check_validation(self, figures: dict[str, float]) -> None:
        """Only validation can show that the very last update has ruined the weights."""
        loss, step = figures.get("valid_loss", 0.0), self._progress.step
        if step > 0 and not loss <= VALIDATION_FACTOR * self._untrained_loss:
            self._ruined_step = step
            self._fail(self._describe("the validation loss", loss))

    def _describe(self, name: str, loss: float) -> str:
        return f"{name} is {loss:,.1f} at step {self._progress.step}, where guessing gives {self._uniform_loss:.1f}"

    def _fail(self, symptom: str) -> NoReturn:
        checkpoints = self._checkpoints
        if self._ruined_step and checkpoints.latest == self._ruined_step != self._first_step:
            checkpoints.remove_latest()
        advice = "lower train.learning_rate or raise train.warmup_steps"
        latest = checkpoints.folder / str(checkpoints.latest)
        if not checkpoints.latest:
            way_on = f"there is no good checkpoint, so {advice}, and the run begins again"
        elif checkpoints.latest_has_only_weights:
            way_on = f"{advice}, and start a new run with `init_from` {latest}, which has no optimizer state to resume"
        elif checkpoints.latest == self._ruined_step:  # an earlier command saved it, so this one does not delete it
            way_on = f"{latest} has these weights already, so move it out of the work folder, and {advice}"
        else:
            way_on = (
                f"{advice}, and the run goes on from its last good checkpoint, step {checkpoints.latest} ({latest})"
            )
        raise Diverged(f"training has diverged: {symptom}; {way_on}")
