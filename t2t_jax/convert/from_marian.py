"""Reads Marian models in transformers' format, which is how OPUS-MT is published."""

from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import covers_direction, join_pair, split_pair
from t2t_jax.config import Config, ModelConfig
from t2t_jax.convert import layouts
from t2t_jax.convert.checkpoint import ForeignCheckpoint, ImportOptions, search_settings
from t2t_jax.data.marian_vocab import MarianVocabulary
from t2t_jax.store.model_folder import Trained

# The one value that we support for each of these keys of `config.json`.
SUPPORTED = {
    "share_encoder_decoder_embeddings": True,
    "static_position_embeddings": True,
    "normalize_before": False,
    "normalize_embedding": False,
    "add_final_layer_norm": False,
}
# What transformers takes where a key is absent.
DEFAULTS: dict[str, Any] = {
    "scale_embedding": False,
    "tie_word_embeddings": True,
    "activation_function": "gelu",
    "d_model": 1024,
    "dropout": 0.1,
    "eos_token_id": 0,
    **{f"{stack}_layers": 12 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 4096 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 16 for stack in ("encoder", "decoder")},
}


def read(checkpoint: ForeignCheckpoint, options: ImportOptions) -> Trained:
    langs, task = options.langs, options.task or "translation"
    if options.source_prefix:
        raise InputError(
            f"{checkpoint.name}: a Marian model takes no `source_prefix`", "its target is chosen when it translates"
        )
    theirs = DEFAULTS | checkpoint.config
    checkpoint.require_settings(SUPPORTED)
    checkpoint.require("scale_embedding", theirs["scale_embedding"], [True])
    config = read_layers(checkpoint, theirs).replace({"model.logits_bias": True, "data.task": task})
    vocabulary = MarianVocabulary(*(files.read(checkpoint.file(name)) for name in MarianVocabulary.FILES))
    tokenizer = checkpoint.optional_json("tokenizer_config.json")
    checkpoint.require("separate_vocabs", tokenizer.get("separate_vocabs", False), [False])
    checkpoint.require("eos_token_id", theirs["eos_token_id"], [vocabulary.eos_id])
    stated = join_pair(tokenizer.get("source_lang"), tokenizer.get("target_lang"))
    if langs and stated and not covers_direction(split_pair(stated), split_pair(langs)):
        raise InputError(f"{checkpoint.name}: translates {stated}, not {langs}")
    start_id = theirs.get("decoder_start_token_id", vocabulary.pieces.index("<pad>"))
    settings = {"model.start_id": start_id, "vocab.size": len(vocabulary), "data.langs": langs or stated}
    config = config.replace(settings | search_settings(checkpoint.name, checkpoint.generation, task))

    try:
        params = _convert(checkpoint, config.model, is_tied=theirs["tie_word_embeddings"])
        if not params["embedding/table"][start_id].any():
            config = config.replace({"model.start_id": None})
    except IndexError as error:
        raise InputError(f"{checkpoint.name}: the weights do not match config.json ({error})") from error
    config = config.replace({"model.tie_embeddings": "embedding/output_table" not in params})
    return Trained(config, vocabulary, unflatten_dict(params, sep="/"))


def read_layers(checkpoint: ForeignCheckpoint, theirs: dict[str, Any]) -> Config:
    """The settings of the layers, which the BART family states with the same keys."""
    checkpoint.require("activation_function", theirs["activation_function"], list(layouts.ACTIVATIONS))
    for size in ("ffn_dim", "attention_heads"):
        checkpoint.require(f"decoder_{size}", theirs[f"decoder_{size}"], [theirs[f"encoder_{size}"]])
    model = {
        "num_layers": theirs["encoder_layers"],
        "num_decoder_layers": theirs["decoder_layers"],
        "d_model": theirs["d_model"],
        "d_ff": theirs["encoder_ffn_dim"],
        "num_heads": theirs["encoder_attention_heads"],
        "dropout": theirs["dropout"],
        "activation": layouts.ACTIVATIONS[theirs["activation_function"]],
        "norm_epsilon": layouts.MARIAN_EPSILON,
        "attention_bias": True,
    }
    return Config().replace({f"model.{key}": value for key, value in model.items()})


def _convert(checkpoint: ForeignCheckpoint, config: ModelConfig, is_tied: bool) -> dict[str, np.ndarray]:
    with checkpoint.tensors() as tensors:
        # transformers' own converter leaves a random output matrix in a tied model's file.
        table, output_table = tensors.take_tables(layouts.MARIAN_TABLES, is_tied, needs_output=not is_tied)
        params = {"embedding/table": layouts.MARIAN_TABLE.to_ours(table)}
        if output_table is not None:
            params["embedding/output_table"] = layouts.MARIAN_TABLE.to_ours(output_table)
        params["embedding/bias"] = np.zeros(len(table), np.float32)
        del table, output_table
        if layouts.MARIAN_LOGITS_BIAS in tensors:
            params["embedding/bias"] = tensors.take(layouts.MARIAN_LOGITS_BIAS).ravel()
        for name in layouts.marian_counterparts(config):
            params[name.ours] = name.to_ours(tensors.take(name.theirs))
        tensors.require_all_taken(ignored="embed_positions")  # the sinusoids
    return params
