"""A Keras model's copy that shares its weights, and reading what its layers compute on the way."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.patterns import Pattern
from keras_transformer.optimization.keras_compat import (
    AnyLayer,
    copy_sharing_weights,
    replace_part,
    wrap_method,
)


def engine_copy(model: AnyLayer) -> AnyLayer:
    """A copy of a `Transformer` or a `Bert` that does not check its ids, which come from its tokenizer."""
    copy = copy_sharing_weights(model)
    for part in vars(copy).values():
        if isinstance(part, TokenEmbedding):
            replace_part(part, "_rows", partial(_unchecked_rows, part.table))
    return copy


def _unchecked_rows(table: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
    return keras.ops.take(table, tf.cast(ids, "int32"), axis=0)


def record_weights(layer: MultiHeadAttention) -> list[tf.Tensor]:
    """A list to which each later call of `layer` adds its attention weights `[B, H, T, S]`.

    Asking `call` for the weights would change what a user's override gets from `super()`.
    """
    patterns: list[Pattern] = []
    recorded: list[tf.Tensor] = []

    def choose_pattern(original: Callable, *args: Any) -> Pattern:
        patterns.append(original(*args))
        return patterns[-1]

    def attend(original: Callable, *args: Any, **kwargs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        heads, weights = original(*args, **kwargs)
        if patterns and weights is not None:
            recorded.append(patterns.pop().all_weights(weights))
        return heads, weights

    wrap_method(layer, "_pattern", choose_pattern)
    wrap_method(layer, "attend", attend)
    return recorded
