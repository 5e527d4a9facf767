"""Batches that `fit` can seek in and share out between replicas."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

Batch = tuple[tuple[np.ndarray, ...], np.ndarray]


class BatchSource(ABC):
    """An endless, numbered series of batches of one shape. `len` of them make one pass over the data."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, number: int, part: int = 0, parts: int = 1) -> Batch:
        """One of `parts` equally shaped shares of batch `number`."""

    @abstractmethod
    def for_model(self, config: Any) -> "BatchSource":
        """The same batches, with the special ids of that model."""

    def feed(self, strategy: Any, numbers: range | None = None, start: int = 0) -> Any:
        """What Keras takes as `x`: the batches with these `numbers`, or all from `start` on."""

        def series() -> Iterator[int]:
            return itertools.count(start) if numbers is None else iter(numbers)

        if keras.backend.backend() == "tensorflow":
            return self._distributed_dataset(strategy, series)
        distribution = keras.distribution.distribution()
        devices = 1 if distribution is None else distribution.device_mesh.devices.size

        def join(number: int) -> Batch:  # the rows must divide evenly between the devices
            shares = [self.batch(number, part, devices) for part in range(devices)]
            return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *shares)

        return (join(number) for number in series())

    def _distributed_dataset(self, strategy: Any, series: Any) -> Any:
        import tensorflow as tf

        replicas = strategy.num_replicas_in_sync
        signature = tf.nest.map_structure(
            lambda array: tf.TensorSpec(array.shape, array.dtype), self.batch(0, 0, replicas)
        )
        # There is nothing to tune, and the end of `fit` would wait up to a minute for the tuner to wake.
        options = tf.data.Options()
        options.autotune.enabled = False

        def dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            local = replicas // context.num_input_pipelines
            mine = range(context.input_pipeline_id * local, (context.input_pipeline_id + 1) * local)
            batches = tf.data.Dataset.from_generator(
                lambda: (self.batch(number, part, replicas) for number in series() for part in mine),
                output_signature=signature,
            )
            return batches.prefetch(2 * local).with_options(options)

        if replicas == 1:
            return dataset(tf.distribute.InputContext())
        return strategy.distribute_datasets_from_function(dataset)
