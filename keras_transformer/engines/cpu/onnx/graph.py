"""Writing an ONNX graph node by node, and amending one that is stored."""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.models.stored import Weights

Value: TypeAlias = str  # The name of a tensor in a graph.

_CONTRIB = "com.microsoft"  # The domain of ONNX Runtime's own operators.
_CONTRIB_OPERATORS = ("FusedMatMul", "MatMulIntegerToFloat", "MultiHeadAttention")
_OPSETS = {"": 23, _CONTRIB: 1}
_IR_VERSION = 11
_ATTRIBUTES = {int: ("i", "INT"), float: ("f", "FLOAT"), list: ("ints", "INTS"), bytes: ("s", "STRING")}


class Graph(NamedTuple):
    """A serialised ONNX model, and the weights that it names."""

    model: bytes
    weights: Weights


class Graphs(NamedTuple):
    """A Transformer as engines/architecture.py describes it."""

    encoder: Graph
    decoder: Graph


def _load_messages() -> Any:
    """The `onnx` package's message classes alone. Importing all of it would add a second to every start."""
    package: Any = find_spec("onnx")
    spec: Any = PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_onnx = _load_messages()
TYPES = {"float32": _onnx.TensorProto.FLOAT}
TYPES |= {name: _onnx.TensorProto.DataType.Value(name.upper()) for name in ("int8", "uint8", "int64")}


class GraphWriter:
    """One graph. It can hold only 2 GB, so weights stay outside it.

    Graphs with the same `shared` dict keep one array for each name.
    """

    def __init__(self, shared: Arrays) -> None:
        self._shared = shared
        opsets = [{"domain": domain, "version": version} for domain, version in _OPSETS.items()]
        self._model = _onnx.ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, graph={"name": "transformer"}
        )
        self._graph = self._model.graph
        self._weights: Arrays = {}

    def input(self, name: str, dtype: str, *shape: int | str) -> Value:
        if all(one.name != name for one in self._graph.input):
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
        self._graph.initializer.add(name=name, dims=array.shape, data_type=TYPES[array.dtype.name], **content)

    def finish(self) -> Graph:
        return Graph(self._model.SerializeToString(), self._weights)


def _tensor_type(dtype: str, shape: tuple[int | str, ...]) -> dict[str, Any]:
    """A size that varies is given by its letter."""
    dims = [{"dim_param": size} if isinstance(size, str) else {"dim_value": size} for size in shape]
    return {"tensor_type": {"elem_type": TYPES[dtype], "shape": {"dim": dims}}}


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


def has_bare_scales(graph: bytes) -> bool:
    """Whether its int8 products take the input's step as a constant, as the first release's do.

    Later ones have that step in the columns' scales, and the manifests do not tell the two apart.
    """
    parsed = _onnx.ModelProto.FromString(graph).graph
    constants = {tensor.name for tensor in parsed.initializer}
    return any(node.op_type == "MatMulIntegerToFloat" and node.input[2] in constants for node in parsed.node)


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
