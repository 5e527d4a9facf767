"""Tensors as they travel: TensorProto messages over gRPC, and TF Serving's two JSON formats over REST."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo

from keras_transformer.server.status import ServingError, invalid

# A tensor with fewer values than its shape repeats the last one, so a tiny request can ask for terabytes.
_MAX_REPEATED_BYTES = 64 * 2**20
_STRING_OVERHEAD = 64

# The repeated field of each dtype, and the type that its bits are stored as where that differs.
_FIELDS: dict[str, tuple[str, type | None]] = {
    "string": ("string_val", None),
    "bool": ("bool_val", None),
    "float32": ("float_val", None),
    "float64": ("double_val", None),
    "int64": ("int64_val", None),
    "uint32": ("uint32_val", None),
    "uint64": ("uint64_val", None),
    "complex64": ("scomplex_val", np.float32),
    "complex128": ("dcomplex_val", np.float64),
    **dict.fromkeys(("float16", "bfloat16"), ("half_val", np.uint16)),
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), ("int_val", None)),
}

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


def shape_of(tensor: TensorProto | TensorInfo) -> list[int]:
    return [dim.size for dim in tensor.tensor_shape.dim]


def to_array(name: str, proto: TensorProto, dtype: tf.DType) -> np.ndarray:
    """Read the input called `name`, from either repeated fields or `tensor_content`."""
    if proto.dtype != dtype.as_datatype_enum:
        known = proto.dtype in types_pb2.DataType.values()
        sent = types_pb2.DataType.Name(proto.dtype) if known else proto.dtype
        raise invalid(
            f"Input '{name}' must be {types_pb2.DataType.Name(dtype.as_datatype_enum)}, not {sent}."
        )
    shape = shape_of(proto)
    if _repeated_bytes(proto, dtype, shape) > _MAX_REPEATED_BYTES:
        raise invalid(f"Input '{name}' has far fewer values than its shape {shape} needs.")
    try:
        # TF Serving's own parser: `tf.make_ndarray` cannot read strings from `tensor_content`.
        tensor = tf.io.parse_tensor(proto.SerializeToString(), dtype)
        return np.asarray(tensor.numpy(), dtype.as_numpy_dtype)
    except (tf.errors.OpError, ValueError):
        raise invalid(f"Input '{name}' cannot be parsed as a {dtype.name} tensor of shape {shape}.") from None


def to_proto(array: np.ndarray) -> TensorProto:
    """Write values to the repeated fields, as TF Serving does; `tf.make_tensor_proto` would pack numbers."""
    dtype = tf.as_dtype(array.dtype)
    field, stored_as = _field(dtype)
    values = array.ravel() if stored_as is None else array.ravel().view(stored_as)
    proto = TensorProto(dtype=dtype.as_datatype_enum, tensor_shape=tf.TensorShape(array.shape).as_proto())
    getattr(proto, field).extend(values.tolist())
    return proto


def _field(dtype: tf.DType) -> tuple[str, type | None]:
    if dtype.name not in _FIELDS:
        raise ServingError(StatusCode.UNIMPLEMENTED, f"This server does not handle {dtype.name} tensors.")
    return _FIELDS[dtype.name]


def _repeated_bytes(proto: TensorProto, dtype: tf.DType, shape: list[int]) -> int:
    """About how many bytes repeating the last value would add, to fill `shape`."""
    values = getattr(proto, _field(dtype)[0])
    missing = math.prod(shape) - (len(proto.tensor_content) or len(values))
    if dtype == tf.string:
        return missing * (_STRING_OVERHEAD + (len(values[-1]) if values else 0))
    return missing if proto.tensor_content else missing * dtype.size


# JSON, in the row format ("instances") and the columnar one ("inputs")


def parse_json(body: bytearray) -> dict[str, Any]:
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


def json_columns(document: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Each of the signature's inputs, as nested lists."""
    if "instances" in document:
        return _transpose(document["instances"], names)
    inputs = document["inputs"]
    if not _is_named(inputs):
        return {_only_input(names, '"inputs"'): inputs}
    if missing := [name for name in names if name not in inputs]:
        raise invalid(f'"inputs" lacks {missing}. Over REST, every input must be sent: {names}.')
    return {name: inputs[name] for name in names}


def column_to_proto(name: str, column: Any, dtype: tf.DType) -> TensorProto:
    shape, values = _flatten(name, column)
    if dtype == tf.string:
        array = np.array([_to_bytes(name, value) for value in values], object)
    else:
        array = _to_numbers(name, values, dtype)
    return to_proto(array.reshape(shape))


def json_reply(outputs: Mapping[str, TensorProto], *, by_row: bool) -> dict[str, Any]:
    """The answer, in the row or the columnar format. If there is only one output, it has no name."""
    lists = {name: _to_json(name, outputs[name]) for name in sorted(outputs)}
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


def _to_numbers(name: str, values: list[Any], dtype: tf.DType) -> np.ndarray:
    accepted: tuple[type, ...]
    if dtype.is_bool:
        accepted, expected = (bool,), _JSON_NAMES[bool]
    elif dtype.is_integer:
        accepted, expected = (int,), _JSON_NAMES[int]
    elif dtype.is_floating:
        accepted, expected = (int, float), "a number"
    else:
        raise ServingError(StatusCode.UNIMPLEMENTED, f"Input '{name}' is {dtype.name}, which JSON lacks.")
    kind = int if dtype.is_integer else float
    low, high = (0, 1) if dtype.is_bool else (kind(dtype.min), kind(dtype.max))
    for value in values:
        if type(value) not in accepted:
            raise _mistyped(name, value, expected)
        finite = type(value) is int or math.isfinite(value)  # `isfinite` overflows on a huge int
        if finite and not low <= value <= high:
            raise invalid(f"Input '{name}' holds a number outside {dtype.name}'s range, {low} to {high}.")
    return np.array([kind(value) for value in values], dtype.as_numpy_dtype)


def _mistyped(name: str, value: Any, expected: str) -> ServingError:
    return invalid(f"Each value of input '{name}' must be {expected}, not {_JSON_NAMES[type(value)]}.")


def _to_json(name: str, proto: TensorProto) -> Any:
    dtype, array = tf.as_dtype(proto.dtype), tf.make_ndarray(proto)
    if dtype == tf.string:
        values: list[Any]
        if name.endswith("_bytes"):
            values = [{"b64": base64.b64encode(value).decode()} for value in array.flat]
        else:
            values = [value.decode(errors="replace") for value in array.flat]
        return np.array(values, object).reshape(array.shape).tolist()
    if dtype.is_floating and dtype != tf.float64:
        # Go through strings, for the shortest digits of each float32: 0.1, not 0.10000000149011612.
        return array.astype("float32").astype(str).astype("float64").tolist()
    if dtype.is_complex:
        raise invalid(f"Output '{name}' is {dtype.name}, which JSON lacks. Call this signature over gRPC.")
    return array.tolist()
