"""How one update is laid over the devices."""

import math
from typing import NamedTuple

from t2t_jax.config import Config
from t2t_jax.model.cost import activation_bytes, count_parameters
from t2t_jax.model.transformer import Transformer

CPU_MEMORY = 6 << 30  # what a CPU, which reports none, is taken to have


class Layout(NamedTuple):
    """Each device takes `micro_batches` turns of `micro_rows` rows. Rows beyond the update's are padding."""

    micro_batches: int
    micro_rows: int

    @property
    def device_rows(self) -> int:
        return self.micro_batches * self.micro_rows


def choose_layout(config: Config, vocab_size: int, devices: int, memory: int | None) -> Layout:
    """The fewest turns that `train.micro_batch_tokens`, or else `memory` bytes a device, allows."""
    if config.train.micro_batch_tokens:
        most = config.train.micro_batch_tokens // max(config.data.row_lengths)
    else:
        # Weights and two moments, which may be sharded; then gradients, their sum and 16-bit weights.
        per_parameter = 12 / (devices if config.train.shard_optimizer else 1) + 10
        weights = per_parameter * count_parameters(Transformer(config.model, vocab_size))
        most = int((0.9 * (memory or CPU_MEMORY) - weights) // activation_bytes(config, vocab_size))
    rows = math.ceil(config.rows_per_update / devices)
    turns = math.ceil(rows / max(1, most))
    return Layout(turns, math.ceil(rows / turns))
