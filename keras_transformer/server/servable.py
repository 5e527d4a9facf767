"""One loaded SavedModel."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from keras_transformer.server import tensors
from keras_transformer.server.status import ServingError, from_tensorflow, invalid

DEFAULT_SIGNATURE = "serving_default"


class Servable:
    """A SavedModel in a TF1 session, as in TF Serving. That refuses some that `tf.saved_model.load` takes."""

    def __init__(self, folder: Path) -> None:
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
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

    def predict(self, request: PredictRequest, timeout: float | None = None) -> PredictResponse:
        """Answer `request`, whichever model it names. The caller fills in the response's name and version."""
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        signature = self._signature(name)
        outputs = _select_outputs(signature, request.output_filter)
        results = self.run(name, _read_inputs(signature, request.inputs), outputs, timeout)
        response = PredictResponse(outputs={key: tensors.to_proto(array) for key, array in results.items()})
        response.model_spec.signature_name = name
        return response

    def run(
        self, name: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], timeout: float | None
    ) -> dict[str, np.ndarray]:
        """Run a signature on checked inputs, for at most `timeout` seconds."""
        signature = self._signature(name)
        options = tf.compat.v1.RunOptions()
        if timeout is not None:
            if timeout <= 0:
                raise ServingError(StatusCode.DEADLINE_EXCEEDED, "The deadline passed before the run began.")
            options.timeout_in_ms = math.ceil(timeout * 1000)
        feeds = {signature.inputs[key].name: array for key, array in inputs.items()}
        fetches = {key: signature.outputs[key].name for key in outputs}
        try:
            results = self._session.run(fetches, feeds, options=options)
        except tf.errors.OpError as error:
            raise graph_error(error) from None
        return {
            key: np.asarray(value, tf.as_dtype(signature.outputs[key].dtype).as_numpy_dtype)
            for key, value in results.items()
        }

    def close(self) -> None:
        """Cancel any run in progress. The weights are freed with the last reference to this object."""
        self._session.close()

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


def _read_inputs(signature: SignatureDef, sent: Mapping[str, TensorProto]) -> dict[str, np.ndarray]:
    protos = {**signature.defaults, **sent}
    missing, extra = set(signature.inputs) - set(protos), set(sent) - set(signature.inputs)
    if missing or extra:
        raise invalid(
            f"The inputs do not match the signature, which takes {sorted(signature.inputs)}. "
            f"Missing: {sorted(missing)}. Extra: {sorted(extra)}."
        )
    return {
        key: tensors.to_array(key, protos[key], tf.as_dtype(info.dtype))
        for key, info in signature.inputs.items()
    }


def _select_outputs(signature: SignatureDef, output_filter: Sequence[str]) -> list[str]:
    if unknown := set(output_filter) - set(signature.outputs):
        raise invalid(f"output_filter names {sorted(unknown)}; the outputs are {sorted(signature.outputs)}.")
    if len(set(output_filter)) < len(output_filter):
        raise invalid(f"output_filter names an output twice: {list(output_filter)}.")
    return list(output_filter) or sorted(signature.outputs)
