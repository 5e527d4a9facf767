"""Between the JSON of a REST predict call and tensors, in TF Serving's row and columnar formats."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow.core.framework.tensor_pb2 import TensorProto

from keras_transformer.server.status import ServingError, invalid
from keras_transformer.server.tensors import to_proto

_MAX_RANK = 32
# The parser holds every other thread up, and a list takes thirty times the memory of its two brackets.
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


def parse(body: bytearray) -> dict[str, Any]:
    """A predict call's body, which has exactly one of `instances` and `inputs`."""
    if body.count(b"[") + body.count(b"{") > _MAX_BRACKETS:
        raise invalid(f"The body has over {_MAX_BRACKETS:,} opening brackets. Send less at once.")
    try:
        document = json.loads(body, parse_float=_finite)  # which also sees to byte-order marks and UTF-16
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


def columns(document: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Each of the signature's inputs, as nested lists."""
    if "instances" in document:
        return _transpose(document["instances"], names)
    inputs = document["inputs"]
    if not _is_named(inputs):
        return {_only_input(names, '"inputs"'): inputs}
    if missing := [name for name in names if name not in inputs]:
        raise invalid(f'"inputs" lacks {missing}. Over REST, every input must be sent: {names}.')
    return {name: inputs[name] for name in names}


def to_tensor(name: str, column: Any, dtype: tf.DType) -> TensorProto:
    shape, values = _flatten(name, column)
    if dtype == tf.string:
        array = np.array([_to_bytes(name, value) for value in values], object)
    else:
        array = _to_numbers(name, values, dtype)
    return to_proto(array.reshape(shape))


def reply(outputs: Mapping[str, TensorProto], *, by_row: bool) -> dict[str, Any]:
    """A signature's only output goes unnamed."""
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
        if not low <= value <= high and (type(value) is int or math.isfinite(value)):
            raise invalid(f"Input '{name}' holds a number outside {dtype.name}'s range, {low} to {high}.")
    return np.array([kind(value) for value in values], dtype.as_numpy_dtype)


def _mistyped(name: str, value: Any, expected: str) -> ServingError:
    return invalid(f"Each value of input '{name}' must be {expected}, not {_JSON_NAMES[type(value)]}.")


def _to_json(name: str, proto: TensorProto) -> Any:
    dtype, array = tf.as_dtype(proto.dtype), tf.make_ndarray(proto)
    if dtype == tf.string:
        spell = _as_base64 if name.endswith("_bytes") else lambda value: value.decode(errors="replace")
        return np.array([spell(value) for value in array.flat], object).reshape(array.shape).tolist()
    if dtype.is_floating and dtype != tf.float64:
        # By way of the shortest digits that give the same float32: 0.1, not 0.10000000149011612.
        return array.astype("float32").astype(str).astype("float64").tolist()
    if dtype.is_complex:
        raise invalid(f"Output '{name}' is {dtype.name}, which JSON lacks. Call this signature over gRPC.")
    return array.tolist()


def _as_base64(value: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(value).decode()}
