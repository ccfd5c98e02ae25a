"""The one check of a finished translation against its source: its sentences, digits, symbols and spans."""

import collections
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import regex

from t2t_jax.data.vocab import Vocabulary
from t2t_jax.text.masking import Masked
from t2t_jax.text.placing import Snippet
from t2t_jax.text.sentences import QUOTE, UNSPACED_LETTERS
from t2t_jax.text.spans import ANY_NUMBER, OBJECT, Span, SpanKind, partners, quotes_and_brackets, spans_within

LARGEST_AS_WORD = 12  # A model may write a number up to this one in letters.
SHORT_OUTPUT = 0.8  # With fewer tokens than this for each of the source's, a translation may lack a clause.

_SYMBOL = rf"[[\p{{S}}\p{{No}}\p{{Nl}}\p{{dt=Super}}\p{{dt=Sub}}\p{{dt=Font}}µ%‰§¶†‡•\#@*\\]--[´`{OBJECT}]]"
_LETTER = rf"[\p{{L}}\p{{M}}--{_SYMBOL}--[{UNSPACED_LETTERS}]]"
_ALNUM = rf"[{_LETTER}\d]"
# What a model ought to copy. It gets the chance to, and sees a stand-in only for what it has lost.
# The pattern is slow to compile, which is left until a sentence needs it.
_LITERAL = rf"""(?V1x)
    (?P<name> (?<![\w\#@]) (?: [\#@]{_LETTER}\w*+ | {_ALNUM}*+(?>(?:_++{_ALNUM}++)+)_*+ )  # @ann, max_size
      | (?<![\w.]) {_ALNUM}{{2,}}+(?>(?:\.{_LETTER}{_ALNUM}{{1,4}}+)+)(?!\w)                # notes.txt
      | \$\d(?![.,]?\d|\s\w+illi) | \[\d{{1,3}}\] )                                      # $1, [1]
  | (?P<code> (?<!{_ALNUM}) (?: \d*+{_LETTER}++\d{_ALNUM}*+{_SYMBOL}*+                   # A380
      | {_SYMBOL}*+{_LETTER}{{1,2}}+{_SYMBOL}++{_ALNUM}*+ | {_SYMBOL}++{_LETTER}{{1,2}}+(?!{_LETTER}) ) )  # m², °C
  | (?P<number> {_SYMBOL}*+ \d++ (?>(?: [.,:]\d++ | \s\d{{3}}(?!\d) )*) (?>(?:(?![µ°]{_LETTER}){_SYMBOL})*) )
  | (?P<suffix> (?<={_LETTER}|[.,!?]) {_SYMBOL}++ )
  | (?P<symbol> {_SYMBOL}++ )
  | (?P<word> {_LETTER}++ | [{UNSPACED_LETTERS}]++ )
"""
_SYMBOLS = regex.compile(_SYMBOL, regex.V1)
_SINGLE_QUOTED = re.compile(r"(?<![^\s(])['‘‚‹›]\w(?>(?:[^'‘’‚‹›]|(?<=\w)['’](?=\w))*)['‘’‹›]")
_ONLY_PLAIN_WORDS = re.compile(r"(?>(?:[A-Za-z ,;:?!()-]++|\.(?!\w)|(?<=\w)'(?=\w))*)")
_DIGIT = re.compile(r"\d")
_THOUSANDS = re.compile(r"(?<!\d)\d{1,3}(?>(?:[.,'’\s]\d{3})+)(?!\d)")
_SMALL = re.compile(r"(?<![\w.,:])\d\d?(?![.,:]?\d)")
_TIME = re.compile(r"(?<![\d.:])(\d\d?)(?:[.:]\d\d)?\s?[ap]\.?m\b", re.IGNORECASE)
_MEASURE = re.compile(
    r"\d\W?(?:mile|f[eo]+t|ft|inch|yard|pound|lb|ounce|oz|gallon|acre|degree|°|mph|sq)"
)  # may be converted
_FOLDED_MARKS = "…‴″‼⁇⁈⁉"
_MYRIADS = re.compile(r"\d\s?[万萬亿億만억]")  # These languages count in ten thousands, and so change the digits.
_IN_LETTERS = {
    "$": "dol",
    "€": "eur",
    "£": "pfund|pound|li[vb]?r",
    "%": "pro[zc]ent|p[eo]u?r ?c[ei]",
    "°": "gr[aá]d|degr",
}
_CLAUSE_END = re.compile(
    r"""(?:\w{2}[.!?…;:]|[A-Z]\.(?=\s+[A-Z][a-z]))["'”’»)]*+(?=\s)"""
    r"""|(?:,["”’»]|["”»],)(?=(?:\s++\S++){1,8}$)"""  # before "she said"
)
_PAUSE = re.compile(r"[.!?…;:,][^\w\s]*\s|[。！？；：，、].")


class Faults(NamedTuple):
    """What a translation lacks."""

    literals: list[Span]  # numbers, symbols, quotes and names
    cuts: list[int]  # If it seems to lack a clause: the offsets where the source's clauses end.
    is_unusable: bool  # It is empty, a span is missing or out of its order, or its digits have run together.


def check(masked: Masked, output: Sequence[Snippet], tokens_written: int, vocabulary: Vocabulary) -> Faults:
    """Compares a finished translation with its sentence.

    Args:
        masked: The sentence.
        output: Its translation, with the spans in place.
        tokens_written: How many tokens the model wrote.
        vocabulary: The model's.
    """
    sentence, text = masked.sentence, "".join(snippet.text for snippet in output)
    words = _with_spans_hidden(sentence, masked.spans)
    lost_numbers, literals, cuts = _lost_numbers(sentence, text), [], []
    if not _ONLY_PLAIN_WORDS.fullmatch(sentence):
        literals = list(_lost_literals(words, sentence, text, lost_numbers, vocabulary.unknown_characters))
        literals += _lost_quotes(masked, text)
    if (pauses := len(_PAUSE.findall(sentence))) and len(_PAUSE.findall(text)) < pauses:
        [shown] = vocabulary.encode([masked.shown], "target")
        if tokens_written / len(shown) < SHORT_OUTPUT:
            cuts = [end.end() for end in _CLAUSE_END.finditer(words)]
    is_whole = text.strip() and (not masked.spans or _has_spans(output, masked.spans))
    return Faults(literals, cuts, not is_whole or bool(lost_numbers and not literals))


def _with_spans_hidden(sentence: str, spans: Sequence[Span]) -> str:
    """The sentence with `OBJECT` for each character of a span."""
    if not spans:
        return sentence
    characters = list(sentence)
    for span in spans:
        characters[span.start : span.end] = OBJECT * (span.end - span.start)
    return "".join(characters)


def _has_spans(output: Sequence[Snippet], spans: Sequence[Span]) -> bool:
    """Whether it has each span once, and those such as %s in their order."""
    copied = [range(each.origin, each.origin + len(each.text)) for each in output if each.is_copied]
    times_copied = collections.Counter(offset for offsets in copied for offset in offsets)
    ordered = [snippet.origin for snippet in output if snippet.kind is SpanKind.ORDERED]
    return all(times_copied[span.start] == 1 for span in spans) and ordered == sorted(ordered)


def _lost_literals(
    words: str, sentence: str, text: str, lost_numbers: set[str], unknown_characters: Callable[[str], str]
) -> Iterator[Span]:
    """`words` is the sentence with its spans blotted out."""
    lost_symbols = {symbol for symbol in _SYMBOLS.findall(words) if not _has_symbol(symbol, sentence, text)}
    unknown = set(unknown_characters(words.replace(OBJECT, " "))) if not words.isascii() else set()
    for found in regex.finditer(_LITERAL, words):
        literal, group = found[0], found.lastgroup or ""
        if group == "word":  # A word in lower case is translated, whatever its letters.
            is_lost = not (literal.islower() or unknown.intersection(literal) <= set(text))
        elif group == "name":
            is_lost = text.count(literal) < sentence.count(literal)
        else:
            is_lost = bool(lost_symbols.intersection(literal) or lost_numbers.intersection(_numbers(literal)))
        if is_lost or (group == "name" and lost_numbers.intersection(_numbers(literal))):
            is_number = group == "number" or literal[0] == "$"
            yield Span(
                found.start(),
                found.end(),
                SpanKind.SUFFIX if group == "suffix" else SpanKind.WORD,
                ANY_NUMBER if is_number else "",
            )


def _lost_quotes(masked: Masked, text: str) -> list[Span]:
    """Marks without a partner are the likeliest to be lost. The others are placed as a pair of tags is."""
    sentence, spans = masked.sentence, masked.spans
    others, singles = _SINGLE_QUOTED.subn(" ", text)  # Any style of quotes will do.
    missing = len(re.findall(QUOTE, sentence)) - len(re.findall(QUOTE, others)) - 2 * singles
    if missing <= 0:
        return []
    pairs, strays = quotes_and_brackets(sentence, 0, len(sentence), spans)
    lost = [span for span in strays if sentence[span.start] not in "()"]
    for start, end in pairs if missing > len(lost) else ():
        inner = spans_within(spans, start, end)
        is_nested = len(partners(inner)) == sum(span.kind.is_tag for span in inner)
        kinds = (SpanKind.OPENING, SpanKind.CLOSING) if is_nested else (SpanKind.POINT, SpanKind.POINT)
        lost += [Span(at, at + 1, kind) for at, kind in zip((start, end), kinds, strict=True) if sentence[start] != "("]
    return lost


def repaired(source: str, text: str) -> str:
    """The translation with the source's digits, and with the punctuation that a vocabulary folds, such as …"""
    for mark in _FOLDED_MARKS:
        if mark in source and (folded := unicodedata.normalize("NFKC", mark)) not in source:
            text = text.replace(folded, mark)
    return _with_source_digits(source, text)


def _with_source_digits(source: str, text: str) -> str:
    """Repairs a long number that the model has nearly copied, as in 1.997 for 1,697, and keeps its separators."""
    lost = [number for number in _lost_numbers(source, text) if len(number) >= 3]
    if not lost or _MEASURE.search(source):
        return text
    given = _numbers(source) | _numbers(source, joins_thousands=False)

    def corrected(found: re.Match[str]) -> str:
        digits = re.sub(r"\D", "", found[0])
        for number in sorted(lost) if digits not in given else ():
            if len(digits) == len(number) and sum(map(str.__ne__, digits, number)) <= len(number) // 2:
                lost.remove(number)
                right = iter(number)
                return re.sub(r"\d", lambda _: next(right), found[0])  # noqa: B023
            if len(number) == 4 and number[2:] == digits:  # the 90s
                lost.remove(number)
                return number
        return found[0]

    return re.sub(rf"{_THOUSANDS.pattern}|[0-9]+", corrected, text)


def _has_symbol(symbol: str, sentence: str, text: str) -> bool:
    """A unit may be written as a word, and once for two numbers."""
    if symbol in _IN_LETTERS:
        return symbol in text or bool(re.search(rf"\b(?:{_IN_LETTERS[symbol]})", text, re.IGNORECASE))
    return text.count(symbol) >= sentence.count(symbol)


def _lost_numbers(sentence: str, text: str) -> set[str]:
    """The source's runs of digits that the translation lacks, however the two separate thousands and decimals."""
    if not _DIGIT.search(sentence) or bool(_MYRIADS.search(text)) != bool(_MYRIADS.search(sentence)):
        return set()
    wanted, written = _numbers(sentence), _numbers(text)
    lost, invented = wanted - (written | _numbers(text, joins_thousands=False)), written - wanted
    if not _numbers(sentence, joins_thousands=False) - _numbers(text, joins_thousands=False):
        return set()
    for time in _TIME.finditer(sentence):  # 5:00 pm may become 17 Uhr.
        lost -= collections.Counter([time[1], "00"])
        invented -= collections.Counter([str(int(time[1]) + 12), "00"])
    if not invented:
        lost -= collections.Counter(small for small in _SMALL.findall(sentence) if int(small) <= LARGEST_AS_WORD)
    return set(lost)


def _numbers(text: str, joins_thousands: bool = True) -> collections.Counter[str]:
    if joins_thousands:
        text = _THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    runs = re.findall(r"\d+", text)
    return collections.Counter("".join(str(unicodedata.digit(digit)) for digit in run) for run in runs)
