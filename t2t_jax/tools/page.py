"""Fills the HTML templates that lie in this package."""

from typing import Any

import jinja2


def render(template: str, **values: Any) -> str:
    """The page, with every value escaped unless the template marks it as safe."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("t2t_jax", "tools"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(values)
