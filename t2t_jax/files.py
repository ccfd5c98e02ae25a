"""Paths that may be local or in a bucket, and writes that are whole or absent."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from t2t_jax.errors import InputError

PathLike = str | os.PathLike[str]
FORMAT_VERSION = 1  # of work folders and model folders
# Buckets go through gcsfs's JSON API: not through an installed TensorFlow, nor gcsfs's experimental class.
BUCKET_ENVIRONMENT = {"EPATH_USE_TF": "0", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}


def is_remote(location: PathLike) -> bool:
    return os.fspath(location).startswith("gs://")


def path(location: PathLike) -> Path:
    """A `Path`, or for `gs://` an object that acts like one."""
    if not is_remote(location):
        if re.match(r"\w{2,}://|gs:/", os.fspath(location)):
            raise InputError(f"{location}: only local paths and gs://BUCKET/... are supported")
        return Path(os.path.expanduser(location))  # noqa: PTH111 (Path's own fails on an unknown ~user)
    os.environ.update({name: value for name, value in BUCKET_ENVIRONMENT.items() if name not in os.environ})
    import fsspec
    from etils import epath
    from etils.epath import gpath

    with contextlib.suppress(AttributeError):  # etils has read its variable already if TFDS or Orbax has used it
        gpath._is_tf_installed.cache_clear()
    # By default a folder's listing is remembered for ever, which hides what other hosts write.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return cast(Path, epath.Path(location))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "t2t_jax"


def sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


@contextlib.contextmanager
def replacing(location: PathLike) -> Iterator[IO[bytes]]:
    """Opens a file that takes its name only once the block has ended without an error."""
    file = path(location)
    if file.is_dir():
        raise InputError(f"{file}: is a folder, but a file name is needed")
    if is_remote(file):
        with tempfile.TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            with file.open("wb") as upload:
                shutil.copyfileobj(spool, upload)
    elif file.exists() and not file.is_file():  # a pipe or a device cannot be replaced
        with file.open("wb") as stream:
            yield stream
    else:
        file = file.resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f"{file.name}.{os.getpid()}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def write(location: PathLike, content: bytes | str) -> None:
    with replacing(location) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as reader, replacing(target) as writer:
        shutil.copyfileobj(reader, writer)


def write_json(location: PathLike, content: Any) -> None:
    write(location, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def check(file: Path, digest: str | None = None) -> None:
    """Makes sure that a stored file is there, with the SHA-256 that was recorded for it."""
    if not file.exists():
        raise InputError(f"{file}: is missing")
    if digest and sha256(file) != digest:
        raise InputError(f"{file}: is damaged or was replaced (its hash is not the recorded one)")


def read(file: Path, digest: str | None = None) -> bytes:
    check(file, digest)
    return file.read_bytes()


def read_json(file: Path, *keys: str) -> dict[str, Any]:
    """A stored JSON object, which must have `keys` and no format version newer than ours."""
    content = read(file)
    try:
        stored = json.loads(content)
        newer = stored.get("format_version", FORMAT_VERSION) > FORMAT_VERSION
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{file}: is damaged ({error})") from error
    if newer:
        raise InputError(
            f"{file}: has format version {stored['format_version']}, and this t2t-jax reads up to "
            f"{FORMAT_VERSION}; upgrade it"
        )
    if missing := [key for key in keys if key not in stored]:
        raise InputError(f"{file}: is damaged or not of the expected kind (it has no {missing[0]!r})")
    return stored


def empty_folder(location: PathLike) -> Path:
    """A place for new output, which may not hold anything that could be lost."""
    folder = path(location)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: exists and is not an empty folder; remove it or choose another")
    return folder
