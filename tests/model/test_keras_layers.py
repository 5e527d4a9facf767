"""Our layers as Keras's: its own layer test, its attention's arguments, and conversion from its attention."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src import testing
from numpy.testing import assert_allclose

from keras_transformer import layers
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import ACTIVATIONS
from keras_transformer.layers.common import with_keras_mask
from tests.model.support import randomise

RNG = np.random.default_rng(0)
QUERY, VALUE, KEY = (RNG.normal(size=(2, *shape)).astype("float32") for shape in [(4, 6), (5, 7), (5, 9)])
X, SIZES = (2, 3, 8), {"d_ff": 12, "num_heads": 2, "dropout": 0.0}
RECENT = {
    "rotary": True,
    "rotary_base": 7,
    "num_key_value_heads": 1,
    "gated": True,
    "kernel_initializer": "he_normal",
}

# Each layer's arguments, the shape of its input, that of its output, and how many weights it has.
CASES = {
    "ScaledDotProductAttention": (
        {},
        {"query_shape": X, "key_shape": X, "value_shape": (2, 3, 5)},
        (2, 3, 5),
        0,
    ),
    "MultiHeadAttention": (
        {"num_heads": 2, "key_dim": 4, "output_shape": (2, 5), "rotary": True, "num_key_value_heads": 1},
        {"query_shape": X, "value_shape": (2, 4, 6)},
        (2, 3, 2, 5),
        8,
    ),
    "FeedForward": ({"d_ff": 12, "gated": True}, X, X, 6),
    "LayerNormalization": ({}, X, X, 2),
    "Dropout": ({"rate": 0.5}, X, X, 0),
    "PositionalEncoding": ({"kind": "learned", "max_positions": 4}, X, X, 1),
    "TokenEmbedding": ({"vocab_size": 5, "d_model": 8}, X[:2], X, 1),
    "EncoderLayer": (SIZES, X, X, 16),
    "DecoderLayer": (SIZES | RECENT, X, X, 18),
    "Encoder": ({"num_layers": 2, **SIZES, **RECENT}, X, X, 36),
    "Decoder": ({"num_layers": 2, **SIZES}, X, X, 32),
}


@pytest.mark.parametrize("name", [name for name in layers.__all__ if name != "TextTokenizer"])
def test_keras_own_layer_test_passes(name):
    arguments, input_shape, output_shape, weights = CASES[name]
    testing.TestCase().run_layer_test(
        getattr(layers, name),
        arguments,
        input_shape,
        input_dtype="int32" if name == "TokenEmbedding" else None,
        expected_output_shape=output_shape,
        expected_num_trainable_weights=weights,
        expected_num_non_trainable_weights=0,
        expected_num_losses=0,
        run_training_check=not isinstance(input_shape, dict),  # it passes only one input
    )


THEIRS = {
    "plain": lambda: keras.layers.MultiHeadAttention(3, 4, 5),
    "shaped": lambda: keras.layers.MultiHeadAttention(2, 4, use_bias=False, output_shape=(2, 3)),
    "window": lambda: keras.layers.MultiHeadAttention(2, 4, sliding_window=3),
    "grouped": lambda: keras.layers.GroupQueryAttention(4, num_query_heads=6, num_key_value_heads=2),
    "one group": lambda: keras.layers.GroupQueryAttention(3, 2, 1, use_bias=False),
}
ALLOWED = (RNG.random((2, 4, 5)) < 0.6) | np.eye(4, 5, dtype=bool)
MASKS = {
    "none": {},
    "causal": {"use_causal_mask": True},
    "pairs": {"attention_mask": ALLOWED},
    "padding": {"value_mask": np.arange(5) < [[5], [3]], "key_mask": np.arange(5) != [[1], [0]]},
}


@pytest.mark.parametrize("kind", THEIRS)
def test_a_converted_layer_agrees_with_keras_under_every_mask(kind):
    theirs = THEIRS[kind]()
    theirs(QUERY, VALUE, KEY)
    randomise(theirs)
    ours = layers.MultiHeadAttention.from_keras(theirs)
    assert ours.count_params() == theirs.count_params()
    for name, masks in MASKS.items():
        found, wanted = (
            one(QUERY, VALUE, KEY, **masks, return_attention_scores=True) for one in (ours, theirs)
        )
        assert_allclose(found[0], wanted[0], atol=1e-5, err_msg=name)
        assert_allclose(found[1], wanted[1], atol=1e-5, err_msg=name)
        fused = theirs(QUERY, VALUE, KEY, **masks)
        assert_allclose(found[0], fused, atol=1e-5, err_msg=name)
    real = np.arange(4) < [[2], [4]]
    found, wanted = (
        one(with_keras_mask(QUERY, real), VALUE, KEY, return_attention_scores=True) for one in (ours, theirs)
    )
    assert_allclose(found[0], wanted[0], atol=1e-5)
    fused = theirs(with_keras_mask(QUERY, real), VALUE, KEY)  # at padding, Keras's two paths disagree
    assert_allclose(np.array(found[0])[real], np.array(fused)[real], atol=1e-5)
    assert ours.compute_output_shape(QUERY.shape, VALUE.shape) == tuple(wanted[0].shape)


def test_a_converted_layer_keeps_keras_regularisers_and_constraints():
    regularisers = {"kernel_regularizer": "l2", "bias_regularizer": "l1", "activity_regularizer": "l2"}
    theirs = keras.layers.MultiHeadAttention(2, 4, 5, 0.3, kernel_constraint="non_neg", **regularisers)
    theirs(QUERY, VALUE)
    randomise(theirs)
    ours = layers.MultiHeadAttention.from_keras(theirs)
    ours(QUERY, VALUE), theirs(QUERY, VALUE)
    assert float(sum(ours.losses)) == pytest.approx(float(sum(theirs.losses)), rel=1e-5)
    assert isinstance(ours.query_dense.kernel.constraint, keras.constraints.NonNeg)
    assert ours.get_config()["dropout"] == 0.3


def converted(*inputs, **arguments):
    layer = keras.layers.MultiHeadAttention(2, 4, **arguments)
    if inputs:
        layer(*inputs)
    return layers.MultiHeadAttention.from_keras(layer)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.MultiHeadAttention(2, 4, attention_axes=(1, 2)), "takes attention_axes, but ours"),
        (lambda: layers.MultiHeadAttention(2, 4, flash_attention=True), "takes flash_attention"),
        (lambda: layers.MultiHeadAttention(2, 4, seed=0), "takes seed"),
        (lambda: layers.MultiHeadAttention(3, 4, num_key_value_heads=2), "must divide num_heads"),
        (lambda: layers.MultiHeadAttention(2, 3, rotary=True), "cannot be 3 wide"),
        (lambda: layers.MultiHeadAttention(2, 4, rotary=True, rotary_base=0), "rotary_base is 0"),
        (lambda: layers.Decoder(rotary=True, rotary_base="1e5"), "rotary_base is '1e5'"),
        (lambda: converted(), "no weights yet"),
        (lambda: converted(QUERY, VALUE, use_gate=True), "takes use_gate"),
        (lambda: converted(QUERY[None], QUERY[None]), "takes attention_axes"),
        (lambda: layers.MultiHeadAttention.from_keras(keras.layers.Dense(2)), "not Dense"),
    ],
)
def test_what_ours_lacks_is_refused_by_name(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_every_argument_of_keras_attention_is_taken_at_its_default():
    arguments = keras.layers.MultiHeadAttention(2, 4).get_config()
    assert layers.MultiHeadAttention(**arguments)(QUERY, VALUE).shape == QUERY.shape


def test_a_stack_gives_initialisers_and_regularisers_to_each_projection_and_stores_them():
    options = {"kernel_initializer": keras.initializers.RandomNormal(5, 0.01), "bias_initializer": "ones"}
    stored = layers.Decoder(2, gated=True, kernel_regularizer=keras.regularizers.L2(0.5), **options, **SIZES)
    decoder = layers.Decoder.from_config(stored.get_config())
    decoder(QUERY, VALUE)
    kernels, biases = ([w.numpy() for w in decoder.weights if w.name == name] for name in ("kernel", "bias"))
    assert len(kernels) == len(biases) == len({kernel[0, 0] for kernel in kernels}) == 2 * (4 + 4 + 3)
    assert all(abs(kernel - 5).max() < 0.1 for kernel in kernels)
    assert all((bias == 1).all() for bias in biases)
    assert float(sum(decoder.losses)) == pytest.approx(sum(0.5 * (one**2).sum() for one in kernels), rel=1e-5)


def test_blocks_return_the_scores_of_their_attention_layers():
    query, memory = keras.Input((None, 6)), keras.Input((None, 7))
    encoder, decoder = layers.Encoder(2, **SIZES), layers.Decoder(2, **SIZES)
    encoded, encoder_scores = encoder(memory[..., :6], return_attention_scores=True)
    outputs = encoder_scores, *decoder(query, encoded, return_attention_scores=True)
    encoder_scores, output, decoder_scores = keras.Model((query, memory), outputs)((QUERY, VALUE))
    assert_allclose(output, decoder(QUERY, encoder(VALUE[..., :6])), atol=1e-6)
    first = encoder.layers[0].self_attention(VALUE[..., :6], VALUE[..., :6], return_attention_scores=True)
    assert_allclose(encoder_scores[0], first[1], atol=1e-6)
    assert [one["cross_attention"].shape for one in decoder_scores] == [(2, 2, 4, 5)] * 2
    assert not np.triu(decoder_scores[1]["self_attention"], 1).any()


def test_every_name_of_a_keras_activation_is_taken():
    assert set(dir(keras.activations)) - set(ACTIVATIONS) - {
        "get",
        "serialize",
        "deserialize",
        "threshold",
    } == {name for name in dir(keras.activations) if name.startswith("_")}


@pytest.mark.parametrize("wrong", [999, -1, 2.7])
def test_an_embedding_never_picks_another_row_for_a_wrong_id(wrong):
    embed, ids = layers.TokenEmbedding(50, 4), np.array([[1, wrong]], "float32")
    with pytest.raises(UserError, match=f"hold {wrong}, which is no id"):
        embed(ids)
    with pytest.raises(tf.errors.InvalidArgumentError, match=str(wrong)):
        tf.function(embed, autograph=False)(ids)
    compiled = tf.function(embed, jit_compile=True, autograph=False)(ids)
    assert np.isnan(compiled).all(axis=2).tolist() == [[False, True]]
