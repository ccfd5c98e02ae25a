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

from t2t_jax import load_config
from t2t_jax.data.packing import WINDOW, Cursor, batches
from t2t_jax.data.prepared import Prepared


def generate(folder: Path, pairs: int) -> None:
    """About 25 words a sentence, from 400,000 a language by Zipf's law, the common ones short."""
    rng, words = np.random.default_rng(0), []
    for vowels in ("aeiouy", "aeiouäü"):
        syllables = [a + b + c for a in "bdfghklmnprstw" for b in vowels for c in ("", "", "n", "r", "s")]
        draws = rng.integers(len(syllables), size=(400_000, 4)).tolist()
        sizes = (1 + np.digitize(np.arange(400_000), [100, 5000, 100_000])).tolist()
        words.append(
            np.array(["".join(syllables[i] for i in d[:n]) for d, n in zip(draws, sizes, strict=True)], object)
        )
    shares = np.cumsum(np.arange(1, 400_001) ** -1.1)
    with (folder / "en").open("w", encoding="utf-8") as en, (folder / "de").open("w", encoding="utf-8") as de:
        for start in range(0, pairs, 50_000):
            base = rng.gamma(3, 8.3, min(50_000, pairs - start))
            for file, lexicon in zip((en, de), words, strict=True):
                ends = np.maximum(1, np.rint(base * rng.normal(1, 0.12, len(base)))).astype(int).cumsum().tolist()
                text = lexicon[shares.searchsorted(rng.random(ends[-1]) * shares[-1])].tolist()
                file.writelines(" ".join(text[a:b]) + ".\n" for a, b in itertools.pairwise([0, *ends]))


def private_mb(pid: int | str) -> int:
    """Resident memory that no file backs."""
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) // 1024 if found else 0


def time_prepare(folder: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "t2t_jax", "prepare", "base_ende", "--workdir", "run", "--train", "en", "de"]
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
    config, start = load_config("base_ende"), time.perf_counter()
    store = Prepared(folder / "run" / "data").open_store()
    stream = batches(
        store, config.data.row_lengths, config.rows_per_update, 0, Cursor(17, len(store) // WINDOW // 2, 99)
    )
    next(stream)
    first, start = time.perf_counter() - start, time.perf_counter()
    tokens = sum(np.count_nonzero(batch.target.segments) for batch, _ in itertools.islice(stream, 500))
    speed = tokens / (time.perf_counter() - start)
    return {"first_batch_seconds": first, "target_tokens_per_second": speed, "batching_private_mb": private_mb("self")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    parser.add_argument("--batches-of", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.batches_of:
        return print(json.dumps(time_batches(args.batches_of)))
    for pairs in args.pairs:
        with tempfile.TemporaryDirectory() as scratch:
            generate(Path(scratch), pairs)
            figures = time_prepare(Path(scratch))
            figures |= json.loads(subprocess.check_output([sys.executable, __file__, "--batches-of", scratch]))
            print(json.dumps({"pairs": pairs} | {key: round(value, 2) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
