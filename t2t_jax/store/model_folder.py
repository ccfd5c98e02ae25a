"""A model folder: `config.json`, `model.safetensors` and the vocabulary."""

import concurrent.futures
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, Role, restore_config, settings_with
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.data.vocab_files import load_vocabulary
from t2t_jax.model.custom import ModelMaker, build_model
from t2t_jax.model.transformer import Params, Transformer, param_shapes
from t2t_jax.store.tensors import read_tensors, write_tensors

CONFIG = "config.json"  # a work folder's settings have the same name
WEIGHTS = "model.safetensors"


class Trained(NamedTuple):
    """All that a model folder holds."""

    config: Config
    vocabulary: Vocabulary
    params: Params


def is_model_folder(folder: Path) -> bool:
    """Whether a folder that has a `config.json` is a model folder, and not a work folder."""
    return "weights" in files.read_json(folder / CONFIG) or (folder / WEIGHTS).exists()


def save_model(folder: Path, config: Config, vocabulary: Vocabulary, params: Params) -> None:
    """`config.json` comes last and holds the other files' hashes, so a part never passes for the whole."""
    without_users_files = settings_with(Config(), Role.FILES)
    portable = config.replace(without_users_files | {"vocab.size": len(vocabulary)})
    stored = {
        "format_version": files.FORMAT_VERSION,
        "config": portable.model_dump(mode="json"),
        "vocabulary": vocabulary.digests,
    }
    with files.replacing_files(folder, last=CONFIG) as draft:
        write_tensors(draft / WEIGHTS, flatten_dict(params, sep="/"))
        for name, content in vocabulary.files.items():
            files.write(draft / name, content)
        files.write_json(draft / CONFIG, stored | {"weights": files.sha256(draft / WEIGHTS)})


def read_model(folder: Path, model: ModelMaker | None = None) -> Trained:
    stored = files.read_json(folder / CONFIG, "config", "vocabulary", "weights")
    config = restore_config(stored["config"], folder / CONFIG)
    vocabulary = load_vocabulary(folder, stored["vocabulary"])
    params = _read_weights(folder / WEIGHTS, stored["weights"])
    check_params(params, build_model(config.model, len(vocabulary), model), folder / WEIGHTS)
    return Trained(config, vocabulary, params)


def _read_weights(file: Path, digest: str) -> Params:
    """The hash is checked meanwhile, and its error takes the place of the reader's."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        check = thread.submit(files.check, file, digest)
        try:
            return unflatten_dict(read_tensors(file), sep="/")
        finally:
            check.result()


def check_params(params: Params, model: Transformer, where: files.PathLike) -> None:
    """Refuses weights that `model` does not have, lacks or shapes otherwise."""
    found = flatten_dict(jax.tree.map(np.shape, params), sep="/")
    expected = flatten_dict(jax.tree.map(np.shape, param_shapes(model)), sep="/")
    for name in sorted(found | expected):
        if found.get(name) != expected.get(name):
            raise InputError(f"{where}: {name} is {found.get(name)}, but the config makes it {expected.get(name)}")
