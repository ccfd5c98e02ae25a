"""`typos`, `case` and `subwords`: each puts other ids in the place of single tokens."""

import re
from collections.abc import Callable

import numpy as np

from t2t_jax.data.augment.pieces import Pieces
from t2t_jax.data.augment.ragged import NO_EDITS, Edits, PairEdits, Pairs, Ragged
from t2t_jax.data.order import Chance
from t2t_jax.data.vocab import SPACE, Side

TYPO_RATE = 0.35  # of the tokens with two letters or more and no capital, in a source that gets typos
MISSPELLINGS = 50_000  # made once, since tokenising is slow
_LETTER = re.compile(r"[^\W\d_]")


class Variants:
    """What may take a piece's place. `pieces` is sorted, and says whose variant each of `spellings` is."""

    def __init__(self, pieces: np.ndarray, spellings: Ragged, vocab_size: int) -> None:
        self._spellings = spellings
        self._counts = np.bincount(pieces.astype(np.int64), minlength=vocab_size)
        self._firsts = self._counts.cumsum() - self._counts

    def edits(self, side: Ragged, sentences: np.ndarray, rate: float, chance: Chance) -> Edits:
        """Replaces this share of the sentences' tokens that have a variant."""
        places = side.places(sentences)
        places = places[chance.uniform(len(places)) < rate]
        places = places[self._counts[side.ids[places]] > 0]
        variants = self._firsts[side.ids[places]] + chance.below(self._counts[side.ids[places]])
        return Edits(side.owners(places), places, places + 1, self._spellings.take(variants))


class Typos:
    """Misspells sources, with letters of the word's own script."""

    def __init__(self, pieces: Pieces, sample: Pairs, chance: Chance) -> None:
        # A piece with a capital is left alone, or a model would take an unknown name for a typo.
        may_change = np.array([len(_LETTER.findall(text)) >= 2 and text == text.lower() for text in pieces.texts])
        ids = sample[0].ids[may_change[sample[0].ids]][:MISSPELLINGS]
        letters = {script: pieces.letters(script) for script in np.unique(pieces.scripts[ids])}
        ids = np.sort(ids)
        texts = [_misspelt(pieces.texts[i], letters[pieces.scripts[i]], chance) for i in ids.tolist()]
        self._variants = Variants(ids, pieces.spell(texts, "source"), len(pieces.texts))

    def __call__(self, pairs: Pairs, chosen: np.ndarray, chance: Chance) -> PairEdits:
        return self._variants.edits(pairs[0], chosen, TYPO_RATE, chance), NO_EDITS


def _misspelt(text: str, letters: list[str], chance: Chance) -> str:
    at = chance.pick([letter.start() for letter in _LETTER.finditer(text)])
    before, letter, after, other = text[:at], text[at], text[at + 1 :], chance.pick(letters)
    wrong = before + other + after
    swapped = before + after[0] + letter + after[1:] if after else wrong
    added = before + letter + chance.pick([letter.lower(), other]) + after
    return chance.pick([wrong, wrong, wrong, swapped, added, before + after])


class Case:
    """A third of the pairs get capitals on both sides, a third a source in title case, and a third in lower case."""

    def __init__(self, pieces: Pieces) -> None:
        def variants(side: Side, change: Callable[[str], str]) -> Variants:
            changed = {i: change(pieces.texts[i]) for i in range(len(pieces.texts))}
            changed = {i: text for i, text in changed.items() if text != pieces.texts[i] and pieces.can_spell(text)}
            return Variants(np.array(list(changed)), pieces.spell(list(changed.values()), side), len(pieces.texts))

        self._is_partial, self._is_space = pieces.is_partial, np.array(pieces.texts) == " "
        self._source = [variants("source", change) for change in (str.upper, _title, str.lower)]
        self._target = variants("target", str.upper)

    def __call__(self, pairs: Pairs, chosen: np.ndarray, chance: Chance) -> PairEdits:
        for side in pairs:  # a letter that is spelled in bytes would keep its case
            chosen = chosen[side.take(chosen).sums(self._is_partial) == 0]
        upper, title, lower = (chosen[third::3] for third in range(3))
        title = title[pairs[0].take(title).sums(self._is_space) == 0]  # so would a word whose space is a piece
        thirds = zip(self._source, (upper, title, lower), strict=True)
        source = [variants.edits(pairs[0], third, 1.0, chance) for variants, third in thirds]
        return Edits.together(source), self._target.edits(pairs[1], upper, 1.0, chance)


def _title(text: str) -> str:
    return text[:2].upper() + text[2:] if text.startswith(" ") else text


def splits(pieces: Pieces) -> Variants:
    """Each way to write a piece as two. SentencePiece's own sampling is slower, and differs between its versions."""
    ids = {text: i for i, text in enumerate(pieces.texts) if text.replace(" ", SPACE) == pieces.vocabulary.pieces[i]}
    found = [
        (i, ids[text[:at]], ids[text[at:]])
        for text, i in ids.items()
        for at in range(1, len(text))
        if text[:at] in ids and text[at:] in ids
    ]
    found.sort()
    return Variants(np.array([each[0] for each in found]), Ragged.of([each[1:] for each in found]), len(pieces.texts))
