"""Limits of length, repeated n-grams, a forced first token, and inputs that are read whole."""

import copy
import itertools

import jax
import numpy as np
import pytest

import t2t_jax
from t2t_jax import InputError, Sampling, Translator
from tests.support import SMALL, slow, small_model

VOCABULARY = t2t_jax.train_vocabulary(["The dog runs.", "Der Hund rennt."], 280)
SEARCHES = [{"search": "fast"}, {"sampling": Sampling(top_k=2)}, *slow({"search": "exact"}, {"beam_size": 1})]


def untrained(vocabulary=VOCABULARY, eagerness=0.0, **data):
    """Random weights, which repeat themselves. The end token gets this much more than its own logit."""
    params = jax.tree.map(np.array, small_model(len(vocabulary))[1])
    params["embedding"]["table"][:, 0] = np.arange(len(vocabulary)) == vocabulary.eos_id
    params["decoder_0"]["feed_residual"]["norm"]["bias"][0] = eagerness
    return Translator(t2t_jax.Config(model=SMALL, data={"max_length": 32} | data), vocabulary, params)


@pytest.mark.parametrize("options", SEARCHES)
def test_output_ends_at_max_length_and_repeats_no_ngram(options, caplog):
    model = untrained(eagerness=-100)
    for [found] in model.search(["The dog", "runs."], max_length=22, no_repeat_ngram=2, **options):
        assert len(found.ids) == 20 and len(set(itertools.pairwise(found.ids))) == 19
    assert caplog.messages == ["line 1, line 2: the output ends at its `max_length=22`"]


@pytest.mark.slow
@pytest.mark.parametrize("options", SEARCHES)
def test_output_has_min_length_tokens_after_a_forced_first_one(options):
    vocabulary = copy.copy(VOCABULARY)
    vocabulary.forced_length, vocabulary.banned_ids = 1, (7,)
    vocabulary.encode_targets = lambda targets, _: [[7, *ids] for ids in VOCABULARY.encode(targets)]
    model = untrained(vocabulary, eagerness=100)
    [[found]] = model.search(["The dog"], min_length=6, **options)
    assert found.ids[0] == 7 and len(found.ids) == 6 and found.ids[-1] == vocabulary.eos_id
    assert model.score_ids(vocabulary.encode(["The dog"]), [found.ids]) == pytest.approx([found.log_prob], rel=1e-4)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_only_the_tokens_that_would_repeat_an_ngram_are_banned(size):
    def step(state, previous, position):  # The lowest token is always the likeliest.
        return np.broadcast_to(-np.arange(14.0), (*previous.shape, 14)) + 0 * previous[..., None], state

    expected = []
    for _ in range(12):
        runs = {tuple(expected[at : at + size]) for at in range(len(expected) - size + 1)}
        expected.append(next(token for token in range(13) if tuple([*expected, token][-size:]) not in runs))
    found = t2t_jax.beam_search(step, None, np.array([12]), max_length=12, eos_id=13, beam_size=1, no_repeat_ngram=size)
    assert found.ids[0, 0].tolist() == expected


def test_a_text_that_is_too_long_is_refused_or_cut_and_never_taken_in_pieces(scripted, caplog):
    model, seen = scripted(lambda _: "Ja.", VOCABULARY, settings={"data.task": "text"})
    short, long = "The dog. The dog.", "The dog runs. " * 500
    with pytest.raises(InputError, match=r"line 2 has [\d,]+ tokens, but the model reads [\d,]+; .*`truncate`"):
        model.translate([short, long])
    assert model.translate([short, long], truncate=True) == ["Ja."] * 2
    assert seen[0] == short and len(seen) == 2 and long.startswith(seen[1]) and len(seen[1]) < len(long) / 2
    assert len(caplog.messages) == 1 and "line 2: only the first" in caplog.text
    with pytest.raises(InputError, match="splits a long line itself"):
        untrained().translate([], truncate=True)
