"""TF Serving's REST API, with its two JSON formats: rows ("instances") and columns ("inputs")."""

import base64
import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from aiohttp import web
from google.protobuf.json_format import MessageToDict
from grpc import StatusCode

from keras_transformer.checks import well_formed
from keras_transformer.inference.signatures import DIRECTIONS
from keras_transformer.protocol import messages
from keras_transformer.protocol.messages import DType, Message, parse_tensor, to_tensor
from keras_transformer.server.core.http import HandlerPool, json_response
from keras_transformer.server.core.keys import Keys
from keras_transformer.server.core.servable import DEFAULT_SIGNATURE
from keras_transformer.server.core.service import RequestContext, Service
from keras_transformer.server.core.status import ServingError, invalid

_MAX_RANK = 32
# A limit on lists and objects: parsing holds the GIL, and a list takes 30 times the memory of its brackets.
_MAX_BRACKETS = 2**20
_EXAMPLE = '{"instances": ["A dog runs."]}'
_JSON_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number with a point or an exponent",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


def routes(service: Service, pool: HandlerPool, _keys: Keys) -> list[web.RouteDef]:
    found = []
    # TF Serving reads the fixed words of a path in upper or lower case, hence the patterns.
    for version in ("/{v:(?i:versions)}/{version:[0-9]+}", "/{v:(?i:labels)}/{label:[^/]+}", ""):
        base = "/{api:(?i:v1/models)}/{name:[^/]+}" + version
        found += [
            web.post(base + ":{verb:(?i:predict|classify|regress)}", partial(_predict, service, pool)),
            web.get(base + "/{page:(?i:metadata)}", partial(_metadata, service), allow_head=False),
            web.get(base, partial(_status, service), allow_head=False),
        ]
    # As in TF Serving, any other path or method under /v1/ is a 400.
    return [*found, web.route("*", "/{api:(?i:v1)}/{rest:(?s:.*)}", _unknown_route)]


async def _unknown_route(request: web.Request) -> web.Response:
    raise _malformed(request)


def _malformed(request: web.Request) -> ServingError:
    return invalid(
        f"Malformed request: {request.method} {request.rel_url.raw_path}. "
        "The routes are GET BASE, GET BASE/metadata and POST BASE:predict, "
        "where BASE is /v1/models/NAME, optionally with /versions/N or /labels/LABEL."
    )


async def _status(service: Service, request: web.Request) -> web.Response:
    spec = _model_spec(request)
    return json_response(_as_dict(service.models.get(spec.name).status(spec)))


async def _metadata(service: Service, request: web.Request) -> web.Response:
    spec = _model_spec(request)
    with service.models.use(spec) as (version, servable):
        metadata = {"signature_def": _as_dict(servable.runner.signatures)}
        if servable.directions is not None:
            metadata[DIRECTIONS] = servable.directions.summary()
    answered = messages.ModelSpec(name=spec.name, version={"value": version})
    return json_response({"model_spec": _as_dict(answered), "metadata": metadata})


async def _predict(service: Service, pool: HandlerPool, request: web.Request) -> web.Response:
    spec = _model_spec(request)
    if (verb := request.match_info["verb"].lower()) != "predict":
        raise ServingError(StatusCode.UNIMPLEMENTED, f"This server has :predict, but not :{verb}.")
    return await pool.answer(request, partial(_prediction, service, spec))


def _prediction(service: Service, spec: Message, body: bytearray, context: RequestContext) -> web.Response:
    """Parse a call, wait for its answer and encode it. All three are slow, so the pool runs this."""
    document, most_rows = _parse_json(body), service.limits.rows
    spec.signature_name = well_formed(document.get("signature_name") or DEFAULT_SIGNATURE)
    with service.models.use(spec) as (_, servable):
        dtypes = servable.input_types(spec.signature_name)  # JSON has no dtypes
    if not dtypes:
        raise invalid(f'Signature "{spec.signature_name}" has no inputs. Call it over gRPC.')
    request = messages.PredictRequest(model_spec=spec)
    for key, column in _json_columns(document, sorted(dtypes)).items():
        if isinstance(column, list) and len(column) > most_rows:  # The conversion below is slow.
            raise invalid(
                f"Input '{key}' has {len(column):,} rows, and the limit is {most_rows:,}. Send fewer."
            )
        request.inputs[key].CopyFrom(to_tensor(_to_array(key, column, dtypes[key])))
    response = service.predict(request, context)
    return json_response(_json_reply(response.outputs, by_row="instances" in document))


def _model_spec(request: web.Request) -> Message:
    """The model, and the version or label, that a request's path names."""
    found = request.match_info
    # A colon in a name or label must be written %3A. The router has decoded that, so look at the raw path.
    if request.rel_url.raw_path.count(":") != (1 if "verb" in found else 0):
        raise _malformed(request)
    spec = messages.ModelSpec(name=well_formed(found["name"]))
    if "label" in found:
        spec.version_label = well_formed(found["label"])
    if "version" in found:
        try:
            spec.version.value = int(found["version"])
        except ValueError:
            raise invalid("The version does not fit in 64 bits.") from None
    return spec


def _as_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def _parse_json(body: bytearray) -> dict[str, Any]:
    """A predict call's body, which has exactly one of `instances` and `inputs`."""
    if body.count(b"[") + body.count(b"{") > _MAX_BRACKETS:
        raise invalid(f"The body has over {_MAX_BRACKETS:,} opening brackets. Send less at once.")
    try:
        document = json.loads(body, parse_float=_finite)  # it reads byte-order marks and UTF-16 too
    except UnicodeDecodeError as error:
        raise invalid(
            f"The body is not UTF-8, at byte {error.start}. If it is compressed, set Content-Encoding."
        ) from None
    except json.JSONDecodeError as error:
        raise invalid(f"JSON Parse error: {error}. A request looks like {_EXAMPLE}.") from None
    except ValueError:
        raise invalid("JSON Parse error: a number is too large.") from None
    except RecursionError:
        raise invalid("JSON Parse error: lists or objects are nested too deeply.") from None
    if not isinstance(document, dict) or ("instances" in document) == ("inputs" in document):
        raise invalid(f'The body must be an object with one of "instances" and "inputs", as in {_EXAMPLE}.')
    if not isinstance(document.get("signature_name", ""), str):
        raise invalid('"signature_name" must be a string.')
    return document


def _json_columns(document: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Each of the signature's inputs, as nested lists."""
    if "instances" in document:
        return _transpose(document["instances"], names)
    inputs = document["inputs"]
    if not _is_named(inputs):
        return {_only_input(names, '"inputs"'): inputs}
    if missing := [name for name in names if name not in inputs]:
        raise invalid(f'"inputs" lacks {missing}. Over REST, every input must be sent: {names}.')
    return {name: inputs[name] for name in names}


def _to_array(name: str, column: Any, dtype: DType) -> np.ndarray:
    shape, values = _flatten(name, column)
    if dtype.name == "string":
        return np.array([_to_bytes(name, value) for value in values], object).reshape(shape)
    return _to_numbers(name, values, dtype.numpy).reshape(shape)


def _json_reply(outputs: Mapping[str, Message], *, by_row: bool) -> dict[str, Any]:
    """The answer, in the row or the columnar format. If there is only one output, it has no name."""
    lists = {name: _to_json(name, parse_tensor(outputs[name])) for name in sorted(outputs)}
    named = len(lists) != 1
    if not by_row:
        return {"outputs": lists if named else next(iter(lists.values()))}
    sizes = {len(values) if isinstance(values, list) else 0 for values in lists.values()}
    if len(sizes) != 1 or 0 in sizes:
        raise invalid('The outputs do not have one row for each instance. Send "inputs", not "instances".')
    rows = zip(*lists.values(), strict=True)
    return {"predictions": [dict(zip(lists, row, strict=True)) if named else row[0] for row in rows]}


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError
    return number


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def _only_input(names: list[str], what: str) -> str:
    if len(names) != 1:
        raise invalid(f"This signature has several inputs, so {what} must be an object with keys {names}.")
    return names[0]


def _transpose(instances: Any, names: list[str]) -> dict[str, Any]:
    if not (isinstance(instances, list) and instances):
        raise invalid(f'"instances" must be a list of at least one item, as in {_EXAMPLE}.')
    if not _is_named(instances[0]):
        return {_only_input(names, "each instance"): instances}
    for index, instance in enumerate(instances):
        if not (_is_named(instance) and instance.keys() == set(names)):
            raise invalid(
                f"Instance {index} must be an object with exactly the keys {names}. "
                'Other inputs need their own "signature_name".'
            )
    return {name: [instance[name] for instance in instances] for name in names}


def _flatten(name: str, column: Any) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, and their values in order."""
    shape, level = list[int](), [column]
    while level and isinstance(level[0], list):
        size = len(level[0])
        if not all(isinstance(item, list) and len(item) == size for item in level):
            raise invalid(f"Input '{name}' is ragged: its lists at depth {len(shape)} differ in length.")
        if len(shape) == _MAX_RANK:
            raise invalid(f"Input '{name}' has more than {_MAX_RANK} dimensions.")
        shape.append(size)
        level = [value for item in level for value in item]
    return shape, level


def _to_bytes(name: str, value: Any) -> bytes:
    try:
        if isinstance(value, str):
            return value.encode()
    except UnicodeEncodeError as error:
        raise invalid(
            f"Input '{name}' holds half of a surrogate pair at character {error.start}. "
            "Was the text cut in the middle of an emoji?"
        ) from None
    if not _is_base64(value):
        raise _mistyped(name, value, 'a string or {"b64": "..."}')
    letters = "".join(value["b64"].split()).rstrip("=")  # tools wrap lines, and some leave out the padding
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise invalid(f"Input '{name}' holds a \"b64\" value that is not base64.") from None


def _to_numbers(name: str, values: list[Any], dtype: np.dtype) -> np.ndarray:
    accepted: tuple[type, ...]
    low: float
    if dtype.kind == "b":
        accepted, expected, low, high = (bool,), _JSON_NAMES[bool], 0, 1.0
    elif dtype.kind in "iu":
        accepted, expected, low, high = (int,), _JSON_NAMES[int], np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "c":
        raise ServingError(StatusCode.UNIMPLEMENTED, f"Input '{name}' is {dtype.name}, which JSON lacks.")
    else:
        high = float(ml_dtypes.finfo(dtype).max)  # NumPy's own finfo does not know bfloat16
        accepted, expected, low = (int, float), "a number", -high
    for value in values:
        if type(value) not in accepted:
            raise _mistyped(name, value, expected)
        finite = type(value) is int or math.isfinite(value)  # `isfinite` overflows on a huge int
        if finite and not low <= value <= high:
            raise invalid(f"Input '{name}' holds a number outside {dtype.name}'s range, {low} to {high}.")
    return np.array(list(map(accepted[-1], values)), dtype)


def _mistyped(name: str, value: Any, expected: str) -> ServingError:
    return invalid(f"Each value of input '{name}' must be {expected}, not {_JSON_NAMES[type(value)]}.")


def _to_json(name: str, array: np.ndarray) -> Any:
    dtype = array.dtype
    if dtype.hasobject:
        values: list[Any]
        if name.endswith("_bytes"):
            values = [{"b64": base64.b64encode(value).decode()} for value in array.flat]
        else:
            values = [value.decode(errors="replace") for value in array.flat]
        return np.array(values, object).reshape(array.shape).tolist()
    if dtype.name in ("float16", "bfloat16", "float32"):
        # Go through strings, for the shortest digits of each float32: 0.1, not 0.10000000149011612.
        return array.astype("float32").astype(str).astype("float64").tolist()
    if dtype.kind == "c":
        raise invalid(f"Output '{name}' is {dtype.name}, which JSON lacks. Call this signature over gRPC.")
    return array.tolist()
