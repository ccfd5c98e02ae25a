"""A table and a page about runs."""

import collections
import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.store.outputs import check_output_file
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.tools.page import render
from t2t_jax.tools.report.curves import colours, draw_curves
from t2t_jax.tools.report.paper_tables import PAPER_TABLES
from t2t_jax.tools.report.references import references_for
from t2t_jax.tools.report.runs import ReportedRun, read_run
from t2t_jax.tools.report.seeds import check_metric, compare_seeds, describe, explain, seeds_table
from t2t_jax.tools.report.summary import summarize, summarize_run
from t2t_jax.tools.report.tables import figures_csv, figures_table, latex, markdown, settings_table, shown_columns
from t2t_jax.tools.table3 import TABLE3

__all__ = ["report", "summarize"]
log = logging.getLogger(__name__)
DEEPEST_RUN = 8  # in folders below the one that is given
PAGE = (".html", ".htm", "")  # the suffixes for which a page is written


def report(
    workdirs: Sequence[files.PathLike] | files.PathLike,
    output: files.PathLike | None = None,
    *,
    metric: str | None = None,
    table: int | None = None,
) -> str:
    """Sets runs side by side, whether they have finished or not.

    Args:
        workdirs: A folder or a list of folders. Each is searched for work folders, up to eight levels deep.
        output: A file to write. A .md or .tex file gets the tables, and a .csv file gets each run's numbers. An .html
            file also shows the settings in which the runs differ, their curves and sample translations, and needs the
            `plots` extra. Where we have measured a run of the same preset, its curves are drawn too.
        metric: The metric for comparing runs with several seeds, as in `sweep`.
        table: 2, 3 or 4, for that table of the paper in its layout, in place of the table of all figures.

    Returns:
        A Markdown table with a row for each run: its size, validation and test scores, time and FLOPs. If some
        finished runs differ only in their seed, a second table follows, with the mean and spread of each such group
        and whether it stands out from the first.
    """
    check_metric(metric)
    suffix = files.path(output).suffix.lower() if output else None
    if isinstance(workdirs, str | os.PathLike):
        workdirs = [workdirs]
    folders = [folder for workdir in workdirs for folder in _work_folders(files.path(workdir))]
    if not folders:
        raise InputError("a report needs at least one work folder")
    if output:
        check_output_file(output, folders)
        if suffix not in (".md", ".tex", ".csv", *PAGE):
            raise InputError(f"{output}: a report is not written as {suffix}", "name an .html, .md, .tex or .csv file")
    runs = [read_run(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    text, content = _all_figures(runs, metric, suffix) if table is None else _paper_table(runs, table, suffix)
    if output:
        files.write(output, content)
    return text


def _paper_table(runs: Sequence[ReportedRun], number: int, suffix: str | None) -> tuple[str, str]:
    """The table as Markdown, and the content of a file with this suffix."""
    if number not in PAPER_TABLES:
        raise InputError(f"`table` must be 2, 3 or 4, not {number!r}")
    if suffix in PAGE:
        raise InputError(
            "a page has all figures, and none of the paper's tables", "with `table`, write .md, .tex or .csv"
        )
    table = PAPER_TABLES[number](runs)
    text = table.markdown()
    return text, table.latex() if suffix == ".tex" else table.csv() if suffix == ".csv" else text + "\n"


def _all_figures(runs: Sequence[ReportedRun], metric: str | None, suffix: str | None) -> tuple[str, str]:
    """The tables as Markdown, and the content of a file with this suffix."""
    summaries = [summarize_run(run) for run in runs]
    figures = figures_table(summaries)
    groups = compare_seeds(runs, metric)
    text = f"{markdown(figures)}\n\n{describe(groups)}" if groups else markdown(figures)
    if len(runs) > 1 and not groups:
        log.info("these runs have one seed each, so their differences may be chance; `sweep` trains several seeds")
    if suffix == ".tex":
        return text, "\n".join(map(latex, [figures, seeds_table(groups)] if groups else [figures]))
    if suffix == ".csv":
        return text, figures_csv(summaries)
    if suffix not in PAGE:
        return text, text + "\n"
    references = references_for(runs)
    return text, render(
        "report.html",
        runs=runs,
        figures=figures,
        groups=seeds_table(groups) if groups else None,
        about_groups=explain(groups) if groups else None,
        columns=shown_columns(summaries),
        settings=settings_table(runs),
        colours=colours(len(runs)),
        curves=draw_curves(runs, references),
        references=references,
    )


def _work_folders(root: Path) -> list[Path]:
    if not (found := list(_runs_below(root, DEEPEST_RUN, seen=set()))):
        raise InputError(f"{root}: is not a work folder in which training has begun, nor a folder of them")
    return found


def _runs_below(folder: Path, depth: int, seen: set[Path]) -> Iterator[Path]:
    """Each run once, whatever links lead to it: Table 3's rows in the paper's order, and then by name."""
    if not folder.is_dir():
        return
    folder = folder if files.is_remote(folder) else folder.resolve()
    if folder in seen:
        return
    seen.add(folder)
    work, place = WorkFolder(folder), {name: number for number, name in enumerate(TABLE3)}
    if work.metrics.exists() and work.config.exists():
        yield folder
    elif depth:
        for inner in sorted(folder.iterdir(), key=lambda inner: (place.get(inner.name, len(place)), inner.name)):
            if not inner.name.startswith("."):
                with contextlib.suppress(PermissionError):  # such as a disk's lost+found
                    yield from _runs_below(inner, depth - 1, seen)


def _names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, after as many of its parents' as tell it from the others."""
    counts = collections.Counter(folder.parts[-n:] for folder in set(folders) for n in range(1, len(folder.parts) + 1))

    def name(folder: Path) -> str:
        endings = (folder.parts[-n:] for n in range(1, len(folder.parts) + 1))
        return "/".join(next(ending for ending in endings if counts[ending] == 1))

    return list(map(name, folders))
