"""Fits an update to the devices at hand: its number type, its kernels, its micro-batches and its launches."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax

from t2t_jax.base.errors import InputError
from t2t_jax.config import Config
from t2t_jax.devices import parallel
from t2t_jax.devices.hardware import Device, compute_dtype, host_peak_flops, memory_limit, training_dtype
from t2t_jax.kernels.needs import KERNELS, Workload, named_kernels, with_kernels
from t2t_jax.model.cost import activation_bytes, update_flops
from t2t_jax.model.transformer import Transformer, param_shapes
from t2t_jax.training.kernel_choice import Verdict, announce, judge_kernels, passed
from t2t_jax.training.kernel_trial import Trial
from t2t_jax.training.trainable import names_of, select, trained_names, with_adapters

# A CPU reports no memory, and gains little from larger micro-batches. Its heap may keep several times this much.
CPU_ACTIVATION_BYTES = 1 << 30
WORKSPACE_BYTES = 32 << 20  # cuBLAS's, on an H100
USABLE_MEMORY = 0.9  # the rest is left for validation, checkpoints on their way out, and gaps between arrays
# A launch costs the host about 2 ms. Updates are sent together until they keep a card busy for longer than that.
FLOPS_A_LAUNCH, MOST_UPDATES_A_LAUNCH = 2e12, 32


class Layout(NamedTuple):
    """Each device takes `micro_batches` batches of `micro_rows` rows. Rows beyond the update's are padding."""

    micro_batches: int
    micro_rows: int
    updates_a_launch: int = 1  # the most that the host sends at once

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
    verdicts = agreed_verdicts(Workload.of(config))
    announce(Workload.of(config), verdicts)
    return with_kernels(config, passed(verdicts))


def agreed_verdicts(workload: Workload) -> list[Verdict]:
    """A kernel passes only if it does on every host. All hosts must call it."""
    own = {verdict.kernel: verdict for verdict in judge_kernels(workload)}
    # A cluster may allow a card only one process. cuDNN, and what the user has named, are then tried in this one.
    trusted = [*named_kernels(workload.model), "cudnn"]
    if untried := [kernel for kernel, verdict in own.items() if verdict.outcome == "untried" and kernel in trusted]:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # as when the plain model does not fit; they stay untried
            own |= {verdict.kernel: verdict for verdict in Trial(workload, taken=[]).verdicts(untried)}
    hosts = [[Verdict(*fields) for fields in host] for host in parallel.gather(sorted(own.values()))]
    worst = [
        max(each, key=lambda verdict: (verdict.is_broken, verdict.outcome != "passed"))
        for each in zip(*hosts, strict=True)
    ]
    return sorted(worst, key=lambda verdict: KERNELS.index(verdict.kernel))


def layout_for_devices(config: Config, vocab_size: int) -> Layout:
    """`choose_layout` for the devices at hand. All hosts must call it."""
    device = jax.local_devices()[0]
    memory = min(parallel.gather(memory_limit(device) or 0))
    layout = choose_layout(config, vocab_size, jax.device_count(), memory, device.platform)
    return layout._replace(updates_a_launch=updates_a_launch(config, vocab_size, jax.device_count(), device.platform))


def updates_a_launch(config: Config, vocab_size: int, devices: int, platform: str) -> int:
    """On a GPU, a small model's single updates would wait for the host."""
    fitting = int(FLOPS_A_LAUNCH * devices / update_flops(config, vocab_size)) if platform == "gpu" else 1
    return max(1, min(fitting, MOST_UPDATES_A_LAUNCH))


def choose_layout(config: Config, vocab_size: int, devices: int, memory: int | None, platform: str = "gpu") -> Layout:
    """The fewest micro-batches that `train.micro_batch_tokens`, or else `memory` bytes per device, allows."""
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
    """The bytes of weights, gradients and optimizer state on one device, which no micro-batch size changes."""
    train, shapes = config.train, param_shapes(Transformer(config.model, vocab_size))
    with_lora = jax.eval_shape(lambda params: with_adapters(params, train), shapes)
    # A user's own parts may have weights that `train.freeze` names and the stock model lacks.
    names = names_of(with_lora) if config.model.custom else trained_names(shapes, train)
    total, trained, embedding = (
        sum(x.size for x in jax.tree.leaves(part))
        for part in (with_lora, select(with_lora, names), shapes["embedding"])
    )
    # A user's own objective may read the weights itself, so `build_training` leaves them all in float32.
    frozen_size = 4 if train.objective == "custom" else compute_dtype(config.model).itemsize
    state = 12 * trained + frozen_size * (total - trained)  # a trained weight has two moments, all three in float32
    working = (4 + 4) * trained + 2 * total  # a micro-batch's gradients, their sum, and the weights in 16 bits
    if train.shard_weights:  # Only the embedding and about two layers are whole at any time.
        layers = config.model.num_layers + config.model.decoder_layers
        working = 8 * trained // devices + 6 * (embedding + 2 * (total - embedding) // layers)
    return WORKSPACE_BYTES + working + (state // devices if train.is_sharded else state)


@functools.cache
def peak_flops(dtype: str) -> float | None:
    """The peak FLOP/s of all devices, for the MFU. None if any is of an unknown kind. All hosts must call it."""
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
            "the device ran out of memory; set or lower train.micro_batch_tokens, the number of tokens that a "
            "device processes at once, or set model.remat. Neither changes the batch size"
        ) from error
