"""The options that imported families need. tests/pretrained compares them with `transformers`."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_transformer import TransformerConfig
from keras_transformer.errors import UserError
from keras_transformer.layers import FeedForward
from keras_transformer.models.stored import check_shapes
from keras_transformer.models.weights import plain_weights, weights_to_store
from tests.model.support import small_model


def test_they_survive_a_keras_file_and_have_the_weights_that_their_config_calls_for(tmp_path):
    model = small_model(
        activation="gelu_tanh", positions="fairseq", embedding_norm=True, scale_embeddings=False
    )
    check_shapes(model.config, plain_weights(model))
    model.save(tmp_path / "model.keras")
    ids = np.array([[4, 5, 6]])
    assert_allclose(keras.saving.load_model(tmp_path / "model.keras")((ids, ids)), model((ids, ids)))


def test_weights_that_are_being_stored_stay_as_they_were_while_the_model_learns():
    model = small_model()
    before, held = plain_weights(model), weights_to_store(model)
    model.compile(keras.optimizers.SGD(0.1))
    ids = np.array([[4, 5, 6]])
    model.train_on_batch((ids, ids), ids)
    assert not np.array_equal(plain_weights(model)["embedding.table"], before["embedding.table"])
    np.testing.assert_equal(held, before)


def test_gelu_tanh_follows_its_formula_also_in_a_rebuilt_layer():
    layer = FeedForward.from_config(FeedForward(4, "gelu_tanh").get_config())
    x = np.linspace(-3, 3, 13, dtype="float32")
    wanted = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    assert_allclose(layer.inner.activation(x), wanted, atol=1e-6)


def test_fairseqs_positions_need_an_even_width():
    with pytest.raises(UserError, match="must be even"):
        TransformerConfig(d_model=9, num_heads=3, positions="fairseq")
