"""How commands print what is meant for people."""

import json
import re
from argparse import Namespace
from collections.abc import Callable
from typing import Any, TextIO

from t2t_jax.base.errors import OPTION

# What a terminal would obey: control characters but for tabs and line feeds, and overrides of the direction of text.
_COMMANDS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def show(text: str, file: TextIO | None = None) -> None:
    """Prints text that may quote users' files. Its escapes mean the same in JSON and in TOML."""
    print(_COMMANDS.sub(lambda command: f"\\u{ord(command[0]):04x}", text), file=file, flush=True)


def with_flags(message: str, args: Namespace) -> str:
    """Words each setting or argument that a message names as this command's flag for it, if it has one."""

    def flag(option: re.Match[str]) -> str:
        name = {"data.format": "corpus_format"}.get(option["name"], option["name"].removeprefix("data."))
        if name not in args:
            return option[0]
        if option["value"] == "false":
            return f"--no-{name}"
        return f"--{name.replace('_', '-')}" + ("" if option["value"] in (None, "true") else f" {option['value']}")

    return OPTION.sub(flag, message)


def print_figures(args: Namespace, figures: Any, describe: Callable[[Any], str]) -> None:
    show(json.dumps(figures, indent=2, ensure_ascii=False) if args.json else describe(figures))
