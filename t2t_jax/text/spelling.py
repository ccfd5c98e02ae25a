"""The spelling that a model knows: without invisible characters, and in ordinary case.

The vocabulary is the only record of the text that a model was trained on. A word's ordinary spelling is taken to be
the one that needs the fewest pieces.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from t2t_jax.base.languages import language_code
from t2t_jax.data.vocab import SPACE, Vocabulary

# Soft hyphens, zero-width characters, byte-order marks and the marks of direction.
INVISIBLE = re.compile("[\u00ad\u034f\u061c\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]")
ZERO_WIDTH_SPACE, JOINERS = "\u200b", "\u200c\u200d"
_SPELLED_WITH_JOINERS = regex.compile(
    r"[[\p{L}\p{M}\p{So}\p{Sk}]--[\p{Latin}\p{Greek}\p{Cyrillic}\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]]", regex.V1
)
_PARTED_BY_ZERO_WIDTH_SPACES = regex.compile(r"[\p{Khmer}\p{Lao}\p{Myanmar}\p{Thai}]")

_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*+(?>(?:[-'’]\p{L}[\p{L}\p{M}]*+)*)")
_TWO_CAPITALS = regex.compile(r"\p{Lu}\p{Lu}")
_MINOR_WORDS = "a|an|the|and|but|n?or|as|at|by|for|from|in|into|off?|on|onto|out|over|per|to|up|via|vs|with"
# Another word in lower case, or a script that has no case. Beside either, a capital marks a name.
_NOT_IN_A_TITLE = regex.compile(rf"(?<!\S)(?!(?:{_MINOR_WORDS})\b)\p{{Ll}}++(?!\p{{Lu}})|\p{{Lo}}")
# It matches at a word of MAX_SIZE, MP3, COVID-19, AT&T or A.TXT.
_IN_A_CODE = regex.compile(r"(?<=[\d_]|\w[&.])|\p{L}++(?:-?\d|_|[&.]\w)")
_UNIT = regex.compile(r"(?<=[\d\ufffc]\s?)\p{Ll}\p{L}{0,2}\b")  # as in 5 mg
_SENTENCE_START = regex.compile(r"(?<=(?:^|[.!?]\S?\s)[^\w\ufffc]{0,8})")
_DOTLESS_I_LANGUAGES = ("tr", "az")
_CAPITAL_NOUN_LANGUAGES = ("de", "lb")
# These, and words of two letters, start so many sentences that a vocabulary has them with a capital too.
_GERMAN_FIRST_WORDS = re.compile(
    "(?:[kmsd]?ein|dies|jed|all|viel|einig|mehrer|ander|unser|ihr)(?:e[mnrs]?)?|d(?:er|ie|as|e[mns])|zwei|drei"
    "|..|ich|sie|wir|man|und|aber|oder|doch|denn|dass|wenn|weil|wie|was|wer|als|auch|nur|noch|nicht|dann|hier|nun|jetzt"
    "|mit|auf|aus|bei|für|von|vor|nach|seit|über|unter|ohne|durch|zu[mr]|während|ist|sind|hat"
)
MIN_TITLE_WORDS = 5  # So many capitals in a row make a title, even if each is as cheap as its lower case.
MIN_SHOUTED_LETTERS = 4  # Shorter words in capitals, such as WHO or IT, are as likely to be acronyms.
MAX_ACRONYM_LETTERS = 4  # of one that the vocabulary does not know
COMMON_WORDS = 1000  # Of so many, t5-small knows 83% with a capital, and `multi30k` 20%.
UNKNOWN_COST = 100  # in pieces


def lower(text: str, language: str | None) -> str:
    if language and language_code(language) in _DOTLESS_I_LANGUAGES:
        text = text.replace("I", "ı")
    return text.replace("İ", "i").lower()


def upper(text: str, language: str | None) -> str:
    if language and language_code(language) in _DOTLESS_I_LANGUAGES:
        text = text.replace("i", "İ")
    return text.upper()


def with_capital(text: str, language: str | None) -> str:
    return upper(text[:1], language) + text[1:]


class Respelled(NamedTuple):
    """A word of a text, in another case."""

    start: int
    end: int
    text: str


class Respelling(NamedTuple):
    """How a text is brought into ordinary case."""

    words: Sequence[Respelled] = ()
    shouts: Sequence[tuple[int, int]] = ()  # where each phrase in capitals starts and ends
    is_in_capitals: bool = False  # as a whole


class Speller:
    """Respells source text for a model.

    Args:
        vocabulary: The model's.
        language: That of the source, if it is known.
    """

    def __init__(self, vocabulary: Vocabulary, language: str | None) -> None:
        self._vocabulary = vocabulary
        self._language = language
        self._code = language_code(language) if language else None
        self._cost = functools.lru_cache(maxsize=100_000)(self._count_pieces)

    def visible(self, text: str) -> str:
        """The text without invisible characters, except those that belong to its script's spelling."""

        def kept(match: re.Match[str]) -> str:
            before = text[match.start() - 1 : match.start()]
            if match[0] in JOINERS and _SPELLED_WITH_JOINERS.match(before):
                return match[0]
            if match[0] == ZERO_WIDTH_SPACE and _PARTED_BY_ZERO_WIDTH_SPACES.match(before):
                return match[0] if self._knows_zero_width_space else ""
            return ""

        return INVISIBLE.sub(kept, text)

    def respell(self, text: str) -> Respelling:
        """What to change in text that is in capitals or in title case, or has a phrase in capitals."""
        may_be_title = not _NOT_IN_A_TITLE.search(text)
        if not may_be_title and not _TWO_CAPITALS.search(text):
            return Respelling()
        words = list(_WORD.finditer(text))
        if _is_in_capitals(text):
            if all(map(self._is_acronym, words)):
                return Respelling()
            changed = [word for word in words if _has_only_capitals(word[0]) and not _is_named_by_article(word)]
            respelling = Respelling(list(map(self._ordinary, changed)), is_in_capitals=True)
            saved = sum(self._cost(text[start:end]) - self._cost(word) for start, end, word in respelling.words)
            if saved <= 0 and self._reads_titles:
                return Respelling()
        else:
            shouts = [run for run in self._shouts(words) if len(run) >= MIN_TITLE_WORDS or not self._reads_titles]
            changed = [word for shout in shouts for word in shout]
            changed += self._title_words(words) if may_be_title and not self._reads_titles else []
            ranges = [(shout[0].start(), shout[-1].end()) for shout in shouts]
            respelling = Respelling(list(map(self._ordinary, changed)), ranges)
        return respelling if respelling.words and not self._reads_capitals else Respelling()

    def _is_acronym(self, word: regex.Match) -> bool:
        """Whether a word in capitals may be written so in ordinary text."""
        is_plain_word = self._is_common_word(word[0]) and self._cost(word[0]) > 1
        return _is_in_a_code(word) or (len(word[0]) <= MAX_ACRONYM_LETTERS and not is_plain_word)

    def _shouts(self, words: Sequence[regex.Match]) -> Iterator[list[regex.Match]]:
        """The runs of words in capitals that are more than acronyms."""
        for are_capitals, group in itertools.groupby(words, key=lambda word: _has_only_capitals(word[0])):
            run = [word for word in group if are_capitals and not _is_in_a_code(word)]
            if len(run) == 1 and self._cost(run[0][0]) < len(run[0][0]) - 1:
                continue  # It may be a keyword, such as POST, and the model need not read it letter by letter.
            lengths = [len(word[0]) for word in run if self._is_common_word(word[0])]
            if sum(length for length in lengths if length > 1) >= MIN_SHOUTED_LETTERS and max(lengths) > 2:
                yield run

    def _is_common_word(self, word: str) -> bool:
        cost = min(map(self._cost, self._spellings(word)))
        return cost <= _cost_if_common(word) and (cost < self._cost(word) or len(word) <= 2)

    def _title_words(self, words: Sequence[regex.Match]) -> list[regex.Match]:
        """The words with a capital, if they are more than names and German nouns."""
        capitalised = [word for word in words if word[0].istitle() or word[0] == word[0].capitalize()]
        inner = [word[0] for word in capitalised if not _SENTENCE_START.match(word.string, word.start())]
        common = [word for word in capitalised if self._needs_no_capital(word[0])]
        has_minor_word = any(re.fullmatch(_MINOR_WORDS, word.lower()) for word in inner)
        if len(common) <= len(capitalised) / 2 and not has_minor_word:
            return []
        if any(word[0].islower() for word in words):  # Only English titles have short words in lower case.
            if self._code not in ("en", None):
                return []
        elif len(inner) >= MIN_TITLE_WORDS - 1:
            return capitalised
        is_title = any(self._cost(lower(word, self._language)) < self._cost(word) for word in inner if len(word) > 2)
        return capitalised if is_title else []

    def _needs_no_capital(self, word: str) -> bool:
        """Whether it is common in lower case, or the language does not tell names by their capital."""
        return self._code in _CAPITAL_NOUN_LANGUAGES or self._cost(lower(word, self._language)) <= _cost_if_common(word)

    def _ordinary(self, word: regex.Match) -> Respelled:
        text = min([*self._spellings(word[0]), word[0]], key=self._cost)
        is_initial = len(text) == 1 and "." in word.string[max(0, word.start() - 1) : word.end() + 1]
        is_english_capital = self._code in ("en", None) and re.match("[b-z]$|i['’]", text)  # as in "I'm for plan B"
        starts_sentence = _SENTENCE_START.match(word.string, word.start())
        if (is_initial or is_english_capital or starts_sentence) and self._has_capitals:
            text = with_capital(text, self._language)
        return Respelled(word.start(), word.end(), text)

    def _spellings(self, word: str) -> list[str]:
        """The ways to write a word in lower case or with a capital. Of equally cheap ones, the first is likeliest."""
        small = lower(word, self._language)
        forms = [small]
        if "SS" in word and self._code in ("de", None):
            forms += [small.replace("ss", "ß", 1), "ß".join(small.rsplit("ss", 1))]
        capitalised = ["-".join(with_capital(part, self._language) for part in form.split("-")) for form in forms]
        capitalised += [with_capital(form, self._language) for form in forms]
        may_be_noun = self._code in _CAPITAL_NOUN_LANGUAGES and not _GERMAN_FIRST_WORDS.fullmatch(small)
        return capitalised + forms if may_be_noun else forms + capitalised

    def _count_pieces(self, word: str) -> int:
        ids, around = self._vocabulary.encode([word, ""])
        pieces = [self._vocabulary.pieces[token] for token in ids[len(around) - 1 : -1]]
        return len(pieces) - pieces.count(SPACE) + UNKNOWN_COST * ids.count(self._vocabulary.unk_id)

    @functools.cached_property
    def _knows_zero_width_space(self) -> bool:
        return ZERO_WIDTH_SPACE in self._vocabulary.pieces

    @functools.cached_property
    def _cased_pieces(self) -> list[str]:
        """The pieces of two letters or more, in the scripts that have capitals."""
        pieces = (piece.removeprefix(SPACE) for piece in self._vocabulary.pieces)
        return [piece for piece in pieces if len(piece) > 1 and piece.isalpha() and piece.upper() != piece.lower()]

    @functools.cached_property
    def _has_capitals(self) -> bool:
        """False for a model that was trained on lower-cased text."""
        return not all(map(str.islower, self._cased_pieces))

    @functools.cached_property
    def _reads_titles(self) -> bool:
        """Whether most common words are also known with a capital, as they are after training on varied text.

        Such a model tells names from titles and from short shouts better than we can.
        """
        pieces = set(self._vocabulary.pieces)
        words = (piece[1:] for piece in self._vocabulary.pieces if piece[0] == SPACE and piece[1:].islower())
        common = list(itertools.islice((word for word in words if len(word) > 1), COMMON_WORDS))
        return sum(SPACE + word.capitalize() in pieces for word in common) > len(common) / 2

    @functools.cached_property
    def _reads_capitals(self) -> bool:
        """Whether much of the training text was in capitals. Ordinary text gives a few pieces in a hundred."""
        return sum(map(str.isupper, self._cased_pieces)) >= len(self._cased_pieces) / 5


def _cost_if_common(word: str) -> int:
    return max(1, len(word) // 4)


def _is_in_a_code(word: regex.Match) -> bool:
    return bool(_IN_A_CODE.match(word.string, word.start()))


def _is_named_by_article(word: regex.Match) -> bool:
    """After "the", what looks like a pronoun is an acronym."""
    return word[0] in ("US", "WHO", "IT") and word.string.endswith("THE ", 0, word.start())


def _has_only_capitals(word: str) -> bool:
    return word.replace("ß", "").isupper()


def _is_in_capitals(text: str) -> bool:
    """A few other letters may be there, as in "McDONALD'S IN THE 1990s"."""
    text = _UNIT.sub("", text)
    letters = sum(map(str.isalpha, text.replace("ß", "")))
    return bool(_TWO_CAPITALS.search(text)) and sum(map(str.isupper, text)) >= 0.85 * letters
