import logging
import re
import signal
import sys

import pytest

import t2t_jax
from t2t_jax import InputError, load_config
from t2t_jax.config import auto
from t2t_jax.config.auto import SIZES, CorpusProfile, fit_to_corpus
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.data.prepared import Prepared
from t2t_jax.training.signals import Interrupted
from tests.support import ROOT, assert_same_run, logged, write_corpus

CAPTIONS = CorpusProfile(text_bytes=600_000, long_sentence_bytes=140, alphabet=90, has_tags=False)
LARGE = CAPTIONS._replace(text_bytes=20_000_000)
QUICK = ["model.d_model=16", "model.num_layers=1", "train.steps=8", "train.eval_every=4", "train.log_every=1"]
QUICK += ["decode.beam_size=1", "decode.max_extra_length=0"]


def chosen(*overrides, **corpus):
    return fit_to_corpus(load_config("auto", overrides), CAPTIONS._replace(**corpus))


def stored(workdir):
    return t2t_jax.Config.model_validate(t2t_jax.info(workdir)["config"])


def test_a_corpus_at_either_end_of_a_row_of_the_manual_gets_that_rows_settings():
    page = (ROOT / "docs" / "own-data.md").read_text()
    rows = [row.replace(",", "").split(" | ") for row in re.findall(r"^\| ((?:[\d,.]+ MB|More) .*) \|$", page, re.M)]
    assert len(rows) == len(SIZES)
    above_the_row_before = 1
    for (limit, *cells), size in zip(rows, SIZES, strict=True):
        most_bytes = round(1e6 * float(limit.removesuffix(" MB").replace("More", "1e6")))
        for text_bytes in (above_the_row_before, most_bytes):
            config = chosen(text_bytes=text_bytes)
            model, train = config.model, config.train
            assert list(map(int, cells)) == [config.vocab.size, model.num_layers, model.d_model, train.steps]
            assert (model.dropout, train.both_directions_steps / train.steps) == (size.dropout, size.both_directions)
            for name in ("objective", "batch_tokens", "learning_rate", "copy_rate", "typo_rate", "join_rate"):
                assert getattr(train, name) == getattr(size, name)
        above_the_row_before = most_bytes + 1


def test_a_larger_corpus_never_gets_a_smaller_model_or_a_shorter_run():
    configs = [chosen(text_bytes=int(10 ** (power / 4))) for power in range(8, 44)]
    flat = [each.flat() | {"tokens": each.train.steps * each.train.batch_tokens} for each in configs]
    for key in ("vocab.size", "model.num_layers", "model.d_model", "train.batch_tokens", "tokens"):
        values = [settings[key] for settings in flat]
        assert values == sorted(values) and values[0] < values[-1]
    assert len({config.train.steps for config in configs}) == len(SIZES)


def test_the_users_settings_stay_and_others_follow_from_them(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "auto"\n[model]\nd_model = 512\ndropout = 0.0\n')
    config = fit_to_corpus(load_config(tmp_path / "mine.toml", ["train.steps=600"]), LARGE)
    model, train = config.model, config.train
    assert (model.d_model, model.dropout, model.d_ff, model.num_heads) == (512, 0, 2048, 8)
    assert (train.steps, train.both_directions_steps, train.warmup_steps, train.eval_every) == (600, 180, 20, 30)


def test_three_layers_or_more_are_pre_norm_unless_the_user_says_otherwise():
    assert not chosen().model.pre_norm
    assert chosen(text_bytes=6_000_000).model.pre_norm and chosen("model.num_layers=3").model.pre_norm
    assert not chosen("model.pre_norm=false", text_bytes=6_000_000).model.pre_norm


def test_long_sentences_a_large_alphabet_and_tags_are_provided_for():
    assert [chosen(long_sentence_bytes=size).data.max_length for size in (10, 450, 9000)] == [64, 160, 256]
    assert chosen(alphabet=3000).vocab.size - chosen().vocab.size == 2944
    tagged, plain = (chosen(text_bytes=LARGE.text_bytes, has_tags=tags).train for tags in (True, False))
    assert tagged.both_directions_steps == 0 < plain.both_directions_steps


def test_translation_is_augmented_unless_the_user_says_otherwise_and_the_papers_presets_are_not():
    assert chosen().train.augment == ("copies", "joins", "typos")
    assert chosen("train.join_rate=0").train.augment == chosen(**LARGE._asdict()).train.augment == ("copies", "typos")
    assert chosen("train.augment=none").train.augment == ()
    assert t2t_jax.info("auto", ["data.task=parsing"])["config"]["train"]["augment"] == []
    assert not any(load_config(name).train.augment for name in ("base_ende", "big_ende", "base_enfr", "big_enfr"))


def test_prepare_measures_the_clean_text_says_what_it_chose_and_does_it_once(tmp_path, caplog):
    pairs = list(dict.fromkeys(demo_pairs("train")))[:200]
    corpus = write_corpus(tmp_path, pairs * 3)
    config = load_config("auto", ["data.holdout=0"]).replace({"data.train": [corpus]})
    with caplog.at_level(logging.INFO, "t2t_jax"):
        t2t_jax.prepare(config, tmp_path / "run")
        t2t_jax.prepare(config, tmp_path / "run")
    assert caplog.text.count("learning the vocabulary") == 1
    assert f"train.steps={SIZES[0].steps}" in caplog.text
    assert Prepared(tmp_path / "run" / "data").profile.text_bytes == len("".join(map("".join, pairs)).encode())
    assert stored(tmp_path / "run").train.steps == SIZES[0].steps


@pytest.mark.parametrize(
    "dropped",
    [
        [("word " * 100_000, "Wort " * 100_000)],
        [(f"{n} " + "a b " * 200, "c d " * 200) for n in range(300)],
        [("a", "b " * 50)],
    ],
    ids=["huge", "many long", "uneven"],
)
def test_pairs_that_will_be_dropped_do_not_count(tmp_path, dropped):
    def profile(name, pairs):
        config = load_config("auto", ["data.holdout=0"]).replace({"data.train": [write_corpus(tmp_path, pairs)]})
        assert t2t_jax.prepare(config, tmp_path / name)["train"]["pairs"] == 50
        return Prepared(tmp_path / name / "data").profile[:2]

    assert profile("with", demo_pairs("valid")[:50] + dropped) == profile("without", demo_pairs("valid")[:50])


def test_before_training_the_folder_alone_chooses_again_for_files_that_were_edited(tmp_path):
    config = load_config("auto", ["train.steps=7"]).replace({"data.train": [write_corpus(tmp_path, 100)]})
    t2t_jax.prepare(config, tmp_path / "run")
    write_corpus(tmp_path, [(" ".join([source] * 6), " ".join([target] * 6)) for source, target in demo_pairs("valid")])
    with pytest.raises(SystemExit):
        t2t_jax.train(workdir=tmp_path / "run", on_data_ready=sys.exit)
    assert Prepared(tmp_path / "run" / "data").manifest["settings"]["data.max_length"] > 64


def test_the_rows_hold_the_validation_sentences_too(tmp_path):
    long = [(" ".join([source] * 9), " ".join([target] * 9)) for source, target in demo_pairs("test")[:20]]
    data = {"data.train": [write_corpus(tmp_path, 100)], "data.valid": write_corpus(tmp_path, long, "valid")}
    longest = t2t_jax.prepare(load_config("auto").replace(data), tmp_path / "run")["valid"]["source"]
    assert 64 < longest["length_percentiles"]["100"] <= stored(tmp_path / "run").data.max_length < 256


def test_a_small_corpus_in_a_script_of_thousands_of_characters_gets_a_vocabulary(tmp_path):
    pairs = [(f"line {n}", "".join(chr(0x4E00 + (n * 20 + i) % 3000) for i in range(20))) for n in range(600)]
    config = load_config("auto").replace({"data.train": [write_corpus(tmp_path, pairs)], "data.holdout": 0})
    assert t2t_jax.prepare(config, tmp_path / "run")["train"]["pairs"] > 0
    assert len(Prepared(tmp_path / "run" / "data").vocabulary) > 3000


def test_data_that_another_preset_prepared_is_prepared_again(tmp_path):
    data = {"data.train": [write_corpus(tmp_path, 100)]}
    t2t_jax.prepare(load_config("small").replace(data), tmp_path / "run")
    t2t_jax.prepare(load_config("auto").replace(data), tmp_path / "run")
    assert stored(tmp_path / "run").data.max_length == 64


def test_what_needs_a_known_size_is_refused(tmp_path):
    with pytest.raises(InputError, match="use the preset finetune"):
        t2t_jax.prepare(load_config("auto"), tmp_path, init_from=tmp_path / "model")
    with pytest.raises(InputError, match="a base of one size"):
        t2t_jax.sweep_table3(load_config("auto"), tmp_path)


def test_settings_are_checked_against_what_auto_chose_and_not_against_the_defaults(tmp_path):
    assert chosen("model.num_heads=6", text_bytes=6_000_000).model.key_size == 192 // 6
    assert chosen("train.both_directions_steps=150000", text_bytes=10**10).train.steps == 300_000
    data = {"data.train": [write_corpus(tmp_path, 100)]}
    with pytest.raises(InputError, match=r"6 does not divide 128 .*train\.auto chose"):
        t2t_jax.prepare(load_config("auto", ["model.num_heads=6"]).replace(data), tmp_path / "heads")
    with pytest.raises(InputError, match="LAST ≤ 4000"):
        t2t_jax.train(load_config("auto").replace(data), tmp_path / "run", profile=(4000, 4001))
    with pytest.raises(InputError, match="'encoder_2' names no part"):
        t2t_jax.train(load_config("auto", ["train.freeze=encoder_2"]).replace(data), tmp_path / "run")
    assert not (tmp_path / "run").exists() and not (tmp_path / "heads").exists()


@pytest.mark.slow
def test_a_run_resumes_with_its_own_choices_though_the_rule_has_changed(tmp_path, monkeypatch):
    config = load_config("auto", QUICK).replace({"data.train": [write_corpus(tmp_path, 100)]})
    results = t2t_jax.train(config, tmp_path / "whole")
    chrf = logged(tmp_path / "whole", "valid_chrf")
    assert list(chrf) == [4, 8] and results["model_steps"] == [max(chrf, key=chrf.get)]

    def interrupt(metrics, state):
        if metrics["step"] == 2:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        t2t_jax.train(config, tmp_path / "resumed", callbacks=[interrupt])
    assert max(logged(tmp_path / "resumed")) < 8
    monkeypatch.setattr(auto, "SIZES", SIZES[-1:])
    t2t_jax.train(config, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert t2t_jax.load(tmp_path / "resumed").config.decode.search == "fast"
