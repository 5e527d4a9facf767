"""Accuracy over real tokens."""

from typing import Any

import keras
from keras import ops

from keras_transformer.layers.common import Tensor, register
from keras_transformer.optimization.keras_compat import mark_higher_is_better
from keras_transformer.optimization.losses import logit_of, per_token, real_tokens


@register
class TokenAccuracy(keras.metrics.Mean):
    """The share of real target tokens that have the highest logit."""

    def __init__(self, pad_id: int | None = 0, name: str = "accuracy", dtype: str = "float32") -> None:
        super().__init__(name=name, dtype=dtype)
        self.pad_id = pad_id
        mark_higher_is_better(self)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None) -> None:
        weights = real_tokens(y_true, self.pad_id)
        if sample_weight is not None:
            weights = weights * per_token(sample_weight)
        # Compare the label's logit with the highest, because XLA does not vectorise argmax on a CPU.
        labels = ops.expand_dims(ops.cast(y_true, "int32"), -1)
        right = ops.squeeze(logit_of(labels, y_pred) >= ops.max(y_pred, axis=-1, keepdims=True), -1)
        super().update_state(ops.cast(right, "float32"), sample_weight=weights)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pad_id": self.pad_id}
