"""A user's terms, and where they occur in a text."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from t2t_jax.base import files
from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.base.lines import display_name
from t2t_jax.corpus.reading import ReadOptions, read_corpus
from t2t_jax.translate.sentences import WORD
from t2t_jax.translate.spelling import INVISIBLE, lower

log = logging.getLogger(__name__)
MAX_TERM_LENGTH = 200  # characters. It bounds the work at each word of a text.
GlossarySource = Mapping[str, str] | Sequence[files.PathLike] | files.PathLike


class Term(NamedTuple):
    """A place in a text, and the translation that is wanted for it."""

    start: int
    end: int
    wanted: str


@dataclasses.dataclass(slots=True)
class _Node:
    """The terms that start with the same words."""

    longer: dict[str, "_Node"] = dataclasses.field(default_factory=dict)  # by their next word
    wanted: dict[str, str] = dataclasses.field(default_factory=dict)  # for each spelling of the term that ends here


class Glossary:
    """Pairs of a source term and its translation. `language` is that of the source, if it is known."""

    def __init__(self, pairs: Iterable[tuple[str, str]], language: str | None) -> None:
        self._language = language
        self._root = _Node()
        for source, target in pairs:
            node = self._root
            for word in WORD.findall(source):
                node = node.longer.setdefault(self._key(word), _Node())
            node.wanted[source] = target

    def find(self, text: str) -> list[Term]:
        """The terms in a text, as whole words in any case. Of those that start at one word, the longest counts."""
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
                if node.wanted:
                    start, end = word.start(), words[last].end()
                    longest = Term(start, end, node.wanted.get(text[start:end]) or next(iter(node.wanted.values())))
            if longest:
                terms.append(longest)
        return terms

    def _key(self, word: str) -> str:
        return INVISIBLE.sub("", lower(word, self._language).casefold().replace("’", "'"))


def read_glossary(source: GlossarySource, options: ReadOptions) -> Glossary:
    """The glossary in a mapping, in a file with both sides, or in two aligned files."""
    wanted: dict[str, str] = {}
    repeated, one_sided = [], []
    for term, translation, place in _entries(source, options):
        if max(len(term), len(translation)) > MAX_TERM_LENGTH:
            raise InputError(f"{place}: a term is longer than the limit of {MAX_TERM_LENGTH} characters")
        if bool(term) != bool(translation):
            one_sided.append(place)
        elif term and wanted.setdefault(term, translation) != translation:
            repeated.append(place)
    for places, fault in ((one_sided, "an empty side"), (repeated, "a second translation for a term")):
        if places:
            log.warning("%s: has %s, and is left out (%d such in all)", places[0], fault, len(places))
    return Glossary(wanted.items(), options.langs[0] if options.langs else None)


def _entries(source: GlossarySource, options: ReadOptions) -> Iterator[tuple[str, str, str]]:
    """Each clean term and translation, and what to call their place."""
    if isinstance(source, Mapping):
        for number, (term, translation) in enumerate(source.items(), 1):
            yield clean(term), clean(translation), f"the glossary's entry {number}"
        return
    paths = [str(path) for path in (source if isinstance(source, list | tuple) else [source])]
    for pair in read_corpus(paths, options):
        yield clean(pair.source), clean(pair.target), f"{display_name(paths[0])}, line {pair.line}"
