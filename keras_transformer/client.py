"""Translating with a served model."""

import ipaddress
import math
import random
import time
from typing import Self

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from keras_transformer.decoding.frontend import Frontend
from keras_transformer.errors import UserError

# The longest wait, in seconds, before each retry. Together they outlast a brief restart or a full queue.
_BACKOFF = (0.2, 0.4, 0.8, 1.6)


class Client(Frontend):
    """`Translator`'s methods, run by `keras-transformer serve` or TF Serving at `address` ("host:8500").

    Long lists are sent in several requests. Each has `timeout` seconds, its retries included. Without a
    `version`, the highest that the server has loaded answers. Threads may share a client.
    """

    def __init__(
        self, address: str, model_name: str, *, timeout: float = 120, version: int | None = None
    ) -> None:
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536) or address.startswith(
            ("http:/", "https:/")
        ):
            raise UserError(
                f"'{address}' is not a server's gRPC address. Give HOST:PORT, as in localhost:8500."
            )
        if not model_name:
            raise UserError("The model's name is empty. Give the server's --model_name.")
        if not 0 < timeout < math.inf:
            raise UserError(f"timeout is {timeout}. Give a positive number of seconds.")
        self._address = address
        self._model_name = model_name
        self._timeout = timeout
        self._version = version
        self._channel = grpc.insecure_channel(
            address,
            [
                ("grpc.max_receive_message_length", -1),
                # By default gRPC waits up to two minutes to reconnect, and retries fail meanwhile.
                ("grpc.initial_reconnect_backoff_ms", 100),
                ("grpc.max_reconnect_backoff_ms", 1000),
                # Where http_proxy is set, gRPC would ask the proxy even for a server on this machine.
                ("grpc.enable_http_proxy", int(not _is_loopback(host))),
            ],
        )
        self._stub = PredictionServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        request = PredictRequest(
            model_spec={"name": self._model_name, "signature_name": signature},
            inputs={name: tf.make_tensor_proto(array) for name, array in inputs.items()},
        )
        if self._version is not None:
            request.model_spec.version.value = self._version
        try:
            response = self._predict(request)
        except grpc.RpcError as error:
            raise UserError(self._explain(error.code(), error.details())) from error
        return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}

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
        model = f"'{self._model_name}'" + ("" if self._version is None else f" version {self._version}")
        match code:
            case grpc.StatusCode.UNAVAILABLE:
                advice = (
                    f"The server at {self._address} is unreachable or overloaded. Check that it is running "
                    "(`keras-transformer serve`) and that this is its gRPC port."
                )
            case grpc.StatusCode.NOT_FOUND:
                advice = f"The server at {self._address} does not serve {model}. Check the name and version."
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                advice = (
                    f"The server at {self._address} did not answer within {self._timeout:g} seconds. "
                    "Check the address, send less text at once, or raise the timeout."
                )
            case grpc.StatusCode.FAILED_PRECONDITION | grpc.StatusCode.INVALID_ARGUMENT:
                advice = (
                    f"The server at {self._address} refused the request. Check that {model} was written by "
                    "`keras-transformer export`, and that the server's batch limit is not too small."
                )
            case _:
                advice = f"The server at {self._address} failed to run {model}. Check its log."
        return f"{advice} ({code.name}: {details})"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
