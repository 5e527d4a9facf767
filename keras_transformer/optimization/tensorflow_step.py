"""The train and test steps on TensorFlow, with or without a tf.distribute strategy."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_transformer.layers.common import Tensor
from keras_transformer.optimization import keras_compat, step
from keras_transformer.optimization.step import Logs, Objective, batches_per_update, inner_optimizer

Sums = list[Tensor]  # the gradients, the real tokens and the gradients' checksum, over one update's batches

_NOT_FOR_XLA = re.compile("PyFunc|Print|String|Summary")  # ops that a user's schedule or optimizer may hold


class TensorFlowSteps:
    """A step is one graph: each replica's gradients, one all-reduce, and the same update on each replica.

    XLA compiles the first and the last part. It cannot compile the all-reduce between them.
    """

    def __init__(self, objective: Objective, jit_compile: bool | str, few_shapes: Callable[[], bool]) -> None:
        self.objective, self.model = objective, objective.model
        self.strategy = self.model.distribute_strategy
        self._jit_compile = jit_compile
        self._few_shapes = few_shapes  # it is a function because the answer depends on each `fit`'s data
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

    def _uses_xla(self) -> bool:
        # XLA compiles anew for every shape, so "auto" gives it the batches only if they have few.
        return self._few_shapes() if self._jit_compile == "auto" else bool(self._jit_compile)

    def _graph(self, method: Callable, compiled: bool = False) -> Callable:
        """`method` as a cached tf.function. `compiled` marks those that XLA can compile."""
        if self.model.run_eagerly:
            return method
        # Training traces a few shapes one by one, since it takes the loss in chunks only at a known size.
        xla, any_shape = self._uses_xla(), method == self._test or not self._few_shapes()
        key = method.__name__, xla, any_shape
        if key not in self._graphs:
            self._graphs[key] = tf.function(
                method, jit_compile=compiled and xla, autograph=False, reduce_retracing=any_shape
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
        update = tf.autograph.experimental.do_not_convert(lambda copy, sums: self._update(copy.device, sums))
        finite, *_ = extended.update(on_every_device, update, (sums,), group=False)
        return skipped + tf.cast(~finite, "int64"), logs

    def _accumulate(self, data: Any, earlier: Sums | None) -> tuple[Sums, Logs]:
        objective, compiles = self.objective, self._uses_xla() and not self.model.run_eagerly
        objective.in_parts = compiles and objective.is_faster_in_parts()
        sums = self._run(self._graph(self._gradients, compiled=not objective.in_parts), data)
        if earlier is not None:  # this is a function of its own, so that the gradients compile only once
            sums = self._run(self._graph(self._add, compiled=True), earlier, sums)
        return sums, self.model.get_metrics_result()

    def _gradients(self, data: Any) -> Sums:
        with tf.GradientTape() as tape:
            batch = self.objective.forward(data, training=True)
            scaled, factor = self.objective.scaled_loss(batch)
        weights = [weight.value for weight in self.model.trainable_weights]
        gradients = tape.gradient(scaled, weights, unconnected_gradients="zero")
        gradients = [tf.convert_to_tensor(gradient) * factor for gradient in gradients]
        sums = [*gradients, batch.count, step.checksum(gradients)]
        if self._replicated:  # one vector needs only one all-reduce
            sums = [tf.concat([tf.reshape(tf.cast(one, sums[0].dtype), [-1]) for one in sums], 0)]
        self.objective.update_metrics(batch)
        return sums

    def _add(self, earlier: Sums, sums: Sums) -> Sums:
        return list(map(tf.add, earlier, sums))

    def _update(self, device: str, sums: Sums) -> Tensor:
        """Update that device's variables, unless the gradient is not finite. Returns whether it was."""
        finite = tf.math.is_finite(tf.reshape(sums[-1], [-1])[-1])
        if _is_host(device):  # on a CPU, a branch is cheaper than undoing an update
            apply = self._update_graph(self._apply, device, sums)
            tf.cond(finite, lambda: apply(sums), self._skip)
        else:
            self._update_graph(self._apply_if_finite, device, sums)(sums)
        step.adjust_loss_scale(self.model.optimizer, finite)
        return finite

    def _update_graph(self, method: Callable, device: str, sums: Sums) -> Callable:
        if self.model.run_eagerly:
            return method
        # An update's shapes never vary, so it can be compiled even if the batches cannot. Only on a lone CPU
        # does that take longer than it saves.
        is_lone_cpu = keras_compat.own_strategy(self.model) is None and _is_host(device)
        xla = self._uses_xla() or (self._jit_compile == "auto" and not is_lone_cpu)
        # On a CPU, XLA would widen Muon's products to float32 again.
        xla = xla and not getattr(inner_optimizer(self.model), "in_bfloat16", False)
        key = method.__name__, device, xla
        if key not in self._graphs:
            traced = tf.function(method, autograph=False).get_concrete_function(sums)
            graph = traced.graph.as_graph_def()
            nodes = itertools.chain(graph.node, *(function.node_def for function in graph.library.function))
            xla = xla and not any(_NOT_FOR_XLA.search(node.op) for node in nodes)
            self._graphs[key] = tf.function(lambda sums: traced(sums), jit_compile=xla, autograph=False)
        return self._graphs[key]

    def _apply(self, sums: Sums) -> None:
        *gradients, count, _ = self._unpacked(sums)
        self.objective.update(keras_compat.for_one_device(inner_optimizer(self.model)), gradients, count)

    def _skip(self) -> None:
        inner_optimizer(self.model).iterations.assign_add(1)  # a skipped step counts, as in `update_if`

    def _apply_if_finite(self, sums: Sums) -> None:
        *gradients, count, checksum = self._unpacked(sums)
        optimizer = keras_compat.for_one_device(inner_optimizer(self.model))
        self.objective.update_if(tf.math.is_finite(checksum), optimizer, gradients, count)

    def _unpacked(self, sums: Sums) -> Sums:
        if not self._replicated:
            return sums
        shapes = [*(tuple(weight.shape) for weight in self.model.trainable_weights), (), ()]
        return list(map(tf.reshape, tf.split(sums[0], list(map(math.prod, shapes))), shapes))

    def _test(self, data: Any) -> Logs:
        self._run(lambda data: self.objective.update_metrics(self.objective.forward(data, False)), data)
        return self.model.get_metrics_result()


def _is_host(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type == "CPU"
