"""A run knows all that its result depends on."""

import hashlib
import json
import shutil
from pathlib import Path

import jax
import pytest

import t2t_jax
from t2t_jax import InputError
from t2t_jax.config import loading
from t2t_jax.convert import fine_tuning
from t2t_jax.data import prepare as data_step
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.training.signals import Interrupted
from tests.data.support import tokens_file_id, training_pairs
from tests.support import ROOT, assert_same_run, tiny_command, tiny_config, write_corpus
from tests.training.accidents import Killed, at_step, signal_before, snapshot

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.raises(Interrupted):
        t2t_jax.train(tiny_config(corpus), folder, callbacks=signal_before(4))
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """The run of `finished`, at step 4."""
    return shutil.copytree(stopped_once, tmp_path / "stopped")


@pytest.fixture
def change_preset(tmp_path, monkeypatch):
    """As a later release would."""
    folder = shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.setattr(loading, "presets", lambda: {file.stem: file for file in folder.glob("*.toml")})

    def change(name, old, new):
        text = (folder / f"{name}.toml").read_text()
        assert old in text
        (folder / f"{name}.toml").write_text(text.replace(old, new))

    return change


@slow
def test_the_folder_alone_resumes_from_any_current_folder_and_without_its_files(finished, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    corpus = write_corpus(Path(), 100)
    with pytest.raises(Killed):
        t2t_jax.train(tiny_config(corpus), "run", callbacks=at_step(1, Killed()))
    monkeypatch.chdir(ROOT)
    with pytest.raises(Interrupted):
        t2t_jax.train(workdir=tmp_path / "run", callbacks=signal_before(4))
    (tmp_path / corpus[0]).unlink()
    printed = cli("train", "--workdir", tmp_path / "run", "--test", *write_corpus(tmp_path, 2, "test"))
    assert "resuming from step 4" in printed.err and "BLEU" in printed.out
    assert_same_run(tmp_path / "run", finished)


def test_the_folder_alone_must_hold_a_run(tmp_path, refuses):
    refuses(tmp_path, "holds no run to resume", "train", "--workdir", tmp_path / "run")


@slow
def test_the_start_is_part_of_a_run_and_is_known_by_its_content(corpus, finished, tmp_path, refuses):
    start, run = shutil.copytree(finished / "model", tmp_path / "start"), tmp_path / "run"
    with pytest.raises(Killed):
        t2t_jax.train(tiny_config(corpus), run, init_from=start, callbacks=at_step(1, Killed()))
    results = t2t_jax.train(None, run)
    assert results["start"]["path"] == str(start)
    t2t_jax.train(tiny_config(corpus), tmp_path / "whole", init_from=start)
    assert_same_run(run, tmp_path / "whole")

    command = tiny_command(corpus, run)
    refuses(run, "checkpoints/9 has others", *command, "--init-from", finished / "checkpoints" / "9")
    refuses(run, "this command has no --init-from", *command)
    shutil.rmtree(start)
    for same_start in (start, finished):
        again = t2t_jax.train(tiny_config(corpus), run, init_from=same_start)
        assert again["start"]["sha256"] == results["start"]["sha256"] and again["changes"] == []


def test_a_run_from_random_weights_takes_no_start_later(corpus, copy, finished, refuses):
    refuses(copy, "started from random weights", *tiny_command(corpus, copy), "--init-from", finished)


@pytest.mark.parametrize("command", ["train", "prepare"])
def test_finetune_needs_a_model_to_tune(corpus, tmp_path, refuses, command):
    refuses(tmp_path, "name one with --init-from", command, "finetune", "--workdir", tmp_path / "a", "--train", *corpus)


@pytest.mark.parametrize(
    ("of_start", "given", "length"), [(256, [], 256), (64, [], 128), (256, ["data.max_length=32"], 32)]
)
def test_a_tuned_model_takes_sentences_as_long_as_its_start_did(corpus, finished, tmp_path, of_start, given, length):
    start = t2t_jax.load(finished)
    start.config = start.config.replace({"data.max_length": of_start})
    start.save(tmp_path / "start")
    config = t2t_jax.load_config("finetune", given).replace({"data.train": [corpus]})
    t2t_jax.prepare(config, tmp_path / "run", init_from=tmp_path / "start")
    assert t2t_jax.info(tmp_path / "run")["config"]["data"]["max_length"] == length


@slow
@pytest.mark.parametrize("given", [[], ["train.learning_rate=none"]], ids=["left to the preset", "none"])
def test_finetune_takes_its_rate_from_the_weights_and_keeps_it_with_or_without_them(
    corpus, finished, tmp_path, monkeypatch, given
):
    def rate():
        results = t2t_jax.train(config, work.root, init_from=start)
        return results["config"]["train"]["learning_rate"]

    start, work = shutil.copytree(finished / "model", tmp_path / "start"), WorkFolder(tmp_path / "run")
    config = t2t_jax.load_config("finetune", given).replace({"data.train": [corpus], "data.holdout": 0})
    config = config.replace({"train.steps": 1, "train.batch_tokens": 512})
    first = rate()
    assert 2e-5 < first < 5e-4
    monkeypatch.setattr(fine_tuning, "RATE_A_WEIGHT", 1.0)  # as a later release might
    assert rate() == first
    shutil.rmtree(start)
    assert rate() == first


@slow
def test_a_run_keeps_its_values_when_its_preset_has_changed(corpus, stopped, finished, change_preset, cli):
    change_preset("demo", "learning_rate = 0.006", 'learning_rate = 0.1\noptimizer = "muon"')
    change_preset("demo", 'search = "fast"', 'search = "exact"')
    printed = cli(*tiny_command(corpus, stopped), "--json")
    assert "began with: train.optimizer=adam train.learning_rate=0.006 decode.search=fast" in printed.err
    assert json.loads(printed.out)["changes"] == []
    assert_same_run(stopped, finished)


def test_a_run_from_before_presets_were_stored_keeps_its_values_under_any(tmp_path, monkeypatch, change_preset, cli):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/17695e1", tmp_path / "moved"))
    change_preset("auto", 'optimizer = "muon"', 'optimizer = "adam"\nlabel_smoothing = 0.3')
    assert (
        "began with: train.label_smoothing=0.1 train.optimizer=muon"
        in cli("prepare", "auto.toml", "--workdir=auto").err
    )
    Path("other.toml").write_text(Path("auto.toml").read_text().replace('"auto"', '"multi30k"'))
    before = t2t_jax.info("auto")
    assert "the values that it began with" in cli("prepare", "other.toml", "--workdir=auto").err
    assert t2t_jax.info("auto") == before


@pytest.mark.parametrize(
    ("left_out", "added", "message"),
    [
        ("train.warmup_steps=3", [], "train.warmup_steps was 3 and is now 50, which this command does not set"),
        ("train.average_last=2", [], "train.average_last was 2 and is now 1, which this command does not set"),
        ("train.steps=10", ["--set=train.schedule=linear"], "train.steps was 10 and is now 200, which this"),
        ("", ["--set=train.seed=1"], "cannot resume, because train.seed was 0"),
        ("", ["--set=model.init_scale=1.0"], "cannot resume, because model.init_scale was 0.5"),
        ("", ["--set=train.select=valid_loss"], "needs a validation set"),
    ],
)
def test_a_change_in_mid_run_that_is_an_oversight_or_comes_too_late_is_refused(
    corpus, stopped, refuses, left_out, added, message
):
    command = [word for word in tiny_command(corpus, stopped) if word != f"--set={left_out}"]
    refuses(stopped, message, *command, *added, "--test", *corpus)


@slow
def test_results_have_what_it_takes_to_repeat_a_run_and_its_changes(corpus, stopped, cli):
    command = "train", "--workdir", stopped, "--json"
    printed = cli(*command, "--set=train.learning_rate=0.02", "--set=train.steps=6")
    assert "warning: from step 4: train.learning_rate was 0.006 and is now 0.02" in printed.err
    results = json.loads(cli(*command).out)
    assert results["changes"] == [
        {"step": 4, "setting": "train.steps", "was": 10, "now": 6},
        {"step": 4, "setting": "train.learning_rate", "was": 0.006, "now": 0.02},
    ]
    assert t2t_jax.Config(**results["config"]) == tiny_config(corpus, "train.learning_rate=0.02", "train.steps=6")


def test_results_name_the_versions_the_commit_and_the_content_of_the_files(corpus, finished):
    results = json.loads((finished / "results.json").read_text())
    assert results["versions"].items() >= {"t2t-jax": t2t_jax.__version__, "jax": jax.__version__}.items()
    assert len((results["commit"] or "").removesuffix("-dirty")) == (40 if (ROOT / ".git").exists() else 0)
    assert results["data"]["sources"]["train"] == [[hashlib.sha256(Path(x).read_bytes()).hexdigest() for x in corpus]]


def write_table(file, pairs):
    file.write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    return file


def test_a_command_that_does_not_name_the_files_again_still_sees_an_edit_and_a_flag(tmp_path, cli):
    pairs, run = demo_pairs("valid")[:20], tmp_path / "run"
    command = "prepare", "small", "--workdir", run, "--set=vocab.size=400"
    cli(*command, "--train", table := write_table(tmp_path / "a.tsv", pairs), "--set=data.holdout=0")
    cli(*command, "--columns=2,1")
    assert training_pairs(run) == [pair[::-1] for pair in pairs]
    write_table(table, pairs[:15])
    cli(*command)
    assert training_pairs(run) == [pair[::-1] for pair in pairs[:15]]
    table.unlink()
    assert "what was prepared from it is used" in cli(*command).err
    assert "a.tsv: can no longer be read" in cli(*command, "--columns=1,2", status=2).err


def test_once_training_has_begun_an_edit_is_refused_but_not_another_form_of_the_same_pairs(
    copy, tmp_path, refuses, cli
):
    table, pairs = tmp_path / "a.tsv", demo_pairs("valid")[:100]
    cli("prepare", *tiny_command([write_table(table, pairs)], copy)[1:])
    refuses(copy, "another corpus", "train", "--workdir", copy, "--columns=2,1")
    write_table(table, pairs[:99])
    refuses(copy, "another corpus (100 pairs, now 99)", "train", "--workdir", copy)


def test_a_vocabulary_that_is_no_longer_given_is_learnt(corpus, tmp_path):
    given = ROOT / "tests/stored/v1/model/vocab.model"
    t2t_jax.prepare(tiny_config(corpus, f"vocab.file={given}"), tmp_path)
    t2t_jax.prepare(tiny_config(corpus), tmp_path)
    assert (tmp_path / "data" / "vocab.model").read_bytes() != given.read_bytes()


def test_what_an_earlier_reader_prepared_is_read_again_unless_training_has_begun(corpus, copy, tmp_path, monkeypatch):
    t2t_jax.prepare(config := tiny_config(corpus), fresh := tmp_path / "fresh")
    tokens = tokens_file_id(copy)
    monkeypatch.setattr(data_step, "READER_VERSION", data_step.READER_VERSION + 1)
    monkeypatch.setattr("t2t_jax.data.spool.clean", str.upper)
    for folder in (fresh, copy):
        t2t_jax.prepare(config, folder)
    assert training_pairs(fresh)[0][0].isupper() and tokens_file_id(copy) == tokens


def test_a_run_that_has_begun_keeps_its_pairs_when_a_later_release_cleans_them_otherwise(copy, tmp_path, monkeypatch):
    def drop_more(cleaner, *_):
        cleaner.kept[0] = False

    corpus = [write_table(tmp_path / "a.tsv", demo_pairs("valid")[:100])]  # in another form, and so read again
    monkeypatch.setattr("t2t_jax.data.filters.Cleaner.drop_leaks", drop_more)
    assert t2t_jax.prepare(tiny_config(list(map(str, corpus))), copy)["train"]["pairs"] == 100
    assert training_pairs(copy) == demo_pairs("valid")[:100]


@slow
def test_a_test_set_added_to_a_finished_run_that_drops_leaks_is_scored_with_its_overlap(corpus, tmp_path, cli, refuses):
    command = tiny_command(corpus, run := tmp_path / "run", "data.drop_leaks=true", "data.holdout=4")
    cli(*command)
    model, pairs = (run / "model" / "model.safetensors").read_bytes(), training_pairs(run)
    test = write_corpus(tmp_path, [pairs[0], *demo_pairs("test")[:3]], "test")
    assert "1 of these sources also occur in training" in cli(*command, "--test", *test).out
    results = json.loads((run / "results.json").read_text())
    assert (results["test"]["lines"], results["test_in_training"]) == (4, {"test": 1})
    assert (run / "model" / "model.safetensors").read_bytes() == model and training_pairs(run) == pairs
    refuses(run, "pairs are held out only without --valid", *command, "--valid", *test)


@slow
def test_all_references_are_written_and_outputs_leave_with_their_set_unlike_the_users_own(corpus, copy, tmp_path, cli):
    records = [{"source": "Hello.", "references": ["Hallo.", "Servus."]}, {"source": "Bye.", "references": ["Ade."]}]
    (test := tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    cli(*tiny_command(corpus, copy), "--test", test)
    assert [(copy / "outputs" / f"test.{x}").read_text() for x in ("ref", "ref2")] == ["Hallo.\nAde.\n", "Servus.\n\n"]
    (copy / "outputs" / "test.mine.hyp").write_text("mine")
    cli(*tiny_command(corpus, copy, "data.test=none"))
    assert [file.name for file in (copy / "outputs").iterdir()] == ["test.mine.hyp"]


@slow
def test_a_finished_run_keeps_its_test_outputs_and_scores_when_no_test_set_is_named(corpus, copy, tmp_path, cli):
    test = write_corpus(tmp_path, demo_pairs("test")[:3], "test")
    scores = json.loads(cli(*tiny_command(corpus, copy), "--test", *test, "--json").out)["test"]
    outputs = snapshot(copy / "outputs")
    assert scores["lines"] == 3 and len(outputs) == 3
    assert json.loads(cli(*tiny_command(corpus, copy), "--json").out)["test"] == scores
    Path(test[0]).unlink()
    assert t2t_jax.train(tiny_config(corpus), copy, test=False)["test"] == scores
    assert snapshot(copy / "outputs") == outputs


@slow
def test_sources_that_are_too_long_draw_one_warning_in_a_whole_run(corpus, tmp_path, cli):
    long = write_corpus(tmp_path, [(" ".join([source] * 6), target) for source, target in demo_pairs("test")[:3]])
    log = cli(*tiny_command(corpus, tmp_path / "run", "train.eval_every=5"), "--valid", *long, "--test", *long).err
    [warning] = [line for line in log.splitlines() if "in chunks" in line and line.startswith("warning")]
    assert warning.endswith("3 in valid, 3 in test")


def test_a_checkpoint_that_another_run_saves_while_this_one_starts_is_not_overlooked(
    corpus, copy, tmp_path, monkeypatch
):
    (copy / "checkpoints" / "10").rename(tmp_path / "10")
    monkeypatch.setattr(WorkFolder, "refuse_inputs", lambda *_: (tmp_path / "10").rename(copy / "checkpoints" / "10"))
    with pytest.raises(InputError, match="another run was using"):
        t2t_jax.train(tiny_config(corpus), copy)


def test_a_released_folder_without_checkpoints_does_not_know_its_start(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/17695e1/auto", tmp_path / "run", ignore=shutil.ignore_patterns("check*"))
    with pytest.raises(InputError, match="give the whole command once more"):
        t2t_jax.train(workdir=run)
    assert WorkFolder(run).saved_steps() == []
