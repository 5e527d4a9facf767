"""Every use of a private Keras name. setup.cfg caps Keras at the minor version that this was tested with."""

from typing import Any, TypeVar

import keras

AnyLayer = TypeVar("AnyLayer", bound=keras.Layer)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """`model` and every layer inside it. Dropout seeds are numbered in this order."""
    return model._flatten_layers()


def own_strategy(model: keras.Model) -> Any:
    """The tf.distribute strategy in whose scope `model` was made, or None."""
    return getattr(model, "_distribute_strategy", None)


def frozen_kernel(dense: keras.layers.Dense) -> keras.Variable:
    """The kernel's variable. With LoRA, `dense.kernel` is its sum with the adapter."""
    return dense._kernel


def copy_sharing_weights(layer: AnyLayer) -> AnyLayer:
    """A copy of a built layer and of all its sub-layers that uses the same variables.

    The copy is for calling only. Its parts may be replaced, with `replace_part`, and `layer` stays as it is.
    """
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer))
    for name, part in vars(layer).items():
        if isinstance(part, keras.Layer):
            replace_part(copy, name, copy_sharing_weights(part))
        elif name == "layers":
            replace_part(copy, name, [copy_sharing_weights(one) for one in part])
    return copy


def replace_part(copy: keras.Layer, name: str, part: Any) -> None:
    """Set an attribute without Keras's tracking, which refuses new layers in one that is built."""
    vars(copy)[name] = part
