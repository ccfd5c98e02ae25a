"""CTranslate2 models, written straight into its specification, so that PyTorch is not needed."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from t2t_jax import files
from t2t_jax.convert.marian import MAX_POSITIONS, NEVER, refuse, write_sentencepiece
from t2t_jax.errors import InputError, require
from t2t_jax.model.positions import sinusoidal_positions
from t2t_jax.model.transformer import Params
from t2t_jax.storage.model_folder import Trained


def export(trained: Trained, folder: Path, quantization: str) -> None:
    """The model takes pieces from `source.spm`, adds the end token itself, and gives pieces of `target.spm`."""
    config, vocabulary, params = trained.config.model, trained.vocabulary, trained.params
    if quantization not in ("float32", "float16", "int8"):
        raise InputError(f"quantization must be float32, float16 or int8, not {quantization!r}")
    refuse("CTranslate2", config)
    specs = require("ctranslate2.specs", "export")
    spec = specs.TransformerSpec.from_config(
        (config.num_layers, config.decoder_layers),
        config.num_heads,
        pre_norm=config.pre_norm,
        activation=specs.Activation[config.activation.upper()],
    )
    embedding = params["embedding"]
    if config.positions == "learned":
        positions = embedding["positions"].take(np.arange(MAX_POSITIONS), 0, mode="clip") * config.d_model**0.5
    else:
        positions = np.array(sinusoidal_positions(np.arange(MAX_POSITIONS), config.d_model))  # type: ignore[arg-type]
    for name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.position_encodings.encodings = positions
        if config.pre_norm:
            _norm(stack.layer_norm, params[f"{name}_norm"])
        for i, layer in enumerate(stack.layer):
            _layer(layer, params[f"{name}_{i}"])
    table = np.array(embedding["table"])
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = spec.decoder.projection.weight = table
    if config.logits_bias or vocabulary.banned_ids:
        spec.decoder.projection.bias = np.array(embedding.get("bias", np.zeros(len(table))), np.float32)
        spec.decoder.projection.bias[list(vocabulary.banned_ids)] = NEVER
    spec.decoder.start_from_zero_embedding = config.start_id is None

    pieces, eos = vocabulary.pieces, vocabulary.pieces[vocabulary.eos_id]
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.unk_token, spec.config.bos_token, spec.config.eos_token = pieces[vocabulary.unk_id], eos, eos
    spec.config.decoder_start_token = eos if config.start_id is None else pieces[config.start_id]
    spec.config.add_source_eos, spec.config.layer_norm_epsilon = True, config.norm_epsilon
    spec.validate()
    spec.optimize(quantization)
    write_sentencepiece(trained, folder)
    with tempfile.TemporaryDirectory() as scratch:
        spec.save(scratch)
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == "model.bin"):
            files.copy(file, folder / file.name)


def _layer(spec: Any, params: Params) -> None:
    blocks: list[tuple] = [(spec.self_attention, "self", (("query", "key", "value"), ("output",)))]
    if "cross_attention" in params:
        blocks.append((spec.attention, "cross", (("query",), ("key", "value"), ("output",))))
    for block, kind, groups in blocks:
        _norm(block.layer_norm, params[f"{kind}_residual"]["norm"])
        for linear, names in zip(block.linear, groups, strict=True):
            _linear(linear, *(params[f"{kind}_attention"][name] for name in names))
    _norm(spec.ffn.layer_norm, params["feed_residual"]["norm"])
    _linear(spec.ffn.linear_0, params["feed_forward"]["inner"])
    _linear(spec.ffn.linear_1, params["feed_forward"]["output"])


def _linear(spec: Any, *parts: Params) -> None:
    spec.weight = np.ascontiguousarray(np.concatenate([part["kernel"].T for part in parts]))
    if "bias" in parts[0]:
        spec.bias = np.concatenate([part["bias"] for part in parts])


def _norm(spec: Any, params: Params) -> None:
    spec.gamma, spec.beta = np.array(params["scale"]), np.array(params["bias"])
