"""Which two columns, JSON keys or TMX languages of a file are the source and the target."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from t2t_jax.errors import InputError
from t2t_jax.text.clean import clean

SIDES = ("source", "target")
_SYNONYMS = """
    source src original input, target tgt trg translation translated output reference,
    ar ara arabic, bg bul bulgarian, bn ben bengali, ca catalan, cs ces czech čeština, da danish dansk,
    de deu ger german deutsch allemand alemán, el ell greek, en eng english englisch anglais inglés,
    es spa spanish español spanisch espagnol, et estonian, fa fas persian, fi finnish suomi,
    fr fra french français französisch francés, he heb hebrew, hi hin hindi, hu hun hungarian,
    it ita italian italiano, ja jpn japanese 日本語, ko kor korean, lt lithuanian, lv lav latvian,
    nl nld dutch nederlands, pl pol polish polski, pt por portuguese português, ro ron romanian,
    ru rus russian русский, sv swe swedish svenska, sw swa swahili, ta tam tamil, th tha thai,
    tr tur turkish, uk ukr ukrainian, ur urd urdu, vi vie vietnamese, zh zho cmn chinese 中文"""
_MEANING = {word: group.split()[0] for group in _SYNONYMS.split(",") for word in group.split()}
_FILLER = {"text", "texts", "sentence", "sentences", "segment", "phrase", "words"}
_NOT_TEXT = re.compile(r"[\W\d]*|[\w.:-]*\d[\w.:-]*|https?://\S+|CC[- ]BY.*|true|false", re.IGNORECASE)


@dataclass(frozen=True)
class ReadOptions:
    """What settles an ambiguous file: --langs, --encoding, --corpus-format, --columns and --[no-]header."""

    langs: tuple[str, str] | None = None
    encoding: str | None = None
    format: str | None = None
    columns: tuple[str, str] | None = None
    header: bool | None = None


def meanings(label: str, langs: Sequence[str] | None = None) -> set[str]:
    """The languages and sides that a label names: {"source", "en"} for "Source text (en-US)"."""
    known = {_key(code): _key(code) for code in langs or ()} | _MEANING
    label = _key(label)
    if label not in known and (tag := re.search(r"\b([a-z]{2,3})-([a-z]{2}|han[st]|latn|cyrl)\b(?!-)", label)):
        label = label.replace(tag[0], tag[1]) if tag[1] in known.keys() - {"src", "tgt", "trg"} else label
    if (place := re.fullmatch(r"(\w{4,}) \((.*)\)", label)) and place[2] not in known:  # "German (Austria)"
        label = place[1]
    words = [label] if label in known else [w for w in _words(label) if w not in _FILLER]
    return {known[word] for word in words} if all(word in known for word in words) else set()


def choose_columns(
    labels: Sequence[str], sample: Sequence[Sequence[str]], options: ReadOptions, where: str
) -> tuple[int, int]:
    """The source and target columns, from their labels (empty without a header) and the first rows."""
    listing = ", ".join(repr(label[:30]) if label else str(i) for i, label in enumerate(labels[:12], 1))
    named = [meanings(label, options.langs) for label in labels]
    if options.langs and not any(named):  # these are labels for sure, so "de_sent" is enough
        asked = set().union(*(meanings(code, options.langs) for code in options.langs))
        named = [asked & {_MEANING.get(word, word) for word in _words(label)} for label in labels]

    def find(wanted: str) -> list[int]:
        exact = [i for i, label in enumerate(labels) if _key(label) == _key(wanted)]
        meant = meanings(wanted, options.langs)
        return exact or [i for i, names in enumerate(named) if meant and meant <= names]

    if options.columns:
        numbers = {str(i + 1): [i] for i in range(len(labels))}
        first, second = (numbers.get(column.strip()) or find(column) for column in options.columns)
        if len(first) != 1 or len(second) != 1 or first == second:
            raise InputError(f"{where}: --columns {','.join(options.columns)} does not pick two of {listing}")
        return first[0], second[0]
    languages = [i for i, names in enumerate(named) if names - set(SIDES)]
    first, second = map(find, options.langs if options.langs and languages else SIDES)
    if len(first) == len(second) == 1 and first != second:
        return first[0], second[0]
    if options.langs and (len(languages) > 1 or (languages and not first + second)):
        raise InputError(
            f"{where}: --langs {'-'.join(options.langs)} does not pick two of {listing}; "
            "change it, or give --columns A,B"
        )
    candidates = languages if len(languages) > 1 else list(range(len(labels)))
    if len(candidates) > 2 and candidates != languages:
        candidates = [i for i in candidates if _is_text([row[i] for row in sample if i < len(row)])]
    if len(candidates) != 2:
        flag = "--langs or --columns A,B" if len(languages) > 1 else "--columns A,B"
        raise InputError(f"{where}: cannot tell which of {listing} are source and target; give {flag}")
    source, target = candidates
    if second == [source] or first == [target]:
        return target, source
    if labels[source] and first != [source] and second != [target]:
        message = "%s: reading %r as the source and %r as the target; %s sets the direction"
        flag = "--langs" if len(languages) > 1 else "--columns"
        logging.getLogger(__name__).warning(message, where, labels[source], labels[target], flag)
    return source, target


def _words(label: str) -> list[str]:
    return [word for word in re.split(r"[-\s/():]+|\b\.\b", _key(label)) if word]


def _key(label: str) -> str:
    return clean(label).lower().replace("_", "-")


def _is_text(cells: Sequence[str]) -> bool:
    """Whether a column holds sentences, rather than ids, scores, links, licences or one repeated tag."""
    texts = [cell for cell in cells if not _NOT_TEXT.fullmatch(cell.strip()[:200])]
    return len(texts) > sum(map(bool, cells)) / 2 and (len(set(texts)) > 1 or len(cells) < 3)
