"""Dropout (section 5.4) whose mask is a function of seed, step and replica."""

from typing import Any

import keras
from keras import ops

from keras_transformer.checks import check_rate
from keras_transformer.layers.common import Shape, Tensor, register


@register
class Dropout(keras.layers.Layer):
    """Like Keras's own, but each tf.distribute replica draws its own mask, and a resumed run can seek.

    The mask is an integer hash of each element's index, which XLA fuses into the neighbouring
    arithmetic: no tensor of random numbers is ever stored.
    """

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
        seed, step = ops.unstack(ops.cast(self.seed_generator.next(), "int32"), 2)
        stream = _mix(_mix(seed) + ops.cast(_replica_id(), "int32"))
        key = _mix(stream + _mix(step))
        index = ops.reshape(ops.arange(ops.size(inputs), dtype="int32"), ops.shape(inputs))
        noise = _mix(ops.bitwise_xor(index * _GOLDEN, key))  # uniform over int32
        keep = noise >= int(self.rate * 2**32) - 2**31
        return ops.where(keep, inputs * (1 / (1 - self.rate)), ops.zeros((), inputs.dtype))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate, "seed": self.seed}


_GOLDEN = 0x9E3779B1 - 2**32


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in wrapping int32 arithmetic: each input bit flips half the output bits."""
    x = _fold(x, 16) * (0x85EBCA6B - 2**32)
    x = _fold(x, 13) * (0xC2B2AE35 - 2**32)
    return _fold(x, 16)


def _fold(x: Tensor, bits: int) -> Tensor:
    unsigned_shift = ops.bitwise_and(ops.right_shift(x, bits), ops.array(2 ** (32 - bits) - 1, "int32"))
    return ops.bitwise_xor(x, unsigned_shift)


def _replica_id() -> Tensor:
    if keras.backend.backend() != "tensorflow":
        return 0  # JAX shards one global batch, so indices already differ between devices
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return 0 if context is None else context.replica_id_in_sync_group
