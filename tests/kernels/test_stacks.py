import jax
import numpy as np

from t2t_jax import Config, make_optimizer
from t2t_jax.training import optimizer
from tests.support import SMALL, assert_close, small_model


def test_muon_on_stacks_has_the_updates_and_the_state_of_muon_on_each_matrix_in_fewer_products(monkeypatch):
    config, (_, params) = Config(model=SMALL, train={"optimizer": "muon", "weight_decay": 0.1}), small_model()
    rng = np.random.default_rng(0)
    gradients = [jax.tree.map(lambda x: rng.standard_normal(x.shape, "float32"), params) for _ in range(2)]

    def two_updates():
        muon = make_optimizer(config.replace({"train.learning_rate": 1.0, "train.warmup_steps": 1}))
        update, state = jax.jit(muon.update), muon.init(params)
        for each in gradients:
            updates, state = update(each, state, params)
        return (updates, state), update.lower(params, state, params).as_text().count("dot_general")

    stacked, few = two_updates()
    monkeypatch.setattr(optimizer, "in_stacks", lambda muon, for_stacks: muon)
    one_by_one, many = two_updates()
    assert jax.tree.structure(stacked) == jax.tree.structure(one_by_one)
    assert_close(stacked, one_by_one, atol=1e-5)
    assert few < many / 4


def test_a_kernel_that_is_no_matrix_is_left_to_adam():
    params = {"dense": {"kernel": np.eye(3, dtype="float32")}, "conv": {"kernel": np.ones((2, 3, 3), "float32")}}
    muon = make_optimizer(Config(train={"optimizer": "muon", "learning_rate": 1.0, "warmup_steps": 1}))
    updates, _ = muon.update(params, muon.init(params), params)
    assert np.ptp(updates["conv"]["kernel"]) == 0 and (updates["conv"]["kernel"] < -1).all()
