"""Each of Keras's activations, with its default constants, in ONNX's operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_transformer.engines.cpu.onnx.builder import GraphBuilder, Value

# Those that are one operator: its name and its attributes.
_OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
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


def activate(graph: GraphBuilder, name: str, x: Value, width: int) -> Value:
    """The activation of that name on x `[B, Q, width]`."""
    op = graph.op
    if name in _OPERATORS:
        return op(_OPERATORS[name][0], x, **_OPERATORS[name][1])

    def glu() -> Value:
        values, gates = graph.ops("Split", 2, x, [width // 2] * 2, axis=2)
        return op("Mul", values, op("Sigmoid", gates))

    def sparse_plus() -> Value:
        half = op("HardSigmoid", x, alpha=0.5, beta=0.5)
        return op("Add", op("Mul", half, half), op("Relu", op("Sub", x, 1.0)))

    def sparsemax() -> Value:
        sums = op("CumSum", graph.ops("TopK", 2, x, [width])[0], 2)  # of the k largest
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
