"""Scores a model on a test set."""

import logging
from collections.abc import Sequence
from typing import Any, Unpack

from t2t_jax.base import files
from t2t_jax.base.example import Example
from t2t_jax.config import Config
from t2t_jax.data.sources import open_shards
from t2t_jax.data.summary import FINDINGS
from t2t_jax.tasks import task_for
from t2t_jax.translate.plan import SearchOptions, for_target
from t2t_jax.translate.translator import Translator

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
        **options: Those of `Translator.search`. As there, `split` is "long" by default.

    Returns:
        The result of `score_translations`, or for a parser that of `evalb`.
    """
    config = for_target(translator.config, options.get("to"))
    examples = _read(config, corpus)
    outputs = predict(translator, [example.source for example in examples], **options)
    return task_for(config).grade(config, outputs, examples, style=style, confidence=confidence, tokenize=tokenize)


def predict(translator: Translator, sources: Sequence[str], **options: Unpack[SearchOptions]) -> list[str]:
    """The model's output for each source, in the form of an example's `reference`."""
    task = task_for(translator.config)
    found = translator.search(map(task.model_input, sources), **options)
    return [task.read_output(best.text, source) for (best, *_), source in zip(found, sources, strict=True)]


def score_corpus(translator: Translator, corpus: Corpus, *, to: str | None = None) -> list[float]:
    """Returns the log-probability of each pair of `corpus`, which is two aligned files or one with both sides.

    `to` is the target language of a multilingual model.
    """
    examples = _read(for_target(translator.config, to), corpus)
    return translator.score([each.source for each in examples], [each.target for each in examples], to=to)


def _read(config: Config, corpus: Corpus) -> list[Example]:
    paths = [str(path) for path in (corpus if isinstance(corpus, list | tuple) else [corpus])]
    examples: list[Example] = []
    for shard in open_shards(paths, config.data, task_for(config)):
        own = list(shard.read(None))
        if lines := [each.line for each in own if bool(each.source.strip()) != bool(each.target.strip())]:
            log.warning(
                "%s: %d %s, the first at line %d", shard.name, len(lines), FINDINGS["one_sided"].words, lines[0]
            )
        examples += own
    return examples
