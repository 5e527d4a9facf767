"""`serve` on an ONNX export, end to end, in a process where no framework can be imported."""

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap

from keras_transformer.inference.signatures import SIGNATURES
from tests.server.plain_http import BASE, answer, fetch
from tests.server.support import connect, publish, serving, wait_until
from tests.support import python

pytestmark = pytest.mark.quick

ABSENT = ["tensorflow", "tensorflow_text", "tensorflow_serving", "keras", "jax", "werkzeug"]
COMMAND = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))
from keras_transformer.cli.main import main
main()
"""
TEXT, GERMAN = "She has counted two birds.", "Sie hat zwei Vögel gezählt."


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("light")
    python("-c", COMMAND, "export", trained / "model", folder / "ende", "--format", "onnx")
    model = f'name: "ende" base_path: "{folder}/ende" model_platform: "tensorflow"'
    (folder / "models").write_text(f"model_config_list {{ config {{ {model} }} }}")
    (folder / "monitoring").write_text('prometheus_config { enable: true path: "/metrics" }')
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = f"--model_config_file={folder}/models", f"--monitoring_config_file={folder}/monitoring"
    with serving("-c", COMMAND, "serve", *flags, "--tensorflow_intra_op_parallelism=1") as server:
        yield server


@pytest.fixture
def stubs(server):
    with connect(server.address) as stubs:
        yield stubs


def test_grpc(stubs):
    assert stubs.translate(TEXT) == GERMAN
    assert stubs.states()[-1] == (1, "AVAILABLE")
    signatures = SignatureDefMap()
    assert stubs.metadata().metadata["signature_def"].Unpack(signatures)
    assert set(signatures.signature_def) == {*SIGNATURES, "directions"}
    assert HealthStub(stubs.channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
    reflected = DescriptorPool(ProtoReflectionDescriptorDatabase(stubs.channel))
    assert "Predict" in reflected.FindServiceByName("tensorflow.serving.PredictionService").methods_by_name


def test_rest_and_metrics(server):
    [row] = answer(server.rest_address, body={"instances": [TEXT]})["predictions"]
    assert row["translation"] == GERMAN
    assert answer(server.rest_address, f"{BASE}/metadata")["model_spec"]["version"] == "1"
    assert b'request_count{model_name="ende",status="OK"}' in fetch(server.rest_address, "/metrics").body


def test_libretranslate_and_the_playground(server):
    asked = {"q": f"<p>{TEXT}</p>", "source": "en-US", "target": "de", "format": "html"}
    assert answer(server.rest_address, "/translate", asked) == {"translatedText": f"<p>{GERMAN}</p>"}
    assert fetch(server.rest_address, "/").status == 200
    found = answer(server.rest_address, "/playground/translate", {"model": "ende", "sentences": [TEXT]})
    assert found["sentences"][0]["text"] == GERMAN


def test_a_saved_model_is_refused_with_the_remedy_while_the_old_version_serves(stubs, folder, tmp_path):
    (tmp_path / "saved_model.pb").touch()
    publish(tmp_path, folder / "ende", 2)
    wait_until(lambda: stubs.states() == [(2, "END"), (1, "AVAILABLE")])
    message = stubs.statuses()[0].status.error_message
    assert "needs TensorFlow" in message and "--format onnx" in message
    assert stubs.translate(TEXT) == GERMAN
