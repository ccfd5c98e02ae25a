"""The input and output of the commands that write a line for each line."""

import contextlib
import os
import stat
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import IO

from t2t_jax import files
from t2t_jax.errors import InputError
from t2t_jax.text.corpus import read_sentence_batches


def convert_lines(args: Namespace, convert: Callable[[list[str], int], list[str]]) -> None:
    """Streams `--input` to `--output` through `convert(lines, number of the first)`."""
    destination = "-" if args.output == "/dev/stdout" else args.output
    source_file = _identity(args.input, sys.stdin)
    if source_file is not None and source_file == _identity(destination, sys.stdout):
        raise InputError(
            f"{'standard output' if destination == '-' else destination}: is the input too, which would be lost"
        )
    with contextlib.nullcontext(sys.stdout.buffer) if destination == "-" else files.replacing(destination) as output:
        done = 0
        for lines in read_sentence_batches(args.input, args.encoding, args.corpus_format):
            output.write("".join(f"{line}\n" for line in convert(lines, done + 1)).encode())
            output.flush()
            done += len(lines)


def _identity(name: str, standard_stream: IO) -> object:
    """What is equal for two names of one regular file. Anything else, such as a terminal, has None."""
    if files.is_remote(name):
        return name
    try:
        status = os.fstat(standard_stream.fileno()) if name == "-" else files.path(name).stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
