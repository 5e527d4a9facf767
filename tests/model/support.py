import functools

import keras
import numpy as np
from keras import ops

from keras_transformer import Transformer, TransformerConfig
from keras_transformer.layers import MultiHeadAttention


@keras.saving.register_keras_serializable(package="tests")
class NearbyAttention(MultiHeadAttention):
    """Prefers near positions, by a learned amount: it has a weight of its own and depends on `positions`."""

    def build(self, query_shape, value_shape, key_shape=None):
        super().build(query_shape, value_shape, key_shape)
        self.slope = self.add_weight(shape=(), initializer="ones", name="slope")

    def attend(self, query, key, value, mask=None, *, bias=None, positions=None, training=None):
        distance = ops.cast(
            ops.abs(positions[0][:, None, :, None] - positions[1][:, None, None, :]), "float32"
        )
        return super().attend(query, key, value, mask, bias=-self.slope * distance, training=training)


@keras.saving.register_keras_serializable(package="tests")
class SmearedAttention(MultiHeadAttention):
    """Overrides `call`, and mixes each position with the one before: no cache of keys could serve it."""

    def call(self, query, value, **kwargs):
        query, value = (x + ops.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1] for x in (query, value))
        return 0.5 * super().call(query, value, **kwargs)


@keras.saving.register_keras_serializable(package="tests")
class ScaledAttention(MultiHeadAttention):
    """Overrides `call` position by position, and takes the cache."""

    def call(self, query, value, cache=None, **kwargs):
        return 0.5 * super().call(query, ops.tanh(3 * value), cache=cache, **kwargs)


@functools.cache
def two_replicas():
    """One for all tests: the collectives of two strategies in one process share keys, and collide."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


# Each option that came after the paper, and all together.
RECENT = {
    "rotary": {"positions": "rotary"},
    "grouped": {"num_heads": 4, "num_key_value_heads": 2},
    "gated": {"gated": True},
    "untied": {"tie_embeddings": False},
}
RECENT["all"] = {name: value for option in RECENT.values() for name, value in option.items()} | {"d_k": 4}
RECENT["all"]["rotary_base"] = 7.0


def small_model(seed=0, attention=None, dtype=None, **overrides):
    """With every weight random: a zero bias or a gamma of one would hide a mistake."""
    sizes = {"vocab_size": 20, "num_layers": 1, "d_model": 8, "d_ff": 12, "num_heads": 2, "dropout": 0.0}
    model = Transformer(
        TransformerConfig(**{**sizes, **overrides}), attention=attention, dtype=dtype, seed=seed
    )
    randomise(model, seed)
    return model


def randomise(layer, seed=0):
    rng = np.random.default_rng(seed)
    layer.set_weights([rng.normal(w.name == "gamma", 0.4, w.shape).astype("float32") for w in layer.weights])


def uneven_batch(seed=0):
    """Four rows, of which the first two hold many more real tokens than the last two."""
    rng = np.random.default_rng(seed)
    source, target = rng.integers(4, 20, (4, 5)), rng.integers(4, 20, (4, 7))
    source[2:, 3:] = target[2, 1:] = target[3, 2:] = 0
    shifted = np.where(target != 0, np.concatenate([np.full((4, 1), 2), target[:, :-1]], axis=1), 0)
    return (source.astype("int32"), shifted.astype("int32")), target.astype("int32")


def flat_weights(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])
