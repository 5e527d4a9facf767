"""TF Serving's messages, and NumPy arrays to and from their tensors.

The stock stubs import all of TensorFlow. These classes are built from the same descriptors, which
tests/server/descriptors.py copies into tf_serving.binpb, so their names and bytes are the same.
"""

import itertools
import math
from importlib import import_module, resources
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

from keras_transformer.errors import UserError

Message = Any  # the classes are made at run time, so a type checker does not know their fields

# The stock stubs register the same names in protobuf's default pool, so ours have a pool of their own.
POOL = DescriptorPool()
_COMPILED = (resources.files(__package__) / "tf_serving.binpb").read_bytes()
for _file in FileDescriptorSet.FromString(_COMPILED).file:
    POOL.Add(_file)


def _message_class(name: str, package: str = "tensorflow.serving") -> Any:
    return GetMessageClass(POOL.FindMessageTypeByName(f"{package}.{name}"))


GetModelMetadataRequest = _message_class("GetModelMetadataRequest")
GetModelMetadataResponse = _message_class("GetModelMetadataResponse")
GetModelStatusRequest = _message_class("GetModelStatusRequest")
GetModelStatusResponse = _message_class("GetModelStatusResponse")
ModelServerConfig = _message_class("ModelServerConfig")
ModelSpec = _message_class("ModelSpec")
ModelVersionStatus = _message_class("ModelVersionStatus")
PredictionLog = _message_class("PredictionLog")
PredictRequest = _message_class("PredictRequest")
PredictResponse = _message_class("PredictResponse")
SignatureDefMap = _message_class("SignatureDefMap")
TensorProto = _message_class("TensorProto", "tensorflow")


class DType(NamedTuple):
    """A type of tensor, and how a TensorProto holds its values when they are not in `tensor_content`."""

    name: str  # TensorFlow and NumPy spell it alike.
    enum_name: str
    field: str
    field_dtype: str  # A value of the field may be a 16-bit float's bits, or one part of a complex number.

    @property
    def numpy(self) -> np.dtype:
        """Strings are objects that hold bytes, because NumPy's own string types drop trailing NULs."""
        if self.name == "bfloat16":
            return np.dtype(import_module("ml_dtypes").bfloat16)
        return np.dtype(object if self.name == "string" else self.name)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("string", "DT_STRING", "string_val", "object"),
        DType("bool", "DT_BOOL", "bool_val", "bool"),
        DType("int8", "DT_INT8", "int_val", "int8"),
        DType("int16", "DT_INT16", "int_val", "int16"),
        DType("int32", "DT_INT32", "int_val", "int32"),
        DType("int64", "DT_INT64", "int64_val", "int64"),
        DType("uint8", "DT_UINT8", "int_val", "uint8"),
        DType("uint16", "DT_UINT16", "int_val", "uint16"),
        DType("uint32", "DT_UINT32", "uint32_val", "uint32"),
        DType("uint64", "DT_UINT64", "uint64_val", "uint64"),
        DType("float16", "DT_HALF", "half_val", "uint16"),
        DType("bfloat16", "DT_BFLOAT16", "half_val", "uint16"),
        DType("float32", "DT_FLOAT", "float_val", "float32"),
        DType("float64", "DT_DOUBLE", "double_val", "float64"),
        DType("complex64", "DT_COMPLEX64", "scomplex_val", "float32"),
        DType("complex128", "DT_COMPLEX128", "dcomplex_val", "float64"),
    )
}
ENUM_NAMES = {value.number: value.name for value in POOL.FindEnumTypeByName("tensorflow.DataType").values}
DTYPES_BY_NUMBER = {TensorProto(dtype=dtype.enum_name).dtype: dtype for dtype in DTYPES.values()}


def shape_of(tensor: Message) -> list[int]:
    """The shape of a TensorProto, or of a signature's TensorInfo."""
    return [dim.size for dim in tensor.tensor_shape.dim]


def to_tensor(array: np.ndarray, *, packed: bool = True) -> Message:
    """If `packed`, several numbers go in `tensor_content`, as with `tf.make_tensor_proto`.

    TF Serving never packs its answers, and many of its clients read only the repeated fields.
    """
    dtype = DTYPES["string" if array.dtype == object else array.dtype.name]
    shape = {"dim": [{"size": size} for size in array.shape]}
    tensor = TensorProto(dtype=dtype.enum_name, tensor_shape=shape)
    if packed and array.size > 1 and dtype.name not in ("string", "bool"):
        tensor.tensor_content = array.tobytes()
    else:
        getattr(tensor, dtype.field).extend(array.ravel().view(dtype.field_dtype).tolist())
    return tensor


def parse_tensor(tensor: Message, *, strict: bool = False) -> np.ndarray:
    """Read a tensor of one of `DTYPES` as `tf.io.parse_tensor` does. A malformed one raises `ValueError`.

    TensorFlow ignores any values beyond those that the shape holds. With `strict`, they are an error.
    """
    dtype, shape = DTYPES_BY_NUMBER[tensor.dtype], shape_of(tensor)
    count, content = math.prod(shape), tensor.tensor_content
    if any(size < 0 for size in shape):
        raise ValueError("a size is negative")
    if not (content and count):
        values = _repeated_values(tensor, dtype)
        if strict and len(values) > count:
            raise ValueError("there are too many values")
        # A sender may leave out the values that repeat the last one, and all of them if they are zero.
        values = values if len(values) else np.array([b"" if dtype.name == "string" else 0], dtype.numpy)
        values = np.append(values[:count], values[-1:].repeat(max(0, count - len(values))))
    elif dtype.name == "string":
        values = np.array(_unpacked_strings(content, count), object)
    elif dtype.name == "bool" and content.strip(b"\0\1"):
        raise ValueError("a boolean is neither 0 nor 1")
    else:
        values = np.frombuffer(content, dtype.numpy).copy()
    return values.reshape(shape)


def to_array(name: str, tensor: Message) -> np.ndarray:
    """Read the output called `name` from a server's answer."""
    remedy = "Check that the served model was written by `keras-transformer export`."
    if tensor.dtype not in DTYPES_BY_NUMBER:
        raise UserError(
            f"The output '{name}' has TensorFlow's dtype {tensor.dtype}, as none of ours has. {remedy}"
        )
    try:
        return parse_tensor(tensor, strict=True)
    except ValueError:
        shape = shape_of(tensor)
        raise UserError(f"The values of the output '{name}' do not fit its shape {shape}. {remedy}") from None


def _repeated_values(tensor: Message, dtype: DType) -> np.ndarray:
    values = list(getattr(tensor, dtype.field))
    if dtype.field in ("int_val", "half_val"):  # these fields hold 32 bits, and TensorFlow keeps the low ones
        return np.array(values, np.int32).astype(dtype.field_dtype).view(dtype.numpy)
    if dtype.numpy.kind == "c" and len(values) % 2:  # a real part without its imaginary part is ignored
        values.pop()
    return np.array(values, dtype.field_dtype).view(dtype.numpy)


def _unpacked_strings(content: bytes, count: int) -> list[bytes]:
    """Packed strings are all their lengths, as varints, and then all their bytes."""
    lengths, length, shift, start = list[int](), 0, 0, 0
    for byte in content:
        length, shift, start = length | (byte & 0x7F) << shift, shift + 7, start + 1
        if byte < 0x80:
            lengths.append(length)
            length = shift = 0
        if len(lengths) == count or shift > 28:  # a length has at most five bytes
            break
    if len(lengths) < count or start + sum(lengths) != len(content):
        raise ValueError("the lengths do not add up")
    edges = itertools.accumulate(lengths, initial=start)
    return [content[begin:end] for begin, end in itertools.pairwise(edges)]
