"""What the HTML pages share."""

import importlib.resources


def fill(template: str, **parts: str) -> str:
    """The template with each {{name}} replaced by HTML. No part is searched for further names."""
    first, *rest = (importlib.resources.files(__package__) / template).read_text(encoding="utf-8").split("{{")
    return first + "".join(parts[name] + text for name, _, text in (piece.partition("}}") for piece in rest))
