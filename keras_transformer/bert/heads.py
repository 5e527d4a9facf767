"""The masked-word head. The pooler and the other heads are single dense layers."""

from typing import Any

import keras
from keras import ops

from keras_transformer.bert.config import BertConfig
from keras_transformer.layers.common import Tensor, position_wise
from keras_transformer.layers.normalization import LayerNormalization


class WordHead(keras.layers.Layer):
    """Prepares `[B, P, D]` for the product with the embedding matrix, and holds the bias of the logits."""

    def __init__(self, config: BertConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        width, dtype = config.d_model, self.dtype_policy
        self.dense = dense(width, width, activation=config.activation, dtype=dtype, name="dense")
        self.norm = LayerNormalization(config.norm_epsilon, dtype=dtype, name="norm")
        self.norm.build((None, width))
        self.bias = self.add_weight(
            shape=(config.vocab_size,), initializer="zeros", autocast=False, name="bias"
        )
        self.built = True

    def call(self, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        if positions is not None:
            # A product, not a gather: its gradient is dense, and it is small beside the logits it saves.
            chosen = ops.one_hot(ops.cast(positions, "int32"), ops.shape(inputs)[1], dtype=inputs.dtype)
            inputs = ops.matmul(chosen, inputs)
        return self.norm(position_wise(self.dense, inputs))


def dense(inputs: int, outputs: int, **options: Any) -> keras.layers.Dense:
    layer = keras.layers.Dense(outputs, **options)
    layer.build((None, inputs))
    return layer
