"""A whole run: prepare, train or resume, average, and score."""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from typing import Any

import jax

from t2t_jax import files, parallel
from t2t_jax.config import Config
from t2t_jax.data.prepared import MANIFEST, Prepared
from t2t_jax.data.sources import is_named
from t2t_jax.data.summary import describe
from t2t_jax.errors import InputError
from t2t_jax.inference.evaluation import grade, predict
from t2t_jax.inference.translator import Translator
from t2t_jax.model.cost import count_parameters, update_flops
from t2t_jax.storage.model_folder import Trained, load_average, load_model, save_model
from t2t_jax.storage.work_folder import FREE_SETTINGS, WorkFolder
from t2t_jax.training.signals import Signals
from t2t_jax.training.validation import share

log = logging.getLogger(__name__)
INHERITED = ("decode.", "data.langs", "data.task", "data.tags")


def prepare(
    config: Config,
    workdir: files.PathLike,
    *,
    data_dir: files.PathLike | None = None,
    init_from: files.PathLike | None = None,
) -> dict[str, dict[str, Any]]:
    """The data step alone, which starts no JAX backend. Returns a report for each split."""
    work = WorkFolder(workdir)
    config, start = _adopt(config, work, init_from)
    with work.claim(config):
        return work.prepare(config, data_dir, start.vocabulary if start else None).report


def train(
    config: Config,
    workdir: files.PathLike,
    *,
    data_dir: files.PathLike | None = None,
    init_from: files.PathLike | None = None,
    data_from: files.PathLike | None = None,
    test: bool = True,
) -> dict[str, Any]:
    """Trains or resumes, writes `workdir/model`, and returns what it writes to `results.json`.

    Args:
        data_dir: Where datasets are looked for and downloaded to.
        init_from: A model whose weights, shape and vocabulary the run starts from, at step 0.
        data_from: A work folder whose prepared corpus is copied, in place of preparing it again.
        test: Whether to score the test set.
    """
    from t2t_jax.training.loop import Trainer  # Orbax is slow to load

    log.info(parallel.describe_devices())
    if config.model.attention_kernel == "cudnn" and jax.default_backend() != "gpu":
        raise InputError("model.attention_kernel = 'cudnn' needs a GPU")
    work, signals = WorkFolder(workdir), Signals()
    config, start = _adopt(config, work, init_from)
    with contextlib.ExitStack() as stack:
        parallel.on_first_host(lambda: stack.enter_context(work.claim(config)))
        _check_hosts(config, work)
        vocabulary, shared = (start.vocabulary if start else None, WorkFolder(data_from).data if data_from else None)
        log.info(describe(parallel.on_first_host(lambda: work.prepare(config, data_dir, vocabulary, shared).report)))
        data = Prepared(work.data)
        parallel.on_first_host(lambda: work.results.unlink(missing_ok=True))

        stack.enter_context(signals.caught())
        stack.enter_context(_memory_advice())
        progress = Trainer(config, work, data, signals, start.params if start else None).run()
        trained = load_average(work.root, config.train.average_last)
        parallel.on_first_host(lambda: save_model(work.model, *trained))
        translator = Translator(*trained)
        results = {
            "test": _test(translator, data, work, signals) if test else None,
            "devices": jax.device_count(),
            "device_kind": jax.devices()[0].device_kind,
            "parameters": count_parameters(translator.model),
            "steps": progress.step,
            "skipped_updates": progress.skipped,
            "target_tokens": progress.target_tokens,
            "train_seconds": progress.seconds,
            "train_flops": progress.step * update_flops(config, len(data.vocabulary)),
        }
        parallel.on_first_host(lambda: files.write_json(work.results, results))
        signals.check()
    return results


def _adopt(config: Config, work: WorkFolder, init_from: files.PathLike | None) -> tuple[Config, Trained | None]:
    """Completes `config` from the data that is already prepared, and from the model that the run starts with."""
    if not is_named(config.data) and (work.data / MANIFEST).exists():
        langs = Prepared(work.data).manifest["sources"]["langs"]
        if langs and config.data.langs not in (None, langs):
            raise InputError(f"{work.data}: was prepared for {langs}; for {config.data.langs}, name the data again")
        config = config.replace({"data.langs": langs or config.data.langs})
    if init_from is None:
        return config, None
    start = load_model(files.path(init_from))
    theirs, own = start.config.flat(), config.flat(only_set=True)
    shape = {k: v for k, v in theirs.items() if k.startswith("model.") and k not in FREE_SETTINGS}
    unless_set = {k: v for k, v in theirs.items() if k.startswith(INHERITED) and own.get(k) is None}
    log.info("the model's shape and vocabulary are those of %s", init_from)
    return config.replace(shape | unless_set | {"vocab.size": len(start.vocabulary)}), start


def _check_hosts(config: Config, work: WorkFolder) -> None:
    """Finds at start-up what would otherwise fail at the first step or the first save."""
    if jax.process_count() == 1:
        return
    settings = parallel.gather(config.flat())
    if different := [key for key in settings[0] if any(host[key] != settings[0][key] for host in settings)]:
        raise InputError(f"the hosts were given different settings: {', '.join(different)}")
    probe = work.root / f"probe-{parallel.gather(uuid.uuid4().hex)[0]}"
    parallel.on_first_host(lambda: files.write(probe, ""))
    blind = [str(host) for host, sees in enumerate(parallel.gather(probe.exists())) if not sees]
    parallel.on_first_host(probe.unlink)
    if blind:
        raise InputError(
            f"{work.root}: host {', '.join(blind)} does not see what host 0 writes there; all hosts need "
            "the same work folder, on a shared file system or in a gs:// bucket"
        )


@contextlib.contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(
            "the device ran out of memory; set or lower train.micro_batch_tokens, the tokens that a device "
            "takes at once (the update stays the same)"
        ) from error


def _test(translator: Translator, data: Prepared, work: WorkFolder, signals: Signals) -> dict[str, Any] | None:
    examples = data.examples("test")
    if not examples:
        return None
    log.info("scoring the test set")
    outputs = share(lambda mine: predict(translator, mine), examples, signals)
    columns = {"src": [e.source for e in examples], "ref": [e.reference for e in examples], "hyp": outputs}

    def write() -> None:
        for suffix, lines in columns.items():
            files.write(
                work.root / "outputs" / f"test.{suffix}", "".join(line.replace("\n", " ") + "\n" for line in lines)
            )

    parallel.on_first_host(write)
    return grade(translator.config, outputs, examples)
