"""A user's terms, and where they occur in a text."""

import dataclasses
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from t2t_jax.base import files
from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.config import DataConfig
from t2t_jax.data.sources import open_shards
from t2t_jax.tasks.translation import TranslationTask
from t2t_jax.translate.sentences import WORD
from t2t_jax.translate.spelling import INVISIBLE, lower

log = logging.getLogger(__name__)
MAX_TERM_LENGTH = 200  # characters. It bounds the work at each word of a text.
_ACRONYM = re.compile("[A-Z]{2,3}")  # such as IT or WHO, which in lower case is another word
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

    def wanted_for(self, spelling: str) -> str | None:
        in_any_case = (wanted for term, wanted in self.wanted.items() if not _ACRONYM.fullmatch(term))
        return self.wanted.get(spelling) or next(in_any_case, None)


class Glossary:
    """Pairs of a source term and its translation. `language` is that of the source, if it is known."""

    def __init__(self, pairs: Iterable[tuple[str, str]], language: str | None) -> None:
        self._language = language
        self._root = _Node()
        for source, target in pairs:
            node = self._root
            for word in WORD.findall(INVISIBLE.sub("", source)):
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
                start, end = word.start(), words[last].end()
                if wanted := node.wanted_for(text[start:end]):
                    longest = Term(start, end, wanted)
            if longest:
                terms.append(longest)
        return terms

    def _key(self, word: str) -> str:
        word = unicodedata.normalize("NFKC", INVISIBLE.sub("", word[: MAX_TERM_LENGTH + 1]))
        return lower(word, self._language).casefold().replace("’", "'")


def read_glossary(source: GlossarySource, config: DataConfig) -> Glossary:
    """The glossary in a mapping or in a corpus. Of `config`, the languages and the encoding count."""
    wanted: dict[str, str] = {}
    repeated, one_sided = [], []
    for place, *sides in _entries(source, config):
        term, translation = map(clean, sides)
        if max(len(term), len(translation)) > MAX_TERM_LENGTH:
            raise InputError(f"{place}: a term is longer than the limit of {MAX_TERM_LENGTH} characters")
        if bool(term) != bool(translation):
            one_sided.append(place)
        elif term and wanted.setdefault(term, translation) != translation:
            repeated.append(place)
    for places, fault in ((one_sided, "an empty side"), (repeated, "a second translation for a term")):
        if places:
            log.warning("%s: has %s, and is left out (%d such in all)", places[0], fault, len(places))
    return Glossary(wanted.items(), config.languages[0] if config.languages else None)


def _entries(source: GlossarySource, config: DataConfig) -> Iterator[tuple[str, str, str]]:
    """What to call each entry in a message, its term, and its translation."""
    if isinstance(source, Mapping):
        yield from ((f"the glossary's entry {number}", *entry) for number, entry in enumerate(source.items(), 1))
        return
    paths = [str(path) for path in (source if isinstance(source, list | tuple) else [source])]
    try:
        for shard in open_shards(paths, DataConfig(langs=config.langs, encoding=config.encoding), TranslationTask()):
            yield from ((f"{shard.name}, line {each.line}", each.source, each.target) for each in shard.read(None))
    except InputError as error:
        if not re.search("--(columns|header|langs|corpus-format)", str(error)):
            raise
        raise InputError(
            f"{error}. A glossary takes no such flag, though: start its table with a header that names the model's "
            'languages, or "source" and "target"'
        ) from None
