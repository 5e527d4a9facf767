"""The service over gRPC, with the standard health and reflection services beside it."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from tensorflow_serving.apis import model_service_pb2, prediction_service_pb2
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from keras_transformer.errors import UserError
from keras_transformer.server.service import Service
from keras_transformer.server.status import ServingError, unexpected

# Importing their descriptors is also what lets reflection describe them.
_PREDICTION = prediction_service_pb2.DESCRIPTOR.services_by_name["PredictionService"].full_name
_MODEL = model_service_pb2.DESCRIPTOR.services_by_name["ModelService"].full_name

_SPARE_THREADS = 32
_MAX_ERROR_BYTES = 1024
_NO_DEADLINE = 10**9  # gRPC reports a call without one as having some 10^18 seconds left


class RpcServer:
    """The gRPC server. It has no port until `listen`. TF Serving's other methods answer UNIMPLEMENTED."""

    def __init__(self, service: Service, channel_arguments: Mapping[str, int | str]) -> None:
        self._service = service
        # Predict has more threads than the service admits requests, so one is always free to refuse the next.
        # The other methods use the server's own pool, and so never wait behind predictions.
        predicting = ThreadPoolExecutor(service.limits.requests + _SPARE_THREADS, "grpc-predict")
        methods = {
            _PREDICTION: {
                "Predict": _method(PredictRequest, self._predict, predicting),
                "GetModelMetadata": _method(GetModelMetadataRequest, lambda sent, _: service.metadata(sent)),
            },
            _MODEL: {"GetModelStatus": _method(GetModelStatusRequest, lambda sent, _: service.status(sent))},
        }
        options = {
            # By default a second server binds the same port without complaint, and takes half the clients.
            "grpc.so_reuseport": 0,
            "grpc.max_receive_message_length": service.limits.request_bytes,
            **channel_arguments,
        }
        self._server = grpc.server(
            ThreadPoolExecutor(_SPARE_THREADS, "grpc"),
            handlers=[grpc.method_handlers_generic_handler(*each) for each in methods.items()],
            options=list(options.items()),
        )
        self._health = health.HealthServicer()
        for name in methods:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*methods, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    def listen(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        """Start answering, and return the port."""
        try:
            if credentials is None:
                port = self._server.add_insecure_port(address)
            else:
                port = self._server.add_secure_port(address, credentials)
        except RuntimeError:
            cause = "was taken while the models loaded" + (", or TLS refused the key" if credentials else "")
            raise UserError(f"{address} {cause}. Choose another with --port.") from None
        self._server.start()
        return port

    def stop(self, grace_seconds: float) -> threading.Event:
        """Refuse new calls, and cancel those that outlast the grace. The event is set when all have ended."""
        self._health.enter_graceful_shutdown()
        return self._server.stop(grace_seconds)

    def _predict(self, request: PredictRequest, context: grpc.ServicerContext) -> PredictResponse:
        cancellation: Future[None] = Future()
        if not context.add_callback(cancellation.cancel):  # the call has ended already
            cancellation.cancel()
        remaining = context.time_remaining()
        timeout = None if remaining is None or remaining > _NO_DEADLINE else remaining
        return self._service.predict(request, timeout, entrypoint="GRPC", cancellation=cancellation)


def _method(
    request_type: Any, answer: Callable[[Any, Any], Any], pool: ThreadPoolExecutor | None = None
) -> grpc.RpcMethodHandler:
    """A handler that calls `answer(request, context)` on `pool`, and turns its errors into statuses."""

    def handle(sent: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            # Parsed here: gRPC would answer a client's garbage with INTERNAL, and log a traceback.
            return answer(request_type.FromString(sent), context).SerializeToString()
        except DecodeError:
            code, message = grpc.StatusCode.INVALID_ARGUMENT, f"This is not a {request_type.__name__}."
        except ServingError as error:
            code, message = error.code, error.message
        except Exception as error:
            code = grpc.StatusCode.INTERNAL
            message = unexpected(error, f"answering a {request_type.__name__}").message
        # A status with no response before it. gRPC's retry policy gives up on a call that got one.
        return context.abort(code, _truncated(message))

    handle.experimental_thread_pool = pool  # type: ignore[attr-defined]
    return grpc.unary_unary_rpc_method_handler(handle)


def _truncated(message: str) -> str:
    """The message travels in a header, and clients drop a call whose headers are too large."""
    encoded = message.encode(errors="replace")
    suffix = "...TRUNCATED" if len(encoded) > _MAX_ERROR_BYTES else ""
    return encoded[:_MAX_ERROR_BYTES].decode(errors="ignore") + suffix
