"""Between TensorProto messages and NumPy arrays."""

import math

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow.core.framework import types_pb2
from tensorflow.core.framework.tensor_pb2 import TensorProto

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


def to_array(name: str, proto: TensorProto, dtype: tf.DType) -> np.ndarray:
    """Read the input called `name`, from either repeated fields or `tensor_content`."""
    if proto.dtype != dtype.as_datatype_enum:
        known = proto.dtype in types_pb2.DataType.values()
        sent = types_pb2.DataType.Name(proto.dtype) if known else proto.dtype
        raise invalid(
            f"Input '{name}' must be {types_pb2.DataType.Name(dtype.as_datatype_enum)}, not {sent}."
        )
    shape = [dim.size for dim in proto.tensor_shape.dim]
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
    values = getattr(proto, _field(dtype)[0])
    missing = math.prod(shape) - (len(proto.tensor_content) or len(values))
    if dtype == tf.string:
        return missing * (_STRING_OVERHEAD + (len(values[-1]) if values else 0))
    return missing if proto.tensor_content else missing * dtype.size
