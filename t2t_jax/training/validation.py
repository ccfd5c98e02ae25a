"""Scores the validation and test sets, with the sentences shared among the hosts."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from t2t_jax.base.clean import clean
from t2t_jax.base.example import Example
from t2t_jax.config import Config
from t2t_jax.data.prepared import EvalSet, Prepared
from t2t_jax.data.sources import reference_streams
from t2t_jax.devices import parallel
from t2t_jax.store.work_folder import Output
from t2t_jax.tasks import task_for
from t2t_jax.training.run import Run
from t2t_jax.training.signals import Signals
from t2t_jax.translate.evaluation import predict
from t2t_jax.translate.plan import SearchOptions
from t2t_jax.translate.translator import Translator, scoring_limit

log = logging.getLogger(__name__)
T = TypeVar("T")


class _Outcome(NamedTuple):
    """What the model makes of one validation pair."""

    output: str
    log_prob: float  # of the reference
    tokens: int  # in the reference


def validate_set(
    translator: Translator, data: Prepared, eval_set: EvalSet, signals: Signals, most_lines: int | None = None
) -> dict[str, float]:
    """The loss per token without smoothing, its perplexity, and the task's own scores. All hosts must call it."""
    examples = data.examples(eval_set.key)
    if most_lines and len(examples) > most_lines:
        examples = [examples[number * len(examples) // most_lines] for number in range(most_lines)]
    task, vocabulary, limit = task_for(translator.config), translator.vocabulary, scoring_limit(translator.config)

    def work(mine: Sequence[Example]) -> list[_Outcome]:
        sources, targets = [example.source for example in mine], [example.target for example in mine]
        source_ids = [ids[:limit] for ids in vocabulary.encode(sources)]
        target_ids = [ids[:limit] for ids in vocabulary.encode_targets(targets, sources)]
        log_probs = translator.score_ids(source_ids, target_ids)
        with _without_warnings():  # Weights that give NaN cannot search, and the loss tells the loop so.
            outputs = _predict(translator, mine) if math.isfinite(sum(log_probs)) else [""] * len(mine)
        return list(map(_Outcome, outputs, log_probs, map(len, target_ids)))

    outcomes = [_Outcome(*fields) for fields in _share_among_hosts(work, examples, signals)]
    loss = -sum(outcome.log_prob for outcome in outcomes) / sum(outcome.tokens for outcome in outcomes)
    outputs = [outcome.output for outcome in outcomes]
    scores = task.grade(_config_for_set(translator.config, eval_set), outputs, examples, for_validation=True)
    figures = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "lines": len(outcomes)}
    figures |= {name: scores[name] for name in task.validation_scores}
    if task.writes_text:
        figures["length_ratio"] = _characters(outputs) / max(1, _characters(each.reference for each in examples))
    return {f"valid_{name}": value for name, value in figures.items()}


def _predict(translator: Translator, examples: Sequence[Example]) -> list[str]:
    """A run never stops at a source that is too long."""
    options: SearchOptions = {"truncate": True} if task_for(translator.config).reads_whole else {}
    return predict(translator, [example.source for example in examples], **options)


def _characters(lines: Iterable[str]) -> int:
    return sum(len(clean(line)) for line in lines)


class Scored(NamedTuple):
    """A test set."""

    scores: dict[str, Any]  # the task's
    files: list[str]  # that it has in `outputs/`


def score_test_set(translator: Translator, run: Run, eval_set: EvalSet, signals: Signals) -> Scored:
    log.info("scoring the test set %s", eval_set.name)
    task, examples = task_for(translator.config), run.data.examples(eval_set.key)
    with _without_warnings() if _count_long_sources(run, eval_set) else contextlib.nullcontext():
        outputs = _share_among_hosts(lambda mine: _predict(translator, mine), examples, signals)
    rows = [Output(each.source, output, each.reference) for each, output in zip(examples, outputs, strict=True)]
    _, *other_references = reference_streams(examples)
    written = parallel.on_first_host(lambda: run.work.write_test_outputs(rows, eval_set.key, other_references))
    return Scored(task.grade(_config_for_set(translator.config, eval_set), outputs, examples), written)


def warn_of_long_sources(run: Run) -> None:
    """Once for the whole run, in place of the translator's warning at every validation."""
    counts = {each.key: _count_long_sources(run, each) for split in ("valid", "test") for each in run.data.sets(split)}
    if where := ", ".join(f"{count:,} in {key}" for key, count in counts.items() if count):
        remedy = "are cut" if task_for(run.config).reads_whole else "are translated in chunks"
        log.warning(
            "sources of more than data.max_length = %d tokens %s: %s", run.config.data.max_length, remedy, where
        )


def _count_long_sources(run: Run, eval_set: EvalSet) -> int:
    sources = map(task_for(run.config).model_input, (each.source for each in run.data.examples(eval_set.key)))
    return sum(len(ids) > run.config.data.max_length for ids in run.data.vocabulary.encode(sources))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Of the translator's, about single lines."""
    logger = logging.getLogger("t2t_jax.translate")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _share_among_hosts(
    work: Callable[[Sequence[Example]], list[T]], examples: Sequence[Example], signals: Signals
) -> list[T]:
    """`work`'s result for each example, in order, on every host."""
    hosts = jax.process_count()
    shares = signals.gather(lambda: work(examples[jax.process_index() :: hosts]))
    return [shares[i % hosts][i // hosts] for i in range(len(examples))]


def _config_for_set(config: Config, eval_set: EvalSet) -> Config:
    """A set's own target language picks BLEU's tokeniser."""
    return config.replace({"data.langs": eval_set.langs or config.data.langs})
