"""Tries kernels on the card at hand, in a model of one layer: are its gradients right with them, and is it faster?

`kernel_choice.py` runs `main` in a process, which reads its task from standard input and writes verdicts to a file.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from t2t_jax.base.batch import Batch
from t2t_jax.data.packing import random_batch
from t2t_jax.devices.hardware import target_device, training_compiler_options
from t2t_jax.kernels import needs
from t2t_jax.kernels.needs import Kernel, Workload
from t2t_jax.model.transformer import Params, Transformer, param_shapes
from t2t_jax.training.kernel_choice import READY, Verdict
from t2t_jax.training.objective import Sums, lean_objective

# Enough work that the card's time is measured and not the host's, in the memory that the run's process leaves free.
TOKENS, MOST_IDS = 8192, 40_001
HARD_ROWS = 4
ROUNDS, CALLS_A_ROUND = 5, 20
Step = Callable[[Params, Batch], tuple[Any, Params]]  # gives the loss and its gradients


class Trial:
    """Each kernel is added to those that have passed, and compared with them."""

    def __init__(self, workload: Workload, taken: list[Kernel]) -> None:
        workload = workload._replace(vocab_size=min(workload.vocab_size, MOST_IDS))
        self._workload, self._taken = workload, list(taken)
        rows = max(HARD_ROWS, TOKENS // max(workload.row_lengths))
        usual = random_batch(rows, workload.row_lengths, workload.vocab_size)
        self._usual, self._hard = jax.device_put((usual, _with_hard_rows(usual)))
        self._params = jax.device_put(_random_weights(self._model([])))
        self._wanted = jax.device_get(self._step([], dtype="float32")(self._params, self._hard))
        plain = self._step([])
        # Rounding to 16 bits explains the plain model's error. A broken kernel's is near 1.
        self._tolerance = 2 * self._error(plain) + 0.01
        self._best = self._step(taken) if taken else plain

    def verdicts(self, kernels: list[Kernel]) -> Iterator[Verdict]:
        """They end with the first kernel that fails, after which the card may be unusable."""
        for kernel in kernels:
            try:
                yield self._judge(kernel)
            except Exception as error:  # JAX, XLA, cuDNN and Triton each have errors of their own
                cause = str(error).strip().partition("\n")[0][:200]
                yield Verdict(kernel, "failed", f"fails on this card ({type(error).__name__}: {cause})")
                return

    def _judge(self, kernel: Kernel) -> Verdict:
        step = self._step([*self._taken, kernel])
        if not (error := self._error(step)) <= self._tolerance:
            return Verdict(kernel, "wrong", f"gives other results than the plain model (by {error:.0%})")
        reason = "is right"
        if kernel not in needs.named_kernels(self._workload.model):
            before, after = np.min([[self._seconds(self._best), self._seconds(step)] for _ in range(ROUNDS)], axis=0)
            if after >= before:
                return Verdict(kernel, "slower", f"takes {after / before - 1:.1%} longer")
            reason = f"is right, and saves {1 - after / before:.1%}"
        self._best = step
        self._taken.append(kernel)
        return Verdict(kernel, "passed", reason)

    def _model(self, kernels: list[Kernel], **changes: Any) -> Transformer:
        changes |= {"num_layers": 1, "num_decoder_layers": 1, "remat": False, **needs.settings_for(kernels)}
        return Transformer(self._workload.model.model_copy(update=changes), self._workload.vocab_size)

    def _step(self, kernels: list[Kernel], **changes: Any) -> Step:
        model, objective, key = self._model(kernels, **changes), lean_objective(label_smoothing=0.1), jax.random.key(0)
        step = jax.value_and_grad(lambda params, batch: Sums.of(objective(model, params, batch, key)).loss)
        return jax.jit(step, compiler_options=training_compiler_options(target_device()))

    def _error(self, step: Step) -> float:
        (loss, gradients), (wanted_loss, wanted) = jax.device_get(step(self._params, self._hard)), self._wanted
        return float(np.max([abs(loss / wanted_loss - 1), worst_relative_distance(gradients, wanted)]))

    def _seconds(self, step: Step) -> float:
        jax.block_until_ready(step(self._params, self._usual))
        start = time.perf_counter()
        for _ in range(CALLS_A_ROUND):
            result = step(self._params, self._usual)
        jax.block_until_ready(result)
        return time.perf_counter() - start


def worst_relative_distance(actual: Params, expected: Params) -> float:
    """The largest error of one array, relative to its norm. The norm has a floor, for gradients near zero."""
    pairs = list(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True))
    floor = 1e-3 * max(np.linalg.norm(wanted) for _, wanted in pairs)
    return float(
        np.max([np.linalg.norm(found - wanted) / max(np.linalg.norm(wanted), floor) for found, wanted in pairs])
    )


def _with_hard_rows(batch: Batch) -> Batch:
    """Its first rows are edge cases: all padding, one full-length pair, and a full side beside a single token."""
    batch = jax.tree.map(np.copy, batch)
    for tokens, lengths in zip(batch, [(0, None, None, 1), (0, None, 1, None)], strict=True):
        for row, length in enumerate(lengths):
            tokens.segments[row] = 0
            tokens.segments[row, :length] = 1
            tokens.positions[row] = np.arange(tokens.ids.shape[1]) * tokens.segments[row]
    return batch


def _random_weights(model: Transformer) -> Params:
    """No weight is 0 or 1, as initial biases and gains are, since that would hide a kernel that ignores them."""
    rng = np.random.default_rng(0)

    def draw(path: Any, shape: jax.ShapeDtypeStruct) -> np.ndarray:
        deviation = shape.shape[0] ** -0.5 if path[-1].key == "kernel" else model.config.d_model**-0.5
        return deviation * rng.standard_normal(shape.shape, np.float32) + (path[-1].key == "scale")

    return jax.tree.map_with_path(draw, param_shapes(model))


def main() -> None:
    task, answers_file = json.load(sys.stdin), Path(sys.argv[1])
    jax.config.update("jax_cuda_visible_devices", str(task["card"]))
    if jax.default_backend() != task["platform"]:  # JAX falls back to the CPU if it cannot open the card
        sys.exit("it cannot use the card")
    trial = Trial(Workload.from_json(task["workload"]), task["taken"])
    with answers_file.open("w", encoding="utf-8", buffering=1) as answers:
        print(READY, file=answers)
        for verdict in trial.verdicts(task["kernels"]):
            print(json.dumps(verdict), file=answers)
