"""A whole run: prepare the data, train or resume, choose the model, and score it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax

from t2t_jax.base import files
from t2t_jax.config import Config, Role, settings_with
from t2t_jax.data.summary import describe
from t2t_jax.devices import parallel
from t2t_jax.devices.compile_cache import disable_cache_if_unsafe
from t2t_jax.model.custom import ModelMaker
from t2t_jax.store.model_folder import CONFIG, read_model, save_model
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.training.command import Command, read_command
from t2t_jax.training.layout import memory_advice
from t2t_jax.training.length_penalty import choose_length
from t2t_jax.training.monitor import Callback, Monitor, Progress
from t2t_jax.training.objective import Objective
from t2t_jax.training.results import collect_results
from t2t_jax.training.resuming import resumed_run
from t2t_jax.training.run import Run
from t2t_jax.training.selection import FinalModel, choose_final_model, validate_final_model
from t2t_jax.training.starting import new_run
from t2t_jax.training.step import Custom
from t2t_jax.training.validation import warn_of_long_sources

log = logging.getLogger(__name__)


def prepare(
    config: Config,
    workdir: files.PathLike,
    *,
    data_dir: files.PathLike | None = None,
    init_from: files.PathLike | None = None,
) -> dict[str, dict[str, Any]]:
    """Runs the data step alone: reads the text, makes the vocabulary, and tokenises. It starts no JAX backend.

    Args:
        config: The run's settings.
        workdir: The work folder, which is made if need be.
        data_dir: Where datasets are looked for and downloaded to.
        init_from: A model whose vocabulary is used.

    Returns:
        A report for each of "train", "valid" and "test".
    """
    work = WorkFolder(workdir)
    with _open_run(read_command(config, work, init_from, data_dir)) as run:
        if run.first_step and (record := work.record()):  # Once training has begun, only the files change.
            command = record.command.replace(settings_with(run.record.command, Role.FILES))
            work.store(record._replace(command=command, data_dir=run.record.data_dir))
        return run.data.report


def _open_run(command: Command) -> contextlib.AbstractContextManager[Run]:
    record = command.work.record()
    return resumed_run(record, command) if record and command.first_step else new_run(command)


@parallel.outside_callers_mesh()
def train(
    config: Config | Mapping[str, Any] | None = None,
    workdir: files.PathLike | None = None,
    *,
    data_dir: files.PathLike | None = None,
    init_from: files.PathLike | None = None,
    data_from: files.PathLike | None = None,
    test: bool = True,
    profile: tuple[int, int] | None = None,
    on_data_ready: Callable[[], None] | None = None,
    model: ModelMaker | None = None,
    optimizer: optax.GradientTransformation | None = None,
    objective: Objective | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Prepares the data, trains or resumes on all devices, writes `workdir/model`, and scores the test set.

    Args:
        config: The run's settings. Without them, the run in `workdir` resumes with its stored settings, files and
            initial model. A dict, such as `{"train.steps": 2000}`, changes some of those settings.
        workdir: The work folder, local or gs://, which is made if need be.
        data_dir: Where datasets are looked for and downloaded to.
        init_from: A model whose weights, shape and vocabulary the run starts from, at step 0.
        data_from: A work folder whose prepared corpus is copied, in place of preparing it again.
        test: Whether to score the test sets. A finished run always keeps the scores that it has.
        profile: The first and last step to write a JAX trace of, in `workdir/profile`.
        on_data_ready: Called on every host between the data step and training.
        model: A `Transformer` with parts of your own. Its `vocab_size` is replaced by the vocabulary's size. You can
            also give a function that builds one from a `ModelConfig` and a vocabulary size. Pass the same argument to
            `load`, and to `train` when you resume.
        optimizer: An optax optimizer in place of the config's. `train.max_grad_norm` and `train.freeze` still apply.
        objective: A function from (model, params, micro-batch, dropout key) to `LossSums`, in place of the
            cross-entropy. Training minimises its summed `loss` divided by its summed `tokens`. To log further terms,
            return (`LossSums`, {name: sum}). Each sum is logged per token, as `objective/NAME`.
        callbacks: Functions of (metrics, `TrainState`), called on every host for each line of the log. The next
            update reuses the state's memory, so copy what you want to keep.

    Returns:
        The contents of `results.json`: the scores, the run's cost, and the details needed to repeat the run.
    """
    from t2t_jax.training.disk import check_disk  # Orbax is slow to load
    from t2t_jax.training.loop import fit, restore

    if workdir is None:
        raise TypeError("train() needs a workdir")
    log.info(parallel.describe_devices())  # launch/tpu.sh takes an error before this line for one of set-up
    disable_cache_if_unsafe()
    work = WorkFolder(workdir)
    command = read_command(config, work, init_from, data_dir, data_from, Custom(model, optimizer, objective), profile)
    with memory_advice(), _open_run(command) as run, contextlib.ExitStack() as stack:
        log.info("%s", describe(run.data.report))
        warn_of_long_sources(run)
        if on_data_ready:
            on_data_ready()
        store = run.data.open_store()
        checkpoint = restore(run) if run.first_step else None
        parallel.on_first_host(functools.partial(check_disk, run, checkpoint))
        if checkpoint:
            log.info("resuming from step %d", run.first_step)

        has_model = parallel.on_first_host(lambda: _begin(run))
        monitor = Monitor(run, Progress.from_json(checkpoint.progress) if checkpoint else Progress(), callbacks)
        stack.enter_context(monitor.signals.caught())
        selection = fit(run, monitor, store, checkpoint)
        del checkpoint  # frees its device memory, which no update has reused if none was left to make

        if has_model:
            final = FinalModel(read_model(work.model, model).params, files.read_json(work.results).get("model_steps"))
        else:
            final = choose_final_model(run, selection, monitor.signals)
        chosen = choose_length(run, final.params, monitor.signals)
        as_used = run.config.replace(chosen)
        parallel.on_first_host(work.check_lock)
        parallel.on_first_host(lambda: save_model(work.model, as_used, run.data.vocabulary, final.params))
        valid = validate_final_model(run, selection, final, monitor.signals, chosen)
        results = collect_results(run, monitor, final, chosen, valid, test or work.has_test_scores())
        parallel.on_first_host(lambda: work.remove_outputs(but=results["outputs"]))
        parallel.on_first_host(lambda: files.write_json(work.results, results))
        monitor.signals.check()
    return results


def _begin(run: Run) -> bool:
    """Records the run. Returns whether the finished model in the folder is the one that it asks for.

    That model's weights are kept, since the checkpoints that it is the mean of may have been deleted.
    """
    work = run.work
    work.check_lock()
    if not run.has_finished:
        work.remove_outputs()
        work.results.unlink(missing_ok=True)
    work.store(run.record)
    return run.has_finished and not run.is_scored_anew and (work.model / CONFIG).exists()
