"""A vocabulary's pieces as text: where words start, what script they have, and which ids spell a part of a sentence."""

import collections
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

from t2t_jax.data.augment.ragged import Ragged
from t2t_jax.data.order import Chance
from t2t_jax.data.vocab import SPACE, Side, Vocabulary

_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_PART_OF_A_CHARACTER = "\ufffd"
_IN_WORD = regex.compile(rf"[\p{{L}}\p{{M}}\p{{N}}{_PART_OF_A_CHARACTER}'’-]")  # as in don't and T-Shirt
_UNSPACED = regex.compile(r"(?=\p{L})[\p{Han}\p{Hira}\p{Kana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_OPENER = "\U0010fffd"  # No piece has it. It takes the space that SentencePiece puts before a text.
_MOST_REMEMBERED = 100_000


class Words(NamedTuple):
    """The words of some sentences, in order."""

    sentence: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    hash: np.ndarray
    script: np.ndarray  # a number from 1
    has_space: np.ndarray  # whether one comes before it
    is_unspaced: np.ndarray  # whether its script does without them

    def take(self, indices: np.ndarray) -> "Words":
        return Words(*(field[indices] for field in self))


class Pieces:
    """`texts` has each id's text, with real spaces. It is "" for tags and other reserved tokens, which never change."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        reserved, tags = {vocabulary.eos_id, vocabulary.unk_id, *vocabulary.banned_ids}, set(vocabulary.tags)
        self.texts = texts = [
            "" if i in reserved or piece.removeprefix(SPACE) in tags else _text(piece)
            for i, piece in enumerate(vocabulary.pieces)
        ]
        self.hashes = Chance("pieces").below(np.full(len(texts), 2**40))  # their sum tells one word from another
        self.is_partial = np.array([text == _PART_OF_A_CHARACTER for text in texts])
        self._is_space = np.array([text == " " for text in texts])
        self._has_space = np.array([text.startswith(" ") for text in texts])
        self._is_unspaced = np.array([bool(_UNSPACED.match(text.lstrip())) for text in texts])
        self._starts_word = self._is_unspaced | np.array([not _IN_WORD.match(text) for text in texts])
        self._ends_word = np.array([not _IN_WORD.match(text[-1:]) for text in texts])
        _, self.scripts = np.unique([_script(text) for text in texts], return_inverse=True)  # 0 is none
        self._spellings: dict[Side, dict[str, list[int]]] = {"source": {}, "target": {}}
        self._is_known: dict[str, bool] = {}

    def words(self, side: Ragged, sentences: np.ndarray) -> Words:
        """In a script without spaces, each piece is a word. In others, one must follow a space."""
        taken = side.take(sentences)
        ids, before = taken.ids, np.roll(taken.ids, 1)
        is_first = (self._starts_word[ids] | self._ends_word[before]) & ~self._is_space[before]
        is_first[taken.starts[taken.lengths > 0]] = True
        starts = np.flatnonzero(is_first)
        words = Ragged(ids, np.diff(starts, append=len(ids)))
        first, last = ids[starts], ids[words.ends - 1]
        script = np.maximum(self.scripts[first], self.scripts[last])
        has_space, is_unspaced = self._has_space[first], self._is_unspaced[first] | self._is_unspaced[last]
        owners = np.repeat(np.arange(len(taken)), np.diff(starts.searchsorted(taken.ends), prepend=0))
        start = starts + (side.starts[sentences] - taken.starts)[owners]
        found = Words(
            sentences[owners], start, start + words.lengths, words.sums(self.hashes), script, has_space, is_unspaced
        )
        is_whole = ~(self._ends_word[last] | self.is_partial[last])  # or a change would take punctuation with it
        return found.take(np.flatnonzero((script > 0) & (has_space | is_unspaced) & is_whole))

    def read(self, side: Ragged, starts: np.ndarray, stops: np.ndarray) -> list[str]:
        """The text of these stretches, without the space before it."""
        found = []
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            ids = side.ids[start:stop].tolist()
            text = "".join([self.texts[i] for i in ids])
            found.append(self.vocabulary.decode(ids) if _PART_OF_A_CHARACTER in text else text.lstrip())
        return found

    def spell(self, texts: Sequence[str], side: Side) -> Ragged:
        """The ids that these texts have inside a sentence: a text that starts a word starts with a space."""
        known = self._spellings[side]
        if len(known) > _MOST_REMEMBERED:
            known.clear()
        new = list({text for text in texts if text not in known})
        opener, *encoded = self.vocabulary.encode([_OPENER + text for text in ("", *new)], side)
        known.update((text, ids[len(opener) - 1 : -1]) for text, ids in zip(new, encoded, strict=True))
        return Ragged.of([known[text] for text in texts])

    def letters(self, script: int) -> list[str]:
        """Those of the script's pieces, in lower case. A common one is listed more often, but less so than in text."""
        text = "".join(self.texts[i] for i in np.flatnonzero(self.scripts == script).tolist()).lower()
        counts = collections.Counter(filter(str.isalnum, text))
        return [letter for letter, count in counts.items() for _ in range(math.isqrt(count))]

    def can_spell(self, text: str) -> bool:
        """Whether it needs no unknown token on either side."""
        for character in set(text).difference(self._is_known):
            lost = [self.vocabulary.unknown_characters(character, side) for side in self._spellings]
            self._is_known[character] = not any(lost)
        return all(map(self._is_known.get, text))


def _text(piece: str) -> str:
    if byte := _BYTE.fullmatch(piece):
        return bytes.fromhex(byte[1]).decode(errors="replace")
    return piece.replace(SPACE, " ")


def _script(text: str) -> str:
    """Such as LATIN, CJK or DIGIT."""
    return next((unicodedata.name(each, "").partition(" ")[0] for each in text if each.isalnum()), "")
