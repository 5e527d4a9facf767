"""Writing a model as instructions for the kernels. The kernels trust every size, so all are checked here."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_transformer.engines.architecture import Heads, Positions
from keras_transformer.engines.cpu.native.layout import Arena, rounded_up, stride_of
from keras_transformer.engines.cpu.native.library import kernels
from keras_transformer.engines.weights import BLOCK, SPARE, Array, Matrix

_SYNONYMS = {"swish": "silu", "hard_swish": "hard_silu"}


@dataclass(eq=False)
class Value:
    """A row of floats for each token."""

    width: int


@dataclass(eq=False)
class Step:
    """An `Instruction` before its values have slots and its arrays have addresses."""

    operation: str
    x: Value | None = None
    y: Value | None = None
    other: Value | None = None
    activation: str = "linear"
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass
class Packed:
    """The arrays of an encoder and its decoder, by name. The two may share some."""

    arena: Arena = field(default_factory=Arena)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


class ProgramBuilder:
    """The `Builder` for the kernels. A product takes over a ReLU or a sum that directly follows it."""

    def __init__(self, packed: Packed) -> None:
        self._arena, self._arrays = packed.arena, packed.arrays
        self.steps: list[Step] = []
        self.vocab_size, self.most_positions = 0, kernels().MAX_POSITIONS
        self._positions = Positions()

    def embed(self, table: Matrix, factor: float, positions: Positions) -> Value:
        width, self.vocab_size = table.kernel.shape
        self._positions, fields = positions, {**self._matrix(table), "number": factor}
        if positions.encodings:
            fields["bias"] = self._by_position(positions.encodings, width)
        return self._emit(Step("embed", y=Value(width), fields=fields))

    def normalize(self, x: Value, gamma: Array, beta: Array | None, epsilon: float) -> Value:
        fields: dict[str, Any] = {"scales": self._vector(*gamma, x.width), "number": epsilon}
        if beta:
            fields["bias"] = self._vector(*beta, x.width)
        return self._emit(Step("normalize", x, Value(x.width), fields=fields))

    def product(self, x: Value, matrix: Matrix) -> Value:
        inputs, outputs = matrix.kernel.shape
        _require(inputs == x.width, matrix.name)
        bias = np.zeros(outputs, "float32") if matrix.bias is None else matrix.bias
        fields = self._matrix(matrix)
        fields.update(bias=self._vector(f"{matrix.name}.bias", bias, outputs), is_signed=matrix.signed)
        return self._emit(Step("product", x, Value(outputs), fields=fields))

    def activate(self, name: str, x: Value, width: int) -> Value:
        if name == "relu" and (product := self._open_product(x)):
            product.activation = name
            return x
        y = Value(x.width // 2 if name == "glu" else x.width)
        return self._emit(Step("activate", x, y, activation=_SYNONYMS.get(name, name)))

    def add(self, x: Value, update: Value) -> Value:
        product = self._open_product(update)
        if not product or x.width != update.width:
            raise ValueError("The kernels can add only to a product, as they compute it.")
        product.other = x
        return update

    def multiply(self, x: Value, other: Value) -> Value:
        _require(x.width == other.width, "a gate")
        return self._emit(Step("multiply", x, Value(x.width), other))

    def self_attention(self, joined: Value, heads: Heads, layer: int | None) -> Value:
        _require(joined.width == sum(heads.widths), "self-attention")
        fields: dict[str, Any] = {**heads._asdict(), "layer": -1 if layer is None else layer}
        if self._positions.rotation:
            _require(heads.d_k % 2 == 0, "a rotation")
            cosines, sines = (self._by_position(table, heads.d_k) for table in self._positions.rotation)
            self._emit(Step("rotate", joined, joined, fields={**fields, "scales": cosines, "bias": sines}))
        if self._positions.biases:
            fields["bias"] = self._by_offset(self._positions.biases, heads.heads)
        return self._emit(Step("self_attention", joined, Value(heads.heads * heads.d_v), fields=fields))

    def remember(self, joined: Value, heads: Heads, layer: int) -> None:
        _require(joined.width == sum(heads.widths[1:]), "the memory")
        self.steps.append(Step("remember", joined, fields={"layer": layer}))

    def cross_attention(self, queries: Value, heads: Heads, layer: int) -> Value:
        _require(queries.width == heads.widths[0], "cross-attention")
        fields = {**heads._asdict(), "layer": layer}
        return self._emit(Step("cross_attention", queries, Value(heads.heads * heads.d_v), fields=fields))

    def predict(self, states: Value, matrix: Matrix) -> None:
        """The output layer comes after the end, since the kernels run it on a few rows at a time."""
        self.steps.append(Step("end"))
        size = matrix.kernel.shape[1]
        self.product(states, matrix)
        self.steps[-1].y, fields = None, self.steps[-1].fields
        fields["outputs"] = size
        fields["bias"][size:] = SPARE

    def _emit(self, step: Step) -> Value:
        assert step.y
        self.steps.append(step)
        return step.y

    def _open_product(self, y: Value) -> Step | None:
        """The last step, if it is the product that gives y, and has taken over no sum yet."""
        last = self.steps[-1]
        return last if last.operation == "product" and last.y is y and not last.other else None

    def _matrix(self, matrix: Matrix) -> dict[str, Any]:
        name, kernel, outputs = matrix.name, matrix.kernel, matrix.kernel.shape[1]
        _require(kernel.dtype == ("float32" if matrix.scales is None else "int8"), name)
        if name not in self._arrays:
            self._arrays[name] = self._arena.panels(kernel)
            if matrix.scales is not None:
                self._vector(f"{name}.scales", matrix.scales, outputs)
                sums = kernel.sum(axis=0, dtype="int32")
                self._arrays[f"{name}.sums"] = self._arena.padded(sums, rounded_up(outputs, BLOCK))
        parts = () if matrix.scales is None else ("scales", "sums")
        return {"matrix": self._arrays[name], **{part: self._arrays[f"{name}.{part}"] for part in parts}}

    def _vector(self, name: str, values: np.ndarray, width: int) -> np.ndarray:
        _require(values.shape == (width,) and values.dtype == "float32", name)
        self._arrays[name] = self._arena.padded(values, rounded_up(width, BLOCK))
        return self._arrays[name]

    def _by_position(self, table: Array, width: int) -> np.ndarray:
        name, values = table.name, table.values.reshape(len(table.values), -1)
        _require(values.shape[1] == width and values.dtype == "float32", name)
        self.most_positions = min(self.most_positions, len(values))
        if name not in self._arrays:
            self._arrays[name] = self._arena.padded(values)
        return self._arrays[name]

    def _by_offset(self, table: Array, heads: int) -> np.ndarray:
        """`[offsets, H or 1]` as `[H, offsets]`, for every offset that the kernels can meet."""
        name, values, reach = *table, kernels().MAX_POSITIONS
        _require(values.shape[1] in (1, heads) and values.dtype == "float32", name)
        if name not in self._arrays:
            picked = values.take(np.arange(-reach, reach) + len(values) // 2, axis=0, mode="clip")
            by_head = np.broadcast_to(picked.T, (heads, 2 * reach))
            self._arrays[name] = self._arena.padded(by_head, stride_of(2 * reach))
        return self._arrays[name]


def _require(fits: bool, name: str) -> None:
    if not fits:
        raise ValueError(f"The shape or type of {name} does not fit the rest of the model.")


def assign_slots(steps: list[Step]) -> dict[Value, int]:
    """Give each value a slot. One is used again after its value's last use, so that few fill the cache."""
    last_uses = {value: step for step in steps for value in (step.x, step.y, step.other) if value}
    slots: dict[Value, int] = {}
    taken: set[int] = set()
    for step in steps:
        if step.y and step.y not in slots:
            slots[step.y] = min(set(range(len(taken) + 1)) - taken)
            taken.add(slots[step.y])
        taken -= {slots[one] for one in (step.x, step.y, step.other) if one and last_uses[one] is step}
    return slots
