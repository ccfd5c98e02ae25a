"""The training loop."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import datetime
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from t2t_jax import parallel
from t2t_jax.batch import Batch
from t2t_jax.config import Config
from t2t_jax.data.packing import Cursor, batches
from t2t_jax.data.prepared import Prepared
from t2t_jax.errors import InputError
from t2t_jax.inference.translator import Translator
from t2t_jax.model.transformer import Params
from t2t_jax.progress import progress_bar
from t2t_jax.storage.checkpoints import Checkpoints
from t2t_jax.storage.work_folder import WorkFolder
from t2t_jax.training.layout import choose_layout
from t2t_jax.training.loss import LossSums
from t2t_jax.training.metrics import Metrics
from t2t_jax.training.optimizer import make_schedule
from t2t_jax.training.signals import Interrupted, Signals
from t2t_jax.training.step import TrainState, build_training
from t2t_jax.training.validation import validate

log = logging.getLogger(__name__)
PREFETCH = 32  # enough batches to cover the packing of a window
HOSTS_AGREE_EVERY = 10  # steps between asking the other hosts for signals, which stalls the devices


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds beside its arrays."""

    step: int = 0
    cursor: Cursor = dataclasses.field(default_factory=Cursor)
    target_tokens: int = 0
    seconds: float = 0.0
    skipped: int = 0
    skipped_in_a_row: int = 0
    unlogged: list[float] = dataclasses.field(default_factory=lambda: [0.0] * 4)  # LossSums, then seconds


class Trainer:
    """Takes a work folder from its last checkpoint, or from the start, to `train.steps`."""

    def __init__(
        self, config: Config, work: WorkFolder, data: Prepared, signals: Signals, params: Params | None
    ) -> None:
        self.config, self.work, self.data, self.signals = config, work, data, signals
        self.mesh = parallel.make_mesh(jax.devices())
        memory = min(parallel.gather((jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)))
        self.layout = choose_layout(config, len(data.vocabulary), self.mesh.size, memory)
        training = build_training(config, len(data.vocabulary), self.mesh, self.layout.micro_batches)
        self.update, self.schedule = training.step, make_schedule(config)
        self.checkpoints = Checkpoints(work.checkpoints, config.train)
        if self.checkpoints.latest is None:
            self.state, self.progress = training.start(params), Progress()
        else:
            params, rest, saved = self.checkpoints.restore(training.shapes.params, training.shapes[1:])
            self.state = TrainState(params, *rest)
            self.progress = Progress(cursor=Cursor(*saved.pop("cursor")), **saved)
            log.info("resuming from step %d", self.progress.step)
        self.metrics = Metrics(work, self.progress.step)

    def run(self) -> Progress:
        train = self.config.train
        log.info(
            f"{sum(x.size for x in jax.tree.leaves(self.state.params)):,} parameters; an update is "
            f"{self.config.rows_per_update} rows, {self.layout.micro_batches} × {self.layout.micro_rows} a device"
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self.checkpoints.close)
            stack.callback(self.metrics.close)
            stream = stack.enter_context(contextlib.closing(self._batches()))
            show = stack.enter_context(progress_bar("training", train.steps, self.progress.step))
            try:
                while True:
                    if self._due(train.eval_every, self.progress.step):
                        self._validate()
                    if self.progress.step == train.steps:
                        return self.progress
                    self._advance(stream, show)
                    if self._due(train.checkpoint_every, self.progress.step):
                        self._save()
            except Interrupted:
                self._save()
                raise

    def _due(self, every: int, step: int) -> bool:
        return step > 0 and (step % every == 0 or step == self.config.train.steps)

    def _advance(self, stream: Iterator[tuple[Batch, Cursor]], show: Callable[..., None]) -> None:
        """Runs to the next checkpoint or validation. Results are read a step late, so devices never wait."""
        train, pending = self.config.train, collections.deque[tuple[LossSums, Cursor]]()
        self._clock = time.monotonic()
        for step in range(self.progress.step + 1, train.steps + 1):
            batch, cursor = next(stream)
            self.state, sums = self.update(self.state, batch)
            pending.append((sums, cursor))
            pause = self._due(train.eval_every, step) or self._due(train.checkpoint_every, step)
            ask = self.signals.received if jax.process_count() == 1 else step % HOSTS_AGREE_EVERY == 0
            while len(pending) > (0 if pause or ask else 1):
                self._record(*pending.popleft(), show)
            if ask:
                self.signals.check()
            if pause:
                return

    def _record(self, sums: LossSums, cursor: Cursor, show: Callable[..., None]) -> None:
        progress, train = self.progress, self.config.train
        values = [float(x) for x in jax.device_get(sums)]
        seconds, self._clock = time.monotonic() - self._clock, time.monotonic()
        progress.step, progress.cursor, progress.seconds = (progress.step + 1, cursor, progress.seconds + seconds)
        if math.isfinite(values[0]):
            progress.skipped_in_a_row = 0
            progress.target_tokens += int(values[2])
            progress.unlogged = [a + b for a, b in zip(progress.unlogged, [*values, seconds], strict=True)]
        else:
            progress.skipped, progress.skipped_in_a_row = progress.skipped + 1, progress.skipped_in_a_row + 1
            log.warning("step %d is not finite and is skipped", progress.step)
            if progress.skipped_in_a_row >= train.max_skipped:
                raise InputError(
                    f"training has diverged: {progress.skipped_in_a_row} updates in a row were not finite; lower "
                    "train.learning_rate or raise train.warmup_steps, and the run goes on from its last checkpoint"
                )
        loss, nll, tokens, seconds = progress.unlogged
        loss, nll, speed = (loss / tokens, nll / tokens, tokens / seconds) if tokens else (math.nan,) * 3
        show(progress.step, status := f"loss {loss:.3f}, {speed:,.0f} tokens/s")
        if self._due(train.log_every, progress.step):
            rate = float(self.schedule(progress.step - progress.skipped - 1))
            figures = {"loss": loss, "nll": nll, "learning_rate": rate, "tokens_per_second": speed}
            counts = {"target_tokens": progress.target_tokens, "epoch": cursor.epoch, "skipped": progress.skipped}
            self.metrics.write(progress.step, figures | counts)
            progress.unlogged = [0.0] * 4
            self.checkpoints.check()
            if not sys.stderr.isatty():
                left = datetime.timedelta(seconds=round(seconds * (train.steps - progress.step) / train.log_every))
                log.info("step %d/%d: %s, %s left", progress.step, train.steps, status, left)

    def _batches(self) -> Any:
        """This host's rows, built and sent to its devices while they work."""
        config, rows = self.config, self.layout.device_rows
        places = [i for i, device in enumerate(self.mesh.devices) if device.process_index == jax.process_index()]
        own = range(places[0] * rows, (places[-1] + 1) * rows)
        store, lengths = self.data.open_store(), config.data.row_lengths
        source = batches(store, lengths, config.rows_per_update, config.train.seed, self.progress.cursor, own)
        placed = ((parallel.from_hosts(batch, self.mesh), cursor) for batch, cursor in source)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            queue = collections.deque(pool.submit(next, placed) for _ in range(PREFETCH))
            while True:
                queue.append(pool.submit(next, placed))
                yield queue.popleft().result()

    def _save(self) -> None:
        if self.progress.step not in (0, self.checkpoints.latest):
            self.metrics.upload()
            self.checkpoints.save(
                self.progress.step, self.state.params, self.state[1:], dataclasses.asdict(self.progress)
            )

    def _validate(self) -> None:
        if examples := self.data.examples("valid"):
            log.info("step %d: validating", self.progress.step)
            translator = Translator(self.config, self.data.vocabulary, parallel.to_host(self.state.params))
            figures = validate(translator, examples, self.signals)
            self.metrics.write(self.progress.step, figures)
            shown = (f"{name.replace('_', ' ')} {value:.2f}" for name, value in figures.items() if "lines" not in name)
            log.info("step %d: %s", self.progress.step, ", ".join(shown))
