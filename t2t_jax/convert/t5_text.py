"""How a T5 checkpoint reads text: its SentencePiece model, and the prefix that tells it what to do."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from t2t_jax.base import files
from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import join_pair, same_language, split_pair
from t2t_jax.convert.checkpoint import ForeignCheckpoint, ImportOptions
from t2t_jax.convert.tokenizer_json import as_sentencepiece
from t2t_jax.data.t5_vocab import SENTINEL, T5Vocabulary
from t2t_jax.data.tags import MADLAD_TAG, find_target_tag, target_tag
from t2t_jax.data.vocab import SPACE, Vocabulary, load_sentencepiece

log = logging.getLogger(__name__)
TOKENIZERS = ["T5Tokenizer", "T5TokenizerFast", "MT5Tokenizer", "MT5TokenizerFast", "MarianTokenizer"]
ANY_LANGUAGE = "und"
MAX_PREFIX_TOKENS = 64
MAX_PAIRS_NAMED = 10  # in one message
_ADDED = re.compile(r"<extra_id_\d+>")  # transformers has put these after the pieces


def read_sentencepiece(checkpoint: ForeignCheckpoint) -> bytes:
    """The content of `spiece.model`. transformers 5 saves only `tokenizer.json`, from which it is then made again."""
    settings = checkpoint.optional_json("tokenizer_config.json")
    for stated in (checkpoint.config, settings):
        checkpoint.require("tokenizer_class", stated.get("tokenizer_class") or TOKENIZERS[0], TOKENIZERS)
    original, tokenizer = checkpoint.find(T5Vocabulary.FILES[0]), checkpoint.optional_json("tokenizer.json")
    if not original and not tokenizer:
        raise InputError(f"{checkpoint.name}: has neither {T5Vocabulary.FILES[0]} nor tokenizer.json")
    listed = checkpoint.optional_json("added_tokens.json")
    try:
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])} | listed
        added |= {token["content"]: int(i) for i, token in settings.get("added_tokens_decoder", {}).items()}
        content = files.read(original) if original else as_sentencepiece(checkpoint, tokenizer, ["Unigram"], _ADDED)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{checkpoint.name}: its tokenizer's files are damaged ({error!r})") from error
    model = load_sentencepiece(content)
    for token, number in added.items():
        is_piece = number in range(len(model)) and model.id_to_piece(number) in (token, SPACE + token)
        if not is_piece and not SENTINEL.fullmatch(token):
            raise InputError(
                f"{checkpoint.name}: tokens that were added to the vocabulary are not supported: {token!r}"
            )
    return content


class Listed(NamedTuple):
    """A translation that a checkpoint knows a prefix for."""

    source: str
    target: str
    prefix: str
    generation: dict[str, Any]  # its own settings for the search

    @property
    def langs(self) -> str | None:
        return None if self.source == ANY_LANGUAGE else join_pair(self.source, self.target)


class Prefixes(NamedTuple):
    """What the imported model is for. The prefixes are as `T5Vocabulary` takes them."""

    langs: str | None
    source_prefix: str
    target_prefixes: Mapping[str, str]
    generation: dict[str, Any]

    @property
    def task(self) -> str:
        asks_for_language = self.source_prefix.lower().startswith("translate ") or MADLAD_TAG.match(self.source_prefix)
        return "translation" if self.langs or self.target_prefixes or asks_for_language else "text"


def choose_prefixes(checkpoint: ForeignCheckpoint, vocabulary: Vocabulary, options: ImportOptions) -> Prefixes:
    """The user's prefix; or the one that is listed for `langs`; or all that are listed, for `to` to choose from."""
    listed, langs, prefix = _listed(checkpoint, vocabulary), options.langs, options.source_prefix
    if prefix is None and isinstance(checkpoint.config.get("prefix"), str):
        prefix = checkpoint.config["prefix"]
    if prefix is not None or (options.task == "text" and not langs):
        return _with_prefix(checkpoint, listed, vocabulary, langs, clean(prefix or ""))
    if langs:
        if found := _find(listed, langs):
            return Prefixes(langs, found.prefix, {}, found.generation)
        raise InputError(
            f"{checkpoint.name}: lists no prefix for {langs} (it lists {_pairs(listed)})",
            "give the one that it was "
            "trained with, or is to be, as `source_prefix=TEXT`, or `source_prefix=''` for none",
        )
    if not listed:
        log.warning(f"{checkpoint.name}: lists no prefix, so sentences get none; if it needs one, give `source_prefix`")
        return Prefixes(None, "", {}, {})
    first, *others = listed
    if not others:
        return Prefixes(first.langs, first.prefix, {}, first.generation)
    if any(each.source != first.source for each in others):
        raise InputError(f"{checkpoint.name}: lists {_pairs(listed)}", "choose one with `langs`")
    log.info(f"{checkpoint.name}: lists {_pairs(listed)}; without `langs`, each translation names its target")
    return Prefixes(None, "", {each.target: each.prefix for each in listed}, first.generation)


def _with_prefix(
    checkpoint: ForeignCheckpoint, listed: Sequence[Listed], vocabulary: Vocabulary, langs: str | None, prefix: str
) -> Prefixes:
    if prefix.encode(errors="replace").decode() != prefix:
        raise InputError("`source_prefix` is not valid Unicode")
    if (length := len(vocabulary.encode([prefix])[0]) - 1) > MAX_PREFIX_TOKENS:
        raise InputError(f"`source_prefix` has {length:,} tokens; the limit is {MAX_PREFIX_TOKENS}")
    same = [each for each in listed if prefix and each.prefix == prefix]
    if not same:
        others = (each for each in _task_settings(checkpoint).values() if prefix and _prefix_of(each) == prefix)
        return Prefixes(langs, prefix, {}, next(others, {}))  # such as those of "summarize:"
    if langs and not _find(same, langs):
        raise InputError(
            f"{checkpoint.name}: lists {prefix!r} as the prefix for {_pairs(same)}, but `langs` is {langs}"
        )
    return Prefixes(langs or same[0].langs, prefix, {}, same[0].generation)


def _listed(checkpoint: ForeignCheckpoint, vocabulary: Vocabulary) -> list[Listed]:
    """T5 lists its translations in its config. MADLAD-400 has a piece such as <2de> for each target."""
    listed = []
    for key, settings in _task_settings(checkpoint).items():
        if pair := re.fullmatch(r"translation_([a-z]\w*?)_to_([a-z]\w*)", key, re.ASCII):
            listed.append(Listed(pair[1], pair[2], _prefix_of(settings), settings))
    tags = filter(None, map(MADLAD_TAG.fullmatch, vocabulary.pieces))
    return listed or [Listed(ANY_LANGUAGE, tag[1], tag[0], {}) for tag in tags]


def _task_settings(checkpoint: ForeignCheckpoint) -> dict[str, dict[str, Any]]:
    tasks = checkpoint.config.get("task_specific_params")
    return {name: each for name, each in tasks.items() if isinstance(each, dict)} if isinstance(tasks, dict) else {}


def _prefix_of(settings: Mapping[str, Any]) -> str:
    return clean(str(settings.get("prefix") or ""))


def _find(listed: Sequence[Listed], langs: str) -> Listed | None:
    source, target = split_pair(langs)
    from_source = [each for each in listed if each.source == ANY_LANGUAGE or same_language(each.source, source)]
    by_tag = {target_tag(each.target): each for each in from_source}
    return by_tag.get(find_target_tag(target, by_tag) or "")


def _pairs(listed: Sequence[Listed]) -> str:
    names = [each.langs or f"into {each.target}" for each in listed[:MAX_PAIRS_NAMED]]
    return ", ".join(names + ["…"] * (len(listed) > MAX_PAIRS_NAMED)) or "none"
