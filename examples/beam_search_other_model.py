"""Beam search on another model: word bigrams, where the greedy choice is not the best."""

import jax
import jax.numpy as jnp
import numpy as np

import t2t_jax

WORDS = ["</s>", "the", "a", "cat", "dog", "fox"]
counts = np.full((len(WORDS), len(WORDS)), 1e-6)
for sentence in ["the cat", "the dog", "the fox", "a cat", "a cat"]:
    ids = [0, *map(WORDS.index, sentence.split()), 0]
    np.add.at(counts, (ids[:-1], ids[1:]), 1)


def step(state: None, previous: jax.Array, position: jax.Array) -> tuple[jax.Array, None]:
    """Logits [rows, beams, words]. This model has no state; one of [rows, beams, ...] arrays is reordered."""
    return jnp.log(counts)[previous], state


for beam_size in (1, 2):
    found = t2t_jax.beam_search(step, None, limits=jnp.array([5]), max_length=5, eos_id=0, beam_size=beam_size)
    words = [WORDS[i] for i in found.ids[0, 0, : found.lengths[0, 0] - 1]]
    print(f"beam {beam_size}: {' '.join(words)}, probability {np.exp(found.log_probs[0, 0]):.2f}")
