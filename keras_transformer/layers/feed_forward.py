"""The position-wise feed-forward network (section 3.3)."""

from typing import Any

import keras

from keras_transformer.checks import check_size
from keras_transformer.layers.common import Shape, Tensor, position_wise, register
from keras_transformer.layers.dropout import Dropout


@register
class FeedForward(keras.layers.Layer):
    """Equation 2: max(0, x W₁ + b₁) W₂ + b₂. The output is as wide as the input.

    Args:
        d_ff: the inner width.
        activation: any Keras activation.
        dropout: rate on the inner activations. The paper has none.
        use_bias: whether b₁ and b₂ exist.
    """

    def __init__(
        self, d_ff: int, activation: Any = "relu", dropout: float = 0.0, use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_size("d_ff", d_ff)
        self.inner = keras.layers.Dense(
            d_ff, activation=activation, use_bias=use_bias, dtype=self.dtype_policy, name="inner"
        )
        self.dropout = Dropout(dropout, dtype=self.dtype_policy, name="dropout")
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.outer = keras.layers.Dense(
            input_shape[-1], use_bias=self.inner.use_bias, dtype=self.dtype_policy, name="outer"
        )
        self.inner.build((None, input_shape[-1]))
        self.outer.build((None, self.inner.units))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return position_wise(lambda x: self.outer(self.dropout(self.inner(x), training=training)), inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "d_ff": self.inner.units,
            "activation": keras.activations.serialize(self.inner.activation),
            "dropout": self.dropout.rate,
            "use_bias": self.inner.use_bias,
        }
