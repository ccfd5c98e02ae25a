"""What the decoder keeps between the steps of a search, so that no token is worked through twice."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import export
from jaxtyping import Array, Bool, Int

from t2t_jax.base.batch import Tokens
from t2t_jax.kernels.attention import compute_once
from t2t_jax.model.attention import Memory


class Cache(NamedTuple):
    """The keys and values of the source, and of the target so far, for W hypotheses a sentence.

    Step t fills W slots, starting at index t·W. Slots never move: each hypothesis attends to the slots that it and
    its ancestors filled. With W = 2, if both hypotheses go on from the second after step 0, then at step 1

        ancestors = [[0, 1, 1, 0],
                     [0, 1, 0, 1]]

    `Transformer.start` makes a cache. Use it through its methods, since the fields are not public.
    """

    source: tuple[Memory, ...]  # one for each decoder layer, shared by a sentence's hypotheses
    source_mask: Bool[Array, "B 1 S"]
    target: tuple[Memory, ...]
    ancestors: Bool[Array, "B W slots"]
    source_tokens: Tokens | None = None

    def reorder(self, parents: Int[Array, "B W"]) -> "Cache":
        """Returns the cache in which hypothesis w goes on from hypothesis `parents[:, w]`. `parents` is [B, W]."""
        return self._replace(ancestors=jnp.take_along_axis(self.ancestors, parents[..., None], axis=1))

    def grow(self, max_length: int) -> "Cache":
        """Returns the cache with room for `max_length` steps in all."""
        _, beam_size, slots = self.ancestors.shape
        more = max_length * beam_size - slots
        target = tuple(
            Memory(_extend(keys, more, axis=3), _extend(values, more, axis=2)) for keys, values in self.target
        )
        return self._replace(target=target, ancestors=_extend(self.ancestors, more, axis=2))


export.register_namedtuple_serialization(Cache, serialized_name="t2t_jax.Cache")


def empty_cache(source: Tokens, memories: tuple[Memory, ...], max_length: int, beam_size: int) -> Cache:
    """The cache before the first step, given each layer's memory of the source."""
    memories = compute_once(memories)
    source_mask = source.segments[:, None, :] > 0
    # Slices of length 0, in place of new arrays, are spread over devices as the source is.
    target = tuple(Memory(keys[..., :0], values[:, :, :0]) for keys, values in memories)
    ancestors = source_mask[..., :0].repeat(beam_size, axis=1)
    return Cache(memories, source_mask, target, ancestors, source).grow(max_length)


def claim_slots(cache: Cache, first_slot: Int[Array, "*B"] | int) -> Bool[Array, "B W slots"]:
    """The cache's ancestors, once hypothesis w has taken slot `first_slot + w` for itself."""
    _, beam_size, slots = cache.ancestors.shape
    own_slots = jnp.reshape(first_slot, (-1, 1)) + jnp.arange(beam_size)
    return cache.ancestors | (jnp.arange(slots) == own_slots[..., None])


def slot_tokens(cache: Cache) -> Tokens:
    """The position that each slot stands for. The cache keeps no ids, so those are zeros."""
    rows, beam_size, slots = cache.ancestors.shape
    positions = jnp.broadcast_to(jnp.arange(slots) // beam_size, (rows, slots))
    return Tokens(jnp.zeros_like(positions), jnp.ones_like(positions), positions)


class Places(NamedTuple):
    """Where in a cache each of N tokens goes."""

    rows: Int[Array, " N"]
    slots: Int[Array, " N"]


def write_memory(past: Memory, new: Memory, slot: Int[Array, "*B"] | int | Places) -> Memory:
    """`past`, with the keys and values of `new` from `slot` on, which is one for all rows or one for each.

    With `Places`, `new` is a single row of N tokens.
    """
    if isinstance(slot, Places):
        keys = past.keys.at[slot.rows, :, :, slot.slots].set(jnp.moveaxis(new.keys[0], 2, 0))
        return Memory(keys, past.values.at[slot.rows, :, slot.slots].set(jnp.moveaxis(new.values[0], 1, 0)))
    if jnp.ndim(slot) == 1:
        return jax.vmap(write_memory)(past, new, slot)
    write = jax.lax.dynamic_update_slice_in_dim
    return Memory(write(past.keys, new.keys, slot, axis=-1), write(past.values, new.values, slot, axis=-2))


def _extend(x: Array, count: int, axis: int) -> Array:
    return jnp.pad(x, [(0, count if i == axis else 0) for i in range(x.ndim)])
