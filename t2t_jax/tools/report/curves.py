"""Plots the runs' logs."""

import io
import itertools
from collections.abc import Sequence

from t2t_jax.base.errors import require
from t2t_jax.tools.report.references import Curve, Reference
from t2t_jax.tools.report.runs import ReportedRun
from t2t_jax.tools.report.tables import without_repeats

TITLES = {
    "loss": "Training loss",
    "objective": "The objective's term",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
    "valid_loss": "Validation loss",
    "valid_bleu": "Validation BLEU",
    "valid_f1": "Validation F1",
    "valid_rougeL": "Validation ROUGE-L",
    "valid_exact_match": "Validation exact match",
}
_MAX_MARKED_POINTS = 30
_REFERENCE_DASHES = ("--", ":", "-.")
# The browser draws the text, since it has fonts for every script. The salt makes a page the same each time.
_SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "report"}


def colours(count: int) -> list[str]:
    """A colour for each run: ten dark ones, ten light ones, and then the same again."""
    matplotlib = require("matplotlib", "plots")
    pairs = [matplotlib.colors.to_hex(colour) for colour in matplotlib.colormaps["tab20"].colors]
    palette = pairs[::2] + pairs[1::2]
    return [palette[number % len(palette)] for number in range(count)]


def draw_curves(runs: Sequence[ReportedRun], references: Sequence[Reference]) -> list[str]:
    """An <svg> element for each figure that any run has logged. Each named validation set has its own."""
    curves_by_run = [_curves(run) for run in runs]
    keys = dict.fromkeys(key for curves in curves_by_run for key in curves)
    plots = []
    for figure, title in TITLES.items():
        for key in keys:
            logged_figure, _, set_name = key.partition("/")
            if logged_figure == figure:
                full_title = f"{title} ({set_name})" if set_name else title
                measured = {each.name: each.curves.get(key, {}) for each in references}
                plots.append(_plot(full_title, [curves.get(key, {}) for curves in curves_by_run], measured))
    return plots


def _curves(run: ReportedRun) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for record in run.metrics:
        for key, value in without_repeats(record).items():
            if value is not None:
                curves.setdefault(key, {})[record["step"]] = value
    return curves


def _plot(title: str, curves: Sequence[Curve], references: dict[str, Curve]) -> str:
    figure = require("matplotlib.figure", "plots").Figure((5.2, 3.4), layout="constrained")
    axes = figure.subplots()
    for curve, colour in zip(curves, colours(len(curves)), strict=True):
        marker = "." if len(curve) < _MAX_MARKED_POINTS else ""
        axes.plot(list(curve), list(curve.values()), color=colour, marker=marker)
    for (name, curve), dashes in zip(references.items(), itertools.cycle(_REFERENCE_DASHES)):
        if curve:
            marker = "x" if len(curve) < _MAX_MARKED_POINTS else ""
            axes.plot(list(curve), list(curve.values()), color="0.4", linestyle=dashes, marker=marker, label=name)
    if any(references.values()):
        axes.legend(fontsize=8, title="Reference", title_fontsize=8)
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", integer=True, nbins=6)
    file = io.StringIO()
    with require("matplotlib", "plots").rc_context(_SVG_SETTINGS):
        figure.savefig(file, format="svg", metadata={"Date": None})
    svg = file.getvalue()
    return svg[svg.index("<svg") :]
