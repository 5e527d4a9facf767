"""Each kind of export, under the TensorFlow and tensorflow-text that TF Serving's image is built from."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keras_transformer import Translator
from keras_transformer.export import saved_model
from keras_transformer.inference.signatures import SIGNATURES
from tests.bert.support import SECONDS, TEXTS, small_bert
from tests.decoding.support import run_signature
from tests.server.image import VERSION, WHEELS
from tests.server.translations import assert_same, columns
from tests.support import python, unavailable

SCRIPT = Path(__file__).with_name("session.py")
TRANSLATIONS = [(name, columns(inputs)) for name, inputs in SIGNATURES.items()]


def warm_up_requests(version):
    """TF Serving refuses a version if one of these fails."""
    records = tf.data.TFRecordDataset(str(version / "assets.extra/tf_serving_warmup_requests"))
    requests = [PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
    return [
        (each.model_spec.signature_name, {name: tf.make_ndarray(one) for name, one in each.inputs.items()})
        for each in requests
    ]


@pytest.fixture
def run_under_image(tmp_path):
    """Warms a version up under the image's wheels, and gives its outputs for each (signature, inputs)."""
    if not (WHEELS / "done").exists():
        unavailable(f"needs TensorFlow {VERSION}: make serving-wheels")

    def run(version, requests):
        asked, answered = tmp_path / "requests", tmp_path / "answers"
        asked.write_bytes(pickle.dumps([*warm_up_requests(version), *requests]))
        done = python("-P", SCRIPT, version, asked, answered, PYTHONPATH=WHEELS)
        assert {one.rpartition(".")[0] for one in done.stdout.split()} == {VERSION.rpartition(".")[0]}
        assert "NodeDef mentions attr" not in done.stderr  # TensorFlow only logs one that it does not know
        return pickle.loads(answered.read_bytes())[-len(requests) :]

    return run


def assert_equal_to_python(answers, translator, **tolerance):
    for found, (signature, inputs) in zip(answers, TRANSLATIONS, strict=True):
        assert_same(found, run_signature(translator, signature, inputs), **tolerance)


def test_a_trained_model(run_under_image, trained, translator):
    assert_equal_to_python(run_under_image(trained / "export/1", TRANSLATIONS), translator)


@pytest.mark.filterwarnings("ignore::keras_transformer.errors.Adapted")
def test_an_imported_model(run_under_image, tmp_path):
    from tests.pretrained import models

    models.marian(tmp_path / "marian")
    imported = Translator.from_pretrained(tmp_path / "marian")
    assert_equal_to_python(run_under_image(imported.export(tmp_path / "export"), TRANSLATIONS), imported)


def test_a_fast_export_in_bfloat16_with_a_shortlist(
    run_under_image, translator, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(saved_model, "LEAST_PIECES", 0)  # this vocabulary is too small to get a shortlist
    fast = []
    version = saved_model.export_saved_model(
        translator.bundle,
        tmp_path / "fast",
        lambda _exact, model: fast.append(Translator.from_engine(model)),
        "bfloat16",
    )
    assert "shortlist" in capsys.readouterr().err
    assert_equal_to_python(run_under_image(version, TRANSLATIONS), *fast, tolerance=0.02)


def test_a_bert(run_under_image, tmp_path):
    bert = small_bert(labels=["größer", "kleiner", "gleich"])
    inputs = {"text": np.array(TEXTS, object), "second": np.array(SECONDS, object)}
    answers = run_under_image(bert.export(tmp_path / "bert"), [("serving_default", inputs), ("pair", inputs)])
    for found, sides in zip(answers, ([TEXTS], [TEXTS, SECONDS]), strict=True):
        wanted = tf.nn.softmax(bert(bert.tokenize(*sides))).numpy()
        labels = np.char.encode(bert.config.labels)[wanted.argmax(1)]
        assert_same(
            found, {"probabilities": wanted, "label": labels, "truncated": np.zeros(len(TEXTS), bool)}
        )
