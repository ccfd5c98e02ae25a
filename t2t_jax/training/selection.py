"""Picks the best checkpoints by a validation figure, and says when to stop."""

import math
from collections.abc import Collection
from typing import Any

from t2t_jax.config import TrainConfig


class Selection:
    """The figures of the first validation set so far. A checkpoint stores those from before its own step."""

    def __init__(self, config: TrainConfig, validation_set: str, stored: dict[str, Any] | None = None) -> None:
        """`validation_set` is a fingerprint: figures that were stored for another set cannot be compared."""
        self._config, self._validation_set = config, validation_set
        self._figures: dict[int, dict[str, float]] = {}
        if stored and stored["validation_set"] == validation_set:
            self._figures = {int(step): figures for step, figures in stored["figures"].items()}

    @property
    def is_on(self) -> bool:
        return self._config.select != "last"

    def to_json(self) -> dict[str, Any]:
        return {"validation_set": self._validation_set, "figures": {str(step): x for step, x in self._figures.items()}}

    def add(self, step: int, figures: dict[str, float]) -> None:
        self._figures[step] = figures

    def merit(self, figures: dict[str, float]) -> float:
        """The figure that `train.select` names, signed so that more is better."""
        value = figures[self._config.select]
        if math.isnan(value):
            return -math.inf
        return -value if self._config.select == "valid_loss" else value

    def best_steps(self, saved_steps: Collection[int]) -> list[int]:
        """Up to `train.average_last` of those that have a checkpoint, in the order of the steps."""
        return sorted([step for step in self._ranking() if step in saved_steps][: self._config.average_last])

    def is_out_of_patience(self) -> bool:
        ranking = self._ranking()
        if self._config.patience is None or not ranking:
            return False
        return sum(step > ranking[0] for step in ranking) >= self._config.patience

    def _ranking(self) -> list[int]:
        """Best first, and of equals the earlier: a tie is no progress."""
        return sorted(self._figures, key=lambda step: (-self.merit(self._figures[step]), step)) if self.is_on else []
