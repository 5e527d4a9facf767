"""The client's own messages, against TF Serving's stock stubs and TensorFlow's tensors."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis import predict_pb2

from keras_transformer.errors import UserError
from keras_transformer.inference.options import INPUT_TYPES
from keras_transformer.protocol import messages
from tests.support import python

VALUES = {
    "string": ([b"", "süd\0".encode(), b"\xff" * 127, b"a" * 128, b"b" * 20_000, b"\0"], object),
    "bool": ([True, False, False, True, True, False], bool),
    "int32": ([-1, 0, 2**31 - 1, -(2**31), 300, 4], "int32"),
    "int64": ([-1, 0, 2**63 - 1, -(2**63), 300, 4], "int64"),
    "float32": ([0.6, -1, -0.0, np.inf, 1e-45, np.nan], "float32"),
    "float64": ([0.6, -1, -0.0, np.inf, 1e-300, np.nan], "float64"),
}
SHAPES = [(), (0,), (1,), (2,), (6,), (2, 3), (2, 0, 4)]
SPECS = [{}, {"version": {"value": 0}}, {"version": {"value": 2**63 - 1}}, {"version_label": "stable"}]


def array(kind, shape):
    return np.array(*VALUES[kind])[: int(np.prod(shape))].reshape(shape)


def written(message):
    return message.SerializeToString(deterministic=True)  # or a map's entries come in any order


def received(tensor):
    """What the client makes of the stock `tensor`, in a response."""
    response = messages.PredictResponse.FromString(
        written(predict_pb2.PredictResponse(outputs={"x": tensor}))
    )
    return messages.to_array("x", response.outputs["x"])


def stock_tensor(kind, shape, values=(), **fields):
    dtype = tf.as_dtype(kind)
    field = {"int32": "int", "float32": "float", "float64": "double"}.get(kind, kind) + "_val"
    dims = {"dim": [{"size": size} for size in shape]}
    return TensorProto(dtype=dtype.as_datatype_enum, tensor_shape=dims, **{field: values}, **fields)


@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_request_has_the_stock_bytes(spec, shape):
    spec = {"name": "ende", "signature_name": "beam_search", **spec}
    arrays = {kind: array(kind, shape) for kind in {*VALUES, *INPUT_TYPES.values()}}
    ours = {name: messages.to_tensor(one) for name, one in arrays.items()}
    stock = {name: tf.make_tensor_proto(one) for name, one in arrays.items()}
    assert written(messages.PredictRequest(model_spec=spec, inputs=ours)) == written(
        predict_pb2.PredictRequest(model_spec=spec, inputs=stock)
    )


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_request_for_metadata_has_the_stock_bytes(spec):
    fields = {"model_spec": {"name": "ende", **spec}, "metadata_field": ["signature_def"]}
    stock = metadata_pb2.GetModelMetadataRequest(**fields)
    assert written(messages.GetModelMetadataRequest(**fields)) == written(stock)


@pytest.mark.parametrize("kind", VALUES)
def test_an_output_is_read_from_either_encoding(kind):
    for shape in SHAPES:
        sent = array(kind, shape)
        repeated = stock_tensor(kind, shape, sent.ravel().tolist())
        packed = TensorProto.FromString(tf.io.serialize_tensor(tf.constant(sent, kind)).numpy())
        if kind == "string" and sent.size:  # that op leaves strings unpacked, where TF Serving can pack them
            lengths = (written(TensorProto(version_number=len(one)))[1:] or b"\0" for one in sent.flat)
            packed = stock_tensor(kind, shape, tensor_content=b"".join([*lengths, *sent.flat]))
        assert bool(packed.tensor_content) == bool(sent.size)
        for tensor in (repeated, packed):
            np.testing.assert_array_equal(tf.io.parse_tensor(written(tensor), kind).numpy(), sent)
            np.testing.assert_array_equal(received(tensor), sent, strict=True)


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("given", [0, 1, 4])
def test_missing_values_repeat_the_last_as_in_tensorflow(kind, given):
    tensor = stock_tensor(kind, (2, 3), VALUES[kind][0][:given])
    expected = tf.io.parse_tensor(written(tensor), kind).numpy()
    np.testing.assert_array_equal(received(tensor), expected, strict=True)


@pytest.mark.parametrize(
    "tensor",
    [
        stock_tensor("int32", [2], [1, 2, 3]),
        stock_tensor("int32", [-1], [1]),
        stock_tensor("int32", [2], tensor_content=b"1234"),
        stock_tensor("int32", [1], tensor_content=b"12345"),
        stock_tensor("string", [1], tensor_content=b"\x80"),
        stock_tensor("string", [1], tensor_content=b"\x02a"),
        stock_tensor("string", [1], tensor_content=b"\x01ab"),
    ],
)
def test_values_that_do_not_fit_their_shape_are_refused(tensor):
    with pytest.raises(UserError, match="'x' do not fit its shape"):
        received(tensor)


def test_a_dtype_that_no_export_has_is_refused():
    with pytest.raises(UserError, match="'x' has TensorFlow's dtype 8"):
        received(tf.make_tensor_proto(np.zeros(2, "complex64")))


def test_every_field_has_its_stock_number_and_type():
    def compare(ours, stock):
        for field in ours.fields:
            twin = stock.fields_by_name[field.name]
            facts = [
                (one.number, one.type, one.is_repeated, one.is_packed, bool(one.containing_oneof))
                for one in (field, twin)
            ]
            assert facts[0] == facts[1], field.full_name
            if field.message_type:
                compare(field.message_type, twin.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert value.number == twin.enum_type.values_by_name[value.name].number

    for stock in (
        predict_pb2.PredictRequest,
        predict_pb2.PredictResponse,
        metadata_pb2.GetModelMetadataRequest,
        metadata_pb2.GetModelMetadataResponse,
        metadata_pb2.SignatureDefMap,
    ):
        compare(getattr(messages, stock.DESCRIPTOR.name).DESCRIPTOR, stock.DESCRIPTOR)


def test_the_compiled_messages_are_those_of_the_proto_file():
    """Writes the .binpb out as source. If this fails, run the command at the top of prediction.proto."""
    folder = Path(messages.__file__).parent
    files = FileDescriptorSet.FromString((folder / "prediction.binpb").read_bytes()).file
    (compiled,) = [file for file in files if file.name == "prediction.proto"]

    def kind(field):
        scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        return field.type_name[1:].removeprefix(f"{compiled.package}.") or scalar

    source = [f'syntax = "{compiled.syntax}";', f"package {compiled.package};"]
    source += [f'import "{name}";' for name in compiled.dependency]
    for message in compiled.message_type:
        maps = {f"{message.name}.{one.name}": ", ".join(map(kind, one.field)) for one in message.nested_type}
        source.append(f"message {message.name} {{")
        chosen = [field.name for field in message.field if field.HasField("oneof_index")]
        for field in message.field:
            repeated = "repeated" if field.label == field.LABEL_REPEATED else ""
            declared = f"map<{maps[kind(field)]}>" if kind(field) in maps else f"{repeated} {kind(field)}"
            if field.name in chosen[:1]:
                source.append(f"oneof {message.oneof_decl[field.oneof_index].name} {{")
            source.append(f"{declared} {field.name} = {field.number};")
            if field.name in chosen[-1:]:
                source.append("}")
        source.append("}")
    for enum in compiled.enum_type:
        source += [f"enum {enum.name} {{", *(f"{one.name} = {one.number};" for one in enum.value), "}"]
    assert " ".join(source).split() == re.sub("//.*", "", (folder / "prediction.proto").read_text()).split()


@pytest.mark.parametrize("ours_first", [True, False])
def test_they_live_in_one_process_with_the_stock_stubs(ours_first):
    imports = [
        "from keras_transformer.client import messages as ours",
        "from tensorflow_serving.apis import predict_pb2 as stock",
    ]
    use = """
for writer, reader in [(ours, stock), (stock, ours)]:
    sent = writer.PredictRequest(model_spec={"version": {"value": 7}}).SerializeToString()
    print(reader.PredictRequest.FromString(sent).model_spec.version.value)
"""
    script = "\n".join(imports if ours_first else reversed(imports)) + use
    assert python("-c", script, fresh=ours_first).stdout.split() == [
        "7",
        "7",
    ]  # a fork has TensorFlow already
