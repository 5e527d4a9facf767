import contextlib
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from keras_transformer.errors import Adapted
from keras_transformer.server.app import Server
from tests.bert.support import PIECES, SECONDS, TEXTS, assert_close, publish, small_bert
from tests.decoding.allow_list import forbidden_ops
from tests.model.support import two_replicas
from tests.server.support import connect
from tests.support import ROOT


@contextlib.contextmanager
def session_of(version):
    """Loads as TF Serving does, which does not check ranks either."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(version)).signature_def

        def run(name="serving_default", **inputs):
            signature = signatures[name]
            feeds = {signature.inputs[key].name: np.array(value, object) for key, value in inputs.items()}
            return session.run({key: info.name for key, info in signature.outputs.items()}, feeds)

        yield run


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    bert = small_bert(labels=["größer", "kleiner", "gleich"], dropout=0.5)
    return bert, bert.export(tmp_path_factory.mktemp("classifier"), max_length=16)


def test_a_classifier_runs_in_a_tf1_session_on_ops_that_tf_serving_has(classifier):
    bert, version = classifier
    assert forbidden_ops(version) == set()
    wanted = [keras.ops.softmax(bert(bert.tokenize(*sides))).numpy() for sides in ([TEXTS], [TEXTS, SECONDS])]
    with session_of(version) as run:
        found = run(text=[*TEXTS, "dog " * 9999, b"\xff\xfe"])
        assert_close(found["probabilities"][:4], wanted[0])
        assert [label.decode() for label in found["label"][:4]] == [
            bert.config.labels[n] for n in wanted[0].argmax(1)
        ]
        assert found["truncated"].tolist() == [False] * 4 + [True, False]
        assert_close(run("pair", text=TEXTS, second=SECONDS)["probabilities"], wanted[1])
        assert run(text=[])["probabilities"].shape == (0, 3)


def test_it_serves_over_grpc_whatever_the_ranks(classifier):
    bert, version = classifier
    wanted = keras.ops.softmax(bert(bert.tokenize(TEXTS[:2], [SECONDS[0], ""]))).numpy()
    inputs = {"text": tf.make_tensor_proto([TEXTS[:2]]), "second": tf.make_tensor_proto(SECONDS[0])}
    with Server("bert", version.parent) as server, connect(server.address) as stubs:
        reply = stubs.Predict(
            PredictRequest(model_spec={"name": "bert", "signature_name": "pair"}, inputs=inputs)
        )
    assert_close(tf.make_ndarray(reply.outputs["probabilities"]), wanted)


def test_an_encoder_from_replicas_in_half_precision_exports_embeddings_as_the_next_version(tmp_path):
    with two_replicas().scope():
        bert = small_bert(dtype="mixed_bfloat16")
    (tmp_path / "4").mkdir()
    version = bert.export(tmp_path)
    assert version == tmp_path / "5" and forbidden_ops(version) == set()
    plain = small_bert()
    wanted = {name: value.numpy()[0] for name, value in plain(plain.tokenize(TEXTS[:1])).items()}
    with session_of(version) as run:
        found = run(text=TEXTS)
    assert_close(found["embedding"][0], wanted["sequence"].mean(axis=0))
    assert_close(found["pooled"][0], wanted["pooled"])


def test_the_example_learns_and_exports(tmp_path, monkeypatch):
    publish(tmp_path / "bert", spread=0.1, num_hidden_layers=1, hidden_size=16)
    rng = np.random.default_rng(0)
    rows = [
        f"{word}\t{' '.join(rng.permutation([word, *rng.choice(PIECES[5:13], 3)]))}\n"
        for word in ["good", "bad"] * 160
    ]
    (tmp_path / "reviews.tsv").write_text("".join(rows))
    arguments = [tmp_path / "reviews.tsv", tmp_path / "out", "--model", tmp_path / "bert", "--rate", 0.01]
    monkeypatch.setattr("sys.argv", ["example", *map(str, arguments)])
    with pytest.warns(Adapted, match="the classifier"):
        runpy.run_path(str(ROOT / "pipelines/examples/bert_classifier.py"))
    with session_of(tmp_path / "out/1") as run:
        found = run(text=["A good dog runs", "the cat sings bad"])
    assert found["label"].tolist() == [b"good", b"bad"] and found["probabilities"].max(axis=1).min() > 0.8
