"""Stores a release's folders: `python make.py FOLDER`, with that release installed. Never remake a stored one.

This is the recipe of 0.3. For the next release, change it to use what that release added.
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import sentencepiece

import t2t_jax
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.data.t5_vocab import T5Vocabulary
from tests.support import RELATIVE, SMALL, logged, write_corpus

PREFIX = "translate English to German:"
# No dropout, whose masks depend on the number of devices. `auto` adds augmentation, and chooses the length penalty.
AUTO = """\
extends = "auto"
vocab = { size = 420 }
data = { langs = "en-de", train = [["train.en", "train.de"]], valid = ["valid.en", "valid.de"] }
decode = { beam_size = 2, max_extra_length = 8 }
train = { steps = 60, batch_tokens = 512, optimizer = "adam", learning_rate = 0.02, log_every = 1, eval_every = 60 }

[model]
num_layers = 1
d_model = 16
dropout = 0.0
positions = "rotary"
num_kv_heads = 2
norm = "rms"
gated = true
activation = "swish"
"""
GROWN = """\
extends = "finetune"
vocab = { grow = 12 }
model = { dropout = 0.0 }
data = { langs = "en-de", train = [["train.en", "train.de"]], valid = ["valid.en", "valid.de"] }

[train]
steps = 10
batch_tokens = 512
warmup_steps = 2
learning_rate = 0.01
augment = "case,copies,joins,subwords,terms,typos"
log_every = 1
eval_every = 4
checkpoint_every = 4
keep_checkpoints = 1
"""


def random_t5(pairs):
    """Its vocabulary has seen only English, so that German makes it grow."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PREFIX, "[= =]", *(english for english, _ in pairs)]),
        model_writer=(pieces := io.BytesIO()),
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "normalization_rule_name": "identity"},
        **{"vocab_size": 90, "hard_vocab_limit": False, "character_coverage": 1, "minloglevel": 2},
    )
    model = SMALL | RELATIVE | {"num_kv_heads": None, "start_id": 0, "fits_float16": False}
    config = t2t_jax.Config(model=model, data={"langs": "en-de"}, decode={"beam_size": 2, "max_extra_length": 4})
    params = t2t_jax.init_params(t2t_jax.Transformer(config.model, 96), jax.random.key(0))
    return t2t_jax.Translator(config, T5Vocabulary.of(pieces.getvalue(), 96, PREFIX, {}), params)


def stop_at_step_4(metrics, state):
    if metrics["step"] == 4 and "valid_loss" in metrics:
        raise KeyboardInterrupt


def outputs_of(folder, pairs):
    translator, (sources, targets) = t2t_jax.load(folder), map(list, zip(*pairs, strict=True))
    outputs = {"translations": translator.translate(sources), "log_probs": translator.score(sources, targets)}
    return {"sources": sources, "targets": targets, **outputs}


def main(root):
    root.mkdir()
    pairs = demo_pairs("valid")
    write_corpus(root, pairs[:80])
    write_corpus(root, pairs[80:88], "valid")
    (root / "auto.toml").write_text(AUTO)
    (root / "grown.toml").write_text(GROWN)
    with contextlib.chdir(root), tempfile.TemporaryDirectory() as scratch:
        t2t_jax.train(t2t_jax.load_config("auto.toml"), "auto")
        shutil.copytree("auto/model", "model")
        random_t5(pairs).save("t5")
        with contextlib.suppress(KeyboardInterrupt):
            t2t_jax.train(t2t_jax.load_config("grown.toml"), "grown", init_from="t5", callbacks=[stop_at_step_4])
        losses = {}
        for run, changes in {"auto": {"train.steps": 64}, "grown": {}}.items():
            shutil.rmtree(f"{run}/tensorboard")  # its file is named after the machine
            for mark in Path(run).rglob("commit_success.txt"):
                mark.write_text("")  # Orbax notes the absolute path here, and never reads it
            t2t_jax.train(changes, resumed := Path(shutil.copytree(run, f"{scratch}/{run}")))
            losses[run] = list(logged(resumed).values())
        expected = outputs_of("model", pairs[:3]) | {"t5": outputs_of("t5", pairs[:3]), "losses": losses}
    (root / "expected.json").write_text(json.dumps(expected, indent=2, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
