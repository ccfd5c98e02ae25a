"""Minimum Bayes risk decoding: of a search's candidates, prefers those that agree best with the others."""

from collections.abc import Sequence

import fastchrf

from t2t_jax.translate.segments import DetailedTranslation


def by_agreement(candidates: Sequence[DetailedTranslation]) -> list[DetailedTranslation]:
    """The candidates, best first, each with its chrF against them all as its score. Equals keep their order.

    Each is compared once, with the mean of their n-gram counts, so the time is linear (Vamvas and Sennrich, 2024).
    """
    texts = [candidate.text for candidate in candidates]
    [scores] = fastchrf.aggregate_chrf([texts], [texts])
    scored = [candidate._replace(score=score) for candidate, score in zip(candidates, scores, strict=True)]
    return sorted(scored, key=lambda candidate: -candidate.score)
