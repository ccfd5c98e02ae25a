import random

import numpy as np
import pytest

from t2t_jax import Config, InputError, info, load_config
from t2t_jax.config import Role, presets, role_of
from t2t_jax.tools.info import describe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers=2", "nearest is 'model.num_layers'"),
        ("steps=2", "nearest is 'train.steps'"),
        ("train.steps=-1", "train.steps = -1: .*greater than or equal to 1"),
        ("train.steps=true", "train.steps = True: .*integer"),
        ("model.dropout=1.5", "model.dropout = 1.5: .*less than 1"),
        ("train.learning_rate=nan", "finite"),
        ("model.num_heads=7", "num_heads must divide d_model"),
        ("train.keep_checkpoints=3", "average_last is 5, but keep_checkpoints keeps only 3"),
        ("decode.beam_size=9999", "less than or equal to 256"),
        ("train.patience=3", "patience needs a figure to watch"),
        ("data.corpora=[{files='a'}, {files='b', wieght=2}]", "data.corpora, table 2, wieght"),
        ("train.steps", "expected KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_refused_with_the_nearest_key_or_the_range(override, message):
    with pytest.raises(InputError, match=message):
        load_config("base_ende", [override])


@pytest.mark.parametrize(
    ("preset", "values"),
    [
        ("base_ende", (512, 2048, 8, 0.1, 100_000, 5, 1500, 37_000, "en-de")),
        ("big_ende", (1024, 4096, 16, 0.3, 300_000, 20, 600, 37_000, "en-de")),
        ("base_enfr", (512, 2048, 8, 0.1, 100_000, 5, 1500, 32_000, "en-fr")),
        ("big_enfr", (1024, 4096, 16, 0.1, 300_000, 20, 600, 32_000, "en-fr")),
    ],
)
def test_paper_presets_have_the_papers_values(preset, values):
    config = load_config(preset)
    model, train, decode = config.model, config.train, config.decode
    sizes = model.d_model, model.d_ff, model.num_heads, model.dropout
    assert (
        *sizes,
        train.steps,
        train.average_last,
        train.checkpoint_every,
        config.vocab.size,
        config.data.langs,
    ) == values
    assert (train.optimizer, train.adam_b1, train.adam_b2, train.adam_epsilon) == ("adam", 0.9, 0.98, 1e-9)
    assert (train.batch_tokens, train.warmup_steps, train.label_smoothing, train.weight_decay) == (25_000, 4000, 0.1, 0)
    assert (model.num_layers, model.pre_norm, model.norm_epsilon, model.attention_dropout) == (6, False, 1e-6, 0)
    assert (decode.beam_size, decode.alpha, decode.max_extra_length) == (4, 0.6, 50)


@pytest.mark.parametrize("preset", presets())
def test_every_preset_loads(preset):
    assert load_config(preset) != Config()


def test_info_prints_a_file_that_gives_the_same_config(tmp_path):
    (tmp_path / "same.toml").write_text(describe(info("demo")))
    assert load_config(tmp_path / "same.toml") == load_config("demo")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_config_extends_another_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "parent.toml").write_text('extends = "demo"\n[model]\nd_ff = 7\nnum_heads = 2\n')
    (tmp_path / "child.toml").write_text(
        '# größer\nextends = "parent.toml"\n[model]\nd_ff = 9\n', encoding, newline=newline
    )
    config = load_config(tmp_path / "child.toml", ["train.learning_rate=none", "data.langs=de-en"])
    assert (config.model.d_ff, config.model.num_heads, config.data.dataset) == (9, 2, "demo")
    assert (config.train.learning_rate, config.data.languages) == (None, ("de", "en"))


@pytest.mark.parametrize(("text", "message"), [('extends = "a.toml"', "extends itself"), ("[model", "not valid TOML")])
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=f"a.toml: .*{message}"):
        load_config(tmp_path / "a.toml")


@pytest.mark.slow
def test_fuzzed_overrides_give_a_config_or_a_message():
    rng, keys, accepted = random.Random(0), [*Config().flat(), "", "a.b.c", "model"], 0
    parts = [*"[]{}\"'=,.-\n\\#\0é ", "1", "0.5", "1e999", "9" * 5000, "true", "none", "nan", "[" * 2000, "2024-01-01"]
    for _ in range(1500):
        try:
            load_config("demo", [f"{rng.choice(keys)}={''.join(rng.choices(parts, k=rng.randint(0, 3)))}"])
            accepted += 1
        except InputError:
            pass
    assert 0 < accepted < 1500


def test_every_setting_has_one_role_and_every_role_a_setting():
    assert {role_of(key) for key in Config().flat()} == set(Role)


def test_numpy_numbers_count_as_numbers_and_one_override_needs_no_list():
    config = Config(model={"d_model": np.int64(64), "dropout": np.float32(0.5)}).replace({"train.steps": np.array(7)})
    assert (config.model.d_model, config.model.dropout, config.train.steps) == (64, 0.5, 7)
    assert load_config("demo", "train.steps=7").train.steps == 7


def test_info_prints_tables_of_corpora_that_read_back(tmp_path):
    override = "data.corpora=[{files=['a b', 'c\"d'], weight=3, tag='bt'}, {files='e.tsv'}]"
    (tmp_path / "same.toml").write_text(describe(info("demo", [override])))
    assert load_config(tmp_path / "same.toml") == load_config("demo", [override])
