"""A user's terms, and where they occur in a text."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import regex

from t2t_jax.text.sentences import WORD
from t2t_jax.text.spelling import INVISIBLE, lower

MAX_TERM_LENGTH = 200  # characters. It bounds the work at each word of a text.
MIN_STEM = 4  # letters. A shorter term counts only at the start of a word, or after three other letters.
_PLURAL_ENDINGS = ("e", "n", "en", "s")
_INFINITIVE = re.compile("(?:e?n|[aei]r|[aei]?re|ть|ти)$")


class Term(NamedTuple):
    """A range of a text, and the translation that the glossary asks for."""

    start: int
    end: int
    wanted: str


@dataclasses.dataclass(slots=True)
class _Node:
    """The terms that start with the same words."""

    longer: dict[str, "_Node"] = dataclasses.field(default_factory=dict)  # by their next word
    wanted: dict[str, str] = dataclasses.field(default_factory=dict)  # for each spelling of the term that ends here

    def wanted_for(self, spelling: str) -> str | None:
        in_any_case = (wanted for term, wanted in self.wanted.items() if term == term.lower())
        return self.wanted.get(_spelling(spelling)) or next(in_any_case, None)


class Glossary:
    """Pairs of a source term and its translation. `language` is that of the source, if it is known."""

    def __init__(self, pairs: Iterable[tuple[str, str]], language: str | None) -> None:
        self._language = language
        self._root = _Node()
        for source, target in pairs:
            node = self._root
            for word in WORD.findall(INVISIBLE.sub("", source)):
                node = node.longer.setdefault(self._key(word), _Node())
            node.wanted[_spelling(source)] = target

    def find(self, text: str) -> list[Term]:
        """The terms in a text, as whole words. Of those that start at one word, the longest counts.

        A term in lower case matches in any case, and one with a capital only as it is written.
        """
        words = list(WORD.finditer(text))
        keys = [self._key(word[0]) for word in words]
        terms: list[Term] = []
        for first, word in enumerate(words):
            if terms and word.start() < terms[-1].end:
                continue
            node, longest = self._root, None
            for last in range(first, len(words)):
                if keys[last] not in node.longer:
                    break
                node = node.longer[keys[last]]
                start, end = word.start(), words[last].end()
                if wanted := node.wanted_for(text[start:end]):
                    longest = Term(start, end, wanted)
            if longest and not _is_in_a_name(text, longest):
                terms.append(longest)
        return terms

    def _key(self, word: str) -> str:
        return lower(_spelling(word[: MAX_TERM_LENGTH + 1]), self._language).casefold()


def _spelling(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", INVISIBLE.sub("", text)).replace("’", "'").split())


def _is_in_a_name(text: str, term: Term) -> bool:
    """As either word of notes.txt is."""
    before, after = text[max(0, term.start - 2) : term.start], text[term.end : term.end + 2]
    return bool(re.search(r"[A-Za-z0-9][.\\]$|[#@]$", before) or re.match(r"[.@\\][A-Za-z0-9]", after))


def is_form_of(term: str, word: str) -> bool:
    """Whether a word of a translation is this one of a term, inflected or in a compound."""
    may_be_verb = term.islower() and _INFINITIVE.search(term)
    term, word = (regex.sub(r"\p{M}", "", unicodedata.normalize("NFKD", each.casefold())) for each in (term, word))
    if len(term) < MIN_STEM:
        return word == term or (len(term) == MIN_STEM - 1 and bool(re.search(rf"(?:^|...){re.escape(term)}", word)))
    if len(word) > MIN_STEM and term.startswith(word) and term.removeprefix(word) in _PLURAL_ENDINGS:
        return True
    stem = _INFINITIVE.sub("", term)  # öffnen gives geöffnet, and with an e that comes and goes, offen.
    has_stem = may_be_verb and len(stem) >= MIN_STEM and stem.replace("e", "") in word.replace("e", "")
    return term in word or bool(has_stem)
