"""One loaded version of a model: the runner that computes it, and the checks on a request to it.

Only the runners and `Loader` know what kind of export a version is.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import numpy as np
from grpc import StatusCode

from keras_transformer.artifacts import NO_MANIFEST, Arrays, Kind, kind_of, model_manifest_in
from keras_transformer.engines.cpu.engine import CpuEngine
from keras_transformer.engines.cpu.loading import fastest_engine
from keras_transformer.engines.cpu.workers import Closed
from keras_transformer.export.onnx_model import load_onnx
from keras_transformer.inference.options import SearchDefaults
from keras_transformer.inference.requests import UNHURRIED, RunOptions
from keras_transformer.inference.signatures import (
    DIRECTIONS,
    INPUT_TYPES,
    OUTPUTS,
    SIGNATURES,
    run_signature,
)
from keras_transformer.languages.directions import Directions
from keras_transformer.protocol import messages
from keras_transformer.protocol.messages import DType, Message, parse_tensor, shape_of
from keras_transformer.server.core.config import Limits
from keras_transformer.server.core.costs import row_costs
from keras_transformer.server.core.status import ServingError, cancelled, invalid, unloaded

logger = logging.getLogger(__name__)

DEFAULT_SIGNATURE = "serving_default"

_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
# A tensor with fewer values than its shape repeats the last one, so a tiny request can ask for terabytes.
_MAX_REPEATED_BYTES = 64 * 2**20
_STRING_OVERHEAD = 64
_NO_TENSORFLOW = (
    "it is a SavedModel, which needs TensorFlow, and that is not installed. "
    "Install the whole package, or export the model with --format onnx"
)


@dataclass(frozen=True)
class Call:
    """A request that has been checked."""

    signature: str
    inputs: Arrays
    outputs: list[str]
    by_rows: bool  # every input and output is declared [batch, ...], and the inputs have their declared ranks
    joinable: bool  # `by_rows`, and the outputs' widths are fixed or padded with -1, so runs can be joined

    @cached_property
    def costs(self) -> np.ndarray:
        return row_costs(self.inputs)

    def size(self) -> int:
        """About how many bytes the inputs take."""
        arrays = self.inputs.values()
        return sum(each.nbytes + (sum(map(len, each.flat)) if each.dtype == object else 0) for each in arrays)


class ServedRunner(Protocol):
    """Runs the signatures of one version, until the server unloads it."""

    signatures: Message  # A SignatureDefMap, with the name, dtype and shape of each input and output.

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        """It raises `ServingError` for what a client should be told."""

    def close(self) -> None:
        """Cancel any run in progress, and free the weights even if this object is still referred to."""


class OnnxRunner:
    """Runs an ONNX export under the SavedModel's signatures, so that no client can tell the two apart."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        info, model, _ = load_onnx(folder)
        self._engine = CpuEngine(info, model, threads)
        self._engine.pool.prepare()
        logger.info("%s runs on %s", folder, fastest_engine())
        self.signatures = messages.SignatureDefMap()
        outputs = {**OUTPUTS, DIRECTIONS: {DIRECTIONS: ("string",)}}
        for name, inputs in {**SIGNATURES, DIRECTIONS: ("text",)}.items():
            definition = self.signatures.signature_def[name]
            definition.method_name = "tensorflow/serving/predict"
            for key in inputs:
                _declare(definition.inputs[key], f"{name}_{key}", INPUT_TYPES[key])
            for key, kind in outputs[name].items():
                _declare(definition.outputs[key], f"{name}_{key}", *kind)

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        try:
            return run_signature(self._engine, signature, inputs, options)
        except TimeoutError as error:
            raise ServingError(StatusCode.DEADLINE_EXCEEDED, str(error)) from None
        except CancelledError:
            raise cancelled() from None
        except Closed:
            raise unloaded() from None

    def close(self) -> None:
        self._engine.pool.close()


def _declare(info: Message, name: str, dtype: str, *widths: int) -> None:
    info.name, info.dtype = f"{name}:0", messages.DTYPES[dtype].enum_name
    for size in (-1, *widths):
        info.tensor_shape.dim.add(size=size)


@dataclass(frozen=True, eq=False)
class Servable:
    """Checks requests against the signatures of a runner."""

    runner: ServedRunner
    directions: Directions | None = None  # This and `search` are None except for a translator's export.
    search: SearchDefaults | None = None

    def input_types(self, signature: str) -> dict[str, DType]:
        return {key: _dtype(info) for key, info in self._signature(signature).inputs.items()}

    def read(self, request: Message, limits: Limits | None = None) -> Call:
        """Check a PredictRequest against its signature, whichever model it names."""
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        signature = self._signature(name)
        outputs = _select_outputs(signature, request.output_filter)
        return replace(self.call(name, _read_inputs(signature, request.inputs, limits)), outputs=outputs)

    def call(self, name: str, inputs: Arrays) -> Call:
        """A call for all outputs of the signature called `name`. The inputs are not checked."""
        signature = self._signature(name)
        input_shapes = {key: shape_of(info) for key, info in signature.inputs.items()}
        output_shapes = [shape_of(info) for info in signature.outputs.values()]
        by_rows = all(shape[:1] == [-1] for shape in [*input_shapes.values(), *output_shapes])
        by_rows &= all(array.ndim == len(input_shapes[key]) for key, array in inputs.items())
        padded = self.directions is not None and name == "beam_search"
        joinable = by_rows and (padded or all(-1 not in shape[1:] for shape in output_shapes))
        return Call(name, inputs, sorted(signature.outputs), by_rows, joinable)

    def _signature(self, name: str) -> Message:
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


@dataclass(frozen=True)
class Loader:
    """Loads versions. It imports TensorFlow only when one of them is a SavedModel."""

    warm_up: bool = True
    onnx_threads: int | None = None
    start_tensorflow: Callable[[], None] | None = None  # It is called before each SavedModel is loaded.

    def __call__(self, folder: Path) -> Servable:
        """Load the version in `folder`. Whatever is wrong with it is raised as a `ServingError`."""
        try:
            match kind_of(folder):
                case Kind.ONNX:
                    runner = OnnxRunner(folder, self.onnx_threads)
                    return Servable(runner, *_stored_settings(folder))
                case Kind.SAVED_MODEL:
                    return self._load_saved_model(folder)
            raise ServingError(StatusCode.NOT_FOUND, "it has no saved_model.pb, and is no ONNX export")
        except ServingError:
            raise
        except Exception as error:  # the libraries have no one exception for a damaged file
            raise ServingError(StatusCode.UNKNOWN, str(error) or type(error).__name__) from None

    def _load_saved_model(self, folder: Path) -> Servable:
        if not find_spec("tensorflow"):
            raise ServingError(StatusCode.UNIMPLEMENTED, _NO_TENSORFLOW)
        if self.start_tensorflow:
            self.start_tensorflow()
        from keras_transformer.server.core.saved_model import SessionRunner, read_warm_up

        servable = Servable(SessionRunner(folder), *_stored_settings(folder))
        if self.warm_up and (folder / _WARMUP_FILE).exists():
            _warm_up(servable, read_warm_up(folder, _WARMUP_FILE))
        return servable


def _stored_settings(folder: Path) -> tuple[Directions | None, SearchDefaults | None]:
    try:
        manifest = model_manifest_in(folder)
        return Directions.from_record(manifest), SearchDefaults(**manifest["search"])
    except NO_MANIFEST:
        return None, None


def _warm_up(servable: Servable, logs: list[Message]) -> None:
    """Replay the stored requests, so that no client pays for the slow first run."""
    for number, log in enumerate(logs, 1):
        if log.WhichOneof("log_type") is None:
            raise invalid(f"record {number} of {_WARMUP_FILE} holds no request")
        if not log.HasField("predict_log"):
            continue  # The record is for a method that this server does not have.
        try:
            call = servable.read(log.predict_log.request)
            servable.runner.run(call.signature, call.inputs, UNHURRIED)
        except ServingError as error:
            raise ServingError(error.code, f"request {number} of {_WARMUP_FILE} failed: {error}") from None


def _read_inputs(signature: Message, sent: Mapping[str, Message], limits: Limits | None) -> Arrays:
    protos = {**signature.defaults, **sent}
    missing, extra = set(signature.inputs) - set(protos), set(sent) - set(signature.inputs)
    if missing or extra:
        raise invalid(
            f"The inputs do not match the signature, which takes {sorted(signature.inputs)}. "
            f"Missing: {sorted(missing)}. Extra: {sorted(extra)}."
        )
    inputs = {}
    for key, info in signature.inputs.items():
        shape, declared = shape_of(protos[key]), shape_of(info)
        # An export flattens an input of the wrong rank, so then each value may become a row.
        rows = math.prod(shape[:1] if len(shape) == len(declared) else shape)
        if limits and declared[:1] == [-1] and rows > limits.rows:
            raise invalid(
                f"Input '{key}' has more rows than the limit of {limits.rows:,}. Send fewer at a time."
            )
        inputs[key] = array = _read_tensor(key, protos[key], info)
        if limits and array.dtype == object and max(map(len, array.flat), default=0) > limits.text_bytes:
            raise invalid(
                f"Input '{key}' has a text over the limit of {limits.text_bytes:,} bytes. Split it."
            )
    return inputs


def _read_tensor(name: str, tensor: Message, info: Message) -> np.ndarray:
    """Read the input called `name`, which the signature declares as `info`."""
    if tensor.dtype != info.dtype:
        sent = messages.ENUM_NAMES.get(tensor.dtype, tensor.dtype)
        raise invalid(f"Input '{name}' must be {messages.ENUM_NAMES[info.dtype]}, not {sent}.")
    dtype, shape = _dtype(info), shape_of(tensor)
    if _repeated_bytes(tensor, dtype) > _MAX_REPEATED_BYTES:
        raise invalid(f"Input '{name}' has far fewer values than its shape {shape} needs.")
    try:
        return parse_tensor(tensor)
    except ValueError:
        raise invalid(f"Input '{name}' cannot be parsed as a {dtype.name} tensor of shape {shape}.") from None


def _repeated_bytes(tensor: Message, dtype: DType) -> int:
    """About how many bytes repeating the last value would add, to fill the tensor's shape."""
    values = getattr(tensor, dtype.field)
    missing = math.prod(shape_of(tensor)) - (len(tensor.tensor_content) or len(values))
    if dtype.name == "string":
        return missing * (_STRING_OVERHEAD + (len(values[-1]) if values else 0))
    return missing if tensor.tensor_content else missing * dtype.numpy.itemsize


def _dtype(info: Message) -> DType:
    if info.dtype not in messages.DTYPES_BY_NUMBER:
        name = messages.ENUM_NAMES[info.dtype].removeprefix("DT_").lower()
        raise ServingError(StatusCode.UNIMPLEMENTED, f"This server does not handle {name} tensors.")
    return messages.DTYPES_BY_NUMBER[info.dtype]


def _select_outputs(signature: Message, output_filter: Sequence[str]) -> list[str]:
    if unknown := set(output_filter) - set(signature.outputs):
        raise invalid(f"output_filter names {sorted(unknown)}; the outputs are {sorted(signature.outputs)}.")
    if len(set(output_filter)) < len(output_filter):
        raise invalid(f"output_filter names an output twice: {list(output_filter)}.")
    selected = list(output_filter) or sorted(signature.outputs)
    for name in selected:
        _dtype(signature.outputs[name])  # This refuses an output that could not be sent.
    return selected
