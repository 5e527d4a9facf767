"""The train and test steps on TensorFlow, under any tf.distribute strategy."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from keras_transformer.layers.common import Tensor
from keras_transformer.optimization import step
from keras_transformer.optimization.keras_compat import own_strategy
from keras_transformer.optimization.step import Logs, Objective, batches_per_update, inner_optimizer


class Sums(NamedTuple):
    """One replica's gradients and real tokens, each summed over the batches since the last update."""

    gradients: list[Tensor]
    tokens: Tensor


class TensorFlowSteps:
    """Each replica sums its gradients by itself, under XLA; only the update synchronises.

    An update whose gradient is not finite is skipped. Under a strategy, Python decides that between two
    graphs, because replicas cannot all-reduce inside `tf.cond`.
    """

    def __init__(self, objective: Objective, uses_xla: Callable[[], bool]) -> None:
        self.objective, self.model = objective, objective.model
        self.strategy = self.model.distribute_strategy
        self._uses_xla = uses_xla  # asked at each step, as the answer depends on the data of each `fit`
        self._no_strategy = own_strategy(self.model) is None  # a strategy synchronises even one replica
        self.pending = 0  # batches since the last update
        self.skipped = 0  # updates left out because their gradient was not finite
        self._sums: Sums | None = None
        self._graphs: dict[tuple[str, bool], Callable] = {}

    def train(self, iterator: Iterator) -> Logs:
        for data in self._take(iterator):
            self.pending = (self.pending + 1) % batches_per_update(self.model)
            if self.pending:
                self._sums, _, logs = self._graph(self._accumulate)(data, self._sums)
                continue
            if self._no_strategy:
                finite, logs = self._graph(self._whole_step)(data, self._sums)
            else:
                sums, finite, logs = self._graph(self._accumulate)(data, self._sums)
                self._graph(self._update if finite else self._skip)(sums)
            self.skipped += not finite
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
        xla = self._uses_xla()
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

    def _whole_step(self, data: Any, sums: Sums | None) -> tuple[Tensor, Logs]:
        """Gradients and update in one graph, which saves a small model's step a return to Python."""
        found, finite, logs = self._accumulate(data, sums)
        tf.cond(finite, lambda: self._update(found), lambda: self._skip(found))
        return finite, logs

    def _accumulate(self, data: Any, sums: Sums | None) -> tuple[Sums, Tensor, Logs]:
        """`sums` with this batch added, whether they are finite on all replicas, and the logs."""
        sums, faults = self._run(self._graph(self._gradients, compiled=True), data, sums)
        return sums, self.strategy.reduce("SUM", faults, axis=None) == 0, self.model.get_metrics_result()

    def _gradients(self, data: Any, earlier: Sums | None) -> tuple[Sums, Tensor]:
        with tf.GradientTape() as tape:
            batch = self.objective.forward(data, training=True)
            scaled, factor = self.objective.scaled_loss(batch)
        weights = [weight.value for weight in self.model.trainable_weights]
        gradients = tape.gradient(scaled, weights, unconnected_gradients="zero")
        sums = Sums([tf.convert_to_tensor(gradient) * factor for gradient in gradients], batch.count)
        if earlier is not None:
            sums = tf.nest.map_structure(tf.add, earlier, sums)
        self.objective.update_metrics(batch)
        return sums, tf.cast(~step.all_finite(sums.gradients), "float32")

    def _update(self, sums: Sums) -> None:
        self._run(self._graph(self._apply, compiled=True) if self._no_strategy else self._apply, sums)

    def _apply(self, sums: Sums) -> None:
        context, optimizer = tf.distribute.get_replica_context(), inner_optimizer(self.model)
        tokens = tf.identity(sums.tokens)  # a graph's argument is on no device, and a collective needs one
        divisor = self.objective.divisor(context.all_reduce("SUM", tokens))
        gradients = [gradient / divisor for gradient in sums.gradients]
        if optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue:
            # Keras clips each replica's gradient before it sums them, but the sum is what must be clipped.
            # So give the first replica the sum, and the others zeros.
            first = tf.cast(tf.equal(context.replica_id_in_sync_group, 0), "float32")
            gradients = [gradient * first for gradient in context.all_reduce("SUM", gradients)]
        optimizer.apply(gradients, self.model.trainable_weights)
        step.adjust_loss_scale(self.model.optimizer, finite=True)

    def _skip(self, sums: Sums) -> None:
        def move_on() -> None:
            # A skipped update still counts, because the rate and the position in the data follow this count.
            inner_optimizer(self.model).iterations.assign_add(1)
            step.adjust_loss_scale(self.model.optimizer, finite=False)

        self._run(move_on)

    def _test(self, data: Any) -> Logs:
        self._run(lambda data: self.objective.update_metrics(self.objective.forward(data, False)), data)
        return self.model.get_metrics_result()
