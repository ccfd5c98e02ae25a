"""Model folders: `config.json`, `model.safetensors` and the vocabulary."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from t2t_jax import files
from t2t_jax.config import Config, restore_config
from t2t_jax.data.vocab import Vocabulary, load_vocabulary
from t2t_jax.errors import InputError
from t2t_jax.model.transformer import Params, Transformer, param_shapes

CONFIG, WEIGHTS = "config.json", "model.safetensors"


class Trained(NamedTuple):
    config: Config
    vocabulary: Vocabulary
    params: Params


def save_model(folder: Path, config: Config, vocabulary: Vocabulary, params: Params) -> None:
    """`config.json` comes last and holds the other files' hashes, so a part never passes for the whole."""
    tensors = {name: np.ascontiguousarray(x, np.float32) for name, x in flatten_dict(params, sep="/").items()}
    weights = safetensors.numpy.save(tensors)
    (folder / CONFIG).unlink(missing_ok=True)
    for name, content in {WEIGHTS: weights, **vocabulary.files}.items():
        files.write(folder / name, content)
    portable = config.replace(
        {"data.train": (), "data.valid": None, "data.test": None, "vocab.file": None, "vocab.size": len(vocabulary)}
        | {f"data.{key}": None for key in ("encoding", "format", "columns", "header")}
    )
    stored = {"format_version": files.FORMAT_VERSION, "config": portable.model_dump(mode="json")}
    digests = {"vocabulary": vocabulary.digests, "weights": hashlib.sha256(weights).hexdigest()}
    files.write_json(folder / CONFIG, stored | digests)


def load_model(folder: Path) -> Trained:
    if not (folder / CONFIG).exists():
        problem = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder}: is not a model folder or a work folder ({problem})")
    if "model_type" in (stored := files.read_json(folder / CONFIG)):
        raise InputError(f"{folder}: is in transformers' format; convert it with `t2t-jax import`")
    if "weights" not in stored and not (folder / WEIGHTS).exists():
        return load_model(folder / "model") if (folder / "model" / CONFIG).exists() else load_average(folder, 1)
    stored = files.read_json(folder / CONFIG, "config", "vocabulary", "weights")
    config, vocabulary = (
        restore_config(stored["config"], folder / CONFIG),
        load_vocabulary(folder, stored["vocabulary"]),
    )
    tensors = safetensors.numpy.load(files.read(folder / WEIGHTS, stored["weights"]))
    params = unflatten_dict(tensors, sep="/")
    check_params(params, Transformer(config.model, len(vocabulary)), folder / WEIGHTS)
    return Trained(config, vocabulary, params)


def check_params(params: Params, model: Transformer, file: Path) -> None:
    found, expected = (flatten_dict(jax.tree.map(np.shape, tree), sep="/") for tree in (params, param_shapes(model)))
    for name in sorted(found | expected):
        if found.get(name) != expected.get(name):
            raise InputError(f"{file}: {name} is {found.get(name)}, but the config makes it {expected.get(name)}")


def load_average(folder: Path, last: int) -> Trained:
    """The mean of a work folder's last checkpoints (paper, section 6.1), or of all if it has fewer."""
    from t2t_jax.storage import checkpoints  # Orbax is slow to load

    stored = files.read_json(folder / CONFIG, "config", "tokens")
    config = restore_config(stored["config"], folder / CONFIG)
    steps = checkpoints.steps_to_average(folder / "checkpoints", config.train, last)
    vocabulary = load_vocabulary(folder / "data", stored["tokens"])
    shapes = param_shapes(Transformer(config.model, len(vocabulary)))
    return Trained(config, vocabulary, checkpoints.mean_params(folder / "checkpoints", steps, shapes))
