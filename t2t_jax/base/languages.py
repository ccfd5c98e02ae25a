"""One notion of a language, for `data.langs`, column names, TMX, tokenisers and imported models.

`de`, `deu`, `ger`, `German` and `Deutsch` are one language; `pt-BR` and `pt_br` are one variety of another.
A tag that no standard knows, such as `modern`, equals only itself. langcodes is imported only when it is needed.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from t2t_jax.base.errors import InputError

_TAG = re.compile(r"[a-z]{2,3}(-[a-z]{4})?(-[a-z]{2}|-\d{3})?")  # language, script, region
_MAX_NAME_LENGTH = 40
_COMMON_NAMES = {"farsi": "fa", "mandarin": "zh", "tagalog": "fil", "slovene": "sl"}  # CLDR has others for these
_SAME_LANGUAGE = {"nb": "no"}  # Corpora call written Norwegian either.
# Each of these is the standard code of one language. They need no look-up in langcodes, which is slow to import.
COMMON_CODES = ("ar", "cs", "de", "en", "es", "fi", "fr", "hi", "it", "ja", "ko", "nl", "pl", "pt", "ro", "ru", "zh")


class Language(NamedTuple):
    """A language's shortest code, with the script and the region where they were stated."""

    code: str
    script: str | None = None
    region: str | None = None

    @property
    def is_major(self) -> bool:
        """Whether it may be recognised unasked. Most words of three letters are the code of some rare language."""
        return len(self.code) == 2 or self.code in ("fil", "yue") or self.script is not None


def spelling(tag: str) -> str:
    """A tag without the differences of case and of `_` for `-`."""
    return tag.strip().lower().replace("_", "-")


@functools.lru_cache(maxsize=4096)
def from_tag(tag: str) -> Language | None:
    """The language of a standard tag, such as `de`, `pt_BR` or `zho_Hans`."""
    if tag in COMMON_CODES:
        return Language(tag)
    import langcodes

    if not _TAG.fullmatch(spelling(tag)) or not langcodes.tag_is_valid(spelling(tag)):
        return None
    found = langcodes.Language.get(spelling(tag)).prefer_macrolanguage()
    if not found.language:
        return None
    return Language(_SAME_LANGUAGE.get(found.language, found.language), found.script, found.territory)


@functools.lru_cache(maxsize=4096)
def from_name(name: str) -> Language | None:
    """The language of a name in any language, such as `Deutsch`, `Brazilian Portuguese` or `German (Austria)`."""
    import langcodes
    from language_data.names import code_to_names, normalize_name

    if len(name) > _MAX_NAME_LENGTH or not name.isprintable():
        return None
    if qualified := re.fullmatch(r"(.+?) ?\((.+)\)", name):
        language, qualifier = from_name(qualified[1]), qualified[2]
        if language is None:
            return None
        tagged = from_tag(qualifier)
        if tagged and tagged.code == language.code:  # "German (de-AT)"
            return tagged
        try:
            return language._replace(region=langcodes.Language.find_name("territory", qualifier).territory)
        except LookupError:
            return from_name(f"{qualifier} {qualified[1]}") or from_tag(f"{language.code}-{qualifier}") or language
    if name.lower() in _COMMON_NAMES:
        return Language(_COMMON_NAMES[name.lower()])
    try:
        tag = str(langcodes.find(name))
        its_names = code_to_names(tag).values()
    except LookupError:
        return None
    # `find` also accepts whatever starts with a name, such as "Germany".
    is_exact = normalize_name(name) in map(normalize_name, its_names)
    return from_tag(tag) if is_exact else None


@functools.lru_cache(maxsize=4096)
def parse_language(text: str) -> Language:
    """The language that a user or a file states, in any spelling."""
    known = from_tag(text) or from_name(text)
    if known:
        return known
    first_part = from_tag(spelling(text).partition("-")[0])
    if first_part:  # with a variant of its own, as in `de-x-formal`
        return first_part
    return Language(spelling(text))


def spellings(language: Language) -> set[str]:
    """The codes of a language and its names in all languages, in lower case."""
    import langcodes
    from language_data.names import code_to_names

    if not from_tag(language.code):
        return {language.code}
    standard = langcodes.Language.get(language.code)
    names = {name.lower() for name in code_to_names(language.code).values()}
    return {language.code, standard.to_alpha3("T"), standard.to_alpha3("B"), *names}


def language_code(text: str) -> str:
    """The bare code that other libraries expect: `zh` for `zho_Hans`, `cmn`, `zh-TW` or `Chinese`."""
    return parse_language(text).code


@functools.lru_cache(maxsize=4096)
def usual_script(language: Language) -> str | None:
    """The script that is stated, or else the one usual for the language and region, such as `Hant` for `zh-TW`."""
    import langcodes

    if language.script or not from_tag(language.code):
        return language.script
    return langcodes.Language.make(language.code, territory=language.region).maximize().script


def is_written_in(text: str, script: str) -> bool:
    """False if most letters are of another script. Unicode cannot tell that for a code such as `Hant` or `Jpan`."""
    import regex

    try:
        foreign = regex.findall(rf"(?=\p{{L}})\P{{Script={script}}}", text)
    except regex.error:
        return True
    return len(foreign) <= sum(map(str.isalpha, text)) / 2


def compatible(one: Language, other: Language) -> bool:
    """Whether two are the same language and differ in nothing that both state.

    `pt` goes with `pt-BR`, and `zh-Hans` with `zh-CN`; `pt-PT` does not go with `pt-BR`, nor `zh-Hans` with `zh-TW`.
    """
    if one.code != other.code:
        return False
    if one.region and other.region and one.region != other.region:
        return False
    both_imply_a_script = (one.script or one.region) and (other.script or other.region)
    return not both_imply_a_script or usual_script(one) == usual_script(other)


def same_language(one: str, other: str) -> bool:
    """`compatible`, for two tags or names."""
    return compatible(parse_language(one), parse_language(other))


def same_direction(one: tuple[str, str], other: tuple[str, str]) -> bool:
    """Whether two pairs of source and target are the same, in any spelling."""
    return all(map(same_language, one, other))


def is_group(tag: str) -> bool:
    """Whether it stands for several languages, as OPUS-MT's `mul`, `gem` and `cat_oci_spa` do, or for any."""
    if tag in COMMON_CODES:
        return False
    parts = spelling(tag).split("-")
    return spelling(tag) in _groups() or (len(parts) > 1 and not from_tag(tag) and all(map(from_tag, parts)))


@functools.cache
def _groups() -> set[str]:
    from langcodes.registry_parser import parse_registry

    return {entry["Subtag"] for entry in parse_registry() if entry.get("Scope") in ("collection", "special")}


def covers_direction(of_model: tuple[str, str], asked: tuple[str, str]) -> bool:
    """`same_direction` for a model's languages. A group's code rules out no language."""
    return all(is_group(own) or same_language(own, other) for own, other in zip(of_model, asked, strict=True))


def nearest_tag(wanted: str, offered: Sequence[str]) -> str | None:
    """Of the tags that are compatible with `wanted`, the nearest. None if there is none, or if two are as near."""
    language = parse_language(wanted)

    def distance(tag: str) -> tuple[bool, ...]:
        other, code = parse_language(tag), spelling(tag).partition("-")[0]
        in_meaning = usual_script(other) != usual_script(language), other.region != language.region
        in_spelling = other.script != language.script, code != spelling(wanted).partition("-")[0], code != other.code
        return *in_meaning, *in_spelling, tag != wanted

    ranked = sorted((distance(tag), tag) for tag in set(offered) if compatible(language, parse_language(tag)))
    return ranked[0][1] if ranked and not (ranked[1:] and ranked[0][0] == ranked[1][0]) else None


def best_matches(wanted: Language, offered: Sequence[Language | None]) -> list[int]:
    """The indices of those that equal `wanted`, or failing that of those that are compatible with it."""
    equal = [index for index, language in enumerate(offered) if language == wanted]
    return equal or [index for index, language in enumerate(offered) if language and compatible(wanted, language)]


def split_pair(langs: str) -> tuple[str, str]:
    """The two tags of `data.langs`, as written: ("en", "pt-BR") for "en-pt-BR"."""
    if not re.fullmatch(r"\w+(-\w+){1,5}", langs, re.ASCII):
        raise InputError("expected a source and a target language, such as en-de or en-pt-BR")
    parts = langs.split("-")
    readings = [("-".join(parts[:cut]), "-".join(parts[cut:])) for cut in range(1, len(parts))]
    if len(readings) == 1:
        return readings[0]
    # "en-pt-BR" could also be Portugal's English and Breton. Each test that some readings pass removes the others.
    remaining = [pair for pair in readings if all(map(from_tag, pair))]
    for is_plausible in (_starts_in_lower_case, _has_usual_region):
        remaining = [pair for pair in remaining if all(map(is_plausible, pair))] or remaining
    if len(remaining) != 1:
        choices = [f"{source.replace('-', '_')}-{target.replace('-', '_')}" for source, target in remaining or readings]
        raise InputError("cannot tell where the source language ends", f"write {' or '.join(choices)}")
    return remaining[0]


def join_pair(source: object, target: object) -> str | None:
    """The `data.langs` for the two tags that another program has stored, or None if they are not tags."""
    tags = [tag.replace("-", "_") for tag in (source, target) if isinstance(tag, str)]
    if len(tags) == 2 and all(re.fullmatch(r"[a-z]+(_\w+)?", tag, re.ASCII) for tag in tags):
        return "-".join(tags)
    return None


def _starts_in_lower_case(tag: str) -> bool:
    return tag[0].islower()


def _has_usual_region(tag: str) -> bool:
    import langcodes

    language = parse_language(tag)
    return language.region in (
        None,
        langcodes.Language.make(language.code, script=language.script).maximize().territory,
    )
