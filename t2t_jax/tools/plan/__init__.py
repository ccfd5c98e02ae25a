"""`plan`: what a run would cost on devices that are not there."""

import datetime
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config
from t2t_jax.config.auto import fit_to_example
from t2t_jax.devices.child_process import LONGEST_CAUSE, why_it_ended
from t2t_jax.store.outputs import check_output_file, named_files
from t2t_jax.tools.plan.targets import GpuMachine, TpuSlice
from t2t_jax.training.starting import fit_to_start, read_initial_model

log = logging.getLogger(__name__)
FIGURES_FILE, PROGRAM_FILE, ERROR_FILE = "figures.json", "program.hlo", "error.txt"  # what the child process writes


def plan(
    config: Config,
    tpu: str | None = None,
    *,
    gpu: str | None = None,
    init_from: files.PathLike | None = None,
    hlo: files.PathLike | None = None,
) -> dict[str, Any]:
    """Compiles the training step with XLA's TPU or GPU compiler, in a process of its own. It may take minutes.

    Args:
        config: The run's settings.
        tpu: A slice, such as "v5e-8".
        gpu: A GPU, which you give instead of `tpu`: "t4", "l4", "v100", "a100", "h100" or "rtx4090"; "h100-8" is eight
            cards.
        init_from: The model that the run would start from, whose shape it takes.
        hlo: A file for the text of the optimised program.

    Returns:
        Memory, collectives and an estimate of time, for one device and one update. `step_seconds_parts` splits that
        time into `kernels`, `launches` and `collectives`; for a TPU, only the first is estimated. For a GPU, also
        `memory_traffic_bytes`, `kernels` and `matmul_flops` by type. None of them is a measurement.
        `disk_bytes` is the most that the work folder will hold besides the prepared data.
    """
    if (tpu is None) == (gpu is None):
        raise InputError("plan needs one of `tpu` and `gpu`")
    kind, target = ("tpu", TpuSlice.parse(tpu)) if tpu is not None else ("gpu", GpuMachine.parse(str(gpu)))
    if hlo is not None:
        check_output_file(hlo, named_files(config))
    settings = _settings_of_run(config, init_from)
    target.require_compiler()
    log.info("compiling for %s, which takes minutes for a full-size model", target.name)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        child = subprocess.run(
            [sys.executable, "-m", __name__, kind, target.name, folder],
            input=settings.model_dump_json(),
            env=os.environ | target.environment(),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if (folder / ERROR_FILE).exists():
            cause = (folder / ERROR_FILE).read_text(encoding="utf-8").strip()
            raise InputError(f"cannot compile for {target.name}: {cause[:LONGEST_CAUSE]}")
        if not (folder / FIGURES_FILE).exists():
            raise InputError(f"cannot compile for {target.name}: {why_it_ended(child, 'the compiler')}")
        if hlo is not None and (folder / PROGRAM_FILE).exists():
            files.copy(folder / PROGRAM_FILE, files.path(hlo))
        return json.loads((folder / FIGURES_FILE).read_text(encoding="utf-8"))


def _settings_of_run(config: Config, init_from: files.PathLike | None) -> Config:
    """As `train` would adapt them, with a typical corpus in place of the user's."""
    if init_from is None and config.train.needs_init_from:
        raise InputError("this config tunes a trained model, whose shape decides the cost", "name it with `init_from`")
    initial = None if init_from is None else read_initial_model(config, init_from).config
    if initial and config.vocab.grow:
        initial = initial.replace({"vocab.size": initial.vocab.size + config.vocab.grow})
    return fit_to_example(fit_to_start(config, initial))


def describe(figures: dict[str, Any]) -> str:
    """`plan`'s result as text."""
    lines = [
        f"{figures['tpu'] or figures['gpu']}: {figures['devices']} device(s), {figures['dtype']}, "
        + " + ".join([f"{figures['attention_kernel']} attention", *figures["fused_kernels"]]),
        f"an update: {figures['tokens_per_update']:,} target tokens, which each device takes in "
        f"{figures['micro_batches']} micro-batch(es) of {figures['micro_rows']} rows",
        f"disk: up to {figures['disk_bytes'] / 1e9:,.2f} GB for checkpoints, the model and logs, besides the data",
    ]
    verdict = "fits" if figures["fits"] else "does not fit; lower train.micro_batch_tokens, or set model.remat"
    if figures["bytes_per_device"] is None:
        return "\n".join([*lines, f"memory: {verdict}", figures["compiler_message"]])
    needed, available = figures["bytes_per_device"] / 1e9, figures["bytes_available"] / 1e9
    collectives = ", ".join(f"{kind} {size / 1e6:,.1f} MB" for kind, size in figures["collectives"].items())
    run = datetime.timedelta(seconds=round(figures["estimated_run_seconds"]))
    estimate = f"{figures['estimated_step_seconds'] * 1e3:.1f} ms an update, {run} for the run"
    lines += [
        f"memory per device: {needed:.2f} of {available:.2f} GB; {verdict}",
        f"collectives per device and update: {collectives or 'none'}",
    ]
    if not figures["gpu"]:
        lines.append(f"the compiler's estimate, from its count of cycles: {estimate}")
        return "\n".join([*lines, "(not a measurement; it leaves out time in collectives, validation and checkpoints)"])
    traffic = figures["memory_traffic_bytes"] / 1e9
    milliseconds = {part: seconds * 1e3 for part, seconds in figures["step_seconds_parts"].items()}
    lines += [
        f"kernels per device and update: {figures['kernels']:,}, which read and write {traffic:.1f} GB",
        f"an estimate: {estimate}",
        f"  kernels     {milliseconds['kernels']:8.1f} ms, at the shares of the card's peaks that an H100 reached",
        f"  launches    {milliseconds['launches']:8.1f} ms",
        f"  collectives {milliseconds['collectives']:8.1f} ms",
    ]
    return "\n".join([*lines, "(not a measurement; it leaves out validation and checkpoints)"])
