"""Stock layers and the loss with their gradients written out, for TensorFlow's XLA on a CPU.

Each computes what the layer's own method does, and replaces it in a copy of the model that only the train
step sees. On a CPU, a step waits for memory as much as for arithmetic, and XLA has two weaknesses there:

- A product that transposes its left operand copies it slowly, so the smaller operand should go on the left.
- A sum along rows is slow unless it reads a stored tensor, so such sums are written as products.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_transformer.hyperparameters import rotation
from keras_transformer.layers.attention import MASKED_SCORE, MultiHeadAttention
from keras_transformer.layers.common import Tensor, position_wise
from keras_transformer.layers.feed_forward import FeedForward
from keras_transformer.layers.normalization import LayerNormalization
from keras_transformer.optimization.keras_compat import as_written, replace_part, wrap_method
from keras_transformer.optimization.losses import OutputLoss


def install(layer: keras.Layer) -> None:
    """Put the kernels into a `copy_sharing_weights` of a float32 layer."""
    if type(layer) is LayerNormalization:
        replace_part(layer, "call", partial(call_norm, normalized, layer))
    elif type(layer) is FeedForward and not layer.outer.quantization_mode:
        replace_part(layer.outer, "call", partial(_narrowed, layer.outer))
    elif type(layer) is MultiHeadAttention:
        if layer.rotary:
            replace_part(layer, "_rotate_if_rotary", partial(rotated, base=layer.rotary_base))
        if not layer.dot_product.dropout.rate:
            wrap_method(layer, "attend", partial(_attended, layer.dot_product.scale))


def call_norm(kernel: Callable, layer: LayerNormalization, inputs: Tensor) -> Tensor:
    """`LayerNormalization.call`, by a `kernel` like `normalized`."""
    weights = [layer.gamma] if layer.rms else [layer.gamma, layer.beta]
    return kernel(inputs, *map(tf.convert_to_tensor, weights), epsilon=layer.epsilon)


def normalized(inputs: Tensor, gamma: Tensor, beta: Tensor | None = None, *, epsilon: float) -> Tensor:
    """Layer normalisation, which is by the root mean square if there is no `beta`."""
    rms = beta is None

    @tf.custom_gradient
    def normalize(x: Tensor, gamma: Tensor) -> tuple[Tensor, Callable]:
        averaging = as_written(tf.fill([x.shape[1], 1], 1 / x.shape[1]))
        x = x if rms else x - x @ averaging
        scale = tf.math.rsqrt(tf.square(x) @ averaging + epsilon)
        unit = x * scale

        def backward(upstream: Tensor) -> tuple[Tensor, Tensor]:
            weighted, along_unit = gamma[:, None] * averaging, upstream * unit
            d_x = upstream * gamma - unit * (along_unit @ weighted)
            d_x = d_x if rms else d_x - upstream @ weighted
            return d_x * scale, tf.reduce_sum(along_unit, 0)

        return unit * gamma, backward

    def with_beta(x: Tensor) -> Tensor:
        y = normalize(x, gamma)
        return y if rms else tf.nn.bias_add(y, beta)

    return position_wise(with_beta, inputs)


def _narrowed(dense: keras.layers.Dense, inputs: Tensor, training: bool | None = None) -> Tensor:
    """`Dense.call` without an activation, for inputs `[N, d_ff]` that are wider than the outputs."""

    @tf.custom_gradient
    def product(x: Tensor, kernel: Tensor) -> tuple[Tensor, Callable]:
        def backward(upstream: Tensor) -> tuple[Tensor, Tensor]:
            return tf.matmul(upstream, kernel, transpose_b=True), _wide_by_narrow(x, upstream)

        return x @ kernel, backward

    y = product(inputs, tf.convert_to_tensor(dense.kernel))
    return tf.nn.bias_add(y, dense.bias) if dense.use_bias else y


def _wide_by_narrow(wide: Tensor, narrow: Tensor) -> Tensor:
    """wideᵀ narrow, computed as (narrowᵀ wide)ᵀ."""
    return tf.transpose(as_written(tf.matmul(narrow, wide, transpose_a=True)))


def rotated(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """`rotate`, whose gradient is the opposite rotation.

    A product spreads each angle's sine and cosine over its two dimensions. That makes XLA store them once for
    all layers, where it would compute them anew for every element of every head.
    """
    rates, partners, signs = rotation(x.shape[-1], base)
    angles = tf.cast(positions, "float32")[:, None, :, None] * rates[::2]
    spread = np.repeat(np.eye(len(rates) // 2, dtype="float32"), 2, axis=1)
    cosines, sines = tf.cos(angles) @ spread, tf.sin(angles) @ (spread * signs)

    def turn(x: Tensor, sines: Tensor) -> Tensor:
        return x * cosines + tf.gather(x, partners, axis=-1) * sines

    return tf.custom_gradient(lambda x: (turn(x, sines), lambda upstream: turn(upstream, -sines)))(x)


def _attended(
    scale: bool, attend: Callable, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **others: Any
) -> tuple[Tensor, Tensor | None]:
    """`MultiHeadAttention.attend`, without the weights, which a stock model does not ask for in training.

    The softmax's division moves to the outputs, which are fewer than the scores (Dao et al. 2022).
    """
    if others["bias"] is not None:
        return attend(query, key, value, mask, **others)

    @tf.custom_gradient
    def attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Callable]:
        exponentials, factor = softmax_factors(tf.matmul(query, key, transpose_b=True), mask)
        output = (exponentials @ value) * factor

        def backward(upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            upstream = upstream * factor
            mean = tf.reduce_sum(upstream * output, -1, keepdims=True)
            d_scores = exponentials * (tf.matmul(upstream, value, transpose_b=True) - mean)
            d_key = tf.matmul(d_scores, query, transpose_a=True)
            return d_scores @ key, d_key, tf.matmul(exponentials, upstream, transpose_a=True)

        return output, backward

    return attention(query * query.shape[-1] ** -0.5 if scale else query, key, value), None


def softmax_factors(scores: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The exponentials, and the factor that makes them weights: 0 for a query whose keys are all masked."""
    scores = scores if mask is None else tf.where(mask, scores, MASKED_SCORE)
    top = tf.reduce_max(scores, -1, keepdims=True)
    exponentials = tf.exp(scores - top)
    total = tf.reduce_sum(exponentials, -1, keepdims=True)
    return exponentials, tf.where(top <= MASKED_SCORE, 0.0, 1 / total)


def output_loss(
    x: Tensor, table: Tensor, bias: Tensor | None, labels: Tensor, weights: Tensor, smoothing: float
) -> OutputLoss:
    """`losses.output_loss`, which here never stores the gradient of the logits.

    That gradient is the softmax minus the smoothed labels. The softmax is multiplied out as in attention, and
    the labels' part needs only their rows of the table, and its mean row.
    """
    size = table.shape[0]
    rows = tf.clip_by_value(labels, 0, size - 1)  # padding may lie outside the vocabulary
    logits = tf.matmul(x, table, transpose_b=True)
    mean_row = tf.reduce_mean(table, 0, keepdims=True)
    mean_logit = tf.matmul(x, mean_row, transpose_b=True)
    if bias is not None:
        logits, mean_logit = logits + bias, mean_logit + tf.reduce_mean(bias)
    top, own = tf.reduce_max(logits, -1, keepdims=True), tf.gather(logits, rows, batch_dims=1)
    exponentials = tf.exp(logits - top)
    total = tf.reduce_sum(exponentials, -1, keepdims=True)

    def summed_by_id(values: Tensor) -> Tensor:
        """The logits' gradient, transposed, times `values` `[N, width]`."""
        values = values * weights
        at_labels = tf.math.unsorted_segment_sum(values, rows[:, 0], size)
        smoothed = (1 - smoothing) * at_labels + smoothing / size * tf.reduce_sum(values, 0)
        return _wide_by_narrow(exponentials, values / total) - smoothed

    wanted = (1 - smoothing) * tf.gather(table, rows[:, 0]) + smoothing * mean_row
    return OutputLoss(
        losses=top + tf.math.log(total) - (1 - smoothing) * own - smoothing * mean_logit,
        right=tf.cast(own >= top, "float32"),
        d_x=((exponentials @ table) / total - wanted) * weights,
        d_table=summed_by_id(x),
        d_bias=None if bias is None else summed_by_id(tf.ones_like(total))[:, 0],
    )
