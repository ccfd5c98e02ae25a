"""The formats of a corpus. A new one is a function that yields records, and a row of `_TEXT_FORMATS`."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.base.example import OnSkip
from t2t_jax.base.lines import Archive, TextFile, open_file
from t2t_jax.corpus.aligned import moses_records
from t2t_jax.corpus.markup import tmx_records, wmt_records, xliff_records
from t2t_jax.corpus.objects import json_records, jsonl_records, open_parquet
from t2t_jax.corpus.pairs import Names, ReadOptions, Record
from t2t_jax.corpus.po import po_records
from t2t_jax.corpus.tables import csv_records, tsv_records
from t2t_jax.corpus.workbook import workbook_records

HEAD_SIZE = 8192  # So much of a file's start shows its format.
_PROLOGUE = r"\s*(?>(<[?!](--.*?--|[^>]*)>\s*)*)"  # XML's declaration, document type and comments
# A sentence may start with a tag or with an object, but then it goes on in prose.
_THEN_MARKUP = r"[^>]*(>\s*(<|\Z)|\Z)"
_NOT_THEN_PROSE = r'(?![^\r\n]*[]}],? \w[^][{}"\r\n]*[\r\n])'
_FIRST_KEY = r'"[^"\n]*"\s*:'


class _Format(NamedTuple):
    signature: str | None  # how its text starts
    records: Callable[[TextFile, ReadOptions, OnSkip], Iterator[Record]] | str  # or why it gives none
    names: Names = Names.HEADER


# The first signature that matches counts. Failing all, the file's suffix does, and then it is TSV.
_TEXT_FORMATS = {
    "tmx": _Format(
        rf"{_PROLOGUE}<tmx\b{_THEN_MARKUP}|\s*(<\?xml[^>]*>\s*)?<!DOCTYPE tmx", tmx_records, Names.LANGUAGES
    ),
    "sgml": _Format(
        rf"{_PROLOGUE}(<(srcset|refset|tstset|mteval)\b{_THEN_MARKUP}|<doc\b[^>]*>\s*(<\w+>\s*)*<seg\b"
        rf"|<seg\b(?>[^>]*/(?=>)|.*?</seg){_THEN_MARKUP})",
        "holds one side of a corpus; give the other side's file too",
    ),
    "wmt xml": _Format(rf"{_PROLOGUE}<dataset\b[^>]*>{_PROLOGUE}<(collection|doc)\b", wmt_records, Names.LANGUAGES),
    "xliff": _Format(rf"{_PROLOGUE}<(\w+:)?xliff\b{_THEN_MARKUP}", xliff_records, Names.LANGUAGES),
    "xml": _Format(rf"\s*<(\?xml|!DOCTYPE html){_THEN_MARKUP}", "is XML or HTML, but neither TMX, XLIFF nor WMT's"),
    "po": _Format(r'(?>(\s*#[^\r\n]*)*)\s*msg(id|ctxt)\s+".*?"\s+msgstr', po_records, Names.LANGUAGES),
    "jsonl": _Format(  # a whole object on the first line, with no array of others in it
        rf"\s*\{{ *{_FIRST_KEY}(?![^\r\n]*\[\s*\{{)[^\r\n]*\}}[ \t]*[\r\n]", jsonl_records, Names.KEYS
    ),
    "json": _Format(rf"\s*+{_NOT_THEN_PROSE}(\[\s*)*\{{\s*{_FIRST_KEY}", json_records, Names.KEYS),
    "parquet": _Format(None, "is not Parquet, since it does not start with PAR1"),
    "xlsx": _Format(None, "is not an xlsx workbook, but text; give its `data.format`"),
    "csv": _Format(None, csv_records),
    "tsv": _Format(None, tsv_records),
}


@contextlib.contextmanager
def open_records(path: str, options: ReadOptions, skip: OnSkip) -> Iterator[tuple[Iterator[Record], Names]]:
    """The records of a file that holds both sides, and what their names are."""
    if _is_parquet(path):
        with open_parquet(path, options) as opened:
            yield opened
        return
    with open_file(path, options.encoding, HEAD_SIZE) as file:
        if not isinstance(file, Archive):
            yield _text_records(file, options, skip)
        elif "xl/workbook.xml" in file.members:
            yield workbook_records(file, options, skip), Names.HEADER
        elif file.is_office_document:
            raise file.refusal()
        else:
            yield moses_records(file, options), Names.LANGUAGES


def _text_records(file: TextFile, options: ReadOptions, skip: OnSkip) -> tuple[Iterator[Record], Names]:
    kind = format_of(file)
    if kind != "wmt xml":  # No `data.format` names it, so one that was given is meant for the other files.
        kind = "sgml" if options.format == "text" else options.format or kind or suffix(file.name)
    chosen = _TEXT_FORMATS.get(kind, _TEXT_FORMATS["tsv"])
    if isinstance(chosen.records, str):
        raise InputError(f"{file.name} {chosen.records}")
    return chosen.records(file, options, skip), chosen.names


def format_of(file: TextFile) -> str | None:
    """`detect_format` for a file of a corpus, which may not be empty."""
    if not file.head:
        raise InputError(f"{file.name} is empty")
    return detect_format(file.head)


def detect_format(head: str) -> str | None:
    """The format that the start of a text shows, if any."""
    head = (head + "\n")[:HEAD_SIZE]
    for kind, (signature, _, _) in _TEXT_FORMATS.items():
        if signature and re.match(signature, head, re.IGNORECASE | re.DOTALL):
            return kind
    return None


def suffix(path: files.PathLike) -> str:
    """Such as "tsv" for "a.TSV.gz"."""
    return re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", os.fspath(path).lower()).rpartition(".")[2]


def _is_parquet(path: str) -> bool:
    """Whether `path` is a file that starts as Parquet does. A pipe is left unread."""
    file = files.path(path)
    try:
        if path == "-" or not file.is_file():
            return False
        with file.open("rb") as stream:
            return stream.read(5) == b"PAR1\x15"
    except Exception:  # Each file system has errors of its own, and the reader of text will name this one.
        return False
