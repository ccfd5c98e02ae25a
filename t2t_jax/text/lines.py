"""Lines of text, as written, from a file or pipe in any encoding and with any line ending."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from t2t_jax.errors import InputError
from t2t_jax.text.blocks import display_name, read_blocks

MAX_LINE_BYTES = 1_000_000
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # UTF-32's mark starts with UTF-16's.
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1a]")


def read_lines(path: str | os.PathLike, encoding: str | None = None) -> Iterator[str]:
    """Streams the lines of `path` ("-" is standard input), less their endings.

    `encoding` is for a file that is not recognisably UTF-8, UTF-16 or UTF-32.
    """
    return chain.from_iterable(split_lines(read_text(path, encoding), display_name(path)))


def read_line_batches(path: str | os.PathLike, encoding: str | None = None, limit: int = 2000) -> Iterator[list[str]]:
    """The lines of `read_lines` in lists of `limit`, or of fewer where a pipe or terminal pauses."""
    batch: list[str] = []
    for lines in split_lines(read_text(path, encoding), display_name(path)):
        batch += lines
        while len(batch) >= limit or (batch and not lines):
            yield batch[:limit]
            del batch[:limit]
    if batch:
        yield batch


def split_lines(texts: Iterable[str], name: str) -> Iterator[list[str]]:
    """The lines that each piece of text completes. Only LF ends a line; text without any uses CR."""
    ending, rest, count = "\n", "", 0
    for text in chain(texts, [None]):
        rest += text or ""
        if not count and "\n" not in rest and (text is None or _too_long(rest)):
            ending = "\r"
        *lines, rest = rest.split(ending)
        if rest and (text is None or _too_long(rest)):
            lines.append(rest)
        for number, line in enumerate(lines, count + 1):
            if len(line) > MAX_LINE_BYTES // 4 and _too_long(line):
                raise InputError(f"{name}, line {number}: longer than the limit of 1 MB")
            if "\0" in line and re.search(r"\0.?\0", line):
                raise InputError(f"{name}, line {number}: binary data, or a change of encoding")
            if ending == "\r" and "\n" in line:
                raise InputError(f"{name}, line {number}: ends with LF, but earlier lines end with CR")
        count += len(lines)
        yield [line.rstrip("\r").lstrip("\ufeff") for line in lines]  # Joined files have a mark each.


def _too_long(line: str) -> bool:
    return len(line.removesuffix("\r").encode(errors="replace")) > MAX_LINE_BYTES


def read_text(path: str | os.PathLike, encoding: str | None = None) -> Iterator[str]:
    """The decoded content in pieces, less a byte-order mark. An empty piece is a pause in a pipe."""
    name, blocks = display_name(path), read_blocks(path)
    head = next(blocks)
    codec = _detect(head, encoding and _codec_name(encoding, "--encoding"), name)
    decoder = codecs.getincrementaldecoder(codec)()
    feeds = returns = 0
    settled, started = codec.startswith("utf"), False
    for block in chain([head], blocks, [None]):
        if block and not settled and not block.isascii():
            # One --encoding serves all the files of a run, and must not garble those that are UTF-8.
            settled = True
            if not _try_decode(block, "utf-8").isascii():
                codec, decoder = "utf-8", codecs.getincrementaldecoder("utf-8")()
        try:
            text = decoder.decode(block or b"", final=block is None)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(codec, errors="replace")
            line = 1 + (feeds + before.count("\n") or returns + before.count("\r"))
            raise InputError(
                f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {codec.upper()}; "
                "if the whole file has another encoding, name it, as in --encoding cp1252"
            ) from error
        except UnicodeError as error:  # Some codecs give no position.
            raise InputError(f"{name} is not valid {codec.upper()}; check --encoding") from error
        feeds += text.count("\n")
        returns += 0 if feeds else text.count("\r")
        yield text if started else text.lstrip("\ufeff")
        started = started or bool(text)


def _detect(head: bytes, named: str | None, name: str) -> str:
    for codec in ("utf-8", *_WIDE):
        if head.startswith("\ufeff".encode(codec)):
            return codec
    if named in _WIDE:
        return named
    controls = len(_CONTROL.findall(head.decode("latin-1")))
    binary = controls > max(1, len(head) / 20)
    wide_feeds = max(head.count(b"\n\0"), head.count(b"\0\n")) == head.count(b"\n")
    if binary or (controls and (wide_feeds or not _try_decode(head, "utf-8"))):
        texts = {codec: text for codec in _WIDE if not _CONTROL.search(text := _try_decode(head, codec))}
        plain = {codec: len(text.encode("ascii", "ignore")) for codec, text in texts.items()}
        best = max(plain, key=plain.__getitem__, default=None)
        if best and (re.search("[\n\r ]", texts[best]) or plain[best] > len(texts[best]) / 2):
            return best
    if named in ("utf-16", "utf-32"):
        return f"{named}-le"
    if binary:
        raise InputError(f"{name} is a binary file, not text")
    declared = re.match(rb"""<\?xml[^>]*encoding=["'](?!utf)([\w-]+)""", head, re.IGNORECASE)
    return named or (_codec_name(declared[1].decode(), name) if declared else "utf-8")


def _try_decode(block: bytes, codec: str) -> str:
    """The text of a block that may stop within a character, or nothing if it is invalid."""
    try:
        return codecs.getincrementaldecoder(codec)().decode(block)
    except UnicodeDecodeError:
        return ""


def _codec_name(encoding: str, where: str) -> str:
    try:
        "a".encode(encoding)  # Refuses codecs that are not for text, such as hex.
    except (LookupError, ValueError):
        raise InputError(f"{where}: unknown encoding {encoding!r}; examples are cp1252 and gbk") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")
