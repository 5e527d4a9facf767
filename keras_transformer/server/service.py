"""TF Serving's three methods, from request message to response message, whatever the transport."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Struct
from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, GetModelMetadataResponse
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, GetModelStatusResponse
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from keras_transformer.artifacts import Arrays
from keras_transformer.inference.served import DIRECTIONS, summary
from keras_transformer.server import tensors
from keras_transformer.server.batching import Batcher
from keras_transformer.server.config import Batching, Limits
from keras_transformer.server.costs import is_quick
from keras_transformer.server.metrics import Metrics
from keras_transformer.server.servable import Call, Servable
from keras_transformer.server.status import ServingError, invalid
from keras_transformer.server.versions import Models


@dataclass(frozen=True)
class Caller:
    """The client of one request."""

    deadline: float  # by `time.monotonic`
    entrypoint: Literal["GRPC", "REST"]
    cancellation: Future[None]  # which the transport cancels when the client has gone

    @classmethod
    def within(
        cls, seconds: float, entrypoint: Literal["GRPC", "REST"], cancellation: Future[None]
    ) -> "Caller":
        return cls(time.monotonic() + seconds, entrypoint, cancellation)


class Budget:
    """A limit on the total that the requests in progress hold."""

    def __init__(self, most: int, unit: str) -> None:
        self._most, self._unit = most, unit
        self._lock = threading.Lock()
        self.used = 0

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        with self._lock:
            if self.used + amount > self._most:
                message = f"The queue is full: it holds {self._most:,} {self._unit}. Try again later."
                raise ServingError(StatusCode.UNAVAILABLE, message)
            self.used += amount
        try:
            yield
        finally:
            with self._lock:
                self.used -= amount


class Service:
    """What gRPC and REST both call. Errors are `ServingError`s, with the codes that TF Serving answers."""

    def __init__(self, models: Models, limits: Limits, batching: Batching) -> None:
        self.models, self.limits, self.metrics = models, limits, Metrics()
        self._batching, self._batcher = batching, Batcher(batching, self.metrics)
        self._requests = Budget(limits.requests, "requests")
        self._bytes = Budget(limits.held_bytes, "bytes")
        # Costly requests stay for long, and must leave room for the others.
        self._costly = Budget(limits.requests - limits.requests // 4, "costly requests")
        self._costly_bytes = Budget(limits.held_bytes - limits.held_bytes // 8, "bytes of costly requests")

    @property
    def in_progress(self) -> int:
        """Predictions that are waiting or running."""
        return self._requests.used

    def predict(self, request: PredictRequest, caller: Caller) -> PredictResponse:
        name = request.model_spec.name
        with self.request(request.model_spec, caller) as (version, servable):
            call = servable.read(request, self.limits)
            found = self.run(name, servable, call, caller)
            return PredictResponse(
                model_spec={"name": name, "version": {"value": version}, "signature_name": call.signature},
                outputs={key: tensors.to_proto(found[key]) for key in call.outputs},
            )

    @contextmanager
    def request(self, spec: ModelSpec, caller: Caller) -> Iterator[tuple[int, Servable]]:
        """Admit a request, hold the version that it names, and count how it ends."""
        began, code = time.monotonic(), StatusCode.INTERNAL
        try:
            with self._requests.taking(1), self.models.use(spec) as held:
                yield held
            code = StatusCode.OK
        except ServingError as error:
            code = error.code
            raise
        finally:
            known = spec.name if spec.name in self.models.names() else ""  # a client must not choose a label
            self.metrics.count_request(known, caller.entrypoint, code, time.monotonic() - began)

    def run(self, name: str, servable: Servable, call: Call, caller: Caller) -> Arrays:
        """Wait for the outputs, within a `request`. It ends when the caller's time is up or it has gone."""
        size, costly = call.size(), int(not is_quick(call.costs, self._batching))
        with self._costly.taking(costly), self._costly_bytes.taking(costly * size), self._bytes.taking(size):
            return self._batcher.run(name, servable, call, caller.deadline, caller.cancellation)

    def metadata(self, request: GetModelMetadataRequest) -> GetModelMetadataResponse:
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid(f"metadata_field must be ['signature_def'], not {list(request.metadata_field)}.")
        spec = request.model_spec
        with self.models.use(spec) as (version, servable):
            response = GetModelMetadataResponse(model_spec={"name": spec.name, "version": {"value": version}})
            response.metadata["signature_def"].Pack(servable.runner.signatures)
            if servable.directions is not None:
                response.metadata[DIRECTIONS].Pack(ParseDict(summary(servable.directions), Struct()))
        return response

    def status(self, request: GetModelStatusRequest) -> GetModelStatusResponse:
        """As in TF Serving, this ignores labels, and answers NOT_FOUND to an empty name."""
        if not request.HasField("model_spec"):
            raise invalid("Missing ModelSpec: set model_spec.name.")
        spec = request.model_spec
        statuses = self.models.get(spec.name).statuses()
        if spec.HasField("version"):
            statuses = [status for status in statuses if status.version == spec.version.value]
            if not statuses:
                message = f"Could not find version {spec.version.value} of model '{spec.name}'."
                raise ServingError(StatusCode.NOT_FOUND, message)
        return GetModelStatusResponse(model_version_status=statuses)

    def close(self) -> None:
        """Fail what is queued, cancel what is running, and unload the models."""
        for lane in self._batcher.lanes.values():
            lane.stop()
        self.models.close()
        for lane in self._batcher.lanes.values():
            lane.join()
