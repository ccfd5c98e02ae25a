"""What training minimises: cross-entropy with label smoothing (paper, section 5.4), alone or with a second pass.

With p = softmax(logits), a token's loss is -(1 - ε) log p[label] - ε / (V - 1) Σ log p[other]. `kernels/` computes that
without making the smoothed target.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import export
from jaxtyping import Array, Bool, Float

from t2t_jax.base.batch import Batch, Tokens, check_tokens
from t2t_jax.config import TrainConfig
from t2t_jax.kernels import log_slower_form
from t2t_jax.kernels.cross_entropy import token_losses
from t2t_jax.kernels.divergence import TermWeights, two_pass_losses
from t2t_jax.kernels.products import multiply_transposed
from t2t_jax.kernels.projected_loss import projected_token_losses
from t2t_jax.kernels.random_bits import keep_mask
from t2t_jax.model.transformer import Params, Transformer


class LossSums(NamedTuple):
    """Float32 sums over real tokens. Add those of all devices and micro-batches, then divide once."""

    loss: Float[Array, ""]
    nll: Float[Array, ""]  # the negative log-likelihood, which is the loss without smoothing
    tokens: Float[Array, ""]  # how many there were


export.register_namedtuple_serialization(LossSums, serialized_name="t2t_jax.LossSums")
Terms = dict[str, Float[Array, ""]]  # an objective's own sums over real tokens, which are only logged
Objective = Callable[[Transformer, Params, Batch, Array], LossSums | tuple[LossSums, Terms]]
"""From (model, params, one micro-batch, a key for dropout) to sums, of which `loss` is differentiated."""


class Sums(NamedTuple):
    """`LossSums`, and the objective's own terms. The paper's has none."""

    loss: Float[Array, ""]
    nll: Float[Array, ""]
    tokens: Float[Array, ""]
    terms: Terms
    overflowed: Bool[Array, ""] | None = None  # whether the trainer skipped the update for its loss scale
    grad_norm: Float[Array, ""] | None = None  # of the mean loss per token, before clipping; `apply_gradients` sets it

    @classmethod
    def of(cls, result: Any) -> "Sums":
        """From whatever an objective has returned, to float32."""
        sums, terms = result if type(result) is tuple and len(result) == 2 else (result, {})
        if not (isinstance(sums, LossSums) and isinstance(terms, dict)):
            raise TypeError(
                f"an objective must return LossSums, or LossSums and a dict of sums, not {type(result).__name__}"
            )
        for name, term in terms.items():
            if not isinstance(name, str) or not jnp.isscalar(term):
                raise TypeError(
                    f"the objective's term {name!r} must be one sum over all tokens, with a str as its name"
                )
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), cls(*sums, terms))


def cross_entropy(logits: Float[Array, "B T V"], target: Tokens, label_smoothing: float = 0.1) -> LossSums:
    """Computes -Σ q log softmax(logits), where q is 1 - ε for the correct id and ε / (V - 1) for every other id.

    Args:
        logits: [B, T, V], in any floating type.
        target: The correct ids, [B, T]. Padding does not count.
        label_smoothing: ε.

    Returns:
        The sums over all real tokens. The mean loss is `loss / tokens`.

    Examples:
        >>> from t2t_jax import pad
        >>> sums = cross_entropy(jnp.zeros((1, 3, 4)), pad([[2, 0]], length=3))
        >>> int(sums.tokens), round(float(jnp.exp(sums.nll / sums.tokens)))
        (2, 4)
    """
    check_tokens("target", target)
    if logits.shape[:-1] != target.ids.shape:
        raise ValueError(f"logits {logits.shape} must be target's shape {target.ids.shape} plus one axis")
    rows = logits.astype(jnp.float32).reshape(-1, logits.shape[-1])
    loss, nll = token_losses(rows, target.ids.ravel(), label_smoothing)
    return sum_over_real_tokens(loss, nll, target)


def sum_over_real_tokens(loss: Float[Array, " N"], nll: Float[Array, " N"], target: Tokens) -> LossSums:
    """From a value for each place of `target`, row by row, padding included."""
    real = target.segments.ravel() > 0
    return LossSums(jnp.sum(loss, where=real), jnp.sum(nll, where=real), jnp.sum(real, dtype=jnp.float32))


def plain_objective(label_smoothing: float) -> Objective:
    """The paper's objective, as the paper states it: the model's logits, then their cross-entropy."""

    def objective(model: Transformer, params: Params, batch: Batch, key: Array) -> LossSums:
        logits = model.apply({"params": params}, batch.source, batch.target, train=True, rngs={"dropout": key})
        return cross_entropy(jnp.asarray(logits), batch.target, label_smoothing)

    return objective


def lean_objective(label_smoothing: float) -> Objective:
    """The same, taken from the decoder's output with half the passes over the logits."""

    def loss(model: Transformer, batch: Batch) -> LossSums:
        encoded = model.encode(batch.source, train=True)
        output = model.decoder_output(encoded, batch.source, batch.target, train=True)
        table, bias = model.embedding.output_table, model.embedding.bias if model.config.logits_bias else None
        rows, labels = output.reshape(-1, output.shape[-1]), batch.target.ids.ravel()
        losses = projected_token_losses(
            rows, table, bias, labels, label_smoothing, "loss" in model.config.fused_kernels
        )
        return sum_over_real_tokens(*losses, batch.target)

    def objective(model: Transformer, params: Params, batch: Batch, key: Array) -> LossSums:
        return cast(LossSums, model.apply({"params": params}, batch, rngs={"dropout": key}, method=loss))

    return objective


def choose_objective(model: Transformer, label_smoothing: float, platform: str) -> Objective:
    """The form of the paper's objective that suits this model and this kind of device."""
    if platform == "tpu" or _has_own_logits(model):  # a TPU's compiler fuses the plain form with its products
        return plain_objective(label_smoothing)
    return lean_objective(label_smoothing)


def _has_own_logits(model: Transformer) -> bool:
    if is_subclass := type(model) is not Transformer:
        reason = f"{type(model).__name__} may make them in its own way"
        log_slower_form("the loss is taken from whole float32 logits, which is slower", reason)
    return is_subclass


def consistency_objective(config: TrainConfig) -> Objective:
    """Passes each pair through the model twice, and asks for the same prediction both times.

    With p and q the two predictions for a token, CE the smoothed cross-entropy and α `train.consistency_weight`:

        SimCut (Gao et al., 2022):   CE(p) + α KL(p ‖ q), where q is made with some tokens' embeddings set to zero
        R-Drop (Liang et al., 2021): (CE(p) + CE(q)) / 2 + α (KL(p ‖ q) + KL(q ‖ p)) / 2

    Each pass has its own dropout, and both take gradients. `tokens` counts each token once.
    """
    if config.objective == "simcut":
        alpha, cut_rate = config.consistency_weight or 3.0, config.cut_rate
        weights = TermWeights(first=1, second=0, forward=alpha, backward=0)
    else:
        alpha, cut_rate = config.consistency_weight or 2.5, 0.0
        weights = TermWeights(first=0.5, second=0.5, forward=alpha / 2, backward=alpha / 2)

    def objective(model: Transformer, params: Params, batch: Batch, key: Array) -> LossSums:
        dropout_key, cut_key = jax.random.split(key)
        cut = cut_tokens(batch, cut_key, cut_rate, blank_id=model.vocab_size)
        both = jax.tree.map(lambda clean, other: jnp.concatenate([clean, other]), batch, cut)
        first, second = _logits_of_halves(model, params, both, dropout_key)
        losses = two_pass_losses(first, second, batch.target.ids.ravel(), config.label_smoothing, weights)
        return sum_over_real_tokens(*losses, batch.target)

    return objective


def cut_tokens(batch: Batch, key: Array, rate: float, blank_id: int) -> Batch:
    """Each token of either side becomes `blank_id` with probability `rate`. Positions stay."""

    def cut(tokens: Tokens, key: Array) -> Tokens:
        return tokens._replace(ids=jnp.where(keep_mask(key, rate, tokens.ids.shape), tokens.ids, blank_id))

    return Batch(*map(cut, batch, jax.random.split(key)))


def _logits_of_halves(model: Transformer, params: Params, batch: Batch, key: Array) -> list[Array]:
    """The logits, [tokens, V], of each half of the rows. The input may hold the id V, whose embedding is zero."""
    embedding = params["embedding"]
    longer = {name: _with_zero_row(embedding[name]) for name in ("table", "output_table", "bias") if name in embedding}
    variables, rngs = {"params": params | {"embedding": embedding | longer}}, {"dropout": key}
    with_blank = model.clone(vocab_size=model.vocab_size + 1)
    if _has_own_logits(model):
        logits = jnp.asarray(with_blank.apply(variables, batch.source, batch.target, train=True, rngs=rngs))
        return jnp.split(logits[..., :-1].reshape(-1, model.vocab_size), 2)

    def decoder_output(model: Transformer) -> Array:
        return model.decoder_output(model.encode(batch.source, train=True), batch.source, batch.target, train=True)

    output = cast(Array, with_blank.apply(variables, rngs=rngs, method=decoder_output))
    halves = jnp.split(output.reshape(-1, output.shape[-1]), 2)
    table = embedding.get("output_table", embedding["table"])
    products = [multiply_transposed(half, table, output.dtype) for half in halves]
    return [x + embedding["bias"].astype(x.dtype) for x in products] if "bias" in embedding else products


def _with_zero_row(x: Array) -> Array:
    return jnp.concatenate([x, jnp.zeros_like(x[:1])])
