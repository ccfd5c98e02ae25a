"""Writes a folder that transformers loads: as a member of the BART family, as T5, or otherwise as Marian."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import ModelConfig
from t2t_jax.convert import layouts
from t2t_jax.convert.bart_text import write_tokenizer
from t2t_jax.convert.exporting import (
    MAX_POSITIONS,
    NEVER,
    ExportedWeights,
    longest_output,
    power_alpha,
    require_expressible,
    write_sentencepiece,
)
from t2t_jax.convert.t5_text import ANY_LANGUAGE
from t2t_jax.data.bart_vocab import PAD, BartVocabulary, FairseqVocabulary
from t2t_jax.data.t5_vocab import T5Vocabulary
from t2t_jax.data.tags import target_languages, target_tag
from t2t_jax.data.vocab import SPACE
from t2t_jax.store.model_folder import Trained
from t2t_jax.store.tensors import write_tensors

log = logging.getLogger(__name__)
MARIAN, T5 = "transformers' Marian", "transformers' T5"


class Converted(NamedTuple):
    """A model in one of the two layouts."""

    config: dict[str, Any]
    tensors: dict[str, np.ndarray]
    pieces: list[str]
    pad_id: int
    start_id: int


def write(trained: Trained, folder: Path) -> None:
    """The files that `AutoModelForSeq2SeqLM` and `AutoTokenizer` need."""
    vocabulary = trained.vocabulary
    if isinstance(vocabulary, BartVocabulary | FairseqVocabulary):
        model = _as_bart(trained)
        write_tokenizer(vocabulary, folder, trained.config.model.max_positions)
    else:
        model = _as_t5(trained) if trained.config.model.positions == "relative" else _as_marian(trained)
        _write_tokenizer(trained, model, folder)
    special_ids = {
        "pad_token_id": model.pad_id,
        "decoder_start_token_id": model.start_id,
        "eos_token_id": vocabulary.eos_id,
        "forced_eos_token_id": vocabulary.eos_id,
    }
    write_tensors(folder / layouts.SAFETENSORS, model.tensors, {"format": "pt"})
    files.write_json(folder / "generation_config.json", special_ids | _generation_config(trained, model))
    files.write_json(folder / "config.json", model.config | {"vocab_size": len(model.pieces)} | special_ids)


def _as_marian(trained: Trained) -> Converted:
    require_expressible(MARIAN, trained, free=("attention_bias", "feed_forward_bias", "logits_bias"))
    config, vocabulary, weights = trained.config.model, trained.vocabulary, ExportedWeights(trained)
    if isinstance(vocabulary, T5Vocabulary):
        raise InputError(f"{MARIAN} cannot express T5's vocabulary")
    if config.norm_epsilon != layouts.MARIAN_EPSILON:
        log.warning(
            f"model.norm_epsilon is {config.norm_epsilon} and Marian's {layouts.MARIAN_EPSILON}, "
            "so outputs differ slightly"
        )
    pieces = list(dict.fromkeys([*vocabulary.pieces, "<pad>"]))  # Marian's decoder starts from the row of <pad>
    pad_id, added = pieces.index("<pad>"), len(pieces) - len(vocabulary)

    def take_table(name: str) -> np.ndarray:
        return np.pad(layouts.MARIAN_TABLE.to_theirs(weights.take(name)), ((0, added), (0, 0)))

    table = take_table("embedding/table")
    if config.start_id is None:
        table[pad_id] = 0
    bias = np.pad(weights.take_or_zeros("embedding/bias", len(vocabulary)), (0, added), constant_values=NEVER)
    tensors = {layouts.MARIAN_TABLES.shared: table, layouts.MARIAN_LOGITS_BIAS: bias[None]}
    if not config.tie_embeddings:  # transformers then ties nothing, not even the two stacks' embeddings
        tensors |= dict.fromkeys(layouts.MARIAN_TABLES, table)
        tensors[layouts.OUTPUT_TABLE] = take_table("embedding/output_table")
    for name in layouts.marian_counterparts(config):
        if name.ours in weights:
            tensors[name.theirs] = name.to_theirs(weights.take_ungrouped(name.ours))
        else:  # a bias that ours does not have
            tensors[name.theirs] = np.zeros(config.d_ff if "inner" in name.ours else config.d_model, np.float32)
    weights.require_all_taken(MARIAN)
    theirs = {"model_type": "marian", "architectures": ["MarianMTModel"], "max_position_embeddings": MAX_POSITIONS}
    start_id = pad_id if config.start_id is None else config.start_id
    return Converted(theirs | _layer_settings(config), tensors, pieces, pad_id, start_id)


def _as_bart(trained: Trained) -> Converted:
    config, vocabulary, weights = trained.config.model, trained.vocabulary, ExportedWeights(trained)
    model_type = "m2m_100" if not config.embedding_norm else "mbart" if config.pre_norm else "bart"
    member = layouts.BART_FAMILY[model_type]
    target = f"transformers' {member.name}"
    fixed = member.settings | {"attention_bias": True}
    require_expressible(target, trained, ("scale_embedding", "logits_bias") if config.embedding_norm else (), fixed)
    if (config.start_id, config.norm_epsilon) != (vocabulary.eos_id, layouts.MARIAN_EPSILON):
        raise InputError(f"{target} cannot express this model.start_id or model.norm_epsilon")
    tensors = {x.theirs: x.to_theirs(weights.take_ungrouped(x.ours)) for x in layouts.bart_counterparts(config)}
    table = tensors[layouts.MARIAN_TABLES.shared] = weights.take("embedding/table")
    if not config.tie_embeddings:
        tensors |= dict.fromkeys(layouts.MARIAN_TABLES, table)
        tensors[layouts.OUTPUT_TABLE] = weights.take("embedding/output_table")
    if config.embedding_norm:
        tensors[layouts.MARIAN_LOGITS_BIAS] = weights.take_or_zeros("embedding/bias", len(vocabulary))[None]
    weights.require_all_taken(target)
    theirs = {
        "model_type": model_type,
        "architectures": [f"{member.name}ForConditionalGeneration"],
        "max_position_embeddings": config.max_positions,
    }
    pieces = vocabulary.pieces
    return Converted(theirs | _layer_settings(config), tensors, pieces, pieces.index(PAD), vocabulary.eos_id)


def _layer_settings(config: ModelConfig) -> dict[str, Any]:
    """The keys that Marian and the BART family share."""
    return {
        "d_model": config.d_model,
        "encoder_layers": config.num_layers,
        "decoder_layers": config.decoder_layers,
        "encoder_ffn_dim": config.d_ff,
        "decoder_ffn_dim": config.d_ff,
        "encoder_attention_heads": config.num_heads,
        "decoder_attention_heads": config.num_heads,
        "activation_function": _activation(config),
        "scale_embedding": config.scale_embedding,
        "tie_word_embeddings": config.tie_embeddings,
        "dropout": config.dropout,
        "attention_dropout": config.attention_dropout,
    }


def _as_t5(trained: Trained) -> Converted:
    require_expressible(T5, trained, free=("d_k", "gated"), fixed=layouts.T5_SETTINGS)
    config, vocabulary, weights = trained.config.model, trained.vocabulary, ExportedWeights(trained)
    tensors = {
        name.theirs: name.to_theirs(weights.take_ungrouped(name.ours)) for name in layouts.t5_counterparts(config)
    }
    table = weights.take("embedding/table")
    tensors[layouts.T5_TABLES.shared] = layouts.t5_table(config).to_theirs(table)
    start_id = config.start_id
    if start_id is None:
        # T5 starts from a row, and has no bias to keep a new one out of the softmax. So an unused row is made zero.
        if "<0x00>" not in vocabulary.pieces:
            raise InputError(f"{T5} cannot express model.start_id = None with a vocabulary that needs its <unk>")
        start_id = vocabulary.unk_id
        tensors[layouts.T5_TABLES.shared][start_id] = 0
    is_tied = config.tie_embeddings and config.start_id is not None
    if not is_tied:
        tensors[layouts.OUTPUT_TABLE] = table if config.tie_embeddings else weights.take("embedding/output_table")
    weights.require_all_taken(T5)
    ours = config.model_dump() | {"num_decoder_layers": config.decoder_layers}
    ours["d_k"] = ours["d_v"] = config.key_size
    activation = _activation(config)
    theirs = {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        **{key: ours[name] for name, key in layouts.T5_KEYS.items()},
        "feed_forward_proj": f"gated-{activation.removesuffix('_new')}" if config.gated else activation,
        "dense_act_fn": activation,
        "tie_word_embeddings": is_tied,  # which also says whether the output is scaled
        **_prefixes(trained),
    }
    pad_id = min(vocabulary.banned_ids, default=vocabulary.unk_id)
    return Converted(theirs, tensors, vocabulary.pieces, pad_id, start_id)


def _activation(config: ModelConfig) -> str:
    return next(theirs for theirs, ours in layouts.ACTIVATIONS.items() if ours == config.activation)


def _prefixes(trained: Trained) -> dict[str, Any]:
    """The keys of the config under which T5 lists them, and `import` finds them again."""
    vocabulary = trained.vocabulary
    if not isinstance(vocabulary, T5Vocabulary):
        return {}
    source, target = trained.config.data.languages or (ANY_LANGUAGE, None)
    by_target = vocabulary.target_prefixes or ({target: vocabulary.source_prefix} if target else {})
    if not by_target:
        return {"prefix": f"{vocabulary.source_prefix} ".lstrip()}
    return {
        "task_specific_params": {
            f"translation_{source}_to_{language}".replace("-", "_"): {"prefix": f"{prefix} ".lstrip()}
            for language, prefix in by_target.items()
        }
    }


def _write_tokenizer(trained: Trained, model: Converted, folder: Path) -> None:
    """T5's tokenizer knows no byte pieces, and has <unk> at id 2. Marian's runs SentencePiece, and serves for all."""
    vocabulary = trained.vocabulary
    settings: dict[str, Any] = {
        "eos_token": model.pieces[vocabulary.eos_id],
        "unk_token": model.pieces[vocabulary.unk_id],
        "pad_token": model.pieces[model.pad_id],
        "split_special_tokens": True,  # a literal </s> stays text
        "clean_up_tokenization_spaces": False,
        "model_max_length": MAX_POSITIONS,
    }
    if isinstance(vocabulary, T5Vocabulary):
        name, _ = T5Vocabulary.FILES
        files.write(folder / name, vocabulary.files[name])
    if isinstance(vocabulary, T5Vocabulary) and vocabulary.unk_id == 2 and "<0x00>" not in vocabulary.pieces:
        settings |= {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}
    else:
        # It looks a leading tag such as >>de<< up as it is, without SentencePiece's space.
        tags = {SPACE + target_tag(each): target_tag(each) for each in target_languages(vocabulary.tags)}
        files.write_json(folder / "vocab.json", {tags.get(piece, piece): i for i, piece in enumerate(model.pieces)})
        write_sentencepiece(trained, folder)
        source_lang, target_lang = trained.config.data.languages or (None, None)
        settings |= {"tokenizer_class": "MarianTokenizer", "source_lang": source_lang, "target_lang": target_lang}
    files.write_json(folder / "tokenizer_config.json", settings)


def _generation_config(trained: Trained, model: Converted) -> dict[str, Any]:
    vocabulary, decode = trained.vocabulary, trained.config.decode
    generation = {
        "bad_words_ids": [[token] for token in sorted({model.pad_id, *vocabulary.banned_ids})],
        "begin_suppress_tokens": [vocabulary.eos_id],
        "num_beams": decode.beam_size,
        "length_penalty": power_alpha(decode),
        "max_length": longest_output(trained.config),
        "early_stopping": decode.early_stopping and decode.beam_size > 1,
        "min_length": decode.min_length,
        "no_repeat_ngram_size": decode.no_repeat_ngram,
    }
    if isinstance(vocabulary, BartVocabulary) or (vocabulary.forced_length and not vocabulary.needs_target_tag):
        [[generation["forced_bos_token_id"], _]] = vocabulary.encode([""], "target")
    if vocabulary.absent_ids:
        generation["renormalize_logits"] = True
    return generation
