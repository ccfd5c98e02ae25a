"""Bracket precision, recall and F1 by the rules of EVALB (Sekine and Collins, 1997)."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

from t2t_jax.base import files
from t2t_jax.base.errors import InputError
from t2t_jax.base.lines import read_lines
from t2t_jax.tasks.parsing.treebank import TRACE, read_trees
from t2t_jax.tasks.parsing.trees import ANY_TAG, TOP, Tree, parse_tree, parse_trees

log = logging.getLogger(__name__)

Pairs = frozenset[tuple[str, str]]
_BLANK = Tree("")


@dataclass(frozen=True)
class Params:
    """EVALB's settings. The defaults are COLLINS.prm's, which published results use."""

    labeled: bool = True
    cutoff_len: int = 40
    delete_labels: frozenset[str] = frozenset({TOP, TRACE, ",", ":", "``", "''", "."})
    delete_labels_for_length: frozenset[str] = frozenset({TRACE})
    equal_labels: Pairs = frozenset({("ADVP", "PRT")})
    equal_words: Pairs = frozenset()


COLLINS = Params()


@dataclass(frozen=True)
class SentenceScore:
    """One row of EVALB's table. `matched`, `gold`, `test` and `crossing` count brackets."""

    length: int
    status: Literal["valid", "error", "skipped"] = "valid"
    matched: int = 0
    gold: int = 0
    test: int = 0
    crossing: int = 0
    words: int = 0
    correct_tags: int = 0


def read_params(path: files.PathLike) -> Params:
    """The settings in an EVALB parameter file. MAX_ERROR is ignored: errors never stop a run."""
    p = Params(True, 40, frozenset(), frozenset(), frozenset())
    for number, line in enumerate(read_lines(path), 1):
        match line.split():
            case ["LABELED", "0" | "1" as value]:
                p = replace(p, labeled=value == "1")
            case ["CUTOFF_LEN", value] if value.isdecimal():
                p = replace(p, cutoff_len=int(value))
            case ["DELETE_LABEL", label]:  # an outer ROOT is read as TOP
                p = replace(p, delete_labels=p.delete_labels | {label, TOP if label == "ROOT" else label})
            case ["DELETE_LABEL_FOR_LENGTH", label]:
                p = replace(p, delete_labels_for_length=p.delete_labels_for_length | {label})
            case ["EQ_LABEL", one, other]:
                p = replace(p, equal_labels=p.equal_labels | {(one, other)})
            case ["EQ_WORD", one, other]:
                p = replace(p, equal_words=p.equal_words | {(one, other)})
            case ["QUOTE_LABEL", _]:
                log.warning(f"{path}, line {number}: QUOTE_LABEL is ignored; mistagged quotes count as errors")
            case [key, *_] if key[0] != "#" and key not in ("DEBUG", "MAX_ERROR"):
                raise InputError(f"{path}, line {number}: {line.strip()[:60]!r} is not a valid EVALB setting")
    return p


def score_sentence(
    gold: Tree | None, test: Tree | None, params: Params = COLLINS, gold_tags: bool = False
) -> SentenceScore:
    """Compares two trees. None stands for an unreadable tree, which is an error, as are differing words.

    Punctuation is deleted by tag, so a test word tagged XX, or any with `gold_tags`, is kept or deleted by
    its gold tag. A test tree that is left without words is skipped.
    """
    gold_leaves = gold.leaves() if gold else []
    length = sum(leaf.label not in params.delete_labels_for_length for leaf in gold_leaves)
    if gold is None or test is None:
        return SentenceScore(length, "error")
    tags = [leaf.label for leaf in test.leaves()]
    known = [leaf.label for leaf in gold_leaves if leaf.label != TRACE]
    spoken = [i for i, tag in enumerate(tags) if tag != TRACE]
    if len(spoken) == len(known):
        for i, tag in zip(spoken, known, strict=True):
            tags[i] = tag if gold_tags or tags[i] == ANY_TAG else tags[i]
    gold_words, wanted = _brackets(gold, [leaf.label for leaf in gold_leaves], params)
    test_words, found = _brackets(test, tags, params)
    if not test_words:
        return SentenceScore(length, "skipped")
    pairs = list(zip(gold_words, test_words, strict=False))
    if len(gold_words) != len(test_words) or not all(_same(g.word, t.word, params.equal_words) for g, t in pairs):
        return SentenceScore(length, "error")

    unmatched = list(found)
    for start, end, label in wanted:
        for i, (a, b, other) in enumerate(unmatched):
            if a == start and b == end and (not params.labeled or _same(label, other, params.equal_labels)):
                del unmatched[i]
                break
    return SentenceScore(
        length,
        matched=len(found) - len(unmatched),
        gold=len(wanted),
        test=len(found),
        crossing=sum(any(a < c < b < d or c < a < d < b for c, d, _ in wanted) for a, b, _ in unmatched),
        words=len(pairs),
        correct_tags=sum(_same(g.label, t.label, params.equal_labels) for g, t in pairs),
    )


def score_trees(
    gold: Iterable[Tree | None], test: Iterable[Tree | None], params: Params = COLLINS, gold_tags: bool = False
) -> dict[str, Any]:
    """EVALB's summary, with that of the sentences up to `params.cutoff_len` words under "short".

    `sentences` counts all; `errors` and `skipped` count those left out of the scores, which are in percent.
    """
    gold, test = list(gold), list(test)
    if not gold or len(gold) != len(test):
        raise InputError(f"cannot score {len(test)} trees against {len(gold)} gold trees")
    rows = [score_sentence(g, t, params, gold_tags) for g, t in zip(gold, test, strict=True)]
    if errors := [str(number) for number, row in enumerate(rows, 1) if row.status == "error"]:
        shown = ", ".join(errors[:10]) + (", ..." if errors[10:] else "")
        log.warning(f"sentences left out because their brackets are broken or their words differ: {shown}")
    short = _summary([row for row in rows if row.length <= params.cutoff_len])
    return _summary(rows) | {"short": {"max_length": params.cutoff_len} | short}


def evalb(
    gold: files.PathLike,
    test: files.PathLike,
    *,
    params: files.PathLike | None = None,
    encoding: str | None = None,
    gold_tags: bool = False,
) -> dict[str, Any]:
    """Scores trees by EVALB's rules.

    Args:
        gold: The gold trees, as a file or a folder of .mrg files. A tree may take one line or several.
        test: The trees to score, in the same forms.
        params: EVALB's parameter file. By default the settings are those of COLLINS.prm.
        encoding: The files' encoding, if it is not a Unicode one.
        gold_tags: Whether to score `test` with the parts of speech of `gold`.

    Returns:
        `f1`, `precision` and `recall` in per cent, with counts of `sentences`, `errors` and `skipped` ones.
    """
    settings = read_params(params) if params else COLLINS
    right, found = _read_items(gold, encoding), _read_items(test, encoding)
    counts = f"{gold} has {len(right)} items and {test} has {len(found)}"
    for items, other in (right, found), (found, right):
        while len(items) > len(other) and items[-1] is _BLANK:
            items.pop()
    if len(right) != len(found):  # then blank lines can only be spacing
        right, found = ([item for item in items if item is not _BLANK] for items in (right, found))
    if len(right) != len(found) or all(item is _BLANK for item in right):
        raise InputError(f"{counts}; both need one tree for each sentence")
    return score_trees(right, found, settings, gold_tags)


def _read_items(path: files.PathLike, encoding: str | None) -> list[Tree | None]:
    """A file's trees. With one item a line, a blank line gives _BLANK and a broken one None."""
    if files.path(path).is_dir():
        return list(read_trees(path, encoding))
    lines = list(read_lines(path, encoding))
    if any(
        a.startswith("*x*") or (a.count("(") > a.count(")") and b[:1].isspace() and b.strip() and a[0] == "(")
        for a, b in pairwise(lines)
    ):  # a banner, or a tree that goes on indented
        return list(parse_trees(lines, str(path)))
    items: list[Tree | None] = [None] * len(lines)
    for i, line in enumerate(lines):
        with suppress(InputError):
            items[i] = parse_tree(line) if line.strip() else _BLANK
    broken = items.count(None)
    if 2 * broken > len(items) - items.count(_BLANK):  # unindented trees that span lines, or no trees at all
        try:
            return list(parse_trees(lines, str(path)))
        except InputError:
            if not any(line.lstrip().startswith("(") for line in lines):
                raise
    return items


def _same(one: str, other: str, equal: Pairs) -> bool:
    return one == other or (one, other) in equal or (other, one) in equal


def _brackets(tree: Tree, tags: Sequence[str], params: Params) -> tuple[list[Tree], list[tuple[int, int, str]]]:
    """The leaves that survive deletion by `tags`, and each constituent's (start, end, label) over them."""
    leaves: list[Tree] = []
    spans = []
    remaining = iter(tags)

    def visit(node: Tree) -> None:
        start = len(leaves)
        if node.word and next(remaining) not in params.delete_labels:
            leaves.append(node)
        for child in node.children:
            visit(child)
        if node.children and len(leaves) > start:
            label = node.category
            if not any(_same(label, deleted, params.equal_labels) for deleted in params.delete_labels):
                spans.append((start, len(leaves), label))

    visit(tree)
    return leaves, spans


def _summary(rows: Sequence[SentenceScore]) -> dict[str, Any]:
    valid = [row for row in rows if row.status == "valid"]
    matched, gold, test, crossing, words, correct_tags = (
        sum(getattr(row, name) for row in valid)
        for name in ("matched", "gold", "test", "crossing", "words", "correct_tags")
    )
    count = max(len(valid), 1)
    return {
        "precision": 100 * matched / max(test, 1),
        "recall": 100 * matched / max(gold, 1),
        "f1": 200 * matched / max(gold + test, 1),
        "sentences": len(rows),
        "errors": sum(row.status == "error" for row in rows),
        "skipped": sum(row.status == "skipped" for row in rows),
        "complete_match": 100 * sum(row.matched == row.gold == row.test for row in valid) / count,
        "average_crossing": crossing / count,
        "no_crossing": 100 * sum(row.crossing == 0 for row in valid) / count,
        "two_or_less_crossing": 100 * sum(row.crossing <= 2 for row in valid) / count,
        "tagging_accuracy": 100 * correct_tags / max(words, 1),
    }
