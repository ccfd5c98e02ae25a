"""Settings of the whole process, which the command may make and the library may not."""

import ctypes
import importlib.util
import io
import logging
import os
import platform
import signal
import sys
import threading
import time
from typing import Any

from t2t_jax import files


class _Log(logging.Handler):
    """Looks standard error up each time, so that lines go above a progress bar that has taken it over."""

    def emit(self, record: logging.LogRecord) -> None:
        print(
            ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(),
            file=sys.stderr,
            flush=True,
        )


def configure(needs_accelerator: bool) -> None:
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": str(files.cache_folder() / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }
    os.environ.update(defaults | files.BUCKET_ENVIRONMENT | dict(os.environ))
    if not needs_accelerator:  # a run may be holding it
        os.environ["JAX_PLATFORMS"] = "cpu"
    logger = logging.getLogger("t2t_jax")
    logger.handlers, logger.propagate = [_Log()], False
    logger.setLevel(logging.INFO)
    _quiet_failed_saves()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _terminate)
    accelerators = any(importlib.util.find_spec(name) for name in ("libtpu", "jax_plugins"))
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not accelerators:
        keep_heap()


def _quiet_failed_saves() -> None:
    """When a save fails, Orbax's threads print a traceback for each array. The error is raised as well."""
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.name not in ("absl", "asyncio") or record.levelno < logging.ERROR)
    logging.basicConfig(handlers=[handler])

    def report(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report


def _terminate(number: int, frame: Any) -> None:
    raise SystemExit(128 + number)  # unwinds, so that partial files and a bucket's lock are removed


def keep_heap() -> None:
    """Has glibc keep freed memory. XLA's CPU backend otherwise maps and faults in its scratch every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def leave_hosts(status: int) -> None:
    """Ends a process that has joined others at once: an orderly exit would wait for them all."""
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        time.sleep(2)  # lets the others report the same error before they lose this host
        os._exit(status)
