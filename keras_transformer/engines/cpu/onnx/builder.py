"""The model's operations in those of ONNX Runtime, with their matrix products in float32 or int8.

Beside the usual shapes, a step has Q queries in each row, and E entries in its cache, the new ones included.
Masks here are added to the scores: 0 lets a query attend, and -1e9 does not. Exports hold these graphs, so
their inputs and outputs are part of a stored format.

A small model's step is mostly the cost of starting its operators, so their number matters. A large one's
products and attention wait for memory.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.architecture import Heads, Positions, describe
from keras_transformer.engines.cpu.onnx.graph import TYPES, Graphs, GraphWriter, Value
from keras_transformer.engines.weights import (
    BLOCK,
    OUTPUT,
    SPARE,
    Array,
    Matrix,
    TrainedWeights,
    input_step,
)
from keras_transformer.hyperparameters import rotation
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.stored import Weights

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


def write_graphs(config: TransformerConfig, weights: Weights, quantization: str) -> Graphs:
    shared: Arrays = {}
    encoder, decoder = GraphBuilder(shared), GraphBuilder(shared)
    describe(encoder, decoder, config, TrainedWeights(config, weights, quantization))
    return Graphs(encoder.finish(), decoder.finish())


class GraphBuilder(GraphWriter):
    """The `Builder` for ONNX."""

    def embed(self, table: Matrix, factor: float, positions: Positions) -> Value:
        op = self.op
        ids, places = self.input("ids", "int64", "B", "Q"), self.input("positions", "int64", "Q")
        self._mask = self.input("mask", "float32", "B", 1, "Q", "E")
        x = op("Gather", self.weight(table.name, table.kernel.T), ids)
        if table.scales is not None:
            scales = op("Gather", self.weight(f"{table.name}.scales", table.scales[:, None]), ids)
            x = op("Mul", op("Cast", x, to=TYPES["float32"]), scales)
        if factor != 1:
            x = op("Mul", x, factor)
        if positions.encodings:
            x = op("Add", x, op("Gather", self.weight(*positions.encodings), places))
        self._rotation = [op("Gather", self.weight(*one), places) for one in positions.rotation or ()]
        if positions.biases:
            reach = len(positions.biases.values) // 2
            keys = op("Unsqueeze", self.input("key_positions", "int64", "B", "E"), [1])
            offsets = op("Clip", op("Sub", keys, op("Unsqueeze", places, [1])), -reach, reach)
            picked = op("Gather", self.weight(*positions.biases), op("Add", offsets, reach))
            self._mask = op("Add", self._mask, op("Transpose", picked, perm=[0, 3, 1, 2]))
        return x

    def normalize(self, x: Value, gamma: Array, beta: Array | None, epsilon: float) -> Value:
        weights = [self.weight(*one) for one in (gamma, beta) if one]
        return self.op("LayerNormalization" if beta else "RMSNormalization", x, *weights, epsilon=epsilon)

    def product(self, x: Value, matrix: Matrix) -> Value:
        name, kernel = matrix.name, self.weight(f"{matrix.name}.kernel", matrix.kernel)
        if matrix.scales is None:
            y = self.op("MatMul", x, kernel)
        else:
            # ONNX Runtime's ready-made operators take one scale for all of x. `MatMulNBits` takes one for
            # each row, but is slower for batches.
            zero = np.uint8(128 if matrix.signed else 0)
            largest = self.op("ReduceMax", self.op("Abs", x) if matrix.signed else x, [-1])
            # A row of zeros gives NaN here, then some integer, and at the end 0 again.
            as_bytes = self.op("QuantizeLinear", self.op("Div", x, largest), input_step(matrix.signed), zero)
            columns = self.weight(f"{name}.scales", matrix.scales)
            y = self.op("MatMulIntegerToFloat", as_bytes, kernel, largest, columns, zero)
        return y if matrix.bias is None else self.op("Add", y, self.weight(f"{name}.bias", matrix.bias))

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

    def add(self, x: Value, update: Value) -> Value:
        return self.op("Add", x, update)

    def multiply(self, x: Value, other: Value) -> Value:
        return self.op("Mul", x, other)

    def self_attention(self, joined: Value, heads: Heads, layer: int | None) -> Value:
        projected = self.ops("Split", 3, joined, list(heads.widths), axis=2)
        if self._rotation:
            projected[:2] = (self._rotate(x, heads.d_k) for x in projected[:2])
        past = [] if layer is None else self._cache_inputs("past", "P", heads, layer)
        sizes = {"q_num_heads": heads.heads, "kv_num_heads": heads.groups}
        y, *present = self.ops("Attention", 1 + len(past), *projected, self._mask, *past, **sizes)
        for (part, width), value in zip(_parts(heads), present, strict=False):
            self.output(f"present_{part}_{layer}", value, "B", heads.groups, "E", width)
        return y

    def remember(self, joined: Value, heads: Heads, layer: int) -> None:
        projected = self.ops("Split", 2, joined, list(heads.widths[1:]), axis=2)
        for (part, width), x in zip(_parts(heads), projected, strict=True):
            self.output(f"memory_{part}_{layer}", self._split_heads(x, width), "B", heads.groups, "Q", width)

    def cross_attention(self, queries: Value, heads: Heads, layer: int) -> Value:
        op, memory = self.op, self._cache_inputs("memory", "S", heads, layer)
        mask = self.input("memory_mask", "float32", "B", 1, "Q", "S")
        # Whoever aligns words computes the weights from these, so that no step pays for that.
        self.output(f"queries_{layer}", queries, "B", "Q", heads.widths[0])
        grouped = heads.groups < heads.heads
        # One operator for all of equation 1 is quicker, but it needs equal heads.
        if not grouped and heads.d_k == heads.d_v:
            return op("MultiHeadAttention", queries, *memory, "", "", mask, num_heads=heads.heads)

        def by(count: int, x: Value) -> Value:
            """A group's heads as one, with all their queries, or back again."""
            return op("Reshape", x, [0, count, -1, 0]) if grouped else x

        queries = by(heads.groups, self._split_heads(queries, heads.d_k))
        scores = op("FusedMatMul", queries, memory[0], transB=1, alpha=heads.d_k**-0.5)
        weights = op("Softmax", op("Add", by(heads.heads, scores), mask))
        y = by(heads.heads, op("MatMul", by(heads.groups, weights), memory[1]))
        return op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, heads.heads * heads.d_v])

    def predict(self, states: Value, matrix: Matrix) -> None:
        (width, size), spare = matrix.kernel.shape, -matrix.kernel.shape[1] % BLOCK
        self.output("states", states, "B", "Q", width)
        if matrix.name != OUTPUT and matrix.bias is None and not spare:
            # The table is used as it is stored, since a transposed copy would delay the start.
            logits = self.op("FusedMatMul", states, self.weight(matrix.name, matrix.kernel.T), transB=1)
        else:
            _, kernel, scales, bias, _ = matrix
            if spare:
                kernel = np.pad(kernel, ((0, 0), (0, spare)))
                scales = None if scales is None else np.pad(scales, (0, spare))
                bias = np.zeros(size, "float32") if bias is None else bias
                bias = np.pad(bias, (0, spare), constant_values=SPARE)
            logits = self.product(states, Matrix(OUTPUT, kernel, scales, bias))
        self.output("log_probs", self.op("LogSoftmax", logits), "B", "Q", "V")

    def _cache_inputs(self, kind: str, length: str, heads: Heads, layer: int) -> list[Value]:
        return [
            self.input(f"{kind}_{part}_{layer}", "float32", "B", heads.groups, length, width)
            for part, width in _parts(heads)
        ]

    def _rotate(self, x: Value, d_k: int) -> Value:
        """`rotate` of layers/positions.py, on `[B, Q, heads * d_k]`."""
        op, (cosines, sines) = self.op, self._rotation
        x = op("Reshape", x, [0, 0, -1, d_k])
        partners = op("Gather", x, rotation(d_k)[1].astype("int64"), axis=3)
        return op("Reshape", op("Add", op("Mul", x, cosines), op("Mul", partners, sines)), [0, 0, -1])

    def _split_heads(self, x: Value, width: int) -> Value:
        return self.op("Transpose", self.op("Reshape", x, [0, 0, -1, width]), perm=[0, 2, 1, 3])


def _parts(heads: Heads) -> list[tuple[str, int]]:
    return [("keys", heads.d_k), ("values", heads.d_v)]
