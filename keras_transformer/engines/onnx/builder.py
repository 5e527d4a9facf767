"""Writing an ONNX graph node by node, with its matrix products in float32 or int8."""

from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper, load_model_from_string, numpy_helper

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.onnx.network import Graph

Value: TypeAlias = str  # the name of a tensor in the graph

CONTRIB = "com.microsoft"  # ONNX Runtime's own operators
_OPSETS = {"": 23, CONTRIB: 1}
_IR_VERSION = 11
# Processors without VNNI add two products of a byte and a weight in 16 bits. With 8-bit weights, that
# can overflow.
_WEIGHT_LEVELS = 63


class GraphBuilder:
    """Collects nodes. Weights go into `arrays` and stay outside the graph, which can hold only 2 GB."""

    def __init__(self, arrays: Arrays, quantized: bool) -> None:
        self._arrays, self.quantized = arrays, quantized
        self._graph = helper.make_graph([], "transformer", [], [])
        self._weights: Arrays = {}

    def input(self, name: str, dtype: str, *shape: int | str) -> Value:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: Value, *shape: int | str) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def weight(self, name: str, array: np.ndarray) -> Value:
        """Graphs that use the same name share one array."""
        array = self._arrays.setdefault(name, np.ascontiguousarray(array))
        if name not in self._weights:
            self._weights[name] = array
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            self._graph.initializer.add(
                name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL
            ).external_data.add(key="location", value="weights")
        return name

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node. An input that is no `Value` is a small constant."""
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        """Add a node with `count` outputs."""
        outputs = [f"{kind}_{len(self._graph.node)}_{index}" for index in range(count)]
        names = [one if isinstance(one, Value) else self._constant(one) for one in inputs]
        self._graph.node.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs

    def _constant(self, value: Any) -> Value:
        array = np.asarray(value, "float32" if isinstance(value, float) else None)
        self._graph.initializer.append(numpy_helper.from_array(array, f"c{len(self._graph.initializer)}"))
        return self._graph.initializer[-1].name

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
        would depend on its neighbours in the batch.
        """
        integers, scales = quantize(kernel, axis=0, levels=_WEIGHT_LEVELS)
        step, zero = (1 / 127, np.uint8(128)) if signed else (1 / 255, np.uint8(0))
        largest = self.op("ReduceMax", self.op("Abs", x) if signed else x, [-1])
        # A row of zeros gives NaN here, then some integer, and at the end 0 again.
        as_bytes = self.op("QuantizeLinear", self.op("Div", x, largest), step, zero)
        weights = self.weight(f"{name}.kernel", integers), self.weight(f"{name}.scales", scales[0])
        y = self.op("MatMulIntegerToFloat", as_bytes, weights[0], step, weights[1], zero, domain=CONTRIB)
        return self.op("Mul", y, largest)

    def rows(self, name: str, table: np.ndarray, ids: Value) -> Value:
        """table[ids], from a table that is stored in int8 if the products are."""
        if not self.quantized:
            return self.op("Gather", self.weight(name, table), ids)
        if name not in self._arrays:
            self._arrays[name], self._arrays[f"{name}.scales"] = quantize(table, axis=1, levels=127)
        integers, scales = (
            self.op("Gather", self.weight(one, self._arrays[one]), ids) for one in (name, f"{name}.scales")
        )
        return self.op("Mul", self.op("Cast", integers, to=TensorProto.FLOAT), scales)

    def finish(self) -> Graph:
        opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return Graph(model.SerializeToString(), self._weights)


def quantize(matrix: np.ndarray, axis: int, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Integers from -levels to levels, and the scales that they share along `axis`."""
    largest = np.maximum(matrix.max(axis, keepdims=True), -matrix.min(axis, keepdims=True))
    scales = np.maximum(largest / levels, np.float32(1e-30))
    scaled = matrix / scales
    return np.rint(scaled, out=scaled).astype("int8"), scales


def with_locations(graph: bytes, file: str, ranges: dict[str, tuple[int, ...]]) -> bytes:
    """`graph`, saying at which bytes of `file` each weight is, so that any ONNX tool can open it."""
    model = load_model_from_string(graph)
    for tensor in model.graph.initializer:
        if tensor.data_location == TensorProto.EXTERNAL:
            start, end = ranges[tensor.name]
            del tensor.external_data[:]
            for key, value in {"location": file, "offset": start, "length": end - start}.items():
                tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString()
