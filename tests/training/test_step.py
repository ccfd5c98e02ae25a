import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import t2t_jax
from t2t_jax import Batch, Config, cross_entropy, init_state, load_config, pad, train_step
from t2t_jax.devices import parallel
from t2t_jax.model.cost import activation_bytes
from t2t_jax.training.layout import Layout, choose_layout, parameter_bytes
from t2t_jax.training.optimizer import clip_and_freeze, make_schedule
from t2t_jax.training.update import build_training
from tests.support import SMALL, V, assert_close, batch_of, finish, sentences, slow, small_model, spawn

KEY = jax.random.key(0)
# Devices and micro-batches get from 2 to 20 tokens. Plain SGD would show a gradient of the wrong scale.
BATCH = batch_of([1, 1, 10, 10, 2, 0, 3, 9])
OPTIMIZER = optax.sgd(lambda count: 1.0)
MODEL, PARAMS = small_model()
STATE = init_state(PARAMS, OPTIMIZER)
step = functools.partial(train_step, model=MODEL, optimizer=OPTIMIZER)


@functools.cache
def expected():
    return jax.device_get(jax.jit(step)(STATE, BATCH, KEY))


def test_the_fast_loss_equals_the_plain_one_in_value_and_gradient():
    target, logits = pad(sentences([5, 2])), np.float32(np.random.default_rng(0).normal(0, 3, (2, 5, V)))

    def plain(logits, epsilon):
        one_hot = jax.nn.one_hot(target.ids, V)
        wanted = one_hot * (1 - epsilon) + (1 - one_hot) * epsilon / (V - 1)
        return -jnp.sum(wanted * jax.nn.log_softmax(logits) * target.segments[..., None])

    for field, epsilon in enumerate((0.1, 0.0)):
        fast = jax.jit(jax.value_and_grad(lambda x, field=field: cross_entropy(x, target, 0.1)[field]))
        assert_close(fast(logits), jax.jit(jax.value_and_grad(plain))(logits, epsilon))


def test_the_schedule_is_equation_3():
    for schedule in (t2t_jax.paper_schedule(512), make_schedule(Config())):
        rates = [float(schedule(count)) for count in (0, 3999, 15_999)]
        assert rates == pytest.approx([6.988e-4 / 4000, 6.988e-4, 6.988e-4 / 2], rel=1e-3)


def test_the_linear_schedule_rises_to_the_rate_falls_to_zero_and_stays_there():
    schedule = make_schedule(load_config("demo", ["train.steps=6", "train.warmup_steps=2", "train.learning_rate=1"]))
    assert [float(schedule(count)) for count in range(9)] == [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0, 0]


def test_the_default_optimizer_is_the_papers_adam():
    optimizer, params = t2t_jax.make_optimizer(Config()), np.ones((1, 1), np.float32)
    state, m, v = optimizer.init(params), 0, 0
    for t, g in enumerate([3e-9, -1e-9, 2e-9], 1):
        update, state = optimizer.update(params * g, state, params)
        m, v = 0.9 * m + 0.1 * g, 0.98 * v + 0.02 * g**2
        wanted = -(512**-0.5) * t * 4000**-1.5 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.98**t)) + 1e-9)
        assert update[0, 0] == pytest.approx(wanted, rel=1e-4)


def test_an_update_follows_the_gradient_of_the_mean_over_all_tokens():
    def mean_loss(params):
        return cross_entropy(MODEL.apply({"params": params}, *BATCH), BATCH.target).loss / 36

    assert_close(expected()[0].params, jax.tree.map(np.subtract, PARAMS, jax.jit(jax.grad(mean_loss))(PARAMS)))


def test_unequal_micro_batches_equal_one_batch_and_advance_the_schedule_once():
    state, sums = jax.jit(functools.partial(step, micro_batches=4))(STATE, BATCH, KEY)
    assert_close((state, sums), expected())
    assert optax.tree.get(state.optimizer, "count") == 1


def test_the_step_under_pmap_equals_the_jit_step():
    shards = jax.tree.map(lambda x: x.reshape(4, 2, -1), BATCH)
    outputs = jax.pmap(functools.partial(step, axis_name="i"), "i", in_axes=(None, 0, None))(STATE, shards, KEY)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[3], outputs), expected())


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_the_step_under_shard_map_equals_the_jit_step(check_vma):
    specs = {"in_specs": (parallel.REPLICATED, parallel.ROWS, parallel.REPLICATED), "out_specs": parallel.REPLICATED}
    own = functools.partial(step, axis_name="data", micro_batches=2)
    mapped = jax.shard_map(own, mesh=parallel.make_mesh(jax.devices()), check_vma=check_vma, **specs)
    assert_close(jax.jit(mapped)(STATE, BATCH, KEY), expected())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_step_with_dropout_on_a_users_mesh_equals_the_step_without_one(kind):
    model, params = small_model(dropout=0.2, positions="learned", max_positions=10)
    own, state = jax.jit(functools.partial(step, model=model, micro_batches=2)), init_state(params, OPTIMIZER)
    plain = jax.device_get(own(state, BATCH, KEY))
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("rows",), (kind,))):
        assert_close(own(state, jax.device_put(BATCH, NamedSharding(mesh, PartitionSpec("rows"))), KEY), plain)


@pytest.mark.parametrize("optimizer", ["adam", *slow("muon")])
def test_four_devices_with_sharded_state_equal_one(optimizer):
    def run(devices, shard):
        settings = {"optimizer": optimizer, "shard_optimizer": shard, "learning_rate": 0.01, "warmup_steps": 1}
        config = Config(model=SMALL, train=settings)
        mesh = parallel.make_mesh(jax.devices()[:devices])
        training = build_training(config, V, mesh, 1)
        state = training.start(PARAMS)
        for _ in range(3):
            old, (state, sums, _) = state, training.step(state, parallel.from_hosts(BATCH, mesh))
        assert old.params["embedding"]["table"].is_deleted()
        kernel = state.params["encoder_0"]["feed_forward"]["inner"]["kernel"]
        held = {x.addressable_shards[0].data.shape for x in jax.tree.leaves(state) if x.shape == kernel.shape}
        assert held == {(4 if shard else 16, 24)}
        return jax.device_get((state, sums))

    assert_close(run(4, True), run(1, False), atol=1e-4)


def test_an_update_that_is_not_finite_is_skipped_and_counted():
    broken = jax.tree.map(np.copy, PARAMS)
    broken["embedding"]["table"][3] = np.inf
    state, sums = jax.jit(step)(init_state(broken, OPTIMIZER), BATCH, KEY)
    jax.tree.map(np.testing.assert_array_equal, state[:2], (broken, STATE.optimizer))
    assert (state.step, state.skipped, np.isnan(sums.loss)) == (1, 1, True)


@pytest.mark.parametrize("preset", ["base_ende", "big_ende"])
def test_a_paper_preset_keeps_its_update_on_one_small_gpu_or_64_chips(preset):
    config = load_config(preset, ["model.dtype=bfloat16"])
    assert config.rows_per_update * 256 == pytest.approx(25_000, rel=0.02)
    small, pod = choose_layout(config, 37_000, 1, 8 << 30), choose_layout(config, 37_000, 64, 16 << 30)
    assert small.micro_batches > 1 and 96 <= small.device_rows < 96 + small.micro_batches
    assert pod == Layout(1, 2)
    assert choose_layout(config.replace({"train.micro_batch_tokens": 1024}), 37_000, 8, None) == Layout(3, 4)


@pytest.mark.parametrize("preset", ["base_ende", "big_ende"])
def test_on_a_cpu_a_micro_batch_keeps_at_most_a_gigabyte_and_a_small_model_needs_only_one(preset):
    config = load_config(preset, ["model.dtype=float32"])
    layout = choose_layout(config, 37_000, 1, None, "cpu")
    assert 2**29 < layout.micro_rows * activation_bytes(config, 37_000, "cpu") <= 2**30
    assert choose_layout(load_config("multi30k_long"), 6000, 1, None, "cpu").micro_batches == 1


def test_a_wrong_argument_is_named():
    with pytest.raises(ValueError, match=r"micro_batches \(3\) must divide the 8 rows"):
        step(STATE, BATCH, KEY, micro_batches=3)
    with pytest.raises(TypeError, match="batch must be a Batch"):
        step(STATE, tuple(BATCH), KEY)
    with pytest.raises(ValueError, match="logits"):
        cross_entropy(np.zeros((8, V)), Batch(*BATCH).target)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_weight_decay_shrinks_matrices_by_rate_times_decay_and_leaves_biases_and_norms(optimizer):
    config = Config(train={"optimizer": optimizer, "weight_decay": 0.1, "learning_rate": 0.5, "warmup_steps": 1})
    made = t2t_jax.make_optimizer(config)
    params = {"embedding": PARAMS["embedding"], "layer": PARAMS["encoder_0"]["feed_forward"]}
    updates, _ = jax.jit(made.update)(jax.tree.map(np.zeros_like, params), made.init(params), params)
    assert_close(updates, jax.tree.map(lambda x: -0.05 * x * (x.ndim == 2), params))


def test_a_logit_of_minus_infinity_without_smoothing_gives_optaxs_value():
    logits, target = np.float32([[[0, -np.inf, 1], [-np.inf, 2, 0]]]), pad([[2]], length=2)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: cross_entropy(x, target, 0.0).loss))(logits)
    assert value == pytest.approx(optax.softmax_cross_entropy_with_integer_labels(logits[0, 0], np.int32(2)))
    assert np.isfinite(gradient).all()


def test_clipping_scales_a_large_gradient_to_the_norm_and_adds_no_state():
    inner = optax.sgd(1.0, momentum=0.5)
    clipped, params = clip_and_freeze(inner, Config(train={"max_grad_norm": 1.0})), {"a": np.zeros(2, np.float32)}
    assert_close(clipped.init(params), inner.init(params))
    for gradient, update in (([30, 40], [-0.6, -0.8]), ([0.3, 0.4], [-0.3, -0.4])):
        assert clipped.update({"a": np.float32(gradient)}, inner.init(params))[0]["a"] == pytest.approx(update)


@pytest.mark.parametrize(
    ("names", "covered"),
    [
        ("encoder,embedding", r"encoder_|embedding/"),
        (["decoder_*/feed_forward"], r"decoder_\d/feed_forward/"),
        (["cross_attention", "encoder_0"], r"encoder_0/|.*/cross_attention/"),
    ],
)
def test_frozen_parts_keep_their_weights_despite_decay_and_all_others_move(names, covered):
    _, params = small_model(num_layers=2)
    optimizer = clip_and_freeze(optax.add_decayed_weights(0.1), Config(train={"freeze": names}))
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    for path, update in flatten_dict(updates, sep="/").items():
        assert (not update.any()) == bool(re.match(covered, path)), path


@pytest.mark.slow
@pytest.mark.parametrize(("name", "more"), [("Transformer", set()), ("train_step", {"training"})])
def test_the_model_and_the_step_import_no_data_no_store_and_no_triton(name, more):
    script = f"import sys; from t2t_jax import {name}; print(*sys.modules)"
    modules = finish(spawn(program=("-c", script)))[0].split()
    packages = {module.split(".")[1] for module in modules if module.startswith("t2t_jax.")}
    assert packages == {"base", "config", "devices", "kernels", "model"} | more and "triton" not in modules


def test_a_subclass_is_told_once_which_fast_forms_it_loses(caplog):
    class OwnAttention(t2t_jax.MultiHeadAttention):
        pass

    class OwnModel(t2t_jax.Transformer):
        pass

    caplog.set_level("INFO", "t2t_jax")
    model = OwnModel(MODEL.config, V, t2t_jax.Parts(attention=OwnAttention))
    for micro_batches in (1, 2):
        jax.eval_shape(functools.partial(step, model=model, micro_batches=micro_batches), STATE, BATCH, KEY)
    assert [message.partition("because ")[2].split()[0] for message in caplog.messages] == ["OwnModel", "OwnAttention"]


@pytest.mark.slow
@pytest.mark.parametrize("paper", ["base_ende", "base_enfr", "big_ende", "big_enfr"])
def test_a_fast_preset_has_the_papers_data_size_dropout_and_scoring_in_a_quarter_of_the_steps(paper):
    fast, config = load_config(f"{paper}_fast"), load_config(paper)
    assert (fast.data, fast.vocab, fast.decode) == (config.data, config.vocab, config.decode)
    assert (4 * fast.train.steps, fast.rows_per_update) == (config.train.steps, config.rows_per_update)
    assert fast.model.dropout == config.model.dropout
    assert t2t_jax.info(f"{paper}_fast")["parameters"] == pytest.approx(t2t_jax.info(paper)["parameters"], rel=0.02)


def test_the_reported_norm_is_that_of_the_mean_loss_before_clipping():
    # Plain SGD at a rate of 1 moves the weights by the gradient.
    gradient = jax.tree.map(np.subtract, PARAMS, expected()[0].params)
    config, mesh = Config(model=SMALL, train={"max_grad_norm": 1e-3}), parallel.make_mesh(jax.devices())
    training = build_training(config, V, mesh, 2)
    _, sums, _ = training.step(training.start(PARAMS), parallel.from_hosts(BATCH, mesh))
    assert float(sums.grad_norm) == pytest.approx(float(optax.tree.norm(gradient)), rel=1e-4)


def test_frozen_weights_count_as_float32_under_an_objective_of_ones_own():
    config = load_config("base_ende", ["model.dtype=bfloat16", "train.lora_rank=8"])
    more = parameter_bytes(config.replace({"train.objective": "custom"}), 37_000, 1) - parameter_bytes(
        config, 37_000, 1
    )
    assert more == pytest.approx(2 * 63_045_632, rel=1e-4)
