"""Where text may be cut and how it is joined again, also in the scripts that are written without spaces."""

import itertools
import re
from collections.abc import Callable, Iterator

import regex

from t2t_jax.base.languages import language_code

_WINDOW = 10_000  # characters given to sentencex at once: on some text, its time grows with the square
_CONTEXT = 24  # characters on each side of a possible end that the rules below see

GERMAN_MONTHS = "Januar|Jänner|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember"
_GERMAN_ARTICLES = "am|im|vom|zum|zur|beim|ins|ab|bis|seit|d(?:er|ie|as|e[mns])|(?:[mdsk]?ein|ihr|unser|jed)e?[mnrs]?"
_STOPS_OF_OTHER_SCRIPTS = re.compile(r"[።፧۔।॥։။។៕](?=\s)")  # sentencex knows some of them only in some languages
# The places, marked by a NUL, where sentencex cuts although the sentence goes on.
_NO_END = re.compile(
    rf"""
      \b\d{{1,2}}\.\0\s+(?:{GERMAN_MONTHS})\b       # 3. Mai
    | \b\d{{1,3}}\.\0\s+[a-zà-öø-ÿčšžřś]            # 3. května
    | \b(?:vs|cf|e\.g|i\.e|approx|bzw|vgl)\.\0
    | \b(?:[Nn]o|Nr|[Ff]ig|[Vv]ol|pp?)\.\0\s*\d
    | [!?]\W{{0,2}}\0\W{{1,4}}[a-z]                  # Why? asks Ann
    | [.!?]\0[A-Za-z0-9]                            # Node.JS
    """,
    re.VERBOSE,
)
_GERMAN_ORDINAL = re.compile(rf"\b(?:{_GERMAN_ARTICLES})\s\d{{1,3}}\.\0", re.IGNORECASE)  # im 19. Jahrhundert

# Chinese and Japanese, for use inside a character class. The letters are Han characters and kana.
UNSPACED_LETTERS = "\u3005-\u3007\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
WIDE_PUNCTUATION = "\u3001-\u3003\u3008-\u301f\uff01-\uff0f\uff1a-\uff20\uff5b-\uff65"
UNSPACED = f"[{UNSPACED_LETTERS}{WIDE_PUNCTUATION}]"

QUOTE = r"""["“”„«»「」『』]|(?<![^\s(])['‘](?=[^\W\d])|(?<=[.,!?])['’](?!\w)"""  # and no apostrophe
_APOSTROPHE = re.compile(r"(?<=\w)['’](?=\w)")
_ENCLOSING = re.compile(r"""["'`“”„«»‘’‚‹›()\[\]「」『』（）《》〈〉]""")
_INNER_END = regex.compile(  # a stop and its closing marks, if a new sentence plainly starts after them
    r"""[。！？][”」』）]*+(?![とっ])|[.!?…؟](?>(?:["'”“»«’)\]]|\s»)*)(?=\s+[^\w\s]{0,3}\s?[\p{Lu}\p{Lo}\d])"""
)
_UNSPACED = re.compile(UNSPACED)
_WIDE_PUNCTUATION = re.compile(f"[{WIDE_PUNCTUATION}]")
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}]")
_NEUTRAL = "\"'“”‘’()….!?,"  # marks that every script uses

_WITHOUT_SPACES = rf"[{UNSPACED_LETTERS}\p{{Khmer}}\p{{Lao}}\p{{Myanmar}}\p{{Thai}}]"
_LETTERS = rf"[\w--{_WITHOUT_SPACES}]++"
# A word, with its hyphens; a number; or else one character, such as a comma or one of a script without spaces.
WORD = regex.compile(rf"{_LETTERS}(?>(?:(?:-|(?<=\d)[.,:](?=\d)){_LETTERS})*)|\S\p{{M}}*+", regex.V1)


def sentence_ranges(text: str, language: str | None = None) -> list[tuple[int, int]]:
    """Finds the sentences of a line.

    Args:
        text: One line.
        language: Its language in any spelling, for its abbreviations. By default English ones are known.

    Returns:
        Where each sentence starts and ends, without the spaces around it.
    """
    code = language_code(language) if language else "en"
    candidates = {*_library_ends(text, code), *(stop.end() for stop in _STOPS_OF_OTHER_SCRIPTS.finditer(text))}
    candidates.update(_ends_in_quotations(text, code))
    ends = [end for end in sorted(candidates) if end < len(text) and not _goes_on(text, end, code)]
    ranges = []
    for start, end in itertools.pairwise([0, *ends, len(text)]):
        chunk = text[start:end]
        if chunk.strip():
            ranges.append((end - len(chunk.lstrip()), start + len(chunk.rstrip())))
    return ranges


def split_line(line: str, fits: Callable[[str], bool], language: str | None = None) -> list[str]:
    """Cuts a line at its sentence ends, and then halves any sentence until it fits.

    Args:
        line: Clean text.
        fits: Says whether a chunk is short enough.
        language: The text's language in any spelling, for its abbreviations. By default English ones are known.

    Returns:
        The chunks in order, without the spaces between them.
    """
    chunks = []
    for start, end in sentence_ranges(line, language):
        chunks += halve(line[start:end], fits)
    return chunks


def _library_ends(text: str, code: str) -> Iterator[int]:
    import sentencex

    start = 0
    while start < len(text):
        window = text[start : start + _WINDOW]
        lengths = [len(sentence) for sentence in sentencex.segment(code, window)] or [len(window)]
        if start + _WINDOW < len(text):  # The window's last sentence may go on.
            lengths = lengths[:-1] or [window.rfind(" ") + 1 or len(window)]
        for length in lengths:
            start += length
            yield start


def _goes_on(text: str, end: int, code: str) -> bool:
    """Whether the sentence goes on after a place where sentencex has cut it."""
    before = text[max(0, end - _CONTEXT) : end]
    stop = len(before.rstrip())
    context = f"{before[:stop]}\0{before[stop:]}{text[end : end + _CONTEXT]}"
    return bool(_NO_END.search(context) or (code == "de" and _GERMAN_ORDINAL.search(context)))


def _ends_in_quotations(text: str, code: str) -> Iterator[int]:
    """sentencex keeps whatever lies between two quotes or brackets whole, so here it does not get to see them."""
    if _ENCLOSING.search(text) and _INNER_END.search(text):
        unquoted = _ENCLOSING.sub(" ", _APOSTROPHE.sub("x", text))
        for end in _library_ends(unquoted, code):
            stop = end - 1
            while stop > 0 and unquoted[stop].isspace():
                stop -= 1
            if found := _INNER_END.match(text, stop):
                yield found.end()


def halve(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Cuts at the space nearest the middle, or at the middle if there is no space."""
    if len(text) == 1 or fits(text):
        return [text]
    middle = len(text) // 2
    spaces = [place for place in (text.rfind(" ", 0, middle), text.find(" ", middle)) if place > 0]
    cut = min(spaces, key=lambda place: abs(place - middle), default=middle)
    return halve(text[:cut], fits) + halve(text[cut:].lstrip(), fits)


def join_chunks(chunks: list[str]) -> str:
    """Joins chunks of text, with spaces where their script has them."""
    chunks = [chunk for chunk in chunks if chunk]
    return "".join(space_between(left, right) + right for left, right in zip(["", *chunks], chunks, strict=False))


def space_between(left: str, right: str) -> str:
    """What goes between two chunks of text: a space, or in Chinese and Japanese nothing."""
    if not left or not right:
        return ""
    last, first = left.rstrip(_NEUTRAL)[-1:], right.lstrip(_NEUTRAL)[:1]
    if _WIDE_PUNCTUATION.fullmatch(last) or (is_unspaced(last) and is_unspaced(first)):
        return ""
    return " "


def has_punctuation(text: str) -> bool:
    return bool(_PUNCTUATION.search(text))


def is_unspaced(character: str) -> bool:
    """Whether it belongs to Chinese or Japanese writing."""
    return bool(_UNSPACED.fullmatch(character))
