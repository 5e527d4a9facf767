"""The operations of a decoding step, in the forms that TensorFlow's CPU kernels run fastest."""

import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from keras_transformer.inference.options import MAX_BEAM_SIZE

Product = Callable[[tf.Tensor], tf.Tensor]  # x W + b, for `[N, D]`

BLOCK = 128  # columns of logits that `top_k` takes together
_FEW_ROWS = 5
_SLAB = 32_768  # weights that stay in a core's cache while every hypothesis meets them


def on_eigen() -> bool:
    """Whether products run here on Eigen's kernels, as on CPUs without AVX-512, and not oneDNN's or a GPU's.

    Eigen repacks both matrices for every product and takes a batch's one by one, unless one is a vector.
    """
    return not IsMklEnabled() and not tf.config.list_logical_devices("GPU")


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


def top_k(logits: tf.Tensor, k: tf.Tensor | int, block: int = BLOCK) -> tuple[tf.Tensor, tf.Tensor]:
    """`tf.math.top_k` of `[N, V]`, which ranks only the k blocks of columns with the largest maxima.

    The k largest values must lie in those blocks, and a maximum is far cheaper than a ranking.
    """
    count, rest = divmod(logits.shape[1] or 0, block)
    if rest or count < (k if isinstance(k, int) else MAX_BEAM_SIZE):
        return tf.math.top_k(logits, k)
    blocks = tf.reshape(logits, [-1, count, block])
    chosen = tf.math.top_k(tf.reduce_max(blocks, axis=2), k).indices
    best, places = tf.math.top_k(tf.reshape(tf.gather(blocks, chosen, batch_dims=1), [-1, k * block]), k)
    return best, tf.gather(chosen, places // block, batch_dims=1) * block + places % block
