"""The channel to a server, and the calls on it with their deadline, key and retries."""

import ipaddress
import json
import random
import time
from itertools import accumulate

import grpc

from keras_transformer.client.failures import explain, is_overload
from keras_transformer.errors import UserError
from keras_transformer.protocol.messages import GetModelMetadataResponse, Message, PredictResponse

# A request that gets UNAVAILABLE is sent again, and each wait is twice the one before. Together the waits
# outlast a brief restart or a full queue.
_RETRIES = 4  # the most that gRPC allows
_FIRST_WAIT_SECONDS = 0.16
_JITTER = 1.2  # gRPC lengthens a wait by up to this factor, so that refused clients do not return together
# A request that an overloaded TF Serving refuses is sent again until its deadline, with waits up to this.
_LONGEST_WAIT_SECONDS = 2.0
_RANDOM = random.SystemRandom()  # for those waits; a program's seeded generator is left alone

# Longer strings are cut. A model reads far less, so it still sets `truncated`, and servers accept this much.
STRING_BYTES = 2**20


class Connection:
    """Calls the PredictionService at `address`. A call that fails raises `grpc.RpcError`."""

    def __init__(
        self, address: str, timeout: float, credentials: grpc.ChannelCredentials | None, api_key: str | None
    ) -> None:
        self.address, self._timeout = address, timeout
        # As plain metadata, because gRPC's call credentials work only over TLS.
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._closed = False
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.service_config", _retry_config(timeout)),
            # gRPC retries only the requests that fit this buffer. A row has at most three strings.
            ("grpc.per_rpc_retry_buffer_size", 4 * STRING_BYTES),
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
        self._predict = self._method("Predict", PredictResponse)
        self._get_metadata = self._method("GetModelMetadata", GetModelMetadataResponse)

    def predict(self, request: Message) -> Message:
        """Wait out overload. gRPC's own retries cannot: they end after four, and do not read the message."""
        deadline, wait = time.monotonic() + self._timeout, _FIRST_WAIT_SECONDS
        while True:
            self._check_open()
            try:
                return self._predict(request, timeout=deadline - time.monotonic(), metadata=self._metadata)
            except grpc.RpcError as error:
                # Leave the retry as long as its wait, or a timeout would be reported in place of the cause.
                in_time = time.monotonic() + 2 * wait < deadline
                if not (in_time and is_overload(error.code(), error.details() or "")):
                    raise
            time.sleep(_RANDOM.uniform(wait / 2, wait))
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)

    def model_metadata(self, request: Message) -> Message:
        self._check_open()
        return self._get_metadata(request, timeout=self._timeout, metadata=self._metadata)

    def failure(self, error: grpc.RpcError, spec: Message) -> UserError:
        return UserError(explain(error, self.address, spec, self._timeout, sent_key=bool(self._metadata)))

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def _method(self, name: str, response: type[Message]) -> grpc.UnaryUnaryMultiCallable:
        return self._channel.unary_unary(
            f"/tensorflow.serving.PredictionService/{name}",
            request_serializer=lambda request: request.SerializeToString(),
            response_deserializer=response.FromString,
        )

    def _check_open(self) -> None:
        if self._closed:
            raise UserError("This client is closed. Make a new one.")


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


def _is_loopback(address: str) -> bool:
    host = address.removeprefix("dns:///").rpartition(":")[0]
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
