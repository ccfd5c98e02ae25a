"""The error that a user's mistake raises."""

import importlib
import re
from types import ModuleType

# How a message names a setting or an argument, perhaps with a value: `init_from`, or `data.columns=A,B`.
OPTION = re.compile(r"`(?P<name>[a-z_.]+)(?:=(?P<value>[^`\s]+))?`")


class InputError(ValueError):
    """A problem that the user can fix. The command line prints it alone and exits with 2.

    Args:
        cause: What is wrong.
        remedy: How to fix it. It names settings and arguments in backticks, as in "give `data.langs=en-de`". The
            command line shows the corresponding flag instead.
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)
        self.cause, self.remedy = cause, remedy

    @property
    def options(self) -> set[str]:
        """The settings and arguments that the remedy names."""
        return {option["name"] for option in OPTION.finditer(self.remedy)}

    def within(self, place: object) -> "InputError":
        """Returns the same error, with `place`, such as a file's name, added at the start of its message."""
        return InputError(f"{place}: {self.cause}", self.remedy)


class Diverged(InputError):
    """Training has ruined the weights, and would again with the same settings."""


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs the '{extra}' extra ({error})", f"in the checkout, run: pip install '.[{extra}]'"
        ) from error
