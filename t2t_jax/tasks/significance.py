"""Whether a difference is more than chance: in the choice of test sentences (Koehn, 2004), or in training's seed."""

import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from sacrebleu.metrics import CHRF
from sacrebleu.metrics.base import Metric
from sacrebleu.significance import PairedTest, Result
from tabulate import tabulate

from t2t_jax.base.errors import InputError
from t2t_jax.tasks.bleu import (
    CHRF_WORD_ORDERS,
    RESAMPLES,
    Reference,
    check_lines,
    in_nfc,
    interval,
    nfc_mark,
    style_for,
)

log = logging.getLogger(__name__)

SIGNIFICANCE_LEVEL = 0.05
_TITLES = {"bleu": "BLEU", "chrf": "chrF", "chrf++": "chrF++"}
_FEW_LINES = 30  # Resamples of fewer vary too little: on one line, every difference has p = 0.001.


def compare(
    systems: Sequence[Sequence[str]],
    *references: Reference,
    names: Sequence[str] | None = None,
    style: str = "sacrebleu",
    lang: str | None = None,
    tokenize: str | None = None,
) -> dict[str, Any]:
    """Scores several systems, and tests each against the first by sacreBLEU's seeded, paired bootstrap.

    The figures are those of `sacrebleu --paired-bs`, with one exception. A system with exactly the baseline's score
    gets a p-value of 1, where sacreBLEU calls even a copy of the baseline significantly different. Text is scored in
    NFC, as in `score_translations`.

    The p-values account only for the choice of test sentences, so two seeds of the same recipe often differ
    significantly. To compare recipes, use `sweep`.

    Args:
        systems: Each system's translations of the same sentences. The first is the baseline.
        *references: Each has a line for each sentence, as in `score_translations`.
        names: A name for each system. The default is "system 1", "system 2" and so on.
        style: "sacrebleu", or the tokenised BLEU of the "paper" or of "multi30k" results.
        lang: The target language, which picks the tokeniser.
        tokenize: One of sacreBLEU's tokenisers, in place of the one that `lang` picks.

    Returns:
        `systems`, `signature` (BLEU's), `chrf_signature`, `chrf++_signature` and `lines`. Each of `systems` has `name`,
        `bleu`, `bleu_interval` (95%), `bleu_p_value` (None for the baseline), and the same three for `chrf` and
        `chrf++`. A small p-value says that the system differs from the baseline, and the scores say in which direction.

    Examples:
        >>> reference = [f"Der Hund hat {n} Katzen gesehen." for n in range(50)]
        >>> baseline = [line.replace("Hund", "Mann") for line in reference]
        >>> compare([baseline, reference], reference, lang="de")["systems"][1]["bleu_p_value"] < 0.05
        True
    """
    if tokenize and style != "sacrebleu":
        raise InputError(f"the {style} style has its own tokeniser", "give `style` or `tokenize`, not both")
    if names is None:
        names = [f"system {number}" for number in range(1, len(systems) + 1)]
    _check_systems(systems, names, references)
    bleu_style = style_for(references[0], style, lang, tokenize)
    lines = len(references[0])
    if lines < _FEW_LINES:
        log.warning("the p-values mean little with so few lines (%d); a test set should have hundreds", lines)

    rows: list[dict[str, Any]] = [{"name": name} for name in names]
    comparison: dict[str, Any] = {"systems": rows}
    for key in _TITLES:
        metric = bleu_style.metric if key == "bleu" else CHRF(word_order=CHRF_WORD_ORDERS[key])
        prepare = bleu_style.prepare if key == "bleu" else in_nfc
        results, signature = _paired_bootstrap(metric, list(map(prepare, systems)), list(map(prepare, references)))
        for row, result in zip(rows, results, strict=True):
            row.update(_figures(key, result, results[0]))
        if key == "bleu" and style != "sacrebleu":
            signature = bleu_style.signature(references)
        comparison[_signature_key(key)] = signature + nfc_mark(*systems, *references)
    return comparison | {"lines": lines}


def describe(comparison: dict[str, Any]) -> str:
    """The result of `compare`, as text."""
    rows = [[each["name"], *(cell for key in _TITLES for cell in _cells(each, key))] for each in comparison["systems"]]
    headers = ["System", *(cell for title in _TITLES.values() for cell in (f"{title} (95%)", "p"))]
    return (
        f"{tabulate(rows, headers, disable_numparse=True)}\n\n"
        f"* differs from the baseline at p < {SIGNIFICANCE_LEVEL} (paired bootstrap, {comparison['lines']} lines)\n"
        "p is about the choice of test sentences, not about seeds: two runs of one recipe often differ by it. "
        "To compare recipes, use `t2t-jax sweep`\n"
    ) + "\n".join(f"{title} {comparison[_signature_key(key)]}" for key, title in _TITLES.items())


def _signature_key(metric: str) -> str:
    return "signature" if metric == "bleu" else f"{metric}_signature"


def _check_systems(systems: Sequence[Sequence[str]], names: Sequence[str], references: Sequence[Reference]) -> None:
    if any(isinstance(system, str) for system in systems):
        raise InputError("systems must be a list that holds a list of lines for each system")
    if len(systems) < 2:
        raise InputError("a comparison needs a baseline and at least one other system")
    if isinstance(names, str) or len(names) != len(systems):
        raise InputError(f"names must be a list with one name for each of the {len(systems)} systems")
    for name, system in zip(names, systems, strict=True):
        try:
            check_lines(system, references)
        except InputError as error:
            raise error.within(name) from error


def _paired_bootstrap(
    metric: Metric, systems: Sequence[Reference], references: Sequence[Reference]
) -> tuple[list[Result], str]:
    """A result for each system, and the signature. Every call draws the same resamples."""
    named = [(str(number), system) for number, system in enumerate(systems)]
    test = PairedTest(named, {"metric": metric}, references, "bs", RESAMPLES)  # type: ignore[arg-type]
    signatures, columns = test()
    [(metric_name, signature)] = signatures.items()
    return [result for result in columns[metric_name] if isinstance(result, Result)], str(signature)


def _figures(metric: str, result: Result, baseline: Result) -> dict[str, Any]:
    is_tie = result is not baseline and result.score == baseline.score
    return {
        metric: result.score,
        f"{metric}_interval": interval(result.mean or 0.0, result.ci or 0.0),
        f"{metric}_p_value": 1.0 if is_tie else result.p_value,
    }


def _cells(system: dict[str, Any], metric: str) -> tuple[str, str]:
    """The score with its interval, and the p-value."""
    low, high = system[f"{metric}_interval"]
    score, p_value = f"{system[metric]:.2f} ({low:.2f} to {high:.2f})", system[f"{metric}_p_value"]
    if p_value is None:
        return score, "baseline"
    return score, f"{p_value:.4f}" + (" *" if p_value < SIGNIFICANCE_LEVEL else "")


def p_values_over_seeds(baseline: Sequence[float], others: Sequence[Sequence[float]]) -> list[float]:
    """Whether each recipe's mean differs from the baseline's. Each has a figure for two seeds or more.

    So few seeds say little about their spread, so the t-test pools that of all recipes. It allows for the number of
    comparisons (Bonferroni). A recipe that is less steady than the rest would pass it too often, so it must also pass
    the test by its own spread and the baseline's.
    """
    if not others:
        return []
    of_all, p_values = _pooled_spread([baseline, *others]), []
    for each in others:
        by_all, by_pair = _t_test(baseline, each, of_all), _t_test(baseline, each, _pooled_spread([baseline, each]))
        p_values.append(min(1.0, max(len(others) * by_all, by_pair)))
    return p_values


class _Spread(NamedTuple):
    variance: float
    degrees_of_freedom: int


def _pooled_spread(samples: Sequence[Sequence[float]]) -> _Spread:
    freedom = sum(len(sample) - 1 for sample in samples)
    return _Spread(sum((len(sample) - 1) * statistics.variance(sample) for sample in samples) / freedom, freedom)


def _t_test(one: Sequence[float], other: Sequence[float], spread: _Spread) -> float:
    """The two-sided p-value."""
    from scipy.special import stdtr  # Student's distribution; slow to import

    difference = abs(statistics.mean(one) - statistics.mean(other))
    error = math.sqrt(spread.variance * (1 / len(one) + 1 / len(other)))
    if not error:  # the seed has no say
        return 0.0 if difference else 1.0
    return 2 * float(stdtr(spread.degrees_of_freedom, -difference / error))
