"""Each network of the CPU engine against the Keras model."""

import keras
import numpy as np
import onnxruntime
import pytest

from keras_transformer.engines.cpu.onnx.builder import GraphBuilder
from keras_transformer.engines.cpu.search import likeliest
from keras_transformer.engines.weights import BLOCK
from keras_transformer.hyperparameters import ACTIVATIONS
from keras_transformer.models.weights import plain_weights
from tests.decoding import networks
from tests.decoding.networks import NETWORKS
from tests.model.support import RECENT, small_model

CONFIGS = [
    {},
    {"norm": "pre", "num_layers": 2, "num_decoder_layers": 3, "target_vocab_size": 448, "activation": "gelu"},
    {"norm": "absent", "positions": "absent", "d_k": 3, "d_v": 5, "num_layers": 2, "use_bias": False},
    {"positions": "relative", "relative_buckets": 8, "max_distance": 6, "rms_norm": True, "norm": "pre"},
    {"positions": "relative", "window": 2, "norm_epsilon": 0.1},
    {"positions": "learned", "max_positions": 30, "window": 3},
    {"positions": "sines_then_cosines", "activation": "swish", "output_bias": True, "bos_id": 0},
    *RECENT.values(),
    {**RECENT["all"], "window": 2, "num_layers": 2, "target_vocab_size": 448, "activation": "glu"},
]
SOURCES = [[5, 6, 7, 8, 9, 10, 11, 12, 13], [14], [15, 16, 17]]


def network(name, model, quantization="float32"):
    return networks.network(name, model.config, plain_weights(model), quantization)


def whole_pass(model, source, prefixes):
    """Keras's log-probabilities of what follows each of `prefixes`, with no cache."""
    logits = np.array(model((np.array([[*source, 3]] * len(prefixes)), np.array(prefixes))))[:, -1]
    if model.config.positions == "sines_then_cosines":  # as in OPUS-MT, whose <pad> is masked
        logits[:, 0] -= 1e4
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.mark.parametrize("settings", CONFIGS, ids=lambda settings: " ".join(map(str, settings.values())))
def test_every_config_steps_as_keras_does_while_the_beam_is_shuffled_and_rows_leave(settings):
    model, rng = small_model(vocab_size=400, **settings), np.random.default_rng(0)
    sources, prefixes = SOURCES, np.full((3, 1, 1), model.config.bos_id)
    caches = [network(name, model).start(sources) for name in NETWORKS]
    for position in range(16):  # long enough for the cache to be pruned
        found = [cache.step(prefixes[:, :, -1])[:, :, : model.config.output_size] for cache in caches]
        if position in (0, 4, 15):
            wanted = [whole_pass(model, *pair) for pair in zip(sources, prefixes, strict=True)]
            np.testing.assert_allclose(found, [wanted] * len(caches), atol=2e-4, rtol=1e-4)
        batch, width, length = prefixes.shape
        parents = rng.integers(width, size=(batch, 4)) + width * np.arange(batch)[:, None]
        new = rng.integers(4, 400, (batch, 4, 1))
        prefixes = np.concatenate([prefixes.reshape(-1, length)[parents], new], axis=2)
        for cache in caches:
            cache.reorder(parents, np.array([0, 2]) if position == 2 else None)
        if position == 2:
            sources, prefixes = sources[::2], prefixes[::2]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_equals_that_of_keras(name):
    graph, x = (
        GraphBuilder({}),
        np.random.default_rng(0).normal(0, 3, (2, 30, 8)).astype("float32"),
    )
    graph.output("y", graph.activate(name, graph.input("x", "float32", *x.shape), 8), "B", "Q", "W")
    (found,) = onnxruntime.InferenceSession(graph.finish().model).run(None, {"x": x})
    np.testing.assert_allclose(found, keras.activations.get(name)(keras.ops.array(x)), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("width", "count", "blocks"), [(1, 1, 3), (1, 4, 1), (4, 4, 9), (16, 16, 2)])
def test_searching_by_blocks_finds_the_likeliest(width, count, blocks):
    rng = np.random.default_rng(0)
    so_far, log_probs = rng.normal(size=(5, width)), rng.normal(size=(5, width, blocks * BLOCK))
    log_probs[0, 0, ::blocks] += 9  # all in one block
    totals = (so_far[:, :, None] + log_probs).reshape(5, -1)
    best, parents, ids = likeliest(so_far, log_probs, count)
    assert np.array_equal(parents * blocks * BLOCK + ids, np.argsort(-totals)[:, :count])
    assert np.array_equal(best, -np.sort(-totals)[:, :count])


@pytest.mark.parametrize("name", NETWORKS)
def test_in_int8_a_row_is_close_to_exact_and_blind_to_a_far_larger_neighbour(name):
    model = small_model(vocab_size=400, d_model=32, d_ff=64)
    table = model.embedding.table.numpy() / 4
    table[14] *= 1000
    model.embedding.table.assign(table)
    rounded, target = network(name, model, "int8"), [[20, 21, 22]]
    alone = rounded.read(SOURCES[2:], target, "states")[1][0]
    beside = rounded.read([[14] * 3, SOURCES[2]], target * 2, "states")[1][1]
    exact = network(name, model).read(SOURCES[2:], target, "states")[1][0]
    np.testing.assert_allclose(alone, beside, atol=1e-5)
    assert 0 < (alone - exact).std() < 0.2 * exact.std()
