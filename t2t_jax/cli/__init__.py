"""The `t2t-jax` command. Nothing heavy is imported until the arguments have been read."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence

from t2t_jax.base.errors import InputError
from t2t_jax.cli import commands, process
from t2t_jax.cli.output import show, with_flags
from t2t_jax.cli.parser import make_parser
from t2t_jax.cli.streams import check_destination

PREPARE_DATA = ("prepare", "train", "sweep")  # the commands that start with the data step
USE_A_MODEL = ("translate", "evaluate", "score", "parse", "attention")
SEARCH = ("translate", "evaluate", "score", "parse", "train", "sweep")  # the commands whose searches are kept


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command.

    Args:
        argv: The arguments, without the program's name. By default, those of this process.

    Returns:
        The exit status: the command's own, which is 0 unless it returns another; 2 for a user's mistake; or 128
        plus the number of the signal that stopped it.
    """
    args = make_parser().parse_args(argv)
    process.log_to_stderr(args)
    if args.command in USE_A_MODEL:
        process.share_gpu_memory()
    process.configure(needs_accelerator="device" in args, prepares_data=args.command in PREPARE_DATA)
    try:
        check_destination(args)
        with process.keeping_traces() if args.command in SEARCH else contextlib.nullcontext():
            status = getattr(commands, f"run_{args.command}")(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        message = _message_for_user(error)
        if message is None:
            raise
        show(f"t2t-jax: error: {with_flags(message, args)}", sys.stderr)
        process.leave_hosts(2)
        return 2
    except KeyboardInterrupt as stop:
        print(f"t2t-jax: {str(stop) or 'interrupted'}", file=sys.stderr)
        if hasattr(stop, "number"):  # training's `Interrupted`, on which all hosts have agreed
            return 128 + stop.number
        process.leave_hosts(128 + signal.SIGINT)
        return 128 + signal.SIGINT
    except process.Terminated:  # outside training, where other hosts may still be waiting for this one
        process.leave_hosts(128 + signal.SIGTERM)
        raise
    return 0 if status is None else status


def _message_for_user(error: Exception) -> str | None:
    """What to say of an error that the user can fix. Any other is a bug, and keeps its traceback."""
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    if type(error).__module__.startswith(("gcsfs", "google.auth")):
        return f"cannot use the bucket: {message}"
    return message if isinstance(error, InputError | OSError) else None
