"""A model's weights under names that are the same in every process."""

from collections.abc import Iterator, Mapping

import keras
import numpy as np

from keras_transformer.errors import UserError
from keras_transformer.models.transformer import Transformer

Arrays = dict[str, np.ndarray]


def named_weights(model: keras.Layer) -> dict[str, keras.Variable]:
    """Each weight under its path of attributes, such as `encoder.layers.0.feed_forward.inner.kernel`.

    Keras's own paths hold counters, as in `dense_7`, which depend on what else the process has built.
    """
    wanted = {id(weight) for weight in model.weights}
    found = {}
    for name, variable in _walk(model, ()):
        if id(variable) in wanted:
            wanted.remove(id(variable))
            found[name] = variable
    if wanted:
        lost = ", ".join(weight.path for weight in model.weights if id(weight) in wanted)
        raise UserError(f"These weights are not held in an attribute, so they cannot be named: {lost}.")
    return found


def _walk(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, keras.Variable]]:
    if isinstance(value, keras.Variable):
        yield ".".join(path), value
    elif isinstance(value, keras.Layer):
        for name, part in sorted(vars(value).items()):
            # A Dense layer keeps its kernel in `_kernel`; Keras's other private attributes are bookkeeping.
            if not name.startswith("_") or (isinstance(part, keras.Variable | keras.Layer)):
                yield from _walk(part, (*path, name.lstrip("_")))
    elif isinstance(value, list | tuple | dict):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(part, (*path, str(key)))


def read_weights(model: keras.Layer) -> Arrays:
    return {name: np.array(variable.numpy()) for name, variable in named_weights(model).items()}


def plain_weights(model: keras.Layer) -> Arrays:
    """As an ordinary model holds them: what `enable_lora` added is merged into the kernels."""
    adapted = [layer for layer in model._flatten_layers() if getattr(layer, "lora_enabled", False)]
    merged = {id(layer._kernel): layer.kernel for layer in adapted}
    named = {name: weight for name, weight in named_weights(model).items() if ".lora_kernel_" not in name}
    return {name: np.array(merged.get(id(weight), weight)) for name, weight in named.items()}


def assign_weights(variables: Mapping[str, keras.Variable], arrays: Mapping[str, np.ndarray]) -> None:
    """Set every variable, from every array: nothing is skipped and nothing keeps its initial value."""
    if odd := sorted(set(variables) ^ set(arrays)):
        raise UserError(f"The weights do not fit the model: only one of them has {', '.join(odd[:3])}.")
    for name, variable in variables.items():
        if tuple(variable.shape) != arrays[name].shape:
            raise UserError(f"The weight {name} has shape {arrays[name].shape}, not {variable.shape}.")
    for name, variable in variables.items():
        variable.assign(arrays[name])


def plain_copy(model: Transformer) -> Transformer:
    """The same model in float32, uncompiled, and on one device unless a strategy's scope is open."""
    copy = Transformer(model.config, attention=model._attention_class, seed=model.seed, dtype="float32")
    assign_weights(named_weights(copy), plain_weights(model))
    return copy
