"""Rotary positions (Su et al. 2021). They came after the paper, and are off by default."""

from keras import ops

from keras_transformer.hyperparameters import rotation
from keras_transformer.layers.common import Tensor


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Turn each pair (x[2i], x[2i + 1]) by the angle position / 10000^(2i / d).

    `x` is `[B, H, T, d]`, and `positions` `[B or 1, T]`. The product of a query and a key that are turned
    like this depends on their positions only through the distance between them.
    """
    rates, partners, signs = rotation(x.shape[-1])
    angles = ops.cast(positions, "float32")[:, None, :, None] * rates
    cosines, sines = ops.cast(ops.cos(angles), x.dtype), ops.cast(ops.sin(angles) * signs, x.dtype)
    return x * cosines + ops.take(x, partners, axis=-1) * sines
