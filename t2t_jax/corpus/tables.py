"""Records from TSV and CSV, as scripts and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from t2t_jax.base.errors import InputError
from t2t_jax.base.example import OnSkip
from t2t_jax.base.lines import TextFile
from t2t_jax.corpus.columns import ends_a_sentence
from t2t_jax.corpus.header import MAX_TITLE_ROWS, LaterHeaders, TableRow, could_be_header, find_top
from t2t_jax.corpus.pairs import SAMPLE_ROWS, ReadOptions, Record

MAX_COLUMNS = 16_384  # as many as a spreadsheet has
_SEPARATORS = ("\t", " ||| ", ";", ",", "|")
_ALSO_IN_PROSE = (";", ",", "|")
_QUOTED_CSV_CELL = re.compile(r'(?<![^\n\t,;| ])"[^"]*+(?>(?:""[^"]*+)*)"')
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n])"[^"\t]*+(?>(?:""[^"\t]*+)*)"(?![^\t\n])')

Rows = Iterator[tuple[int, list[str]]]  # each with the line on which it starts


def tsv_records(file: TextFile, options: ReadOptions, skip: OnSkip) -> Iterator[Record]:
    separator, rows = _split_rows(file, options, is_csv=False)
    return table_records(rows, file.name, options, skip, separator)


def csv_records(file: TextFile, options: ReadOptions, skip: OnSkip) -> Iterator[Record]:
    separator, rows = _split_rows(file, options, is_csv=True)
    return table_records(rows, file.name, options, skip, separator)


def table_records(
    rows: Rows, file: str, options: ReadOptions, skip: OnSkip, separator: str | None = None
) -> Iterator[Record]:
    """A record for each row, under the names of the header above it. Other rows go to `skip`.

    Without a `separator`, as in a workbook, a row's width says nothing.
    """
    sample = _take_sample(rows, file)
    if not separator:
        width = max(len(row.cells) for row in sample)
        sample = [TableRow(row.line, _fitted(row.cells, width)) for row in sample]
    titles, has_header = find_top(sample, options, file)
    for row in sample[:titles]:
        skip("title" if row.filled else "blank", row.line)
    if has_header:
        skip("header", sample[titles].line)
    below = sample[titles + has_header :]
    body = [row.cells for row in below if row.filled]
    if not body:
        return
    names = tuple(sample[titles].cells) if has_header else ("",) * max(2, _usual_width(body))
    later_headers = LaterHeaders(names, body, options)
    for line, cells in chain(below, rows):
        if not (cells and cells[0].strip()) and not "".join(cells).strip():
            skip("blank", line)
            continue
        if len(cells[0]) <= later_headers.max_length and later_headers.include(cells):
            skip("header", line)
            names = tuple(cells)
            continue
        if len(cells) != len(names):
            if separator and not options.columns and "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{file}, line {line}: {len(cells)} columns instead of {len(names)}, so a sentence may hold "
                    f"{separator!r}",
                    "mend the line, or give `data.columns=A,B` to ignore the others",
                )
            cells = _fitted(cells, len(names))
        yield Record(line, cells, names)


def _fitted(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


def _take_sample(rows: Rows, file: str) -> list[TableRow]:
    """The first rows, up to `SAMPLE_ROWS` that are not blank."""
    sample, count = [], 0
    for line, cells in islice(rows, 100 * SAMPLE_ROWS):
        if len(cells) > MAX_COLUMNS:
            raise InputError(f"{file}, line {line}: more than the limit of {MAX_COLUMNS:,} columns")
        sample.append(TableRow(line, cells))
        count += sample[-1].filled > 0
        if count == SAMPLE_ROWS:
            break
    return sample


def _split_rows(file: TextFile, options: ReadOptions, is_csv: bool) -> tuple[str, Rows]:
    """The separator and all the rows, blank ones included. The first lines decide it, and the quoting."""
    lines = file.lines()
    head = list(islice(lines, SAMPLE_ROWS))
    separator = _find_separator(head, is_csv, options)
    if separator is None:
        raise InputError(
            f"{file.name} does not seem to hold two columns", "give a file for each side, or `data.format=csv`"
        )
    from_spreadsheet = options.format == "csv" if options.format else _has_spreadsheet_quotes(head)
    if separator in _ALSO_IN_PROSE or (separator == "\t" and from_spreadsheet):
        is_spaced = _is_spaced(head, separator)
        if separator in _ALSO_IN_PROSE and options.header is None and not is_spaced:
            head = _with_titles_quoted(head, separator, options)
        divider = re.compile(re.escape(separator) + ("(?=.)" if is_spaced else "(?=[^ ])"))
        return separator, _quoted_rows(chain(head, lines), separator, file.name, None if options.format else divider)
    lines = chain(head, lines)
    if options.format:
        return separator, enumerate((line.split(separator) for line in lines), 1)
    return separator, _unquoted_rows(lines, separator, file.name, unwrap=not any('"' in line for line in head))


def _is_spaced(head: list[str], separator: str) -> bool:
    """Whether most rows have a space after a separator. If not, one with a space is a sign of prose."""
    lines = [line for line in _QUOTED_CSV_CELL.sub("cell", "\n".join(head)).split("\n") if separator in line]
    return sum(f"{separator} " in line for line in lines) >= len(lines) / 2


def _with_titles_quoted(head: list[str], separator: str, options: ReadOptions) -> list[str]:
    """Makes one cell of each leading line of prose, such as "Phrases, spring edition"."""
    titles = []
    for line in head[:MAX_TITLE_ROWS]:
        first, *others = line.split(separator)
        is_prose = all(cell.startswith(" ") for cell in others) and not (others and ends_a_sentence(first))
        if '"' in line or not is_prose or could_be_header([first, *others], options):
            break
        titles.append(f'"{line}"')
    return titles + head[len(titles) :]


def _usual_width(rows: Iterable[list[str]]) -> int:
    """The commonest number of cells among the rows that have several, or 0."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(sorted(widths), key=lambda width: widths[width], default=0)


def _find_separator(head: list[str], is_csv: bool, options: ReadOptions) -> str | None:
    """Tabs if half of the lines have one; else the separator that gives a header, or gives most rows one width."""
    text = "\n".join(head)
    if is_csv or "\t" not in text:
        text = _QUOTED_CSV_CELL.sub(lambda cell: cell[0][1:-1] if cell[0][1:-1].isidentifier() else "cell", text)
    lines = [line for line in text.split("\n") if line.strip()]
    if not lines:
        return None
    if not is_csv and sum("\t" in line for line in lines) >= len(lines) / 2:
        return "\t"

    ranks = {}
    for separator in ("\t",) if options.format == "tsv" else _SEPARATORS:
        rows = [line.split(separator) for line in lines]
        width = _usual_width(rows)
        share = sum(len(cells) == width for cells in rows) / len(rows)
        gives_header = any(len(cells) > 1 and could_be_header(cells, options) for cells in rows[:MAX_TITLE_ROWS])
        followed_by_space = text.count(f"{separator} ")
        if is_csv:
            fits = share >= 0.5 or (share > 0 and followed_by_space < text.count(separator))
        elif separator in _ALSO_IN_PROSE:
            fits = share >= 0.9 and not followed_by_space
        else:
            fits = share >= 0.5
        if gives_header or fits:
            ranks[separator] = (gives_header, share, -followed_by_space)
    return max(ranks, key=lambda separator: ranks[separator], default=None)


def _has_spreadsheet_quotes(head: list[str]) -> bool:
    """Whether a TSV's quotes only ever wrap whole cells, and do so where a spreadsheet would put them."""
    text = "\n".join(head)
    quoted = _QUOTED_TSV_CELL.findall(text)
    unquoted = _QUOTED_TSV_CELL.sub("", text)
    if not quoted or '"' in unquoted:
        return False
    if any("\n" in cell for cell in quoted):  # Then the quotes must be what makes the rows equally wide.
        widths_with_quotes = {line.count("\t") for line in _QUOTED_TSV_CELL.sub("x", text).split("\n") if line}
        widths_without = {line.count("\t") for line in head if line}
        return len(widths_with_quotes) == 1 and len(widths_without) > 1
    if any('""' in cell for cell in quoted):
        return True
    all_text_is_quoted = not re.search(r"[^\W\d]", unquoted)
    just_commas_are_quoted = "," not in unquoted and all("," in cell for cell in quoted)
    return len(quoted) > 2 and (all_text_is_quoted or just_commas_are_quoted)


def _unquoted_rows(lines: Iterable[str], separator: str, file: str, unwrap: bool) -> Rows:
    """Rows whose quotes are text, but for signs of a spreadsheet that the first lines did not show.

    A cell with a line break in it is refused. With `unwrap`, a quoted cell with doubled quotes loses its quoting.
    """
    previous = [""]
    for number, line in enumerate(lines, 1):
        cells = line.split(separator)
        if '"' in line:
            quote_is_open = previous[-1].startswith('"') and previous[-1].count('"') % 2 == 1
            if quote_is_open and cells[0].endswith('"') and (len(previous) == 1 or len(cells) == 1):
                raise InputError(
                    f"{file}, line {number - 1}: a quoted cell seems to go on in the next line",
                    "give `data.format=csv` if it does, or `data.format=tsv` if quotes are text",
                )
        previous = cells
        yield number, [_unwrap(cell) for cell in cells] if unwrap and '""' in line else cells


def _unwrap(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if '""' in cell and _QUOTED_TSV_CELL.fullmatch(cell) else cell


def _quoted_rows(lines: Iterable[str], separator: str, file: str, divider: re.Pattern[str] | None) -> Rows:
    """Rows by the rules of CSV. A stray quote shows in a row of several lines, most of which `divider` makes rows."""
    row_lines: list[str] = []

    def remember(text: str) -> str:
        row_lines.append(text)
        return text + "\n"

    reader = csv.reader(map(remember, lines), delimiter=separator, strict=True, skipinitialspace=True)
    line, width = 1, 0
    try:
        for cells in reader:
            if divider and len(row_lines) > 1:
                widths = [len(divider.findall(text)) + 1 for text in row_lines if text.strip()]
                if sum(each >= max(2, width or len(cells)) for each in widths) > max(1, len(widths) / 2):
                    raise InputError(
                        f"{file}, line {line}: a quote that is closed only in line {reader.line_num} seems to join "
                        "several rows",
                        "mend it, or give `data.format=csv` if they are one",
                    )
            yield line, cells
            line, width = reader.line_num + 1, len(cells) - cells.count("") or width
            row_lines.clear()
    except csv.Error as error:
        hint = "if quotes are text, give `data.format=tsv`" if separator == "\t" else ""
        raise InputError(f"{file}, line {line}: bad CSV quoting ({error})", hint) from error
