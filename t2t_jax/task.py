"""What differs between the things that a model can be trained for. `tasks.task_for` gives a config's task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from t2t_jax.config import Config, DataConfig, VocabConfig
    from t2t_jax.data.sources import Example
    from t2t_jax.data.vocab import Vocabulary
    from t2t_jax.decoding.search import Constraint
    from t2t_jax.inference.translator import Translator
    from t2t_jax.text.pairs import OnSkip


class Task(Protocol):
    """Translation and parsing each fill this, and the rest of the package treats them alike."""

    validation_scores: tuple[str, ...]  # those of `grade`'s scores that a run logs and can select by
    takes_documents: bool  # whether a line may be split into sentences

    def read_examples(
        self, corpus: Sequence[str], config: "DataConfig", on_skip: "OnSkip | None" = None
    ) -> Iterator["Example"]:
        """The examples in a user's files."""

    def open_dataset(self, config: "DataConfig", data_dir: Path) -> Callable[[str, "OnSkip"], Iterable["Example"]]:
        """A function that reads a split of `config.dataset`."""

    def files_in(self, folder: Path) -> list[Path]:
        """The files that would be read if this folder were given as a corpus."""

    def check_vocabulary(self, unit: str) -> None:
        """Refuses a `vocab.unit` that cannot serve."""

    def learn_vocabulary(
        self, sources: list[str], targets: list[str], config: "VocabConfig", tags: Sequence[str]
    ) -> "Vocabulary":
        """The vocabulary for this sample of the training pairs, in which each of `tags` is one token."""

    def constraint(self, vocabulary: "Vocabulary") -> "Constraint | None":
        """The rules that a search's output must obey, if there are any."""

    def predict(self, translator: "Translator", sources: Sequence[str], **options: Any) -> list[str]:
        """The model's output for each source, in the form of an example's `reference`."""

    def grade(
        self, config: "Config", outputs: Sequence[str], examples: Sequence["Example"], **options: Any
    ) -> dict[str, Any]:
        """The scores of `predict`'s outputs. The options are those of `score_translations`."""
