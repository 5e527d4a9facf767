"""Running a batch as chunks of similar rows: less padding, and memory that does not grow with the batch."""

from collections.abc import Callable

import tensorflow as tf

Tensors = dict[str, tf.Tensor]


def in_chunks(
    run: Callable[[tf.Tensor], Tensors],
    defaults: Tensors,
    wanted: tf.Tensor,
    groups: tf.Tensor,
    sizes: tf.Tensor,
    budget: int,
    most_rows: int = 256,
) -> Tensors:
    """Replace the `wanted` rows of `defaults` by `run(row_indices)`.

    A chunk's rows are of one group, and their number times the largest size is within `budget`, unless the
    chunk is a single row.
    """
    rows = tf.cast(tf.where(wanted)[:, 0], "int32")
    for key in (sizes, groups):
        rows = tf.gather(rows, tf.argsort(tf.gather(key, rows), stable=True))

    def next_chunk(start: tf.Tensor, outputs: Tensors) -> tuple[tf.Tensor, Tensors]:
        ahead = rows[start : start + most_rows]
        group, size = tf.gather(groups, ahead), tf.gather(sizes, ahead)
        fits = tf.equal(group, group[0]) & (tf.range(1, tf.size(ahead) + 1) * size <= budget)
        chunk = ahead[: tf.maximum(1, tf.reduce_sum(tf.cast(fits, "int32")))]
        found = run(chunk)
        outputs = {
            name: tf.tensor_scatter_nd_update(outputs[name], chunk[:, None], found[name]) for name in outputs
        }
        return start + tf.size(chunk), outputs

    return tf.while_loop(
        lambda start, _: start < tf.size(rows), next_chunk, (0, defaults), parallel_iterations=1
    )[1]
