"""The train and test steps on TensorFlow, under any tf.distribute strategy."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from keras_transformer.layers.common import Tensor
from keras_transformer.optimization.updates import adjust_loss_scale, all_finite, loss_scale

Logs = dict[str, Tensor]


class Sums(NamedTuple):
    """What one replica has gathered since the last update."""

    gradients: list[Tensor]
    tokens: Tensor


class TensorFlowSteps:
    """Each replica sums its gradients by itself, under XLA; only the update synchronises.

    Under a strategy, whether to update or skip is decided in Python between two graphs, because it
    cannot all-reduce inside `tf.cond`.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.strategy = model.distribute_strategy
        self._alone = model._distribute_strategy is None  # a strategy synchronises even one replica
        self.pending = 0  # batches since the last update
        self.skipped = 0  # updates left out because their gradient was not finite
        self._sums: Sums | None = None
        self._graphs: dict[tuple[str, bool], Callable] = {}

    def train(self, iterator: Iterator) -> Logs:
        for data in self._take(iterator):
            self.pending = (self.pending + 1) % self.model._batches_per_update
            if self.pending:
                self._sums, _, logs = self._graph(self._accumulate)(data, self._sums)
                continue
            if self._alone:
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
        if self.model.run_eagerly:
            return method
        # XLA compiles anew for every shape, so unless asked it is kept for batches that have only one.
        xla = self.model._fixed_shape if self.model._xla == "auto" else bool(self.model._xla)
        key = method.__name__, xla
        if key not in self._graphs:
            self._graphs[key] = tf.function(
                method, jit_compile=compiled and xla, autograph=False, reduce_retracing=True
            )
        return self._graphs[key]

    def _run(self, function: Callable, *args: Any) -> Any:
        # The lambda hides a tf.function from `run`, which would wrap it and lose its XLA setting.
        return self.strategy.run(tf.autograph.experimental.do_not_convert(lambda *a: function(*a)), args)

    def _whole_step(self, data: Any, sums: Sums | None) -> tuple[Tensor, Logs]:
        """With no strategy the gradients need not pass through Python, which a small model would feel."""
        found, finite, logs = self._accumulate(data, sums)
        tf.cond(finite, lambda: self._update(found), lambda: self._skip(found))
        return finite, logs

    def _accumulate(self, data: Any, sums: Sums | None) -> tuple[Sums, Tensor, Logs]:
        sums, faults = self._run(self._graph(self._gradients, compiled=True), data, sums)
        return sums, self.strategy.reduce("SUM", faults, axis=None) == 0, self.model.get_metrics_result()

    def _gradients(self, data: Any, earlier: Sums | None) -> tuple[Sums, Tensor]:
        model = self.model
        with tf.GradientTape() as tape:
            loss, tokens, seen = model._summed_loss(data, training=True)
            # The mean keeps float16 gradients at the size that loss scales are chosen for.
            size = tf.maximum(tokens, 1.0)
            scaled = model.optimizer.scale_loss(loss / size)
        weights = [weight.value for weight in model.trainable_weights]
        gradients = tape.gradient(scaled, weights, unconnected_gradients="zero")
        factor = size / loss_scale(model.optimizer)
        sums = Sums([tf.convert_to_tensor(gradient) * factor for gradient in gradients], tokens)
        if earlier is not None:
            sums = tf.nest.map_structure(tf.add, earlier, sums)
        model._measure(loss, tokens, seen)
        return sums, tf.cast(~all_finite(sums.gradients), "float32")

    def _update(self, sums: Sums) -> None:
        self._run(self._graph(self._apply, compiled=True) if self._alone else self._apply, sums)

    def _apply(self, sums: Sums) -> None:
        context, optimizer = tf.distribute.get_replica_context(), self.model._inner_optimizer
        tokens = tf.identity(sums.tokens)  # a graph's argument is on no device, and a collective needs one
        divisor = self.model._divisor(context.all_reduce("SUM", tokens))
        gradients = [gradient / divisor for gradient in sums.gradients]
        if optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue:
            # Keras clips each replica's gradient and then sums them. Give one replica the whole.
            first = tf.cast(tf.equal(context.replica_id_in_sync_group, 0), "float32")
            gradients = [gradient * first for gradient in context.all_reduce("SUM", gradients)]
        optimizer.apply(gradients, self.model.trainable_weights)
        adjust_loss_scale(self.model.optimizer, finite=True)

    def _skip(self, sums: Sums) -> None:
        def move_on() -> None:
            self.model._inner_optimizer.iterations.assign_add(1)  # the schedule and the data keep in step
            adjust_loss_scale(self.model.optimizer, finite=False)

        self._run(move_on)

    def _test(self, data: Any) -> Logs:
        self._run(lambda data: self.model._measure(*self.model._summed_loss(data, False)), data)
        return self.model.get_metrics_result()
