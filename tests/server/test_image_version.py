"""Each kind of export, in TensorFlow's C++ loader at the version that TF Serving's image is built from."""

import shutil
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_transformer import Translator
from keras_transformer.inference.signatures import DIRECTIONS, SIGNATURES, directions_answer
from tests.bert.support import SECONDS, TEXTS, small_bert
from tests.decoding.support import run_signature
from tests.server.image import LOADER, VERSION, WHEELS
from tests.server.loader import (
    Loader,
    Refused,
    assert_a_deadline_stops_the_search,
    share_done_after_a_deadline,
)
from tests.server.support import request, write_warmup
from tests.server.translations import assert_same, columns
from tests.support import unavailable

WORDS = {"text": np.array([b"a", b"b"], object)}


@pytest.fixture(scope="module", autouse=True)
def built():
    if not LOADER.exists():
        unavailable(f"needs Linux, a C++ compiler and TensorFlow {VERSION}: make serving-loader")


def assert_equal_to_python(loader, translator, **tolerance):
    for signature, names in SIGNATURES.items():
        inputs = columns(names)
        assert_same(
            loader.predict(signature, inputs), run_signature(translator, signature, inputs), **tolerance
        )
    found = loader.predict(DIRECTIONS, WORDS)[DIRECTIONS]
    assert found.tolist() == [directions_answer(translator.engine.directions)] * 2


def test_a_trained_model_stops_at_a_deadline_and_then_answers_as_python_does(trained, translator):
    with Loader(trained / "export/1") as loader:
        assert_a_deadline_stops_the_search(loader)
        assert_equal_to_python(loader, translator)


@pytest.mark.filterwarnings("ignore::keras_transformer.errors.Adapted")
def test_an_imported_model(tmp_path):
    from tests.pretrained import models

    models.marian(tmp_path / "marian")
    imported = Translator.from_pretrained(tmp_path / "marian")
    with Loader(imported.export(tmp_path / "export")) as loader:
        assert_equal_to_python(loader, imported)


def test_a_bert(tmp_path):
    bert = small_bert(labels=["größer", "kleiner", "gleich"])
    with Loader(bert.export(tmp_path)) as loader:
        for signature, sides in ("serving_default", [TEXTS]), ("pair", [TEXTS, SECONDS]):
            encoded = [np.array([text.encode() for text in side], object) for side in sides]
            found = loader.predict(signature, dict(zip(("text", "second"), encoded, strict=False)))
            wanted = tf.nn.softmax(bert(bert.tokenize(*sides))).numpy()
            labels = np.char.encode(bert.config.labels)[wanted.argmax(1)]
            assert_same(
                found, {"probabilities": wanted, "label": labels, "truncated": np.zeros(len(TEXTS), bool)}
            )


# The rest shows that these checks can fail, on a model of one op.


def save_toy(folder, compute=tf.strings.upper):
    function = tf.function(
        lambda text: {"out": compute(text)}, [tf.TensorSpec([None], tf.string)], autograph=False
    )
    tf.saved_model.save(tf.Module(), str(folder), {"serving_default": function, "other": function})
    write_warmup(folder, [request(text=["a"])])
    return folder


@pytest.fixture(scope="module")
def saved_toy(tmp_path_factory):
    return save_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def toy(saved_toy, tmp_path):
    return shutil.copytree(saved_toy, tmp_path / "toy")


def change_the_op(toy, change):
    saved = SavedModel.FromString((toy / "saved_model.pb").read_bytes())
    for function in saved.meta_graphs[0].graph_def.library.function:
        for node in function.node_def:
            if node.op == "StringUpper":
                change(node)
    (toy / "saved_model.pb").write_bytes(saved.SerializeToString())


def assert_does_not_load(version, reason):
    with pytest.raises(Refused, match=reason), Loader(version):
        pass


def test_the_program_has_the_images_version_and_no_python_and_wants_every_signature_called(toy):
    with pytest.raises(AssertionError, match=r"answered no request: other\n"), Loader(toy) as loader:
        answer = loader.predict("", WORDS)
        libraries = [Path(one.path) for one in loader.process.memory_maps() if ".so" in one.path]
    assert answer["out"].tolist() == [b"A", b"B"]
    versions = [loader.tensorflow_version, *(one.version for one in distributions(path=[str(WHEELS)]))]
    assert [one.rpartition(".")[0] for one in versions] == [VERSION.rpartition(".")[0]] * 3
    assert not [path for path in libraries if "python" in path.name or "pywrap" in path.name]
    tensorflows = [path for path in libraries if "tensorflow" in str(path)]
    assert len(tensorflows) == 2 + 23  # its own two, and those of the text ops
    assert all(path.is_relative_to(WHEELS.resolve()) for path in tensorflows)


@pytest.mark.parametrize(
    ("requests", "reason"),
    [
        ([request(text=["a"]), request("absent", text=["a"])], "FAILED_PRECONDITION: Warm-up record 2"),
        ([request(words=["a"])], "INVALID_ARGUMENT: Warm-up record 1"),
        ([request(text=["a"])] * 1001, "record 1001: There are too many"),
    ],
)
def test_a_bad_warm_up_request_fails_the_load(toy, requests, reason):
    shutil.rmtree(toy / "assets.extra")
    write_warmup(toy, requests)
    assert_does_not_load(toy, reason)


def test_a_warm_up_file_that_is_cut_short_fails_the_load(toy):
    path = toy / "assets.extra/tf_serving_warmup_requests"
    path.write_bytes(path.read_bytes()[:-1])
    assert_does_not_load(toy, "DATA_LOSS: Warm-up record 1")


def test_an_op_that_the_image_lacks_fails_the_load(toy):
    change_the_op(toy, lambda node: setattr(node, "op", "Addons>GatherTree"))
    assert_does_not_load(toy, "not registered 'Addons>GatherTree'")


@pytest.mark.parametrize(
    ("compute", "reason"),
    [
        (lambda text: tf.py_function(len, [text], tf.int32), "EagerPyFunc"),
        (
            lambda text: tf.function(tf.square, jit_compile=True)(tf.strings.length(text)),
            "XLA compilation disabled",
        ),
    ],
)
def test_python_or_xla_in_the_graph_fails_the_load(tmp_path, compute, reason):
    assert_does_not_load(save_toy(tmp_path, compute), reason)


def test_an_attribute_of_a_later_tensorflow_is_noticed(toy):
    change_the_op(toy, lambda node: setattr(node.attr["later"], "b", True))
    with pytest.raises(AssertionError, match="NodeDef mentions attr"), Loader(toy) as loader:
        loader.predict("serving_default", WORDS)
        loader.predict("other", WORDS)


def test_a_run_that_outlasts_its_deadline_is_noticed(tmp_path):
    """One op cannot be stopped, so this run gets its error only when its work is done."""

    def one_long_op(text):
        side = 1000 * tf.size(text) - 999  # The warm-up, with one text, is quick.
        return tf.linalg.svd(tf.random.stateless_normal([side, side], [1, 2]), compute_uv=False)

    with Loader(save_toy(tmp_path, one_long_op)) as loader:
        assert share_done_after_a_deadline(loader, "serving_default", WORDS) > 0.5  # and not a fifth
        loader.predict("other", {"text": WORDS["text"][:1]})
