"""Scores a model on a test set."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, Unpack

from t2t_jax import files
from t2t_jax.config import Config
from t2t_jax.data.sources import Example, read_examples, reference_streams
from t2t_jax.data.summary import FINDINGS
from t2t_jax.inference.translator import SearchOptions, Translator
from t2t_jax.scoring.bleu import score_translations
from t2t_jax.scoring.brackets import score_trees
from t2t_jax.text.trees import parse_tree

log = logging.getLogger(__name__)


def evaluate(
    translator: Translator,
    corpus: Sequence[files.PathLike] | files.PathLike,
    *,
    style: str | None = None,
    confidence: bool = False,
    tokenize: str | None = None,
    **options: Unpack[SearchOptions],
) -> dict[str, Any]:
    """Translates or parses a corpus (two aligned files, or one) and scores it. `options` are the search's."""
    examples = _read(translator, corpus)
    return grade(translator.config, predict(translator, examples, **options), examples, style, confidence, tokenize)


def score_corpus(translator: Translator, corpus: Sequence[files.PathLike] | files.PathLike) -> list[float]:
    """Each pair's log-probability."""
    examples = _read(translator, corpus)
    return translator.score([example.source for example in examples], [example.target for example in examples])


def _read(translator: Translator, corpus: Sequence[files.PathLike] | files.PathLike) -> list[Example]:
    paths = corpus if isinstance(corpus, list | tuple) else [corpus]
    examples = list(read_examples([str(path) for path in paths], translator.config.data))
    if lines := [each.line for each in examples if bool(each.source.strip()) != bool(each.target.strip())]:
        log.warning("%d %s, the first at line %d", len(lines), FINDINGS["one_sided"].words, lines[0])
    return examples


def predict(translator: Translator, examples: Sequence[Example], **options: Unpack[SearchOptions]) -> list[str]:
    """A translation or a tree for each example."""
    sources = [example.source for example in examples]
    if translator.config.data.task == "parsing":
        return [str(tree) for tree in translator.parse(sources, **options)]
    return translator.translate(sources, **options)


def grade(
    config: Config,
    outputs: Sequence[str],
    examples: Sequence[Example],
    style: str | None = None,
    confidence: bool = False,
    tokenize: str | None = None,
) -> dict[str, Any]:
    """Bracket F1; or `score_translations`, to which a paper preset adds its style under "paper" unless one is given."""
    references = [example.reference for example in examples]
    if config.data.task == "parsing":
        return score_trees(map(parse_tree, references), map(parse_tree, outputs), gold_tags=True)
    lang = config.data.languages[1] if config.data.languages else None
    score = functools.partial(
        score_translations, outputs, *reference_streams(examples), lang=lang, confidence=confidence, tokenize=tokenize
    )
    scores = score(style=style or "sacrebleu")
    if config.decode.paper_bleu and lang and not style:
        scores["paper"] = {k: v for k, v in score(style="paper").items() if k in ("bleu", "signature", "bleu_interval")}
    return scores
