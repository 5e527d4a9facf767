"""Positional encoding (section 3.5), and two later replacements: T5's relative bias and rotary positions."""

from typing import Any

import keras
from keras import ops

from keras_transformer.checks import check_choice, check_size
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import POSITION_KINDS, distance_buckets, rotation, sinusoids_of
from keras_transformer.layers.common import Shape, Tensor, arange, on_device, register


@register
class PositionalEncoding(keras.layers.Layer):
    """Adds each position's encoding to `[B, T, D]`.

    Args:
        kind: "sinusoidal", which serves any length; "learned" (row E of Table 3);
            "sines_then_cosines", the same sinusoids in Marian's order; or "fairseq", M2M-100's, which are in
            that order too, have the exponent i / (D/2 - 1) and count from 2.
        max_positions: how many positions are learned.
    """

    def __init__(self, kind: str = "sinusoidal", max_positions: int = 512, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice("kind", kind, POSITION_KINDS)
        check_size("max_positions", max_positions)
        self.kind = kind
        self.max_positions = max_positions
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        if self.kind == "learned":
            # The table starts with the same variance as the sinusoids.
            self.table = self.add_weight(
                shape=(self.max_positions, input_shape[-1]),
                initializer=keras.initializers.RandomNormal(stddev=0.5**0.5),
                autocast=False,  # a row's gradient is a long sum, which needs float32
                name="table",
            )

    def call(self, inputs: Tensor, positions: Tensor | None = None, start: Tensor = 0) -> Tensor:
        """Positions count up from `start`, unless `positions` `[B, T]` picks one of those per element."""
        indices = arange(ops.shape(inputs)[1]) + start
        if self.kind == "learned":
            if isinstance(length := inputs.shape[1], int) and length > self.max_positions:
                raise UserError(f"A sequence of {length} exceeds the {self.max_positions} learned positions.")
            encoding = ops.take(self.table, indices, axis=0)
        else:
            encoding = _sinusoids(indices, inputs.shape[-1], self.kind)
        if positions is not None:
            encoding = ops.take(encoding, positions, axis=0)
        return inputs + ops.cast(encoding, inputs.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kind": self.kind, "max_positions": self.max_positions}


def _sinusoids(positions: Tensor, d_model: int, kind: str) -> Tensor:
    """PE(pos, 2i) = sin(pos / 10000^(2i / d_model)) and PE(pos, 2i + 1) = its cosine, as `[T, D]`."""
    rates, is_sine, first = sinusoids_of(kind, d_model)
    angles = ops.expand_dims(ops.cast(positions + first if first else positions, "float32"), -1) * rates
    return ops.where(is_sine, ops.sin(angles), ops.cos(angles))


class RelativeBias(keras.layers.Layer):
    """A learned bias on attention scores, for each head and bucket of distance (Raffel et al. 2020).

    If `causal`, no bucket is spent on later keys, which are masked anyway.
    """

    def __init__(self, num_heads: int, buckets: int, max_distance: int, causal: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_distance = max_distance
        self._bucket_of = distance_buckets(buckets, max_distance, causal)
        # A bucket's gradient is a long sum, which needs float32.
        self.table = self.add_weight((buckets, num_heads), "zeros", autocast=False, name="table")
        self.built = True

    def call(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Indices `[B, T]` and `[B, S]` to biases `[B, H, T, S]`."""
        offsets = on_device(keys)[:, None, :] - on_device(queries)[:, :, None]
        offsets = ops.clip(offsets, -self.max_distance, self.max_distance)
        buckets = ops.take(on_device(self._bucket_of), offsets + self.max_distance)
        biases = ops.cast(ops.take(self.table, buckets, axis=0), self.compute_dtype)
        return ops.transpose(biases, (0, 3, 1, 2))


def rotate(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Rotary positions (Su et al. 2021): rotate each (x[2i], x[2i + 1]) by position / base^(2i / d).

    `x` is `[B, H, T, d]`, and `positions` `[B or 1, T]`. The product of a query and a key that are rotated
    like this depends on their positions only through the distance between them.
    """
    rates, partners, signs = rotation(x.shape[-1], base)
    angles = ops.cast(positions, "float32")[:, None, :, None] * rates
    cosines, sines = ops.cast(ops.cos(angles), x.dtype), ops.cast(ops.sin(angles) * signs, x.dtype)
    return x * cosines + ops.take(x, partners, axis=-1) * sines
