"""`compile`, `fit` and `evaluate` for models that predict tokens.

The update is always the gradient of the loss *summed* over real tokens, divided by their number over all
replicas and accumulated batches. This file holds what both backends share; `tensorflow_step` and `jax_step`
differentiate it.
"""

import contextlib
import zlib
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.checks import check_amount
from keras_transformer.errors import UserError
from keras_transformer.layers.common import Tensor
from keras_transformer.layers.dropout import Dropout
from keras_transformer.optimization import replicas
from keras_transformer.optimization.batch_source import BatchSource
from keras_transformer.optimization.losses import real_tokens, symmetric_kl


class SequenceModel(keras.Model):
    """A model from `(source_ids, decoder_input_ids)` to logits, whose `fit` is exact on any hardware."""

    config: Any
    seed: int

    def compile(
        self,
        optimizer: Any,
        loss: Any,
        *,
        jit_compile: bool | str = "auto",
        r_drop: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_amount("r_drop", r_drop, zero=True)
        on_tensorflow = keras.backend.backend() == "tensorflow"
        with self._scope():
            # Keras would turn XLA off under a strategy. Our step compiles each replica's part by itself.
            super().compile(optimizer, loss, jit_compile=False if on_tensorflow else jit_compile, **kwargs)
        self._xla = jit_compile
        self._r_drop = r_drop
        self._steps: Any = None
        self._fixed_shape = False
        # Keras's accumulation fails on replicas and weighs batches equally, not by tokens: take it over.
        inner = self._inner_optimizer
        if inner.gradient_accumulation_steps:
            inner.batches_per_update = inner.gradient_accumulation_steps
            inner.gradient_accumulation_steps = None

    @property
    def _inner_optimizer(self) -> keras.optimizers.Optimizer:
        return getattr(self.optimizer, "inner_optimizer", self.optimizer)

    @property
    def _batches_per_update(self) -> int:
        return getattr(self._inner_optimizer, "batches_per_update", 1)

    @property
    def _strategy(self) -> Any:
        return getattr(self, "distribute_strategy", None)

    def _scope(self) -> contextlib.AbstractContextManager:
        strategy = getattr(self, "_distribute_strategy", None)
        return contextlib.nullcontext() if strategy is None else strategy.scope()

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        ours = {"jit_compile": self._xla, "r_drop": self._r_drop, "optimizer_built": self.optimizer.built}
        return {**super().get_compile_config(), **ours, "batches_per_update": self._batches_per_update}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments = keras.saving.deserialize_keras_object(config)
        batches_per_update, built = arguments.pop("batches_per_update"), arguments.pop("optimizer_built")
        self.compile(**arguments)
        self._inner_optimizer.batches_per_update = batches_per_update
        if built:
            self._maybe_symbolic_build()

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`, which also takes `corpus.batches(...)` as `x` and as `validation_data`.

        Dropout and those batches go on from the optimizer's step, so two calls equal one longer call.
        """
        if not self.compiled:
            raise UserError("Call compile() before fit().")
        steps = self._backend_steps()
        done = int(self._inner_optimizer.iterations.numpy()) * self._batches_per_update + steps.pending
        dropouts = [layer for layer in self._flatten_layers() if isinstance(layer, Dropout)]
        for index, layer in enumerate(dropouts):
            layer.seek(zlib.crc32(f"{self.seed} {index}".encode()) >> 1, done)

        self._fixed_shape = isinstance(x, BatchSource)
        if isinstance(x, BatchSource):
            kwargs = {**kwargs, "steps_per_epoch": kwargs.get("steps_per_epoch") or len(x), "shuffle": False}
            x = x.for_model(self.config).feed(self._strategy, start=done)
        self._validation = kwargs.get("validation_data")
        if isinstance(self._validation, BatchSource):
            # Keras only needs something to unpack here: it hands the work to `evaluate`.
            kwargs["validation_data"] = self._sample_batch()
        try:
            return super().fit(x, *args, **kwargs)
        finally:
            self._validation = None

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's `evaluate`, with the loss averaged over all real tokens. It also takes `corpus.batches`."""
        if kwargs.get("_use_cached_eval_dataset") and isinstance(self._validation, BatchSource):
            x = self._validation
            kwargs = {name: kwargs[name] for name in ("steps", "callbacks", "return_dict")}
        if isinstance(x, BatchSource):
            kwargs["steps"] = kwargs.get("steps") or len(x)
            x = x.for_model(self.config).feed(self._strategy)
        return super().evaluate(x, *args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        if type(self).train_step is not keras.Model.train_step:  # a subclass brings its own
            return super().make_train_function(force)
        self.train_function = self._backend_steps(force).train
        return None

    def make_test_function(self, force: bool = False) -> None:
        if type(self).test_step is not keras.Model.test_step:
            return super().make_test_function(force)
        self.test_function = self._backend_steps(force).test
        return None

    def _backend_steps(self, force: bool = False) -> Any:
        if self._steps is None or force:
            backend = keras.backend.backend()
            if backend == "tensorflow":
                from keras_transformer.optimization.tensorflow_step import TensorFlowSteps

                self._steps = TensorFlowSteps(self)
            elif backend == "jax":
                from keras_transformer.optimization.jax_step import JaxSteps

                self._steps = JaxSteps(self)
            else:
                raise UserError(f"Training needs KERAS_BACKEND=tensorflow or jax, not {backend}.")
        return self._steps

    def _sample_batch(self) -> tuple[Any, np.ndarray]:
        ids = np.zeros((1, 2), "int32")
        return (ids, ids), ids

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras builds from the mean of the replicas' first batches, which fails on uneven ones and workers.
        with self._scope():
            self._symbolic_build(data_batch=self._sample_batch())

    def _summed_loss(self, data: Any, training: bool) -> tuple[Tensor, Tensor, tuple]:
        """This replica's loss summed over its real tokens, their number, and what `_measure` needs."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if y is None:
            raise UserError("The data has no targets. Give ((source_ids, decoder_input_ids), target_ids).")
        real = real_tokens(y, self.config.pad_id)
        tokens = ops.sum(real)
        if training and self._r_drop:
            doubled = keras.tree.map_structure(lambda ids: ops.concatenate([ids, ids]), x)
            passes = ops.split(self(doubled, training=True), 2)
        else:
            passes = [self(x, training=training)]
        passes = [WithMask(autocast=False)((logits, ops.cast(real, "bool"))) for logits in passes]

        loss = 0.0
        for logits in passes:
            with replicas.isolated():
                loss += self._compute_loss(x, y, logits, sample_weight, training) / len(passes)
        loss = self._as_sum(loss, tokens)
        if len(passes) == 2:
            loss += self._r_drop / 4 * ops.sum(symmetric_kl(*passes) * real)
        return loss, tokens, (x, y, passes[0], sample_weight)

    @property
    def _loss_is_sum(self) -> bool:
        return getattr(self.loss, "reduction", None) == "sum"

    def _as_sum(self, loss: Tensor, tokens: Tensor) -> Tensor:
        """Undo the mean, and Keras's division by the number of replicas."""
        return loss if self._loss_is_sum else ops.where(tokens > 0, loss, 0.0) * tokens * replicas.count()

    def _divisor(self, tokens: Tensor) -> Tensor:
        return 1.0 if self._loss_is_sum else ops.maximum(tokens, 1.0)

    def _measure(self, loss: Tensor, tokens: Tensor, seen: tuple) -> None:
        """Update the metrics, which the caller reads once all replicas are done."""
        finite = ops.isfinite(loss)  # a skipped step must not spoil the running mean
        self._loss_tracker.update_state(
            ops.where(finite, loss / self._divisor(tokens), 0.0), sample_weight=ops.where(finite, tokens, 0.0)
        )
        if self._compile_metrics is not None:
            _, y, logits, sample_weight = seen
            self._compile_metrics.update_state(y, logits, sample_weight)


class WithMask(keras.layers.Layer):
    """Puts a Keras mask on logits, so that Keras's own losses and metrics skip padding too."""

    def call(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        return inputs[0] + 0  # a new tensor: Keras never replaces a mask

    def compute_mask(self, inputs: tuple[Tensor, Tensor], previous_mask: Any = None) -> Tensor:
        return inputs[1]
