"""Orbax checkpoints. `checkpoints/STEP/` holds named items, and new kinds of state get a new item.

Only the two newest keep the optimizer's state, which is most of their size: one to resume from, and one in case that is
damaged. The others keep their weights, for averaging.
"""

import contextlib
import errno
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.devices import parallel
from t2t_jax.model.lora import merged
from t2t_jax.model.transformer import Params
from t2t_jax.store.tensors import read_tensors, write_tensors


@contextlib.contextmanager
def _root_logger_left_alone() -> Iterator[None]:
    """Orbax configures a root logger that has no handler, after which the user's own `basicConfig` does nothing."""
    stand_in = None if logging.root.handlers else logging.lastResort
    if stand_in:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        if stand_in:
            logging.root.removeHandler(stand_in)


with _root_logger_left_alone():
    import orbax.checkpoint as ocp

log = logging.getLogger(__name__)
FROZEN = "frozen.safetensors"
WEIGHTS_ONLY = "weights_only"  # a file that marks a checkpoint whose optimizer state was removed on purpose


class Checkpoint(NamedTuple):
    """The items of a checkpoint, under their stored names."""

    params: Params
    optimizer: Any  # (optax's state, step, skipped)
    progress: dict[str, Any]
    selection: dict[str, Any] | None = None  # the first release wrote none
    loss_scale: dict[str, Any] | None = None  # only a run in float16 has one
    divergence: dict[str, Any] | None = None  # releases before 0.3 wrote none
    subset: dict[str, Any] | None = None  # a `Subset`, if the run does not train all weights


class Subset(NamedTuple):
    """Which weights, by their paths, a checkpoint has. The others are in the file `FROZEN`, beside the checkpoints."""

    trained: list[str]  # those that its optimizer's state is for
    saved: dict[str, list[int]]  # each with its shape
    frozen_digest: str | None


def read_subset(folder: Path, step: int) -> Subset | None:
    file = folder / str(step) / "subset" / "metadata"  # where Orbax keeps a JSON item
    return Subset(**files.read_json(file, *Subset._fields)) if file.parent.exists() else None


def write_frozen(folder: Path, params: Params) -> str | None:
    """Returns the file's hash. With no weights, there is no file."""
    if not params:
        (folder / FROZEN).unlink(missing_ok=True)
        return None
    write_tensors(folder / FROZEN, flatten_dict(params, sep="/"))
    return files.sha256(folder / FROZEN)


def with_frozen(folder: Path, subset: Subset | None, params: Params) -> Params:
    """All weights, from those that a checkpoint has."""
    if not (subset and subset.frozen_digest):
        return params
    files.check(folder / FROZEN, subset.frozen_digest)
    return unflatten_dict(read_tensors(folder / FROZEN) | flatten_dict(params, sep="/"), sep="/")


def saved_steps(folder: Path) -> list[int]:
    """The checkpoints that were written to the end."""
    if not folder.exists():
        return []
    with _orbax_path(folder) as path:
        return sorted(found.step for found in ocp.step.standard_name_format().find_all(path))


def mean_params(folder: Path, steps: Sequence[int], shapes: Params) -> Params:
    """Reads one checkpoint at a time, and merges any adapters. With several hosts, all must call it."""
    if len(steps) == 1:
        return _read_params(folder, steps[0], shapes)
    total = jax.tree.map(lambda x: np.zeros(x.shape, np.float64), shapes)
    for step in steps:
        total = jax.tree.map(np.add, total, _read_params(folder, step, shapes))
    return jax.tree.map(lambda x: (x / len(steps)).astype(np.float32), total)


def _read_params(folder: Path, step: int, shapes: Params) -> Params:
    mesh, subset = parallel.make_mesh(jax.devices()), read_subset(folder, step)
    if subset:
        shapes = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in subset.saved.items()}
        shapes = unflatten_dict(shapes, sep="/")
    target = parallel.with_shardings(shapes, parallel.state_shardings(shapes, mesh, shard=True))
    failure = _explained(f"{folder / str(step)}: cannot be read")
    with _orbax_path(folder) as path, ocp.StandardCheckpointer() as reader, failure:
        params = reader.restore(f"{path}/{step}/params", target)
    return merged(with_frozen(folder, subset, parallel.to_host(params)))


class Checkpoints:
    """A run's checkpoints. Saving happens in the background, and a save that fails raises from the next call."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.latest = max(saved_steps(folder), default=None)
        self._manager: Any = None
        self._last_saved = folder  # for the message, if that save fails

    @property
    def latest_has_only_weights(self) -> bool:
        return (self.folder / str(self.latest) / WEIGHTS_ONLY).exists()

    def restore(self, params: Params, optimizer: Any) -> Checkpoint:
        """The latest checkpoint, in the shapes and shardings that the arguments have. It changes nothing on disk."""
        folder = self.folder / str(self.latest)
        way_out = "move it out of the work folder to resume from the one before"
        if self.latest_has_only_weights:
            raise InputError(
                f"{folder}: cannot be resumed from, because only a run's two newest checkpoints keep the optimizer's "
                "state, and the later ones are gone",
                "put one of them back, or start a new run from these weights with `init_from` and another `workdir`",
            )
        present = [item for item in Checkpoint._fields if (folder / item).exists()]
        if missing := [item for item in Checkpoint._fields if item not in (*present, *Checkpoint._field_defaults)]:
            raise InputError(f"{folder}: is damaged (it has no {missing[0]}); {way_out}")
        arrays = {"params": ocp.args.StandardRestore(params), "optimizer": ocp.args.StandardRestore(optimizer)}
        items = ocp.args.Composite(**{item: arrays.get(item) or ocp.args.JsonRestore() for item in present})
        advice = f"It may be whole, so check the storage and try again. If it fails the same way, {way_out}"
        with (
            _explained(f"{folder}: cannot be read", advice),
            _orbax_path(self.folder) as path,
            ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader,
        ):
            saved = reader.restore(f"{path}/{self.latest}", items)
        return Checkpoint(**{item: saved[item] for item in present})

    @contextlib.contextmanager
    def writing(self, keep: Callable[[list[int]], set[int]] = set) -> Iterator[None]:
        """Allows `save`, after which only the steps that `keep` picks stay. On leaving, it waits for the last one."""
        self._keep = keep
        options = ocp.CheckpointManagerOptions(preservation_policy=self, cleanup_tmp_directories=True)
        with _orbax_path(self.folder) as path:
            with self._saving():
                self._manager = ocp.CheckpointManager(path, options=options)
            try:
                yield
            finally:
                with self._saving():
                    self._manager.close()

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        optional = {item: getattr(checkpoint, item) for item in Checkpoint._field_defaults}
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(checkpoint.params),
            optimizer=ocp.args.StandardSave(checkpoint.optimizer),
            progress=ocp.args.JsonSave(checkpoint.progress),
            **{item: ocp.args.JsonSave(content) for item, content in optional.items() if content},
        )
        with self._saving():
            self._manager.wait_until_finished()
        self._last_saved = self.folder / str(step)
        with self._saving():
            parallel.on_first_host(lambda: self._drop_old_optimizer_states(step))
        with self._saving():
            self._manager.save(step, args=items, force=True)
        self.latest = step

    def _drop_old_optimizer_states(self, new_step: int) -> None:
        """Runs before a save. The latest checkpoint stays whole, and so does the one that will be second newest."""
        steps = sorted(self._manager.all_steps())
        staying = sorted(self._keep([*steps, new_step]) - {new_step})
        for step in set(steps) - {*steps[-1:], *staying[-1:]}:
            folder = self.folder / str(step)
            if (folder / "optimizer").exists():
                # The mark comes first, so that after a crash a half-removed state is never read.
                files.write(
                    folder / WEIGHTS_ONLY, "This checkpoint can be loaded and averaged, but not resumed from.\n"
                )
                files.remove_folder(folder / "optimizer")

    def remove_latest(self) -> None:
        """Takes back the last `save`. With several hosts, all must call it."""
        with self._saving():
            self._manager.wait_until_finished()
            self._manager.delete(self.latest)
        self.latest = max(self._manager.all_steps(), default=None)

    def raise_failed_save(self) -> None:
        with self._saving():
            self._manager.check_for_errors()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax's `PreservationPolicy`."""
        kept = self._keep(sorted(checkpoint.step for checkpoint in checkpoints))
        return [checkpoint.step in kept for checkpoint in checkpoints]

    def _saving(self) -> contextlib.AbstractContextManager[None]:
        return _explained(f"{self._last_saved}: a checkpoint could not be saved")


def round_trip(folder: Path, checkpoint: Checkpoint) -> Checkpoint:
    """Saves in a new `folder` as a run does, restores, and removes the folder. All hosts must call it."""
    checkpoints = Checkpoints(folder)
    try:
        with checkpoints.writing():
            checkpoints.save(1, checkpoint)
        return checkpoints.restore(checkpoint.params, checkpoint.optimizer)
    finally:
        parallel.gather(None)  # until every host has read it
        parallel.on_first_host(lambda: files.remove_folder(folder))


def prove_storage(folder: Path) -> None:
    """Finds out in a moment whether checkpoints can be kept beside `folder`, and not after hours of training."""
    parallel.on_first_host(lambda: files.remove_folder(folder))
    mesh = parallel.make_mesh(jax.devices())
    written = np.arange(8 * jax.local_device_count(), dtype=np.float32)
    arrays = parallel.from_hosts({"probe": written}, mesh)
    try:
        restored = round_trip(folder, Checkpoint(arrays, arrays, progress={})).params
    except InputError as error:
        cause = _cause(error.__cause__ or error)
        raise InputError(f"{folder.parent}: cannot hold checkpoints ({cause})", "choose another `workdir`") from error
    if not np.array_equal(parallel.to_host(restored)["probe"], parallel.to_host(arrays)["probe"]):
        raise InputError(f"{folder.parent}: a checkpoint came back changed", "choose another `workdir`")


@contextlib.contextmanager
def _orbax_path(folder: Path) -> Iterator[str]:
    """An absolute path to `folder` that Orbax takes literally.

    Orbax uses the path as a glob pattern, and TensorStore takes a backslash for a separator. A path with
    such characters is therefore reached through a temporary link.
    """
    path = folder if files.is_remote(folder) else folder.resolve()
    if files.is_remote(folder) or not re.search(r"[\[\]*?\\]", str(path)):
        with _root_logger_left_alone():
            yield str(path)
        return
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="t2t-jax-") as links, _root_logger_left_alone():
        link = Path(links) / folder.name
        link.symlink_to(path)
        yield str(link)


@contextlib.contextmanager
def _explained(what: str, advice: str = "") -> Iterator[None]:
    """Orbax and TensorStore raise many kinds of error, with pages of detail."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, ExceptionGroup) as error:
        raise InputError(f"{what} ({_cause(error)}). {advice}".rstrip(". ")) from error


def _cause(error: BaseException) -> str:
    """TensorStore reports a full disk as RESOURCE_EXHAUSTED, with the system's words far down its message."""
    text = repr(error) if isinstance(error, ExceptionGroup) else str(error)
    for words in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
        if words in text:
            return f"the disk is full: {words}"
    return text.strip().partition("\n")[0][:300] or type(error).__name__
