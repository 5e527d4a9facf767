"""Small things that every layer needs."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
from keras import ops

Tensor: TypeAlias = Any  # of whichever backend Keras runs on
Shape: TypeAlias = tuple[int | None, ...]

register = keras.saving.register_keras_serializable(package="keras_transformer")


def combine_masks(*masks: Tensor | None) -> Tensor | None:
    """The logical and of the masks that are given."""
    combined = None
    for mask in masks:
        if mask is not None:
            mask = ops.cast(mask, "bool")
            combined = mask if combined is None else ops.logical_and(combined, mask)
    return combined


def over_keys(padding_mask: Tensor | None) -> Tensor | None:
    """A padding mask `[B, S]` as an attention mask `[B, 1, S]`."""
    return None if padding_mask is None else ops.expand_dims(padding_mask, 1)


def arange(length: Tensor) -> Tensor:
    return ops.arange(length, dtype="int32")


def position_wise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function` on `[..., D]` as one matrix `[rows, D]`, whose products and gradients are the fastest."""
    if len(x.shape) == 2:
        return function(x)
    y = function(ops.reshape(x, (-1, x.shape[-1])))
    return ops.reshape(y, (*ops.shape(x)[:-1], y.shape[-1]))


def gather(rows: Tensor, indices: Tensor) -> Tensor:
    """`ops.take` along the first axis, without its extra ops for negative indices."""
    if keras.backend.backend() != "tensorflow":
        return ops.take(rows, indices, axis=0)
    import tensorflow as tf

    return tf.gather(rows, indices)
