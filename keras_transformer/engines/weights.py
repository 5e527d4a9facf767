"""A model's weights in the form in which inference uses them, from a model folder or from an ONNX export.

An export stores them in that form, so the names and scales here are part of a stored format.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import distance_buckets
from keras_transformer.inference.options import IMPOSSIBLE, MAX_OUTPUT_PIECES
from keras_transformer.models import stored
from keras_transformer.models.config import TransformerConfig

BLOCK = 64  # The decoder's vocabulary is rounded up to a multiple of this, so that a search can rank blocks.
SPARE = -1e4  # The logit of the columns that the rounding adds.
OUTPUT = "output"  # The name of the output layer's matrix, where that is not simply a table.
# Processors without VNNI add two products of a byte and a weight in 16 bits. With 8-bit weights, that
# can overflow.
_WEIGHT_LEVELS = 63
_TABLE_LEVELS = 127


class Misfit(UserError):
    """The weights are not those that the model's config calls for."""


class Array(NamedTuple):
    """Float32 values. Arrays of the same name are the same."""

    name: str
    values: np.ndarray


class Matrix(NamedTuple):
    """What a product multiplies by. An embedding's table is one too, with a column for each id.

    In int8, a product rounds each row of x to bytes, `input_step` times its largest magnitude apart. So a
    sentence's translation does not depend on its neighbours in the batch.
    """

    name: str
    kernel: np.ndarray  # [inputs, outputs], in float32 or int8
    scales: np.ndarray | None = None  # Those of an int8 kernel's columns. A product's include `input_step`.
    bias: np.ndarray | None = None
    signed: bool = True  # Whether x may be negative.


def input_step(signed: bool) -> float:
    return 1 / 127 if signed else 1 / 255


class Weights(ABC):
    """Hands out a model's weights by name. It reads each when it is asked for, and keeps only the tables."""

    def __init__(self, config: TransformerConfig, arrays: stored.Weights, quantization: str) -> None:
        self._config, self._arrays, self._quantized = config, arrays, quantization == "int8"
        self._tables: dict[str, Matrix] = {}

    def array(self, name: str, *shape: int) -> Array:
        return Array(name, self._get(name, *shape))

    def table(self, name: str, size: int) -> Matrix:
        if name not in self._tables:
            self._tables[name] = self._table(name, size)
        return self._tables[name]

    @abstractmethod
    def _table(self, name: str, size: int) -> Matrix: ...

    @abstractmethod
    def dense(self, name: str, inputs: int, outputs: int, signed: bool = True) -> Matrix: ...

    @abstractmethod
    def projection(self, attention: str, widths: dict[str, int]) -> Matrix:
        """An attention layer's "query", "key" and "value", or some of them, side by side in one matrix."""

    @abstractmethod
    def output(self, table: str) -> Matrix:
        """The output layer, whose table has that name."""

    @abstractmethod
    def biases(self, stack: str) -> Array:
        """What T5's positions and a window add to a score, `[offsets, H or 1]`, by the key's offset."""

    def _get(self, name: str, *shape: int, dtype: str = "float32") -> np.ndarray:
        found = self._arrays.get(name)
        if found is None or found.shape != shape or (found.dtype == "int8") != (dtype == "int8"):
            raise Misfit(f"The weights do not fit the model: it needs {name} of shape {shape}, in {dtype}.")
        return np.asarray(self._arrays[name], dtype)

    def _matrix(self, name: str, kernel: np.ndarray, bias: np.ndarray | None, signed: bool = True) -> Matrix:
        if not self._quantized:
            return Matrix(name, kernel, None, bias, signed)
        integers, scales = _quantize(kernel, _WEIGHT_LEVELS)
        return Matrix(name, integers, scales * input_step(signed), bias, signed)

    def _centred_output(self, kernel: np.ndarray, bias: np.ndarray | None) -> Matrix:
        # This shifts all logits alike, so probabilities stay, and smaller numbers lose less to rounding.
        return self._matrix(OUTPUT, kernel - kernel.mean(axis=1, keepdims=True), bias)


class TrainedWeights(Weights):
    """Those of a model folder or a live model, which are joined and rounded on the way."""

    def __init__(self, config: TransformerConfig, arrays: stored.Weights, quantization: str) -> None:
        stored.check_shapes(config, arrays)
        super().__init__(config, arrays, quantization)

    def _table(self, name: str, size: int) -> Matrix:
        kernel = self._get(name, size, self._config.d_model).T
        return Matrix(name, *_quantize(kernel, _TABLE_LEVELS)) if self._quantized else Matrix(name, kernel)

    def dense(self, name: str, inputs: int, outputs: int, signed: bool = True) -> Matrix:
        bias = self._get(f"{name}.bias", outputs) if self._config.use_bias else None
        return self._matrix(name, self._get(f"{name}.kernel", inputs, outputs), bias, signed)

    def projection(self, attention: str, widths: dict[str, int]) -> Matrix:
        def joined(weight: str, *rows: int) -> np.ndarray:
            parts = [self._get(f"{attention}.{part}_dense.{weight}", *rows, widths[part]) for part in widths]
            return np.concatenate(parts, axis=-1)

        bias = joined("bias") if self._config.use_bias else None
        return self._matrix(f"{attention}.{'_'.join(widths)}", joined("kernel", self._config.d_model), bias)

    def output(self, table: str) -> Matrix:
        config = self._config
        bias = self._get("output_bias", config.output_size) if config.output_bias else None
        if bias is not None and config.masks_pad:
            bias = np.where(np.arange(len(bias)) == config.pad_id, np.float32(SPARE), bias)
        if self._quantized:
            return self._centred_output(self._get(table, config.output_size, config.d_model).T, bias)
        return self.table(table, config.output_size)._replace(bias=bias)

    def biases(self, stack: str) -> Array:
        config = self._config
        buckets, window = by_offset(config, stack)
        if buckets is None:
            return Array(f"{stack}.biases", window)
        table = self._get(f"{stack}.relative_bias.table", config.relative_buckets, config.num_heads)
        return Array(f"{stack}.biases", np.where(window < 0, window, table[buckets]))


class ExportedWeights(Weights):
    """Those of an ONNX export of any release. With `bare_scales`, the products' lack their `input_step`."""

    def __init__(
        self, config: TransformerConfig, arrays: stored.Weights, quantization: str, bare_scales: bool
    ) -> None:
        super().__init__(config, arrays, quantization)
        self._bare_scales = bare_scales
        depths = {"encoder": config.num_layers, "decoder": config.num_decoder_layers or config.num_layers}
        for name in arrays:
            if name.startswith(tuple(f"{stack}.layers.{depth}." for stack, depth in depths.items())):
                raise Misfit(f"The weights do not fit the model: it has no {name}.")

    def _table(self, name: str, size: int) -> Matrix:
        shape = size, self._config.d_model
        if not self._quantized:
            return Matrix(name, self._get(name, *shape).T)
        return Matrix(
            name, self._get(name, *shape, dtype="int8").T, self._get(f"{name}.scales", size, 1)[:, 0]
        )

    def dense(self, name: str, inputs: int, outputs: int, signed: bool = True) -> Matrix:
        kernel = self._get(f"{name}.kernel", inputs, outputs, dtype="int8" if self._quantized else "float32")
        scales = self._get(f"{name}.scales", outputs) if self._quantized else None
        if scales is not None and self._bare_scales:
            scales = scales * input_step(signed)
        bias = self._get(f"{name}.bias", outputs) if f"{name}.bias" in self._arrays else None
        return Matrix(name, kernel, scales, bias, signed)

    def projection(self, attention: str, widths: dict[str, int]) -> Matrix:
        return self.dense(f"{attention}.{'_'.join(widths)}", self._config.d_model, sum(widths.values()))

    def output(self, table: str) -> Matrix:
        size = self._config.output_size
        # Earlier releases could put an estimate in the output layer's place. The exact table is beside it.
        is_estimate = f"{OUTPUT}.down" in self._arrays
        if table in self._arrays and (is_estimate or not self._quantized):
            name, padded = ("output_bias", size) if is_estimate else (f"{OUTPUT}.bias", whole_blocks(size))
            bias = self._get(name, padded)[:size] if name in self._arrays else None
            exact = self.table(table, size)
            if exact.scales is None:
                return exact._replace(bias=bias)
            return self._centred_output(exact.kernel * exact.scales, bias)
        _, kernel, *vectors, _ = self.dense(OUTPUT, self._config.d_model, whole_blocks(size))
        scales, bias = (one if one is None else one[:size] for one in vectors)
        return Matrix(OUTPUT, kernel[:, :size], scales, bias)

    def biases(self, stack: str) -> Array:
        columns = self._config.num_heads if self._config.positions == "relative" else 1
        return self.array(f"{stack}.biases", 2 * MAX_OUTPUT_PIECES + 1, columns)


def by_offset(config: TransformerConfig, stack: str) -> tuple[np.ndarray | None, np.ndarray]:
    """For each offset of a key: its bucket under T5's positions, and what a window adds `[offsets, 1]`."""
    offsets, far = np.arange(-MAX_OUTPUT_PIECES, MAX_OUTPUT_PIECES + 1), config.max_distance
    is_far = np.abs(offsets[:, None]) > (config.window or MAX_OUTPUT_PIECES)
    window = np.where(is_far, IMPOSSIBLE, 0).astype("float32")
    if config.positions != "relative":
        return None, window
    buckets = distance_buckets(config.relative_buckets, far, causal=stack == "decoder")
    return buckets[np.clip(offsets, -far, far) + far], window


def whole_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _quantize(kernel: np.ndarray, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Integers from -levels to levels, and the scale of each column."""
    scales = np.maximum(np.maximum(kernel.max(axis=0), -kernel.min(axis=0)) / levels, np.float32(1e-30))
    scaled = kernel / scales
    return np.rint(scaled, out=scaled).astype("int8"), scales
