"""Settings of the whole process, which the command may make and the library may not."""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib.util
import io
import logging
import os
import platform
import signal
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from t2t_jax.base import files, kept_traces
from t2t_jax.cli.output import show, with_flags

log = logging.getLogger(__name__)
# Options of glibc's `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8
_terminating = threading.Event()


class Terminated(SystemExit):
    """SIGTERM, raised so that partial files and a lease are removed on the way out."""


class _Log(logging.Handler):
    """Looks standard error up each time, so that lines go above a progress bar that has taken it over."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self._args = args

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        record.msg = with_flags(str(record.msg), self._args)  # and not its arguments, which may quote users' text
        show(prefix + record.getMessage(), sys.stderr)


def log_to_stderr(args: Namespace) -> None:
    logger = logging.getLogger("t2t_jax")
    logger.handlers, logger.propagate = [_Log(args)], False
    logger.setLevel(logging.INFO)


def configure(needs_accelerator: bool, prepares_data: bool = False) -> None:
    """Sets the environment, signals and heap. Call it before JAX is imported.

    Args:
        needs_accelerator: Whether the command may use a GPU or TPU.
        prepares_data: Whether it starts with the data step. It then calls `keep_heap_on_cpu` after that step.
    """
    defaults = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2", "TF_CPP_MIN_LOG_LEVEL": "2"}
    for name, value in (defaults | files.BUCKET_ENVIRONMENT).items():
        os.environ.setdefault(name, value)
    if not needs_accelerator:  # a run may be holding it
        os.environ["JAX_PLATFORMS"] = "cpu"
    gc.set_threshold(100_000)  # importing and tracing make many small objects that live on
    atexit.register(gc.freeze)  # and a last collection of them all would only delay the exit
    _quiet_failed_saves()
    _set_compile_cache(warn=needs_accelerator)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if not prepares_data and _runs_on_cpu():
        keep_heap(one_arena=False)
    elif needs_accelerator and _runs_on_cpu():
        _use_one_arena()  # too late once any thread has started, and it holds no memory back
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _terminate)
        _watch_for_unhandled_sigterm()


def _set_compile_cache(warn: bool) -> None:
    """Has JAX keep compiled programs in our cache folder, unless the user chose one or it cannot be written."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    try:
        folder = files.cache_folder() / "compiled"  # a RuntimeError if the user has no home folder
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:
        if warn:
            log.warning("compiled programs are not kept (%s); XDG_CACHE_HOME chooses another cache folder", error)
    else:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)


def share_gpu_memory() -> None:
    """Has JAX take a GPU's memory as it is needed, and not three quarters at once. Call it before JAX starts."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@contextlib.contextmanager
def keeping_traces() -> Iterator[None]:
    """Keeps the traces of searches beside JAX's compiled programs, if those are kept on this machine."""
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    is_kept = folder and "://" not in folder and os.environ.get("JAX_ENABLE_COMPILATION_CACHE") not in ("0", "false")
    with kept_traces.keeping_in(Path(f"{folder}/traces") if is_kept else None):
        yield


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
    _terminating.set()
    raise Terminated(128 + number)


@functools.cache  # one watcher a process
def _watch_for_unhandled_sigterm() -> None:
    """Ends a process that gets SIGTERM while it waits for other hosts, as it does when host 0 prepares the data.

    Python runs no signal handler during that wait, and JAX aborts the process once host 0 has gone.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)  # the number of each signal is written there at once

    def watch() -> None:
        while True:
            (number,) = os.read(reader, 1)
            in_training = signal.getsignal(signal.SIGTERM) is not _terminate  # which saves a checkpoint first
            if number == signal.SIGTERM and not in_training and _has_joined_hosts() and not _terminating.wait(0.5):
                os._exit(128 + number)

    threading.Thread(target=watch, daemon=True).start()


def _runs_on_cpu() -> bool:
    has_accelerator_plugin = any(importlib.util.find_spec(name) for name in ("libtpu", "jax_plugins"))
    return os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator_plugin


def keep_heap_on_cpu() -> None:
    if _runs_on_cpu():
        keep_heap()


def keep_heap(one_arena: bool = True) -> None:
    """Has glibc keep freed memory. XLA's CPU backend otherwise maps and faults in its scratch every step.

    The data step must come first: with this setting, reading a large corpus takes about a third more memory.
    Searches do without `one_arena`: they run in several threads, which would wait for its lock.
    """
    if one_arena:
        _use_one_arena()
    _mallopt(M_TRIM_THRESHOLD, -1)
    _mallopt(M_MMAP_MAX, 0)


def _use_one_arena() -> None:
    """Makes all threads share the main heap. A thread's own heap maps large blocks afresh, whatever is set."""
    _mallopt(M_ARENA_MAX, 1)


def _mallopt(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def keep_stdout_for_results() -> None:
    """Sends what native code prints to standard error. Gloo, which links CPU hosts, would write into `--json`."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)


def _has_joined_hosts() -> bool:
    is_initialized = getattr(sys.modules.get("jax.distributed"), "is_initialized", None)  # JAX may not be loaded
    return is_initialized is not None and is_initialized()


def leave_hosts(status: int) -> None:
    """Ends a process that has joined others at once: an orderly exit would wait for them all."""
    if _has_joined_hosts():
        time.sleep(2)  # lets the others report the same error before they lose this host
        os._exit(status)
