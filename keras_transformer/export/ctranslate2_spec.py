"""A model described in CTranslate2's terms."""

from typing import Any

import numpy as np
from ctranslate2 import specs

from keras_transformer.errors import UserError
from keras_transformer.inference.options import MAX_OUTPUT_PIECES
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.store import Bundle
from keras_transformer.text.tokenizer import Tokenizer

_ACTIVATIONS = {"relu": specs.Activation.RELU, "gelu": specs.Activation.GELU, "swish": specs.Activation.SWISH}


def describe(bundle: Bundle, output_bias: np.ndarray) -> Any:
    """`output_bias` is added to the model's own."""
    model, config = bundle.model, bundle.model.config
    if model.attention_class is not MultiHeadAttention:
        raise UserError(f"CTranslate2 cannot run {model.attention_class.__name__}. Export a SavedModel.")
    if set(config.head_widths(config.d_model)) != {config.d_model / config.num_heads}:
        raise UserError("CTranslate2 needs d_k = d_v = d_model / num_heads. Export a SavedModel.")
    if config.window is not None or config.norm == "absent":
        raise UserError(
            "CTranslate2 cannot run a window or a model without normalisation. Export a SavedModel."
        )
    spec = specs.TransformerSpec.from_config(
        (len(model.encoder.layers), len(model.decoder.layers)),
        config.num_heads,
        pre_norm=config.norm == "pre",
        activation=_ACTIVATIONS[config.activation],
        relative_attention_bias=config.positions == "relative",
        rms_norm=config.rms_norm,
    )
    spec.encoder.embeddings[0].weight = _array(model.embedding.table)
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = _array(model.output_embedding.table)
    spec.decoder.projection.bias = output_bias + (_array(model.output_bias) if config.output_bias else 0)
    _stack(spec.encoder, model.encoder)
    _stack(spec.decoder, model.decoder)
    if config.positions != "relative":
        zeros = np.zeros((1, config.position_limit or MAX_OUTPUT_PIECES + 1, config.d_model), "float32")
        spec.encoder.position_encodings.encodings = _array(model.source_positions(zeros))[0]
        spec.decoder.position_encodings.encodings = _array(model.target_positions(zeros))[0]

    target = vocabulary(bundle.target_tokenizer, config.output_size)
    spec.register_source_vocabulary(vocabulary(bundle.tokenizer, config.vocab_size))
    spec.register_target_vocabulary(target)
    spec.config.bos_token = spec.config.decoder_start_token = target[config.bos_id]
    spec.config.eos_token, spec.config.add_source_eos = target[config.eos_id], True
    spec.config.layer_norm_epsilon = config.norm_epsilon
    spec.validate()
    return spec


def vocabulary(tokenizer: Tokenizer, size: int) -> list[str]:
    return [*tokenizer.piece_names, *(f"<unused {index}>" for index in range(tokenizer.vocab_size, size))]


def _stack(spec: Any, stack: Any) -> None:
    if stack.final_norm is not None:
        _norm(spec.layer_norm, stack.final_norm)
    for theirs, ours in zip(spec.layer, stack.layers, strict=True):
        _attention(theirs.self_attention, ours.self_attention, ours.self_attention_residual, fused=3)
        if stack.relative_bias is not None:
            theirs.self_attention.relative_attention_bias = _array(stack.relative_bias.table)
            theirs.self_attention.relative_attention_max_distance = np.int32(stack.relative_bias.max_distance)
        if hasattr(ours, "cross_attention"):
            _attention(theirs.attention, ours.cross_attention, ours.cross_attention_residual, fused=1)
        _norm(theirs.ffn.layer_norm, ours.feed_forward_residual.norm)
        _linear(theirs.ffn.linear_0, [ours.feed_forward.inner])
        _linear(theirs.ffn.linear_1, [ours.feed_forward.outer])


def _attention(spec: Any, layer: Any, residual: Any, fused: int) -> None:
    """The first `fused` of query, key and value are one matrix, and the rest another."""
    inputs = [layer.query_dense, layer.key_dense, layer.value_dense]
    groups = filter(None, [inputs[:fused], inputs[fused:], [layer.output_dense]])
    for linear, group in zip(spec.linear, groups, strict=True):
        _linear(linear, group)
    _norm(spec.layer_norm, residual.norm)


def _linear(spec: Any, layers: list[Any]) -> None:
    spec.weight = np.ascontiguousarray(np.concatenate([_array(layer.kernel).T for layer in layers]))
    if layers[0].use_bias:
        spec.bias = np.concatenate([_array(layer.bias) for layer in layers])


def _norm(spec: Any, layer: Any) -> None:
    spec.gamma = _array(layer.gamma)
    if not layer.rms:
        spec.beta = _array(layer.beta)


def _array(tensor: Any) -> np.ndarray:
    return np.array(tensor, "float32")
