"""Times t2t-jax beside its peers. Each contestant has a process of its own, and they take turns."""

import argparse
import importlib
import json
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from t2t_jax.base import files
from t2t_jax.cli.process import keep_heap

# work: (module, contestants); each ratio is the speed of t2t_jax over another's.
RACES = {
    "train_tiny": ("training", ("t2t_jax", "pytorch")),
    "train_base": ("training", ("t2t_jax", "pytorch")),
    "train_lora": ("training", ("t2t_jax", "peft")),
    "decode_fixed": ("decoding", ("t2t_jax", "ctranslate2")),
    "decode_text": ("decoding", ("t2t_jax", "t2t_jax_exact", "ctranslate2", "ctranslate2_int8", "transformers")),
    "decode_t5": (
        "decoding",
        ("t2t_jax", "t2t_jax_float32", "t2t_jax_int8", "ctranslate2", "ctranslate2_int8", "transformers"),
    ),
    "sample_t5": ("decoding", ("t2t_jax", "ctranslate2", "ctranslate2_int8", "transformers")),
    "score_t5": ("decoding", ("t2t_jax", "ctranslate2", "ctranslate2_int8")),
    "summarise_bart": ("summaries", ("t2t_jax", "t2t_jax_int8", "ctranslate2", "ctranslate2_int8", "transformers")),
    "gpu_decode": ("decoding", ("t2t_jax", "t2t_jax_exact", "ctranslate2_float16", "ctranslate2_int8", "transformers")),
    "gpu_base": ("training", ("pytorch_expert", "t2t_jax", "t2t_jax_cudnn")),
    "gpu_base_fast": ("training", ("t2t_jax", "t2t_jax_cudnn")),
    "gpu_big": ("training", ("pytorch_expert", "t2t_jax", "t2t_jax_cudnn")),
}


def serve(work: str, contestant: str, args: argparse.Namespace) -> None:
    """Runs one round for each line read. A round returns its real tokens, and any other figures."""
    keep_heap(one_arena=RACES[work][0] == "training")  # as the commands do
    answers, sys.stdout = sys.stdout, sys.stderr
    one_round = getattr(importlib.import_module(f"benchmarks.{RACES[work][0]}"), contestant)(work, args)
    while sys.stdin.readline():
        start = time.perf_counter()
        figures = one_round()
        figures["seconds"] = time.perf_counter() - start
        figures["peak_host_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(json.dumps(figures), file=answers, flush=True)


def race(work: str, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-m", "benchmarks.speed", *sys.argv[1:], "--serve", work]
    workers: dict[str, subprocess.Popen[str]] = {}
    rounds: dict[str, list[dict[str, Any]]] = {name: [] for name in RACES[work][1] if name not in args.without}
    for number in range(1 + args.rounds):  # round 0 compiles
        for name in list(rounds):
            if name not in workers:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                workers[name] = subprocess.Popen([*command, name], env=environment, **pipes)
            print(file=workers[name].stdin, flush=True)
            if answer := workers[name].stdout.readline():
                rounds[name].append(json.loads(answer))
                print(f"{work}: {name}, round {number}: {rounds[name][-1]['seconds']:.1f} s", file=sys.stderr)
            else:
                print(f"{work}: {name} failed and is left out", file=sys.stderr)
                del rounds[name]
    for worker in workers.values():
        worker.communicate()
    return {name: summarize(*results) for name, results in rounds.items()}


def summarize(first: dict[str, Any], *warm: dict[str, Any]) -> dict[str, Any]:
    speeds = [result["tokens"] / result["seconds"] for result in warm]
    seconds = statistics.median(result["seconds"] for result in warm)
    figures = {"tokens_per_second": statistics.median(speeds), "slowest": min(speeds), "fastest": max(speeds)}
    return warm[-1] | figures | {"seconds": seconds, "compile_seconds": max(0, first["seconds"] - seconds)}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()


def matmul_rate() -> tuple[str, float]:
    """The device, and its best FLOP/s on large square matrices in the training precision."""
    import jax
    import jax.numpy as jnp

    size, dtype = (2048, jnp.float32) if jax.default_backend() == "cpu" else (8192, jnp.bfloat16)
    x, square, times = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(lambda x: x @ x), []
    for _ in range(12):
        start = time.perf_counter()
        square(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return jax.devices()[0].device_kind, 2 * size**3 / min(times)


def first_translation(model: str) -> float:
    """Seconds for a whole process that translates one line, once the compilation cache is warm."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        command = [sys.executable, "-m", "t2t_jax", "translate", model]
        subprocess.run(command, input=b"A dog runs across the grass.\n", check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def describe(results: dict[str, Any]) -> str:
    lines = [f"{results['device']}, {results['cores']} cores: {results['matmul_flops'] / 1e9:,.0f} GFLOP/s in matmul"]
    for work, contestants in results["races"].items():
        for name, figures in contestants.items():
            line = "{tokens_per_second:9,.0f} tokens/s ({slowest:,.0f} to {fastest:,.0f})".format(**figures)
            line += ", compile {compile_seconds:.0f} s, peak {peak_host_mb:,} MB".format(**figures)
            line += f", {figures['matmul_share']:.0%} of the matmul rate" if "matmul_share" in figures else ""
            line += f", BLEU {figures['bleu']:.2f}" if "bleu" in figures else ""
            line += f", batches of {figures['batch_size']}" if "batch_size" in figures else ""
            lines.append(f"{work:16}{name:20}{line}")
    lines += [f"{key}: {ratio:.2f}" for key, ratio in results["ratios"].items()]
    if "first_translation_seconds" in results:
        lines.append(f"first translation: {results['first_translation_seconds']:.1f} s")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--gpu", action="store_true", help="only the races for one GPU: training, and decoding in 16 bits"
    )
    parser.add_argument("--only", nargs="+", choices=RACES)
    parser.add_argument("--without", nargs="+", default=[], metavar="CONTESTANT")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data-dir", default=str(files.cache_folder() / "data"), help="where Multi30k is, or goes")
    parser.add_argument("--model", default="runs/multi30k", help="a Multi30k run, which is trained if it is not there")
    parser.add_argument("--t5", default="google-t5/t5-small", help="the checkpoint of decode_t5 and train_lora")
    parser.add_argument("--bart", default="facebook/bart-large-cnn", help="the checkpoint of summarise_bart")
    parser.add_argument("--gpu-model", metavar="MODEL", help="a base model for gpu_decode, in place of that one")
    parser.add_argument("--batch-sizes", type=int, nargs="+", metavar="N", help="those that CTranslate2 tries")
    parser.add_argument("--langs", default="en-de", help="its languages")
    parser.add_argument("--newstest", nargs=2, metavar="FILE", help="its text, in place of sacreBLEU's newstest2014")
    parser.add_argument("--every", type=int, metavar="N", help="it takes every Nth line (default: 10, or 1 on a GPU)")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*args.serve, args)

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from t2t_jax.devices.hardware import usable_cores

    works = args.only or [work for work in RACES if work.startswith("gpu") == args.gpu]
    if "decode_text" in works and not (Path(args.model) / "results.json").exists():
        train = "train", "multi30k", "--workdir", args.model, "--data-dir", args.data_dir
        subprocess.run([sys.executable, "-m", "t2t_jax", *train], check=True, stdout=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch
        races = {work: race(work, args) for work in works}
    device, rate = matmul_rate()
    ratios = {}
    for work, contestants in races.items():
        for name, figures in contestants.items():
            if "flops_per_token" in figures:
                figures["matmul_share"] = figures["flops_per_token"] * figures["tokens_per_second"] / rate
            if name != "t2t_jax" and "t2t_jax" in contestants:
                ratios[f"{work}_vs_{name}"] = contestants["t2t_jax"]["tokens_per_second"] / figures["tokens_per_second"]
    results = {"device": f"{device} ({processor()})", "cores": usable_cores(), "matmul_flops": rate}
    results |= {"races": races, "ratios": ratios}
    if "decode_text" in works:
        results["first_translation_seconds"] = first_translation(args.model)
    print(json.dumps(results, indent=2) if args.json else describe(results))


if __name__ == "__main__":
    main()
