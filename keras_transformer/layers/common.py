"""What every layer needs: registration with Keras, signatures, and masks."""

import dataclasses
import inspect
from collections.abc import Callable
from importlib import import_module
from inspect import Parameter
from typing import Any, TypeAlias, TypeVar

import keras
from keras import ops

from keras_transformer.errors import UserError

Tensor: TypeAlias = Any  # of whichever backend Keras runs on
Shape: TypeAlias = tuple[int | None, ...]
Positions: TypeAlias = tuple[Tensor, Tensor]  # of the queries `[B or 1, T]` and of the keys `[B or 1, S]`
AnyFunction = TypeVar("AnyFunction", bound=Callable)

_MASK_RULE = (
    "An attention mask must end in [T, S], with a row for each query. "
    "For a padding mask [B, S], pass mask[:, None, :]."
)

register = keras.saving.register_keras_serializable(package="keras_transformer")


def _register_on_demand(**homes: str) -> None:
    """Let `load_model` find the classes that are not imported yet: a stand-in imports each when asked."""

    def stand_in(name: str, home: str) -> type:
        def from_config(config: dict[str, Any]) -> Any:
            return getattr(import_module(f"keras_transformer.{home}"), name).from_config(config)

        return type(name, (), {"from_config": staticmethod(from_config)})

    for name, home in homes.items():
        keras.saving.get_custom_objects().setdefault(f"keras_transformer>{name}", stand_in(name, home))


_register_on_demand(
    Transformer="models.transformer",
    Bert="bert.model",
    SequenceLoss="optimization.losses",
    TokenAccuracy="optimization.metrics",
    WarmupSchedule="optimization.schedules",
)


def take_options(options_class: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of that dataclass from `kwargs`, and return them."""
    names = (field.name for field in dataclasses.fields(options_class))
    return {name: kwargs.pop(name) for name in names if name in kwargs}


def takes_options_of(*sources: Callable) -> Callable[[AnyFunction], AnyFunction]:
    """Show in a constructor's signature, and so in `help`, the options that its `**kwargs` go to.

    Each option and its default is then written only once, in one of the `sources`.
    """

    def decorate(constructor: AnyFunction) -> AnyFunction:
        options = [one for source in sources for one in _parameters(source) if one.kind is one.KEYWORD_ONLY]
        _set_signature(constructor, _parameters(constructor), options)
        return constructor

    return decorate


def spell_out_call(override: Callable, original: Callable) -> None:
    """Give a user's `call(*args, **kwargs)` a signature that names the arguments of the `original`.

    Keras goes by the signature. Without the names, it would pass no masks, and would refuse a mix of tensors
    and flags. `training` reaches inner layers anyway, and a `cache` goes only to a `call` that names one.
    """
    own, inherited = _parameters(override), _parameters(original)
    kinds = [parameter.kind for parameter in own]
    if Parameter.VAR_KEYWORD not in kinds:
        return
    if Parameter.VAR_POSITIONAL in kinds:
        place = kinds.index(Parameter.VAR_POSITIONAL)
        own[place:place] = [one for one in inherited[place:] if one.default is Parameter.empty]
    taken = {"training", "cache", *(parameter.name for parameter in own)}
    optional = [one for one in inherited if one.default is not Parameter.empty and one.name not in taken]
    _set_signature(override, own, optional)


def _parameters(function: Callable) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def _set_signature(function: Any, own: list[Parameter], keywords: list[Parameter]) -> None:
    """Name the `keywords` before the `**kwargs` that ends `own`. No other code sets a `__signature__`."""
    named = [one.replace(kind=Parameter.KEYWORD_ONLY) for one in keywords]
    function.__signature__ = inspect.Signature([*own[:-1], *named, own[-1]])


def arange(length: Tensor) -> Tensor:
    return ops.arange(length, dtype="int32")


def on_device(integers: Tensor) -> Tensor:
    """Cast `integers` so that arithmetic on them runs on the GPU. Use it for a large result, such as a mask.

    Outside XLA, TensorFlow takes int32 for shapes, and computes with it on the host even if there is a GPU.
    """
    return ops.cast(integers, "int64") if keras.backend.backend() == "tensorflow" else integers


def position_wise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function`, which takes a matrix with one row a position, to `[..., D]`."""
    y = function(ops.reshape(x, (-1, x.shape[-1])))
    return ops.reshape(y, (*ops.shape(x)[:-1], y.shape[-1]))


def pair_of(query_positions: Tensor | None, key_positions: Tensor | None) -> Positions | None:
    """The `positions` of an attention layer, if both sides are known."""
    return None if query_positions is None or key_positions is None else (query_positions, key_positions)


def combine_masks(*masks: Tensor | None) -> Tensor | None:
    """The logical and of the masks that are given."""
    combined = None
    for mask in masks:
        if mask is not None:
            mask = ops.cast(mask, "bool")
            combined = mask if combined is None else ops.logical_and(combined, mask)
    return combined


def check_attention_mask(mask: Tensor | None, query: Tensor, value: Tensor) -> None:
    """Refuse a mask whose last two axes do not broadcast to the T queries and the S values.

    A padding mask `[B, S]` cannot simply be accepted, because whenever B equals T it looks like `[T, S]`.
    """
    if mask is None or len(getattr(mask, "shape", ())) < 2:
        return
    found, wanted = tuple(mask.shape)[-2:], (query.shape[-2], value.shape[-2])
    for size, length in zip(found, wanted, strict=True):
        if isinstance(size, int) and isinstance(length, int) and size not in (1, length):
            shape = tuple(mask.shape)
            raise UserError(f"An attention mask has the shape {shape}, and [T, S] is {wanted}. {_MASK_RULE}")
    is_traced = keras.backend.backend() == "tensorflow" and not isinstance(mask, keras.KerasTensor)
    if is_traced and len(mask.shape) == 2 and None in (found[0], wanted[0]):
        import tensorflow as tf

        # A graph learns these sizes only when it runs. XLA cannot raise, and has its own error for them.
        if not tf.__internal__.get_enclosing_xla_context():
            rows = tf.shape(mask)[0]
            tf.Assert((rows == 1) | (rows == tf.shape(query)[-2]), [_MASK_RULE, tf.shape(mask)])


def over_keys(real: Tensor | None) -> Tensor | None:
    """A mask of the real keys `[..., S]` as an attention mask `[..., 1, S]`."""
    return None if real is None else ops.expand_dims(real, -2)


def over_queries(real: Tensor | None) -> Tensor | None:
    """A mask of the real queries `[B, T]` as an attention mask `[B, T, 1]`."""
    return None if real is None else ops.expand_dims(real, 2)


class _MaskWriter(keras.layers.Layer):
    """Keras has no public function to set a tensor's mask, but sets that of a layer's output."""

    def call(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        return inputs[0] + 0  # Keras never replaces a tensor's mask, so this must be a new tensor

    def compute_mask(self, inputs: tuple[Tensor, Tensor], previous_mask: Any = None) -> Tensor:
        return inputs[1]


class _MaskReader(keras.layers.Layer):
    """Keras has no public function to get a tensor's mask, but passes it to a layer's `call`."""

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return mask

    def compute_mask(self, inputs: Tensor, previous_mask: Any = None) -> None:
        return None


def with_keras_mask(x: Tensor, mask: Tensor) -> Tensor:
    """`x`, carrying `mask` to the layers, losses and metrics that it goes to."""
    return _MaskWriter(autocast=False, name="mask_writer")((x, mask))


def keras_mask(x: Tensor) -> Tensor | None:
    """The mask that `x` carries, as from a `TokenEmbedding`."""
    return _MaskReader(autocast=False, name="mask_reader")(x)
