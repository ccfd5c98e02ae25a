"""Compiles a run's real training step for a target, and reads its cost off the result."""

import re
from pathlib import Path
from typing import Any

import jax
from jax.extend.mlir import ir

from t2t_jax.config import Config
from t2t_jax.devices.hardware import Device, published_peak
from t2t_jax.kernels.needs import Workload, with_kernels
from t2t_jax.model.cost import activation_bytes, update_flops
from t2t_jax.tools.plan.hlo import Program
from t2t_jax.tools.plan.targets import CHIPS, GPU_MEMORY_SHARE, GpuMachine, Target
from t2t_jax.tools.plan.timing import StepSeconds, gpu_seconds, product_rate
from t2t_jax.training.disk import planned_bytes
from t2t_jax.training.kernel_choice import suited_kernels
from t2t_jax.training.launches import trace_update
from t2t_jax.training.layout import choose_layout, parameter_bytes, settle_dtype
from t2t_jax.training.update import build_training

ONLY_IF_IT_COMPILES = ("bytes_per_device", "collective_bytes", "estimated_step_seconds", "step_seconds_parts")
EMPTY_CALL = "AllocateBuffer"  # the custom call for which XLA builds nothing


def settle_for_target(config: Config, device: Device) -> Config:
    """As `train` settles it, but for the trial, which every kernel is taken to pass."""
    config = settle_dtype(config, device)
    kernels, _ = suited_kernels(Workload.of(config), device)
    return with_kernels(config, kernels)


def compile_for(config: Config, target: Target, hlo_file: Path) -> dict[str, Any]:
    mesh = target.mesh()
    device, vocab_size = mesh.devices[0], config.vocab.size
    config = settle_for_target(config, device)
    on_gpu = isinstance(target, GpuMachine)
    memory = int(device.device_memory_bytes_limit * (GPU_MEMORY_SHARE if on_gpu else 1))
    layout = choose_layout(config, vocab_size, mesh.size, memory, device.platform)
    activations = layout.micro_rows * activation_bytes(config, vocab_size, device.platform)
    figures = {
        "tpu": None if on_gpu else target.name,
        "gpu": target.name if on_gpu else None,
        "devices": mesh.size,
        "dtype": config.model.dtype,
        "attention_kernel": config.model.attention_kernel,
        "fused_kernels": config.model.fused_kernels,
        "tokens_per_update": config.rows_per_update * config.data.row_lengths[1],
        **layout._asdict(),
        "bytes_available": memory,
        "bytes_by_formula": activations + parameter_bytes(config, vocab_size, mesh.size),
        "disk_bytes": planned_bytes(config),
    }
    training = build_training(config, vocab_size, mesh, layout.micro_batches)
    try:
        compiled = _with_cudnn_unbuilt(trace_update(training, config, mesh, layout).lower()).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return (
            figures
            | dict.fromkeys(ONLY_IF_IT_COMPILES)
            | {"fits": False, "compiler_message": str(error).splitlines()[0]}
        )

    text = _with_cudnn_named(compiled.as_text() or "")
    hlo_file.write_text(text, encoding="utf-8")
    program, needed = Program(text), _memory_needed(compiled)
    if isinstance(target, GpuMachine):
        figures |= {
            "memory_traffic_bytes": program.memory_traffic(),
            "kernels": program.kernels(),
            "matmul_flops": program.flops(),
        }
        peak: float | None = product_rate(target.card, config.model.dtype)
        parts = gpu_seconds(program, target.card, target.cards)
    else:
        peak = published_peak(device, "bfloat16")
        # A TPU runs the program as a whole, with no launches. Its compiler has no estimate for collectives.
        parts = StepSeconds(kernels=program.cycles() / CHIPS[target.generation].clock, launches=0.0, collectives=0.0)
    floor = update_flops(config, vocab_size) / (mesh.size * peak) if peak else 0.0
    collectives = program.collectives() if mesh.size > 1 else {}
    return figures | {
        "fits": needed <= memory,
        "bytes_per_device": needed,
        "collectives": collectives,
        "collective_bytes": sum(collectives.values()),
        "estimated_step_seconds": sum(parts),
        "step_seconds_parts": parts._asdict(),
        "estimated_run_seconds": sum(parts) * config.train.steps,
        "matmul_floor_seconds": floor,
    }


def _with_cudnn_unbuilt(lowered: jax.stages.Lowered) -> jax.stages.Lowered:
    """cuDNN cannot build a kernel without a driver. XLA lays out each call's operands and results all the same."""

    def replace(operation: ir.Operation) -> ir.WalkResult:
        attributes = operation.attributes
        is_call = operation.name == "stablehlo.custom_call"
        if is_call and ir.StringAttr(attributes["call_target_name"]).value.startswith("__cudnn"):
            attributes["mhlo.frontend_attributes"] = ir.DictAttr.get({"unbuilt": attributes["call_target_name"]})
            attributes["call_target_name"] = ir.StringAttr.get(EMPTY_CALL)
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    with module.context:
        module.operation.walk(replace)
    return lowered


def _with_cudnn_named(text: str) -> str:
    """The compiled program with cuDNN's calls under their own names again, as a card would have them."""
    return re.sub(rf'"{EMPTY_CALL}"(.*\bunbuilt=("[^"]+"))', r"\2\1", text)


def _memory_needed(compiled: Any) -> int:
    use = compiled.memory_analysis()
    in_and_out = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return in_and_out + use.temp_size_in_bytes + use.generated_code_size_in_bytes
