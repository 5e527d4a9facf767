"""TF Serving's three methods, from request message to response message, whatever the transport."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, GetModelMetadataResponse
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, GetModelStatusResponse
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from keras_transformer.server.cancellation import Cancellation
from keras_transformer.server.limits import Limits
from keras_transformer.server.metrics import Metrics
from keras_transformer.server.servable import Servable
from keras_transformer.server.status import ServingError, invalid
from keras_transformer.server.versions import ModelVersions


class Service:
    """Each method raises `ServingError` with the code that TF Serving answers."""

    def __init__(self, models: Sequence[ModelVersions], limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self._models = {model.name: model for model in models}
        self._metrics = Metrics()

    def model_names(self) -> list[str]:
        """The models that this server is configured with, in the configuration's order."""
        return list(self._models)

    def metrics_text(self) -> bytes:
        """The page that Prometheus reads, of type `metrics.CONTENT_TYPE`."""
        return self._metrics.text()

    def predict(
        self,
        request: PredictRequest,
        timeout: float | None,
        *,
        entrypoint: Literal["GRPC", "REST"] = "GRPC",
        cancellation: Cancellation | None = None,
    ) -> PredictResponse:
        """Block until the answer is there, `timeout` seconds have passed, or `cancellation` is cancelled."""
        name, began, code = request.model_spec.name, time.monotonic(), StatusCode.INTERNAL
        try:
            with self._resolve(request.model_spec) as (version, servable):
                response = servable.predict(request, timeout)
            code = StatusCode.OK
        except ServingError as error:
            code = error.code
            raise
        finally:
            known = name if name in self._models else ""
            self._metrics.count_request(known, entrypoint, code, time.monotonic() - began)
        response.model_spec.name = name
        response.model_spec.version.value = version
        return response

    def metadata(self, request: GetModelMetadataRequest) -> GetModelMetadataResponse:
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid(f"metadata_field must be ['signature_def'], not {list(request.metadata_field)}.")
        with self._resolve(request.model_spec) as (version, servable):
            response = GetModelMetadataResponse()
            response.metadata["signature_def"].Pack(servable.signatures)
        response.model_spec.name = request.model_spec.name
        response.model_spec.version.value = version
        return response

    def status(self, request: GetModelStatusRequest) -> GetModelStatusResponse:
        """Unlike the other two, this ignores labels and takes an empty name for an unknown one."""
        if not request.HasField("model_spec"):
            raise invalid("Missing ModelSpec: set model_spec.name.")
        spec = request.model_spec
        statuses = self._model(spec.name).statuses()
        if spec.HasField("version"):
            statuses = [status for status in statuses if status.version == spec.version.value]
            if not statuses:
                message = f"Could not find version {spec.version.value} of model '{spec.name}'."
                raise ServingError(StatusCode.NOT_FOUND, message)
        return GetModelStatusResponse(model_version_status=statuses)

    @contextmanager
    def _resolve(self, spec: ModelSpec) -> Iterator[tuple[int, Servable]]:
        if not spec.name:
            raise invalid("Missing ModelSpec name: set model_spec.name.")
        if spec.HasField("version_label"):
            raise invalid(f"Unrecognized servable version label: {spec.version_label}")
        with self._model(spec.name).use(spec.version.value if spec.HasField("version") else None) as held:
            yield held

    def _model(self, name: str) -> ModelVersions:
        if name not in self._models:
            message = f"No model is named '{name}'. This server has: {', '.join(self._models)}."
            raise ServingError(StatusCode.NOT_FOUND, message)
        return self._models[name]
