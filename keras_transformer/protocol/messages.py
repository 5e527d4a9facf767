"""The classes of prediction.proto's messages, and arrays to and from its tensors."""

import math
from importlib import resources
from typing import Any

import numpy as np
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from keras_transformer.errors import UserError

# `GetMessages` makes a descriptor pool of its own, so nothing here can clash with the stock stubs.
_COMPILED = FileDescriptorSet.FromString((resources.files(__package__) / "prediction.binpb").read_bytes())
_CLASSES = {cls.DESCRIPTOR.name: cls for cls in message_factory.GetMessages(_COMPILED.file).values()}

Message = Any  # the classes are made at run time, so a type checker does not know their fields
GetModelMetadataRequest = _CLASSES["GetModelMetadataRequest"]
GetModelMetadataResponse = _CLASSES["GetModelMetadataResponse"]
ModelSpec = _CLASSES["ModelSpec"]
PredictRequest = _CLASSES["PredictRequest"]
PredictResponse = _CLASSES["PredictResponse"]
SignatureDefMap = _CLASSES["SignatureDefMap"]
TensorProto = _CLASSES["TensorProto"]

# For each of NumPy's dtypes, TensorFlow's and its repeated field. Strings are objects that hold bytes.
_TYPES = {
    "object": ("DT_STRING", "string_val"),
    "bool": ("DT_BOOL", "bool_val"),
    "int32": ("DT_INT32", "int_val"),
    "int64": ("DT_INT64", "int64_val"),
    "float32": ("DT_FLOAT", "float_val"),
    "float64": ("DT_DOUBLE", "double_val"),
}
_BY_NUMBER = {
    TensorProto(dtype=kind).dtype: (np.dtype(name), field) for name, (kind, field) in _TYPES.items()
}


def to_tensor(array: np.ndarray) -> Message:
    """The message that `tf.make_tensor_proto` writes, which packs numbers if there are several."""
    kind, field = _TYPES[array.dtype.name]
    tensor = TensorProto(dtype=kind, tensor_shape={"dim": [{"size": size} for size in array.shape]})
    if array.size > 1 and np.issubdtype(array.dtype, np.number):
        tensor.tensor_content = array.tobytes()
    else:
        getattr(tensor, field).extend(array.ravel().tolist())
    return tensor


def to_array(name: str, tensor: Message) -> np.ndarray:
    """Read the output called `name`, from either repeated fields or `tensor_content`."""
    remedy = "Check that the served model was written by `keras-transformer export`."
    if tensor.dtype not in _BY_NUMBER:
        raise UserError(
            f"The output '{name}' has TensorFlow's dtype {tensor.dtype}, as none of ours has. {remedy}"
        )
    dtype, field = _BY_NUMBER[tensor.dtype]
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    try:
        if any(size < 0 for size in shape):
            raise ValueError("a size is negative")
        if not (content := tensor.tensor_content):
            values = _filled(list(getattr(tensor, field)), dtype, math.prod(shape))
        elif dtype.hasobject:
            values = np.array(_unpacked_strings(content, math.prod(shape)), object)
        else:
            values = np.frombuffer(content, dtype).copy()
        return values.reshape(shape)
    except (ValueError, IndexError):
        raise UserError(f"The values of the output '{name}' do not fit its shape {shape}. {remedy}") from None


def _filled(values: list[Any], dtype: np.dtype, count: int) -> np.ndarray:
    """A sender may leave out the values that repeat the last one, and all of them if they are zero."""
    last = values[-1:] or [b"" if dtype.hasobject else 0]
    return np.array(values + last * (count - len(values)), dtype)


def _unpacked_strings(content: bytes, count: int) -> list[bytes]:
    """Packed strings are all their lengths, as varints, and then all their bytes."""
    lengths, at = [], 0
    for _ in range(count):
        length, shift, more = 0, 0, True
        while more:
            length |= (content[at] & 0x7F) << shift
            more, shift, at = content[at] >= 0x80, shift + 7, at + 1
        lengths.append(length)
    if at + sum(lengths) != len(content):
        raise ValueError("the lengths do not add up")
    strings = []
    for length in lengths:
        strings.append(content[at : at + length])
        at += length
    return strings
