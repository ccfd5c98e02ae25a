"""Decides where output may go: never onto an input, a config file, or a file of any model or run."""

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config
from t2t_jax.data import store
from t2t_jax.data.sources import file_names, matching_files
from t2t_jax.store.lock import LOCK
from t2t_jax.store.model_folder import CONFIG, WEIGHTS
from t2t_jax.store.work_folder import WorkFolder

_ANY_WEIGHTS = (WEIGHTS, "model.bin", "pytorch_model.bin")  # ours, CTranslate2's and transformers'
_VOCABULARY_FILE = r".*\.(model|spm)|(.*vocab.*|words|t5|tokenizer|special_tokens_map)\.json"
_MODEL_FILE = rf"{_VOCABULARY_FILE}|.*\.(safetensors|bin)|(.*_)?config\.json|README\.md"
_DATA_FILE = rf"{_VOCABULARY_FILE}|(manifest|(valid|test)(\..*)?)\.json|{'|'.join(map(re.escape, store.FILES))}"
_TEST_OUTPUT = r"(?P<set>test(\.[\w-]+)?)\.(src|hyp|ref\d*)"


def check_output(output: files.PathLike, inputs: Iterable[files.PathLike] = ()) -> None:
    """Refuses an output that would cost the user something, by whichever name or link it is reached.

    Args:
        output: A file or a folder that is to be written, or "-" for standard output.
        inputs: What the work reads: files, "-" for standard input, and model folders or work folders.
    """
    shown = "standard output" if output == "-" else os.fspath(output)
    for file in _names(files.path("/dev/stdout" if output == "-" else output)):
        if owner := _owner(file):
            raise InputError(f"{shown}: {owner}; choose another name for the output")
    identity = _identity(output, sys.stdout)
    if identity and any(_identity(file, sys.stdin) == identity for name in inputs for file in _files_of(name)):
        raise InputError(f"{shown}: is the input too, which would be lost")


def check_output_file(output: files.PathLike, inputs: Iterable[files.PathLike] = ()) -> None:
    """`check_output` for what must be a file."""
    if output != "-" and files.path(output).is_dir():
        raise InputError(f"{output}: is a folder, but a file name is needed")
    check_output(output, inputs)


def new_folder(output: files.PathLike) -> Path:
    """The place for a model or an export, which must be new or empty, and none that a run has a use for."""
    folder = files.empty_folder(output)
    check_output(folder)
    return folder


def named_files(config: Config) -> Iterator[str]:
    """The user's own files that a run with these settings reads, as far as they are still there."""
    for name in file_names(config):
        try:
            yield from matching_files(name) if name != "-" else []
        except InputError:  # a pattern that matches nothing from here
            continue


def _names(file: Path) -> list[Path]:
    """The path as it is written, with the links among its folders followed, and with all links followed."""
    if files.is_remote(file):
        return [file]
    absolute = Path(os.path.abspath(file))  # noqa: PTH100 (Path's own keeps "..")
    return [absolute, Path(os.path.realpath(file.parent), file.name), Path(os.path.realpath(file))]


def _owner(file: Path) -> str | None:
    """What this path is to a model or a run, if anything. It need not exist yet."""
    if file.suffix.lower() == ".toml" and file.is_file():
        return "is a config file"
    for folder in _folders_above(file):
        if _is_runs_own(WorkFolder(folder), file) and _is_work_folder(folder):
            return f"belongs to the run in {folder}"
    if _is_model_file(file):
        return f"belongs to the model in {file.parent}"
    return None


def _folders_above(file: Path) -> list[Path]:
    """From the nearest up to the root, or to the bucket."""
    return [folder for folder in file.parents if not files.is_remote(file) or re.match("gs://[^/]", str(folder))]


def _is_model_file(file: Path) -> bool:
    if not re.fullmatch(_MODEL_FILE, file.name, re.IGNORECASE):
        return False
    return (file.parent / CONFIG).exists() and any((file.parent / name).exists() for name in _ANY_WEIGHTS)


def _is_work_folder(folder: Path) -> bool:
    """Other programs have a `config.json` too."""
    try:
        return "weights" not in files.read_json(folder / CONFIG, "format_version", "config")
    except (InputError, OSError):  # It may be damaged, or of a later release.
        work = WorkFolder(folder)
        return work.config.exists() and work.checkpoints.exists() and work.metrics.exists()


def _is_runs_own(work: WorkFolder, file: Path) -> bool:
    """Whether a run in `work` may write this path. In the folders that it fills file by file, it goes by the name."""
    if file.parent == work.data:
        return bool(re.fullmatch(_DATA_FILE, file.name))
    if file.parent == work.model:
        return bool(re.fullmatch(_MODEL_FILE, file.name))
    if file.parent == work.outputs:
        found = re.fullmatch(_TEST_OUTPUT, file.name)
        return found is not None and (found["set"] == "test" or (work.outputs / f"{found['set']}.src").exists())
    exact = (work.config, work.metrics, work.results, work.data, work.model, work.outputs, work.root / LOCK)
    whole = (work.checkpoints, work.tensorboard, work.profile, work.scratch, work.diverged)
    makes_it_a_model_folder = file == work.root / WEIGHTS
    return file in exact or any(map(file.is_relative_to, whole)) or makes_it_a_model_folder


def _files_of(name: files.PathLike) -> Iterator[files.PathLike]:
    """A file itself. Of a folder, its model's or its run's files, which may be links, and the corpora of that run."""
    folder = files.path(name)
    if name == "-" or not folder.is_dir():
        yield name
        return
    work = WorkFolder(folder)
    if _is_work_folder(folder):
        yield from named_files(work.stored_config())
    if not files.is_remote(folder):  # a bucket has no links
        parts = [part for part in (folder, work.model, work.data) if part.is_dir()]
        yield from (file for part in parts for file in part.iterdir() if _owner(file))
        yield from work.checkpoints.rglob("*")


def _identity(name: files.PathLike, standard_stream: IO) -> object:
    """What is equal for two names of one regular file. Anything else, such as a terminal, has None."""
    if files.is_remote(name):
        return os.fspath(name)
    try:
        status = os.fstat(standard_stream.fileno()) if name == "-" else files.path(name).stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
