import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import t2t_jax
from t2t_jax.data import packing
from t2t_jax.data.order import shuffled
from t2t_jax.data.packing import Cursor, batches, build_batch, pack, packed_rows
from t2t_jax.data.prepared import Prepared
from t2t_jax.data.store import TokenStore, write_store

seeded = settings(derandomize=True, deadline=None, database=None)


def make_store(folder, count):
    """Each token of pair i is i, which needs ids of 32 bits."""
    rng = np.random.default_rng(0)
    write_store(folder, 70_000, [[[[i] * rng.integers(1, 9) for i in range(count)] for _ in range(2)]])
    return TokenStore.open(folder, 70_000)


@seeded
@given(st.integers(1, 3000), st.integers(0, 9), st.integers(0, 3000))
def test_a_shuffle_is_a_permutation_that_can_start_anywhere(size, seed, start):
    order = shuffled(size, seed).tolist()
    assert sorted(order) == list(range(size))
    assert shuffled(size, seed, start=start, stop=start + 7).tolist() == order[start : start + 7]


@pytest.mark.slow
def test_a_shuffle_puts_each_item_anywhere_equally_often():
    counts = np.zeros((20, 20))
    for seed in range(2000):
        counts[np.arange(20), shuffled(20, seed)] += 1
    assert ((counts - 100) ** 2 / 100).sum() < 19**2 + 5 * np.sqrt(2) * 19  # chi-squared, five sigma


@seeded
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 20)), min_size=1, max_size=80))
def test_packing_places_each_pair_once_within_both_limits(lengths):
    sources, targets = np.array(lengths).T
    rows = pack(sources, targets, (12, 20))
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
    assert all(sources[row].sum() <= 12 and targets[row].sum() <= 20 for row in rows)


def test_each_epoch_has_each_pair_once_in_a_new_order_that_mixes_the_whole_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 1000)
    epochs = [[], []]
    for row, cursor in packed_rows(make_store(tmp_path, 10_000), (16, 16), 0, Cursor()):
        if cursor.epoch == 2:
            break
        epochs[cursor.epoch] += row.pairs
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10_000))
    assert epochs[0][:100] != epochs[1][:100]
    assert 30 < sum(pair < 5000 for pair in epochs[0][:100]) < 70


def test_each_sentence_of_a_row_starts_at_position_0(tmp_path):
    write_store(tmp_path, 99, [([[5, 6], [7]], [[8], [9, 10, 11]]), ([[1]], [[2]])])
    source, target = build_batch(TokenStore.open(tmp_path, 99), [[1, 0], [], [2]], (4, 5))
    assert [x[0].tolist() for x in source] == [[7, 5, 6, 0], [1, 2, 2, 0], [0, 0, 1, 0]]
    assert [x[0].tolist() for x in target] == [[9, 10, 11, 8, 0], [1, 1, 1, 2, 0], [0, 1, 2, 0, 0]]
    assert target.segments[1:].sum(axis=1).tolist() == [0, 1] and target.ids[2, 0] == 2


def test_a_cursor_resumes_anywhere_and_hosts_build_parts_of_the_same_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 40)
    store = make_store(tmp_path, 100)
    stream = list(itertools.islice(batches(store, (16, 16), 5, 0, Cursor()), 20))
    assert stream[-1][1].epoch >= 2
    for (_, cursor), (expected, _) in itertools.pairwise(stream):
        parts = [next(batches(store, (16, 16), 5, 0, cursor, rows))[0] for rows in (range(3), range(3, 6))]
        joined = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, np.pad(y, ((0, 1), (0, 0)))), joined, expected)


def test_resuming_late_packs_one_window_only(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(packing, "WINDOW", 100)
    monkeypatch.setattr(packing, "pack", lambda *args: calls.append(args) or pack(*args))
    _, cursor = next(batches(make_store(tmp_path, 1000), (16, 16), 4, 0, Cursor(100_000, 7, 3)))
    assert (len(calls), cursor) == (1, (100_000, 7, 7))


@pytest.mark.slow
@pytest.mark.parametrize("corpus", ["europarl.20k", "news-commentary.10k"])
def test_rows_of_real_text_are_95_percent_full(real_data, tmp_path, corpus):
    paths = [str(real_data / "wmt" / f"{corpus}.{language}.gz") for language in ("en", "de")]
    t2t_jax.prepare(t2t_jax.load_config("base_ende").replace({"data.train": [paths]}), tmp_path)
    stream = batches(Prepared(tmp_path / "data").open_store(), (256, 256), 96, 0, Cursor())
    assert np.mean([side.segments > 0 for batch, _ in itertools.islice(stream, 24) for side in batch]) >= 0.95
