"""A step's operations in the forms that TensorFlow's CPU kernels run fastest, and layers that use them.

The engine swaps those layers into its own copy of a model, made by `copy_sharing_weights`. None of them
repeats the model's wiring, and a user's override of `call` or `attend` still applies.
"""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from keras_transformer.layers.attention import MultiHeadAttention, ScaledDotProductAttention
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.patterns import Pattern
from keras_transformer.optimization.keras_compat import AnyLayer, copy_sharing_weights, replace_part

Product = Callable[[tf.Tensor], tf.Tensor]  # x W + b, for `[N, D]`

_FEW_ROWS = 5
_SLAB = 32_768  # weights that stay in a core's cache while every hypothesis meets them


def on_eigen() -> bool:
    """Whether this CPU's products run on Eigen's kernels, as they do without AVX-512, and not on oneDNN's.

    Eigen repacks both matrices for every product and takes a batch's one by one, unless one is a vector.
    """
    return not IsMklEnabled()


def by_rows(a: tf.Tensor, b: tf.Tensor, transposed: bool) -> tf.Tensor:
    """`matmul`, with each row of `a` as a product of its own."""
    return tf.squeeze(tf.matmul(tf.expand_dims(a, -2), tf.expand_dims(b, -3), transpose_b=transposed), -2)


def with_table(x: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    """x tableᵀ, for `[N, D]` and a long `[V, D]`. Written plainly, it is up to ten times slower."""
    size, width = table.shape
    rows = max(1, _SLAB // width)
    whole = size // rows * rows

    def many() -> tf.Tensor:
        return tf.transpose(tf.matmul(table, x, transpose_b=True))

    def few() -> tf.Tensor:
        slabs = tf.reshape(table if whole == size else table[:whole], [-1, rows, width])
        found = tf.reshape(tf.transpose(by_rows(x, slabs, transposed=True), [1, 0, 2]), [-1, whole])
        return (
            found if whole == size else tf.concat([found, tf.matmul(x, table[whole:], transpose_b=True)], 1)
        )

    return tf.cond(tf.shape(x)[0] <= _FEW_ROWS, few, many) if whole else many()


def in_bfloat16(kernel: np.ndarray, bias: np.ndarray) -> Product:
    # oneDNN packs a matrix once, and not at every step, only if it is a constant and has a bias, and
    # TensorFlow drops a bias of zeros. In float32, constants gain too little for their slow loading.
    matrix, offset = (array.astype(tf.bfloat16.as_numpy_dtype) for array in (kernel, bias + 1e-30))
    return lambda x: tf.cast(tf.nn.bias_add(tf.cast(x, "bfloat16") @ matrix, offset), "float32")


def faster_dtype() -> str:
    """bfloat16 if this processor multiplies it natively. Emulated, it takes several times as long."""

    def seconds(dtype: str) -> float:
        x, kernel, times = tf.ones([128, 512], dtype), tf.ones([512, 2048], dtype), []
        for _ in range(10):
            start = time.perf_counter()
            tf.matmul(x, kernel)
            times.append(time.perf_counter() - start)
        return min(times)

    with tf.device("CPU"):
        return min(("float32", "bfloat16"), key=seconds)


def mix_in(layer: keras.Layer, mixin: type, **parts: Any) -> None:
    """Put the methods of `mixin` in front of the layer's own, and give it the attributes that they need."""
    layer.__class__ = type(mixin.__name__, (mixin, type(layer)), {})
    for name, part in parts.items():
        replace_part(layer, name, part)


def engine_copy(model: AnyLayer) -> AnyLayer:
    """A copy of a `Transformer` or a `Bert` for a graph in which ids come from its own tokenizer."""
    copy = copy_sharing_weights(model)
    for part in vars(copy).values():
        if isinstance(part, TokenEmbedding):
            mix_in(part, TrustingEmbedding)
    return copy


class TrustingEmbedding(TokenEmbedding):
    """Leaves out the check of its ids."""

    def _rows(self, ids: tf.Tensor) -> tf.Tensor:
        return keras.ops.take(self.table, tf.cast(ids, "int32"), axis=0)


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


class PlainlyTransposing(MultiHeadAttention):
    """Transposes its floats as integers, which oneDNN leaves alone: it sets up for longer than this takes."""

    def _swap_heads_and_positions(self, x: tf.Tensor) -> tf.Tensor:
        as_integers = tf.bitcast(x, f"int{8 * x.dtype.size}")
        return tf.bitcast(super()._swap_heads_and_positions(as_integers), x.dtype)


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
