"""Writes tests/stored/vN for a new format version: `python -m tests.stored.make`. Never remake an old one."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import t2t_jax
from t2t_jax.data.demo import demo_pairs
from t2t_jax.files import FORMAT_VERSION
from tests.support import logged, tiny_config, write_corpus


def main():
    (root := Path(__file__).parent.resolve() / f"v{FORMAT_VERSION}").mkdir()
    corpus = [Path(path).name for path in write_corpus(root, 60)]
    expected = {"losses": {}}
    with contextlib.chdir(root), tempfile.TemporaryDirectory() as scratch:
        for optimizer in ("adam", "muon"):  # each has a state of its own shape
            settings = ("train.keep_checkpoints=1", "train.average_last=1", "train.learning_rate=0.02")
            # No dropout, whose masks depend on the number of devices.
            config = tiny_config(corpus, *settings, "model.dropout=0", f"train.optimizer={optimizer}")
            t2t_jax.train(config.replace({"train.steps": 4}), optimizer)
            shutil.rmtree(root / optimizer / "tensorboard")  # its file is named after the machine
            for mark in (root / optimizer).rglob("commit_success.txt"):
                mark.write_text("")  # Orbax notes the absolute path here, and never reads it
            t2t_jax.train(config, resumed := Path(shutil.copytree(optimizer, f"{scratch}/{optimizer}")))
            expected["losses"][optimizer] = list(logged(resumed).values())
        t2t_jax.train(config.replace({"train.steps": 400}), f"{scratch}/longer")
        translator = t2t_jax.load(shutil.copytree(f"{scratch}/longer/model", "model"))
    sources, targets = map(list, zip(*demo_pairs("valid")[:3], strict=True))
    expected |= {"sources": sources, "targets": targets, "translations": translator.translate(sources)}
    expected |= {"log_probs": translator.score(sources, targets)}
    (root / "expected.json").write_text(json.dumps(expected, indent=2, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
