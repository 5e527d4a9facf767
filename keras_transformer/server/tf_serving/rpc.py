"""TF Serving's gRPC API, with the standard health and reflection services beside it."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from google.protobuf.struct_pb2 import Struct
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from keras_transformer.errors import UserError
from keras_transformer.inference.signatures import DIRECTIONS
from keras_transformer.protocol import messages
from keras_transformer.protocol.messages import Message
from keras_transformer.server.core.keys import Keys, bearer
from keras_transformer.server.core.service import RequestContext, Service
from keras_transformer.server.core.status import ServingError, invalid, unexpected

_PREDICTION = "tensorflow.serving.PredictionService"
_MODEL = "tensorflow.serving.ModelService"

_SPARE_THREADS = 32
_MAX_ERROR_BYTES = 1024
_NO_DEADLINE = 10**9  # gRPC reports a call without one as having some 10^18 seconds left


class RpcServer:
    """The gRPC server. It has no port until `listen`. TF Serving's other methods answer UNIMPLEMENTED."""

    def __init__(self, service: Service, channel_arguments: Mapping[str, int | str], keys: Keys) -> None:
        self._service, limits = service, service.limits
        self._health, self._uploads = health.HealthServicer(), _Uploads(limits.transfer_seconds)
        # Predict has more threads than the service admits requests, so one is always free to refuse the next.
        # Probes have their own, and so never wait behind predictions, or behind streams that never end.
        predicting = ThreadPoolExecutor(limits.requests + _SPARE_THREADS, "grpc-predict")
        probing = ThreadPoolExecutor(_SPARE_THREADS, "grpc-probe")
        method = partial(_method, self._uploads)
        services = {
            _PREDICTION: {
                "Predict": method(predicting, messages.PredictRequest, self._predict),
                "GetModelMetadata": method(probing, messages.GetModelMetadataRequest, self._metadata),
            },
            _MODEL: {"GetModelStatus": method(probing, messages.GetModelStatusRequest, self._status)},
            health.SERVICE_NAME: {
                "Check": method(probing, health_pb2.HealthCheckRequest, self._health.Check),
                "Watch": grpc.unary_stream_rpc_method_handler(
                    self._health.Watch,
                    health_pb2.HealthCheckRequest.FromString,
                    health_pb2.HealthCheckResponse.SerializeToString,
                ),
            },
        }
        options = {
            # By default a second server binds the same port without complaint, and takes half the clients.
            "grpc.so_reuseport": 0,
            "grpc.max_receive_message_length": limits.request_bytes,
            "grpc.server_handshake_timeout_ms": round(1000 * limits.silent_seconds),
            "grpc.max_connection_idle_ms": round(1000 * limits.idle_seconds),
            # Only a ping shows that a client has vanished without closing its connection.
            "grpc.keepalive_time_ms": round(1000 * limits.transfer_seconds),
            **channel_arguments,
        }
        self._server = grpc.server(
            ThreadPoolExecutor(_SPARE_THREADS, "grpc"),
            handlers=[grpc.method_handlers_generic_handler(*each) for each in services.items()],
            interceptors=[_Guard(keys)] if keys else None,
            options=list(options.items()),
        )
        # TF Serving reports the health of its services under their short names.
        for name in (_PREDICTION, _MODEL, "PredictionService", "ModelService"):
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        for module in (health_pb2, reflection_pb2):  # reflection describes only what is in its pool
            messages.POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        reflection.enable_server_reflection([*services, reflection.SERVICE_NAME], self._server, messages.POOL)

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
        self._uploads.stopped.set()
        return self._server.stop(grace_seconds)

    def _predict(self, request: Message, context: grpc.ServicerContext) -> Message:
        cancellation: Future[None] = Future()
        if not context.add_callback(cancellation.cancel):  # the call has ended already
            cancellation.cancel()
        seconds = context.time_remaining()
        if seconds is None or seconds > _NO_DEADLINE:
            seconds = self._service.limits.request_seconds
        deadline = time.monotonic() + seconds
        return self._service.predict(request, RequestContext(deadline, "GRPC", cancellation))

    def _metadata(self, request: Message, _context: grpc.ServicerContext) -> Message:
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid(f"metadata_field must be ['signature_def'], not {list(request.metadata_field)}.")
        with self._service.models.use(request.model_spec) as (version, servable):
            answered = {"name": request.model_spec.name, "version": {"value": version}}
            response = messages.GetModelMetadataResponse(model_spec=answered)
            response.metadata["signature_def"].Pack(servable.runner.signatures)
            if servable.directions is not None:
                response.metadata[DIRECTIONS].Pack(ParseDict(servable.directions.summary(), Struct()))
        return response

    def _status(self, request: Message, _context: grpc.ServicerContext) -> Message:
        """As in TF Serving, an empty name is NOT_FOUND."""
        if not request.HasField("model_spec"):
            raise invalid("Missing ModelSpec: set model_spec.name.")
        return self._service.models.get(request.model_spec.name).status(request.model_spec)


class _Guard(grpc.ServerInterceptor):
    """Refuses a call without a valid key before its message is read. Health checks need no key."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    def intercept_service(self, continuation: Callable, call: grpc.HandlerCallDetails) -> Any:
        try:
            if not call.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._keys.check(bearer(dict(call.invocation_metadata).get("authorization")))
        except ServingError as error:
            status = error.code, error.message
            return grpc.stream_unary_rpc_method_handler(lambda _, context: context.abort(*status))
        return continuation(call)


class _Uploads:
    """Cancels the calls whose message does not arrive in time, since each holds a thread."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self.stopped = seconds, threading.Event()
        self._deadlines: dict[grpc.ServicerContext, float] = {}
        threading.Thread(target=self._watch, name="grpc-uploads", daemon=True).start()

    def receive(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        self._deadlines[context] = time.monotonic() + self._seconds
        try:
            return next(messages, b"")
        finally:
            del self._deadlines[context]

    def _watch(self) -> None:
        while not self.stopped.wait(self._seconds / 10):
            for context, deadline in self._deadlines.copy().items():
                if deadline < time.monotonic():
                    context.cancel()


def _method(
    uploads: _Uploads, pool: ThreadPoolExecutor, request_type: Any, answer: Callable[[Any, Any], Any]
) -> grpc.RpcMethodHandler:
    """A handler that calls `answer(request, context)` on `pool`, and turns its errors into statuses.

    It takes its one message as a stream, which is the same on the wire, so that it can time the wait.
    """

    def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        sent = uploads.receive(messages, context)
        try:
            # If gRPC parsed the message, it would answer garbage with INTERNAL and log a traceback.
            return answer(request_type.FromString(sent), context).SerializeToString()
        except DecodeError:
            code, message = grpc.StatusCode.INVALID_ARGUMENT, f"This is not a {request_type.__name__}."
        except ServingError as error:
            code, message = error.code, error.message
        except Exception as error:
            code = grpc.StatusCode.INTERNAL
            message = unexpected(error, f"answering a {request_type.__name__}").message
        # `abort` sends no response before the status. gRPC would not retry a call that had a response.
        return context.abort(code, _truncated(message))

    handle.experimental_thread_pool = pool  # type: ignore[attr-defined]
    return grpc.stream_unary_rpc_method_handler(handle)


def _truncated(message: str) -> str:
    """Cut an error's message. It travels in a header, and clients drop a call whose headers are too large."""
    encoded = message.encode(errors="replace")
    suffix = "...TRUNCATED" if len(encoded) > _MAX_ERROR_BYTES else ""
    return encoded[:_MAX_ERROR_BYTES].decode(errors="ignore") + suffix
