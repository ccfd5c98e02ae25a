"""A config's or a model's settings and cost."""

import json
from collections.abc import Iterable
from typing import Any

from t2t_jax import files
from t2t_jax.config import load_config, parse_overrides, presets, restore_config
from t2t_jax.data.prepared import MANIFEST, Prepared
from t2t_jax.model.cost import count_parameters, update_flops
from t2t_jax.model.transformer import Transformer


def info(source: files.PathLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """`config`, `parameters` and `train_flops` of a preset, a TOML file, a model folder or a work folder."""
    folder = files.path(source)
    if folder.is_dir() and (str(source) not in presets() or (folder / "config.json").exists()):
        config = restore_config(files.read_json(folder / "config.json", "config")["config"], folder / "config.json")
        if (folder / "data" / MANIFEST).exists():
            config = config.replace({"vocab.size": len(Prepared(folder / "data").vocabulary)})
        config = config.replace(parse_overrides(overrides))
    else:
        config = load_config(source, overrides)
    return {
        "config": config.model_dump(mode="json"),
        "parameters": count_parameters(Transformer(config.model, config.vocab.size)),
        "train_flops": config.train.steps * update_flops(config, config.vocab.size),
    }


def describe(figures: dict[str, Any]) -> str:
    """A TOML file that gives the same config."""
    lines = [f"# {figures['parameters']:,} parameters", f"# {figures['train_flops']:.2e} FLOPs to train, as counted"]
    for section, values in figures["config"].items():
        lines += ["", f"[{section}]"]
        lines += [
            f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value is not None
        ]
    return "\n".join(lines)
