"""The train and test steps on JAX, as pure functions of the state that Keras's `fit` threads through."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_transformer.errors import UserError
from keras_transformer.layers.common import Tensor
from keras_transformer.optimization import step
from keras_transformer.optimization.step import Logs, Objective, batches_per_update, inner_optimizer

Values = list[Tensor]


class JaxSteps:
    """What `TensorFlowSteps` does, on JAX. There are no replicas here: JAX shards one global batch.

    Keras's state is the values of the trainable `weights`, the `others`, the optimizer's `slots` (only in
    training) and the `metrics`.
    """

    def __init__(self, objective: Objective) -> None:
        model = objective.model
        if model.steps_per_execution != 1:
            raise UserError("steps_per_execution must be 1 on the JAX backend.")
        self.objective, self.model = objective, model
        self.pending = 0  # batches since the last update
        self.skipped: Tensor = 0  # updates left out because their gradient was not finite
        self._sums: Any = None  # the gradients and the real tokens, summed since the last update
        jit = jax.jit if model.jit_compile else lambda function, **_: function
        self._compiled_whole_step = jit(self._whole_step, donate_argnums=0)
        self._compiled_gradients = jit(self._gradients, donate_argnums=0)
        self._compiled_add = jit(lambda *sums: jax.tree.map(jnp.add, *sums), donate_argnums=0)
        self._compiled_update = jit(self._update, donate_argnums=0)
        self._compiled_test = jit(self._test)

    def train(self, state: tuple, iterator: Iterator) -> tuple[Logs, tuple]:
        data, skipped = next(iterator), 0
        if batches_per_update(self.model) == 1:
            logs, state, skipped = self._compiled_whole_step(state, data)
        else:  # the parts are compiled apart, so that the gradients compile only once for each shape
            self.pending = (self.pending + 1) % batches_per_update(self.model)
            logs, state, sums = self._compiled_gradients(state, data)
            self._sums = sums if self._sums is None else self._compiled_add(self._sums, sums)
            if not self.pending:
                state, skipped = self._compiled_update(state, self._sums)
                self._sums = None
        self.skipped += skipped
        return logs, state

    def test(self, state: tuple, iterator: Iterator) -> tuple[Logs, tuple]:
        logs, metrics = self._compiled_test(state, next(iterator))
        return logs, (*state[:2], metrics)

    def _whole_step(self, state: tuple, data: Any) -> tuple[Logs, tuple, Tensor]:
        logs, state, sums = self._gradients(state, data)
        return logs, *self._update(state, sums)

    def _gradients(self, state: tuple, data: Any) -> tuple[Logs, tuple, Any]:
        model = self.model
        weights, others, slots, metrics = state

        def scaled_loss(weights: Values) -> tuple[Tensor, tuple]:
            with self._scope(weights, others, slots, metrics) as scope:
                batch = self.objective.forward(data, training=True)
                scaled, factor = self.objective.scaled_loss(batch)
                self.objective.update_metrics(batch)
                logs = model.get_metrics_result()
            changed = _read(scope, model.non_trainable_variables), _read(scope, model.metrics_variables)
            return scaled, (factor, batch.count, logs, changed)

        gradients, (factor, tokens, logs, (others, metrics)) = jax.grad(scaled_loss, has_aux=True)(weights)
        sums = [gradient * factor for gradient in gradients], tokens
        return logs, (weights, others, slots, metrics), sums

    def _update(self, state: tuple, sums: Any) -> tuple[tuple, Tensor]:
        """The new state, and 1 if the update was skipped."""
        (weights, others, slots, metrics), (gradients, tokens) = state, sums
        model, finite = self.model, jnp.isfinite(step.checksum(gradients))
        with self._scope(weights, [], slots, []) as scope:
            self.objective.update_if(finite, inner_optimizer(model), gradients, tokens)
            step.adjust_loss_scale(model.optimizer, finite)
        weights, slots = _read(scope, model.trainable_variables), _read(scope, model.optimizer.variables)
        return (weights, others, slots, metrics), 1 - finite

    def _test(self, state: tuple, data: Any) -> tuple[Logs, Values]:
        weights, others, metrics = state
        with self._scope(weights, others, [], metrics) as scope:
            self.objective.update_metrics(self.objective.forward(data, training=False))
            logs = self.model.get_metrics_result()
        return logs, _read(scope, self.model.metrics_variables)

    def _scope(self, weights: Values, others: Values, slots: Values, metrics: Values) -> keras.StatelessScope:
        """A scope in which the variables hold these values. An empty list leaves its variables out."""
        model = self.model
        pairs = itertools.chain(
            zip(model.trainable_variables, weights, strict=True),
            zip(model.non_trainable_variables, others, strict=False),
            zip(model.optimizer.variables, slots, strict=False),
            zip(model.metrics_variables, metrics, strict=False),
        )
        return keras.StatelessScope(list(pairs), collect_losses=True)


def _read(scope: keras.StatelessScope, variables: list[keras.Variable]) -> Values:
    return [scope.get_current_value(variable) for variable in variables]
