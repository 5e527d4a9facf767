"""A stock model in few TensorFlow ops, over the description in engines/architecture.py.

Activations have a row for each token, `[N, D]`. Beside the usual shapes, each of the B sentences has Q
queries and E keys. Masks here are added to the scores.

The products have the forms that Eigen's kernels run fastest, since one_thread.py leaves oneDNN out.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_transformer.engines.architecture import Heads, Positions, heads_of
from keras_transformer.engines.weights import Array, Matrix, Weights, by_offset
from keras_transformer.layers.feed_forward import keras_activation
from keras_transformer.models.config import TransformerConfig

KeyValues = tuple[tf.Tensor, tf.Tensor]  # Each is `[B, 1, H, E, width]`.

_FEW_ROWS, _SMALL_TABLE = 5, 2**21
_WIDE = 512  # With a narrower kernel, transposing the activations costs more than the faster product saves.
# A step uses all the decoder's kernels but those that project the memory, which run once for a sentence.
_OF_A_STEP = re.compile(r"decoder\.(?!.*cross_attention\.(key|value)_dense).*\.kernel")
_SLAB = 32_768  # This many weights stay in a core's cache while all rows are multiplied by them.


class Transposed(Matrix):
    """Its kernel is `[outputs, inputs]`, as an embedding's table is."""


def for_export(variables: dict[str, tf.Variable]) -> dict[str, tf.Variable]:
    """Replaces the wide kernels of a step by transposed copies, which a few rows multiply much faster."""
    found = dict(variables)
    for name, one in variables.items():
        if _OF_A_STEP.fullmatch(name) and min(one.shape) >= _WIDE:
            found[f"{name}.transposed"] = tf.Variable(tf.transpose(found.pop(name)), trainable=False)
    return found


class Tensors(Weights):
    """A model's variables, each read once. A projection is a list of matrices."""

    def __init__(self, config: TransformerConfig, variables: dict[str, tf.Variable]) -> None:
        super().__init__(config, {}, "float32")
        self._tensors = {name: tf.convert_to_tensor(one) for name, one in variables.items()}
        # A small table repays its transposition within a few steps. The graph keeps only those that it uses.
        small = [name for name, x in self._tensors.items() if x.shape.num_elements() <= _SMALL_TABLE]
        self._turned = {name: tf.transpose(self._tensors[name]) for name in small if name.endswith(".table")}

    def _get(self, name: str, *shape: int, dtype: str = "float32") -> Any:
        return self._tensors.get(name)

    def _table(self, name: str, size: int) -> Matrix:
        return Matrix(name, self._get(name))

    def dense(self, name: str, inputs: int, outputs: int, signed: bool = True) -> Matrix:
        bias, transposed = self._get(f"{name}.bias"), self._get(f"{name}.kernel.transposed")
        if transposed is not None:
            return Transposed(name, transposed, bias=bias)
        return Matrix(name, self._get(f"{name}.kernel"), bias=bias)

    def projection(self, attention: str, widths: dict[str, int]) -> Any:
        # Joined, they would be a second copy that training leaves behind, and the result must be split again.
        return [
            self.dense(f"{attention}.{part}_dense", self._config.d_model, widths[part]) for part in widths
        ]

    def output(self, table: str) -> Matrix:
        if table in self._turned:
            return Matrix(table, self._turned[table], bias=self._get("output_bias"))
        return Transposed(table, self._get(table), bias=self._get("output_bias"))

    def biases(self, stack: str) -> Array:
        buckets, window = by_offset(self._config, stack)
        table = self._get(f"{stack}.relative_bias.table")
        return Array(stack, window if buckets is None else tf.gather(table, buckets) + window)


class Memory(NamedTuple):
    """The encoder's output, as each layer of the decoder takes it."""

    mask: tf.Tensor  # [B, 1, 1, 1, S]
    projected: tuple[KeyValues, ...]


class Tokens(NamedTuple):
    """What a stack runs on. A dimension of 1 stands for any size."""

    batch: tf.Tensor
    ids: tf.Tensor  # [N]
    positions: tf.Tensor  # [N]
    query_positions: tf.Tensor  # [Q]
    key_positions: tf.Tensor  # [E]
    mask: tf.Tensor  # [B, Q, 1, 1, E]
    # Where N leaves padding out: a token for each of the B * Q places, and each token's place.
    packing: tuple[tf.Tensor, tf.Tensor] | None = None


class TensorBuilder:
    """The `Builder` for TensorFlow. It adds one stack's ops to the graph, and keeps the results."""

    def __init__(
        self,
        config: TransformerConfig,
        tokens: Tokens,
        memory: Memory | None = None,
        past: tuple[KeyValues, ...] = (),
    ) -> None:
        self._heads, self._tokens, self._memory, self._past = heads_of(config), tokens, memory, past
        self._mask = tokens.mask
        self._rotation: Callable[[tf.Tensor], tf.Tensor] | None = None
        self._shape = cache(lambda *sizes: tf.stack([tokens.batch, *sizes]))
        self.kept: list[KeyValues] = []  # Each layer's of the memory, or of the past with the new tokens.
        self.cross_weights: list[tf.Tensor] = []  # Each is `[B, Q, H, 1, S]`.

    def embed(self, table: Matrix, factor: float, positions: Positions) -> tf.Tensor:
        tokens, x = self._tokens, tf.gather(table.kernel, self._tokens.ids)
        x = x if factor == 1 else x * factor
        if positions.waves:
            rates, is_first, start = positions.waves
            places = tf.cast(tokens.positions + start if start else tokens.positions, "float32")
            angles = tf.expand_dims(places, 1) * rates
            if positions.rotation:
                self._rotation = _rotation(tf.cos(angles), tf.sin(angles) * np.where(is_first, -1, 1))
            else:
                x += tf.where(is_first, tf.sin(angles), tf.cos(angles))
        elif positions.encodings:
            x += tf.gather(positions.encodings.values, tokens.positions)
        if positions.biases:
            count = positions.biases.values.shape[0]
            offsets = tokens.key_positions - tf.expand_dims(tokens.query_positions, 1)
            found = tf.gather(positions.biases.values, tf.clip_by_value(offsets + count // 2, 0, count - 1))
            self._mask += tf.expand_dims(tf.transpose(found, [0, 2, 1]), 2)
        return x

    def normalize(self, x: tf.Tensor, gamma: Array, beta: Array | None, epsilon: float) -> tf.Tensor:
        if beta:
            x -= tf.reduce_mean(x, 1, keepdims=True)
        x = x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), 1, keepdims=True) + epsilon) * gamma.values
        return tf.nn.bias_add(x, beta.values) if beta else x

    def product(self, x: tf.Tensor, matrix: Matrix | list[Matrix]) -> Any:
        if isinstance(matrix, list):
            return [self.product(x, one) for one in matrix]
        x = with_table(x, matrix.kernel) if isinstance(matrix, Transposed) else tf.matmul(x, matrix.kernel)
        return x if matrix.bias is None else tf.nn.bias_add(x, matrix.bias)

    def activate(self, name: str, x: tf.Tensor, width: int) -> tf.Tensor:
        return keras.activations.get(keras_activation(name))(x)

    def add(self, x: tf.Tensor, update: tf.Tensor) -> tf.Tensor:
        return update + x

    def multiply(self, x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        return x * other

    def self_attention(self, joined: list[tf.Tensor], heads: Heads, layer: int | None) -> tf.Tensor:
        queries, keys, values = joined
        if self._rotation:
            queries, keys = map(self._rotation, (queries, keys))
        both = self._by_head(keys), self._by_head(values)
        if layer is not None and self._past:
            both = tuple(tf.concat(pair, axis=3) for pair in zip(self._past[layer], both, strict=True))
            self.kept.append(both)
        return self._attend(queries, *both, self._mask)[0]

    def remember(self, joined: list[tf.Tensor], heads: Heads, layer: int) -> None:
        self.kept.append(tuple(map(self._by_head, joined)))

    def cross_attention(self, queries: list[tf.Tensor], heads: Heads, layer: int) -> tf.Tensor:
        assert self._memory
        output, weights = self._attend(queries[0], *self._memory.projected[layer], self._memory.mask)
        self.cross_weights.append(weights)
        return output

    def predict(self, states: tf.Tensor, matrix: Matrix) -> None:
        self.states, self.logits = states, self.product(states, matrix)

    def _attend(self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, mask: tf.Tensor) -> tuple:
        """Each query is a product of its own, since Eigen repacks its factors unless one is a vector."""
        heads, _, d_k, d_v = self._heads
        queries = self._padded(queries * d_k**-0.5, -1, heads, 1, d_k)
        weights = tf.nn.softmax(tf.matmul(queries, keys, adjoint_b=True) + mask)
        output, packing = tf.reshape(tf.matmul(weights, values), [-1, heads * d_v]), self._tokens.packing
        return tf.gather(output, packing[1]) if packing else output, weights

    def _by_head(self, x: tf.Tensor) -> tf.Tensor:
        heads, groups = self._heads[:2]
        x = tf.transpose(self._padded(x, 1, -1, groups, x.shape[1] // groups), [0, 1, 3, 2, 4])
        return x if groups == heads else tf.gather(x, np.arange(heads) * groups // heads, axis=2)

    def _padded(self, x: tf.Tensor, *sizes: int) -> tf.Tensor:
        packing = self._tokens.packing
        return tf.reshape(tf.gather(x, packing[0]) if packing else x, self._shape(*sizes))


def _rotation(cosines: tf.Tensor, sines: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """`rotate` of layers/positions.py, from `[N, d_k]`. A product swaps the pairs faster than a gather."""
    d_k = cosines.shape[1]
    same = np.eye(d_k, dtype="float32")
    swap = same[np.arange(d_k) ^ 1]

    def times(x: tf.Tensor, matrix: tf.Tensor, *shape: int) -> tf.Tensor:
        return tf.reshape(tf.matmul(tf.reshape(x, [-1, d_k]), matrix), [-1, *shape])

    if cosines.shape[0] == 1:  # A step's tokens have one position, so one matrix turns them all.
        matrix = cosines * same + sines * swap
        return lambda x: times(x, matrix, x.shape[1])
    cosines, sines = tf.expand_dims(cosines, 1), tf.expand_dims(sines, 1)

    def rotate(x: tf.Tensor) -> tf.Tensor:
        by_head = x.shape[1] // d_k, d_k
        turned = tf.reshape(x, [-1, *by_head]) * cosines + times(x, swap, *by_head) * sines
        return tf.reshape(turned, [-1, x.shape[1]])

    return rotate


def with_table(x: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    """x tableᵀ, for `[N, D]` and `[V, D]`. Written plainly, it is up to ten times slower."""
    size, width = table.shape
    rows = min(size, max(1, _SLAB // width))
    whole = size // rows * rows

    def few() -> tf.Tensor:
        each = tf.expand_dims(x, 1)
        slabs = tf.reshape(table if whole == size else table[:whole], [-1, 1, rows, width])
        found = tf.reshape(tf.transpose(tf.matmul(each, slabs, adjoint_b=True), [1, 0, 2, 3]), [-1, whole])
        if whole == size:
            return found
        return tf.concat([found, tf.squeeze(tf.matmul(each, table[None, whole:], adjoint_b=True), 1)], 1)

    def many() -> tf.Tensor:
        return tf.transpose(tf.matmul(table, tf.transpose(x)))

    return tf.cond(tf.size(x) <= _FEW_ROWS * width, few, many)
