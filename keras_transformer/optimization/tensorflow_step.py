"""The train and test steps on TensorFlow, with or without a tf.distribute strategy."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_transformer.layers.common import Tensor
from keras_transformer.optimization import keras_compat
from keras_transformer.optimization.step import Logs, Objective, batches_per_update, inner_optimizer

Sums = list[Tensor]  # the gradients and then the real tokens, each summed over the batches of one update

_NOT_FOR_XLA = re.compile("PyFunc|Print|String|Summary")  # ops that a user's schedule or optimizer may hold


class TensorFlowSteps:
    """A step is one graph: each replica's gradients, one all-reduce, and the same update on each replica.

    XLA compiles the first and the last part. It cannot compile the all-reduce between them.
    """

    def __init__(self, objective: Objective, jit_compile: bool | str, one_shape: Callable[[], bool]) -> None:
        self.objective, self.model = objective, objective.model
        self.strategy = self.model.distribute_strategy
        self._jit_compile = jit_compile
        self._one_shape = one_shape  # asked at each step, as the answer depends on the data of each `fit`
        self._replicated = self.strategy.num_replicas_in_sync > 1
        self.pending = 0  # batches since the last update
        self.skipped = tf.zeros((), "int64")  # updates left out because their gradient was not finite
        self._sums: Sums | None = None
        self._graphs: dict[tuple, Callable] = {}

    def train(self, iterator: Iterator) -> Logs:
        for data in self._take(iterator):
            self.pending = (self.pending + 1) % batches_per_update(self.model)
            if self.pending:
                self._sums, logs = self._graph(self._accumulate)(data, self._sums)
            else:
                self.skipped, logs = self._graph(self._whole_step)(data, self._sums, self.skipped)
                self._sums = None
        return logs

    def test(self, iterator: Iterator) -> Logs:
        for data in self._take(iterator):
            logs = self._graph(self._test)(data)
        return logs

    def _take(self, iterator: Iterator) -> list:
        batches = list(itertools.islice(iterator, self.model.steps_per_execution))
        if not batches:
            raise StopIteration
        return batches

    def _graph(self, method: Callable, compiled: bool = False) -> Callable:
        """`method` as a cached tf.function. `compiled` marks those that XLA can compile."""
        if self.model.run_eagerly:
            return method
        # XLA compiles anew for every shape, so "auto" gives it the batches only if all have the same one.
        xla = self._one_shape() if self._jit_compile == "auto" else bool(self._jit_compile)
        key = method.__name__, xla
        if key not in self._graphs:
            self._graphs[key] = tf.function(
                method, jit_compile=compiled and xla, autograph=False, reduce_retracing=True
            )
        return self._graphs[key]

    def _run(self, function: Callable, *args: Any) -> Any:
        """Call `function` on every replica."""
        # The lambda hides a tf.function from `run`, which would wrap it and lose its XLA setting.
        return self.strategy.run(tf.autograph.experimental.do_not_convert(lambda *a: function(*a)), args)

    def _whole_step(self, data: Any, earlier: Sums | None, skipped: Tensor) -> tuple[Tensor, Logs]:
        sums, logs = self._accumulate(data, earlier)
        extended, on_every_device = self.strategy.extended, inner_optimizer(self.model).iterations.value
        if self._replicated:
            sums = [extended.reduce_to("SUM", sums[0], on_every_device)]

        @tf.autograph.experimental.do_not_convert
        def update(copy: tf.Variable, sums: Sums) -> Tensor:
            return self._update_graph(copy.device, sums)(sums)

        finite, *_ = extended.update(on_every_device, update, (sums,), group=False)
        return skipped + tf.cast(~finite, "int64"), logs

    def _accumulate(self, data: Any, earlier: Sums | None) -> tuple[Sums, Logs]:
        sums = self._run(self._graph(self._gradients, compiled=True), data, earlier)
        return sums, self.model.get_metrics_result()

    def _gradients(self, data: Any, earlier: Sums | None) -> Sums:
        with tf.GradientTape() as tape:
            batch = self.objective.forward(data, training=True)
            scaled, factor = self.objective.scaled_loss(batch)
        weights = [weight.value for weight in self.model.trainable_weights]
        gradients = tape.gradient(scaled, weights, unconnected_gradients="zero")
        sums = [*(tf.convert_to_tensor(gradient) * factor for gradient in gradients), batch.count]
        if self._replicated:  # as one vector, for one all-reduce
            sums = [tf.concat([tf.reshape(tf.cast(one, sums[0].dtype), [-1]) for one in sums], 0)]
        self.objective.update_metrics(batch)
        return sums if earlier is None else list(map(tf.add, earlier, sums))

    def _update_graph(self, device: str, sums: Sums) -> Callable:
        """The update of that device's variables. Its shapes never vary, so "auto" compiles it if XLA can."""
        if self.model.run_eagerly:
            return self._update
        key = "update", device
        if key not in self._graphs:
            traced = tf.function(self._update, autograph=False).get_concrete_function(sums)
            graph = traced.graph.as_graph_def()
            nodes = itertools.chain(graph.node, *(function.node_def for function in graph.library.function))
            xla = bool(self._jit_compile) and not any(_NOT_FOR_XLA.search(node.op) for node in nodes)
            self._graphs[key] = tf.function(lambda sums: traced(sums), jit_compile=xla, autograph=False)
        return self._graphs[key]

    def _update(self, sums: Sums) -> Tensor:
        if self._replicated:
            shapes = [*(weight.value.shape for weight in self.model.trainable_weights), tf.TensorShape([])]
            sums = list(map(tf.reshape, tf.split(sums[0], [one.num_elements() for one in shapes]), shapes))
        optimizer = keras_compat.for_one_device(inner_optimizer(self.model))
        return self.objective.update(optimizer, sums[:-1], sums[-1])

    def _test(self, data: Any) -> Logs:
        self._run(lambda data: self.objective.update_metrics(self.objective.forward(data, False)), data)
        return self.model.get_metrics_result()
