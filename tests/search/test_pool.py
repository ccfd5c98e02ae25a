import gzip

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t2t_jax
from t2t_jax import length_penalty
from t2t_jax.decode import queues
from t2t_jax.decode.live_step import LiveCache, _claim_free_slots, _is_full
from t2t_jax.decode.network import Member, Network
from t2t_jax.decode.programs import Search
from t2t_jax.devices import parallel
from t2t_jax.model.cache import Cache, slot_tokens
from t2t_jax.search.beam import BeamSearch
from t2t_jax.search.fast import FastSearch, LiveSearch
from t2t_jax.search.pool import PoolShape, search_queue
from tests.search.test_searches import EOS, log_softmax, reorder, step, texts, toy

LIMITS = np.int32([9, 3, 12, 1, 7, 12, 5] * 3 + [0] * 3)  # 21 sentences, and three rows of padding
TABLES = toy(24, 6) + np.float32(np.arange(6) == EOS)
PREFIXES = np.int32([[-1, -1], [2, -1], [3, 1]] * 8)


def start(search, tables, limits, prefix):
    return search.start((tables, jnp.zeros((len(tables), search.beam_size), jnp.int32)), limits, prefix)


def in_a_pool(search, shape):
    def run(queue):
        return search_queue(search, shape, queue, jnp.int32(21), lambda rows: start(search, *rows))

    return jax.device_get(jax.jit(run)((TABLES, LIMITS, PREFIXES)))


def all_at_once(search):
    state = TABLES, np.zeros((24, search.beam_size), np.int32)
    return jax.device_get(jax.jit(lambda *given: search.finish(search.start(*given)))(state, LIMITS, PREFIXES))


def test_a_pool_finds_what_the_plain_search_finds():
    search = BeamSearch(step=step, max_length=12, eos_id=EOS, beam_size=3, nbest=2, min_length=1, reorder=reorder)
    found = in_a_pool(search, PoolShape(4, 1, 12))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[:21], b[:21]), found.hypotheses, all_at_once(search))
    assert not found.outgrew_pool.any()


@pytest.mark.slow
def test_computing_only_live_hypotheses_changes_no_result_though_sentences_have_to_wait():
    def step_live(state, previous, position, rows):
        logits, (tables, older) = step(state, previous, position)
        has_rows = (rows.sentences == jnp.arange(len(previous))[:, None]) & (rows.row_of[:, :1] == jnp.arange(16))
        return rows.collect(logits), (tables, jnp.where(has_rows.any(axis=1, keepdims=True), older, state[1]))

    options = {"max_length": 12, "eos_id": EOS, "beam_size": 3, "min_length": 1, "banned_ids": (4,), "reorder": reorder}
    lean = LiveSearch(step=step_live, state_is_full=lambda state, position: position > 12, **options)
    found, expected = in_a_pool(lean, PoolShape(8, 2, 12)), all_at_once(FastSearch(step=step, **options))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a[:21], b[:21], atol=1e-5), found.hypotheses, expected)
    assert lean.computed_rows(8) == 16


@pytest.mark.parametrize(("cache_steps", "fits"), [(24, True), (12, False)])
def test_the_live_search_has_a_slot_for_each_hypothesis_or_says_that_it_outgrew_its_pool(cache_steps, fits):
    width, room, vocab_size = 4, 24, 64

    def step_live(state, previous, position, rows):
        """All tokens are alike at position 1, and elsewhere repeat. A sentence ends once it lacks a slot."""
        live, slots = _claim_free_slots(state, position[:, None])
        lacks_slot = (position > 0) & (slots == 0).any(axis=1)  # slot 0 is never free again
        logits = jnp.where((position == 1)[:, None, None], 0.0, 50 * jax.nn.one_hot(previous, vocab_size))
        return rows.collect(logits.at[..., EOS].set(jnp.where(lacks_slot[:, None], 99.0, -99.0))), live

    def reorder_live(state, parents):
        return state._replace(cache=state.cache.reorder(parents))

    search = LiveSearch(
        step=step_live, state_is_full=_is_full, max_length=room, eos_id=EOS, beam_size=width, reorder=reorder_live
    )

    def begin(rows):
        limits, prefix = rows
        cache = Cache((), None, (), jnp.zeros((len(limits), width, cache_steps * width), bool))
        return search.start(LiveCache(cache, slot_tokens(cache)), limits, prefix)

    def run(queue):
        return search_queue(search, PoolShape(4, 1, cache_steps), queue, jnp.int32(7), begin)

    prefixes = np.int32([[5, -1], [6, -1]] * 4)
    found = jax.jit(run)((np.int32([room] * 7 + [0]), prefixes))
    assert (found.outgrew_pool[:7] != fits).all()
    if fits:
        assert (found.hypotheses.lengths[:7] == room).all() and not (found.hypotheses.ids[:7] == EOS).any()


@pytest.mark.slow
def test_a_search_that_outgrows_its_slot_says_so_and_disturbs_no_other():
    search = BeamSearch(step=step, max_length=12, eos_id=EOS, beam_size=3, min_length=2, reorder=reorder)
    found, expected = in_a_pool(search, PoolShape(4, 2, cache_steps=4)), all_at_once(search)
    ended = ~found.outgrew_pool[:21]
    assert ended[LIMITS[:21] <= 4].all() and not ended[expected.lengths[:21, 0] > 4].any() and not ended.all()
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[:21][ended], b[:21][ended]), found.hypotheses, expected)


def test_the_fast_search_drops_hopeless_hypotheses_and_stops_once_none_could_win_within_four_tokens():
    tables, limit, alpha = log_softmax(2 * toy(40, 8)), 20, 2.5
    state, options = (tables, np.zeros((40, 2), np.int32)), {"beam_size": 2, "alpha": alpha, "reorder": reorder}
    searches = [kind(step=step, max_length=limit, eos_id=EOS, **options) for kind in (FastSearch, BeamSearch)]
    fast, exact = (
        jax.device_get(search.finish(search.start(jax.device_put(state), jnp.full(40, limit), None)))
        for search in searches
    )
    for row, table in enumerate(tables):
        live, best = [(0.0, ())], (-np.inf, ())
        while live:
            grown = [(p + q, (*s, t)) for p, s in live for t, q in enumerate(table[(0, 0, *s)[-2:]])]
            grown = sorted(grown, reverse=True)[:4]
            ended = [(p / length_penalty(len(s), alpha), s) for p, s in grown if s[-1] == EOS or len(s) == limit]
            best, live = max([best, *ended]), [(p, s) for p, s in grown if s[-1] != EOS and len(s) < limit][:2]
            endings = [s[-3:] for _, s in live]
            live = [(p, s) for i, (p, s) in enumerate(live) if p >= live[0][0] - 2 and s[-3:] not in endings[:i]]
            live = [(p, s) for p, s in live if p / length_penalty(min(len(s) + 4, limit), alpha) > best[0]]
        assert texts(fast, row) == [best[1]]
    assert (fast.scores < exact.scores).any()


def planner(capacity):
    model = t2t_jax.Transformer(t2t_jax.ModelConfig(), 37_000)
    network = Network((Member(model, None),), parallel.make_mesh(jax.devices()[:1]))
    return queues.Planner(network, Search(t2t_jax.DecodeConfig(), eos_id=EOS), 0, capacity)


@pytest.mark.parametrize(
    ("lengths", "workers", "expected"),
    [
        ([40] * 50 + [20] * 300, 1, [(64, 73), (32, 277)]),  # 23 short ones fill the first pool as it runs empty
        ([40] * 50 + [20] * 300, 2, [(64, 48)] * 2 + [(32, 127)] * 2),
        ([40] * 50 + [20] * 90, 2, [(64, 70)] * 2),  # too few for a program of their own
        ([20] * 3000, 2, [(32, 750)] * 4),  # a queue holds 1,024
        ([900, 20], 1, [(1024, 1), (128, 1)]),  # short sentences that are searched alone all share one program
    ],
)
def test_workers_get_equal_work_in_few_queues(lengths, workers, expected):
    capacity = queues.Capacity(devices=1, workers=workers, pool_sizes=(96,), queue_tokens=1 << 15)
    planned = planner(capacity).queues(dict(enumerate(lengths)))
    assert [(queue.length, len(queue.indices)) for queue in planned] == expected
    assert sorted(index for queue in planned for index in queue.indices) == list(range(len(lengths)))


def test_a_pool_is_sized_to_the_cards_memory():
    small, large = (planner(queues.Capacity(1, pool_bytes=card // 8)) for card in (12 << 30, 60 << 30))
    assert [each.pool_shape(32, 3000, 3000).slots for each in (small, large)] == [144, 576]


def rows_computed(shape, steps):
    """What a pool computes for sentences whose searches take these numbers of steps."""
    calls = []

    def never_ends(state, previous, position):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.zeros((*previous.shape, 2)) + jnp.array([-jnp.inf, 0]), state

    search = BeamSearch(step=never_ends, max_length=shape.cache_steps, eos_id=EOS, beam_size=1)
    queue = jnp.pad(jnp.array(steps), (0, -len(steps) % shape.slots))
    found = search_queue(search, shape, queue, jnp.int32(len(steps)), lambda limits: search.start((), limits, None))
    assert found.hypotheses.lengths[: len(steps), 0].tolist() == steps
    jax.effects_barrier()
    return len(calls) * shape.slots


@pytest.mark.slow
def test_with_an_accelerators_shapes_most_rows_are_live_on_newstest2014(real_data):
    """A search is taken to last for as many steps as the reference has tokens."""

    def lines(name):
        [file] = (real_data / "wmt").glob(f"{name}*")
        return (gzip.decompress if file.suffix == ".gz" else bytes)(file.read_bytes()).decode().split("\n")[:-1]

    vocabulary = t2t_jax.train_vocabulary(lines("europarl.20k.en") + lines("europarl.20k.de"), 37_000)
    sources, targets = ([len(ids) for ids in vocabulary.encode(lines(f"newstest2014.en-de.{x}"))] for x in ("en", "de"))
    computed = 0
    for queue in planner(queues.Capacity(devices=1)).queues(dict(enumerate(sources))):
        computed += rows_computed(queue.pool, [targets[index] for index in queue.indices])
    print(f"{sum(targets) / computed:.1%} of {computed:,} rows are live")
    assert len(sources) == 3003 and sum(targets) / computed >= 0.85
