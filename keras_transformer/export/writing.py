"""Writing a SavedModel version, with what TF Serving reads beside the graph."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keras_transformer import atomic, store
from keras_transformer.decoding.settings import UNSET

_WARM_UP_TEXTS = ["A first request is slow.", "So this one goes first, before any user's."]


def write_version(version: Path, signatures: Mapping[str, Any], resources: list, manifest: bytes) -> None:
    """A server that watches the folder never sees half of it. `resources` are what the signatures use."""
    root = tf.Module()
    root.resources = resources
    with atomic.writing(version) as scratch:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(scratch), signatures, options)
        extra = scratch / "assets.extra"
        extra.mkdir()
        (extra / store.MANIFEST).write_bytes(manifest)
        with tf.io.TFRecordWriter(str(extra / "tf_serving_warmup_requests")) as writer:
            for name, function in signatures.items():  # each is optimised on its first call
                writer.write(_warm_up(name, tf.nest.flatten(function.input_signature)).SerializeToString())


def _warm_up(signature: str, specs: list[tf.TensorSpec]) -> PredictionLog:
    def column(spec: tf.TensorSpec) -> list:
        return _WARM_UP_TEXTS if spec.name == "text" else [UNSET[spec.dtype.name]] * len(_WARM_UP_TEXTS)

    inputs = {spec.name: tf.make_tensor_proto(column(spec), spec.dtype) for spec in specs}
    request = PredictRequest(model_spec={"signature_name": signature}, inputs=inputs)
    return PredictionLog(predict_log={"request": request})
