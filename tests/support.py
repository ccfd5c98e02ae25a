"""Small models, corpora and processes that many tests use."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import t2t_jax
from t2t_jax.base.files import BUCKET_ENVIRONMENT
from t2t_jax.data.datasets.demo import demo_pairs

ROOT = Path(__file__).parent.parent
SMALL = {"num_layers": 1, "d_model": 16, "d_ff": 24, "num_heads": 2, "dropout": 0.0}
V = 23
# Between them, these have every variant. The second is as T5 1.1, with few enough buckets that short rows fill them.
ROTARY = {"positions": "rotary", "num_heads": 4, "num_kv_heads": 2, "norm": "rms", "gated": True, "activation": "swish"}
RELATIVE = ROTARY | {"positions": "relative", "relative_buckets": 8, "relative_distance": 5, "pre_norm": True}
RELATIVE |= {"activation": "gelu_tanh", "feed_forward_bias": False, "tie_embeddings": False}
# Overrides of `demo`: a model that learns it, and one that only takes steps.
LEARNS = ["model.num_layers=1", "train.steps=250", "train.eval_every=1000", "train.learning_rate=0.01"]
TINY = [
    *(f"model.{key}={value}" for key, value in (SMALL | {"dropout": 0.1}).items()),
    *("vocab.size=400", "train.steps=10", "train.batch_tokens=512", "train.warmup_steps=3", "train.log_every=1"),
    *("train.schedule=inverse_sqrt", "train.checkpoint_every=9", "train.average_last=2", "data.holdout=0"),
    *("data.max_length=64", "decode.beam_size=1", "decode.max_extra_length=2"),
]


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@functools.cache
def small_model(vocab_size=V, **settings):
    """A model whose every parameter is random, biases and norms too."""
    model = t2t_jax.Transformer(t2t_jax.ModelConfig(**SMALL | settings), vocab_size)
    shapes = jax.eval_shape(lambda: t2t_jax.init_params(model, jax.random.key(0)))
    rng = np.random.default_rng(0)

    def fill(path, x):
        return (rng.normal(0, 0.3, x.shape) + (path[-1].key == "scale")).astype(np.float32)

    return model, jax.tree.map_with_path(fill, shapes)


def sentences(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, V, length).tolist() for length in lengths]


def batch_of(lengths, width=None):
    return t2t_jax.Batch(*(t2t_jax.pad(sentences(lengths, seed), width) for seed in (1, 2)))


def assert_close(actual, expected, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=atol), actual, expected)


def jit_with_all_rounding(function):
    """Rounds to 16 bits wherever the code does, as running it without `jit` would, but compiles only once."""
    return jax.jit(function, compiler_options={"xla_allow_excess_precision": False})


def write_corpus(folder, pairs, name="train"):
    """Two aligned files, of the given pairs or of that many of the demo's."""
    pairs = demo_pairs("valid")[:pairs] if isinstance(pairs, int) else pairs
    paths = [str(folder / f"{name}.{language}") for language in ("en", "de")]
    for side, path in enumerate(paths):
        Path(path).write_text("".join(pair[side] + "\n" for pair in pairs), encoding="utf-8")
    return paths


def tiny_config(corpus, *overrides):
    return t2t_jax.load_config("demo", [*TINY, *overrides]).replace({"data.train": [corpus]})


def tiny_command(corpus, workdir, *overrides):
    return ["train", "demo", "--workdir", workdir, "--train", *corpus, *(f"--set={x}" for x in [*TINY, *overrides])]


def spawn(*args, devices=1, env=None, program=("-m", "t2t_jax"), **options):
    inherited = {name: value for name, value in os.environ.items() if name not in BUCKET_ENVIRONMENT}
    environment = inherited | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options
    return subprocess.Popen([sys.executable, *map(str, (*program, *args))], env=environment, **pipes)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, err
    assert "Traceback" not in err, err
    return out, err


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.kill() or process.communicate()[1]
        time.sleep(0.005)


def wait_for_line(process, text):
    seen = []
    for line in process.stderr:
        if text in line:
            return
        seen.append(line)
    raise AssertionError("".join(seen))


def logged(workdir, key="loss"):
    """{step: value}, having checked that no step is logged twice."""
    records = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    values = [(record["step"], record[key]) for record in records if key in record]
    assert len(dict(values)) == len(values)
    return dict(values)


def weights(workdir):
    return safetensors.numpy.load_file(workdir / "model" / "model.safetensors")


def assert_same_run(one, other):
    jax.tree.map(np.testing.assert_array_equal, weights(one), weights(other))
    assert logged(one) == logged(other)
