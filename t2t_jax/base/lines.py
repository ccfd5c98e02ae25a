"""Text from a file or a pipe, compressed or not. A legacy encoding is never guessed, and no byte is ever replaced."""

import codecs
import contextlib
import functools
import io
import logging
import os
import re
import select
import shutil
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from t2t_jax.base import files
from t2t_jax.base.errors import InputError

log = logging.getLogger(__name__)
MAX_LINE_BYTES = 1_000_000
MAX_EXPANSION = 200  # Text expands three to ten times.
EXPANSION_ALLOWANCE = 100_000_000  # bytes to which any file may expand
LINE_ALLOWANCE = 1_000_000  # and lines, beyond which each must take up a byte of the file
BATCH_LINES = 2000
_BLOCK_BYTES = 200_000  # The first block decides the encoding.
_PATIENCE_SECONDS = 0.05  # for a pipe to fill a batch
_BYTE_ORDER_MARK = "\ufeff"
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_DECLARATION = re.compile(  # of XML, in the header of a PO file, or in the head of an HTML page
    rb"""(?:<\?xml[^>]*encoding=["']|(?>(?:\s*#.*)*)\s*msgid ""\s+msgstr (?:".*\s+)*?"Content-Type:.*charset="""
    rb"""|\s*<(?:!|html|head)(?s:.{0,1024}?)<meta\s[^>]{0,200}?charset=["']?)"""
    rb"(?!utf|charset)([\w-]+)",
    re.IGNORECASE,
)
_CLUTTER = re.compile(r"^__MACOSX/|\.DS_Store$|/$")  # in a zip
_NOTES = re.compile(r"(^|/)(readme|licen[cs]e)(\.txt|\.md)?$", re.IGNORECASE)

# Kinds of file, by their first bytes.
_COMPRESSED = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh\d(1AY&SY|\x17rE8)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_OFFICE = "is an Office document; save it as CSV or plain text, or a table of pairs as xlsx"
_REFUSED = {
    _OFFICE: rb"\xd0\xcf\x11\xe0",
    "is a tar, 7z or rar archive; unpack it first": rb".{257}ustar[\0 ][0 ]|7z\xbc\xaf|Rar!\x1a",
    "is a PDF or RTF document; save it as plain text": rb"%PDF-\d|\{\\rtf1",
    "is Parquet, which is read only as a whole corpus, from a file that is not compressed or piped": rb"PAR1[\0-\x1f]",
    "is an Arrow file; save it as Parquet or JSON Lines": rb"ARROW1\0",
    "is a Git LFS pointer; fetch the file with: git lfs pull": rb"version https://git-lfs",
}


def read_lines(path: files.PathLike, encoding: str | None = None) -> Iterator[str]:
    """Streams the lines of `path` ("-" is standard input), less their endings.

    `encoding` is for a file that is not recognisably UTF-8, UTF-16 or UTF-32.
    """
    with open_text(path, encoding) as file:
        yield from file.lines()


def read_line_batches(
    path: files.PathLike, encoding: str | None = None, limit: int = BATCH_LINES
) -> Iterator[list[str]]:
    """The lines of `read_lines` in lists of `limit`, or of fewer where a pipe or terminal pauses."""
    with open_text(path, encoding) as file:
        batch: list[str] = []
        for count, line in enumerate(file.lines(), 1):
            if not batch:
                deadline = time.monotonic() + _PATIENCE_SECONDS
            batch.append(line)
            if len(batch) == limit or file.source.pauses_after(count, deadline):
                yield batch
                batch = []
        if batch:
            yield batch


def display_name(path: files.PathLike) -> str:
    """What messages call the file."""
    return "standard input" if path == "-" else os.fspath(path)


@contextlib.contextmanager
def open_text(path: files.PathLike, encoding: str | None = None, head_bytes: int = 0) -> Iterator["TextFile"]:
    """Opens `path` and takes off its compression. On a pipe, it waits for a line and for `head_bytes`."""
    with open_file(path, encoding, head_bytes) as file:
        if isinstance(file, Archive):
            raise file.refusal()
        yield file


@contextlib.contextmanager
def open_file(path: files.PathLike, encoding: str | None, head_bytes: int) -> Iterator["TextFile | Archive"]:
    """`open_text`, for a caller that also takes a zip of several files."""
    name = display_name(path)
    with contextlib.ExitStack() as stack:
        with explaining(name):
            stream = sys.stdin.buffer if path == "-" else stack.enter_context(files.path(name).open("rb"))
        yield _unpack(_Source(name, stream, head_bytes), encoding, head_bytes, stack)


def _unpack(
    source: "_Source", encoding: str | None, head_bytes: int, stack: contextlib.ExitStack
) -> "TextFile | Archive":
    from xopen import xopen

    stream: IO[bytes]
    while compression := _recognize(source.head, _COMPRESSED):
        if source.layers == 2:
            raise InputError(f"{source.name} is compressed more than twice; unpack it first")
        with explaining(source.name, compression):
            if compression != "zip":
                stream = stack.enter_context(xopen(io.BufferedReader(source), "rb", threads=0))
            elif len((archive := Archive(source, stack)).members) == 1:
                stream = archive.open(archive.members[0])
            else:
                return archive
        source = _Source(source.name, stream, head_bytes, compression, source)
    if cause := _recognize(source.head, _REFUSED):
        raise InputError(f"{source.name} {cause}")
    return TextFile(source, encoding)


class Archive:
    """An open zip. Its `members` leave out folders, what macOS adds, and a README or licence beside other files."""

    def __init__(self, source: "_Source", stack: contextlib.ExitStack) -> None:
        self.name, self._source, self._stack = source.name, source, stack
        self.file = source.whole(stack)
        self._zip = zipfile.ZipFile(self.file)
        names = [name for name in self._zip.namelist() if not _CLUTTER.search(name)]
        self.members = [name for name in names if not _NOTES.search(name)] or names
        self.is_office_document = "[Content_Types].xml" in names or "mimetype" in names
        self.check_expansion(EXPANSION_ALLOWANCE)

    def check_expansion(self, allowance: int) -> int:
        """Refuses the archive by the sizes in its index, to which `zipfile` holds each member. Returns the limit."""
        index, limit = self._zip.infolist(), max(allowance, MAX_EXPANSION * self._source.stored.size)
        if sum(member.file_size for member in index) > limit:
            raise InputError(f"{self.name} expands past the limit of {MAX_EXPANSION} times; unpack it first")
        # For other methods, `zipfile` unpacks a whole block at once, however large it comes out.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in index):
            raise InputError(f"{self.name} is a zip archive that is not compressed by Deflate; unpack it first")
        return limit

    def open(self, member: str) -> IO[bytes]:
        with explaining(self.name, "zip"):
            return self._stack.enter_context(self._zip.open(member))

    def open_text(self, member: str, encoding: str | None) -> "TextFile":
        return TextFile(_Source(f"{self.name}/{member}", self.open(member), 0, "zip", self._source), encoding)

    def refusal(self) -> InputError:
        """For a caller that needs one text."""
        cause = f"is a zip archive of {len(self.members)} files, not one; unpack it first"
        return InputError(f"{self.name} {_OFFICE if self.is_office_document else cause}")


class TextFile:
    """An open file, which can be read once. Its `head` shows the start without using it up."""

    def __init__(self, source: "_Source", encoding: str | None) -> None:
        self.source = source
        self.name = source.name
        self._codec = _choose_codec(source.head, encoding, self.name)
        self.head = source.head.decode(self._codec, "ignore").lstrip(_BYTE_ORDER_MARK)
        self._ending = "\r" if "\r" in self.head and "\n" not in self.head else "\n"

    def lines(self) -> Iterator[str]:
        """The lines, less their endings. Only LF ends a line; text without any uses CR."""
        ends_with_cr, may_be_too_long = self._ending == "\r", MAX_LINE_BYTES // 4  # A character has up to four bytes.
        number = 0
        try:
            for number, line in enumerate(self._pieces(MAX_LINE_BYTES + 3), 1):
                if len(line) > may_be_too_long and _size(line) > MAX_LINE_BYTES:
                    raise InputError(f"{self.name}, line {number}: longer than the limit of 1 MB")
                if "\0" in line and re.search(r"\0.?\0", line):  # as UTF-16 and UTF-32 look in UTF-8
                    raise InputError(f"{self.name}, line {number}: binary data, or a change of encoding")
                if ends_with_cr and "\n" in line:
                    raise InputError(f"{self.name}, line {number}: ends with LF, but earlier lines end with CR")
                yield line.rstrip("\r\n").lstrip(_BYTE_ORDER_MARK)  # Joined files have a mark each.
        except UnicodeError as error:
            raise self._undecodable(error, number) from error

    def pieces(self, limit: int) -> Iterator[str]:
        """The text as written, cut after each line and after `limit` characters of one."""
        lines = 0
        try:
            for piece in self._pieces(limit):
                lines += piece[-1] == self._ending
                yield piece
        except UnicodeError as error:
            raise self._undecodable(error, lines) from error

    def _pieces(self, limit: int) -> Iterator[str]:
        text = io.TextIOWrapper(io.BufferedReader(self.source), self._codec, newline=self._ending)
        return iter(functools.partial(text.readline, limit), "")

    def _undecodable(self, error: UnicodeError, lines_read: int) -> InputError:
        codec = self._codec.removesuffix("-sig").upper()
        if not isinstance(error, UnicodeDecodeError):  # Some codecs give no position.
            return InputError(f"{self.name} is not valid {codec}", "check `data.encoding`")
        line = lines_read + error.object[: error.start].decode(self._codec, "ignore").count(self._ending) + 1
        cause = "it may be a binary file" if "\0" in self.head else "mend this line"
        return InputError(
            f"{self.name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {codec}",
            f"if the whole file has another encoding, name it, as in `data.encoding=cp1252`; otherwise {cause}",
        )


def _size(line: str) -> int:
    return len(line.removesuffix("\n").removesuffix("\r").encode(errors="replace"))


def _choose_codec(head: bytes, encoding: str | None, name: str) -> str:
    """The form of Unicode that `head` is in; else the encoding that the user or the file states; else UTF-8."""
    import chardet

    if encoding:
        stated = _codec_name(encoding, "`data.encoding`")
    elif declaration := _DECLARATION.match(head):
        stated = _codec_name(declaration[1].decode(), name)
        if stated in ("iso8859-1", "ascii") and b"<meta" in declaration[0].lower():
            stated = "cp1252"  # as browsers read it
    else:
        stated = "utf-8"
    detected = chardet.detect(head, include_encodings=["ascii", *_UNICODE], no_match_encoding="ascii")["encoding"]
    if detected in (None, "ascii"):
        return stated
    codec = str(detected).lower()
    if encoding and codec.split("-")[:2] != stated.split("-")[:2]:  # One `data.encoding` serves all the files of a run.
        log.warning(
            "%s: is read as %s, not in the `data.encoding` %s", name, codec.removesuffix("-sig").upper(), encoding
        )
    return codec


def _codec_name(encoding: str, where: str) -> str:
    try:
        b"a".decode(encoding, "ignore")  # Refuses codecs that are not for text, such as hex.
    except (LookupError, ValueError):
        raise InputError(f"{where}: unknown encoding {encoding!r}; examples are cp1252 and gbk") from None
    codec = codecs.lookup(encoding).name
    return f"{codec}-le" if codec in ("utf-16", "utf-32") else codec  # Without a mark, it has Windows' byte order.


class _Source(io.RawIOBase):
    """A stream of bytes whose `head` is known, and which counts what it has fetched."""

    def __init__(
        self, name: str, stream: Any, head_bytes: int, compression: str | None = None, outer: "_Source | None" = None
    ) -> None:
        self.name = name
        self.size = 0
        self.stored: _Source = outer.stored if outer else self  # the file that this one is unpacked from
        self.layers: int = outer.layers + 1 if outer else 0
        self.is_archived = False  # Then a zip's index has stated the sizes.
        self._stream = stream
        self._pipe = stream if not compression and (not stream.seekable() or stream.isatty()) else None
        self._read = stream.read if compression else getattr(stream, "read1", stream.read)
        self._compression = compression
        self._pending = bytearray()
        self._lines = 0  # counted on a pipe, and in what is unpacked
        self._ended = False
        while not self._ended and self.size <= MAX_LINE_BYTES:
            if self.size >= head_bytes and b"\n" in self._pending:
                break
            self._fetch()
        self.head = bytes(self._pending[: MAX_LINE_BYTES + _BLOCK_BYTES])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pending and not self._ended:
            self._fetch()
        size = min(len(buffer), len(self._pending))
        buffer[:size] = self._pending[:size]
        del self._pending[:size]
        return size

    def pauses_after(self, lines: int, deadline: float) -> bool:
        """Whether `deadline` passes with no more than so many whole lines having come."""
        while self._pipe and self._lines <= lines and not self._ended and len(self._pending) <= MAX_LINE_BYTES:
            try:
                readable, _, _ = select.select([self._pipe], [], [], max(deadline - time.monotonic(), 0))
            except (OSError, TypeError, ValueError):  # Not the system's own pipe, so nobody is typing.
                return False
            if not readable:
                return True
            self._fetch()
        return False

    def whole(self, stack: contextlib.ExitStack) -> IO[bytes]:
        """All the bytes, in a file that can seek. What is piped, remote or packed is copied."""
        self.stored.is_archived = True
        if isinstance(self._stream, io.BufferedReader) and not self._pipe and not self._compression:
            self.size = self._stream.seek(0, os.SEEK_END)
            return self._stream
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        shutil.copyfileobj(self, copy)
        return copy

    def _fetch(self) -> None:
        """Reads a block. Unpacked ones are held back until their stored bytes prove to be within the limits."""
        stored_before = self.stored.size
        while True:
            with explaining(self.name, self._compression):
                block = self._read(_BLOCK_BYTES)
            self._pending += block
            self._ended = not block
            self.size += len(block)
            if not self._compression:
                self._lines += block.count(b"\n") if self._pipe else 0
                return
            self._lines += block.count(b"\n") or block.count(b"\r")
            most_bytes, most_lines = MAX_EXPANSION * self.stored.size, self.stored.size
            if self.size > max(EXPANSION_ALLOWANCE, most_bytes):
                raise InputError(f"{self.name} expands past the limit of {MAX_EXPANSION} times; unpack it first")
            if self._lines > max(LINE_ALLOWANCE, most_lines):
                raise InputError(f"{self.name} expands past the limit of a line for each byte; unpack it first")
            is_proven = self.stored.size > stored_before or self.stored.is_archived
            if self._ended or (is_proven and self.size <= most_bytes and self._lines <= most_lines):
                return


@contextlib.contextmanager
def explaining(name: str, compression: str | None = None) -> Iterator[None]:
    """Turns a failure to read into a message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each decompressor and each file system has errors of its own.
        if compression:
            cause = " ".join(str(error).split()) or type(error).__name__
            raise InputError(f"{name}: truncated, damaged or unreadable {compression} data ({cause})") from error
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or f'cannot be read ({error})'}") from error


def _recognize(head: bytes, signatures: dict[str, bytes]) -> str | None:
    return next((kind for kind, signature in signatures.items() if re.match(signature, head, re.DOTALL)), None)
