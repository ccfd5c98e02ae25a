import json
import os
import subprocess
from unittest import mock

import flax.linen as nn
import numpy as np
import pytest

import t2t_jax
from t2t_jax.decode import compiling
from t2t_jax.decode.packing import fill_rows, packed, padded_length
from t2t_jax.model.transformer import Transformer
from t2t_jax.search.sampling import truncate
from tests.support import finish, spawn

WORDS = ["The", "dog", "sees", "the", "cat", "has", "seen", "."]


def test_packed_rows_hold_every_sentence_once_and_are_nearly_full():
    rng = np.random.default_rng(0)
    sentences = [rng.integers(1, 99, length).tolist() for length in rng.integers(1, 65, 300)]
    rows = fill_rows([[len(ids)] for ids in sentences], [128])
    tokens, starts = packed(sentences, rows, (len(rows) + 1, 128))
    for ids, start in zip(sentences, starts, strict=True):
        own = tokens._make(array.ravel()[start : start + len(ids)].tolist() for array in tokens)
        assert own.ids == ids and own.positions == list(range(len(ids)))
        assert (tokens.segments[start // 128] == own.segments[0]).sum() == len(ids)
    assert (tokens.segments > 0).sum() == sum(map(len, sentences)) > 0.9 * 128 * len(rows)


def test_programs_are_compiled_for_few_lengths():
    assert sorted({padded_length(length) for length in range(1025)}) == [32, 64, 128, 192, 256, 384, 512, 768, 1024]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"search": "fast"}, {"search": "exact"}, {"sampling": t2t_jax.Sampling(2.0)}])
def test_a_lines_result_does_not_depend_on_the_other_lines(translator, options):
    rng = np.random.default_rng(0)
    lines = [" ".join(rng.choice(WORDS, length)) for length in rng.integers(1, 40, 300)]
    together = translator.search(lines, **options)
    for number in range(0, 300, 30):
        [[alone]] = translator.search([lines[number]], first_line=number + 1, **options)
        assert alone.ids == together[number][0].ids
        assert alone.log_prob == pytest.approx(together[number][0].log_prob, abs=1e-3)


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.9, 0.99])
def test_top_p_keeps_the_tokens_that_sorting_would(top_p):
    logits = np.float32(3 * np.random.default_rng(0).normal(size=(20, 500)))
    ranked = -np.sort(-np.float64(logits))
    shares = np.exp(ranked) / np.exp(ranked).sum(axis=1, keepdims=True)
    least = np.where(np.cumsum(shares, axis=1) - shares < top_p, ranked, np.inf).min(axis=1, keepdims=True)
    np.testing.assert_array_equal(np.isfinite(truncate(logits, None, top_p)), logits >= least)


def test_a_second_command_traces_no_search_unless_the_model_has_changed_or_the_trace_is_damaged(
    cli, trained, tmp_path, monkeypatch
):
    (tmp_path / "in.txt").write_text("The dog sees the cat.\n")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))

    def translate(*flags):
        compiling._start_compiling.cache_clear()
        with mock.patch.object(Transformer, "start", autospec=True, side_effect=Transformer.start) as start:
            printed = cli("translate", trained, "--input", tmp_path / "in.txt", "--jsonl", *flags).out
        return json.loads(printed), start.called

    first, traced = translate()
    assert traced and translate() == (first, False)
    assert translate("--precision", "int8")[1]
    for file in (tmp_path / "traces").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert translate() == (first, True)


@pytest.mark.slow
def test_a_custom_encoder_may_return_another_type_than_the_model_computes_in(translator):
    parts = t2t_jax.Parts(norm=lambda config: nn.LayerNorm(config.norm_epsilon))
    model = Transformer(translator.config.model, len(translator.vocabulary), parts)
    custom = t2t_jax.Translator(
        translator.config, translator.vocabulary, translator.params, model, precision="bfloat16"
    )
    assert custom.translate(["The dog sees the cat."]) == ["Der Hund sieht die Katze."]


@pytest.mark.slow
@pytest.mark.parametrize("search", ["exact", "fast"])
def test_a_search_runs_with_64_bit_types_enabled(trained, search):
    process = spawn("translate", trained, "--search", search, env={"JAX_ENABLE_X64": "1"}, stdin=subprocess.PIPE)
    process.stdin.write("The dog sees the cat.\n")
    assert finish(process)[0] == "Der Hund sieht die Katze.\n"


def test_translate_takes_a_gpus_memory_only_as_it_needs_it(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    cli("translate", tmp_path / "missing", status=2)
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
