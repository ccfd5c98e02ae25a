"""What goes into translation and what comes out: a `Segment` for each line or sentence, and its `Result`."""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.base.lines import MAX_LINE_BYTES
from t2t_jax.data.tags import respell_tag, target_languages
from t2t_jax.data.vocab import Vocabulary
from t2t_jax.text.alignment import Link
from t2t_jax.text.spans import Markup
from t2t_jax.translate.plan import SearchPlan, ask_for_target

MAX_TAGS = 2  # one for the target language, and one for a corpus


class Segment(NamedTuple):
    """Text that the model is to take whole if it can: a line, or a sentence of one."""

    text: str  # without the language and corpus tags
    line_number: int
    tags: Sequence[str] = ()
    prefix: str | None = None  # what its translation must start with
    forced: Sequence[int] = ()  # ids that take the prefix's place, among which may be a `WILDCARD`
    markup: tuple[Markup, ...] = ()  # if it is a `Passage` of a document

    def tagged(self) -> str:
        """The text as the model reads it."""
        return " ".join([*self.tags, self.text])


def checked_lines(name: str, sentences: Iterable[str], first_line: int = 1) -> list[str]:
    """The sentences as a list, or an error that names the argument or the line."""
    if isinstance(sentences, str | bytes):
        raise TypeError(f"{name} must be a list of strings, not one string")
    lines = list(sentences)
    for number, line in enumerate(lines, first_line):
        if not isinstance(line, str):
            raise TypeError(f"{name} must be strings, but number {number} is {type(line).__name__}")
        try:
            size = len(line.encode())
        except UnicodeEncodeError as error:
            raise InputError(f"line {number} is not valid Unicode ({error.reason})") from error
        if size > MAX_LINE_BYTES:
            raise InputError(f"line {number} is longer than the limit of {MAX_LINE_BYTES:,} bytes")
    return lines


def as_segments(lines: Sequence[str], plan: SearchPlan, vocabulary: Vocabulary) -> list[Segment]:
    """Each line with its number, its tags and its prefix."""
    prefixes: Sequence[str | None] = [None] * len(lines)
    if plan.prefixes is not None:
        prefixes = checked_lines("prefixes", plan.prefixes, plan.first_line)
    if len(prefixes) != len(lines):
        raise InputError(f"there are {len(lines)} sentences, but {len(prefixes)} prefixes")
    segments = []
    for number, (line, prefix) in enumerate(zip(lines, prefixes, strict=True), plan.first_line):
        tags, text = _take_tags(line, plan.target_tag, vocabulary)
        segments.append(Segment(text, number, tags, prefix))
    return segments


def _take_tags(line: str, target_tag: str | None, vocabulary: Vocabulary) -> tuple[list[str], str]:
    """The line's language and corpus tags, and the rest. `target_tag` comes first unless the line names a target."""
    if not (vocabulary.tags or target_tag):
        return [], line
    tags, line = [], respell_tag(line, vocabulary.tags)
    tag, _ = vocabulary.split_tag(clean(line))
    if line.strip() and not target_languages([tag]):
        if target_tag:
            tags.append(target_tag)
        elif vocabulary.needs_target_tag:
            raise ask_for_target(vocabulary)
    while tag and len(tags) < MAX_TAGS and line.lstrip().startswith(tag):
        tags.append(tag)
        indent, _, rest = line.partition(tag)
        line = indent + (rest[1:] if rest[:1].isspace() else rest)
        tag, _ = vocabulary.split_tag(clean(line))
    return tags, line


class Translation(NamedTuple):
    """One hypothesis. If a line was translated in chunks, their texts are joined and their scores are summed."""

    text: str
    score: float  # what the search ranks by: log_prob over the length penalty, or for a sample log_prob
    log_prob: float
    ids: list[int]


class DetailedTranslation(NamedTuple):
    """A `Translation`, with what `details=True` adds. Text that is copied, such as a link, has no tokens."""

    text: str
    score: float
    log_prob: float
    ids: list[int]
    tokens: list[str]  # the piece of each id
    token_log_probs: list[float]  # of each id; their sum is `log_prob`
    alignment: list[Link]  # (source word, target word), counted from 0 in `line.split()` and `text.split()`


class Shortfall(enum.Flag):
    """What the user is to be told of a translation."""

    NONE = 0
    IN_PIECES = enum.auto()  # the source was too long for the model
    TRUNCATED = enum.auto()  # likewise, and only its start was read
    CUT_OFF = enum.auto()  # the best hypothesis reached the length limit before its end
    LOST_CHARACTER = enum.auto()  # it has an unknown token, and the source has nothing to put in its place
    KEPT_SOURCE = enum.auto()  # no translation of a sentence passed the check


class Result(NamedTuple):
    """The translations of a segment, or of a chunk of one. Their details are empty unless they were asked for."""

    nbest: list[DetailedTranslation]
    shortfalls: Shortfall = Shortfall.NONE
    markup: Sequence[tuple[Markup, ...]] = ()  # the segment's, in the order in which each hypothesis has it


def all_shortfalls(shortfalls: Iterable[Shortfall]) -> Shortfall:
    return functools.reduce(operator.or_, filter(None, shortfalls), Shortfall.NONE)


def join_hypotheses(parts: Sequence[DetailedTranslation], text: str, alignment: list[Link]) -> DetailedTranslation:
    """One hypothesis for `text`, with the scores of its parts summed and their tokens joined."""
    if len(parts) == 1:
        return parts[0]._replace(text=text, alignment=alignment)
    return DetailedTranslation(
        text=text,
        score=sum((part.score for part in parts), 0.0),
        log_prob=sum((part.log_prob for part in parts), 0.0),
        ids=[token for part in parts for token in part.ids],
        tokens=[token for part in parts for token in part.tokens],
        token_log_probs=[log_prob for part in parts for log_prob in part.token_log_probs],
        alignment=alignment,
    )
