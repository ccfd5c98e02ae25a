"""Reads T5's architecture (Raffel et al., 2020): the original, and 1.1, which Flan-T5, mT5 and MADLAD-400 share."""

from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, ModelConfig
from t2t_jax.config.auto import WHOLE_INPUT
from t2t_jax.convert import layouts
from t2t_jax.convert.checkpoint import ForeignCheckpoint, ImportOptions, length_limit, search_settings
from t2t_jax.convert.t5_text import choose_prefixes, read_sentencepiece
from t2t_jax.data.t5_vocab import T5Vocabulary
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.store.model_folder import Trained

ARCHITECTURES = [
    *("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"),
    *("MT5ForConditionalGeneration", "MT5Model"),
]
# What transformers takes where a key is absent.
DEFAULTS: dict[str, Any] = {
    "num_layers": 6,
    "num_decoder_layers": None,
    "d_model": 512,
    "d_ff": 2048,
    "num_heads": 8,
    "d_kv": 64,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "dropout_rate": 0.1,
    "feed_forward_proj": "relu",
    "pad_token_id": 0,
    "eos_token_id": 1,
}
MT5_DEFAULTS = {"num_layers": 8, "d_ff": 1024, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
# T5's vocabulary is mostly English, and so a translation has up to half as many tokens again as its source.
LENGTHS = {"data.max_length": 256, "decode.max_extra_length": 128}


def read(checkpoint: ForeignCheckpoint, options: ImportOptions) -> Trained:
    is_mt5 = checkpoint.config["model_type"] == "mt5"
    theirs = DEFAULTS | (MT5_DEFAULTS if is_mt5 else {}) | checkpoint.config
    config = _read_config(checkpoint, theirs)
    sentencepiece = read_sentencepiece(checkpoint)
    plain = Vocabulary(sentencepiece)
    checkpoint.require("eos_token_id", theirs["eos_token_id"], [plain.eos_id, [plain.eos_id]])
    prefixes = choose_prefixes(checkpoint, plain, options)
    start_id = checkpoint.generation.get("decoder_start_token_id")
    start_id = theirs["pad_token_id"] if start_id is None else start_id
    if start_id not in range(len(plain)):
        raise InputError(f"{checkpoint.name}: decoder_start_token_id = {start_id!r} is not in the vocabulary")
    task, generation = options.task or prefixes.task, checkpoint.generation | prefixes.generation
    settings = {"model.start_id": start_id, "data.task": task, "data.langs": prefixes.langs, **LENGTHS}
    settings["train.label_smoothing"] = 0.0  # as T5 was trained, which fine-tuning goes on with
    if task == "text":
        settings |= {"data.max_length": WHOLE_INPUT, **length_limit(generation)}
    config = config.replace(settings | search_settings(checkpoint.name, generation, task))

    # In transformers, `tie_word_embeddings` has come to say only whether the output is scaled. mT5's never is.
    is_scaled = not is_mt5 and theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings") is not False)
    params = _convert(checkpoint, config.model, bool(is_scaled))
    size = len(params["embedding/table"])
    vocabulary = T5Vocabulary.of(sentencepiece, size, prefixes.source_prefix, prefixes.target_prefixes)
    config = config.replace({"vocab.size": size, "model.tie_embeddings": "embedding/output_table" not in params})
    return Trained(config, vocabulary, unflatten_dict(params, sep="/"))


def _read_config(checkpoint: ForeignCheckpoint, theirs: dict[str, Any]) -> Config:
    for architecture in theirs.get("architectures") or []:
        checkpoint.require("architectures", architecture, ARCHITECTURES)
    checkpoint.require_settings({"is_encoder_decoder": True})
    feed_forward = str(theirs["feed_forward_proj"])
    named = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
    activation = theirs.get("dense_act_fn", named)
    key = "dense_act_fn" if "dense_act_fn" in theirs else "the activation of feed_forward_proj"
    checkpoint.require(key, activation, list(layouts.ACTIVATIONS))
    theirs = {"is_gated_act": feed_forward.startswith("gated-")} | theirs
    model = layouts.T5_SETTINGS | {ours: theirs[key] for ours, key in layouts.T5_KEYS.items()}
    model |= {"activation": layouts.ACTIVATIONS[activation], "fits_float16": False}
    return Config().replace({f"model.{key}": value for key, value in model.items()})


def _convert(checkpoint: ForeignCheckpoint, config: ModelConfig, is_scaled: bool) -> dict[str, np.ndarray]:
    """`is_scaled` says whether the checkpoint divides the decoder's output by √d_model."""
    with checkpoint.tensors() as tensors:
        table, output_table = tensors.take_tables(layouts.T5_TABLES)  # Its config does not say whether they are tied.
        scaling = layouts.t5_table(config)
        params = {"embedding/table": scaling.to_ours(table)}
        if output_table is not None:
            params["embedding/output_table"] = scaling.to_ours(output_table) if is_scaled else output_table
        del table, output_table
        for name in layouts.t5_counterparts(config):
            params[name.ours] = name.to_ours(tensors.take(name.theirs))
        tensors.require_all_taken(ignored="EncDecAttention.relative_attention_bias")  # in early files, and never used
    if not is_scaled and "embedding/output_table" not in params:
        params["decoder_norm/scale"] *= config.d_model**0.5
    return params
