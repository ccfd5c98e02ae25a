"""Chooses a run's GPU kernels. `auto` uses those that `kernel_trial.py` finds correct and faster on this card.

The trial has a process of its own, because a faulty kernel can end a process or leave its card unusable.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import jax

from t2t_jax.base import files
from t2t_jax.base.batch import Batch
from t2t_jax.config import ModelConfig
from t2t_jax.devices.child_process import why_it_ended
from t2t_jax.devices.hardware import Device, compute_dtype, target_device
from t2t_jax.kernels import log_slower_form, needs
from t2t_jax.kernels.needs import Kernel, Workload
from t2t_jax.model.custom import describe_variant
from t2t_jax.model.transformer import Transformer

log = logging.getLogger(__name__)
TRIAL_SECONDS = 900  # after which a kernel counts as hung
READY = "ready"  # the trial's first line, which says that the card runs the plain model
# The kernels that passed for each model of `train_step`. Only its first batch is tried, since shapes may vary a lot.
_own_loops: dict[tuple[ModelConfig, int], list[Kernel]] = {}


class Verdict(NamedTuple):
    kernel: Kernel
    outcome: Literal["passed", "unsuited", "slower", "untried", "wrong", "failed"]
    reason: str  # follows the kernel's name in a sentence

    @property
    def is_broken(self) -> bool:
        """Whether it should work here, and does not."""
        return self.outcome in ("wrong", "failed")


def suited_kernels(workload: Workload, device: Device) -> tuple[list[Kernel], list[Verdict]]:
    """The kernels to try, and why the others do not suit. An unsuitable one that the settings name is an error."""
    named, to_try, unsuited = needs.named_kernels(workload.model), [], []
    for kernel in [*named, *needs.left_to_auto(workload.model)]:
        obstacle = needs.obstacle(kernel, workload, device)
        if obstacle is None:
            to_try.append(kernel)
        elif kernel in named:
            raise needs.refusal(kernel, obstacle)
        else:
            unsuited.append(Verdict(kernel, "unsuited", obstacle))
    return to_try, unsuited


def judge_kernels(workload: Workload) -> list[Verdict]:
    """A verdict on each kernel that the settings allow, for this host's card."""
    to_try, unsuited = suited_kernels(workload, target_device())
    return [*(try_kernels(workload, to_try) if to_try else []), *unsuited]


def with_tried_kernels(model: Transformer, batch: Batch, has_own_rows: bool) -> Transformer:
    """For `train_step`: the model, with kernels in the place of `auto`. `has_own_rows` is true under a mapped axis."""
    if target_device().platform != "gpu" or not needs.left_to_auto(model.config):
        return model
    row_lengths = batch.source.ids.shape[1], batch.target.ids.shape[1]
    if reason := _why_no_trial(batch, has_own_rows):
        log_slower_form("train_step takes only the GPU kernels that the model's settings name", reason)
        return model
    settled = {"dtype": compute_dtype(model.config).name, "custom": describe_variant(model)}
    workload = Workload(model.config.model_copy(update=settled), model.vocab_size, row_lengths)
    key = workload.model, workload.vocab_size
    if key not in _own_loops:
        verdicts = judge_kernels(workload)
        announce(workload, verdicts)
        _own_loops[key] = passed(verdicts)
    kernels = [kernel for kernel in _own_loops[key] if not needs.obstacle(kernel, workload, target_device())]
    settings = needs.settings_for([*kernels, *needs.named_kernels(model.config)])
    return model.clone(config=model.config.model_copy(update=settings))


def _why_no_trial(batch: Batch, has_own_rows: bool) -> str | None:
    if jax.process_count() > 1:
        return "the hosts' trials could disagree"
    if not all(isinstance(size, int) for size in (*batch.source.ids.shape, *batch.target.ids.shape)):
        return "the batch's shape is symbolic"
    mesh = jax.typeof(batch.target.ids).sharding.mesh
    is_split_by_compiler = any(mesh.shape[axis] > 1 for axis in mesh.axis_names if axis not in mesh.manual_axes)
    if is_split_by_compiler or (jax.device_count() > 1 and not has_own_rows):
        return "XLA cannot split them over several GPUs; call it with axis_name, under pmap or shard_map"
    return None


def passed(verdicts: list[Verdict]) -> list[Kernel]:
    return [verdict.kernel for verdict in verdicts if verdict.outcome == "passed"]


def describe_verdicts(verdicts: list[Verdict]) -> str:
    """Such as "cudnn: is right and faster; residual, loss: needs Triton"."""
    by_reason: dict[str, list[str]] = {}
    for verdict in verdicts:
        by_reason.setdefault(verdict.reason, []).append(verdict.kernel)
    return "; ".join(f"{', '.join(kernels)}: {reason}" for reason, kernels in by_reason.items()) or "none, as set"


def announce(workload: Workload, verdicts: list[Verdict]) -> None:
    """Logs the choice, or refuses a kernel that the settings name and that is broken."""
    for verdict in verdicts:
        if verdict.is_broken and verdict.kernel in needs.named_kernels(workload.model):
            raise needs.refusal(verdict.kernel, verdict.reason)
    is_surprise = any(verdict.is_broken or verdict.outcome == "untried" for verdict in verdicts)
    if target_device().platform == "gpu" or is_surprise or passed(verdicts):
        chosen = needs.settings_for(passed(verdicts))
        summary = " + ".join([f"{chosen['attention_kernel']} attention", *chosen["fused_kernels"]])
        level = logging.WARNING if is_surprise else logging.INFO
        log.log(level, "kernels: %s (%s)", summary, describe_verdicts(verdicts))


def try_kernels(workload: Workload, kernels: list[Kernel]) -> list[Verdict]:
    """The trial's verdicts. They are cached unless a kernel failed, since memory may only have been short."""
    with contextlib.suppress(OSError, RuntimeError, TypeError, ValueError):  # no cached verdicts, or damaged ones
        return [Verdict(*fields) for fields in json.loads(_kept_file(workload, kernels).read_text())]
    log.info("trying the kernels on this card, which is done once for a model of this shape")
    verdicts: list[Verdict] = []
    while waiting := kernels[len(verdicts) :]:  # a process ends with the first kernel that fails in it
        verdicts += _run_trial(workload, passed(verdicts), waiting)
    if all(verdict.outcome in ("passed", "slower", "wrong") for verdict in verdicts):
        with contextlib.suppress(OSError, RuntimeError):  # the cache folder cannot be written, or there is no home
            files.write_json(_kept_file(workload, kernels), verdicts)
    return verdicts


def _kept_file(workload: Workload, kernels: list[Kernel]) -> Path:
    """Its name changes with the card, its software, our kernels' code and the model."""
    device, package = target_device(), Path(__file__).parents[1]
    card = platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), device.local_hardware_id, device.device_kind
    libraries = [(each.name, each.version) for each in importlib.metadata.distributions()]
    libraries = sorted(each for each in libraries if str(each[0]).startswith(("jax", "triton", "nvidia")))
    code = [file.read_bytes() for folder in ("kernels", "model") for file in sorted((package / folder).rglob("*.py"))]
    identity = card, device.client.platform_version, libraries, code, workload.to_json(), kernels
    return files.cache_folder() / "trials" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.json"


def _run_trial(workload: Workload, taken: list[Kernel], kernels: list[Kernel]) -> list[Verdict]:
    """Verdicts on the first of `kernels`, and on as many more as one process gets through."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    task = {"workload": workload.to_json(), "taken": taken, "kernels": kernels}
    task |= {"platform": jax.default_backend(), "card": target_device().local_hardware_id}
    if cache := jax.config.values["jax_compilation_cache_dir"]:
        environment["JAX_COMPILATION_CACHE_DIR"] = cache
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as answers:
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-c", "from t2t_jax.training.kernel_trial import main; main()", answers.name],
                input=json.dumps(task),
                env=environment,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=TRIAL_SECONDS,
            )
            cause = " ".join(why_it_ended(child, "its trial").split())
        except subprocess.TimeoutExpired:
            cause = f"its trial had not ended after {TRIAL_SECONDS} s"
        lines = answers.read().splitlines()
    if READY not in lines:
        return [Verdict(kernel, "untried", f"could not be tried in a second process ({cause})") for kernel in kernels]
    verdicts = [Verdict(*json.loads(line)) for line in lines[1:]]
    if len(verdicts) < len(kernels) and not (verdicts and verdicts[-1].outcome == "failed"):
        verdicts.append(Verdict(kernels[len(verdicts)], "failed", f"fails on this card ({cause})"))
    return verdicts
