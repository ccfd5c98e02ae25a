"""The training loop: update, save, validate, and stop."""

import collections
import dataclasses

import jax

from t2t_jax.base import files
from t2t_jax.data.prepared import Prepared
from t2t_jax.data.store import TokenStore
from t2t_jax.devices import parallel
from t2t_jax.store.checkpoints import FROZEN, Checkpoint, Checkpoints, read_subset
from t2t_jax.training.batches import device_batches
from t2t_jax.training.divergence import Divergence
from t2t_jax.training.frozen import first_state, trained_in
from t2t_jax.training.launches import compile_update, launches_ahead
from t2t_jax.training.layout import layout_for_devices
from t2t_jax.training.loss_scale import first_scale
from t2t_jax.training.monitor import Launched, Monitor
from t2t_jax.training.run import Run
from t2t_jax.training.selection import Selection, resume_selection
from t2t_jax.training.signals import Interrupted
from t2t_jax.training.trainable import select
from t2t_jax.training.update import build_training


def fit(run: Run, monitor: Monitor, store: TokenStore, checkpoint: Checkpoint | None) -> Selection:
    """Trains from `checkpoint`, or from the start, to the end. A signal saves a checkpoint and raises `Interrupted`."""
    config, train, vocab_size = run.device_config, run.config.train, len(run.data.vocabulary)
    mesh, layout = parallel.make_mesh(jax.devices()), layout_for_devices(config, vocab_size)
    trained = trained_in(run, checkpoint)
    training = build_training(config, vocab_size, mesh, layout.micro_batches, run.custom, trained)
    with monitor.stopwatch.measure("compile"):
        state, frozen = first_state(run, training, trained, checkpoint)
    scale = first_scale(config.model, checkpoint.loss_scale if checkpoint else None)
    selection = resume_selection(run, checkpoint.selection if checkpoint else None, monitor.signals)
    checkpoints = Checkpoints(run.work.checkpoints)
    divergence = Divergence(run, monitor.progress, checkpoints, checkpoint.divergence if checkpoint else None)
    feed = device_batches(store, run.data, config, monitor.progress.cursor, mesh, layout)
    step, update, in_flight = monitor.progress.step, None, collections.deque[Launched]()

    def save() -> None:
        if step == checkpoints.latest or divergence.is_suspected:  # bad weights must not replace a good checkpoint
            return
        with monitor.stopwatch.measure("save"):
            run.work.check_lock()
            monitor.metrics.upload()
            params, subset = frozen.to_save(state.params)
            items = Checkpoint(
                params=params,
                subset=subset,
                optimizer=(state.optimizer, state.step, state.skipped),
                progress=dataclasses.asdict(monitor.progress),
                selection=selection.to_json(),
                loss_scale=scale.to_json() if scale else None,
                divergence=divergence.to_json(),
            )
            checkpoints.save(step, items)

    def ends_a_launch(step: int) -> bool:
        """Whether something may have to happen between this update and the next."""
        is_due = any(run.is_due(every, step) for every in (train.log_every, train.eval_every, train.checkpoint_every))
        ends_phase = step == train.both_directions_steps
        return is_due or ends_phase or monitor.signals.are_due(step) or monitor.needs_state_after(step)

    with checkpoints.writing(keep=selection.steps_to_keep), monitor.watching(state, trained, layout), feed as send:
        try:
            # A step is saved before it is validated, so a run that resumes at that step validates it again.
            validates = run.is_due(train.eval_every, step) or step in selection.figures
            if step == 0 and run.initial:
                validates = True
                if selection.is_on and run.data.sets("valid"):
                    save()
            while True:
                if validates and not divergence.is_suspected:
                    selection.add(step, figures := monitor.validate(state, frozen.model_params))
                    divergence.check_validation(figures)
                if step == train.steps or run.has_finished or selection.is_out_of_patience():
                    return selection

                if update is None:
                    with monitor.stopwatch.measure("compile"):
                        update = compile_update(training, config, mesh, layout)
                most = layout.updates_a_launch
                count = next((count for count in range(1, most) if ends_a_launch(step + count)), most)
                monitor.before_update(step + 1, devices_are_idle=not in_flight)
                with monitor.stopwatch.measure("input"):
                    batches, cursors = send(count)
                if train.both_directions_steps and step == train.both_directions_steps:
                    state = training.refresh(state)
                step += count
                with jax.profiler.StepTraceAnnotation("update", step_num=step):
                    state, sums, scale = update(state, batches, scale)
                in_flight.append(Launched(sums, scale, cursors))

                validates = run.is_due(train.eval_every, step)
                saves = run.is_due(train.checkpoint_every, step) or (validates and selection.is_on)
                checks_signals = monitor.signals.are_due(step)
                is_needed = validates or saves or checks_signals or monitor.needs_state_after(step)
                while len(in_flight) > (0 if is_needed else launches_ahead(mesh.devices[0].platform)):
                    for outcome in monitor.wait_for(in_flight.popleft()):
                        monitor.record(outcome, state)
                        divergence.check_update(float(outcome.sums.nll) / max(1.0, float(outcome.sums.tokens)))
                    if run.is_due(train.log_every, monitor.progress.step):
                        checkpoints.raise_failed_save()
                if checks_signals:
                    monitor.signals.check()
                if saves:
                    save()
        except Interrupted:
            if step > 0:
                save()
            raise


def restore(run: Run) -> Checkpoint | None:
    """The work folder's latest checkpoint, on the devices. It changes nothing in the folder."""
    checkpoints = Checkpoints(run.work.checkpoints)
    if checkpoints.latest is None:
        return None
    vocab_size, mesh = len(Prepared(run.work.data).vocabulary), parallel.make_mesh(jax.devices())
    subset = read_subset(checkpoints.folder, checkpoints.latest)
    if subset and subset.frozen_digest:
        files.check(checkpoints.folder / FROZEN)
    as_stored = run.device_config.replace({"train.freeze": ()})
    trained = frozenset(subset.trained) if subset else None
    params, *rest = build_training(as_stored, vocab_size, mesh, 1, run.custom, trained).shapes
    params = jax.tree.map(lambda x: x.update(dtype="float32"), select(params, subset.saved) if subset else params)
    return checkpoints.restore(params, tuple(rest))
