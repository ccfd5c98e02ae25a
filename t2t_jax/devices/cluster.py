"""Starts JAX on the right devices, and joins the other hosts of a run."""

import concurrent.futures
import contextlib
import importlib.util
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from t2t_jax.base.errors import InputError
from t2t_jax.devices import nvidia
from t2t_jax.devices.compile_cache import disable_cache_if_unsafe
from t2t_jax.devices.parallel import in_background

log = logging.getLogger(__name__)
GOOGLE_PCI_VENDOR = "0x1ae0"
PORT_VARIABLE = "JAX_COORDINATOR_PORT"  # how JAX is told the port of a cluster that it detects
TPU_PORT = 8482  # JAX's own default on TPU pods


def connect(
    *,
    device: str | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    timeout: int = 600,
    coordinator_port: int | None = None,
) -> None:
    """Joins the other hosts, if there are any, and starts JAX. Call it before any JAX work.

    Cloud TPU pods and Slurm jobs are detected. Elsewhere, give `coordinator`, `num_processes` and `process_id`.
    JAX's compilation cache is turned off if it cannot be written, and for several processes on GPUs or CPUs.

    Args:
        device: "tpu", "gpu" or "cpu". The call fails if JAX cannot use that device. By default, any is accepted.
        coordinator: The address of process 0, as "HOST:PORT".
        num_processes: How many processes take part.
        process_id: This process's number, from 0.
        timeout: Seconds to wait for the other processes.
        coordinator_port: The port on which process 0 listens in a detected pod or job. The default is 8482 on
            a pod; under Slurm, JAX derives one from the job's id.

    Returns:
        Nothing. Afterwards `jax.devices()` lists the devices of all processes.

    Raises:
        InputError: If the arguments do not fit together, the processes cannot join, or the device is missing.
    """
    _check_arguments(coordinator, num_processes, process_id, coordinator_port)
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if coordinator is not None:
        if process_id == 0:
            _check_port_is_free(int(coordinator.rpartition(":")[2]), "coordinator")
        _join(
            f"all {num_processes} processes to join at {coordinator}",
            timeout,
            port_option="coordinator",
            coordinator_address=coordinator,
            num_processes=num_processes,
            process_id=process_id,
            cluster_detection_method="deactivate",
        )
    elif cluster := detect_cluster():
        _join_detected(cluster, coordinator_port, timeout)
    use_device(device)


def _check_arguments(
    coordinator: str | None, num_processes: int | None, process_id: int | None, coordinator_port: int | None
) -> None:
    if coordinator_port is not None and not _is_port(str(coordinator_port)):
        raise InputError(f"`coordinator_port` must be from 1 to 65535, not {coordinator_port}")
    if coordinator is None and num_processes is None and process_id is None:
        return
    if coordinator is None or num_processes is None or process_id is None or not 0 <= process_id < num_processes:
        raise InputError("`coordinator`, `num_processes` N and `process_id` (0 to N-1) must be given together")
    host, _, port = coordinator.rpartition(":")
    if not host or not _is_port(port):
        raise InputError(f"`coordinator` must be HOST:PORT, with a port from 1 to 65535, not {coordinator!r}")
    if coordinator_port is not None and int(coordinator_port) != int(port):
        raise InputError(f"`coordinator={coordinator}` and `coordinator_port={coordinator_port}` name different ports")


def _is_port(text: str) -> bool:
    return text.isdecimal() and 1 <= int(text) <= 65535


def use_device(device: str | None) -> None:
    """Starts JAX, and fails unless it runs on this kind of device. With None, warns of a GPU that goes unused."""
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        gpus = nvidia.find_gpus()
        advice = f"; {nvidia.explain_unused(gpus)}" if gpus else ""
        raise InputError(f"JAX cannot start: {error}{advice}") from error
    if device and found != device:
        raise InputError(f"`device={device}`: JAX finds only {found}; {_explain_missing(device)}")
    if found == "gpu":
        nvidia.check_capability(jax.local_devices()[0])
    elif found == "cpu" and device is None and (gpus := nvidia.find_gpus()):
        log.warning("running on the CPU (`device=cpu` silences this): %s", nvidia.explain_unused(gpus))
    disable_cache_if_unsafe()


def _explain_missing(device: str) -> str:
    if device != "gpu":
        return f"is the '{device}' extra installed?"
    if gpus := nvidia.find_gpus():
        return nvidia.explain_unused(gpus)
    return "nvidia-smi finds no NVIDIA driver or GPU; a GPU needs a driver, and the 'cuda' or 'cuda12' extra"


def detect_cluster() -> str | None:
    """Returns "Slurm" or "Cloud TPU" if this process may have peers there.

    It looks at this machine alone, since JAX's own detection may query the cloud's metadata server.
    """
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return "Slurm"
    if _has_tpu() and not _is_only_tpu_host():
        return "Cloud TPU"
    return None


def _has_tpu() -> bool:
    if not importlib.util.find_spec("libtpu") or "tpu" not in (jax.config.values["jax_platforms"] or "tpu"):
        return False
    vendors = {file.read_text().strip() for file in Path("/sys/bus/pci/devices").glob("*/vendor")}
    has_device_file = any(Path("/dev").glob("accel[0-9]*")) or Path("/dev/vfio/0").exists()
    return GOOGLE_PCI_VENDOR in vendors and has_device_file


def _is_only_tpu_host() -> bool:
    """Whether the environment says that no other host takes part, as in Kaggle and Colab notebooks."""
    if os.environ.get("MEGASCALE_NUM_SLICES", "1") not in ("", "1"):
        return False
    if (os.environ.get("TPU_PROCESS_BOUNDS") or os.environ.get("TPU_HOST_BOUNDS")) == "1,1,1":
        return True
    hosts = os.environ.get("TPU_PROCESS_ADDRESSES", os.environ.get("TPU_WORKER_HOSTNAMES"))
    if hosts is not None:
        return "," not in hosts
    return "TPU_SKIP_MDS_QUERY" in os.environ  # only the metadata server could name other hosts


def _join_detected(cluster: str, port: int | None, timeout: int) -> None:
    """Leaves it to JAX to find the coordinator's host, the number of processes and this one's id."""
    if port is None and (chosen := os.environ.get(PORT_VARIABLE)):
        if not _is_port(chosen):
            raise InputError(f"{PORT_VARIABLE} must be from 1 to 65535, not {chosen}")
        port = int(chosen)
    if port is None and cluster == "Cloud TPU":
        port = TPU_PORT
    may_be_first = os.environ.get("SLURM_PROCID" if cluster == "Slurm" else "TPU_WORKER_ID", "0") == "0"
    if port and may_be_first:
        _check_port_is_free(port, "coordinator_port")
    on_port = f" on port {port}" if port else ""
    with _telling_jax_the_port(port):
        _join(f"the other hosts of this {cluster} job{on_port}", timeout, port_option="coordinator_port")


def _check_port_is_free(port: int, port_option: str) -> None:
    """JAX crashes, with no Python error, if process 0 cannot listen on its port."""
    if "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:  # it listens somewhere else
        return
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the last run's closed connections do no harm
        try:
            probe.bind(("", port))
        except OSError as error:
            raise InputError(
                f"cannot listen on port {port} ({error.strerror}); choose another with `{port_option}`"
            ) from error


@contextlib.contextmanager
def _telling_jax_the_port(port: int | None) -> Iterator[None]:
    """Sets JAX's variable, and afterwards leaves the environment as it was."""
    previous = os.environ.get(PORT_VARIABLE)
    if port:
        os.environ[PORT_VARIABLE] = str(port)
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(PORT_VARIABLE, None)
        else:
            os.environ[PORT_VARIABLE] = previous


def _join(peers: str, timeout: int, *, port_option: str, **options: Any) -> None:
    """Calls `jax.distributed.initialize(**options)`, and says what it waits for: `peers`."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # When JAX's own time-out passes it aborts the process, so ours comes first.
    joined = in_background(lambda: jax.distributed.initialize(initialization_timeout=timeout + 60, **options))
    quiet_seconds = min(5, timeout / 2)
    if not concurrent.futures.wait([joined], quiet_seconds).done:
        log.warning("waiting for %s", peers)
    if not concurrent.futures.wait([joined], timeout - quiet_seconds).done:
        raise InputError(
            f"gave up after {timeout} s of waiting for {peers} (see `startup_timeout`); if they are all running, "
            f"a firewall may block the port: choose an open one with `{port_option}`"
        )
    joined.result()
