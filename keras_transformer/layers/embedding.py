"""The embedding, the output layer that shares its matrix (section 3.4), and checks of ids."""

from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.checks import check_size
from keras_transformer.errors import UserError
from keras_transformer.layers.common import Shape, Tensor, register

_ID_RULE = "Each must be a whole number from 0 to {:,}."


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
        # Keras may hand ids over as float32, and casting those to bfloat16 would round them.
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
        checked = ops.cast(nan_if_no_id("inputs", ids, self.vocab_size, self.pad_id), self.table.dtype)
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


def check_ids(name: str, ids: Any, size: int, padding: Collection[int | None] = ()) -> None:
    """Refuse a number that is no id, which would silently pick some other row of a table.

    The values must be known. Those in `padding` may lie outside the vocabulary, as -1 does.
    """
    values = np.asarray(ids)
    if values.dtype.kind in "SUO":
        raise UserError(f"The {name} are not numbers. Turn text into ids with a tokenizer first.")
    allowed = np.isin(values, [one for one in padding if one is not None])
    wrong = values[~(allowed | ((values >= 0) & (values < size) & (values == np.floor(values))))]
    if wrong.size:
        raise UserError(
            f"The {name} hold {str(wrong[0]).removesuffix('.0')}, which is no id. {_ID_RULE.format(size - 1)}"
        )


def nan_if_no_id(name: str, ids: Tensor, size: int, pad_id: int | None) -> Tensor:
    """`check_ids` for a tensor. Compiled code cannot raise, so it gets a factor: 1, or NaN at a bad id."""
    if _is_known(ids):
        check_ids(name, ops.convert_to_numpy(ids), size, [pad_id])
        return ops.ones(ops.shape(ids), "float32")
    whole = ops.cast(ids, "int32")
    right = (whole >= 0) & (whole < size) & ops.equal(ops.cast(whole, ids.dtype), ids)
    right = right if pad_id is None else right | ops.equal(whole, pad_id)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if not tf.__internal__.get_enclosing_xla_context():
            first = tf.boolean_mask(ids, ~right)[:1]
            tf.Assert(
                tf.reduce_all(right),
                [f"The {name} hold a number that is no id. {_ID_RULE.format(size - 1)}", first],
            )
    return ops.where(right, 1.0, np.nan)


def _is_known(x: Tensor) -> bool:
    """Whether `x` has values, or only stands for them while a function is traced."""
    if keras.backend.backend() == "jax":
        import jax

        return not isinstance(x, jax.core.Tracer)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return bool(tf.executing_eagerly())
    return not getattr(x, "is_meta", False)
