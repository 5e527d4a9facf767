"""Refusing a number that is no id. Left alone, it would silently pick some other row of a table."""

from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.errors import UserError
from keras_transformer.layers.common import Tensor

_RULE = "Each must be a whole number from 0 to {:,}."


def check_ids(name: str, ids: Any, size: int, padding: Collection[int | None] = ()) -> None:
    """For ids whose values are known. Those in `padding` may lie outside the vocabulary, as -1 does."""
    values = np.asarray(ids)
    if values.dtype.kind in "SUO":
        raise UserError(f"The {name} are not numbers. Turn text into ids with a tokenizer first.")
    allowed = np.isin(values, [one for one in padding if one is not None])
    wrong = values[~(allowed | ((values >= 0) & (values < size) & (values == np.floor(values))))]
    if wrong.size:
        raise UserError(
            f"The {name} hold {str(wrong[0]).removesuffix('.0')}, which is no id. {_RULE.format(size - 1)}"
        )


def unless_wrong(name: str, ids: Tensor, size: int, pad_id: int | None) -> Tensor:
    """Raises for a wrong id. Compiled code cannot raise, so this returns a factor: 1, or NaN at that id."""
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
                [f"The {name} hold a number that is no id. {_RULE.format(size - 1)}", first],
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
