"""Whatever a user does to a work folder ends as a fresh run of the last command would, or in a harmless refusal.

`T2T_JAX_TEST_SEQUENCES=40` tries that many seeds.
"""

import contextlib
import dataclasses
import os
import random
import signal
from pathlib import Path

import pytest

import t2t_jax
from t2t_jax import InputError
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.training.signals import Interrupted
from tests.support import assert_close, logged, tiny_config, weights, write_corpus
from tests.training.accidents import Killed, at_step, snapshot

PAIRS = demo_pairs("valid")
TEXTS = {
    "train": [PAIRS[:100], PAIRS[1:101]],
    "valid": [PAIRS[110:114], [(source, target[::-1]) for source, target in PAIRS[110:114]]],
    "test": [PAIRS[120:124], PAIRS[:4]],
}
# Every checkpoint is validated and kept, so that a longer run or another validation set can end exactly as a fresh one.
BASE = "train.steps=4", "train.eval_every=2", "train.checkpoint_every=2", "train.keep_checkpoints=9"
BASE += ("train.average_last=1",)
FLAGS = {
    "train.learning_rate": [None, 0.02],
    "train.steps": [None, 6],
    "train.select": [None, "valid_loss"],
    "train.seed": [None, 1],
    "data.max_ratio": [None, 1.3],
    "decode.alpha": [None, 1.0],
}


@dataclasses.dataclass(frozen=True)
class Command:
    folder: Path  # of its files
    texts: dict  # for each split, which of `TEXTS` its files hold
    flags: dict
    start: Path | None = None

    def write_files(self):
        self.folder.mkdir(exist_ok=True)
        return {split: write_corpus(self.folder, TEXTS[split][which], split) for split, which in self.texts.items()}

    def run(self, workdir, callbacks=()):
        paths = self.write_files()
        flags = {key: value for key, value in self.flags.items() if value is not None}
        config = tiny_config(paths.pop("train"), *BASE).replace(flags | {f"data.{k}": x for k, x in paths.items()})
        return t2t_jax.train(config, workdir, init_from=self.start, callbacks=callbacks)

    @property
    def rate(self):
        return self.flags.get("train.learning_rate") or 0.006


def next_command(command, rng, starts):
    """After one thing that a user might do."""
    action = rng.choice(["edit", "edit", "move", "flag", "flag", "flag", "test", "start", "nothing"])
    if action == "edit":
        split = rng.choice([*command.texts, "valid"])
        return dataclasses.replace(command, texts=command.texts | {split: 1 - command.texts[split]})
    if action == "move":
        command.folder.rename(moved := command.folder.with_name(f"{command.folder.name}_"))
        return dataclasses.replace(command, folder=moved)
    if action == "flag":
        key = rng.choice([*FLAGS, "train.learning_rate", "train.steps"])
        value = next(value for value in FLAGS[key] if value != command.flags.get(key))
        return dataclasses.replace(command, flags=command.flags | {key: value})
    if action == "test":
        return dataclasses.replace(command, texts=command.texts | {"test": rng.randrange(2)})
    return dataclasses.replace(command, start=rng.choice(starts)) if action == "start" else command


def assert_as_fresh(workdir, results, command, rate_changes, fresh):
    """A fresh run takes the same changes of the rate at the same steps, and `results.json` must have them."""
    recorded = [(x["step"], x["was"]) for x in results["changes"] if x["setting"] == "train.learning_rate"]
    assert recorded == rate_changes
    command = dataclasses.replace(command, folder=fresh.with_suffix(".files"))
    for step, rate in rate_changes:
        if step not in WorkFolder(fresh).saved_steps():
            earlier = dataclasses.replace(command, flags=command.flags | {"train.learning_rate": rate})
            with pytest.raises(Interrupted):
                earlier.run(fresh, at_step(step, Interrupted(signal.SIGTERM)))
    expected = command.run(fresh)
    assert_close(weights(workdir), weights(fresh), atol=0)
    for key in ("test_sets", "test_in_training", "steps", "model_steps", "start", "data", "outputs"):
        assert results[key] == expected[key], key
    assert list(logged(workdir)) == list(logged(fresh))
    assert all((workdir / "outputs" / x).read_text() == (fresh / "outputs" / x).read_text() for x in results["outputs"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("T2T_JAX_TEST_SEQUENCES", "3"))))
def test_any_sequence_ends_as_a_fresh_run_would_or_is_refused_without_a_trace(finished, tmp_path, seed):
    rng, workdir, starts = random.Random(seed), tmp_path / "run", [None, finished, finished / "checkpoints" / "9"]
    flags = {"train.select": rng.choice(FLAGS["train.select"])}
    command = Command(tmp_path / "files", {"train": 0, "valid": 0}, flags, rng.choice(starts[:2]))
    accepted, rate_changes, results = None, [], None

    for turn in range(6):
        is_bare = accepted and rng.random() < 0.25
        if accepted:
            command.write_files()
            command = next_command(command, rng, starts)
            command.write_files()
        meant = command
        if is_bare:  # the stored command, on what its files hold now, or held when they were last there
            now = command.texts if accepted.folder.exists() else accepted.texts
            meant = dataclasses.replace(accepted, texts={split: now[split] for split in accepted.texts})
        before, step = snapshot(workdir), max(WorkFolder(workdir).saved_steps(), default=0)
        accident = rng.choice([Interrupted(signal.SIGTERM), Interrupted(signal.SIGTERM), Killed(), None])
        callbacks = at_step(step + rng.randint(1, 2), accident) if accident else ()
        print(turn, "bare" if is_bare else "", meant, repr(accident))
        try:
            results = None
            with contextlib.suppress(Interrupted, Killed):
                results = (
                    t2t_jax.train(None, workdir, callbacks=callbacks) if is_bare else meant.run(workdir, callbacks)
                )
        except InputError as refusal:
            print("   refused:", refusal)
            assert snapshot(workdir) == before and step > 0
            assert dataclasses.replace(meant, folder=accepted.folder) != accepted, "the same command must resume"
            command = dataclasses.replace(accepted, folder=command.folder)
            continue
        if step and meant.rate != accepted.rate:
            assert meant.flags["train.learning_rate"], "a flag that was left out must not change a run"
            rate_changes.append((step, accepted.rate))
        accepted = meant

    if accepted.folder.exists():
        accepted.write_files()
    results = results or t2t_jax.train(workdir=workdir)
    assert_as_fresh(workdir, results, accepted, rate_changes, tmp_path / "fresh")
