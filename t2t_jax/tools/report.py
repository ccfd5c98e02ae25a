"""A table and a page about runs."""

import html
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from t2t_jax import files
from t2t_jax.config import Config, load_config, roles, settings_without
from t2t_jax.errors import InputError, require
from t2t_jax.storage.work_folder import WorkFolder
from t2t_jax.tools.info import info
from t2t_jax.tools.page import fill
from t2t_jax.tools.sweep import TABLE3

Run = dict[str, Any]
# BLEU on newstest2014 and training FLOPs, from the paper's Table 2.
TABLE2 = {
    "base_ende": (27.3, 3.3e18),
    "big_ende": (28.4, 2.3e19),
    "base_enfr": (38.1, 3.3e18),
    "big_enfr": (41.8, 2.3e19),
}
P100_FLOPS = 9.5e12  # the paper's cost is training time × devices × this
COLUMNS = {
    "name": ("Run", ""),
    "parameters": ("Parameters", ","),
    "steps": ("Steps", ","),
    "valid_perplexity": ("Perplexity per word-piece", ".2f"),
    "valid_bleu": ("Validation BLEU", ".1f"),
    "valid_f1": ("Validation F1", ".1f"),
    "test_bleu": ("Test sacreBLEU", ".1f"),
    "test_paper_bleu": ("Test BLEU, paper-style", ".1f"),
    "test_f1": ("Test F1", ".1f"),
    "train_flops": ("FLOPs, counted", ".1e"),
    "time_flops": ("FLOPs, time × devices × 9.5e12", ".1e"),
    "paper_perplexity": ("Paper's perplexity (WMT)", ".2f"),
    "paper_valid_bleu": ("Paper's validation BLEU (WMT)", ".1f"),
    "paper_test_bleu": ("Paper's test BLEU", ".1f"),
    "paper_flops": ("Paper's FLOPs", ".1e"),
}
CURVES = {
    "loss": "Training loss",
    "learning_rate": "Learning rate",
    "valid_bleu": "Validation BLEU",
    "valid_f1": "Validation F1",
}


def report(workdirs: Sequence[files.PathLike], output: files.PathLike | None = None) -> str:
    """Returns a Markdown table of the runs. `output` gets it too if it ends in .md, and else a whole page."""
    folders = _find(workdirs)
    runs = [summarize(folder) for folder in folders]
    cells = _cells(runs)
    rows = [[re.sub(r"([\\|<>*`&\[\]])", r"\\\1", " ".join(cell.split())) for cell in row] for row in cells]
    rows.insert(1, ["---"] + ["---:"] * (len(rows[0]) - 1))
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if output and files.path(output).suffix.lower() == ".md":
        files.write(output, table + "\n")
    elif output:
        samples = "".join(map(_samples, folders))
        files.write(output, fill("report.html", table=_html_table(cells), curves=_curves(folders), samples=samples))
    return table


def _find(workdirs: Sequence[files.PathLike]) -> list[Path]:
    folders, order = [], {name: place for place, name in enumerate(TABLE3)}
    for root in map(files.path, workdirs):
        inside = sorted(root.iterdir(), key=lambda f: (order.get(f.name, len(order)), f.name)) if root.is_dir() else []
        found = (
            [root]
            if WorkFolder(root).metrics.exists()
            else [folder for folder in inside if WorkFolder(folder).metrics.exists()]
        )
        if not found:
            raise InputError(f"{root}: is not a work folder in which training has begun, nor a folder of them")
        folders += [folder if files.is_remote(folder) else folder.resolve() for folder in found]
    return folders


def summarize(folder: files.PathLike) -> Run:
    """A run's figures, finished or not, under the keys of `COLUMNS`."""
    work = WorkFolder(folder)
    run: Run = {"name": work.root.name, "parameters": info(work.root)["parameters"]}
    for record in work.read_metrics():
        run |= {"steps": record["step"]} | {key: value for key, value in record.items() if key in COLUMNS}
    if work.results.exists():
        results = files.read_json(work.results, "test", "train_flops", "train_seconds", "devices")
        test = results["test"] or {}
        run |= {
            "test_bleu": test.get("bleu"),
            "test_paper_bleu": test.get("paper", {}).get("bleu"),
            "test_f1": test.get("f1"),
        }
        run |= {
            "train_flops": results["train_flops"],
            "time_flops": results["train_seconds"] * results["devices"] * P100_FLOPS,
        }
    recipe = _recipe(work.stored_config())
    for preset, (bleu, flops) in TABLE2.items():
        if recipe == _recipe(load_config(preset)):
            run |= {"paper_test_bleu": bleu, "paper_flops": flops}
    if (row := TABLE3.get(run["name"])) and (work.root.parent / "corpus").exists():
        run |= {"paper_perplexity": row.perplexity, "paper_valid_bleu": row.bleu}
    return {key: run[key] for key in COLUMNS if run.get(key) is not None}


def _recipe(config: Config) -> dict[str, Any]:
    """The settings that make a run the paper's, on whatever hardware and seed."""
    return settings_without(config, *roles.INCIDENTAL)


def _cells(runs: Sequence[Run]) -> list[list[str]]:
    keys = [key for key in COLUMNS if any(key in run for run in runs)]
    rows = [[format(run[key], COLUMNS[key][1]) if key in run else "" for key in keys] for run in runs]
    return [[COLUMNS[key][0] for key in keys], *rows]


def _html_table(cells: Sequence[Sequence[str]]) -> str:
    tags = itertools.chain(["th"], itertools.repeat("td"))
    rows = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for row, tag in zip(cells, tags, strict=False)
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _curves(folders: Sequence[Path]) -> str:
    figures, matplotlib = require("matplotlib.figure", "plots"), require("matplotlib", "plots")
    colours = list(map(matplotlib.colors.to_hex, matplotlib.colormaps["tab20"].colors))
    colours, records, pictures = (
        colours[::2] + colours[1::2],
        [WorkFolder(folder).read_metrics() for folder in folders],
        [],
    )
    for key, title in CURVES.items():
        figure = figures.Figure((5.2, 3.4), layout="constrained")
        axes = figure.subplots()
        for colour, run in zip(itertools.cycle(colours), records):
            if points := [(record["step"], record[key]) for record in run if record.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), color=colour, marker="." if len(points) < 30 else "")
        if axes.lines:
            axes.set(title=title, xlabel="step")
            figure.savefig(svg := io.StringIO(), format="svg")
            pictures.append(svg.getvalue()[svg.getvalue().index("<svg") :])
    legend = (
        f'<span><b style="color: {colour}">■</b> {html.escape(folder.name)}</span> '
        for colour, folder in zip(itertools.cycle(colours), folders)
    )
    return f'<p id="legend">{"".join(legend)}</p>{"".join(pictures)}'


def _samples(folder: Path) -> str:
    if not (rows := WorkFolder(folder).test_outputs()[:8]):
        return ""
    table = _html_table([("Source", "Output", "Reference"), *rows])
    return f"<details open><summary>Test samples: {html.escape(folder.name)}</summary>{table}</details>"
