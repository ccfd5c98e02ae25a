"""The one path of a document through translation, whatever its format."""

import re
from typing import Unpack

from t2t_jax.base.errors import InputError
from t2t_jax.base.languages import from_tag, parse_language
from t2t_jax.data.tags import target_languages
from t2t_jax.documents.html import translate_html
from t2t_jax.documents.markdown import translate_markdown
from t2t_jax.documents.pieces import Job
from t2t_jax.documents.po import translate_po
from t2t_jax.documents.subtitles import translate_srt, translate_vtt
from t2t_jax.text.spans import Passage
from t2t_jax.translate.plan import SearchOptions, SearchPlan
from t2t_jax.translate.segments import Shortfall, as_segments, checked_lines
from t2t_jax.translate.translator import Translator, search_segments

ADAPTERS = {
    "markdown": translate_markdown,
    "html": translate_html,
    "srt": translate_srt,
    "vtt": translate_vtt,
    "po": translate_po,
}
_NEWLINE = re.compile(r"\r{0,2}\n|\r")  # Some converters leave two CRs.


def translate_document(
    translator: Translator,
    text: str,
    format: str,
    *,
    name: str = "the document",
    fuzzy: bool = True,
    **options: Unpack[SearchOptions],
) -> str:
    """Translates the prose of a document, and copies all else.

    Args:
        translator: The model.
        text: The whole document.
        format: "markdown", "html", "srt", "vtt" or "po".
        name: The document's name in error messages.
        fuzzy: Whether new entries of a PO file are marked as fuzzy, so that someone reviews them.
        **options: Those of `Translator.search` that choose the search and the target language.

    Returns:
        The translated document, which is to be saved as UTF-8.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be one string, not {type(text).__name__}")
    if format not in ADAPTERS:
        raise InputError(f"format must be one of {', '.join(ADAPTERS)}, not {format!r}")
    plan = SearchPlan.resolve(options, translator.config, translator.vocabulary, splits_by_default=True)
    has_many = options.get("nbest", 1) > 1
    if has_many or plan.details or plan.prefixes or plan.first_line != 1 or plan.split != "sentences":
        options_for_lines = "nbest, details, prefixes, first_line or split"
        raise InputError(f"a document needs a model that translates, and takes no {options_for_lines}")
    [target] = target_languages([plan.target_tag]) if plan.target_tag else [options.get("to") or plan.target_language]

    # The adapter runs twice: to find the passages, and, once all are translated together, to put them in.
    passages: dict[Passage, list[int]] = {}  # with the lines that each is on

    def note(passage: Passage, line: int) -> Passage:
        checked_lines("passages", [passage.text], line)
        passages.setdefault(passage, []).append(line)
        return passage

    job = Job(note, name, _standard_tag(plan.source_language), _standard_tag(target), fuzzy)
    rewrite(text, format, job)
    lines = as_segments([passage.text for passage in passages], plan, translator.vocabulary)
    segments = [
        segment._replace(line_number=passages[passage][0], markup=passage.markup)
        for segment, passage in zip(lines, passages, strict=True)
    ]
    found = dict(zip(passages, search_segments(translator, plan, segments), strict=True))

    def look_up(passage: Passage, _: int) -> Passage:
        return Passage(found[passage].nbest[0].text, found[passage].markup[0])

    kept = [passage for passage, result in found.items() if Shortfall.KEPT_SOURCE in result.shortfalls]
    unfinished = {line for passage in kept for line in passages[passage]}
    return rewrite(text, format, job._replace(translate=look_up, unfinished=unfinished))


def rewrite(text: str, format: str, job: Job) -> str:
    """Runs an adapter, which sees only line feeds and no byte order mark. The output's lines end as the first did."""
    mark = "\ufeff" * text.startswith("\ufeff")
    document = _NEWLINE.sub("\n", text.removeprefix(mark))
    if "\0" in document:
        raise job.error(1 + document.count("\n", 0, document.index("\0")), "binary data, or a change of encoding")
    output = ADAPTERS[format](document, job)
    if output == document:
        return text
    ending = _NEWLINE.search(text)
    return mark + output.replace("\n", ending[0] if ending else "\n")


def _standard_tag(language: str | None) -> str | None:
    """Such as zh-Hant for zho_Hant, and None for a language that no standard knows."""
    parts = parse_language(language) if language else None
    return "-".join(filter(None, parts)) if parts and from_tag(parts.code) else None
