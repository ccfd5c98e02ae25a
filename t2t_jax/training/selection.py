"""Which checkpoints are kept, when the run stops, and which weights become its model."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from t2t_jax.config import TrainConfig
from t2t_jax.devices import parallel
from t2t_jax.model.transformer import Params
from t2t_jax.store.loading import is_candidate, last_regular, load_checkpoints, merit, rank
from t2t_jax.store.model_folder import CONFIG, read_model
from t2t_jax.training.run import Run
from t2t_jax.training.signals import Signals
from t2t_jax.training.validation import validate_set
from t2t_jax.translate.translator import Translator

log = logging.getLogger(__name__)


class Selection:
    """The scores on the first validation set, by step. A checkpoint stores those of the steps before its own."""

    def __init__(self, config: TrainConfig, validation_set: str, stored: dict[str, Any] | None = None) -> None:
        """`validation_set` is a fingerprint: figures that were stored for another set cannot be compared."""
        self._config, self._validation_set = config, validation_set
        self.figures = {int(step): figures for step, figures in stored["figures"].items()} if stored else {}
        self.is_outdated = False
        if stored and stored["validation_set"] != validation_set:
            self.forget_figures()

    @property
    def is_on(self) -> bool:
        return self._config.select != "last"

    def to_json(self) -> dict[str, Any]:
        return {"validation_set": self._validation_set, "figures": {str(step): x for step, x in self.figures.items()}}

    def add(self, step: int, figures: dict[str, float]) -> None:
        if figures:
            self.figures[step] = figures

    def forget_figures(self) -> None:
        """The steps still count against `train.patience`."""
        self.figures, self.is_outdated = {step: {} for step in self.figures}, True

    def merit(self, figures: dict[str, float]) -> float:
        return merit(figures, self._config)

    def best_steps(self, saved_steps: Collection[int]) -> list[int]:
        """Up to `train.average_last` of those that have a checkpoint, in the order of the steps."""
        steps = [step for step in self._ranking() if step in saved_steps and self.figures[step]]
        return sorted(steps[: self._config.average_last])

    def steps_to_keep(self, steps: Sequence[int]) -> set[int]:
        """Of sorted `steps`: the last `train.keep_checkpoints` regular ones, the newest, and the best."""
        if not steps:
            return set()
        config = self._config
        newest_is_extra = steps[-1] % config.checkpoint_every != 0 and steps[-1] != config.steps
        kept = set(last_regular(steps, config, config.keep_checkpoints + newest_is_extra))
        # If `checkpoint_every` has changed, earlier checkpoints are off the new interval, but still count as kept.
        others = [step for step in reversed(steps) if step not in kept]
        return {*kept, *others[: max(0, config.keep_checkpoints - len(kept))], *self.best_steps(steps)}

    def is_out_of_patience(self) -> bool:
        """Whether the run should stop, which it then says in the log."""
        patience = self._config.patience
        if patience is None or not (ranking := self._ranking()) or not self.figures[ranking[0]]:
            return False
        if sum(step > ranking[0] for step in ranking) < patience:
            return False
        log.info(
            "step %d: stopping, after %d validations without a better %s", max(ranking), patience, self._config.select
        )
        return True

    def _ranking(self) -> list[int]:
        return rank(self.figures, self._config) if self.is_on else []


def resume_selection(run: Run, stored: dict[str, Any] | None, signals: Signals) -> Selection:
    """Scores the kept checkpoints again if their figures no longer hold, so that none is deleted unseen.

    All hosts must call it.
    """
    selection, work = Selection(run.config.train, run.data.report["valid"]["fingerprint"], stored), run.work
    if run.is_scored_anew:
        selection.forget_figures()
    if not (selection.is_on and run.data.sets("valid")):
        return selection
    validated = {*selection.figures, *parallel.on_first_host(lambda: list(work.validations()))}
    if run.first_step in validated and run.first_step > 0:
        selection.figures[run.first_step] = {}  # for the loop to fill in
    saved_steps = parallel.on_first_host(work.saved_steps)
    if steps := [step for step in saved_steps if selection.figures.get(step) == {} and step != run.first_step]:
        log.info("the validation has changed, so the kept checkpoints are scored again")
    for step in steps:
        selection.add(step, validate_weights(run, load_checkpoints(work, [step], run.custom.model).params, signals))
    if selection.is_outdated or steps:
        parallel.on_first_host(lambda: work.replace_validations({k: x for k, x in selection.figures.items() if x}))
    return selection


class FinalModel(NamedTuple):
    params: Params
    steps: list[int] | None  # whose checkpoints it is the mean of; None if it is the model of an earlier finish


def choose_final_model(run: Run, selection: Selection, signals: Signals) -> FinalModel:
    """The mean of the last checkpoints, or the best model that the run has seen. All hosts must call it."""
    work, train, model = run.work, run.config.train, run.custom.model
    saved_steps = [step for step in parallel.on_first_host(work.saved_steps) if is_candidate(step, train)]
    best_steps = selection.best_steps(saved_steps)
    steps = best_steps or last_regular(saved_steps, train, train.average_last)
    chosen = FinalModel(load_checkpoints(work, steps, model).params, steps)
    if not best_steps:
        return chosen

    best = max(best_steps, key=lambda step: selection.merit(selection.figures[step]))
    to_beat = selection.merit(selection.figures[best])
    if len(steps) > 1:
        if (of_mean := selection.merit(validate_weights(run, chosen.params, signals))) >= to_beat:
            to_beat = of_mean
        else:
            log.info("step %d alone has a better %s than that mean", best, train.select)
            chosen = FinalModel(load_checkpoints(work, [best], model).params, [best])
    if parallel.on_first_host((work.model / CONFIG).exists):
        earlier = read_model(work.model, model).params
        is_another = not all(jax.tree.leaves(jax.tree.map(np.array_equal, earlier, chosen.params)))
        if is_another and selection.merit(validate_weights(run, earlier, signals)) > to_beat:
            log.info("the model from before the run was extended has the better %s, and is kept", train.select)
            return FinalModel(earlier, None)
    if chosen.steps == [0]:
        log.warning("training did not improve %s, so the model is the one that the run started from", train.select)
    else:
        log.info("the model was chosen by %s", train.select)
    return chosen


def validate_final_model(
    run: Run, selection: Selection, final: FinalModel, signals: Signals, chosen: Mapping[str, float]
) -> dict[str, float] | None:
    """Its figures with the settings that were chosen for it, if there is a validation set. All hosts must call it."""
    if not run.data.sets("valid"):
        return None
    match final.steps:
        case [step] if not chosen and step > run.first_step and step in selection.figures:
            return selection.figures[step]  # the loop has just validated these weights, with this config
    return validate_weights(run, final.params, signals, chosen)


def validate_weights(
    run: Run,
    params: Params,
    signals: Signals,
    changes: Mapping[str, float] | None = None,
    most_lines: int | None = None,
) -> dict[str, float]:
    """The scores of these weights on the first validation set, by which checkpoints are selected."""
    translator = Translator(run.device_config.replace(changes or {}), run.data.vocabulary, params, run.custom.model)
    return validate_set(translator, run.data, run.data.sets("valid")[0], signals, most_lines)
