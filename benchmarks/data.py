"""Times the data pipeline on generated pairs of WMT's length, with the paper's vocabulary size (Linux only)."""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from t2t_jax import batches
from t2t_jax.data.packing import WINDOW
from t2t_jax.data.prepared import Prepared

# The commonest words are real ones, so that the language identifier takes the text for what it stands in for.
COMMON_WORDS = {
    "en": "the of and to in that is for it with was this are have not which be by we from they would their been there",
    "de": "die der und in zu den das nicht von sie ist des sich mit dem dass ein auf eine auch werden für wir über",
}
VOWELS = {"en": "aeiouy", "de": "aeiouäü"}
LEXICON_SIZE = 400_000
PLAIN = 'extends = "base_ende"\n[data]\ntrain = [["large.en", "large.de"], ["small.en", "small.de"]]\n'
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


def generate(folder: Path, pairs: int) -> None:
    """A large corpus and a small one, with about 25 words a sentence, drawn by Zipf's law."""
    rng = np.random.default_rng(0)
    lexicons = {language: make_lexicon(language, rng) for language in COMMON_WORDS}
    shares = np.cumsum(np.arange(1, LEXICON_SIZE + 1) ** -1.1)
    for name, count in (("large", pairs - pairs // 10), ("small", pairs // 10)):
        for start in range(0, count, 50_000):
            lengths = rng.gamma(3, 8.3, min(50_000, count - start))
            for language, lexicon in lexicons.items():
                ends = np.maximum(1, np.rint(lengths * rng.normal(1, 0.12, len(lengths)))).astype(int).cumsum().tolist()
                text = lexicon[shares.searchsorted(rng.random(ends[-1]) * shares[-1])].tolist()
                with (folder / f"{name}.{language}").open("a", encoding="utf-8") as file:
                    file.writelines(" ".join(text[a:b]) + ".\n" for a, b in itertools.pairwise([0, *ends]))


def private_mb(pid: int | str) -> int:
    """Resident memory that no file backs."""
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) // 1024 if found else 0


def time_prepare(folder: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "t2t_jax", "prepare", "config.toml", "--workdir", "run"]
    start, peak, process = time.perf_counter(), 0, subprocess.Popen(command, cwd=folder, stdout=sys.stderr)
    while process.poll() is None:
        peak = max(peak, private_mb(process.pid))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return {"prepare_seconds": time.perf_counter() - start, "prepare_peak_private_mb": peak}


def time_batches(folder: Path) -> dict[str, float]:
    """On one core, from a cursor in the middle of a late epoch."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    pairs = Prepared(folder / "run" / "data").report["train"]["pairs"]
    start = time.perf_counter()
    stream = batches(folder / "run", position=(17, pairs // WINDOW // 2, 99))
    next(stream)
    first, start = time.perf_counter() - start, time.perf_counter()
    tokens = sum(np.count_nonzero(batch.target.segments) for batch in itertools.islice(stream, 500))
    speed = tokens / (time.perf_counter() - start)
    return {
        "pairs_kept": pairs,
        "first_batch_seconds": first,
        "target_tokens_per_second": speed,
        "batching_private_mb": private_mb("self"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    parser.add_argument("--everything", action="store_true", help="with weights, tags, two directions and all cleaning")
    parser.add_argument("--batches-of", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.batches_of:
        return print(json.dumps(time_batches(args.batches_of)))
    for pairs in args.pairs:
        with tempfile.TemporaryDirectory() as scratch:
            generate(Path(scratch), pairs)
            (Path(scratch) / "config.toml").write_text(EVERYTHING if args.everything else PLAIN)
            figures = time_prepare(Path(scratch))
            figures |= json.loads(subprocess.check_output([sys.executable, __file__, "--batches-of", scratch]))
            print(json.dumps({"pairs": pairs} | {key: round(value, 2) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
