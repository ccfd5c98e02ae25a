"""`check`: tests and times the devices at hand, without data or a network."""

import datetime
import functools
import importlib.metadata
import logging
import platform
import tempfile
import uuid
from collections.abc import Callable
from typing import Any

import jax

from t2t_jax import __version__
from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.config import Config, load_config
from t2t_jax.config.auto import fit_to_example
from t2t_jax.devices import parallel
from t2t_jax.devices.compile_cache import disable_cache_if_unsafe
from t2t_jax.devices.hardware import compute_capability
from t2t_jax.kernels.needs import ATTENTION_KERNELS, FUSED_KERNELS, Workload, with_kernels
from t2t_jax.tasks import fit_to_task
from t2t_jax.tools.check.numerics import Check, Comparison
from t2t_jax.training.kernel_choice import Verdict, describe_verdicts, passed
from t2t_jax.training.layout import agreed_verdicts, memory_advice, settle_dtype

log = logging.getLogger(__name__)
FIGURES = ("tokens_per_second", "mfu", "peak_memory_bytes", "estimated_run_seconds")
PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin")


def default_preset() -> str:
    """The paper's base model, or on a CPU, where one of its updates takes minutes, a small one."""
    return "multi30k" if jax.default_backend() == "cpu" else "base_ende"


@parallel.outside_callers_mesh()
def check(config: Config | None = None, *, workdir: files.PathLike | None = None) -> dict[str, Any]:
    """Compares loss, gradients and search with float32, times updates, and saves and restores a checkpoint.

    Args:
        config: The run to rehearse. By default it is `base_ende`, or on a CPU `multi30k`.
        workdir: The folder for a temporary test checkpoint. With several hosts, they must all share it.

    Returns:
        `ok`; `checks`, each with a `name`, `ok` and a `detail`; `tokens_per_second`, `mfu`, `peak_memory_bytes`
        and `estimated_run_seconds`, which are None if updates fail; and a description of the machine.
        `mfu` is also None for an accelerator whose peak is unknown.
    """
    from t2t_jax.tools.check.speed import Rehearsal  # Orbax is slow to load

    log.info(parallel.describe_devices())
    disable_cache_if_unsafe()
    if workdir is None and jax.process_count() > 1:
        raise InputError("on several hosts, check needs a `workdir` that they share")
    config = settle_dtype(fit_to_example(fit_to_task(config or load_config(default_preset()))), jax.devices()[0])
    verdicts = agreed_verdicts(Workload.of(config))
    config = with_kernels(config, passed(verdicts))
    checks = [
        _check_kernels("attention", [each for each in verdicts if each.kernel in ATTENTION_KERNELS]),
        _check_kernels("fused_kernels", [each for each in verdicts if each.kernel in FUSED_KERNELS]),
    ]
    comparison, rehearsal = functools.cache(lambda: Comparison(config)), functools.cache(lambda: Rehearsal(config))
    figures = dict.fromkeys(FIGURES)

    def time_updates() -> list[Check]:
        outcome = rehearsal().time_updates()
        figures.update(rehearsal().figures)
        return outcome

    with tempfile.TemporaryDirectory() as scratch:
        folder = files.path(workdir or scratch) / f"check-{parallel.gather(uuid.uuid4().hex)[0]}"
        # Timing comes first, so that the peak of memory is that of training.
        checks += _attempt(["updates"], time_updates)
        checks += _attempt(["checkpoint"], lambda: rehearsal().checkpoint(folder))
    rehearsal.cache_clear()
    checks += _attempt(["loss", "gradients"], lambda: comparison().loss_and_gradients())
    checks += _attempt(["search"], lambda: comparison().search())
    return {
        "ok": all(each.ok for each in checks),
        "checks": [each._asdict() for each in checks],
        **figures,
        "steps": config.train.steps,
        "dtype": config.model.dtype,
        "attention_kernel": config.model.attention_kernel,
        "fused_kernels": config.model.fused_kernels,
        "model": config.model.model_dump(exclude_defaults=True),
        "machine": _describe_machine(),
    }


def _check_kernels(name: str, verdicts: list[Verdict]) -> Check:
    return Check(name, not any(each.is_broken for each in verdicts), describe_verdicts(verdicts))


def _attempt(names: list[str], run: Callable[[], list[Check]]) -> list[Check]:
    """A crash is a failed check, and the others still run. With several hosts, each check gets its worst outcome."""
    log.info("checking: %s", ", ".join(names))
    try:
        with memory_advice():
            own = run()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        own = [Check(name, False, f"{type(error).__name__}: {cause}") for name in names]
    hosts = [[Check(*fields) for fields in host] for host in parallel.gather(own)]
    return [min(outcomes, key=lambda outcome: outcome.ok) for outcomes in zip(*hosts, strict=True)]


def _describe_machine() -> dict[str, Any]:
    device = jax.local_devices()[0]
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    return {
        "devices": jax.device_count(),
        "device_kind": device.device_kind,
        "compute_capability": compute_capability(device),
        "hosts": jax.process_count(),
        "runtime": " ".join(device.client.platform_version.split()),
        "system": platform.platform(),
        "versions": {"t2t-jax": __version__, "python": platform.python_version()}
        | {name: installed[name] for name in PACKAGES if name in installed},
    }


def describe(results: dict[str, Any]) -> str:
    """`check`'s result as text, to paste into a bug report."""
    machine = results["machine"]
    lines = [
        ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        "{devices} × {device_kind} on {hosts} host(s); {runtime}; {system}".format(**machine),
        "model: " + ", ".join(f"{key}={value}" for key, value in results["model"].items()),
        "",
        *(f"{'ok' if each['ok'] else 'FAILED':7}{each['name']}: {each['detail']}" for each in results["checks"]),
        "",
    ]
    if results["tokens_per_second"] is not None:
        run = datetime.timedelta(seconds=round(results["estimated_run_seconds"]))
        mfu = "" if results["mfu"] is None else f", MFU {results['mfu']:.0%}"
        lines += [
            f"speed: {results['tokens_per_second']:,.0f} target tokens per second{mfu}",
            f"an update: {results['step_seconds'] * 1e3:,.1f} ms, in {results['micro_batches']} micro-batch(es) of "
            f"{results['micro_rows']} rows per device, compiled in {results['compile_seconds']:.0f} s",
            f"peak memory: {results['peak_memory_bytes'] / 1e9:.2f} GB per device",
            f"the full run: about {run} for {results['steps']:,} updates, without validating and saving",
        ]
    return "\n".join([*lines, "all checks passed" if results["ok"] else "SOME CHECKS FAILED"])
