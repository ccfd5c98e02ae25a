"""What the devices can do: their number types, their peak speed and their memory."""

import contextlib
import functools
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from t2t_jax.config import ModelConfig

Device = Any  # a jax.Device, or one of a topology that is only compiled for


class Peak(NamedTuple):
    """A device's published FLOP/s in dense matrix products that are summed in float32."""

    bfloat16: float | None = None
    float16: float | None = None
    float32: float | None = None


class Link(NamedTuple):
    """What joins the cards of a machine."""

    bandwidth: float  # in bytes a second, one way
    latency: float  # in seconds, for each step of a ring; from NCCL's own model of time


class Card(NamedTuple):
    """A model of GPU, in enough detail to compile for it. Sizes are in bytes."""

    name: str  # as JAX and nvidia-smi report it
    peak: Peak
    link: Link
    compute_capability: tuple[int, int]
    cores: int  # streaming multiprocessors
    float32_units_per_core: int
    threads_per_core: int
    clock_ghz: float
    memory: int
    bandwidth: int  # a second
    l2_cache: int
    shared_memory_per_core: int
    shared_memory_per_block: int


PCIE_3, PCIE_4 = Link(15.75e9, latency=5.7e-6), Link(31.5e9, latency=5.7e-6)
NVLINK_2, NVLINK_3, NVLINK_4 = Link(150e9, latency=3.4e-6), Link(300e9, latency=3.4e-6), Link(450e9, latency=3.4e-6)
# fmt: off
CARDS = {
    "t4": Card(
        "Tesla T4", Peak(float16=65e12, float32=8.1e12), PCIE_3, compute_capability=(7, 5),
        cores=40, float32_units_per_core=64, threads_per_core=1024, clock_ghz=1.59,
        memory=15_835_660_288, bandwidth=320_064_000_000, l2_cache=4 << 20,
        shared_memory_per_core=64 << 10, shared_memory_per_block=64 << 10),
    "a100": Card(
        "NVIDIA A100-SXM4-40GB", Peak(312e12, 312e12, float32=19.5e12), NVLINK_3, compute_capability=(8, 0),
        cores=108, float32_units_per_core=64, threads_per_core=2048, clock_ghz=1.41,
        memory=42_298_834_944, bandwidth=1_555_200_000_000, l2_cache=40 << 20,
        shared_memory_per_core=164 << 10, shared_memory_per_block=163 << 10),
    "h100": Card(
        "NVIDIA H100 80GB HBM3", Peak(989e12, 989e12, float32=67e12), NVLINK_4, compute_capability=(9, 0),
        cores=132, float32_units_per_core=128, threads_per_core=2048, clock_ghz=1.98,
        memory=84_942_979_072, bandwidth=3_352_320_000_000, l2_cache=50 << 20,
        shared_memory_per_core=228 << 10, shared_memory_per_block=227 << 10),
    "l4": Card(
        "NVIDIA L4", Peak(121e12, 121e12, float32=30.3e12), PCIE_4, compute_capability=(8, 9),
        cores=58, float32_units_per_core=128, threads_per_core=1536, clock_ghz=2.04,
        memory=23_612_293_120, bandwidth=300_048_000_000, l2_cache=48 << 20,
        shared_memory_per_core=100 << 10, shared_memory_per_block=99 << 10),
    "v100": Card(
        "Tesla V100-SXM2-16GB", Peak(float16=125e12, float32=15.7e12), NVLINK_2, compute_capability=(7, 0),
        cores=80, float32_units_per_core=64, threads_per_core=2048, clock_ghz=1.53,
        memory=16_928_342_016, bandwidth=898_048_000_000, l2_cache=6 << 20,
        shared_memory_per_core=96 << 10, shared_memory_per_block=96 << 10),
    "rtx4090": Card(
        "NVIDIA GeForce RTX 4090", Peak(165.2e12, 165.2e12, float32=82.6e12), PCIE_4, compute_capability=(8, 9),
        cores=128, float32_units_per_core=128, threads_per_core=1536, clock_ghz=2.52,
        memory=24_563 << 20, bandwidth=1_008_096_000_000, l2_cache=72 << 20,
        shared_memory_per_core=100 << 10, shared_memory_per_block=99 << 10),
}
# fmt: on
# By the whole of `device_kind`, since a part misleads: an RTX A1000 is no A100, and a MIG slice is no whole card.
PEAKS = {card.name: card.peak for card in CARDS.values()} | {
    "Tesla V100-SXM2-32GB": CARDS["v100"].peak,
    "Tesla V100-PCIE-16GB": Peak(float16=112e12, float32=14e12),
    "Tesla V100-PCIE-32GB": Peak(float16=112e12, float32=14e12),
    "Tesla V100S-PCIE-32GB": Peak(float16=130e12, float32=16.4e12),
    "NVIDIA A100-SXM4-80GB": CARDS["a100"].peak,
    "NVIDIA A100-PCIE-40GB": CARDS["a100"].peak,
    "NVIDIA A100 80GB PCIe": CARDS["a100"].peak,
    "NVIDIA H100 PCIe": Peak(756e12, 756e12, float32=51e12),
    "NVIDIA H100 NVL": Peak(835e12, 835e12, float32=60e12),
    "NVIDIA H200 NVL": Peak(835e12, 835e12, float32=60e12),
    "NVIDIA H200": CARDS["h100"].peak,
    "TPU v4 lite": Peak(bfloat16=137e12),
    "TPU v4": Peak(bfloat16=275e12),
    "TPU v5 lite": Peak(bfloat16=197e12),
    "TPU v5e": Peak(bfloat16=197e12),
    "TPU v5": Peak(bfloat16=459e12),
    "TPU v5p": Peak(bfloat16=459e12),
    "TPU v6 lite": Peak(bfloat16=918e12),
    "TPU v6e": Peak(bfloat16=918e12),
}


_compiled_for = jax.make_user_context()  # unlike a global, it is part of the key of `jit`'s cache


def compiling_for(device: Device) -> contextlib.AbstractContextManager[None]:
    """Has our kernels built for `device`, which need not be at hand."""
    return _compiled_for(device)


def target_device() -> Device:
    """The device that our kernels are built for. By default it is the one that JAX would use."""
    chosen = _compiled_for.value or jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def compute_capability(device: Device) -> tuple[int, int] | None:
    """An NVIDIA card's generation, such as (9, 0) for an H100. Other devices have none."""
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if device.platform != "gpu" or not major.isdigit():
        return None
    return int(major), int(minor[:1] or 0)


def training_dtype(device: Device) -> str:
    """What the trainer takes for `model.dtype = "auto"`: the 16-bit type that the device's matrix units have."""
    capability = compute_capability(device)
    if device.platform == "cpu" or (capability and capability < (7, 0)):
        return "float32"
    return "float16" if capability and capability < (8, 0) else "bfloat16"


def training_compiler_options(device: Device) -> dict[str, Any]:
    """On a GPU, products are left to cuBLAS. The kernels that XLA would write instead are slower to make and to run."""
    return {"xla_gpu_enable_triton_gemm": False} if device.platform == "gpu" else {}


def search_compiler_options(device: Device) -> dict[str, Any]:
    """On a GPU, a search's loops run as CUDA graphs, so that no step waits for the host."""
    if device.platform != "gpu":
        return {}
    return {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}


def usable_cores() -> int:
    """Slurm or a container may allow a process fewer cores than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_stores_bfloat16() -> bool:
    """Before JAX 0.12, a CPU converts a whole bfloat16 array to float32 and back in order to change a part of it."""
    return jax.__version_info__ >= (0, 12)


@functools.cache
def cpu_is_faster_in_bfloat16() -> bool:
    """Whether it has instructions for such products, and JAX makes good use of them."""
    info = Path("/proc/cpuinfo")
    return cpu_stores_bfloat16() and info.exists() and "avx512_bf16" in info.read_text()


def compute_dtype(config: ModelConfig) -> jnp.dtype:
    """The type of the model's activations.

    Outside the trainer, "auto" goes by JAX's first device, but is never float16: a caller's own loss has no scale,
    and weights that were trained in another type may overflow it.
    """
    if config.dtype != "auto":
        return jnp.dtype(config.dtype)
    return jnp.dtype("bfloat16" if training_dtype(jax.devices()[0]) == "bfloat16" else "float32")


def published_peak(device: Device, dtype: str) -> float | None:
    """The maker's figure for FLOP/s in `dtype`, if we know it."""
    return getattr(PEAKS.get(device.device_kind, Peak()), dtype)


def measure_matmul_rate(device: Device, dtype: str) -> float:
    """The best FLOP/s that `device` reaches on square matrices. It takes a fraction of a second."""
    size = 1024 if device.platform == "cpu" else 8192
    precision = "highest" if dtype == "float32" else None
    square = jax.jit(lambda x: jnp.matmul(x, x, precision=precision))
    with jax.default_device(device):
        matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    times = []
    for _ in range(10):
        start = time.perf_counter()
        square(matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def host_peak_flops(dtype: str) -> float | None:
    """What MFU is a share of, for this host's devices together. An accelerator that we do not know has none.

    It is measured on a CPU, and on a known accelerator for a type that has no published peak.
    """
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        return measure_matmul_rate(devices[0], dtype)  # CPU devices share the same cores
    if any(device.device_kind not in PEAKS for device in devices):
        return None
    return sum(published_peak(device, dtype) or measure_matmul_rate(device, dtype) for device in devices)


def memory_limit(device: Device) -> int | None:
    """The bytes that JAX may use on a device. A CPU reports none."""
    return (device.memory_stats() or {}).get("bytes_limit")


def peak_memory() -> int:
    """The most bytes that one of this host's devices has held. For CPUs, it is the process's peak."""
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    unit = 1 if sys.platform == "darwin" else 1024
    return max(peaks) or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
