"""The paper's Table 1, measured: how one base encoder layer's forward pass grows with the length n."""

import functools
import timeit

import jax
import numpy as np

from t2t_jax import EncoderLayer, ModelConfig, scaled_dot_product_attention
from t2t_jax.cli.process import keep_heap


def milliseconds(function: jax.stages.Wrapped, *args: object) -> float:
    return 1000 * float(np.median(timeit.repeat(lambda: function(*args).block_until_ready(), number=1, repeat=8)[1:]))


def main() -> None:
    keep_heap()
    layer, normal = EncoderLayer(ModelConfig()), functools.partial(jax.random.normal, jax.random.key(0))
    params = jax.jit(layer.init)(jax.random.key(0), normal((1, 1, 512)))
    print("| n | Whole layer, ms | Attention alone, ms |\n| ---: | ---: | ---: |")
    for n in (64, 128, 256, 512, 1024, 2048, 4096):
        whole = milliseconds(jax.jit(layer.apply), params, normal((1, n, 512)))
        attention = milliseconds(jax.jit(scaled_dot_product_attention), *normal((3, 8, n, 64)))
        print(f"| {n} | {whole:.1f} | {attention:.1f} |")


if __name__ == "__main__":
    main()
