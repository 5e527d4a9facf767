"""A model's weights under names that are the same in every process."""

from collections.abc import Mapping
from typing import Any, TypeVar

import keras
import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.errors import UserError
from keras_transformer.layers.base import quantized_layers, walk
from keras_transformer.models.lora import is_adapter, merge_adapters
from keras_transformer.optimization.keras_compat import (
    all_layers,
    change_class,
    dequantized_kernel,
    own_strategy,
)

AnyModel = TypeVar("AnyModel", bound=keras.Model)


def named_weights(model: keras.Layer) -> dict[str, keras.Variable]:
    """Each weight under its path of attributes, such as `encoder.layers.0.feed_forward.inner.kernel`.

    Keras's own paths hold counters, as in `dense_7`, which depend on what else the process has built.
    """
    if (backend := keras.backend.backend()) not in ("tensorflow", "jax"):
        raise UserError(f"A model folder needs KERAS_BACKEND=tensorflow or jax, not {backend}.")
    wanted = {id(weight) for weight in model.weights}
    found = {}
    for name, variable in walk(model):
        if id(variable) in wanted:
            wanted.remove(id(variable))
            found[name] = variable
    if wanted:
        lost = ", ".join(weight.path for weight in model.weights if id(weight) in wanted)
        raise UserError(f"These weights are not held in an attribute, so they cannot be named: {lost}.")
    return found


def read_weights(model: keras.Layer) -> Arrays:
    return {name: np.array(variable.numpy()) for name, variable in named_weights(model).items()}


def plain_weights(model: keras.Layer) -> Arrays:
    """The weights as an ordinary model holds them: in floats, and with any adapters merged in."""
    # Keras's own `enable_lora` takes a `lora_alpha`, which scales the adapter. Fold that into B first.
    adapted = [layer for layer in all_layers(model) if getattr(layer, "lora_enabled", False)]
    scales = {id(layer.lora_kernel_b): layer.lora_alpha / layer.lora_rank for layer in adapted}
    variables = named_weights(model).items()
    arrays = {name: np.array(one.numpy() * scales.get(id(one), 1)) for name, one in variables}
    for name, layer in quantized_layers(model).items():
        kept = {f"{name}.{part}" for part in ("bias", "lora_kernel_a", "lora_kernel_b")}
        arrays = {
            key: array for key, array in arrays.items() if key in kept or not key.startswith(f"{name}.")
        }
        arrays[f"{name}.kernel"] = keras.ops.convert_to_numpy(dequantized_kernel(layer))
    return merge_adapters(arrays)


def weights_to_store(model: keras.Layer) -> Arrays:
    """`plain_weights` for reading only. On a CPU, those of an ordinary model share its memory.

    They stay as they are if the model changes: the backend copies a buffer that another holds before writing.
    """
    variables = named_weights(model)
    if any(is_adapter(name) or one.dtype != "float32" for name, one in variables.items()):
        return plain_weights(model)
    # NumPy would copy a variable, but not a tensor that is read from it.
    return {name: np.asarray(keras.ops.stop_gradient(one.value)) for name, one in variables.items()}


def assign_weights(variables: Mapping[str, keras.Variable], arrays: Mapping[str, Any]) -> None:
    """Set every variable from its array. A name that only one side has is an error."""
    if odd := sorted(set(variables) ^ set(arrays)):
        raise UserError(f"The weights do not fit the model: only one of them has {', '.join(odd[:3])}.")
    for name, variable in variables.items():
        if tuple(variable.shape) != arrays[name].shape:
            raise UserError(f"The weight {name} has shape {arrays[name].shape}, not {variable.shape}.")
    for name, variable in variables.items():
        variable.assign(np.asarray(arrays[name]))


def plain_model(model: AnyModel) -> AnyModel:
    """A `Transformer` or `Bert` as an export needs it: in float32, on one device, and without adapters.

    The result is a copy, unless `model` needs no change.
    """
    adapted = any(map(is_adapter, named_weights(model))) or quantized_layers(model)
    if model.compute_dtype == "float32" and own_strategy(model) is None and not adapted:
        return model
    # A user's subclass may have a constructor that we cannot call, so build our class and add their methods.
    ours: Any = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("keras_transformer."))
    config = {**ours.get_config(model), "dtype": "float32"}
    for name in ("lora_rank", "quantized"):
        config.pop(name, None)
    if "attention" in config:
        config["attention"] = model.attention_class  # the class need not be registered
    copy = ours.from_config(config)
    change_class(copy, type(model))
    assign_weights(named_weights(copy), plain_weights(model))
    return copy
