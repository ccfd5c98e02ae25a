"""Sentence pairs from two aligned files, or from one file that holds both sides."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat, starmap, zip_longest
from typing import NamedTuple

from t2t_jax.errors import InputError
from t2t_jax.text.blocks import display_name
from t2t_jax.text.columns import ReadOptions, choose_columns
from t2t_jax.text.lines import read_line_batches, read_text, split_lines
from t2t_jax.text.markup import sgml_segments, tmx_units
from t2t_jax.text.tables import SAMPLE_ROWS, table_pairs

__all__ = ["FORMATS", "Pair", "ReadOptions", "read_aligned", "read_corpus", "read_sentence_batches"]

FORMATS = ("text", "sgml", "tsv", "csv", "jsonl", "tmx")
_PROLOGUE = r"\s*(<[?!](--.*?--|[^>]*)>\s*)*+"
_SIGNATURES = {
    "tmx": rf"{_PROLOGUE}<tmx\b|\s*(<\?xml[^>]*>\s*)?<!DOCTYPE tmx",
    "sgml": rf"{_PROLOGUE}(<(srcset|refset|tstset|mteval|seg)\b|<doc\b[^>]*>\s*(<\w+>\s*)*<seg\b)",
    "xml": r"\s*<(\?xml|!DOCTYPE html)",
    "jsonl": r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:',
}
Record = tuple[int, dict[str, str]]  # The line on which it starts, and its text by key.


class Pair(NamedTuple):
    """Text as written, and the line of the file (for SGML, the segment) at which it starts."""

    source: str
    target: str
    line: int


def read_corpus(paths: Sequence[str], options: ReadOptions = ReadOptions()) -> Iterator[Pair]:  # noqa: B008
    """Streams the pairs of two aligned files or of one file with both sides, empty sides included."""
    names = " and ".join(map(display_name, paths))
    if options.format not in (None, *FORMATS):
        raise InputError(f"unknown --corpus-format {options.format!r}; choose from {', '.join(FORMATS)}")
    if len(paths) not in (1, 2):
        raise InputError(f"a corpus is one file or two aligned files, but {len(paths)} were given: {names}")
    if len(paths) == 1:
        pairs: Iterator[Pair] = starmap(Pair, _both_sides(paths[0], options))
    else:
        # One --corpus-format serves all the corpora of a run, so that of a table says nothing of these.
        kind = options.format if options.format in ("text", "sgml") else None
        if not kind and all(_suffix(path) in ("tsv", "csv") for path in paths):
            raise InputError(
                f"{names} look like two tables; give each as a corpus of its own, "
                "or --corpus-format text if they are aligned lines"
            )
        if options.langs and tuple(map(_suffix, paths)) == options.langs[::-1] != options.langs:
            logging.getLogger(__name__).warning("%s: the source comes first, but --langs says the opposite", names)
        rows = read_aligned(paths, options.encoding, kind)
        pairs = (Pair(source, target, line) for line, (source, target) in enumerate(rows, 1))
    if (first := next(pairs, None)) is None:
        raise InputError(f"{names}: no sentence pairs")
    yield from chain([first], pairs)


def read_sentence_batches(path: str, encoding: str | None = None, kind: str | None = None) -> Iterator[list[str]]:
    """Streams one side of a corpus, plain or SGML, without waiting on a pipe for more than it has."""
    batches = read_line_batches(path, encoding)
    if not (first := next(batches, [])):
        return
    batches, kind = chain([first], batches), kind or _detect("\n".join(first))
    if kind in (None, "text"):
        yield from batches
    else:
        sentences = _sentences(chain.from_iterable(batches), display_name(path), kind)
        yield from iter(lambda: list(islice(sentences, 2000)), [])


def read_aligned(
    paths: Sequence[str], encoding: str | None = None, kind: str | None = None
) -> Iterator[tuple[str, ...]]:
    """The sentences of several files side by side, less the blank lines that end them all."""
    if list(paths).count("-") > 1:
        raise InputError("standard input can stand for only one of the files")
    sides = [_one_side(path, encoding, kind) for path in paths]
    done, missing = 0, [0] * len(paths)
    for number, row in enumerate(zip_longest(*sides), 1):
        if ended := None in row:
            missing = [count + (text is None) for count, text in zip(missing, row, strict=True)]
        if (not row[0] or row[0].isspace()) and not "".join(filter(None, row)).strip():
            continue  # Held back until a sentence follows.
        if ended:
            counts = (number - count + sum(1 for _ in side) for count, side in zip(missing, sides, strict=True))
            sizes = (f"{display_name(path)} has {count}" for path, count in zip(paths, counts, strict=True))
            raise InputError(f"the files differ in their number of lines: {', '.join(sizes)}")
        if number > done + 1:
            yield from repeat(("",) * len(paths), number - done - 1)
        done = number
        yield row


def _suffix(path: str | os.PathLike) -> str:
    return re.sub(r"\.(gz|bz2|xz|zip)$", "", os.fspath(path).lower()).rpartition(".")[2]


def _detect(head: str) -> str | None:
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, head[:8192], re.I | re.S)), None)


def _open(path: str | os.PathLike, encoding: str | None) -> tuple[str | None, Iterator[str], Iterator[str]]:
    """The format that the content shows, and the content both as pieces and as lines; use either."""
    texts, pieces, size = read_text(path, encoding), [], 0
    for text in texts:
        pieces.append(text)
        if (size := size + len(text)) > 4096:
            break
    if not (head := "".join(pieces)):
        raise InputError(f"{display_name(path)} is empty")
    texts = chain(pieces, texts)
    return _detect(head), texts, chain.from_iterable(split_lines(texts, display_name(path)))


def _one_side(path: str | os.PathLike, encoding: str | None, kind: str | None) -> Iterator[str]:
    found, _, lines = _open(path, encoding)
    return _sentences(lines, display_name(path), kind or found)


def _sentences(lines: Iterator[str], name: str, kind: str | None) -> Iterator[str]:
    if kind not in (None, "text", "sgml"):
        raise InputError(
            f"{name} holds {str(kind).upper()}, but one side of a corpus is plain text or SGML; "
            "if its lines are sentences, give --corpus-format text"
        )
    return sgml_segments(lines, name) if kind == "sgml" else lines


def _both_sides(path: str, options: ReadOptions) -> Iterator[tuple[str, str, int]]:
    found, texts, lines = _open(path, options.encoding)
    kind, name = options.format or found or _suffix(path), display_name(path)
    if kind == "tmx":
        return _record_pairs(_merge_regions(tmx_units(texts, name), options), name, options)
    if kind in ("jsonl", "json"):
        return _record_pairs(_json_records(lines, name), name, options)
    if kind == "xml":
        raise InputError(f"{name} is XML or HTML, but neither TMX nor WMT's SGML")
    if kind == "sgml" or options.format == "text":
        raise InputError(f"{name} holds one side of a corpus; give the other side's file too")
    return table_pairs(lines, name, kind == "csv", options)


def _json_records(lines: Iterable[str], name: str) -> Iterator[Record]:
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = decoder.decode(line.lstrip("\ufeff"))
            if not isinstance(record, dict):
                raise ValueError("another kind of value")
            if isinstance(record.get("translation"), dict):
                record = record["translation"]
            texts = {key: text or "" for key, text in record.items() if isinstance(text, str | None)}
            "".join(texts.values()).encode()  # An escape can spell half a character.
        except (ValueError, RecursionError) as error:
            cause = str(getattr(error, "msg", error))
            if line.lstrip().startswith("["):
                cause = "convert an array with: jq -c '.[]'"
            raise InputError(f"{name}, line {number}: JSON Lines needs one object a line ({cause})") from error
        yield number, texts


def _merge_regions(units: Iterable[Record], options: ReadOptions) -> Iterator[Record]:
    """Files en-US and en-GB under en, unless a unit has both or the user asked for a region."""
    asked = {tag.lower().replace("_", "-") for tag in options.columns or options.langs or ()}
    for line, unit in units:
        tags = [tag.replace("_", "-") for tag in unit]
        codes = [tag.partition("-")[0] for tag in tags]
        uses = Counter(codes)
        keys = [tag if tag in asked or uses[code] > 1 else code for tag, code in zip(tags, codes, strict=True)]
        yield line, dict(zip(keys, unit.values(), strict=True))


def _record_pairs(records: Iterator[Record], name: str, options: ReadOptions) -> Iterator[tuple[str, str, int]]:
    sample = list(islice(records, SAMPLE_ROWS))
    keys = list(dict.fromkeys(key for _, record in sample for key in record))[:SAMPLE_ROWS]
    if keys:
        rows = [[record.get(key, "") for key in keys] for _, record in sample]
        source, target = (keys[index] for index in choose_columns(keys, rows, options, name))
        for line, record in chain(sample, records):
            yield _text(record, source), _text(record, target), line


def _text(record: dict[str, str], key: str) -> str:
    """Where one unit has de-DE and de-CH in place of the others' de, the first stands in."""
    return record.get(key) or next(
        (text for tag, text in record.items() if re.fullmatch(rf"{re.escape(key)}-[a-z]{{2}}", tag)), ""
    )
