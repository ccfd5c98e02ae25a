"""Tests the properties that training and decoding count on, for a model with parts of one's own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from t2t_jax.base.batch import Tokens, pad
from t2t_jax.model.transformer import Transformer, init_params

TOLERANCE = 1e-3  # of the logits' standard deviation
SOURCE_LENGTHS, TARGET_LENGTHS = (5, 9, 3), (7, 4, 6)
BEAM_SIZE = 2
Sentences = list[list[int]]


def check_variant(model: Transformer) -> None:
    """Checks a model, with random weights and in float32, for the faults that a new part most often has.

    The model must be causal, give the same logits for packed and for padded rows, and give the same logits
    with and without the decoder's cache.

    Args:
        model: A `Transformer` with `parts` of your own, or a subclass. A small one is enough.

    Raises:
        AssertionError: If a check fails. The message lists every failed check.
    """
    model = model.clone(config=model.config.model_copy(update={"dtype": "float32"}))
    rng = np.random.default_rng(0)
    # Noise on every weight, or a part that starts at zero would go unchecked.
    params = jax.jit(functools.partial(init_params, model))(jax.random.key(0))
    params = jax.tree.map(
        lambda x: x + rng.normal(0, 0.5 / np.sqrt(max(x.shape, default=1)), x.shape).astype(x.dtype), params
    )
    apply: Callable[..., Any] = functools.partial(model.apply, {"params": params})
    sources, targets = (
        [rng.integers(0, model.vocab_size, length).tolist() for length in lengths]
        for lengths in (SOURCE_LENGTHS, TARGET_LENGTHS)
    )
    forward = jax.jit(apply)
    scale = float(np.std(forward(pad(sources), pad(targets))))
    errors = {
        "is not causal: a token's logits depend on that token or on later ones": _future_leak(
            forward, sources, targets, model.vocab_size
        ),
        "gives other logits for packed rows than for padded ones": _packing_error(forward, sources, targets),
        "gives other logits with the decoder's cache than without": _cache_error(
            apply, forward, sources, model.vocab_size
        ),
    }
    faults = [
        f"the model {fault} (by {error:.2g})" for fault, error in errors.items() if not error <= TOLERANCE * scale
    ]
    if faults:
        raise AssertionError("; ".join(faults))


def _future_leak(forward: Callable[..., Any], sources: Sentences, targets: Sentences, vocab_size: int) -> float:
    source, target = pad(sources), pad(targets)
    logits, errors = np.asarray(forward(source, target)), []
    for cut in range(target.ids.shape[1]):
        other_future = np.where(target.positions >= cut, (target.ids + 1) % vocab_size, target.ids)
        changed = np.asarray(forward(source, target._replace(ids=other_future)))
        errors.append(np.abs(changed - logits)[(target.positions <= cut) & (target.segments > 0)].max())
    return float(np.max(errors))


def _packing_error(forward: Callable[..., Any], sources: Sentences, targets: Sentences) -> float:
    padded = np.asarray(forward(pad(sources), pad(targets)))[pad(targets).segments > 0]
    packed = np.asarray(forward(_one_row(sources), _one_row(targets)))[0, : len(padded)]
    return float(np.abs(packed - padded).max())


def _one_row(sentences: Sentences) -> Tokens:
    """The sentences side by side, and then two positions of padding."""
    ids = [token for sentence in sentences for token in sentence]
    segments = [number for number, sentence in enumerate(sentences, 1) for _ in sentence]
    positions = [position for sentence in sentences for position in range(len(sentence))]
    return Tokens(*(np.array([[*field, 0, 0]], np.int32) for field in (ids, segments, positions)))


def _cache_error(apply: Callable[..., Any], forward: Callable[..., Any], sources: Sentences, vocab_size: int) -> float:
    """Steps through random hypotheses that are reordered, as they do in a beam search."""
    rng, steps, errors = np.random.default_rng(1), max(TARGET_LENGTHS), []
    cache = jax.jit(lambda source: apply(source, steps, BEAM_SIZE, method="start"))(pad(sources))
    step = jax.jit(functools.partial(apply, method="step"))
    repeated_sources = pad([source for source in sources for _ in range(BEAM_SIZE)])
    ids = np.zeros((len(sources), BEAM_SIZE, steps), np.int32)
    for position in range(steps):
        logits, cache = step(cache, ids[:, :, position - 1], position)
        expected = np.asarray(forward(repeated_sources, pad(ids.reshape(-1, steps).tolist())))[:, position]
        errors.append(np.abs(np.reshape(logits, expected.shape) - expected).max())
        parents = rng.integers(0, BEAM_SIZE, ids.shape[:2])
        cache, ids = cache.reorder(parents), np.take_along_axis(ids, parents[..., None], axis=1)
        ids[:, :, position] = rng.integers(0, vocab_size, ids.shape[:2])
    return float(np.max(errors))
