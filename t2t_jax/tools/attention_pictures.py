"""Draws attention weights with Matplotlib: as words joined by lines, or as a grid of heat maps."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from t2t_jax.base.errors import require

MAX_PIXELS = 8000  # on a picture's longer side
FAINTEST_LINE = 0.01  # a line for a smaller weight could not be seen, and would only make the file larger
INCHES_PER_TOKEN, INCHES_PER_LETTER, LINE_INCHES, BOX_INCHES = 0.2, 0.075, 1.0, 0.09


class Layer(NamedTuple):
    """The chosen heads of one layer's attention."""

    title: str
    queries: list[str]
    keys: list[str]
    heads: dict[int, np.ndarray]  # [query, key], by the head's number


def draw_lines(layer: Layer, word: Sequence[int] | None) -> Any:
    """The paper's Figures 3 to 5: a panel for each head, or one for all heads from the positions of a `word`."""
    panels = [layer.heads] if word else [{head: weights} for head, weights in layer.heads.items()]
    above, below = (0.15 + INCHES_PER_LETTER * max(map(len, tokens)) for tokens in (layer.queries, layer.keys))
    boxes = BOX_INCHES * len(layer.heads) if word else 0.0
    width = max(3.0, INCHES_PER_TOKEN * (max(len(layer.queries), len(layer.keys)) + 2))
    height = 0.3 + above + LINE_INCHES + boxes + below
    figure = _figure((width, height * len(panels)))
    for number, heads in enumerate(panels):
        # One unit is a token across, and an inch down. The lines run from 0 to LINE_INCHES.
        axes = figure.add_axes((0, 1 - (number + 1) / len(panels), 1, 1 / len(panels)))
        axes.set(xlim=(-1.5, width / INCHES_PER_TOKEN - 1.5), ylim=(LINE_INCHES + boxes + below, -above - 0.3))
        axes.set_axis_off()
        axes.text(-0.5, -above - 0.1, layer.title + ("" if word else f", head {min(heads)}"), fontsize=9)
        for position, token in enumerate(layer.queries):
            is_faint = word and position not in word
            _label(axes, token, position, -0.05, va="bottom", color="0.6" if is_faint else "black")
        for position, token in enumerate(layer.keys):
            _label(axes, token, position, LINE_INCHES + boxes + 0.05, va="top")
        for row, (head, weights) in enumerate(heads.items()):
            _join(axes, weights, word or range(len(weights)), _colour(head))
            if word:
                _shade_keys(axes, weights[list(word)].mean(axis=0), LINE_INCHES + row * BOX_INCHES, head)
    return figure


def _label(axes: Any, token: str, x: float, y: float, **style: Any) -> None:
    axes.text(x, y, token, rotation=90, ha="center", fontsize=9, parse_math=False, **style)


def _colour(head: int) -> tuple[float, float, float]:
    """Ten dark colours, ten light ones, and then the same again."""
    pairs = require("matplotlib", "plots").colormaps["tab20"].colors
    return (pairs[::2] + pairs[1::2])[(head - 1) % len(pairs)]


def _join(axes: Any, weights: np.ndarray, queries: Sequence[int], colour: tuple[float, float, float]) -> None:
    """A line from each of these queries to each key, as opaque as its weight."""
    pairs = [(query, key) for query in queries for key in np.flatnonzero(weights[query] >= FAINTEST_LINE)]
    lines = [[(query, 0), (key, LINE_INCHES)] for query, key in pairs]
    colours = [(*colour, min(1.0, float(weights[pair]))) for pair in pairs]
    axes.add_collection(
        require("matplotlib.collections", "plots").LineCollection(lines, colors=colours, linewidths=1.8)
    )


def _shade_keys(axes: Any, weights: np.ndarray, top: float, head: int) -> None:
    """A row of boxes, one for each key, with the head's number before it."""
    colours = [(*_colour(head), min(1.0, float(weight))) for weight in weights]
    axes.bar(range(len(weights)), BOX_INCHES, width=1, bottom=top, color=colours, linewidth=0)
    axes.text(-0.7, top + BOX_INCHES / 2, str(head), color=_colour(head), fontsize=6, ha="right", va="center")


def draw_grid(layers: Sequence[Layer]) -> Any:
    """A row of heat maps for each layer, and a column for each head."""
    side = 0.16 * max(len(tokens) for layer in layers for tokens in (layer.queries, layer.keys))
    margin = 0.4 + 0.08 * max(len(token) for layer in layers for token in (*layer.queries, *layer.keys))
    columns, column_width = len(layers[0].heads), max(side, 1.4) + 0.15  # at least as wide as its title
    figure = _figure((columns * column_width + margin, len(layers) * (side + margin)), layout="constrained")
    for layer, panels in zip(layers, figure.subplots(len(layers), columns, squeeze=False), strict=True):
        for (head, weights), axes in zip(layer.heads.items(), panels, strict=True):
            axes.imshow(weights, cmap="Purples", vmin=0, vmax=1, aspect="auto")
            axes.set_title(f"{layer.title}, head {head}", fontsize=8)
            axes.set_xticks(range(len(layer.keys)), layer.keys, rotation=90, fontsize=8, parse_math=False)
            row_labels = layer.queries if axes is panels[0] else []
            axes.set_yticks(range(len(row_labels)), row_labels, fontsize=8, parse_math=False)
    return figure


def _figure(inches: tuple[float, float], **options: Any) -> Any:
    return require("matplotlib.figure", "plots").Figure(inches, min(130, MAX_PIXELS / max(inches)), **options)


def encode(figure: Any, format: str) -> bytes:
    """The content of a "png", "svg" or "pdf" file."""
    picture = io.BytesIO()
    with require("matplotlib", "plots").rc_context({"pdf.fonttype": 42}):  # many publishers refuse Type 3 fonts
        figure.savefig(picture, format=format)
    return picture.getvalue()
