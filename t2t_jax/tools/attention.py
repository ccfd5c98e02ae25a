"""Attention maps, as in the paper's appendix."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from t2t_jax.base import files
from t2t_jax.base.batch import pad
from t2t_jax.base.errors import InputError
from t2t_jax.data.vocab import SPACE
from t2t_jax.store.outputs import check_output_file
from t2t_jax.tools.attention_pictures import Layer, draw_grid, draw_lines, encode
from t2t_jax.tools.page import render
from t2t_jax.translate.translator import Translator, tag_sources

MAX_TOKENS = 128
KINDS = ("encoder", "decoder", "cross")
_START = "<start>"  # labels the decoder's first input


class Labels(NamedTuple):
    """The tokens along the two sides of a map."""

    queries: list[str]
    keys: list[str]


@dataclasses.dataclass(frozen=True)
class AttentionMaps:
    """Every head's attention weights for one sentence pair. `attention_maps` makes them.

    Each array is indexed by [layer, head, query, key]. The decoder's query i is the step that predicts `target[i]`.

    Attributes:
        source: The source's tokens.
        target: The target's tokens.
        encoder: From the source to itself.
        decoder: From the target to the decoder's inputs so far.
        cross: From the target to the source.
        source_joined: The positions of the source's tokens that continue a word.
        target_joined: The same for the target.
    """

    source: list[str]
    target: list[str]
    encoder: np.ndarray
    decoder: np.ndarray
    cross: np.ndarray
    source_joined: Sequence[int] = ()
    target_joined: Sequence[int] = ()

    def labels(self, kind: str) -> Labels:
        """Names the rows and columns of a map.

        Args:
            kind: "encoder", "decoder" or "cross".

        Returns:
            The tokens of the queries and of the keys. The decoder's keys are its inputs, one step behind the target.
        """
        if kind == "encoder":
            return Labels(self.source, self.source)
        if kind == "decoder":
            return Labels(self.target, [_START, *self.target[:-1]])
        return Labels(self.target, self.source)

    def save(
        self,
        file: files.PathLike,
        *,
        kind: str | None = None,
        layer: int | None = None,
        heads: Sequence[int] | None = None,
        word: str | None = None,
        style: str | None = None,
    ) -> None:
        """Writes a page or a picture.

        Args:
            file: An .html page, which shows everything, or a .pdf, .svg or .png picture, which needs the `plots` extra.
            kind: "encoder", "decoder" or "cross" attention. By default, a grid shows all three kinds, and a line
                drawing shows the encoder's.
            layer: One layer, counted from 1. By default, a grid shows all layers, and a line drawing shows the last.
            heads: The heads to draw, counted from 1. By default, all.
            word: Draws only the lines from this word, with all heads in one panel. It is a word of the source for
                the encoder, and otherwise of the target.
            style: "lines" joins words by lines, as in the paper's Figures 3 to 5. "grid" draws heat maps, and is the
                default only for a .png without a `word`.
        """
        check_output_file(file)
        suffix = files.path(file).suffix.lower()
        if suffix == ".html":
            if any(option is not None for option in (kind, layer, heads, word, style)):
                raise InputError(
                    f"{file}: a page shows everything; `kind`, `layer`, `heads`, `word` and `style` are for a picture"
                )
            files.write(file, self._page())
        elif suffix in (".pdf", ".svg", ".png"):
            style = style or ("grid" if suffix == ".png" and word is None else "lines")
            files.write(file, encode(self._picture(style, kind, layer, heads, word), suffix.removeprefix(".")))
        else:
            raise InputError(f"{file}: must end in .html, .pdf, .svg or .png")

    def _page(self) -> str:
        maps = {}
        for kind in KINDS:
            queries, keys = self.labels(kind)
            thousandths = np.rint(1000 * getattr(self, kind)).astype(int)
            maps[kind] = {"queryTokens": queries, "keyTokens": keys, "layers": thousandths.tolist()}
        return render("attention.html", maps=json.dumps(maps, separators=(",", ":")))

    def _picture(
        self, style: str, kind: str | None, layer: int | None, heads: Sequence[int] | None, word: str | None
    ) -> Any:
        if style == "lines":
            kind = kind or "encoder"
            layer_to_draw = self._layers(kind, layer, heads)[-1]
            return draw_lines(layer_to_draw, None if word is None else self._positions_of(word, kind))
        if style != "grid":
            raise InputError(f"`style` must be lines or grid, not {style!r}")
        if word is not None:
            raise InputError("a grid shows all words", "for one `word`, give `style=lines`")
        return draw_grid(self._layers(kind, layer, heads))

    def _layers(self, only_kind: str | None, only_layer: int | None, heads: Sequence[int] | None) -> list[Layer]:
        all_heads = range(1, self.encoder.shape[1] + 1)
        if unknown := [head for head in heads or () if head not in all_heads]:
            raise InputError(f"the model has no head {unknown[0]}", f"choose `heads` from 1 to {len(all_heads)}")
        layers = [
            Layer(f"{kind}, layer {number}", *self.labels(kind), {h: weights[h - 1] for h in heads or all_heads})
            for kind in KINDS
            for number, weights in enumerate(getattr(self, kind), 1)
            if only_kind in (None, kind) and only_layer in (None, number)
        ]
        if not layers:
            raise InputError(f"the model has no {only_kind or 'such'} attention in layer {only_layer}")
        return layers

    def _positions_of(self, word: str, kind: str) -> list[int]:
        """The queries that spell a word, wherever it occurs. If it is no whole word, part of one will do."""
        tokens, side = (self.source, "source") if kind == "encoder" else (self.target, "target")
        joined = self.source_joined if kind == "encoder" else self.target_joined
        spans = [range(start, end) for end in range(len(tokens) + 1) for start in range(end)]
        found = [span for span in spans if "".join(tokens[span.start : span.stop]) == "".join(word.split())]
        if not found:
            raise InputError(f"the {side} has no word {word!r}", f"choose a `word` from its tokens: {' '.join(tokens)}")
        whole_words = [span for span in found if span.start not in joined and span.stop not in joined]
        return sorted({position for span in whole_words or found for position in span})


def attention_maps(translator: Translator, sentence: str, target: str | None = None) -> AttentionMaps:
    """Records where each head attends while the model reads a sentence and writes its translation.

    Args:
        translator: The model that `load` returns.
        sentence: The source, of up to 127 tokens. For a multilingual model, it may start with a tag such as >>fr<<.
        target: The translation to record attention for. By default, the model's own translation is used.

    Returns:
        The tokens and the weights, which `save` can draw.
    """
    vocabulary, config = translator.vocabulary, translator.config.model
    tagged = tag_sources(translator, [sentence])
    [source_ids] = translator.vocabulary.encode(tagged)
    if not 1 < len(source_ids) <= MAX_TOKENS:  # The last is the end of the sentence.
        raise InputError(f"the sentence has {len(source_ids) - 1} tokens; a map needs 1 to {MAX_TOKENS - 1}")
    if target is None:
        [nbest] = translator.search([sentence])
        target_ids = nbest[0].ids
    else:
        [target_ids] = vocabulary.encode_targets([target], tagged)
    if len(target_ids) > 2 * MAX_TOKENS:
        raise InputError(f"the target has {len(target_ids)} tokens; a map takes up to {2 * MAX_TOKENS}")

    apply = jax.jit(functools.partial(translator.model.apply, mutable="intermediates"))
    _, recorded = apply({"params": translator.params}, pad([source_ids]), pad([target_ids]))

    def weights(stack: str, layers: int, block: str) -> np.ndarray:
        # Each layer has recorded one array, for a batch of one.
        return np.concatenate([recorded["intermediates"][f"{stack}_{i}"][block]["weights"][0] for i in range(layers)])

    def tokens(ids: Sequence[int]) -> list[str]:
        return [vocabulary.pieces[i].lstrip(SPACE) or SPACE for i in ids]

    def joined(ids: Sequence[int]) -> list[int]:
        pieces = [vocabulary.pieces[i] for i in ids]
        return [n for n in range(1, len(pieces)) if pieces[n - 1][-1:].isalnum() and pieces[n][:1].isalnum()]

    return AttentionMaps(
        source=tokens(source_ids),
        target=tokens(target_ids),
        encoder=weights("encoder", config.num_layers, "self_attention"),
        decoder=weights("decoder", config.decoder_layers, "self_attention"),
        cross=weights("decoder", config.decoder_layers, "cross_attention"),
        source_joined=joined(source_ids),
        target_joined=joined(target_ids),
    )
