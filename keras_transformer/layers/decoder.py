"""The decoder (section 3.1, and the right half of figure 1)."""

import inspect
from typing import Any

from keras import ops

from keras_transformer.errors import UserError
from keras_transformer.layers.blocks import Stack, TransformerBlock
from keras_transformer.layers.cache import AttentionCache, Cache, KeyValues, LayerCache, Memory, PrefixCache
from keras_transformer.layers.common import Shape, Tensor, arange, keras_mask, over_keys, pair_of, register


@register
class DecoderLayer(TransformerBlock):
    """Causal self-attention, attention over `memory`, then a feed-forward network.

    If first called without `memory`, it has no cross-attention, as in a language model.
    """

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.self_attention = self._attention("self_attention", inputs_shape)
        self.self_attention_residual = self._residual("self_attention", inputs_shape)
        self._has_memory = memory_shape is not None
        if memory_shape is not None:
            self.cross_attention = self._attention("cross_attention", inputs_shape, memory_shape)
            self.cross_attention_residual = self._residual("cross_attention", inputs_shape)
        self.feed_forward = self._feed_forward(inputs_shape)
        self.feed_forward_residual = self._residual("feed_forward", inputs_shape)

    def call(
        self,
        inputs: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        positions: Tensor | None = None,
        memory_positions: Tensor | None = None,
        bias: Tensor | None = None,
        cache: LayerCache | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        """`mask` `[B, T]` and `memory_mask` `[B, S]` are true at real positions.

        `attention_mask` `[B, T, T]` narrows the causal mask, and `cross_attention_mask` is `[B, T, S]`.
        `positions` `[B, T]` and `memory_positions` `[B, S]` go to `attend`, as does self-attention's `bias`.
        `cache` is this layer's part of the `Decoder`'s.
        """
        _check_memory(self.name, self._has_memory, memory)
        x, scores = inputs, {}

        y = self.self_attention_residual.sublayer_input(x)
        y = self.self_attention(
            y,
            y,
            value_mask=mask,
            attention_mask=attention_mask,
            use_causal_mask=True,
            bias=bias,
            positions=pair_of(positions, positions),
            return_attention_scores=return_attention_scores,
            training=training,
            **({"cache": cache.self_attention} if cache else {}),  # an override need not name `cache`
        )
        y, scores["self_attention"] = y if return_attention_scores else (y, None)
        x = self.self_attention_residual(x, y, training=training)

        if memory is not None:
            y = self.cross_attention_residual.sublayer_input(x)
            y = self.cross_attention(
                y,
                memory,
                value_mask=memory_mask,
                attention_mask=cross_attention_mask,
                positions=pair_of(positions, memory_positions),
                return_attention_scores=return_attention_scores,
                training=training,
                **({"cache": cache.cross_attention} if cache else {}),
            )
            y, scores["cross_attention"] = y if return_attention_scores else (y, None)
            x = self.cross_attention_residual(x, y, training=training)

        y = self.feed_forward_residual.sublayer_input(x)
        y = self.feed_forward(y, training=training)
        x = self.feed_forward_residual(x, y, training=training)

        return (x, scores) if return_attention_scores else x

    def _scores_spec(self, inputs: Tensor, memory: Tensor | None) -> Any:
        own = {"self_attention": super()._scores_spec(inputs, None)}
        return own if memory is None else {**own, "cross_attention": super()._scores_spec(inputs, memory)}


@register
class Decoder(Stack):
    """A stack of `num_layers` `DecoderLayer`s, called like one, or a step at a time with a cache."""

    _layer_class = DecoderLayer
    _causal = True

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self._d_model, self._has_memory = inputs_shape[-1], memory_shape is not None
        self._build_layers(inputs_shape, memory_shape)

    def call(
        self,
        inputs: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cross_attention_mask: Tensor | None = None,
        positions: Tensor | None = None,
        memory_positions: Tensor | None = None,
        cache: Cache | PrefixCache | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        """With a `cache`, `inputs` are the next positions, and the result is `(outputs, longer cache)`."""
        context = {
            "memory_mask": memory_mask,
            "attention_mask": attention_mask,
            "cross_attention_mask": cross_attention_mask,
            "positions": positions,
            "memory_positions": memory_positions,
        }
        x, step, scores = inputs, None, []
        if cache is not None:
            _check_cached_call(cache, return_attention_scores, memory=memory, **context)
            step = cache.begin_step(inputs, mask)
            x, memory, mask = step.inputs, step.memory, None

        bias = self._bias(x, step.positions if step else None)
        context.update(mask=mask, bias=bias, return_attention_scores=return_attention_scores)
        for index, layer in enumerate(self.layers):
            layer_cache = step.layers[index] if step and step.layers else None
            x = layer(x, memory, **context, cache=layer_cache, training=training)
            if return_attention_scores:
                x, layer_scores = x
                scores.append(layer_scores)
        x = self._normalize_output(x)
        if return_attention_scores:
            return x, scores
        return step.finish(x) if step else x

    def new_cache(
        self, batch_size: Tensor, memory: Tensor | None = None, memory_mask: Tensor | None = None
    ) -> Cache | PrefixCache:
        """The cache before the first step. It holds `memory` `[B, S, D]` and its mask, if they are given."""
        if not self.built:
            self._build_for(memory)
        _check_memory(self.name, self._has_memory, memory)
        held = () if memory is None else _as_memory(batch_size, memory, memory_mask, self.compute_dtype)

        # As with Keras's own `mask` and `training`, a layer is given a cache only if its `call` names one.
        if "cache" not in inspect.signature(self.attention_class.call).parameters:
            nothing = ops.zeros((batch_size, 0, self._d_model), self.compute_dtype)
            return PrefixCache(nothing, ops.zeros((batch_size, 0), "bool"), held)

        past = tuple(self._empty_past(batch_size, layer) for layer in self.layers)
        if held:
            held = held._replace(projected=tuple(self._project_memory(held, layer) for layer in self.layers))
        return Cache(ops.zeros((), "int32"), arange(0), ops.zeros((batch_size, 1, 0), "bool"), past, held)

    def _build_for(self, memory: Tensor | None) -> None:
        d_model = self._options.d_model or (None if memory is None else memory.shape[-1])
        if d_model is None:
            raise UserError(f"{self.name} does not know its width yet. Give it d_model, or call it once.")
        self.build((None, None, d_model), None if memory is None else tuple(memory.shape))

    def _empty_past(self, batch_size: Tensor, layer: DecoderLayer) -> KeyValues:
        attention = layer.self_attention
        heads = attention.num_key_value_heads
        shapes = ((batch_size, heads, 0, width) for width in (attention.key_dim, attention.value_dim))
        return KeyValues(*(ops.zeros(shape, self.compute_dtype) for shape in shapes))

    def _project_memory(self, memory: Memory, layer: DecoderLayer) -> KeyValues:
        """The memory's keys and values. They come from `call`, with a blank query, so an override applies."""
        batch, length = ops.shape(memory.mask)
        cache = AttentionCache(None, False, over_keys(memory.mask), (arange(1)[None], arange(length)[None]))
        blank = ops.zeros((batch, 1, self._d_model), self.compute_dtype)
        layer.cross_attention(blank, memory.states, cache=cache, training=False)
        return cache.result()


def _as_memory(batch_size: Tensor, states: Tensor, mask: Tensor | None, dtype: str) -> Memory:
    rows = states.shape[0]
    if len(states.shape) != 3 or (isinstance(batch_size, int) and rows not in (None, batch_size)):
        raise UserError(f"memory has shape {tuple(states.shape)}; it must be ({batch_size}, length, width).")
    mask = keras_mask(states) if mask is None else mask
    mask = ops.ones(ops.shape(states)[:2], "bool") if mask is None else ops.cast(mask, "bool")
    return Memory(ops.cast(states, dtype), mask, ())


def _check_memory(name: str, expected: bool, memory: Tensor | None) -> None:
    if expected != (memory is not None):
        built = "with" if expected else "without"
        raise UserError(f"{name} was built {built} `memory`, and must always be called {built} it.")


def _check_cached_call(cache: object, return_attention_scores: bool, **others: Tensor | None) -> None:
    if return_attention_scores:
        raise UserError("return_attention_scores cannot go with `cache`. Call the decoder on all positions.")
    if not isinstance(cache, Cache | PrefixCache):
        raise UserError(f"cache is a {type(cache).__name__}. Get one from the decoder's new_cache().")
    if given := [name for name, value in others.items() if value is not None]:
        raise UserError(
            f"`{given[0]}` cannot go with `cache`, which holds the memory, the masks and the positions. "
            "Give the memory and its mask to new_cache()."
        )
