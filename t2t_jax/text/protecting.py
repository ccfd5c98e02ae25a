"""Finds the spans that a translation must keep byte for byte: links, addresses, placeholders, markup and emoji.

Every pattern has a bounded length, can start only at the start of a word, or stops where the next could start, so the
time is linear.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from t2t_jax.text.elements import BORDERS, EMPTY
from t2t_jax.text.sentences import UNSPACED_LETTERS, WIDE_PUNCTUATION
from t2t_jax.text.spans import (
    ANY_NUMBER,
    LETTER,
    OBJECT,
    STOPS,
    Markup,
    Passage,
    Span,
    SpanKind,
    between,
    has_letters,
    is_letter,
    spans_within,
)

_HOST_PART = rf"(?:{LETTER}|[-\u0300-\u036f])"
_LABEL = rf"(?>{_HOST_PART}{{1,63}})"  # of a domain name, between its dots
_MAILBOX_PART = rf"(?:{_HOST_PART}|[.+%'=])"
# Chinese goes on right after a link, so its letters belong to the link only where a part of the path starts.
_PATH = rf"""(?:[^\s<>"`“”„«»{UNSPACED_LETTERS}{WIDE_PUNCTUATION}]|(?<=[/=#_])[{UNSPACED_LETTERS}]+)"""
_COMMON_DOMAINS = "com|org|net|edu|gov|info|io|ai|dev|app|eu|uk|de|fr|ch|nl|ru|cn|jp|br|ca|au"

_LINK = rf"""
    (?i: [a-z][a-z0-9+]{{1,15}}:// | (?<![a-z])(?:www\.|mailto:|tel:(?=[+\d])|doi:(?=\d)) ) (?>{_PATH}+)
  | (?<!{_HOST_PART})(?<![.@]) (?:{_LABEL}\.){{1,8}}                  # without a scheme: a.org, a.it/x
    (?: [a-z]{{2,24}}(?::\d+)?/(?>{_PATH}*) | (?:{_COMMON_DOMAINS})(?!{LETTER})(?:[:?\#](?>{_PATH}+))? )
  | (?<![^\s("']) (?: [A-Za-z]:\\ | (?:~|\.\.?)?/{_LABEL}/ ) (?>{_PATH}*)  # a file's path
"""
_ADDRESS = rf"(?<!{LETTER}) {LETTER}(?>{_MAILBOX_PART}{{0,63}}) @ {_LABEL} (?:\.{_LABEL}){{1,8}}"
_PRINTF = (
    r"% (?:\d{1,2}\$|\(\w{1,64}\)|<\w{1,64}>)? [-+\#0]{0,3} (?:\d{1,3}|\*)? (?:\.(?:\d{1,3}|\*))? (?:hh?|ll?|[Lzjt])?"
)
_PRINTF_TYPE = "[sdiufFeEgGxXocpr@S]"
_PLACEHOLDER = rf"""
    [$%\#]? \{{ (?>(?: [^{{}}] | \{{ [^{{}}]{{0,100}}+ \}} ){{0,200}}) \}}     # {{0}}, {{{{ name }}}}, ${{name}}
  | (?<!\w)__[a-z][A-Za-z0-9]{{0,63}}__(?!\w)                               # __name__
  | %[A-Z_][A-Z0-9_]{{1,63}}% | \$[A-Za-z_][A-Za-z0-9_]{{0,63}}             # %PATH%, $name
  | (?<!\d)(?<!\d\s) {_PRINTF}{_PRINTF_TYPE}                                # %s, %1$d, %(name)s
  | {_PRINTF}{_PRINTF_TYPE}(?![a-z])                                        # but not 50%off or 50 %ige
  | %% | (?<!\d)%\d{{1,2}}(?!\d)
"""
_TAG = r"""
    (?! (?<=\w) <\w{1,3} (?>(?:\s\w++){2,8}) > )                                         # not a<b and c>d
    </?(?P<name>[A-Za-z][\w:-]{0,40}+)
    (?: \s[^<>=]{0,100}+ (?>(?: =\s?"[^"]*+" | =\s?'[^']*+' | = | [^<>=]++ ){1,100})    # with values
      | (?>(?:\s++[A-Za-z][\w:-]{0,40}+){1,8})                                           # <video controls>
    )? \s?/?>
"""
_CODE = r"""
    ```[\w+-]{0,20}$ | ``(?>(?:[^`]|`(?!`)){1,2000})`` | `[^`]++`
  | (?i: <(?P<code_tag>code|kbd|samp)(?:\s[^<>]*+)?> (?>(?:(?!</?(?P=code_tag)).)*) </(?P=code_tag)> )
"""
_PICTURE = "\u231a-\u23ff\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff"
_NOTHING_TO_READ = rf"""
    <!--.*?(?:-->|$) | <!\[CDATA\[.*?(?:\]\]>|$) | <[!?][A-Za-z][^<>]*+>
  | (?i: <(?P<raw_tag>script|style)(?:\s[^<>]*+)?> (?>(?:(?!</?(?P=raw_tag)).)*) </(?P=raw_tag)\s*> )
  | (?i: ^<(?:script|style)[\s>].* )                                         # It goes on in the next line.
  | ^WEBVTT\b.* | ^[\d:.,]{{5,20}}+ \s-->\s \d.*                             # subtitles' header and times
  | (?>(?:\[\d{{1,3}}\]){{2,}}) | \\[nrt] | \ufffc | \x1b\[[\d;]{{0,20}}+m
  | (?: [{_PICTURE}] | \S(?=[\ufe0f\u20e3]) ) (?>(?: [{_PICTURE}\ufe0e\ufe0f\u20e3\U000e0020-\U000e007f] | \u200d\S )*)
"""
_BRACES = r"(?>(?:[^{}]++|\{(?>(?:[^{}]++|\{(?>(?:[^{}]++|\{[^{}]*+\})*)\})*)\})*)"  # which may be nested
TEMPLATE = (  # of Jinja, Liquid, Hugo, PHP, ERB and their like
    rf"\{{\{{{_BRACES}\}}\}}|\{{%{_BRACES}(?<=%)\}}|\{{\#{_BRACES}(?<=\#)\}}"
    r"|<%(?>(?:[^<%]|<(?!%)|%(?!>))*)%>|<\?(?:php\b|[=\s])(?>(?:[^<?]|<(?!\?php)|\?(?!>))*)\?>"
)
_PATTERNS = {
    "template": TEMPLATE,
    "tab": r"\t++",
    # a[i][j] is no link, and the [1] of house[1] no word.
    "suffix": r"(?<=[\w.,])(?:(?>(?:\[\w{1,3}\]){2,})|\[\d{1,3}\](?![(\[]))",
    "option": r"(?<![^\s(\[|'\"“‘]) (?:--[A-Za-z][\w-]++(?:=[^\s,;)\]'\"”’]*[\w>])? | -[A-Za-z](?![\w-]))",
    "point": _NOTHING_TO_READ,
    "code": _CODE,
    "tag": _TAG,
    "reference": r"&(?:[A-Za-z][A-Za-z0-9]{1,30}|\#\d{1,7}|\#[xX][0-9A-Fa-f]{1,6});",
    "link_start": r"!?\[(?= (?>(?:[^\[\]]|\[[^\[\]]*+\])*) \](?:\(|\[[\w -]{0,100}+\]) )",
    "link_end": r"\]\( (?>(?:[^()]|\([^()]{0,200}+\)){0,2000}) \) | \]\[[\w -]{0,100}+\]",
    "address": _ADDRESS,
    "link": _LINK,
    "placeholder": f"(?>(?:{_PLACEHOLDER})+)",
    "emphasis": r"(?<!\\) (?: \*++ | _++ | ~~ )",
}
_PROTECTED = "|".join(f"(?P<{name}>{pattern})" for name, pattern in _PATTERNS.items())  # slow to compile
# A quick test, which spares most lines `_PROTECTED`.
_MAY_HAVE_SPANS = re.compile(rf"[<&`\[\]{{%$@*_~\\/{_PICTURE}\ufe0f\u20e3\ufffc\x1b]|[.:]\S|^WEBVTT|\t|(?<!\w)-\S")
_NAMES_ITS_ARGUMENT = re.compile(r"[$%#]?\{+\s*\w|%\d+\$|%[(<]|%\d+$|%\w+%|\$|_")
_HOLDS_A_NUMBER = re.compile(
    r"%(?![A-Z_]{2})[^%{]*[diufeEgG]$|.*(?::[\d.,]*[dfn]\}|, *number\b)"
    r"|.*(?:(?<![A-Za-z])(?i:n|num|number|count|total|amount|qty|quantity)|Count|Number)(?![a-z])"
)
_OBJECT = re.compile(f"(?P<given>{OBJECT})")
_OPENING_BRACKETS = {")": "(", "]": "[", "}": "{"}
_FORMULA_BASE = re.compile(r"(?<![\w'’])(?:[A-Za-zΑ-ω]|[A-Z]{2,4}|\d+)$")
_FORMULA_REST = re.compile(r"[A-Z][A-Za-z]{0,3}(?![a-z])")


def protected_spans(text: str, markup: Sequence[Markup] = ()) -> list[Span]:
    """The links, e-mail addresses, format placeholders, tags and emoji of one line, and the `markup` that it has.

    Returns:
        The spans in order. None overlaps another, and the openings and closings are well nested.
    """
    if not (markup or _MAY_HAVE_SPANS.search(text)):
        return []
    given = Passage(text, tuple(markup)).markup_by_offset()
    matches = list(_matches(text, given))
    paired = _paired(_marks(matches, given))
    spans: list[Span] = []
    for match in matches:
        start, end = match.span()
        if match.lastgroup == "emphasis":
            spans += [Span(at, at + 1, paired[at]) for at in range(start, end) if at in paired]
        elif match.lastgroup == "given":
            kind = SpanKind.POINT if given[start].kind.is_tag else given[start].kind
            spans.append(Span(start, end, paired.get(start, kind), given[start].number))
        elif match.lastgroup == "placeholder":
            kind = SpanKind.WORD if _NAMES_ITS_ARGUMENT.match(match[0]) or match[0] == "%%" else SpanKind.ORDERED
            spans.append(Span(start, end, kind, number_in(match[0])))
        elif match.lastgroup == "link":
            spans.append(Span(start, start + len(_without_final_punctuation(match[0])), SpanKind.WORD))
        else:
            kind = paired.get(start) or _lone_kind(match, spans[-1] if spans else None)
            spans.append(Span(start, end, kind, number_in(match[0]) if match.lastgroup == "template" else ""))
    return _with_formulas_whole(text, _with_footnotes_whole(text, spans))


def number_in(placeholder: str) -> str:
    """`ANY_NUMBER` if its type or its name says that it holds one, as with `%d` and `{count}`."""
    return ANY_NUMBER if _HOLDS_A_NUMBER.match(placeholder) else ""


def is_statement(template: str) -> bool:
    """A value may move in its sentence, but a statement such as {% if %} may not."""
    return not re.match(
        r"\{\{(?![<%#/^!>-]|\s*(?:if|else|end|range|with)\b)|<[%?]=|<\?php\s+(?:echo|print)\b", template
    )


def _matches(text: str, given: Iterable[int]) -> Iterator[re.Match[str]]:
    """No pattern may swallow a document's own markup, which is at these offsets."""
    position = 0
    for offset in [*given, len(text)]:
        yield from re.compile(_PROTECTED, re.VERBOSE).finditer(text, position, offset)
        yield from _OBJECT.finditer(text, offset, offset + 1)
        position = offset + 1


class _Mark(NamedTuple):
    """What may be an end of a pair."""

    start: int
    run: int  # the start of its match, whose other marks cannot be its partner
    name: str  # which its partner has too
    can_open: bool
    can_close: bool
    is_tag: bool = False


def _paired(marks: Iterable[_Mark]) -> dict[int, SpanKind]:
    """The kind of each end of a pair, by its start. Of two pairs that cross, one of tags wins, or else the first."""
    kinds: dict[int, SpanKind] = {}
    waiting: list[_Mark] = []
    by_name: dict[str, list[int]] = collections.defaultdict(list)  # indices in `waiting`
    tags: list[int] = []  # likewise
    for mark in marks:
        own = by_name[mark.name]
        is_reachable = own and waiting[own[-1]].run != mark.run and (mark.is_tag or not tags or tags[-1] < own[-1])
        if mark.can_close and is_reachable:
            index = own[-1]
            kinds |= {waiting[index].start: SpanKind.OPENING, mark.start: SpanKind.CLOSING}
            while len(waiting) > index:
                last = waiting.pop()
                by_name[last.name].pop()
                if last.is_tag:
                    tags.pop()
        elif mark.can_open:
            own.append(len(waiting))
            tags += [len(waiting)] * mark.is_tag
            waiting.append(mark)
    return kinds


def _marks(matches: Sequence[re.Match[str]], given: Mapping[int, Markup]) -> Iterator[_Mark]:
    """`**` is taken as two marks, so that `***a** b*` needs no rule."""
    closed = {match["name"].lower() for match in matches if match.lastgroup == "tag" and match[0].startswith("</")}
    for match in matches:
        (start, end), text = match.span(), match[0]
        if match.lastgroup == "given":
            kind = given[start].kind
            yield _Mark(start, start, OBJECT, kind is SpanKind.OPENING, kind is SpanKind.CLOSING, is_tag=True)
        elif match.lastgroup in ("link_start", "link_end"):
            yield _Mark(start, start, "[", match.lastgroup == "link_start", match.lastgroup == "link_end")
        elif match.lastgroup == "emphasis":
            before, after = match.string[start - 1 : start], match.string[end : end + 1]
            can_open = bool(after.strip() and not is_letter(before))
            can_close = bool(before.strip() and not (is_letter(after) and (text[0] == "_" or not is_letter(before))))
            yield from (_Mark(at, start, text[0], can_open, can_close) for at in range(start, end))
        elif match.lastgroup == "tag" and (name := match["name"].lower()) in closed and name not in BORDERS:
            yield _Mark(start, start, name, text[1] != "/" and text[-2] != "/", text[1] == "/", is_tag=not given)


def _lone_kind(match: re.Match[str], previous: Span | None) -> SpanKind:
    name = (match["name"] or "").lower()
    if name in BORDERS or match.lastgroup == "tab" or (match.lastgroup == "template" and is_statement(match[0])):
        return SpanKind.BORDER
    if match.lastgroup in ("address", "code", "option", "template"):
        return SpanKind.WORD
    if match.lastgroup == "suffix":
        return SpanKind.SUFFIX
    may_be_word = match.lastgroup == "reference" or (name and match[0][1] != "/" and name not in EMPTY)
    return SpanKind.WORD if may_be_word and _stands_apart(match, previous) else SpanKind.POINT


def _stands_apart(match: re.Match[str], previous: Span | None) -> bool:
    """As a word does. An icon before a sentence does not."""
    before, after = match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 2]
    if not before:
        return not after[:1].isalnum() and not after[1:].isupper()
    follows_markup = previous and previous.end == match.start() and previous.kind is not SpanKind.OPENING
    return not (follows_markup or before.isalnum() or before in STOPS or after[:1].isalnum())


def _with_footnotes_whole(text: str, spans: Sequence[Span]) -> list[Span]:
    """A pair that has no letters and is attached to a word, as in `dog<sup>1</sup>`, becomes one suffix."""
    kept: list[Span] = []
    openings: list[int] = []  # the indices in `kept` of those that no letter has followed
    for span, before in zip(spans, between(text, spans), strict=False):
        if span.kind.is_word or has_letters(before):
            openings.clear()
        if span.kind is SpanKind.OPENING:
            openings.append(len(kept))
        elif span.kind is SpanKind.CLOSING and openings:
            index = openings.pop()
            start = kept[index].start
            if start and (is_letter(text[start - 1]) or text[start - 1] in STOPS):
                del kept[index:]
                span = Span(start, span.end, SpanKind.SUFFIX)
        kept.append(span)
    return kept


def _with_formulas_whole(text: str, spans: Sequence[Span]) -> list[Span]:
    """A letter or a code with short indices, as in `x<sub>i</sub>` or `H<sub>2</sub>O`, becomes one word."""
    kept: list[Span] = []
    skipped = 0
    for index, span in enumerate(spans):
        if span.start < skipped:
            continue
        after = spans[min(index + 1, len(spans) - 1)]
        is_index = (span.kind, after.kind) == (SpanKind.OPENING, SpanKind.CLOSING) and after.start - span.end <= 3
        position = kept[-1].end if kept else 0
        if is_index or (span.kind is SpanKind.SUFFIX and text[span.start] != "["):
            base = _FORMULA_BASE.search(text, max(position, span.start - 8), span.start)
            if base and not (is_index and text[after.end : after.end + 1].islower()):
                start = base.start()
            elif skipped and skipped == position == span.start:  # The formula goes on.
                start = kept.pop().start
            else:
                kept.append(span)
                continue
            rest = _FORMULA_REST.match(text, after.end if is_index else span.end)
            skipped = (
                rest.end() if rest and not spans_within(spans, *rest.span()) else (after if is_index else span).end
            )
            span = Span(start, skipped, SpanKind.WORD)
        kept.append(span)
    return kept


def _without_final_punctuation(link: str) -> str:
    """A full stop after a link belongs to the sentence, and so does a bracket that the link did not open."""
    unopened = {closing: link.count(closing) - link.count(opening) for closing, opening in _OPENING_BRACKETS.items()}
    end = len(link)
    while True:
        last = link[end - 1]
        if unopened.get(last, 0) > 0:
            unopened[last] -= 1
        elif last not in ".,;:!?'’*…।۔።":
            return link[:end]
        end -= 1
