"""A config's or a model's settings and cost."""

from collections.abc import Iterable
from typing import Any

import tomli_w

from t2t_jax.base import files
from t2t_jax.config import Config, load_config, parse_overrides, presets
from t2t_jax.config.auto import fit_to_example
from t2t_jax.model.cost import count_parameters, update_flops
from t2t_jax.model.custom import build_model
from t2t_jax.store.loading import checkpoint_of
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.tasks import fit_to_task


def info(source: files.PathLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Describes a run without starting it.

    Args:
        source: A preset's name, a TOML file, a model folder or a work folder.
        overrides: Changes such as "train.steps=10".

    Returns:
        `config`, with every setting; `parameters`; and `train_flops`, the matrix products of the whole run.

    Examples:
        >>> info("base_ende")["parameters"]
        63045632
    """
    checkpoint = checkpoint_of(files.path(source))
    folder = checkpoint.work if checkpoint else WorkFolder(source)
    is_preset = str(source) in presets() and not folder.config.exists()
    if folder.root.is_dir() and not is_preset:
        config = folder.stored_config()  # a model folder stores it in the same way
        if data := folder.prepared():
            config = config.replace({"vocab.size": len(data.vocabulary)})
        if not checkpoint:
            config = config.replace(folder.chosen_settings())
        config = config.replace(parse_overrides(overrides))
    else:
        config = load_config(source, overrides)
    config = fit_to_example(fit_to_task(config))
    return {
        "config": config.model_dump(mode="json"),
        "parameters": count_parameters(build_model(config.model, config.vocab.size)),
        "train_flops": config.train.steps * update_flops(config, config.vocab.size),
    }


def describe(figures: dict[str, Any]) -> str:
    """A TOML file that gives the same config."""
    settings = Config.model_validate(figures["config"]).model_dump(mode="json", exclude_none=True)
    return (
        f"# {figures['parameters']:,} parameters\n"
        f"# {figures['train_flops']:.2e} FLOPs of matrix products to train\n\n{tomli_w.dumps(settings).rstrip()}"
    )
