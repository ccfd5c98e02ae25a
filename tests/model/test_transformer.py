import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t2t_jax
from t2t_jax import Batch, Tokens, cross_entropy, pad
from t2t_jax.model.cost import update_flops
from tests.model import reference
from tests.support import RELATIVE, ROTARY, V, assert_close, batch_of, sentences, slow, small_model

VARIANTS = [{"num_layers": 2}, {"d_k": 3, "d_v": 5, "positions": "learned", "pre_norm": True}, ROTARY, RELATIVE]


def loss_and_gradients(model, params, batch):
    def loss(params):
        return cross_entropy(model.apply({"params": params}, *batch), batch.target).loss

    return jax.jit(jax.value_and_grad(loss))(params)


@pytest.mark.parametrize("settings", VARIANTS)
def test_logits_and_loss_equal_the_papers_equations(settings):
    model, params = small_model(**settings)
    sources, targets = sentences([7, 3, 1]), sentences([4, 6, 2], seed=1)
    logits = jax.jit(model.apply)({"params": params}, pad(sources), pad(targets))
    expected = [reference.logits(params, model.config, *pair) for pair in zip(sources, targets, strict=True)]
    assert_close([logits[row, : len(target)] for row, target in enumerate(targets)], expected, atol=2e-5)
    losses = [sum(map(reference.loss, expected, targets, [epsilon] * 3)) for epsilon in (0.1, 0.0)]
    assert_close(tuple(cross_entropy(logits, pad(targets), 0.1)), (*losses, 12))


@pytest.mark.parametrize(
    "settings", [VARIANTS[0], *slow(*VARIANTS[1:], {"attention_bias": True, "logits_bias": True, "start_id": 5})]
)
def test_cached_decoding_equals_uncached_while_beams_change_places_and_the_cache_grows(settings):
    model, params = small_model(**settings)
    rng, source, beams, steps = np.random.default_rng(0), pad(sentences([7, 3])), 3, 20
    cache = jax.jit(lambda source: model.apply({"params": params}, source, 7, beams, method="start"))(source)
    step = jax.jit(lambda *args: model.apply({"params": params}, *args, method="step"))
    whole = jax.jit(
        lambda ids: model.apply({"params": params}, jax.tree.map(lambda x: x.repeat(beams, 0), source), ids)
    )
    ids = np.zeros((2, beams, steps), np.int32)
    for t in range(steps):
        logits, cache = step(cache.grow(steps) if t == 7 else cache, ids[:, :, t - 1], t)
        assert_close(logits.reshape(-1, V), whole(pad(ids.reshape(-1, steps)))[:, t], atol=2e-5)
        parents = rng.integers(0, beams, (2, beams))
        cache, ids = cache.reorder(parents), np.take_along_axis(ids, parents[..., None], 1)
        ids[:, :, t] = rng.integers(0, V, (2, beams))


@pytest.mark.parametrize("settings", [{}, *slow(ROTARY, RELATIVE)])
def test_packed_loss_and_gradients_equal_unpacked(settings):
    model, params = small_model(**settings)
    plain = Batch(pad(sentences([5, 2, 4])), pad(sentences([3, 6, 1], seed=1)))

    def pack(side):
        real = side.segments > 0
        fields = side.ids, side.segments * np.arange(1, 4)[:, None], side.positions
        return Tokens(*(np.pad(field[real], (0, 2))[None] for field in fields))

    packed = Batch(*map(pack, plain))
    assert_close(loss_and_gradients(model, params, packed), loss_and_gradients(model, params, plain), atol=1e-4)


@pytest.mark.slow
def test_a_row_of_padding_gives_finite_loss_and_float32_gradients_in_bfloat16():
    model, params = small_model(dtype="bfloat16")
    loss, gradients = loss_and_gradients(model, params, batch_of([5, 0]))
    assert all(x.dtype == jnp.float32 and np.isfinite(x).all() for x in jax.tree.leaves((loss, gradients)))
    assert loss == pytest.approx(float(loss_and_gradients(*small_model(), batch_of([5, 0]))[0]), rel=0.02)
    encoded = jax.eval_shape(lambda: model.apply({"params": params}, batch_of([5]).source, method="encode"))
    assert encoded.dtype == jnp.bfloat16


def test_initial_weights_are_glorot_with_embeddings_of_the_papers_scale():
    model = t2t_jax.Transformer(t2t_jax.ModelConfig(num_layers=1, d_model=64, d_ff=192, init_scale=0.5), 500)
    params = jax.jit(t2t_jax.init_params, static_argnums=0)(model, jax.random.key(0))
    block, limit = params["encoder_0"]["feed_forward"], (6 / (64 + 192)) ** 0.5
    assert params["embedding"]["table"].std() == pytest.approx(64**-0.5, rel=0.02)
    assert np.abs(block["inner"]["kernel"]).max() == pytest.approx(limit, rel=0.01)
    assert np.abs(block["output"]["kernel"]).max() == pytest.approx(limit / 2, rel=0.01)


def test_the_model_attends_through_equation_1_which_equals_jaxs_own_in_value_and_gradient(monkeypatch):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 5, 4, 8)).astype(np.float32)

    def ours(*arrays):
        return t2t_jax.scaled_dot_product_attention(
            *(x.swapaxes(1, 2) for x in arrays), np.tri(5, dtype=bool)
        ).swapaxes(1, 2)

    def value_and_gradients(function):
        value, backward = jax.vjp(function, q, k, v)
        return value, backward(jnp.cos(value))

    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    assert_close(*(jax.jit(value_and_gradients, static_argnums=0)(function) for function in (ours, theirs)))
    equation_1 = mock.Mock(wraps=t2t_jax.scaled_dot_product_attention)
    monkeypatch.setattr("t2t_jax.model.attention.scaled_dot_product_attention", equation_1)
    model, params = small_model(num_layers=2)
    jax.eval_shape(lambda: model.apply({"params": params}, *batch_of([3])))
    assert equation_1.call_count == 2 * 3


def test_a_mask_without_an_axis_of_rows_is_not_taken_for_one_of_heads():
    model, params = small_model()
    layer, x = t2t_jax.MultiHeadAttention(model.config), np.float32(np.random.default_rng(0).normal(size=(1, 2, 16)))
    run = jax.jit(lambda mask: layer.apply({"params": params["encoder_0"]["self_attention"]}, x, x, mask))
    assert_close(run(np.tri(2, dtype=bool)), run(np.tri(2, dtype=bool)[None]), atol=0)


def test_a_step_beyond_the_cache_is_an_error_or_under_jit_nan():
    model, params = small_model()
    cache = jax.jit(lambda: model.apply({"params": params}, pad([[1, 0]]), 2, method="start"))()
    step = functools.partial(model.apply, {"params": params}, cache, np.int32([[3]]), method="step")
    with pytest.raises(ValueError, match="position is 2, but the cache has room for 2 steps"):
        step(2)
    assert [np.isnan(jax.jit(step)(position)[0]).all() for position in (1, 2, -1)] == [False, True, True]


@pytest.mark.parametrize(("preset", "count"), [("base_ende", 63_045_632), ("big_ende", 214_171_648)])
def test_parameter_counts_are_the_papers_formula(preset, count):
    assert t2t_jax.info(preset)["parameters"] == count


@pytest.mark.parametrize("changes", [[], ["model.gated=true", "model.num_kv_heads=2"]])
def test_counted_flops_are_the_compilers(changes):
    config = t2t_jax.load_config("base_ende", ["model.num_layers=1", "train.batch_tokens=256", *changes])
    model, batch = t2t_jax.Transformer(config.model, 1000), batch_of([256])
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), *batch))
    forward = jax.jit(model.apply).lower(shapes, *batch).cost_analysis()["flops"]
    assert update_flops(config, 1000) == pytest.approx(3 * forward, rel=0.02)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (np.ones((1, 2), int), pad([[1]]), "source must be Tokens"),
        (pad([[1]]), pad([[1]])._replace(ids=np.ones((1, 1))), "target.ids must be an integer array"),
        (pad([[1]])._replace(positions=np.zeros(1, int)), pad([[1]]), r"source.positions must be \[rows, length\]"),
        (pad([[1]]), pad([[1], [2]]), "source has 1 rows, but target has 2"),
    ],
)
def test_a_wrong_input_is_named(source, target, message):
    model, params = small_model()
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(model.apply, {"params": params}, source, target)


@pytest.mark.slow
def test_remat_changes_no_name_loss_or_gradient_even_with_dropout_and_keeps_less():
    batch = batch_of([5, 7])

    def run(remat):
        model, params = small_model(num_layers=2, dropout=0.2, remat=remat)

        def loss(params):
            logits = model.apply({"params": params}, *batch, True, rngs={"dropout": jax.random.key(0)})
            return cross_entropy(logits, batch.target).loss

        kept = jax.eval_shape(lambda: jax.tree.leaves(jax.vjp(loss, params)[1]))
        cache = jax.eval_shape(lambda: model.apply({"params": params}, batch.source, 3, method="start"))
        jax.eval_shape(
            functools.partial(model.apply, method="step"), {"params": params}, cache, batch.target.ids[:, :1], 0
        )
        return jax.jit(jax.value_and_grad(loss))(params), sum(x.size for x in kept)

    (plain, plain_size), (recomputed, recomputed_size) = run(False), run(True)
    assert_close(recomputed, plain)
    assert recomputed_size < plain_size / 2


def test_attention_dropout_zeroes_its_share_of_the_weights_in_training_alone_and_scales_the_rest():
    layer = t2t_jax.MultiHeadAttention(t2t_jax.ModelConfig(d_model=64, num_heads=1, attention_dropout=0.25))
    x, identity = np.eye(64, dtype=np.float32)[None], {"kernel": np.eye(64, dtype=np.float32)}
    # Each token's value is its own one-hot vector, so the output is the matrix of weights.
    params = {"params": dict.fromkeys(("query", "key", "value", "output"), identity)}
    weights, dropped = (
        layer.apply(params, x, x, None, on, rngs={"dropout": jax.random.key(0)}) for on in (False, True)
    )
    assert_close(weights.sum(axis=-1), np.ones((1, 64)))
    assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.03)
    assert_close(dropped, np.where(dropped == 0, 0, weights / 0.75))
