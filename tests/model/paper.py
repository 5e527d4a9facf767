"""The paper's equations in NumPy and float64, one unpadded sentence and one head at a time."""

import numpy as np


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def positional_encoding(length, d_model):
    encoding = np.zeros((length, d_model))
    for pos in range(length):
        for dimension in range(d_model):
            angle = pos / 10000 ** (2 * (dimension // 2) / d_model)
            encoding[pos, dimension] = np.cos(angle) if dimension % 2 else np.sin(angle)
    return encoding


def rotated(x, base):
    """Su et al. 2021, equation 15: a rotation matrix for each position and each pair of dimensions."""
    turned = np.empty_like(x)
    for position, i in np.ndindex(len(x), x.shape[1] // 2):
        angle, pair = position / base ** (2 * i / x.shape[1]), slice(2 * i, 2 * i + 2)
        turned[position, pair] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]] @ x[
            position, pair
        ]
    return turned


def logits(config, weights, source, decoder_input):
    w = {name: array.astype("float64") for name, array in weights.items()}

    def linear(x, name):
        return x @ w[f"{name}.kernel"] + w[f"{name}.bias"]

    def layer_norm(x, name):
        if config.norm == "absent":
            return x
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config.norm_epsilon)
        return normal * w[f"{name}.gamma"] + w[f"{name}.beta"]

    def multi_head(x, memory, name, causal):
        groups = config.num_key_value_heads or config.num_heads
        keys, values = (np.split(linear(memory, f"{name}.{p}_dense"), groups, -1) for p in ("key", "value"))
        heads = []
        for head, q in enumerate(np.split(linear(x, f"{name}.query_dense"), config.num_heads, -1)):
            k, v = (part[head * groups // config.num_heads] for part in (keys, values))
            if config.positions == "rotary" and name.endswith("self_attention"):
                q, k = rotated(q, config.rotary_base), rotated(k, config.rotary_base)
            scores = q @ k.T / np.sqrt(q.shape[-1])
            if causal:
                scores[np.triu_indices(len(q), 1)] = -np.inf
            if config.window and name.endswith("self_attention"):
                scores[np.abs(np.subtract.outer(range(len(q)), range(len(q)))) > config.window] = -np.inf
            heads.append(softmax(scores) @ v)
        return linear(np.concatenate(heads, axis=-1), f"{name}.output_dense")

    def sublayer(x, name, memory=None, causal=False):
        inner = layer_norm(x, f"{name}_residual.norm") if config.norm == "pre" else x
        if name.endswith("feed_forward"):
            gate = linear(inner, f"{name}.gate") if config.gated else 1
            x = x + linear(np.maximum(0, linear(inner, f"{name}.inner")) * gate, f"{name}.outer")
        else:
            x = x + multi_head(inner, inner if memory is None else memory, name, causal)
        return x if config.norm == "pre" else layer_norm(x, f"{name}_residual.norm")

    def embed(ids, table, side):
        if config.positions in ("absent", "rotary"):
            return table[ids] * np.sqrt(config.d_model)
        learned = config.positions == "learned"
        positions = w[f"{side}_positions.table"] if learned else positional_encoding(len(ids), config.d_model)
        return table[ids] * np.sqrt(config.d_model) + positions[: len(ids)]

    memory = embed(source, w["embedding.table"], "source")
    for index in range(config.num_layers):
        memory = sublayer(memory, f"encoder.layers.{index}.self_attention")
        memory = sublayer(memory, f"encoder.layers.{index}.feed_forward")
    if config.norm == "pre":
        memory = layer_norm(memory, "encoder.final_norm")

    table = w["target_embedding.table" if config.target_vocab_size else "embedding.table"]
    x = embed(decoder_input, table, "target")
    for index in range(config.num_decoder_layers or config.num_layers):
        x = sublayer(x, f"decoder.layers.{index}.self_attention", causal=True)
        x = sublayer(x, f"decoder.layers.{index}.cross_attention", memory)
        x = sublayer(x, f"decoder.layers.{index}.feed_forward")
    if config.norm == "pre":
        x = layer_norm(x, "decoder.final_norm")
    return x @ (table if config.tie_embeddings else w["output_layer.table"]).T
