import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t2t_jax import beam_search, length_penalty, power_penalty, sample
from t2t_jax.search.beam import BeamSearch
from t2t_jax.search.search import Decoder
from t2t_jax.search.top_k import best_extensions, best_extensions_by_block
from t2t_jax.tasks.parsing.constraint import OnlyTrees, SymbolKind

EOS = 0


def log_softmax(logits):
    return (logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))).astype(np.float32)


def toy(rows, vocab_size=3, seed=0):
    """log P(next | the two tokens before), a table for each row."""
    logits = np.random.default_rng(seed).normal(0, 1.5, (rows, vocab_size, vocab_size, vocab_size))
    return log_softmax(logits)


def step(state, previous, position):
    tables, older = state
    logits = jax.vmap(lambda table, a, b: table[a, b])(tables, older, previous)
    return logits + 3.0, (tables, previous)  # a search must not count on normalised logits


def reorder(state, parents):
    return state[0], jnp.take_along_axis(state[1], parents, axis=1)


def search(tables, limits, beam_size, **options):
    state = tables, np.zeros((len(tables), beam_size), np.int32)
    settings = {"max_length": max(limits), "eos_id": EOS, "beam_size": beam_size, "reorder": reorder} | options
    return jax.device_get(jax.jit(functools.partial(beam_search, step, **settings))(state, np.int32(limits)))


def draw(tables, limit, count, seed=0, **options):
    state, limits = (tables, np.zeros((len(tables), count), np.int32)), np.full(len(tables), limit)
    program = jax.jit(functools.partial(sample, step, max_length=limit, eos_id=EOS, num_samples=count, **options))
    return jax.device_get(program(state, limits, jax.random.key(seed)))


def texts(found, row=0):
    ids, lengths = np.asarray(found.ids[row]), np.asarray(found.lengths[row])
    return [tuple(tokens[:length].tolist()) for tokens, length in zip(ids, lengths, strict=True)]


def everything(table, limit):
    """{sequence: log P} for each that ends, or is cut off at the limit."""
    sequences = (s for n in range(1, limit + 1) for s in itertools.product(range(len(table)), repeat=n))
    return {
        s: sum(table[(0, 0, *s)[i : i + 3]] for i in range(len(s)))
        for s in sequences
        if EOS not in s[:-1] and (s[-1] == EOS or len(s) == limit)
    }


@pytest.mark.parametrize(
    ("alpha", "penalty", "nbest"), [(0.6, length_penalty, 1), (0.0, length_penalty, 5), (1.0, power_penalty, 5)]
)
def test_an_exhaustive_beam_equals_brute_force_though_it_stops_early(alpha, penalty, nbest):
    tables, limits = toy(8), [6, 5, 2, 6, 4, 6, 3, 6]
    found = search(tables, limits, 48, alpha=alpha, penalty=penalty, nbest=nbest)
    for row, limit in enumerate(limits):
        log_probs = everything(tables[row], limit)
        best = sorted(log_probs, key=lambda s: -log_probs[s] / penalty(len(s), alpha))[:nbest]
        assert texts(found, row) == best
        np.testing.assert_allclose(found.log_probs[row], [log_probs[s] for s in best], atol=1e-5)
        np.testing.assert_allclose(found.scores[row], [log_probs[s] / penalty(len(s), alpha) for s in best], atol=1e-5)


def test_a_narrow_beam_equals_the_plain_algorithm_run_to_the_limit():
    tables, limit, width = toy(12, 40), 9, 3
    tables = log_softmax(tables + 2.5 * (np.arange(40) == EOS))
    found = search(tables, [limit] * 12, width, nbest=2)
    for row, table in enumerate(tables):
        live, finished = [(0.0, ())], []
        for length in range(1, limit + 1):
            grown = [(p + q, (*s, t)) for p, s in live for t, q in enumerate(table[(0, 0, *s)[-2:]])]
            best = sorted(grown, reverse=True)[: 2 * width]
            finished += [(p / length_penalty(length, 0.6), s) for p, s in best if s[-1] == EOS or length == limit]
            live = [(p, s) for p, s in best if s[-1] != EOS][:width]
        assert texts(found, row) == [s for _, s in sorted(finished, reverse=True)[:2]]


def test_beam_size_one_is_greedy_and_a_hypothesis_that_never_ends_is_returned():
    tables = toy(16, 4)
    found, cut_off = search(tables, [7] * 16, 1), 0
    for row, table in enumerate(tables):
        greedy = ()
        while len(greedy) < 7 and EOS not in greedy:
            greedy += (int(table[(0, 0, *greedy)[-2:]].argmax()),)
        assert texts(found, row) == [greedy]
        cut_off += EOS not in greedy
    assert 0 < cut_off < 16


def test_the_tuned_search_equals_the_plain_one():
    tables, limits = toy(16, 70), [0, 9, 3, 12, 1, 7, 12, 5] * 2
    tables = tables + 3 * (np.arange(70) == EOS).astype(np.float32)
    plain = BeamSearch(
        step=step, max_length=12, eos_id=EOS, beam_size=3, nbest=2, reorder=reorder, select=best_extensions
    )
    expected = jax.jit(lambda state, limits, prefix=None: plain.finish(plain.start(state, limits, prefix)))(
        (tables, np.zeros((16, 3), np.int32)), np.int32(limits)
    )
    jax.tree.map(np.testing.assert_array_equal, search(tables, limits, 3, nbest=2), expected)


@pytest.mark.parametrize("vocab_size", [5, 1000, 4099])
def test_the_best_extensions_are_those_of_a_full_sort(vocab_size):
    rng = np.random.default_rng(0)
    logits, offsets = (rng.normal(size=(3, 4, vocab_size)).astype(np.float32), np.float32(rng.normal(size=(3, 4))))
    logits[0, 1, -3:] += 9
    values, parents, tokens = jax.device_get(jax.jit(best_extensions_by_block, static_argnums=2)(logits, offsets, 8))
    flat = (logits + offsets[..., None]).reshape(3, -1)
    np.testing.assert_array_equal(parents * vocab_size + tokens, np.argsort(-flat)[:, :8])
    np.testing.assert_allclose(values, -np.sort(-flat)[:, :8], rtol=1e-6)


def test_the_length_penalty_is_the_papers():
    assert -2 / length_penalty(2, 0.6) == pytest.approx(-1.823, abs=5e-4)
    assert -4 / length_penalty(10, 0.6) == pytest.approx(-2.308, abs=5e-4)


def test_a_forced_prefix_is_kept_and_banned_tokens_never_come():
    tables, options = (toy(2, 4), {"prefix": np.int32([[2, 2, 1], [1, -1, -1]]), "banned_ids": (3,), "min_length": 2})
    found, drawn = search(tables, [5, 5], 32, **options), draw(tables, 5, 50, **options)
    for row, prefix in enumerate([(2, 2, 1), (1,)]):
        allowed = {s: p for s, p in everything(tables[row], 5).items() if s[: len(prefix)] == prefix}
        allowed = {s: p for s, p in allowed.items() if 3 not in s and len(s) > 2}
        assert texts(found, row) == [max(allowed, key=lambda s: allowed[s] / length_penalty(len(s), 0.6))]
        np.testing.assert_allclose(drawn.log_probs[row], [allowed[s] for s in texts(drawn, row)], atol=1e-5)


def test_a_wildcard_in_a_prefix_takes_the_best_of_its_ids_and_changes_no_probability():
    tables, options = toy(2, 4), {"prefix": np.int32([[2, -2], [-2, -1]]), "wildcard_ids": (1, 3)}
    found, drawn = search(tables, [4, 4], 32, **options), draw(tables, 4, 50, **options)
    for row, starts in enumerate([{(2, 1), (2, 3)}, {(1,), (3,)}]):
        allowed = {s: p for s, p in everything(tables[row], 4).items() if s[: 2 - row] in starts}
        assert texts(found, row) == [max(allowed, key=lambda s: allowed[s] / length_penalty(len(s), 0.6))]
        np.testing.assert_allclose(drawn.log_probs[row], [allowed[s] for s in texts(drawn, row)], atol=1e-5)


def assert_frequencies(drawn, probabilities):
    assert set(drawn) <= {s for s, p in probabilities.items() if p > 0}
    for sequence, p in probabilities.items():
        assert abs(drawn.count(sequence) - p * len(drawn)) <= 4 * np.sqrt(len(drawn) * p * (1 - p)) + 1


def test_sampled_frequencies_match_the_models_probabilities():
    tables = toy(1)
    assert_frequencies(texts(draw(tables, 3, 20_000)), {s: np.exp(p) for s, p in everything(tables[0], 3).items()})


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.4}, [0, 1, 0, 0]),
    ],
)
def test_temperature_top_k_and_top_p_reshape_the_distribution(options, shares):
    tables = np.broadcast_to(np.log(np.float32([0.1, 0.4, 0.2, 0.3])), (1, 4, 4, 4))
    assert_frequencies(texts(draw(tables, 1, 20_000, **options)), {(t,): s / sum(shares) for t, s in enumerate(shares)})


def test_sampling_is_seeded():
    first, again, other = (texts(draw(toy(1), 6, 50, seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_constrained_search_gives_balanced_trees_over_the_right_number_of_words():
    kinds = SymbolKind.END, SymbolKind.SINK, SymbolKind.OPEN, SymbolKind.CLOSE, SymbolKind.WORD, SymbolKind.OTHER
    words, tables = np.int32([[1] * 40, [3] * 40, [6] * 40]), toy(3, 6) / 4
    trees = OnlyTrees(kinds).apply(Decoder(step, (tables, words * 0), reorder), words)
    options = {"max_length": 200, "eos_id": EOS, "num_samples": 40, "banned_ids": (1,)}
    program = jax.jit(functools.partial(sample, trees.step, **options))
    found = jax.device_get(program(trees.state, np.full(3, 200), jax.random.key(0)))
    for row in range(3):
        for *symbols, end in texts(found, row):
            depths = np.cumsum([{2: 1, 3: -1, 4: 0}[symbol] for symbol in symbols])
            assert (end, symbols.count(4), depths[-1]) == (EOS, words[row, 0], 0)
            assert depths[:-1].min() > 0 and (2, 3) not in itertools.pairwise(symbols)


@pytest.mark.parametrize(
    ("options", "message"), [({"nbest": 3}, "nbest must be"), ({"prefix": np.int32([1])}, "prefix must be")]
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        search(toy(1), [4], 2, **options)


def test_numpy_arrays_and_integers_serve_outside_jit_too():
    tables, limits = toy(4), np.int64([3, 5, 2, 5])
    state, numbers = (tables, np.zeros((4, 2), np.int32)), {"max_length": 5, "eos_id": EOS, "beam_size": 2}
    options = {name: np.int64(value) for name, value in numbers.items()}
    found = beam_search(step, state, limits, reorder=reorder, banned_ids=np.array([], int), **options)
    np.testing.assert_array_equal(found.ids, search(tables, limits.tolist(), 2).ids)
    drawn = sample(step, state, limits, jax.random.key(0), max_length=5, eos_id=EOS, num_samples=2)
    assert (np.asarray(drawn.lengths) <= limits[:, None]).all()
