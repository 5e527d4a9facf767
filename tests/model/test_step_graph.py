"""What a step would do on GPUs, read from the graph that it traces on CPUs."""

import collections
import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from keras_transformer.optimization import tensorflow_step
from tests.model.support import small_model, two_replicas

ROWS, LENGTH = 6, 16


@pytest.fixture(autouse=True)
def as_on_gpus(monkeypatch):
    monkeypatch.setattr(tensorflow_step, "_is_host", lambda device: False)


def packed_batch():
    ids = np.random.default_rng(0).integers(4, 20, (ROWS, LENGTH), "int32")
    segments = np.broadcast_to(1 + np.arange(LENGTH, dtype="int32") // 5, ids.shape)
    return tf.nest.map_structure(tf.constant, ((ids, ids, segments, segments), ids))


def step_graph(model, data):
    steps = model._backend_steps()
    model._maybe_symbolic_build()
    whole = tf.function(steps._whole_step, autograph=False)
    return whole.get_concrete_function(data, None, tf.zeros((), "int64")).graph


def uncompiled_ops(graph):
    """Those that TensorFlow starts one by one, with the ones inside loops and uncompiled functions."""
    for op in graph.get_operations():
        attributes = op.node_def.attr
        functions = [one.func.name for one in attributes.values() if one.HasField("func")]
        if not functions or is_compiled(op):
            yield op
            continue
        for name in functions:
            yield from uncompiled_ops(graph._get_function(name).graph)


def is_compiled(op):
    return "_XlaMustCompile" in op.node_def.attr and op.get_attr("_XlaMustCompile")


@functools.cache
def gpu_kernels():
    found, everything = collections.defaultdict(list), kernels.get_all_registered_kernels().kernel
    for device in ("GPU", "DEFAULT"):  # the second serves any device that has no kernel of its own
        for kernel in everything:
            if kernel.device_type == device:
                found[kernel.op].append(kernel)
    return found


def large_tensors_on_the_host(op):
    """The op's tensors of more than one number a token, if its GPU kernel keeps them in host memory."""

    def fits(kernel):
        types = {one.name: one.allowed_values.list.type for one in kernel.constraint}
        given = {name: op.node_def.attr[name] for name in types}
        return all(set(one.list.type or [one.type]) <= set(types[name]) for name, one in given.items())

    def names(arguments):
        for one in arguments:
            yield from [one.name] * (op.node_def.attr[one.number_attr].i if one.number_attr else 1)

    tensors = [*op.inputs, *op.outputs]
    if kernel := next(filter(fits, gpu_kernels()[op.type]), None):
        named = zip(names([*op.op_def.input_arg, *op.op_def.output_arg]), tensors, strict=False)
        tensors = [tensor for name, tensor in named if name in kernel.host_memory_arg]
    sizes = [math.prod(size or 1 for size in one.shape) if one.shape.rank else 1 for one in tensors]
    return [one for one, size in zip(tensors, sizes, strict=True) if size > 2 * ROWS * LENGTH]


needs_cuda_build = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="lists no GPU kernels")


@needs_cuda_build
def test_the_check_sees_int32_arithmetic():
    def pinned(dtype):
        graph = tf.function(lambda x: x * x).get_concrete_function(tf.zeros([99, 99], dtype)).graph
        return [
            op.type for op in graph.get_operations() if op.type == "Mul" and large_tensors_on_the_host(op)
        ]

    assert (pinned("int32"), pinned("float32")) == (["Mul"], [])


@needs_cuda_build
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"positions": "relative", "dtype": "mixed_bfloat16", "norm": "pre"},
        {"positions": "rotary", "dtype": "mixed_float16", "output_bias": True, "window": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("packed", [True, False])
def test_without_xla_no_large_tensor_is_on_the_host(options, packed):
    model = small_model(dropout=0.1, attention_dropout=0.1, **options)
    model.compile(jit_compile=False)
    x, y = packed_batch()
    ops = list(uncompiled_ops(step_graph(model, (x if packed else x[:2], y))))
    assert sum(op.type == "BitwiseXor" for op in ops) > 10
    plumbing = ("Const", "Placeholder", "Identity")
    pinned = [op.name for op in ops if op.type not in plumbing and large_tensors_on_the_host(op)]
    assert not pinned, " ".join(pinned)


def test_on_replicas_the_uncompiled_ops_do_not_grow_with_the_model():
    def counted(layers):
        with two_replicas().scope():
            model = small_model(num_layers=layers)
            model.compile(keras.optimizers.AdamW(global_clipnorm=1.0), jit_compile=True)
        ops = [op for op in uncompiled_ops(step_graph(model, packed_batch())) if op.type != "Placeholder"]
        return collections.Counter("compiled" if is_compiled(op) else op.type for op in ops)

    one, two = counted(1), counted(2)
    assert one == two
    assert one["compiled"] == 4  # the gradients and the update, on each replica
    assert one.total() < 100
    assert not one.keys() & {"If", "StatelessIf", "Switch"}
