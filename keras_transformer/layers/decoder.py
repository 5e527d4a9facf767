"""The decoder (section 3.1): over a whole target at once, or a step at a time with a cache."""

from typing import NamedTuple

from keras import ops

from keras_transformer.errors import UserError
from keras_transformer.layers.common import Shape, Tensor, register
from keras_transformer.layers.stacking import Configured, Stack

KeysAndValues = tuple[Tensor, Tensor]


class Cache(NamedTuple):
    """What the decoder keeps between steps. It is passed in and returned: a layer holds no state."""

    past: list[KeysAndValues]  # per layer, of the steps so far: `[N, H, t, d]`
    memory: list[KeysAndValues]  # per layer, of the encoder's output: `[B, H, S, d]`
    memory_mask: Tensor  # `[B, 1, 1, S]`


@register
class DecoderLayer(Configured):
    """Causal self-attention, attention over `memory`, then a feed-forward network.

    Takes `attention` and the fields of `LayerOptions`. If first called without `memory`, it has no
    cross-attention, as in a language model.
    """

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.self_attention = self._attention("self_attention", inputs_shape, inputs_shape)
        self.self_attention_residual = self._residual("self_attention", inputs_shape)
        self.has_memory = memory_shape is not None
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
        training: bool | None = None,
    ) -> Tensor:
        """`mask` `[B, T]` and `memory_mask` `[B, S]` mark padding.

        `attention_mask` `[B, T, T]` narrows the causal mask, and `cross_attention_mask` is `[B, T, S]`.
        `positions` `[B, T]` and `memory_positions` `[B, S]` go to `attend`, as does self-attention's `bias`.
        """
        if self.has_memory != (memory is not None):
            built = "with" if self.has_memory else "without"
            raise UserError(f"{self.name} was built {built} `memory`, and must always be called {built} it.")
        x = self.self_attention_residual.branch(inputs)
        update = self.self_attention(
            x,
            x,
            value_mask=mask,
            attention_mask=attention_mask,
            use_causal_mask=True,
            bias=bias,
            positions=None if positions is None else (positions, positions),
            training=training,
        )
        x = self.self_attention_residual(inputs, update, training=training)
        if memory is not None:
            given = positions is not None and memory_positions is not None
            update = self.cross_attention(
                self.cross_attention_residual.branch(x),
                memory,
                value_mask=memory_mask,
                attention_mask=cross_attention_mask,
                positions=(positions, memory_positions) if given else None,
                training=training,
            )
            x = self.cross_attention_residual(x, update, training=training)
        return self._feed(x, training)

    def _step(
        self,
        inputs: Tensor,
        past: KeysAndValues,
        memory: KeysAndValues,
        memory_mask: Tensor,
        bias: Tensor | None,
    ) -> tuple[Tensor, KeysAndValues]:
        """`call` for the newest position alone, `[N, D]`. The cache is all past, and needs no mask."""
        now = ops.shape(past[0])[2]
        beams = ops.shape(inputs)[0] // ops.shape(memory_mask)[0]

        x = self.self_attention_residual.branch(inputs)
        key, value = self.self_attention._keys_and_values(x)
        past = ops.concatenate([past[0], key], axis=2), ops.concatenate([past[1], value], axis=2)
        positions = _at(now, 1), _up_to(now + 1)
        update, _ = self.self_attention._attend_to(
            x, *past, None, bias=bias, positions=positions, training=False
        )
        inputs = self.self_attention_residual(inputs, update, training=False)

        x = self.cross_attention_residual.branch(inputs)
        positions = _at(now, beams), _up_to(ops.shape(memory_mask)[-1])
        update, _ = self.cross_attention._attend_to(
            x, *memory, memory_mask, positions=positions, training=False
        )
        return self._feed(self.cross_attention_residual(inputs, update, training=False), False), past

    def _feed(self, x: Tensor, training: bool | None) -> Tensor:
        update = self.feed_forward(self.feed_forward_residual.branch(x), training=training)
        return self.feed_forward_residual(x, update, training=training)


@register
class Decoder(Stack):
    """A stack of `num_layers` `DecoderLayer`s, with their options, called like one."""

    layer_class = DecoderLayer
    causal = True

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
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
        training: bool | None = None,
    ) -> Tensor:
        x, bias = inputs, self._bias(ops.shape(inputs)[1])
        for layer in self.layers:
            x = layer(
                x,
                memory,
                mask=mask,
                memory_mask=memory_mask,
                attention_mask=attention_mask,
                cross_attention_mask=cross_attention_mask,
                positions=positions,
                memory_positions=memory_positions,
                bias=bias,
                training=training,
            )
        return self._finish(x)

    def _start(self, memory: Tensor, memory_mask: Tensor) -> Cache:
        """The cache before the first step, for one hypothesis a sentence."""
        projected = [layer.cross_attention._keys_and_values(memory) for layer in self.layers]
        past = [(keys[:, :, :0], values[:, :, :0]) for keys, values in projected]
        return Cache(past, projected, memory_mask[:, None, None, :])

    def _step(self, x: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """One more position `[N, D]`. A sentence's hypotheses are neighbours, and all have equally many."""
        now = ops.shape(cache.past[0][0])[2]
        longer, bias = [], self._bias(now + 1, first_query=now)
        for layer, past, memory in zip(self.layers, cache.past, cache.memory, strict=True):
            x, past = layer._step(x, past, memory, cache.memory_mask, bias)
            longer.append(past)
        return self._finish(x), cache._replace(past=longer)


def _at(position: Tensor, count: Tensor) -> Tensor:
    return ops.zeros((1, count), "int32") + position


def _up_to(length: Tensor) -> Tensor:
    return ops.expand_dims(ops.arange(length, dtype="int32"), 0)
