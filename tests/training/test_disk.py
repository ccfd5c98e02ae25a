"""What a run stores, and whether it fits on its disk."""

import shutil
import subprocess
import types

import jax
import pytest

import t2t_jax
from t2t_jax import InputError
from t2t_jax.base import files
from t2t_jax.training import disk
from t2t_jax.training.signals import Interrupted
from tests.support import assert_close, assert_same_run, tiny_command, tiny_config
from tests.training.accidents import Killed, signal_before, snapshot

OFTEN = "train.checkpoint_every=2", "train.keep_checkpoints=4", "train.average_last=4"


def resumable(run):
    return sorted(int(folder.parent.name) for folder in run.glob("checkpoints/*/optimizer"))


@pytest.fixture(scope="module")
def averaged(corpus, tmp_path_factory):
    t2t_jax.train(tiny_config(corpus, *OFTEN), folder := tmp_path_factory.mktemp("averaged"))
    return folder


def test_only_the_two_newest_checkpoints_keep_the_optimizers_state_and_all_are_averaged(averaged):
    assert resumable(averaged) == [8, 10]
    tables = [t2t_jax.load(averaged / "checkpoints" / str(n)).params["embedding"]["table"] for n in (4, 6, 8, 10)]
    assert_close(t2t_jax.load(averaged).params["embedding"]["table"], sum(tables) / 4)


@pytest.mark.slow
def test_a_run_resumes_from_the_checkpoint_before_a_damaged_one_and_says_why_not_from_older(
    averaged, tmp_path, refuses
):
    run = shutil.copytree(averaged, tmp_path / "run")
    (run / "results.json").unlink()
    shutil.rmtree(run / "checkpoints" / "10" / "optimizer")
    refuses(run, "checkpoints/10: is damaged", "train", "--workdir", run)
    shutil.rmtree(run / "checkpoints" / "10")
    t2t_jax.train(None, run)
    assert_same_run(run, averaged)

    for lost in ("checkpoints/10", "checkpoints/8", "model"):
        shutil.rmtree(run / lost)
    (run / "results.json").unlink()
    refuses(run, "only a run's two newest checkpoints keep the optimizer's state", "train", "--workdir", run)


@pytest.mark.slow
def test_a_save_on_a_signal_and_a_crash_while_dropping_state_change_nothing(corpus, averaged, tmp_path, monkeypatch):
    def crash(folder, remove_folder=files.remove_folder):
        if folder.name == "optimizer":
            (folder / "_METADATA").unlink()
            raise Killed
        remove_folder(folder)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(files, "remove_folder", crash)
        t2t_jax.train(tiny_config(corpus, *OFTEN), tmp_path)
    with pytest.raises(Interrupted):
        t2t_jax.train(None, tmp_path, callbacks=signal_before(9))
    assert resumable(tmp_path) == [8, 9]
    t2t_jax.train(None, tmp_path)
    assert resumable(tmp_path) == [8, 10]
    assert_same_run(tmp_path, averaged)


def set_free(monkeypatch, free, total=10**12):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=total, free=free))


def test_a_run_that_cannot_fit_is_refused_with_both_sizes_and_keeps_its_data(corpus, tmp_path, monkeypatch, cli):
    set_free(monkeypatch, 300_000)
    error = cli(*tiny_command(corpus, tmp_path), status=2).err
    assert "MB more of disk, but only 0.3 MB are free" in error and "train.keep_checkpoints" in error
    assert (tmp_path / "data" / "manifest.json").exists() and not (tmp_path / "checkpoints").exists()


def test_a_finished_run_that_cannot_be_extended_is_left_as_it_was(copy, monkeypatch):
    set_free(monkeypatch, 300_000)
    before = snapshot(copy)
    with pytest.raises(InputError, match="more of disk"):
        t2t_jax.train({"train.steps": 100}, copy)
    assert snapshot(copy) == before


def test_a_file_system_that_reports_no_size_is_not_taken_for_full(tmp_path, monkeypatch):
    set_free(monkeypatch, 0, total=0)
    assert disk.free_bytes(tmp_path) is None


@pytest.mark.slow
def test_the_plan_counts_the_kept_weights_three_optimizer_states_and_frozen_weights_once():
    big, weights = t2t_jax.load_config("big_ende"), 4 * 214_171_648
    # Twenty are kept, one more after a signal, and one is being written. Adam has two moments.
    assert disk.planned_bytes(big) == pytest.approx((22 + 3 * 2) * weights, rel=0.01)
    assert disk.planned_bytes(big.replace({"train.select": "valid_loss"})) == pytest.approx(48 * weights, rel=0.01)
    assert disk.planned_bytes(big.replace({"train.steps": 600})) == pytest.approx(6 * weights, rel=0.01)
    assert 2 * weights < disk.planned_bytes(big.replace({"train.lora_rank": 1})) < 2.2 * weights


@pytest.fixture
def small_disk(tmp_path):
    """A real file system, and a function that leaves it with so many bytes free."""
    (folder := tmp_path / "disk").mkdir()
    if not shutil.which("mount") or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "t", folder]).returncode:
        pytest.skip("mounting a tmpfs is not permitted")

    def leave(free):
        subprocess.run(["mount", "-o", f"remount,size={shutil.disk_usage(folder).used + free}", folder], check=True)

    yield folder, leave
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["train.optimizer=muon"],
        ["train.select=valid_loss", "train.eval_every=3", "train.average_last=2", "data.holdout=5"],
        ["train.lora_rank=2"],
        ["train.freeze=encoder"],
    ],
    ids=lambda settings: settings[0],
)
def test_on_a_real_disk_a_run_that_just_fits_can_be_stopped_resumed_and_finished(
    corpus, small_disk, tmp_path, monkeypatch, settings
):
    wide = "model.d_model=128", "model.d_ff=1024"  # so that the weights, and not the margins, fill the disk
    (folder, leave), options, estimates = small_disk, {}, []
    if "lora" in settings[0] or "freeze" in settings[0]:
        t2t_jax.prepare(config := tiny_config(corpus, *wide), tmp_path / "data")
        vocabulary = t2t_jax.Vocabulary((tmp_path / "data" / "data" / "vocab.model").read_bytes())
        params = t2t_jax.init_params(t2t_jax.Transformer(config.model, len(vocabulary)), jax.random.key(0))
        t2t_jax.Translator(config, vocabulary, params).save(tmp_path / "initial")
        options, settings = {"init_from": tmp_path / "initial"}, [*settings, "train.select=last"]
    estimate = disk.bytes_to_come
    monkeypatch.setattr(disk, "bytes_to_come", lambda *run: estimates.append(estimate(*run)) or estimates[-1])

    config = tiny_config(corpus, *wide, *OFTEN, "train.steps=14", *settings)
    leave(1_000_000)
    with pytest.raises(InputError, match=r"needs up to \d+\.\d MB more of disk, but only [01]\.\d MB are free"):
        t2t_jax.train(config, folder / "run", **options)
    leave(estimates[0])
    with pytest.raises(Interrupted):
        t2t_jax.train(config, folder / "run", callbacks=signal_before(11), **options)
    assert t2t_jax.train(config, folder / "run", **options)["steps"] == 14
    assert shutil.disk_usage(folder).used > 0.5 * estimates[0]
