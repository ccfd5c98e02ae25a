"""Pairs from TSV and CSV, as scripts and spreadsheets write them."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, islice

from t2t_jax.errors import InputError
from t2t_jax.text.columns import ReadOptions, choose_columns, meanings

log = logging.getLogger(__name__)
SAMPLE_ROWS = 1000
_QUOTED = r'"[^"\t]*+(?:""[^"\t]*+)*+"'
Row = tuple[int, list[str]]  # The line on which it starts, and its cells.


def table_pairs(lines: Iterator[str], name: str, is_csv: bool, options: ReadOptions) -> Iterator[tuple[str, str, int]]:
    """The source, target and line of each row below the header, if there is one."""
    head = list(islice(lines, SAMPLE_ROWS))
    separator = _separator(head, name, is_csv, options)
    spreadsheet = options.format == "csv" or (not options.format and _is_quoted_tsv(head))
    if separator in ",;|" or (separator == "\t" and spreadsheet):
        rows = _quoted_rows(chain(head, lines), separator, name)
    else:
        undecided = not options.format and not any('"' in line for line in head)
        rows = _bare_rows(chain(head, lines), separator, undecided)
        rows = rows if options.format else _refusing_broken_cells(rows, name)
    rows = (row for row in rows if any(map(str.strip, row[1])))
    rows = dropwhile(lambda row: len(row[1]) == 1 or row[1][0] == "sep=", rows)  # Titles, and Excel's hint.
    sample = list(islice(rows, SAMPLE_ROWS))
    start = _header_end(sample, name, options)
    body = [cells for _, cells in sample[start:]]
    if not body:
        return
    header = sample[start - 1][1] if start else []
    labels = header or [""] * max(2, _usual_width(body))
    source, target = choose_columns(labels, body, options, name)
    for line, cells in chain(sample[start:], rows):
        if not options.columns and any(map(str.strip, cells[len(labels) :])):
            raise InputError(
                f"{name}, line {line}: {len(cells)} columns instead of {len(labels)}, so a sentence may hold "
                f"{separator!r}; mend the line, or give --columns A,B to ignore the others"
            )
        if cells != header:  # Files that were joined repeat it.
            cells += [""] * (len(labels) - len(cells))
            yield cells[source], cells[target], line


def _bare_rows(lines: Iterable[str], separator: str, unwrap: bool) -> Iterator[Row]:
    """With `unwrap`, doubled quotes in a quoted cell show a spreadsheet that the first rows did not."""
    for number, line in enumerate(lines, 1):
        cells = line.split(separator)
        if unwrap and '""' in line:
            cells = [c[1:-1].replace('""', '"') if '""' in c and re.fullmatch(_QUOTED, c) else c for c in cells]
        yield number, cells


def _refusing_broken_cells(rows: Iterable[Row], name: str) -> Iterator[Row]:
    """A spreadsheet's quoted cell with a line break in it shows as an open quote and a row that is cut short."""
    before: list[str] = []
    for line, cells in rows:
        opened = before and before[-1].startswith('"') and before[-1].count('"') % 2
        if opened and 1 in (len(before), len(cells)) and cells[0].endswith('"'):
            raise InputError(
                f"{name}, line {line - 1}: a quoted cell seems to go on in the next line; give --corpus-format csv "
                "if it does, or --corpus-format tsv if quotes are text"
            )
        before = cells.copy()
        yield line, cells


def _quoted_rows(lines: Iterable[str], separator: str, name: str) -> Iterator[Row]:
    ended = (line + "\n" for line in lines)
    reader, line = csv.reader(ended, delimiter=separator, strict=True, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        hint = "; if quotes are text, give --corpus-format tsv" if separator == "\t" else ""
        raise InputError(f"{name}, line {line}: bad CSV quoting ({error}){hint}") from error


def _usual_width(rows: Iterable[list[str]]) -> int:
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(sorted(widths), key=widths.__getitem__, default=0)


def _separator(head: list[str], name: str, is_csv: bool, options: ReadOptions) -> str:
    """The separator that gives most rows one width. Prose has commas too, so they need more evidence."""
    text = "\n".join(head)
    if is_csv or "\t" not in text:
        text = re.sub(r'(?<![^\n\t,;| ])"[^"]*+(?:""[^"]*+)*+"', "cell", text)
    lines = [line for line in text.split("\n") if line.strip()]
    fits = {}
    for separator in ["\t"] if options.format == "tsv" else ["\t", " ||| ", ";", ",", "|"]:
        rows = [line.split(separator) for line in lines]
        width = _usual_width(rows)
        share = sum(len(cells) == width for cells in rows) / max(len(rows), 1)
        if any(_is_header(cells, options) for cells in rows[:10]):
            share += 1
        elif separator in ",;|" and not is_csv and (share < 0.9 or f"{separator} " in text):
            continue
        if separator == "\t" and not is_csv and sum(len(cells) > 1 for cells in rows) >= len(rows) / 2:
            return separator
        if share >= 0.5 or (is_csv and share):
            fits[separator] = (share, -text.count(f"{separator} "))
    if not fits:
        raise InputError(f"{name} does not seem to hold two columns; give a file for each side, or --corpus-format csv")
    return max(fits, key=fits.__getitem__)


def _is_quoted_tsv(head: list[str]) -> bool:
    """Whether quotes only ever wrap whole cells, and do so where a spreadsheet would need them."""
    text = "\n".join(head)
    whole_cell = re.compile(rf"(?<![^\t\n]){_QUOTED}(?![^\t\n])")
    cells, outside = whole_cell.findall(text), whole_cell.sub("", text)
    if not cells or '"' in outside:
        return False
    widths = {line.count("\t") for line in whole_cell.sub("x", text).split("\n") if line}
    if any("\n" in cell for cell in cells):
        return len(widths) == 1 < len({line.count("\t") for line in head if line})
    all_text_is_quoted = len(cells) > 2 and not re.search(r"[^\W\d]", outside)
    only_commas_are_quoted = len(cells) > 2 and "," not in outside and all("," in cell for cell in cells)
    return any('""' in cell for cell in cells) or all_text_is_quoted or only_commas_are_quoted


def _is_header(cells: list[str], options: ReadOptions) -> bool:
    wanted = {column.lower() for column in options.columns or () if not column.strip().isdigit()}
    named = {frozenset(meanings(cell, options.langs)) for cell in cells if len(cell) < 50} - {frozenset()}
    return len(named) > 1 or (bool(wanted) and wanted <= {cell.strip().lower() for cell in cells})


def _header_end(sample: list[Row], name: str, options: ReadOptions) -> int:
    """How many rows the header and any title above it take."""
    full = [i for i, (_, cells) in enumerate(sample) if sum(bool(cell.strip()) for cell in cells) > 1]
    if options.header is False or not full:
        return 0
    for i in full[:5]:
        line, cells = sample[i]
        is_word = i > full[0] and cells[0].istitle() and len(cells[0]) < 4  # "It" and "Es" are no codes here.
        if _is_header(cells, options) and not is_word:
            if i == full[0] or options.header or line > sample[i - 1][0] + 1 or not cells[0].istitle():
                return i + 1
            break
    else:
        line, cells = sample[full[0]]
        if options.header:  # It holds for every table of a run, and some may have none.
            log.warning("%s: --header leaves out line %d, %.80r", name, line, cells)
            return full[0] + 1
        body = [sample[i][1] for i in full[1:]]
        if not _may_be_header(cells, body):
            if _are_titles(cells) and sum(map(_are_titles, body)) < len(body) / 2:
                log.warning(
                    "%s: line %d, %.80r, is read as a pair; if it is a header, give --header", name, line, cells
                )
            return 0
    raise InputError(
        f"{name}, line {line}: cannot tell whether {', '.join(cells)[:60]!r} is a header or a pair; "
        "give --header or --no-header"
    )


def _may_be_header(cells: list[str], body: list[list[str]]) -> bool:
    """Whether a row looks like column names, and unlike the rows below it."""
    if any(len(cell) > 3 and meanings(cell) for cell in cells if len(cell) < 50):
        return True
    numbered = len(body) > 1 and not cells[0].isdigit() and all(row[0].isdigit() for row in body)
    sentences = sum(not (row[0][:1].islower() or _are_names(row)) for row in body)
    return numbered or (_are_names(cells) and sentences > len(body) / 2)


def _are_titles(cells: list[str]) -> bool:
    """Such as "Question" and "Our answer", which a short pair can look like too."""
    return all(re.fullmatch(r"(\w+( \w+)?)?", cell.strip()) for cell in cells)


def _are_names(cells: list[str]) -> bool:
    return all(re.fullmatch(r"[a-z][\w.]*|[A-Za-z]+[ _]?[\dAB]|", cell.strip()) for cell in cells)
