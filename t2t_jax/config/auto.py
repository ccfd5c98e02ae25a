"""The rule by which `train.auto` chooses settings for a corpus. `docs/own-data.md` shows the main sizes."""

import logging
import math
from typing import Any, NamedTuple

from t2t_jax.base.errors import InputError
from t2t_jax.config.schema import Config, own_settings

log = logging.getLogger(__name__)


class CorpusProfile(NamedTuple):
    """What the rule knows of the text that will be trained on. Lengths are in UTF-8 bytes, which suit any script."""

    text_bytes: int  # of both sides
    long_sentence_bytes: int  # only one pair in a hundred has a longer side
    alphabet: int  # the number of different characters
    has_tags: bool
    long_valid_tokens: int = 0  # the same of the validation pairs, in tokens, once there is a vocabulary


class Size(NamedTuple):
    """A row of the rule."""

    most_megabytes: float
    vocabulary: int
    layers: int
    d_model: int
    dropout: float
    objective: str
    both_directions: float  # the share of the steps
    batch_tokens: int
    steps: int
    learning_rate: float
    copy_rate: float = 0.15
    typo_rate: float = 0.15
    join_rate: float = 0.0


SIZES = (
    Size(0.4, 1024, 2, 128, 0.1, "cross_entropy", 0, 1024, 4000, 0.005, copy_rate=0.45, typo_rate=0.1, join_rate=0.5),
    Size(1.5, 2048, 2, 128, 0.05, "cross_entropy", 0, 1024, 7000, 0.005, copy_rate=0.45, typo_rate=0.1, join_rate=0.5),
    Size(4, 4096, 3, 128, 0.03, "simcut", 0, 2048, 5000, 0.005, copy_rate=0.35, typo_rate=0.35, join_rate=0.3),
    Size(8, 4096, 3, 192, 0.15, "cross_entropy", 0, 2048, 6000, 0.004),  # width in place of a second pass
    Size(40, 8192, 4, 256, 0.2, "simcut", 0.3, 4096, 25_000, 0.003),
    Size(200, 16_384, 6, 512, 0.2, "simcut", 0.3, 8192, 50_000, 0.0015),
    Size(2000, 32_768, 6, 512, 0.1, "cross_entropy", 0, 25_000, 100_000, 0.001),
    Size(math.inf, 32_768, 6, 1024, 0.1, "cross_entropy", 0, 25_000, 300_000, 0.0007),
)
# The task `text` has one language and no augmentation. Few pieces, each seen often, then teach it to copy rare words.
SMALL_TEXT = Size(4, 1024, 2, 128, 0.05, "cross_entropy", 0, 1024, 7000, 0.005)
WHOLE_INPUT, LONG_WHOLE_INPUT = 1024, 4096  # its `data.max_length`
BYTES_A_TOKEN = 3  # with a small vocabulary; a large one has longer tokens
SHORTEST_ROW, LONGEST_ROW = 64, 256
CONSISTENCY_WEIGHT = 1.0  # with SimCut's published 3, runs as short as these underfit
AUGMENT = "copies,typos"  # a glossary does better without `terms`, `translate` sees to case, and `subwords` lost chrF
VALIDATIONS = 20
LIKE_WMT14_ENDE = CorpusProfile(text_bytes=1_400_000_000, long_sentence_bytes=500, alphabet=200, has_tags=False)


def fit_to_corpus(config: Config, corpus: CorpusProfile, kept: dict[str, Any] | None = None) -> Config:
    """Fills in what `train.auto` leaves open, and turns it off. The user's own settings stay.

    `kept` are the values that a run began with, which hold whatever the rule says today.
    """
    if not config.train.auto:
        return config
    try:
        return config.replace(_choices(config, corpus) | own_settings(config) | (kept or {}) | {"train.auto": False})
    except InputError as error:
        raise InputError(f"{error} (with what train.auto chose, which your own settings override)") from error


def chosen_keys(config: Config) -> set[str]:
    """The settings that `train.auto` decides, unless the user does."""
    return {"train.auto", *_choices(config, LIKE_WMT14_ENDE)} if config.train.auto else set()


def longest_row(config: Config) -> int:
    """The most tokens that a training sentence can have, whatever the corpus."""
    longest = LONG_WHOLE_INPUT if config.data.task == "text" else LONGEST_ROW
    return max(own_settings(config).get("data.max_length", longest), config.data.max_target_length or 0)


def row_length(config: Config, long_sentence_bytes: int, long_valid_tokens: int = 0) -> int:
    """`data.max_length`, for the long sentences of training and of validation."""
    if config.data.task == "text":  # Its rows are fitted to the corpus, so a high limit costs nothing.
        is_long = long_sentence_bytes > WHOLE_INPUT
        return own_settings(config).get("data.max_length", LONG_WHOLE_INPUT if is_long else WHOLE_INPUT)
    tokens = 32 * math.ceil(max(long_sentence_bytes / BYTES_A_TOKEN, long_valid_tokens) / 32)
    return own_settings(config).get("data.max_length", min(max(tokens, SHORTEST_ROW), LONGEST_ROW))


def fit_to_example(config: Config) -> Config:
    """For the tools that read no data."""
    if config.train.auto:
        log.info("train.auto needs data, so this is for a corpus of WMT's size; `info` shows a work folder's choices")
    return fit_to_corpus(config, LIKE_WMT14_ENDE)


def describe_choices(config: Config, corpus: CorpusProfile) -> str:
    """What `fit_to_corpus` chooses, as overrides."""
    own = own_settings(config)
    chosen = [f"{key}={value}" for key, value in _choices(config, corpus).items() if key not in own]
    return f"chosen for {corpus.text_bytes / 1e6:,.1f} MB of text (your own settings override any): {' '.join(chosen)}"


def _size_for(config: Config, corpus: CorpusProfile) -> Size:
    is_text = config.data.task == "text"
    sizes = (SMALL_TEXT, *SIZES) if is_text else SIZES
    size = next(size for size in sizes if corpus.text_bytes <= size.most_megabytes * 1e6)
    if is_text:  # An update must hold several inputs, however long they are.
        return size._replace(batch_tokens=max(size.batch_tokens, 1024 * (2 * corpus.long_sentence_bytes // 1024)))
    return size


def _choices(config: Config, corpus: CorpusProfile) -> dict[str, Any]:
    """A value that follows from another follows from the user's, if there is one."""
    size, own = _size_for(config, corpus), own_settings(config)
    d_model, steps = own.get("model.d_model", size.d_model), own.get("train.steps", size.steps)
    layers = own.get("model.num_layers", size.layers)
    augment = f"{AUGMENT},joins" if own.get("train.join_rate", size.join_rate) else AUGMENT
    can_reverse = not corpus.has_tags and not config.data.max_target_length
    return {
        "vocab.size": size.vocabulary + corpus.alphabet // 128 * 128,  # a large alphabet must not crowd out words
        "data.max_length": row_length(config, corpus.long_sentence_bytes, corpus.long_valid_tokens),
        "model.num_layers": layers,
        "model.pre_norm": layers >= 3,  # at these rates, three post-norm layers learn long sentences slowly
        "model.d_model": d_model,
        "model.d_ff": 4 * d_model,
        "model.num_heads": math.gcd(d_model, max(4, d_model // 64)),
        "model.dropout": size.dropout,
        "train.objective": size.objective,
        "train.consistency_weight": CONSISTENCY_WEIGHT,
        "train.batch_tokens": size.batch_tokens,
        "train.steps": steps,
        "train.both_directions_steps": int(steps * size.both_directions) if can_reverse else 0,
        "train.augment": augment,
        "train.copy_rate": size.copy_rate,
        "train.typo_rate": size.typo_rate,
        "train.join_rate": size.join_rate,
        "train.learning_rate": size.learning_rate,
        "train.warmup_steps": math.ceil(steps / 30),
        "train.eval_every": math.ceil(steps / VALIDATIONS),
    }
