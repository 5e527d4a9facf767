"""TF Serving's three methods, from request message to response message, for both gRPC and REST."""

from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Struct
from grpc import StatusCode

from keras_transformer.inference.signatures import DIRECTIONS
from keras_transformer.protocol import messages
from keras_transformer.protocol.messages import Message, to_tensor
from keras_transformer.server.core.service import RequestContext, Service
from keras_transformer.server.core.status import ServingError, invalid


def predict(service: Service, request: Message, context: RequestContext) -> Message:
    name = request.model_spec.name
    with service.request(request.model_spec, context) as (version, servable):
        call = servable.read(request, service.limits)
        found = service.run(name, servable, call, context)
        return messages.PredictResponse(
            model_spec={"name": name, "version": {"value": version}, "signature_name": call.signature},
            outputs={key: to_tensor(found[key], packed=False) for key in call.outputs},
        )


def metadata(service: Service, request: Message) -> Message:
    if set(request.metadata_field) != {"signature_def"}:
        raise invalid(f"metadata_field must be ['signature_def'], not {list(request.metadata_field)}.")
    spec = request.model_spec
    with service.models.use(spec) as (version, servable):
        response = messages.GetModelMetadataResponse(
            model_spec={"name": spec.name, "version": {"value": version}}
        )
        response.metadata["signature_def"].Pack(servable.runner.signatures)
        if servable.directions is not None:
            response.metadata[DIRECTIONS].Pack(ParseDict(servable.directions.summary(), Struct()))
    return response


def status(service: Service, request: Message) -> Message:
    """As in TF Serving, this ignores labels, and answers NOT_FOUND to an empty name."""
    if not request.HasField("model_spec"):
        raise invalid("Missing ModelSpec: set model_spec.name.")
    spec = request.model_spec
    statuses = service.models.get(spec.name).statuses()
    if spec.HasField("version"):
        statuses = [status for status in statuses if status.version == spec.version.value]
        if not statuses:
            message = f"Could not find version {spec.version.value} of model '{spec.name}'."
            raise ServingError(StatusCode.NOT_FOUND, message)
    return messages.GetModelStatusResponse(model_version_status=statuses)
