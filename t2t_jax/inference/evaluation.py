"""Scores a model on a test set."""

import logging
from collections.abc import Sequence
from typing import Any, Unpack

from t2t_jax import files
from t2t_jax.data.sources import Example
from t2t_jax.data.summary import FINDINGS
from t2t_jax.inference.translator import SearchOptions, Translator
from t2t_jax.tasks import task_for

log = logging.getLogger(__name__)
Corpus = Sequence[files.PathLike] | files.PathLike


def evaluate(
    translator: Translator,
    corpus: Corpus,
    *,
    style: str | None = None,
    confidence: bool = False,
    tokenize: str | None = None,
    **options: Unpack[SearchOptions],
) -> dict[str, Any]:
    """Translates or parses a test set, and scores the output.

    Args:
        translator: The model.
        corpus: Two aligned files, or one with both sides.
        style: As in `score_translations`.
        confidence: As in `score_translations`.
        tokenize: As in `score_translations`.
        **options: Those of `Translator.search`.

    Returns:
        The result of `score_translations`, or for a parser that of `evalb`.
    """
    task, examples = task_for(translator.config), _read(translator, corpus)
    outputs = task.predict(translator, [example.source for example in examples], **options)
    return task.grade(translator.config, outputs, examples, style=style, confidence=confidence, tokenize=tokenize)


def score_corpus(translator: Translator, corpus: Corpus) -> list[float]:
    """Returns the log-probability of each pair of `corpus`, which is two aligned files or one with both sides."""
    examples = _read(translator, corpus)
    return translator.score([example.source for example in examples], [example.target for example in examples])


def _read(translator: Translator, corpus: Corpus) -> list[Example]:
    paths = [str(path) for path in (corpus if isinstance(corpus, list | tuple) else [corpus])]
    examples = list(task_for(translator.config).read_examples(paths, translator.config.data))
    if lines := [each.line for each in examples if bool(each.source.strip()) != bool(each.target.strip())]:
        log.warning("%d %s, the first at line %d", len(lines), FINDINGS["one_sided"].words, lines[0])
    return examples
