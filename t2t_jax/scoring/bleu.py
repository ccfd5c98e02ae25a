"""BLEU and chrF by sacreBLEU, and the tokenised BLEU that the paper and Multi30k results report."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from t2t_jax.errors import InputError
from t2t_jax.text.languages import Language, parse_language, usual_script

log = logging.getLogger(__name__)

STYLES = ("sacrebleu", "paper", "multi30k")
_RECIPES = {"paper": "case:mixed|tok:moses+split-hyphens", "multi30k": "case:lc|tok:moses-normalised"}
_RESAMPLES = 1000  # as `sacrebleu --confidence`
_MECAB_TOKENIZERS = {"ja": "ja-mecab", "ko": "ko-mecab"}
_WORD_TOKENIZERS = ("13a", "intl", "none")  # These find words by the spaces between them.
_UNSPACED_SCRIPTS = ("Thai", "Laoo", "Khmr", "Mymr", "Tibt")
# Five characters on end of Thai, Lao, Tibetan, Myanmar, Khmer, kana or Han.
_UNSPACED_RUN = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{5,}")

Reference = Sequence[str | None]  # a line for each hypothesis, or None where this reference has none


def score_translations(
    hypotheses: Sequence[str],
    *references: Reference,
    style: str = "sacrebleu",
    lang: str | None = None,
    confidence: bool = False,
    tokenize: str | None = None,
) -> dict[str, Any]:
    """Scores translations against one or more references.

    Args:
        hypotheses: The translations, one for each sentence.
        *references: Each has a line for each hypothesis. After the first, a line may be None, so that
            sentences can differ in their number of references.
        style: "sacrebleu", or the tokenised BLEU of the "paper" or of "multi30k" results.
        lang: The target language in any spelling, such as "de", "zho_Hans" or "Thai". It picks the tokeniser.
        confidence: Whether to add a 95% interval by a seeded bootstrap: the mean ± half-width that sacreBLEU prints.
        tokenize: One of sacreBLEU's tokenisers, such as "13a", "zh" or "char", in place of the one that `lang` picks.

    Returns:
        `bleu`, `chrf`, `signature` and `lines`, and with `confidence` also `bleu_interval`. In another style than
        "sacrebleu", these describe that style's score, and `style`, `sacrebleu`, `sacrebleu_signature` and
        `sacrebleu_interval` are added.

    Example:
        >>> round(score_translations(["Ein Hund rennt weg."], ["Ein Hund rennt weg."], lang="de")["bleu"])
        100
    """
    if style not in STYLES:
        raise InputError(f"unknown BLEU style {style!r}; choose from {', '.join(STYLES)}")
    if style != "sacrebleu" and not lang:
        raise InputError(f"the {style} style needs the target language, such as --lang de")
    _check_lines(hypotheses, references)

    language = parse_language(lang or "")
    metric = _metric_with(tokenize) if tokenize else _metric_for(language)
    if style != "sacrebleu" or metric.tokenizer_signature in _WORD_TOKENIZERS:
        _warn_if_unspaced(references[0])
    result = _bleu(metric, hypotheses, references, confidence)
    if style != "sacrebleu":
        standard = result
        result = _styled_bleu(style, language.code, hypotheses, references, confidence)
        result |= {"style": style, "sacrebleu": standard["bleu"], "sacrebleu_signature": standard["signature"]}
        if confidence:
            result["sacrebleu_interval"] = standard["bleu_interval"]
    chrf = CHRF().corpus_score(hypotheses, references)  # type: ignore[arg-type]  # sacreBLEU allows None
    return result | {"chrf": chrf.score, "lines": len(hypotheses)}


def moses_tokenize(lines: Sequence[str], style: str, lang: str) -> list[str]:
    """The lines as the "paper" or the "multi30k" style counts their n-grams."""
    from sacremoses import MosesPunctNormalizer, MosesTokenizer  # slow to import

    normalizer, tokenizer = MosesPunctNormalizer(lang), MosesTokenizer(lang)
    if style == "multi30k":
        return [tokenizer.tokenize(normalizer.normalize(line.lower()), return_str=True) for line in lines]
    tokenized = []
    for line in lines:
        text = tokenizer.tokenize(normalizer.replace_unicode_punct(line).replace("„", '"'), return_str=True)
        text = re.sub(r"([^\s.])\.$", r"\1 .", text)  # Moses splits a final "usw."; sacremoses does not
        tokenized.append(re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", text))
    return tokenized


def _check_lines(hypotheses: Sequence[str], references: Sequence[Reference]) -> None:
    if any(isinstance(lines, str) for lines in (hypotheses, *references)):
        raise InputError("hypotheses and each reference must be a list of lines, not one string")
    for number, reference in enumerate(references, 1):
        if len(reference) != len(hypotheses):
            raise InputError(f"{len(hypotheses)} hypotheses, but {len(reference)} lines in reference {number}")
    if not hypotheses or not references:
        raise InputError(f"nothing to score: no {'references' if hypotheses else 'hypotheses'}")
    if None in references[0]:
        raise InputError("the first reference must have a line for each hypothesis, but holds None")


def _metric_with(tokenize: str) -> BLEU:
    if tokenize not in BLEU.TOKENIZERS:
        raise InputError(f"unknown --tokenize {tokenize!r}; choose from {', '.join(BLEU.TOKENIZERS)}")
    try:
        return BLEU(tokenize=tokenize)
    except (RuntimeError, ImportError, OSError) as error:  # Some need MeCab, and some a download.
        raise InputError(f"--tokenize {tokenize} is not available: {' '.join(str(error).split())}") from error


def _metric_for(language: Language) -> BLEU:
    """BLEU with the tokeniser that is standard for the language."""
    if language.code in _MECAB_TOKENIZERS:
        try:
            return BLEU(tokenize=_MECAB_TOKENIZERS[language.code])
        except RuntimeError:
            log.warning(
                f"BLEU counts characters (tok:char), because sacreBLEU's tokenizer for '{language.code}' is missing; "
                f"for its standard score, run: pip install 'sacrebleu[{language.code}]'"
            )
            return BLEU(tokenize="char")
    script = usual_script(language)
    if language.code == "zh" or script in ("Hans", "Hant", "Hani"):
        return BLEU(tokenize="zh")
    return BLEU(tokenize="char" if script in _UNSPACED_SCRIPTS else "13a")


def _warn_if_unspaced(reference: Reference) -> None:
    text = " ".join(line for line in reference if line)
    if sum(map(len, _UNSPACED_RUN.findall(text))) > len(text) / 3:
        log.warning(
            "the reference has no spaces between its words, so BLEU over words means little; "
            "give the target language, or --tokenize char"
        )


def _styled_bleu(
    style: str, lang: str, hypotheses: Sequence[str], references: Sequence[Reference], confidence: bool
) -> dict[str, Any]:
    def tokenized(reference: Reference) -> Reference:
        present = iter(moses_tokenize(tuple(line for line in reference if line is not None), style, lang))
        return [None if line is None else next(present) for line in reference]

    metric = BLEU(tokenize="none", smooth_method="none", force=True)
    outputs = moses_tokenize(hypotheses, style, lang)
    result = _bleu(metric, outputs, [tokenized(reference) for reference in references], confidence)
    count = "var" if any(None in reference for reference in references) else len(references)
    signature = f"{style}-style, not sacreBLEU|nrefs:{count}|{_RECIPES[style]}|lang:{lang}|smooth:none"
    return result | {"signature": signature}


def _bleu(metric: BLEU, hypotheses: Sequence[str], references: Sequence[Reference], confidence: bool) -> dict[str, Any]:
    resamples = _RESAMPLES if confidence else 1
    score = metric.corpus_score(hypotheses, references, resamples)  # type: ignore[arg-type]  # sacreBLEU allows None
    signature = str(metric.get_signature())
    result = {"bleu": score.score, "signature": signature}
    if confidence:
        printed = json.loads(score.format(width=12, signature=signature, is_json=True))
        mean, half = printed.get("confidence_mean", 0.0), printed.get("confidence_var", 0.0)  # none at BLEU 0
        result["bleu_interval"] = [max(mean - half, 0.0), min(mean + half, 100.0)]
    return result
