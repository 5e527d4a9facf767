"""The model as the search's step function, on a copy whose layers are tuned for products with few rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_transformer.decoding.beam_search import cache_shapes
from keras_transformer.engines.shortlist import fit_estimate
from keras_transformer.engines.tensorflow.chunks import in_chunks
from keras_transformer.engines.tensorflow.kernels import (
    Product,
    attend_by_rows,
    engine_copy,
    in_bfloat16,
    on_eigen,
    record_states,
    transpose_as_integers,
    use_product,
    with_table,
)
from keras_transformer.inference.options import IMPOSSIBLE
from keras_transformer.layers.decoder import DecoderLayer
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.transformer import Transformer
from keras_transformer.optimization.keras_compat import replace_part

_ENCODED_AT_ONCE = 384  # This many positions are enough for matrix products to reach their full speed.
_SHORTLIST = 48


class InferenceOptions(NamedTuple):
    """How an export may rework its own copies of the weights. The defaults are exact."""

    dtype: str = "float32"  # The other choice is bfloat16.
    states: np.ndarray | None = None  # Typical outputs of the decoder `[n, D]`, to fit a shortlist to.


class DecoderStep:
    """`step(ids, cache)` gives float32 log-probabilities `[N, V]` and the next cache.

    A step multiplies a few rows by large matrices, which TensorFlow's CPU kernels do slowly when it is
    written plainly. Without `frozen`, it reads the model's weights as they are at each call.
    """

    def __init__(self, model: Transformer, frozen: InferenceOptions | None = None) -> None:
        self._dtype, states = frozen or InferenceOptions()
        self.variables: list[tf.Variable] = []  # A SavedModel must track these reworked weights.

        self._model = engine_copy(model)
        if type(model).logits is Transformer.logits:
            output_layer = self._output_layer(model, states)
            replace_part(self._model, "logits", lambda x: output_layer(tf.cast(x[:, 0], "float32"))[:, None])
        # The tuning is for CPUs. An export always gets it, so that it does not depend on who sees a GPU.
        if frozen is not None or not tf.config.list_logical_devices("GPU"):
            for layer in self._model.decoder.layers:
                self._tune(layer, frozen is not None)

        self._states = record_states(self._model)

        # Each is traced once, and shared by all signatures.
        ids = tf.TensorSpec([None, None], "int32")
        self.new_cache = tf.function(self._new_cache, input_signature=[ids], autograph=False)
        self._traced_step: Callable | None = None

    def __call__(self, ids: tf.Tensor, cache: Any) -> tuple[tf.Tensor, Any]:
        (log_probs, _), cache = self.with_states(ids, cache)
        return log_probs, cache

    def with_states(self, ids: tf.Tensor, cache: Any) -> tuple[tuple[tf.Tensor, tf.Tensor], Any]:
        """A step whose log-probabilities come with the decoder's output `[N, D]`."""
        if self._traced_step is None:
            specs = tf.nest.map_structure(
                lambda x, shape: tf.TensorSpec(shape, x.dtype), cache, cache_shapes(cache)
            )
            signature = [tf.TensorSpec([None, 1], "int32"), specs]
            self._traced_step = tf.function(self._step, input_signature=signature, autograph=False)
        return self._traced_step(ids, cache)

    def _step(self, ids: tf.Tensor, cache: Any) -> tuple[tuple[tf.Tensor, tf.Tensor], Any]:
        logits, cache = self._model.decode(ids, cache=cache, training=False)
        states = tf.cast(tf.squeeze(self._states.pop(), 1), "float32")
        return (log_probabilities(tf.squeeze(logits, 1), self._model.config), states), cache

    def _new_cache(self, source: tf.Tensor) -> Any:
        """Encodes a few rows at a time: in a batch of real sentences, half of all positions are padding."""
        model, real = self._model, tf.not_equal(source, self._model.config.pad_id)
        lengths = tf.reduce_sum(tf.cast(real, "int32"), axis=1)
        rows, width = tf.unstack(tf.shape(source))

        def encode(chunk: tf.Tensor) -> tf.Tensor:
            longest = tf.reduce_max(tf.gather(lengths, chunk))
            memory = model.encode(tf.gather(source, chunk)[:, :longest], training=False)
            return tf.pad(memory, [[0, 0], [0, width - longest], [0, 0]])

        blank = tf.zeros([rows, width, model.config.d_model], model.compute_dtype)
        return model.decoder.new_cache(rows, in_chunks(encode, blank, lengths, _ENCODED_AT_ONCE), real)

    def _tune(self, layer: DecoderLayer, frozen: bool) -> None:
        own, cross, network = layer.self_attention, layer.cross_attention, layer.feed_forward
        for attention in (own, cross):
            if on_eigen():
                attend_by_rows(attention.dot_product)
            else:
                transpose_as_integers(attention)
        if frozen and (self._dtype == "bfloat16" or on_eigen()):
            # The memory's keys and values are left alone, since they are projected once, with many rows.
            projections: tuple = own.query_dense, own.key_dense, own.value_dense, own.output_dense
            projections += cross.query_dense, cross.output_dense, network.inner, network.outer
            for dense in (*projections, network.gate) if network.gated else projections:
                bias = np.array(dense.bias) if dense.use_bias else None
                use_product(dense, self._product(np.array(dense.kernel).T, bias))

    def _product(self, table: np.ndarray, bias: np.ndarray | None) -> Product:
        """x tableᵀ + bias, from copies of both."""
        if self._dtype == "bfloat16":
            return in_bfloat16(table.T, np.zeros(len(table), "float32") if bias is None else bias)
        rows, offset = self._keep(table), None if bias is None else self._keep(bias)
        return lambda x: with_table(x, rows) if offset is None else with_table(x, rows) + offset

    def _output_layer(self, model: Transformer, states: np.ndarray | None) -> Product:
        """`[N, D]` to logits. With the typical `states`, only a shortlist of them is exact."""
        table = model.output_table.value
        bias = model.output_bias.value if model.config.output_bias else None
        if states is None and self._dtype == "float32":
            return lambda x: with_table(x, tf.cast(table, "float32")) + (0.0 if bias is None else bias)

        matrix = table.numpy()
        offset = np.zeros(len(matrix), "float32") if bias is None else bias.numpy()
        if states is None:
            # This shifts all logits alike, so probabilities stay, and small numbers lose less to rounding.
            return self._product(matrix - matrix.mean(axis=0), offset)
        estimate = fit_estimate(matrix, offset, states)
        down, up = self._keep(estimate.down), self._product(estimate.up, estimate.bias)

        def project(x: tf.Tensor) -> tf.Tensor:
            estimates = up(x @ down)
            best = tf.math.top_k(estimates, _SHORTLIST).indices
            ids = tf.pad(best, [[0, 0], [0, 1]], constant_values=model.config.eos_id)
            exact = tf.linalg.matvec(_rows(table, ids), x) - tf.reduce_sum(x * estimate.shift, 1, True)
            return _corrected(estimates, ids, exact if bias is None else exact + _rows(bias, ids))

        return project

    def _keep(self, array: np.ndarray) -> tf.Variable:
        self.variables.append(tf.Variable(array, trainable=False))
        return self.variables[-1]


def log_probabilities(logits: tf.Tensor, config: TransformerConfig) -> tf.Tensor:
    """In float32, over the last axis."""
    logits = tf.cast(logits, "float32")
    if config.masks_pad:
        logits += np.where(np.arange(config.output_size) == config.pad_id, IMPOSSIBLE, 0).astype("float32")
    return tf.nn.log_softmax(logits)


def _corrected(estimates: tf.Tensor, ids: tf.Tensor, exact: tf.Tensor) -> tf.Tensor:
    """`estimates` `[N, V]` with `exact` at `ids`, both `[N, length]`."""
    rows = tf.broadcast_to(tf.range(tf.shape(ids)[0])[:, None], tf.shape(ids))
    return tf.tensor_scatter_nd_update(estimates, tf.stack([rows, ids], axis=-1), exact)


def _rows(variable: tf.Variable, ids: tf.Tensor) -> tf.Tensor:
    """The conversion comes first, since after `tf.gather` on a variable itself, every read copies it."""
    return tf.gather(tf.convert_to_tensor(variable), ids)
