"""Layer normalisation (section 3.1; Ba, Kiros and Hinton 2016)."""

from typing import Any

import keras
from keras import ops

from keras_transformer.layers.common import Shape, Tensor, register


@register
class LayerNormalization(keras.layers.Layer):
    """gamma * (x - mean) / sqrt(variance + epsilon) + beta, over the last axis and in at least float32.

    With `rms`, there is no mean and no beta, as in T5 (Zhang and Sennrich 2019).
    """

    def __init__(self, epsilon: float = 1e-6, rms: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.rms = rms
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        shape = (input_shape[-1],)
        self.gamma = self.add_weight(shape=shape, initializer="ones", autocast=False, name="gamma")
        if not self.rms:
            self.beta = self.add_weight(shape=shape, initializer="zeros", autocast=False, name="beta")

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
        if not self.rms:
            x = x - ops.mean(x, axis=-1, keepdims=True)
        variance = ops.mean(ops.square(x), axis=-1, keepdims=True)
        x = x * ops.rsqrt(variance + self.epsilon) * self.gamma
        return ops.cast(x if self.rms else x + self.beta, inputs.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "epsilon": self.epsilon, "rms": self.rms}
