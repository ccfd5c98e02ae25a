"""What an imported model needs of a run that starts from it."""

import jax
import numpy as np

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import same_direction, split_pair
from t2t_jax.config import Config
from t2t_jax.store.model_folder import Trained

# How far an absent id's bias is below all others. Label smoothing adds a share of this to the loss, so it is modest.
ABSENT_MARGIN = 100.0
RATE_A_WEIGHT = 1e-3  # the peak rate of tuning, as a share of a typical weight


def tuning_rate(start: Trained) -> float:
    """Adam moves each weight by about the rate, whatever its size, and T5's are seven times as large as ours."""
    sizes = [np.linalg.norm(array) / array.size**0.5 for array in jax.tree.leaves(start.params) if array.ndim == 2]
    return float(f"{RATE_A_WEIGHT * np.median(sizes):.0e}")


def ready_to_train(start: Trained, config: Config, name: files.PathLike | None) -> Trained:
    """Refuses directions that the model's prefix does not ask for, and takes its absent ids out of the softmax."""
    prefix, known = start.vocabulary.source_prefix, start.config.data.languages
    if prefix and config.train.both_directions_steps:
        raise InputError(
            f"train.both_directions_steps needs sides that can change places, but --init-from {name} starts every "
            f"source with {prefix!r}; set it to 0"
        )
    for langs in (config.data.langs, *(corpus.langs for corpus in config.data.corpora)):
        if prefix and known and langs and not same_direction(known, split_pair(langs)):
            raise InputError(
                f"--init-from {name} starts every sentence with {prefix!r}, which asks for {start.config.data.langs}; "
                f"for {langs}, import the checkpoint again with those --langs or another --source-prefix"
            )
    absent_ids = list(start.vocabulary.absent_ids)
    if not absent_ids or not start.config.model.logits_bias:
        return start
    embedding = start.params["embedding"]
    bias = np.array(embedding["bias"])
    bias[absent_ids] = np.delete(bias, absent_ids).min() - ABSENT_MARGIN
    return start._replace(params=start.params | {"embedding": embedding | {"bias": bias}})
