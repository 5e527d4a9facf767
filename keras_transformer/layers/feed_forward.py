"""The position-wise feed-forward network (section 3.3)."""

from typing import Any

import keras

from keras_transformer.checks import check_flag, check_size
from keras_transformer.hyperparameters import GELU_TANH, inner_width
from keras_transformer.layers.base import DenseOptions, LayerWithProjections
from keras_transformer.layers.common import Shape, Tensor, position_wise, register, takes_options_of
from keras_transformer.layers.dropout import Dropout


@register
class FeedForward(LayerWithProjections):
    """Equation 2: FFN(x) = max(0, x W₁ + b₁) W₂ + b₂. The output is as wide as the input."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        def ffn(x: Tensor) -> Tensor:
            hidden = self.inner(x)  # max(0, x W₁ + b₁)
            if self.gated:
                hidden = hidden * self.gate(x)
            return self.outer(self.dropout(hidden, training=training))  # hidden W₂ + b₂

        return position_wise(ffn, inputs)

    @takes_options_of(DenseOptions)
    def __init__(
        self,
        d_ff: int,
        activation: Any = "relu",
        dropout: float = 0.0,
        use_bias: bool = True,
        *,
        gated: bool = False,
        **kwargs: Any,
    ) -> None:
        """The initialisers, regularisers and constraints apply to each projection, as in Keras's `Dense`.

        Args:
            d_ff: the inner width.
            activation: any Keras activation, or "gelu_tanh".
            dropout: rate on the inner activations. The paper has none.
            use_bias: whether b₁ and b₂ exist.
            gated: whether to multiply the activations by a second projection of x (Shazeer 2020).
        """
        super().__init__(**kwargs)
        check_size("d_ff", d_ff)
        check_flag("gated", gated)
        self.use_bias = use_bias
        self.gated = gated
        self.inner = self._dense("inner", d_ff, activation=keras_activation(activation), use_bias=use_bias)
        self.dropout = Dropout(dropout, dtype=self.dtype_policy, name="dropout")

    def build(self, input_shape: Shape) -> None:
        d_model = input_shape[-1]
        width = inner_width(self.inner.units, getattr(self.inner.activation, "__name__", ""))
        self.outer = self._dense("outer", d_model, use_bias=self.use_bias)
        self.inner.build((None, d_model))
        self.outer.build((None, width))
        if self.gated:
            self.gate = self._dense("gate", width, use_bias=self.use_bias)
            self.gate.build((None, d_model))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "d_ff": self.inner.units,
            "activation": keras.activations.serialize(self.inner.activation),
            "dropout": self.dropout.rate,
            "use_bias": self.use_bias,
            "gated": self.gated,
        }


@register
def gelu_tanh(x: Tensor) -> Tensor:
    return keras.activations.gelu(x, approximate=True)


def keras_activation(activation: Any) -> Any:
    """The activation in a form that Keras takes. It has no name for "gelu_tanh"."""
    return gelu_tanh if activation == GELU_TANH else activation
