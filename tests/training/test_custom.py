"""A researcher's own parts, optimizer, objective and loop."""

import functools
import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import t2t_jax
from t2t_jax import InputError, ModelConfig, Parts, Transformer, Translator
from t2t_jax.decode import compiling
from t2t_jax.devices import parallel
from t2t_jax.store.work_folder import WorkFolder
from t2t_jax.training import loop
from t2t_jax.training.launches import compile_update, stack_batches, unstack_sums
from t2t_jax.training.layout import Layout
from t2t_jax.training.step import Custom
from t2t_jax.training.update import build_training
from tests.support import (
    RELATIVE,
    SMALL,
    V,
    assert_close,
    assert_same_run,
    batch_of,
    logged,
    small_model,
    tiny_command,
    tiny_config,
)

slow = pytest.mark.slow


class Distance(t2t_jax.MultiHeadAttention):
    """Sees only what is near, by position."""

    def attend(self, queries, memory, mask, train, tokens, memory_tokens):
        distance = self.positions_of(tokens)[:, :, None] - self.positions_of(memory_tokens)[:, None, :]
        nearness = jnp.where(mask, -jnp.abs(distance), -1e9)[:, None]
        return jax.nn.softmax(queries @ memory.keys + nearness) @ memory.values

    def positions_of(self, tokens):
        return tokens.positions


class ByIndex(Distance):
    def positions_of(self, tokens):
        return jnp.arange(tokens.positions.shape[1])[None]


class StuckInTheCache(Distance):
    def positions_of(self, tokens):
        return tokens.positions * (tokens.positions.shape[1] != 2)  # two hypotheses are one step


class Smoothing(t2t_jax.FeedForward):
    def __call__(self, x):
        return super().__call__(x + jnp.roll(x, -1, axis=1))


class Scaled(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x, positions):
        return x * self.param("scale", nn.initializers.ones, ()) + jnp.sin(positions)[..., None]


PARTS = Parts(attention=Distance, norm=lambda config: nn.RMSNorm(), positions=Scaled)


def variant(parts, **settings):
    return Transformer(ModelConfig(**SMALL | settings), V, parts)


@pytest.mark.parametrize("parts", [pytest.param(Parts(), marks=slow), PARTS])
def test_a_sound_model_passes_the_check(parts):
    assert t2t_jax.check_variant(variant(parts)) is None


@slow
@pytest.mark.parametrize(
    ("parts", "faults"),
    [
        (Parts(feed_forward=Smoothing), ["not causal", "packed", "cache"]),
        (Parts(attention=StuckInTheCache), ["cache"]),
        (Parts(cross_attention=ByIndex), ["packed", "cache"]),
    ],
)
def test_the_check_names_each_property_that_a_variant_lacks(parts, faults):
    with pytest.raises(AssertionError) as failure:
        t2t_jax.check_variant(variant(parts, init_scale=0))
    assert [fault for fault in ("not causal", "packed", "cache") if fault in str(failure.value)] == faults


def test_a_custom_model_is_never_opened_or_exported_as_the_stock_one_even_if_its_weights_fit(translator, tmp_path, cli):
    model = translator.model.clone(parts=Parts(attention=Distance))
    Translator(translator.config, translator.vocabulary, translator.params, model).save(folder := tmp_path / "m")
    assert "test_custom" not in (folder / "config.json").read_text()
    for command in (
        ["translate", folder],
        ["info", folder],
        ["export", folder, "--format=transformers", "--output", tmp_path / "o"],
    ):
        assert "this model is custom (attention=Distance)" in cli(*command, status=2).err
    with pytest.raises(InputError, match="is custom"):
        t2t_jax.load(folder, model=translator.model)
    loaded = t2t_jax.load(folder, model=functools.partial(Transformer, parts=model.parts))
    assert loaded.model.parts == model.parts
    with pytest.raises(InputError, match=r"cannot express model\.custom"):
        loaded.export(tmp_path / "o", "transformers")


def test_weights_are_never_loaded_into_other_parts_than_they_were_trained_with(trained, translator, tmp_path):
    near, by_index = (translator.model.clone(parts=Parts(attention=each)) for each in (Distance, ByIndex))
    Translator(translator.config, translator.vocabulary, translator.params, near).save(tmp_path)
    for call in (
        lambda: t2t_jax.load(trained, model=near),
        lambda: t2t_jax.load(trained / "checkpoints" / "250", model=near),
        lambda: t2t_jax.average(trained, 1, model=near),
        lambda: t2t_jax.load(tmp_path, model=near, ensemble=[trained]),
    ):
        with pytest.raises(InputError, match=r"with the stock parts, but `model` has attention=Distance.*init_from"):
            call()
    with pytest.raises(InputError, match="trained with attention=Distance, but `model` has attention=ByIndex"):
        t2t_jax.load(tmp_path, model=by_index)


@slow
def test_a_stock_model_is_a_start_for_other_parts(corpus, finished, tmp_path):
    model = functools.partial(Transformer, parts=Parts(attention=Distance))
    config = tiny_config(corpus, "train.steps=1", "train.learning_rate=1e-9")
    t2t_jax.train(config, tmp_path, init_from=finished, model=model)
    assert_close(t2t_jax.load(tmp_path, model=model).params, t2t_jax.load(finished).params)


def test_weights_that_do_not_suit_the_config_are_refused_at_once(translator):
    with pytest.raises(InputError, match=r"params: .* but the config makes it"):
        Translator(translator.config.replace({"model.d_ff": 8}), translator.vocabulary, translator.params)


@pytest.mark.parametrize("wrong", [99_999, -100])
def test_an_id_outside_the_vocabulary_is_refused(translator, wrong):
    with pytest.raises(InputError, match=f"target 2 has the id {wrong}"):
        translator.score_ids([[5, 0], [5, 0]], [[5, 0], [wrong, 0]])


@slow
def test_numpy_values_serve_as_arguments_and_ten_seeds_take_one_compilation(translator):
    lines, ids = np.array(["The dog sees the cat."]), np.array([[5, 6, 0]])
    assert translator.translate(lines, beam_size=np.int64(2), nbest=np.int32(2)) == translator.translate(list(lines))
    assert translator.score_ids(ids, ids) == translator.score_ids(ids.tolist(), ids.tolist())
    samplings = [t2t_jax.Sampling(3.0, seed=seed) for seed in np.arange(10)]
    translator.translate(lines, sampling=samplings[0], split="long")
    with mock.patch.object(compiling, "_compile", side_effect=AssertionError):
        drawn = {translator.translate(lines, sampling=sampling, split="long")[0] for sampling in samplings}
    assert len(drawn) > 5


def twice_the_loss(model, params, batch, key):
    logits = model.apply({"params": params}, *batch, train=True, rngs={"dropout": key})
    sums = t2t_jax.cross_entropy(logits, batch.target, label_smoothing=0.0)
    return sums._replace(loss=2 * sums.loss)


@slow
def test_own_parts_optimizer_and_objective_train_sharded_validate_and_resume_to_the_bit(corpus, tmp_path, cli):
    config, seen = (
        tiny_config(corpus, "train.shard_optimizer=true", "train.micro_batch_tokens=64", "data.holdout=4"),
        [],
    )
    own = {"model": Transformer(config.model, 1, PARTS), "optimizer": optax.lion(0.01), "objective": twice_the_loss}
    callbacks = [lambda metrics, state: seen.append((metrics, int(state.step)))]
    t2t_jax.train(config, tmp_path / "whole", **own, callbacks=callbacks)
    assert [(metrics["step"], step) for metrics, step in seen] == [(step, step) for step in [*range(1, 11), 10]]
    assert [metrics for metrics, _ in seen] == WorkFolder(tmp_path / "whole").read_metrics()
    losses = logged(tmp_path / "whole")
    assert losses[1] == pytest.approx(2 * logged(tmp_path / "whole", "nll")[1]) and losses[10] < losses[1]

    t2t_jax.train(config.replace({"train.steps": 4}), run := tmp_path / "resumed", **own)
    for name in own:
        with pytest.raises(InputError, match=r"cannot resume, because .*(custom|attention=Distance)"):
            t2t_jax.train(config, run, **own | {name: None})
    assert "model.custom was attention=Distance" in cli(*tiny_command(corpus, run), status=2).err
    t2t_jax.train(config, run, **own)
    assert_same_run(run, tmp_path / "whole")
    assert t2t_jax.average(run, model=own["model"]).score(["The dog"], ["Der Hund"])[0] < 0


def with_terms(model, params, batch, key):
    sums = twice_the_loss(model, params, batch, key)
    return sums, {"half": sums.nll / 2, "loss": 3 * (batch.target.segments > 0).sum()}


@slow
def test_own_terms_are_logged_per_token_over_devices_micro_batches_and_a_resume(corpus, tmp_path):
    settings = "train.micro_batch_tokens=64", "train.log_every=5", "train.keep_checkpoints=9"
    config, whole, seen = tiny_config(corpus, *settings), tmp_path / "whole", []
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):  # a caller's mesh makes no difference
        t2t_jax.train(config, whole, objective=with_terms, callbacks=[lambda metrics, _: seen.append(metrics)])
    halves = logged(whole, "objective/half")
    assert halves == pytest.approx({step: nll / 2 for step, nll in logged(whole, "nll").items()})
    assert logged(whole, "objective/loss") == {5: 3, 10: 3} and seen == WorkFolder(whole).read_metrics()
    assert b"objective/half" in b"".join(file.read_bytes() for file in (whole / "tensorboard").iterdir())

    # The run as it was at step 9, four updates after a line of the log.
    stopped = shutil.copytree(whole, tmp_path / "stopped", ignore=shutil.ignore_patterns("10", "model", "results.json"))
    t2t_jax.train(config, stopped, objective=with_terms)
    assert logged(stopped, "objective/half") == halves


def training_on_four_devices(custom, **settings):
    config = t2t_jax.Config(model=SMALL, data={"max_length": 5}).replace(settings)
    mesh = parallel.make_mesh(jax.devices())
    vocab_size = V + 1  # which the devices can share equally
    return build_training(config, vocab_size, mesh, 1, custom._replace(optimizer=optax.sgd(1.0))), config, mesh


@pytest.mark.parametrize("result", [lambda sums: sums.loss, lambda sums: (sums, {"each": jnp.ones(3)})])
def test_an_objective_that_returns_anything_else_is_told_what_to_return(result):
    training, *_ = training_on_four_devices(Custom(objective=lambda *_: result(t2t_jax.LossSums(0.0, 0.0, 1.0))))
    with pytest.raises(TypeError, match=r"must return LossSums|term 'each' must be one sum"):
        training.step.trace(training.shapes, batch_of([3, 5, 2, 4]))


@slow
@pytest.mark.parametrize("layout", [Layout(1, 1), Layout(1, 1, updates_a_launch=2)])
def test_a_loaded_teacher_is_an_argument_of_the_update_and_no_constant_in_it(translator, tmp_path, layout):
    model, params = small_model(len(translator.vocabulary), **RELATIVE, d_ff=2048)
    Translator(t2t_jax.Config(model=model.config), translator.vocabulary, params).save(tmp_path)
    teacher, batch = t2t_jax.load(tmp_path), batch_of([3, 5, 2, 4])

    def objective(model, params, batch, key):
        wanted = teacher.model.apply({"params": teacher.params}, *batch)
        return twice_the_loss(model, params, batch, key), {"nll": t2t_jax.cross_entropy(wanted, batch.target).nll}

    training, config, mesh = training_on_four_devices(Custom(objective=objective))
    update, old = compile_update(training, config, mesh, layout), training.start(None)
    [sums] = unstack_sums(update(old, parallel.from_hosts(stack_batches([batch], layout), mesh), None)[1], 1)
    expected = t2t_jax.cross_entropy(jax.jit(model.apply)({"params": params}, *batch), batch.target).nll
    assert (
        sums.terms["nll"] == pytest.approx(float(expected), rel=1e-5) and old.params["embedding"]["table"].is_deleted()
    )
    [compiled] = [cell.cell_contents for cell in update.__closure__ if hasattr(cell.cell_contents, "as_text")]
    lines = [line for line in compiled.as_text().splitlines() if " = f32[16,2048]" in line]
    assert any("parameter(" in line for line in lines) and not any("constant(" in line for line in lines)


class InFloat32(nn.Module):
    """Gives back the part of its weights that 16 bits would lose."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", nn.initializers.constant(1 + 2**-12), (16, 16))
        return (x @ ((kernel - 1) * 2**10)).astype(x.dtype)


def with_distance_from_16_bits(model, params, batch, key):
    table, sums = params["embedding"]["table"], twice_the_loss(model, params, batch, key)
    return sums._replace(loss=jnp.abs(table - jax.lax.reduce_precision(table, 8, 7)).sum())


@slow
@pytest.mark.parametrize(
    "custom",
    [
        Custom(model=functools.partial(Transformer, parts=Parts(feed_forward=InFloat32))),
        Custom(objective=with_distance_from_16_bits),
    ],
)
def test_sharding_the_optimizer_rounds_no_weight_that_a_users_code_reads(custom):
    def loss(shard):
        training, *_ = training_on_four_devices(custom, **{"model.dtype": "bfloat16", "train.shard_optimizer": shard})
        return float(training.step(training.start(None), batch_of([3, 5, 2, 4]))[1].loss)

    assert loss(shard=True) == pytest.approx(loss(shard=False), rel=1e-4)


def test_a_model_whose_config_contradicts_the_users_is_refused(corpus, tmp_path):
    with pytest.raises(InputError, match=r"model\.d_ff = 24, but the config of `model` has 8"):
        t2t_jax.train(tiny_config(corpus), tmp_path, model=small_model(d_ff=8, dropout=0.1)[0])


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.mark.slow
def test_batches_are_the_trainers(corpus, tmp_path, monkeypatch):
    seen, compile_update = [], loop.compile_update

    def watched(*args):
        update = compile_update(*args)
        return lambda state, batch, scale: seen.append(jax.device_get(batch)) or update(state, batch, scale)

    monkeypatch.setattr(loop, "compile_update", watched)
    t2t_jax.train(config := tiny_config(corpus), tmp_path)
    from_folder = t2t_jax.batches(tmp_path)
    assert_close(take(from_folder, 10), seen, atol=0)
    sides = [Path(file).read_text(encoding="utf-8").splitlines() for file in corpus]
    assert_close(take(t2t_jax.batches(*sides, config=config, vocabulary=from_folder.vocabulary), 10), seen, atol=0)


def test_a_position_goes_through_json_and_on_to_other_hosts(finished):
    whole = t2t_jax.batches(finished)
    take(whole, 5)
    position = json.loads(json.dumps(whole.position))
    shares = [take(t2t_jax.batches(finished, position=position, host=host, hosts=3), 4) for host in range(3)]
    joined = jax.tree.map(lambda *rows: np.concatenate(rows), *shares)
    assert_close(joined, jax.tree.map(lambda x: np.pad(x, ((0, 1), (0, 0))), take(whole, 4)), atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a"], ["b"]), "need a vocabulary"),
        (("a", ["b"]), "not one string"),
        (([[1]],), "needs a list of targets"),
        (([[1]], [[1], [2]]), "1 sources, but 2 targets"),
        (([[1] * 300], [[1]]), "no pair with 1 to 256"),
    ],
)
def test_batches_says_what_it_wants(arguments, message):
    with pytest.raises((TypeError, InputError), match=message):
        t2t_jax.batches(*arguments)
