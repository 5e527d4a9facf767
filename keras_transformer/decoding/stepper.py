"""The model's step, with its weights laid out for products with few rows."""

import functools

import numpy as np
import tensorflow as tf

from keras_transformer.decoding.candidates import BLOCK
from keras_transformer.layers.decoder import Cache
from keras_transformer.layers.linear import Linear, Product, substituting
from keras_transformer.models.transformer import Transformer

_SPARE = -1e4  # the logit of the columns that round the vocabulary up to whole blocks


class Stepper:
    """`step(tokens, now, cache)` gives float32 logits `[N, size]` and the new cache.

    With `frozen`, "float32" or "bfloat16", it works on copies of the weights in that type, and multiplies
    queries, keys and values at once. Without, `refresh` makes it follow the model.
    """

    def __init__(self, model: Transformer, frozen: str | None = None) -> None:
        self._model, self._dtype, config = model, frozen or "float32", model.config
        self.size = -(-config.output_size // BLOCK) * BLOCK
        self.variables: list[tf.Variable] = []
        self._probe = np.random.default_rng(0).normal(size=(config.d_model, 1)).astype("float32")
        self._fingerprint = self._take_fingerprint()
        self._project = self._product(
            *self._output_layer(), config.output_bias or self.size > config.output_size
        )
        self._substitutes: dict[int, Product] = {}
        for layer in model.decoder.layers if frozen else ():
            own, cross, network = layer.self_attention, layer.cross_attention, layer.feed_forward
            self._substitute(own.query_dense, own.key_dense, own.value_dense)
            others = own.output_dense, cross.query_dense, cross.output_dense, network.inner, network.outer
            for linear in others if frozen == "bfloat16" else ():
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
        return self._project(x), cache

    def refresh(self) -> None:
        """Copy the output layer again if it has changed, which is far cheaper to check than to do."""
        if not np.array_equal(fingerprint := self._take_fingerprint(), self._fingerprint):
            for variable, array in zip(self.variables, self._output_layer(), strict=True):
                variable.assign(array)
            self._fingerprint = fingerprint

    def _take_fingerprint(self) -> np.ndarray:
        rows = tf.matmul(self._model._decoder_embedding.table.value, self._probe).numpy()
        return np.stack([rows[:, 0], self._output_bias()])

    def _output_bias(self) -> np.ndarray:
        config = self._model.config
        return np.array(
            self._model.output_bias if config.output_bias else [0.0] * config.output_size, "float32"
        )

    def _output_layer(self) -> tuple[np.ndarray, np.ndarray]:
        """A transposed copy of the embedding: using the table as it lies is up to ten times slower."""
        table, spare = (
            np.array(self._model._decoder_embedding.table),
            self.size - self._model.config.output_size,
        )
        # This shifts all logits alike, so probabilities stay, and small numbers lose less to rounding.
        centred = table - table.mean(axis=0)
        return np.pad(centred.T, ((0, 0), (0, spare))), np.pad(
            self._output_bias(), (0, spare), constant_values=_SPARE
        )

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
        if self._dtype == "float32":
            matrix, offset = (tf.Variable(array, trainable=False) for array in (kernel, bias))
            self.variables += [matrix, offset]
            return lambda x: (
                tf.cast(x, "float32") @ matrix + offset if biased else tf.cast(x, "float32") @ matrix
            )
        # oneDNN packs a matrix once, and not at every step, only if it is a constant and has a bias, and
        # TensorFlow drops a bias of zeros. In float32, constants gain too little for their slow loading.
        constants = [array.astype(tf.bfloat16.as_numpy_dtype) for array in (kernel, bias + 1e-30)]
        return lambda x: tf.cast(
            tf.nn.bias_add(tf.cast(x, "bfloat16") @ constants[0], constants[1]), "float32"
        )
