"""The report's tables, as text."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from t2t_jax.tools.report.runs import ReportedRun
from t2t_jax.tools.report.summary import Summary

NEW_ROW, TITLE_WIDTH = r" \\ ", 11
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # or the end of the row above would take them as options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "×": r"$\times$", "±": r"$\pm$"}
)


class Table(NamedTuple):
    """Plain text, which each output format must escape."""

    header: list[str]
    rows: list[list[str]]


class ReportColumn(NamedTuple):
    """How one figure of a summary is shown."""

    title: str
    show: Callable[[Any], str]


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


def _interval(ends: Sequence[float]) -> str:
    return "{:.1f} to {:.1f}".format(*ends)


COLUMNS = {
    "name": ReportColumn("Run", str),
    "parameters": ReportColumn("Parameters", "{:,}".format),
    "steps": ReportColumn("Steps", "{:,}".format),
    "diverged": ReportColumn("Diverged", lambda _: "yes"),
    "selected_step": ReportColumn("Selected step", "{:,}".format),
    "valid_loss": ReportColumn("Validation loss", "{:.3f}".format),
    "valid_perplexity": ReportColumn("Perplexity per word-piece", "{:.2f}".format),
    "valid_bleu": ReportColumn("Validation BLEU", "{:.1f}".format),
    "valid_chrf": ReportColumn("Validation chrF", "{:.1f}".format),
    "valid_f1": ReportColumn("Validation F1", "{:.1f}".format),
    "valid_rouge1": ReportColumn("Validation ROUGE-1", "{:.1f}".format),
    "valid_rouge2": ReportColumn("Validation ROUGE-2", "{:.1f}".format),
    "valid_rougeL": ReportColumn("Validation ROUGE-L", "{:.1f}".format),
    "valid_exact_match": ReportColumn("Validation exact match", "{:.1f}".format),
    "valid_length_ratio": ReportColumn("Length ratio", "{:.2f}".format),
    "chosen_alpha": ReportColumn("Chosen alpha", "{:.1f}".format),
    "test_bleu": ReportColumn("Test sacreBLEU", "{:.1f}".format),
    "test_bleu_interval": ReportColumn("95% interval", _interval),
    "test_paper_bleu": ReportColumn("Test BLEU, paper-style", "{:.1f}".format),
    "test_paper_bleu_interval": ReportColumn("95% interval, paper-style", _interval),
    "test_f1": ReportColumn("Test F1", "{:.1f}".format),
    "test_rouge1": ReportColumn("Test ROUGE-1", "{:.1f}".format),
    "test_rouge2": ReportColumn("Test ROUGE-2", "{:.1f}".format),
    "test_rougeL": ReportColumn("Test ROUGE-L", "{:.1f}".format),
    "test_exact_match": ReportColumn("Test exact match", "{:.1f}".format),
    "wall_seconds": ReportColumn("Wall time", _duration),
    "mfu": ReportColumn("MFU", "{:.1%}".format),
    "train_flops": ReportColumn("FLOPs, counted", "{:.1e}".format),
    "time_flops": ReportColumn("FLOPs, time × devices × 9.5e12", "{:.1e}".format),
    "paper_perplexity": ReportColumn("Paper's perplexity (WMT)", "{:.2f}".format),
    "paper_valid_bleu": ReportColumn("Paper's validation BLEU (WMT)", "{:.1f}".format),
    "paper_test_bleu": ReportColumn("Paper's test BLEU (WMT)", "{:.1f}".format),
    "paper_flops": ReportColumn("Paper's FLOPs", "{:.1e}".format),
}


def without_repeats(figures: dict[str, Any]) -> dict[str, Any]:
    """The figures, less any such as `test_bleu` that only repeats the first of `test_bleu/NAME`."""
    repeated = {key.partition("/")[0] for key in figures if "/" in key}
    return {key: value for key, value in figures.items() if key not in repeated}


def shown_columns(summaries: Sequence[Summary]) -> dict[str, ReportColumn]:
    """The columns in which any run has a figure. Each named test set has a group of its own."""
    present = dict.fromkeys(key for summary in summaries for key in without_repeats(summary))
    if "paper_flops" not in present:  # Time on a P100 means something only beside the paper's own figure.
        present.pop("time_flops", None)
    set_names = dict.fromkeys(key.partition("/")[2] for key in present if "/" in key)
    columns: dict[str, ReportColumn] = {}
    for key, column in COLUMNS.items():
        if key == "wall_seconds":  # the first column after the test scores
            for name in set_names:
                columns |= _columns_of_set(name)
        columns[key] = column
    return {key: column for key, column in columns.items() if key in present}


def _columns_of_set(name: str) -> dict[str, ReportColumn]:
    return {f"{key}/{name}": ReportColumn(f"{title} ({name})", show) for key, (title, show) in COLUMNS.items()}


def figures_table(summaries: Sequence[Summary]) -> Table:
    """A row for each run."""
    columns = shown_columns(summaries)
    rows = [
        [column.show(summary[key]) if key in summary else "" for key, column in columns.items()]
        for summary in map(without_repeats, summaries)
    ]
    return Table([column.title for column in columns.values()], rows)


def settings_table(runs: Sequence[ReportedRun]) -> Table:
    """A row for each setting in which the runs differ, and a column for each run."""
    settings = [run.config.flat() for run in runs]
    rows = []
    for key in settings[0]:
        values = [each[key] for each in settings]
        if any(value != values[0] for value in values):
            rows.append([key, *map(_setting_text, values)])
    return Table(["Setting", *(run.name for run in runs)], rows)


def _setting_text(value: Any) -> str:
    if value is None or value == []:
        return "not set"
    if isinstance(value, dict):
        return ", ".join(f"{key} = {_setting_text(item)}" for key, item in value.items() if item is not None)
    if isinstance(value, list):  # of names, or of corpora, which get a line each
        separator = " " if isinstance(value[0], str) else "\n"
        return separator.join(map(_setting_text, value))
    return value if isinstance(value, str) else json.dumps(value)


def markdown(table: Table) -> str:
    """The table with its first column set left, and the others right."""
    header = [_escape_markdown(title) for title in table.header]
    rows = [[_escape_markdown(cell) for cell in row] for row in table.rows]
    alignment = ["left"] + ["right"] * (len(header) - 1)
    return tabulate(rows, header, tablefmt="pipe", colalign=alignment, disable_numparse=True)


def latex(table: Table) -> str:
    """A `tabular` for the package booktabs. Its titles are wrapped, since a report has many columns."""

    def title(text: str, side: str) -> str:
        lines = [escape_latex(line) for line in textwrap.wrap(text, TITLE_WIDTH, break_long_words=False)]
        return (
            lines[0]
            if len(lines) == 1
            else rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{NEW_ROW.join(lines)}\end{{tabular}}"
        )

    sides = "l" + "r" * (len(table.header) - 1)
    header = " & ".join(map(title, table.header, sides)) + NEW_ROW
    rows = [" & ".join(map(escape_latex, row)) + NEW_ROW for row in table.rows]
    lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX))  # two hyphens would become a dash


def figures_csv(summaries: Sequence[Summary]) -> str:
    """The figures as plain numbers, under the titles of `figures_table`."""
    columns = shown_columns(summaries)

    def cell(summary: Summary, key: str) -> Any:
        value = summary.get(key, "")
        return columns[key].show(value) if isinstance(value, bool | list) else value

    rows = [[cell(summary, key) for key in columns] for summary in summaries]
    return csv_text([[column.title for column in columns.values()], *rows])


def csv_text(rows: Sequence[Sequence[Any]]) -> str:
    """Text that starts like a formula gets an apostrophe, or a spreadsheet would run it."""

    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    csv.writer(text := io.StringIO()).writerows(map(as_text, row) for row in rows)
    return text.getvalue()


def _escape_markdown(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"([\\|<>*`&\[\]])", r"\\\1", one_line)
