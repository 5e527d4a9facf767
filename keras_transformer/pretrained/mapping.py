"""The one way in which every family's published tensors become our weights."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Group, LanguageRequest, TaskPrompt
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.weights_file import Deferred
from keras_transformer.pretrained.tensors import Tensors
from keras_transformer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Imported:
    """What a family's reader makes of a checkpoint. The weights are read, and checked, when they are used."""

    family: str  # its name in licences.py
    config: TransformerConfig
    weights: dict[str, Deferred]
    tokenizer: Tokenizer
    target_tokenizer: Tokenizer
    beam_size: int = 4
    prompt: TaskPrompt = TaskPrompt()  # noqa: RUF009 (it is immutable)
    group: Group | None = None  # its directions, if it has a choice
    declared: LanguageRequest = LanguageRequest()  # noqa: RUF009 (the languages that its files name)


class Source(NamedTuple):
    """The published tensor that a weight comes from, and what is done to it on the way."""

    name: str
    change: Callable[[np.ndarray], np.ndarray] = np.asarray


def times(factor: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda array: array * np.float32(factor)


def tied_name(tensors: Tensors, names: list[str], advice: str = "Only tied ones can be read.") -> str:
    """A name of the one matrix that a checkpoint stores under any or all of these."""
    first, *copies = [name for name in names if name in tensors] or names[:1]
    for name in copies:
        if not are_equal(tensors, name, first):
            raise UserError(f"The checkpoint's {name} differs from its {first}. {advice}")
    return first


def are_equal(tensors: Tensors, one: str, other: str) -> bool:
    return tensors.digest(one) == tensors.digest(other)


def map_weights(
    shapes: Iterable[tuple[str, tuple[int, ...]]],
    tensors: Tensors,
    layer_names: Mapping[str, str],
    special: Mapping[str, Source],
) -> dict[str, Deferred]:
    """Our weights. Every tensor must be used or ignored, and be finite and of the right shape.

    Args:
        shapes: each weight's name, as in `named_weights`, and its shape.
        layer_names: maps a regular expression for the path of one of our layers to the published layer's
            name, which may refer to its groups.
        special: maps a regular expression for a weight's name to its source, where that is no plain copy. A
            source without a name is the usual tensor.
    """
    weights = {}
    for ours, shape in shapes:
        source = next((one for pattern, one in special.items() if re.fullmatch(pattern, ours)), Source(""))
        source = source._replace(name=source.name or _their_name(ours, layer_names))
        tensors.claim(source.name)
        weights[ours] = Deferred(shape, partial(_checked, tensors, source, shape, ours.endswith(".kernel")))
    tensors.finish()
    if "embedding.table" in weights:
        weights["embedding.table"].load()  # now, since a wrong vocab_size would make the tokenizer huge
    return weights


def _checked(tensors: Tensors, source: Source, shape: tuple[int, ...], transposed: bool) -> np.ndarray:
    array = source.change(tensors.take(source.name))
    array = array.T if transposed else array
    if array.shape != shape:
        raise UserError(
            f"{source.name} of {tensors.origin} has shape {array.shape}, where the model's settings call for "
            f"{shape}. Check its config.json."
        )
    if not np.isfinite([array.min(), array.max()]).all():
        raise UserError(f"{tensors.origin} is damaged: {source.name} holds values that are not finite.")
    return array


def _their_name(ours: str, layer_names: Mapping[str, str]) -> str:
    layer, _, variable = ours.rpartition(".")
    for pattern, theirs in layer_names.items():
        if match := re.fullmatch(pattern, layer):
            return match.expand(theirs) + (".bias" if variable in ("bias", "beta") else ".weight")
    raise UserError(f"These settings add the weight {ours}, which the published model does not have.")
