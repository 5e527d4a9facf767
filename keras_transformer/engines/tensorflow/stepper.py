"""The model's step, with its weights laid out for products with few rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_transformer.decoding.candidates import BLOCK
from keras_transformer.engines.tensorflow.products import by_rows, in_bfloat16, on_eigen, with_table
from keras_transformer.engines.tensorflow.shortlist import corrected, fit_estimate, shortlist
from keras_transformer.layers.decoder import Cache
from keras_transformer.layers.linear import Linear, Product, matmul, substituting
from keras_transformer.models.transformer import Transformer

_SPARE = -1e4  # the logit of the columns that round the vocabulary up to whole blocks


class Frozen(NamedTuple):
    """How a step may work on copies of the weights, as an export does. The defaults are exact."""

    dtype: str = "float32"  # or bfloat16
    states: np.ndarray | None = None  # typical outputs of the decoder `[n, D]`, to fit a shortlist to


class Stepper:
    """`step(tokens, now, cache)` gives float32 logits `[N, size]` and the new cache.

    Unless `frozen`, it reads the model's weights as they are at each call.
    """

    def __init__(self, model: Transformer, frozen: Frozen | None = None) -> None:
        self._model, config = model, model.config
        self._dtype, states = frozen or Frozen()
        self.size = -(-config.output_size // BLOCK) * BLOCK
        self.variables: list[tf.Variable] = []
        self._table = model.output_embedding.table.value
        self._bias = model.output_bias.value if config.output_bias else None
        self._project = self._output_layer(states)
        self._substitutes: dict[int, Callable] = {id(matmul): by_rows} if on_eigen() else {}
        for layer in model.decoder.layers if frozen else ():
            own, cross, network = layer.self_attention, layer.cross_attention, layer.feed_forward
            self._substitute(own.query_dense, own.key_dense, own.value_dense)
            others = own.output_dense, cross.query_dense, cross.output_dense, network.inner, network.outer
            for linear in others if self._dtype == "bfloat16" or on_eigen() else ():
                self._substitute(linear)

        def heads(width: int) -> tf.TensorSpec:
            return tf.TensorSpec([None, None, None, width], model.compute_dtype)

        layers = [tuple(map(heads, config.head_widths(config.d_model)))] * len(model.decoder.layers)
        state = Cache(tf.TensorSpec([None, None], "bool"), layers, layers, tf.TensorSpec([None] * 4, "bool"))
        specs = [tf.TensorSpec([None], "int32"), tf.TensorSpec([], "int32"), state]
        self.step = tf.function(self._step, input_signature=specs, autograph=False)

    def _step(self, tokens: tf.Tensor, now: tf.Tensor, cache: Cache) -> tuple[tf.Tensor, Cache]:
        with substituting(self._substitutes):
            x, cache = self._model._step(tokens, now, cache)
        return self._project(tf.cast(x, "float32")), cache

    def _output_layer(self, states: np.ndarray | None) -> Product:
        if states is None and self._dtype == "float32":
            return lambda x: self._in_blocks(with_table(x, tf.cast(self._table, "float32")), self._bias)
        table = self._table.numpy()
        bias = np.zeros(len(table), "float32") if self._bias is None else self._bias.numpy()
        if states is None:
            # This shifts all logits alike, so probabilities stay, and small numbers lose less to rounding.
            return self._long_product(table - table.mean(axis=0), bias)
        estimate = fit_estimate(table, bias, states)
        down, shift, up = self._keep(estimate.down), estimate.shift, self._long_product(*estimate[1:3])

        def project(x: tf.Tensor) -> tf.Tensor:
            estimates = up(x @ down)
            ids = shortlist(estimates, always=self._model.config.eos_id)
            exact = tf.linalg.matvec(_rows(self._table, ids), x) - tf.reduce_sum(x * shift, 1, True)
            return corrected(estimates, ids, exact if self._bias is None else exact + _rows(self._bias, ids))

        return project

    def _long_product(self, table: np.ndarray, bias: np.ndarray) -> Product:
        spare = self.size - len(table)
        table, bias = np.pad(table, ((0, spare), (0, 0))), np.pad(bias, (0, spare), constant_values=_SPARE)
        if self._dtype == "bfloat16":
            return in_bfloat16(table.T, bias)
        rows, offset = self._keep(table), self._keep(bias)
        return lambda x: with_table(x, rows) + offset

    def _in_blocks(self, logits: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
        logits, spare = logits if bias is None else logits + bias, self.size - logits.shape[1]
        return tf.pad(logits, [[0, 0], [0, spare]], constant_values=_SPARE) if spare else logits

    def _substitute(self, *layers: Linear) -> None:
        """Stand in for `layers`, which share one multiplication when they get the same input."""
        kernel = np.concatenate([np.array(layer.kernel) for layer in layers], axis=1)
        bias = np.concatenate(
            [layer.bias if layer.use_bias else np.zeros(layer.units, "float32") for layer in layers]
        )
        product, sizes = self._product(kernel, bias, layers[0].use_bias), [layer.units for layer in layers]

        @functools.cache
        def parts(reference: tf.Tensor) -> list[tf.Tensor]:
            return tf.split(product(reference.deref()), sizes, axis=1)

        def part(index: int, x: tf.Tensor) -> tf.Tensor:
            return parts(x.ref())[index] if len(layers) > 1 else product(x)

        self._substitutes.update({id(layer): functools.partial(part, i) for i, layer in enumerate(layers)})

    def _product(self, kernel: np.ndarray, bias: np.ndarray, biased: bool) -> Product:
        if self._dtype == "bfloat16":
            return in_bfloat16(kernel, bias)
        product = with_table if on_eigen() else tf.matmul
        matrix, offset = self._keep(kernel.T if on_eigen() else kernel), self._keep(bias)
        return lambda x: product(x, matrix) + offset if biased else product(x, matrix)

    def _keep(self, array: np.ndarray) -> tf.Variable:
        self.variables.append(tf.Variable(array, trainable=False))
        return self.variables[-1]


def _rows(variable: tf.Variable, ids: tf.Tensor) -> tf.Tensor:
    """Once gathered from directly, a variable is copied whenever it is read."""
    return tf.gather(tf.convert_to_tensor(variable), ids)
