"""`compile`, `fit` and `evaluate` for models that predict tokens, and the batches that those take.

They are Keras's own, but with our train step. step.py says what that computes, and tensorflow_step.py and
jax_step.py run it.
"""

import inspect
import itertools
import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_transformer.checks import check_amount
from keras_transformer.errors import Adapted, UserError
from keras_transformer.layers.dropout import Dropout
from keras_transformer.optimization import keras_compat
from keras_transformer.optimization.step import (
    Objective,
    batches_per_update,
    can_lower_scale,
    has_own_output,
    inner_optimizer,
    is_ours,
)
from keras_transformer.progress import counted

Batch = tuple[tuple[np.ndarray, ...], np.ndarray]


def training_backend() -> str:
    """The name of Keras's backend. One for which we have no train step is refused."""
    if (backend := keras.backend.backend()) not in ("tensorflow", "jax"):
        raise UserError(f"Training needs KERAS_BACKEND=tensorflow or jax, not {backend}.")
    return backend


def without_autotuning(dataset: Any) -> Any:
    """Our datasets have nothing to tune, and at their end `fit` would wait up to a minute for the tuner."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


class BatchSource(ABC):
    """An endless, numbered series of batches of a few shapes. `len` of them make one pass over the data."""

    unprompted_source: str | None = None  # the first source text, if no `Translator` added its prefix or tags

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
                shaped = map(tf.ensure_shape, found, ([None] * array.ndim for array in arrays))
                return tf.nest.pack_sequence_as(sample, list(shaped))

            # Avoid `from_generator`: it makes malloc return freed memory to the system at once, in the whole
            # process, which slows every step. `repeat` tells the strategy not to look out for a last batch.
            numbers = tf.data.Dataset.range(2**62).repeat()
            return without_autotuning(numbers.map(as_tensors).prefetch(2 * local))

        return strategy.distribute_datasets_from_function(dataset, _input_options(strategy))


def _input_options(strategy: Any) -> Any:
    """Let a lone CPU read the dataset itself.

    TensorFlow's prefetching to devices has a generator and a tuner of its own, with the costs noted above.
    """
    import tensorflow as tf

    if not isinstance(strategy, tf.distribute.MirroredStrategy):  # no other has this mode
        return None
    if [tf.DeviceSpec.from_string(one).device_type for one in strategy.extended.worker_devices] != ["CPU"]:
        return None
    return tf.distribute.InputOptions(
        experimental_fetch_to_device=False,
        experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA,
    )


class SequenceModel(keras_compat.SampleBuiltModel):
    """A model from `(source_ids, decoder_input_ids)` to logits, whose `fit` is exact on any hardware."""

    # Keras saves whatever an attribute or property holds under the alphabetically first name that leads to
    # it. A new one that returns a layer or the optimizer would change the layout of `.keras` files.
    config: Any
    seed: int
    _objective_class: type[Objective] = Objective
    _prefix, _tags = "", False
    _loading = False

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
        if not self._loading:  # a stored model must open whatever its loss; `fit` refuses that
            self._check_loss(loss)
        on_tensorflow = keras.backend.backend() == "tensorflow"
        with self._scope():
            # Keras would turn XLA off under a strategy. Our step compiles each replica's part by itself.
            super().compile(optimizer, loss, jit_compile=False if on_tensorflow else jit_compile, **kwargs)
        # The caller may have made these outside the scope, and every replica updates its own.
        given = keras.tree.flatten([self.optimizer, keras_compat.compiled_metrics(self)])
        keras_compat.move_into_strategy(self, [v for one in given for v in getattr(one, "variables", ())])
        self._xla = jit_compile
        self._objective = self._objective_class(self, r_drop)
        self._steps: Any = None
        self._few_shapes = False
        self._train_gate, self._test_gate = self._gate("train"), self._gate("evaluate")
        # Keras's gradient accumulation fails on replicas, and weighs batches equally instead of by their
        # tokens. Turn it off, and note the number for our step.
        inner = inner_optimizer(self)
        if inner.gradient_accumulation_steps:
            inner.batches_per_update = inner.gradient_accumulation_steps
            inner.gradient_accumulation_steps = None

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        return {
            **super().get_compile_config(),
            "jit_compile": self._xla,
            "r_drop": self._objective.r_drop,
            "optimizer_built": self.optimizer.built,
            "batches_per_update": batches_per_update(self),
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments = keras.saving.deserialize_keras_object(config)
        accumulated, built = arguments.pop("batches_per_update"), arguments.pop("optimizer_built")
        self._loading = True
        self.compile(**arguments)
        self._loading = False
        inner_optimizer(self).batches_per_update = accumulated
        if built:
            keras_compat.build_compiled_state(self)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`, which also takes `corpus.batches(...)` as `x` and as `validation_data`.

        Dropout and those batches go on from the optimizer's step, so two calls equal one longer call.
        """
        if not self.compiled:
            raise UserError("Call compile() before fit().")
        self._check_loss(self.loss)
        if type(self).train_step is keras.Model.train_step:
            _check_strategy(keras_compat.own_strategy(self))
        kwargs = dict(inspect.signature(super().fit).bind(x, *args, **kwargs).arguments)
        backup = self._restore_backup(kwargs.get("callbacks"))
        updates = int(inner_optimizer(self).iterations.numpy())
        batches_done = updates * batches_per_update(self) + self._backend_steps().pending
        dropouts = [layer for layer in keras_compat.all_layers(self) if isinstance(layer, Dropout)]
        for index, layer in enumerate(dropouts):
            layer_seed = zlib.crc32(f"{self.seed} {index}".encode()) >> 1  # 31 bits fit an int32
            layer.seek(layer_seed, batches_done)

        self._few_shapes, self._train_gate = isinstance(x, BatchSource), self._gate("train", x)
        if isinstance(x, BatchSource):
            steps = kwargs.get("steps_per_epoch") or len(x)
            kwargs.update(x=self._feed(x, start=batches_done), steps_per_epoch=steps, shuffle=False)
            if backup and backup.save_freq != "epoch" and self.steps_per_execution == 1:
                done_in_epoch = batches_done - keras_compat.restored_epoch(self) * steps
                self._train_gate.to_skip = done_in_epoch if 0 < done_in_epoch <= steps else 0
        self._validation = kwargs.get("validation_data")
        self._test_gate = self._gate("validate", self._validation)
        if isinstance(self._validation, BatchSource):
            # Keras cannot unpack a BatchSource, so give it a stand-in. `evaluate` swaps the real one back.
            kwargs["validation_data"] = self._sample_batch()
        self._record_training(x)
        skipped_before = self.skipped_updates
        try:
            history = super().fit(**kwargs)
        finally:
            self._validation = None
            self._train_gate, self._test_gate = self._gate("train"), self._gate("evaluate")
        if (skipped := self.skipped_updates - skipped_before) and not can_lower_scale(self.optimizer):
            message = f"Skipped {counted(skipped, 'update')} whose gradient was not finite."
            warnings.warn(f"{message} The learning rate may be too high.", Adapted, stacklevel=2)
        return history

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's `evaluate`, with the loss averaged over all real tokens. It also takes `corpus.batches`."""
        if not self.compiled:
            raise UserError("Call compile() before evaluate().")
        if not keras_compat.is_validation_call(kwargs):
            self._test_gate = self._gate("evaluate", x)
        elif isinstance(self._validation, BatchSource):
            x = self._validation
            kwargs = {name: kwargs[name] for name in ("steps", "callbacks", "return_dict")}
        if isinstance(x, BatchSource):
            kwargs["steps"] = kwargs.get("steps") or len(x)
            x = self._feed(x)
        return super().evaluate(x, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, BatchSource):
            raise UserError(
                "These batches are shuffled and packed, for fit and evaluate. Call predict on arrays of ids, "
                "or for text, Translator(model, tokenizer).translate(texts)."
            )
        if all(isinstance(part, np.ndarray) for part in keras.tree.flatten(x)):
            if not all(map(len, keras.tree.flatten(x))):
                raise UserError("The data to predict on is empty.")
            self._objective_class(self, r_drop=0.0).check((x,))
        return super().predict(x, *args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        if type(self).train_step is keras.Model.train_step:
            step = self._backend_steps(force).train
            self.train_function = lambda *arguments: self._train_gate.run(step, *arguments)
        else:  # a subclass has its own train step, which Keras runs
            super().make_train_function(force)

    def make_test_function(self, force: bool = False) -> None:
        if type(self).test_step is keras.Model.test_step:
            step = self._backend_steps(force).test
            self.test_function = lambda *arguments: self._test_gate.run(step, *arguments)
        else:
            super().make_test_function(force)

    def expect_prefix(self, prefix: str, tags: bool = False) -> None:
        """Make `fit` and `evaluate` warn of batches that lack what a `Translator` puts before its inputs."""
        self._prefix, self._tags = prefix.strip(), tags

    @property
    def skipped_updates(self) -> int:
        """How many updates `fit` has left out since `compile`, because their gradient was not finite."""
        return int(self._steps.skipped) if self.compiled and self._steps else 0

    def _backend_steps(self, force: bool = False) -> Any:
        """The train and test steps of Keras's backend. They are made once for each `compile`."""
        if self._steps is None or force:
            if training_backend() == "tensorflow":
                from keras_transformer.optimization.tensorflow_step import TensorFlowSteps

                self._steps = TensorFlowSteps(self._objective, self._xla, lambda: self._few_shapes)
            else:
                from keras_transformer.optimization.jax_step import JaxSteps

                self._steps = JaxSteps(self._objective)
        return self._steps

    def _record_training(self, data: Any) -> None:
        """`fit` is about to train on `data`. A subclass may keep what that tells of the model's use."""

    def _check_loss(self, loss: Any) -> None:
        if not has_own_output(self):  # a subclass may return probabilities
            _check_takes_logits(loss, next(filter(is_ours, type(self).__mro__)).__name__)

    def _gate(self, purpose: str, data: Any = None) -> "_BatchGate":
        if callable(getattr(data, "batches", None)):
            raise UserError(f"A corpus holds text. To {purpose} on it, pass corpus.batches(tokenizer).")

        def check(batch: Any) -> None:
            strategy = keras_compat.own_strategy(self)
            for share in [batch] if strategy is None else strategy.experimental_local_results(batch):
                self._objective.check(share)

        return _BatchGate(purpose, None if isinstance(data, BatchSource) else check)

    def _restore_backup(self, callbacks: Any) -> keras.callbacks.BackupAndRestore | None:
        """Restore now. Keras waits until the data is set up, which here depends on the restored step."""
        for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)):
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                keras_compat.build_compiled_state(self)
                callback.set_model(self)
                callback.on_train_begin()
                return callback
        return None

    def _feed(self, batches: BatchSource, start: int = 0) -> Any:
        first = batches.unprompted_source
        if first is not None and (self._tags or not first.startswith(self._prefix)):
            prompt = "tags of its own" if self._tags else f"the prefix {self._prefix!r}"
            message = f"This model translates with {prompt}, which these batches lack."
            warnings.warn(f"{message} Use translator.batches(corpus).", Adapted, stacklevel=3)
        strategy = getattr(self, "distribute_strategy", None)  # JAX has none
        return batches.for_model(self.config).feed(strategy, start)

    def _sample_batch(self) -> tuple[Any, Any]:
        ids = np.zeros((1, 2), "int32")
        return (ids, ids), ids


class _BatchGate:
    """Checks or skips the batches between Keras's iterator and our step, on the host, where it can raise.

    `check` raises for a bad batch. It is None for batches of our own making.
    """

    def __init__(self, purpose: str, check: Callable[[Any], None] | None) -> None:
        self._purpose, self._check, self._any_passed = purpose, check, False
        self.to_skip = 0  # the steps that ran before an interruption, in the epoch that Keras starts again

    def run(self, step: Callable, *arguments: Any) -> Any:
        """`arguments` are the iterator and, on JAX, the state before it."""
        *state, iterator = arguments
        if self.to_skip:
            self.to_skip -= 1
            return ({}, *state) if state else {}
        return step(*state, self._checked(iterator))

    def _checked(self, iterator: Iterator) -> Iterator:
        for batch in iterator:
            self._any_passed = True
            if self._check:
                self._check(batch)
            yield batch
        if not self._any_passed:
            raise UserError(f"The data to {self._purpose} on is empty.")


def _check_strategy(strategy: Any) -> None:
    """Refuse a strategy whose replicas share one copy of the weights. Our step updates a copy on each."""
    if strategy is None:
        return
    import tensorflow as tf

    is_central = isinstance(strategy, tf.distribute.experimental.CentralStorageStrategy)
    has_servers = isinstance(strategy, tf.distribute.ParameterServerStrategy)
    if has_servers or (is_central and strategy.num_replicas_in_sync > 1):
        name = "ParameterServerStrategy" if has_servers else "CentralStorageStrategy"
        raise UserError(
            f"fit needs a copy of the weights on each device, which {name} does not keep. Make the model in "
            "the scope of MirroredStrategy, or for several machines, of MultiWorkerMirroredStrategy."
        )


def _check_takes_logits(loss: Any, model_name: str) -> None:
    """Refuse a loss that takes probabilities, as Keras's do by default. On logits it would learn nothing."""
    for one in keras.tree.flatten(loss):
        is_stock = isinstance(one, str) or getattr(one, "__module__", "").startswith("keras.")
        name = one if isinstance(one, str) else getattr(one, "__name__", "")
        options = one.get_config() if is_stock and isinstance(one, keras.losses.Loss) else {}
        if (is_stock and "crossentropy" in name.lower()) or options.get("from_logits") is False:
            raise UserError(
                f"A {model_name} gives logits, and this loss takes probabilities. Leave it out, or pass "
                "keras.losses.SparseCategoricalCrossentropy(from_logits=True)."
            )
