"""TF Serving's gRPC contract, through the stock stubs. `make protocol-test` runs it against the real one."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis.classification_pb2 import ClassificationRequest
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from keras_transformer.server.app import Server
from keras_transformer.server.core.saved_model import SessionRunner
from keras_transformer.server.core.servable import Servable
from tests.server.plain_http import BASE, answer
from tests.server.support import NUMBERS, PATIENCE, connect, embedded_only, fails_with, request, strings


@pytest.fixture(scope="module")
def stubs(server):
    with connect(server.address) as stubs:
        yield stubs


def test_predict_answers_in_repeated_fields_and_names_what_answered(stubs):
    response = stubs.Predict(request(text=["süd", "a longer sentence"]))

    assert response.outputs["translation"] == strings(
        [2], string_val=["SÜD!".encode(), b"A LONGER SENTENCE!"]
    )
    assert response.outputs["score"].float_val == [-4, -17]
    assert response.outputs["truncated"].bool_val == [False, True]
    spec = response.model_spec
    assert (spec.name, spec.signature_name, spec.version.value) == ("ende", "serving_default", 7)


def test_numeric_outputs_keep_their_type_and_value(stubs):
    outputs = stubs.Predict(request("numbers", text=["3", "5"], scale=np.float32([2, 4]))).outputs

    for name in NUMBERS:
        array = tf.make_ndarray(outputs[name])
        assert (array.dtype.name, array.tolist(), outputs[name].tensor_content) == (name, [6, 20], b"")


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (strings([2], tensor_content=b"\x02\x01abc"), [b"AB!", b"C!"]),
        (strings([3], string_val=[b"a", b"b"]), [b"A!", b"B!", b"B!"]),
        (strings([0]), []),
        (strings([], string_val=[b"a"]), [b"A!"]),
        (strings([1, 2], string_val=[b"a", b"b"]), [b"A!", b"B!"]),
    ],
    ids=["packed", "last value repeats", "no rows", "scalar", "matrix"],
)
def test_any_encoding_and_shape_reaches_the_graph(stubs, tensor, expected):
    output = stubs.Predict(request(text=tensor)).outputs["translation"]
    assert (output.string_val, output.tensor_shape.dim) == (expected, tensor.tensor_shape.dim)


def test_messages_may_exceed_the_grpc_default_of_4_mib(stubs):
    assert stubs.translate("a" * 5_000_000) == "A" * 5_000_000 + "!"


def test_output_filter(stubs):
    assert list(stubs.Predict(request(text=["a"], output_filter=["score"])).outputs) == ["score"]


def test_a_version_can_be_asked_for(stubs):
    assert stubs.translate("a", version={"value": 7}) == "A!"


@embedded_only
def test_signature_defaults_fill_in_missing_inputs(base_path, start):
    path = base_path / "1" / "saved_model.pb"
    model = SavedModel.FromString(path.read_bytes())
    model.meta_graphs[0].signature_def["numbers"].defaults["scale"].CopyFrom(tf.make_tensor_proto([10.0]))
    path.write_bytes(model.SerializeToString())
    stubs = start()

    assert stubs.Predict(request("numbers", text=["3"])).outputs["int32"].int_val == [30]
    assert stubs.Predict(request("numbers", text=["3"], scale=[2.0])).outputs["int32"].int_val == [6]


BAD_REQUESTS = {
    "no model_spec": (PredictRequest(), "INVALID_ARGUMENT", "ModelSpec"),
    "empty name": (request(text=["a"], spec={"name": ""}), "INVALID_ARGUMENT", "ModelSpec"),
    "unknown model": (request(text=["a"], spec={"name": "enfr"}), "NOT_FOUND", "This server has: ende"),
    "version on disk only": (
        request(text=["a"], spec={"version": {"value": 2}}),
        "NOT_FOUND",
        "Available: 7",
    ),
    "version zero": (request(text=["a"], spec={"version": {"value": 0}}), "NOT_FOUND", "no version 0"),
    "label": (request(text=["a"], spec={"version_label": "stable"}), "INVALID_ARGUMENT", "stable"),
    "label on unknown model": (
        request(spec={"name": "x", "version_label": "y"}),
        "INVALID_ARGUMENT",
        "label",
    ),
    "unknown signature": (request("sing", text=["a"]), "FAILED_PRECONDITION", "serving_default"),
    "missing input": (request(), "INVALID_ARGUMENT", "Missing: ['text']"),
    "extra input": (request(text=["a"], beam=[1]), "INVALID_ARGUMENT", "Extra: ['beam']"),
    "mistyped input": (request(text=[1]), "INVALID_ARGUMENT", "DT_STRING, not DT_INT32"),
    "unknown dtype": (request(text=TensorProto(dtype=999)), "INVALID_ARGUMENT", "not 999"),
    "negative shape": (request(text=strings([-2])), "INVALID_ARGUMENT", "cannot be parsed"),
    "short content": (
        request(text=strings([2], tensor_content=b"\x09")),
        "INVALID_ARGUMENT",
        "cannot be parsed",
    ),
    "unknown output": (request(text=["a"], output_filter=["x"]), "INVALID_ARGUMENT", "['x']"),
    "repeated output": (request(text=["a"], output_filter=["score"] * 2), "INVALID_ARGUMENT", "twice"),
}


@pytest.mark.parametrize(("message", "code", "text"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_bad_requests(stubs, message, code, text):
    with fails_with(code, text):
        stubs.Predict(message)


def test_a_run_that_outlasts_the_deadline(stubs, gate):
    with fails_with("DEADLINE_EXCEEDED"):
        stubs.Predict(request("gated", gate=str(gate)), timeout=0.2)
    assert stubs.translate("a") == "A!"


OVER_THE_LIMITS = {
    "rows": (lambda: request(text=["a"] * 1001), "INVALID_ARGUMENT", "limit of 1,000"),
    "rows of the wrong rank": (lambda: request(text=[["a"] * 1001]), "INVALID_ARGUMENT", "limit of 1,000"),
    "repeated rows": (lambda: request(text=strings([10**12])), "INVALID_ARGUMENT", "limit of 1,000"),
    "repeated columns": (lambda: request("table", text=strings([1, 10**12])), "INVALID_ARGUMENT", "fewer"),
    "text": (lambda: request(text=["a" * (8 * 2**20 + 1)]), "INVALID_ARGUMENT", "8,388,608 bytes"),
    "message": (lambda: request(text=["a" * 2**20] * 32), "RESOURCE_EXHAUSTED", "33554432"),
}


@embedded_only
@pytest.mark.parametrize(("make", "code", "text"), OVER_THE_LIMITS.values(), ids=OVER_THE_LIMITS)
def test_limits(stubs, make, code, text):
    with fails_with(code, text):
        stubs.Predict(make())
    assert len(stubs.Predict(request(text=["a"] * 1000)).outputs["score"].float_val) == 1000


@embedded_only
def test_what_no_client_should_send_is_refused_and_not_logged(stubs, caplog):
    with fails_with("INVALID_ARGUMENT", "not a PredictRequest"):
        stubs.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(b"\xff my diary")
    with fails_with("INVALID_ARGUMENT", "dense"):
        stubs.Predict(request("__saved_model_init_op"))
    assert not caplog.text


@embedded_only
def test_graph_errors_keep_their_code_and_hold_no_stack_trace(stubs, tmp_path):
    with fails_with("INVALID_ARGUMENT", "could not correctly convert string: three") as caught:
        stubs.Predict(request("numbers", text=["three"], scale=[1.0]))
    assert ".py" not in caught.value.details()
    (tmp_path / "file").touch()
    with fails_with("FAILED_PRECONDITION", "Not a directory"):
        stubs.Predict(request("gated", gate=str(tmp_path / "file")), timeout=PATIENCE)


@embedded_only
def test_long_errors_are_cut_between_characters(stubs):
    with fails_with("NOT_FOUND") as caught:
        stubs.translate("a", name="€" * 5000)
    assert (
        caught.value.details()
        == f"Servable not found for request: no model is named '{'€' * 324}...TRUNCATED"
    )
    with fails_with("NOT_FOUND") as caught:
        stubs.translate("a", name="x" + "€" * 5000)
    assert (
        caught.value.details()
        == f"Servable not found for request: no model is named 'x{'€' * 324}...TRUNCATED"
    )


@embedded_only
def test_the_deadline_stops_the_graph(stubs, gate, monkeypatch):
    ended, run = threading.Event(), SessionRunner.run

    def watched_run(*arguments):
        try:
            return run(*arguments)
        finally:
            ended.set()

    monkeypatch.setattr(SessionRunner, "run", watched_run)
    with fails_with("DEADLINE_EXCEEDED"):
        stubs.Predict(request("gated", gate=str(gate)), timeout=1)
    assert ended.wait(PATIENCE)


@embedded_only
def test_an_unexpected_error_is_logged_without_its_message(stubs, monkeypatch, caplog):
    def fail(_self, message, _limits):
        raise KeyError(message.inputs["text"].string_val[0])

    monkeypatch.setattr(Servable, "read", fail)
    with fails_with("INTERNAL", "KeyError"):
        stubs.translate("my diary")
    assert "KeyError" in caplog.text
    assert "diary" not in caplog.text


def test_metadata_holds_every_signature_unfiltered(stubs, exclaiming):
    response, served = stubs.metadata(), SignatureDefMap()
    saved = SavedModel.FromString((exclaiming / "saved_model.pb").read_bytes()).meta_graphs[0]

    assert response.metadata["signature_def"].Unpack(served)
    assert dict(served.signature_def) == dict(saved.signature_def)
    assert (response.model_spec.name, response.model_spec.version.value) == ("ende", 7)


@embedded_only
def test_the_metadata_of_a_ragged_signature_is_whole(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path / "1"))
    path = tmp_path / "1" / "saved_model.pb"
    model = SavedModel.FromString(path.read_bytes())
    signatures = model.meta_graphs[0].signature_def
    with tf.Graph().as_default():
        info = tf.compat.v1.saved_model.build_tensor_info(tf.ragged.constant([[1], []]))
    signatures["ragged"].outputs["y"].CopyFrom(info)
    path.write_bytes(model.SerializeToString())
    with Server("ende", tmp_path, rest_port=0) as server, connect(server.address) as stubs:
        served = SignatureDefMap.FromString(stubs.metadata().metadata["signature_def"].value)
        over_rest = answer(server.rest_address, f"{BASE}/metadata")["metadata"]["signature_def"]
    assert dict(served.signature_def) == dict(signatures) and info.HasField("composite_tensor")
    assert over_rest == MessageToDict(
        served, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def test_metadata_errors(stubs):
    for fields in ([], ["other"], ["signature_def", "other"]):
        with fails_with("INVALID_ARGUMENT", "metadata_field"):
            stubs.metadata(fields)
    with fails_with("INVALID_ARGUMENT", "ModelSpec"):
        stubs.GetModelMetadata(GetModelMetadataRequest(metadata_field=["signature_def"]))
    with fails_with("NOT_FOUND"):
        stubs.metadata(version={"value": 2})


def test_status_ignores_labels(stubs):
    for spec in ({}, {"version": {"value": 7}}, {"version_label": "any"}):
        assert stubs.states(**spec) == [(7, "AVAILABLE")]
    (status,) = stubs.statuses()
    assert status.HasField("status")
    assert status.status.error_code == 0


def test_status_errors(stubs):
    with fails_with("INVALID_ARGUMENT"):
        stubs.GetModelStatus(GetModelStatusRequest())
    for spec in ({"name": ""}, {"name": "enfr"}, {"version": {"value": 2}}):
        with fails_with("NOT_FOUND"):
            stubs.statuses(**spec)


@embedded_only
def test_other_methods_are_unimplemented(stubs):
    with fails_with("UNIMPLEMENTED"):
        stubs.Classify(ClassificationRequest())


@embedded_only
def test_health(stubs):
    check = HealthStub(stubs.channel).Check
    for service in ("", "tensorflow.serving.PredictionService", "tensorflow.serving.ModelService"):
        assert check(HealthCheckRequest(service=service)).status == HealthCheckResponse.SERVING
    with fails_with("NOT_FOUND"):
        check(HealthCheckRequest(service="other"))


@embedded_only
def test_reflection_is_enough_to_call_predict(stubs):
    database = ProtoReflectionDescriptorDatabase(stubs.channel)
    pool = DescriptorPool(database)
    assert {pool.FindServiceByName(name).name for name in database.get_services()} == {
        *("PredictionService", "ModelService", "Health", "ServerReflection")
    }

    method = pool.FindServiceByName("tensorflow.serving.PredictionService").methods_by_name["Predict"]
    sent, received = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    assert sent is not PredictRequest
    predict = stubs.channel.unary_unary(
        f"/{method.containing_service.full_name}/Predict", sent.SerializeToString, received.FromString
    )
    text = {"dtype": "DT_STRING", "string_val": [b"a"]}
    response = predict(sent(model_spec={"name": "ende"}, inputs={"text": text}))
    assert response.outputs["translation"].string_val == [b"A!"]
