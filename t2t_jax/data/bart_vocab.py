"""The vocabularies of the BART family. In both, a token leads each sentence: `<s>`, or its language's code."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError, require
from t2t_jax.data.tags import source_tag, target_languages, target_tag
from t2t_jax.data.vocab import SPACE, Side, Token, Vocabulary, cleaned, encode_all, load_sentencepiece, one_sentence

START, PAD, END, UNKNOWN, MASK = "<s>", "<pad>", "</s>", "<unk>", "<mask>"
SPECIAL_TOKENS = (START, PAD, END, UNKNOWN, MASK)
SPARE_ROW = re.compile(r"<unused_row_\d+>")  # names a row of the embedding that the tokenizer does not know


def _ids_of(tokens: Sequence[str]) -> dict[str, int]:
    ids = {token: i for i, token in enumerate(tokens)}
    if len(ids) < len(tokens) or not {START, PAD, END, UNKNOWN} <= ids.keys():
        raise InputError(f"the vocabulary must have {START}, {PAD}, {END} and {UNKNOWN}, and no token twice")
    return ids


def added_token(content: str, number: int, **options: bool) -> dict[str, Any]:
    """An entry of the `added_tokens` of a `tokenizer.json`: text that is one token wherever it stands."""
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": number, "content": content} | {key: options.get(key, value) for key, value in defaults.items()}


class BartVocabulary(Vocabulary):
    """BART's form: byte-level BPE, which can spell anything. `<mask>` is a token, and a literal `</s>` is text.

    Attributes:
        tokens: Each id as the tokenizer spells it, with a character for each byte. `pieces` has them as text.
    """

    FILES = ("tokenizer.json",)
    forced_length = 1

    def __init__(self, tokenizer: bytes) -> None:
        self.files = {self.FILES[0]: tokenizer}
        stored = json.loads(tokenizer)
        self.tokens: list[str] = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get)
        self.ids = _ids_of(self.tokens)
        self.merges: list[list[str]] = stored["model"]["merges"]
        self.added_tokens: list[dict[str, Any]] = stored["added_tokens"]
        self.add_prefix_space: bool = stored["pre_tokenizer"]["add_prefix_space"]
        in_text = [each for each in self.added_tokens if each["content"] not in (START, PAD, END, UNKNOWN)]
        try:
            settings = json.dumps(stored | {"added_tokens": in_text, "post_processor": None})
            self.tokenizer = require("tokenizers", "hub").Tokenizer.from_str(settings)
        except InputError:
            raise
        except Exception as error:  # which is all that the library raises
            raise InputError(f"the vocabulary is no byte-level BPE ({error})") from error
        self.pieces = [self.tokenizer.decoder.decode([token]).replace(" ", SPACE) for token in self.tokens]
        self.eos_id, self.unk_id = self.ids[END], self.ids[UNKNOWN]
        # `<s>` may be written, since BART was trained to, and some checkpoints begin with several.
        unwritten = {PAD, MASK, UNKNOWN, *self.tags}
        self.banned_ids = tuple(i for x, i in self.ids.items() if x in unwritten or SPARE_ROW.fullmatch(x))

    @classmethod
    def of(
        cls,
        tokens: Sequence[str],
        merges: Sequence[Sequence[str]],
        added_tokens: Sequence[Mapping[str, Any]],
        add_prefix_space: bool,
    ) -> "BartVocabulary":
        """Its file is one that transformers reads too."""
        ids = _ids_of(tokens)
        byte_level = {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True}
        ends = {"type": "RobertaProcessing", "cls": [START, ids[START]], "sep": [END, ids[END]]}
        stored = {
            "version": "1.0",
            "added_tokens": added_tokens,
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "post_processor": byte_level | ends,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": ids, "merges": merges},
        }
        return cls(json.dumps(stored).encode())

    @functools.cached_property
    def tags(self) -> tuple[str, ...]:
        return tuple(map(target_tag, target_languages(each["content"] for each in self.added_tokens)))

    def encode(self, sentences: Iterable[str], side: Side = "source") -> list[list[int]]:
        encoded = self.tokenizer.encode_batch_fast(cleaned(sentences))
        return [[self.ids[START], *each.ids, self.eos_id] for each in encoded]

    def decode(self, ids: Sequence[int], source: str = "") -> str:
        without_text = self._ids_without_text | {self.ids[START]}
        return clean(
            self.tokenizer.decoder.decode([self.tokens[i] for i in one_sentence(ids) if i not in without_text])
        )

    def unknown_characters(self, sentence: str, side: Side = "source") -> str:
        return ""


class Codes(NamedTuple):
    """The languages of a model that is told both of them."""

    tokens: Mapping[str, str]  # each language's code, such as "__de__" for "de"
    source: str  # the language of a source that has no tag
    target: str | None  # likewise. If None, each source must name its target
    tokenizer_class: str  # in transformers


class _Tagged(NamedTuple):
    """A sentence without its tags, and the languages that they name."""

    source: str
    target: str
    text: str


class FairseqVocabulary(Vocabulary):
    """The form of mBART-50, M2M-100 and NLLB-200: a SentencePiece model, a table of ids, and a code for each language.

    A source may start with tags such as >>de<< and <from:fr>. They choose the two codes, and have no ids themselves.
    """

    FILES = ("sentencepiece.bpe.model", "vocab_and_codes.json")
    forced_length = 1

    def __init__(self, model: bytes, table: bytes) -> None:
        self.files = dict(zip(self.FILES, (model, table), strict=True))
        self._model, stored = load_sentencepiece(model), json.loads(table)
        self.pieces, self.codes = stored["pieces"], Codes(**stored["codes"])
        self.ids = _ids_of(self.pieces)
        self.eos_id, self.unk_id = self.ids[END], self.ids[UNKNOWN]
        unwritten = {START, PAD, MASK, *self.codes.tokens.values()}
        self.banned_ids = tuple(i for x, i in self.ids.items() if x in unwritten or SPARE_ROW.fullmatch(x))
        self._sources = {source_tag(language): language for language in self.codes.tokens}
        self._targets = {target_tag(language): language for language in self.codes.tokens}
        self.usual_tags = (
            source_tag(self.codes.source),
            *([target_tag(self.codes.target)] if self.codes.target else []),
        )

    @classmethod
    def of(cls, model: bytes, pieces: Sequence[str], codes: Codes) -> "FairseqVocabulary":
        """`pieces` has the text of each id."""
        return cls(model, json.dumps({"codes": codes._asdict(), "pieces": list(pieces)}).encode())

    @functools.cached_property
    def tags(self) -> tuple[str, ...]:
        return (*self._targets, *self._sources)

    @property
    def needs_target_tag(self) -> bool:
        return self.codes.target is None

    def code_id(self, language: str) -> int:
        return self.ids[self.codes.tokens[language]]

    def encode(self, sentences: Iterable[str], side: Side = "source") -> list[list[int]]:
        if side == "target":
            targets = cleaned(sentences)
            return self.encode_targets(targets, [""] * len(targets))
        tagged = list(map(self._read_tags, cleaned(sentences)))
        return self._encode([each.text for each in tagged], [each.source for each in tagged])

    def encode_targets(self, targets: Iterable[str], sources: Iterable[str]) -> list[list[int]]:
        return self._encode(cleaned(targets), [self._read_tags(source).target for source in cleaned(sources)])

    def decode(self, ids: Sequence[int], source: str = "") -> str:
        pieces = self._written(one_sentence(ids), source)
        return clean(self._model.decode_pieces(pieces).replace(SPACE, " ")) if pieces else ""

    def _encode(self, texts: list[str], languages: Sequence[str]) -> list[list[int]]:
        return [
            [self.code_id(language), *(self.ids.get(piece, self.unk_id) for piece in pieces), self.eos_id]
            for language, pieces in zip(languages, encode_all(self._model, texts, out_type=str), strict=True)
        ]

    def _read_tags(self, sentence: str) -> _Tagged:
        """Where no target is named at all, it is the source's language."""
        source, target, words = self.codes.source, self.codes.target, sentence.split(" ")
        tags = list(itertools.takewhile(lambda word: word in self._sources or word in self._targets, words))
        for tag in tags:
            source, target = self._sources.get(tag, source), self._targets.get(tag, target)
        return _Tagged(source, target or source, " ".join(words[len(tags) :]))

    def _tokens(self, sentence: str, side: Side) -> list[Token]:
        pieces = self._model.encode(self._read_tags(clean(sentence)).text, out_type=str)
        return [Token(self.ids.get(piece, self.unk_id), piece) for piece in pieces]
