"""Sums over tf.distribute replicas, written so that they also run where there are none."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import keras

from keras_transformer.layers.common import Tensor

_thread = threading.local()  # each replica is traced in a thread of its own


def count() -> int:
    if keras.backend.backend() != "tensorflow":
        return 1  # JAX sees one global batch, however it is sharded
    import tensorflow as tf

    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def total(value: Tensor) -> Tensor:
    """The sum of `value` over all replicas."""
    if count() == 1:
        return value
    if getattr(_thread, "isolated", False):
        return value * count()
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return value if context is None else context.all_reduce("SUM", value)


@contextmanager
def isolated() -> Iterator[None]:
    """Make `total` take all replicas to be like this one, as Keras's losses do. XLA cannot all-reduce."""
    _thread.isolated = True
    try:
        yield
    finally:
        _thread.isolated = False
