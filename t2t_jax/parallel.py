"""Devices and hosts."""

import concurrent.futures
import importlib.util
import json
import logging
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t2t_jax.errors import InputError

log = logging.getLogger(__name__)
T = TypeVar("T")

AXIS = "data"
ROWS, WHOLE = PartitionSpec(AXIS), PartitionSpec()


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
    joined = _in_background(lambda: jax.distributed.initialize(*args, **kwargs))
    if not concurrent.futures.wait([joined], min(5, timeout / 2)).done:
        log.warning("waiting for %s", waiting)
    if not concurrent.futures.wait([joined], timeout - min(5, timeout / 2)).done:
        raise InputError(f"gave up after {timeout} s of waiting for {waiting} (see --startup-timeout)")
    joined.result()


def _in_background(function: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Unlike an executor's thread, this one does not keep the process from ending."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def describe_devices() -> str:
    return f"devices: {jax.device_count()} × {jax.devices()[0].device_kind} on {jax.process_count()} host(s)"


def make_mesh(devices: Sequence[Any]) -> Mesh:
    """One axis, on which each host's devices are neighbours."""
    return Mesh(np.array(sorted(devices, key=lambda device: device.process_index)), (AXIS,))


def whole(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, WHOLE)


def state_shardings(shapes: T, mesh: Mesh, shard: bool) -> T:
    """With `shard`, splits each matrix whose rows the devices can share equally."""

    def sharding(x: jax.ShapeDtypeStruct) -> NamedSharding:
        split = shard and x.ndim == 2 and x.shape[0] % mesh.size == 0
        return NamedSharding(mesh, ROWS if split else WHOLE)

    return jax.tree.map(sharding, shapes)


def with_shardings(shapes: T, shardings: T) -> T:
    return jax.tree.map(lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), shapes, shardings)


def from_hosts(rows: T, mesh: Mesh) -> T:
    """Global arrays from each host's own rows."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(NamedSharding(mesh, ROWS), x), rows)


def to_host(tree: T) -> T:
    """The whole of each global array, as NumPy, on every host."""
    if jax.process_count() > 1:
        return multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(np.array, tree)


def gather(value: T) -> list[T]:
    """Every host's `value`, which must be JSON, on every host."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    size = 1 << int(multihost_utils.process_allgather(np.int32(len(data))).max()).bit_length()
    rows = multihost_utils.process_allgather(np.frombuffer(data.ljust(size), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def on_first_host(function: Callable[[], T]) -> T:
    """Runs `function` on host 0, for however long; all hosts get its JSON result or its error."""
    if jax.process_count() == 1:
        return function()
    future = _in_background(function) if jax.process_index() == 0 else None
    while True:
        status: dict[str, Any] = {}
        if future and concurrent.futures.wait([future], timeout=1).done:
            status = {"error": str(future.exception())} if future.exception() else {"result": future.result()}
        if status := gather(status)[0]:
            break
    if future:
        return future.result()
    if "error" in status:
        raise InputError(f"on host 0: {status['error']}")
    return status["result"]
