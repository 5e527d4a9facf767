"""Batches that `fit` can seek in and share out between replicas."""

import itertools
from abc import ABC, abstractmethod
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

    def feed(self, strategy: Any, start: int = 0) -> Any:
        """What Keras takes as `x`: all batches from number `start` on."""
        if keras.backend.backend() == "tensorflow":
            return self._distributed_dataset(strategy, start)
        distribution = keras.distribution.distribution()
        devices = 1 if distribution is None else distribution.device_mesh.devices.size

        def join(number: int) -> Batch:  # the rows must divide evenly between the devices
            shares = [self.batch(number, part, devices) for part in range(devices)]
            return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *shares)

        return (join(number) for number in itertools.count(start))

    def _distributed_dataset(self, strategy: Any, start: int) -> Any:
        import tensorflow as tf

        replicas = strategy.num_replicas_in_sync
        sample = self.batch(0, 0, replicas)
        arrays = tf.nest.flatten(sample)
        # Turn tf.data's autotuner off. It has nothing to tune, and `fit` would wait up to a minute at its
        # end for the tuner's thread to wake.
        options = tf.data.Options()
        options.autotune.enabled = False

        def dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            local = replicas // context.num_input_pipelines  # the replicas of this worker

            def share(index: int) -> list[np.ndarray]:
                number, part = divmod(int(index), local)
                return tf.nest.flatten(
                    self.batch(start + number, context.input_pipeline_id * local + part, replicas)
                )

            @tf.autograph.experimental.do_not_convert
            def as_tensors(index: tf.Tensor) -> Any:
                found = tf.numpy_function(share, [index], [array.dtype for array in arrays])
                shaped = map(tf.ensure_shape, found, (array.shape for array in arrays))
                return tf.nest.pack_sequence_as(sample, list(shaped))

            # Avoid `from_generator`: it makes malloc return freed memory to the system at once, in the whole
            # process, which slows every step.
            return tf.data.Dataset.range(2**62).map(as_tensors).prefetch(2 * local).with_options(options)

        if replicas == 1:
            return dataset(tf.distribute.InputContext())
        return strategy.distribute_datasets_from_function(dataset)
