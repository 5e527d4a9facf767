"""Writing a model's ONNX graphs node by node, with their matrix products in float32 or int8."""

from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.architecture import Value, describe
from keras_transformer.engines.cpu.onnx.network import Graph, Graphs
from keras_transformer.errors import UserError
from keras_transformer.models.stored import STOCK_ATTENTION, ModelInfo

_CONTRIB = "com.microsoft"  # The domain of ONNX Runtime's own operators.
_CONTRIB_OPERATORS = ("FusedMatMul", "MatMulIntegerToFloat", "MultiHeadAttention")
_OPSETS = {"": 23, _CONTRIB: 1}
_IR_VERSION = 11
_ATTRIBUTES = {int: ("i", "INT"), float: ("f", "FLOAT"), list: ("ints", "INTS"), bytes: ("s", "STRING")}
# Processors without VNNI add two products of a byte and a weight in 16 bits. With 8-bit weights, that
# can overflow.
_WEIGHT_LEVELS = 63
# Keras's activations that are one operator, with the attributes that give Keras's default constants.
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name.title(), {}) for name in ("relu", "gelu", "celu", "elu", "selu", "mish", "tanh")},
    **{name: (name.title(), {}) for name in ("sigmoid", "softmax", "softplus", "softsign")},
    **dict.fromkeys(("hard_silu", "hard_swish"), ("HardSwish", {})),
    "exponential": ("Exp", {}),
    "gelu_tanh": ("Gelu", {"approximate": b"tanh"}),
    "hard_shrink": ("Shrink", {"lambd": 0.5, "bias": 0.0}),
    "hard_sigmoid": ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    "leaky_relu": ("LeakyRelu", {"alpha": 0.2}),
    "linear": ("Identity", {}),
    "log_softmax": ("LogSoftmax", {}),
    "soft_shrink": ("Shrink", {"lambd": 0.5, "bias": 0.5}),
    "sparse_sigmoid": ("HardSigmoid", {"alpha": 0.5, "beta": 0.5}),
}


def _load_messages() -> Any:
    """The `onnx` package's message classes alone. Importing all of it would add a second to every start."""
    package: Any = find_spec("onnx")
    spec: Any = PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_onnx = _load_messages()
_TYPES = {"float32": _onnx.TensorProto.FLOAT}
_TYPES |= {name: _onnx.TensorProto.DataType.Value(name.upper()) for name in ("int8", "uint8", "int64")}


def write_graphs(
    info: ModelInfo, weights: Arrays, quantization: str, states: np.ndarray | None = None
) -> Graphs:
    """With `states`, typical outputs of the decoder `[n, D]`, only a shortlist of the logits is exact."""
    if info.attention != STOCK_ATTENTION:
        raise UserError(
            f"The ONNX engine cannot run your attention class {info.attention!r}. Use the TensorFlow engine."
        )
    shared: Arrays = {}
    encoder, decoder = (GraphBuilder(shared, quantization == "int8") for _ in range(2))
    describe(encoder, decoder, info.config, weights, states)
    return Graphs(encoder.finish(), decoder.finish())


class GraphBuilder:
    """The `Builder` for ONNX. Weights stay outside the graph, which can hold only 2 GB.

    Graphs with the same `shared` dict keep one array for each name.
    """

    def __init__(self, shared: Arrays, quantized: bool) -> None:
        self._shared, self.quantized = shared, quantized
        opsets = [{"domain": domain, "version": version} for domain, version in _OPSETS.items()]
        self._model = _onnx.ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, graph={"name": "transformer"}
        )
        self._graph = self._model.graph
        self._weights: Arrays = {}

    def input(self, name: str, dtype: str, *shape: int | str) -> Value:
        self._graph.input.add(name=name, type=_tensor_type(dtype, shape))
        return name

    def output(self, name: str, value: Value, *shape: int | str) -> None:
        self._graph.node.add(op_type="Identity", input=[value], output=[name])
        self._graph.output.add(name=name, type=_tensor_type("float32", shape))

    def weight(self, name: str, array: np.ndarray) -> Value:
        if name not in self._weights:
            self._weights[name] = self._shared.setdefault(name, np.ascontiguousarray(array))
            place = [{"key": "location", "value": "weights"}]
            self._initializer(name, array, data_location="EXTERNAL", external_data=place)
        return name

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node. An input that is no `Value` is a small constant."""
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        """Add a node with `count` outputs."""
        outputs = [f"{kind}_{len(self._graph.node)}_{index}" for index in range(count)]
        names = [one if isinstance(one, Value) else self._constant(one) for one in inputs]
        domain = _CONTRIB if kind in _CONTRIB_OPERATORS else ""
        node = self._graph.node.add(op_type=kind, domain=domain, input=names, output=outputs)
        for name, value in attributes.items():
            field, type_name = _ATTRIBUTES[type(value)]
            node.attribute.add(name=name, type=type_name, **{field: value})
        return outputs

    def _constant(self, value: Any) -> Value:
        name = f"c{len(self._graph.initializer)}"
        array = np.asarray(value, "float32" if isinstance(value, float) else None)
        self._initializer(name, array, raw_data=array.tobytes())
        return name

    def _initializer(self, name: str, array: np.ndarray, **content: Any) -> None:
        self._graph.initializer.add(
            name=name, dims=array.shape, data_type=_TYPES[array.dtype.name], **content
        )

    def product(
        self, name: str, x: Value, kernel: np.ndarray, bias: np.ndarray | None, signed: bool = True
    ) -> Value:
        """x kernel + bias. Without `signed`, x is known not to be negative."""
        if self.quantized:
            y = self._int8_product(name, x, kernel, signed)
        else:
            y = self.op("MatMul", x, self.weight(f"{name}.kernel", kernel))
        return y if bias is None else self.op("Add", y, self.weight(f"{name}.bias", bias))

    def _int8_product(self, name: str, x: Value, kernel: np.ndarray, signed: bool) -> Value:
        """Each column of the kernel has a scale of its own, and so has each row of x.

        ONNX Runtime's ready-made operators take one scale for all of x. With those, a sentence's translation
        would depend on its neighbours in the batch. `MatMulNBits` does not, but is slower for batches.
        """
        integers, scales = quantize(kernel, axis=0, levels=_WEIGHT_LEVELS)
        step, zero = (1 / 127, np.uint8(128)) if signed else (1 / 255, np.uint8(0))
        largest = self.op("ReduceMax", self.op("Abs", x) if signed else x, [-1])
        # A row of zeros gives NaN here, then some integer, and at the end 0 again.
        as_bytes = self.op("QuantizeLinear", self.op("Div", x, largest), step, zero)
        weights = self.weight(f"{name}.kernel", integers)
        columns = self.weight(f"{name}.scales", scales[0] * step)
        return self.op("MatMulIntegerToFloat", as_bytes, weights, largest, columns, zero)

    def rows(self, name: str, table: np.ndarray, ids: Value) -> Value:
        """table[ids], from a table that is stored in int8 if the products are."""
        if not self.quantized:
            return self.op("Gather", self.weight(name, table), ids)
        if name not in self._shared:
            self._shared[name], self._shared[f"{name}.scales"] = quantize(table, axis=1, levels=127)
        integers, scales = (
            self.op("Gather", self.weight(one, self._shared[one]), ids) for one in (name, f"{name}.scales")
        )
        return self.op("Mul", self.op("Cast", integers, to=_TYPES["float32"]), scales)

    def activate(self, name: str, x: Value, width: int) -> Value:
        """Keras's activation of that name, on x `[B, Q, width]`."""
        op = self.op
        if name in _ACTIVATIONS:
            return op(_ACTIVATIONS[name][0], x, **_ACTIVATIONS[name][1])

        def glu() -> Value:
            values, gates = self.ops("Split", 2, x, [width // 2] * 2, axis=2)
            return op("Mul", values, op("Sigmoid", gates))

        def sparse_plus() -> Value:
            half = op("HardSigmoid", x, alpha=0.5, beta=0.5)
            return op("Add", op("Mul", half, half), op("Relu", op("Sub", x, 1.0)))

        def sparsemax() -> Value:
            sums = op("CumSum", self.ops("TopK", 2, x, [width])[0], 2)  # Entry k sums the k largest.
            thresholds = op("Div", op("Sub", sums, 1.0), np.arange(1, width + 1, dtype="float32"))
            return op("Relu", op("Sub", x, op("ReduceMax", thresholds, [2])))

        formulas: dict[str, Callable[[], Value]] = {
            **dict.fromkeys(("swish", "silu"), lambda: op("Mul", x, op("Sigmoid", x))),
            "glu": glu,
            "hard_tanh": lambda: op("Clip", x, -1.0, 1.0),
            "log_sigmoid": lambda: op("Neg", op("Softplus", op("Neg", x))),
            "relu6": lambda: op("Clip", x, 0.0, 6.0),
            "sparse_plus": sparse_plus,
            "sparsemax": sparsemax,
            "squareplus": lambda: op("Mul", op("Add", x, op("Sqrt", op("Add", op("Mul", x, x), 4.0))), 0.5),
            "tanh_shrink": lambda: op("Sub", x, op("Tanh", x)),
        }
        return formulas[name]()

    def finish(self) -> Graph:
        return Graph(self._model.SerializeToString(), self._weights)


def _tensor_type(dtype: str, shape: tuple[int | str, ...]) -> dict[str, Any]:
    """A size that varies is given by its letter."""
    dims = [{"dim_param": size} if isinstance(size, str) else {"dim_value": size} for size in shape]
    return {"tensor_type": {"elem_type": _TYPES[dtype], "shape": {"dim": dims}}}


def quantize(matrix: np.ndarray, axis: int, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Integers from -levels to levels, and the scales that they share along `axis`."""
    largest = np.maximum(matrix.max(axis, keepdims=True), -matrix.min(axis, keepdims=True))
    scales = np.maximum(largest / levels, np.float32(1e-30))
    scaled = matrix / scales
    return np.rint(scaled, out=scaled).astype("int8"), scales


def with_queries(decoder: bytes) -> bytes:
    """The decoder's graph with the outputs `queries_0` and so on, which earlier releases left inside it."""
    model = _onnx.ModelProto.FromString(decoder)
    graph = model.graph
    if any(output.name == "queries_0" for output in graph.output):
        return decoder
    makers = {name: node for node in graph.node for name in node.output}
    for node in list(graph.node):
        if len(node.input) > 1 and node.input[1].startswith("memory_keys_"):
            queries, name = node.input[0], node.input[1].replace("memory_keys", "queries")
            while makers[queries].op_type in ("Reshape", "Transpose"):  # These only split it into heads.
                queries = makers[queries].input[0]
            graph.node.add(op_type="Identity", input=[queries], output=[name])
            graph.output.add(name=name, type=_tensor_type("float32", ("B", "Q", "width")))
    return model.SerializeToString()


def with_locations(graph: bytes, file: str, ranges: dict[str, tuple[int, ...]]) -> bytes:
    """`graph`, saying at which bytes of `file` each weight is, so that any ONNX tool can open it."""
    model = _onnx.ModelProto.FromString(graph)
    for tensor in model.graph.initializer:
        if tensor.external_data:
            start, end = ranges[tensor.name]
            del tensor.external_data[:]
            for key, value in {"location": file, "offset": start, "length": end - start}.items():
                tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString()
