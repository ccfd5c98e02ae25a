import dataclasses
import functools
import inspect
import re
import runpy
import typing

import jax
import numpy as np
import pydantic
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import t2t_jax
from t2t_jax.cli.parser import make_parser
from t2t_jax.devices import parallel
from tests.support import ROOT, assert_close, batch_of, finish, logged, small_model, spawn, write_corpus

MODEL, PARAMS = small_model()
BATCH = batch_of([3, 5, 2, 4])


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    kept = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "parent", "name")]
    text = re.sub(r"<function (\w+) at \w+>|<class '[\w.]*\.(\w+)'>", r"\1\2", f"{name}{inspect.Signature(kept)}")
    return re.sub(r"parts=Parts\(.*?\)", "parts=Parts()", text)


def public_interface():
    for name in t2t_jax.__all__:
        value = getattr(t2t_jax, name)
        if inspect.isclass(value) and issubclass(value, pydantic.BaseModel | Exception):
            yield name
        else:
            yield signature(name, value)
        for member, function in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(function) and (member == "__call__" or not re.match("_|setup|model_", member)):
                yield signature(f"{name}.{member}", function)
    [options] = typing.get_args(t2t_jax.Translator.search.__annotations__["options"])
    yield " ".join(["search options:", *options.__annotations__])
    yield from (f"{key} = {value!r}" for key, value in t2t_jax.Config().flat().items())
    for command, parser in make_parser()._subparsers._group_actions[0].choices.items():
        yield " ".join(
            ["t2t-jax", command, *(flag for a in parser._actions[1:] for flag in a.option_strings or [a.dest])]
        )


def test_public_names_signatures_keys_and_flags_are_the_pinned_ones():
    """Programs depend on every line of the file. Add lines, or optional arguments; change nothing else.

    A new setting needs no line until it is released.
    """
    pinned = (ROOT / "tests" / "public_interface.txt").read_text().splitlines()
    keys = {line.partition(" = ")[0] for line in pinned}
    assert [line for line in public_interface() if " = " not in line or line.partition(" = ")[0] in keys] == pinned


@pytest.mark.slow
def test_using_the_exports_starts_no_backend_changes_no_setting_and_loads_nothing_heavy(trained, tmp_path):
    script = """
import logging, os, sys, t2t_jax
assert "jax" not in sys.modules and "numpy" not in sys.modules
import jax, jax._src.xla_bridge as bridge

def settings():
    return {key: jax.config.values[key] for key in keys}, dict(os.environ), list(logging.root.handlers)

def heavy():
    return sorted({"orbax", "tensorflow", "tensorflow_datasets", "matplotlib", "torch"} & set(sys.modules))

keys, (trained, new, *corpus) = list(jax.config.values), sys.argv[1:]
before = settings()
for name in t2t_jax.__all__:
    getattr(t2t_jax, name)
config = t2t_jax.load_config("finetune").replace({"data.train": [corpus]})
assert t2t_jax.prepare(config, new, init_from=trained)["train"]["pairs"] == 18
assert next(t2t_jax.batches(new)).source.ids.shape == (32, 128)
assert t2t_jax.score_translations(["a b c d"], ["a b c d"])["bleu"] > 99
assert t2t_jax.info("base_ende")["parameters"]
assert not bridge.backends_are_initialized() and heavy() == [] and settings() == before

assert t2t_jax.load(trained).score(["The dog"], ["Der Hund"])[0] < 0
assert heavy() == [] and settings() == before
t2t_jax.average(trained)
print(heavy(), settings() == before)
"""
    arguments = trained, tmp_path / "new", *write_corpus(tmp_path, 20)
    assert finish(spawn(*arguments, program=("-c", script)))[0] == "['orbax'] True\n"


@pytest.mark.slow
def test_translating_loads_no_scorer_no_reader_of_corpora_and_no_table_of_languages(trained):
    script = """
import sys, t2t_jax
t2t_jax.load(sys.argv[1]).translate(["The dog sees the cat."])
print({"sacrebleu", "langcodes", "t2t_jax.corpus", "t2t_jax.documents", "t2t_jax.convert"} & set(sys.modules))
"""
    assert finish(spawn(trained, program=("-c", script)))[0] == "set()\n"


def everything(params, source, target):
    """The model, the cached step and both searches."""
    variables, limits = {"params": params}, source.segments.sum(axis=1) + 1
    cache = MODEL.apply(variables, source, 6, 2, method="start")
    step, options = functools.partial(MODEL.apply, variables, method="step"), {"max_length": 6, "eos_id": 0}
    best = t2t_jax.beam_search(step, cache, limits, beam_size=2, reorder=t2t_jax.Cache.reorder, **options)
    drawn = t2t_jax.sample(step, cache, limits, jax.random.key(0), num_samples=2, top_k=1, **options)
    return MODEL.apply(variables, source, target), best.ids, best.scores, drawn.ids


@functools.cache
def expected():
    return jax.device_get(jax.jit(everything)(PARAMS, *BATCH))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_model_and_searches_run_on_a_users_mesh(kind):
    plain = expected()
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("rows",), (kind,))):
        assert_close(
            jax.jit(everything)(PARAMS, *jax.device_put(BATCH, NamedSharding(mesh, PartitionSpec("rows")))), plain
        )


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_model_and_searches_run_under_vmap_and_pmap(transform):
    mapped = transform(everything, in_axes=(None, 0, 0))
    outputs = (jax.jit(mapped) if transform is jax.vmap else mapped)(PARAMS, *jax.tree.map(lambda x: x[:, None], BATCH))
    assert_close(jax.tree.map(lambda x: np.asarray(x)[:, 0], outputs), expected())


def test_model_and_searches_run_under_shard_map():
    specs = {"in_specs": (parallel.REPLICATED, parallel.ROWS, parallel.ROWS), "out_specs": parallel.ROWS}
    mapped = jax.shard_map(everything, mesh=parallel.make_mesh(jax.devices()), **specs)
    assert_close(jax.jit(mapped)(PARAMS, *BATCH), expected())


@pytest.mark.slow
def test_the_model_trains_inside_an_nnx_model():
    class Outer(nnx.Module):
        def __init__(self):
            self.inner = nnx.bridge.ToNNX(model, rngs=nnx.Rngs(0)).lazy_init(*BATCH)

        def __call__(self, train):
            return t2t_jax.cross_entropy(self.inner(*BATCH, train=train), BATCH.target).loss

    model = dataclasses.replace(MODEL, config=MODEL.config.model_copy(update={"dropout": 0.1}))
    outer = nnx.jit(lambda: Outer())()
    gradients = nnx.jit(nnx.grad(lambda outer: outer(True)))(outer)
    assert len(jax.tree.leaves(gradients)) == len(jax.tree.leaves(PARAMS))
    assert all(np.abs(x).max() > 0 for x in jax.tree.leaves(gradients))


def run_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    return capsys.readouterr().out


@pytest.mark.slow
def test_the_pmap_example_learns_from_the_trainers_batches(capsys):
    assert float(run_example("own_training_loop", capsys).split()[-1]) < 0.1


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_the_rotary_example_passes_the_check_trains_resumes_reloads_and_translates(
    tmp_path, capsys, monkeypatch, caplog
):
    caplog.set_level("INFO", "t2t_jax")
    monkeypatch.setattr("sys.argv", ["", str(tmp_path)])
    assert run_example("rotary", capsys).splitlines()[-1] == "Der Hund hat die Katze gesehen."
    assert "resuming from step 100" in caplog.text


@pytest.mark.slow
def test_the_classifier_example_learns(capsys):
    assert float(run_example("encoder_classifier", capsys).split()[-1]) > 0.95


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_the_distillation_example_brings_a_student_near_its_teacher_and_logs_that(
    trained, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("sys.argv", ["", str(trained), str(tmp_path)])
    bleu = float(run_example("distil", capsys).split()[-1])
    divergence = logged(tmp_path, "objective/kl")
    assert bleu > 80 and 0 < divergence[250] < divergence[50] / 10


def test_the_search_example_beats_greedy(capsys):
    greedy, beam = run_example("beam_search_other_model", capsys).splitlines()
    assert greedy.endswith("probability 0.20") and beam == "beam 2: a cat, probability 0.40"


@pytest.mark.slow
def test_the_fine_tuning_example_teaches_a_word(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(trained), str(tmp_path)])
    assert run_example("fine_tune", capsys) == "before: Das Pferd sieht die Katze.\nafter: Der Gaul sieht die Katze.\n"
