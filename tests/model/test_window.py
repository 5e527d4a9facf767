"""Restricted self-attention against full attention under a band mask."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from keras_transformer import layers
from keras_transformer.engines.tensorflow.recording import record_weights
from keras_transformer.errors import UserError
from tests.model.support import NearbyAttention, randomise
from tests.support import python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SIZES = {"d_ff": 12, "num_heads": 2, "dropout": 0.0}


def band(queries, keys, window):
    return np.abs(np.arange(queries)[:, None] - np.arange(keys)) <= window


def floats(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape), "float32")


def twins(make, window, *inputs):
    """The layer with a window, and without one but with the same weights."""
    restricted, full = make(window=window), make()
    restricted(*inputs), full(*inputs)
    randomise(full)
    restricted.set_weights(full.get_weights())
    return restricted, full


def with_gradients(layer, *inputs, **arguments):
    watched = [*inputs, *([arguments["bias"]] if "bias" in arguments else [])]
    with tf.GradientTape() as tape:
        tape.watch(watched)
        outputs = tf.nest.flatten(layer(*inputs, **arguments))
        loss = tf.reduce_sum(tf.sin(outputs[0]))
    gradients = tape.gradient(
        loss, [*watched, *(w.value for w in layer.trainable_weights)], unconnected_gradients="zero"
    )
    return [*outputs, *map(tf.convert_to_tensor, gradients)]


def assert_same(got, wanted):
    for one, other in zip(got, wanted, strict=True):
        assert_allclose(one, other, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("attention", [layers.MultiHeadAttention, NearbyAttention])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [(1, 1, 3), (7, 7, 10**6), (48, 48, 1), (53, 53, 5), (70, 70, 19), (40, 9, 4), (20, 60, 4)],
)
def test_outputs_weights_and_gradients_equal_a_band_mask(queries, keys, window, causal, attention):
    inputs, rng = (floats(2, queries, 6), floats(2, keys, 7)), np.random.default_rng(0)
    restricted, full = twins(lambda **more: attention(2, 3, 5, **more), window, *inputs)
    explicit = rng.random((2, queries, keys)) < 0.8
    arguments = {
        "query_mask": rng.random((2, queries)) < 0.9,
        "value_mask": rng.random((2, keys)) < 0.8,
        "positions": (rng.integers(0, 3, (2, queries), "int32"), rng.integers(0, 3, (1, keys), "int32")),
        "use_causal_mask": causal,
        "return_attention_scores": True,
        **({} if attention is NearbyAttention else {"bias": floats(1, 2, queries, keys)}),
    }
    assert_same(
        with_gradients(restricted, *inputs, attention_mask=explicit, **arguments),
        with_gradients(full, *inputs, attention_mask=explicit & band(queries, keys, window), **arguments),
    )


@pytest.mark.parametrize("shape", [(37, 37), (2, 1, 37), (1, 37, 1), (2, 2, 37, 37), (1, 2, 1, 37)])
def test_masks_broadcast_even_if_a_graph_does_not_know_their_sizes(shape):
    x, mask = floats(2, 37, 6), np.random.default_rng(0).random(shape) < 0.8
    restricted, full = twins(lambda **more: layers.MultiHeadAttention(2, 3, **more), 3, x, x)

    def run(x, mask):
        return restricted(x, x, attention_mask=mask, return_attention_scores=True)

    specs = [tf.TensorSpec([None, None, 6]), tf.TensorSpec([None] * len(shape), "bool")]
    wanted = full(x, x, attention_mask=mask & band(37, 37, 3), return_attention_scores=True)
    assert_same(run(x, mask), wanted)
    assert_same(tf.function(run, input_signature=specs, autograph=False)(x, mask), wanted)


@pytest.mark.parametrize(("stack", "xla"), [(layers.Encoder, False), (layers.Decoder, True)])
def test_stacks_restrict_self_attention_alone_at_any_length(stack, xla):
    memory = [floats(2, 30, 8)] if stack is layers.Decoder else []
    restricted, full = twins(
        lambda **more: stack(1, relative_buckets=8, **SIZES, **more), 4, floats(2, 3, 8), *memory
    )
    graph = tf.function(
        lambda x, mask: with_gradients(restricted, x, *memory, mask=mask),
        input_signature=[tf.TensorSpec([None, None, 8]), tf.TensorSpec([None, None], "bool")],
        jit_compile=xla,
        autograph=False,
    )
    for length in (41,) if xla else (3, 41):
        x, mask = floats(2, length, 8), np.arange(length) < np.array([[length], [length - 2]])
        wanted = with_gradients(full, x, *memory, mask=mask, attention_mask=band(length, length, 4))
        assert_same(graph(x, mask), wanted)


@pytest.mark.parametrize("stack", [layers.Encoder, layers.Decoder])
def test_no_tensor_grows_faster_than_the_length(stack):
    def largest(length, **more):
        layer = stack(1, relative_buckets=8, **SIZES, **more)
        layer.build((None, None, 8))
        step = tf.function(lambda x, mask: with_gradients(layer, x, mask=mask), autograph=False)
        graph = step.get_concrete_function(
            tf.TensorSpec([1, length, 8]), tf.TensorSpec([1, length], "bool")
        ).graph
        return max(out.shape.num_elements() or 0 for op in graph.get_operations() for out in op.outputs)

    assert largest(8192, window=8) == 4 * largest(2048, window=8) < 8192 * 100
    assert largest(2048) >= 2048**2


def test_recorded_weights_are_whole():
    x = floats(1, 40, 6)
    layer = layers.MultiHeadAttention(2, 3, window=2)
    recorded = record_weights(layer)
    layer(x, x)
    assert ((recorded[0].numpy() > 0) == band(40, 40, 2)).all()


def test_an_empty_batch_or_sequence_and_half_precision():
    layer = layers.MultiHeadAttention(2, 3, window=2, dtype="mixed_float16")
    for shape in (0, 40, 6), (2, 0, 6), (1, 40, 6):
        x = floats(*shape)
        output, weights = layer(x, x, return_attention_scores=True)
        assert (output.shape, output.dtype, weights.dtype) == (shape, "float16", "float16")


def test_jax_loads_it_and_computes_the_same(tmp_path):
    x = keras.Input((None, 8))
    encoded = layers.Encoder(1, window=3, relative_buckets=8, **SIZES)(keras.layers.Masking()(x))
    attention = layers.MultiHeadAttention(2, 3, window=5)
    model = keras.Model(x, attention(encoded, encoded, use_causal_mask=True))
    randomise(model)
    model.save(tmp_path / "model.keras")
    inputs = floats(2, 45, 8) * (np.arange(45) < 40)[:, None]
    np.save(tmp_path / "x.npy", inputs)
    script = """
import jax, keras, numpy as np, keras_transformer.layers
model, x = keras.models.load_model("model.keras"), np.load("x.npy")
np.save("out.npy", jax.jit(lambda x: (model(x), jax.grad(lambda x: jax.numpy.sin(model(x)).sum())(x)))(x))
"""
    python("-c", script, cwd=tmp_path, KERAS_BACKEND="jax")
    assert_same(np.load(tmp_path / "out.npy"), with_gradients(model, inputs)[:2])


@pytest.mark.parametrize("window", [0, -1, 2.5, True])
def test_a_wrong_window_is_named(window):
    for make in lambda: layers.MultiHeadAttention(2, 3, window=window), lambda: layers.Encoder(window=window):
        with pytest.raises(UserError, match=f"window is {window}"):
            make()
