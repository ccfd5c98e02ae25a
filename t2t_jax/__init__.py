"""The Transformer of "Attention Is All You Need", in JAX and Flax.

The names below are the public API. Each is imported when it is first used.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "batch": ("Batch", "Tokens", "pad"),
    "config": ("Config", "DataConfig", "DecodeConfig", "ModelConfig", "TrainConfig", "VocabConfig", "load_config"),
    "data.vocab": ("Vocabulary", "train_vocabulary"),
    "decoding.beam": ("beam_search", "length_penalty", "power_penalty"),
    "decoding.sampling": ("sample",),
    "decoding.search": ("Hypotheses",),
    "errors": ("InputError",),
    "evaluation": ("evaluate", "score_corpus"),
    "experiments.attention": ("AttentionMaps", "attention_maps"),
    "experiments.info": ("info",),
    "experiments.plan": ("plan",),
    "experiments.report": ("report",),
    "experiments.sweep": ("sweep_table3",),
    "inference": ("Sampling",),
    "model.attention": ("Memory", "MultiHeadAttention", "scaled_dot_product_attention"),
    "model.embedding": ("sinusoidal_positions",),
    "model.layers": ("DecoderLayer", "EncoderLayer", "FeedForward"),
    "model.transformer": ("Cache", "Transformer", "init_params"),
    "parallel": ("connect",),
    "scoring.bleu": ("score_translations",),
    "scoring.brackets": ("evalb",),
    "text.trees": ("Tree",),
    "training.loss": ("LossSums", "cross_entropy"),
    "training.optimizer": ("make_optimizer", "paper_schedule"),
    "training.run": ("prepare", "train"),
    "training.step": ("TrainState", "init_state", "train_step"),
    "translator": ("Translation", "Translator", "average", "import_marian", "load"),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
