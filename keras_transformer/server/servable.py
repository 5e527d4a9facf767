"""One loaded SavedModel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from keras_transformer.server import tensors
from keras_transformer.server.limits import Limits
from keras_transformer.server.status import ServingError, from_tensorflow, invalid

DEFAULT_SIGNATURE = "serving_default"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Call:
    """A request that has been checked."""

    signature: str
    inputs: Arrays
    outputs: list[str]
    by_rows: bool  # every input and output is declared [batch, ...], and the inputs have their declared ranks
    fixed_width: bool  # and no output's other dimensions vary, so those of several runs can be joined

    def size(self) -> int:
        """About how many bytes the inputs take."""
        arrays = self.inputs.values()
        return sum(each.nbytes + (sum(map(len, each.flat)) if each.dtype == object else 0) for each in arrays)


class Servable:
    """A SavedModel in a TF1 session, as in TF Serving. That refuses some that `tf.saved_model.load` takes."""

    def __init__(self, folder: Path) -> None:
        config = tf.compat.v1.ConfigProto(
            allow_soft_placement=True,
            intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
            inter_op_parallelism_threads=tf.config.threading.get_inter_op_parallelism_threads(),
        )
        config.gpu_options.allow_growth = True
        graph = tf.Graph()
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        try:
            with graph.as_default():
                meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(folder))
            # A copy, because a part of the meta graph would keep all of it in memory.
            self.signatures = SignatureDefMap(signature_def=meta_graph.signature_def)
            self._forget_input_shapes(graph)
        except BaseException:
            self.close()
            raise

    def read(self, request: PredictRequest, limits: Limits | None = None) -> Call:
        """Check `request` against its signature, whichever model it names."""
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        signature = self._signature(name)
        outputs = _select_outputs(signature, request.output_filter)
        inputs = _read_inputs(signature, request.inputs, limits)
        shapes = {key: _dimensions(info) for key, info in signature.inputs.items()}
        results = [_dimensions(info) for info in signature.outputs.values()]
        by_rows = all(shape[:1] == [-1] for shape in [*shapes.values(), *results])
        by_rows &= all(array.ndim == len(shapes[key]) for key, array in inputs.items())
        return Call(name, inputs, outputs, by_rows, by_rows and all(-1 not in each[1:] for each in results))

    def run(self, name: str, inputs: Arrays, timeout: float | None) -> Arrays:
        """Run a signature on checked inputs, for at most `timeout` seconds.

        It gives every output: for each new choice of them TensorFlow would optimise the graph again, which
        takes seconds, and keep the result for ever.
        """
        signature, session = self._signature(name), self._session
        options = tf.compat.v1.RunOptions()
        if timeout is not None:
            options.timeout_in_ms = max(1, math.ceil(timeout * 1000))
        feeds = {signature.inputs[key].name: array for key, array in inputs.items()}
        fetches = {key: signature.outputs[key].name for key in sorted(signature.outputs)}
        if session is None:
            raise ServingError(StatusCode.UNAVAILABLE, "This version has been unloaded.")
        try:
            results = session.run(fetches, feeds, options=options)
        except tf.errors.OpError as error:
            raise graph_error(error) from None
        return {
            key: np.asarray(value, tf.as_dtype(signature.outputs[key].dtype).as_numpy_dtype)
            for key, value in results.items()
        }

    def close(self) -> None:
        """Cancel any run in progress, and free the weights even if this object is still referred to."""
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def _signature(self, name: str) -> SignatureDef:
        known = self.signatures.signature_def
        if name not in known:
            names = ", ".join(sorted(key for key in known if not key.startswith("__")))
            message = f'Serving signature key "{name}" not found. This model has: {names}.'
            raise ServingError(StatusCode.FAILED_PRECONDITION, message)
        signature = known[name]
        if not all(
            info.name and info.dtype for info in [*signature.inputs.values(), *signature.outputs.values()]
        ):
            raise invalid(f'Signature "{name}" has an input or output that is not a dense tensor.')
        return signature

    def _forget_input_shapes(self, graph: tf.Graph) -> None:
        """TF Serving leaves shapes to the graph. Python's `Session.run` checks them, and has no switch."""
        for signature in self.signatures.signature_def.values():
            for info in signature.inputs.values():
                if info.name:
                    graph.get_tensor_by_name(info.name)._shape_val = tf.TensorShape(None)


def graph_error(error: tf.errors.OpError) -> ServingError:
    """The runtime's own error: Python's session wraps it in another that adds this server's stack trace."""
    while isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__
    return from_tensorflow(error.error_code, error.message)


def _dimensions(info: TensorInfo) -> list[int]:
    return [dim.size for dim in info.tensor_shape.dim]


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
        if limits:
            _check_rows(key, protos[key], _dimensions(info), limits.rows)
        inputs[key] = array = tensors.to_array(key, protos[key], tf.as_dtype(info.dtype))
        if limits and array.dtype == object and max(map(len, array.flat), default=0) > limits.text_bytes:
            raise invalid(
                f"Input '{key}' has a text over the limit of {limits.text_bytes:,} bytes. Split it."
            )
    return inputs


def _check_rows(key: str, proto: TensorProto, declared: list[int], most: int) -> None:
    sent = [dim.size for dim in proto.tensor_shape.dim]
    # An export flattens an input of the wrong rank, so then each value may become a row.
    rows = math.prod(sent[:1] if len(sent) == len(declared) else sent)
    if declared[:1] == [-1] and rows > most:
        raise invalid(f"Input '{key}' has more rows than the limit of {most:,}. Send fewer at a time.")


def _select_outputs(signature: SignatureDef, output_filter: Sequence[str]) -> list[str]:
    if unknown := set(output_filter) - set(signature.outputs):
        raise invalid(f"output_filter names {sorted(unknown)}; the outputs are {sorted(signature.outputs)}.")
    if len(set(output_filter)) < len(output_filter):
        raise invalid(f"output_filter names an output twice: {list(output_filter)}.")
    return list(output_filter) or sorted(signature.outputs)
