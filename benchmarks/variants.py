"""Trains short `multi30k` runs with each of today's parts in place of the paper's, and prints what it gains and costs.

Finished runs are kept, and several jobs can share the folder. Time them with nothing else running.
"""

import argparse
import logging
import statistics
from pathlib import Path

import t2t_jax
from t2t_jax.cli.process import keep_heap
from t2t_jax.tools.check.speed import Rehearsal
from t2t_jax.tools.report.runs import read_run
from t2t_jax.tools.report.seeds import Group, compare_groups
from t2t_jax.training.layout import settle_for_devices

VARIANTS = {
    "paper": [],
    "rotary": ["model.positions=rotary"],
    "relative": ["model.positions=relative"],
    "rms": ["model.norm=rms"],
    "swiglu": ["model.gated=true", "model.activation=swish", "model.d_ff=344"],
    "gqa": ["model.num_kv_heads=1"],
    "untied": ["model.tie_embeddings=false"],
}
ROUNDS = 3


def update_times(configs: dict[str, t2t_jax.Config]) -> dict[str, float]:
    """The time of each one's update over that of the paper's. They take turns."""
    rehearsals = {name: Rehearsal(settle_for_devices(config)) for name, config in configs.items()}
    seconds: dict[str, list[float]] = {name: [] for name in configs}
    for _ in range(ROUNDS):
        for name, rehearsal in rehearsals.items():
            rehearsal.time_updates()
            seconds[name].append(rehearsal.figures["step_seconds"])
    return {name: statistics.median(times) / statistics.median(seconds["paper"]) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--data-dir", help="where Multi30k is, or goes")
    parser.add_argument("--steps", type=int, default=850)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("t2t_jax").setLevel(logging.INFO)
    keep_heap()

    configs = {name: t2t_jax.load_config("multi30k", [f"train.steps={args.steps}", *x]) for name, x in VARIANTS.items()}
    groups = []
    for name, config in configs.items():
        [row] = t2t_jax.sweep(config, args.workdir / name, seeds=args.seeds, data_dir=args.data_dir)["rows"]
        groups.append(Group(name, [read_run(Path(folder)) for folder in row["runs"]]))
    times = update_times(configs)
    for name, (run, *_) in groups:
        parameters, flops = run.results["parameters"], run.results["train_flops"]
        print(f"{name}: {parameters:,} parameters, {flops / 1e12:.2f} TFLOP, time {times[name]:.2f}")
    for metric in ("valid_bleu", "valid_loss"):
        for row in compare_groups(groups, metric)["rows"]:
            mark = ", stands out" if row["stands_out"] else ""
            print(f"{row['name']}: {metric} {row['mean'][metric]:.3f} ± {row['std'][metric]:.3f}{mark}")


if __name__ == "__main__":
    main()
