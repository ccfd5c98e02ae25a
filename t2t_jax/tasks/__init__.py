"""What differs between the things that a model can be trained for. A task takes text and gives text.

A new task is a file with a class that fills `Task`, its entry in `TASKS`, and its name in the setting `data.task`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from t2t_jax.base.errors import InputError
from t2t_jax.base.example import Example
from t2t_jax.config import Config, own_settings
from t2t_jax.config.auto import WHOLE_INPUT
from t2t_jax.data.packing import fitting_rows
from t2t_jax.data.sources import TaskData
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.search.search import Constraint
from t2t_jax.tasks.parsing.task import ParsingTask
from t2t_jax.tasks.text import TextTask
from t2t_jax.tasks.translation import TranslationTask


class Task(TaskData, Protocol):
    """The rest of the package asks a task these questions, and never its name."""

    validation_scores: tuple[str, ...]  # those of `grade`'s scores that a run logs and can select by
    takes_documents: bool  # whether a line may be split into sentences, respelled, and given a glossary
    reads_whole: bool  # whether an input that is too long is refused or cut, since its pieces would mean nothing
    writes_text: bool  # whether outputs are free text, which chrF can compare and whose length the search decides
    fixed_settings: Mapping[str, Any]  # those that make no sense for it, each with the value that turns it off

    def model_input(self, source: str) -> str:
        """The text that the model reads for a source."""

    def constraint(self, vocabulary: Vocabulary) -> Constraint | None:
        """The rules that a search's output must obey, if there are any."""

    def read_output(self, output: str, source: str) -> str:
        """What the model wrote for a source, in the form of an example's `reference`."""

    def grade(
        self, config: Config, outputs: Sequence[str], examples: Sequence[Example], **options: Any
    ) -> dict[str, Any]:
        """The scores of outputs in that form.

        The options are those of `score_translations`, or `for_validation` if only `validation_scores` are needed.
        """

    def describe(self, scores: Mapping[str, Any]) -> str:
        """`grade`'s scores, as text for people."""


TASKS: dict[str, Task] = {"translation": TranslationTask(), "text": TextTask(), "parsing": ParsingTask()}


def task_for(config: Config) -> Task:
    return TASKS[config.data.task]


def fit_to_task(config: Config) -> Config:
    """Turns off what the task has no use for, whatever a preset or `train.auto` says. The user's own are refused."""
    fixed = task_for(config).fixed_settings
    for key, value in own_settings(config).items():
        if fixed.get(key, value) != value:
            raise InputError(f"{key} is not for {config.data.task}", "leave the setting out")
    return config.replace(fixed)


def fit_limit(config: Config, given: Config) -> Config:
    """Fits `data.max_length` to the task and to the model's positions, unless the `given` config is the user's word."""
    model, is_own = config.model, "data.max_length" in own_settings(given)
    if config.train.auto:  # which chooses it
        return config
    if task_for(config).reads_whole and not is_own:
        longest = min(WHOLE_INPUT, model.max_positions) if model.positions == "learned" else WHOLE_INPUT
        config = config.replace({"data.max_length": max(config.data.max_length, longest)})
    if model.embedding_norm and not is_own:
        config = config.replace({"data.max_length": min(config.data.max_length, model.max_positions)})
    if model.embedding_norm and max(config.data.length_limits) > model.max_positions:
        raise InputError(
            f"data.max_length and data.max_target_length must fit the model's {model.max_positions} positions"
        )
    return config


def fit_rows(config: Config, report: Mapping[str, Any]) -> Config:
    """Fits the packed rows to the training pairs that `report` describes, where the two sides may differ greatly."""
    longest = [report[side]["length_percentiles"]["100"] for side in ("source", "target")]
    if config.data.packed_lengths is None and not task_for(config).sides_correspond:
        tokens = [report[side]["tokens"] for side in ("source", "target")]
        return config.replace({"data.packed_lengths": fitting_rows(longest, tokens, config.data.length_limits)})
    if any(length > row for length, row in zip(longest, config.data.row_lengths, strict=True)):
        raise InputError(f"data.packed_lengths must hold the longest source and target, {longest[0]} and {longest[1]}")
    return config
