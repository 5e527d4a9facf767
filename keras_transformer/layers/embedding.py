"""The embedding, and the output layer that shares its matrix (section 3.4)."""

from typing import Any

import keras
from keras import ops

from keras_transformer.checks import check_size
from keras_transformer.layers.common import Shape, Tensor, register
from keras_transformer.layers.ids import unless_wrong


@register
class TokenEmbedding(keras.layers.Layer):
    """Ids `[B, T]` to vectors `[B, T, D]`; with `reverse=True`, vectors to logits `[B, T, V]`.

    Args:
        vocab_size: V.
        d_model: D.
        pad_id: the id that the Keras mask hides from later layers; None makes no mask.
        scale: whether to multiply the vectors by sqrt(d_model).
    """

    def __init__(
        self, vocab_size: int, d_model: int, pad_id: int | None = 0, scale: bool = True, **kwargs: Any
    ) -> None:
        # No autocast: ids that Keras hands over as float32 would not survive bfloat16.
        super().__init__(**{**kwargs, "autocast": False})
        check_size("vocab_size", vocab_size)
        check_size("d_model", d_model)
        self.vocab_size = vocab_size
        self.d_model = d_model
        self.pad_id = pad_id
        self.scale = scale

    def build(self, input_shape: Shape | None = None) -> None:
        self.table = self.add_weight(
            shape=(self.vocab_size, self.d_model),
            initializer=keras.initializers.RandomNormal(stddev=self.d_model**-0.5),
            autocast=False,
            name="table",
        )

    def call(self, inputs: Tensor, reverse: bool = False) -> Tensor:
        if reverse:
            table = ops.cast(self.table, self.compute_dtype)
            return ops.matmul(ops.cast(inputs, self.compute_dtype), ops.transpose(table))
        vectors = self._rows(inputs)
        return ops.cast(vectors * self.d_model**0.5 if self.scale else vectors, self.compute_dtype)

    def _rows(self, ids: Tensor) -> Tensor:
        checked = ops.cast(unless_wrong("inputs", ids, self.vocab_size, self.pad_id), self.table.dtype)
        rows = ops.clip(ops.cast(ids, "int32"), -self.vocab_size, self.vocab_size - 1)
        return ops.take(self.table, rows, axis=0) * ops.expand_dims(checked, -1)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> Tensor | None:
        if len(inputs.shape) > 2 or self.pad_id is None:
            return previous_mask
        return ops.not_equal(inputs, self.pad_id)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.d_model)

    def compute_output_spec(self, inputs: Tensor, reverse: bool = False) -> keras.KerasTensor:
        shape = (*inputs.shape[:-1], self.vocab_size) if reverse else (*inputs.shape, self.d_model)
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        names = ("vocab_size", "d_model", "pad_id", "scale")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
