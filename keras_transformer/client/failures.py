"""What a failed call means: whether waiting may mend it, and what to tell the user."""

import re

import grpc

from keras_transformer.errors import either
from keras_transformer.protocol.messages import Message

# RESOURCE_EXHAUSTED is also the status of these two failures, which waiting does not mend. They are told
# by their words because overload cannot be: some versions of gRPC give it no message.
_TOO_LARGE = re.compile("larger than|too large", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"\bOOM\b|out of memory|failed to allocate", re.IGNORECASE)


def is_overload(code: grpc.StatusCode, details: str) -> bool:
    """Whether TF Serving had no thread for the request, or no room in its batching queue."""
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return not (_TOO_LARGE.search(details) or _OUT_OF_MEMORY.search(details))
    return code == grpc.StatusCode.UNAVAILABLE and "batch scheduling queue" in details


def explain(error: grpc.RpcError, address: str, spec: Message, timeout: float, sent_key: bool) -> str:
    """The cause and the remedy, for a call about the model that `spec` names."""
    code, details = error.code(), error.details()
    model = f"'{spec.name}'"
    if spec.HasField("version"):
        model += f" version {spec.version.value}"
    elif spec.version_label:
        model += f" with the label '{spec.version_label}'"
    said = details or ""
    match code:
        case grpc.StatusCode.UNAUTHENTICATED:  # without the details, in which a proxy may repeat the key
            return f"{_about_key(address, sent_key)} ({code.name})"
        case _ if is_overload(code, said):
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
