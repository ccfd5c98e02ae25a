"""The variants that settings choose. Their equations are tested beside the paper's."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

import t2t_jax
from t2t_jax import Config, InputError, ModelConfig, Parts, Transformer
from tests.support import RELATIVE, ROTARY, SMALL, V, assert_close, batch_of, small_model


class Local(t2t_jax.MultiHeadAttention):
    def attend(self, queries, memory, mask, train, tokens, memory_tokens):
        distance = abs(tokens.positions[:, :, None] - memory_tokens.positions[:, None, :])
        return super().attend(queries, memory, mask & (distance <= 4), train)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        (ROTARY, Parts()),
        (RELATIVE | {"remat": True}, Parts()),
        ({"positions": "rotary"}, Parts(cross_attention=Local)),
        ({"positions": "relative"}, Parts(attention=Local)),
    ],
)
def test_variants_are_causal_and_the_same_packed_and_cached(settings, parts):
    t2t_jax.check_variant(Transformer(ModelConfig(**SMALL | settings), V, parts))


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({"positions": "rotary"}, Parts(attention=Local)),
        ({"num_kv_heads": 1}, Parts(cross_attention=Local)),
        ({"norm": "rms"}, Parts(norm=lambda _: nn.LayerNorm())),
    ],
)
def test_a_part_that_would_undo_a_setting_is_refused(settings, parts):
    with pytest.raises(InputError, match="the model's settings choose its"):
        t2t_jax.init_params(Transformer(ModelConfig(**SMALL | settings), V, parts), jax.random.key(0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.num_kv_heads": 3}, "3 does not divide 8"),
        ({"model.positions": "rotary", "model.d_k": 5}, "d_k must be even, not 5"),
        ({"model.relative_distance": 16}, "above half of relative_buckets"),
        ({"model.positions": "relative", "model.attention_kernel": "cudnn"}, "no gradient"),
    ],
)
def test_sizes_that_a_variant_cannot_have_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Config().replace(changes)


@pytest.mark.parametrize(
    ("setting", "more"),
    [
        ("positions=rotary", 0),
        ("positions=relative", 2 * 32 * 8),
        ("norm=rms", -5 * 512),
        ("gated=true", 2 * 513 * 2048),
        ("num_kv_heads=2", -3 * 2 * 512 * 384),
        ("tie_embeddings=false", 37_000 * 512),
    ],
)
def test_info_counts_what_a_variant_adds_to_one_layer_of_base(setting, more):
    def parameters(*overrides):
        return t2t_jax.info("base_ende", ["model.num_layers=1", *overrides])["parameters"]

    assert parameters(f"model.{setting}") - parameters() == more


def test_with_grouped_queries_each_heads_weights_are_recorded():
    model, params = small_model(**ROTARY)
    apply = jax.jit(functools.partial(model.apply, mutable="intermediates"))
    (weights,) = apply({"params": params}, *batch_of([5, 3]))[1]["intermediates"]["decoder_0"]["cross_attention"][
        "weights"
    ]
    assert_close(weights.sum(axis=-1), np.ones((2, 4, 5)))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [ROTARY, RELATIVE])
@pytest.mark.usefixtures("optimised")
def test_variants_learn_the_demo_from_the_command_line_and_both_searches_translate_it(cli, tmp_path, settings):
    overrides = {f"model.{key}": str(value).lower() for key, value in settings.items()}
    overrides |= {"model.num_layers": 1, "train.steps": 250, "train.eval_every": 1000, "train.learning_rate": 0.01}
    overrides |= {"train.checkpoint_every": 1000}
    cli("train", "demo", "--workdir", tmp_path, *(f"--set={key}={value}" for key, value in overrides.items()))
    for search in ("exact", "fast"):
        found = t2t_jax.load(tmp_path).translate(["The dog sees the cat."] * 9, search=search)
        assert found == ["Der Hund sieht die Katze."] * 9
