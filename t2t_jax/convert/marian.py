"""Marian models in transformers' format, which is how OPUS-MT is published."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from t2t_jax import files
from t2t_jax.config import Config, ModelConfig
from t2t_jax.data.vocab import MarianVocabulary
from t2t_jax.errors import InputError, require
from t2t_jax.model.transformer import Transformer
from t2t_jax.storage.model_folder import Trained, check_params
from t2t_jax.text.languages import join_pair

log = logging.getLogger(__name__)
Tensors = dict[str, np.ndarray]
EPSILON = 1e-5  # of Marian's LayerNorm, which is not a setting there
NEVER = -1e4  # a logit that float16 can hold
MAX_POSITIONS = 1024
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
TIED = (
    "model.shared.weight",
    "model.encoder.embed_tokens.weight",
    "model.decoder.embed_tokens.weight",
    "lm_head.weight",
)


def _correspondence(config: ModelConfig) -> Iterator[tuple[str, str, int | None]]:
    """Our name, Marian's name, and which axis of ours runs over d_model's channels, for every layer."""
    for stack, count in (("encoder", config.num_layers), ("decoder", config.decoder_layers)):
        for i in range(count):
            ours, theirs = f"{stack}_{i}", f"model.{stack}.layers.{i}"
            linears, norms = {"feed_forward/inner": "fc1", "feed_forward/output": "fc2"}, {"feed": "final"}
            for kind, block in (("self", "self_attn"), ("cross", "encoder_attn"))[: 1 + (stack == "decoder")]:
                norms[kind] = block
                for part, short in (("query", "q"), ("key", "k"), ("value", "v"), ("output", "out")):
                    linears[f"{kind}_attention/{part}"] = f"{block}.{short}_proj"
            for name, other in linears.items():
                writes = name.endswith("output")
                yield f"{ours}/{name}/kernel", f"{theirs}.{other}.weight", int(writes)
                yield f"{ours}/{name}/bias", f"{theirs}.{other}.bias", 0 if writes else None
            for name, other in norms.items():
                yield f"{ours}/{name}_residual/norm/scale", f"{theirs}.{other}_layer_norm.weight", 0
                yield f"{ours}/{name}_residual/norm/bias", f"{theirs}.{other}_layer_norm.bias", 0


def _halves(d_model: int) -> np.ndarray:
    """Our channels in Marian's order, which has all the sines and then all the cosines."""
    return np.arange(d_model).reshape(-1, 2).T.ravel()


def refuse(target: str, config: ModelConfig, **required: Any) -> None:
    """Names the settings that `target` cannot express: its heads always divide d_model."""
    wrong = [
        f"model.{key} = {getattr(config, key)}" for key, value in required.items() if getattr(config, key) != value
    ]
    for key, size in (("d_k", config.key_size), ("d_v", config.value_size)):
        wrong += [f"model.{key} = {size}"] if size * config.num_heads != config.d_model else []
    if wrong:
        raise InputError(f"{target} cannot express {', '.join(wrong)}")


def export(trained: Trained, folder: Path) -> None:
    """Writes a folder for `AutoModelForSeq2SeqLM` and `AutoTokenizer`."""
    config, vocabulary, params = (trained.config.model, trained.vocabulary, flatten_dict(trained.params, sep="/"))
    refuse("transformers' Marian", config, pre_norm=False, positions="sinusoidal")
    if config.norm_epsilon != EPSILON:
        log.warning(f"model.norm_epsilon is {config.norm_epsilon} and Marian's {EPSILON}, so outputs differ slightly")
    order, tensors = _halves(config.d_model), {}
    for ours, theirs, axis in _correspondence(config):
        x = params.get(ours, np.zeros(config.d_model))  # the paper's attention has no biases
        tensors[theirs] = (x if axis is None else x.take(order, axis)).T

    # The decoder starts from <pad>'s row, which comes last unless the vocabulary has one, and is banned.
    pieces = list(vocabulary.pieces)
    pieces += [] if "<pad>" in pieces else ["<pad>"]
    pad, added = pieces.index("<pad>"), len(pieces) - len(vocabulary)
    table = np.pad(params["embedding/table"][:, order], ((0, added), (0, 0)))
    bias = np.pad(params.get("embedding/bias", np.zeros(len(vocabulary))), (0, added), constant_values=NEVER)
    if config.start_id is None:
        table[pad] = 0
    tensors |= {TIED[0]: table, "final_logits_bias": bias[None]}

    start = pad if config.start_id is None else config.start_id
    ids = {"pad_token_id": pad, "decoder_start_token_id": start, "eos_token_id": vocabulary.eos_id}
    ids["forced_eos_token_id"] = vocabulary.eos_id
    stacks = {
        f"{stack}_{key}": value
        for stack, layers in (("encoder", config.num_layers), ("decoder", config.decoder_layers))
        for key, value in (("layers", layers), ("ffn_dim", config.d_ff), ("attention_heads", config.num_heads))
    }
    source_lang, target_lang = trained.config.data.languages or (None, None)
    documents = {
        "vocab.json": {piece: i for i, piece in enumerate(pieces)},
        "tokenizer_config.json": {
            "tokenizer_class": "MarianTokenizer",
            "source_lang": source_lang,
            "target_lang": target_lang,
            "eos_token": pieces[vocabulary.eos_id],
            "unk_token": pieces[vocabulary.unk_id],
            "split_special_tokens": True,  # a literal </s> stays text
            "clean_up_tokenization_spaces": False,
            "model_max_length": MAX_POSITIONS,
        },
        "generation_config.json": {
            **ids,
            "bad_words_ids": [[i] for i in sorted({pad, *vocabulary.banned_ids})],
            "begin_suppress_tokens": [vocabulary.eos_id],
            "num_beams": trained.config.decode.beam_size,
            "max_length": 512,
        },
        "config.json": {
            "model_type": "marian",
            "architectures": ["MarianMTModel"],
            "vocab_size": len(pieces),
            "d_model": config.d_model,
            "activation_function": config.activation,
            "scale_embedding": True,
            "max_position_embeddings": MAX_POSITIONS,
            "dropout": config.dropout,
            "attention_dropout": config.attention_dropout,
            **stacks,
            **ids,
        },
    }
    tensors = {name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items()}
    files.write(folder / WEIGHT_FILES[0], safetensors.numpy.save(tensors, {"format": "pt"}))
    write_sentencepiece(trained, folder)
    for name, document in documents.items():
        files.write_json(folder / name, document)


def write_sentencepiece(trained: Trained, folder: Path) -> None:
    stored = trained.vocabulary.files
    for name in MarianVocabulary.FILES[:2]:
        files.write(folder / name, stored.get(name) or next(iter(stored.values())))


def read(source: files.PathLike) -> Trained:
    folder = files.path(source)
    if not folder.is_dir():
        folder = _download(str(source))
    theirs, tokenizer, generation = (
        files.read_json(folder / name) if name == "config.json" or (folder / name).exists() else {}
        for name in ("config.json", "tokenizer_config.json", "generation_config.json")
    )
    config = _read_config(theirs | {"separate_vocabs": tokenizer.get("separate_vocabs", False)}, folder)
    vocabulary = MarianVocabulary(*(files.read(folder / name) for name in MarianVocabulary.FILES))
    if theirs.get("eos_token_id", 0) != vocabulary.eos_id:
        raise InputError(f"{folder}: eos_token_id = {theirs['eos_token_id']} is not the id of </s> in vocab.json")

    tensors = _read_tensors(folder)
    tables = [tensors.pop(name) for name in TIED if name in tensors]
    if not tables or not all(np.array_equal(table, tables[0]) for table in tables):
        raise InputError(f"{folder}: needs one matrix for both embeddings and lm_head (tie_word_embeddings)")
    order = np.argsort(_halves(config.model.d_model))
    try:
        params = {"embedding/table": tables[0][:, order]}
        params["embedding/bias"] = tensors.pop("final_logits_bias", np.zeros((1, len(tables[0])), np.float32))[0]
        for ours, name, axis in _correspondence(config.model):
            x = tensors.pop(name).T
            params[ours] = x if axis is None else x.take(order, axis)
        start = theirs.get("decoder_start_token_id", vocabulary.banned_ids[0])
        start_id = start if tables[0][start].any() else None
    except (KeyError, IndexError) as error:
        raise InputError(f"{folder}: the weights do not match config.json ({error})") from error
    if unknown := [name for name in tensors if "embed_positions" not in name]:
        raise InputError(f"{folder}: has weights that are not supported, such as {unknown[0]}")

    generation = theirs | generation
    config = config.replace(
        {
            "model.start_id": start_id,
            "vocab.size": len(vocabulary),
            "data.langs": join_pair(tokenizer.get("source_lang"), tokenizer.get("target_lang")),
            "decode.beam_size": generation.get("num_beams") or 4,
            "decode.length_penalty": "power",
            "decode.alpha": generation.get("length_penalty") or 1.0,
        }
    )
    tree = unflatten_dict(params, sep="/")
    check_params(tree, Transformer(config.model, len(vocabulary)), folder)
    return Trained(config, vocabulary, tree)


def _read_config(theirs: dict[str, Any], folder: Path) -> Config:
    # key: (the one value that is supported, the value that transformers takes if the key is absent)
    fixed = {
        "model_type": ("marian", None),
        "scale_embedding": (True, False),
        "decoder_ffn_dim": (theirs.get("encoder_ffn_dim", 4096), 4096),
        "decoder_attention_heads": (theirs.get("encoder_attention_heads", 16), 16),
        **dict.fromkeys(
            ("share_encoder_decoder_embeddings", "tie_word_embeddings", "static_position_embeddings"), (True, True)
        ),
        **dict.fromkeys(
            ("separate_vocabs", "normalize_before", "normalize_embedding", "add_final_layer_norm"), (False, False)
        ),
    }
    for key, (supported, default) in fixed.items():
        if theirs.get(key, default) != supported:
            raise InputError(f"{folder}: {key} = {json.dumps(theirs.get(key, default))} is not supported")
    activation = theirs.get("activation_function", "gelu")
    if activation not in ("relu", "swish", "silu", "gelu"):
        raise InputError(f"{folder}: activation_function = {json.dumps(activation)} is not supported")
    model = {
        "num_layers": theirs.get("encoder_layers", 12),
        "num_decoder_layers": theirs.get("decoder_layers", 12),
        "d_model": theirs.get("d_model", 1024),
        "d_ff": theirs.get("encoder_ffn_dim", 4096),
        "num_heads": theirs.get("encoder_attention_heads", 16),
        "dropout": theirs.get("dropout", 0.1),
        "activation": activation.replace("silu", "swish"),
        "norm_epsilon": EPSILON,
        "attention_bias": True,
        "logits_bias": True,
    }
    return Config().replace({f"model.{key}": value for key, value in model.items()})


def _read_tensors(folder: Path) -> Tensors:
    safe, pickled = (folder / name for name in WEIGHT_FILES)
    if not safe.exists() and not pickled.exists():
        raise InputError(f"{folder}: has neither {safe.name} nor {pickled.name} (sharded weights are not supported)")
    torch = None if safe.exists() else require("torch", "torch")
    try:
        if torch is None:
            return {name: _from_safetensors(view) for name, view in safetensors.deserialize(safe.read_bytes())}
        with pickled.open("rb") as stream:
            return {name: x.float().numpy() for name, x in torch.load(stream, "cpu", weights_only=True).items()}
    except Exception as error:  # the two loaders' errors have no common class
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{pickled if torch else safe}: cannot be read as plain tensors ({cause})") from error


def _from_safetensors(view: dict[str, Any]) -> np.ndarray:
    """safetensors' own NumPy reader refuses bfloat16, which JAX has taught NumPy."""
    dtype = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}[view["dtype"]]
    return np.frombuffer(view["data"], dtype).reshape(view["shape"]).astype(np.float32)


def _download(name: str) -> Path:
    """Fetches one set of weights, where a repository often has them for four frameworks."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise InputError(f"{name}: is not a folder, nor a Hugging Face name such as Helsinki-NLP/opus-mt-en-de")
    hub = require("huggingface_hub", "hub")

    def fetch(file: str) -> str | None:
        try:
            return hub.hf_hub_download(name, file)
        except Exception as error:
            if isinstance(error, hub.errors.EntryNotFoundError) and file != "config.json":
                return None
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(f"{name}: is not a folder, and Hugging Face does not give it ({cause})") from error

    folder = Path(str(fetch("config.json"))).parent
    _read_config(files.read_json(folder / "config.json"), Path(name))  # refuses before the large download
    for file in (*MarianVocabulary.FILES, "tokenizer_config.json", "generation_config.json"):
        fetch(file)
    any(map(fetch, WEIGHT_FILES))
    return folder
