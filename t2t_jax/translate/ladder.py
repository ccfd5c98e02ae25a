"""Translates sentences, checks each finished one against its source, and takes what fails down one ladder.

1. Repair it: fill a word's hole, correct a digit, and put each span where it belongs.
2. Translate it again more plainly: clause by clause, with stand-ins for what was lost, without the unknown token, or
   with a term forced.
3. Keep the source, and say so. A term that would cost the rest of a compound is left out, with a warning.
"""

import collections
import logging
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from t2t_jax.data.tags import target_languages
from t2t_jax.search.search import WILDCARD
from t2t_jax.text import layout
from t2t_jax.text.alignment import Attention, Stretch
from t2t_jax.text.checking import Faults, check, repaired
from t2t_jax.text.draft import Draft
from t2t_jax.text.forcing import Forcing, plan_forcing
from t2t_jax.text.glossary import Term
from t2t_jax.text.holes import without_holes
from t2t_jax.text.layout import Part
from t2t_jax.text.masking import Masked
from t2t_jax.text.placing import Placed, Snippet, place_spans
from t2t_jax.text.spans import OBJECT
from t2t_jax.translate.chunks import Model, attend, translate_segments
from t2t_jax.translate.segments import DetailedTranslation, Segment, Shortfall, all_shortfalls, join_hypotheses

log = logging.getLogger(__name__)
MAX_SEARCHES = 64  # for one sentence. Each search mends one fault, so only a sentence full of terms needs many.
_Contents = Mapping[tuple[int, int], Sequence[Snippet]]  # the argument of `place_spans`
_TAG_START = re.compile(r"<(?=([^\s\d]\w*))")


class Output(NamedTuple):
    """One finished translation of a sentence or a line."""

    hypothesis: DetailedTranslation  # for its scores and tokens
    snippets: Sequence[Snippet]
    shortfalls: Shortfall


class _Request(NamedTuple):
    """A sentence, and how the model is to be asked for it."""

    segment: Segment  # with the text that the model is shown
    masked: Masked
    rank: int = 0  # of the hypothesis that is wanted
    forcing: Forcing | None = None  # that of the latest term
    tried_terms: tuple[Term, ...] = ()  # No term is forced twice.
    settled: int = 0  # the number of characters of the translation up to the end of the latest forced term
    bans_unknown: bool = False
    searches: int = 1


class _Attempt(NamedTuple):
    """What the model has answered."""

    request: _Request
    hypothesis: DetailedTranslation
    shortfalls: Shortfall
    has_hole: bool


def translate_parts(model: Model, segments: Sequence[Segment], lines: Sequence[Sequence[Part]]) -> list[list[Output]]:
    """The outputs for each segment, best first. `lines` has the parts of each."""
    requests = []
    for segment, parts in zip(segments, lines, strict=True):
        for number, part in enumerate(part for part in parts if not part.is_copied):
            requests.append(_request(model, segment._replace(prefix=None) if number else segment, part))
    attempts = _search(model, requests)
    outputs = iter(_finish(model, [attempt for own in attempts for attempt in own]))
    sentences = iter([[next(outputs) for _ in own] for own in attempts])
    return [_joined(parts, [next(sentences) for part in parts if not part.is_copied]) for parts in lines]


def _request(model: Model, segment: Segment, part: Part) -> _Request:
    masked = model.masker(segment.tags).mask(part.text, part.spans, segment.prefix or "")
    return _Request(segment._replace(text=masked.shown, forced=()), masked)


def _joined(parts: Sequence[Part], sentences: Sequence[Sequence[Output]]) -> list[Output]:
    """The best output of each sentence together, then the second best, and so on."""
    was_cut = Shortfall.IN_PIECES if any(part.is_fragment for part in parts) else Shortfall.NONE
    joined = []
    for outputs in list(zip(*sentences, strict=False)) or [()]:
        snippets = layout.put_together(parts, [output.snippets for output in outputs])
        text = "".join(snippet.text for snippet in snippets)
        hypothesis = join_hypotheses([output.hypothesis for output in outputs], text, [])
        joined.append(Output(hypothesis, snippets, all_shortfalls([was_cut, *(each.shortfalls for each in outputs)])))
    return joined


def _search(model: Model, requests: Sequence[_Request]) -> list[list[_Attempt]]:
    """An attempt for each hypothesis of each request."""
    groups = collections.defaultdict(list)  # of the indices of the requests that take the same search
    for at, request in enumerate(requests):
        groups[request.bans_unknown, bool(request.forcing)].append(at)
    attempts = {}
    for (bans_unknown, forces_terms), own in groups.items():
        plan = model.plan.steered(
            banned_id=model.vocabulary.unk_id if bans_unknown else None, forces_terms=forces_terms
        )
        results = translate_segments(model._replace(plan=plan), [requests[at].segment for at in own])
        for at, result in zip(own, results, strict=True):
            attempts[at] = [
                _as_attempt(model, requests[at]._replace(rank=rank), hypothesis, result.shortfalls)
                for rank, hypothesis in enumerate(result.nbest)
            ]
    return [attempts[at] for at in range(len(requests))]


def _as_attempt(model: Model, request: _Request, hypothesis: DetailedTranslation, shortfalls: Shortfall) -> _Attempt:
    """Repairs the model's own text: no hole, no wrong digit, and no start of a tag that it was not shown."""
    masked, text = request.masked, hypothesis.text
    given = " ".join([masked.shown, masked.prefix, *(term.wanted for term in masked.terms)])
    filled: str | None = text
    if model.vocabulary.unk_id in hypothesis.ids:
        filled = without_holes(hypothesis.ids, given, model.vocabulary, _language(model, request.segment))
    if filled is not None and (model.plan.split == "sentences" or request.forcing):
        text, shortfalls = filled, shortfalls & ~Shortfall.LOST_CHARACTER
    if model.plan.split == "sentences":
        text = repaired(masked.shown, text)
        text = _TAG_START.sub(lambda start: "<" if f"<{start[1]}" in given else "‹", text.replace(OBJECT, "\ufffd"))
    has_hole = filled is None and model.plan.split == "sentences"
    return _Attempt(request, hypothesis._replace(text=text), shortfalls, has_hole)


def _language(model: Model, segment: Segment) -> str | None:
    return next(iter(target_languages(segment.tags)), model.plan.target_language)


def _finish(model: Model, attempts: Sequence[_Attempt]) -> list[Output]:
    """The output for each attempt. One that fails the check is translated again, or its source is kept."""
    if not attempts:
        return []
    outputs: list[Output] = []
    again: dict[int, _Request] = {}
    in_clauses: dict[int, list[Part]] = {}
    for at, (attempt, (draft, output)) in enumerate(zip(attempts, _write(model, attempts), strict=True)):
        request, masked = attempt.request, attempt.request.masked
        part, faults = Part(masked.sentence, is_copied=False, spans=masked.spans), _check(model, attempt, output)
        forcing = _next_forcing(request, draft)
        if not (any(faults) or attempt.has_hole or forcing):
            pass  # It has passed the check.
        elif request.searches >= MAX_SEARCHES or (attempt.has_hole and request.bans_unknown):
            output = _kept(attempt)
        elif faults.cuts and not request.forcing:
            in_clauses[at] = layout.cut(part, faults.cuts)
        elif faults.literals:
            spans = sorted([*masked.spans, *faults.literals], key=lambda span: span.start)
            plainer = _request(model, request.segment, part._replace(spans=spans))
            again[at] = plainer._replace(
                rank=request.rank, bans_unknown=request.bans_unknown, searches=request.searches
            )
        elif attempt.has_hole:
            again[at] = request._replace(bans_unknown=True)
        elif forcing:
            again[at] = _with_term(model, request, forcing)
        elif faults.is_unusable:
            output = _kept(attempt)
        outputs.append(output)

    chosen = _search_again(model, [attempts[at] for at in again], list(again.values()))
    for at, output in zip(again, _finish(model, chosen), strict=True):
        outputs[at] = output
    segments = [attempts[at].request.segment for at in in_clauses]
    for at, own in zip(in_clauses, translate_parts(model, segments, list(in_clauses.values())), strict=True):
        outputs[at] = own[min(attempts[at].request.rank, len(own) - 1)]
    return outputs


def _search_again(model: Model, earlier: Sequence[_Attempt], requests: Sequence[_Request]) -> list[_Attempt]:
    """The attempt for each request. If its term cannot be forced without harm, that is the earlier attempt."""
    if not requests:
        return []
    requests = [request._replace(searches=request.searches + 1) for request in requests]
    attempts, again = list(earlier), {}
    for at, (request, found) in enumerate(zip(requests, _search(model, requests), strict=True)):
        found, forcing = found[min(request.rank, len(found) - 1) :], request.forcing
        if not forcing:
            attempts[at] = found[0]._replace(request=request)
        elif forced := forcing.choose([attempt.hypothesis.text for attempt in found]):
            best = found[forced.rank]
            attempts[at] = best._replace(
                request=request._replace(settled=forced.term_end), hypothesis=best.hypothesis._replace(text=forced.text)
            )
        elif not forcing.is_compound:
            again[at] = _with_term(model, request, forcing._replace(forces_next_word=True))
        else:
            line, term = request.segment.line_number, forcing.term.wanted
            log.warning(f"line {line}: the term {term!r} is not used, since the rest of its compound would be lost")
            as_before = request._replace(segment=earlier[at].request.segment, forcing=earlier[at].request.forcing)
            attempts[at] = earlier[at]._replace(request=as_before)
    for at, attempt in zip(again, _search_again(model, [earlier[at] for at in again], [*again.values()]), strict=True):
        attempts[at] = attempt
    return attempts


def _check(model: Model, attempt: _Attempt, output: Output) -> Faults:
    """A line that is taken as it is written gets only its glossary's terms."""
    if model.plan.split != "sentences":
        return Faults([], [], is_unusable=False)
    return check(attempt.request.masked, output.snippets, len(attempt.hypothesis.ids), model.vocabulary)


def _kept(attempt: _Attempt) -> Output:
    source = Snippet(attempt.request.masked.sentence, 0, is_copied=True)
    return Output(attempt.hypothesis, [source], Shortfall.KEPT_SOURCE)


def _next_forcing(request: _Request, draft: Draft | None) -> Forcing | None:
    """That of the first term that the translation lacks."""
    if not draft:
        return None
    terms = [term for term in draft.missing_terms if term not in request.tried_terms]
    forcings = (plan_forcing(draft, term, request.settled) for term in terms)
    return min(filter(None, forcings), key=lambda forcing: len(forcing.before), default=None)


def _with_term(model: Model, request: _Request, forcing: Forcing) -> _Request:
    """Forces the translation up to a term, and the term. The model writes the rest anew."""
    text, article = forcing.prefix, forcing.article
    ends = [article.start, article.stop] if article else []
    *heads, (*forced, _) = model.vocabulary.encode([text[:end] for end in [*ends, len(text)]], "target")
    if heads and len(heads[1]) == len(heads[0]) + 1:  # The article is one token.
        forced[len(heads[0]) - 1] = WILDCARD
    segment = request.segment._replace(forced=forced)
    return request._replace(segment=segment, forcing=forcing, tried_terms=(*request.tried_terms, forcing.term))


def _write(model: Model, attempts: Sequence[_Attempt]) -> list[tuple[Draft | None, Output]]:
    """Each attempt with its spans in place. Plain text needs only pass 1; tags around part of a sentence need 2."""
    # 1. Place the spans without running the model again.
    drafts = [_draft(model, attempt, attention=None) for attempt in attempts]
    placed = [_place(attempt, draft, contents={}) for attempt, draft in zip(attempts, drafts, strict=True)]

    # 2. Where drafting or placing took a guess, get the model's attention and place them anew.
    if guessed := [at for at, draft in enumerate(drafts) if draft and draft.has_guessed]:
        sources = [attempts[at].request.segment for at in guessed]
        targets = [attempts[at].hypothesis.text for at in guessed]
        for at, attention in zip(guessed, attend(model, sources, targets), strict=True):
            drafts[at] = _draft(model, attempts[at], attention)
            placed[at] = _place(attempts[at], drafts[at], contents={})

    # 3. Where the model has left out the words of a pair of tags, translate those alone and put them in.
    written = []
    for attempt, draft, own, (contents, shortfalls) in zip(
        attempts, drafts, placed, _translate_omitted(model, attempts, placed), strict=True
    ):
        snippets = _place(attempt, draft, contents).snippets if contents else own.snippets
        written.append((draft, Output(attempt.hypothesis, snippets, attempt.shortfalls | shortfalls)))
    return written


def _place(attempt: _Attempt, draft: Draft | None, contents: _Contents) -> Placed:
    if draft:
        return place_spans(draft, contents)
    masked, text = attempt.request.masked, attempt.hypothesis.text
    return Placed([Snippet(masked.sentence, 0, is_copied=True) if text == masked.shown else Snippet(text, 0)], [])


def _translate_omitted(
    model: Model, attempts: Sequence[_Attempt], placed: Sequence[Placed]
) -> list[tuple[_Contents, Shortfall]]:
    """For each attempt: the translations of its omitted pairs' contents, and what the user is to be told of them."""
    phrases = {}
    for at, attempt in enumerate(attempts):
        for offsets in placed[at].omitted:
            part = layout.part_of(attempt.request.masked.sentence, attempt.request.masked.spans, *offsets)
            if not part.is_copied:
                phrases[at, offsets] = part
    segments = [attempts[at].request.segment._replace(prefix=None) for at, _ in phrases]
    found = translate_parts(model, segments, [[part] for part in phrases.values()])
    contents: list[dict[tuple[int, int], Sequence[Snippet]]] = [{} for _ in attempts]
    shortfalls = [Shortfall.NONE] * len(attempts)
    for ((at, offsets), part), (best, *_) in zip(phrases.items(), found, strict=True):
        contents[at][offsets] = layout.as_phrase(part, best.snippets)
        shortfalls[at] |= best.shortfalls if contents[at][offsets] else Shortfall.KEPT_SOURCE
    return list(zip(contents, shortfalls, strict=True))


def _draft(model: Model, attempt: _Attempt, attention: Attention | None) -> Draft | None:
    """None if the model's text needs no more work: it is empty, a copy, or that of a sentence shown as written."""
    masked, hypothesis = attempt.request.masked, attempt.hypothesis
    is_copy = hypothesis.text == masked.shown and not masked.prefix
    is_plain = masked.shown == masked.sentence and not (masked.spans or hypothesis.tokens)
    if not hypothesis.text or ((is_copy or is_plain) and not masked.terms):
        return None
    translation = Stretch(masked.shown, hypothesis.text, hypothesis.alignment)
    return Draft(masked, translation, _language(model, attempt.request.segment), attention)
