"""What the readers of translation models share."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import sentencepiece

from keras_transformer.errors import UserError
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import Arrays, assign_weights, named_weights
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.tensors import Tensors


def required(checkpoint: Checkpoint, name: str) -> Any:
    if checkpoint.config.get(name) is None:
        raise UserError(f"The config.json of {checkpoint.name} has no {name}.")
    return checkpoint.config[name]


def supported(checkpoint: Checkpoint, name: str, default: Any, choices: Collection[Any]) -> Any:
    """That setting of config.json, if our layers can express it."""
    value = checkpoint.config.get(name, default)
    if value not in list(choices):
        allowed = " or ".join(map(repr, choices))
        raise UserError(f"{checkpoint.name} has {name}={value!r}, and only {allowed} can be imported.")
    return value


def read_sentencepiece(checkpoint: Checkpoint, name: str) -> tuple[bytes, Any]:
    content = checkpoint.file(name).read_bytes()
    try:
        processor = sentencepiece.SentencePieceProcessor()
        processor.load_from_serialized_proto(content)
    except (RuntimeError, OSError, ValueError):
        raise UserError(f"{checkpoint.file(name)} is damaged: it is no SentencePiece model.") from None
    return content, processor


def take_tied(tensors: Tensors, names: list[str]) -> np.ndarray:
    """The one matrix that a checkpoint stores under any or all of these names."""
    first, *copies = [name for name in names if name in tensors] or names[:1]
    matrix = tensors.take(first)
    for name in copies:
        if not np.array_equal(tensors.take(name), matrix):
            raise UserError(
                f"The checkpoint's {name} differs from its {first}. Only tied ones can be imported."
            )
    return matrix


def assemble(
    config: TransformerConfig, tensors: Tensors, renames: dict[str, str], ready: Arrays
) -> Transformer:
    """A model with every weight from `ready`, or else from the tensor that its name is rewritten to."""
    model = Transformer(config, dtype="float32")
    variables, arrays = named_weights(model), dict(ready)
    for name in variables.keys() - ready.keys():
        theirs = name
        for pattern, replacement in renames.items():
            theirs = re.sub(pattern, replacement, theirs)
        arrays[name] = tensors.take(theirs).T if name.endswith(".kernel") else tensors.take(theirs)
    tensors.finish()
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise UserError(f"The checkpoint is damaged: {min(broken)} holds values that are not finite.")
    assign_weights(variables, arrays)
    return model
