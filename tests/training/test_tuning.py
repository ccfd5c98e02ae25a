"""Training only some weights: LoRA, `train.freeze`, and weights that a user's part adds."""

import functools
import shutil

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import t2t_jax
from t2t_jax import Config, InputError, Parts, Transformer
from t2t_jax.data.datasets.demo import demo_pairs
from t2t_jax.devices import parallel
from t2t_jax.model import lora
from t2t_jax.store.checkpoints import read_subset
from t2t_jax.training.signals import Interrupted
from t2t_jax.training.step import Custom
from t2t_jax.training.trainable import names_of, trained_names, with_adapters
from t2t_jax.training.update import build_training
from tests.support import (
    RELATIVE,
    SMALL,
    TINY,
    V,
    assert_close,
    assert_same_run,
    batch_of,
    logged,
    small_model,
    tiny_config,
    weights,
)
from tests.training.accidents import signal_before

BATCH = batch_of([1, 1, 10, 10, 2, 0, 3, 9])


def adapted(params, **train):
    """With adapters that have been trained."""
    rng, params = np.random.default_rng(0), with_adapters(params, Config(train={"lora_rank": 2} | train).train)
    return jax.tree.map_with_path(
        lambda path, x: rng.normal(0, 0.2, x.shape).astype("f") if path[-1].key == lora.UP else np.asarray(x), params
    )


@pytest.mark.parametrize(("settings", "dtype"), [({"attention_bias": True}, "float32"), (RELATIVE, "bfloat16")])
def test_a_model_with_adapters_computes_what_the_merged_one_does(settings, dtype):
    model, params = small_model(dtype=dtype, **settings)
    logits = jax.jit(lambda params: model.apply({"params": params}, *BATCH, train=True))
    ordinary = lora.merged(adapted(params, lora_alpha=3.0))
    assert names_of(ordinary) == names_of(params) and np.abs(logits(ordinary) - logits(params)).max() > 1
    assert_close(logits(adapted(params, lora_alpha=3.0)), logits(ordinary), atol=1e-4 if dtype == "float32" else 0.3)


@pytest.mark.slow
@pytest.mark.usefixtures("interpreted")
def test_the_gpu_kernels_give_adapters_the_same_gradients():
    (model, params), fused = (
        small_model(),
        {"attention_kernel": "triton", "fused_kernels": ("feed_forward", "residual")},
    )
    params = adapted(params, lora_parts=["query", "value", "output", "inner"])

    def gradients(model):
        def loss(params):
            return t2t_jax.cross_entropy(model.apply({"params": params}, *BATCH, train=True), BATCH.target).loss

        return jax.jit(jax.grad(loss))(params)

    assert_close(gradients(small_model(**fused)[0]), gradients(model), atol=1e-3)


def test_lora_parts_and_freeze_choose_the_adapters():
    train = Config(train={"lora_rank": 2, "lora_parts": "query,value", "freeze": "encoder,cross_attention"}).train
    assert trained_names(small_model()[1], train) == {
        f"decoder_0/self_attention/{layer}/lora_{half}" for layer in ("query", "value") for half in ("down", "up")
    }
    with pytest.raises(InputError, match=r"train\.lora_parts: 'embedding' names no part"):
        trained_names(small_model()[1], Config(train={"lora_rank": 2, "lora_parts": "embedding"}).train)


@pytest.mark.parametrize("train", [{"lora_rank": 2}, {"freeze": "encoder,embedding"}])
def test_frozen_weights_have_no_optimizer_state_and_their_matrices_take_16_bits(train):
    config = Config(model=SMALL | {"dtype": "bfloat16"}, train=train)
    state = build_training(config, V, parallel.make_mesh(jax.devices()[:1]), 1).shapes
    trained = trained_names(small_model()[1], config.train)
    assert names_of(optax.tree.get(state.optimizer, "mu")) == trained
    assert state.params["embedding"]["table"].dtype == "bfloat16"
    assert state.params["encoder_0"]["feed_forward"]["inner"]["kernel"].dtype == "bfloat16"
    assert state.params["encoder_0"]["feed_residual"]["norm"]["scale"].dtype == "float32"


@pytest.mark.slow
@pytest.mark.parametrize(("model", "train"), [({}, {}), (RELATIVE, {"lora_rank": 4})])
def test_weights_sharded_by_layer_give_the_same_updates_and_each_of_four_devices_a_quarter(model, train):
    def run(devices, shard_weights):
        config = Config(model=SMALL | model, train=train | {"shard_weights": shard_weights})
        mesh = parallel.make_mesh(jax.devices()[:devices])
        training = build_training(config, V, mesh, 2, Custom(optimizer=optax.sgd(0.1, momentum=0.5)))
        state, losses = training.start(small_model(**model)[1]), []
        for _ in range(3):
            state, sums, _ = training.step(state, parallel.from_hosts(BATCH, mesh))
            losses.append(float(sums.loss))
        held = sum(x.addressable_shards[0].data.size for x in jax.tree.leaves(state))
        return losses, jax.device_get(state), held

    (losses, state, held), (wanted_losses, wanted_state, whole) = run(4, True), run(1, False)
    assert losses == pytest.approx(wanted_losses, rel=1e-5) and losses[2] < losses[0]
    assert_close(state, wanted_state, atol=1e-5)
    assert 0.25 <= held / whole < 0.3  # vectors are not split


@pytest.fixture
def start(corpus, tmp_path):
    vocabulary = t2t_jax.train_vocabulary([side for pair in demo_pairs("valid")[:100] for side in pair], 400)
    t2t_jax.Translator(tiny_config(corpus), vocabulary, small_model(400)[1]).save(tmp_path / "start" / "model")
    return tmp_path / "start" / "model"


def changed(run, start):
    return {name for name, x in weights(run).items() if not np.array_equal(x, weights(start.parent)[name])}


def test_lora_needs_a_model_and_its_other_settings_need_a_rank(corpus, tmp_path):
    with pytest.raises(InputError, match=r"tunes a trained model \(train.lora_rank\)"):
        t2t_jax.train(tiny_config(corpus, "train.lora_rank=2"), tmp_path / "run")
    with pytest.raises(InputError, match="need a lora_rank"):
        tiny_config(corpus, "train.lora_parts=query")


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["model.dtype=bfloat16", "train.shard_weights=true"]])
def test_a_lora_run_saves_only_adapters_resumes_to_the_bit_and_ends_as_an_ordinary_model(corpus, start, tmp_path, more):
    config, run = tiny_config(corpus, "train.lora_rank=4", "train.select=last", *more), tmp_path / "run"
    t2t_jax.train(config, whole := tmp_path / "whole", init_from=start)
    assert logged(whole)[10] < logged(whole)[1]
    assert changed(whole, start) == {name for name in weights(start.parent) if name.endswith("kernel")}
    assert all("/lora_" in name for name in read_subset(whole / "checkpoints", 10).saved)
    assert_close(t2t_jax.average(whole, 2).params, t2t_jax.load(whole).params, atol=0)

    with pytest.raises(Interrupted):
        t2t_jax.train(config, run, init_from=start, callbacks=signal_before(4))
    shutil.rmtree(start)
    with pytest.raises(InputError, match=r"cannot resume, because train\.lora_rank was 4"):
        t2t_jax.train({"train.lora_rank": 8}, run)
    t2t_jax.train(None, run)
    assert_same_run(run, whole)

    (run / "checkpoints" / "frozen.safetensors").write_bytes(b"other")
    with pytest.raises(InputError, match=r"frozen\.safetensors: is damaged"):
        t2t_jax.load(run / "checkpoints" / "10")


@pytest.mark.slow
def test_freeze_may_change_in_a_run_and_every_checkpoint_stays_whole(corpus, start, tmp_path):
    run, snapshots = tmp_path / "run", {0: t2t_jax.load(start).params}
    phases = {3: "encoder,embedding", 6: "decoder,embedding", 9: "none"}
    for steps, freeze in phases.items():
        settings = f"train.steps={steps}", f"train.freeze={freeze}", "train.checkpoint_every=3", "train.average_last=1"
        t2t_jax.train(
            tiny_config(corpus, *settings, "train.keep_checkpoints=5", "train.select=last"), run, init_from=start
        )
        snapshots[steps] = t2t_jax.load(run).params
    for step, moved in {3: {"decoder_0"}, 6: {"encoder_0"}, 9: {"decoder_0", "encoder_0", "embedding"}}.items():
        same = jax.tree.map(np.array_equal, snapshots[step], snapshots[step - 3])
        assert {part for part in same if not jax.tree.all(same[part])} == moved
        assert_close(t2t_jax.load(run / "checkpoints" / str(step)).params, snapshots[step], atol=0)


@pytest.mark.slow
def test_a_run_that_trained_everything_goes_on_frozen_with_its_optimizers_state(corpus, copy, finished):
    """Its checkpoint is as those of version 0.3, which had all weights and moments whatever was frozen."""
    counts = []
    config = tiny_config(corpus, "train.steps=12", "train.freeze=encoder", "train.average_last=1")
    t2t_jax.train(config, copy, callbacks=[lambda _, state: counts.append(int(state.optimizer[0].count))])
    before, after = t2t_jax.load(finished / "checkpoints/10").params, t2t_jax.load(copy).params
    assert counts[:2] == [11, 12] and not np.array_equal(before["embedding"]["table"], after["embedding"]["table"])
    assert_close(after["encoder_0"], before["encoder_0"], atol=0)


class WithAdapter(t2t_jax.FeedForward):
    def setup(self):
        super().setup()
        self.extra = nn.Dense(self.config.d_model, use_bias=False, kernel_init=nn.initializers.zeros)

    def __call__(self, x):
        return super().__call__(x) + self.extra(x)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["train.lora_rank=2"]])
def test_weights_that_a_users_part_adds_are_initialised_listed_and_trained(corpus, start, tmp_path, caplog, more):
    model, run = functools.partial(Transformer, parts=Parts(feed_forward=WithAdapter)), tmp_path / "run"
    caplog.set_level("INFO", "t2t_jax")
    for steps in (2, 4):
        config = tiny_config(corpus, f"train.steps={steps}", "train.select=last", "train.average_last=1", *more)
        t2t_jax.train(config, run, init_from=start, model=model)
    assert "initialised: decoder_0/feed_forward/extra/kernel, encoder_0/feed_forward/extra/kernel" in caplog.text
    extra = t2t_jax.load(run, model=model).params["encoder_0"]["feed_forward"]["extra"]["kernel"]
    earlier = t2t_jax.load(run / "checkpoints" / "4", model=model).params["encoder_0"]["feed_forward"]["extra"][
        "kernel"
    ]
    assert np.abs(extra).min() > 0 and np.array_equal(extra, earlier)
    assert (
        subset := read_subset(run / "checkpoints", 4)
    ) is None or "encoder_0/feed_forward/extra/kernel" in subset.trained


def test_a_part_that_lacks_a_weight_of_the_initial_model_is_refused(corpus, start, tmp_path):
    model = functools.partial(Transformer, parts=Parts(norm=lambda _: nn.RMSNorm()))
    with pytest.raises(InputError, match=r"norm/bias is \(16,\), but the config makes it None"):
        t2t_jax.train(tiny_config(corpus), tmp_path / "run", init_from=start, model=model)


@pytest.mark.slow
def test_lora_trains_the_embedding_if_the_vocabulary_has_grown(corpus, start, tmp_path):
    settings = [setting for setting in TINY if not setting.startswith("vocab.")]
    config = t2t_jax.load_config("demo", [*settings, "train.lora_rank=2", "train.steps=2"])
    t2t_jax.train(
        config.replace({"data.corpora": [{"files": corpus, "tag": "<new>"}]}), tmp_path / "run", init_from=start
    )
    assert "embedding/table" in read_subset(tmp_path / "run" / "checkpoints", 2).trained
