import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from keras_transformer import layers
from keras_transformer.errors import UserError
from tests.model import paper
from tests.model.support import NearbyAttention, randomise, two_replicas
from tests.support import python

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("error::UserWarning")]

SIZES = {"d_ff": 12, "num_heads": 2}
IDS = np.array([[5, 6, 7, 8], [9, 4, 0, 0]], "int32")

# Each takes masked floats [B, T, 8], as a user's Functional model would hand them over.
USES = {
    "dot_product": lambda x: layers.ScaledDotProductAttention(0.1)(x, x, x),
    "multi_head": lambda x: layers.MultiHeadAttention(2, 3, 5, dropout=0.1)(x, x),
    "feed_forward": lambda x: layers.FeedForward(12, "gelu", use_bias=False)(x),
    "normalization": lambda x: layers.LayerNormalization(1e-3)(x),
    "dropout": lambda x: layers.Dropout(0.5)(x),
    "sinusoids": lambda x: layers.PositionalEncoding()(x),
    "learned": lambda x: layers.PositionalEncoding("learned", 9)(x),
    "encoder_layer": lambda x: layers.EncoderLayer(**SIZES)(x),
    "decoder_layer": lambda x: layers.DecoderLayer(**SIZES)(x, x),
    "encoder": lambda x: layers.Encoder(2, norm="pre", d_k=3, d_v=5, **SIZES)(x),
    "decoder": lambda x: layers.Decoder(2, **SIZES)(x, layers.FeedForward(4)(x)),
    "language_model": lambda x: layers.Decoder(1, **SIZES)(x),
    "subclass": lambda x: layers.Encoder(1, attention=NearbyAttention, **SIZES)(x),
}


def functional(*uses):
    ids = keras.Input((None,), dtype="int32")
    embedding = layers.TokenEmbedding(10, 8)
    outputs = [embedding(use(embedding(ids)), reverse=True) for use in uses]
    model = keras.Model(ids, outputs if len(uses) > 1 else outputs[0])
    randomise(model)
    return model


@pytest.mark.parametrize("name", USES)
def test_padding_changes_nothing_and_its_mask_reaches_the_output(name):
    model = functional(USES[name])
    padded = model(IDS)
    assert_array_equal(padded._keras_mask, IDS != 0)
    assert_allclose(padded[1, :2], model(IDS[1:, :2])[0], atol=1e-5)
    assert_allclose(tf.function(model, autograph=False)(IDS), padded, atol=1e-5)


def test_every_layer_loads_in_a_new_process(tmp_path):
    model = functional(*USES.values())
    model.save(tmp_path / "all.keras")
    script = (
        "import keras, numpy as np, keras_transformer.layers, tests.model.support\n"
        f"np.save('out.npy', keras.models.load_model('all.keras')(np.array({IDS.tolist()})))"
    )
    python("-c", script, cwd=tmp_path)
    assert_allclose(np.load(tmp_path / "out.npy"), model(IDS), atol=1e-6)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_dtype_policy_reaches_the_inner_layers(policy):
    decoder = layers.Decoder(1, dtype=policy, **SIZES)
    x = np.ones((2, 3, 8), "float32")
    output = decoder(x, x, memory_mask=np.zeros((2, 3), bool), training=True)
    assert {layer.dtype_policy.name for layer in decoder._flatten_layers()} == {policy}
    assert output.dtype.name == policy.removeprefix("mixed_")
    assert np.isfinite(tf.cast(output, "float32")).all()


@pytest.mark.parametrize("causal", [False, True])
def test_attention_equals_keras(causal):
    rng = np.random.default_rng(0)
    query, value, key = (
        rng.normal(size=shape).astype("float32") for shape in [(2, 4, 6), (2, 4, 7), (2, 4, 9)]
    )
    mask = rng.random((2, 4, 4)) < 0.6
    mask[:, :, 0] = True
    arguments = {"attention_mask": mask, "use_causal_mask": causal, "return_attention_scores": True}
    ours, theirs = layers.MultiHeadAttention(3, 4, 5), keras.layers.MultiHeadAttention(3, 4, 5)
    ours(query, value, key), theirs(query, value, key)
    randomise(theirs)
    for part in ("query_dense", "key_dense", "value_dense", "output_dense"):
        mine = getattr(ours, part)
        copied = zip(getattr(theirs, part).get_weights(), mine.weights, strict=True)
        mine.set_weights([array.reshape(weight.shape) for array, weight in copied])
    for got, wanted in zip(
        ours(query, value, key, **arguments), theirs(query, value, key, **arguments), strict=True
    ):
        assert_allclose(got, wanted, atol=1e-5)


def test_normalization_equals_keras():
    x = np.random.default_rng(0).normal(3, 5, (2, 4, 6)).astype("float32")
    ours, theirs = layers.LayerNormalization(1e-2), keras.layers.LayerNormalization(epsilon=1e-2)
    ours(x), theirs(x)
    randomise(theirs)
    ours.set_weights(theirs.get_weights())
    assert_allclose(ours(x), theirs(x), atol=1e-5)


@pytest.mark.parametrize("width", [6, 7])
def test_sinusoids_follow_the_formula_at_any_length(width):
    got = layers.PositionalEncoding()(np.zeros((1, 3000, width), "float32"))[0]
    assert_allclose(got, paper.positional_encoding(3000, width), atol=1e-4)


def test_dropout_is_unbiased_and_its_masks_are_independent():
    layer, ones = layers.Dropout(0.3, seed=1), np.ones((400, 256), "float32")
    first, second = (layer(ones, training=True).numpy() for _ in range(2))
    assert_allclose(np.unique(first), [0, 1 / 0.7])
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.005)
    for a, b in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.012
    layer.seek(1, 1)
    assert_array_equal(layer(ones, training=True), second)
    assert_array_equal(layer(ones), ones)


@pytest.mark.parametrize("xla", [False, True])
def test_replicas_draw_different_masks(xla):
    strategy = two_replicas()
    with strategy.scope():
        layer = layers.Dropout(0.5, seed=1)
    draw = tf.function(lambda: layer(tf.ones([1000]), training=True), jit_compile=xla)
    step = tf.function(lambda: strategy.experimental_local_results(strategy.run(lambda: draw())))
    masks = np.array([*step(), *step()])
    assert np.abs(np.corrcoef(masks) - np.eye(4)).max() < 0.12


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: layers.Encoder(num_heads=3)(x), "d_model 8 is not a multiple of num_heads 3"),
        (lambda x: layers.Encoder(d_model=16)(x), r"takes floats of shape \(batch, length, 16\)"),
        (lambda x: layers.Encoder(norm="before"), "norm is 'before'; it must be one of post, pre"),
        (lambda x: layers.Encoder(attention=keras.layers.Dense), "subclass of MultiHeadAttention"),
        (lambda x: layers.PositionalEncoding("learned", 2)(x), "exceeds the 2 learned positions"),
        (lambda x: layers.Dropout(1.0), "dropout is 1.0"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake(np.ones((1, 3, 8), "float32"))


MASKED = {
    "dot_product": lambda x, mask: layers.ScaledDotProductAttention()(x, x, x, attention_mask=mask),
    "multi_head": lambda x, mask: layers.MultiHeadAttention(2, 4)(x, x, attention_mask=mask),
    "window": lambda x, mask: layers.Encoder(1, window=1, **SIZES)(x, attention_mask=mask),
    "cross": lambda x, mask: layers.DecoderLayer(**SIZES)(x, x, cross_attention_mask=mask),
}


@pytest.mark.parametrize("use", MASKED)
def test_a_padding_mask_as_attention_mask_is_refused_with_the_remedy(use):
    x, real = tf.ones((2, 4, 8)), tf.constant(IDS != 0)
    with pytest.raises(UserError, match=r"shape \(2, 4\), and \[T, S\] is \(4, 4\).*mask\[:, None, :\]"):
        MASKED[use](x, real)
    for mask in real[:, None, :], real[:1], tf.ones((4, 4), "bool"):
        assert MASKED[use](x, mask).shape == x.shape


def test_a_graph_refuses_a_padding_mask_once_it_knows_the_sizes():
    attention, x = layers.MultiHeadAttention(2, 4), tf.ones((2, 4, 8))
    attention(x, x)
    specs = [tf.TensorSpec((None, None, 8)), tf.TensorSpec((None, None), "bool")]
    graph = tf.function(lambda x, mask: attention(x, x, attention_mask=mask), input_signature=specs)
    assert graph(x, np.ones((4, 4), bool)).shape == x.shape
    with pytest.raises(tf.errors.InvalidArgumentError, match="For a padding mask"):
        graph(x, IDS != 0)
