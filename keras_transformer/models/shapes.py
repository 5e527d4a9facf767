"""The weights that a config calls for, without building the model, which a wrong size would make huge."""

import re
from collections.abc import Iterator

from keras_transformer.artifacts import Arrays
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import inner_width
from keras_transformer.models.config import TransformerConfig

Shapes = Iterator[tuple[str, tuple[int, ...]]]

_IN_ATTENTION = re.compile(r"\.(self|cross)_attention\.")


def check_shapes(config: TransformerConfig, weights: Arrays, stock_attention: bool = True) -> None:
    """Refuse weights that are not the config's. Those inside a user's attention class may be any."""
    unused = {name for name in weights if stock_attention or not _IN_ATTENTION.search(name)}
    for name, shape in weight_shapes(config):
        if not stock_attention and _IN_ATTENTION.search(name):
            continue
        if name not in weights or weights[name].shape != shape:
            found = f"have {weights[name].shape}" if name in weights else "lack it"
            raise UserError(
                f"The weights do not fit the model: it needs {name} of shape {shape}, and they {found}."
            )
        unused.remove(name)
    if unused:
        raise UserError(f"The weights do not fit the model: it has no {min(unused)}.")


def weight_shapes(config: TransformerConfig) -> Shapes:
    """Each weight's name, as in `named_weights`, and its shape."""
    yield "embedding.table", (config.vocab_size, config.d_model)
    if config.target_vocab_size:
        yield "target_embedding.table", (config.output_size, config.d_model)
    if not config.tie_embeddings:
        yield "output_layer.table", (config.output_size, config.d_model)
    if config.output_bias:
        yield "output_bias", (config.output_size,)
    if config.positions == "learned":
        for side in ("source", "target"):
            yield f"{side}_positions.table", (config.max_positions, config.d_model)
    if config.embedding_norm:
        for side in ("source", "target"):
            yield from _norm(config, f"{side}_norm")
    yield from _stack(config, "encoder", config.num_layers, ["self_attention"])
    depth = config.num_decoder_layers or config.num_layers
    yield from _stack(config, "decoder", depth, ["self_attention", "cross_attention"])


def _stack(config: TransformerConfig, name: str, depth: int, attentions: list[str]) -> Shapes:
    if config.positions == "relative":
        yield f"{name}.relative_bias.table", (config.relative_buckets, config.num_heads)
    for index in range(depth):
        layer = f"{name}.layers.{index}"
        for attention in attentions:
            yield from _attention(config, f"{layer}.{attention}")
        yield from _feed_forward(config, f"{layer}.feed_forward")
        if config.norm != "absent":
            for part in (*attentions, "feed_forward"):
                yield from _norm(config, f"{layer}.{part}_residual.norm")
    if config.norm == "pre":
        yield from _norm(config, f"{name}.final_norm")


def _attention(config: TransformerConfig, name: str) -> Shapes:
    d_k, d_v = config.head_widths(config.d_model)
    heads, groups = config.num_heads, config.num_key_value_heads or config.num_heads
    yield from _dense(config, f"{name}.query_dense", config.d_model, heads * d_k)
    yield from _dense(config, f"{name}.key_dense", config.d_model, groups * d_k)
    yield from _dense(config, f"{name}.value_dense", config.d_model, groups * d_v)
    yield from _dense(config, f"{name}.output_dense", heads * d_v, config.d_model)


def _feed_forward(config: TransformerConfig, name: str) -> Shapes:
    width = inner_width(config.d_ff, config.activation)
    yield from _dense(config, f"{name}.inner", config.d_model, config.d_ff)
    if config.gated:
        yield from _dense(config, f"{name}.gate", config.d_model, width)
    yield from _dense(config, f"{name}.outer", width, config.d_model)


def _dense(config: TransformerConfig, name: str, inputs: int, outputs: int) -> Shapes:
    yield f"{name}.kernel", (inputs, outputs)
    if config.use_bias:
        yield f"{name}.bias", (outputs,)


def _norm(config: TransformerConfig, name: str) -> Shapes:
    yield f"{name}.gamma", (config.d_model,)
    if not config.rms_norm:
        yield f"{name}.beta", (config.d_model,)
