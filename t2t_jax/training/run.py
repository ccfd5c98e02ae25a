"""A whole run: prepare, train or resume, average, and score."""

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from t2t_jax import files, parallel
from t2t_jax.config import Config, Role, settings_with
from t2t_jax.data.prepare import prepare_corpus
from t2t_jax.data.prepared import MANIFEST, Prepared, token_digests
from t2t_jax.data.summary import describe
from t2t_jax.inference.translator import Translator
from t2t_jax.model.cost import count_parameters, update_flops
from t2t_jax.parallel.compile_cache import disable_cache_if_unsafe
from t2t_jax.storage.loading import load_average, load_model
from t2t_jax.storage.model_folder import CONFIG, Trained, read_model, save_model
from t2t_jax.storage.work_folder import Output, WorkFolder
from t2t_jax.tasks import task_for
from t2t_jax.training import hosts
from t2t_jax.training.inheritance import inherit_from_data, inherit_from_model
from t2t_jax.training.layout import memory_advice, settle_for_devices
from t2t_jax.training.profiler import profiled_steps
from t2t_jax.training.resume import check_resume, finished_step
from t2t_jax.training.signals import Signals
from t2t_jax.training.validation import share_among_hosts

if TYPE_CHECKING:
    from t2t_jax.training.loop import Trainer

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
    config, start = _complete_config(config, work, init_from)
    with work.claim(config):
        check_resume(config, work)
        data = _prepare_data(config, work, data_dir, start)
        if not work.saved_steps():  # or else the stored config is the record of how the checkpoints were made
            work.store_config(config, token_digests(data.manifest))
        return data.report


def train(
    config: Config,
    workdir: files.PathLike,
    *,
    data_dir: files.PathLike | None = None,
    init_from: files.PathLike | None = None,
    data_from: files.PathLike | None = None,
    test: bool = True,
    profile: tuple[int, int] | None = None,
    on_data_ready: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Prepares the data, trains or resumes on all devices, writes `workdir/model`, and scores the test set.

    Args:
        config: The run's settings.
        workdir: The work folder, local or gs://, which is made if need be.
        data_dir: Where datasets are looked for and downloaded to.
        init_from: A model whose weights, shape and vocabulary the run starts from, at step 0.
        data_from: A work folder whose prepared corpus is copied, in place of preparing it again.
        test: Whether to score the test set.
        profile: The first and last step to write a JAX trace of, in `workdir/profile`.
        on_data_ready: Called on every host between the data step and training.

    Returns:
        What it writes to `results.json`: the test scores, and the run's tokens, time and FLOPs.
    """
    from t2t_jax.storage.checkpoints import prove_storage  # Orbax is slow to load
    from t2t_jax.training.loop import Trainer

    log.info(parallel.describe_devices())  # launch/tpu.sh takes an error before this line for one of set-up
    disable_cache_if_unsafe()
    work, profiled = WorkFolder(workdir), profiled_steps(profile, config.train.steps)
    config, start = _complete_config(config, work, init_from)
    hosts.check_same_settings(config)
    settled = settle_for_devices(config)

    def make_trainer() -> "Trainer":
        return Trainer(settled, work, len(Prepared(work.data).vocabulary), start.params if start else None)

    with contextlib.ExitStack() as stack:
        stack.enter_context(memory_advice())
        # Whatever can refuse the command comes before whatever changes the folder.
        parallel.on_first_host(lambda: stack.enter_context(work.claim(config)))
        hosts.check_same_folder(work)
        parallel.on_first_host(lambda: check_resume(config, work))
        prove_storage(work.scratch)
        resumable = parallel.on_first_host(lambda: bool(work.saved_steps()) and (work.data / MANIFEST).exists())
        trainer = make_trainer() if resumable else None
        log.info(
            describe(parallel.on_first_host(lambda: _prepare_data(config, work, data_dir, start, data_from).report))
        )
        data = Prepared(work.data)
        if on_data_ready:
            on_data_ready()
        store, trainer = data.open_store(), trainer or make_trainer()

        has_model = parallel.on_first_host(lambda: _begin(config, work, data, trainer.progress.step))
        stack.enter_context(trainer.signals.caught())
        trainer.run(data, store, profiled)
        params = read_model(work.model).params if has_model else load_average(work, config.train.average_last).params
        parallel.on_first_host(work.check_lock)
        parallel.on_first_host(lambda: save_model(work.model, config, data.vocabulary, params))
        translator = Translator(config, data.vocabulary, params)
        scores = _test(translator, data, work, trainer.signals) if test else None
        results = {"test": scores, "parameters": count_parameters(translator.model), **_effort(trainer)}
        parallel.on_first_host(lambda: files.write_json(work.results, results))
        trainer.signals.check()
    return results


def _complete_config(
    config: Config, work: WorkFolder, init_from: files.PathLike | None
) -> tuple[Config, Trained | None]:
    config = inherit_from_data(config, work)
    if init_from is None:
        return config, None
    start = load_model(files.path(init_from))
    return inherit_from_model(config, start, init_from), start


def _prepare_data(
    config: Config,
    work: WorkFolder,
    data_dir: files.PathLike | None,
    start: Trained | None,
    data_from: files.PathLike | None = None,
) -> Prepared:
    has_checkpoints = bool(work.saved_steps())
    if data_from and not has_checkpoints:
        Prepared(WorkFolder(data_from).data).copy_to(work.data)
    return prepare_corpus(
        config,
        task_for(config),
        work.data,
        work.local_copy(work.scratch),
        files.path(data_dir) if data_dir else files.cache_folder() / "data",
        vocabulary=start.vocabulary if start else None,
        frozen=work.stored_tokens() if has_checkpoints else None,
    )


def _begin(config: Config, work: WorkFolder, data: Prepared, step: int) -> bool:
    """Records the run's settings. Returns whether the finished model in the folder is the one that they ask for.

    Such a model is kept as it is, since the checkpoints that it is the mean of may have been deleted.
    """
    same_duration = settings_with(work.stored_config(), Role.DURATION) == settings_with(config, Role.DURATION)
    has_model = finished_step(work) == step and same_duration and (work.model / CONFIG).exists()
    work.check_lock()
    if not has_model:
        work.results.unlink(missing_ok=True)
    work.store_config(config, token_digests(data.manifest))
    return has_model


def _effort(trainer: "Trainer") -> dict[str, Any]:
    progress = trainer.progress
    return {
        "devices": jax.device_count(),
        "device_kind": jax.devices()[0].device_kind,
        "steps": progress.step,
        "skipped_updates": progress.skipped,
        "target_tokens": progress.target_tokens,
        "train_seconds": progress.seconds,
        "train_flops": progress.step * update_flops(trainer.config, trainer.vocab_size),
    }


def _test(translator: Translator, data: Prepared, work: WorkFolder, signals: Signals) -> dict[str, Any] | None:
    examples = data.examples("test")
    if not examples:
        return None
    log.info("scoring the test set")
    task = task_for(translator.config)
    outputs = share_among_hosts(
        lambda mine: task.predict(translator, [each.source for each in mine]), examples, signals
    )
    rows = [
        Output(example.source, output, example.reference) for example, output in zip(examples, outputs, strict=True)
    ]
    parallel.on_first_host(lambda: work.write_test_outputs(rows))
    return task.grade(translator.config, outputs, examples)
