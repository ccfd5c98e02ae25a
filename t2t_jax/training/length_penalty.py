"""`decode.choose_alpha`: the length penalty under which a trained model writes as much as the references do.

The search aims at that length, and not at a score: chrF rewards output that is too long, and where BLEU is low, a few
hundred lines cannot tell two values apart by it.
"""

import bisect
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from t2t_jax.devices import parallel
from t2t_jax.model.transformer import Params
from t2t_jax.training.resuming import alters_figures
from t2t_jax.training.run import Run
from t2t_jax.training.selection import validate_weights
from t2t_jax.training.signals import Signals

log = logging.getLogger(__name__)
ALPHAS = [tenths / 10 for tenths in range(6, 31)]
MOST_LINES = 500  # of the validation set, in each search
TOLERANCE = 0.05  # any length this near to the references' will do


class Trial(NamedTuple):
    """How a value did on the validation set."""

    alpha: float
    length_ratio: float
    chrf: float
    bleu: float

    @property
    def score(self) -> float:
        return self.chrf + self.bleu

    @property
    def misfit(self) -> float:
        return max(0.0, abs(self.length_ratio - 1) - TOLERANCE)


def choose_alpha(run: Run, params: Params, signals: Signals) -> float | None:
    """The value for these weights, or None if the config's is to stay. All hosts must call it."""
    decode = run.config.decode
    # Greedy search has no penalty, and a tree's length follows from its sentence.
    penalty_matters = decode.beam_size > 1 and run.config.data.task == "translation"
    if not (decode.choose_alpha and penalty_matters and run.data.sets("valid")):
        return None

    def attempt(alpha: float) -> Trial:
        figures = validate_weights(run, params, signals, alpha, MOST_LINES)
        trial = Trial(alpha, figures["valid_length_ratio"], figures["valid_chrf"], figures["valid_bleu"])
        log.info("decode.alpha=%g: valid length ratio %.2f, valid chrf %.2f, valid bleu %.2f", *trial)
        return trial

    alpha = parallel.on_first_host(lambda: _earlier_choice(run))
    if alpha is None:
        alpha = best_trial(attempt, decode.alpha).alpha
    log.info("the length penalty was chosen on the validation set (--set overrides it): decode.alpha=%g", alpha)
    return alpha


def best_trial(attempt: Callable[[float], Trial], start: float) -> Trial:
    """Bisects for the references' length. Of the values tried that come near it, the best by chrF and BLEU wins."""
    trials = [first := attempt(start)]

    def length_ratio(alpha: float) -> float:
        trials.append(attempt(alpha))
        return trials[-1].length_ratio

    side = math.copysign(1, 1 - first.length_ratio)
    bisect.bisect_left([alpha for alpha in ALPHAS if side * (alpha - start) > 0], 1.0, key=length_ratio)
    # Output that grows and scores no better has been filled with repeats.
    sound = [trial for trial in trials if trial.alpha <= start or trial.score > first.score]
    return min(sound, key=lambda trial: (trial.misfit, -trial.score))


def _earlier_choice(run: Run) -> float | None:
    """That of a finished run, unless its search or its validation set has changed since."""
    recent = [change for change in run.changes if change.step == run.first_step]
    if not run.has_finished or any(alters_figures(change, "valid_chrf") for change in recent):
        return None
    return run.work.chosen_alpha()
