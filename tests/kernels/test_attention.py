import types

import jax
import pytest

from t2t_jax import Config, InputError, cross_entropy
from t2t_jax.data.packing import random_batch
from t2t_jax.devices import parallel
from t2t_jax.devices.hardware import published_peak, training_dtype
from t2t_jax.training import attention_choice
from t2t_jax.training.attention_choice import choose_attention, fused_obstacle
from t2t_jax.training.layout import settle_dtype, settle_for_devices
from tests import cudnn
from tests.support import ROTARY, SMALL, V, assert_close, slow, small_model

CONFIG = Config(model=SMALL | {"dtype": "bfloat16"}, data={"max_length": 12}, train={"batch_tokens": 120})


@pytest.mark.parametrize("settings", [{}, *slow(ROTARY)])
def test_the_fused_path_equals_the_plain_one_in_value_and_gradient_on_packed_rows(monkeypatch, settings):
    cudnn.pretend(monkeypatch)
    batch = random_batch(3, (8, 10), V)

    def run(kernel):
        model, params = small_model(attention_kernel=kernel, attention_bias=True, **settings)
        return jax.jit(
            jax.value_and_grad(lambda p: cross_entropy(model.apply({"params": p}, *batch, True), batch.target).loss)
        )(params)

    assert_close(run("cudnn"), run("plain"), atol=1e-4)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        (cudnn.card("Tesla T4", "7.5"), "float16"),
        (cudnn.card("Tesla V100-SXM2-16GB", "7.0"), "float16"),
        (cudnn.card("NVIDIA A100-SXM4-40GB", "8.0"), "bfloat16"),
        (cudnn.card("NVIDIA H200", "9.0"), "bfloat16"),
        (types.SimpleNamespace(platform="tpu", device_kind="TPU v5 lite"), "bfloat16"),
    ],
)
def test_auto_is_a_type_that_the_device_has(device, dtype):
    assert training_dtype(device) == settle_dtype(Config(), device).model.dtype == dtype
    assert published_peak(device, dtype) > 1e12


@pytest.mark.parametrize(
    ("changes", "device", "reason"),
    [
        ({"model.dtype": "float32"}, cudnn.card(), "needs model.dtype = 'bfloat16'"),
        ({"model.d_model": 512, "model.num_heads": 1}, cudnn.card(), "at most 256, not 512"),
        ({"model.d_model": 512}, cudnn.card("A100", "8.0"), "at most 128, not 256"),
        ({"model.d_model": 12}, cudnn.card(), "multiple of 8"),
        ({"data.max_target_length": 11}, cudnn.card(), "an even data.max_length"),
        ({}, cudnn.card("Tesla T4", "7.5"), "newer card, not a Tesla T4"),
    ],
)
def test_where_cudnn_cannot_work_auto_is_told_why_and_an_explicit_choice_is_refused(changes, device, reason):
    assert reason in fused_obstacle(CONFIG.replace(changes), device)
    with pytest.raises(InputError, match=reason):
        fused_obstacle(CONFIG.replace(changes | {"model.attention_kernel": "cudnn"}), device)


def test_auto_takes_and_logs_a_fused_kernel_that_agrees(monkeypatch, caplog):
    cudnn.pretend(monkeypatch)
    caplog.set_level("INFO", "t2t_jax")
    assert settle_for_devices(CONFIG).model.attention_kernel == "cudnn"
    assert "attention: cudnn (it agrees" in caplog.text


@pytest.mark.parametrize("fault", cudnn.FAULTS)
def test_a_broken_kernel_is_passed_over_with_a_warning(monkeypatch, caplog, fault):
    cudnn.pretend(monkeypatch, fault)
    assert settle_for_devices(CONFIG).model.attention_kernel == "plain"
    assert ("fails on this device" if fault == "crashes" else "gives other results") in caplog.text


def test_a_broken_kernel_that_was_asked_for_is_an_error(monkeypatch):
    cudnn.pretend(monkeypatch, "crashes")
    with pytest.raises(InputError, match="fails on this device"):
        settle_for_devices(CONFIG.replace({"model.attention_kernel": "cudnn"}))


def test_one_host_on_which_the_fused_kernel_is_broken_decides_for_all(monkeypatch):
    cudnn.pretend(monkeypatch)
    monkeypatch.setattr(attention_choice, "fused_failure", lambda _: None)
    assert choose_attention(CONFIG).kernel == "cudnn"
    monkeypatch.setattr(parallel, "gather", lambda own: [own, "gives NaN"])
    assert choose_attention(CONFIG).kernel == "plain"
