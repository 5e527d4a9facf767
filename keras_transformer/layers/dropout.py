"""Dropout (section 5.4) whose mask is a function of seed, step and replica."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_transformer.checks import check_rate
from keras_transformer.layers.common import Shape, Tensor, register

# Outside XLA, TensorFlow computes with int32 on the host even if there is a GPU. PyTorch can hardly compute
# with uint32, and JAX has no int64.
_WORD, _INDEX = ("uint32", "int64") if keras.backend.backend() == "tensorflow" else ("int32", "int32")


def dropped(inputs: Tensor, state: Tensor, replica: Tensor, rate: float) -> Tensor:
    """`inputs` under the mask of that `state`, which is (seed, step), and scaled to keep their mean."""
    seed, step = ops.unstack(ops.cast(state, _WORD), 2)
    stream = _mix(_mix(seed) + ops.cast(replica, _WORD))
    key = _mix(stream + _mix(step))
    index = ops.reshape(ops.cast(ops.arange(ops.size(inputs), dtype=_INDEX), _WORD), ops.shape(inputs))
    noise = _mix(ops.bitwise_xor(index * _word(0x9E3779B1), key))  # uniform over 32 bits
    keep = _at_least(noise, int(rate * 2**32) - 2**31)
    return ops.where(keep, inputs * (1 / (1 - rate)), ops.zeros((), inputs.dtype))


@register
class Dropout(keras.layers.Layer):
    """Like Keras's own, but each tf.distribute replica draws its own mask, and a resumed run can seek.

    The mask is an integer hash of each element's index, which XLA fuses into the neighbouring
    arithmetic: no tensor of random numbers is ever stored.
    """

    _dropped = staticmethod(dropped)  # the train step may compile this on its own

    def __init__(self, rate: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_rate("dropout", rate)
        self.rate = rate
        self.seed = seed
        self.supports_masking = True
        if rate:
            self.seed_generator = keras.random.SeedGenerator(seed)  # holds (seed, calls so far)
        self.built = True

    def seek(self, seed: int, step: int) -> None:
        """Make the next mask the one that `seed` gives at `step`."""
        if self.rate:
            self.seed_generator.state.assign([seed, step])

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not training or not self.rate:
            return inputs
        return self._dropped(inputs, state=self.seed_generator.next(), replica=_replica_id(), rate=self.rate)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate, "seed": self.seed}


def _word(bits: int) -> Tensor:
    return ops.convert_to_tensor(np.array(bits, "uint32").view(_WORD))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in wrapping arithmetic: each input bit flips half the output bits."""
    x = _fold(x, 16) * _word(0x85EBCA6B)
    x = _fold(x, 13) * _word(0xC2B2AE35)
    return _fold(x, 16)


def _fold(x: Tensor, bits: int) -> Tensor:
    shifted = ops.right_shift(x, _word(bits))
    if _WORD == "int32":  # a signed shift copies the sign bit
        shifted = ops.bitwise_and(shifted, _word(2 ** (32 - bits) - 1))
    return ops.bitwise_xor(x, shifted)


def _at_least(x: Tensor, bound: int) -> Tensor:
    """Compare as signed numbers, so that every backend draws the same mask."""
    return x >= bound if _WORD == "int32" else x + _word(2**31) >= _word(bound + 2**31)


def _replica_id() -> Tensor:
    if keras.backend.backend() != "tensorflow":
        return 0  # JAX shards one global batch, so indices already differ between devices
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return 0 if context is None else context.replica_id_in_sync_group
