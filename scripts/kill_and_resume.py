"""Kills a run at random moments, and checks that it ends with an undisturbed run's weights, bit for bit."""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETTINGS = [
    *("model.num_layers=1", "model.d_model=32", "model.d_ff=64", "model.dropout=0.1", "decode.beam_size=1"),
    *("train.steps=3000", "train.batch_tokens=256", "train.log_every=5", "train.checkpoint_every=40"),
    *("train.eval_every=500", "train.keep_checkpoints=3", "train.average_last=3"),
]


def start(workdir: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "t2t_jax", "train", "demo", "--workdir", str(workdir)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *(f"--set={setting}" for setting in SETTINGS)], **pipes)


def finish(workdir: Path) -> tuple[bytes, list]:
    process = start(workdir)
    log = process.communicate()[1]
    if process.returncode:
        sys.exit(log)
    records = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    losses = [(record["step"], record.get("loss"), record.get("valid_loss")) for record in records]
    return (workdir / "model" / "model.safetensors").read_bytes(), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        expected, workdir = finish(Path(scratch) / "undisturbed"), Path(scratch) / "killed"
        for kill in range(args.kills):
            process, number = start(workdir), rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])
            # The first and every fifth strike during start-up; the rest once steps are being taken.
            next((line for line in process.stderr if line.startswith("step" if kill % 5 else "devices")), None)
            time.sleep(rng.uniform(0, 1.5))
            process.send_signal(number)
            log = process.communicate()[1]
            if process.returncode not in (-number, 128 + number):
                sys.exit(f"the run ended with status {process.returncode}, not by the signal:\n{log}")
            saved = sorted(path.name for path in workdir.glob("checkpoints/*"))
            print(f"{kill + 1:2}. {number.name}; checkpoints: {' '.join(saved)}", flush=True)
        if finish(workdir) != expected:
            sys.exit("the weights or the logged losses differ")
    print("the final weights and all logged losses are identical")


if __name__ == "__main__":
    main()
