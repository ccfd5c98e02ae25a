"""What a model costs: parameters, arithmetic and memory."""

import jax

from t2t_jax.config import Config
from t2t_jax.model.dense import compute_dtype
from t2t_jax.model.transformer import Transformer, param_shapes


def count_parameters(model: Transformer) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(param_shapes(model)))


def update_flops(config: Config, vocab_size: int) -> int:
    """The matrix products of one update on full rows: 2 FLOPs a multiply-add, 3 passes."""
    model, (source, target) = config.model, config.data.row_lengths
    heads = model.num_heads * (model.key_size + model.value_size)

    def attention(queries: int, keys: int) -> int:
        return heads * (model.d_model * (queries + keys) + queries * keys)

    feed_forward = 2 * model.d_model * model.d_ff
    encoder = attention(source, source) + source * feed_forward
    decoder = attention(target, target) + attention(target, source) + target * feed_forward
    row = model.num_layers * encoder + model.decoder_layers * decoder + target * model.d_model * vocab_size
    return 6 * config.rows_per_update * row


def activation_bytes(config: Config, vocab_size: int) -> int:
    """A generous estimate of what the backward pass needs for each row of a micro-batch."""
    model, length = config.model, max(config.data.row_lengths)
    size = compute_dtype(model).itemsize
    heads = model.num_heads * (model.key_size + model.value_size)
    attention = size * (2 * heads + 3 * model.d_model) + (4 + size) * model.num_heads * length
    feed_forward = size * (2 * model.d_ff + 3 * model.d_model)
    encoder, decoder = attention + feed_forward, 2 * attention + feed_forward
    return length * (model.num_layers * encoder + model.decoder_layers * decoder + 10 * vocab_size)
