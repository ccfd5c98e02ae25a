"""Attention maps, as in the paper's appendix."""

import dataclasses
import functools
import html
import io
import json

import jax
import numpy as np

from t2t_jax import files
from t2t_jax.batch import pad
from t2t_jax.data.vocab import SPACE
from t2t_jax.errors import InputError, require
from t2t_jax.inference.translator import Translator
from t2t_jax.tools.page import fill

MAX_TOKENS = 128
KINDS = ("encoder", "decoder", "cross")


@dataclasses.dataclass(frozen=True)
class AttentionMaps:
    """Weights as [layer, head, query, key]. The decoder's query i is the step that predicts `target[i]`."""

    source: list[str]
    target: list[str]
    encoder: np.ndarray
    decoder: np.ndarray
    cross: np.ndarray

    def labels(self, kind: str) -> tuple[list[str], list[str]]:
        """The tokens of the queries and of the keys. The decoder's keys are its inputs, one step behind."""
        inputs = ["<start>", *self.target[:-1]]
        return self.source if kind == "encoder" else self.target, inputs if kind == "decoder" else self.source

    def save(self, file: files.PathLike, *, kind: str | None = None, layer: int | None = None) -> None:
        """Writes an .html page of everything, or a .png or .svg of all or one `kind` and `layer` (from 1)."""
        suffix = files.path(file).suffix.lower()
        if suffix not in (".html", ".png", ".svg"):
            raise InputError(f"{file}: must end in .html, .png or .svg")
        files.write(file, self._page() if suffix == ".html" else self._picture(suffix[1:], kind, layer))

    def _page(self) -> str:
        maps = {k: [*self.labels(k), np.rint(1000 * getattr(self, k)).astype(int).tolist()] for k in KINDS}
        return fill("attention.html", maps=html.escape(json.dumps(maps, separators=(",", ":"))))

    def _picture(self, format: str, only_kind: str | None, only_layer: int | None) -> bytes:
        rows = [(kind, i) for kind in KINDS if only_kind in (None, kind) for i in range(len(getattr(self, kind)))]
        if not (rows := [(kind, i) for kind, i in rows if only_layer in (None, i + 1)]):
            raise InputError(f"the model has no {only_kind or 'such'} attention in layer {only_layer}")
        heads, side = self.encoder.shape[1], 0.16 * max(len(self.source), len(self.target))
        margin = 0.4 + 0.08 * max(map(len, ["<start>", *self.source, *self.target]))  # inches, for the labels
        size = heads * (max(side, 1.4) + 0.15) + margin, len(rows) * (side + margin)
        figure = require("matplotlib.figure", "plots").Figure(size, min(130, 8000 / max(size)), layout="constrained")
        for (kind, layer), panels in zip(rows, figure.subplots(len(rows), heads, squeeze=False), strict=True):
            queries, keys = self.labels(kind)
            for head, axes in enumerate(panels):
                axes.imshow(getattr(self, kind)[layer, head], cmap="Purples", vmin=0, vmax=1, aspect="auto")
                axes.set_title(f"{kind}, layer {layer + 1}, head {head + 1}", fontsize=8)
                axes.set_xticks(range(len(keys)), keys, rotation=90, fontsize=8, parse_math=False)
                shown = [] if head else queries
                axes.set_yticks(range(len(shown)), shown, fontsize=8, parse_math=False)
        figure.savefig(picture := io.BytesIO(), format=format)
        return picture.getvalue()


def attention_maps(translator: Translator, sentence: str, target: str | None = None) -> AttentionMaps:
    """Every head's weights for a sentence and `target`, by default the model's own translation."""
    vocabulary, config = translator.vocabulary, translator.config.model
    ids = vocabulary.encode([sentence], "source")
    if not 1 < len(ids[0]) <= MAX_TOKENS:
        raise InputError(f"the sentence has {len(ids[0]) - 1} tokens; a map needs 1 to {MAX_TOKENS - 1}")
    ids += [translator.search([sentence])[0][0].ids] if target is None else vocabulary.encode([target], "target")
    if len(ids[1]) > 2 * MAX_TOKENS:
        raise InputError(f"the target has {len(ids[1])} tokens; a map takes up to {2 * MAX_TOKENS}")
    run = jax.jit(functools.partial(translator.model.apply, mutable="intermediates"))
    kept = run({"params": translator.params}, pad(ids[:1]), pad(ids[1:]))[1]["intermediates"]

    def stack(name: str, layers: int, block: str) -> np.ndarray:
        return np.concatenate([kept[f"{name}_{i}"][block]["weights"][0] for i in range(layers)])

    source_pieces, target_pieces = ([vocabulary.pieces[i].lstrip(SPACE) or SPACE for i in side] for side in ids)
    decoder = (stack("decoder", config.decoder_layers, block) for block in ("self_attention", "cross_attention"))
    return AttentionMaps(source_pieces, target_pieces, stack("encoder", config.num_layers, "self_attention"), *decoder)
