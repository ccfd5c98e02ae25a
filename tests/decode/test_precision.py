import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t2t_jax
from t2t_jax import InputError, Translator
from t2t_jax.decode import precision
from t2t_jax.decode.precision import Matrix, NumberTypes, number_types
from tests.support import RELATIVE, small_model

LINES = ["The dog sees the cat.", "The cat has seen the dog.", "The dog sees."]
CPU = jax.devices()[0]
T4, H100 = (types.SimpleNamespace(platform="gpu", compute_capability=each) for each in ("7.5", "9.0"))


@pytest.mark.parametrize("name", ["int8", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_lower_precision_changes_a_search_a_little_and_scores_and_weights_not_at_all(trained, translator, name):
    lower = t2t_jax.load(trained, precision=name)
    found, expected = ([best for best, *_ in each.search(LINES)] for each in (lower, translator))
    assert [each.text for each in found] == [each.text for each in expected]
    assert 1e-5 < max(abs(a.log_prob - b.log_prob) for a, b in zip(found, expected, strict=True)) < 0.1
    assert lower.score(LINES, LINES) == translator.score(LINES, LINES)
    jax.tree.map(np.testing.assert_array_equal, lower.params, translator.params)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, RELATIVE | {"tie_embeddings": False, "logits_bias": True}])
@pytest.mark.parametrize(("name", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05), ("int8", 0.1)])
@pytest.mark.parametrize("search", ["exact", "fast"])
def test_a_cpus_own_products_give_the_models_log_probabilities(
    monkeypatch, translator, settings, name, tolerance, search
):
    monkeypatch.setattr(precision, "cpu_stores_bfloat16", lambda: True)
    model, params = small_model(len(translator.vocabulary), **settings)
    config = t2t_jax.Config(model=model.config, decode={"search": search, "max_extra_length": 2})
    rounded = Translator(config, translator.vocabulary, params, precision=name)
    found = [best for best, *_ in rounded.search(LINES)]
    scores = rounded.score_ids(translator.vocabulary.encode(LINES), [each.ids for each in found])
    for each, score in zip(found, scores, strict=True):
        assert abs(each.log_prob - score) < tolerance * len(each.ids)


@pytest.mark.parametrize("rows", [3, 200])
def test_int8_rounds_each_row_by_its_own_scale(rows):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(rows, 64)) * np.geomspace(1e-3, 1e3, rows)[:, None])
    kernel = np.float32(rng.normal(size=(64, 8)) * np.geomspace(1e-3, 1e3, 8))
    x[1] = 0
    matrix = precision.rounded_matrices({"embedding": {"table": kernel.T}}, "int8")["embedding"]
    error = precision.multiply(jnp.asarray(x), Matrix(*map(jnp.asarray, matrix))) - x @ kernel
    assert matrix.rows.dtype == np.int8
    assert (abs(error) <= 0.01 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(kernel, axis=0))).all()


@pytest.mark.parametrize("rows", [1, 4, 32, 48])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_every_form_of_a_product_gives_the_same_rows(dtype, rows):
    x, table = np.float32(np.random.default_rng(0).normal(size=(2, 128, 16)))
    matrix = precision.rounded_matrices({"embedding": {"table": table}}, dtype)["embedding"]
    some, every = (jax.jit(precision.multiply)(each, matrix) for each in (x[:rows], x))
    np.testing.assert_allclose(some, every[:rows], atol=1e-5)


def test_a_sentence_that_overflows_float16_is_translated_in_float32(translator):
    params = jax.tree.map(np.array, translator.params)
    params["decoder_0"]["feed_forward"]["inner"]["bias"][0] = 1e6
    params["decoder_0"]["feed_forward"]["output"]["kernel"][0] = 0
    half, full = (
        Translator(translator.config, translator.vocabulary, params, precision=name) for name in ("float16", "float32")
    )
    for [found], [expected] in zip(half.search(LINES), full.search(LINES), strict=True):
        assert found.ids == expected.ids and found.log_prob == pytest.approx(expected.log_prob, abs=1e-5)


@pytest.mark.parametrize(
    ("device", "settings", "is_exact", "fast_cpu", "expected"),
    [
        (T4, {}, False, False, NumberTypes("float16")),
        (T4, {"fits_float16": False}, False, False, NumberTypes("float32")),
        (T4, {}, True, False, NumberTypes("float32")),
        (H100, {}, False, False, NumberTypes("bfloat16")),
        (H100, {"dtype": "float32"}, False, False, NumberTypes("float32")),
        (CPU, {}, False, False, NumberTypes("float32", "float32", "bfloat16")),
        (CPU, {}, False, True, NumberTypes("float32", "bfloat16", "bfloat16")),
        (CPU, {}, True, True, NumberTypes("float32", "float32")),
        (CPU, {"d_model": 128}, False, True, NumberTypes("float32", "float32")),
    ],
)
def test_the_default_precision_is_lower_only_where_that_is_faster(
    monkeypatch, device, settings, is_exact, fast_cpu, expected
):
    monkeypatch.setattr(precision, "cpu_stores_bfloat16", lambda: True)
    monkeypatch.setattr(precision, "cpu_is_faster_in_bfloat16", lambda: fast_cpu)
    assert number_types(t2t_jax.Transformer(t2t_jax.ModelConfig(**settings), 9), device, None, is_exact) == expected


def test_a_precision_that_cannot_be_used_is_refused(trained):
    with pytest.raises(InputError, match=r"must be one of float32, .* not 'int4'"):
        t2t_jax.load(trained, precision="int4")
    with pytest.raises(InputError, match="overflow float16"):
        number_types(t2t_jax.Transformer(t2t_jax.ModelConfig(fits_float16=False), 9), T4, "float16", is_exact=False)

    class Own(t2t_jax.Transformer):
        pass

    with pytest.raises(InputError, match="a custom model cannot search in int8"):
        number_types(Own(t2t_jax.ModelConfig(), 9), CPU, "int8", is_exact=False)
