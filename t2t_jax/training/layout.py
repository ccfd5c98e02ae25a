"""Fits an update to the devices at hand: its number type, its attention kernel, and its micro-batches."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax

from t2t_jax.base.errors import InputError
from t2t_jax.config import Config
from t2t_jax.devices import parallel
from t2t_jax.devices.hardware import Device, host_peak_flops, memory_limit, training_dtype
from t2t_jax.model.cost import activation_bytes, count_parameters
from t2t_jax.model.transformer import Transformer
from t2t_jax.training.attention_choice import choose_attention

log = logging.getLogger(__name__)
# A CPU reports no memory, and gains little from larger micro-batches. Its heap may keep several times this much.
CPU_ACTIVATION_BYTES = 1 << 30
WORKSPACE_BYTES = 32 << 20  # cuBLAS's, on an H100
USABLE_MEMORY = 0.9  # the rest is left for validation, checkpoints on their way out, and gaps between arrays


class Layout(NamedTuple):
    """Each device takes `micro_batches` batches of `micro_rows` rows. Rows beyond the update's are padding."""

    micro_batches: int
    micro_rows: int

    @property
    def device_rows(self) -> int:
        return self.micro_batches * self.micro_rows


def settle_dtype(config: Config, device: Device) -> Config:
    dtype = training_dtype(device)
    if dtype == "float16" and not config.model.fits_float16:
        dtype = "float32"
    return config.replace({"model.dtype": dtype}) if config.model.dtype == "auto" else config


def settle_for_devices(config: Config) -> Config:
    """`config` with no "auto" left in it, for the devices at hand. All hosts must call it."""
    config = settle_dtype(config, jax.devices()[0])
    choice = choose_attention(config)
    if choice.fused_is_broken and config.model.attention_kernel == "cudnn":
        raise InputError(f"model.attention_kernel = 'cudnn', but {choice.reason}; 'auto' takes plain attention")
    log.log(
        logging.WARNING if choice.fused_is_broken else logging.INFO, "attention: %s (%s)", choice.kernel, choice.reason
    )
    return config.replace({"model.attention_kernel": choice.kernel})


def layout_for_devices(config: Config, vocab_size: int) -> Layout:
    """`choose_layout` for the devices at hand. All hosts must call it."""
    device = jax.local_devices()[0]
    memory = min(parallel.gather(memory_limit(device) or 0))
    return choose_layout(config, vocab_size, jax.device_count(), memory, device.platform)


def choose_layout(config: Config, vocab_size: int, devices: int, memory: int | None, platform: str = "gpu") -> Layout:
    """The fewest micro-batches that `train.micro_batch_tokens`, or else `memory` bytes a device, allows."""
    if config.train.micro_batch_tokens:
        most_rows = config.train.micro_batch_tokens // max(config.data.row_lengths)
    else:
        parameters = parameter_bytes(config, vocab_size, devices)
        free = USABLE_MEMORY * memory - parameters if memory else CPU_ACTIVATION_BYTES
        most_rows = int(free // activation_bytes(config, vocab_size, platform))
    rows = math.ceil(config.rows_per_update / devices)
    micro_batches = math.ceil(rows / max(1, most_rows))
    return Layout(micro_batches, math.ceil(rows / micro_batches))


def parameter_bytes(config: Config, vocab_size: int, devices: int) -> int:
    """What a device holds whatever the size of a micro-batch."""
    state = 12 / devices if config.train.shard_optimizer else 12  # weights and two moments, in float32
    working = 4 + 4 + 2  # a micro-batch's gradients, their sum, and the weights in 16 bits
    return WORKSPACE_BYTES + int((state + working) * count_parameters(Transformer(config.model, vocab_size)))


@functools.cache
def peak_flops(dtype: str) -> float | None:
    """What MFU is a share of, for all devices together. None if any is of an unknown kind. All hosts must call it."""
    peaks = parallel.gather(host_peak_flops(dtype))
    return sum(filter(None, peaks)) if all(peaks) else None


@contextlib.contextmanager
def memory_advice() -> Iterator[None]:
    """Turns XLA's report that memory ran out into the settings that help."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, InputError) or "RESOURCE_EXHAUSTED" not in str(error):  # storage has that code too
            raise
        raise InputError(
            "the device ran out of memory; set or lower train.micro_batch_tokens, the tokens that a device "
            "takes at once, or set model.remat (the update stays the same)"
        ) from error
