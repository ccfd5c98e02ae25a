"""Reads and cleans the text, makes the vocabulary, and tokenises once to disk."""

import concurrent.futures
import itertools
import logging
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t2t_jax import files
from t2t_jax.config import Config, DataConfig
from t2t_jax.data import sources, store
from t2t_jax.data.prepared import write_examples
from t2t_jax.data.shuffle import shuffled
from t2t_jax.data.sources import Example, Part
from t2t_jax.data.summary import Summary, Tokenized
from t2t_jax.data.vocab import Side, Vocabulary
from t2t_jax.errors import InputError
from t2t_jax.progress import progress_bar
from t2t_jax.task import Task
from t2t_jax.text.clean import clean
from t2t_jax.text.pairs import OnSkip

log = logging.getLogger(__name__)
CHUNK = 20_000


class SpooledPair(NamedTuple):
    """A clean training pair, as a line of the spool holds it."""

    place: str  # such as "train.en:17"
    source: str
    target: str
    reference: str  # empty if it is the target


class Chunk(NamedTuple):
    """Pairs that were tokenised together."""

    places: Sequence[str]
    source: Tokenized
    target: Tokenized


def build_corpus(
    config: Config, task: Task, out: Path, data_dir: Path, vocabulary: Vocabulary | None
) -> dict[str, Any]:
    """Writes a prepared corpus into `out`, and returns its manifest's hashes and reports."""
    parts = sources.readers(config.data, task, data_dir)
    summaries = {split: Summary() for split in parts}
    examples = {split: _read_whole(parts[split], summaries[split]) for split in ("valid", "test")}
    spool = out / "spool"
    count = _write_spool(parts["train"], spool, summaries["train"])
    if count == 0:
        raise InputError(f"{parts['train'][0].name}: has no pair with text on both sides")

    held_out: set[int] = set()
    if not examples["valid"]:
        held_out = set(shuffled(count, "holdout", stop=min(config.data.holdout, count // 10)).tolist())
        examples["valid"] = [_as_example(pair) for pair in _read_spool(spool, only=held_out)]
    if vocabulary is None:
        sample_pairs = math.ceil(config.vocab.sample_sentences / 2)
        sample = set(shuffled(count, "vocabulary", stop=sample_pairs).tolist())
        vocabulary = _learn_vocabulary(config, task, _read_spool(spool, only=(sample - held_out) or sample))

    unseen = {clean(example.source) for split in examples.values() for example in split}  # in training, so far
    with progress_bar("tokenising", count - len(held_out)) as update:

        def kept_ids() -> Iterator[tuple[store.Sentences, store.Sentences]]:
            done = 0
            for chunk in _encode(_read_spool(spool, skip=held_out), vocabulary):
                unseen.difference_update(chunk.source.texts)
                kept = _filter(chunk, config.data, summaries["train"])
                _count(kept, vocabulary, summaries["train"])
                yield kept.source.ids, kept.target.ids
                done += len(chunk.places)
                update(done)

        store.write_store(out, len(vocabulary), kept_ids())
    if summaries["train"].pairs == 0:
        raise InputError("every training pair is beyond data.max_length or data.max_ratio; raise them")

    for split, pairs in examples.items():
        write_examples(out / f"{split}.json", pairs)
        _summarize(pairs, vocabulary, unseen, summaries[split])
    for name, content in vocabulary.files.items():
        files.write(out / name, content)
    digests = {name: files.sha256(out / name) for name in (*store.FILES, "valid.json", "test.json")}
    reports = {split: summary.report() for split, summary in summaries.items()}
    return {"vocabulary": vocabulary.digests, "files": digests, **reports}


def _report_skips(summary: Summary, prefix: str) -> OnSkip:
    return lambda reason, line: summary.drop(reason, f"{prefix}{line}")


def _read_whole(parts: list[Part], summary: Summary) -> list[Example]:
    return [example for part in parts for example in part.read(_report_skips(summary, "line "))]


def _write_spool(parts: list[Part], spool: Path, summary: Summary) -> int:
    """Writes the clean training pairs to one plain file, so that a pipe or a slow format is read once."""
    count = 0
    with spool.open("w", encoding="utf-8", newline="\n") as out, progress_bar("reading", None) as update:
        for part in parts:
            name = Path(part.name).name
            if not name.isprintable():  # A tab or a line break would break the spool's rows.
                name = ascii(name)[1:-1]
            for example in part.read(_report_skips(summary, f"{name}:")):
                source, target = clean(example.source), clean(example.target)
                place = f"{name}:{example.line}"
                if not (source and target):
                    summary.drop("empty", place)
                    continue
                if source == target:
                    summary.note("identical", place)
                summary.add_to_fingerprint(source, target)
                reference = "" if example.reference == example.target else example.reference
                out.write(f"{place}\t{source}\t{target}\t{reference}\n")
                count += 1
                if count % CHUNK == 0:
                    update(count)
    return count


def _read_spool(spool: Path, only: Container[int] | None = None, skip: Container[int] = ()) -> Iterator[SpooledPair]:
    """The pairs in order, chosen by their numbers from 0."""
    with spool.open(encoding="utf-8", newline="\n") as lines:
        for number, line in enumerate(lines):
            if (only is None or number in only) and number not in skip:
                yield SpooledPair(*line.removesuffix("\n").split("\t"))


def _as_example(pair: SpooledPair) -> Example:
    _, _, line = pair.place.rpartition(":")
    return Example(pair.source, pair.target, pair.reference or pair.target, int(line))


def _learn_vocabulary(config: Config, task: Task, pairs: Iterable[SpooledPair]) -> Vocabulary:
    log.info("learning the vocabulary")
    source_texts, target_texts = [], []
    for pair in pairs:
        source_texts.append(pair.source)
        target_texts.append(pair.target)
    return task.learn_vocabulary(source_texts, target_texts, config.vocab)


def _tokenize(texts: Sequence[str], vocabulary: Vocabulary, side: Side) -> Tokenized:
    return Tokenized(texts, vocabulary.encode(texts, side))


def _encode(pairs: Iterator[SpooledPair], vocabulary: Vocabulary) -> Iterator[Chunk]:
    """SentencePiece spreads each side of a chunk over all cores, while Python cleans the other."""
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        while chunk := list(itertools.islice(pairs, CHUNK)):
            source = pool.submit(_tokenize, [pair.source for pair in chunk], vocabulary, "source")
            target = pool.submit(_tokenize, [pair.target for pair in chunk], vocabulary, "target")
            yield Chunk([pair.place for pair in chunk], source.result(), target.result())


def _filter(chunk: Chunk, config: DataConfig, summary: Summary) -> Chunk:
    """The pairs within the limits on length and on the ratio of lengths."""
    source_lengths, target_lengths = chunk.source.lengths(), chunk.target.lengths()
    source_limit, target_limit = config.row_lengths
    too_long = (source_lengths > source_limit) | (target_lengths > target_limit)
    longer, shorter = np.maximum(source_lengths, target_lengths), np.minimum(source_lengths, target_lengths)
    dropped = too_long | (longer > (config.max_ratio or np.inf) * shorter)
    for index in np.flatnonzero(dropped).tolist():
        summary.drop("too_long" if too_long[index] else "length_ratio", chunk.places[index])
    kept = np.flatnonzero(~dropped).tolist()
    return Chunk([chunk.places[index] for index in kept], chunk.source.select(kept), chunk.target.select(kept))


def _count(chunk: Chunk, vocabulary: Vocabulary, summary: Summary) -> None:
    """Adds pairs that are kept to the report, with any characters of theirs that the vocabulary lacks."""
    summary.keep(chunk.places, chunk.source, chunk.target)
    sides: dict[Side, Tokenized] = {"source": chunk.source, "target": chunk.target}
    for side, tokenized in sides.items():
        for place, text, ids in zip(chunk.places, tokenized.texts, tokenized.ids, strict=True):
            if vocabulary.unk_id in ids and (characters := vocabulary.unknown_characters(text, side)):
                summary.note_unknown(characters, place)


def _summarize(examples: list[Example], vocabulary: Vocabulary, unseen: set[str], summary: Summary) -> None:
    """Validation and test pairs are all kept, as written."""
    chunk = Chunk(
        places=[f"line {example.line}" for example in examples],
        source=_tokenize([clean(example.source) for example in examples], vocabulary, "source"),
        target=_tokenize([clean(example.target) for example in examples], vocabulary, "target"),
    )
    for place, source, target in zip(chunk.places, chunk.source.texts, chunk.target.texts, strict=True):
        summary.add_to_fingerprint(source, target)
        if source and source not in unseen:
            summary.note("in_training", place)
        if source and source == target:
            summary.note("identical", place)
        if bool(source) != bool(target):
            summary.note("one_sided", place)
    _count(chunk, vocabulary, summary)
