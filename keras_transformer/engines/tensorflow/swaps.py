"""The layers that the engine swaps into its own copy of a model, made by `copy_sharing_weights`.

None of them repeats the model's wiring, and a user's override of `call` or `attend` still applies.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.layers.attention import MultiHeadAttention, ScaledDotProductAttention
from keras_transformer.layers.patterns import Pattern
from keras_transformer.optimization.keras_compat import replace_part


def mix_in(layer: keras.Layer, mixin: type, **parts: Any) -> None:
    """Put the methods of `mixin` in front of the layer's own, and give it the attributes that they need."""
    layer.__class__ = type(mixin.__name__, (mixin, type(layer)), {})
    for name, part in parts.items():
        replace_part(layer, name, part)


class TunedDense(keras.layers.Dense):
    """Computes x W + b with `product`, which holds the weights in the form that multiplies fastest."""

    product: Callable[[tf.Tensor], tf.Tensor]

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.activation(self.product(inputs))


class RowwiseAttention(ScaledDotProductAttention):
    """Gives each query a leading dimension of its own, which makes all products matrix times vector."""

    def call(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        attention_mask: tf.Tensor | None = None,
        bias: tf.Tensor | None = None,
        key_mask: tf.Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        query, attention_mask, bias, key_mask = (
            None if x is None else tf.expand_dims(x, -2) for x in (query, attention_mask, bias, key_mask)
        )
        key, value = tf.expand_dims(key, -3), tf.expand_dims(value, -3)
        both = super().call(query, key, value, attention_mask, bias, key_mask, True, training)
        output, weights = (tf.squeeze(x, -2) for x in both)
        return (output, weights) if return_attention_scores else output


class RecordingAttention(MultiHeadAttention):
    """Keeps its weights. Asking `call` for them would change what a user's override gets from `super()`."""

    recorded: list[tf.Tensor]

    def _attend_in(self, pattern: Pattern, *args: Any) -> tuple[tf.Tensor, tf.Tensor]:
        heads, weights = super()._attend_in(pattern, *args)
        if weights is not None:
            self.recorded.append(pattern.all_weights(weights))
        return heads, weights


def record_weights(layer: MultiHeadAttention) -> list[tf.Tensor]:
    """A list to which each later call of `layer` adds its attention weights `[B, H, T, S]`."""
    recorded: list[tf.Tensor] = []
    mix_in(layer, RecordingAttention, recorded=recorded)
    return recorded
