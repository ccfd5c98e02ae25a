"""The traced programs that a command keeps, so that the next one need not trace the model.

JAX's own cache keeps compiled programs, but finds one only after tracing it again. The library keeps no traces: in a
user's own program, our source files may not be all the code that a trace depends on.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from t2t_jax.base import files

_folders: list[Path | None] = [None]


@contextlib.contextmanager
def keeping_in(folder: Path | None) -> Iterator[None]:
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.pop()


def are_kept() -> bool:
    return _folders[-1] is not None


def read_or_make(key: str, make: Callable[[], bytearray]) -> bytearray:
    """The trace that was kept under this key, or else a new one. A file starts with its hash, so damage is noticed."""
    if (folder := _folders[-1]) is None:
        return make()
    file = folder / digest(key.encode())
    with contextlib.suppress(OSError):
        recorded, _, trace = file.read_bytes().partition(b"\n")
        if recorded == digest(trace).encode():
            return bytearray(trace)
    made = make()
    with contextlib.suppress(OSError):  # A full disk only makes the next command slower.
        files.write(file, digest(made).encode() + b"\n" + made)
    return made


def digest(content: bytes | bytearray) -> str:
    return hashlib.sha256(content).hexdigest()
