"""Keeps two runs out of one work folder, with a lock that a killed run does not keep."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from t2t_jax import files
from t2t_jax.errors import InputError

log = logging.getLogger(__name__)
LEASE_SECONDS = 30.0


class Busy(InputError):
    """A live run holds the lock."""


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    busy = Busy(f"{folder}: another run is using this work folder")
    if files.is_remote(folder):
        with _lease(folder / "lock", busy):
            yield
        return
    lock = filelock.FileLock(folder / "lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise busy from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _lease(file: Path, busy: Busy) -> Iterator[None]:
    """A bucket has no locks. The holder keeps rewriting a file, and one that stops changing is free."""

    def read() -> bytes | None:
        try:
            return file.read_bytes()
        except FileNotFoundError:
            return None

    def renew() -> bytes:
        file.write_bytes(token := uuid.uuid4().hex.encode())
        return token

    def watch(token: bytes, polls: int) -> None:
        for _ in range(polls):
            time.sleep(LEASE_SECONDS / 30)
            if read() not in (token, None):
                raise busy

    def keep() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            try:
                renew()
            except Exception as error:  # the next turn may get through
                log.warning("could not renew %s: %s", file, error)

    if held := read():
        log.info("waiting up to %d s to see whether the run that locked %s is alive", LEASE_SECONDS, file.parent)
        watch(held, 30)
    watch(renew(), 2)  # of two that start together, the later writer wins
    released = threading.Event()
    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        released.set()
        keeper.join()
        file.unlink(missing_ok=True)
