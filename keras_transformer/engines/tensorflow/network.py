"""The model as the graph runs it, on its weights as they are: a step at a time, or over a whole target."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_transformer.decoding.beam_search import Step
from keras_transformer.engines.architecture import Writer
from keras_transformer.engines.tensorflow.builder import (
    Memory,
    TensorBuilder,
    Tensors,
    Tokens,
    for_export,
    with_table,
)
from keras_transformer.engines.tensorflow.parts import indices, traced
from keras_transformer.engines.tensorflow.recording import engine_copy, record_weights
from keras_transformer.errors import Adapted
from keras_transformer.inference.options import IMPOSSIBLE
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.cache import Cache
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.stored import weight_shapes
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import named_weights
from keras_transformer.optimization.keras_compat import wrap_method


class Output(NamedTuple):
    """The decoder's, in float32. A step's has no T."""

    log_probs: tf.Tensor  # [B, T, V]
    states: tf.Tensor  # [B, T, D]
    attention: Callable[[], tf.Tensor] | None = None  # The weights on the source, `[B, layers, H, T, S]`.


class KerasNetwork:
    """Any model, through its layers' own `call`."""

    def __init__(self, model: Transformer) -> None:
        self._model, self._config = model, model.config
        self.variables = {str(index): weight.value for index, weight in enumerate(model.weights)}

    def start(self, source: tf.Tensor) -> tuple[Step, Any]:
        """A step function that gives an `Output`, and its first cache."""
        model, recorded = self._copy()

        def step(ids: tf.Tensor, cache: Any) -> tuple[Output, Any]:
            found, cache = model.decode(ids, cache=cache, training=False)
            return _output(self._config, tf.squeeze(found, 1), tf.squeeze(recorded.pop(), 1)), cache

        return step, model.decoder.new_cache(tf.shape(source)[0], model.encode(source, training=False))

    def read(self, source: tf.Tensor, target: tf.Tensor) -> Output:
        model, states = self._copy()
        recorded = [record_weights(layer.cross_attention) for layer in model.decoder.layers]
        found = _output(self._config, model((source, target), training=False), states[-1])
        if all(recorded):
            return found._replace(attention=lambda: tf.stack([own[-1] for own in recorded], axis=1))
        name = model.attention_class.__name__
        message = f"{name} gives no attention weights, so every word is aligned to the source's first."
        warnings.warn(message, Adapted, stacklevel=1)
        return found

    def _copy(self) -> tuple[Transformer, list[tf.Tensor]]:
        """The model, and a list to which it adds each output of its decoder."""
        model, states = engine_copy(self._model), []

        def logits(original: Callable, x: tf.Tensor) -> tf.Tensor:
            states.append(x)
            if type(model).logits is not Transformer.logits:
                return original(x)
            rows = tf.cast(tf.reshape(x, [-1, x.shape[2]]), "float32")
            table = tf.cast(model.output_table.value, "float32")
            found = tf.reshape(with_table(rows, table), [*tf.unstack(tf.shape(x))[:2], table.shape[0]])
            return found + model.output_bias.value if self._config.output_bias else found

        wrap_method(model, "logits", logits)
        return model, states


class StockNetwork:
    """The same for a model that `is_stock`, in far fewer ops. If `frozen`, it may keep copies of weights."""

    def __init__(self, model: Transformer, frozen: bool = False) -> None:
        variables = {name: one.value for name, one in named_weights(model).items()}
        self._config, self.variables = model.config, for_export(variables) if frozen else variables
        self._encode = traced(self._encoder)

    def start(self, source: tf.Tensor) -> tuple[Step, Any]:
        weights, memory = Tensors(self._config, self.variables), self._encode(source)

        def step(ids: tf.Tensor, cache: Any) -> tuple[Output, Any]:
            batch, beam_size, _ = tf.unstack(tf.shape(cache.ancestor_mask))
            own = tf.one_hot(tf.broadcast_to(tf.range(beam_size), [batch, beam_size]), beam_size, True, False)
            ancestors, newest = tf.concat([cache.ancestor_mask, own], axis=2), tf.reshape(cache.length, [1])
            positions = tf.concat([cache.positions, tf.fill([beam_size], cache.length)], axis=0)
            mask = tf.reshape(tf.where(ancestors, 0.0, IMPOSSIBLE), [batch, beam_size, 1, 1, -1])
            tokens = Tokens(batch, tf.reshape(ids, [-1]), newest, newest, positions, mask)
            builder = TensorBuilder(self._config, tokens, memory=cache.memory, past=cache.past)
            Writer(builder, self._config, weights).decoder()
            longer = cache._make([cache.length + 1, positions, ancestors, tuple(builder.kept), cache.memory])
            return _output(self._config, builder.logits, builder.states), longer

        past: Any = (tuple(x[:, :, :, :0] for x in memory.projected[0]),) * len(memory.projected)
        return step, Cache(tf.constant(0), tf.range(0), tf.cast(source[:, None, :0], "bool"), past, memory)

    def read(self, source: tf.Tensor, target: tf.Tensor) -> Output:
        config, (batch, length) = self._config, tf.unstack(tf.shape(target))
        ids, positions = tf.reshape(target, [-1]), tf.range(length)
        mask = tf.where(positions[:, None, None, None] >= positions, 0.0, IMPOSSIBLE)
        tokens = Tokens(batch, ids, tf.tile(positions, [batch]), positions, positions, mask)
        builder = TensorBuilder(config, tokens, self._encode(source))
        Writer(builder, config, Tensors(config, self.variables)).decoder()

        def attention() -> tf.Tensor:
            shape = [len(builder.cross_weights), batch, length, config.num_heads, -1]
            return tf.transpose(tf.reshape(tf.stack(builder.cross_weights), shape), [1, 0, 3, 2, 4])

        found = (tf.reshape(x, [batch, length, x.shape[1]]) for x in (builder.logits, builder.states))
        return _output(config, *found)._replace(attention=attention)

    def _encoder(self, source: tf.Tensor) -> Memory:
        """Only attention sees the padding, which is half of a batch of real sentences."""
        batch, length = tf.unstack(tf.shape(source))
        ids, positions = tf.reshape(source, [-1]), tf.range(length)
        real = tf.not_equal(ids, self._config.pad_id)
        places, mask = indices(real), tf.reshape(tf.where(real, 0.0, IMPOSSIBLE), [batch, 1, 1, 1, length])
        packing = tf.maximum(tf.cumsum(tf.cast(real, "int32")) - 1, 0), places
        tokens = Tokens(batch, tf.gather(ids, places), places % length, positions, positions, mask, packing)
        builder = TensorBuilder(self._config, tokens)
        Writer(builder, self._config, Tensors(self._config, self.variables)).encoder()
        return Memory(mask, tuple(builder.kept))


Network = KerasNetwork | StockNetwork


def is_stock(model: Transformer) -> bool:
    """Whether engines/architecture.py describes it: no code of a user's, no adapters, no rounding."""
    methods = ("call", "encode", "decode", "logits")
    return (
        model.attention_class is MultiHeadAttention
        and all(getattr(type(model), name) is getattr(Transformer, name) for name in methods)
        and model.compute_dtype == "float32"
        and len(model.weights) == len(list(weight_shapes(model.config)))
    )


def _output(config: TransformerConfig, logits: tf.Tensor, states: tf.Tensor) -> Output:
    logits = tf.cast(logits, "float32")
    if config.masks_pad:
        logits += tf.one_hot(config.pad_id, config.output_size, IMPOSSIBLE)
    return Output(tf.nn.log_softmax(logits), tf.cast(states, "float32"))
