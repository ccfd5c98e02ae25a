"""Folders as each release wrote them. Users have such folders, so these files never change."""

import json
import shutil
from pathlib import Path

import pytest

import t2t_jax
from t2t_jax.base.files import FORMAT_VERSION
from t2t_jax.decode import compiling
from t2t_jax.search import fast
from t2t_jax.store.work_folder import WorkFolder
from tests.support import assert_close, logged

V0_1, V0_2, V0_3 = "v1", "17695e1", "a814a53"  # each release's folder


@pytest.fixture
def expected(request, tmp_path, monkeypatch):
    """What the release's own code gave. The test runs in a copy of its folders, by default the first release's."""
    release = getattr(request, "param", V0_1)
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / release, tmp_path / "moved"))
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def earlier_pruning(monkeypatch):
    """The fast search's thresholds up to 0.3, with which the expected translations were made."""
    monkeypatch.setattr(fast, "MARGIN", 1.5)
    monkeypatch.setattr(fast, "FREE_TOKENS", 1)
    monkeypatch.setattr(compiling, "_start_compiling", compiling._start_compiling.__wrapped__)  # so none is reused


@pytest.mark.parametrize("expected", [V0_1, V0_2, V0_3], indirect=True)
def test_a_stored_model_translates_and_scores_as_it_did(expected, earlier_pruning):
    translator = t2t_jax.load("model")
    assert translator.translate(expected["sources"], split="long") == expected["translations"]
    assert_close(translator.score(expected["sources"], expected["targets"]), expected["log_probs"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_a_stored_run_goes_on_as_it_would_have(expected, optimizer, caplog):
    caplog.set_level("INFO", "t2t_jax")
    assert t2t_jax.load(optimizer).translate(expected["sources"])[0]
    t2t_jax.train(WorkFolder(optimizer).stored_config().replace({"train.steps": 10}), optimizer)
    assert "resuming from step 4" in caplog.text
    assert_close(list(logged(Path(optimizer)).values()), expected["losses"][optimizer], atol=1e-3)


@pytest.mark.parametrize("expected", [V0_2], indirect=True)
def test_a_stored_model_keeps_its_language_tags(expected, earlier_pruning):
    assert t2t_jax.load("model").translate(expected["targets"], to="en") == expected["back"]


@pytest.mark.slow
@pytest.mark.parametrize("expected", [V0_2], indirect=True)
def test_a_stored_auto_run_with_weights_and_selection_goes_on_under_its_own_command(expected, cli):
    assert t2t_jax.load("auto").translate(expected["sources"])[0]
    printed = cli("train", "auto.toml", "--workdir", "auto", "--json")
    assert "resuming from step 4" in printed.err
    assert_close(list(logged(Path("auto")).values()), expected["losses"]["auto"], atol=1e-3)
    assert json.loads(printed.out)["model_steps"] == expected["model_steps"]


def test_a_stored_corpus_stays_what_it_was(expected, monkeypatch):
    config, manifest = WorkFolder("adam").stored_config(), json.loads(Path("adam/data/manifest.json").read_text())
    assert set(config.data.model_dump()) > set(manifest["sources"])
    assert t2t_jax.prepare(config, "adam")["train"].items() >= manifest["train"].items()
    assert Path("adam/data/source.ids").read_bytes() == Path("muon/data/source.ids").read_bytes()
    monkeypatch.setattr("t2t_jax.data.prepare.build_corpus", None)
    t2t_jax.prepare(config, "adam")


@pytest.mark.slow
@pytest.mark.parametrize("expected", [V0_2], indirect=True)
def test_a_stored_run_goes_on_by_its_folder_alone_from_anywhere(expected, cli, monkeypatch, tmp_path):
    run = Path("auto").absolute()
    monkeypatch.chdir(tmp_path)
    assert json.loads(cli("train", "--workdir", run, "--json").out)["model_steps"] == expected["model_steps"]
    assert_close(list(logged(run).values()), expected["losses"]["auto"], atol=1e-3)


@pytest.mark.parametrize("expected", [V0_3], indirect=True)
def test_a_stored_t5_model_keeps_its_prefix_and_a_stored_choice_its_length_penalty(expected):
    t5, theirs = t2t_jax.load("t5"), expected["t5"]
    assert t5.translate(theirs["sources"], split="long") == theirs["translations"]
    assert_close(t5.score(theirs["sources"], theirs["targets"]), theirs["log_probs"], atol=1e-3)
    assert t2t_jax.load("auto").config.decode.alpha == t2t_jax.info("auto")["config"]["decode"]["alpha"] == 1.6


@pytest.mark.slow
@pytest.mark.parametrize("expected", [V0_3], indirect=True)
@pytest.mark.parametrize("is_whole_command", [False, True])
@pytest.mark.parametrize(
    ("run", "options", "changes"), [("auto", {}, {"train.steps": 64}), ("grown", {"init_from": "t5"}, {})]
)
def test_a_stored_run_with_augmentation_variants_and_a_grown_vocabulary_goes_on_as_it_would_have(
    expected, run, options, changes, is_whole_command
):
    assert t2t_jax.load(run).translate(expected["sources"])[0]
    if is_whole_command:
        t2t_jax.train(t2t_jax.load_config(f"{run}.toml").replace(changes), run, **options)
    else:
        t2t_jax.train(changes, run)
    assert_close(list(logged(Path(run)).values()), expected["losses"][run], atol=1e-3)
    assert len(t2t_jax.load(run).vocabulary) == {"auto": 420, "grown": 96 + 12}[run]


def test_a_stored_run_whose_data_was_deleted_is_refused_with_a_way_on_that_works(expected):
    config = WorkFolder("adam").stored_config()
    shutil.rmtree("adam/data")
    with pytest.raises(t2t_jax.InputError, match="prepare the same command in a new folder and copy its data"):
        t2t_jax.train(config, "adam")
    t2t_jax.prepare(config, "new")
    shutil.copytree("new/data", "adam/data")
    assert t2t_jax.train(config, "adam")["steps"] == 4


def test_a_newer_work_folder_is_refused_by_name(expected):
    config, file = WorkFolder("adam").stored_config(), Path("adam/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(t2t_jax.InputError, match=rf"adam/config\.json.* {FORMAT_VERSION + 1}"):
        t2t_jax.train(config, "adam")
