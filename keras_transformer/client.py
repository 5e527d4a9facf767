"""Translating with a served model."""

import ipaddress
import math
import random
import time
from numbers import Integral, Real
from typing import Self

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from keras_transformer.errors import UserError
from keras_transformer.inference.base import Arrays, BaseTranslator, RunOptions

# The longest wait, in seconds, before each retry. Together they outlast a brief restart or a full queue.
_BACKOFF = (0.2, 0.4, 0.8, 1.6)
_REQUEST_BYTES = 2**16  # of text, unless one row has more: about as much work as 500 sentences
_STRING_BYTES = 2**20  # far more than a model reads, so it still sets `truncated`; less than servers refuse


class Client(BaseTranslator):
    """`Translator`'s methods, run by `keras-transformer serve` or TF Serving at `address` ("host:8500").

    Long lists are sent in several requests. Each has `timeout` seconds, its retries included. Without a
    `version` or a `label`, the highest version that the server has loaded answers. For TLS, pass
    `credentials=grpc.ssl_channel_credentials(...)`. Threads may share a client.
    """

    _rows_per_call = 256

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
        if not (host and port.isdecimal() and 0 < int(port) < 65536) or address.startswith(
            ("http:/", "https:/")
        ):
            raise UserError(
                f"'{address}' is not a server's gRPC address. Give HOST:PORT, as in localhost:8500."
            )
        if not (isinstance(timeout, float | Real) and 0 < float(timeout) < math.inf):
            raise UserError(f"timeout is {timeout!r}. Give a positive number of seconds.")
        if not isinstance(credentials, grpc.ChannelCredentials | None):
            raise UserError("credentials takes what grpc.ssl_channel_credentials() returns.")
        super().__init__(self)
        self._address = address
        self._spec = _model_spec(model_name, version, label)
        self._timeout, self._closed = timeout, False
        self._most_rows = self._rows_per_call
        options = [
            ("grpc.max_receive_message_length", -1),
            # By default gRPC waits up to two minutes to reconnect, and retries fail meanwhile.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Where a name has several addresses, gRPC would send everything to the first.
            ("grpc.lb_policy_name", "round_robin"),
            # Where http_proxy is set, gRPC would ask the proxy even for a server on this machine.
            ("grpc.enable_http_proxy", int(not _is_loopback(host.removeprefix("dns:///")))),
        ]
        if credentials is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            self._channel = grpc.secure_channel(address, credentials, options)
        self._stub = PredictionServiceStub(self._channel)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        """A server does not tell its `max_batch_size`, so a refused request is sent again in halves."""
        if self._closed:
            raise UserError("This client is closed. Make a new one.")
        inputs = {name: _clipped(column) for name, column in inputs.items()}
        sizes = np.sum([list(map(len, column)) for column in inputs.values() if column.dtype == object], 0)
        parts, start, most_rows = [], 0, self._most_rows
        while start < len(sizes):
            fits = np.cumsum(sizes[start : start + most_rows]) <= _REQUEST_BYTES
            rows = max(1, int(fits.sum()))
            chunk = {name: column[start : start + rows] for name, column in inputs.items()}
            try:
                parts.append(self._request(signature, chunk))
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.INVALID_ARGUMENT or rows == 1:
                    raise UserError(self._explain(error.code(), error.details())) from error
                most_rows = 2 ** ((rows - 1).bit_length() - 1)  # limits are mostly powers of two
            else:
                start += rows
        self._most_rows = min(self._most_rows, most_rows)  # only now is it clear that no row was at fault
        return {name: _joined([part[name] for part in parts]) for name in parts[0]}

    def _request(self, signature: str, inputs: Arrays) -> Arrays:
        protos = {name: tf.make_tensor_proto(array) for name, array in inputs.items()}
        request = PredictRequest(model_spec=self._spec, inputs=protos)
        request.model_spec.signature_name = signature
        return {name: tf.make_ndarray(tensor) for name, tensor in self._predict(request).outputs.items()}

    def _predict(self, request: PredictRequest) -> PredictResponse:
        deadline = time.monotonic() + self._timeout
        for longest in _BACKOFF:
            try:
                return self._stub.Predict(request, timeout=deadline - time.monotonic())
            except grpc.RpcError as error:
                wait = random.uniform(longest / 2, longest)  # so that refused clients do not return together
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() + wait >= deadline:
                    raise
            time.sleep(wait)
        return self._stub.Predict(request, timeout=deadline - time.monotonic())

    def _explain(self, code: grpc.StatusCode, details: str | None) -> str:
        model = f"'{self._spec.name}'"
        if self._spec.HasField("version"):
            model += f" version {self._spec.version.value}"
        elif self._spec.version_label:
            model += f" with the label '{self._spec.version_label}'"
        said = details or ""
        match code:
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


def _clipped(column: np.ndarray) -> np.ndarray:
    return np.array([text[:_STRING_BYTES] for text in column], object) if column.dtype == object else column


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Confidences and alignments are as wide as a request's longest translation, and padded with -1."""
    widest = np.max([part.shape[1:] for part in parts], axis=0).astype(int)
    whole = np.full((sum(map(len, parts)), *widest), -1, parts[0].dtype)
    start = 0
    for part in parts:
        whole[start : start + len(part), *map(slice, part.shape[1:])] = part
        start += len(part)
    return whole


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
