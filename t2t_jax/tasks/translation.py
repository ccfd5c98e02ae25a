"""Translation as a `Task`."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from t2t_jax.base.errors import InputError
from t2t_jax.base.example import Example, OnSkip
from t2t_jax.base.languages import language_code
from t2t_jax.config import Config, DataConfig, VocabConfig
from t2t_jax.data.datasets import multi30k, tfds
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.data.sources import reference_streams
from t2t_jax.data.vocab import Vocabulary, train_vocabulary
from t2t_jax.tasks.bleu import bleu_scores, chrf_scores, score_translations

log = logging.getLogger(__name__)


class TranslationTask:
    validation_scores: tuple[str, ...] = ("bleu", "chrf")
    takes_documents = True
    reads_whole = False
    writes_text = True
    sides_correspond = True
    takes_tags = True
    files_in_corpus = 2
    fixed_settings: Mapping[str, Any] = MappingProxyType({})

    def read_examples(
        self, corpus: Sequence[str], config: DataConfig, on_skip: OnSkip | None = None
    ) -> Iterator[Example]:
        """The pairs of two aligned files, or of one with both sides."""
        from t2t_jax.corpus.pairs import ReadOptions  # A model that only translates needs no readers.
        from t2t_jax.corpus.reading import read_corpus

        options = ReadOptions(
            config.languages, config.encoding, config.format, config.columns, config.header, self.sides_correspond
        )
        for pair in read_corpus(corpus, options, on_skip):
            yield Example(pair.source, pair.target, pair.target, pair.line, pair.other_references)

    def open_dataset(self, config: DataConfig, data_dir: Path) -> Callable[[str, OnSkip], Iterable[Example]]:
        name = str(config.dataset)
        if config.languages is None:
            raise InputError(f"the dataset {name} needs `data.langs`, such as en-de")
        source, target = map(language_code, config.languages)
        if name == "demo":
            if {source, target} != {"en", "de"}:
                raise InputError(f"the demo has the languages en and de, not {config.langs}")
            log.info("the demo's toy grammar shows the pipeline at work, not translation quality")
            if source == "en":
                return lambda split, _: _numbered(demo_pairs(split))
            return lambda split, _: _numbered((german, english) for english, german in demo_pairs(split))
        if name == "multi30k":
            corpora = multi30k.fetch(data_dir, (source, target))
            return lambda split, on_skip: self.read_examples(corpora[split], DataConfig(), on_skip)
        folder = tfds.locate(name, data_dir)
        keys = config.languages  # as written, since each TFDS set has its own spelling
        return lambda split, _: _numbered(tfds.read_split(folder, split, keys))

    def files_in(self, folder: Path) -> list[Path]:
        return []

    def check_vocabulary(self, unit: str) -> None:
        if unit == "word":
            raise InputError("a vocabulary of words (vocab.unit) can only parse, since it cannot write words")

    def learn_vocabulary(
        self, sources: list[str], targets: list[str], config: VocabConfig, tags: Sequence[str]
    ) -> Vocabulary:
        return train_vocabulary(
            list(itertools.chain.from_iterable(zip(sources, targets, strict=True))), config.size, tags
        )

    def model_input(self, source: str) -> str:
        return source

    def constraint(self, vocabulary: Vocabulary) -> None:
        return None

    def read_output(self, output: str, source: str) -> str:
        return output

    def grade(
        self, config: Config, outputs: Sequence[str], examples: Sequence[Example], **options: Any
    ) -> dict[str, Any]:
        """BLEU and chrF. A paper preset adds the paper's style of BLEU under "paper", unless a style is asked for."""
        style, references = options.pop("style", None), reference_streams(examples)
        lang = config.data.languages[1] if config.data.languages else None
        if options.pop("for_validation", False):
            return bleu_scores(outputs, references, lang=lang) | chrf_scores(outputs, references, "chrf")
        scores = score_translations(outputs, *references, style=style or "sacrebleu", lang=lang, **options)
        if config.decode.paper_bleu and lang and not style:
            paper = bleu_scores(outputs, references, "paper", lang, **options)
            scores["paper"] = {key: paper[key] for key in ("bleu", "signature", "bleu_interval") if key in paper}
        return scores

    def describe(self, scores: Mapping[str, Any]) -> str:
        lines = []
        if "sacrebleu" in scores:  # "bleu" is then in another style
            lines.append(_bleu(scores["sacrebleu"], scores.get("sacrebleu_interval"), scores["sacrebleu_signature"]))
        lines.append(_bleu(scores["bleu"], scores.get("bleu_interval"), scores["signature"]))
        if paper := scores.get("paper"):
            lines.append(_bleu(paper["bleu"], paper.get("bleu_interval"), paper["signature"]))
        with_words = f"  chrF++ {scores['chrf++']:.2f}" if "chrf++" in scores else ""  # Stored results may lack it.
        lines.append(f"chrF {scores['chrf']:.2f}{with_words}  ({scores['lines']} lines)")
        return "\n".join(lines)


def _bleu(score: float, interval: list[float] | None, signature: str) -> str:
    ends = " (95%: {:.2f} to {:.2f})".format(*interval) if interval else ""
    return f"BLEU {score:.2f}{ends}  {signature}"


def _numbered(pairs: Iterable[Sequence[str]]) -> Iterator[Example]:
    return (Example(source, target, target, line) for line, (source, target) in enumerate(pairs, 1))
