"""Compares what the devices compute with the plain model in float32 on this host's CPU."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from t2t_jax.base.batch import Batch, pad
from t2t_jax.config import Config
from t2t_jax.data.packing import random_batch
from t2t_jax.decode.batching import Request, search_ids
from t2t_jax.decode.network import Member, Network
from t2t_jax.decode.programs import Search
from t2t_jax.devices import parallel
from t2t_jax.kernels.needs import with_kernels
from t2t_jax.model.transformer import Params, Transformer, init_params
from t2t_jax.training.kernel_trial import worst_relative_distance
from t2t_jax.training.loss_scale import first_scale
from t2t_jax.training.objective import plain_objective
from t2t_jax.training.step import Custom, accumulate_gradients
from t2t_jax.training.update import build_training

MOST_LAYERS = 2  # in each stack. More would run the same kernels, and make the CPU's reference slow.
# The errors that rounding explains. A broken kernel's are near 1.
TOLERANCES = {
    "float32": {"loss": 1e-4, "gradients": 1e-2, "search": 1e-3},
    "bfloat16": {"loss": 1e-2, "gradients": 0.2, "search": 3e-2},
    "float16": {"loss": 2e-3, "gradients": 0.1, "search": 1e-2},
}


class Check(NamedTuple):
    """The outcome of one comparison."""

    name: str
    ok: bool
    detail: str


class Comparison:
    """A shallow copy of a run's model without dropout, with the same weights on the devices and on the CPU."""

    def __init__(self, config: Config) -> None:
        depths = {
            "model.num_layers": min(MOST_LAYERS, config.model.num_layers),
            "model.num_decoder_layers": min(MOST_LAYERS, config.model.decoder_layers),
        }
        # A sub-layer that starts at zero would hide its kernels. Two passes that are alike give the plain loss.
        self.config = config.replace(
            depths
            | {"model.dropout": 0.0, "model.attention_dropout": 0.0, "model.init_scale": 1.0}
            | {"train.lora_rank": 0, "train.lora_alpha": None, "train.lora_parts": ()}
            | {"train.max_grad_norm": None, "train.freeze": (), "train.cut_rate": 0.0, "train.both_directions_steps": 0}
        )
        plain = with_kernels(self.config, []).replace({"model.dtype": "float32", "model.remat": False})
        self.reference = Transformer(plain.model, config.vocab.size)
        self.params = _on_cpu(functools.partial(init_params, self.reference), jax.random.key_data(jax.random.key(0)))

    def loss_and_gradients(self) -> list[Check]:
        """One update of the trainer's own step, over all devices, in which the weights move by their gradient."""
        config, mesh = self.config, parallel.make_mesh(jax.devices())
        rows = random_batch(2, config.data.row_lengths, config.vocab.size)
        objective = plain_objective(config.train.label_smoothing)

        def mean_loss_and_gradients(params: Params, batch: Batch) -> tuple[Any, Params]:
            gradients, sums = accumulate_gradients(objective, self.reference, params, batch, jax.random.key(0), 1)
            return sums.loss / sums.tokens, jax.tree.map(lambda x: x / sums.tokens, gradients)

        wanted_loss, wanted_gradients = _on_cpu(mean_loss_and_gradients, self.params, rows)

        # Every device gets the same rows, so that a fault of any one shows in the mean. The rate is large,
        # so that no gradient is lost in the rounding of its weight.
        batch = jax.tree.map(lambda x: np.tile(x, (jax.local_device_count(), 1)), rows)
        rate = 2.0**16
        training = build_training(config, config.vocab.size, mesh, 1, Custom(optimizer=optax.sgd(rate)))
        batch = parallel.from_hosts(batch, mesh)
        state, sums, scale = training.step(training.start(self.params), batch, first_scale(config.model))
        while scale and scale.overflowed:
            state, sums, scale = training.step(state, batch, scale)
        gradients = jax.tree.map(lambda old, new: (old - new) / rate, self.params, parallel.to_host(state.params))
        sums = jax.device_get(sums)
        return [
            self._judge("loss", abs(sums.loss / sums.tokens / wanted_loss - 1)),
            self._judge("gradients", worst_relative_distance(gradients, wanted_gradients)),
        ]

    def search(self) -> list[Check]:
        """The reference must give each hypothesis of a beam search the log-probability that the search gave it.

        With random weights many hypotheses are nearly tied, so which of them wins is no test.
        """
        config, mesh = self.config.replace({"decode.max_extra_length": 2}), parallel.make_mesh(jax.local_devices())
        rng = np.random.default_rng(0)
        sources = [rng.integers(1, config.vocab.size, rng.integers(3, 14)).tolist() for _ in range(max(4, mesh.size))]
        params = jax.device_put(self.params, parallel.replicated(mesh))
        network = Network((Member(Transformer(config.model, config.vocab.size), params),), mesh)
        by_index = dict(search_ids(network, Search(config.decode, eos_id=0), [Request(ids) for ids in sources]))
        found = [by_index[index] for index in range(len(sources))]
        targets = pad([best.ids[0, : best.lengths[0]].tolist() for best in found])
        logits = _on_cpu(self.reference.apply, {"params": self.params}, pad(sources), targets)
        token_losses = _on_cpu(optax.softmax_cross_entropy_with_integer_labels, logits, targets.ids)
        wanted = -np.sum(token_losses * targets.segments, axis=1)
        differences = np.abs([best.log_probs[0] for best in found] - wanted)
        return [self._judge("search", np.max(differences / np.maximum(-wanted, targets.segments.sum(axis=1))))]

    def _judge(self, name: str, error: Any) -> Check:
        tolerance = TOLERANCES[self.config.model.dtype][name]
        return Check(name, bool(error <= tolerance), f"differs from float32 by {error:.1e}; {tolerance:.0e} is allowed")


def _on_cpu(function: Any, *arguments: Any) -> Any:
    """`function`'s result as NumPy arrays. Where JAX was told to use no CPU, the first device stands in."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        device = jax.local_devices()[0]
    return jax.device_get(jax.jit(function)(*jax.device_put(jax.device_get(arguments), device)))
