"""The layers' projections: Keras's `Dense`, with the user's initialisers, regularisers and constraints."""

import dataclasses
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
