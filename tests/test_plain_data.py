"""A loaded model is plain JAX data: it works under a caller's `jit`, mesh, `jax.export` and `pickle`."""

import copy
import functools
import pickle

import jax
import numpy as np
import optax
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import t2t_jax
from t2t_jax import Batch, Tokens
from t2t_jax.data.datasets.demo import demo_pairs
from tests.support import RELATIVE, ROTARY, assert_close, batch_of, finish, small_model, spawn

slow = pytest.mark.slow
SOURCES, TARGETS = zip(*demo_pairs("test")[:2], strict=True)
BATCH = batch_of([3, 5, 2, 4])
EXTRAS = {"positions": "learned", "max_positions": 8, "attention_bias": True, "logits_bias": True, "start_id": 1}


def users_mesh(kind):
    """Its devices are in another order than ours."""
    return jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("rows", "columns"), (kind, kind))


def logits_of(translator, batch=BATCH):
    return jax.jit(translator.model.apply)({"params": translator.params}, *batch)


@slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_model_loads_and_scores_under_a_callers_mesh_and_its_weights_take_that_meshs_rows(trained, translator, kind):
    scores, logits = translator.score(SOURCES, TARGETS), logits_of(translator)
    with jax.set_mesh(mesh := users_mesh(kind)):
        loaded = t2t_jax.load(trained)
        assert loaded.score(SOURCES, TARGETS) == scores
        batch = jax.device_put(BATCH, NamedSharding(mesh, PartitionSpec("rows")))
        assert_close(logits_of(loaded, batch), logits, atol=1e-4)
        assert jax.sharding.get_mesh() == mesh
    assert_close(logits_of(loaded, jax.device_put(BATCH, jax.devices()[2])), logits)


@slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_every_use_of_a_translator_works_under_a_callers_mesh(trained, translator, kind):
    def use(model):
        found = model.search(SOURCES, details=True), model.search(SOURCES, sampling=t2t_jax.Sampling())
        return [[best.ids for [best] in each] for each in found], t2t_jax.attention_maps(model, SOURCES[0]).cross

    plain = use(translator)
    with jax.set_mesh(mesh := users_mesh(kind)):
        assert_close(use(t2t_jax.average(trained, 1)), plain)
        sharded = t2t_jax.Translator(translator.config, translator.vocabulary, shard(translator.params, mesh))
        assert sharded.translate(SOURCES) == translator.translate(SOURCES)


def test_weights_that_are_first_asked_for_inside_a_callers_shard_map_stay_usable(trained):
    loaded, specs = t2t_jax.load(trained), {"in_specs": PartitionSpec("rows"), "out_specs": PartitionSpec("rows")}
    first_row = jax.shard_map(
        lambda x: x + loaded.params["embedding"]["table"][0], mesh=users_mesh(AxisType.Auto), **specs
    )
    assert_close(jax.jit(first_row)(np.zeros((2, 64), np.float32))[1], loaded.params["embedding"]["table"][0])


def test_weights_go_to_the_devices_once_share_memory_there_and_follow_a_change(trained, monkeypatch):
    def buffers(params):
        return [x.addressable_shards[0].data.unsafe_buffer_pointer() for x in jax.tree.leaves(params)]

    loaded = t2t_jax.load(trained)
    scores = loaded.score(SOURCES, TARGETS)
    assert buffers(loaded._network().members[0].params) == buffers(loaded.params)
    with monkeypatch.context() as patch:
        patch.delattr(jax, "device_put")
        assert loaded.score(SOURCES, TARGETS) == scores

    other = copy.copy(loaded)
    other.params = jax.tree.map(np.zeros_like, loaded.params)
    lengths = np.array([len(ids) for ids in loaded.vocabulary.encode(TARGETS)])
    uniform = pytest.approx(-lengths * np.log(len(loaded.vocabulary)), rel=1e-5)
    assert other.score(SOURCES, TARGETS) == uniform and loaded.score(SOURCES, TARGETS) == scores
    loaded.params["embedding"]["table"] = other.params["embedding"]["table"]
    assert loaded.score(SOURCES, TARGETS) == uniform


def shard(params, mesh):
    """Every array that can be split is: in turn, over each of the mesh's axes and along each of its own."""
    arrays, structure = jax.tree.flatten(params)
    for index, x in enumerate(arrays):
        names = ["rows", "columns"][:: 1 if index % 2 else -1]
        spec = PartitionSpec(*(name if size % 2 == 0 else None for name, size in zip(names, x.shape, strict=False)))
        arrays[index] = jax.device_put(x, NamedSharding(mesh, spec))
    return jax.tree.unflatten(structure, arrays)


def search(model, params, source):
    step = functools.partial(model.apply, {"params": params}, method="step")
    cache, limits = model.apply({"params": params}, source, 4, 2, method="start"), source.segments.sum(axis=1)
    return t2t_jax.beam_search(step, cache, limits, max_length=4, eos_id=0, beam_size=2, reorder=t2t_jax.Cache.reorder)


@slow
@pytest.mark.parametrize("settings", [EXTRAS, ROTARY])
def test_weights_that_are_sharded_on_an_explicit_mesh_give_the_same_logits(settings):
    model, params = small_model(**settings)
    plain = jax.jit(model.apply)({"params": params}, *BATCH)
    with jax.set_mesh(mesh := users_mesh(AxisType.Explicit)):
        batch = jax.device_put(BATCH, NamedSharding(mesh, PartitionSpec("rows")))
        assert_close(jax.jit(model.apply)({"params": shard(params, mesh)}, *batch), plain)


@slow
def test_sharded_weights_search_and_train_as_whole_ones_and_stay_sharded():
    (model, params), optimizer = small_model(**RELATIVE, dropout=0.1), optax.sgd(1.0)

    @jax.jit
    def run(params, batch):
        state = t2t_jax.init_state(params, optimizer)
        state, sums = t2t_jax.train_step(state, batch, jax.random.key(0), model=model, optimizer=optimizer)
        return state.params, sums, search(model, params, batch.source)

    plain = jax.device_get(run(params, BATCH))
    with jax.set_mesh(mesh := users_mesh(AxisType.Explicit)):
        sharded = shard(params, mesh)
        results = run(sharded, jax.device_put(BATCH, NamedSharding(mesh, PartitionSpec("rows"))))
    assert_close(results, plain)
    assert jax.tree.map(jax.typeof, results[0]) == jax.tree.map(jax.typeof, sharded)


def symbolic_batch():
    rows, *lengths = export.symbolic_shape("rows, source_length, target_length")
    return Batch(*(Tokens(*[jax.ShapeDtypeStruct((rows, length), np.int32)] * 3) for length in lengths))


@slow
@pytest.mark.parametrize("settings", [EXTRAS | {"dtype": "bfloat16"}, ROTARY, RELATIVE])
def test_an_export_with_symbolic_rows_and_lengths_is_serialised_and_gives_the_same_logits(settings):
    model, params = small_model(**settings)
    logits = jax.jit(lambda params, batch: model.apply({"params": params}, *batch))
    restored = export.deserialize(export.export(logits)(params, symbolic_batch()).serialize())
    for batch in (BATCH, Batch(t2t_jax.pad([[3, 4, 0]]), t2t_jax.pad([[0]]))):
        assert_close(restored.call(params, batch), logits(params, batch))


@slow
def test_a_whole_search_is_exported():
    model, params = small_model()
    program = jax.jit(functools.partial(search, model, params))
    restored = export.deserialize(export.export(program)(symbolic_batch().source).serialize())
    assert_close(restored.call(BATCH.source), program(BATCH.source))


@slow
def test_an_exported_model_runs_in_a_process_that_has_not_imported_the_package(translator, tmp_path):
    script = """
import collections, pathlib, pickle, sys
from jax import export

Tokens = collections.namedtuple("Tokens", "ids segments positions")
export.register_namedtuple_serialization(Tokens, serialized_name="t2t_jax.Tokens")
file = pathlib.Path(sys.argv[1])
program, variables, source, target = pickle.loads(file.read_bytes())
file.write_bytes(pickle.dumps(export.deserialize(program).call(variables, Tokens(*source), Tokens(*target))))
assert "t2t_jax" not in sys.modules and "flax" not in sys.modules
"""
    variables = {"params": translator.params}
    program = export.export(jax.jit(translator.model.apply))(variables, *symbolic_batch()).serialize()
    (file := tmp_path / "data").write_bytes(pickle.dumps((program, variables, *map(tuple, BATCH))))
    finish(spawn(file, program=("-c", script)))
    assert_close(pickle.loads(file.read_bytes()), logits_of(translator))


@pytest.mark.parametrize("members", [1, pytest.param(2, marks=slow)])
def test_a_translator_is_pickled_before_and_after_use_with_each_weight_once(trained, members):
    loaded = t2t_jax.load(trained, ensemble=[trained] * (members - 1))
    before, scores, after = pickle.dumps(loaded), loaded.score(SOURCES, TARGETS), pickle.dumps(loaded)
    assert [pickle.loads(each).score(SOURCES, TARGETS) for each in (before, after)] == [scores] * 2
    assert len(after) < 1.2 * members * (trained / "model" / "model.safetensors").stat().st_size


@slow
def test_forked_workers_translate_with_a_model_that_their_parent_has_loaded(trained, translator):
    """As in `datasets.map(num_proc=...)`. JAX does not survive a fork, so loading must not start it."""
    script = """
import multiprocessing, sys, t2t_jax

translator = t2t_jax.load(sys.argv[1])
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.apply_async(translator.translate, [sys.argv[2:]]).get(timeout=300))
"""
    printed, _ = finish(spawn(trained, SOURCES[0], devices=4, program=("-c", script)))
    assert printed.splitlines() == translator.translate(SOURCES[:1])
