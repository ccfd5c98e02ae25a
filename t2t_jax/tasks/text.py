"""Any input to any output as a `Task`: summaries, corrections, answers. It reads its files as translation does."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import regex

from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.base.example import Example
from t2t_jax.config import Config
from t2t_jax.data.sources import reference_streams
from t2t_jax.tasks.bleu import check_lines, chrf_scores
from t2t_jax.tasks.translation import TranslationTask

ROUGE = ("rouge1", "rouge2", "rougeL")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"[\p{{L}}&&[{_UNSPACED}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[\p{{L}}&&[{_UNSPACED}]]]+", regex.V1
)


class TextTask(TranslationTask):
    validation_scores: tuple[str, ...] = ("chrf", *ROUGE, "exact_match")
    takes_documents = False
    reads_whole = True
    sides_correspond = False
    # Each of these takes it that the target says what the source says, in another language.
    fixed_settings: Mapping[str, Any] = MappingProxyType(
        {
            "data.max_ratio": None,
            "data.drop_copies": False,
            "data.drop_wrong_language": False,
            "train.augment": [],
            "train.both_directions_steps": 0,
            "decode.choose_alpha": False,
            "decode.paper_bleu": False,
        }
    )

    def grade(
        self, config: Config, outputs: Sequence[str], examples: Sequence[Example], **options: Any
    ) -> dict[str, Any]:
        """ROUGE's F1, exact match and chrF, each from 0 to 100. Of several references, the best counts."""
        for name in ("style", "tokenize", "confidence"):
            if options.get(name):
                raise InputError(f"`{name}` is for BLEU, but a model for text is scored by ROUGE", "leave it out")
        check_lines(outputs, reference_streams(examples))
        lines = [_Line(clean(output), _references(each)) for output, each in zip(outputs, examples, strict=True)]
        exact_match = 100 * sum(line.output in line.references for line in lines) / len(lines)
        chrf = chrf_scores(outputs, reference_streams(examples), "chrf")
        return _rouge_scores(lines) | {"exact_match": exact_match} | chrf | {"lines": len(lines)}

    def describe(self, scores: Mapping[str, Any]) -> str:
        return (
            "ROUGE-1 {rouge1:.2f}  ROUGE-2 {rouge2:.2f}  ROUGE-L {rougeL:.2f}\n"
            "exact match {exact_match:.2f}  chrF {chrf:.2f}  ({lines} lines)"
        ).format(**scores)


class _Line(NamedTuple):
    output: str
    references: list[str]


def _references(example: Example) -> list[str]:
    return [clean(reference) for reference in (example.reference, *example.other_references)]


class _AnyScript:
    """rouge-score's own tokeniser drops all but ASCII. On ASCII this one gives the same words."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


def _rouge_scores(lines: Sequence[_Line]) -> dict[str, float]:
    """The mean over the lines, without stemming (Lin, 2004)."""
    from rouge_score.rouge_scorer import RougeScorer  # slow to import

    scorer = RougeScorer(ROUGE, tokenizer=_AnyScript())
    scores = [scorer.score_multi(line.references, line.output) for line in lines]
    return {name: 100 * sum(each[name].fmeasure for each in scores) / len(scores) for name in ROUGE}
