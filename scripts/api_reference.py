"""Writes docs/api.md from the docstrings of the public names. A test fails when the page is out of date."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

import t2t_jax

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

This page is made from the docstrings by `python scripts/api_reference.py`. For an overview, read
[the library page](library.md). In shapes, B is the number of rows, S the source length, T the target length, L either
length, D the model's width, H the number of heads, V the vocabulary's size, and W the number of hypotheses a row.
"""
SECTION = re.compile(r"^(Args|Returns|Raises|Attributes|Examples?):\n((?:(?:    .*)?\n)*)", re.MULTILINE)


def signature(name: str, value: Any) -> str:
    """The call, without annotations or the arguments that Flax adds."""
    if inspect.isclass(value) and issubclass(value, pydantic.BaseModel | Exception):
        return name
    parameters = inspect.signature(value).parameters.values()
    hidden = ("parent", "name") if inspect.isclass(value) else ("self",)
    kept = [each.replace(annotation=each.empty) for each in parameters if each.name not in hidden]
    text = re.sub(r"<function (\w+) at \w+>|<class '[\w.]*\.(\w+)'>", r"\1\2", f"{name}{inspect.Signature(kept)}")
    return re.sub(r"parts=Parts\(.*?\)", "parts=Parts()", text)


def methods(value: Any) -> Iterator[tuple[str, Any]]:
    for name, member in vars(value).items() if inspect.isclass(value) else ():
        is_method = inspect.isfunction(member) and member.__name__ == name  # and not a field's default
        if is_method and (name == "__call__" or not re.match("_|setup|model_", name)):
            yield name, member


def as_markdown(docstring: str) -> str:
    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title.startswith("Example"):
            return f"```pycon\n{body}\n```\n\n"
        if title == "Returns":
            return f"**Returns:** {body}\n\n"
        return f"**{title}:**\n\n" + re.sub(r"^([*\w]+):", r"- `\1`:", body, flags=re.MULTILINE) + "\n\n"

    # Outside code, Markdown would take a tag's angle brackets for HTML.
    parts = re.split(r"(```.*?```|`[^`]*`)", SECTION.sub(section, docstring + "\n"), flags=re.DOTALL)
    return "".join(part if part.startswith("`") else part.replace("<", "&lt;") for part in parts).strip()


def entry(level: str, name: str, value: Any) -> str:
    docstring = inspect.cleandoc(value.__doc__ or "")
    is_generated = (dataclasses.is_dataclass(value) or inspect.isclass(value)) and docstring.startswith(f"{name}(")
    if not docstring or is_generated:
        raise ValueError(f"{name} has no docstring")
    return f"{level} `{name}`\n\n```text\n{signature(name, value)}\n```\n\n{as_markdown(docstring)}\n"


def reference() -> str:
    entries = [INTRODUCTION]
    for name in sorted(t2t_jax.__all__, key=str.lower):
        value = getattr(t2t_jax, name)
        entries.append(entry("##", name, value))
        entries += [entry("###", f"{name}.{method}", function) for method, function in methods(value)]
    return "\n".join(entries)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
