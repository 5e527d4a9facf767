"""Private names of Keras, TensorFlow and NumPy, and the ways in which we alter a layer that is already built.

setup.cfg caps Keras at the minor version that this was tested with.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

AnyLayer = TypeVar("AnyLayer", bound=keras.Layer)
Update = tuple[Any, keras.Variable]  # a gradient and its weight


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """`model` and every layer inside it. Dropout seeds are numbered in this order."""
    return model._flatten_layers()


def own_strategy(model: keras.Model) -> Any:
    """The tf.distribute strategy in whose scope `model` was made, or None."""
    return getattr(model, "_distribute_strategy", None)


def move_into_strategy(model: keras.Model, variables: list[keras.Variable]) -> None:
    """Give each of the model's devices a copy of those `variables` that were made outside its scope."""
    if strategy := own_strategy(model):
        for variable in variables:
            if not strategy.extended.variable_created_in_scope(variable.value):
                with strategy.scope():
                    variable._initialize(variable.numpy())


def frozen_kernel(dense: keras.layers.Dense) -> keras.Variable:
    """The kernel's variable. With LoRA, `dense.kernel` is its sum with the adapter."""
    return dense._kernel


def dequantized_kernel(dense: keras.layers.Dense) -> Any:
    """The float32 kernel that a quantised layer stands for, without any adapter."""
    quantized = dense._quantized_weight()
    return dense._kernel if quantized is None else quantized.dequantize("float32")


def copy_sharing_weights(layer: AnyLayer, alter: Callable[[keras.Layer], None] | None = None) -> AnyLayer:
    """A copy of a built layer and of all its sub-layers that uses the same variables.

    The copy is for calling only. Its parts may be replaced, with `replace_part`, and `layer` stays as it is.
    `alter` is called with the copy of each layer, to do that.
    """
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer))
    for name, part in vars(layer).items():
        if isinstance(part, keras.Layer):
            replace_part(copy, name, copy_sharing_weights(part, alter))
        elif name == "layers":
            replace_part(copy, name, [copy_sharing_weights(one, alter) for one in part])
    if alter:
        alter(copy)
    return copy


def replace_part(copy: keras.Layer, name: str, part: Any) -> None:
    """Set an attribute without Keras's tracking, which refuses new layers in one that is built."""
    vars(copy)[name] = part


def wrap_method(copy: keras.Layer, name: str, wrapper: Callable) -> None:
    """Replace a method of this one layer by `wrapper`, which gets the original as its first argument."""
    replace_part(copy, name, partial(wrapper, getattr(copy, name)))


def change_class(layer: keras.Layer, cls: type) -> None:
    """Make a built layer an instance of a related class. No other code assigns to `__class__`.

    Keras lets no new layer into a built model. Replacing methods would not do either, because they would stay
    bound to this layer in a `copy_sharing_weights`.
    """
    layer.__class__ = cls


def has_only_cpus() -> bool:
    """Whether the backend has no accelerator to compute on."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.default_backend() == "cpu"
    import tensorflow as tf

    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def cpu_multiplies_bfloat16() -> bool:
    """Whether TensorFlow computes on a CPU, and its products use that one's instructions for bfloat16."""
    if keras.backend.backend() != "tensorflow" or not has_only_cpus():
        return False
    from numpy._core._multiarray_umath import __cpu_features__
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    return __cpu_features__.get("AVX512BF16", False) and IsMklEnabled()


def in_tensorflow_xla() -> bool:
    """Whether TensorFlow is tracing a function that XLA will compile."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def as_written(x: Any) -> Any:
    """`x`, but TensorFlow's XLA does not rearrange the ops before it with those after it."""
    from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier

    return xla_optimization_barrier([x])[0]


class SampleBuiltModel(keras.Model):
    """A model whose optimizer, loss and metrics are built from a made-up batch, not from the data.

    Keras would build them from the mean of the replicas' first batches. That fails if the batches differ in
    shape, and with several workers.
    """

    def _sample_batch(self) -> tuple[Any, Any]:
        """Inputs and targets of the right structure and types."""
        raise NotImplementedError

    def _scope(self) -> AbstractContextManager:
        """The scope in which to create further variables for this model, such as its optimizer's."""
        strategy = own_strategy(self)
        return nullcontext() if strategy is None else strategy.scope()

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        with self._scope():
            self._symbolic_build(data_batch=self._sample_batch())


def build_compiled_state(model: SampleBuiltModel) -> None:
    """Create the variables of the optimizer and the metrics now, as `fit` would before its first step."""
    model._maybe_symbolic_build()


def restored_epoch(model: keras.Model) -> int:
    """The epoch at which `BackupAndRestore` makes `fit` begin."""
    return model._initial_epoch or 0


def is_validation_call(evaluate_kwargs: Mapping[str, Any]) -> bool:
    """Whether `evaluate` got these arguments from `fit`, at the end of an epoch, and not from the user."""
    return bool(evaluate_kwargs.get("_use_cached_eval_dataset"))


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool) -> Any:
    """`model.compute_loss`, which a subclass may have overridden without the `training` argument."""
    return model._compute_loss(x, y, y_pred, sample_weight, training)


def has_loss_weights(model: keras.Model) -> bool:
    return model._compile_loss._user_loss_weights is not None


def track_loss(model: keras.Model, loss: Any, weight: Any) -> None:
    """Add to the running mean that the logs show as `loss`."""
    model._loss_tracker.update_state(loss, sample_weight=weight)


def update_metrics(model: keras.Model, *arguments: Any) -> None:
    """Unlike `model.compute_metrics`, this reads no result, for which replicas would have to synchronise."""
    if model._compile_metrics is not None:
        model._compile_metrics.update_state(*arguments)


def compiled_metrics(model: keras.Model) -> tuple[list, list]:
    """What `compile` got as `metrics` and as `weighted_metrics`."""
    both = model._compile_metrics
    plain, weighted = (None, None) if both is None else (both._user_metrics, both._user_weighted_metrics)
    return keras.tree.flatten(plain or []), keras.tree.flatten(weighted or [])


def mark_higher_is_better(metric: keras.metrics.Metric) -> None:
    """Tell callbacks such as `EarlyStopping` which way `metric` improves."""
    metric._direction = "up"


class _OneDevice(keras.optimizers.Optimizer):
    """Replaces those methods of Keras's TensorFlow optimizer that reach across replicas."""

    def _backend_update_step(self, gradients: list, weights: list, learning_rate: Any) -> None:
        for gradient, weight in zip(gradients, weights, strict=True):
            self.update_step(gradient, weight.value, learning_rate)

    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _overwrite_model_variables_with_average_value = (
        BaseOptimizer._overwrite_model_variables_with_average_value
    )


def for_one_device(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """`optimizer`, for use inside a strategy's `extended.update`, on gradients that are already summed.

    Keras's own `apply` would all-reduce them and then update every device, which XLA cannot compile.
    """
    view: Any = object.__new__(type(type(optimizer).__name__, (type(optimizer), _OneDevice), {}))
    object.__setattr__(view, "__dict__", vars(optimizer))
    return view


class PartialAdam(keras.optimizers.Adam):
    """Adam's state, for a subclass that makes the update. The weights that it `takes` have no velocity."""

    def takes(self, weight: keras.Variable) -> bool:
        raise NotImplementedError

    def update_together(self, updates: Sequence[Update], learning_rate: Any) -> None:
        """Update all weights. Keras's public `update_step` sees only one at a time."""
        raise NotImplementedError

    def add_variable_from_reference(self, reference_variable: Any, name: str, **options: Any) -> Any:
        if name == "velocity" and self.takes(reference_variable):
            return None
        return super().add_variable_from_reference(reference_variable, name, **options)

    def _backend_update_step(self, gradients: list, weights: list, learning_rate: Any) -> None:
        self.update_together(list(zip(gradients, weights, strict=True)), learning_rate)


def adam_moments(
    adam: keras.optimizers.Adam, weight: keras.Variable
) -> tuple[keras.Variable, keras.Variable | None]:
    """The running means of the weight's gradient and, if the optimizer keeps it, of its square."""
    index = adam._get_variable_index(weight)
    return adam._momentums[index], adam._velocities[index]
