"""One loaded version of a model: the runner that computes it, and the checks on a request to it.

Only the runners and `_RUNNERS` know what kind of export a version is.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from grpc import StatusCode
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keras_transformer.artifacts import Arrays, Kind, kind_of
from keras_transformer.inference.base import Runner, RunOptions
from keras_transformer.inference.served import stored_directions
from keras_transformer.languages.directions import Directions
from keras_transformer.server import tensors
from keras_transformer.server.config import Limits
from keras_transformer.server.costs import row_costs
from keras_transformer.server.onnx_runner import OnnxRunner
from keras_transformer.server.session_runner import SessionRunner
from keras_transformer.server.status import ServingError, invalid

DEFAULT_SIGNATURE = "serving_default"

_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
_MAX_WARMUP_RECORDS = 1000


@dataclass(frozen=True)
class Call:
    """A request that has been checked."""

    signature: str
    inputs: Arrays
    outputs: list[str]
    by_rows: bool  # every input and output is declared [batch, ...], and the inputs have their declared ranks
    joinable: bool  # and the outputs of several runs can be joined: their widths are fixed, or padded with -1

    @cached_property
    def costs(self) -> np.ndarray:
        return row_costs(self.inputs)

    def size(self) -> int:
        """About how many bytes the inputs take."""
        arrays = self.inputs.values()
        return sum(each.nbytes + (sum(map(len, each.flat)) if each.dtype == object else 0) for each in arrays)


class ServedRunner(Runner, Protocol):
    """A runner that the server can unload. `run` raises `ServingError` for what a client should be told."""

    signatures: SignatureDefMap  # for clients; each input and output needs its name, dtype and shape set

    def close(self) -> None:
        """Cancel any run in progress, and free the weights even if this object is still referred to."""


@dataclass(frozen=True, eq=False)
class Servable:
    """Checks requests against the signatures of a runner."""

    runner: ServedRunner
    directions: Directions | None = None  # None unless it is a translator's export

    def input_types(self, signature: str) -> dict[str, tf.DType]:
        return {key: tf.as_dtype(info.dtype) for key, info in self._signature(signature).inputs.items()}

    def read(self, request: PredictRequest, limits: Limits | None = None) -> Call:
        """Check `request` against its signature, whichever model it names."""
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        signature = self._signature(name)
        outputs = _select_outputs(signature, request.output_filter)
        return replace(self.call(name, _read_inputs(signature, request.inputs, limits)), outputs=outputs)

    def call(self, name: str, inputs: Arrays) -> Call:
        """For all outputs of the signature called `name`, whose inputs these are."""
        signature = self._signature(name)
        input_shapes = {key: tensors.shape_of(info) for key, info in signature.inputs.items()}
        output_shapes = [tensors.shape_of(info) for info in signature.outputs.values()]
        by_rows = all(shape[:1] == [-1] for shape in [*input_shapes.values(), *output_shapes])
        by_rows &= all(array.ndim == len(input_shapes[key]) for key, array in inputs.items())
        padded = self.directions is not None and name == "beam_search"
        joinable = by_rows and (padded or all(-1 not in shape[1:] for shape in output_shapes))
        return Call(name, inputs, sorted(signature.outputs), by_rows, joinable)

    def _signature(self, name: str) -> SignatureDef:
        known = self.runner.signatures.signature_def
        if name not in known:
            names = ", ".join(sorted(key for key in known if not key.startswith("__")))
            message = f'Serving signature key "{name[:100]}" not found. This model has: {names}.'
            raise ServingError(StatusCode.FAILED_PRECONDITION, message)
        signature = known[name]
        declared = [*signature.inputs.values(), *signature.outputs.values()]
        if not all(info.name and info.dtype for info in declared):
            raise invalid(f'Signature "{name}" has an input or output that is not a dense tensor.')
        return signature


_RUNNERS: dict[Kind, Callable[[Path], ServedRunner]] = {
    Kind.SAVED_MODEL: SessionRunner,
    Kind.ONNX: OnnxRunner,
}


def load(folder: Path, *, warm_up: bool) -> Servable:
    """Load the version in `folder`. Whatever is wrong with it is raised as a `ServingError`."""
    try:
        if (kind := kind_of(folder)) not in _RUNNERS:
            raise ServingError(StatusCode.NOT_FOUND, "it has no saved_model.pb, and is no ONNX export")
        servable = Servable(_RUNNERS[kind](folder), stored_directions(folder))
        if warm_up and (folder / _WARMUP_FILE).exists():
            _warm_up(servable, folder / _WARMUP_FILE)
    except ServingError:
        raise
    except Exception as error:  # a loader has no one type for a damaged file
        raise ServingError(StatusCode.UNKNOWN, str(error) or type(error).__name__) from None
    return servable


def _warm_up(servable: Servable, path: Path) -> None:
    """Replay the stored requests, so that no client pays for the slow first run."""
    try:
        records = tf.data.TFRecordDataset(str(path)).take(_MAX_WARMUP_RECORDS + 1)
        logs = [PredictionLog.FromString(record) for record in records.as_numpy_iterator()]
    except (tf.errors.DataLossError, DecodeError):
        raise ServingError(StatusCode.DATA_LOSS, f"{_WARMUP_FILE} is corrupt") from None
    if len(logs) > _MAX_WARMUP_RECORDS:
        raise invalid(f"{_WARMUP_FILE} has more than {_MAX_WARMUP_RECORDS:,} records")
    for number, log in enumerate(logs, 1):
        if log.WhichOneof("log_type") is None:
            raise invalid(f"record {number} of {_WARMUP_FILE} holds no request")
        if not log.HasField("predict_log"):
            continue  # for a method that this server does not have
        try:
            call = servable.read(log.predict_log.request)
            servable.runner.run(call.signature, call.inputs, RunOptions())
        except ServingError as error:
            raise ServingError(error.code, f"request {number} of {_WARMUP_FILE} failed: {error}") from None


def _read_inputs(signature: SignatureDef, sent: Mapping[str, TensorProto], limits: Limits | None) -> Arrays:
    protos = {**signature.defaults, **sent}
    missing, extra = set(signature.inputs) - set(protos), set(sent) - set(signature.inputs)
    if missing or extra:
        raise invalid(
            f"The inputs do not match the signature, which takes {sorted(signature.inputs)}. "
            f"Missing: {sorted(missing)}. Extra: {sorted(extra)}."
        )
    inputs = {}
    for key, info in signature.inputs.items():
        shape, declared = tensors.shape_of(protos[key]), tensors.shape_of(info)
        # An export flattens an input of the wrong rank, so then each value may become a row.
        rows = math.prod(shape[:1] if len(shape) == len(declared) else shape)
        if limits and declared[:1] == [-1] and rows > limits.rows:
            raise invalid(
                f"Input '{key}' has more rows than the limit of {limits.rows:,}. Send fewer at a time."
            )
        inputs[key] = array = tensors.to_array(key, protos[key], tf.as_dtype(info.dtype))
        if limits and array.dtype == object and max(map(len, array.flat), default=0) > limits.text_bytes:
            raise invalid(
                f"Input '{key}' has a text over the limit of {limits.text_bytes:,} bytes. Split it."
            )
    return inputs


def _select_outputs(signature: SignatureDef, output_filter: Sequence[str]) -> list[str]:
    if unknown := set(output_filter) - set(signature.outputs):
        raise invalid(f"output_filter names {sorted(unknown)}; the outputs are {sorted(signature.outputs)}.")
    if len(set(output_filter)) < len(output_filter):
        raise invalid(f"output_filter names an output twice: {list(output_filter)}.")
    return list(output_filter) or sorted(signature.outputs)
