import json
import os
import subprocess

import jax
import numpy as np
import pytest

import t2t_jax
from t2t_jax import parallel
from t2t_jax.inference import batching
from t2t_jax.model.transformer import param_shapes
from t2t_jax.tools.hlo import program_cost
from t2t_jax.tools.plan import _parse, compiler_environment, describe, trace_step
from t2t_jax.training.layout import Layout
from tests.support import ROOT

ONE_LAYER = [
    *("model.num_layers=1", "model.d_model=128", "model.d_ff=128", "model.num_heads=2", "model.dtype=bfloat16"),
    *("vocab.size=512", "data.max_length=128", "train.batch_tokens=2048"),
]
PROGRAM = """HloModule step

%gather.1 (p: bf16[2,8]) -> bf16[8,8] {
  ROOT %g = bf16[8,8]{1,0:T(8,128)(2,1)} all-gather(%p), replica_groups={{0,1,2,3}}, frontend_attributes={chain_id="0"}
}

%test (s: (s32[])) -> pred[] {
  %limit = s32[]{:T(128)} constant(3)
}

%turn (s: (s32[])) -> (s32[]) {
  %f = f32[8]{0} fusion(%x), kind=kLoop, backend_config={"window_config":{"estimated_cycles":"100"}}
  %r = (f32[8]{0}, f32[]) all-reduce(%f, %y), replica_groups={{0,1,2,3}}
}

ENTRY %main (p: f32[2]) -> f32[2] {
  %a = bf16[8,8]{1,0} fusion(%p), kind=kCustom, calls=%gather.1, backend_config={"estimated_cycles":"7"}
  %b = bf16[8,8]{1,0} fusion(%a), kind=kCustom, calls=%gather.1
  %w = (s32[]) while(%t), condition=%test, body=%turn
  ROOT %s = f32[2]{0} reduce-scatter(%w), replica_groups={{0,1,2,3}}
}
"""


def test_loop_trips_are_multiplied_in_and_a_collective_counts_once():
    assert program_cost(PROGRAM) == {"cycles": 307, "all-gather": 128, "all-reduce": 108, "reduce-scatter": 32}


def test_slice_names_give_googles_topologies():
    shapes = [_parse(name)[1] for name in ("v4-8", "v4-32", "v5litepod-8", "v5e-32", "v5p-16", "v6e-256")]
    assert shapes == [[2, 2, 1], [2, 2, 4], [2, 4], [4, 8], [2, 2, 2], [16, 16]]


def trace_search(config, mesh):
    model = t2t_jax.Transformer(config.model, config.vocab.size)
    shapes, rows = param_shapes(model), jax.NamedSharding(mesh, parallel.ROWS)
    params = parallel.with_shardings(shapes, parallel.state_shardings(shapes, mesh, False))
    ids, numbers = (jax.ShapeDtypeStruct(shape, np.int32, sharding=rows) for shape in ((64, 16), (64,)))
    search = batching.Search(model, config.decode, eos_id=0)
    return batching.compiled_search.trace(search, mesh, params, t2t_jax.Tokens(ids, ids, ids), numbers, None)


def test_the_training_step_and_the_search_lower_for_cuda():
    config, mesh = t2t_jax.load_config("base_ende", ONE_LAYER), parallel.make_mesh(jax.devices())
    step = trace_step(config, mesh, Layout(2, 2)).lower(lowering_platforms=("cuda",)).as_text()
    assert all(operation in step for operation in ("all_gather", "reduce_scatter", "bf16"))
    assert "while" in trace_search(config, mesh).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def tpu_python():
    """Runs the interpreter that has the tpu extra, without a network where the system allows that."""
    if not (python := os.environ.get("T2T_JAX_TPU_PYTHON")):
        pytest.skip("T2T_JAX_TPU_PYTHON is not set")
    isolate = (
        ["unshare", "-n"] if subprocess.run("unshare -n true", shell=True, capture_output=True).returncode == 0 else []
    )
    environment = (
        os.environ | compiler_environment("v5e-8") | {"PYTHONPATH": str(ROOT), "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    )

    def run(*args):
        done = subprocess.run([*isolate, python, *args], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_plan_compiles_the_training_step_with_the_tpu_compiler(tpu_python):
    def plan(*more):
        settings = (f"--set={setting}" for setting in (*ONE_LAYER, "train.micro_batch_tokens=256", *more))
        return json.loads(tpu_python("-m", "t2t_jax", "plan", "base_ende", "--tpu", "v5e-8", "--json", *settings))

    once, often = plan(), plan("train.batch_tokens=16384")
    assert once["fits"] and (once["tokens_per_update"], once["devices"], often["micro_batches"]) == (2048, 8, 8)
    parameters = t2t_jax.info("base_ende", ONE_LAYER)["parameters"]
    for figures in (once, often):  # one gather in 16 bits and one reduction in 32, however many turns
        assert figures["collective_bytes"] == pytest.approx(6 * parameters, rel=0.1)
    assert 4 < often["estimated_step_seconds"] / once["estimated_step_seconds"] < 10
    assert once["estimated_step_seconds"] > once["matmul_floor_seconds"] and "estimate" in describe(once)


@pytest.mark.slow
def test_the_beam_search_compiles_with_the_tpu_compiler(tpu_python):
    script = """
from t2t_jax.tools.plan import slice_mesh
from tests.tools.test_plan import ONE_LAYER, t2t_jax, trace_search
print(trace_search(t2t_jax.load_config("base_ende", ONE_LAYER), slice_mesh("v5e-8")).lower().compile().as_text())
"""
    program = tpu_python("-c", script)
    assert "estimated_cycles" in program and "all-reduce" not in program
