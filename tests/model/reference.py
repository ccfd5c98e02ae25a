"""The paper's equations in float64 NumPy, one sentence and one head at a time. It shares no code with the model."""

import numpy as np


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def position(pos, d_model):
    return [(np.cos if c % 2 else np.sin)(pos / 10000 ** ((c - c % 2) / d_model)) for c in range(d_model)]


def multi_head(p, x, y, heads, causal=False):
    outputs = []
    projections = (np.split(p[name]["kernel"], heads, axis=1) for name in ("query", "key", "value"))
    for w_q, w_k, w_v in zip(*projections, strict=True):
        scores = (x @ w_q) @ (y @ w_k).T / np.sqrt(w_k.shape[1])
        if causal:
            scores[np.triu_indices(len(x), 1)] = -np.inf
        outputs.append(softmax(scores) @ (y @ w_v))
    return np.concatenate(outputs, axis=1) @ p["output"]["kernel"]


def feed_forward(p, x):
    return np.maximum(0, x @ p["inner"]["kernel"] + p["inner"]["bias"]) @ p["output"]["kernel"] + p["output"]["bias"]


def norm(p, x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]


def logits(params, config, source, target):
    table, d, h = params["embedding"]["table"].astype(np.float64), config.d_model, config.num_heads

    def embed(rows):
        if config.positions == "learned":
            return (rows + params["embedding"]["positions"][: len(rows)]) * np.sqrt(d)
        return rows * np.sqrt(d) + np.array([position(pos, d) for pos in range(len(rows))])

    def stack(name, x, encoded=None):
        for i in range(config.num_layers):
            p = params[f"{name}_{i}"]
            for kind in ("self", "feed") if encoded is None else ("self", "cross", "feed"):
                y = norm(p[f"{kind}_residual"]["norm"], x) if config.pre_norm else x
                if kind == "self":
                    x = x + multi_head(p["self_attention"], y, y, h, causal=encoded is not None)
                elif kind == "cross":
                    x = x + multi_head(p["cross_attention"], y, encoded, h)
                else:
                    x = x + feed_forward(p["feed_forward"], y)
                x = x if config.pre_norm else norm(p[f"{kind}_residual"]["norm"], x)
        return norm(params[f"{name}_norm"], x) if config.pre_norm else x

    encoded = stack("encoder", embed(table[source]))
    return stack("decoder", embed(np.vstack([np.zeros(d), table[target[:-1]]])), encoded) @ table.T


def loss(logits, target, epsilon):
    wanted = np.full(logits.shape, epsilon / (logits.shape[1] - 1))
    wanted[np.arange(len(target)), target] = 1 - epsilon
    return -(wanted * np.log(softmax(logits))).sum()
