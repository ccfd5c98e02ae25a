"""Segments from WMT's SGML and from TMX translation memories."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NoReturn
from xml.parsers import expat

from t2t_jax.errors import InputError
from t2t_jax.text.lines import MAX_LINE_BYTES

_SEG_TAG = re.compile(r"(<seg\b[^<>]*>|</seg\s*>)", re.IGNORECASE)
_ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#[0-9]{1,7}|#x[0-9a-fA-F]{1,6});")
_FORMATTING = {"bpt", "ept", "it", "ph", "ut"}  # TMX elements that hold the original document's markup.


def sgml_segments(lines: Iterable[str], name: str) -> Iterator[str]:
    """The text of each <seg>. WMT's files hold bare & and <, so an XML parser would refuse them."""
    text, opened = "", 0
    for number, line in enumerate(lines, 1):
        for index, part in enumerate(_SEG_TAG.split(line + "\n")):
            if index % 2 == 0:
                text = text + part if opened else ""
            elif part.startswith("</") != bool(opened):
                raise InputError(f"{name}, line {opened or number}: <seg> and </seg> do not pair up")
            elif opened or part.endswith("/>"):
                yield _ENTITY.sub(lambda entity: html.unescape(entity[0]), text.strip("\n"))
                opened = 0
            else:
                opened = number
        if len(text) > MAX_LINE_BYTES:
            raise InputError(f"{name}, line {opened}: the segment is longer than the limit of 1 MB")
    if opened:
        raise InputError(f"{name}, line {opened}: <seg> is never closed; the file may be truncated")


def tmx_units(texts: Iterable[str], name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The line of each translation unit, and its text by language tag, with the source language first."""
    parser = expat.ParserCreate()
    units: list[tuple[int, dict[str, str]]] = []
    unit: dict[str, str] = {}
    parts: list[str] = []
    keeping = [False]  # For each open element, whether its text belongs to the sentence.
    source, language, line, size = "", "", 0, 0

    def refuse(cause: str) -> NoReturn:
        raise InputError(f"{name}, line {parser.CurrentLineNumber}: {cause}")

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal source, language, line, size, unit
        keeping.append(tag == "seg" or (keeping[-1] and tag not in _FORMATTING))
        if tag == "header":
            source = attributes.get("srclang", "").lower()
        elif tag == "tu":
            line, size, unit = parser.CurrentLineNumber, 0, {}
        elif tag == "tuv":
            language = attributes.get("xml:lang", attributes.get("lang", "")).lower()
            parts.clear()

    def end(tag: str) -> None:
        keeping.pop()
        if tag == "tuv":
            unit.setdefault(language, "".join(parts))
        elif tag == "tu":
            units.append((line, dict(sorted(unit.items(), key=lambda item: not item[0].startswith(source)))))

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = lambda text: parts.append(text) if keeping[-1] else None
    parser.EntityDeclHandler = lambda *_: refuse("XML entity declarations are not allowed")
    parser.SkippedEntityHandler = lambda entity, _: refuse(f"undefined XML entity &{entity};")
    for index, text in enumerate(chain(texts, [None])):
        size += len(text or "")
        try:
            parser.Parse((text or "") if index else (text or "").lstrip(), text is None)
        except expat.ExpatError as error:
            refuse(f"invalid or truncated XML: {expat.ErrorString(error.code)}")
        if size > MAX_LINE_BYTES:
            refuse("the translation unit is longer than the limit of 1 MB")
        yield from units
        units.clear()
