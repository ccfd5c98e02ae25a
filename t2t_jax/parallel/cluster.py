"""Starts JAX on the right devices, and joins the other hosts of a run."""

import concurrent.futures
import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

import jax

from t2t_jax.errors import InputError
from t2t_jax.parallel.messages import in_background

log = logging.getLogger(__name__)


def connect(
    *,
    device: str | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    timeout: int = 600,
) -> None:
    """Joins the other hosts, if there are any, and checks the device kind. Call it before any JAX work."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if any(given) and not (all(given) and 0 <= (process_id or 0) < (num_processes or 0)):
        raise InputError("--coordinator, --num-processes N and --process-id (0 to N-1) must be given together")
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if coordinator:
        waiting = f"all {num_processes} processes to join at {coordinator}"
        _join(waiting, timeout, coordinator, num_processes, process_id, cluster_detection_method="deactivate")
    elif cluster := detect_cluster():
        _join(f"the other hosts of this {cluster} job", timeout)
    use_device(device)


def use_device(device: str | None) -> None:
    """Starts JAX, and fails unless it runs on this kind of device."""
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        raise InputError(f"JAX cannot start: {error}") from error
    if device and found != device:
        extra = {"gpu": "cuda"}.get(device, device)
        raise InputError(f"--device {device}: JAX finds only {found}; is the '{extra}' extra installed?")


def detect_cluster() -> str | None:
    """Looks at this machine alone, since JAX's own detection may query the cloud's metadata server."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return "Slurm"
    if importlib.util.find_spec("libtpu") and "tpu" in (jax.config.values["jax_platforms"] or "tpu"):
        vendors = {file.read_text().strip() for file in Path("/sys/bus/pci/devices").glob("*/vendor")}
        if "0x1ae0" in vendors and (any(Path("/dev").glob("accel[0-9]*")) or Path("/dev/vfio/0").exists()):
            return "Cloud TPU"  # a device of Google's, and a chip's device file
    return None


def _join(waiting: str, timeout: int, *args: Any, **kwargs: Any) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # When JAX's own time-out passes it aborts the process, so ours comes first.
    kwargs["initialization_timeout"] = timeout + 60
    joined = in_background(lambda: jax.distributed.initialize(*args, **kwargs))
    if not concurrent.futures.wait([joined], min(5, timeout / 2)).done:
        log.warning("waiting for %s", waiting)
    if not concurrent.futures.wait([joined], timeout - min(5, timeout / 2)).done:
        raise InputError(f"gave up after {timeout} s of waiting for {waiting} (see --startup-timeout)")
    joined.result()
