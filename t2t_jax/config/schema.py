"""Every setting, with the paper's base model as the default. `docs/configuration.md` describes each."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from t2t_jax.base.errors import InputError
from t2t_jax.base.example import CorpusFormat
from t2t_jax.base.languages import split_pair
from t2t_jax.config.roles import Role


def _checked_pair(langs: str) -> str:
    split_pair(langs)
    return langs


def _split_names(names: Any) -> Any:
    if names is None:  # as `--set KEY=none` gives
        return ()
    return names.replace(",", " ").split() if isinstance(names, str) else names


MAX_BEAM_SIZE = 256
_AWAITS_AUTO = "train.auto has yet to choose the sizes, which are checked against each other once it has"
Count = Annotated[int, Field(ge=1, lt=2**31, strict=True)]
Index = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Fraction = Annotated[float, Field(ge=0, lt=1, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]
RowLength = Annotated[int, Field(ge=4, le=4096, strict=True)]
LanguagePair = Annotated[str, pydantic.AfterValidator(_checked_pair)]
Corpus = Annotated[tuple[str, ...], Field(min_length=1, max_length=2)]
Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_split_names)]
_Name = TypeVar("_Name")
_Choices = Annotated[
    tuple[_Name, ...],
    pydantic.BeforeValidator(_split_names),
    pydantic.AfterValidator(lambda names: tuple(sorted(set(names)))),  # their order means nothing
]
Augmentations = _Choices[Literal["case", "copies", "joins", "subwords", "terms", "typos"]]
FusedKernels = _Choices[Literal["auto", "feed_forward", "loss", "residual"]]
Selection = Literal[
    "last",
    "valid_loss",
    "valid_bleu",
    "valid_chrf",
    "valid_f1",
    "valid_rouge1",
    "valid_rouge2",
    "valid_rougeL",
    "valid_exact_match",
]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _from_numpy(cls, value: Any) -> Any:
        """A NumPy or JAX scalar counts as the Python number that it holds."""
        return value.item() if getattr(value, "shape", None) == () else value


class ModelConfig(_Section):
    """The `[model]` section: the network (paper, section 3)."""

    num_layers: Annotated[Count, Role.SHAPE] = 6
    num_decoder_layers: Annotated[Count | None, Role.SHAPE] = None
    d_model: Annotated[Count, Role.SHAPE] = 512
    d_ff: Annotated[Count, Role.SHAPE] = 2048
    num_heads: Annotated[Count, Role.SHAPE] = 8
    num_kv_heads: Annotated[Count | None, Role.SHAPE] = None
    d_k: Annotated[Count | None, Role.SHAPE] = None
    d_v: Annotated[Count | None, Role.SHAPE] = None
    dropout: Annotated[Fraction, Role.RECIPE] = 0.1
    attention_dropout: Annotated[Fraction, Role.RECIPE] = 0.0
    positions: Annotated[Literal["sinusoidal", "learned", "rotary", "relative", "fairseq"], Role.SHAPE] = "sinusoidal"
    max_positions: Annotated[Count, Role.SHAPE] = 512
    relative_buckets: Annotated[int, Field(ge=4, le=4096, strict=True), Role.SHAPE] = 32
    relative_distance: Annotated[RowLength, Role.SHAPE] = 128
    activation: Annotated[Literal["relu", "swish", "gelu", "gelu_tanh"], Role.SHAPE] = "relu"
    gated: Annotated[bool, Role.SHAPE] = False
    norm: Annotated[Literal["layer", "rms"], Role.SHAPE] = "layer"
    pre_norm: Annotated[bool, Role.SHAPE] = False
    embedding_norm: Annotated[bool, Role.SHAPE] = False
    scale_embedding: Annotated[bool, Role.SHAPE] = True
    norm_epsilon: Annotated[Positive, Role.SHAPE] = 1e-6
    init_scale: Annotated[NonNegative, Role.START] = 1.0
    attention_bias: Annotated[bool, Role.SHAPE] = False
    feed_forward_bias: Annotated[bool, Role.SHAPE] = True
    logits_bias: Annotated[bool, Role.SHAPE] = False
    tie_embeddings: Annotated[bool, Role.SHAPE] = True
    start_id: Annotated[Index | None, Role.SHAPE] = None
    fits_float16: Annotated[bool, Role.SHAPE] = True
    custom: Annotated[str | None, Role.SHAPE] = None
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Role.RUNTIME] = "auto"
    attention_kernel: Annotated[Literal["auto", "plain", "cudnn", "triton"], Role.RUNTIME] = "auto"
    fused_kernels: Annotated[FusedKernels, Role.RUNTIME] = ("auto",)
    remat: Annotated[bool, Role.RUNTIME] = False

    @property
    def decoder_layers(self) -> int:
        """N in the decoder."""
        return self.num_decoder_layers or self.num_layers

    @property
    def kv_heads(self) -> int:
        """The number of heads' keys and values, with its default filled in."""
        return self.num_kv_heads or self.num_heads

    @property
    def key_size(self) -> int:
        """d_k, with its default filled in."""
        return self.d_k or self.d_model // self.num_heads

    @property
    def value_size(self) -> int:
        """d_v, with its default filled in."""
        return self.d_v or self.d_model // self.num_heads

    @pydantic.model_validator(mode="after")
    def _check(self, info: pydantic.ValidationInfo) -> Self:
        if self.d_model % 2:
            raise ValueError("d_model must be even, since sines and cosines come in pairs")
        if self.relative_distance <= self.relative_buckets // 2:
            raise ValueError("relative_distance must be above half of relative_buckets, which hold one distance each")
        if self.embedding_norm and self.positions != "learned":
            raise ValueError("embedding_norm needs positions = 'learned'")
        if not (self.scale_embedding or self.embedding_norm):
            raise ValueError("scale_embedding = false needs embedding_norm, or the positions would drown the tokens")
        if info.context == _AWAITS_AUTO:
            return self
        if self.d_model % self.num_heads and not (self.d_k and self.d_v):
            raise ValueError(
                f"num_heads must divide d_model, unless d_k and d_v are given; {self.num_heads} does not "
                f"divide {self.d_model}"
            )
        if self.num_heads % self.kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads; {self.kv_heads} does not divide {self.num_heads}")
        if self.positions == "rotary" and self.key_size % 2:
            raise ValueError(f"rotary positions turn pairs of channels, so d_k must be even, not {self.key_size}")
        if self.attention_kernel == "cudnn" and self.positions == "relative":
            raise ValueError("attention_kernel 'cudnn' gives relative positions no gradient")
        if self.attention_kernel == "cudnn" and (self.key_size != self.value_size or self.attention_dropout):
            raise ValueError("attention_kernel 'cudnn' needs d_k = d_v and no attention_dropout")
        return self


class VocabConfig(_Section):
    """The `[vocab]` section: the vocabulary that both languages share (paper, section 5.1)."""

    size: Annotated[Count, Role.TOKENS] = 37_000
    grow: Annotated[Index, Role.TOKENS] = 0
    sample_sentences: Annotated[Count, Role.TOKENS] = 1_000_000
    file: Annotated[str | None, Role.FILES] = None
    unit: Annotated[Literal["piece", "word"], Role.TOKENS] = "piece"


class EvalSetConfig(_Section):
    """One table of `[[data.valid_sets]]` or `[[data.test_sets]]`."""

    files: Annotated[Corpus, pydantic.BeforeValidator(lambda files: [files] if isinstance(files, str) else files)]
    name: Annotated[str, Field(pattern=r"^[\w-]{1,60}$")] | None = None
    langs: LanguagePair | None = None


class CorpusConfig(EvalSetConfig):
    """One table of `[[data.corpora]]`."""

    weight: Annotated[float, Field(ge=1e-9, le=1e9, strict=True)] | None = None
    tag: Annotated[str, Field(pattern=r"^\S*\w\S*$", max_length=40)] | None = None


class DataConfig(_Section):
    """The `[data]` section: where the text comes from, and which training pairs are kept."""

    task: Annotated[Literal["translation", "text", "parsing"], Role.TASK] = "translation"
    dataset: Annotated[str | None, Role.CORPUS] = None
    langs: Annotated[LanguagePair | None, Role.TASK] = None
    train: Annotated[tuple[Corpus, ...], Role.FILES] = ()
    valid: Annotated[Corpus | None, Role.FILES] = None
    test: Annotated[Corpus | None, Role.FILES] = None
    corpora: Annotated[tuple[CorpusConfig, ...], Role.FILES] = ()
    valid_sets: Annotated[tuple[EvalSetConfig, ...], Role.FILES] = ()
    test_sets: Annotated[tuple[EvalSetConfig, ...], Role.FILES] = ()
    add_train: Annotated[bool, Role.CORPUS] = False
    holdout: Annotated[Index, Role.CORPUS] = 1000
    tags: Annotated[bool, Role.TASK] = False
    max_length: Annotated[RowLength, Role.TOKENS] = 256
    max_target_length: Annotated[RowLength | None, Role.TOKENS] = None
    packed_lengths: Annotated[tuple[RowLength, RowLength] | None, Role.RECIPE] = None
    max_ratio: Annotated[Annotated[float, Field(ge=1, strict=True)] | None, Role.TOKENS] = None
    drop_repeats: Annotated[bool, Role.CORPUS] = False
    drop_copies: Annotated[bool, Role.CORPUS] = False
    drop_leaks: Annotated[bool, Role.CORPUS] = False
    drop_wrong_language: Annotated[bool, Role.CORPUS] = False
    encoding: Annotated[str | None, Role.FILES] = None
    format: Annotated[CorpusFormat | None, Role.FILES] = None
    columns: Annotated[tuple[str, str] | None, Role.FILES] = None
    header: Annotated[bool | None, Role.FILES] = None

    @property
    def languages(self) -> tuple[str, str] | None:
        return split_pair(self.langs) if self.langs else None

    @property
    def length_limits(self) -> tuple[int, int]:
        """The most tokens of a source and of a target."""
        return self.max_length, self.max_target_length or self.max_length

    @property
    def row_lengths(self) -> tuple[int, int]:
        """The tokens in a packed source row and in a packed target row."""
        return self.packed_lengths or self.length_limits


class TrainConfig(_Section):
    """The `[train]` section: the optimizer and the run (paper, sections 5.2 to 5.4)."""

    auto: Annotated[bool, Role.RUNTIME] = False
    needs_init_from: Annotated[bool, Role.RUNTIME] = False
    steps: Annotated[Count, Role.DURATION] = 100_000
    batch_tokens: Annotated[Count, Role.RECIPE] = 25_000
    micro_batch_tokens: Annotated[Count | None, Role.RUNTIME] = None
    seed: Annotated[Index, Role.SEED] = 0
    label_smoothing: Annotated[Fraction, Role.RECIPE] = 0.1
    optimizer: Annotated[Literal["adam", "muon", "custom"], Role.OPTIMIZER] = "adam"
    objective: Annotated[Literal["cross_entropy", "simcut", "rdrop", "custom"], Role.OPTIMIZER] = "cross_entropy"
    consistency_weight: Annotated[Positive | None, Role.RECIPE] = None
    cut_rate: Annotated[Fraction, Role.RECIPE] = 0.05
    both_directions_steps: Annotated[Index, Role.RECIPE] = 0
    augment: Annotated[Augmentations, Role.RECIPE] = ()
    copy_rate: Annotated[Fraction, Role.RECIPE] = 0.15
    typo_rate: Annotated[Fraction, Role.RECIPE] = 0.15
    subword_rate: Annotated[Fraction, Role.RECIPE] = 0.1
    join_rate: Annotated[Fraction, Role.RECIPE] = 0.3
    schedule: Annotated[Literal["inverse_sqrt", "linear"], Role.RECIPE] = "inverse_sqrt"
    learning_rate: Annotated[Positive | None, Role.RECIPE] = None
    warmup_steps: Annotated[Count, Role.RECIPE] = 4000
    adam_b1: Annotated[Fraction, Role.RECIPE] = 0.9
    adam_b2: Annotated[Fraction, Role.RECIPE] = 0.98
    adam_epsilon: Annotated[Positive, Role.RECIPE] = 1e-9
    weight_decay: Annotated[NonNegative, Role.RECIPE] = 0.0
    max_grad_norm: Annotated[Positive | None, Role.RECIPE] = None
    freeze: Annotated[Names, Role.RECIPE] = ()
    lora_rank: Annotated[int, Field(ge=0, le=4096, strict=True), Role.OPTIMIZER] = 0
    lora_alpha: Annotated[Positive | None, Role.OPTIMIZER] = None
    lora_parts: Annotated[Names, Role.OPTIMIZER] = ()
    shard_weights: Annotated[bool, Role.RUNTIME] = False
    shard_optimizer: Annotated[bool, Role.RUNTIME] = False
    max_skipped: Annotated[Count, Role.RUNTIME] = 20
    log_every: Annotated[Count, Role.RUNTIME] = 100
    eval_every: Annotated[Count, Role.RUNTIME] = 5000
    checkpoint_every: Annotated[Count, Role.RUNTIME] = 1500
    keep_checkpoints: Annotated[Count, Role.RUNTIME] = 5
    average_last: Annotated[Count, Role.DURATION] = 5
    select: Annotated[Selection, Role.DURATION] = "last"
    patience: Annotated[Count | None, Role.DURATION] = None

    @property
    def passes(self) -> int:
        """How often each pair of a batch goes through the model."""
        return 2 if self.objective in ("simcut", "rdrop") else 1

    @property
    def is_sharded(self) -> bool:
        """Whether the devices share the weights and the optimizer's state between updates."""
        return self.shard_optimizer or self.shard_weights

    @property
    def augmented_shares(self) -> dict[str, float]:
        """The share of the pairs that gets each. None gets two, or a name that must be copied could be misspelt."""
        shares = {"copies": self.copy_rate, "terms": 0.08, "typos": self.typo_rate, "case": 0.06}
        return {name: share for name, share in shares.items() if name in self.augment}

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.both_directions_steps >= self.steps and not self.auto:
            raise ValueError(
                f"both_directions_steps is {self.both_directions_steps}, which leaves none of the {self.steps} steps "
                "for the wanted direction alone"
            )
        if (total := sum(self.augmented_shares.values())) > 1:
            raise ValueError(
                f"no pair gets two of {', '.join(self.augmented_shares)}, but their shares add up to {total:g}; "
                "lower copy_rate or typo_rate"
            )
        if (self.lora_alpha or self.lora_parts) and not self.lora_rank:
            raise ValueError("lora_alpha and lora_parts need a lora_rank, such as 8")
        if self.patience and self.select == "last":
            raise ValueError("patience needs a figure to watch; set select, such as to 'valid_loss'")
        if self.average_last > self.keep_checkpoints:
            raise ValueError(
                f"average_last is {self.average_last}, but keep_checkpoints keeps only {self.keep_checkpoints}"
            )
        return self


class DecodeConfig(_Section):
    """The `[decode]` section: the search (paper, section 6.1)."""

    beam_size: Annotated[int, Field(ge=1, le=MAX_BEAM_SIZE, strict=True), Role.SEARCH] = 4
    search: Annotated[Literal["exact", "fast"], Role.SEARCH] = "exact"
    alpha: Annotated[float, Field(ge=0, le=10, strict=True), Role.SEARCH] = 0.6
    choose_alpha: Annotated[bool, Role.SEARCH] = False
    length_penalty: Annotated[Literal["paper", "power"], Role.SEARCH] = "paper"
    min_length_ratio: Annotated[float, Field(ge=0, le=10, strict=True), Role.SEARCH] = 0.0
    max_extra_length: Annotated[int, Field(ge=0, le=4096, strict=True), Role.SEARCH] = 50
    min_length: Annotated[int, Field(ge=0, le=4096, strict=True), Role.SEARCH] = 0
    max_length: Annotated[Annotated[int, Field(ge=3, le=4096, strict=True)] | None, Role.SEARCH] = None
    no_repeat_ngram: Annotated[int, Field(ge=0, le=256, strict=True), Role.SEARCH] = 0
    early_stopping: Annotated[bool, Role.SEARCH] = False
    more_room: Annotated[bool, Role.SEARCH] = False
    paper_bleu: Annotated[bool, Role.SEARCH] = False


class Config(_Section):
    """All the settings of a run. It is frozen: `replace` makes a changed copy.

    Examples:
        >>> Config().replace({"train.steps": 10}).train.steps
        10
    """

    model: ModelConfig = ModelConfig()
    vocab: VocabConfig = VocabConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()

    _preset: str | None = None  # the one that was named, or that a file extends
    _preset_keys: frozenset[str] = frozenset()  # those whose value comes from a preset

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.train.both_directions_steps and len(set(self.data.row_lengths)) > 1:
            raise ValueError("train.both_directions_steps needs one data.max_length for both sides")
        return self

    def __eq__(self, other: object) -> bool:
        """Where the values came from makes no difference."""
        return isinstance(other, Config) and self.flat() == other.flat()

    def __hash__(self) -> int:
        return hash((self.model, self.vocab, self.data, self.train, self.decode))

    @property
    def rows_per_update(self) -> int:
        """Depends on no device count, so an update holds the same sentences on any hardware."""
        rows = max(1, self.train.batch_tokens // max(self.data.row_lengths))
        return rows if rows < 64 else rows - rows % 8  # accelerators come in eights

    def flat(self, *, only_set: bool = False) -> dict[str, Any]:
        """Returns the settings by dotted key. With `only_set`, it returns only those that were set explicitly."""
        return flatten(self.model_dump(mode="json", exclude_unset=only_set))

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """Returns a validated copy with some settings changed. `changes` maps dotted keys to new values."""
        return from_flat({**self.flat(only_set=True), **changes}, self._preset, self._preset_keys - set(changes))


def own_settings(config: Config) -> dict[str, Any]:
    """The settings that the user chose, and did not leave to a preset or to their default."""
    return {key: value for key, value in config.flat(only_set=True).items() if key not in config._preset_keys}


def preset_of(config: Config) -> str | None:
    return config._preset


def role_of(key: str) -> Role:
    """The role of a dotted key such as "model.d_model"."""
    section, name = key.split(".")
    field = type(getattr(Config(), section)).model_fields[name]
    [role] = [item for item in field.metadata if isinstance(item, Role)]
    return role


def settings_with(config: Config, *roles: Role) -> dict[str, Any]:
    """The dotted keys that have one of these roles, with their values in `config`."""
    return {key: value for key, value in config.flat().items() if role_of(key) in roles}


def settings_without(config: Config, *roles: Role) -> dict[str, Any]:
    return settings_with(config, *(role for role in Role if role not in roles))


def flatten(table: Mapping[str, Any]) -> dict[str, Any]:
    """{"model": {"d_model": 512}} gives {"model.d_model": 512}."""
    flat: dict[str, Any] = {}
    for name, section in table.items():
        if isinstance(section, dict):
            flat |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            flat[name] = section
    return flat


def from_flat(settings: Mapping[str, Any], preset: str | None = None, preset_keys: Iterable[str] = ()) -> Config:
    """The config with these dotted keys set. A mistake raises an `InputError` that names the key."""
    known = Config().flat()
    nested: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise InputError(f"unknown setting {key!r}; the nearest is {nearest!r}")
        section, name = key.split(".")
        nested.setdefault(section, {})[name] = value
    try:
        config = Config.model_validate(nested, context=_AWAITS_AUTO if settings.get("train.auto") is True else None)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        where = f"{key} = {settings[key]!r}" if key in settings else key
        if len(problem["loc"]) > 3 and isinstance(table := problem["loc"][2], int):
            where = f"{key}, table {table + 1}, {problem['loc'][3]}"
        message = problem["msg"].removeprefix("Value error, ")
        raise InputError(f"{where}: {message}" if where else message) from error
    config._preset, config._preset_keys = preset, frozenset(preset_keys)
    return config
