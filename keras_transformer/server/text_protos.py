"""TF Serving's configuration files, which are protocol buffers in text form. Needs no TensorFlow."""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory, text_format, wrappers_pb2
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from keras_transformer.checks import as_path
from keras_transformer.errors import UserError

_MAX_BYTES = 2**20
_NUMBER, _SWITCH = ".google.protobuf.Int64Value", ".google.protobuf.BoolValue"

# The tensorflow-serving-api wheel lacks these messages. The text form needs only their names and types.
_MESSAGES = {
    "BatchingParameters": {
        "max_batch_size": _NUMBER,
        "batch_timeout_micros": _NUMBER,
        "max_enqueued_batches": _NUMBER,
        "num_batch_threads": _NUMBER,
        "thread_pool_name": ".google.protobuf.StringValue",
        "enable_large_batch_splitting": _SWITCH,
        "max_execution_batch_size": _NUMBER,
        "allowed_batch_sizes": "repeated int64",
        "pad_variable_length_inputs": "bool",
    },
    "PrometheusConfig": {"enable": "bool", "path": "string"},
    "MonitoringConfig": {"prometheus_config": ".PrometheusConfig"},
    "SSLConfig": {
        "server_key": "string",
        "server_cert": "string",
        "custom_ca": "string",
        "client_verify": "bool",
    },
}


def new_message(name: str) -> Any:
    """An empty message of one of the types above."""
    file = FileDescriptorProto(name="config.proto", dependency=[wrappers_pb2.DESCRIPTOR.name])
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            label = Field.LABEL_REPEATED if kind.startswith("repeated ") else Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind.startswith("."):
                field.type, field.type_name = Field.TYPE_MESSAGE, kind
            else:
                field.type = Field.Type.Value(f"TYPE_{kind.split()[-1].upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))()


def read(path: str | Path, message: Any, example: str, *, secret: bool = False) -> Any:
    """Fill `message` from a file. An error shows `example`, and quotes the file unless that is `secret`."""
    try:
        return text_format.Parse(_text(path), message, max_recursion_depth=20)
    except text_format.ParseError as error:
        place = f", line {error.GetLine()}" if error.GetLine() else ""
        reason = "" if secret else f" ({str(error).split(' : ', 1)[-1][:300].rstrip('.')})"
        raise UserError(
            f"{path}{place}: not a {message.DESCRIPTOR.name} in protobuf's text format{reason}. "
            f"Write it like this: {example}"
        ) from None


def _text(path: str | Path) -> str:
    try:
        with as_path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise UserError(f"{path} is over 1 MiB, so it is not a configuration file. Check the name.")
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
