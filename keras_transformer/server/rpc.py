"""The service over gRPC."""

import logging
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from keras_transformer.server.service import Service
from keras_transformer.server.status import ServingError

logger = logging.getLogger(__name__)

_THREADS = 32
_MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_ERROR_BYTES = 1024
_NO_DEADLINE = 10**9  # gRPC reports a call without one as having some 10^18 seconds left


def create_server(service: Service) -> grpc.Server:
    """A server with no port yet. Methods that are not listed here answer UNIMPLEMENTED."""
    services = {
        "tensorflow.serving.PredictionService": {
            "Predict": _method(PredictRequest, service.predict),
            "GetModelMetadata": _method(
                GetModelMetadataRequest, lambda request, _: service.metadata(request)
            ),
        },
        "tensorflow.serving.ModelService": {
            "GetModelStatus": _method(GetModelStatusRequest, lambda request, _: service.status(request)),
        },
    }
    return grpc.server(
        ThreadPoolExecutor(_THREADS, thread_name_prefix="grpc"),
        handlers=[grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()],
        options=[
            # By default a second server binds the same port without complaint, and takes half the clients.
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
            ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
        ],
    )


def _method(request_type: Any, answer: Callable[[Any, float | None], Any]) -> grpc.RpcMethodHandler:
    def handle(request: Any, context: grpc.ServicerContext) -> Any:
        remaining = context.time_remaining()
        try:
            return answer(request, None if remaining is None or remaining > _NO_DEADLINE else remaining)
        except ServingError as error:
            code, message = error.code, error.message
        except Exception as error:
            # Left to gRPC, the message would be logged too, and it may quote the user's text.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("%s while answering a %s:\n%s", type(error).__name__, request_type.__name__, frames)
            code, message = grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"
        return context.abort(code, _cut(message))

    return grpc.unary_unary_rpc_method_handler(
        handle, request_type.FromString, lambda response: response.SerializeToString()
    )


def _cut(message: str) -> str:
    """The message travels in a header, and clients drop a call whose headers are too large."""
    encoded = message.encode(errors="replace")
    suffix = "...TRUNCATED" if len(encoded) > _MAX_ERROR_BYTES else ""
    return encoded[:_MAX_ERROR_BYTES].decode(errors="ignore") + suffix
