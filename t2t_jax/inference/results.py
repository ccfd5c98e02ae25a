"""What a search gives for a piece of text, and how the results for several pieces become one."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from t2t_jax.data.vocab import Vocabulary
from t2t_jax.decoding.search import Hypotheses
from t2t_jax.errors import InputError
from t2t_jax.text.scripts import join_pieces

log = logging.getLogger(__name__)
MAX_LINES_NAMED = 20  # in one warning


class Translation(NamedTuple):
    """One hypothesis. For a line that was translated in pieces, these are the pieces' joined or summed."""

    text: str
    score: float  # what the search ranks by: log_prob over the length penalty
    log_prob: float
    ids: list[int]


class Result(NamedTuple):
    """The translations of one piece of text."""

    nbest: list[Translation]
    is_cut_off: bool = False  # whether the first of them reached the length limit before its end


def read_result(found: Hypotheses, vocabulary: Vocabulary, line_number: int) -> Result:
    """One row of a search's output, as text."""
    nbest = []
    for padded_ids, length, log_prob, score in zip(*found, strict=True):
        if score > -np.inf:
            ids = padded_ids[:length].tolist()
            text = vocabulary.decode(ids)
            if vocabulary.eos_id not in ids:  # The limit may fall between the bytes of one character.
                text = text.rstrip("\N{REPLACEMENT CHARACTER} ")
            nbest.append(Translation(text, float(score), float(log_prob), ids))
    if not nbest:
        raise InputError(f"line {line_number}: the model gives no finite score; its weights are broken")
    return Result(nbest, is_cut_off=vocabulary.eos_id not in nbest[0].ids)


def join_results(pieces: Sequence[Result], join_texts: Callable[[list[str]], str] = join_pieces) -> Result:
    """The result for a whole, from those of its pieces: the best of each together, then the second best, and so on."""
    if not pieces:
        return Result([Translation(join_texts([]), 0.0, 0.0, [])])
    nbest = [
        Translation(
            text=join_texts([part.text for part in parts]),
            score=sum(part.score for part in parts),
            log_prob=sum(part.log_prob for part in parts),
            ids=[token for part in parts for token in part.ids],
        )
        for parts in zip(*(piece.nbest for piece in pieces), strict=False)
    ]
    return Result(nbest, is_cut_off=any(piece.is_cut_off for piece in pieces))


def warn_of_cut_off_lines(lines: Sequence[Result], first_line: int, max_extra_length: int) -> None:
    """One warning for all the lines whose output reached its limit."""
    numbers = [number for number, line in enumerate(lines, first_line) if line.is_cut_off]
    if not numbers:
        return
    named = ", ".join(f"line {number}" for number in numbers[:MAX_LINES_NAMED])
    if len(numbers) > MAX_LINES_NAMED:
        named += f" and {len(numbers) - MAX_LINES_NAMED:,} more"
    log.warning(
        f"{named}: the output is cut off at its limit, the source's length plus {max_extra_length} tokens; "
        "--max-extra-length (the setting decode.max_extra_length) raises it"
    )
