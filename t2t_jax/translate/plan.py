"""The options of a search. `SearchPlan.resolve` checks and settles them all, and what follows reads only the plan."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import from_tag, is_group, join_pair, language_code, same_language
from t2t_jax.config import Config, DecodeConfig
from t2t_jax.config.schema import MAX_BEAM_SIZE
from t2t_jax.data.tags import find_target_tag, target_languages
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.decode.programs import Sampling, Search
from t2t_jax.tasks import Task, task_for
from t2t_jax.text.glossary import Glossary
from t2t_jax.text.spelling import Speller

Split = Literal["sentences", "long"]
GlossarySource = Mapping[str, str] | Sequence[files.PathLike] | files.PathLike
MAX_LANGUAGES_NAMED = 30  # in one message
BEAM_OPTIONS = ("search", "beam_size", "alpha", "length_penalty", "min_length_ratio")  # not for random draws


class SearchOptions(TypedDict, total=False):
    """Every option, as `Translator.search` describes it. The commands pass on the flags that have these names.

    One that is named after a `decode` setting takes that setting's place in the plan.
    """

    search: Literal["exact", "fast"] | None
    beam_size: int | None
    alpha: float | None
    length_penalty: str | None
    min_length_ratio: float | None
    max_extra_length: int | None
    min_length: int | None
    max_length: int | None
    no_repeat_ngram: int | None
    truncate: bool
    nbest: int
    mbr: int | None
    sampling: Sampling | None
    split: Split | None
    to: str | None
    glossary: GlossarySource | None
    details: bool
    prefixes: Sequence[str] | None
    first_line: int


@dataclasses.dataclass(frozen=True)
class SearchPlan:
    """How some lines are to be translated, with every default applied."""

    search: Search
    seed: int  # for sampling
    kept_by_mbr: int | None  # how many of the search's hypotheses MBR keeps; None without it
    split: Split
    target_tag: str | None  # for the lines that have none of their own
    source_language: str | None
    target_language: str | None  # for the lines that have no tag
    speller: Speller | None  # None if the model is to see each line as it is written
    glossary: Glossary | None
    reads_terms: bool  # whether the model was trained to take a wanted term in its source
    max_source_tokens: int  # that the model takes at once
    when_too_long: Literal["pieces", "truncate", "refuse"]  # what is done with a source that has more
    more_room: int  # the `max_extra_length` of a second search, for output that needs it; 0 if the limit is final
    details: bool
    prefixes: Sequence[str] | None  # one for each line
    first_line: int

    @classmethod
    def resolve(
        cls, options: SearchOptions, config: Config, vocabulary: Vocabulary, *, splits_by_default: bool = False
    ) -> "SearchPlan":
        """The plan for a model with this config and vocabulary. `translate` splits lines by default."""
        if unknown := sorted(options.keys() - SearchOptions.__annotations__.keys()):
            raise TypeError(f"{unknown[0]!r} is no search option; they are {', '.join(SearchOptions.__annotations__)}")
        task = task_for(config)
        sampling = options.get("sampling")
        if sampling:
            _refuse_beam_options(options)
        nbest = options.get("nbest", 1)
        if not 1 <= nbest <= MAX_BEAM_SIZE:
            raise InputError(f"nbest must be from 1 to {MAX_BEAM_SIZE}, not {nbest}")
        if (mbr := options.get("mbr")) is not None:
            _check_mbr(mbr, nbest, None if sampling else options.get("beam_size"), task)

        settings = {key: options.get(key) for key in DecodeConfig.model_fields}
        if settings["beam_size"] is None:
            settings["beam_size"] = max(config.decode.beam_size, mbr or nbest)
        decode = config.replace({f"decode.{key}": value for key, value in settings.items() if value is not None}).decode
        if nbest > decode.beam_size and not sampling:
            raise InputError(f"nbest must be from 1 to the beam size, {decode.beam_size}, not {nbest}")
        _, longest_target = config.data.length_limits
        limit_is_final = not decode.more_room or decode.max_length or settings["max_extra_length"] is not None

        split = options.get("split") or (
            "sentences" if splits_by_default and nbest == 1 and task.takes_documents else "long"
        )
        if split not in ("sentences", "long"):
            raise InputError(f"split must be sentences or long, not {split!r}")
        if split == "sentences" and not task.takes_documents:
            raise InputError(f"a model for {config.data.task} takes each line whole", "give `split=long`")

        if options.get("truncate") and not task.reads_whole:
            raise InputError(f"a model for {config.data.task} splits a long line itself", "leave `truncate` out")

        source_language, target_language = (
            None if not tag or is_group(tag) else tag for tag in config.data.languages or (None, None)
        )
        constraint = task.constraint(vocabulary)
        search = Search(
            decode=decode,
            eos_id=vocabulary.eos_id,
            banned_ids=vocabulary.banned_ids + (constraint.banned_ids if constraint else ()),
            constraint=constraint,
            nbest=int(mbr or nbest),
            forced_length=vocabulary.forced_length,
            max_positions=position_limit(config),
            sampling=dataclasses.replace(sampling, seed=0) if sampling else None,
        )
        return cls(
            search=search,
            seed=sampling.seed if sampling else 0,
            kept_by_mbr=int(nbest) if mbr else None,
            split=split,
            target_tag=_target_tag(options.get("to"), target_language, vocabulary),
            source_language=source_language,
            target_language=target_language,
            speller=Speller(vocabulary, source_language) if split == "sentences" else None,
            glossary=_glossary(options, config),
            reads_terms="terms" in config.train.augment,
            max_source_tokens=config.data.max_length,
            when_too_long="truncate" if options.get("truncate") else "refuse" if task.reads_whole else "pieces",
            more_room=0 if limit_is_final or longest_target <= decode.max_extra_length else longest_target,
            details=options.get("details", False),
            prefixes=options.get("prefixes"),
            first_line=options.get("first_line", 1),
        )

    def steered(self, *, banned_id: int | None, forces_terms: bool) -> "SearchPlan":
        """The plan for a second search. With a forced term, no hypothesis is dropped before it has met the term."""
        search = self.search
        if banned_id is not None:
            search = dataclasses.replace(search, avoided_id=banned_id)
        if forces_terms and not (search.sampling or self.kept_by_mbr):
            search = dataclasses.replace(search, nbest=max(search.nbest, min(2, search.width)))
        return dataclasses.replace(self, search=search)


def position_limit(config: Config) -> int | None:
    """The most tokens on either side, for a model such as BART that has no position beyond its last."""
    return config.model.max_positions if config.model.embedding_norm else None


def _check_mbr(mbr: int, nbest: int, beam_size: int | None, task: Task) -> None:
    if not task.writes_text:
        raise InputError("`mbr` compares text by chrF, but this model writes no free text")
    if not 2 <= mbr <= MAX_BEAM_SIZE:
        raise InputError(f"`mbr` must be from 2 to {MAX_BEAM_SIZE}, not {mbr}")
    if nbest > mbr:
        raise InputError(f"`nbest={nbest}` asks for more than the {mbr} candidates of `mbr`")
    if beam_size is not None and beam_size < mbr:
        raise InputError(f"`beam_size={beam_size}` cannot give the {mbr} candidates of `mbr`", "leave it out")


def _refuse_beam_options(options: SearchOptions) -> None:
    """A beam of 1 is how other libraries ask for no beam, and so is no contradiction."""
    for name in BEAM_OPTIONS:
        if (value := options.get(name)) is not None and (name, value) != ("beam_size", 1):
            cause = f"`{name}={value}` is for beam search, but sampling, which a seed also turns on, takes its place"
            raise InputError(cause, "give one or the other")


def _glossary(options: SearchOptions, config: Config) -> Glossary | None:
    if (source := options.get("glossary")) is None:
        return None
    if not task_for(config).takes_documents:
        raise InputError(f"a model for {config.data.task} takes no `glossary`")
    from t2t_jax.translate.terms import read_glossary  # which loads the readers of corpora

    return read_glossary(source, for_target(config, options.get("to") if config.data.langs else None).data)


def for_target(config: Config, to: str | None) -> Config:
    """The target language also picks a table's column and BLEU's tokeniser. "und" is a language that is not known."""
    if to is None:
        return config
    source, _ = config.data.languages or ("und", None)
    return config.replace({"data.langs": join_pair(source, to.lower() if from_tag(to) else language_code(to))})


def _target_tag(to: str | None, usual_target: str | None, vocabulary: Vocabulary) -> str | None:
    """None if the model needs no tag, or if it is left to each line to bring its own."""
    offered = target_languages(vocabulary.tags)
    if not offered:
        if to and usual_target and not same_language(to, usual_target):
            raise InputError(f"`to={to}`: this model translates only into {usual_target}")
        return None
    if to is None and not vocabulary.needs_target_tag:
        return None
    language = to or (offered[0] if len(offered) == 1 else usual_target)
    tag = find_target_tag(language, vocabulary.tags) if language else None
    if to and tag is None:
        raise ask_for_target(vocabulary, to)
    return tag


def ask_for_target(vocabulary: Vocabulary, unknown: str | None = None) -> InputError:
    """The error that lists a multilingual model's target languages."""
    offered = target_languages(vocabulary.tags)
    choices = ", ".join(offered[:MAX_LANGUAGES_NAMED]) + (", …" if len(offered) > MAX_LANGUAGES_NAMED else "")
    remedy = f"choose one with `to`, not {unknown}" if unknown else "choose one with `to`"
    return InputError(f"this model translates into {choices}", remedy)
