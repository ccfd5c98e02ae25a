import jax
import numpy as np
import pytest

from t2t_jax import Transformer
from t2t_jax.model.dense import multiply, multiply_flat
from tests.support import assert_close, batch_of, small_model


@pytest.mark.parametrize(("split", "shape"), [(None, (2, 5, 12)), ("output", (2, 5, 12)), ("input", (2, 3, 5, 4))])
def test_both_products_agree_in_value_and_gradient(split, shape):
    rng = np.random.default_rng(0)
    x, kernel = (np.float32(rng.normal(size=size)) for size in (shape, (12, 6)))

    def value_and_gradients(product):
        y, backward = jax.vjp(lambda *args: product(*args, split, 3), x, kernel)
        return y, backward(np.cos(y))

    assert_close(value_and_gradients(multiply_flat), value_and_gradients(multiply))


def test_bfloat16_gives_nearly_the_float32_logits():
    model, params = small_model(attention_bias=True, d_k=3, d_v=5)
    rounded = Transformer(model.config.model_copy(update={"dtype": "bfloat16"}), model.vocab_size)
    assert_close(*(jax.jit(m.apply)({"params": params}, *batch_of([4, 6])) for m in (rounded, model)), atol=0.1)
