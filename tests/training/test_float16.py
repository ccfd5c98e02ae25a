import functools

import jax
import numpy as np
import optax
import pytest

import t2t_jax
from t2t_jax import Config, InputError
from t2t_jax.data.packing import random_batch
from t2t_jax.devices import parallel
from t2t_jax.training import loss_scale
from t2t_jax.training.loss_scale import FLOOR, LossScale, first_scale
from t2t_jax.training.step import Custom
from t2t_jax.training.update import build_training
from tests.support import SMALL, V, assert_close, assert_same_run, logged, small_model, tiny_config

slow = pytest.mark.slow
BATCH = random_batch(8, (12, 12), V)
SMOOTH = {"activation": "swish"}  # at the kink of a ReLU, rounding changes a whole gradient
_, PARAMS = small_model()


@pytest.mark.parametrize(
    ("before", "loss_is_finite", "was_made", "after"),
    [
        ((16, 5), True, True, (16, 6, False)),
        ((16, 999), True, True, (32, 0, False)),
        ((16, 999), True, False, (8, 0, True)),
        ((16, 5), False, False, (16, 0, False)),
        ((FLOOR, 5), True, False, (FLOOR, 0, False)),
    ],
)
def test_the_scale_doubles_after_1000_steady_updates_and_halves_on_an_overflow(before, loss_is_finite, was_made, after):
    assert LossScale(*before, False).after_update(np.bool_(loss_is_finite), np.bool_(was_made)) == after


@slow
@pytest.mark.parametrize("objective", ["cross_entropy", "simcut", "rdrop"])
def test_a_scaled_update_over_devices_and_micro_batches_equals_float32s_and_an_overflow_changes_no_weight(objective):
    def updater(dtype):
        config = Config(
            model=SMALL | SMOOTH | {"dtype": dtype}, train={"objective": objective, "shard_optimizer": True}
        )
        training = build_training(config, V, parallel.make_mesh(jax.devices()[:2]), 2, Custom(optimizer=optax.sgd(1.0)))
        return lambda value: jax.device_get(
            training.step(training.start(PARAMS), BATCH, first_scale(config.model, {"value": value, "steady": 0}))
        )

    in_float16, (wanted, wanted_sums, no_scale) = updater("float16"), updater("float32")(16)
    state, sums, scale = in_float16(16)
    assert no_scale is None and scale == (16, 1, False)
    assert sums.loss == pytest.approx(wanted_sums.loss, rel=1e-3)
    assert_close(state, wanted, atol=1e-3)

    state, too_high, scale = in_float16(2**22)
    assert scale == (2**21, 0, True) and state.skipped == 1 and np.isnan(too_high.grad_norm)
    assert too_high._replace(grad_norm=sums.grad_norm) == sums._replace(overflowed=True)
    assert_close(state.params, PARAMS, atol=0)


@slow
def test_a_loss_scale_in_a_callers_own_step_saves_gradients_that_float16_would_lose():
    optimizer = optax.sgd(1.0)

    def change(dtype, loss_scale):
        model, _ = small_model(dtype=dtype, **SMOOTH)
        step = jax.jit(functools.partial(t2t_jax.train_step, model=model, optimizer=optimizer))
        state, _ = step(t2t_jax.init_state(PARAMS, optimizer), BATCH, jax.random.key(0), loss_scale=loss_scale)
        return jax.tree.map(np.subtract, state.params["encoder_0"], PARAMS["encoder_0"])

    assert_close(change("float16", 16.0), change("float32", 1.0), atol=1e-3)
    assert not any(x.any() for x in jax.tree.leaves(change("float16", 2.0**-40)))


@slow
@pytest.mark.usefixtures("own_updates")
def test_overflows_lower_the_scale_while_the_run_goes_on_and_it_resumes_to_the_bit(
    corpus, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**18)
    monkeypatch.setattr(loss_scale, "GROW_AFTER", 4)
    config = tiny_config(corpus, "model.dtype=float16", "train.steps=30", "train.max_skipped=2")
    results = t2t_jax.train(config, whole := tmp_path / "whole")
    scales = [2.0**18, *logged(whole, "loss_scale").values()]
    overflows = [step for step in range(1, 31) if scales[step] < scales[step - 1]]
    assert overflows[:3] == [1, 2, 3] and results["skipped_updates"] == len(overflows)
    assert [step for step, norm in logged(whole, "grad_norm").items() if norm is None] == overflows
    assert set(np.diff(np.log2(scales))) == {-1, 0, 1}
    assert logged(whole)[30] < logged(whole)[1] and "WARNING" not in caplog.text
    assert logged(whole, "learning_rate")[30] == pytest.approx(
        config.train.learning_rate * (3 / (30 - len(overflows))) ** 0.5
    )

    resumed = tmp_path / "resumed"
    for steps in (3, 18, 30):
        t2t_jax.train(config.replace({"train.steps": steps}), resumed)
    assert_same_run(resumed, whole)
    assert logged(resumed, "loss_scale") == logged(whole, "loss_scale")


@slow
@pytest.mark.usefixtures("own_updates")
def test_an_overflow_at_the_floor_is_divergence(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**24)
    monkeypatch.setattr(loss_scale, "FLOOR", 2.0**21)
    config = tiny_config(corpus, "model.dtype=float16", "train.max_skipped=2", "train.checkpoint_every=3")
    with pytest.raises(InputError, match=r"2 updates in a row were not finite.*checkpoint, step 3"):
        t2t_jax.train(config, tmp_path)


@slow
def test_a_run_goes_on_in_float16_and_back_again(corpus, copy):
    t2t_jax.train(tiny_config(corpus, "train.steps=12", "model.dtype=float16"), copy)
    assert t2t_jax.train(tiny_config(corpus, "train.steps=14"), copy)["skipped_updates"] == 0
    assert logged(copy, "loss_scale") == {11: 16, 12: 16}
