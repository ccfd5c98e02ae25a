"""How commands print their figures."""

import json
from argparse import Namespace
from collections.abc import Callable
from typing import Any


def print_figures(args: Namespace, figures: Any, describe: Callable[[Any], str]) -> None:
    print(json.dumps(figures, indent=2, ensure_ascii=False) if args.json else describe(figures))


def describe_scores(scores: dict[str, Any]) -> str:
    """The result of `evalb` or of `score_translations`, as text."""
    if "f1" in scores:
        return (
            "F1 {f1:.2f}  precision {precision:.2f}  recall {recall:.2f}  "
            "({sentences} sentences, {errors} errors, {skipped} skipped)"
        ).format(**scores)
    lines = []
    if "sacrebleu" in scores:  # and so "bleu" is in another style
        lines.append(_bleu(scores["sacrebleu"], scores.get("sacrebleu_interval"), scores["sacrebleu_signature"]))
    lines.append(_bleu(scores["bleu"], scores.get("bleu_interval"), scores["signature"]))
    if paper := scores.get("paper"):
        lines.append(_bleu(paper["bleu"], paper.get("bleu_interval"), paper["signature"]))
    lines.append(f"chrF {scores['chrf']:.2f}  ({scores['lines']} lines)")
    return "\n".join(lines)


def _bleu(score: float, interval: list[float] | None, signature: str) -> str:
    ends = " (95%: {:.2f} to {:.2f})".format(*interval) if interval else ""
    return f"BLEU {score:.2f}{ends}  {signature}"
