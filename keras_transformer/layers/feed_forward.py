"""The position-wise feed-forward network (section 3.3)."""

from typing import Any

import keras

from keras_transformer.checks import check_flag, check_size
from keras_transformer.hyperparameters import GELU_TANH, inner_width
from keras_transformer.layers.common import Shape, Tensor, position_wise, register
from keras_transformer.layers.dense import DenseOptions, LayerWithProjections
from keras_transformer.layers.dropout import Dropout


@register
def gelu_tanh(x: Tensor) -> Tensor:
    return keras.activations.gelu(x, approximate=True)


def for_keras(activation: Any) -> Any:
    """An activation as a Keras layer takes it."""
    return gelu_tanh if activation == GELU_TANH else activation


@register
class FeedForward(LayerWithProjections):
    """Equation 2: max(0, x W₁ + b₁) W₂ + b₂. The output is as wide as the input.

    Args:
        d_ff: the inner width.
        activation: any Keras activation, or "gelu_tanh".
        dropout: rate on the inner activations. The paper has none.
        use_bias: whether b₁ and b₂ exist.
        gated: whether to multiply the activations by a second projection of x (Shazeer 2020).

    The initialisers, regularisers and constraints apply to each projection, as in Keras's `Dense`.
    """

    def __init__(
        self,
        d_ff: int,
        activation: Any = "relu",
        dropout: float = 0.0,
        use_bias: bool = True,
        *,
        gated: bool = False,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_size("d_ff", d_ff)
        check_flag("gated", gated)
        self._dense_options, self.use_bias, self.gated = DenseOptions.among(locals()), use_bias, gated
        self.inner = self._dense("inner", d_ff, for_keras(activation))
        self.dropout = Dropout(dropout, dtype=self.dtype_policy, name="dropout")
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        d_model = input_shape[-1]
        width = inner_width(self.inner.units, getattr(self.inner.activation, "__name__", ""))
        self.outer = self._dense("outer", d_model)
        self.inner.build((None, d_model))
        self.outer.build((None, width))
        if self.gated:
            self.gate = self._dense("gate", width)
            self.gate.build((None, d_model))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        def network(x: Tensor) -> Tensor:
            hidden = self.inner(x) * self.gate(x) if self.gated else self.inner(x)
            return self.outer(self.dropout(hidden, training=training))

        return position_wise(network, inputs)

    def _dense(self, name: str, units: Any, activation: Any = None) -> keras.layers.Dense:
        return self._dense_options.dense(
            units, activation=activation, use_bias=self.use_bias, dtype=self.dtype_policy, name=name
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "d_ff": self.inner.units,
            "activation": keras.activations.serialize(self.inner.activation),
            "dropout": self.dropout.rate,
            "use_bias": self.use_bias,
            **({"gated": True} if self.gated else {}),
            **self._dense_options.get_config(),
        }
