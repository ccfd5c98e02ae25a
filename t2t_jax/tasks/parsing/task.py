"""Parsing as a `Task`: the target is the sentence's tree, written as a line of symbols."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from t2t_jax.base.errors import InputError
from t2t_jax.base.example import Example, OnSkip
from t2t_jax.config import Config, DataConfig, VocabConfig
from t2t_jax.data.vocab import Vocabulary, train_vocabulary
from t2t_jax.data.word_vocab import WordVocabulary
from t2t_jax.tasks.parsing.constraint import OnlyTrees
from t2t_jax.tasks.parsing.evalb import score_trees
from t2t_jax.tasks.parsing.treebank import read_treebank, tree_files
from t2t_jax.tasks.parsing.trees import Tree, delinearize, escape, linearize, parse_tree

WSJ_SECTIONS = {"train": "02-21", "valid": "22", "test": "23"}


class ParsingTask:
    validation_scores: tuple[str, ...] = ("f1",)
    takes_documents = False
    reads_whole = False
    writes_text = False
    sides_correspond = True
    takes_tags = False
    files_in_corpus = 1
    # A tree would not fit a changed sentence, and is no input.
    fixed_settings: Mapping[str, Any] = MappingProxyType(
        {"train.augment": [], "train.both_directions_steps": 0, "vocab.grow": 0}
    )

    def read_examples(
        self, corpus: Sequence[str], config: DataConfig, on_skip: OnSkip | None = None
    ) -> Iterator[Example]:
        """The trees of a file or a folder, which may be followed by the sections to take."""
        path, *sections = corpus
        for number, tree in enumerate(read_treebank(path, sections[0] if sections else None, config.encoding), 1):
            yield Example(" ".join(tree.words()), linearize(tree, config.tags), str(tree), number)

    def open_dataset(self, config: DataConfig, data_dir: Path) -> Callable[[str, OnSkip], Iterable[Example]]:
        if config.dataset != "wsj":
            raise InputError(
                f"the dataset {config.dataset} has no trees", "for parsing there is wsj, or give `data.train`"
            )
        return lambda split, _: self.read_examples((str(data_dir), WSJ_SECTIONS[split]), config)

    def files_in(self, folder: Path) -> list[Path]:
        return list(tree_files(folder))

    def check_vocabulary(self, unit: str) -> None:
        """Pieces and words both serve."""

    def learn_vocabulary(
        self, sources: list[str], targets: list[str], config: VocabConfig, tags: Sequence[str]
    ) -> Vocabulary:
        if tags:
            raise InputError("a parser takes no tags", "give its corpora no tag, and one pair of languages")
        symbols = sorted({symbol for target in targets for symbol in target.split()})
        learn = WordVocabulary.learn if config.unit == "word" else train_vocabulary
        return learn(sources, config.size, symbols)

    def model_input(self, source: str) -> str:
        return " ".join(map(escape, source.split()))

    def constraint(self, vocabulary: Vocabulary) -> OnlyTrees | None:
        return OnlyTrees.for_vocabulary(vocabulary)

    def read_output(self, output: str, source: str) -> str:
        return str(self.read_tree(output, source))

    def read_tree(self, output: str, source: str) -> Tree:
        """A well-formed tree over exactly the source's words, whatever the model wrote."""
        return delinearize(output, source.split())

    def grade(
        self, config: Config, outputs: Sequence[str], examples: Sequence[Example], **options: Any
    ) -> dict[str, Any]:
        gold = (parse_tree(example.reference) for example in examples)
        return score_trees(gold, map(parse_tree, outputs), gold_tags=True)

    def describe(self, scores: Mapping[str, Any]) -> str:
        return (
            "F1 {f1:.2f}  precision {precision:.2f}  recall {recall:.2f}  "
            "({sentences} sentences, {errors} errors, {skipped} skipped)"
        ).format(**scores)
