"""A Transformer's output layer and loss, a few positions at a time, so that no step holds all logits.

They would be its largest tensor: 3.7 GB for the paper's batch of 25,000 tokens, and as much again for their
gradient. Here each chunk's gradient is taken as soon as its logits are known, so nothing is computed twice.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.layers.common import Tensor
from keras_transformer.layers.embedding import nan_if_no_id
from keras_transformer.optimization import keras_compat
from keras_transformer.optimization.losses import SequenceLoss, output_loss, per_token, real_tokens
from keras_transformer.optimization.metrics import TokenAccuracy
from keras_transformer.optimization.step import BatchLoss, Objective, has_own_output, is_ours

MOST_LOGITS = 2**25  # the size of a chunk: 134 MB, which is enough to keep a GPU busy


class Hits(NamedTuple):
    """Stands in for the logits: 1.0 for each target `[B, T]` that had the highest one."""

    right: Tensor


class ChunkedObjective(Objective):
    """`Objective`, in chunks if the logits are many and nothing of the user's needs to see them.

    On a CPU it uses the kernels of cpu_kernels.py, or of cpu_bfloat16.py.
    """

    def network(self, training: bool) -> keras.Model:
        kernels = self._cpu_kernels() if training else None
        if kernels is None:
            return self.model
        # Outside XLA, a plain ReLU is part of the product before it, and keeps no input.
        copy = keras_compat.copy_sharing_weights if self.in_parts else _lean_copy
        return copy(self.model, kernels.install)

    def is_faster_in_parts(self) -> bool:
        is_stock = is_ours(type(self.model)) and self.model.dtype_policy.name == "mixed_bfloat16"
        return is_stock and keras_compat.cpu_multiplies_bfloat16()

    def forward(self, data: Any, training: bool) -> BatchLoss:
        model = self.model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        chunks, kernels = self._chunks(y) if training else 0, self._cpu_kernels()
        if chunks < (1 if kernels else 2):  # without the kernels, a single chunk would gain nothing
            return super().forward(data, training)
        network = self.network(training) if kernels else _lean_copy(model)
        keras_compat.replace_part(network, "logits", lambda x: x)
        hidden = network(x, training=True)
        loss, count = model.loss, ops.sum(real_tokens(y, model.config.pad_id))
        ignored = -1 if loss.pad_id is None else loss.pad_id
        weights = real_tokens(y, loss.pad_id) * nan_if_no_id("targets", y, model.config.output_size, ignored)
        if sample_weight is not None:
            weights = weights * per_token(sample_weight)
        # The gradient must pass through float16 at the size for which the loss scale was chosen.
        scale = model.optimizer.scale_loss(1 / ops.maximum(count, 1.0))
        table = ops.cast(model.output_table, model.compute_dtype)
        bias = ops.cast(model.output_bias, "float32") if model.config.output_bias else None
        arguments = ops.cast(hidden, table.dtype), table, bias, y, weights * scale
        chunk_loss = kernels.output_loss if kernels else output_loss
        total, right = _in_chunks(chunk_loss, *arguments, loss.label_smoothing, chunks)
        penalty = sum(ops.sum(ops.cast(one, "float32")) for one in model.losses)  # regularisers add these
        return BatchLoss(total / scale + penalty * count, count, y, Hits(right), sample_weight)

    def _update_compiled_metrics(self, batch: BatchLoss) -> None:
        if not isinstance(batch.predictions, Hits):
            super()._update_compiled_metrics(batch)
            return
        for metric in keras_compat.compiled_metrics(self.model)[0]:
            metric.add_hits(batch.targets, batch.predictions.right)

    def _cpu_kernels(self) -> ModuleType | None:
        """The module, if it suits this step. A user's subclass may need more than the kernels give."""
        if self.in_parts:
            from keras_transformer.optimization import cpu_bfloat16  # both modules import TensorFlow

            return cpu_bfloat16
        is_stock = is_ours(type(self.model)) and self.model.dtype_policy.name == "float32"
        if not (is_stock and keras_compat.in_tensorflow_xla() and keras_compat.has_only_cpus()):
            return None
        from keras_transformer.optimization import cpu_kernels

        return cpu_kernels

    def _chunks(self, targets: Any) -> int:
        """How many chunks the logits make, or 0 if something needs them whole."""
        model, shape = self.model, tuple(getattr(targets, "shape", [None]))
        metrics, weighted_metrics = keras_compat.compiled_metrics(model)
        is_plain = (
            type(model.loss) is SequenceLoss
            and model.loss.pad_id == model.config.pad_id
            and all(type(metric) is TokenAccuracy for metric in metrics)
            and model.variable_dtype == "float32"
        )
        if not is_plain or weighted_metrics or self.r_drop or keras_compat.has_loss_weights(model):
            return 0
        # Under `keras.distribution` the rows lie on several devices, and a chunk would cut across them.
        if not all(shape) or has_own_output(model) or keras.distribution.distribution():
            return 0
        return max(1, math.ceil(math.prod(shape) * model.config.output_size / MOST_LOGITS))


def _lean_copy(model: keras.Model, alter: Callable | None = None) -> keras.Model:
    """A stand-in for `model` that keeps less for the backward pass."""
    copy = keras_compat.copy_sharing_weights(model, alter)
    for layer in (*copy.encoder.layers, *copy.decoder.layers):
        inner = getattr(getattr(layer, "feed_forward", None), "inner", None)
        if getattr(inner, "activation", None) is keras.activations.relu:
            keras_compat.replace_part(inner, "activation", _lean_relu)
    return copy


@ops.custom_gradient
def _lean_relu(x: Tensor) -> tuple[Tensor, Callable]:
    """A ReLU whose input need not be kept for the backward pass, which saves a sixth of a step's memory.

    XLA would compute a plain ReLU again for its gradient, and so keep its input beside its output. It does
    not repeat an op that has two large operands, as this `where` has.
    """
    zero = ops.zeros((), x.dtype)
    y = ops.where(x <= 0, zero, x)
    return y, lambda upstream: ops.where(y > 0, upstream, zero)


def _in_chunks(
    chunk_loss: Callable,
    hidden: Tensor,
    table: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor,
    smoothing: float,
    chunks: int,
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the losses of `hidden @ tableᵀ + bias`, and which targets were `is_highest`."""
    positions = math.prod(targets.shape)
    rows = math.ceil(positions / chunks)

    def split(x: Tensor) -> Tensor:
        """`[B, T, ...]` to `[chunks, rows, width]`. The rows that fill up the last chunk weigh nothing."""
        padded = ops.pad(ops.reshape(x, (positions, -1)), [(0, chunks * rows - positions), (0, 0)])
        return ops.reshape(padded, (chunks, rows, -1))

    def join(x: Tensor, like: Tensor) -> Tensor:
        return ops.reshape(ops.reshape(x, (chunks * rows, -1))[:positions], like.shape)

    inputs = [hidden, table, ops.zeros(table.shape[:1], "float32") if bias is None else bias]
    xs, matrix, offsets = map(ops.stop_gradient, (split(hidden), *inputs[1:]))
    labels, shares = split(ops.cast(targets, "int32")), ops.stop_gradient(split(weights))

    def add_chunk(index: Tensor, found: tuple) -> tuple:
        total, right, d_xs, d_table, d_bias = found
        x, label, share = (ops.take(one, index, axis=0) for one in (xs, labels, shares))
        new = chunk_loss(x, matrix, None if bias is None else offsets, label, share, smoothing)
        here = ops.reshape(index, (1, 1))
        return (
            total + ops.sum(new.losses * share),
            ops.scatter_update(right, here, new.right[None]),
            ops.scatter_update(d_xs, here, new.d_x[None]),
            d_table + new.d_table,
            d_bias if bias is None else d_bias + new.d_bias,
        )

    # Use a loop op, because the compiler would be free to run an unrolled loop's chunks all at once.
    start = ops.zeros(()), ops.zeros_like(shares), ops.zeros_like(xs), ops.zeros(table.shape), offsets * 0
    total, right, d_xs, d_table, d_bias = ops.fori_loop(0, chunks, add_chunk, start)
    total, *gradients = map(ops.stop_gradient, (total, join(d_xs, hidden), d_table, d_bias))

    @ops.custom_gradient
    def with_gradients(*inputs: Tensor) -> tuple[Tensor, Callable]:
        def backward(upstream: Tensor) -> tuple:
            pairs = zip(gradients, inputs, strict=True)
            return tuple(ops.cast(ops.cast(one, "float32") * upstream, x.dtype) for one, x in pairs)

        return total, backward

    return with_gradients(*inputs), join(right, targets)
