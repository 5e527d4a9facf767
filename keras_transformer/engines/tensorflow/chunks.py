"""Running a batch as chunks of similar rows: less padding, and memory that does not grow with the batch."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from keras_transformer.engines.tensorflow.parts import counted, indices, order_of

Outputs = TypeVar("Outputs")


class Table(NamedTuple):
    """An output of which a row may have any number. Padded instead, one long row would widen all others."""

    rows: tf.Tensor  # [n]: the row that each entry belongs to
    values: tf.Tensor  # [n, width]

    def by_row(self) -> "Table":
        """Sorted by row. A row's own entries keep their order."""
        return take_rows(self, order_of(self.rows))


def take_rows(tensors: Outputs, rows: tf.Tensor) -> Outputs:
    return tf.nest.map_structure(lambda x: tf.gather(x, rows), tensors)


def in_chunks(
    run: Callable[[tf.Tensor], Outputs],
    defaults: Outputs,
    sizes: tf.Tensor,
    budget: int,
    *,
    wanted: tf.Tensor | None = None,
    groups: tf.Tensor | None = None,
    most_rows: int = 256,
) -> Outputs:
    """Replace rows of `defaults`, a tensor or a tuple of tensors and `Table`s, by `run(row_indices)`.

    Args:
        sizes: each row's. A chunk's rows times its largest size stay within `budget`, unless it is one row.
        wanted: which rows to run; by default, those of a size above 0.
        groups: rows with different values here never share a chunk.
    """
    groups = tf.zeros_like(sizes) if groups is None else groups
    rows = indices(sizes > 0 if wanted is None else wanted)
    keys = tf.cast(groups, "int64") * 2**32 + tf.cast(sizes, "int64")
    rows = tf.gather(rows, order_of(tf.gather(keys, rows)))

    def next_chunk(start: tf.Tensor, outputs: Outputs) -> tuple[tf.Tensor, Outputs]:
        ahead = rows[start : start + most_rows]
        group, size = tf.gather(groups, ahead), tf.gather(sizes, ahead)
        fits = tf.equal(group, group[0]) & (tf.range(1, tf.size(ahead) + 1) * size <= budget)
        chunk = ahead[: tf.maximum(1, counted(fits))]
        return start + tf.size(chunk), put_rows(outputs, run(chunk), chunk)

    shapes = tf.nest.map_structure(lambda x: tf.TensorShape([None, *x.shape[1:]]), defaults)
    state, shapes = (0, defaults), (tf.TensorShape([]), shapes)
    return tf.while_loop(lambda i, _: i < tf.size(rows), next_chunk, state, shapes, parallel_iterations=1)[1]


def put_rows(outputs: Any, found: Any, chunk: tf.Tensor) -> Any:
    """The `outputs` with what was `found` for the rows `chunk`."""
    if isinstance(outputs, Table):
        rows = tf.concat([outputs.rows, tf.gather(chunk, found.rows)], axis=0)
        return Table(rows, tf.concat([outputs.values, found.values], axis=0))
    if isinstance(outputs, tuple):
        parts = (put_rows(*pair, chunk) for pair in zip(outputs, found, strict=True))
        return getattr(outputs, "_make", tuple)(parts)
    return tf.tensor_scatter_nd_update(outputs, chunk[:, None], found)
