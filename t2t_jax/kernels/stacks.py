"""Runs an optimizer on stacks of like matrices. A product of two small matrices leaves most of a GPU idle."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax


def in_stacks(
    optimizer: optax.GradientTransformation, for_stacks: optax.GradientTransformation
) -> optax.GradientTransformation:
    """`optimizer`, with its own state. `for_stacks` must do to each matrix of a stack what that does to a matrix."""

    def update(gradients: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        arrays, structure = jax.tree.flatten(gradients)
        if any(x.ndim != 2 for x in arrays):  # as in a researcher's own convolution
            return optimizer.update(gradients, state, params)
        kinds = [(x.shape, jax.typeof(x).sharding.spec) for x in arrays]
        groups = [[i for i, each in enumerate(kinds) if each == kind] for kind in dict.fromkeys(kinds)]

        def stack(tree: Any) -> list[jax.Array]:
            leaves = jax.tree.leaves(tree)
            return [jnp.stack([leaves[i] for i in group]) for group in groups]

        def unstack(stacks: list[jax.Array]) -> Any:
            leaves = dict(zip(itertools.chain(*groups), itertools.chain(*stacks), strict=True))
            return jax.tree.unflatten(structure, [leaves[i] for i in range(len(arrays))])

        stacks = stack(gradients)
        stacked_state = _converted(state, stack, gradients, like=jax.eval_shape(for_stacks.init, stacks))
        updates, stacked_state = for_stacks.update(stacks, stacked_state, stack(params))
        return unstack(updates), _converted(stacked_state, unstack, stacks, like=state)

    return optax.GradientTransformation(optimizer.init, update)


def _converted(state: optax.OptState, convert: Callable[[Any], Any], params: Any, like: optax.OptState) -> Any:
    """Converts each part of `state` that has an array for each of `params`, as a momentum does."""
    structure: Any = jax.tree.structure(params)

    def is_moment(node: Any) -> bool:
        return structure == jax.tree.structure(node)

    converted = jax.tree.map(lambda node: convert(node) if is_moment(node) else node, state, is_leaf=is_moment)
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(converted))
