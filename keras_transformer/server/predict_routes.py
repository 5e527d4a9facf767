"""TF Serving's REST API."""

from functools import partial
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from keras_transformer.inference.served import DIRECTIONS
from keras_transformer.server import tensors
from keras_transformer.server.handling import Workers, json_response, valid_unicode
from keras_transformer.server.servable import DEFAULT_SIGNATURE
from keras_transformer.server.service import Caller, Service
from keras_transformer.server.status import ServingError, invalid


def routes(service: Service, workers: Workers) -> list[web.RouteDef]:
    found = []
    # TF Serving reads the fixed words of a path in upper or lower case, hence the patterns.
    for version in ("/{v:(?i:versions)}/{version:[0-9]+}", "/{v:(?i:labels)}/{label:[^/]+}", ""):
        base = "/{api:(?i:v1/models)}/{name:[^/]+}" + version
        found += [
            web.post(base + ":{verb:(?i:predict|classify|regress)}", partial(_predict, service, workers)),
            web.get(base + "/{page:(?i:metadata)}", partial(_metadata, service), allow_head=False),
            web.get(base, partial(_status, service), allow_head=False),
        ]
    return found


def malformed(request: web.Request) -> ServingError:
    return invalid(
        f"Malformed request: {request.method} {request.rel_url.raw_path}. "
        "The routes are GET BASE, GET BASE/metadata and POST BASE:predict, "
        "where BASE is /v1/models/NAME, optionally with /versions/N or /labels/LABEL."
    )


async def _status(service: Service, request: web.Request) -> web.Response:
    return json_response(_as_dict(service.status(GetModelStatusRequest(model_spec=_model_spec(request)))))


async def _metadata(service: Service, request: web.Request) -> web.Response:
    asked = GetModelMetadataRequest(model_spec=_model_spec(request), metadata_field=["signature_def"])
    found = service.metadata(asked)
    signatures = _as_dict(SignatureDefMap.FromString(found.metadata["signature_def"].value))
    metadata = {"signature_def": signatures}
    if DIRECTIONS in found.metadata:
        metadata[DIRECTIONS] = _as_dict(Struct.FromString(found.metadata[DIRECTIONS].value))
    return json_response({"model_spec": _as_dict(found.model_spec), "metadata": metadata})


async def _predict(service: Service, workers: Workers, request: web.Request) -> web.Response:
    spec = _model_spec(request)
    if (verb := request.match_info["verb"].lower()) != "predict":
        raise ServingError(StatusCode.UNIMPLEMENTED, f"This server has :predict, but not :{verb}.")
    return await workers.answer(request, partial(_prediction, service, spec))


def _prediction(service: Service, spec: ModelSpec, body: bytearray, caller: Caller) -> web.Response:
    """Parse a call, wait for its answer and encode it. All three are slow, so a worker runs this."""
    document, most_rows = tensors.parse_json(body), service.limits.rows
    spec.signature_name = valid_unicode(document.get("signature_name") or DEFAULT_SIGNATURE)
    with service.models.use(spec) as (_, servable):
        dtypes = servable.input_types(spec.signature_name)  # JSON does not tell them
    if not dtypes:
        raise invalid(f'Signature "{spec.signature_name}" has no inputs. Call it over gRPC.')
    request = PredictRequest(model_spec=spec)
    for key, column in tensors.json_columns(document, sorted(dtypes)).items():
        if isinstance(column, list) and len(column) > most_rows:  # before the slow conversion
            raise invalid(
                f"Input '{key}' has {len(column):,} rows, and the limit is {most_rows:,}. Send fewer."
            )
        request.inputs[key].CopyFrom(tensors.column_to_proto(key, column, dtypes[key]))
    response = service.predict(request, caller)
    return json_response(tensors.json_reply(response.outputs, by_row="instances" in document))


def _model_spec(request: web.Request) -> ModelSpec:
    """The model, and the version or label, that a request's path names."""
    found = request.match_info
    # A colon in a name or label must be written %3A. The router has decoded that, so look at the raw path.
    if request.rel_url.raw_path.count(":") != (1 if "verb" in found else 0):
        raise malformed(request)
    spec = ModelSpec(name=valid_unicode(found["name"]))
    if "label" in found:
        spec.version_label = valid_unicode(found["label"])
    if "version" in found:
        try:
            spec.version.value = int(found["version"])
        except ValueError:
            raise invalid("The version does not fit in 64 bits.") from None
    return spec


def _as_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
