"""TPU slices and GPU machines, described well enough for XLA to compile for them in their absence."""

import importlib.util
import math
import re
from typing import NamedTuple

from jax.sharding import Mesh

from t2t_jax.base.errors import InputError
from t2t_jax.devices import parallel
from t2t_jax.devices.hardware import CARDS, Card


class Chip(NamedTuple):
    """A generation of TPU."""

    clock: float  # in Hz: the published peak over the matrix units' FLOPs per cycle
    cores: int  # a slice's name counts these
    axes: int  # of the network between chips


CHIPS = {
    "v4": Chip(clock=1.05e9, cores=2, axes=3),
    "v5e": Chip(clock=1.5e9, cores=1, axes=2),
    "v5p": Chip(clock=1.75e9, cores=2, axes=3),
    "v6e": Chip(clock=1.75e9, cores=1, axes=2),
}
GPU_MEMORY_SHARE = 0.75  # what JAX takes of a card, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise
# No device is needed, and the cache's entries could not be loaded without one.
COMPILE_ONLY = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}


class TpuSlice(NamedTuple):
    name: str
    generation: str
    shape: list[int]  # chips along each axis of the network

    @classmethod
    def parse(cls, name: str) -> "TpuSlice":
        """From a name such as "v5e-16"."""
        match = re.fullmatch(r"(v\w+)-(\d{1,4})", name.replace("v5litepod", "v5e"))
        if match and (chip := CHIPS.get(match[1])):
            cores, shape = int(match[2]), [1] * chip.axes
            while math.prod(shape) * chip.cores < cores:
                shape[shape.index(min(shape))] *= 2
            chips = math.prod(shape)
            if chips * chip.cores == cores and 4 <= chips <= 256:
                return cls(name, match[1], shape if chips == 4 else sorted(shape))
        raise InputError(
            f"`tpu={name}`: expected {', '.join(CHIPS)} and a power of two for 4 to 256 chips, as in v5e-8"
        )

    def require_compiler(self) -> None:
        if not importlib.util.find_spec("libtpu"):
            raise InputError("planning needs the 'tpu' extra", "in the checkout, run: pip install '.[tpu]'")

    def environment(self) -> dict[str, str]:
        """What must be set before JAX loads, or libtpu asks the cloud's metadata server which machine it is on."""
        return COMPILE_ONLY | {
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_ACCELERATOR_TYPE": self.name.replace("v5e", "v5litepod"),
            "TPU_LOG_DIR": "disabled",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }

    def mesh(self) -> Mesh:
        from jax.experimental import topologies

        options = {"chip_config_name": "megacore"} if self.generation == "v4" else {}  # one device per chip
        topology = f"{self.generation}:{'x'.join(map(str, self.shape))}"
        return parallel.make_mesh(topologies.get_topology_desc(topology, "tpu", **options).devices)


class GpuMachine(NamedTuple):
    name: str
    card: Card
    cards: int

    @classmethod
    def parse(cls, name: str) -> "GpuMachine":
        """From a name such as "h100", or "h100-8" for eight cards."""
        match = re.fullmatch(r"([a-z\d]+)(?:-([1-8]))?", name.lower())
        if not match or match[1] not in CARDS:
            raise InputError(f"`gpu={name}`: expected {', '.join(CARDS)}, and for 2 to 8 cards a count, as in h100-8")
        return cls(name, CARDS[match[1]], int(match[2] or 1))

    def require_compiler(self) -> None:
        if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
            raise InputError("planning needs the 'cuda' extra", "in the checkout, run: pip install '.[cuda]'")

    def environment(self) -> dict[str, str]:
        return COMPILE_ONLY

    def mesh(self) -> Mesh:
        from jax.experimental import topologies

        topology = f"1x1x{self.cards}"
        found = topologies.get_topology_desc(
            platform="cuda", target_config=_target_config(self.card), topology=topology
        )
        return parallel.make_mesh(found.devices)


Target = TpuSlice | GpuMachine


def _target_config(card: Card) -> str:
    """XLA's GpuTargetConfigProto, in text form."""
    # CUDA 13 cannot assemble code for a V100. It gets the T4's instructions, which have the same float16 products.
    major, minor = max(card.compute_capability, CARDS["t4"].compute_capability)
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: 13 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {card.cores}
            fpus_per_core: {card.float32_units_per_core}
            clock_rate_ghz: {card.clock_ghz}
            device_memory_size: {card.memory}
            memory_bandwidth: {card.bandwidth}
            l2_cache_size: {card.l2_cache}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {card.threads_per_core}
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {card.shared_memory_per_block}
            shared_memory_per_core: {card.shared_memory_per_core}
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}"""
