"""Times each way of using a model, for each token that it writes or scores, beside plain lines.

python -m benchmarks.interfaces models/t5 newstest2013.en newstest2013.de --lines 1 30 300
"""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path

import t2t_jax
from t2t_jax.base.lines import read_lines
from t2t_jax.cli.process import keep_heap

Way = Callable[[list[str], list[str]], list[str]]  # from (sources, references) to the text that was written or scored


def ways(model: str) -> dict[str, Way]:
    translator, ensemble = t2t_jax.load(model), t2t_jax.load(model, ensemble=[model])

    def translating(one: t2t_jax.Translator = translator, **options: object) -> Way:
        return lambda sources, _: one.translate(sources, **options)  # type: ignore[arg-type]

    def document(sources: list[str], _: list[str]) -> list[str]:
        return t2t_jax.translate_document(translator, "\n\n".join(sources), "markdown").split("\n\n")

    def score(sources: list[str], references: list[str]) -> list[str]:
        translator.score(sources, references)
        return references

    return {
        "plain": translating(split="long"),
        "sentences": translating(),
        "markdown": document,
        "score": score,
        "sample": translating(sampling=t2t_jax.Sampling()),
        "top_p": translating(sampling=t2t_jax.Sampling(top_p=0.9)),
        "mbr_8": translating(mbr=8),
        "ensemble_2": translating(ensemble),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", nargs=2, type=Path, help="the sources and the references")
    parser.add_argument("--lines", type=int, nargs="+", default=[1, 30, 300, 3000])
    parser.add_argument("--only", nargs="+", metavar="WAY")
    args = parser.parse_args()
    keep_heap(one_arena=False)  # as the commands do
    vocabulary, all_ways = t2t_jax.load(args.model).vocabulary, ways(args.model)
    sides = [list(read_lines(file)) for file in args.files]
    for count in args.lines:
        sources, references = (side[:: max(1, len(side) // count)][:count] for side in sides)
        for name in args.only or all_ways:
            seconds = []
            for _ in range(2):  # the first also compiles
                start = time.perf_counter()
                text = all_ways[name](sources, references)
                seconds.append(time.perf_counter() - start)
            each_token = seconds[1] / sum(map(len, vocabulary.encode(text, "target")))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            figures = f"{1000 * each_token:.3f} ms a token; {seconds[1]:.2f} s, at first {seconds[0]:.2f} s"
            print(f"{len(sources):5} lines, {name:11}{figures}; peak so far {peak:,} MB", flush=True)


if __name__ == "__main__":
    main()
