import itertools

import jax
import numpy as np
import pytest

from t2t_jax.model.dropout import Dropout

SHAPE = (16, 64, 512)


def dropped(key, rate):
    return np.asarray(Dropout(rate).apply({}, np.ones(SHAPE, np.float32), True, rngs={"dropout": key}))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_pass_for_independent_coin_flips(rate):
    outputs = [dropped(jax.random.key(seed), rate) for seed in range(4)]
    assert np.unique(outputs) == pytest.approx([0, 1 / (1 - rate)])
    masks = [((output == 0) - rate) / np.sqrt(rate * (1 - rate)) for output in outputs]

    def z(x):
        return abs(x.mean()) * np.sqrt(x.size)

    for mask in masks:
        flat = mask.ravel()
        assert z(mask) < 4.5
        assert max(z(flat[lag:] * flat[:-lag]) for lag in [*range(1, 33), *(2 ** np.arange(6, 18))]) < 4.5
        for axes in ((0, 1), (2,)):  # no channel and no token is dropped more than chance allows
            means = mask.mean(axes) * np.sqrt(mask.size / mask.mean(axes).size)
            assert means.var() == pytest.approx(1, abs=4.5 * np.sqrt(2 / means.size))
        power = np.abs(np.fft.rfft(flat)) ** 2 / flat.size  # a period of any length would be a spike
        assert power.max() < np.log(power.size) + 10
    assert max(z(one * other) for one, other in itertools.combinations(masks, 2)) < 4.5


def test_raw_and_typed_keys_agree_and_evaluation_drops_nothing():
    np.testing.assert_array_equal(dropped(jax.random.key(1), 0.3), dropped(jax.random.PRNGKey(1), 0.3))
    assert Dropout(0.5).apply({}, np.ones(9), False).tolist() == [1] * 9
