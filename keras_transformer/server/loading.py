"""Loading a version, and replaying its warm-up requests so that no client pays for the first run."""

from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError
from grpc import StatusCode
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keras_transformer.server.servable import Servable, graph_error
from keras_transformer.server.status import ServingError, invalid

_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
_MAX_WARMUP_RECORDS = 1000


def load(folder: Path, *, warm_up: bool) -> Servable:
    """Whatever is wrong with `folder` is raised as a `ServingError`."""
    try:
        if not any((folder / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
            raise ServingError(StatusCode.NOT_FOUND, "it has no saved_model.pb")
        servable = Servable(folder)
        if warm_up and (folder / _WARMUP_FILE).exists():
            _warm_up(servable, folder / _WARMUP_FILE)
    except ServingError:
        raise
    except tf.errors.OpError as error:
        raise graph_error(error) from None
    except Exception as error:  # TensorFlow's loader has no one type for a damaged file
        raise ServingError(StatusCode.UNKNOWN, str(error) or type(error).__name__) from None
    return servable


def _warm_up(servable: Servable, path: Path) -> None:
    for number, log in enumerate(_read_logs(path), 1):
        if log.WhichOneof("log_type") is None:
            raise invalid(f"record {number} of {_WARMUP_FILE} holds no request")
        if not log.HasField("predict_log"):
            continue  # for a method that this server does not have
        try:
            call = servable.read(log.predict_log.request)
            servable.run(call.signature, call.inputs, None)
        except ServingError as error:
            raise ServingError(error.code, f"request {number} of {_WARMUP_FILE} failed: {error}") from None


def _read_logs(path: Path) -> list[PredictionLog]:
    try:
        records = tf.data.TFRecordDataset(str(path)).take(_MAX_WARMUP_RECORDS + 1)
        logs = [PredictionLog.FromString(record) for record in records.as_numpy_iterator()]
    except (tf.errors.DataLossError, DecodeError):
        raise ServingError(StatusCode.DATA_LOSS, f"{_WARMUP_FILE} is corrupt") from None
    if len(logs) > _MAX_WARMUP_RECORDS:
        raise invalid(f"{_WARMUP_FILE} has more than {_MAX_WARMUP_RECORDS:,} records")
    return logs
