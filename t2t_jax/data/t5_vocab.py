"""The vocabulary of an imported T5 model."""

import functools
import json
import re
from collections.abc import Iterable, Mapping

from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.data.tags import MADLAD_TAG, target_languages, target_tag
from t2t_jax.data.vocab import SPACE, Side, Token, Vocabulary, cleaned

SENTINEL = re.compile(rf"{SPACE}?<extra_id_\d+>")  # T5's stand-in for a masked span
_MAX_SPARE_ROWS = 1 << 20


class T5Vocabulary(Vocabulary):
    """T5's form: one SentencePiece model, ids for the embedding's further rows, and a prefix that names the task.

    Attributes:
        target_prefixes: For a model with several targets, what takes the place of each language's tag.
    """

    FILES = ("spiece.model", "t5.json")

    def __init__(self, model: bytes, settings: bytes) -> None:
        super().__init__(model)
        self.files = dict(zip(self.FILES, (model, settings), strict=True))
        stored = json.loads(settings)
        self.source_prefix = stored["source_prefix"]
        self.target_prefixes: dict[str, str] = stored["target_prefixes"]
        spare_ids = range(len(self.pieces), stored["size"])
        if not 0 <= stored["size"] - len(self.pieces) <= _MAX_SPARE_ROWS:
            raise InputError(f"the vocabulary has {len(self.pieces):,} pieces, but the embedding {stored['size']:,}")
        marks = [
            i
            for i, piece in enumerate(self.pieces)
            if self._model.is_control(i)
            or SENTINEL.fullmatch(piece)
            or MADLAD_TAG.fullmatch(piece)
            or piece.removeprefix(SPACE) in self.tags
        ]
        self.banned_ids = tuple(i for i in (*marks, *spare_ids) if i != self.eos_id)
        self.pieces += [f"<unused_row_{i}>" for i in spare_ids]

    @classmethod
    def of(cls, model: bytes, size: int, source_prefix: str, target_prefixes: Mapping[str, str]) -> "T5Vocabulary":
        """`size` is the number of the embedding's rows."""
        settings = {"size": size, "source_prefix": source_prefix, "target_prefixes": dict(target_prefixes)}
        return cls(model, json.dumps(settings, indent=2).encode())

    @functools.cached_property
    def tags(self) -> tuple[str, ...]:
        return tuple(map(target_tag, self.target_prefixes))

    def with_prefix(self, sentence: str) -> str:
        """A clean source sentence as the model reads it."""
        tag, text = self.split_tag(sentence)
        [prefix] = [self.target_prefixes[language] for language in target_languages([tag])] or [self.source_prefix]
        return f"{prefix} {text}"

    def encode(self, sentences: Iterable[str], side: Side = "source") -> list[list[int]]:
        return super().encode(map(self.with_prefix, cleaned(sentences)) if side == "source" else sentences)

    def _tokens(self, sentence: str, side: Side) -> list[Token]:
        _, text = self.split_tag(clean(sentence))
        return super()._tokens(text, side)
