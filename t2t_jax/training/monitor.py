"""Watches a run: counts, times and profiles its updates, and logs them and its validations. See `_figures`."""

import contextlib
import dataclasses
import datetime
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax.traverse_util import flatten_dict

from t2t_jax.base.progress import progress_bar
from t2t_jax.data.packing import Cursor
from t2t_jax.devices.hardware import peak_memory
from t2t_jax.model.cost import update_flops
from t2t_jax.model.transformer import Params
from t2t_jax.store.metrics import Metrics
from t2t_jax.training.launches import unstack_sums
from t2t_jax.training.layout import Layout, peak_flops
from t2t_jax.training.loss_scale import LossScale
from t2t_jax.training.objective import Sums
from t2t_jax.training.optimizer import make_schedule
from t2t_jax.training.run import Run
from t2t_jax.training.signals import Signals
from t2t_jax.training.step import TrainState
from t2t_jax.training.trainable import Names
from t2t_jax.training.validation import validate_set
from t2t_jax.translate.translator import Translator

log = logging.getLogger(__name__)
FORECAST_AFTER = 20  # updates, after which the run says how long it will take
ACTIVITIES = {"input": "waiting for input", "compile": "compiling", "validation": "validating", "save": "saving"}
Callback = Callable[[dict[str, Any], TrainState], None]


class Launched(NamedTuple):
    """Updates that were sent together, and that the devices may still be working on."""

    sums: Sums
    scale: LossScale | None  # after the last
    cursors: list[Cursor]  # after each


class UpdateOutcome(NamedTuple):
    """The result of one update, copied to the host."""

    sums: Sums
    scale: LossScale | None  # after its launch
    cursor: Cursor
    seconds: float


class Totals(NamedTuple):
    """Sums over some updates."""

    loss: float = 0.0
    nll: float = 0.0
    tokens: float = 0.0
    seconds: float = 0.0
    grad_norm: float = 0.0
    updates_made: int = 0  # those that `grad_norm` is summed over. One that overflowed float16 has no norm

    def plus(self, other: "Totals") -> "Totals":
        return Totals._make(mine + theirs for mine, theirs in zip(self, other, strict=True))

    def means(self) -> dict[str, float]:
        """The loss per token, the gradient's norm per update, and the speed. NaN if every update was skipped."""
        tokens = self.tokens or math.nan
        return {
            "loss": self.loss / tokens,
            "nll": self.nll / tokens,
            "grad_norm": self.grad_norm / (self.updates_made or math.nan),
            "tokens_per_second": tokens / (self.seconds or math.nan),
        }


@dataclasses.dataclass
class Progress:
    """How far a run has come. A checkpoint holds it as JSON under these names, so a new field needs a default."""

    step: int = 0
    cursor: Cursor = dataclasses.field(default_factory=Cursor)
    target_tokens: int = 0
    seconds: float = 0.0  # spent on updates, so without compiling, validating and saving
    wall_seconds: float = 0.0  # with those, summed over every time the run was started or resumed
    skipped: int = 0
    skipped_in_a_row: int = 0  # an overflow of the loss scale is routine, and is not one of these
    unlogged: Totals = dataclasses.field(default_factory=Totals)  # since the last line of the log
    unlogged_terms: dict[str, float] = dataclasses.field(default_factory=dict)  # the objective's own sums, likewise

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Progress":
        progress = cls(**stored)
        progress.cursor, progress.unlogged = Cursor(*progress.cursor), Totals(*progress.unlogged)
        return progress

    def add(self, update: Totals, terms: dict[str, float], cursor: Cursor, overflowed: bool) -> None:
        """Counts one update. It was skipped if it overflowed the loss scale, or if its loss is not finite."""
        self.step += 1
        self.cursor = cursor
        self.seconds += update.seconds
        if math.isfinite(update.loss):
            self.skipped_in_a_row = 0
            self.unlogged = self.unlogged.plus(update)
            self.unlogged_terms = {name: self.unlogged_terms.get(name, 0.0) + term for name, term in terms.items()}
        else:
            self.skipped_in_a_row += 1
        if overflowed or self.skipped_in_a_row:
            self.skipped += 1
        else:
            self.target_tokens += int(update.tokens)


class Stopwatch:
    """Adds up the time spent on each of `ACTIVITIES` since the process began to train."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)

    @contextlib.contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[activity] += time.monotonic() - start

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def shares(self) -> dict[str, float]:
        """Such as {"input_share": 0.01, ...}."""
        elapsed = self.elapsed
        return {f"{activity}_share": seconds / elapsed for activity, seconds in self._seconds.items()}

    def describe(self) -> str:
        shares = self.shares()
        return ", ".join(f"{shares[f'{activity}_share']:.0%} {words}" for activity, words in ACTIVITIES.items())


class Monitor:
    """All that the loop does besides updating and saving. All hosts must make the same calls."""

    def __init__(self, run: Run, progress: Progress, callbacks: Sequence[Callback]) -> None:
        self.progress, self.stopwatch, self.signals = progress, Stopwatch(), Signals()
        self._run, self._train, self._callbacks = run, run.config.train, tuple(callbacks)
        self._first_step = progress.step
        self._earlier_wall_seconds = max(progress.wall_seconds, progress.seconds)
        self._recent_seconds: list[float] = []  # of each update since the last line of the log
        self._clock = time.monotonic()  # when the last update was seen to end
        self._update_flops = update_flops(run.device_config, len(run.data.vocabulary))
        self._peak_flops: float | None = None
        self._profiler = Profiler(run, progress.step)

    @contextlib.contextmanager
    def watching(self, state: TrainState, trained: Names, layout: Layout) -> Iterator[None]:
        """Opens the logs and the progress bar, which the other methods need."""
        config = self._run.device_config
        sizes = {name: x.size for name, x in flatten_dict(state.params, sep="/").items()}
        parameters, changing = sum(sizes.values()), sum(sizes[name] for name in trained)
        share = f", of which {changing:,} are trained" if changing < parameters else ""
        log.info(
            f"{parameters:,} parameters{share}, computing in {config.model.dtype}; an update is "
            f"{config.rows_per_update} row(s) of {config.data.row_lengths[1]} target tokens, which each device takes "
            f"in {layout.micro_batches} micro-batch(es) of {layout.micro_rows} row(s)"
        )
        with (
            contextlib.closing(Metrics(self._run.work, self.progress.step)) as self.metrics,
            contextlib.closing(self._profiler),
            progress_bar("training", self._train.steps, self.progress.step) as self._show,
        ):
            yield
        log.info("time: %s; peak memory %.2f GB", self.stopwatch.describe(), peak_memory() / 1e9)

    def before_update(self, step: int, devices_are_idle: bool) -> None:
        if step == self._first_step + 1:
            with self.stopwatch.measure("compile"):
                self._peak_flops = peak_flops(self._run.device_config.model.dtype)
        self._profiler.before(step)
        if devices_are_idle:  # time spent validating or saving does not count as time spent on an update
            self._clock = time.monotonic()

    def needs_state_after(self, step: int) -> bool:
        """Whether this update must be recorded before the next begins."""
        calls_back = bool(self._callbacks) and self._run.is_due(self._train.log_every, step)
        return calls_back or self._profiler.starts_or_ends_after(step)

    def wait_for(self, launched: Launched) -> list[UpdateOutcome]:
        sums, scale = unstack_sums(launched.sums, len(launched.cursors)), jax.device_get(launched.scale)
        now = time.monotonic()
        seconds, self._clock = (now - self._clock) / len(sums), now
        return [
            UpdateOutcome(each, scale, cursor, seconds) for each, cursor in zip(sums, launched.cursors, strict=True)
        ]

    def record(self, outcome: UpdateOutcome, state: TrainState) -> None:
        """Counts an update, and logs if that is due."""
        progress, (sums, scale, cursor, seconds) = self.progress, outcome
        totals = Totals(float(sums.loss), float(sums.nll), float(sums.tokens), seconds)
        if sums.grad_norm is not None and math.isfinite(sums.grad_norm):
            totals = totals._replace(grad_norm=float(sums.grad_norm), updates_made=1)
        terms = {name: float(term) for name, term in sums.terms.items()}
        progress.add(totals, terms, cursor, overflowed=bool(sums.overflowed))
        progress.wall_seconds = self._earlier_wall_seconds + self.stopwatch.elapsed
        self._recent_seconds.append(seconds)
        self._profiler.after(progress.step)

        if progress.skipped_in_a_row:
            log.warning("step %d is not finite and is skipped", progress.step)
        self._show(progress.step, self._status())
        if progress.step == self._first_step + FORECAST_AFTER:
            log.info("at this speed, training takes at most %s more, without validation", self._time_left())
        if self._run.is_due(self._train.log_every, progress.step):
            self._log(state, scale)

    def validate(self, state: TrainState, model_params: Callable[[Params], Params]) -> dict[str, float]:
        """Logs the figures of each validation set, and returns those of the first, if there is one.

        `model_params` makes an ordinary model's weights, on the host, from the state's.
        """
        run, step, sets = self._run, self.progress.step, self._run.data.sets("valid")
        if not sets:
            return {}
        log.info("step %d: validating", step)
        with self.stopwatch.measure("validation"):
            params = model_params(state.params)
            translator = Translator(run.device_config, run.data.vocabulary, params, run.custom.model)
            by_set = {each.name: validate_set(translator, run.data, each, self.signals) for each in sets}
        first = by_set[sets[0].name]
        named = {f"{key}/{name}": value for name, figures in by_set.items() for key, value in figures.items()}
        self._report(first | named if len(sets) > 1 else first, state)
        for name, figures in by_set.items():
            shown = (f"{key.replace('_', ' ')} {value:.2f}" for key, value in figures.items() if key != "valid_lines")
            log.info("step %d%s: %s", step, f", {name}" if len(sets) > 1 else "", ", ".join(shown))
        return first

    def _log(self, state: TrainState, scale: LossScale | None) -> None:
        self._run.work.check_lock()
        self._report(self._figures(scale), state)
        if not sys.stderr.isatty():
            log.info(
                "step %d/%d: %s, %s left", self.progress.step, self._train.steps, self._status(), self._time_left()
            )
        if self._peak_flops and jax.default_backend() == "cpu":  # it was measured, perhaps on a busy machine
            self._peak_flops = max(self._peak_flops, self._update_flops / self._seconds_per_update())
        self.progress.unlogged, self.progress.unlogged_terms, self._recent_seconds = Totals(), {}, []

    def _figures(self, scale: LossScale | None) -> dict[str, float]:
        """What goes to `metrics.jsonl`, TensorBoard and the callbacks."""
        progress = self.progress
        figures = progress.unlogged.means()
        for name, term in progress.unlogged_terms.items():
            figures[f"objective/{name}"] = term / (progress.unlogged.tokens or math.nan)
        if (mfu := self._mfu()) is not None:
            figures["mfu"] = mfu
        if self._run.custom.optimizer is None:
            figures["learning_rate"] = float(make_schedule(self._run.config)(progress.step - progress.skipped - 1))
        if scale:
            figures["loss_scale"] = float(scale.value)
        return {
            **figures,
            "target_tokens": progress.target_tokens,
            "wall_seconds": progress.wall_seconds,
            "epoch": progress.cursor.epoch,
            "skipped": progress.skipped,
            "peak_memory_bytes": peak_memory(),
            **self.stopwatch.shares(),
        }

    def _report(self, figures: dict[str, float], state: TrainState) -> None:
        self.metrics.write(self.progress.step, figures)
        for callback in self._callbacks:
            callback({"step": self.progress.step, **figures}, state)

    def _status(self) -> str:
        means = self.progress.unlogged.means()
        status = "loss {loss:.3f}, grad norm {grad_norm:.2f}, {tokens_per_second:,.0f} tokens/s".format(**means)
        return status if (mfu := self._mfu()) is None else f"{status}, MFU {mfu:.0%}"

    def _mfu(self) -> float | None:
        return (
            min(1.0, self._update_flops / self._seconds_per_update() / self._peak_flops) if self._peak_flops else None
        )

    def _seconds_per_update(self) -> float:
        return sum(self._recent_seconds) / len(self._recent_seconds)

    def _time_left(self) -> datetime.timedelta:
        return datetime.timedelta(seconds=round(self._seconds_per_update() * (self._train.steps - self.progress.step)))


class Profiler:
    """A JAX trace of some updates on host 0. The devices must be idle where it starts and ends."""

    def __init__(self, run: Run, steps_done: int) -> None:
        self._work, self._tracing = run.work, False
        self._steps = range(run.profile[0], run.profile[1] + 1) if run.profile else range(0)
        if self._steps and steps_done >= self._steps[-1]:
            log.warning("`profile`: the run is already at step %d, so nothing is traced", steps_done)

    def starts_or_ends_after(self, step: int) -> bool:
        return (step in self._steps) != (step + 1 in self._steps)

    def before(self, step: int) -> None:
        if step in self._steps and not self._tracing and jax.process_index() == 0:
            jax.profiler.start_trace(self._work.local_copy(self._work.profile), create_perfetto_trace=True)
            self._tracing = True

    def after(self, step: int) -> None:
        if step + 1 not in self._steps:
            self.close()

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            self._work.upload(self._work.profile)
            log.info("the profile is in %s", self._work.profile)
