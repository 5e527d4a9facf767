"""A repair to Keras's `fit` and `evaluate` on several replicas, for a user's model that takes our inputs."""

import functools
from typing import Any

import keras


@functools.cache
def allow_any_first_batch() -> None:
    """Let Keras build a model from one replica's share of the first batch.

    It wants only shapes and types, but takes the mean of all shares. That fails for strings, and for rows
    that do not divide evenly between the replicas.
    """
    original = getattr(keras.Model, "_maybe_symbolic_build", None)
    if original is None:  # Only the TensorFlow backend has it.
        return

    def from_one_share(self: keras.Model, iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None and self.distribute_strategy.num_replicas_in_sync > 1:
            for *_, batches in iterator:
                data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
                break
            iterator = None
        original(self, iterator=iterator, data_batch=data_batch)

    keras.Model._maybe_symbolic_build = from_one_share  # noqa: SLF001
