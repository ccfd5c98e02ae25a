"""Beam search (paper, section 6.1). `pool.py` runs these same steps over many sentences."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from t2t_jax.search.search import (
    Hypotheses,
    Position,
    ReorderFn,
    State,
    StepFn,
    StepwiseSearch,
    check_limits,
    check_logits,
    filled,
    gather_beams,
)
from t2t_jax.search.top_k import Extensions, best_extensions_by_block


def length_penalty(length: Int[Array, "..."], alpha: float) -> Float[Array, "..."]:
    """Returns ((5 + length) / 6)^alpha, the divisor that keeps the paper's search from favouring short output."""
    return ((5.0 + length) / 6.0) ** alpha


def power_penalty(length: Int[Array, "..."], alpha: float) -> Float[Array, "..."]:
    """Returns length^alpha, the divisor of fairseq, Marian and CTranslate2."""
    return (1.0 * length) ** alpha


def beam_search(
    step: StepFn,
    state: State,
    limits: Int[Array, " B"],
    *,
    max_length: int,
    eos_id: int,
    beam_size: int = 4,
    alpha: float = 0.6,
    nbest: int = 1,
    penalty: Callable[[Array, float], Array] = length_penalty,
    prefix: Int[Array, "B _"] | None = None,
    min_length: int = 0,
    banned_ids: Sequence[int] = (),
    reorder: ReorderFn = gather_beams,
    wildcard_ids: Sequence[int] = (),
    no_repeat_ngram: int = 0,
) -> Hypotheses:
    """Searches any model for its best outputs, by log P / penalty(length, alpha).

    Args:
        step: A function that takes (state, previous tokens [B, W], position) and returns (logits [B, W, V], state).
        state: What `step` starts from: a tree of arrays with a leading axis of B.
        limits: The maximum number of tokens for each row, [B]. A hypothesis that reaches the limit ends there.
        max_length: A static bound on `limits`, T.
        eos_id: The end token.
        beam_size: The number of live hypotheses a row, W. With 1 the search is greedy.
        alpha: The exponent of the penalty.
        nbest: How many hypotheses to return for each row, at most W.
        penalty: `length_penalty`, `power_penalty`, or another function that grows with the length.
        prefix: Tokens that each row must start with, [B, any], padded with -1.
        min_length: The number of tokens that must come before the end token.
        banned_ids: Tokens that are never generated. The other tokens' probabilities are not renormalised.
        reorder: A function of (state, parents) that returns the state in which hypothesis w continues hypothesis
            `parents[:, w]`. The default suits a state whose arrays are all [B, W, ...].
        wildcard_ids: The tokens that are allowed where `prefix` has the value -2, such as all tokens that start a word.
        no_repeat_ngram: If above 0, no sequence of this many tokens is repeated, except within the prefix.

    Returns:
        Each row's `nbest` hypotheses, best first, with ids of shape [B, nbest, T].

    Examples:
        >>> def step(state, previous, position):  # after token 0 comes 1, then 2, then the end token
        ...     return 10 * jax.nn.one_hot((previous + 1) % 3, 3), state
        >>> beam_search(step, None, jnp.array([4]), max_length=4, eos_id=0, beam_size=2).ids.tolist()
        [[[1, 2, 0, 0]]]
    """
    check_limits(limits, prefix)
    if not 1 <= nbest <= beam_size:
        raise ValueError(f"nbest must be from 1 to beam_size ({beam_size}), not {nbest}")
    search = BeamSearch(
        step=step,
        max_length=max_length,
        eos_id=eos_id,
        beam_size=beam_size,
        alpha=alpha,
        nbest=nbest,
        penalty=penalty,
        min_length=min_length,
        banned_ids=banned_ids,
        wildcard_ids=wildcard_ids,
        no_repeat_ngram=no_repeat_ngram,
        reorder=reorder,
    )
    state = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, state)
    return search.finish(search.start(state, limits, prefix))


class Beams(NamedTuple):
    """The search's state. Each of B rows has W live hypotheses, and the best finished ones so far."""

    model_state: State
    ids: Int[Array, "B W T"]
    log_probs: Float[Array, "B W"]
    finished: Hypotheses
    done: Bool[Array, " B"]
    limits: Int[Array, " B"]  # the most tokens
    floors: Int[Array, " B"]  # the fewest tokens before the end token
    prefix: Int[Array, "B _"] | None
    forced_log_prob: Float[Array, " B"]  # of the first `forced_length` tokens
    ended: Int[Array, " B"]  # how many hypotheses have ended


@dataclasses.dataclass(frozen=True, kw_only=True)
class BeamSearch(StepwiseSearch):
    """The settings of a search, which `beam_search` describes, and its steps."""

    beam_size: int = 4
    alpha: float = 0.6
    nbest: int = 1
    penalty: Callable[[Array, float], Array] = length_penalty
    forced_length: int = 0  # Scores leave out this many tokens of the prefix: a model cannot guess its target language.
    early_stopping: bool = False  # transformers' rule: a row is done once W of its best extensions have ended
    reorder: ReorderFn = gather_beams
    select: Callable[[Array, Array, int], Extensions] = best_extensions_by_block

    def start(
        self, model_state: State, limits: Int[Array, " B"], prefix: Int[Array, "B _"] | None, floors: Array | int = 0
    ) -> Beams:
        """Each row starts with one empty hypothesis. The other W - 1 have no probability.

        `floors` raises `min_length` for some rows. It needs a beam of two or more, so that another token is at hand.
        """
        limits = jnp.minimum(limits, self.max_length)
        no_score = filled(limits, (self.nbest,), -jnp.inf, jnp.float32)
        return Beams(
            model_state=model_state,
            ids=filled(limits, (self.beam_size, self.max_length), 0, jnp.int32),
            log_probs=jnp.where(jnp.arange(self.beam_size) == 0, filled(limits, (1,), 0, jnp.float32), -jnp.inf),
            finished=Hypotheses(
                ids=filled(limits, (self.nbest, self.max_length), 0, jnp.int32),
                lengths=filled(limits, (self.nbest,), 0, jnp.int32),
                log_probs=no_score,
                scores=no_score,
            ),
            done=limits <= 0,
            limits=limits,
            floors=jnp.maximum(floors, filled(limits, (), self.min_length, jnp.int32)),
            prefix=prefix,
            forced_log_prob=filled(limits, (), 0, jnp.float32),
            ended=filled(limits, (), 0, jnp.int32),
        )

    def advance(self, position: Position, beams: Beams) -> Beams:
        """Chooses the tokens at `position`."""
        best, model_state = self.extend(position, beams)
        beams, parents = self.choose(position, beams, best)
        return beams._replace(model_state=self.reorder(model_state, parents))

    def last_tokens(self, position: Position, beams: Beams) -> Int[Array, "B W"]:
        """Each hypothesis's token before `position`, which at the start is 0."""
        return jnp.sum(beams.ids, axis=2, where=jnp.arange(self.max_length) == jnp.reshape(position - 1, (-1, 1, 1)))

    def extend(self, position: Position, beams: Beams) -> tuple[Extensions, State]:
        """The best 2W extensions. At most W of them end here, so W can go on. Greedy search has no second choice."""
        previous = self.last_tokens(position, beams)
        logits, model_state = self.step(beams.model_state, previous, position)
        check_logits(logits, previous)
        logits = logits.astype(jnp.float32)
        offsets = beams.log_probs - jax.nn.logsumexp(logits, axis=-1)  # plus a logit: an extension's log P
        logits = self.restrict(logits, position, beams.prefix, beams.ids)
        return self.select(logits, offsets, 1 if self.beam_size == 1 else 2 * self.beam_size), model_state

    def choose(self, position: Position, beams: Beams, best: Extensions) -> tuple[Beams, Int[Array, "B W"]]:
        """Sorts the extensions into finished and live ones. Also returns the parent of each live one."""
        length = jnp.reshape(position + 1, (-1, 1))  # that of each row's extensions
        is_too_short = (best.tokens == self.eos_id) & (length <= beams.floors[:, None])
        best = best._replace(log_probs=jnp.where(is_too_short, -jnp.inf, best.log_probs))
        is_last = jnp.arange(self.max_length) == length[..., None] - 1
        ids = jnp.where(is_last, best.tokens[..., None], gather_beams(beams.ids, best.parents))
        ends = (best.tokens == self.eos_id) | (length >= beams.limits[:, None])

        forced = jnp.where(length[:, 0] <= self.forced_length, best.log_probs[:, 0], beams.forced_log_prob)

        # Those that end compete with the hypotheses that have ended before.
        competes = ends & ~beams.done[:, None] & (best.log_probs > -jnp.inf)
        if self.early_stopping:
            competes &= jnp.arange(ends.shape[1]) < self.beam_size
        scores = jnp.where(competes, (best.log_probs - forced[:, None]) / self.penalty(length, self.alpha), -jnp.inf)
        ended = Hypotheses(ids, length + jnp.zeros_like(best.tokens), best.log_probs, scores)
        rivals = jax.tree.map(lambda old, new: jnp.concatenate([old, new], axis=1), beams.finished, ended)
        _, winners = jax.lax.top_k(rivals.scores, self.nbest)
        finished = gather_beams(rivals, winners)

        # The best W of the others go on.
        log_probs, live = jax.lax.top_k(jnp.where(ends, -jnp.inf, best.log_probs), self.beam_size)
        ids, parents = gather_beams((ids, best.parents), live)

        # An overflow in the model must not pass for the end of the search.
        is_broken = jnp.isnan(best.log_probs).any(axis=1, keepdims=True) & ~beams.done[:, None]
        finished = finished._replace(scores=jnp.where(is_broken, jnp.nan, finished.scores))

        beams = beams._replace(ids=ids, log_probs=log_probs, finished=finished, forced_log_prob=forced)
        beams = beams._replace(ended=beams.ended + competes.sum(axis=1, dtype=jnp.int32))
        goes_on = self.can_win(position, beams)[:, 0]
        if self.early_stopping:
            goes_on &= beams.ended < self.beam_size
        return beams._replace(done=beams.done | ~goes_on), parents

    def can_win(self, position: Position, beams: Beams) -> Bool[Array, "B W"]:
        """Whether each live hypothesis, whose last token is at `position`, may yet displace a finished one."""
        log_probs = beams.log_probs - beams.forced_log_prob[:, None]
        hope = self.best_hope(log_probs, jnp.reshape(position + 1, (-1, 1)), beams.limits[:, None])
        return hope > beams.finished.scores[:, -1:]

    def best_hope(self, log_probs: Float[Array, "B W"], length: Array, limits: Array) -> Float[Array, "B W"]:
        """The best score that a live hypothesis of this length can still reach.

        Its log-probability can only fall, and whatever its length now, the penalty is largest at the limit.
        """
        return log_probs / self.penalty(limits, self.alpha)
