"""The vocabulary of a parser, which has whole words and no subword pieces."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from t2t_jax.base.errors import InputError
from t2t_jax.data.vocab import Side, Vocabulary, cleaned, one_sentence


class WordVocabulary(Vocabulary):
    """A parser's: tree symbols, and one token for each word, so that the decoder can count words by tokens.

    A word that it lacks takes the first of its `_stand_ins` that it has.
    """

    FILES = ("words.json",)
    unit = "word"

    def __init__(self, table: bytes) -> None:
        self.files = {self.FILES[0]: table}
        stored = json.loads(table)
        self.pieces = ["</s>", "<unk>", *stored["symbols"], *stored["words"]]
        self.eos_id, self.unk_id, self.banned_ids = 0, 1, ()
        self._symbols = {symbol: i for i, symbol in enumerate(stored["symbols"], 2)}
        self._words = {word: i for i, word in enumerate(stored["words"], 2 + len(self._symbols))}

    @classmethod
    def learn(cls, sentences: Sequence[str], size: int, symbols: Sequence[str]) -> "WordVocabulary":
        """The commonest words, and in an eighth of the room the commonest shapes of the others."""
        if (room := size - 2 - len(symbols)) < 8:
            raise InputError(f"vocab.size = {size} leaves no room for words beside {len(symbols)} tree symbols")
        counts = Counter(word for sentence in sentences for word in sentence.split())
        words = {word: n for word, n in counts.most_common(room - room // 8) if n > 1}  # some must teach the shapes
        rare = (word for word in counts if word not in words and word.lower() not in words)
        shapes = dict(Counter(shape for word in rare for shape in _stand_ins(word)[2:]).most_common(room // 8))
        return cls(json.dumps({"symbols": list(symbols), "words": [*words, *shapes]}).encode())

    @property
    def symbol_ids(self) -> range:
        return range(2, 2 + len(self._symbols))

    def encode(self, sentences: Iterable[str], side: Side = "source") -> list[list[int]]:
        def look_up(word: str) -> int:
            if side == "target":
                return self._symbols.get(word, self.unk_id)
            return next((self._words[form] for form in _stand_ins(word) if form in self._words), self.unk_id)

        return [[*map(look_up, sentence.split()), self.eos_id] for sentence in cleaned(sentences)]

    def decode(self, ids: Sequence[int], source: str = "") -> str:
        return " ".join(self.pieces[i] for i in one_sentence(ids) if i != self.eos_id)

    def unknown_characters(self, sentence: str, side: Side = "source") -> str:
        return ""  # A parser writes no words, so it loses none.


def _stand_ins(word: str) -> list[str]:
    """For "Fishing": itself, "fishing", then "Xx ing", "Xx ng", "Xx g" and "Xx ". No word has a space."""
    kinds = "".join("X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else "-" for c in word)
    shape, lower = re.sub(r"(.)\1+", r"\1", kinds)[:3], word.lower()
    return [word, lower, *(f"{shape} {lower[-n:]}" for n in (3, 2, 1) if n < len(lower)), f"{shape} "]
