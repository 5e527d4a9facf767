"""The native kernels on each instruction set, against ONNX Runtime, which test_networks.py holds to Keras.

These need no framework, so that they can also run under the sanitizers and on an emulated Arm processor.
"""

import pickle
import shutil
import sys
import threading
import time

import numpy as np
import pytest

from keras_transformer import Translator
from keras_transformer.engines.cpu.native import library
from keras_transformer.engines.cpu.network import WIDE
from keras_transformer.engines.weights import whole_blocks
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import ACTIVATIONS, GELU_TANH
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.stored import weight_shapes
from tests.decoding.networks import INSTRUCTION_SETS, load, network
from tests.support import ROOT, lines, unavailable

SIZES = {"vocab_size": 333, "num_layers": 2, "d_model": 24, "d_ff": 70, "num_heads": 2}
# Between them, these have widths below, at and between every instruction set's vectors and tiles.
CONFIGS = {
    "paper": {},
    "odd": {"d_model": 13, "d_ff": 5, "num_heads": 5, "d_k": 3, "d_v": 19, "positions": "learned"},
    "tiny": {"d_model": 128, "num_heads": 4, "norm": "pre", "positions": "rotary", "num_key_value_heads": 2},
    "t5": {"d_model": WIDE, "d_k": 64, "d_v": 64, "positions": "relative", "rms_norm": True, "norm": "pre"},
    "wide": {"d_model": WIDE, "d_k": 20, "d_v": 100, "gated": True, "window": 5, "tie_embeddings": False},
    "two vocabularies": {"target_vocab_size": 128, "use_bias": False, "embedding_norm": True},
}
RANDOM = np.random.default_rng(0)
SOURCES, TARGETS = (
    [RANDOM.integers(4, 128, length).tolist() for length in lengths]
    for lengths in ((37, 0, 15, 16, 90), (20, 3, 1, 33, 17))
)
EXPORTS = {
    "version_1/onnx/versions.tar.xz": 2,
    "version_2/exports/onnx.tar.xz": 1,
    "version_2/later_exports/files.tar.xz": 5,
    "version_3/onnx.tar.xz": 1,
}


@pytest.fixture(params=INSTRUCTION_SETS)
def kernels(request):
    return request.param


def random_model(**settings):
    config, random = TransformerConfig(**SIZES | settings), np.random.default_rng(1)

    def weight(name, shape):
        spread = shape[0] ** -0.5 if name.endswith("kernel") else config.d_model**-0.5
        return (random.normal(name.endswith("gamma"), spread, shape)).astype("float32")

    return config, {name: weight(name, shape) for name, shape in weight_shapes(config)}


def read(one, output="states", rows=slice(None)):
    """The log-probabilities and the other output of each pair, flat, and without ONNX's padding."""
    sources, targets = SOURCES[rows], TARGETS[rows]
    found = zip(sources, targets, *one.read(sources, targets, output), strict=True)
    return [
        np.append(
            log_probs[: len(target)],
            other[: len(target), ..., : None if output == "states" else len(source) + 1],
        )
        for source, target, log_probs, other in found
    ]


def test_the_kernels_are_built_and_auto_takes_them(trained):
    if not library.is_built():
        unavailable("The native kernels are not built. They need a C compiler.")
    assert INSTRUCTION_SETS[-1] == "portable"
    assert type(Translator.load(trained / "model").engine.pool.model).__name__ == "NativeModel"


@pytest.mark.parametrize("name", CONFIGS)
def test_states_and_attention_equal_those_of_onnx_runtime(name):
    model = random_model(**CONFIGS[name])
    theirs = network("onnx", *model)
    for output in "states", "attention":
        wanted = np.concatenate(read(theirs, output))
        for kernels in INSTRUCTION_SETS:
            np.testing.assert_allclose(
                np.concatenate(read(network(kernels, *model), output)), wanted, atol=1e-4
            )


@pytest.mark.parametrize("name", CONFIGS)
def test_int8_is_no_further_from_float32_than_on_onnx_runtime(name):
    model = random_model(**CONFIGS[name])
    exact, theirs = (np.concatenate(read(network("onnx", *model, one))) for one in ("float32", "int8"))
    for kernels in INSTRUCTION_SETS:
        ours = np.concatenate(read(network(kernels, *model, "int8")))
        assert 0 < (ours - exact).std() < 1.1 * (theirs - exact).std()


@pytest.mark.parametrize("name", [*ACTIVATIONS, GELU_TANH])
def test_every_activation_equals_that_of_onnx_runtime(name):
    config, weights = random_model(activation=name, num_layers=1)
    for stack in "encoder", "decoder":  # The inputs then reach every piece of a piecewise function.
        weights[f"{stack}.layers.0.feed_forward.inner.kernel"] *= 3
    wanted = np.concatenate(read(network("onnx", config, weights), rows=slice(2)))
    for kernels in INSTRUCTION_SETS:
        found = np.concatenate(read(network(kernels, config, weights), rows=slice(2)))
        np.testing.assert_allclose(found, wanted, atol=2e-4)


@pytest.mark.parametrize("quantization", ["float32", "int8"])
@pytest.mark.parametrize("name", ["odd", "t5"])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(kernels, name, quantization):
    model = *random_model(**CONFIGS[name]), quantization
    one, several = network(kernels, *model), network(kernels, *model, threads=3)

    def searched(on, sources):
        cache, allowed = on.start(sources), np.zeros(whole_blocks(333), bool)
        choice = cache.advance(np.full((len(sources), 1), 2), np.zeros((len(sources), 1)), 3, allowed, 0)
        for _ in range(3):
            cache.reorder(choice.parents, None)
            choice = cache.advance(choice.ids, choice.best, 3, allowed, 0)
        return choice.best

    states, scores = read(several), searched(several, SOURCES)
    for row, source in enumerate(SOURCES):
        np.testing.assert_array_equal(read(one, rows=slice(row, row + 1))[0], states[row])
        np.testing.assert_array_equal(searched(one, [source])[0], scores[row])


@pytest.mark.parametrize("beam_size", [1, 4, 16])
def test_the_kernels_choose_what_sorting_all_continuations_would(kernels, beam_size):
    config, weights = random_model(output_bias=True)
    weights["output_bias"][config.eos_id] = -1
    one, batch = network(kernels, config, weights), len(SOURCES)
    forbidden = (np.arange(whole_blocks(333)) % 3 == 0) | (np.arange(whole_blocks(333)) >= 333)
    choosing, stepping, passed_over = one.start(SOURCES), one.start(SOURCES), 0
    ids, so_far, history = np.full((batch, 1), 2), np.zeros((batch, 1), "float32"), np.zeros((batch, 0), int)
    for _ in range(4):
        choice = choosing.advance(ids, so_far, beam_size, forbidden, most_unseen=3)
        for left in range(choice.unseen, -1, -1):
            history = np.column_stack([history, ids.ravel()])
            totals = so_far[:, :, None] + stepping.step(ids)
            endings, totals = (
                totals[:, :, config.eos_id],
                np.where(forbidden, -np.inf, totals).reshape(batch, -1),
            )
            order = np.argsort(-totals, axis=1, kind="stable")[:, :beam_size]
            parents, ids = np.divmod(order, len(forbidden))
            so_far, parents = (
                np.take_along_axis(totals, order, 1),
                parents + np.arange(batch)[:, None] * endings.shape[1],
            )
            if left:
                assert (endings < so_far[:, -1:]).all()
            else:
                np.testing.assert_array_equal(choosing.history(history.shape[1]), history)
            stepping.reorder(parents, None)
            history = history[parents.ravel()]
        for found, wanted in zip(choice[1:], (endings, so_far, parents, ids), strict=True):
            np.testing.assert_array_equal(found, wanted)
        choosing.reorder(parents, None)
        passed_over += choice.unseen
    assert passed_over or beam_size > 1  # On a slow machine, one wide step may use up a call's time.


def test_the_longest_translation_fits_and_one_more_step_is_refused(kernels):
    config, weights = random_model(positions="relative", num_layers=1, d_model=4, d_ff=4, vocab_size=9)
    cache = network(kernels, config, weights).start([[5] * 512])
    for _ in range(1026):  # It follows the start mark and a language's mark.
        log_probs = cache.step(np.array([[6]]))
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-4)
    with pytest.raises(ValueError, match="length"):
        cache.step(np.array([[6]]))


ALLOWED, ONE = np.zeros(whole_blocks(333), bool), np.array([[5]])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda one: one.start([[333]]),
        lambda one: one.start([[-1]]),
        lambda one: one.start([[5] * 30]),
        lambda one: one.start([]),
        lambda one: one.read([[5]], [[333]], "states"),
        lambda one: one.read([[5]], [[]], "states"),
        lambda one: one.read([[5]], [[5] * 31], "attention"),
        lambda one: one.read([[5]], [[5], [6]], "states"),
        lambda one: one.start([[5]]).step(np.array([[5, 6]])),
        lambda one: one.start([[5]]).reorder(np.array([[1]]), None),
        lambda one: one.start([[5]]).reorder(np.array([[-1]]), None),
        lambda one: one.start([[5]]).reorder(np.zeros((1, 17), int), None),
        lambda one: one.start([[5]]).history(1),
        lambda one: one.start([[5]]).advance(ONE, np.zeros((1, 2)), 4, ALLOWED, 0),
        lambda one: one.start([[5]]).advance(ONE, np.zeros((1, 1)), 17, ALLOWED, 0),
        lambda one: one.start([[5]]).advance(ONE, np.zeros((1, 1)), 4, ALLOWED[:333], 0),
    ],
)
def test_a_wrong_shape_or_index_never_reaches_the_kernels(misuse):
    if not INSTRUCTION_SETS:
        unavailable("The native kernels are not built.")
    with pytest.raises(ValueError, match=r"does not fit|empty"):
        misuse(network("portable", *random_model(positions="learned", max_positions=30)))


@pytest.mark.parametrize("quantization", ["float32", "int8"])
def test_weights_that_have_diverged_give_no_id_outside_the_vocabulary(kernels, quantization):
    config, weights = random_model()
    weights["decoder.layers.0.feed_forward.outer.bias"][:2] = np.nan, np.inf
    cache = network(kernels, config, weights, quantization).start([[5]])
    choice = cache.advance(np.array([[10**9]]), np.zeros((1, 1)), 1, ALLOWED, 5)
    assert 0 <= choice.ids.item() < 333


@pytest.mark.parametrize("options", [{}, {"beam_size": 1}, {"beam_size": 7, "n_best": 3}, {"max_length": 4}])
def test_it_translates_as_onnx_runtime_does(trained, kernels, options):
    texts = lines(trained / "test.en")[:20]
    ours, theirs = (load(trained / "model", one).search(texts, **options) for one in (kernels, "onnx"))
    for found, wanted in zip(ours, theirs, strict=True):
        assert [one.text for one in found.alternatives] == [one.text for one in wanted.alternatives]
        assert (found.score, found.truncated) == (pytest.approx(wanted.score, abs=1e-4), wanted.truncated)


@pytest.mark.parametrize("archive", EXPORTS)
def test_it_runs_the_onnx_exports_of_every_release(tmp_path, archive):
    shutil.unpack_archive(ROOT / "tests/compatibility" / archive, tmp_path, filter="data")
    versions = [path.parent for path in tmp_path.rglob("encoder.onnx")]
    assert len(versions) == EXPORTS[archive]
    for version in versions:
        is_exact = (
            '"int8"' not in (version / "manifest.json").read_text() and "fast" not in version.parent.name
        )
        theirs, *ours = (
            load(version, name).score(["two birds"], ["zwei Vögel"])[0].log_probability
            for name in ("onnx", *INSTRUCTION_SETS)
        )
        assert ours == pytest.approx([theirs] * len(ours), rel=1e-5 if is_exact else 0.02)


def test_a_pickle_runs_on_another_instruction_set(trained, kernels):
    original, texts = load(trained / "model", kernels, quantization="int8"), lines(trained / "test.en")[:3]
    copy = pickle.loads(pickle.dumps(original))
    wanted = load(trained / "model", INSTRUCTION_SETS[0], quantization="int8").search(texts)
    del original
    assert copy.search(texts) == wanted


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS[:1])
def test_other_threads_run_while_the_kernels_do(kernels):
    one, beats, over = network(kernels, *random_model(d_model=64)), [], threading.Event()

    def beat():
        while not over.wait(0.001):
            beats.append(time.perf_counter())

    thread, began, ended, count = threading.Thread(target=beat), 0, 0, 1
    thread.start()
    try:
        while ended - began < 0.3:
            cache, targets = one.start([[5]] * count), [[6] * 1000] * count
            began = time.perf_counter()
            cache.read(targets, "states")
            ended, count = time.perf_counter(), 2 * count
    finally:
        over.set()
        thread.join()
    margin = (ended - began) / 4
    assert any(began + margin < one < ended - margin for one in beats)


def test_an_unknown_instruction_set_is_refused(trained):
    if not INSTRUCTION_SETS:
        unavailable("The native kernels are not built.")
    with pytest.raises(UserError, match=r"KERAS_TRANSFORMER_KERNELS is 'mmx'; it must be one of .*portable"):
        load(trained / "model", "mmx")


@pytest.mark.parametrize("fault", ["missing", "stale"])
def test_without_usable_kernels_auto_takes_onnx_runtime(trained, tmp_path, monkeypatch, fault):
    (tmp_path / "newer.c").write_text("int x;")
    monkeypatch.setattr(library, "_extension", library._extension.__wrapped__)
    if fault == "stale":
        monkeypatch.setattr(library, "_SOURCES", tmp_path)
    else:
        monkeypatch.setitem(sys.modules, "keras_transformer.engines.cpu.native._kernels", None)
    translator = Translator.load(trained / "model")
    assert type(translator.engine.pool.model).__name__ == "OnnxModel"
    assert translator.translate(["She has counted two birds."]) == ["Sie hat zwei Vögel gezählt."]
    with pytest.raises(UserError, match=r"not built\. They need GCC or Clang"):
        Translator.load(trained / "model", engine="native")
