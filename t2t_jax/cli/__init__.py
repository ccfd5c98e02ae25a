"""The `t2t-jax` command. Nothing heavy is imported until the arguments have been read."""

import os
import signal
import sys
from collections.abc import Sequence

from t2t_jax.cli import commands, process
from t2t_jax.cli.parser import make_parser
from t2t_jax.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0; 2 for a user's mistake; or 128 plus the number of the signal that stopped it."""
    args = make_parser().parse_args(argv)
    process.configure(needs_accelerator="device" in args)
    try:
        getattr(commands, f"run_{args.command}")(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        from_bucket = type(error).__module__.startswith(("gcsfs", "google.auth"))
        if not (from_bucket or isinstance(error, InputError | OSError)):
            raise
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and named else error
        message = f"cannot use the bucket: {message}" if from_bucket else message
        print(f"t2t-jax: error: {message}", file=sys.stderr, flush=True)
        process.leave_hosts(2)
        return 2
    except KeyboardInterrupt as stop:
        print(f"t2t-jax: {str(stop) or 'interrupted'}", file=sys.stderr)
        return 128 + getattr(stop, "number", signal.SIGINT)
    return 0
