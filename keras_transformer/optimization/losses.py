"""The label-smoothed loss (section 5.4), R-Drop's consistency term, and sums over replicas."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.checks import check_rate
from keras_transformer.layers.common import Tensor, arange, on_device, register
from keras_transformer.layers.embedding import nan_if_no_id

_thread = threading.local()  # tf.distribute traces each replica in a thread of its own


@register
class SequenceLoss(keras.losses.Loss):
    """Cross-entropy of logits `[B, T, V]` against ids `[B, T]`, averaged over all replicas' real tokens.

    Keras's own losses average each replica apart, which gives a wrong update when their token counts differ.

    Args:
        label_smoothing: the share of probability that is spread evenly over the vocabulary.
        pad_id: the target that does not count; None counts all.
    """

    def __init__(
        self, label_smoothing: float = 0.1, pad_id: int | None = 0, name: str = "sequence_loss"
    ) -> None:
        super().__init__(name=name, dtype="float32")
        check_rate("label_smoothing", label_smoothing)
        self.label_smoothing = label_smoothing
        self.pad_id = pad_id

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        y_true, padding = ops.convert_to_tensor(y_true), -1 if self.pad_id is None else self.pad_id
        losses = self.call(y_true, y_pred) * nan_if_no_id("targets", y_true, y_pred.shape[-1], padding)
        if sample_weight is not None:
            losses = losses * per_token(sample_weight)
        real = real_tokens(y_true, self.pad_id)
        return ops.sum(losses * real) / ops.maximum(sum_over_replicas(ops.sum(real)), 1.0)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """Each position's loss, `[B, T]`."""
        labels = ops.expand_dims(ops.cast(y_true, "int32"), -1)
        losses = ops.custom_gradient(lambda logits: cross_entropy(labels, logits, self.label_smoothing))
        return ops.squeeze(losses(ops.cast(y_pred, "float32")), -1)

    def get_config(self) -> dict[str, Any]:
        return {"label_smoothing": self.label_smoothing, "pad_id": self.pad_id, "name": self.name}


def cross_entropy(labels: Tensor, logits: Tensor, smoothing: float) -> tuple[Tensor, Callable]:
    """The losses `[..., 1]`, and a function from their weights to the gradient of their weighted sum.

    The gradient is softmax(logits) minus the smoothed labels. Written out, it takes one pass over the logits,
    which are the largest tensor of a step.
    """
    top = ops.max(logits, axis=-1, keepdims=True)
    exponentials = ops.exp(logits - top)
    total = ops.sum(exponentials, axis=-1, keepdims=True)
    expected = (1 - smoothing) * logit_of(labels, logits) + smoothing * ops.mean(logits, -1, True)

    def gradient(weights: Tensor) -> Tensor:
        vocab_size = logits.shape[-1]
        share = smoothing / vocab_size
        is_label = ops.equal(on_device(labels), on_device(arange(vocab_size)))
        return (exponentials * (1 / total) - ops.where(is_label, 1 - smoothing + share, share)) * weights

    return top + ops.log(total) - expected, gradient


class OutputLoss(NamedTuple):
    """The output layer and the loss at N positions, and the gradients of the losses' weighted sum."""

    losses: Tensor  # `[N, 1]`
    right: Tensor  # `[N, 1]`, from `is_highest`
    d_x: Tensor
    d_table: Tensor
    d_bias: Tensor | None


def output_loss(
    x: Tensor, table: Tensor, bias: Tensor | None, labels: Tensor, weights: Tensor, smoothing: float
) -> OutputLoss:
    """The cross-entropy of `x @ tableᵀ + bias`, for `x` `[N, D]`, and `labels` and `weights` `[N, 1]`."""
    logits = ops.cast(ops.matmul(x, ops.transpose(table)), "float32")
    logits = logits if bias is None else logits + bias
    losses, gradient = cross_entropy(labels, logits, smoothing)
    d_logits = gradient(weights)
    d_bias = None if bias is None else ops.sum(d_logits, axis=0)
    d_logits = ops.cast(d_logits, x.dtype)
    d_table = ops.cast(ops.matmul(ops.transpose(d_logits), x), "float32")
    return OutputLoss(losses, is_highest(labels, logits), ops.matmul(d_logits, table), d_table, d_bias)


def is_highest(labels: Tensor, logits: Tensor) -> Tensor:
    """1.0 where the label's logit is the highest, `[..., 1]`. argmax would be slow under XLA on a CPU."""
    return ops.cast(logit_of(labels, logits) >= ops.max(logits, axis=-1, keepdims=True), "float32")


def logit_of(labels: Tensor, logits: Tensor) -> Tensor:
    """Each position's logit for `labels` `[B, T, 1]`. Padding may lie outside the vocabulary, as -1 does."""
    return ops.take_along_axis(logits, ops.clip(labels, 0, logits.shape[-1] - 1), axis=-1)


def real_tokens(targets: Tensor, pad_id: int | None) -> Tensor:
    """1.0 where a target counts, else 0.0."""
    return ops.cast(ops.not_equal(targets, -1 if pad_id is None else pad_id), "float32")


def per_token(sample_weight: Tensor) -> Tensor:
    """Weights `[B]` or `[B, T]`, so that they broadcast to `[B, T]`."""
    weights = ops.cast(sample_weight, "float32")
    return ops.expand_dims(weights, -1) if len(weights.shape) == 1 else weights


def symmetric_kl(first: Tensor, second: Tensor) -> Tensor:
    """KL(p || q) + KL(q || p) at each position of two sets of logits (R-Drop, Liang et al. 2021)."""
    log_p, log_q = (ops.log_softmax(ops.cast(logits, "float32")) for logits in (first, second))
    return ops.sum((ops.exp(log_p) - ops.exp(log_q)) * (log_p - log_q), axis=-1)


def replica_count() -> int:
    """The number of tf.distribute replicas, or 1 where there is no strategy."""
    if keras.backend.backend() != "tensorflow":
        return 1  # JAX sees one global batch, however it is sharded
    import tensorflow as tf

    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def sum_over_replicas(value: Tensor) -> Tensor:
    if replica_count() == 1:
        return value
    if getattr(_thread, "without_all_reduce", False):
        return value * replica_count()
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return value if context is None else context.all_reduce("SUM", value)


@contextmanager
def without_all_reduce() -> Iterator[None]:
    """Make `sum_over_replicas` assume that every replica has this one's value, as Keras's losses do.

    Our train step computes the loss under XLA, which cannot all-reduce, and corrects for that afterwards.
    """
    _thread.without_all_reduce = True
    try:
        yield
    finally:
        _thread.without_all_reduce = False
