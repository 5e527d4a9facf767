"""A real export, served with serving/'s flags and config files, against the same model in Python.

The server is `serve`, except in `make protocol-test`, where it is TF Serving's image.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from keras_transformer import Client
from keras_transformer.inference.signatures import SIGNATURES
from keras_transformer.server.core.config import read_batching, read_metrics_path
from tests.decoding.support import run_signature
from tests.server.image import FLAGS, SERVING
from tests.server.plain_http import BASE, answer, fetch
from tests.server.support import OTHER_REST, OTHER_SERVER, PATIENCE, connect, fails_with, request, serving
from tests.server.translations import assert_same, columns
from tests.support import lines


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    if OTHER_SERVER:
        yield SimpleNamespace(address=OTHER_SERVER, rest_address=OTHER_REST)
        return
    # Only the paths that a container would mount are changed.
    configs = tmp_path_factory.mktemp("configs")
    for file in SERVING.glob("*.config"):
        (configs / file.name).write_text(file.read_text().replace("/models/ende", str(trained / "export")))
    flags = [flag.replace("/etc/tensorflow-serving", str(configs)) for flag in FLAGS]
    with serving("-m", "keras_transformer", "serve", *flags) as server:
        yield server


@pytest.fixture
def stubs(server):
    with connect(server.address) as stubs:
        yield stubs


def over_grpc(stubs, signature, inputs):
    response = stubs.Predict(request(signature, **inputs), timeout=PATIENCE)
    return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}


def over_rest(server, signature, inputs):
    lists = {
        name: [text.decode() for text in values] if values.dtype == object else values.tolist()
        for name, values in inputs.items()
    }
    outputs = answer(server.rest_address, body={"signature_name": signature, "inputs": lists})["outputs"]
    arrays = {name: np.array(values) for name, values in outputs.items()}
    return {name: np.char.encode(one) if one.dtype.kind == "U" else one for name, one in arrays.items()}


@pytest.mark.parametrize("signature", SIGNATURES)
def test_each_signature_equals_python_over_both_protocols(server, stubs, translator, signature):
    inputs = columns(SIGNATURES[signature])
    wanted = run_signature(translator, signature, inputs)
    assert_same(over_grpc(stubs, signature, inputs), wanted)
    assert_same(over_rest(server, signature, inputs), wanted)


def test_the_client_translates_more_than_a_batch(server, trained, translator):
    texts = lines(trained / "train.en")[: read_batching(SERVING / "batching.config").request_rows + 10]
    with Client(server.address, "ende") as client:
        assert client.translate(texts) == translator.translate(texts)


def test_a_hundred_calls_at_once_need_no_retry(stubs, trained, translator):
    texts = lines(trained / "test.en")
    calls = [stubs.send(text, timeout=PATIENCE) for text in texts]
    found = [call.result().outputs["translation"].string_val[0].decode() for call in calls]
    assert found == translator.translate(texts)


@pytest.mark.parametrize(
    ("signature", "inputs", "code"),
    [
        ("serving_default", {"text": "a"}, "INVALID_ARGUMENT"),
        ("serving_default", {"text": [["a", "b"]]}, "FAILED_PRECONDITION"),
        ("score", {"text": ["a", "b"], "target": ["a"]}, "INVALID_ARGUMENT"),
    ],
    ids=["a scalar", "a table", "too few values"],
)
def test_batching_refuses_shapes_that_the_graph_would_take(stubs, signature, inputs, code):
    with fails_with(code):
        over_grpc(stubs, signature, inputs)


def test_the_readiness_and_metrics_paths(server, stubs):
    stubs.translate("a")
    assert answer(server.rest_address, f"{BASE}/metadata")["model_spec"]["name"] == "ende"
    page = fetch(server.rest_address, read_metrics_path(SERVING / "monitoring.config")).body
    assert b':tensorflow:serving:request_count{model_name="ende"' in page
