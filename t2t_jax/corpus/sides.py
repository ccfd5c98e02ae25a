"""From the records of any format to pairs. `choose_sides` is the rule that `docs/formats.md` outlines."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations, islice, product
from pathlib import PurePath
from typing import NamedTuple

from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.base.example import OnSkip
from t2t_jax.base.languages import Language, best_matches, compatible, parse_language, spelling, usual_script
from t2t_jax.corpus.columns import (
    SOURCE,
    TARGET,
    Column,
    Content,
    Key,
    Label,
    Langs,
    holds_language_tags,
    is_word_for_text,
    key_positions,
    label_of,
    language_of_tag,
    read_columns,
    read_label,
)
from t2t_jax.corpus.pairs import FORBIDDEN, SAMPLE_ROWS, Names, Pair, ReadOptions, Record

log = logging.getLogger(__name__)
_NEVER_A_SIDE = (Content.NUMBERS, Content.ONE_TAG)
_OUTPUT_NAMES = ("summary", "highlights", "answer", "response", "completion", "label", "correction")
_MAX_LISTED = 12

Reading = tuple[Column, Column]  # a source and a target


class Sides(NamedTuple):
    """What `choose_sides` has decided."""

    text: Reading
    tags: Reading | None  # the columns that state each row's languages
    labels: Sequence[Label]  # by which to find each side in a record that names it otherwise
    ruled_out: frozenset[Key]  # the columns that hold something else than text
    is_guess: bool


class _NotInSampleError(InputError):
    """The sides were not found. Where each record has its own names, they may yet come."""


def pairs_of(records: Iterator[Record], kind: Names, file: str, options: ReadOptions, skip: OnSkip) -> Iterator[Pair]:
    """A pair for each record, and a call of `skip` for each record that has none."""
    refusal = None
    while sample := list(islice(records, SAMPLE_ROWS)):
        try:
            sides = choose_sides(sample, kind, options)
        except InputError as error:
            if kind is Names.HEADER or not isinstance(error, _NotInSampleError):
                raise error.within(file) from None
            refusal = refusal or error
            for record in sample:
                skip("empty", record.line)
            continue
        if options.langs and not options.columns and not sides.tags:
            _refuse_if_named_the_other_way(file, sides.text, options.langs)
        if sides.is_guess and sides.text[0].name:
            option = "`data.langs`" if all(label.language for label in sides.labels) else "`data.columns`"
            message = f"%s: reading %s as the source and %s as the target; {option} sets the direction"
            log.warning(message, file, *sides.text)
        yield from _take_sides(chain(sample, records), sides, kind, file, options.langs, skip)
        return
    if refusal:
        raise refusal.within(file)


def choose_sides(sample: Sequence[Record], kind: Names, options: ReadOptions) -> Sides:
    """Finds the source and the target in the first records, or refuses with the setting for each reading."""
    columns, langs = read_columns(sample, kind, options.langs), options.langs
    if not options.is_translation:
        columns = [_as_input_or_output(column, len(columns), options) for column in columns]
    readings = _stated_readings(columns, options.columns, langs) if options.columns else _named_readings(columns, langs)
    is_guess = not readings
    if is_guess and not langs and (langs := _two_languages_in_varieties(columns)):
        readings = _named_readings(columns, langs)
    if kind is Names.LANGUAGES:
        asked = [each for each in readings if langs and (_is_in(each, langs) or _is_in(each[::-1], langs))]
        readings = _without_odd_varieties(asked or readings, sample)
    readings = readings or _remaining_readings(columns, langs)
    if len(readings) > 1:
        raise _ambiguity(readings)

    text, tags = readings[0], None
    if langs and not options.columns:
        text = _in_direction_of_langs(text, columns, langs)
        tags = _tag_columns(text, columns, langs)
    labels = list(map(_label_to_follow, text, options.columns or langs or (None, None)))
    ruled_out = frozenset(column.key for column in set(columns).difference(_nameable(columns)))
    return Sides(text, tags, labels, ruled_out, is_guess)


def _as_input_or_output(column: Column, count: int, options: ReadOptions) -> Column:
    """One of `count` columns, for a task whose sides have other names, and whose target may be a label or a number."""
    if spelling(column.name) in _OUTPUT_NAMES:
        column = dataclasses.replace(column, label=Label(side=TARGET))
    may_be_target = options.columns or column.label.side == TARGET or (column.number == count == 2 and not column.name)
    if may_be_target and column.content is not Content.EMPTY:
        return dataclasses.replace(column, content=Content.TEXT)
    return column


def _refuse_if_named_the_other_way(file: str, text: Reading, langs: tuple[str, str]) -> None:
    """Where nothing in it states a language, `de-en.tsv` may hold either direction. Public corpora have both."""
    if any(column.label.language for column in text):
        return
    source, target = (parse_language(tag).code for tag in langs)
    words = re.findall(r"[^\W\d_]+", PurePath(file).name.lower().replace(target + source, f"{target}-{source}"))
    named = [language.code for language in map(language_of_tag, words) if language]
    if source in named and target in named[: named.index(source)]:
        raise InputError(
            f"{file}: its name says {target} to {source}, but `data.langs` says {source} to {target}",
            f"give {_setting_for(text[::-1])} if the name is right, or else {_setting_for(text)}",
        )


def _texts(columns: list[Column]) -> list[Column]:
    """The columns of text. Where none looks like it, as in a task of copying symbols, any that varies will do."""
    texts = [column for column in columns if column.content is Content.TEXT]
    return texts or [column for column in columns if column.content in (Content.IDENTIFIERS, Content.TAGS)]


def _nameable(columns: list[Column]) -> list[Column]:
    """A name also counts on a column that is still empty in the sample."""
    return _texts(columns) + [column for column in columns if column.content is Content.EMPTY]


def _varied(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.content not in _NEVER_A_SIDE and not _may_be_id(column)]


def _may_be_id(column: Column) -> bool:
    """Whether the name is "id", which is a row's key as well as the code of Indonesian."""
    return spelling(column.name) == "id"


def _stated_readings(columns: list[Column], stated: tuple[str, str], langs: Langs) -> list[Reading]:
    """What `data.columns` can mean: each by number, by name, or by what the name says."""
    found = []
    for item in stated:
        matches = [column for column in columns if str(column.number) == item.strip()]
        matches = matches or [column for column in columns if column.key[0] == spelling(clean(item))]
        label = read_label(item, langs)
        if not matches and label.language and not label.has_other_words:
            matches = _of_language(_nameable(columns), item, label.language)
        elif not matches and label.side and not label.has_other_words:
            matches = _of_side(_nameable(columns), label.side)
        found.append(matches)
    if not (readings := _readings(*found)):
        error = InputError if all(found) else _NotInSampleError
        raise error(f"`data.columns={','.join(stated)}` does not pick two of {_listing(columns)}")
    _refuse_numbers_and_one_tag(readings[0])
    return readings


def _named_readings(columns: list[Column], langs: Langs) -> list[Reading]:
    """The columns whose names make the strongest claim to be the sides."""
    nameable = _nameable(columns)
    plainly_named = [column for column in nameable if not column.label.has_other_words]
    called_text = [column for column in _texts(columns) if is_word_for_text(column.name)]
    claims = []
    for pool in (plainly_named, nameable):
        if langs:
            pools = [nameable if _has_unusual_script(tag) else pool for tag in langs]
            claims.append(list(map(_of_language, pools, langs, map(parse_language, langs))))
        claims.append([_of_side(pool, SOURCE) + called_text, _of_side(pool, TARGET)])
    if langs:  # As a last resort, a language's name outweighs cells that look like codes, as some terms do.
        pool = [column for column in _varied(columns) if not column.label.has_other_words]
        claims.append([[column for column in pool if column.label.language == parse_language(tag)] for tag in langs])
    return next(filter(None, (_readings(sources, targets) for sources, targets in claims)), [])


def _has_unusual_script(tag: str) -> bool:
    """For `zh_Hant`, a column `zh` makes no better claim than `zh_trad`."""
    language = parse_language(tag)
    return language.script not in (None, usual_script(language._replace(script=None)))


def _two_languages_in_varieties(columns: list[Column]) -> Langs:
    """Such as ("en", "de") for en-US, en-GB and de."""
    languages = [column.label.language for column in _texts(columns) if column.label.language]
    codes = list(dict.fromkeys(language.code for language in languages))
    return (codes[0], codes[1]) if len(codes) == 2 < len(set(languages)) else None


def _remaining_readings(columns: list[Column], langs: Langs) -> list[Reading]:
    """Failing names: the columns that have a language, or else those with text, in the file's order."""
    if other_script := [column for column in columns if column.content is Content.OTHER_SCRIPT]:
        raise _NotInSampleError(_describe(other_script[0]), f"pick two of {_listing(columns)} with `data.columns=A,B`")
    texts = _texts(columns)
    in_a_language = [column for column in (texts if len(texts) > 1 else _varied(columns)) if column.label.language]
    if langs and len(in_a_language) > 1:
        raise _other_languages(columns, langs)
    wanted = [parse_language(tag) for tag in langs or ()]  # No column may stand in for one that has such a name.
    _refuse_numbers_and_one_tag(c for c in columns if c.label.language in wanted and not _may_be_id(c))
    candidates = in_a_language if len(in_a_language) > 1 else texts
    if len(candidates) < 2:
        others = "".join([f"; {_describe(column)}" for column in columns if column.content is not Content.TEXT][:4])
        error = _NotInSampleError if any(column.label.is_meaningful for column in texts) else InputError
        raise error(
            f"does not have two columns of varied text{others}", "give `data.columns=A,B`, or a file for each side"
        )
    if len(candidates) == 2:
        candidates = sorted(candidates, key=lambda column: (SOURCE, None, TARGET).index(column.label.side))
    return list(combinations(candidates[:_MAX_LISTED], 2))


def _without_odd_varieties(readings: list[Reading], sample: Sequence[Record]) -> list[Reading]:
    """Where de-DE and de-CH take turns, each unit gives the one it has. If all have both, the user must choose."""
    by_unit = [
        [reading for reading in readings if all(column.key in key_positions(names) for column in reading)]
        for names in dict.fromkeys(record.names for record in sample)
    ]
    return min(filter(None, by_unit), key=len, default=readings[:1])


def _in_direction_of_langs(text: Reading, columns: list[Column], langs: tuple[str, str]) -> Reading:
    for reading in (text, text[::-1]):
        if _is_in(reading, langs):
            return reading
    raise _other_languages(columns, langs)


def _tag_columns(text: Reading, columns: list[Column], langs: tuple[str, str]) -> Reading | None:
    """The two columns that state the languages of sides whose own names do not."""
    source, target = text
    if source.label.language or target.label.language:
        return None
    tags = [column for column in columns if holds_language_tags(column.cells, langs)]
    if len(tags) != 2:
        return None
    first, second = tags
    if {first.label.side, second.label.side} == {SOURCE, TARGET}:
        return (first, second) if first.label.side == SOURCE else (second, first)

    # Nothing but their order ties these tags to the text, which is too little to reverse a whole corpus.
    if source.number > target.number:
        first, second = second, first
    stated = [language_of_tag(cell) for cell in set(first.cells)]
    if not best_matches(parse_language(langs[0]), stated) and best_matches(parse_language(langs[1]), stated):
        raise InputError(
            f"the tags in columns {_listing(tags)} are in the opposite order to `data.langs`",
            f"give {_setting_for((target, source))} if they follow the order of the text, or else {_setting_for(text)}",
        )
    return first, second


def _label_to_follow(column: Column, asked: str | None) -> Label:
    """Who asked for `de` and got the column de-DE also takes a record's de-AT."""
    language = column.label.language
    if language and asked and compatible(language, parse_language(asked)):
        return Label(parse_language(asked))
    return column.label


def _readings(sources: list[Column], targets: list[Column]) -> list[Reading]:
    pairs = product(sources[:_MAX_LISTED], targets[:_MAX_LISTED])
    return [(source, target) for source, target in pairs if source is not target]


def _of_language(columns: list[Column], tag: str, language: Language) -> list[Column]:
    """The columns closest to a language. One that is named just as the user spelled it beats the others."""
    matches = [columns[index] for index in best_matches(language, [column.label.language for column in columns])]
    return [c for c in matches if spelling(c.name) == spelling(tag) and not _may_be_id(c)] or matches


def _of_side(columns: list[Column], side: str) -> list[Column]:
    """The columns named as a side. "target" beats "reference"; "source" beats nothing, as it may be an origin."""
    matches = [column for column in columns if column.label.side == side]
    return [column for column in matches if spelling(column.name) in ("target", "tgt")] or matches


def _is_in(reading: Reading, langs: tuple[str, str]) -> bool:
    return _agree([column.label.language for column in reading], langs)


def _agree(stated: Sequence[Language | None], langs: Sequence[str]) -> bool:
    return all(not one or compatible(one, parse_language(tag)) for one, tag in zip(stated, langs, strict=True))


def _take_sides(
    records: Iterable[Record], sides: Sides, kind: Names, file: str, langs: Langs, skip: OnSkip
) -> Iterator[Pair]:
    locate = functools.lru_cache(maxsize=256)(lambda names: _locate(sides, names, kind, langs))
    may_be_marked = kind is Names.LANGUAGES
    for record in records:
        line, cells, names, further = record.line, record.cells, record.names, record.further
        source, target = locate(names)
        if source is None or target is None:
            if kind is Names.HEADER:
                raise InputError(
                    f"{file}, line {line}: follows a second header, {', '.join(names)[:60]!r}, that does not name "
                    f"the columns {_listing(sides.text)}; give each table as a corpus of its own"
                )
            skip("empty", line)
            continue
        if sides.tags and langs:
            positions = key_positions(names)
            stated = [language_of_tag(cells[positions[c.key]]) if c.key in positions else None for c in sides.tags]
            if not _agree(stated, langs):
                if not _agree(stated[::-1], langs):
                    skip("other_language", line)
                    continue
                source, target = target, source
        if further and further.get(names[source]) and kind is Names.KEYS:
            raise InputError(f"{file}, line {line}: the source, {names[source]!r}, is a list and not one text")
        references = tuple(further.get(names[target], ())) if further else ()
        if may_be_marked and FORBIDDEN in "".join((cells[source], cells[target], *references)):
            skip("forbidden_character", line)
        else:
            yield Pair(cells[source], cells[target], line, references)


def _locate(sides: Sides, names: tuple[str, ...], kind: Names, langs: Langs) -> list[int | None]:
    """Where a record has each side: under the same name, or else under the closest one that means the same."""
    positions = key_positions(names)
    found = [positions.get(column.key) for column in sides.text]
    for index, wanted in enumerate(sides.labels):
        if found[index] is not None:
            continue
        free = [at for key, at in positions.items() if at not in found and key not in sides.ruled_out]
        labels = {at: label for at in free if not (label := label_of(names[at], kind, langs)).has_other_words}
        if wanted.language:
            closest = best_matches(wanted.language, [label.language for label in labels.values()])
            found[index] = list(labels)[closest[0]] if closest else None
        elif wanted.side:
            found[index] = next((at for at, label in labels.items() if label.side == wanted.side), None)
    return found


def _refuse_numbers_and_one_tag(columns: Iterable[Column]) -> None:
    for column in columns:
        if column.content in _NEVER_A_SIDE:
            raise InputError(
                f"{_describe(column)}, so it cannot be a side",
                "pick two columns of text with `data.columns=A,B`, or give a file for each side",
            )


def _other_languages(columns: list[Column], langs: tuple[str, str]) -> InputError:
    return _NotInSampleError(
        f"`data.langs={'-'.join(langs)}` does not pick two of {_listing(columns)}",
        "change it, or give `data.columns=A,B`, or `data.header=false` if these are not names",
    )


def _ambiguity(readings: list[Reading]) -> InputError:
    involved = sorted(set(chain(*readings)), key=lambda column: column.number)
    choices = [_setting_for(reading) for reading in readings[:6]]
    if all(column.label.language for column in involved):
        choices.insert(0, "`data.langs` with the two languages")
    return InputError(
        f"cannot tell which of {_listing(involved)} are source and target", f"give {' or '.join(choices)}"
    )


def _setting_for(reading: Reading) -> str:
    """The `data.columns` for a reading, with nothing that needs quoting."""
    names = (each.name if each.name.replace("-", "_").isidentifier() else str(each.number) for each in reading)
    return f"`data.columns={','.join(names)}`"


def _describe(column: Column) -> str:
    example = next((f", such as {cell[:30]!r}" for cell in column.cells if cell.strip()), "")
    return f"column {column} holds {column.content.value}{example}"


def _listing(columns: Sequence[Column]) -> str:
    return ", ".join(map(str, columns[:_MAX_LISTED])) or "no columns"
