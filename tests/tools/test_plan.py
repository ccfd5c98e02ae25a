import json
import math
import os
import re
import subprocess

import pytest

import t2t_jax
from t2t_jax.tools.plan import describe
from t2t_jax.tools.plan.hlo import Program
from t2t_jax.tools.plan.targets import GpuMachine, TpuSlice
from tests.support import ROOT

ONE_LAYER = [
    *("model.num_layers=1", "model.d_model=128", "model.d_ff=128", "model.num_heads=2"),
    *("vocab.size=512", "data.max_length=128", "train.batch_tokens=2048"),
]
TPU_PROGRAM = """HloModule step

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
  %g = f32[8]{0} get-tuple-element(%w), index=0
  ROOT %s = f32[2]{0} reduce-scatter(%g), replica_groups={{0,1,2,3}}
}
"""
GPU_PROGRAM = """HloModule step

%inside (p: f32[100]) -> f32[100] {
  %p = f32[100]{0} parameter(0)
  ROOT %e = f32[100]{0} exponential(%p)
}

%test (s: (f32[100])) -> pred[] {
  %limit = s32[] constant(9)
}

%body (s: (f32[100])) -> (f32[100]) {
  %x = f32[100]{0} get-tuple-element(%s), index=0
  %y = f32[100]{0} fusion(%x), kind=kLoop, calls=%inside
}

ENTRY %main (p: bf16[2,8]) -> f32[2] {
  %p = bf16[2,8]{1,0} parameter(0)
  %mask = pred[16]{0} parameter(1)
  %flat = bf16[16]{0} bitcast(%p)
  %c = (bf16[16]{0}, /*index=1*/u8[4]{0}) custom-call(%flat, /*index=1*/%mask), metadata={op_name="jit(step)/a(b)"}
  %w = (f32[100]) while(%t), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"2"}}
}
"""


def test_loop_trips_are_multiplied_in_and_a_collective_counts_once():
    program = Program(TPU_PROGRAM)
    assert program.cycles() == 307
    assert program.collectives() == {"all-gather": 128, "all-reduce": 108, "reduce-scatter": 32}


def test_traffic_is_each_kernels_operands_and_results_but_not_what_happens_inside_a_fusion():
    program = Program(GPU_PROGRAM)
    assert (program.kernels(), program.memory_traffic()) == (1 + 2, (32 + 16 + 36) + 2 * 800)


def test_slice_names_give_googles_topologies():
    shapes = [TpuSlice.parse(name).shape for name in ("v4-8", "v4-32", "v5litepod-8", "v5e-32", "v5p-16", "v6e-256")]
    assert shapes == [[2, 2, 1], [2, 2, 4], [2, 4], [4, 8], [2, 2, 2], [16, 16]]


@pytest.mark.parametrize("name", ["h100-0", "h100-16", "v5e-8", "b200", ""])
def test_an_unknown_gpu_is_refused_with_the_known_ones(cli, name):
    assert "expected t4, a100, h100" in cli("plan", "base_ende", "--gpu", name, status=2).err


def compiler(variable, target):
    """Runs the interpreter that has a compiler, without a network where the system allows that."""
    if not (python := os.environ.get(variable)):
        pytest.skip(f"{variable} is not set")
    can_isolate = subprocess.run("unshare -n true", shell=True, capture_output=True).returncode == 0
    environment = os.environ | target.environment() | {"PYTHONPATH": str(ROOT), "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}

    def run(*args):
        command = [*(["unshare", "-n"] if can_isolate else []), python, *map(str, args)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def tpu_python():
    return compiler("T2T_JAX_TPU_PYTHON", TpuSlice.parse("v5e-8"))


@pytest.fixture
def gpu_python():
    return compiler("T2T_JAX_GPU_PYTHON", GpuMachine.parse("h100"))


def plan_command(*flags, settings):
    return "-m", "t2t_jax", "plan", "base_ende", "--json", *flags, *(f"--set={setting}" for setting in settings)


def assert_one_gather_in_16_bits_and_one_reduction_in_32(figures):
    parameters = t2t_jax.info("base_ende", ONE_LAYER)["parameters"]
    assert figures["collective_bytes"] == pytest.approx(6 * parameters, rel=0.1)


@pytest.mark.slow
def test_plan_compiles_the_training_step_with_the_tpu_compiler(tpu_python):
    once, often = (
        tpu_python(*plan_command("--tpu=v5e-8", settings=[*ONE_LAYER, "train.micro_batch_tokens=256", *more]))
        for more in ([], ["train.batch_tokens=16384"])
    )
    assert once["fits"] and (once["tokens_per_update"], once["devices"], often["micro_batches"]) == (2048, 8, 8)
    for figures in (once, often):
        assert_one_gather_in_16_bits_and_one_reduction_in_32(figures)
    assert 4 < often["estimated_step_seconds"] / once["estimated_step_seconds"] < 10
    assert once["estimated_step_seconds"] > once["matmul_floor_seconds"] and "estimate" in describe(once)


@pytest.mark.slow
def test_search_and_scoring_compile_with_the_tpu_compiler(tpu_python):
    for program in tpu_python("-m", "tests.tools.compile_for_target", "v5e-8", *ONE_LAYER).values():
        assert "estimated_cycles" in program and "all-reduce" not in program


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "dtype", "kernel"), [("t4", "float32", "plain"), ("h100-8", "bfloat16", "cudnn")])
def test_the_training_step_the_search_and_scoring_compile_for_a_gpu(gpu_python, tmp_path, gpu, dtype, kernel):
    settings = [*ONE_LAYER, "train.micro_batch_tokens=128"]
    figures = gpu_python(*plan_command("--gpu", gpu, "--hlo", tmp_path / "step.hlo", settings=settings))
    assert figures["fits"] and (figures["dtype"], figures["attention_kernel"]) == (dtype, kernel)
    assert figures["micro_batches"] * figures["devices"] == 16 and "not a measurement" in describe(figures)
    step = (tmp_path / "step.hlo").read_text()
    assert Program(step).memory_traffic() == figures["memory_traffic_bytes"] > 0
    assert ("__cudnn$fmha" in step) == (kernel == "cudnn")
    if figures["devices"] > 1:
        assert_one_gather_in_16_bits_and_one_reduction_in_32(figures)
    others = gpu_python("-m", "tests.tools.compile_for_target", gpu, *ONE_LAYER)
    assert " while(" in others["search"] and " fusion(" in others["score"]
    assert all("all-reduce" not in text and ("bf16[" in text) == (dtype == "bfloat16") for text in others.values())


@pytest.mark.slow
def test_a_second_pass_keeps_no_float32_logits_on_a_gpu(gpu_python, tmp_path):
    settings = [*ONE_LAYER, "vocab.size=4096", "train.objective=simcut", "train.both_directions_steps=1"]
    figures = gpu_python(*plan_command("--gpu=h100", "--hlo", tmp_path / "step.hlo", settings=settings))
    entry = (tmp_path / "step.hlo").read_text().partition("\nENTRY ")[2]  # without what happens inside a kernel

    def largest(dtype):
        return max(math.prod(map(int, sizes.split(","))) for sizes in re.findall(rf"\b{dtype}\[([\d,]+)\]", entry))

    logits, embedding_table = 2048 * 4096, 4096 * 512
    assert largest("bf16") >= logits and largest("f32") <= embedding_table
    assert figures["bytes_by_formula"] >= figures["bytes_per_device"]


@pytest.mark.slow
def test_base_on_an_h100_moves_at_most_60_gb_and_the_memory_formula_is_a_close_upper_bound(gpu_python):
    figures = gpu_python(*plan_command("--gpu=h100", settings=[]))
    assert figures["tokens_per_update"] == 24_576 and figures["memory_traffic_bytes"] <= 60e9
    assert 1 <= figures["bytes_by_formula"] / figures["bytes_per_device"] < 1.3
