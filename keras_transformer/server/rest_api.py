"""TF Serving's REST routes under /v1/, whatever the HTTP server."""

import json
import re
from typing import Any
from urllib.parse import unquote

import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from keras_transformer.server import json_tensors
from keras_transformer.server.cancellation import Cancellation
from keras_transformer.server.servable import DEFAULT_SIGNATURE
from keras_transformer.server.service import Service
from keras_transformer.server.status import ServingError, invalid

# Any other code is 500.
HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}

_ROUTE = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]+)|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>/metadata|:predict|:classify|:regress|)",
    re.IGNORECASE,
)


def route(method: str, raw_path: str) -> tuple[ModelSpec, str]:
    """The model that a path names, and what is asked of it: "predict", "metadata" or "status"."""
    found = _ROUTE.fullmatch(raw_path)
    if not found or method != ("POST" if found["action"].startswith(":") else "GET"):
        raise invalid(
            f"Malformed request: {method} {raw_path}. The routes are GET BASE, GET BASE/metadata and POST "
            "BASE:predict, where BASE is /v1/models/NAME, optionally with /versions/N or /labels/LABEL."
        )
    action = found["action"][1:].lower() or "status"
    if action in ("classify", "regress"):
        raise ServingError(StatusCode.UNIMPLEMENTED, f"This server has :predict, but not :{action}.")
    spec = ModelSpec(name=_unquote(found["name"]))
    if found["label"]:
        spec.version_label = _unquote(found["label"])
    if found["version"]:
        try:
            spec.version.value = int(found["version"])
        except ValueError:
            raise invalid("The version does not fit in 64 bits.") from None
    return spec, action


def status(service: Service, spec: ModelSpec) -> bytes:
    return _encode(_as_dict(service.status(GetModelStatusRequest(model_spec=spec))))


def metadata(service: Service, spec: ModelSpec) -> bytes:
    found = service.metadata(GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"]))
    signatures = _as_dict(SignatureDefMap.FromString(found.metadata["signature_def"].value))
    return _encode({"model_spec": _as_dict(found.model_spec), "metadata": {"signature_def": signatures}})


def predict(
    service: Service, spec: ModelSpec, body: bytearray, timeout: float | None, cancellation: Cancellation
) -> bytes:
    document = json_tensors.parse(body)
    name = document.get("signature_name") or DEFAULT_SIGNATURE
    dtypes = _input_types(service, spec, name)
    request = PredictRequest(model_spec=spec)
    request.model_spec.signature_name = name
    for key, column in json_tensors.columns(document, sorted(dtypes)).items():
        if isinstance(column, list) and len(column) > service.limits.rows:  # before the slow conversion
            raise invalid(
                f"Input '{key}' has {len(column):,} rows, and the limit is {service.limits.rows:,}. "
                "Send them in several requests."
            )
        request.inputs[key].CopyFrom(json_tensors.to_tensor(key, column, dtypes[key]))
    response = service.predict(request, timeout, entrypoint="REST", cancellation=cancellation)
    return _encode(json_tensors.reply(response.outputs, by_row="instances" in document))


def translators(service: Service) -> bytes:
    """The models that the playground can use: those loaded that have `beam_search`."""
    names = []
    for name in service.model_names():
        try:
            _input_types(service, ModelSpec(name=name), "beam_search")
        except ServingError:
            continue
        names.append(name)
    return _encode({"models": names})


def error(message: str) -> bytes:
    return _encode({"error": message})


def _input_types(service: Service, spec: ModelSpec, signature: str) -> dict[str, tf.DType]:
    known = service.input_types(spec)
    if signature not in known:
        names = ", ".join(sorted(known))
        raise invalid(f'Serving signature name: "{signature[:100]}" not found. This model has: {names}.')
    return {key: tf.as_dtype(dtype) for key, dtype in known[signature].items()}


def _unquote(segment: str) -> str:
    return unquote(segment.encode(errors="surrogateescape"))


def _as_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def _encode(document: object) -> bytes:
    return json.dumps(document, ensure_ascii=False).encode(errors="replace") + b"\n"
