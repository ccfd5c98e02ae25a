"""The error that a user's mistake raises."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A problem that the user can fix. The command line prints the message alone and exits with 2."""


class Diverged(InputError):
    """Training has ruined the weights, and would again with the same settings."""


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs the '{extra}' extra ({error}); in the checkout, run: pip install '.[{extra}]'"
        ) from error
