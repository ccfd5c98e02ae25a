"""How much disk a run needs, and the check that it has that much. Every figure is an upper bound, in bytes."""

import contextlib
import logging
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, TrainConfig
from t2t_jax.model.custom import build_model
from t2t_jax.model.transformer import param_shapes
from t2t_jax.store.checkpoints import FROZEN, Checkpoint
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.training.frozen import saved_in, trained_in
from t2t_jax.training.optimizer import make_optimizer
from t2t_jax.training.run import Run
from t2t_jax.training.step import Custom
from t2t_jax.training.trainable import Names, names_of, select, trained_names, with_adapters

log = logging.getLogger(__name__)
# Besides the arrays, Orbax writes an index of them and a few small files, each of which takes a block of the disk.
BYTES_PER_TREE, BYTES_PER_ARRAY = 96_000, 4_000
BYTES_PER_LOG_LINE = 2_000  # in metrics.jsonl and TensorBoard's events together


class Sizes(NamedTuple):
    """What each kind of thing that a run stores takes."""

    weights: int  # in one checkpoint
    optimizer: int  # the optimizer's state in one checkpoint
    frozen: int  # the weights that are not trained, which are stored once
    model: int  # the finished model's weights

    @property
    def checkpoint(self) -> int:
        return self.weights + self.optimizer


def planned_bytes(config: Config) -> int:
    """What a new run of the stock model needs, besides its prepared data."""
    trained = trained_names(param_shapes(build_model(config.model, config.vocab.size)), config.train)
    sizes = _sizes(config, config.vocab.size, Custom(), trained, saved=trained)
    return sizes.frozen + _peak_bytes(sizes, config.train, 0, stored=0) + _log_bytes(config.train)


def check_disk(run: Run, checkpoint: Checkpoint | None) -> None:
    """Logs what the run needs beyond what its folder holds already, and refuses it if the disk has less."""
    needed, free = bytes_to_come(run, checkpoint), free_bytes(run.work.root)
    if free is not None and needed > free:
        raise InputError(
            f"{run.work.root}: the run needs up to {describe_bytes(needed)} more of disk, but only "
            f"{describe_bytes(free)} are free",
            "free some space, move the work folder to a larger disk, or lower train.keep_checkpoints and "
            "train.average_last. The prepared data is kept",
        )
    of_free = "" if free is None else f", and {describe_bytes(free)} are free"
    log.info("disk: the run needs up to %s more%s", describe_bytes(needed), of_free)


def bytes_to_come(run: Run, checkpoint: Checkpoint | None) -> int:
    """The most by which the work folder will grow, once its data is prepared."""
    train, trained = run.config.train, trained_in(run, checkpoint)
    sizes = _sizes(run.device_config, len(run.data.vocabulary), run.custom, trained, saved_in(checkpoint, trained))
    small_files = _small_files_bytes(run)
    if run.has_finished or run.first_step == train.steps:
        return sizes.model + small_files
    checkpoints = _peak_bytes(sizes, train, run.first_step, stored=len(run.work.saved_steps()))
    frozen = 0 if checkpoint else sizes.frozen
    return frozen + small_files + _growth(run.work, checkpoints, _log_bytes(train), sizes)


def _sizes(config: Config, vocab_size: int, custom: Custom, trained: Names, saved: Names) -> Sizes:
    model = param_shapes(build_model(config.model, vocab_size, custom.model))
    with_lora = jax.eval_shape(lambda params: with_adapters(params, config.train), model)
    optimizer = custom.optimizer or make_optimizer(config.replace({"train.freeze": ()}))
    return Sizes(
        weights=_tree_bytes(select(with_lora, saved)),
        optimizer=_tree_bytes(jax.eval_shape(optimizer.init, select(with_lora, trained))),
        frozen=_tree_bytes(select(with_lora, names_of(with_lora) - saved)),
        model=_tree_bytes(model),
    )


def _tree_bytes(shapes: Any) -> int:
    arrays = jax.tree.leaves(shapes)
    return BYTES_PER_TREE + sum(BYTES_PER_ARRAY + x.size * x.dtype.itemsize for x in arrays) if arrays else 0


def _peak_bytes(sizes: Sizes, train: TrainConfig, first_step: int, stored: int) -> int:
    """The checkpoints and the finished model at their largest, for a run that has `stored` checkpoints so far."""
    selects = train.select != "last"
    intervals = [train.checkpoint_every, train.eval_every] if selects else [train.checkpoint_every]
    on_a_signal, best, of_step_0 = 1, train.average_last if selects else 0, int(selects)
    made = max(stored, sum(first_step // every for every in intervals) + of_step_0 + on_a_signal)
    to_come = sum(math.ceil(train.steps / every) - first_step // every for every in intervals)
    # An old checkpoint is deleted only once the new one is complete, so these are there while another is written.
    kept = max(stored, min(train.keep_checkpoints + best + on_a_signal, made + to_come - 1))
    return kept * sizes.weights + min(kept, 2) * sizes.optimizer + max(sizes.checkpoint, sizes.model)


def _log_bytes(train: TrainConfig) -> int:
    lines = sum(math.ceil(train.steps / every) for every in (train.log_every, train.eval_every))
    return BYTES_PER_TREE + lines * BYTES_PER_LOG_LINE


def _small_files_bytes(run: Run) -> int:
    """The model's copy of the vocabulary, the settings and results, and the test sets with their translations."""
    vocabulary = sum(map(len, run.data.vocabulary.files.values()))
    examples = (example for each in run.data.sets("test") for example in run.data.examples(each.key))
    texts = (text or "" for each in examples for text in (each.source, each.reference, *each.other_references))
    return vocabulary + BYTES_PER_TREE + 3 * sum(len(text.encode()) for text in texts)


def _growth(work: WorkFolder, checkpoints: int, logs: int, sizes: Sizes) -> int:
    """From what is there now to these totals. A checkpoint that a killed run left half written is replaced too."""
    if files.is_remote(work.root):
        return checkpoints + logs
    stored = sum(min(_bytes_on_disk(x), sizes.checkpoint) for x in work.checkpoints.glob("*") if x.name != FROZEN)
    logged = _bytes_on_disk(work.metrics) + _bytes_on_disk(work.tensorboard)
    return max(0, checkpoints - stored) + max(0, logs - logged)


def _bytes_on_disk(path: Path) -> int:
    """Of a file or a folder, in whole blocks."""
    entries = [each.lstat() for each in (path, *path.rglob("*")) if each.exists()]
    return sum(max(entry.st_size, 512 * getattr(entry, "st_blocks", 0)) for entry in entries)


def free_bytes(folder: Path) -> int | None:
    """None for a bucket, and for a file system that does not tell."""
    if not files.is_remote(folder):
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(folder)
            return usage.free if usage.total else None
    return None


def describe_bytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
