"""A step's operations in the forms that TensorFlow's CPU kernels run fastest, and how layers get them.

The engine replaces single methods in its own copy of a model, made by `copy_sharing_weights`. Nothing here
repeats the model's wiring, and a user's override of `call` or `attend` still applies.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_transformer.layers.attention import MultiHeadAttention, ScaledDotProductAttention
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.patterns import Pattern
from keras_transformer.optimization.keras_compat import (
    AnyLayer,
    copy_sharing_weights,
    has_onednn,
    replace_part,
    wrap_method,
)

Product = Callable[[tf.Tensor], tf.Tensor]  # x W + b, for `[N, D]`

_FEW_ROWS = 5
_SLAB = 32_768  # this many weights stay in a core's cache while all rows are multiplied by them


def on_eigen() -> bool:
    """Whether this CPU's products run on Eigen's kernels, as they do without AVX-512, and not on oneDNN's.

    Eigen repacks both matrices for every product and takes a batch's one by one, unless one is a vector.
    """
    return not has_onednn()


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
    """bfloat16 if this processor multiplies it natively, or else float32, since emulating it is slow."""

    def seconds(dtype: str) -> float:
        x, kernel, times = tf.ones([128, 512], dtype), tf.ones([512, 2048], dtype), []
        for _ in range(10):
            start = time.perf_counter()
            tf.matmul(x, kernel)
            times.append(time.perf_counter() - start)
        return min(times)

    with tf.device("CPU"):
        return min(("float32", "bfloat16"), key=seconds)


def engine_copy(model: AnyLayer) -> AnyLayer:
    """A copy of a `Transformer` or a `Bert` that does not check its ids, which come from its tokenizer."""
    copy = copy_sharing_weights(model)
    for part in vars(copy).values():
        if isinstance(part, TokenEmbedding):
            replace_part(part, "_rows", partial(_unchecked_rows, part.table))
    return copy


def _unchecked_rows(table: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
    return keras.ops.take(table, tf.cast(ids, "int32"), axis=0)


def use_product(dense: keras.layers.Dense, product: Product) -> None:
    """Compute x W + b with `product`, which holds the weights in the form that multiplies fastest."""
    replace_part(dense, "call", lambda inputs, training=None: dense.activation(product(inputs)))


def attend_by_rows(layer: ScaledDotProductAttention) -> None:
    """Give each query a leading dimension of its own, which makes every product matrix times vector."""

    def call(
        original: Callable,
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
        both = original(query, key, value, attention_mask, bias, key_mask, True, training)
        output, weights = (tf.squeeze(x, -2) for x in both)
        return (output, weights) if return_attention_scores else output

    wrap_method(layer, "call", call)


def transpose_as_integers(layer: MultiHeadAttention) -> None:
    """oneDNN takes longer to set up a transpose of floats than to run it, but it leaves integers alone."""

    def swap(original: Callable, x: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(original(tf.bitcast(x, f"int{8 * x.dtype.size}")), x.dtype)

    wrap_method(layer, "_swap_heads_and_positions", swap)


def record_states(model: AnyLayer) -> list[tf.Tensor]:
    """A list to which each later call of a `Transformer` adds its decoder's output `[B, T, D]`."""
    recorded: list[tf.Tensor] = []

    def call(original: Callable, *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        recorded.append(found[0] if isinstance(found, tuple) else found)  # With a cache, that is second.
        return found

    wrap_method(model.decoder, "call", call)
    return recorded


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
