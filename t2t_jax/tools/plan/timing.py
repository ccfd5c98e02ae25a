"""How long a compiled program would take on GPUs, from their published figures and profiles of an H100."""

from typing import NamedTuple

from t2t_jax.devices.hardware import Card, Link
from t2t_jax.tools.plan.hlo import Collective, Kernel, Program

# The published overhead of launching one kernel. It is counted for every kernel, even inside a CUDA graph, because the
# GPU still needs time to start and finish each one, and `_kernel_seconds` does not include that.
LAUNCH_SECONDS = 2.6e-6
COLLECTIVE_START_SECONDS = 8.4e-6  # the fixed latency that NCCL's own cost model gives a ring collective
LINK_PAYLOAD_SHARE = 0.8  # The rest of a link's bandwidth is protocol overhead.


class Shares(NamedTuple):
    """The fractions of a GPU's peak bandwidth and peak FLOP rate that a kind of kernel reaches."""

    bandwidth: float
    arithmetic: float


# Measured with the base and big models on an H100. The FLOP rates of the last two are low because cuDNN's attention
# spends much time on masks, and our Triton kernels do other work beside their matrix products.
REACHED = {"xla": Shares(0.8, 0.72), "cudnn": Shares(0.8, 0.13), "triton": Shares(0.7, 0.4)}


class StepSeconds(NamedTuple):
    """The parts of an update's time. They are assumed not to overlap."""

    kernels: float
    launches: float
    collectives: float


def gpu_seconds(program: Program, card: Card, cards: int) -> StepSeconds:
    kernels = [kernel for kernel in program.each_kernel() if not kernel.is_collective]
    collectives = list(program.each_collective()) if cards > 1 else []
    return StepSeconds(
        kernels=sum((kernel.runs * _kernel_seconds(kernel, card) for kernel in kernels), 0.0),
        launches=LAUNCH_SECONDS * sum(kernel.runs for kernel in kernels),
        collectives=sum((each.runs * _ring_seconds(each, card.link, cards) for each in collectives), 0.0),
    )


def product_rate(card: Card, dtype: str) -> float:
    """In FLOP/s. A type that the card's matrix units lack is computed in float32."""
    rate = getattr(card.peak, dtype, None) or card.peak.float32
    assert rate is not None
    return rate


def _kernel_seconds(kernel: Kernel, card: Card) -> float:
    """A kernel waits for memory or for arithmetic, whichever is slower."""
    arithmetic = sum(flops / product_rate(card, dtype) for dtype, flops in kernel.flops.items())
    reached = REACHED[kernel.maker]
    return max(kernel.bytes / card.bandwidth / reached.bandwidth, arithmetic / reached.arithmetic)


def _ring_seconds(collective: Collective, link: Link, cards: int) -> float:
    """In each step, every card passes its share of the array on to the next card."""
    steps, share = cards - 1, collective.bytes / cards
    if collective.kind == "all-reduce":  # a reduce-scatter, and then an all-gather
        steps *= 2
    elif collective.kind == "collective-permute":
        steps, share = 1, collective.bytes
    return COLLECTIVE_START_SECONDS + steps * (link.latency + share / (LINK_PAYLOAD_SHARE * link.bandwidth))
