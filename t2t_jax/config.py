"""Every setting, with the paper's base model as the default, and how settings are read from TOML."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from t2t_jax import files
from t2t_jax.errors import InputError
from t2t_jax.text.lines import read_lines

MAX_BEAM_SIZE = 256
Count = Annotated[int, Field(ge=1, lt=2**31, strict=True)]
Index = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Fraction = Annotated[float, Field(ge=0, lt=1, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]
Corpus = Annotated[tuple[str, ...], Field(min_length=1, max_length=2)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class ModelConfig(_Section):
    """The network. `docs/configuration.md` describes each key of each section."""

    num_layers: Count = 6
    num_decoder_layers: Count | None = None
    d_model: Count = 512
    d_ff: Count = 2048
    num_heads: Count = 8
    d_k: Count | None = None
    d_v: Count | None = None
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.0
    positions: Literal["sinusoidal", "learned"] = "sinusoidal"
    max_positions: Count = 512
    activation: Literal["relu", "swish", "gelu"] = "relu"
    pre_norm: bool = False
    norm_epsilon: Positive = 1e-6
    init_scale: NonNegative = 1.0
    attention_bias: bool = False
    logits_bias: bool = False
    start_id: Index | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    attention_kernel: Literal["plain", "cudnn"] = "plain"

    @property
    def decoder_layers(self) -> int:
        return self.num_decoder_layers or self.num_layers

    @property
    def key_size(self) -> int:
        return self.d_k or self.d_model // self.num_heads

    @property
    def value_size(self) -> int:
        return self.d_v or self.d_model // self.num_heads

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.d_model % 2:
            raise ValueError("d_model must be even, since sines and cosines come in pairs")
        if self.d_model % self.num_heads and not (self.d_k and self.d_v):
            raise ValueError("num_heads must divide d_model, unless d_k and d_v are given")
        if self.attention_kernel == "cudnn" and (self.key_size != self.value_size or self.attention_dropout):
            raise ValueError("attention_kernel 'cudnn' needs d_k = d_v and no attention_dropout")
        return self


class VocabConfig(_Section):
    """The joint vocabulary."""

    size: Count = 37_000
    sample_sentences: Count = 1_000_000
    file: str | None = None
    unit: Literal["piece", "word"] = "piece"


class DataConfig(_Section):
    """Where the text comes from, and which training pairs are kept."""

    task: Literal["translation", "parsing"] = "translation"
    dataset: str | None = None
    langs: Annotated[str, Field(pattern=r"^[A-Za-z_0-9]+-[A-Za-z_0-9]+$")] | None = None
    train: tuple[Corpus, ...] = ()
    valid: Corpus | None = None
    test: Corpus | None = None
    add_train: bool = False
    holdout: Index = 1000
    tags: bool = False
    max_length: Annotated[int, Field(ge=4, le=4096, strict=True)] = 256
    max_target_length: Annotated[int, Field(ge=4, le=4096, strict=True)] | None = None
    max_ratio: Annotated[float, Field(ge=1, strict=True)] | None = None
    encoding: str | None = None
    format: Literal["text", "sgml", "tsv", "csv", "jsonl", "tmx"] | None = None
    columns: tuple[str, str] | None = None
    header: bool | None = None

    @property
    def languages(self) -> tuple[str, str] | None:
        source, _, target = (self.langs or "").partition("-")
        return (source, target) if target else None

    @property
    def row_lengths(self) -> tuple[int, int]:
        return self.max_length, self.max_target_length or self.max_length


class TrainConfig(_Section):
    """The optimizer and the run."""

    steps: Count = 100_000
    batch_tokens: Count = 25_000
    micro_batch_tokens: Count | None = None
    seed: Index = 0
    label_smoothing: Fraction = 0.1
    optimizer: Literal["adam", "muon"] = "adam"
    schedule: Literal["inverse_sqrt", "linear"] = "inverse_sqrt"
    learning_rate: Positive | None = None
    warmup_steps: Count = 4000
    adam_b1: Fraction = 0.9
    adam_b2: Fraction = 0.98
    adam_epsilon: Positive = 1e-9
    weight_decay: NonNegative = 0.0
    shard_optimizer: bool = False
    max_skipped: Count = 20
    log_every: Count = 100
    eval_every: Count = 5000
    checkpoint_every: Count = 1500
    keep_checkpoints: Count = 5
    average_last: Count = 5

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.average_last > self.keep_checkpoints:
            raise ValueError(
                f"average_last is {self.average_last}, but keep_checkpoints keeps only {self.keep_checkpoints}"
            )
        return self


class DecodeConfig(_Section):
    """The search."""

    beam_size: Annotated[int, Field(ge=1, le=MAX_BEAM_SIZE, strict=True)] = 4
    alpha: Annotated[float, Field(ge=0, le=10, strict=True)] = 0.6
    length_penalty: Literal["paper", "power"] = "paper"
    max_extra_length: Annotated[int, Field(ge=0, le=4096, strict=True)] = 50
    paper_bleu: bool = False


class Config(_Section):
    """All the settings of a run."""

    model: ModelConfig = ModelConfig()
    vocab: VocabConfig = VocabConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()

    @property
    def rows_per_update(self) -> int:
        """Depends on no device count, so an update holds the same sentences on any hardware."""
        rows = max(1, self.train.batch_tokens // max(self.data.row_lengths))
        return rows if rows < 64 else rows - rows % 8  # accelerators come in eights

    def flat(self, *, only_set: bool = False) -> dict[str, Any]:
        """The settings as {"model.d_model": 512, ...}; with `only_set`, less those left to their default."""
        return _flatten(self.model_dump(mode="json", exclude_unset=only_set))

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """A checked copy with the given dotted keys changed."""
        return _validate({**self.flat(only_set=True), **changes})


def presets() -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def load_config(source: files.PathLike, overrides: Iterable[str] = ()) -> Config:
    """Reads a preset or a TOML file, then applies overrides such as "train.steps=10"."""
    return _validate(_read(str(source), Path(), ()) | parse_overrides(overrides))


def restore_config(stored: Any, file: Path) -> Config:
    """The config that `model_dump` wrote into a work folder or a model folder."""
    try:
        return _validate(_flatten(dict(stored)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{file}: is damaged ({error})") from error


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Values are TOML; one that is not is text, and `none` clears a key."""
    settings = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise InputError(f"--set {override}: expected KEY=VALUE, such as train.steps=1000")
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            settings[key] = None if text.lower() in ("none", "null") else text
    return settings


def _read(source: str, folder: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    file = presets().get(source) or (files.path(source) if files.is_remote(source) else folder / source)
    if not file.exists():
        raise InputError(f"{file}: no such config file or preset; the presets are {', '.join(presets())}")
    if file.resolve() in seen:
        raise InputError(f"{file}: extends itself")
    text = "\n".join(read_lines(file))
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: is not valid TOML: {error}") from error
    parent = table.pop("extends", None)
    inherited = _read(str(parent), file.parent, (*seen, file.resolve())) if parent else {}
    return inherited | {key: None if value == "none" else value for key, value in _flatten(table).items()}


def _flatten(table: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, section in table.items():
        flat |= {f"{name}.{k}": v for k, v in section.items()} if isinstance(section, dict) else {name: section}
    return flat


def _validate(settings: Mapping[str, Any]) -> Config:
    known = Config().flat()
    nested: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise InputError(f"unknown setting {key!r}; the nearest is {nearest!r}")
        section, name = key.split(".")
        nested.setdefault(section, {})[name] = value
    try:
        return Config.model_validate(nested)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        where = f"{key} = {settings[key]!r}" if key in settings else key
        raise InputError(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from error
