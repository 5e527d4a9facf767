"""Reading one of Keras's own attention layers, for `MultiHeadAttention.from_keras`."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_transformer.errors import UserError
from keras_transformer.layers.dense import DenseOptions

# Arguments of Keras's layers that ours lacks, and what to do without each.
_NOT_OFFERED = {
    "attention_axes": "Reshape the inputs to (batch, length, width).",
    "flash_attention": "Leave it out.",
    "seed": "Call keras.utils.set_random_seed.",
    "sliding_window": "Pass window=sliding_window - 1.",
    "use_gate": "Override `call`.",
}


def without_keras_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Drops those that we do not offer if they are turned off, and otherwise refuses them."""
    for name, remedy in _NOT_OFFERED.items():
        if arguments.get(name) is not None and arguments[name] is not False:
            raise UserError(f"Keras's attention takes {name}, but ours does not. {remedy}")
    return {name: value for name, value in arguments.items() if name not in _NOT_OFFERED}


def _projections(layer: keras.Layer) -> dict[str, keras.layers.EinsumDense]:
    """Found by type and name: only one of Keras's two classes has public attributes for them."""
    parts = (part for part in vars(layer).values() if isinstance(part, keras.layers.EinsumDense))
    return {part.name.removeprefix("attention_"): part for part in parts}


def read_keras_attention(layer: keras.Layer) -> tuple[dict[str, Any], dict[str, list[np.ndarray]]]:
    """Our constructor's arguments, and each projection's kernel, as a matrix, and its bias if it has one."""
    if type(layer) not in (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention):
        raise UserError(
            f"from_keras takes Keras's MultiHeadAttention or GroupQueryAttention, not {type(layer).__name__}."
        )
    if not layer.built:
        raise UserError(f"{layer.name} has no weights yet. Call it once, and then convert it.")
    config, projections = layer.get_config(), _projections(layer)
    if any(projection.quantization_mode for projection in projections.values()):
        raise UserError(f"{layer.name} is quantised. Convert it first, and then quantise ours.")
    if len(projections["query"].get_config()["output_shape"]) != 3:
        config["attention_axes"] = True  # it was built for inputs with more axes, such as an image's
    elif config.get("attention_axes") is not None:
        config["attention_axes"] = None if tuple(config["attention_axes"]) in ((1,), (-2,)) else True
    shared = "dropout", "use_bias", "output_shape", "attention_axes", "use_gate", "activity_regularizer"
    names = (*shared, "dtype", "trainable", *(field.name for field in dataclasses.fields(DenseOptions)))
    arguments = {name: config[name] for name in names if name in config}
    if "head_dim" in config:
        arguments.update(num_heads=config["num_query_heads"], key_dim=config["head_dim"])
        arguments.update(num_key_value_heads=config["num_key_value_heads"])
    else:
        arguments.update({name: config[name] for name in ("num_heads", "key_dim", "value_dim")})
    if config["sliding_window"]:
        arguments["window"] = config["sliding_window"] - 1  # Keras counts the query's own position

    weights = {}
    for name, projection in projections.items():
        kernel = keras.ops.convert_to_numpy(projection.kernel)
        inputs = int(np.prod(kernel.shape[: 2 if name == "output" else 1]))
        weights[name] = [kernel.reshape(inputs, -1)]
        if config["use_bias"]:
            weights[name].append(keras.ops.convert_to_numpy(projection.bias).ravel())
    return arguments, weights
