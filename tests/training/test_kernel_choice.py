"""Which GPU kernels a run takes: the trial, its faults, and whole runs through Triton's interpreter."""

import functools
import json
import shutil
import sys

import jax
import optax
import pytest

import t2t_jax
from t2t_jax import Config, InputError
from t2t_jax.devices import parallel
from t2t_jax.kernels import needs
from t2t_jax.kernels.needs import FUSED_KERNELS, Workload
from t2t_jax.training import kernel_choice
from t2t_jax.training.kernel_choice import suited_kernels
from t2t_jax.training.layout import settle_for_devices
from tests import cudnn
from tests.support import SMALL, V, batch_of, logged, small_model, tiny_config

CONFIG = Config(
    model=SMALL | {"dtype": "bfloat16", "dropout": 0.1},
    vocab={"size": V},
    data={"max_length": 12},
    train={"batch_tokens": 72},
)
A100, T4 = cudnn.card("A100", "8.0"), cudnn.card("Tesla T4", "7.5")


def chosen(config=CONFIG):
    return needs.named_kernels(settle_for_devices(config).model)


@pytest.mark.parametrize(
    ("kernel", "changes", "device", "reason"),
    [
        ("cudnn", {"model.dtype": "float32"}, A100, "needs model.dtype = 'bfloat16'"),
        ("cudnn", {"model.d_model": 512, "model.num_heads": 1}, cudnn.card(), "at most 256, not 512"),
        ("cudnn", {"model.d_model": 512}, A100, "at most 128, not 256"),
        ("cudnn", {"model.d_model": 12}, A100, "multiple of 8"),
        ("cudnn", {"data.max_target_length": 11}, A100, "an even data.max_length"),
        ("cudnn", {}, T4, "newer card, not a Tesla T4"),
        ("triton", {}, T4, "newer card, not a Tesla T4"),
        ("triton", {"model.d_k": 1024}, A100, "at most 512"),
        ("triton", {"model.custom": "attention=Local"}, A100, "this one has attention=Local"),
        ("residual", {"model.attention_dropout": 0.1}, A100, "without attention_dropout"),
        ("feed_forward", {"model.activation": "gelu"}, A100, "ReLU or SwiGLU"),
        ("feed_forward", {"model.d_ff": 20}, A100, "multiples of 8"),
        ("loss", {"model.dtype": "float16"}, A100, "bfloat16's range"),
        ("loss", {"train.objective": "rdrop"}, A100, "the paper's objective"),
    ],
)
def test_where_a_kernel_cannot_work_auto_is_told_why_and_naming_it_is_refused(
    monkeypatch, kernel, changes, device, reason
):
    monkeypatch.setattr(needs, "has_triton", lambda: True)
    to_try, unsuited = suited_kernels(Workload.of(CONFIG.replace(changes)), device)
    assert kernel not in to_try and reason in next(each.reason for each in unsuited if each.kernel == kernel)
    with pytest.raises(InputError, match=reason):
        suited_kernels(Workload.of(needs.with_kernels(CONFIG.replace(changes), [kernel])), device)


def test_a_cpu_takes_no_kernel_and_starts_no_trial(monkeypatch):
    monkeypatch.delattr(kernel_choice, "try_kernels")
    assert chosen() == []


def test_without_triton_auto_takes_cudnn_says_why_and_keeps_the_verdict(monkeypatch, caplog):
    cudnn.pretend(monkeypatch)
    caplog.set_level("INFO", "t2t_jax")
    assert chosen() == ["cudnn"]
    assert "kernels: cudnn attention (cudnn: is right, and saves 50.0%; triton, " in caplog.text
    assert "loss: needs Triton" in caplog.text
    monkeypatch.setattr(kernel_choice, "_run_trial", lambda *_: [kernel_choice.Verdict("cudnn", "slower", "")])
    assert chosen() == ["cudnn"] and chosen(CONFIG.replace({"model.num_heads": 1})) == []


@pytest.mark.slow
def test_a_kernel_that_is_slower_is_taken_only_by_name(monkeypatch, caplog):
    cudnn.pretend(monkeypatch, seconds=(4, 5))
    caplog.set_level("INFO", "t2t_jax")
    assert chosen() == [] and "cudnn: takes 25.0% longer" in caplog.text
    assert chosen(CONFIG.replace({"model.attention_kernel": "cudnn"})) == ["cudnn"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", cudnn.FAULTS)
def test_a_broken_kernel_is_passed_over_with_a_warning(monkeypatch, caplog, fault):
    cudnn.pretend(monkeypatch, fault)
    assert chosen() == []
    assert ("fails on this card" if fault == "crashes" else "gives other results") in caplog.text


def test_a_broken_kernel_that_was_asked_for_is_an_error(monkeypatch):
    cudnn.pretend(monkeypatch, "crashes")
    with pytest.raises(InputError, match="fails on this card"):
        chosen(CONFIG.replace({"model.attention_kernel": "cudnn"}))


@pytest.mark.slow
def test_one_host_on_which_a_kernel_is_broken_decides_for_all(monkeypatch):
    cudnn.pretend(monkeypatch)
    monkeypatch.setattr(parallel, "gather", lambda own: [own, [(kernel, "wrong", "gives NaN") for kernel, *_ in own]])
    assert chosen() == []


@pytest.mark.slow
def test_where_no_second_process_can_use_the_card_cudnn_is_tried_in_the_first(monkeypatch, caplog):
    cudnn.pretend(monkeypatch, has_triton=True, in_child=True)
    monkeypatch.setattr(sys, "executable", "false")
    assert chosen() == ["cudnn"]
    assert "loss: could not be tried in a second process (its trial exited with status 1)" in caplog.text


IN_THE_TRIALS_PROCESS = """
import dataclasses, os, jax, pytest
from tests import cudnn, interpreter
from t2t_jax.kernels.triton import launch, residual
patch = pytest.MonkeyPatch()
cudnn.pretend(patch)
interpreter.interpret(patch)
def run(call, *arguments):
    name = call.kernel.__name__
    assert jax.config.values["jax_cuda_visible_devices"] == "0"
    {fault}
    return interpreter.run(call, *arguments)
launch.run = run
"""
PLANTED = {
    "none": ("", None, None),
    "wrong dropout": ("residual.THIRD_MULTIPLIER = residual.FIRST_MULTIPLIER", "residual", "gives other results"),
    "sees the future": (
        "call = call._replace(sizes=dataclasses.replace(call.sizes, causal=False)) if 'attention' in name else call",
        "triton",
        "gives other results",
    ),
    "abort": ("name == 'attention_backward' and os.abort()", "triton", "its trial was ended by signal 6"),
}


def plant(monkeypatch, folder, fault):
    """The fault is in the trial's own process."""
    cudnn.pretend(monkeypatch, has_triton=True, in_child=True)
    (folder / "sitecustomize.py").write_text(IN_THE_TRIALS_PROCESS.format(fault=fault))
    monkeypatch.syspath_prepend(folder)


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", ["none", "wrong dropout", "sees the future"])
def test_a_planted_fault_costs_only_its_own_kernel(monkeypatch, tmp_path, caplog, name):
    fault, lost, message = PLANTED[name]
    plant(monkeypatch, tmp_path, fault)
    assert chosen() == ["cudnn" if lost == "triton" else "triton", *(each for each in FUSED_KERNELS if each != lost)]
    assert f"{lost}: {message}" in caplog.text if lost else "WARNING" not in caplog.text


ONE_SMALL_LAYER = ["train.steps=4", "train.batch_tokens=256", "train.checkpoint_every=2", "train.average_last=1"]


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted", "own_updates")
def test_a_run_survives_a_trial_that_crashes_and_trains_without_that_kernel(monkeypatch, tmp_path, caplog, corpus):
    plant(monkeypatch, tmp_path, PLANTED["abort"][0])
    t2t_jax.train(tiny_config(corpus, *ONE_SMALL_LAYER, "model.dtype=bfloat16"), tmp_path / "run", test=False)
    assert "kernels: cudnn attention + feed_forward + loss + residual" in caplog.text
    assert "triton: fails on this card (its trial was ended by signal 6" in caplog.text
    assert list(logged(tmp_path / "run")) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_trial_that_hangs_is_ended(monkeypatch, tmp_path):
    cudnn.pretend(monkeypatch, in_child=True)
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(kernel_choice, "TRIAL_SECONDS", 1)
    [verdict] = kernel_choice.try_kernels(Workload.of(CONFIG), ["triton"])
    assert verdict.outcome == "untried" and "had not ended after 1 s" in verdict.reason


FAST_RECIPE = ["model.pre_norm=true", "model.norm=rms", "model.positions=rotary", "model.gated=true"]
FAST_RECIPE += ["model.activation=swish", "train.optimizer=muon"]
PLAIN = {"model.attention_kernel": "plain", "model.fused_kernels": ()}


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted", "own_updates")
@pytest.mark.parametrize("recipe", [[], FAST_RECIPE], ids=["paper", "fast"])
def test_a_run_has_the_same_losses_with_the_kernels_and_resumes_with_or_without(monkeypatch, tmp_path, corpus, recipe):
    cudnn.pretend(monkeypatch, has_triton=True)
    config = tiny_config(corpus, *ONE_SMALL_LAYER, *recipe, "model.dtype=bfloat16")
    for name, settings in {"plain": PLAIN, "kernels": {}}.items():
        t2t_jax.train(config.replace(settings), tmp_path / name, test=False)
    wanted, found = logged(tmp_path / "plain"), logged(tmp_path / "kernels")
    assert found == pytest.approx(wanted, abs=0.01) and found != wanted and wanted[4] < wanted[1] - 0.05
    assert (
        json.loads((tmp_path / "kernels" / "config.json").read_text())["config"]["model"]["attention_kernel"] == "auto"
    )

    for name, settings in {"plain": {}, "kernels": PLAIN}.items():
        for later in ("checkpoints/4", "model"):
            shutil.rmtree(tmp_path / name / later)
        (tmp_path / name / "results.json").unlink()
        t2t_jax.train(config.replace(settings), tmp_path / name, test=False)
        assert logged(tmp_path / name) == pytest.approx(wanted, abs=0.01)


def own_step(model):
    return functools.partial(t2t_jax.train_step, model=model, optimizer=optax.sgd(0.1))


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted")
def test_train_step_takes_the_kernels_in_a_users_loop_and_tries_them_once(monkeypatch):
    model, params = small_model(dtype="bfloat16", dropout=0.1)
    state, key = t2t_jax.init_state(params, optax.sgd(0.1)), jax.random.key(0)
    shards = jax.tree.map(lambda x: x.reshape(2, 2, -1), batch_of([3, 5, 0, 9]))

    def mapped():
        return jax.pmap(functools.partial(own_step(model), axis_name="rows"), "rows", in_axes=(None, 0, None))

    wanted = mapped()(state, shards, key)[1].loss[0]
    cudnn.pretend(monkeypatch, has_triton=True)
    assert float(mapped()(state, shards, key)[1].loss[0]) == pytest.approx(float(wanted), rel=0.01)
    monkeypatch.delattr(kernel_choice, "try_kernels")
    longer = jax.tree.map(lambda x: x.reshape(2, 2, -1), batch_of([3, 5, 0, 11]))
    assert str(jax.make_jaxpr(mapped())(state, longer, key)).count("pure_callback") == 2 * (3 + 5) + 2 + 1


def test_train_step_says_why_it_takes_no_kernel_where_xla_would_split_the_rows(monkeypatch, caplog):
    cudnn.pretend(monkeypatch, has_triton=True)
    caplog.set_level("INFO", "t2t_jax")
    model, params = small_model(dtype="bfloat16")
    jax.eval_shape(own_step(model), t2t_jax.init_state(params, optax.sgd(0.1)), batch_of([3, 5]), jax.random.key(0))
    assert "because XLA cannot split them over several GPUs; call it with axis_name" in caplog.text
