"""The graph's two forms of a model, against NumPy and against the Keras model's whole pass."""

import numpy as np
import pytest
import tensorflow as tf

from keras_transformer import Transformer
from keras_transformer.decoding.beam_search import Beams, Finished, likeliest_children
from keras_transformer.engines.tensorflow import builder
from keras_transformer.engines.tensorflow.network import KerasNetwork, StockNetwork, is_stock
from tests.model.support import RECENT, NearbyAttention, small_model

RNG = np.random.default_rng(0)
SOURCE = np.array([[5, 6, 7, 8, 9, 3], [10, 3, 0, 0, 0, 0]], "int32")
TARGET = np.array([[2, 11, 12, 13, 14], [2, 15, 16, 17, 18]], "int32")
OPTIONS = {
    "paper": {"norm": "post", "num_layers": 2},
    "recent": {**RECENT["all"], "d_v": 3, "activation": "silu"},
    "t5": {"positions": "relative", "rms_norm": True, "use_bias": False, "norm": "pre", **RECENT["grouped"]},
    "window": {"window": 2, "positions": "fairseq", "activation": "glu", "target_vocab_size": 21},
    "bart": {"positions": "learned", "embedding_norm": True, "output_bias": True, "activation": "gelu_tanh"},
}


@pytest.mark.parametrize("size", [3, 128, 200])
@pytest.mark.parametrize("rows", [1, 5, 6])
def test_a_table_of_any_length_multiplies_as_in_numpy(size, rows):
    x, table = (RNG.normal(size=(count, 512)).astype("float32") for count in (rows, size))
    np.testing.assert_allclose(builder.with_table(tf.constant(x), tf.constant(table)), x @ table.T, atol=1e-3)


@pytest.mark.parametrize("size", [20, 4000, 4001, 32128])
def test_the_likeliest_tokens_of_a_vocabulary_of_any_size_are_those_of_numpy(size):
    values = RNG.permutation(4 * size).reshape(4, size).astype("float32")
    values[0, -4:] += 4 * size  # Here they share a block.
    beams = Beams(None, None, tf.zeros([1, 4]), Finished(None, tf.zeros([1, 4]), None), None)
    found, ids = likeliest_children(beams, tf.constant(values))
    np.testing.assert_array_equal(ids[0], np.argsort(-values)[:, :4])
    np.testing.assert_array_equal(found[0], -np.sort(-values)[:, :4])


@pytest.mark.parametrize("name", OPTIONS)
def test_steps_and_a_whole_pass_give_what_the_model_gives(name, monkeypatch):
    monkeypatch.setattr(builder, "_SMALL_TABLE", 0 if name in ("t5", "bart") else 1000)
    monkeypatch.setattr(builder, "_WIDE", 0)
    model, source, target = small_model(**OPTIONS[name]), tf.constant(SOURCE), tf.constant(TARGET)
    wanted, passes = tf.nn.log_softmax(model((SOURCE, TARGET))), []
    for network in KerasNetwork(model), StockNetwork(model), StockNetwork(model, frozen=True):
        step, cache = network.start(source)
        for position in range(TARGET.shape[1]):
            found, cache = step(target[:, position, None], cache)
            np.testing.assert_allclose(found.log_probs, wanted[:, position], atol=1e-4)
        passes.append(network.read(source, target))
        np.testing.assert_allclose(passes[-1].log_probs, wanted, atol=1e-4)
        np.testing.assert_allclose(passes[-1].states[:, -1], found.states, atol=1e-4)
        np.testing.assert_allclose(passes[-1].attention(), passes[0].attention(), atol=1e-5)


def test_a_model_with_anything_of_a_users_own_is_not_stock():
    class Cooler(Transformer):
        def logits(self, x):
            return super().logits(x) / 2

    adapted, rounded = small_model(), small_model()
    assert is_stock(adapted)
    adapted.enable_lora(2)
    rounded.quantize("int8")
    others = (
        small_model(attention=NearbyAttention),
        small_model(dtype="mixed_bfloat16"),
        Cooler(adapted.config),
    )
    assert not any(map(is_stock, (adapted, rounded, *others)))
