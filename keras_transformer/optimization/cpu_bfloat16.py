"""The train step's kernels for TensorFlow on a CPU that multiplies bfloat16 in hardware.

TensorFlow's own products, which are oneDNN's, are twice as fast there as in float32. XLA's are not, since it
widens their operands first. So the step is not compiled as a whole. Only those parts between the products
are, which would otherwise make many passes over memory. Each compiles once for all layers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.common import Tensor, position_wise
from keras_transformer.layers.dropout import Dropout, dropped
from keras_transformer.layers.normalization import LayerNormalization
from keras_transformer.optimization import cpu_kernels
from keras_transformer.optimization.keras_compat import replace_part, wrap_method
from keras_transformer.optimization.losses import OutputLoss, cross_entropy, is_highest

_compiled = partial(tf.function, jit_compile=True, autograph=False)


def install(layer: keras.Layer) -> None:
    """Put the kernels into a `copy_sharing_weights` of a layer that computes in bfloat16."""
    if type(layer) is LayerNormalization:
        replace_part(layer, "call", partial(cpu_kernels.call_norm, _normalized, layer))
    elif type(layer) is keras.layers.Dense and layer.use_bias and not layer.quantization_mode:
        replace_part(layer, "call", partial(_projected, layer))
    elif type(layer) is Dropout:
        replace_part(layer, "_dropped", _dropped)
    elif type(layer) is MultiHeadAttention:
        wrap_method(layer, "attend", partial(_attended, layer.dot_product))
        if layer.rotary:
            base = layer.rotary_base
            replace_part(layer, "_rotate_if_rotary", lambda x, at: _rotated(x, positions=at, base=base))


def _fused(function: Callable) -> Callable:
    """`function`, compiled, and computed in float32. Only its positional arguments get a gradient.

    The backward pass computes it again, which is cheaper than storing what it needs in float32.
    """

    def widened(inputs: tuple[Tensor, ...], others: dict[str, Any]) -> Tensor:
        return tf.cast(function(*(tf.cast(x, "float32") for x in inputs), **others), inputs[0].dtype)

    def gradients(inputs: tuple[Tensor, ...], others: dict[str, Any], upstream: Tensor) -> tuple[Tensor, ...]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = widened(inputs, others)
        return tape.gradient(output, inputs, upstream)

    forward, backward = _compiled(widened), _compiled(gradients)

    def call(*inputs: Tensor, **others: Any) -> Tensor:
        return tf.custom_gradient(lambda *x: (forward(x, others), partial(backward, x, others)))(*inputs)

    return call


_normalized = _fused(cpu_kernels.normalized)
_rotated = _fused(cpu_kernels.rotated)
_dropped = _fused(dropped)


def _projected(dense: keras.layers.Dense, inputs: Tensor, training: bool | None = None) -> Tensor:
    """`Dense.call`. TensorFlow would sum the bias's gradient in bfloat16, and lose the later positions."""

    @tf.custom_gradient
    def affine(x: Tensor, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Callable]:
        def backward(upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            d_bias = tf.ones((1, tf.shape(x)[0]), x.dtype) @ upstream  # a product sums in float32
            d_kernel = tf.matmul(x, upstream, transpose_a=True)
            return tf.matmul(upstream, kernel, transpose_b=True), d_kernel, d_bias[0]

        return tf.nn.bias_add(x @ kernel, bias), backward

    weights = [tf.convert_to_tensor(one) for one in (dense.kernel, dense.bias)]
    return position_wise(lambda x: dense.activation(affine(x, *weights)), inputs)


def _attended(
    layer: keras.Layer,
    attend: Callable,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """`MultiHeadAttention.attend` with that `dot_product` layer. A stock model trains without the weights."""
    if others["bias"] is not None:
        return attend(query, key, value, mask, **others)
    scale = query.shape[-1] ** -0.5 if layer.scale else 1.0

    @tf.custom_gradient
    def softmax(products: Tensor) -> tuple[Tensor, Callable]:
        weights = _softmax(products, mask, scale)
        return weights, lambda upstream: _softmax_gradient(weights, upstream, scale)

    weights = softmax(tf.matmul(query, key, transpose_b=True))
    return layer.dropout(weights, training=others["training"]) @ value, None


@_compiled
def _softmax(products: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    exponentials, factor = cpu_kernels.softmax_factors(tf.cast(products, "float32") * scale, mask)
    return tf.cast(exponentials * factor, products.dtype)


@_compiled
def _softmax_gradient(weights: Tensor, upstream: Tensor, scale: float) -> Tensor:
    w, d_w = tf.cast(weights, "float32"), tf.cast(upstream, "float32")
    return tf.cast(scale * w * (d_w - tf.reduce_sum(w * d_w, -1, keepdims=True)), weights.dtype)


def output_loss(
    x: Tensor, table: Tensor, bias: Tensor | None, labels: Tensor, weights: Tensor, smoothing: float
) -> OutputLoss:
    """`losses.output_loss`, with all that lies between its products compiled."""
    logits = tf.matmul(x, table, transpose_b=True)
    losses, right, d_logits, d_bias = _loss_of_logits(logits, bias, labels, weights, smoothing)
    d_table = tf.cast(tf.matmul(d_logits, x, transpose_a=True), "float32")
    return OutputLoss(losses, right, d_logits @ table, d_table, d_bias)


@_compiled
def _loss_of_logits(
    products: Tensor, bias: Tensor | None, labels: Tensor, weights: Tensor, smoothing: float
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    logits = tf.cast(products, "float32")
    logits = logits if bias is None else logits + bias
    losses, gradient = cross_entropy(labels, logits, smoothing)
    d_logits = gradient(weights)
    d_bias = None if bias is None else tf.reduce_sum(d_logits, 0)
    return losses, is_highest(labels, logits), tf.cast(d_logits, products.dtype), d_bias
