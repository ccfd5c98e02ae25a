"""Reads a user's glossary."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import best_matches, parse_language
from t2t_jax.base.lines import display_name
from t2t_jax.config import DataConfig
from t2t_jax.corpus.columns import SOURCE, TARGET, label_of
from t2t_jax.corpus.formats import open_records
from t2t_jax.corpus.pairs import Names, Pair, ReadOptions, Record
from t2t_jax.corpus.sides import pairs_of
from t2t_jax.data.sources import is_pattern, open_shards
from t2t_jax.tasks.translation import TranslationTask
from t2t_jax.text.glossary import MAX_TERM_LENGTH, Glossary
from t2t_jax.text.spans import OBJECT, has_letters
from t2t_jax.translate.plan import GlossarySource

log = logging.getLogger(__name__)
_ADD_A_HEADER = '''start its table with a header that names the model's languages, or "source" and "target"'''


def read_glossary(source: GlossarySource, config: DataConfig) -> Glossary:
    """The glossary in a mapping or in a corpus. Of `config`, the languages and the encoding count."""
    wanted: dict[str, str] = {}
    repeated, one_sided = [], []
    for place, *sides in _entries(source, config):
        term, translation = (clean(side.replace(OBJECT, "")) for side in sides)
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
        if len(paths) == 1 and not is_pattern(paths[0]):
            yield from _entries_of_table(paths[0], ReadOptions(config.languages, config.encoding))
            return
        for shard in open_shards(paths, DataConfig(langs=config.langs, encoding=config.encoding), TranslationTask()):
            yield from ((f"{shard.name}, line {each.line}", each.source, each.target) for each in shard.read(None))
    except InputError as error:
        if not error.options & {"data.columns", "data.header", "data.langs", "data.format"}:
            raise
        raise InputError(error.cause, _ADD_A_HEADER) from None


def _entries_of_table(path: str, options: ReadOptions) -> Iterator[tuple[str, str, str]]:
    """Chooses the columns itself. The corpus reader looks for varied text, and would take notes for terms."""
    name = display_name(path)
    with open_records(path, options, lambda *_: None) as (stream, names):
        records = list(stream)
    if names is Names.HEADER and records and (columns := _columns(records, name, options)):
        cells = ([*record.cells, *[""] * max(columns)] for record in records)
        pairs = [Pair(own[columns[0]], own[columns[1]], each.line) for own, each in zip(cells, records, strict=True)]
    else:
        pairs = list(pairs_of(iter(records), names, name, options, lambda *_: None))
    return ((f"{name}, line {pair.line}", pair.source, pair.target) for pair in pairs)


def _columns(records: Sequence[Record], name: str, options: ReadOptions) -> list[int]:
    """The two that the header names, or without a header the first two that have words. Otherwise none."""
    header = records[0].names
    if any(record.names != header for record in records):
        return []
    if not any(header):
        cells = [["".join(each.cells[at : at + 1]).strip() for each in records] for at in range(len(header))]
        columns = [at for at, own in enumerate(cells) if has_letters("".join(own))]
        if len(columns) > 2 and not _may_be_terms(cells[columns[0]], cells[columns[1]]):
            cause = (
                f"{name}: it has no header, and its first two columns of text do not look like terms and translations"
            )
            raise InputError(cause, _ADD_A_HEADER)
        if len(columns) > 2:
            log.warning("the glossary has no header, so its first two columns of text are read as term and translation")
        columns = columns[:2]
    else:
        labels = [label_of(title, Names.HEADER, options.langs) for title in header]
        languages = [None if label.has_other_words else label.language for label in labels]
        columns = [at for tag in options.langs or () for at in best_matches(parse_language(tag), languages)[:1]]
        columns = columns or [at for side in (SOURCE, TARGET) for at, each in enumerate(labels) if each.side == side]
    return columns if len(set(columns)) == len(columns) == 2 else []


def _may_be_terms(terms: Sequence[str], translations: Sequence[str]) -> bool:
    """False if either column looks like notes: mostly empty, or far longer than the other. Nor do terms repeat."""
    if len(set(terms) - {""}) <= len(terms) / 2 or translations.count("") >= len(translations) / 2:
        return False
    shorter, longer = sorted((" ".join(terms), " ".join(translations)), key=lambda text: len(text.encode()))
    return len(longer.encode()) <= 2 * len(shorter.encode()) or len(longer.split()) <= 2 * len(shorter.split())
