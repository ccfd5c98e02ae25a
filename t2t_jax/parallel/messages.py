"""Messages between the hosts of a run. Every host must make the same calls, in the same order."""

import concurrent.futures
import json
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from t2t_jax.errors import InputError

T = TypeVar("T")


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
    future = in_background(function) if jax.process_index() == 0 else None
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


def in_background(function: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Unlike an executor's thread, this one does not keep the process from ending."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
