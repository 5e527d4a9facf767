"""What one forward pass of a layer costs: the operations that TensorFlow runs, and the time."""

import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from pipelines.experiments.why_self_attention import kinds


class Counter:
    """Sees every op that runs eagerly, with its real tensors."""

    def __init__(self) -> None:
        self.operations = 0  # multiply-adds, in products and convolutions
        self.mixing = 0  # those of them in products of two activations: attention without its projections
        self.sequential = 0  # the longest chain of products in which each needs the one before

    def __call__(self, op: str, inputs: Sequence, attributes: Sequence, outputs: Sequence, *_, **__) -> None:
        op, attributes = tf.compat.as_str(op), attributes or ()
        chain = max((getattr(x, "chain", 0) for x in tf.nest.flatten(inputs)), default=0)
        if terms := _terms(op, inputs, dict(zip(attributes[::2], attributes[1::2], strict=True))):
            count = terms * math.prod(outputs[0].shape)
            self.operations += count
            self.mixing += count if op.startswith("BatchMatMul") and len(inputs[1].shape) > 2 else 0
            chain += 1
        for output in outputs:
            output.chain = chain
        self.sequential = max(self.sequential, chain)


def _terms(op: str, inputs: Sequence, attributes: dict[str, Any]) -> int:
    """How many products are summed into each element of the op's output."""
    if "MatMul" in op:
        return inputs[0].shape[-2 if attributes.get("transpose_a") or attributes.get("adj_x") else -1]
    return math.prod(inputs[1].shape[:-1]) if op.startswith("Conv") else 0


def count(function: Callable, x: tf.Tensor) -> Counter:
    op_callbacks.add_op_callback(counter := Counter())
    try:
        function(x)
    finally:
        op_callbacks.remove_op_callback(counter)
    return counter


def measure(kind: str, length: int, width: int, repeats: int) -> dict[str, float]:
    layer, x = kinds.layer(kind, width), tf.random.normal((1, length, width))
    layer(x[:, :2])  # making the weights is not part of the cost
    counted = count(layer, x)
    graph = tf.function(layer, autograph=False)
    graph(x)
    seconds = min(timeit.repeat(lambda: graph(x).numpy(), number=1, repeat=repeats))
    return {**vars(counted), "seconds": float(f"{seconds:.4g}")}
