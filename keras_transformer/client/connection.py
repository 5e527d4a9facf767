"""The channel to a server, the calls on it with their deadline, key and retries, and their failures."""

import ipaddress
import json
import random
import re
import time
from itertools import accumulate

import grpc

from keras_transformer.errors import UserError, either
from keras_transformer.protocol.messages import Message

# A request that gets UNAVAILABLE is sent again, and each wait is twice the one before. Together the waits
# outlast a brief restart or a full queue.
_RETRIES = 4  # gRPC allows no more.
_FIRST_WAIT_SECONDS = 0.16
_JITTER = 1.2  # gRPC lengthens a wait by up to this factor, so that refused clients do not return together
# A request that an overloaded TF Serving refuses is sent again until its deadline, with waits up to this.
_LONGEST_WAIT_SECONDS = 2.0
_RANDOM = random.SystemRandom()  # The waits must not draw from a program's seeded generator.

# Longer strings are cut. A model reads far less, so it still sets `truncated`, and servers accept this much.
STRING_BYTES = 2**20

# RESOURCE_EXHAUSTED is also the status of these two failures, which waiting does not mend. Anything else
# counts as overload, because some versions of gRPC give that no message.
_TOO_LARGE = re.compile("larger than|too large", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"\bOOM\b|out of memory|failed to allocate", re.IGNORECASE)


class Connection:
    """Calls the PredictionService at `address`. A call that fails raises `grpc.RpcError`."""

    def __init__(
        self, address: str, timeout: float, credentials: grpc.ChannelCredentials | None, api_key: str | None
    ) -> None:
        self.address, self._timeout = address, timeout
        # The key goes as plain metadata, because gRPC's call credentials work only over TLS.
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

    def call(self, name: str, request: Message, response_type: Message) -> Message:
        """Retry while the server is overloaded. gRPC's own retries end after four, and ignore the message."""
        path, serialize = f"/tensorflow.serving.PredictionService/{name}", type(request).SerializeToString
        deadline, wait = time.monotonic() + self._timeout, _FIRST_WAIT_SECONDS
        while True:
            if self._closed:
                raise UserError("This client is closed. Make a new one.")
            method = self._channel.unary_unary(path, serialize, response_type.FromString)
            try:
                return method(request, timeout=deadline - time.monotonic(), metadata=self._metadata)
            except grpc.RpcError as error:
                # Leave the retry as long as its wait, or a timeout would be reported in place of the cause.
                in_time = time.monotonic() + 2 * wait < deadline
                if not (in_time and _is_overload(error.code(), error.details() or "")):
                    raise
            time.sleep(_RANDOM.uniform(wait / 2, wait))
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)

    def failure(self, error: grpc.RpcError, spec: Message) -> UserError:
        return UserError(_explain(error, self.address, spec, self._timeout, sent_key=bool(self._metadata)))

    def close(self) -> None:
        self._closed = True
        self._channel.close()


def _is_overload(code: grpc.StatusCode, details: str) -> bool:
    """Whether TF Serving had no thread for the request, or no room in its batching queue."""
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return not (_TOO_LARGE.search(details) or _OUT_OF_MEMORY.search(details))
    return code == grpc.StatusCode.UNAVAILABLE and "batch scheduling queue" in details


def _explain(error: grpc.RpcError, address: str, spec: Message, timeout: float, sent_key: bool) -> str:
    """The cause of a failed call and its remedy. `spec` names the model that the call was about."""
    code, details = error.code(), error.details()
    model = f"'{spec.name}'"
    if spec.HasField("version"):
        model += f" version {spec.version.value}"
    elif spec.version_label:
        model += f" with the label '{spec.version_label}'"
    said = details or ""
    match code:
        case grpc.StatusCode.UNAUTHENTICATED:  # The details are left out, since a proxy may repeat the key.
            return f"{_about_key(address, sent_key)} ({code.name})"
        case _ if _is_overload(code, said):
            advice = (
                f"The server at {address} is overloaded, and had no room within "
                f"{timeout:g} seconds. Send fewer requests at once, raise the timeout, or raise "
                "TF Serving's --grpc_max_threads and max_enqueued_batches."
            )
        case grpc.StatusCode.RESOURCE_EXHAUSTED if _TOO_LARGE.search(said):
            advice = (
                f"A message is too large for the server at {address}, or for a proxy before it. "
                "Send less text at once, or raise its grpc.max_receive_message_length."
            )
        case grpc.StatusCode.UNAVAILABLE if "CERTIFICATE_VERIFY_FAILED" in said:
            advice = (
                f"The certificate of {address} is not trusted. "
                "Give the one that signed it, with --cacert or in `credentials`."
            )
        case grpc.StatusCode.UNAVAILABLE if "Hostname Verification" in said:
            advice = f"The certificate of {address} is for another host. Use the name in it."
        case grpc.StatusCode.UNAVAILABLE:
            advice = (
                f"The server at {address} is unreachable or overloaded. Check that it is running "
                "(`keras-transformer serve`), that this is its gRPC port, and that the TLS settings of "
                "both sides agree."
            )
        case grpc.StatusCode.NOT_FOUND:
            advice = (
                f"The server at {address} does not serve {model}. "
                "Check the name and version, and that it has finished loading."
            )
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            advice = (
                f"The server at {address} did not answer within {timeout:g} seconds. "
                "Check the address, send less text at once, or raise the timeout."
            )
        case grpc.StatusCode.FAILED_PRECONDITION | grpc.StatusCode.INVALID_ARGUMENT:
            advice = (
                f"The server at {address} refused the request. Check that it has {model}, "
                "as written by `keras-transformer export`."
            )
        case _:
            advice = f"The server at {address} failed to run {model}. Check its log."
    return f"{advice} ({code.name}: {details})"


def _about_key(address: str, sent_key: bool) -> str:
    place = either("`api_key`", "KERAS_TRANSFORMER_API_KEY or `translate --api-key`")
    if sent_key:
        return (
            f"The server at {address} does not accept this API key. Check the one in {place} "
            "against the server's --api_keys_file."
        )
    return f"The server at {address} needs an API key. Give one from its --api_keys_file, in {place}."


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
