"""Running a served model's signatures, in requests of a size that the server takes."""

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct

from keras_transformer.artifacts import Arrays
from keras_transformer.client.connection import STRING_BYTES, Connection
from keras_transformer.inference.base import RunOptions
from keras_transformer.inference.served import (
    DIRECTIONS,
    DirectionsChanged,
    ServedDirections,
    from_answer,
    from_summary,
    joined,
)
from keras_transformer.languages.directions import Directions
from keras_transformer.protocol.messages import (
    GetModelMetadataRequest,
    Message,
    ModelSpec,
    PredictRequest,
    SignatureDefMap,
    to_array,
    to_tensor,
)

REQUEST_ROWS = 256
_REQUEST_BYTES = 2**16  # of text, unless one row has more: about as much work as 500 sentences
# A version that has just answered may be gone, or on only some of the servers behind one name.
_TRIES_FOR_A_VERSION = 5


class GrpcRunner:
    """Runs the signatures of the model that `spec` names, by calling a server's `Predict`."""

    def __init__(self, connection: Connection, spec: Message) -> None:
        self._connection, self._spec = connection, spec
        self._most_rows = REQUEST_ROWS  # lowered once the server has refused a request for its size
        self.served = ServedDirections(self._fetch_directions)

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        """Send the rows in as many requests as they need.

        A server does not tell its `max_batch_size`, so a refused request is sent again in smaller ones.
        """
        inputs = {name: _clipped(column) for name, column in inputs.items()}
        sizes = np.sum([list(map(len, column)) for column in inputs.values() if column.dtype == object], 0)
        parts, start, most_rows = [], 0, self._most_rows
        while start < len(sizes):
            fits = np.cumsum(sizes[start : start + most_rows]) <= _REQUEST_BYTES
            rows = max(1, int(fits.sum()))
            chunk = {name: column[start : start + rows] for name, column in inputs.items()}
            try:
                response = self._predict(self._spec, signature, chunk)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.INVALID_ARGUMENT or rows == 1:
                    raise self._connection.failure(error, self._spec) from error
                most_rows = 2 ** ((rows - 1).bit_length() - 1)  # the power of two below, as most limits are
            else:
                self.served.answered(response.model_spec.version.value, options.promises)
                parts.append({name: to_array(name, tensor) for name, tensor in response.outputs.items()})
                start += rows
        # Every row has been answered, so any refusal was for the request's size and not for a bad row.
        self._most_rows = min(self._most_rows, most_rows)
        return joined(parts)

    def _fetch_directions(self, version: int | None) -> tuple[int, Directions]:
        spec = self._spec if version is None else ModelSpec(name=self._spec.name, version={"value": version})
        for _ in range(1 if version is None else _TRIES_FOR_A_VERSION):
            try:
                return self._told_directions(spec)
            except grpc.RpcError as error:
                if version is None or error.code() != grpc.StatusCode.NOT_FOUND:
                    raise self._connection.failure(error, self._spec) from error
        raise self._changing()

    def _changing(self) -> DirectionsChanged:
        return DirectionsChanged(f"The server at {self._connection.address} is changing versions. Try again.")

    def _told_directions(self, spec: Message) -> tuple[int, Directions]:
        try:
            response = self._predict(spec, DIRECTIONS, {"text": np.array([b""], object)})
            [answer] = to_array(DIRECTIONS, response.outputs[DIRECTIONS])
            return response.model_spec.version.value, from_answer(answer)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                raise
        # An export from before that signature. Our server reads its manifest, and TF Serving does not.
        request = GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"])
        try:
            found, told = self._connection.model_metadata(request), Struct()
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:  # as from a proxy that passes only Predict on
                raise
            return spec.version.value, Directions()
        if DIRECTIONS in SignatureDefMap.FromString(found.metadata["signature_def"].value).signature_def:
            raise self._changing()
        if DIRECTIONS in found.metadata:
            found.metadata[DIRECTIONS].Unpack(told)
        return found.model_spec.version.value, from_summary(MessageToDict(told))

    def _predict(self, spec: Message, signature: str, inputs: Arrays) -> Message:
        tensors = {name: to_tensor(array) for name, array in inputs.items()}
        request = PredictRequest(model_spec=spec, inputs=tensors)
        request.model_spec.signature_name = signature
        return self._connection.predict(request)


def _clipped(column: np.ndarray) -> np.ndarray:
    return np.array([text[:STRING_BYTES] for text in column], object) if column.dtype == object else column
