"""ICU messages, such as `{n, plural, one {# dog} other {# dogs}}`.

Each branch is translated as a line of its own, and so is the text around the choice, in which the choice is a span.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from t2t_jax.text.protecting import protected_spans
from t2t_jax.text.spans import ANY_NUMBER, OBJECT, Markup, Passage, SpanKind, between
from t2t_jax.translate.chunks import Model
from t2t_jax.translate.lines import translate_lines
from t2t_jax.translate.segments import Result, Segment, all_shortfalls, join_hypotheses

MAX_DEPTH = 20
_CHOICE = re.compile(r"\{\s*+[\w.]++\s*+,\s*+(?P<type>plural|selectordinal|select)\s*+,(?:\s*+offset:\s*+\d++)?")
_KEY = re.compile(rf"\s*+[^\s{{}}{OBJECT}]++\s*+\{{")
_END = re.compile(r"\s*+\}")
_ARGUMENT = rf"\{{[^{{}}{OBJECT}]*+\}}"
_SYNTAX = re.compile(rf"''|(?P<quoted>'[{{}}#][^'{OBJECT}]*+')|{_CHOICE.pattern}|{_ARGUMENT}|[{{}}#{OBJECT}]")
_FINAL_STOP = re.compile(r"[.?!。？！]\s*$")


class _Entry(NamedTuple):
    """Some of a message."""

    passage: Passage  # The key of each of its spans is the index of an earlier entry, unless it is a leaf.
    is_prose: bool = False
    is_leaf: bool = False


class _MalformedError(Exception):
    """The line is no ICU message after all."""


def may_be_message(segment: Segment) -> bool:
    return not segment.prefix and bool(_CHOICE.search(segment.text))


def translate_messages(model: Model, segments: Sequence[Segment]) -> list[Result]:
    """The result for each line. Those that are no ICU messages go to `translate_lines` as they are."""
    messages = list(map(_read_message, segments))
    lines = []
    for segment, entries in zip(segments, messages, strict=True):
        prose = [entry.passage for entry in entries if entry.is_prose]
        lines += [segment._replace(text=text, markup=markup) for text, markup in prose] or [segment]
    found = iter(translate_lines(model, lines))
    return [
        _write_message(entries, [next(found) for each in entries if each.is_prose]) if entries else next(found)
        for entries in messages
    ]


def _read_message(segment: Segment) -> list[_Entry]:
    """The line's entries, of which the last is the whole. It has none if it is no message."""
    line = segment.text
    if not may_be_message(segment):
        return []
    code = [span for span in protected_spans(line) if line[span.start] in "<`"]
    if not any(map(_CHOICE.search, between(line, code))):
        return []
    reader = _Reader(Passage(line, segment.markup))
    try:
        reader.read_prose(0, depth=0, has_number=False)
    except _MalformedError:
        return []
    return reader.entries


class _Reader:
    """Each method adds the entries from a position on, and returns where they end."""

    def __init__(self, message: Passage) -> None:
        self._line, self._markup_at = message.text, message.markup_by_offset()
        self.entries: list[_Entry] = []

    def read_prose(self, position: int, depth: int, has_number: bool) -> int:
        """The whole line, or a branch. In a plural, `#` is the number."""
        line, texts, markup = self._line, [], []
        while (token := _SYNTAX.search(line, position)) and token[0] not in "{}":
            texts.append(line[position : token.start()])
            position, span = token.end(), Markup(SpanKind.WORD, 0, ANY_NUMBER if token[0] == "#" else "")
            if token["type"]:
                position = self._read_choice(token, depth + 1, has_number or token["type"] != "select")
            elif given := self._markup_at.get(token.start()):
                self.entries.append(_Entry(Passage(OBJECT, (given,)), is_leaf=True))
                span = given
            elif token["quoted"] or token[0] == OBJECT or (token[0] == "#" and has_number):
                self.entries.append(_Entry(Passage(token[0]), is_leaf=True))
            else:
                texts.append("'" if token[0] == "''" else token[0])
                continue
            texts.append(OBJECT)
            markup.append(span._replace(key=len(self.entries) - 1))
        if (token[0] if token else "") != ("}" if depth else ""):
            raise _MalformedError
        end = token.start() if token else len(line)
        self.entries.append(_Entry(Passage("".join(texts) + line[position:end], tuple(markup)), is_prose=True))
        return end

    def _read_choice(self, start: re.Match[str], depth: int, has_number: bool) -> int:
        position, texts, branches = start.end(), [start[0]], []
        while depth <= MAX_DEPTH and (key := _KEY.match(self._line, position)):
            position = self.read_prose(key.end(), depth, has_number) + 1
            texts += [key[0], OBJECT, "}"]
            branches.append(Markup(SpanKind.WORD, len(self.entries) - 1))
        if not (end := _END.match(self._line, position)):
            raise _MalformedError
        self.entries.append(_Entry(Passage("".join([*texts, end[0]]), tuple(branches))))
        return end.end()


def _write_message(entries: Sequence[_Entry], results: Sequence[Result]) -> Result:
    """`results` are those of its prose. A message gets no word alignment."""
    nbest, markup = [], []
    for rank, hypotheses in enumerate(zip(*(result.nbest for result in results), strict=False)):
        translations = (Passage(result.nbest[rank].text, result.markup[rank]) for result in results)
        written: dict[int, Passage] = {}
        for index, (passage, is_prose, is_leaf) in enumerate(entries):
            passage = _as_prose(next(translations), passage.text) if is_prose else passage
            written[index] = passage if is_leaf else passage.expand(written)
        nbest.append(join_hypotheses(hypotheses, written[index].text, []))
        markup.append(written[index].markup)
    return Result(nbest, all_shortfalls(result.shortfalls for result in results), markup)


def _as_prose(translation: Passage, source: str) -> Passage:
    """The translation with no syntax of the model's own, and no stop after what was half a sentence."""
    arguments = {*re.findall(f"{_ARGUMENT}|#", source)}
    text = re.sub(f"{_ARGUMENT}|[{{}}#]", lambda found: found[0] if found[0] in arguments else "", translation.text)
    if not _FINAL_STOP.search(source):
        text = _FINAL_STOP.sub(lambda stop: stop[0][1:], text)
    # There an apostrophe would start a quotation, or lengthen one.
    return translation._replace(text=re.sub(f"'(?=[{{#'{OBJECT}]|$)|(?<=[}}{OBJECT}])'", "’", text))
