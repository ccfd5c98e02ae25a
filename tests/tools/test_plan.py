import collections
import functools
import json
import math
import os
import re
import subprocess

import pytest

import t2t_jax
from t2t_jax.devices.hardware import CARDS, Link, Peak
from t2t_jax.model.cost import update_flops
from t2t_jax.tools.plan import describe
from t2t_jax.tools.plan.hlo import Program
from t2t_jax.tools.plan.targets import GpuMachine, TpuSlice
from t2t_jax.tools.plan.timing import COLLECTIVE_START_SECONDS, LAUNCH_SECONDS, REACHED, gpu_seconds
from tests.support import ROOT

ONE_LAYER = [
    *("model.num_layers=1", "model.d_model=128", "model.d_ff=128", "model.num_heads=2"),
    *("vocab.size=512", "data.max_length=128", "train.batch_tokens=2048"),
]
WITHOUT_OURS = ["model.attention_kernel=cudnn", "model.fused_kernels=none"]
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
PRODUCTS_PROGRAM = """HloModule step

%inner (a: f32[10,20], b: f32[20,30]) -> f32[10,30] {
  %a = f32[10,20]{1,0} parameter(0)
  %b = f32[20,30]{1,0} parameter(1)
  %a16 = f16[10,20]{1,0} convert(%a)
  %b16 = f16[20,30]{1,0} convert(%b)
  ROOT %d = f32[10,30]{1,0} dot(%a16, %b16), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%outer (a: f32[10,20], b: f32[20,30]) -> f32[10,30] {
  ROOT %f = f32[10,30]{1,0} fusion(%a, %b), kind=kCustom, calls=%inner
}

ENTRY %main () -> f32[2] {
  %a = f32[10,20]{1,0} parameter(0)
  %b = f32[20,30]{1,0} parameter(1)
  %triton = f32[10,30]{1,0} fusion(%a, %b), kind=kCustom, calls=%outer
  %cublas = (f32[20,30]{1,0}, s8[4]{0}) custom-call(%a, %triton), backend_config={"lhs_contracting_dimensions":["0"]}
  %exp = f32[20,30]{1,0} exponential(%b)
}
"""
ATTENTION_PROGRAM = """HloModule step

ENTRY %main () -> f32[2] {
  %q = bf16[2,10,3,8]{3,2,1,0} parameter(0)
  %k = bf16[2,20,3,8]{3,2,1,0} parameter(1)
  %a = (bf16[2,3,10,8]{3,1,2,0}) custom-call(%q, %k, %k), backend_config={"cudnn_fmha_backend_config": {"PASS": {}}}
}
"""
TRITON_PROGRAM = """HloModule step

ENTRY %main () -> f32[2] {
  %q = bf16[100]{0} parameter(0)
  %a = (f32[10]{0}) custom-call(%q, %q), frontend_attributes={flops="700",triton_kernel="product"}
  %b = f32[10]{0} get-tuple-element(%a), index=0, frontend_attributes={flops="700",triton_kernel="product"}
}
"""
REDUCING_PROGRAM = """HloModule step

ENTRY %main () -> f32[2] {
  %p = f32[1000]{0} parameter(0)
  %start = f32[1000]{0} all-reduce-start(%p)
  %done = f32[1000]{0} all-reduce-done(%start)
  %gather = f32[4000]{0} all-gather(%done)
}
"""
TOY_CARD = CARDS["t4"]._replace(peak=Peak(float16=1000, float32=100), bandwidth=1000, link=Link(125, latency=0.5))


def test_loop_trips_are_multiplied_in_and_a_collective_counts_once():
    program = Program(TPU_PROGRAM)
    assert program.cycles() == 307
    assert program.collectives() == {"all-gather": 128, "all-reduce": 108, "reduce-scatter": 32}


def test_traffic_is_each_kernels_operands_and_results_but_not_what_happens_inside_a_fusion():
    program = Program(GPU_PROGRAM)
    assert (program.kernels(), program.memory_traffic()) == (1 + 2, (32 + 16 + 36) + 2 * 800)


def test_flops_are_read_from_nested_fusions_and_cublas_by_their_operands_type():
    assert Program(PRODUCTS_PROGRAM).flops() == {"float16": 2 * 10 * 20 * 30, "float32": 2 * 20 * 10 * 30}


@pytest.mark.parametrize(("name", "products"), [("bmm1_dot_dimension_numbers", 2), ("bmm1_grad_gemm1_dot", 5)])
def test_fused_attention_is_two_products_forward_and_five_back(name, products):
    assert Program(ATTENTION_PROGRAM.replace("PASS", name)).flops() == {"bfloat16": products * 2 * 2 * 3 * 10 * 20 * 8}


def test_each_kernel_takes_the_longer_of_its_own_two_bounds():
    bandwidth, arithmetic = REACHED["xla"]
    in_float16, in_float32, only_memory = 12 / arithmetic, 120 / arithmetic, 4.8 / bandwidth
    seconds = gpu_seconds(Program(PRODUCTS_PROGRAM), TOY_CARD, cards=1)
    assert seconds == pytest.approx((in_float16 + in_float32 + only_memory, 3 * LAUNCH_SECONDS, 0))
    seconds = gpu_seconds(Program(GPU_PROGRAM), TOY_CARD, cards=1)
    assert seconds == pytest.approx((1.684 / bandwidth, 3 * LAUNCH_SECONDS, 0))


def test_a_kernel_of_ours_states_its_flops_and_reads_an_array_once():
    [kernel] = Program(TRITON_PROGRAM).each_kernel()
    assert (kernel.maker, kernel.bytes, kernel.flops) == ("triton", 200 + 40, {"bfloat16": 700})


def test_collectives_cost_a_ring_and_are_not_also_kernels():
    reduce, gather = 6 * (0.5 + 1000 / 100), 3 * (0.5 + 4000 / 100)
    seconds = gpu_seconds(Program(REDUCING_PROGRAM), TOY_CARD, cards=4)
    assert seconds == pytest.approx((0, 0, reduce + gather + 2 * COLLECTIVE_START_SECONDS), rel=1e-9)
    assert gpu_seconds(Program(REDUCING_PROGRAM), TOY_CARD, cards=1).collectives == 0


def test_slice_names_give_googles_topologies():
    shapes = [TpuSlice.parse(name).shape for name in ("v4-8", "v4-32", "v5litepod-8", "v5e-32", "v5p-16", "v6e-256")]
    assert shapes == [[2, 2, 1], [2, 2, 4], [2, 4], [4, 8], [2, 2, 2], [16, 16]]


@pytest.mark.parametrize("name", ["h100-0", "h100-16", "v5e-8", "b200", ""])
def test_an_unknown_gpu_is_refused_with_the_known_ones(cli, name):
    assert "expected t4, a100, h100, l4, v100, rtx4090" in cli("plan", "base_ende", "--gpu", name, status=2).err


def test_a_plan_of_fine_tuning_needs_the_initial_model(cli):
    assert "name it with --init-from" in cli("plan", "finetune", "--gpu", "t4", status=2).err


RAISES = """
import atexit, sys
from jax.experimental import topologies
def fail(**arguments):
    raise RuntimeError("no such card\\nin two lines")
topologies.get_topology_desc = fail
atexit.register(print, "a last warning", file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("last_words", "ending", "cause"),
    [
        ("", RAISES, "RuntimeError: no such card\nin two lines"),
        ("F0102 03:04:05.6 78 a.cc:9] Check failed: ok\n    @ 0x7f", "os.kill(os.getpid(), 15)", "Check failed: ok"),
        ("2026-01-02 03:04:05.6: F a.cc:9] Check failed: ok\n    @ 0x7f", "os._exit(1)", "Check failed: ok"),
        ("LLVM ERROR: Cannot select\nIn function: f", "os._exit(1)", "Cannot select"),
        (
            "a warning",
            "os.kill(os.getpid(), 9)",
            "killed (SIGKILL), most likely because this machine ran out of memory",
        ),
        ("a warning", "os.kill(os.getpid(), 15)", "ended by signal 15"),
        ("a warning", "os._exit(3)", "exited with status 3"),
    ],
    ids=["exception", "fatal line", "older fatal line", "llvm", "killed", "signal", "status"],
)
def test_a_failed_compile_gives_its_cause(tmp_path, monkeypatch, last_words, ending, cause):
    (tmp_path / "sitecustomize.py").write_text(f"import os\nos.write(2, {last_words.encode()})\n{ending}")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    monkeypatch.setattr(GpuMachine, "require_compiler", lambda self: None)
    with pytest.raises(t2t_jax.InputError, match=r"^cannot compile for h100: ") as error:
        t2t_jax.plan(t2t_jax.load_config("base_ende"), gpu="h100")
    assert cause in str(error.value) and not re.search("last warning|0x7f|In function", str(error.value))


def compiler(python, target):
    """Runs an interpreter that has a compiler, without a network where the system allows that."""
    can_isolate = subprocess.run("unshare -n true", shell=True, capture_output=True).returncode == 0
    environment = os.environ | target.environment() | {"PYTHONPATH": str(ROOT), "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    environment.pop("XLA_FLAGS", None)  # which may be those of another JAX
    environment.pop("TRITON_INTERPRET")

    def run(*args):
        command = [*(["unshare", "-n"] if can_isolate else []), python, *map(str, args)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def interpreters(variable):
    if not (paths := os.environ.get(variable)):
        pytest.skip(f"{variable} is not set")
    return paths.split(os.pathsep)


@pytest.fixture
def tpu_python():
    return compiler(interpreters("T2T_JAX_TPU_PYTHON")[0], TpuSlice.parse("v5e-8"))


@functools.cache
def gpu_compiler(python):
    """It remembers its answers, so that tests can share a compile."""
    return functools.cache(compiler(python, GpuMachine.parse("h100")))


@pytest.fixture
def gpu_python():
    return gpu_compiler(interpreters("T2T_JAX_GPU_PYTHON")[0])


@pytest.fixture(params=range(len(os.environ.get("T2T_JAX_GPU_PYTHON", "").split(os.pathsep))), ids="python{}".format)
def each_gpu_python(request):
    """Such as one with the oldest JAX that we allow, and one with the newest."""
    return gpu_compiler(interpreters("T2T_JAX_GPU_PYTHON")[request.param])


def plan_command(*flags, settings, preset="base_ende"):
    return "-m", "t2t_jax", "plan", preset, "--json", *flags, *(f"--set={setting}" for setting in settings)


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
    assert once["step_seconds_parts"] == {"kernels": once["estimated_step_seconds"], "launches": 0, "collectives": 0}


@pytest.mark.slow
def test_search_and_scoring_compile_with_the_tpu_compiler(tpu_python):
    for program in tpu_python("-m", "tests.tools.compile_for_target", "v5e-8", *ONE_LAYER).values():
        assert "estimated_cycles" in program and "all-reduce" not in program


def collectives_in(program):
    return set(re.findall(r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)[-a-z]*\(", program))


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "dtype", "kernel"), [("t4", "float16", "plain"), ("h100-8", "bfloat16", "cudnn")])
def test_the_training_step_compiles_for_a_gpu(each_gpu_python, tmp_path, gpu, dtype, kernel):
    settings = [*ONE_LAYER, "train.micro_batch_tokens=128", *(WITHOUT_OURS if kernel == "cudnn" else [])]
    figures = each_gpu_python(*plan_command("--gpu", gpu, "--hlo", tmp_path / "step.hlo", settings=settings))
    devices, step = figures["devices"], (tmp_path / "step.hlo").read_text()
    assert figures["fits"] and (figures["dtype"], figures["attention_kernel"]) == (dtype, kernel)
    assert figures["micro_batches"] * devices == 16
    assert ("__cudnn$fmha" in step) == (kernel == "cudnn")
    assert bool(collectives_in(step)) == (devices > 1)
    if devices > 1:
        assert_one_gather_in_16_bits_and_one_reduction_in_32(figures)

    # Each micro-batch reads the weights in 16 bits, forward and back, and adds to their gradients in 32.
    least_traffic = figures["micro_batches"] * (2 + 2 + 8) * t2t_jax.info("base_ende", ONE_LAYER)["parameters"]
    assert least_traffic < figures["memory_traffic_bytes"]
    config = t2t_jax.load_config("base_ende", settings)
    scores_again = 3 * 16 * 2 * 128**3 if kernel == "cudnn" else 0  # in three attentions, for 16 rows
    [(product_dtype, flops)] = figures["matmul_flops"].items()
    padding = devices * flops / (update_flops(config, 512) + scores_again)  # a fast form may add a few columns
    assert product_dtype == dtype and 1 <= padding < 1.03

    parts = figures["step_seconds_parts"]
    assert list(parts) == ["kernels", "launches", "collectives"] and (parts["collectives"] > 0) == (devices > 1)
    assert sum(parts.values()) == pytest.approx(figures["estimated_step_seconds"])
    assert parts["kernels"] > figures["matmul_floor_seconds"] > 0
    text = describe(figures)
    assert figures["disk_bytes"] > 0 and "disk: up to" in text
    assert "not a measurement" in text
    assert all(re.search(rf"{part} +{seconds * 1e3:.1f} ms", text) for part, seconds in parts.items())


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "preset"), [("a100", "base_ende"), ("l4", "base_ende"), ("h100-8", "base_enfr_fast")])
def test_the_whole_update_compiles_with_our_kernels(each_gpu_python, tmp_path, gpu, preset):
    settings = ["model.num_layers=1"]
    figures = each_gpu_python(*plan_command("--gpu", gpu, "--hlo", tmp_path / "hlo", settings=settings, preset=preset))
    assert figures["fits"] and "triton attention + feed_forward + loss + residual" in describe(figures)
    calls = collections.Counter(re.findall(r' custom-call\(.*triton_kernel="(\w+)"', (tmp_path / "hlo").read_text()))
    wanted = {"attention_forward": 3, "attention_backward": 3, "residual_forward": 5, "residual_backward": 5}
    wanted |= {"relu_backward": 2} if preset == "base_ende" else {"swiglu_backward": 2, "rotary": 4}
    assert calls == wanted | {"exponentials": 1}


@pytest.mark.slow
def test_a_launch_of_several_updates_compiles_with_our_kernels(each_gpu_python):
    loops = inside_loops(each_gpu_python("-m", "tests.tools.compile_kernels", "h100-8", "launch"))
    assert "attention_backward" in loops and "all-reduce" in loops and " conditional(" not in loops


@pytest.mark.slow
def test_every_kind_of_head_fits_the_shared_memory_of_the_smallest_card(gpu_python):
    kinds = [f"model.num_heads={heads}" for heads in (1, 2, 32)]
    kinds += ["model.d_k=16 data.max_length=255 data.max_target_length=77 model.dtype=float16"]
    kinds += ["model.num_heads=4 model.num_kv_heads=2 model.positions=relative"]
    asked = gpu_python("-m", "tests.tools.compile_kernels", "l4", *kinds)
    assert list(asked) == kinds and all("attention_backward" in kernels for kernels in asked.values())
    assert max(size for kernels in asked.values() for size in kernels.values()) <= CARDS["l4"].shared_memory_per_block


@pytest.mark.slow
def test_sharded_weights_are_gathered_in_parts_once_forward_and_once_back(gpu_python, tmp_path):
    deep = ["model.num_layers=4", "model.d_model=1024", "model.d_ff=4096", "vocab.size=512", "train.batch_tokens=256"]
    settings = [*deep, "data.max_length=32", "train.shard_weights=true"]
    gpu_python(*plan_command("--gpu=a100-8", "--hlo", tmp_path / "hlo", settings=settings))
    collectives = Program((tmp_path / "hlo").read_text()).each_collective()
    gathers = [each.bytes for each in collectives if each.kind == "all-gather"]
    in_16_bits = 2 * t2t_jax.info("base_ende", deep)["parameters"]
    assert sum(gathers) == pytest.approx(2 * in_16_bits, rel=0.01) and max(gathers) < in_16_bits / 4


@pytest.mark.slow
def test_a_plan_of_fine_tuning_takes_the_shape_of_the_initial_model(gpu_python):
    t5, settings = ROOT / "tests/stored/a814a53/t5", ["train.lora_rank=2", "train.batch_tokens=256"]
    figures = gpu_python(*plan_command("--gpu=t4", "--init-from", t5, settings=settings, preset="finetune"))
    assert figures["fits"] and figures["disk_bytes"] < 5e6  # the paper's base model alone takes 250 MB


@pytest.mark.slow
def test_the_training_step_compiles_for_a_v100_although_cuda_13_has_dropped_it(gpu_python):
    figures = gpu_python(*plan_command("--gpu=v100", settings=ONE_LAYER))
    assert figures["fits"] and list(figures["matmul_flops"]) == ["float16"]


# No activation of the search has as many elements as one of these weights.
WIDTH, INNER_WIDTH, HEADS_WIDTH, VOCABULARY = 88, 152, 2 * 56, 520
ODD_SIZES = [
    *("model.num_layers=1", f"model.d_model={WIDTH}", f"model.d_ff={INNER_WIDTH}", f"vocab.size={VOCABULARY}"),
    *("model.num_heads=2", "model.d_k=56", "model.d_v=56", "data.max_length=128"),
]


def search_and_scoring(python, gpu):
    return python("-m", "tests.tools.compile_for_target", gpu, *ODD_SIZES)


def inside_loops(program):
    """The text of each computation that a loop runs, directly or not."""
    computations = dict(re.findall(r"^%(\S+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    waiting, found = re.findall(r"body=%([^\s,]+)", program), {}
    while waiting:
        if (name := waiting.pop()) in computations and name not in found:
            found[name] = computations[name]
            waiting += re.findall(r"%([^\s,(){}]+)", found[name])
    return "".join(found.values())


@pytest.mark.slow
def test_the_search_and_scoring_compile_for_a_t4(gpu_python):
    programs = search_and_scoring(gpu_python, "t4")
    assert " while(" in programs["search"] and " fusion(" in programs["score"]
    assert not any("bf16[" in text for text in programs.values())


@pytest.mark.slow
def test_eight_cards_search_and_score_without_collectives(each_gpu_python):
    programs = search_and_scoring(each_gpu_python, "h100-8")
    assert " while(" in programs["search"] and " fusion(" in programs["score"]
    for text in programs.values():
        assert "num_partitions=8" in text and "bf16[" in text and not collectives_in(text)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["search", "fast search"])
def test_the_search_casts_no_weights_inside_its_loops(each_gpu_python, name):
    loops = inside_loops(search_and_scoring(each_gpu_python, "h100-8")[name])
    weights = {WIDTH * size for size in (VOCABULARY, INNER_WIDTH, HEADS_WIDTH, 2 * HEADS_WIDTH, 3 * HEADS_WIDTH)}
    casts = set(re.findall(r"= b?f16\[([\d,]+)\]\S* convert\(", loops))
    assert casts and not {shape for shape in casts if math.prod(map(int, shape.split(","))) in weights}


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
def test_base_on_an_h100_takes_at_most_750_kernels_and_45_gb(each_gpu_python):
    """Products are cuBLAS calls, as on a real card, so no pass over the logits is counted as fused into one."""
    figures = each_gpu_python(*plan_command("--gpu=h100", settings=[]))
    assert figures["tokens_per_update"] == 24_576 and figures["kernels"] <= 750
    assert figures["memory_traffic_bytes"] <= 45e9
    # The count is no empty one: all that is kept for the backward pass is written, and later read.
    assert figures["memory_traffic_bytes"] > 2 * figures["bytes_per_device"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "settings", "measured"),
    [("base_ende", WITHOUT_OURS, 31.4e-3), ("big_ende", ["model.fused_kernels=residual"], 64.8e-3)],
)
def test_the_estimate_is_within_15_percent_of_what_an_h100_took(gpu_python, preset, settings, measured):
    """The time with our attention and residual kernels is that of their prototypes."""
    figures = gpu_python(*plan_command("--gpu=h100", settings=settings, preset=preset))
    assert figures["estimated_step_seconds"] == pytest.approx(measured, rel=0.15)


@pytest.mark.slow
def test_the_formulas_for_memory_and_flops_are_close_to_the_compiled_base_model(gpu_python):
    config = t2t_jax.load_config("base_ende")
    for settings in ([], WITHOUT_OURS):
        figures = gpu_python(*plan_command("--gpu=h100", settings=settings))
        assert 1 <= figures["bytes_by_formula"] / figures["bytes_per_device"] < 1.3
    assert 1 <= figures["matmul_flops"]["bfloat16"] / update_flops(config, config.vocab.size) < 1.03


@pytest.mark.slow
def test_base_on_eight_h100s_takes_at_most_1250_kernels(gpu_python):
    figures = gpu_python(*plan_command("--gpu=h100-8", settings=[]))
    assert figures["tokens_per_update"] == 24_576 and figures["kernels"] <= 1250


@pytest.mark.slow
def test_a_t4_takes_float16_and_under_a_third_of_the_time_of_float32(gpu_python):
    auto, float32 = (
        gpu_python(*plan_command("--gpu=t4", settings=["model.num_layers=1", f"model.dtype={dtype}"]))
        for dtype in ("auto", "float32")
    )
    assert auto["fits"] and auto["dtype"] == "float16" and list(auto["matmul_flops"]) == ["float16"]
    assert auto["estimated_step_seconds"] < float32["estimated_step_seconds"] / 3
