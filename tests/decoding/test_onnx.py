"""The ONNX engine against the Keras model, its exports, and how users choose it."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from keras_transformer import Translator
from keras_transformer.engines.architecture import BLOCK
from keras_transformer.engines.cpu.engine import CpuEngine
from keras_transformer.engines.cpu.onnx.builder import GraphBuilder, write_graphs
from keras_transformer.engines.cpu.onnx.network import Cache, Network
from keras_transformer.engines.cpu.search import likeliest
from keras_transformer.engines.cpu.workers import Closed
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import ACTIVATIONS
from keras_transformer.models.weights import plain_weights
from tests.decoding.support import SHORT, run_signature
from tests.model.support import RECENT, NearbyAttention, small_model
from tests.support import ROOT, command, lines, python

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


def network(translator, model, quantization="float32", states=None):
    info = Translator(model, translator.tokenizer).bundle.info
    return Network(write_graphs(info, plain_weights(model), quantization, states), model.config, threads=1)


def whole_pass(model, source, prefixes):
    """Keras's log-probabilities of what follows each of `prefixes`, with no cache."""
    logits = np.array(model((np.array([[*source, 3]] * len(prefixes)), np.array(prefixes))))[:, -1]
    if model.config.positions == "sines_then_cosines":  # as in OPUS-MT, whose <pad> is masked
        logits[:, 0] -= 1e4
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.mark.parametrize("settings", CONFIGS, ids=lambda settings: " ".join(map(str, settings.values())))
def test_every_config_steps_as_keras_does_while_the_beam_is_shuffled_and_rows_leave(translator, settings):
    model, rng = small_model(vocab_size=400, **settings), np.random.default_rng(0)
    sources, prefixes = SOURCES, np.full((3, 1, 1), model.config.bos_id)
    cache = Cache(network(translator, model), sources)
    for position in range(16):  # long enough for the cache to be pruned
        found = cache.step(prefixes[:, :, -1])[:, :, : model.config.output_size]
        if position in (0, 4, 15):
            wanted = [whole_pass(model, *pair) for pair in zip(sources, prefixes, strict=True)]
            np.testing.assert_allclose(found, wanted, atol=2e-4, rtol=1e-4)
        batch, width, length = prefixes.shape
        parents = rng.integers(width, size=(batch, 4)) + width * np.arange(batch)[:, None]
        new = rng.integers(4, 400, (batch, 4, 1))
        prefixes = np.concatenate([prefixes.reshape(-1, length)[parents], new], axis=2)
        cache.reorder(parents, np.array([0, 2]) if position == 2 else None)
        if position == 2:
            sources, prefixes = sources[::2], prefixes[::2]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_equals_that_of_keras(name):
    graph, x = (
        GraphBuilder({}, quantized=False),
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


def test_in_int8_a_row_is_close_to_exact_and_blind_to_a_far_larger_neighbour(translator):
    model = small_model(vocab_size=400, d_model=32, d_ff=64)
    table = model.embedding.table.numpy() / 4
    table[14] *= 1000
    model.embedding.table.assign(table)
    rounded, target = network(translator, model, "int8"), [[20, 21, 22]]
    alone = rounded.read(SOURCES[2:], target, "states")[1][0]
    beside = rounded.read([[14] * 3, SOURCES[2]], target * 2, "states")[1][1]
    exact = network(translator, model).read(SOURCES[2:], target, "states")[1][0]
    np.testing.assert_allclose(alone, beside, atol=1e-5)
    assert 0 < (alone - exact).std() < 0.2 * exact.std()


def test_a_shortlist_gives_the_best_pieces_and_the_end_mark_their_exact_odds(translator):
    model, rng = small_model(vocab_size=3000, d_model=32, output_bias=True), np.random.default_rng(0)
    exact, sample = network(translator, model), rng.integers(4, 20, (2, 200, 3)).tolist()
    fast = network(translator, model, states=exact.read(*sample, "states")[1].reshape(-1, 32))
    wanted, found = (Cache(one, SOURCES).step(np.full((3, 1), 2))[:, 0, :3000] for one in (exact, fast))
    error = found - wanted
    error -= error[:, 3, None]  # each row has its own normaliser
    assert np.abs(error[np.arange(3), wanted.argmax(axis=1)]).max() < 1e-4
    assert all(24 <= count < 30 for count in (np.abs(error) < 1e-4).sum(axis=1))  # the rest are estimates


def test_an_int8_export_says_what_it_costs_and_equals_int8_from_the_folder(trained, translator, tmp_path):
    log = command(
        "export", trained / "model", tmp_path, "--format=onnx", "--quantization=int8", "--fast"
    ).stderr
    assert "changes BLEU by" in log
    assert "--fast has nothing to gain" in log
    texts = lines(trained / "test.en")
    exported, exact = Translator.load(tmp_path).search(texts), translator.search(texts)
    assert exported == Translator.load(trained / "model", quantization="int8").search(texts)
    assert sum(one.text == other.text for one, other in zip(exported, exact, strict=True)) >= 95
    assert max(abs(one.score - other.score) for one, other in zip(exported, exact, strict=True)) > 1e-4


def test_an_export_is_valid_onnx_that_opens_without_our_package(trained, translator):
    session = onnxruntime.InferenceSession(trained / "onnx/1/encoder.onnx")
    mask = np.zeros((1, 1, 2, 2), "float32")
    found = session.run(None, {"ids": np.array([[14, 3]]), "positions": np.arange(2), "mask": mask})
    wanted, _ = network(translator, translator.model).encode([[14]])
    np.testing.assert_allclose(found, list(wanted.values()), atol=1e-5)
    for name in ("encoder", "decoder"):
        onnx.checker.check_model(trained / f"onnx/1/{name}.onnx")


def enlarge_vocabulary(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["model"]["config"]["vocab_size"] = 5_000_000
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "weights.safetensors").write_bytes(b"half"), "safetensors is damaged"),
        (lambda folder: (folder / "tokenizer.model").unlink(), "tokenizer.model is missing"),
        (lambda folder: (folder / "manifest.json").unlink(), "manifest.json is missing"),
        (lambda folder: (folder / "decoder.onnx").unlink(), "decoder.onnx is missing"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (enlarge_vocabulary, "its vocab_size, 5,000,000, fits no weight"),
    ],
)
def test_a_damaged_export_is_named(trained, tmp_path, damage, message):
    damage(shutil.copytree(trained / "onnx/1", tmp_path / "1"))
    with pytest.raises(UserError, match=message):
        Translator.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("model", {"engine": "torch"}, "one of auto, onnx, tensorflow"),
        ("model", {"engine": "onnx", "threads": 0}, "threads is 0"),
        ("model", {"engine": "tensorflow", "quantization": "int8"}, "cannot run int8"),
        ("onnx", {"engine": "tensorflow"}, "an ONNX export"),
        ("onnx", {"quantization": "int8"}, "is an export in float32"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(trained, name, arguments, message):
    with pytest.raises(UserError, match=message):
        Translator.load(trained / name, **arguments)


def test_your_own_attention_falls_back_under_auto_and_is_refused_by_name(translator, tmp_path):
    own = Translator(small_model(vocab_size=400, attention=NearbyAttention), translator.tokenizer)
    own.save(tmp_path)
    assert Translator.load(tmp_path, engine="auto").model.attention_class is NearbyAttention
    with pytest.raises(UserError, match="cannot run your attention class 'tests>NearbyAttention'"):
        Translator.load(tmp_path, engine="onnx")


def test_auto_samples_on_onnx_too_and_saves_and_onnx_by_name_lends_no_model(trained, tmp_path):
    auto, texts = Translator.load(trained / "model", engine="auto"), lines(trained / "test.en")[:20]
    assert isinstance(auto.engine, CpuEngine)
    assert auto.sample(texts, temperature=2) == Translator.load(trained / "onnx").sample(texts, temperature=2)
    auto.save(tmp_path)
    assert Translator.load(tmp_path, engine="onnx").translate(texts) == auto.translate(texts)
    with pytest.raises(UserError, match="without `engine`"):
        Translator.load(tmp_path, engine="onnx").model.summary()


def test_threads_may_share_it_and_a_deadline_or_closing_stops_it(trained, translator):
    shared, texts = Translator.load(trained / "onnx", threads=3), lines(trained / "test.en")
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(shared.translate, [texts[:1], texts[1:60], texts[60:62], texts[62:]])
    assert [text for part in parts for text in part] == translator.translate(texts)
    inputs = {"text": np.array([SHORT.encode()], object)}
    with pytest.raises(TimeoutError):
        run_signature(shared, "serving_default", inputs, timeout=0)
    shared.engine.pool.close()
    with pytest.raises(Closed):
        run_signature(shared, "serving_default", inputs)


def installed_by(requirements):
    """The names of the distributions that pip would install for these, all of which are installed here."""
    found, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        one = waiting.pop()
        if canonicalize_name(one.name) not in found and (
            not one.marker or one.marker.evaluate({"extra": ""})
        ):
            found.add(canonicalize_name(one.name))
            waiting += map(Requirement, metadata.requires(one.name) or ())
    return found


def test_the_commands_work_with_only_what_the_runtime_install_has(trained, translator, tmp_path):
    allowed = installed_by(
        re.findall(r"^\w.*", (ROOT / "requirements-runtime.txt").read_text(), re.MULTILINE)
    )
    hidden = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not allowed & set(map(canonicalize_name, owners))
        and module not in {"keras_transformer", *sys.stdlib_module_names}
    ]
    assert {"keras", "tensorflow"} <= set(hidden)
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    script += "from keras_transformer.cli.main import main; main()"
    corpus = "--source", trained / "test.en", "--target", trained / "test.de"

    def run(*arguments, **options):
        return python("-c", script, *arguments, **options)

    assert run("translate", trained / "model", stdin=SHORT).stdout == translator.translate([SHORT])[0] + "\n"
    assert run("translate", trained / "model", "--sample", stdin=SHORT).stdout.strip()
    assert json.loads(run("evaluate", trained / "model", *corpus, "--json").stdout)["bleu"] > 50
    run("export", trained / "model", tmp_path, "--format=onnx", "--quantization=int8", *corpus)
    assert len(run("score", tmp_path, *corpus).stdout.split()) == 100
    assert "needs Keras" in run("export", trained / "model", tmp_path / "other", status=1).stderr


@pytest.mark.parametrize("name", ["translate", "evaluate", "score"])
def test_by_default_the_commands_import_no_framework(trained, name):
    script = """
import atexit, sys
atexit.register(lambda: print("imported:", {"keras", "tensorflow", "jax", "torch"} & set(sys.modules)))
from keras_transformer.cli.main import main; main()
"""
    corpus = () if name == "translate" else ("--source", trained / "test.en", "--target", trained / "test.de")
    assert python("-c", script, name, trained / "model", *corpus, stdin=SHORT).stdout.endswith(
        "imported: set()\n"
    )
