import functools
import gzip
import json
import shutil
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import t2t_jax
from t2t_jax import InputError
from t2t_jax.data.packing import Cursor
from t2t_jax.data.prepared import Prepared
from t2t_jax.devices import parallel
from t2t_jax.model.transformer import param_shapes
from t2t_jax.store.checkpoints import mean_params, saved_steps
from t2t_jax.store.lock import locked
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.training import loop, monitor
from t2t_jax.training.layout import Layout
from tests.support import assert_close, assert_same_run, logged, tiny_command, tiny_config, weights, write_corpus


def tamper(monkeypatch, change):
    """Puts `change(real step, state, batch, scale)` in the place of the trainer's step."""
    compile_update = loop.compile_update
    monkeypatch.setattr(loop, "compile_update", lambda *args: functools.partial(change, compile_update(*args)))


def nan_at(steps):
    def change(step, state, batch, scale):
        if int(state.step) + 1 not in steps:
            return step(state, batch, scale)
        sound = jax.tree.map(jnp.copy, state.params)
        state, sums, scale = step(
            state._replace(params=jax.tree.map(lambda x: x * jnp.nan, state.params)), batch, scale
        )
        return state._replace(params=sound), sums, scale

    return change


@pytest.fixture(scope="module")
def extended(finished, tmp_path_factory):
    """The finished run, taken a step further: on a moved corpus, with another interval, and a peak of 1 FLOP/s."""
    folder = tmp_path_factory.mktemp("extended")
    config = tiny_config(write_corpus(folder, 100), "train.steps=11", "train.checkpoint_every=7")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor, "peak_flops", lambda dtype: 1.0)
        t2t_jax.train(config, run := shutil.copytree(finished, folder / "run"))
    return run


def test_a_run_learns_and_leaves_all_its_files(trained):
    results = json.loads((trained / "results.json").read_text())
    assert results["test"]["bleu"] > 90 and results["test"]["lines"] == 200
    assert results["devices"] == 4 and 0.85 < results["target_tokens"] / (250 * 1024) <= 1
    assert logged(trained)[250] < 1.2 < logged(trained)[50]
    assert logged(trained, "valid_perplexity")[250] == pytest.approx(np.exp(logged(trained, "valid_loss")[250]))
    assert any(b"valid_bleu" in file.read_bytes() for file in (trained / "tensorboard").iterdir())
    assert {file.name for file in (trained / "model").iterdir()} == {"config.json", "model.safetensors", "vocab.model"}


@pytest.mark.usefixtures("own_updates")  # so that the run of 4 steps does not borrow the update of `finished`
def test_4_steps_a_restart_and_6_equal_10_bit_for_bit(corpus, finished, tmp_path):
    t2t_jax.train(tiny_config(corpus, "train.steps=4", "train.checkpoint_every=3"), tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:  # as a run that was killed later leaves it
        metrics.write('{"step": 5, "loss": 0.0}\n{"step": 6, "lo')
    t2t_jax.train(tiny_config(corpus, "train.checkpoint_every=3"), tmp_path)
    assert_same_run(tmp_path, finished)
    assert list(logged(tmp_path)) == list(range(1, 11)) and saved_steps(tmp_path / "checkpoints") == [9, 10]
    assert logged(tmp_path, "grad_norm") == logged(finished, "grad_norm") and logged(finished, "grad_norm")[10] > 0
    assert logged(tmp_path, "epoch")[4] < logged(tmp_path, "epoch")[10]


def test_the_model_is_the_mean_of_the_last_checkpoints_and_a_short_run_averages_what_it_has(finished, tmp_path, cli):
    assert saved_steps(finished / "checkpoints") == [9, 10]
    shapes = param_shapes(t2t_jax.load(finished).model)
    ninth, tenth = (flatten_dict(mean_params(finished / "checkpoints", [step], shapes), sep="/") for step in (9, 10))
    assert not np.array_equal(ninth["embedding/table"], tenth["embedding/table"])
    assert_close(weights(finished), {name: (ninth[name] + tenth[name]) / 2 for name in ninth}, atol=1e-7)
    cli("average", finished, "--last", 7, "--output", tmp_path / "model")
    assert_close(weights(tmp_path), weights(finished), atol=0)
    assert "not an empty folder" in cli("average", finished, "--output", tmp_path / "model", status=2).err


def test_a_nan_at_step_3_is_skipped_and_counted(corpus, tmp_path, monkeypatch):
    tamper(monkeypatch, nan_at({3}))
    assert t2t_jax.train(tiny_config(corpus), tmp_path)["skipped_updates"] == 1
    assert [step for step, loss in logged(tmp_path).items() if loss is None] == [3]
    assert all(np.isfinite(x).all() for x in weights(tmp_path).values())


@pytest.mark.slow
def test_many_nans_in_a_row_stop_the_run_which_keeps_and_names_the_checkpoint_before_them(
    corpus, tmp_path, monkeypatch
):
    tamper(monkeypatch, nan_at(range(5, 99)))
    with pytest.raises(InputError, match=r"5 updates in a row were not finite.*last good checkpoint, step 3"):
        t2t_jax.train(tiny_config(corpus, "train.max_skipped=5", "train.checkpoint_every=3"), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [3]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(t2t_jax.load(tmp_path).params))


@pytest.mark.slow
def test_a_loss_far_above_that_of_guessing_fails_the_run_and_a_lower_rate_goes_on(corpus, copy, finished, cli):
    command = tiny_command(corpus, copy, "train.steps=14", "train.checkpoint_every=3")
    error = cli(*command, "--set=train.learning_rate=1000", status=2).err
    assert "diverged: the loss is" in error and f"good checkpoint, step 10 ({copy}/checkpoints/10)" in error
    assert saved_steps(copy / "checkpoints") == [9, 10] and not (copy / "results.json").exists()
    assert_close(weights(copy), weights(finished), atol=0)
    changes = json.loads(cli(*command, "--set=train.learning_rate=0.006", "--json").out)["changes"]
    assert [each["now"] for each in changes] == [14, 1000, 3, 0.006] and logged(copy)[14] < logged(copy)[1]


@pytest.mark.slow
@pytest.mark.parametrize("more", [["train.checkpoint_every=1"], ["train.steps=1", "data.holdout=4"]])
def test_a_checkpoint_whose_weights_prove_ruined_is_not_kept_as_a_good_one(corpus, tmp_path, more):
    with pytest.raises(InputError, match=r"diverged: the (validation )?loss is .* no good checkpoint"):
        t2t_jax.train(tiny_config(corpus, "train.learning_rate=1000", *more), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [] and not (tmp_path / "model").exists()


@pytest.mark.slow
@pytest.mark.parametrize("ruined", [4, 5])
def test_weights_that_turn_nan_are_divergence_and_no_fault_of_a_validation_line(corpus, tmp_path, monkeypatch, ruined):
    def ruin(step, *arguments):
        state, sums, scale = step(*arguments)
        factor = jnp.nan if int(state.step) == ruined else 1
        return state._replace(params=jax.tree.map(lambda x: x * factor, state.params)), sums, scale

    tamper(monkeypatch, ruin)
    with pytest.raises(InputError, match=r"diverged.*last good checkpoint, step 3"):
        t2t_jax.train(tiny_config(corpus, "data.holdout=4", "train.eval_every=5", "train.checkpoint_every=3"), tmp_path)


def test_running_out_of_memory_names_the_setting(corpus, tmp_path, monkeypatch):
    tamper(monkeypatch, lambda *_: jnp.zeros(2**46).block_until_ready())
    with pytest.raises(InputError, match=r"train\.micro_batch_tokens"):
        t2t_jax.train(tiny_config(corpus), tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.d_ff=32", "model.d_ff was 24 and is now 32"),
        ("train.optimizer=muon", "train.optimizer was adam"),
        ("vocab.size=390", "vocab.size was 400"),
        ("train.seed=1", "cannot resume, because train.seed was 0"),
        ("model.dropout=0.3", "has finished, but model.dropout was 0.1"),
        ("model.attention_kernel=cudnn", "needs a GPU"),
        ("train.steps=5", "already at step 10"),
    ],
)
def test_resuming_with_another_shape_is_refused_and_loses_nothing(corpus, copy, finished, override, message):
    with pytest.raises(InputError, match=message):
        t2t_jax.train(tiny_config(corpus, override), copy)
    for name in ("config.json", "results.json", "data/manifest.json"):
        assert (copy / name).read_bytes() == (finished / name).read_bytes()


def test_resuming_on_another_corpus_is_refused_but_a_moved_one_is_fine(copy, extended, tmp_path):
    with pytest.raises(InputError, match=r"another corpus \(100 pairs, now 99\)"):
        t2t_jax.train(tiny_config(write_corpus(tmp_path, 99)), copy)
    assert json.loads((extended / "results.json").read_text())["steps"] == 11


def test_a_run_that_has_begun_goes_on_only_with_its_own_data(corpus, copy, trained):
    shutil.rmtree(copy / "data")
    with pytest.raises(InputError, match="not the data that they were trained on"):
        t2t_jax.prepare(tiny_config(corpus), copy)
    shutil.copytree(trained / "data", copy / "data", dirs_exist_ok=True)
    with pytest.raises(InputError, match="is not what the checkpoints were trained on"):
        t2t_jax.prepare(tiny_config(corpus), copy)
    with pytest.raises(InputError, match=r"vocab\.model: is damaged or was replaced"):
        t2t_jax.average(copy)


def test_another_interval_keeps_as_many_checkpoints(extended):
    assert saved_steps(extended / "checkpoints") == [10, 11]


def test_init_from_brings_the_search_settings_that_the_config_leaves_out(corpus, trained, tmp_path):
    config = t2t_jax.load_config("finetune", ["decode.alpha=0.6"]).replace({"data.train": [corpus]})
    model = t2t_jax.load(trained)
    model.config = model.config.replace({"decode.alpha": 1.0, "decode.length_penalty": "power"})
    model.save(tmp_path / "model")
    t2t_jax.prepare(config, tmp_path / "run", init_from=tmp_path / "model")
    stored = WorkFolder(tmp_path / "run").stored_config()
    assert (stored.decode.alpha, stored.decode.length_penalty, stored.data.langs) == (0.6, "power", "en-de")


@pytest.mark.slow
def test_init_from_starts_at_step_0_with_the_models_weights_and_vocabulary(corpus, trained, tmp_path):
    config = t2t_jax.load_config("small", ["train.steps=1", "train.learning_rate=1e-6", "train.batch_tokens=512"])
    t2t_jax.train(config.replace({"data.train": [corpus], "data.holdout": 0}), tmp_path, init_from=trained)
    assert list(logged(tmp_path)) == [1]
    assert_close(weights(tmp_path), weights(trained))
    assert (tmp_path / "model" / "vocab.model").read_bytes() == (trained / "model" / "vocab.model").read_bytes()


def test_a_second_run_in_one_work_folder_is_refused(corpus, copy):
    with locked(copy), pytest.raises(InputError, match="another run is using"):
        t2t_jax.train(tiny_config(corpus), copy)


def test_a_damaged_checkpoint_or_token_file_is_named(corpus, copy):
    (tokens := copy / "data" / "source.ids").write_bytes((sound := tokens.read_bytes())[:-2])
    with pytest.raises(InputError, match=r"source\.ids: is damaged"):
        t2t_jax.train(tiny_config(corpus, "train.steps=11"), copy)
    tokens.write_bytes(sound)
    shutil.rmtree(copy / "checkpoints" / "10" / "params")
    with pytest.raises(InputError, match="checkpoints/10: is damaged"):
        t2t_jax.train(tiny_config(corpus), copy)


@pytest.mark.parametrize("device", ["gpu", "tpu"])
def test_an_accelerator_that_is_asked_for_and_missing_is_an_error(corpus, tmp_path, cli, device):
    assert "finds only cpu" in cli(*tiny_command(corpus, tmp_path / "run"), "--device", device, status=2).err
    assert not (tmp_path / "run").exists()


def test_the_first_log_line_lists_the_devices_and_results_go_to_standard_output(corpus, copy, trained, cli):
    printed = cli(*tiny_command(corpus, copy), "--json")
    assert printed.err.startswith("devices: 4 × cpu on 1 host")
    assert json.loads(printed.out) == json.loads((copy / "results.json").read_text())


def test_the_log_shows_mfu_memory_and_where_time_goes_and_its_speed_leaves_out_compiling(corpus, tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)

    def taking(seconds, function):
        def slow(*args):
            clock.now += seconds
            return function(*args)

        return slow

    monkeypatch.setattr(monitor, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    compile_update = loop.compile_update
    monkeypatch.setattr(loop, "compile_update", taking(70, lambda *args: taking(2, compile_update(*args))))
    monkeypatch.setattr(loop.Checkpoints, "save", taking(10, loop.Checkpoints.save))
    monkeypatch.setattr(monitor, "peak_flops", lambda dtype: 1e9)
    results = t2t_jax.train(tiny_config(corpus, "train.log_every=10", "train.checkpoint_every=5"), tmp_path)
    [line] = WorkFolder(tmp_path).read_metrics()
    assert results["train_seconds"] == 20 and line["tokens_per_second"] == results["target_tokens"] / 20
    assert line["mfu"] == pytest.approx(results["train_flops"] / 20 / 1e9) and line["peak_memory_bytes"] > 1e8
    assert [line[f"{kind}_share"] for kind in ("input", "compile", "validation", "save")] == [0, 0.7, 0, 0.1]


def test_mfu_is_at_most_1_although_the_peak_was_measured_too_low(extended):
    assert logged(extended, "mfu")[11] == 1


@pytest.mark.slow
def test_there_is_no_mfu_on_a_device_whose_peak_is_unknown(corpus, copy, monkeypatch, cli):
    monkeypatch.setattr(monitor, "peak_flops", lambda dtype: None)
    log = cli(*tiny_command(corpus, copy, "train.steps=11")).err
    assert "step 11/11" in log and "MFU" not in log and 11 not in logged(copy, "mfu")


@pytest.mark.slow
def test_a_profile_holds_the_steps_asked_for_and_changes_nothing(corpus, finished, tmp_path, cli):
    assert "1 ≤ FIRST ≤ LAST ≤ 10" in cli(*tiny_command(corpus, tmp_path), "--profile", "9:11", status=2).err
    cli(*tiny_command(corpus, tmp_path), "--profile", "5:7")
    [trace] = (tmp_path / "profile").rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert sorted(event["args"]["step_num"] for event in events if event.get("name") == "update") == ["5", "6", "7"]
    assert_same_run(tmp_path, finished)


def test_batches_go_to_the_devices_from_the_thread_that_runs_the_updates(finished, monkeypatch):
    """On a GPU, a transfer from another thread breaks the first run of a program with cuDNN's attention."""
    threads, work = set(), WorkFolder(finished)
    monkeypatch.setattr(parallel, "from_hosts", lambda *_: threads.add(threading.current_thread()))
    data, mesh = Prepared(work.data), parallel.make_mesh(jax.devices()[:1])
    with loop.device_batches(data.open_store(), data, work.stored_config(), Cursor(), mesh, Layout(1, 1)) as send:
        send(1)
    assert threads == {threading.current_thread()}
