"""A small hand-made SavedModel, and the stock stubs to call it with."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from keras_transformer.inference.signatures import INPUT_TYPES, SIGNATURES
from tests.support import environment

# With these, the protocol tests call a server that has the models of `python -m tests.server.support FOLDER`.
OTHER_SERVER, OTHER_REST = os.environ.get("TEST_GRPC_ADDRESS"), os.environ.get("TEST_REST_ADDRESS")
embedded_only = pytest.mark.skipif(bool(OTHER_SERVER), reason="it is about the embedded server")

PATIENCE = 120  # seconds; reached only when a test is failing
NUMBERS = (
    "int8",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float64",
    "complex64",
)


def _rows(dtype=tf.string):
    return tf.TensorSpec([None], dtype)


class Shouter(tf.Module):
    """Translates into capitals, and ends with a mark that tells versions apart."""

    def __init__(self, mark):
        self.mark = tf.Variable(mark)

    @tf.function(input_signature=[_rows()])
    def serving_default(self, text):
        length = tf.strings.length(text)
        return {
            "translation": tf.strings.upper(text, "utf-8") + self.mark,
            "score": -tf.cast(length, tf.float32),
            "truncated": length > 10,
        }

    @tf.function(input_signature=[_rows(INPUT_TYPES[name]) for name in SIGNATURES["beam_search"]])
    def beam_search(
        self, text, beam_size, max_length, no_repeat_ngram, length_penalty, split, target_prefix, glossary
    ):
        """Its second-best translation is the options that it was given."""
        best = self.serving_default(text)
        options = [tf.as_string(beam_size), tf.as_string(max_length), tf.as_string(length_penalty, 1)]
        return {
            "translations": tf.stack([best["translation"], tf.strings.join(options, " ")], 1),
            "scores": tf.stack([best["score"], best["score"] - 1], 1),
            "count": tf.fill(tf.shape(text), 2),
            "truncated": best["truncated"],
        }

    @tf.function(input_signature=[_rows(), _rows(tf.float32)])
    def numbers(self, text, scale):
        value = tf.strings.to_number(text) * scale
        return {name: tf.cast(value, name) for name in NUMBERS}

    @tf.function(input_signature=[_rows()])
    def distinct(self, text):
        """Declares a row for each row, and may give fewer."""
        return {"text": tf.unique(text).y}

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.string)])
    def table(self, text):
        return {"text": text + self.mark}

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)])
    def gated(self, gate):
        """Says that it has begun, then runs until a file lets it finish."""
        with tf.control_dependencies([tf.io.write_file(gate + "/entered", "")]):
            exit_ = tf.identity(gate + "/open")
        while tf.size(tf.io.matching_files(exit_)) == 0:
            exit_ = tf.identity(exit_)
        with tf.control_dependencies([exit_]):
            return {"mark": tf.identity(self.mark)}


def save_model(folder, mark):
    model = Shouter(mark)
    names = ("serving_default", "beam_search", "numbers", "distinct", "table", "gated")
    tf.saved_model.save(model, str(folder), signatures={name: getattr(model, name) for name in names})
    return folder


def publish(model, base_path, name, change=lambda folder: None):
    """Copy `model` in as a version, atomically, after `change` has had its way with the copy."""
    scratch = shutil.copytree(model, base_path / "incoming")
    change(scratch)
    return scratch.rename(base_path / str(name))


def publish_fixed(exclaiming, asking, base_path):
    """Version 7 is served, beside a lower one and a folder that is no version."""
    publish(asking, base_path, "2")
    publish(exclaiming, base_path, "007")
    publish(asking, base_path, "9.partial")
    return base_path


def write_warmup(folder, requests):
    path = folder / "assets.extra" / "tf_serving_warmup_requests"
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for each in requests:
            writer.write(PredictionLog(predict_log={"request": each}).SerializeToString())
    return path


def request(signature="", *, spec=None, output_filter=(), **inputs):
    protos = {
        name: tf.make_tensor_proto(value) if isinstance(value, str | list | np.ndarray) else value
        for name, value in inputs.items()
    }
    model_spec = {"name": "ende", "signature_name": signature, **(spec or {})}
    return PredictRequest(model_spec=model_spec, inputs=protos, output_filter=output_filter)


def strings(shape, **fields):
    return TensorProto(dtype="DT_STRING", tensor_shape={"dim": [{"size": n} for n in shape]}, **fields)


def wait_until(condition):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.01)


@contextmanager
def fails_with(code, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value.details()
    assert OTHER_SERVER or text in caught.value.details()  # the wording is each server's own


class Stubs(PredictionServiceStub, ModelServiceStub):
    def __init__(self, channel):
        PredictionServiceStub.__init__(self, channel)
        ModelServiceStub.__init__(self, channel)
        self.channel = channel

    def translate(self, text, **spec):
        return self.Predict(request(text=[text], spec=spec)).outputs["translation"].string_val[0].decode()

    def send(self, *texts, **options):
        return self.Predict.future(request(text=list(texts)), **options)

    def metadata(self, fields=("signature_def",), **spec):
        model_spec = {"name": "ende", **spec}
        return self.GetModelMetadata(GetModelMetadataRequest(model_spec=model_spec, metadata_field=fields))

    def statuses(self, **spec):
        message = GetModelStatusRequest(model_spec={"name": "ende", **spec})
        return self.GetModelStatus(message).model_version_status

    def states(self, **spec):
        return [(each.version, ModelVersionStatus.State.Name(each.state)) for each in self.statuses(**spec)]

    def enter_gate(self, gate, **options):
        """Start a call that stays in the graph until `gate / "open"` exists."""
        call = self.Predict.future(request("gated", gate=str(gate)), **options)
        wait_until((gate / "entered").exists)
        return call


@contextmanager
def connect(address, credentials=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    if credentials is None:
        channel = grpc.insecure_channel(address, options)
    else:
        channel = grpc.secure_channel(address, credentials, options)
    with channel:
        yield Stubs(channel)


@contextmanager
def serving(*python_arguments):
    """Runs `python ARGUMENTS`, which must be a `serve` command, on two free ports."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        rest_port = free.getsockname()[1]
    words = [sys.executable, *map(str, python_arguments), "--port=0", f"--rest_api_port={rest_port}"]
    with subprocess.Popen(words, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while "over gRPC at" not in log:
                line = process.stderr.readline()
                assert line, log
                log += line
            yield SimpleNamespace(
                address=log.split()[-1], rest_address=f"127.0.0.1:{rest_port}", pid=process.pid
            )
        finally:
            process.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        models = [save_model(Path(scratch, name), mark) for name, mark in {"a": "!", "b": "?"}.items()]
        Path(sys.argv[1], "monitoring.config").write_text("prometheus_config { enable: true }")
        publish_fixed(*models, Path(sys.argv[1], "ende"))
