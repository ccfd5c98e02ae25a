"""A run's figures: one row of the report."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, Role, load_config, roles, settings_without
from t2t_jax.data.prepared import Prepared
from t2t_jax.data.sources import reference_streams
from t2t_jax.tasks.bleu import Reference, style_of
from t2t_jax.tasks.text import ROUGE
from t2t_jax.tools.info import info
from t2t_jax.tools.report.runs import ReportedRun, ScoredSet, read_run
from t2t_jax.tools.table3 import TABLE3
from t2t_jax.training.selection import Selection

Summary = dict[str, Any]


class PaperResult(NamedTuple):
    """A row of the paper's Table 2."""

    bleu: float  # on newstest2014
    flops: float  # of training


TABLE2 = {
    "base_ende": PaperResult(27.3, 3.3e18),
    "big_ende": PaperResult(28.4, 2.3e19),
    "base_enfr": PaperResult(38.1, 3.3e18),
    "big_enfr": PaperResult(41.8, 2.3e19),
}
P100_FLOPS = 9.5e12  # the paper's cost is training time × devices × this
_OTHER_SCORES = ("f1", *ROUGE, "exact_match")  # of the tasks that have no BLEU
_VALIDATION_KEYS = [f"valid_{name}" for name in ("loss", "perplexity", "bleu", "chrf", *_OTHER_SCORES, "length_ratio")]


def summarize(folder: files.PathLike) -> Summary:
    """The figures of the run in a work folder, finished or not. One that is not known has no key."""
    return summarize_run(read_run(folder))


def summarize_run(run: ReportedRun) -> Summary:
    """As `summarize`. With several test sets, `test_bleu` is the first one's, and each has `test_bleu/NAME`."""
    summary = {"name": run.name, "parameters": _parameters(run), "steps": _latest(run, "step")}
    summary |= {"diverged": run.has_diverged or None} | _validation(run) | _test(run) | _cost(run) | _paper(run)
    return {key: value for key, value in summary.items() if value is not None}


def scores_of(run: ReportedRun) -> dict[str, float]:
    """The figures of a finished run that can be averaged over seeds. The test scores are the first set's."""
    figures = _validation(run) | {"wall_seconds": run.results.get("wall_seconds")}
    figures |= {f"test_{name}": (run.results["test"] or {}).get(name) for name in ("bleu", "chrf", *_OTHER_SCORES)}
    return {key: value for key, value in figures.items() if value is not None and math.isfinite(value)}


def _latest(run: ReportedRun, key: str) -> Any:
    return next((record[key] for record in reversed(run.metrics) if key in record), None)


def _parameters(run: ReportedRun) -> int | None:
    if "parameters" in run.results:
        return run.results["parameters"]
    if run.config.model.custom:  # Its code is not stored, so it cannot be built and counted.
        return None
    return info(run.work.root)["parameters"]


def _validation(run: ReportedRun) -> Summary:
    """The first validation set's figures: the finished model's, which earlier releases did not store, or the log's."""
    of_model = run.results.get("valid") or {}
    figures = _logged_validation(run) | {key: of_model[key] for key in _VALIDATION_KEYS if key in of_model}
    return figures | {"chosen_alpha": run.results.get("chosen_alpha")}


def _logged_validation(run: ReportedRun) -> Summary:
    """The latest figures, or with `train.select` those of the selected checkpoint."""
    train = run.config.train
    if train.select == "last":
        return {key: _latest(run, key) for key in _VALIDATION_KEYS}
    candidates = [record for record in run.metrics if record.get(train.select) is not None]
    if run.results:
        # No steps are known if an extended run kept its earlier model.
        model_steps = run.results.get("model_steps") or []
        candidates = [record for record in candidates if record["step"] in model_steps]
    if not candidates:
        return {}
    best = max(candidates, key=Selection(train, validation_set="").merit)
    return {"selected_step": best["step"]} | {key: best.get(key) for key in _VALIDATION_KEYS}


def _test(run: ReportedRun) -> Summary:
    by_set = {test_set.name: _test_scores(run, test_set) for test_set in run.test_sets}
    first = next(iter(by_set.values()), {})
    named = {f"{key}/{name}": value for name, scores in by_set.items() for key, value in scores.items()}
    return first | named if len(by_set) > 1 else first


def _test_scores(run: ReportedRun, test_set: ScoredSet) -> Summary:
    figures = {f"test_{name}": test_set.scores.get(name) for name in _OTHER_SCORES}
    for key, scores in (("test_bleu", test_set.scores), ("test_paper_bleu", test_set.scores.get("paper", {}))):
        if "bleu" in scores:
            figures |= {key: scores["bleu"], f"{key}_interval": _bleu_interval(run, test_set, scores)}
    return figures


def _bleu_interval(run: ReportedRun, test_set: ScoredSet, stored: dict[str, Any]) -> list[float] | None:
    """The 95% interval, or None unless the folder's files still give the stored score."""
    hypotheses = [output.hyp for output in test_set.outputs]
    if len(hypotheses) != test_set.scores.get("lines"):
        return None
    references: Sequence[Reference] = [[output.ref for output in test_set.outputs]]
    try:
        if "nrefs:1|" not in stored["signature"]:  # outputs/ has only the first reference
            references = reference_streams(Prepared(run.work.data).examples(test_set.key))
        style = style_of(stored["signature"])
    except (InputError, OSError):  # The data has been removed, or the tokeniser is not installed here.
        return None
    again = style.score(hypotheses, references, confidence=True)
    return again["bleu_interval"] if math.isclose(again["bleu"], stored["bleu"]) else None


def _cost(run: ReportedRun) -> Summary:
    mfus = [record["mfu"] for record in run.metrics if record.get("mfu") is not None]
    figures = {
        "wall_seconds": run.results.get("wall_seconds", _latest(run, "wall_seconds")),
        "mfu": statistics.median(mfus) if mfus else None,
    }
    if run.results:
        figures["train_flops"] = run.results["train_flops"]
        figures["time_flops"] = run.results["train_seconds"] * run.results["devices"] * P100_FLOPS
    return figures


def _paper(run: ReportedRun) -> Summary:
    """The paper's own figures, if the run repeats a row of its Table 2 or 3."""
    figures: Summary = {}
    for preset, result in TABLE2.items():
        if _recipe(run.config) == _recipe(load_config(preset)):
            figures |= {"paper_test_bleu": result.bleu, "paper_flops": result.flops}
    if name := table3_row(run):
        figures |= {"paper_perplexity": TABLE3[name].perplexity, "paper_valid_bleu": TABLE3[name].bleu}
    return figures


def table3_row(run: ReportedRun) -> str | None:
    """The row of Table 3 that a run repeats, if it is in the folder of `sweep_table3`."""
    name = re.sub(r"-seed\d+$", "", run.work.root.name)
    return name if name in TABLE3 and (run.work.root.parent / "corpus").exists() else None


def _recipe(config: Config) -> dict[str, Any]:
    """The settings that make a run the paper's, on whatever hardware and seed, and from whichever copy of the data."""
    return settings_without(config, Role.FILES, *roles.INCIDENTAL)
