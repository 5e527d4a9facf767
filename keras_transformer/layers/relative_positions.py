"""T5's departure from section 3.5: a learned bias on attention scores, by distance (Raffel et al. 2020)."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.checks import check_size
from keras_transformer.layers.common import Tensor


def check_buckets(buckets: int, max_distance: int) -> None:
    check_size("relative_buckets", buckets, smallest=4)
    check_size("max_distance", max_distance, smallest=buckets // 2 + 1)


class RelativeBias(keras.layers.Layer):
    """One bias for each head and bucket of distance. If `causal`, no bucket is spent on later keys."""

    def __init__(self, num_heads: int, buckets: int, max_distance: int, causal: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_distance = max_distance
        self._bucket_of = _buckets(np.arange(-max_distance, max_distance + 1), buckets, max_distance, causal)
        self.table = self.add_weight(shape=(buckets, num_heads), initializer="zeros", name="table")
        self.built = True

    def call(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Indices `[B, T]` and `[B, S]` to biases `[B, H, T, S]`."""
        offsets = ops.clip(keys[:, None, :] - queries[:, :, None], -self.max_distance, self.max_distance)
        buckets = ops.take(self._bucket_of, offsets + self.max_distance)
        return ops.transpose(ops.take(self.table, buckets, axis=0), (0, 3, 1, 2))


def _buckets(offsets: np.ndarray, count: int, max_distance: int, causal: bool) -> np.ndarray:
    """Half of a direction's buckets hold one distance each. The rest widen logarithmically."""
    count = count if causal else count // 2
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    exact = count // 2
    share = np.log(np.maximum(distances, exact) / exact) / np.log(max_distance / exact)
    far = exact + (share * (count - exact) + 1e-6).astype(int)  # rounding must not move an exact boundary
    buckets = np.where(distances < exact, distances, np.minimum(far, count - 1))
    return (buckets if causal else buckets + count * (offsets > 0)).astype("int32")
