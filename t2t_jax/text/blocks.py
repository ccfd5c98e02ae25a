"""The bytes of a file, pipe or archive, in blocks. An empty block says that a pipe has no more for now."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import select
import shutil
import sys
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

from t2t_jax import files
from t2t_jax.errors import InputError

MAX_EXPANSION = 200  # Text expands three to ten times.
EXPANSION_ALLOWANCE = 100_000_000
_BLOCK_BYTES = 1 << 16
_PATIENCE_SECONDS = 0.05
_REFUSED = {
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it first, with: zstd -d",
    rb".{257}ustar[\0 ][0 ]|7z\xbc\xaf|Rar!\x1a": "is a tar, 7z or rar archive; unpack it first",
    rb"\xd0\xcf\x11\xe0": "is an Office document; save it as CSV or plain text",
    rb"%PDF-\d|\{\\rtf1": "is a PDF or RTF document; save it as plain text",
    rb"PAR1\x15": "is a Parquet file; save it as JSON Lines",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file with: git lfs pull",
}


def display_name(path: str | os.PathLike) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def read_blocks(path: str | os.PathLike) -> Iterator[bytes]:
    """The decompressed content of `path`, where "-" is standard input."""
    name = display_name(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else files.path(name).open("rb") as file:
            yield from _unpack(_arrivals(file), name)
    except InputError:
        raise
    # zipfile raises RuntimeError for a password or an unknown method, and ValueError for a bad offset.
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or f"truncated, damaged or unreadable ({error})"
        raise InputError(f"{name}: {cause}") from error


def _arrivals(file: Any) -> Iterator[bytes]:
    read = getattr(file, "read1", file.read)
    patience = _PATIENCE_SECONDS
    while block := read(_BLOCK_BYTES):
        yield block
        start = time.monotonic()
        try:
            ready = bool(select.select([file], [], [], max(patience, 0))[0])
        except (OSError, TypeError, ValueError):  # Not a local file, so nobody is typing.
            ready = True
        patience -= time.monotonic() - start
        if not ready:
            yield b""
            patience = _PATIENCE_SECONDS


def _unpack(blocks: Iterator[bytes], name: str, layers: int = 0) -> Iterator[bytes]:
    head = b""
    for block in blocks:
        head += block
        if len(head) >= 10 or b"\n" in head:
            break
    blocks = chain([head], blocks)
    for magic, cause in _REFUSED.items():
        if re.match(magic, head, re.DOTALL):
            raise InputError(f"{name} {cause}")
    if not re.match(rb"\x1f\x8b|BZh\d(1AY&SY|\x17rE8)|\xfd7zXZ|PK(\x03\x04|\x05\x06)", head):
        return blocks
    if layers == 2:
        raise InputError(f"{name} is compressed more than twice; unpack it first")
    packed = _BlockFile(blocks)
    return _limit_expansion(_unpack(_decompress(packed, head, name), name, layers + 1), packed, name)


class _BlockFile(io.RawIOBase):
    """Blocks as a file, for the decompressors."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.blocks, self.rest, self.bytes_read = filter(None, blocks), io.BytesIO(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (size := self.rest.readinto(buffer)):
            self.rest = io.BytesIO(next(self.blocks, b""))
            size = self.rest.readinto(buffer)
        self.bytes_read += size
        return size


def _decompress(packed: _BlockFile, head: bytes, name: str) -> Iterator[bytes]:
    openers: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
    stream = io.BufferedReader(packed)
    with openers[head[:2]](stream) if head[:2] in openers else _open_zip(stream, name) as file:
        while block := file.read(_BLOCK_BYTES):
            yield block


@contextlib.contextmanager
def _open_zip(stream: BinaryIO, name: str) -> Iterator[Any]:
    with tempfile.TemporaryFile() as copy:  # The index is at the end, and a pipe cannot seek.
        shutil.copyfileobj(stream, copy)
        archive = zipfile.ZipFile(copy)
        members = [m for m in archive.namelist() if not re.search(r"^__MACOSX/|\.DS_Store$|/$", m)]
        if {"[Content_Types].xml", "mimetype"} & set(members):
            raise InputError(f"{name} is an Office document; save it as CSV or plain text")
        if len(members) != 1:
            raise InputError(f"{name} is a zip archive of {len(members)} files, not one; unpack it first")
        with archive.open(members[0]) as file:
            yield file


def _limit_expansion(blocks: Iterator[bytes], packed: _BlockFile, name: str) -> Iterator[bytes]:
    size = 0
    for block in blocks:
        size += len(block)
        if size > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * packed.bytes_read):
            raise InputError(f"{name} expands past the limit of {MAX_EXPANSION} times; unpack it first")
        yield block
