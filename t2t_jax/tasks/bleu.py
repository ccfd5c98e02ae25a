"""BLEU and chrF by sacreBLEU, and the tokenised BLEU that the paper and Multi30k results report."""

import json
import logging
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from t2t_jax.base.clean import composed
from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import Language, parse_language, usual_script

if TYPE_CHECKING:  # sacreBLEU is imported on first use, since translating does not need it.
    from sacrebleu.metrics import BLEU

log = logging.getLogger(__name__)

STYLES = ("sacrebleu", "paper", "multi30k")
_RECIPES = {"paper": "case:mixed|tok:moses+split-hyphens", "multi30k": "case:lc|tok:moses-normalised"}
RESAMPLES = 1000  # as `sacrebleu --confidence` and `--paired-bs`
CHRF_WORD_ORDERS = {"chrf": 0, "chrf++": 2}
_MECAB_TOKENIZERS = {"ja": "ja-mecab", "ko": "ko-mecab"}
_WORD_TOKENIZERS = ("13a", "intl", "none")  # These find words by the spaces between them.
_UNSPACED_SCRIPTS = ("Thai", "Laoo", "Khmr", "Mymr", "Tibt")
# Five characters on end of Thai, Lao, Tibetan, Myanmar, Khmer, kana or Han.
_UNSPACED_RUN = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{5,}")
_KANA, _HAN = re.compile(r"[\u3041-\u3096]"), re.compile(r"[\u3400-\u9fff]")

Reference = Sequence[str | None]  # a line for each hypothesis, or None where this reference has none


class BleuStyle(NamedTuple):
    """One way to count BLEU: what is done to the text first, and the metric that then scores it."""

    name: str  # one of STYLES
    metric: "BLEU"
    lang: str  # for Moses' rules

    def prepare(self, lines: Reference) -> Reference:
        """The lines as `metric` takes them. A missing line stays None."""
        lines = in_nfc(lines)
        if self.name == "sacrebleu":
            return lines
        present = tuple(line for line in lines if line is not None)
        tokenized = iter(moses_tokenize(present, self.name, self.lang))
        return [None if line is None else next(tokenized) for line in lines]

    def signature(self, references: Sequence[Reference]) -> str:
        """What a reader needs to repeat the score. sacreBLEU knows its own only after it has scored."""
        if self.name == "sacrebleu":
            return str(self.metric.get_signature())
        count = "var" if any(None in reference for reference in references) else len(references)
        return f"{self.name}-style, not sacreBLEU|nrefs:{count}|{_RECIPES[self.name]}|lang:{self.lang}|smooth:none"

    def score(self, hypotheses: Sequence[str], references: Sequence[Reference], confidence: bool) -> dict[str, Any]:
        """`bleu` and `signature`, and with `confidence` also `bleu_interval`."""
        outputs, targets = self.prepare(hypotheses), [self.prepare(reference) for reference in references]
        resamples = RESAMPLES if confidence else 1
        score = self.metric.corpus_score(outputs, targets, resamples)  # type: ignore[arg-type]  # None is allowed
        signature = self.signature(references) + nfc_mark(hypotheses, *references)
        result: dict[str, Any] = {"bleu": score.score, "signature": signature}
        if confidence:
            printed = json.loads(score.format(width=12, signature=str(self.metric.get_signature()), is_json=True))
            # At BLEU 0, sacreBLEU prints neither.
            result["bleu_interval"] = interval(printed.get("confidence_mean", 0.0), printed.get("confidence_var", 0.0))
        return result


def score_translations(
    hypotheses: Sequence[str],
    *references: Reference,
    style: str = "sacrebleu",
    lang: str | None = None,
    confidence: bool = False,
    tokenize: str | None = None,
) -> dict[str, Any]:
    """Scores translations against one or more references.

    All text is scored in NFC. If that changes any, the signature ends with `|norm:nfc`.

    Args:
        hypotheses: The translations, one for each sentence.
        *references: Each has a line for each hypothesis. After the first, a line may be None, so that
            sentences can differ in their number of references.
        style: "sacrebleu", or the tokenised BLEU of the "paper" or of "multi30k" results.
        lang: The target language in any spelling, such as "de", "zho_Hans" or "Thai". It picks the tokeniser.
            By default, the tokeniser is chosen from the first reference's writing system.
        confidence: Whether to add a 95% interval by a seeded bootstrap: the mean ± half-width that sacreBLEU prints.
        tokenize: One of sacreBLEU's tokenisers, such as "13a", "zh" or "char", in place of the one that `lang` picks.

    Returns:
        `bleu`, `chrf`, `chrf++`, `signature` and `lines`, and with `confidence` also `bleu_interval`. If you choose
        another `style`, those keys hold the score in that style. The standard score is then under `sacrebleu`,
        `sacrebleu_signature` and `sacrebleu_interval`, and the style's name is under `style`.

    Example:
        >>> round(score_translations(["Ein Hund rennt weg."], ["Ein Hund rennt weg."], lang="de")["bleu"])
        100
    """
    scores = bleu_scores(hypotheses, references, style, lang, confidence, tokenize)
    return scores | chrf_scores(hypotheses, references, *CHRF_WORD_ORDERS) | {"lines": len(hypotheses)}


def bleu_scores(
    hypotheses: Sequence[str],
    references: Sequence[Reference],
    style: str = "sacrebleu",
    lang: str | None = None,
    confidence: bool = False,
    tokenize: str | None = None,
) -> dict[str, Any]:
    """BLEU's part of the result of `score_translations`."""
    check_lines(hypotheses, references)
    result = style_for(references[0], style, lang, tokenize).score(hypotheses, references, confidence)
    if style != "sacrebleu":
        standard = choose_style("sacrebleu", lang, tokenize).score(hypotheses, references, confidence)
        result |= {"style": style, "sacrebleu": standard["bleu"], "sacrebleu_signature": standard["signature"]}
        if confidence:
            result["sacrebleu_interval"] = standard["bleu_interval"]
    return result


def chrf_scores(hypotheses: Sequence[str], references: Sequence[Reference], *names: str) -> dict[str, float]:
    """The score for each of these keys of `CHRF_WORD_ORDERS`."""
    from sacrebleu.metrics import CHRF

    texts: tuple[Any, Any] = in_nfc(hypotheses), list(map(in_nfc, references))  # sacreBLEU allows None
    return {name: CHRF(word_order=CHRF_WORD_ORDERS[name]).corpus_score(*texts).score for name in names}


def in_nfc(lines: Reference) -> Reference:
    """The form in which models write. To a metric, "ä" would otherwise differ from "a" with a combining mark."""
    return [line and composed(line) for line in lines]


def nfc_mark(*texts: Reference) -> str:
    """The end of a signature, if the sacreBLEU command needs these texts normalised to give the same score."""
    return "|norm:nfc" if any(in_nfc(lines) != list(lines) for lines in texts) else ""


def style_for(reference: Reference, style: str, lang: str | None, tokenize: str | None) -> BleuStyle:
    """`choose_style`, but where nothing is stated and the script does not separate words, it picks the tokeniser."""
    chosen = choose_style(style, lang, tokenize)
    text = " ".join(line for line in reference if line)
    is_unspaced = sum(map(len, _UNSPACED_RUN.findall(text))) > len(text) / 3
    if not is_unspaced or chosen.metric.tokenizer_signature not in _WORD_TOKENIZERS:
        return chosen
    outcome = "BLEU over words means little; give the target language, or `tokenize=char`"
    if not lang and not tokenize:
        is_japanese, is_chinese = (len(script.findall(text)) > len(text) / 10 for script in (_KANA, _HAN))
        chosen = choose_style(style, "ja" if is_japanese else "zh", None if is_japanese or is_chinese else "char")
        outcome = f"BLEU takes the tokeniser {chosen.metric.tokenizer_signature}; the target language would settle it"
    log.warning("the reference has no spaces between its words, so %s", outcome)
    return chosen


def choose_style(style: str, lang: str | None, tokenize: str | None) -> BleuStyle:
    """The BLEU that these arguments of `score_translations` ask for."""
    from sacrebleu.metrics import BLEU

    if style not in STYLES:
        raise InputError(f"unknown BLEU style {style!r}; choose from {', '.join(STYLES)}")
    if style != "sacrebleu" and not lang:
        raise InputError(f"the {style} style needs the target language, such as `lang=de`")
    language = parse_language(lang or "")
    if style != "sacrebleu":
        return BleuStyle(style, BLEU(tokenize="none", smooth_method="none", force=True), language.code)
    return BleuStyle(style, _metric_with(tokenize) if tokenize else _metric_for(language), language.code)


def style_of(signature: str) -> BleuStyle:
    """The BLEU that gave a score with this signature."""
    parts = signature.split("|")
    fields = dict(part.split(":", 1) for part in parts if ":" in part)
    if "-style" in parts[0]:
        return choose_style(parts[0].partition("-style")[0], fields["lang"], None)
    tokenizer = re.sub(r"(?<=-mecab).*", "", fields["tok"])  # MeCab's name is followed by its version
    return choose_style("sacrebleu", None, tokenizer)


def interval(mean: float, half_width: float) -> list[float]:
    """The ends of sacreBLEU's 95% interval, held to the scores that are possible."""
    return [max(float(mean - half_width), 0.0), min(float(mean + half_width), 100.0)]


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


def check_lines(hypotheses: Sequence[str], references: Sequence[Reference]) -> None:
    """Raises an `InputError` unless there is something to score, and each reference lines up with it."""
    if any(isinstance(lines, str) for lines in (hypotheses, *references)):
        raise InputError("hypotheses and each reference must be a list of lines, not one string")
    for number, reference in enumerate(references, 1):
        if len(reference) != len(hypotheses):
            raise InputError(f"{len(hypotheses)} hypotheses, but {len(reference)} lines in reference {number}")
    if not hypotheses or not references:
        raise InputError(f"nothing to score: no {'references' if hypotheses else 'hypotheses'}")
    if None in references[0]:
        raise InputError("the first reference must have a line for each hypothesis, but holds None")


def _metric_with(tokenize: str) -> "BLEU":
    from sacrebleu.metrics import BLEU

    if tokenize not in BLEU.TOKENIZERS:
        raise InputError(f"unknown `tokenize` {tokenize!r}; choose from {', '.join(BLEU.TOKENIZERS)}")
    try:
        return BLEU(tokenize=tokenize)
    except (RuntimeError, ImportError, OSError) as error:  # Some need MeCab, and some a download.
        raise InputError(f"`tokenize={tokenize}` is not available: {' '.join(str(error).split())}") from error


def _metric_for(language: Language) -> "BLEU":
    """BLEU with the tokeniser that is standard for the language."""
    from sacrebleu.metrics import BLEU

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
