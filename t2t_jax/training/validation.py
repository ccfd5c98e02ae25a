"""Validation and testing, with the sentences shared among the hosts."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from t2t_jax.data.sources import Example
from t2t_jax.inference.evaluation import grade, predict
from t2t_jax.inference.translator import MAX_SCORED_TOKENS, Translator
from t2t_jax.training.signals import Signals

T = TypeVar("T")


def share_among_hosts(
    work: Callable[[Sequence[Example]], list[T]], examples: Sequence[Example], signals: Signals
) -> list[T]:
    """`work`'s result for each example, in order, on every host."""
    hosts = jax.process_count()
    shares = signals.gather(lambda: work(examples[jax.process_index() :: hosts]))
    return [shares[i % hosts][i // hosts] for i in range(len(examples))]


def validate(translator: Translator, examples: Sequence[Example], signals: Signals) -> dict[str, float]:
    """The loss per token without smoothing, its perplexity, and BLEU or F1."""

    def work(mine: Sequence[Example]) -> list[tuple[str, float, int]]:
        encode = translator.vocabulary.encode
        sources = [ids[:MAX_SCORED_TOKENS] for ids in encode([example.source for example in mine], "source")]
        targets = [ids[:MAX_SCORED_TOKENS] for ids in encode([example.target for example in mine], "target")]
        return list(
            zip(predict(translator, mine), translator.score_ids(sources, targets), map(len, targets), strict=True)
        )

    outputs, log_probs, lengths = zip(*share_among_hosts(work, examples, signals), strict=True)
    loss = -sum(log_probs) / sum(lengths)
    scores = grade(translator.config, outputs, examples, "sacrebleu")
    figures = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "lines": len(outputs)}
    figures |= {name: scores[name] for name in ("bleu", "f1") if name in scores}
    return {f"valid_{name}": value for name, value in figures.items()}
