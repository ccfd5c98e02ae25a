"""BLEU and chrF by sacreBLEU, and the tokenised BLEU that the paper and Multi30k results report."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from t2t_jax.errors import InputError

log = logging.getLogger(__name__)

STYLES = ("sacrebleu", "paper", "multi30k")
_RECIPES = {"paper": "case:mixed|tok:moses+split-hyphens", "multi30k": "case:lc|tok:moses-normalised"}
_RESAMPLES = 1000  # as `sacrebleu --confidence`


def score_translations(
    hypotheses: Sequence[str],
    *references: Sequence[str],
    style: str = "sacrebleu",
    lang: str | None = None,
    confidence: bool = False,
) -> dict[str, Any]:
    """Corpus scores against one or more references, each a sequence with one line for each hypothesis.

    Gives `bleu`, `chrf`, `signature` and `lines`. In another style than "sacrebleu", `bleu` is that style's
    score, and `style`, `sacrebleu` and `sacrebleu_signature` are added. `confidence` adds `bleu_interval`,
    the seeded bootstrap's 95% interval for `bleu`: the mean ± half-width that sacreBLEU prints. In another
    style it adds `sacrebleu_interval` too.
    """
    if style not in STYLES:
        raise InputError(f"unknown BLEU style {style!r}; choose from {', '.join(STYLES)}")
    lang = re.split("[-_]", lang or "")[0].lower()  # zh-CN is tokenised as zh
    if style != "sacrebleu" and not lang:
        raise InputError(f"the {style} style needs the target language, such as --lang de")
    if any(isinstance(lines, str) for lines in (hypotheses, *references)):
        raise InputError("hypotheses and each reference must be a list of lines, not one string")
    for number, reference in enumerate(references, 1):
        if len(reference) != len(hypotheses):
            raise InputError(f"{len(hypotheses)} hypotheses, but {len(reference)} lines in reference {number}")
    if not hypotheses or not references:
        raise InputError(f"nothing to score: no {'references' if hypotheses else 'hypotheses'}")

    result = _bleu(_standard_metric(lang), hypotheses, references, confidence)
    if style != "sacrebleu":
        outputs, *targets = (moses_tokenize(lines, style, lang) for lines in (hypotheses, *references))
        styled = _bleu(BLEU(tokenize="none", smooth_method="none", force=True), outputs, targets, confidence)
        result = styled | {
            "signature": f"{style}-style, not sacreBLEU|nrefs:{len(references)}|{_RECIPES[style]}"
            f"|lang:{lang}|smooth:none",
            "style": style,
            "sacrebleu": result["bleu"],
            "sacrebleu_signature": result["signature"],
            **({"sacrebleu_interval": result["bleu_interval"]} if confidence else {}),
        }
    return result | {"chrf": CHRF().corpus_score(hypotheses, references).score, "lines": len(hypotheses)}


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


def _standard_metric(lang: str) -> BLEU:
    try:
        return BLEU(trg_lang=lang)
    except RuntimeError:  # the Japanese and Korean tokenizers need MeCab
        log.warning(
            f"BLEU counts characters (tok:char), because sacreBLEU's tokenizer for '{lang}' is missing; "
            f"for its standard score, run: pip install 'sacrebleu[{lang}]'"
        )
        return BLEU(tokenize="char")


def _bleu(
    metric: BLEU, hypotheses: Sequence[str], references: Sequence[Sequence[str]], confidence: bool
) -> dict[str, Any]:
    score = metric.corpus_score(hypotheses, references, n_bootstrap=_RESAMPLES if confidence else 1)
    signature = str(metric.get_signature())
    result = {"bleu": score.score, "signature": signature}
    if confidence:
        printed = json.loads(score.format(width=12, signature=signature, is_json=True))
        mean, half = printed.get("confidence_mean", 0.0), printed.get("confidence_var", 0.0)  # none at BLEU 0
        result["bleu_interval"] = [max(mean - half, 0.0), min(mean + half, 100.0)]
    return result
