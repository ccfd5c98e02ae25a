"""Translates segments: cuts them into chunks that fit the model, searches for each, and joins what is found."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from t2t_jax.base.clean import clean
from t2t_jax.base.errors import InputError
from t2t_jax.data.vocab import SPACE, Vocabulary
from t2t_jax.decode import batching, scoring
from t2t_jax.decode.batching import Request
from t2t_jax.decode.network import Network
from t2t_jax.search.search import WILDCARD, Hypotheses
from t2t_jax.text.alignment import Attention, Stretch, join_links, link_words, token_places
from t2t_jax.text.masking import Masker
from t2t_jax.text.sentences import join_chunks, split_line
from t2t_jax.translate.mbr import by_agreement
from t2t_jax.translate.plan import SearchPlan
from t2t_jax.translate.segments import DetailedTranslation, Result, Segment, Shortfall, all_shortfalls, join_hypotheses

MAX_PREFIX_TOKENS = 4096
LOOP_TOKENS = 16  # Output is taken to be in a loop if this many at its end have come before.
_BROKEN_CHARACTER = re.compile(" ?\ufffd{1,3}$")  # each of its bytes is decoded as a replacement character


class Model(NamedTuple):
    """A model, and how it is to be used."""

    network: Network  # in the search's precision
    scorer: Network  # in full precision
    vocabulary: Vocabulary
    plan: SearchPlan

    def fits(self, tags: Sequence[str], text: str) -> bool:
        """Whether it can take this text whole, after these tags."""
        [ids] = self.vocabulary.encode([" ".join([*tags, text])])
        return len(ids) <= self.plan.max_source_tokens

    def masker(self, tags: Sequence[str]) -> Masker:
        return Masker(self.plan.speller, self.plan.glossary, self.plan.reads_terms, functools.partial(self.fits, tags))


class Chunk(NamedTuple):
    """A segment, or a part of one that is too long."""

    segment: int  # its index among the segments
    text: str  # without the tags
    ids: list[int]  # which start with those of the tags, and of the model's own prefix
    tags: Sequence[str]
    is_truncated: bool = False


def translate_segments(model: Model, segments: Sequence[Segment]) -> list[Result]:
    """The result for each segment, which the model sees as it is written."""
    network, scorer, vocabulary, plan = model
    chunks = _cut(model, segments)
    requests = _as_requests(segments, chunks, plan.seed, vocabulary)
    # Each output is turned into text while the devices go on with the others.
    as_text = {
        index: _as_text(found, chunks[index], requests[index].line_number, vocabulary, plan)
        for index, found in _search(network, vocabulary, plan, requests)
    }
    results = [as_text[index] for index in range(len(chunks))]
    if plan.details:
        results = _with_details(scorer, vocabulary, chunks, results)
    return _join(segments, chunks, results)


def _cut(model: Model, segments: Sequence[Segment]) -> list[Chunk]:
    """One chunk for a segment that fits the model, several for a longer one, and none for a blank one."""
    vocabulary, plan = model.vocabulary, model.plan
    chunks = []
    encoded_segments = vocabulary.encode([segment.tagged() for segment in segments])
    for index, (segment, ids) in enumerate(zip(segments, encoded_segments, strict=True)):
        text = clean(segment.text)
        if len(ids) > plan.max_source_tokens and plan.when_too_long == "refuse":
            cause = (
                f"line {segment.line_number} has {len(ids):,} tokens, but the model reads {plan.max_source_tokens:,}"
            )
            raise InputError(cause, "shorten it, or give `truncate` to read only its start")
        if len(ids) > plan.max_source_tokens and plan.when_too_long == "truncate":
            chunks.append(
                Chunk(index, text, [*ids[: plan.max_source_tokens - 1], ids[-1]], segment.tags, is_truncated=True)
            )
        elif len(ids) > plan.max_source_tokens:
            parts = split_line(text, functools.partial(model.fits, segment.tags), plan.source_language)
            encoded = vocabulary.encode([segment._replace(text=part).tagged() for part in parts])
            chunks += [
                Chunk(index, part, part_ids, segment.tags) for part, part_ids in zip(parts, encoded, strict=True)
            ]
        elif text or segment.tags:
            chunks.append(Chunk(index, text, ids, segment.tags))
    return chunks


def _as_requests(
    segments: Sequence[Segment], chunks: Sequence[Chunk], seed: int, vocabulary: Vocabulary
) -> list[Request]:
    """What the search needs of each chunk. A segment's prefix goes to its first chunk."""
    requests, chunks_so_far, previous = [], collections.Counter[int](), None
    for chunk in chunks:
        segment = segments[chunk.segment]
        line, prefix = segment.line_number, _prefix(segment, vocabulary) if chunk.segment != previous else None
        previous = chunk.segment
        if vocabulary.forced_length:
            [lead] = vocabulary.encode_targets([""], [segment.tagged()])
            prefix = [*lead[: vocabulary.forced_length], *(prefix or [])]
        requests.append(Request(chunk.ids, prefix, len(chunk.text.split()), seed, line, chunks_so_far[line]))
        chunks_so_far[line] += 1
    return requests


def _prefix(segment: Segment, vocabulary: Vocabulary) -> list[int] | None:
    """The ids that its translation must start with, after those that lead every target."""
    if segment.forced:
        return list(segment.forced[vocabulary.forced_length :])
    if segment.prefix is None:
        return None
    prefix = vocabulary.encode([segment.prefix], "target")[0][vocabulary.forced_length : -1]
    if len(prefix) > MAX_PREFIX_TOKENS:
        cause = f"the prefix of line {segment.line_number} has {len(prefix):,} tokens"
        raise InputError(cause, f"the limit is {MAX_PREFIX_TOKENS:,}")
    if prefix and vocabulary.unit == "piece" and segment.prefix.rstrip("\r\n")[-1].isspace():
        prefix.append(WILDCARD)  # Its last word has ended, so another must start.
    return prefix


def _search(
    network: Network, vocabulary: Vocabulary, plan: SearchPlan, requests: Sequence[Request]
) -> Iterator[tuple[int, Hypotheses]]:
    """Each request's index and hypotheses, in any order.

    Where the length limit has cut sound output short, such as a script in bytes, it is searched with a higher one.
    """
    search, eos_id = plan.search, vocabulary.eos_id
    if any(request.prefix and WILDCARD in request.prefix for request in requests):
        word_starts = [token for token, piece in enumerate(vocabulary.pieces) if piece.startswith(SPACE)]
        may_end = not any(WILDCARD in request.prefix[:-1] for request in requests if request.prefix)
        search = dataclasses.replace(search, wildcard_ids=(*[eos_id] * may_end, *word_starts))
    cut_short: list[tuple[int, Hypotheses]] = []
    for index, found in batching.search_ids(network, search, requests):
        if plan.more_room and _needs_room(_first(found), eos_id):
            cut_short.append((index, found))
        else:
            yield index, found
    if cut_short:
        decode = search.decode.model_copy(update={"max_extra_length": plan.more_room})
        again = [requests[index] for index, _ in cut_short]
        for number, longer in batching.search_ids(network, dataclasses.replace(search, decode=decode), again):
            index, found = cut_short[number]
            yield index, longer if eos_id in _first(longer) else found


def _first(found: Hypotheses) -> list[int]:
    return found.ids[0, : found.lengths[0]].tolist()


def _needs_room(ids: list[int], eos_id: int) -> bool:
    """Whether this output was cut off, and is not in a loop."""
    if not ids or ids[-1] == eos_id:
        return False
    end = ids[-LOOP_TOKENS:]
    return all(ids[start : start + LOOP_TOKENS] != end for start in range(len(ids) - LOOP_TOKENS))


def _as_text(found: Hypotheses, chunk: Chunk, line_number: int, vocabulary: Vocabulary, plan: SearchPlan) -> Result:
    """One row of a search's output, as text."""
    nbest = []
    for padded_ids, length, log_prob, score in zip(*found, strict=True):
        if score > -np.inf:
            ids = padded_ids[:length].tolist()
            text = vocabulary.decode(ids, chunk.text)
            if vocabulary.eos_id not in ids:  # The limit may fall between the bytes of one character.
                text = _BROKEN_CHARACTER.sub("", text)
            nbest.append(DetailedTranslation(text, float(score), float(log_prob), ids, [], [], []))
    if not nbest:
        raise InputError(f"line {line_number}: the model gives no finite score; its weights are broken")
    if plan.kept_by_mbr:
        nbest = by_agreement(nbest, are_samples=bool(plan.search.sampling))[: plan.kept_by_mbr]
    shortfalls = Shortfall.TRUNCATED if chunk.is_truncated else Shortfall.NONE
    if vocabulary.eos_id not in nbest[0].ids:
        shortfalls |= Shortfall.CUT_OFF
    if vocabulary.unk_id in nbest[0].ids and nbest[0].text == vocabulary.decode(nbest[0].ids):
        shortfalls |= Shortfall.LOST_CHARACTER
    return Result(nbest, shortfalls)


def _with_details(
    network: Network, vocabulary: Vocabulary, chunks: Sequence[Chunk], results: Sequence[Result]
) -> list[Result]:
    """Fills in each token's log-probability and the word alignment, from one more pass over every hypothesis."""
    sources = [chunk.ids for chunk, result in zip(chunks, results, strict=True) for _ in result.nbest]
    targets = [hypothesis.ids for result in results for hypothesis in result.nbest]
    passes = iter(scoring.details(network, sources, targets))

    def detailed(chunk: Chunk, hypothesis: DetailedTranslation) -> DetailedTranslation:
        found, length = next(passes), len(hypothesis.ids)
        words = _own_tokens(chunk.ids, chunk.tags, vocabulary)
        target_ids = [token for token in hypothesis.ids[vocabulary.forced_length :] if token != vocabulary.eos_id]
        attention = found.attention[vocabulary.forced_length :][: len(target_ids), words]
        links = link_words(attention, chunk.ids[words], target_ids, vocabulary, chunk.text)
        return hypothesis._replace(
            tokens=[vocabulary.pieces[token] for token in hypothesis.ids],
            token_log_probs=found.log_probs[:length].tolist(),
            alignment=links[: len(hypothesis.text.split())],  # A broken last character is not in the text.
        )

    return [
        result._replace(nbest=[detailed(chunk, hypothesis) for hypothesis in result.nbest])
        for chunk, result in zip(chunks, results, strict=True)
    ]


def _join(segments: Sequence[Segment], chunks: Sequence[Chunk], results: Sequence[Result]) -> list[Result]:
    """From a result for each chunk to one for each segment."""
    sources: list[list[str]] = [[] for _ in segments]
    found: list[list[Result]] = [[] for _ in segments]
    for chunk, result in zip(chunks, results, strict=True):
        sources[chunk.segment].append(chunk.text)
        found[chunk.segment].append(result)
    return list(map(_join_one, segments, sources, found))


def _join_one(segment: Segment, sources: Sequence[str], results: Sequence[Result]) -> Result:
    """The best hypothesis of each chunk together, then the second best, and so on."""
    if len(results) == 1:
        return results[0]
    if not results:  # It is blank.
        return Result([join_hypotheses((), "", [])])
    nbest = []
    for hypotheses in zip(*(result.nbest for result in results), strict=False):
        stretches = [Stretch(text, each.text, each.alignment) for text, each in zip(sources, hypotheses, strict=True)]
        text = join_chunks([each.text for each in hypotheses])
        nbest.append(join_hypotheses(hypotheses, text, join_links(stretches, clean(segment.text), text)))
    return Result(nbest, all_shortfalls(result.shortfalls for result in results) | Shortfall.IN_PIECES)


def attend(model: Model, sources: Sequence[Segment], targets: Sequence[str]) -> list[Attention]:
    """The attention between each source, which must fit the model, and its translation."""
    vocabulary = model.vocabulary
    source_ids = vocabulary.encode([source.tagged() for source in sources])
    target_ids, lead = vocabulary.encode_targets(targets, [each.tagged() for each in sources]), vocabulary.forced_length
    try:
        passes = scoring.attention(model.scorer, source_ids, target_ids)
    except InputError:  # A custom model need not record its attention.
        return [Attention.in_order(source.text, target) for source, target in zip(sources, targets, strict=True)]
    found = []
    for source, ids, target, (*written, _), weights in zip(
        sources, source_ids, targets, target_ids, passes, strict=True
    ):
        own = _own_tokens(ids, source.tags, vocabulary)
        places = token_places(ids[own], source.text, vocabulary), token_places(written[lead:], target, vocabulary)
        found.append(Attention(weights[lead : len(written), own].astype(np.float32), *places))
    return found


def _own_tokens(ids: Sequence[int], tags: Sequence[str], vocabulary: Vocabulary) -> slice:
    """Where a source's text is among its ids: after the tags and the model's prefix, and before the end token."""
    [without_text] = vocabulary.encode([" ".join(tags)])
    return slice(len(without_text) - 1, len(ids) - 1)
