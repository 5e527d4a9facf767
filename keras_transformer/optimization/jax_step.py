"""The train and test steps on JAX, as pure functions of the state that Keras's `fit` threads through."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_transformer.errors import UserError
from keras_transformer.layers.common import Tensor
from keras_transformer.optimization.updates import adjust_loss_scale, all_finite, loss_scale

Values = list[Tensor]
Logs = dict[str, Tensor]


class JaxSteps:
    """The twin of `TensorFlowSteps`. Devices need no care here: JAX shards one global batch."""

    def __init__(self, model: Any) -> None:
        if model.steps_per_execution != 1:
            raise UserError("steps_per_execution must be 1 on the JAX backend.")
        self.model = model
        self.pending = 0  # batches since the last update
        self.skipped: Tensor = 0  # updates left out because their gradient was not finite
        self._sums: Any = None
        jit = jax.jit if model.jit_compile else lambda function, **_: function
        self._compiled_train = jit(self._train, donate_argnums=(0, 2), static_argnums=3)
        self._compiled_test = jit(self._test)

    def train(self, state: tuple, iterator: Iterator) -> tuple[Logs, tuple]:
        data = next(iterator)
        self.pending = (self.pending + 1) % self.model._batches_per_update
        logs, state, self._sums, skipped = self._compiled_train(state, data, self._sums, self.pending == 0)
        self.skipped += skipped
        return logs, state

    def test(self, state: tuple, iterator: Iterator) -> tuple[Logs, tuple]:
        logs, metrics = self._compiled_test(state, next(iterator))
        return logs, (*state[:2], metrics)

    def _train(self, state: tuple, data: Any, earlier: Any, update: bool) -> tuple[Logs, tuple, Any, Tensor]:
        model = self.model
        weights, others, slots, metrics = state

        def objective(weights: Values) -> tuple[Tensor, tuple]:
            with self._scope(weights, others, slots, metrics) as scope:
                loss, tokens, seen = model._summed_loss(data, training=True)
                # The mean keeps float16 gradients at the size that loss scales are chosen for.
                size = jnp.maximum(tokens, 1.0)
                scaled = model.optimizer.scale_loss(loss / size)
                factor = size / loss_scale(model.optimizer)
                model._measure(loss, tokens, seen)
                logs = model.get_metrics_result()
            changed = _read(scope, model.non_trainable_variables), _read(scope, model.metrics_variables)
            return scaled, (factor, tokens, logs, changed)

        gradients, (factor, tokens, logs, (others, metrics)) = jax.grad(objective, has_aux=True)(weights)
        sums = [gradient * factor for gradient in gradients], tokens
        if earlier is not None:
            sums = jax.tree.map(jnp.add, earlier, sums)
        if not update:
            return logs, (weights, others, slots, metrics), sums, 0
        weights, slots, finite = self._update(weights, slots, *sums)
        return logs, (weights, others, slots, metrics), None, 1 - finite

    def _update(self, weights: Values, slots: Values, gradients: Values, tokens: Tensor) -> tuple:
        model, optimizer = self.model, self.model._inner_optimizer
        finite = all_finite(gradients)
        with self._scope(weights, [], slots, []) as scope:
            optimizer.apply([g / model._divisor(tokens) for g in gradients], model.trainable_variables)
            variables = [*model.trainable_variables, *model.optimizer.variables]
            for variable, before in zip(variables, [*weights, *slots], strict=True):
                if variable is not optimizer.iterations:  # the schedule and the data keep in step
                    variable.assign(jnp.where(finite, variable.value, before))
            adjust_loss_scale(model.optimizer, finite)
        return _read(scope, model.trainable_variables), _read(scope, model.optimizer.variables), finite

    def _test(self, state: tuple, data: Any) -> tuple[Logs, Values]:
        weights, others, metrics = state
        with self._scope(weights, others, [], metrics) as scope:
            self.model._measure(*self.model._summed_loss(data, training=False))
            logs = self.model.get_metrics_result()
        return logs, _read(scope, self.model.metrics_variables)

    def _scope(self, weights: Values, others: Values, slots: Values, metrics: Values) -> keras.StatelessScope:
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
