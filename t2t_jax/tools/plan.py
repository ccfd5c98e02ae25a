"""Compiles a run's real training step for a TPU slice that is not there."""

import datetime
import importlib.util
import json
import logging
import math
import os
import re
import subprocess
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from t2t_jax import parallel
from t2t_jax.batch import Batch, Tokens
from t2t_jax.config import Config
from t2t_jax.errors import InputError
from t2t_jax.model.cost import update_flops
from t2t_jax.tools.hlo import program_cost
from t2t_jax.training.layout import Layout, choose_layout
from t2t_jax.training.step import build_training

log = logging.getLogger(__name__)


class Chip(NamedTuple):
    peak_flops: float  # bfloat16
    clock: float  # the peak over the matrix units' FLOPs a cycle
    cores: int  # a slice's name counts these
    axes: int  # of the network between chips


CHIPS = {
    "v4": Chip(275e12, 1.05e9, 2, 3),
    "v5e": Chip(197e12, 1.5e9, 1, 2),
    "v5p": Chip(459e12, 1.75e9, 2, 3),
    "v6e": Chip(918e12, 1.75e9, 1, 2),
}


def _parse(tpu: str) -> tuple[str, list[int]]:
    """The generation and the shape of a slice such as "v5e-16"."""
    match = re.fullmatch(r"(v\w+)-(\d{1,4})", tpu.replace("v5litepod", "v5e"))
    if match and (chip := CHIPS.get(match[1])):
        shape = [1] * chip.axes
        while math.prod(shape) * chip.cores < int(match[2]):
            shape[shape.index(min(shape))] *= 2
        if math.prod(shape) * chip.cores == int(match[2]) and 4 <= math.prod(shape) <= 256:
            return match[1], shape if math.prod(shape) == 4 else sorted(shape)
    raise InputError(f"--tpu {tpu}: expected {', '.join(CHIPS)} and a power of two for 4 to 256 chips, as in v5e-8")


def compiler_environment(tpu: str) -> dict[str, str]:
    """What must be set before JAX loads, or libtpu asks the cloud's metadata server which machine it is on."""
    return {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": tpu.replace("v5e", "v5litepod"),
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # its entries could not be loaded without the chips
    }


def plan(config: Config, tpu: str) -> dict[str, Any]:
    """Memory, collectives and the compiler's time estimate. It compiles for minutes, in a process of its own."""
    _parse(tpu)
    if not importlib.util.find_spec("libtpu"):
        raise InputError("this needs the 'tpu' extra, but no TPU; in the checkout, run: pip install '.[tpu]'")
    log.info("compiling for %s, which takes minutes for a full-size model", tpu)
    command, environment = [sys.executable, "-m", __name__, tpu], os.environ | compiler_environment(tpu)
    done = subprocess.run(command, input=config.model_dump_json(), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"the TPU compiler failed: {(done.stderr.strip().splitlines() or ['it was killed'])[-1]}")
    return json.loads(done.stdout.splitlines()[-1])


def slice_mesh(tpu: str) -> Mesh:
    from jax.experimental import topologies

    generation, shape = _parse(tpu)
    options = {"chip_config_name": "megacore"} if generation == "v4" else {}  # one device a chip, as in the cloud
    name = f"{generation}:{'x'.join(map(str, shape))}"
    return parallel.make_mesh(topologies.get_topology_desc(name, "tpu", **options).devices)


def trace_step(config: Config, mesh: Mesh, layout: Layout) -> Any:
    """The trainer's step, traced for `mesh` from shapes alone."""
    training = build_training(config, config.vocab.size, mesh, layout.micro_batches)
    rows, sharding = layout.device_rows * mesh.size, NamedSharding(mesh, parallel.ROWS)
    sides = (
        Tokens(*[jax.ShapeDtypeStruct((rows, n), np.int32, sharding=sharding)] * 3) for n in config.data.row_lengths
    )
    return training.step.trace(training.shapes, Batch(*sides))


def _compile(config: Config, tpu: str) -> dict[str, Any]:
    if config.model.dtype == "auto":
        config = config.replace({"model.dtype": "bfloat16"})
    mesh, chip = slice_mesh(tpu), CHIPS[_parse(tpu)[0]]
    memory = mesh.devices[0].device_memory_bytes_limit
    layout = choose_layout(config, config.vocab.size, mesh.size, memory)
    figures = {
        "tpu": tpu,
        "devices": mesh.size,
        "bytes_available": memory,
        "tokens_per_update": config.rows_per_update * config.data.row_lengths[1],
        **layout._asdict(),
    }
    try:
        compiled = trace_step(config, mesh, layout).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        unknown = dict.fromkeys(("bytes_per_device", "collective_bytes", "estimated_step_seconds"))
        return figures | unknown | {"fits": False, "compiler_message": str(error).splitlines()[0]}
    use, cost = compiled.memory_analysis(), program_cost(compiled.as_text())
    needed = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    needed += use.temp_size_in_bytes + use.generated_code_size_in_bytes
    seconds = cost["cycles"] / chip.clock
    collectives = {kind: size for kind, size in sorted(cost.items()) if kind != "cycles"}
    return figures | {
        "fits": needed <= memory,
        "bytes_per_device": needed,
        "collectives": collectives,
        "collective_bytes": sum(collectives.values()),
        "estimated_step_seconds": seconds,
        "estimated_run_seconds": seconds * config.train.steps,
        "matmul_floor_seconds": update_flops(config, config.vocab.size) / (mesh.size * chip.peak_flops),
    }


def describe(figures: dict[str, Any]) -> str:
    lines = [
        "{tpu}: {devices} chips; an update is {tokens_per_update:,} tokens a side, "
        "{micro_batches} × {micro_rows} rows a chip".format(**figures)
    ]
    verdict = "fits" if figures["fits"] else "does not fit; lower train.micro_batch_tokens"
    if figures["bytes_per_device"] is None:
        return "\n".join([*lines, f"memory: {verdict}", figures["compiler_message"]])
    sizes = ", ".join(f"{kind} {size / 1e6:,.1f} MB" for kind, size in figures["collectives"].items())
    run = datetime.timedelta(seconds=round(figures["estimated_run_seconds"]))
    lines += [
        f"memory a chip: {figures['bytes_per_device'] / 1e9:.2f} of {figures['bytes_available'] / 1e9:.2f} GB; "
        + verdict,
        f"collectives, a chip and update: {sizes}",
        f"the compiler's estimate: {figures['estimated_step_seconds'] * 1e3:.1f} ms an update, {run} for the run",
        "(not a measurement; it leaves out time in collectives, validation and checkpoints)",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(json.dumps(_compile(Config.model_validate_json(sys.stdin.read()), sys.argv[1])))
