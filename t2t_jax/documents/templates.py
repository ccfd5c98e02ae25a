"""The code of template languages, such as PHP, ERB, Jinja, Liquid and Hugo, which is copied whole."""

import re

from t2t_jax.documents.pieces import Piece, PieceKind
from t2t_jax.text.elements import names
from t2t_jax.text.protecting import TEMPLATE, is_statement, number_in

_TEMPLATE = re.compile(TEMPLATE)
_BLOCK_TAG = re.compile(r"(?:\{%[-+]?\s*(?P<end>end)?|\{\{<\s*(?P<slash>/)?\s*)(?P<name>\w+)")
# What lies between any other tag and its end may be code, as with {% highlight %}.
_HOLD_PROSE = names(
    "if unless for tablerow case block with macro call autoescape spaceless cache form paginate "
    "note tip info warning hint alert admonition callout details tab tabs blockquote quote"
)


def template_ends(source: str) -> dict[int, int]:
    """For each offset at which some template code starts, where it ends. One may lie within another."""
    ends, opened = {}, {}
    for found in _TEMPLATE.finditer(source):
        ends[found.start()] = found.end()
        if tag := _BLOCK_TAG.match(found[0]):
            if not (tag["end"] or tag["slash"]):
                opened[tag["name"]] = found.start()
            elif tag["name"] in opened and tag["name"] not in _HOLD_PROSE:
                ends[opened.pop(tag["name"])] = found.end()
    return ends


def split_templates(source: str) -> list[str]:
    """Text and template code in turn. PHP's last block need not be closed."""
    parts, position = [], 0
    for start, end in template_ends(source).items():
        if start >= position:
            parts += [source[position:start], source[start:end]]
            position = end
    text, opening, code = source[position:].partition("<?php")
    return [*parts, text, opening + code]


def template_piece(source: str) -> Piece:
    if is_statement(source):
        return Piece(PieceKind.WALL, source)
    return Piece(PieceKind.WORD, source, number=number_in(source))
