"""gettext's catalogues and templates. polib reads each entry, and only its empty `msgstr` lines are written."""

import gettext
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import polib
from babel.core import UnknownLocaleError
from babel.messages.plurals import get_plural

from t2t_jax.base.languages import language_code, parse_language, usual_script
from t2t_jax.corpus.po import MSGID, entries
from t2t_jax.documents.directives import singular_with_count, translate_message
from t2t_jax.documents.pieces import Job

_DEFAULT_RULE = "nplurals=2; plural=(n != 1);"
_SCRIPTS = {"latin": "Latn", "cyrillic": "Cyrl", "devanagari": "Deva", "arabic": "Arab"}  # as in sr@latin
_NUMBERS = (1, *range(5, 200), 2, 3, 4, 0)  # in the order in which they serve as a plural form's example


class _Plurals(NamedTuple):
    examples: Sequence[int]  # for each form, a number that takes it
    has_own_singular: bool  # whether 1 has a form to itself, which 0 shares in French and 21 in Russian


def translate_po(document: str, job: Job) -> str:
    lines = document.split("\n")
    unread = {number for number, line in enumerate(lines, 1) if MSGID.match(line)}
    output: list[str] = []
    position, has_header, has_plurals = 0, False, "msgid_plural" in document
    own_header = _header({}, has_plurals, 1, job)
    plurals = _read_rule(own_header, 1, job)
    for number, catalog in entries(lines, job.name):
        messages = [entry for entry in catalog if not entry.obsolete]
        if number not in unread:
            continue
        unread.remove(number)
        start, end = _find_msgstr(lines, number, job)
        head, written, position = lines[position:start], "\n".join(lines[start:end]), end
        if messages and (messages[0].msgid or messages[0].msgctxt):
            filled = _fill(messages[0], "".join(lines[number - 1 : start]), written, plurals, number, job)
            output += [*(_with_fuzzy(head, True) if job.fuzzy and filled != written else head), filled]
            continue
        header, has_header = _header(catalog.metadata, has_plurals, number, job), True
        plurals = _read_rule(header, number, job)
        output += [*head, written] if header == catalog.metadata else [*_with_fuzzy(head, False), _written(header)]
    if unread:
        raise job.error(min(unread), "this msgid has no msgstr")
    output += lines[position:]
    return "\n".join(output if has_header or output == lines else ['msgid ""', _written(own_header), "", *output])


def _find_msgstr(lines: Sequence[str], number: int, job: Job) -> tuple[int, int]:
    """The range of the lines with the translations of the entry whose msgid is on line `number`."""
    found: list[int] = []
    for index in range(number - 1, len(lines)):
        line = lines[index].strip()
        if line.startswith("msgstr") or (found and line.startswith('"')):
            found.append(index)
        elif found and line:
            break
    if not found:
        raise job.error(number, "this msgid has no msgstr")
    return found[0], found[-1] + 1


def _with_fuzzy(head: Sequence[str], is_fuzzy: bool) -> list[str]:
    """The lines before a msgstr, with or without that flag. They may start with obsolete entries."""
    first = max((at + 1 for at, line in enumerate(head) if line.startswith("#~")), default=0)
    at = next(at for at in range(first, len(head)) if head[at].lstrip().startswith(("#,", "#|", "msg")))
    has_flags = head[at].lstrip().startswith("#,")
    flags = [flag.strip() for flag in head[at].split(",")[1:]] if has_flags else []
    flags = ["fuzzy"] * is_fuzzy + [flag for flag in flags if flag not in ("", "fuzzy")]
    return [*head[:at], *[", ".join(["#", *flags])] * bool(flags), *head[at + has_flags :]]


def _header(given: dict[str, str], has_plurals: bool, line: int, job: Job) -> dict[str, str]:
    """The header's fields, which state UTF-8, the target language and its rule for plurals."""
    header, target, locale = dict(given), job.target_language, given.get("Language", "")
    if not re.search("(?i)charset=utf-?8", given.get("Content-Type", "")):
        header["Content-Type"] = "text/plain; charset=UTF-8"
    name, _, variant = re.sub(r"\.[^@]*", "", locale).partition("@")
    is_target = bool(name and target and language_code(name) == language_code(target))
    is_template = not name or (not is_target and language_code(name) == language_code(job.source_language or "en"))
    if target and is_template:
        header["Language"] = target.replace("-", "_")
    elif target:
        script = _SCRIPTS.get(variant) or usual_script(parse_language(name))
        if not is_target or script != usual_script(parse_language(target)):
            raise job.error(line, f"its Language is {locale}, but the model translates into {target}")
    rule = given.get("Plural-Forms", "")
    if "INTEGER" in rule or (target and is_template) or (has_plurals and not rule):
        header["Plural-Forms"] = _rule_of(target)
    return header


def _written(header: dict[str, str]) -> str:
    return "\n".join(['msgstr ""', *(f'"{key}: {polib.escape(value)}\\n"' for key, value in header.items())])


def _rule_of(language: str | None) -> str:
    try:
        return get_plural(language.replace("-", "_")).plural_forms if language else _DEFAULT_RULE
    except UnknownLocaleError:
        return _DEFAULT_RULE


def _read_rule(header: dict[str, str], line: int, job: Job) -> _Plurals:
    try:
        rule = header.get("Plural-Forms") or _DEFAULT_RULE
        [(count, expression)] = re.findall(r"^nplurals *= *([1-9]) *; *plural *=([^;]*)", rule)
        forms = list(map(gettext.c2py(expression.strip()), _NUMBERS))
    except (ValueError, ZeroDivisionError):
        raise job.error(line, f"its Plural-Forms is not a rule such as {_DEFAULT_RULE}") from None
    examples = [_NUMBERS[forms.index(form)] if form in forms else 5 for form in range(int(count))]
    return _Plurals(examples if len(examples) > 1 else [5], has_own_singular=forms.count(forms[0]) == 1)


def _fill(entry: Any, msgid: str, msgstr: str, plurals: _Plurals, line: int, job: Job) -> str:
    """The entry's `msgstr` lines. `msgid` and `msgstr` are as the file has them."""
    if bool(entry.msgid_plural) != bool(entry.msgstr_plural):
        raise job.error(line, "msgid_plural goes with msgstr[0], and a msgid alone with msgstr")
    sources: dict[str, tuple[str, int | None]]  # for each msgstr: what it translates, and a number that takes it
    if not entry.msgid_plural:
        written, sources = {"msgstr": msgstr} if entry.msgstr else {}, {"msgstr": (entry.msgid, None)}
    else:
        forms = dict(zip(entry.msgstr_plural, re.split(r"\n(?=[ \t]*msgstr)", msgstr), strict=False))
        if len(forms) != len(re.findall(r"(?m)^[ \t]*msgstr", msgstr)):
            raise job.error(line, "two of this entry's msgstr have the same number")
        written = {f"msgstr[{form}]": text for form, text in forms.items() if entry.msgstr_plural[form]}
        singular = entry.msgid if plurals.has_own_singular else singular_with_count(entry.msgid, entry.msgid_plural)
        sources = {
            f"msgstr[{form}]": (singular if count == 1 else entry.msgid_plural, count)
            for form, count in enumerate(plurals.examples)
        }
    on_its_line = job._replace(translate=lambda passage, _: job.translate(passage, line))
    texts = {
        keyword: translate_message(source, msgid, entry.flags, count, line, on_its_line)
        for keyword, (source, count) in sources.items()
        if keyword not in written
    }
    if not texts:
        return msgstr
    if None in texts.values():
        job.warn(line, "is left empty, since its translation would not be the same format string")
    if None in texts.values() or line in job.unfinished:
        texts = dict.fromkeys(texts, "")
    for keyword, text in texts.items():
        rows = re.split(r"(?<=\\n)(?=.)", text or "")
        written[keyword] = f"{keyword} " + "\n".join(f'"{row}"' for row in (["", *rows] if len(rows) > 1 else rows))
    return "\n".join(written[keyword] for keyword in sorted(written))
