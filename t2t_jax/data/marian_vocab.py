"""The vocabulary of an imported Marian model, such as those of OPUS-MT."""

import functools
import json
from collections.abc import Iterable, Sequence

from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.data.tags import target_languages, target_tag
from t2t_jax.data.vocab import SPACE, Side, Token, Vocabulary, cleaned, encode_all, load_sentencepiece, one_sentence


class MarianVocabulary(Vocabulary):
    """OPUS-MT's form: a SentencePiece model for each side, and one table from pieces to ids."""

    FILES = ("source.spm", "target.spm", "vocab.json")

    def __init__(self, source: bytes, target: bytes, table: bytes) -> None:
        self.files = dict(zip(self.FILES, (source, target, table), strict=True))
        self._sides = {"source": load_sentencepiece(source), "target": load_sentencepiece(target)}
        try:
            self._ids: dict[str, int] = json.loads(table)
            by_id = {i: piece for piece, i in self._ids.items()}
            self.pieces = [by_id[i] for i in range(len(self._ids))]
            self.eos_id = self._ids["</s>"]
            self.unk_id = self._ids["<unk>"]
            self.banned_ids = self.absent_ids = (self._ids["<pad>"],)
        except (ValueError, KeyError, AttributeError) as error:
            raise InputError(f"vocab.json must map </s>, <unk> and <pad> and leave no id out ({error})") from error

    @functools.cached_property
    def tags(self) -> tuple[str, ...]:
        return tuple(map(target_tag, target_languages(self.pieces)))

    @property
    def needs_target_tag(self) -> bool:
        """We cannot know, and some OPUS-MT models have a default. But a tag after <pad> is one that we have added."""
        return any(self._ids[tag] > self._ids["<pad>"] for tag in self.tags)

    def split_tag(self, sentence: str) -> tuple[str, str]:
        tag = sentence[: sentence.find("<<") + 2]
        if tag.startswith(">>") and tag in self._ids:
            return tag, sentence.removeprefix(tag).lstrip()
        return "", sentence

    def encode(self, sentences: Iterable[str], side: Side = "source") -> list[list[int]]:
        split = [self.split_tag(sentence) for sentence in cleaned(sentences)]
        encoded = encode_all(self._sides[side], [text for _, text in split], out_type=str)
        return [
            [self._ids.get(piece, self.unk_id) for piece in [tag, *pieces] if piece] + [self.eos_id]
            for (tag, _), pieces in zip(split, encoded, strict=True)
        ]

    def decode(self, ids: Sequence[int], source: str = "") -> str:
        pieces = self._written(one_sentence(ids), source)
        return clean(self._sides["target"].decode_pieces(pieces).replace(SPACE, " ")) if pieces else ""

    def _tokens(self, sentence: str, side: Side) -> list[Token]:
        _, text = self.split_tag(clean(sentence))
        pieces = self._sides[side].encode(text, out_type=str)
        return [Token(self._ids.get(piece, self.unk_id), piece) for piece in pieces]
