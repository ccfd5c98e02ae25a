"""The model's step in a fast search, which spends neither work nor room on the hypotheses that were dropped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t2t_jax.base.batch import Tokens
from t2t_jax.decode.network import Member, without
from t2t_jax.kernels import log_slower_form
from t2t_jax.model.attention import MultiHeadAttention
from t2t_jax.model.cache import Cache, Places, slot_tokens
from t2t_jax.model.transformer import Transformer
from t2t_jax.search.search import Decoder, LiveRows, Position


class LiveCache(NamedTuple):
    """A cache in which a slot is used again once no hypothesis descends from it.

    Hypotheses share most of their past, so that takes little more than one slot a step, in place of W.
    """

    cache: Cache
    slots: Tokens  # what each stands for now


def live_decoder(member: Member, cache: Cache, absent_ids: tuple[int, ...]) -> Decoder:
    """A model as a `LiveSearch` sees it."""

    def step(state: LiveCache, previous: Array, position: Position, rows: LiveRows) -> tuple[Array, LiveCache]:
        logits, state = step_live(member, state, previous, position, rows)
        return without(absent_ids, logits), state

    def reorder(state: LiveCache, parents: Array) -> LiveCache:
        return state._replace(cache=state.cache.reorder(parents))

    return Decoder(step, LiveCache(cache, slot_tokens(cache)), reorder, _is_full)


def step_live(
    member: Member, state: LiveCache, previous: Int[Array, "B W"], position: Position, rows: LiveRows
) -> tuple[Float[Array, "N V"], LiveCache]:
    """`Transformer.step` for the N live hypotheses alone.

    They go through the model's own layers as one row. Only attention needs to know whose they are, so its queries
    are spread over the beams, and its result is collected again.
    """
    tokens = Tokens(previous, jnp.ones_like(previous), jnp.zeros_like(previous) + jnp.reshape(position, (-1, 1)))
    live = jax.tree.map(lambda x: rows.collect(x)[None], tokens)
    (cache, slots), own_slots = _claim_free_slots(state, tokens.positions[:, :1])
    attending: set[tuple[str, ...]] = set()

    def by_beam(method: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext) -> Any:
        called = context.method_name if isinstance(context.module, MultiHeadAttention) else None
        if called == "memorize":
            return method(args[0], live)
        if called == "attend" and context.module.path not in attending:  # rotary attention calls its parent's
            attending.add(context.module.path)
            queries = rows.spread(args[0][0].swapaxes(0, 1)).swapaxes(1, 2)  # from [1 H N d_k] to [B H W d_k]
            heads = method(queries, *args[1:], **kwargs)
            return rows.collect(heads.swapaxes(1, 2)).swapaxes(0, 1)[None]
        return method(*args, **kwargs)

    with nn.intercept_methods(by_beam), member.bound() as model:
        x = model.embedding(live.ids, live.positions, decoder=True)
        x, cache = model._step_output(x, tokens, cache, Places(rows.sentences, rows.collect(own_slots)), slots)
        return model.logits(x[0]), LiveCache(cache, slots)


def can_step_live(model: Transformer) -> bool:
    """A user's own class or attention may do anything with the rows, so it gets them all."""
    attention = {model.parts.attention, model.parts.cross_attention or model.parts.attention}
    own = {type(model), *attention} - {Transformer, MultiHeadAttention}
    for name in sorted(getattr(part, "__name__", type(part).__name__) for part in own):
        log_slower_form("the fast search also computes the hypotheses that it has dropped", f"{name} is your own class")
    return not own


def _earlier_slots(state: LiveCache, position: Int[Array, "B 1"]) -> Bool[Array, "B W slots"]:
    """Each hypothesis's slots from before this step. A sentence that has waited gives up those that it had claimed."""
    return state.cache.ancestors & (state.slots.positions < position)[:, None]


def _is_full(state: LiveCache, position: Position) -> Bool[Array, " B"]:
    """Whether fewer than W slots are free."""
    ancestors = _earlier_slots(state, jnp.reshape(position, (-1, 1)))
    return (~ancestors.any(axis=1)).sum(axis=1) < ancestors.shape[1]


def _claim_free_slots(state: LiveCache, position: Int[Array, "B 1"]) -> tuple[LiveCache, Int[Array, "B W"]]:
    """Gives the first W free slots to the W hypotheses, and says which they are."""
    cache, slots = state
    ancestors = _earlier_slots(state, position)
    is_free = ~ancestors.any(axis=1, keepdims=True)
    beams = jnp.arange(ancestors.shape[1])[:, None]
    is_own = is_free & (jnp.cumsum(is_free, axis=2) == beams + 1)
    positions = jnp.where(is_own.any(axis=1), position, slots.positions)
    claimed = LiveCache(cache._replace(ancestors=ancestors | is_own), slots._replace(positions=positions))
    return claimed, is_own.argmax(axis=2)
