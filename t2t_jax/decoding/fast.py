"""The search of `decode.search = "fast"`. It differs from the paper's only in when it stops."""

from jaxtyping import Array, Float, Int

from t2t_jax.decoding.beam import BeamSearch


class FastSearch(BeamSearch):
    """Stops once no live hypothesis could win by ending at the next token.

    The paper's search also waits for those that could win by running to the limit, which they hardly ever do.
    """

    def best_hope(self, log_prob: Float[Array, " B"], length: Array, limits: Int[Array, " B"]) -> Float[Array, " B"]:
        return log_prob / self.penalty(length + 1, self.alpha)
