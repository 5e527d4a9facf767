"""Accuracy over real tokens."""

from typing import Any

import keras
from keras import ops

from keras_transformer.layers.common import Tensor, register
from keras_transformer.optimization.keras_compat import mark_higher_is_better
from keras_transformer.optimization.losses import is_highest, per_token, real_tokens


@register
class TokenAccuracy(keras.metrics.Mean):
    """The share of real target tokens that have the highest logit."""

    def __init__(self, pad_id: int | None = 0, name: str = "accuracy", dtype: str = "float32") -> None:
        super().__init__(name=name, dtype=dtype)
        self.pad_id = pad_id
        mark_higher_is_better(self)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None) -> None:
        labels = ops.expand_dims(ops.cast(y_true, "int32"), -1)
        self.add_hits(y_true, ops.squeeze(is_highest(labels, y_pred), -1), sample_weight)

    def add_hits(self, y_true: Tensor, right: Tensor, sample_weight: Tensor | None = None) -> None:
        """`update_state` for a caller that has no logits, but knows which targets are `right`."""
        weights = real_tokens(y_true, self.pad_id)
        if sample_weight is not None:
            weights = weights * per_token(sample_weight)
        super().update_state(right, sample_weight=weights)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pad_id": self.pad_id}
