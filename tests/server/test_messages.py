"""Our messages and tensors, against TF Serving's stock stubs and TensorFlow's tensors."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import get_model_metadata_pb2 as metadata_pb2
from tensorflow_serving.apis import predict_pb2

from keras_transformer.errors import UserError
from keras_transformer.inference.signatures import INPUT_TYPES
from keras_transformer.protocol import messages
from tests.server.descriptors import PATH, stock_descriptors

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
    with pytest.raises(UserError, match="'x' has TensorFlow's dtype 11"):
        received(TensorProto(dtype="DT_QINT8", int_val=[1]))


def test_the_compiled_messages_are_the_stock_ones():
    """If this fails after an upgrade of TensorFlow, run `python -m tests.server.descriptors`."""
    assert FileDescriptorSet.FromString(PATH.read_bytes()) == stock_descriptors()


def test_they_live_in_one_process_with_the_stock_stubs():
    """This process imported the stock stubs first. test_command.py's server imports ours first."""
    for writer, reader in [(messages, predict_pb2), (predict_pb2, messages)]:
        sent = writer.PredictRequest(model_spec={"version": {"value": 7}}).SerializeToString()
        assert reader.PredictRequest.FromString(sent).model_spec.version.value == 7


@pytest.mark.parametrize("dtype", messages.DTYPES.values(), ids=messages.DTYPES)
def test_every_type_is_parsed_and_refused_as_by_tensorflow(dtype):
    """With too few values, too many, some outside the type's range, and packed bytes of many lengths."""
    pool = {
        "string_val": [b"a\0", b"", b"\xff"],
        "bool_val": [True, False, True],
        "int_val": [-1, 70_000, 5],
    }.get(dtype.field, [15360, 70_000, 5])
    contents = [b"\1" * size for size in (1, 2, 4, 8, 16, 32)] + [b"\2\0", b"\2\0a\0", b"\x80" * 6]
    encodings = [{dtype.field: (pool * 2)[:count]} for count in range(7)]
    encodings += [{"tensor_content": content} for content in contents]
    for shape in [(), (0,), (2,), (2, 2), (-1,)]:
        for values in encodings:
            dims = {"dim": [{"size": size} for size in shape]}
            tensor = messages.TensorProto(dtype=dtype.enum_name, tensor_shape=dims, **values)
            try:
                wanted = np.asarray(tf.io.parse_tensor(written(tensor), dtype.name).numpy(), dtype.numpy)
            except tf.errors.InvalidArgumentError:
                with pytest.raises(ValueError):
                    messages.parse_tensor(tensor)
                continue
            found = messages.parse_tensor(tensor)
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), tensor
            assert repr(found.tolist()) == repr(wanted.tolist()), tensor
            answer = written(messages.to_tensor(found, packed=False))
            assert repr(tf.make_ndarray(TensorProto.FromString(answer)).tolist()) == repr(found.tolist())
