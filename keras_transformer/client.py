"""Translating with a served model."""

import ipaddress
import json
import math
import random
import re
import time
from collections.abc import Callable
from itertools import accumulate
from numbers import Integral, Real
from typing import Self, TypeVar

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from keras_transformer.artifacts import Arrays
from keras_transformer.errors import UserError
from keras_transformer.inference.base import BaseTranslator, RunOptions
from keras_transformer.inference.served import (
    DIRECTIONS,
    DirectionsChanged,
    ServedDirections,
    from_answer,
    from_summary,
    joined,
)
from keras_transformer.text.directions import Directions

_Result = TypeVar("_Result")

# A request that gets UNAVAILABLE is sent again, and each wait is twice the one before. Together the waits
# outlast a brief restart or a full queue.
_RETRIES = 4  # the most that gRPC allows
_FIRST_WAIT_SECONDS = 0.16
_JITTER = 1.2  # gRPC lengthens a wait by up to this factor, so that refused clients do not return together
# A request that an overloaded TF Serving refuses is sent again until its deadline, with waits up to this.
_LONGEST_WAIT_SECONDS = 2.0
_RANDOM = random.SystemRandom()  # for those waits; a program's seeded generator is left alone

# RESOURCE_EXHAUSTED is also the status of these two failures, which waiting does not mend. They are told
# by their words because overload cannot be: some versions of gRPC give it no message.
_TOO_LARGE = re.compile("larger than|too large", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"\bOOM\b|out of memory|failed to allocate", re.IGNORECASE)

_REQUEST_ROWS = 256
_REQUEST_BYTES = 2**16  # of text, unless one row has more: about as much work as 500 sentences
# Longer strings are cut. A model reads far less, so it still sets `truncated`, and servers accept this much.
_STRING_BYTES = 2**20


class Client(BaseTranslator):
    """`Translator`'s methods, run by `keras-transformer serve` or TF Serving at `address` ("host:8500").

    Long lists are sent in several requests. Each has `timeout` seconds, its retries included. Without a
    `version` or a `label`, the highest version that the server has loaded answers. For TLS, pass
    `credentials=grpc.ssl_channel_credentials(...)`. Threads may share a client.
    """

    _rows_per_call = _REQUEST_ROWS

    def __init__(
        self,
        address: str,
        model_name: str,
        *,
        timeout: float = 120,
        version: int | None = None,
        label: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        host, _, port = address.rpartition(":")
        is_url = address.startswith(("http:/", "https:/"))
        if is_url or not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise UserError(
                f"'{address}' is not a server's gRPC address. Give HOST:PORT, as in localhost:8500."
            )
        if not (isinstance(timeout, float | Real) and 0 < float(timeout) < math.inf):
            raise UserError(f"timeout is {timeout!r}. Give a positive number of seconds.")
        if not isinstance(credentials, grpc.ChannelCredentials | None):
            raise UserError("credentials takes what grpc.ssl_channel_credentials() returns.")
        spec = _model_spec(model_name, version, label)
        self._connection = GrpcRunner(address, spec, float(timeout), credentials)
        super().__init__(self._connection)

    def _latest_directions(self) -> Directions:
        """The server is asked each time. There are none if it cannot tell."""
        return self._connection.served.refresh()

    @property
    def _directions(self) -> Directions:
        return self._connection.served.current()

    def _directing(self, work: Callable[[], _Result]) -> _Result:
        """Work that failed because the directions at hand were an earlier version's is done again."""
        served = self._connection.served
        assumed = served.at_hand()
        try:
            return work()
        except DirectionsChanged:
            pass
        except UserError as error:
            if assumed is None or isinstance(error.__cause__, grpc.RpcError) or served.refresh() == assumed:
                raise
        return work()

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class GrpcRunner:
    """Runs the signatures of the model that `spec` names, by calling a server's `Predict`."""

    def __init__(
        self, address: str, spec: ModelSpec, timeout: float, credentials: grpc.ChannelCredentials | None
    ) -> None:
        self._address, self._spec, self._timeout = address, spec, timeout
        self._most_rows = _REQUEST_ROWS  # lowered once the server has refused a request for its size
        self._closed = False
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.service_config", _retry_config(timeout)),
            # gRPC retries only the requests that fit this buffer. A row has at most three strings.
            ("grpc.per_rpc_retry_buffer_size", 4 * _STRING_BYTES),
            # By default gRPC waits up to two minutes to reconnect, and retries fail meanwhile.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Where a name has several addresses, gRPC would send everything to the first.
            ("grpc.lb_policy_name", "round_robin"),
            # Where http_proxy is set, gRPC would ask the proxy even for a server on this machine.
            ("grpc.enable_http_proxy", int(not _is_loopback(address))),
        ]
        if credentials is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            self._channel = grpc.secure_channel(address, credentials, options)
        self._stub = PredictionServiceStub(self._channel)
        self.served = ServedDirections(self._fetch_directions)

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        """Send the rows in as many requests as they need.

        A server does not tell its `max_batch_size`, so a refused request is sent again in smaller ones.
        """
        self._check_open()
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
                    raise UserError(self._explain(error.code(), error.details())) from error
                most_rows = 2 ** ((rows - 1).bit_length() - 1)  # the power of two below, as most limits are
            else:
                self.served.answered(response.model_spec.version.value, options.promises)
                parts.append({name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()})
                start += rows
        # Every row has been answered, so any refusal was for the request's size and not for a bad row.
        self._most_rows = min(self._most_rows, most_rows)
        return joined(parts)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def _fetch_directions(self, version: int | None) -> tuple[int, Directions]:
        self._check_open()
        spec = self._spec if version is None else _model_spec(self._spec.name, version, None)
        # A version that has just answered may be gone, or on only some of the servers behind one name.
        tries = 1 if version is None else 1 + _RETRIES
        for _ in range(tries):
            try:
                return self._told_directions(spec)
            except grpc.RpcError as error:
                if version is None or error.code() != grpc.StatusCode.NOT_FOUND:
                    raise UserError(self._explain(error.code(), error.details())) from error
        raise self._changing()

    def _changing(self) -> DirectionsChanged:
        return DirectionsChanged(f"The server at {self._address} is changing versions. Try again.")

    def _told_directions(self, spec: ModelSpec) -> tuple[int, Directions]:
        try:
            response = self._predict(spec, DIRECTIONS, {"text": np.array([b""], object)})
            [answer] = tf.make_ndarray(response.outputs[DIRECTIONS])
            return response.model_spec.version.value, from_answer(answer)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                raise
        # An export from before that signature. Our server reads its manifest, and TF Serving does not.
        request = GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"])
        try:
            found, told = self._stub.GetModelMetadata(request, timeout=self._timeout), Struct()
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:  # as from a proxy that passes only Predict on
                raise
            return spec.version.value, Directions()
        if DIRECTIONS in SignatureDefMap.FromString(found.metadata["signature_def"].value).signature_def:
            raise self._changing()
        if DIRECTIONS in found.metadata:
            found.metadata[DIRECTIONS].Unpack(told)
        return found.model_spec.version.value, from_summary(MessageToDict(told))

    def _predict(self, spec: ModelSpec, signature: str, inputs: Arrays) -> PredictResponse:
        protos = {name: tf.make_tensor_proto(array) for name, array in inputs.items()}
        request = PredictRequest(model_spec=spec, inputs=protos)
        request.model_spec.signature_name = signature
        return self._send(request)

    def _send(self, request: PredictRequest) -> PredictResponse:
        """Wait out overload. gRPC's own retries cannot: they end after four, and do not read the message."""
        deadline, wait = time.monotonic() + self._timeout, _FIRST_WAIT_SECONDS
        while True:
            try:
                return self._stub.Predict(request, timeout=deadline - time.monotonic())
            except grpc.RpcError as error:
                # Leave the retry as long as its wait, or a timeout would be reported in place of the cause.
                in_time = time.monotonic() + 2 * wait < deadline
                if not (in_time and _is_overload(error.code(), error.details() or "")):
                    raise
            time.sleep(_RANDOM.uniform(wait / 2, wait))
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
            self._check_open()

    def _check_open(self) -> None:
        if self._closed:
            raise UserError("This client is closed. Make a new one.")

    def _explain(self, code: grpc.StatusCode, details: str | None) -> str:
        model = f"'{self._spec.name}'"
        if self._spec.HasField("version"):
            model += f" version {self._spec.version.value}"
        elif self._spec.version_label:
            model += f" with the label '{self._spec.version_label}'"
        said = details or ""
        match code:
            case _ if _is_overload(code, said):
                advice = (
                    f"The server at {self._address} is overloaded, and had no room within "
                    f"{self._timeout:g} seconds. Send fewer requests at once, raise the timeout, or raise "
                    "TF Serving's --grpc_max_threads and max_enqueued_batches."
                )
            case grpc.StatusCode.RESOURCE_EXHAUSTED if _TOO_LARGE.search(said):
                advice = (
                    f"A message is too large for the server at {self._address}, or for a proxy before it. "
                    "Send less text at once, or raise its grpc.max_receive_message_length."
                )
            case grpc.StatusCode.UNAVAILABLE if "CERTIFICATE_VERIFY_FAILED" in said:
                advice = (
                    f"The certificate of {self._address} is not trusted. "
                    "Give the one that signed it, with --cacert or in `credentials`."
                )
            case grpc.StatusCode.UNAVAILABLE if "Hostname Verification" in said:
                advice = f"The certificate of {self._address} is for another host. Use the name in it."
            case grpc.StatusCode.UNAVAILABLE:
                advice = (
                    f"The server at {self._address} is unreachable or overloaded. Check that it is running "
                    "(`keras-transformer serve`), that this is its gRPC port, and that the TLS settings of "
                    "both sides agree."
                )
            case grpc.StatusCode.NOT_FOUND:
                advice = (
                    f"The server at {self._address} does not serve {model}. "
                    "Check the name and version, and that it has finished loading."
                )
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                advice = (
                    f"The server at {self._address} did not answer within {self._timeout:g} seconds. "
                    "Check the address, send less text at once, or raise the timeout."
                )
            case grpc.StatusCode.FAILED_PRECONDITION | grpc.StatusCode.INVALID_ARGUMENT:
                advice = (
                    f"The server at {self._address} refused the request. Check that it has {model}, "
                    "as written by `keras-transformer export`."
                )
            case _:
                advice = f"The server at {self._address} failed to run {model}. Check its log."
        return f"{advice} ({code.name}: {details})"


def _model_spec(name: str, version: int | None, label: str | None) -> ModelSpec:
    if not name:
        raise UserError("The model's name is empty. Give the server's --model_name.")
    if version is not None and label is not None:
        raise UserError("Give a version or a label, not both.")
    if label is not None and not (label and isinstance(label, str)):
        raise UserError(f"label is {label!r}. Give a name from the server's version_labels, as in 'stable'.")
    spec = ModelSpec(name=name, version_label=label)
    if version is not None:
        if not (isinstance(version, Integral) and 0 <= version < 2**63) or isinstance(version, bool):
            raise UserError(f"version is {version!r}. Give a version's number, or a name as `label`.")
        spec.version.value = version
    return spec


def _is_overload(code: grpc.StatusCode, details: str) -> bool:
    """Whether TF Serving had no thread for the request, or no room in its batching queue."""
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return not (_TOO_LARGE.search(details) or _OUT_OF_MEMORY.search(details))
    return code == grpc.StatusCode.UNAVAILABLE and "batch scheduling queue" in details


def _retry_config(timeout: float) -> str:
    """gRPC's retry policy, with only the retries that begin within `timeout`.

    gRPC would wait out the deadline for a later one, and report that in place of the server's refusal.
    """
    waits = [_FIRST_WAIT_SECONDS * 2**retry for retry in range(_RETRIES)]
    retries = sum(_JITTER * waited < timeout for waited in accumulate(waits))
    policy = {
        "maxAttempts": 1 + retries,
        "initialBackoff": f"{waits[0]}s",
        "maxBackoff": f"{waits[-1]}s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE"],
    }
    for_all_methods = {"name": [{}], "retryPolicy": policy}
    return json.dumps({"methodConfig": [for_all_methods] if retries else []})


def _clipped(column: np.ndarray) -> np.ndarray:
    return np.array([text[:_STRING_BYTES] for text in column], object) if column.dtype == object else column


def _is_loopback(address: str) -> bool:
    host = address.removeprefix("dns:///").rpartition(":")[0]
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
