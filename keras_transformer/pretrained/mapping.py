"""The one way in which every family's published tensors become our weights."""

import re
from collections.abc import Collection, Mapping

import keras
import numpy as np

from keras_transformer.errors import UserError
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.shapes import weight_shapes
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import Arrays, named_weights
from keras_transformer.pretrained.tensors import Tensors


def take_tied(tensors: Tensors, names: list[str], advice: str = "Only tied ones can be read.") -> np.ndarray:
    """The one matrix that a checkpoint stores under any or all of these names."""
    first, *copies = [name for name in names if name in tensors] or names[:1]
    matrix = tensors.take(first)
    for name in copies:
        if not np.array_equal(tensors.take(name), matrix):
            raise UserError(f"The checkpoint's {name} differs from its {first}. {advice}")
    return matrix


def load_weights(
    model: keras.Layer,
    tensors: Tensors,
    layer_names: Mapping[str, str],
    ready: Arrays,
    new_layers: Collection[str] = (),
) -> None:
    """Set the weights of `model`. Every tensor must be used or ignored, and be finite and of the right shape.

    Args:
        layer_names: maps a regular expression for the path of one of our layers, as in `named_weights`, to
            the published layer's name, which may refer to its groups.
        ready: by our names, the weights that are no plain copy of one tensor, such as tied embeddings.
        new_layers: the attributes of `model` that keep their initial weights.
    """
    for ours, weight in named_weights(model).items():
        if ours.partition(".")[0] not in new_layers:
            weight.assign(_checked(ours, tuple(weight.shape), tensors, layer_names, ready))
    tensors.finish()


def load_transformer(
    config: TransformerConfig, tensors: Tensors, layer_names: Mapping[str, str], ready: Arrays
) -> Transformer:
    """The tensors are checked before the model is built, which a wrong size in `config` would make huge."""
    for ours, shape in weight_shapes(config):
        _checked(ours, shape, tensors, layer_names, ready)
    model = Transformer(config, dtype="float32")
    load_weights(model, tensors, layer_names, ready)
    return model


def _checked(
    ours: str, shape: tuple[int, ...], tensors: Tensors, layer_names: Mapping[str, str], ready: Arrays
) -> np.ndarray:
    if ours in ready:
        name, array = ours, ready[ours]
    else:
        name = _their_name(ours, layer_names)
        array = tensors.take(name).T if ours.endswith(".kernel") else tensors.take(name)
    if array.shape != shape:
        raise UserError(
            f"{name} of {tensors.origin} has shape {array.shape}, where the model's settings call for "
            f"{shape}. Check its config.json."
        )
    if not np.isfinite(array).all():
        raise UserError(f"{tensors.origin} is damaged: {name} holds values that are not finite.")
    return array


def _their_name(ours: str, layer_names: Mapping[str, str]) -> str:
    layer, _, variable = ours.rpartition(".")
    for pattern, theirs in layer_names.items():
        if match := re.fullmatch(pattern, layer):
            return match.expand(theirs) + (".bias" if variable in ("bias", "beta") else ".weight")
    raise UserError(f"These settings add the weight {ours}, which the published model does not have.")
