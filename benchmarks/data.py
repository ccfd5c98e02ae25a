"""Times the data pipeline on generated pairs of WMT's length, with the paper's vocabulary size (Linux only)."""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet

from t2t_jax import batches, load_config
from t2t_jax.data.packing import WINDOW
from t2t_jax.data.prepared import Prepared

# The commonest words are real ones, so that the language identifier takes the text for what it stands in for.
COMMON_WORDS = {
    "en": "the of and to in that is for it with was this are have not which be by we from they would their been there",
    "de": "die der und in zu den das nicht von sie ist des sich mit dem dass ein auf eine auch werden für wir über",
}
VOWELS = {"en": "aeiouy", "de": "aeiouäü"}
LEXICON_SIZE = 400_000
SHARD_PAIRS = 1_500_000  # about as in Hugging Face's wmt/wmt14
EVALUATED_PAIRS = 3000
PLAIN = 'extends = "base_ende"\n[data]\ntrain = [["large.en", "large.de"], ["small.en", "small.de"]]\n'
PARQUET = """
extends = "base_ende"
[data]
train = [["train-*.parquet"]]
valid = ["validation-00000-of-00001.parquet"]
test = ["test-00000-of-00001.parquet"]
"""
EVERYTHING = """
extends = "base_ende"
[data]
drop_repeats = true
drop_copies = true
drop_leaks = true
drop_wrong_language = true
corpora = [
    {files = ["large.en", "large.de"], weight = 3, tag = "web"},
    {files = ["small.de", "small.en"], weight = 1, langs = "de-en"},
]
"""


def make_lexicon(language: str, rng: np.random.Generator) -> np.ndarray:
    """Words in falling order of frequency, the common ones short."""
    syllables = [a + b + c for a in "bdfghklmnprstw" for b in VOWELS[language] for c in ("", "", "n", "r", "s")]
    draws = rng.integers(len(syllables), size=(LEXICON_SIZE, 4)).tolist()
    sizes = (1 + np.digitize(np.arange(LEXICON_SIZE), [100, 5000, 100_000])).tolist()
    words = ["".join(syllables[i] for i in draw[:size]) for draw, size in zip(draws, sizes, strict=True)]
    return np.array([*COMMON_WORDS[language].split(), *words][:LEXICON_SIZE], object)


class Sentences:
    """Pairs with about 25 words a sentence, drawn by Zipf's law."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._lexicons = {language: make_lexicon(language, self._rng) for language in COMMON_WORDS}
        self._shares = np.cumsum(np.arange(1, LEXICON_SIZE + 1) ** -1.1)

    def blocks(self, pairs: int) -> Iterator[dict[str, list[str]]]:
        for start in range(0, pairs, 50_000):
            lengths = self._rng.gamma(3, 8.3, min(50_000, pairs - start))
            yield {language: self._side(lexicon, lengths) for language, lexicon in self._lexicons.items()}

    def _side(self, lexicon: np.ndarray, lengths: np.ndarray) -> list[str]:
        rng, shares = self._rng, self._shares
        ends = np.maximum(1, np.rint(lengths * rng.normal(1, 0.12, len(lengths)))).astype(int).cumsum().tolist()
        words = lexicon[shares.searchsorted(rng.random(ends[-1]) * shares[-1])].tolist()
        return [" ".join(words[a:b]) + "." for a, b in itertools.pairwise([0, *ends])]


def write_text(folder: Path, pairs: int) -> None:
    """A large corpus and a small one."""
    sentences = Sentences()
    for name, count in (("large", pairs - pairs // 10), ("small", pairs // 10)):
        for block in sentences.blocks(count):
            for language, side in block.items():
                with (folder / f"{name}.{language}").open("a", encoding="utf-8") as file:
                    file.writelines(f"{sentence}\n" for sentence in side)


def write_parquet(folder: Path, pairs: int) -> None:
    """Shards as Hugging Face has them: one column, `translation`, with a field for each language."""
    sentences = Sentences()
    translation = pyarrow.struct([("de", pyarrow.string()), ("en", pyarrow.string())])
    for split, count in (("train", pairs), ("validation", EVALUATED_PAIRS), ("test", EVALUATED_PAIRS)):
        starts = range(0, count, SHARD_PAIRS)
        for number, start in enumerate(starts):
            file = folder / f"{split}-{number:05}-of-{len(starts):05}.parquet"
            with pyarrow.parquet.ParquetWriter(file, pyarrow.schema({"translation": translation})) as writer:
                for block in sentences.blocks(min(SHARD_PAIRS, count - start)):
                    column = pyarrow.StructArray.from_arrays([block["de"], block["en"]], fields=list(translation))
                    writer.write_table(pyarrow.table({"translation": column}), row_group_size=1000)


def memory_mb(pid: int | str, field: str) -> int:
    """RssAnon is the resident memory that no file backs, and VmHWM the peak of all resident memory."""
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) // 1024 if found else 0


def time_prepare(folder: Path) -> dict[str, float]:
    """The vocabulary is learnt from a sample of fixed size, so its time is given apart."""
    command = [sys.executable, "-m", "t2t_jax", "prepare", "config.toml", "--workdir", "run"]
    start, logged_at = time.perf_counter(), {}
    process = subprocess.Popen(command, cwd=folder, stdout=sys.stderr, stderr=subprocess.PIPE, text=True)

    def follow_log() -> None:
        for line in process.stderr or ():
            logged_at[line.strip()] = time.perf_counter()
            sys.stderr.write(line)

    follower = threading.Thread(target=follow_log)
    follower.start()
    private = resident = 0
    while process.poll() is None:
        private = max(private, memory_mb(process.pid, "RssAnon"))
        resident = max(resident, memory_mb(process.pid, "VmHWM"))
        time.sleep(0.1)
    follower.join()
    if process.returncode:
        sys.exit(process.returncode)
    return {
        "prepare_seconds": time.perf_counter() - start,
        "vocabulary_seconds": logged_at["tokenising"] - logged_at["learning the vocabulary"],
        "prepare_peak_private_mb": private,
        "prepare_peak_resident_mb": resident,
    }


def time_batches(folder: Path, augment: str) -> dict[str, float]:
    """By the CPU time of one core, from a cursor in the middle of a late epoch."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    pairs = Prepared(folder / "run" / "data").report["train"]["pairs"]
    config = load_config(folder / "config.toml", [f"train.augment={augment}"])
    start = time.process_time()
    stream = batches(folder / "run", config=config, position=(17, pairs // WINDOW // 2, 99))
    next(stream)
    first, start = time.process_time() - start, time.process_time()
    tokens = sum(np.count_nonzero(batch.target.segments) for batch in itertools.islice(stream, 500))
    speed = tokens / (time.process_time() - start)
    return {
        "pairs_kept": pairs,
        "first_batch_seconds": first,
        "target_tokens_per_second": speed,
        "batching_private_mb": memory_mb("self", "RssAnon"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--everything", action="store_true", help="with weights, tags, two directions and all cleaning")
    mode.add_argument("--parquet", action="store_true", help="from Parquet shards, given as a pattern")
    parser.add_argument("--augment", nargs="+", default=["none"], help="values of train.augment, each timed apart")
    parser.add_argument("--batches-of", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.batches_of:
        return print(json.dumps(time_batches(args.batches_of, *args.augment)))
    write, config = (write_parquet, PARQUET) if args.parquet else (write_text, EVERYTHING if args.everything else PLAIN)
    for pairs in args.pairs:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch), pairs)
            (Path(scratch) / "config.toml").write_text(config)
            prepared = time_prepare(Path(scratch))
            for augment in args.augment:
                command = [sys.executable, __file__, "--batches-of", scratch, "--augment", augment]
                figures = prepared | json.loads(subprocess.check_output(command))
                rounded = {key: round(value, 2) for key, value in figures.items()}
                print(json.dumps({"pairs": pairs, "augment": augment} | rounded), flush=True)


if __name__ == "__main__":
    main()
