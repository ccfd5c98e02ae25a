"""What the exporters share. Each says what it can express, so that anything new is refused until it is added."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, DecodeConfig, Role, settings_with
from t2t_jax.data.marian_vocab import MarianVocabulary
from t2t_jax.store.model_folder import Trained

NEVER = -1e4  # a logit that float16 can hold
MAX_POSITIONS = 1024
MAX_OUTPUT_TOKENS = 512
USUAL_LENGTH = 20  # of a sentence, in tokens
# Every target has a place for these settings of the model, or does not depend on them.
FREE_EVERYWHERE = (
    *("num_layers", "num_decoder_layers", "d_model", "d_ff", "num_heads", "num_kv_heads", "activation", "norm_epsilon"),
    *("tie_embeddings", "start_id", "max_positions", "relative_buckets", "relative_distance", "fits_float16"),
)


def require_expressible(
    target: str, trained: Trained, free: Collection[str], fixed: Mapping[str, Any] | None = None
) -> None:
    """Refuses, by name, each setting of the model's shape that is not `free`, nor as `fixed` or else its default.

    `free` and `fixed` leave out "model.". With "d_k" free, heads may have any size, but the same for keys and values.
    """
    model = trained.config.model
    wanted = settings_with(Config(), Role.SHAPE) | {f"model.{key}": value for key, value in (fixed or {}).items()}
    settings = settings_with(trained.config, Role.SHAPE) | {"model.d_k": model.key_size, "model.d_v": model.value_size}
    wanted["model.d_k"] = wanted["model.d_v"] = model.key_size if "d_k" in free else model.d_model / model.num_heads
    wrong = [
        f"{key} = {value}"
        for key, value in settings.items()
        if key.removeprefix("model.") not in (*FREE_EVERYWHERE, *free) and value != wanted[key]
    ]
    if trained.vocabulary.unit != "piece":
        wrong.append(f"vocab.unit = {trained.vocabulary.unit!r}")
    if wrong:
        raise InputError(f"{target} cannot express {', '.join(wrong)}")


def longest_output(config: Config) -> int:
    """Neither target can limit an output by the length of its source."""
    length = config.decode.max_length or MAX_OUTPUT_TOKENS
    return min(length, config.model.max_positions) if config.model.embedding_norm else length


def power_alpha(decode: DecodeConfig) -> float:
    """Both targets divide by L^α alone. For the paper's ((5 + L) / 6)^α, this grows as fast at a usual length."""
    if decode.length_penalty == "power":
        return decode.alpha
    return round(decode.alpha * USUAL_LENGTH / (5 + USUAL_LENGTH), 2)


def search_differences(decode: DecodeConfig) -> list[str]:
    """Each setting of the search that an export cannot store as it is, and what it does in its place."""
    differences = []
    if decode.length_penalty == "paper" and decode.alpha and decode.beam_size > 1:
        differences.append(
            f"decode.length_penalty: the paper's is replaced by the nearest power, L^{power_alpha(decode)}"
        )
    if least_length_ratio(decode):
        differences.append("decode.min_length_ratio: only the program in the model card applies it")
    return differences


def least_length_ratio(decode: DecodeConfig) -> float:
    return decode.min_length_ratio if decode.beam_size > 1 else 0.0


class ExportedWeights:
    """A model's parameters by name, which an exporter must use up."""

    def __init__(self, trained: Trained) -> None:
        self._config, self._unused = trained.config.model, flatten_dict(trained.params, sep="/")

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def take(self, name: str) -> np.ndarray:
        """A copy, which the exporter may change."""
        return np.array(self._unused.pop(name))

    def take_ungrouped(self, name: str) -> np.ndarray:
        """`take` for a target without grouped queries: each head gets a copy of its group's keys and values."""
        x, config = self.take(name), self._config
        if name.split("/")[-2] not in ("key", "value"):
            return x
        by_group = x.reshape(*x.shape[:-1], config.kv_heads, -1)
        return by_group.repeat(config.num_heads // config.kv_heads, axis=-2).reshape(*x.shape[:-1], -1)

    def take_or_zeros(self, name: str, size: int) -> np.ndarray:
        """For a bias that the model may not have."""
        return self.take(name) if name in self else np.zeros(size, np.float32)

    def require_all_taken(self, target: str) -> None:
        if self._unused:
            raise InputError(f"{target} has no place for the parameter {min(self._unused)}")


def write_sentencepiece(trained: Trained, folder: Path) -> None:
    """CTranslate2's users and Marian's tokenizer take a model for each side. Ours is one for both."""
    stored = trained.vocabulary.files
    source_name, target_name, _ = MarianVocabulary.FILES
    for name in (source_name, target_name):
        files.write(folder / name, stored.get(name) or next(iter(stored.values())))
