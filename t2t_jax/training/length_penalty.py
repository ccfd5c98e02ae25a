"""`decode.choose_alpha`: the length penalty under which a trained model does best on the validation set.

The score is chrF with β = 1, in which added text costs as much as missing text. The usual chrF counts what is missing
for more, and so rewards a model for going on with words that translate nothing.
"""

import logging
from collections.abc import Callable

from t2t_jax.devices import parallel
from t2t_jax.model.transformer import Params
from t2t_jax.tasks import task_for
from t2t_jax.training.run import Run
from t2t_jax.training.selection import validate_weights
from t2t_jax.training.signals import Signals

log = logging.getLogger(__name__)
ALPHAS = (0.6, 1.0, 1.4, 1.8, 2.2)  # under larger ones, some sentences repeat words up to their limit
LEAST_GAIN = 0.1  # in the validation score, for the next alpha to be preferred
MOST_LINES = 500  # of the validation set, in each search


def choose_length(run: Run, params: Params, signals: Signals) -> dict[str, float]:
    """The settings for these weights, or none if the config's are to stay. All hosts must call it."""
    decode = run.config.decode
    penalty_matters = decode.beam_size > 1 and task_for(run.config).writes_text  # Greedy search has no penalty.
    if not (decode.choose_alpha and penalty_matters and run.data.sets("valid")):
        return {}

    def score(alpha: float) -> float:
        figures = validate_weights(run, params, signals, {"decode.alpha": alpha}, MOST_LINES)
        chrf, ratio = figures["valid_chrf"], figures["valid_length_ratio"]
        # With m matches, chrF is 5m / (4 |reference| + |output|), and with β = 1 it is 2m / (|reference| + |output|).
        balanced = chrf * (4 + ratio) / 5 * 2 / (1 + ratio)
        message = "decode.alpha=%g: valid length ratio %.2f, chrF %.2f, balanced chrF %.2f"
        log.info(message, alpha, ratio, chrf, balanced)
        return balanced

    still_holds = run.has_finished and not run.has_changed("valid_chrf")
    earlier = parallel.on_first_host(run.work.chosen_settings) if still_holds else {}
    chosen = earlier or {"decode.alpha": best_alpha(score, decode.alpha)}
    log.info(describe_choice(chosen))
    return chosen


def describe_choice(chosen: dict[str, float]) -> str:
    settings = " ".join(f"{setting}={value:g}" for setting, value in sorted(chosen.items()) if value)
    return f"the length penalty was chosen on the validation set: {settings}"


def best_alpha(score: Callable[[float], float], start: float) -> float:
    """Tries larger values from `start` for as long as the score improves, or else smaller ones."""
    best, best_score = start, score(start)
    for steps in ([each for each in ALPHAS if each > start], [each for each in reversed(ALPHAS) if each < start]):
        for alpha in steps:
            if (its_score := score(alpha)) < best_score + LEAST_GAIN:
                break
            best, best_score = alpha, its_score
        if best != start:
            break
    return best
