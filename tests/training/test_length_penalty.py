import json
import shutil
from types import SimpleNamespace

import pytest

import t2t_jax
from t2t_jax import load_config
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.training import length_penalty
from t2t_jax.training.length_penalty import best_alpha
from tests.convert.support import edit_json
from tests.support import ROOT, logged, tiny_command, tiny_config, write_corpus
from tests.training.accidents import snapshot


@pytest.mark.parametrize(
    ("score", "chosen"),
    [
        pytest.param(lambda alpha: -abs(alpha - 1.5), 1.4, id="short"),
        pytest.param(lambda alpha: alpha, 2.2, id="short at any value"),
        pytest.param(lambda alpha: -alpha, 0.6, id="long"),
        pytest.param(lambda alpha: alpha / 10, 1.0, id="hardly better"),
        pytest.param(lambda alpha: 0.0, 1.0, id="says nothing"),
    ],
)
def test_alpha_moves_from_the_configs_only_while_that_gains(score, chosen):
    assert best_alpha(score, 1.0) == chosen


def test_auto_chooses_and_the_papers_presets_and_parsers_do_not():
    assert load_config("auto").decode.choose_alpha and not load_config("base_ende").decode.choose_alpha
    parser = SimpleNamespace(config=load_config("auto", ["data.task=parsing"]))
    assert length_penalty.choose_length(parser, params=None, signals=None) == {}


@pytest.mark.slow
def test_a_given_alpha_is_final_unless_the_choice_is_asked_for_with_it_as_in_a_runs_results(tmp_path):
    def chooses(config):
        t2t_jax.prepare(config.replace({"data.train": [write_corpus(tmp_path, 20)]}), tmp_path / "run")
        return t2t_jax.info(tmp_path / "run")["config"]["decode"]["choose_alpha"]

    assert not chooses(load_config("auto", ["decode.alpha=0.8"]))
    assert chooses(t2t_jax.Config(**load_config("auto").model_dump()))


@pytest.mark.slow
def test_the_choice_is_stored_with_the_model_is_made_once_and_yields_to_the_users(cli, tmp_path, monkeypatch):
    pairs, run = demo_pairs("test")[:2], tmp_path / "run"
    sets = write_corpus(tmp_path, pairs, "valid")
    settings = "decode.choose_alpha=true", "decode.beam_size=2", "train.steps=2"
    command = [*tiny_command(write_corpus(tmp_path, 20), run, *settings), "--valid", *sets, "--test", *sets]

    def predict(translator, sources):
        """The references, if alpha is 1.8."""
        share = translator.config.decode.alpha / 1.8
        return [(dict(pairs)[source] * 2)[: round(share * len(dict(pairs)[source]))] for source in sources]

    def alphas():
        of_info = [t2t_jax.info(folder)["config"]["decode"]["alpha"] for folder in (run, run / "model")]
        return {*of_info, t2t_jax.load(run).config.decode.alpha}

    monkeypatch.setattr("t2t_jax.training.validation.predict", predict)
    assert "validation set: decode.alpha=1.8\n" in cli(*command).out and alphas() == {1.8}
    results = json.loads((run / "results.json").read_text())
    assert results["test"]["chrf"] == results["valid"]["valid_chrf"] == 100
    assert results["valid"]["valid_length_ratio"] == 1
    assert logged(run, "valid_length_ratio")[2] == pytest.approx(1 / 3, abs=0.03)

    monkeypatch.setattr(length_penalty, "ALPHAS", [1.0])
    before = snapshot(run / "model")
    assert json.loads(cli(*command, "--json").out) == results and snapshot(run / "model") == before
    cli("train", "--workdir", run, "--set=decode.alpha=0.6")
    assert alphas() == {0.6}


@pytest.mark.slow
def test_asking_a_finished_run_for_the_choice_keeps_its_validations(corpus, tmp_path):
    settings = "train.steps=4", "train.eval_every=1", "train.select=valid_chrf", "decode.alpha=0.8"
    settings += "train.keep_checkpoints=1", "train.average_last=1"
    config = tiny_config(corpus, *settings).replace({"data.valid": write_corpus(tmp_path, 2, "valid")})
    t2t_jax.train(config, run := tmp_path / "run")
    before = logged(run, "valid_loss")
    results = t2t_jax.train({"decode.choose_alpha": True}, run)
    assert results["config"]["decode"]["choose_alpha"] and logged(run, "valid_loss") == before and len(before) == 4


@pytest.mark.slow
def test_no_length_is_forced_and_words_that_translate_nothing_are_not_chosen(tmp_path, monkeypatch):
    pairs, settings = demo_pairs("test")[:8], ("decode.choose_alpha=true", "decode.beam_size=2", "train.steps=2")
    config = tiny_config(write_corpus(tmp_path, 20), *settings)

    def outputs(is_padded):
        """Half of each reference, and perhaps an unrelated sentence after it."""
        return [target[: len(target) // 2] + f" {demo_pairs('test')[9][1]}" * is_padded for _, target in pairs]

    def predict(translator, sources):
        assert translator.config.decode.min_length_ratio == 0
        return outputs(translator.config.decode.alpha > 0.6)

    references = [target for _, target in pairs]
    short, padded = (t2t_jax.score_translations(outputs(each), references)["chrf"] for each in (False, True))
    assert padded > short + 1  # as the usual chrF has it
    monkeypatch.setattr("t2t_jax.training.validation.predict", predict)
    results = t2t_jax.train(config.replace({"data.valid": write_corpus(tmp_path, pairs, "valid")}), tmp_path / "run")
    assert (results["chosen_alpha"], t2t_jax.load(tmp_path / "run").config.decode.min_length_ratio) == (0.6, 0)


@pytest.mark.slow
def test_a_least_length_that_version_0_3_chose_stays_with_its_run(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/a814a53/auto", tmp_path / "run")
    edit_json(run / "results.json", chosen_min_length_ratio=1.2)
    assert t2t_jax.train(workdir=run)["chosen_min_length_ratio"] == 1.2
    assert t2t_jax.load(run).config.decode.min_length_ratio == 1.2
