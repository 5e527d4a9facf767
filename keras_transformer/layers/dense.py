"""The layers' projections: Keras's `Dense`, with the user's initialisers, regularisers and constraints."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseOptions:
    """The arguments that a layer passes on to each of its `keras.layers.Dense`."""

    kernel_initializer: Any = "glorot_uniform"
    bias_initializer: Any = "zeros"
    kernel_regularizer: Any = None
    bias_regularizer: Any = None
    kernel_constraint: Any = None
    bias_constraint: Any = None

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "DenseOptions":
        """From a constructor's `locals()`. A dict among them is what `get_config` made of an object."""
        values = {field.name: arguments[field.name] for field in dataclasses.fields(cls)}
        stored = {name: value for name, value in values.items() if isinstance(value, dict)}
        return cls(**values | keras.saving.deserialize_keras_object(stored))

    def given(self) -> dict[str, Any]:
        """Those that are not the default. A user's attention class need not take the others."""
        return {name: value for name, value in vars(self).items() if value != getattr(DenseOptions, name)}

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(self.given())

    def dense(self, units: int, **arguments: Any) -> keras.layers.Dense:
        for name, value in vars(self).items():
            # One initialiser gives the same numbers at every call, so each projection needs a copy.
            is_initializer = isinstance(value, keras.Initializer)
            arguments[name] = type(value).from_config(value.get_config()) if is_initializer else value
        return keras.layers.Dense(units, **arguments)


def quantized_projections(layer: keras.Layer) -> dict[str, Any]:
    """What a config must hold after `quantize`. Keras stores that only for layers that have a config."""
    found = {path: one.dtype_policy.name for path, one in _projections(layer) if one.quantization_mode}
    return {"quantized": found} if found else {}


def quantize_projections(layer: keras.Layer, policies: dict[str, str]) -> None:
    """Make a built layer ready for the weights of one whose `quantized_projections` were these."""
    for path, projection in _projections(layer):
        if path in policies:
            projection.dtype_policy = policies[path]


def _projections(part: object, *path: str) -> Iterator[tuple[str, keras.layers.Dense]]:
    if isinstance(part, keras.layers.Dense):
        yield ".".join(path), part
    elif isinstance(part, keras.Layer | list):
        for name, inner in enumerate(part) if isinstance(part, list) else vars(part).items():
            if not str(name).startswith("_"):
                yield from _projections(inner, *path, str(name))


class LayerWithProjections(keras.layers.Layer):
    """A layer that loads from a `.keras` file also if the `Dense` layers inside it were quantised."""

    def get_build_config(self) -> dict[str, Any] | None:
        return (config := super().get_build_config()) and {**config, **quantized_projections(self)}

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config(config)
        quantize_projections(self, config.get("quantized", {}))
