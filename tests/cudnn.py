"""Lets a CPU take the path of cuDNN's attention, with XLA's form of the same call in the kernel's place."""

import types

import jax

from t2t_jax.kernels import attention
from t2t_jax.training import attention_choice

REAL = jax.nn.dot_product_attention
FAULTS = {
    "ignores the mask": lambda q, k, v, mask: REAL(q, k, v),
    "has a wrong gradient": lambda q, k, v, mask: REAL(q, jax.lax.stop_gradient(k), v, mask=mask),
    "gives NaN": lambda q, k, v, mask: REAL(q, k, v, mask=mask) * float("nan"),
    "crashes": lambda q, k, v, mask: [][0],
}


def card(name="NVIDIA H100 80GB HBM3", capability="9.0"):
    return types.SimpleNamespace(platform="gpu", device_kind=name, compute_capability=capability)


def pretend(monkeypatch, fault=None):
    def kernel(q, k, v, mask, implementation):
        assert implementation == "cudnn"
        return FAULTS[fault](q, k, v, mask) if fault else REAL(q, k, v, mask=mask)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    monkeypatch.setattr(attention_choice, "why_not_fused", lambda *args: attention.why_not_fused(*args[:2], card()))
