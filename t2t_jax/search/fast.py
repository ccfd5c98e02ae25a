"""The search of `decode.search = "fast"`: it stops sooner than the paper's, and drops hopeless hypotheses."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t2t_jax.search.beam import Beams, BeamSearch
from t2t_jax.search.search import LiveRows, Position, State, StepLiveFn
from t2t_jax.search.top_k import Extensions, best_extensions_of_rows

# A hypothesis is hopeless if
MARGIN = 2.0  # its log-probability is this far below the best live one's,
SAME_ENDING = 3  # or it ends in this many tokens of a better one, since the two would go on alike,
FREE_TOKENS = 4  # or it would lose to a finished one, even if its next tokens, this many, were certain.
LIVE_SHARE = 2 / 3  # about how much of a beam that leaves
ROW_MULTIPLE = 16  # Matrix products are fastest on a multiple of this many rows.


def drops_hypotheses(beam_size: int, nbest: int) -> bool:
    return nbest == 1 < beam_size  # An n-best list needs them all.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FastSearch(BeamSearch):
    """The rules of the fast search, for any model."""

    def best_hope(self, log_probs: Float[Array, "B W"], length: Array, limits: Array) -> Float[Array, "B W"]:
        """Only an end within the next few tokens counts. One that runs on to the limit hardly ever wins."""
        return log_probs / self.penalty(jnp.minimum(length + FREE_TOKENS, limits), self.alpha)

    def choose(self, position: Position, beams: Beams, best: Extensions) -> tuple[Beams, Int[Array, "B W"]]:
        chosen, parents = super().choose(position, beams, best)
        if not drops_hypotheses(self.beam_size, self.nbest):
            return chosen, parents
        is_far_behind = chosen.log_probs < chosen.log_probs[:, :1] - MARGIN
        is_hopeless = is_far_behind | _ends_like_a_better(chosen.ids, position) | ~self.can_win(position, chosen)
        parents = jnp.where(is_hopeless, parents[:, :1], parents)  # so that nothing is kept for them
        parents = jnp.where(beams.done[:, None], jnp.arange(self.beam_size), parents)  # or it is only waiting
        return chosen._replace(log_probs=jnp.where(is_hopeless, -jnp.inf, chosen.log_probs)), parents


@dataclasses.dataclass(frozen=True, kw_only=True)
class LiveSearch(FastSearch):
    """The same search, in which the model computes only the live hypotheses, in a fixed number of rows.

    Sentences whose hypotheses do not fit in those rows wait for a step, which changes no result.
    """

    step: StepLiveFn  # type: ignore[assignment]
    state_is_full: Callable[[State, Position], Bool[Array, " B"]]  # The state keeps only what live hypotheses need.

    def computed_rows(self, sentences: int) -> int:
        """How many hypotheses the model computes in one step."""
        rows = ROW_MULTIPLE * round(LIVE_SHARE * sentences * self.beam_size / ROW_MULTIPLE)
        return rows if rows > self.beam_size else sentences * self.beam_size

    def takes_step(self, progress: Beams) -> Bool[Array, " B"]:
        fits = jnp.cumsum(_is_live(progress).sum(axis=1)) <= self.computed_rows(len(progress.done))
        return ~progress.done & fits

    def is_full(self, progress: Beams, position: Position, cache_steps: int) -> Bool[Array, " B"]:
        return self.state_is_full(progress.model_state, position)

    def extend(self, position: Position, beams: Beams) -> tuple[Extensions, State]:
        is_live = _is_live(beams)
        rows = LiveRows.of(is_live, self.computed_rows(len(is_live)))
        logits, model_state = self.step(beams.model_state, self.last_tokens(position, beams), position, rows)
        # A CPU computes the logits as [V, N] (see `decode/precision.py`), so they are reduced in that layout.
        offsets = jnp.where(is_live, beams.log_probs - rows.spread(jax.nn.logsumexp(logits.T, axis=0)), -jnp.inf)
        prefix = None if beams.prefix is None else beams.prefix[rows.sentences]
        positions = jnp.broadcast_to(position, beams.done.shape)[rows.sentences]
        logits = self.restrict(logits[:, None], positions, prefix, rows.collect(beams.ids)[:, None])[:, 0]
        return best_extensions_of_rows(logits.T, rows.row_of, offsets, 2 * self.beam_size), model_state


def _ends_like_a_better(ids: Int[Array, "B W T"], position: Position) -> Bool[Array, "B W"]:
    """For hypotheses that come best first, with their last tokens at `position`."""
    last = jnp.maximum(jnp.reshape(position, (-1, 1, 1)) - jnp.arange(SAME_ENDING), 0)
    endings = jnp.take_along_axis(ids, last, axis=2, mode="clip")
    return jnp.tril((endings[:, :, None] == endings[:, None]).all(axis=3), k=-1).any(axis=2)


def _is_live(beams: Beams) -> Bool[Array, "B W"]:
    return (beams.log_probs > -jnp.inf) & ~beams.done[:, None]
