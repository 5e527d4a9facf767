"""The fast forms of a step's products, against NumPy and against the model's whole pass."""

import numpy as np
import pytest
import tensorflow as tf

from keras_transformer.engines.shortlist import fit_estimate
from keras_transformer.engines.tensorflow import step as step_module
from keras_transformer.engines.tensorflow.kernels import with_table
from keras_transformer.engines.tensorflow.step import DecoderStep, InferenceOptions
from keras_transformer.export.saved_model import typical_states
from tests.model.support import small_model

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("size", [3, 128, 200])
@pytest.mark.parametrize("rows", [1, 5, 6])
def test_a_table_of_any_length_multiplies_as_in_numpy(size, rows):
    x, table = (RNG.normal(size=(count, 512)).astype("float32") for count in (rows, size))
    np.testing.assert_allclose(with_table(tf.constant(x), tf.constant(table)), x @ table.T, atol=1e-3)


def stepwise(model, frozen, source, target):
    """Log-probabilities `[B, T, V]`."""
    step, found = DecoderStep(model, frozen), []
    cache = step.new_cache(source)
    for position in range(target.shape[1]):
        log_probs, cache = step(target[:, position, None], cache)
        found.append(log_probs)
    return np.stack(found, axis=1)


def decoder_states(model, source, target):
    x = model.target_positions(model.embedding(target))
    return np.reshape(model.decoder(x, model.encode(source)), (-1, model.config.d_model))


def random_ids(rows):
    return tuple(RNG.integers(4, 20, (rows, 3)).astype("int32") for _ in range(2))


@pytest.mark.parametrize("eigen", [False, True])
def test_the_layouts_for_both_kinds_of_kernel_are_exact(eigen, monkeypatch):
    monkeypatch.setattr(step_module, "on_eigen", lambda: eigen)
    model, ids = small_model(output_bias=True), random_ids(2)
    np.testing.assert_allclose(
        stepwise(model, InferenceOptions(), *ids), tf.nn.log_softmax(model(ids)), atol=1e-4
    )


def test_the_estimate_is_right_where_states_span_no_more_than_its_rank():
    table, bias, axes = RNG.normal(size=(300, 16)), RNG.normal(size=300), RNG.normal(size=(6, 16))
    sample, fresh = (RNG.normal(size=(count, 6)) @ axes + 3 for count in (500, 5))
    down, up, offset, shift = fit_estimate(table, bias, sample)
    exact = fresh @ table.T + bias
    error = fresh @ down @ up.T + offset + (fresh @ shift)[:, None] - exact
    assert error.std() < 0.02 * exact.std()


def test_a_shortlist_gives_the_best_pieces_and_the_end_mark_their_exact_odds():
    model, ids = small_model(vocab_size=2000, d_model=32, output_bias=True), random_ids(6)
    states = decoder_states(model, *random_ids(200))
    fast, exact = stepwise(model, InferenceOptions(states=states), *ids), np.array(model(ids))
    error = fast - exact
    error -= error[..., model.config.eos_id, None]  # each row has its own normaliser
    assert np.abs(np.take_along_axis(error, exact.argmax(-1)[..., None], -1)).max() < 1e-4
    assert set((np.abs(error) < 1e-4).sum(-1).ravel()) <= set(range(48, 53))  # the rest are estimates


def test_a_shortlist_works_in_bfloat16_too():
    model, ids = small_model(vocab_size=2000, d_model=32), random_ids(2)
    states = decoder_states(model, *random_ids(200))
    rounded, plain = (
        stepwise(model, InferenceOptions(dtype, states), *ids).max(-1) for dtype in ("bfloat16", "float32")
    )
    assert 0 < np.abs(rounded - plain).max() < 0.3


def test_typical_states_cover_the_decoders_outputs(translator):
    states = typical_states(translator.bundle)
    width = translator.model.config.d_model
    assert states.shape[1] == width
    assert np.linalg.matrix_rank(states) >= width - 1
