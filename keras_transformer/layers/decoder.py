"""The decoder (section 3.1): over a whole target at once, or a step at a time with a cache."""

from typing import Any, NamedTuple

from keras import ops

from keras_transformer.errors import UserError
from keras_transformer.layers.attention import Layout
from keras_transformer.layers.common import Shape, Tensor, arange, gather, register
from keras_transformer.layers.stacking import Configured, Stack

KeysAndValues = tuple[Tensor, Tensor]


_GROWTH = 8  # steps that the cache makes room for at a time


class Cache(NamedTuple):
    """What the decoder keeps between steps. It is passed in and returned: a layer holds no state.

    A sentence's K hypotheses write their keys and values side by side, K slots a step, and attend to their
    ancestors' through a mask. Reordering the beam thus copies that mask, and never the keys and values.
    """

    lineage: Tensor  # `[N, slots]`: which slots are each hypothesis's own past
    past: list[KeysAndValues]  # per layer: `[B, H, slots, d]`
    memory: list[KeysAndValues]  # per layer, of the encoder's output: `[B, H, S, d]`
    memory_mask: Tensor  # `[B, 1, 1, S]`


class _Step(NamedTuple):
    """What all layers share in one step."""

    layout: Layout
    slots: Tensor
    places: Tensor  # where the new keys and values go, `[B * H, 1]`, in the cache as rows of K slots
    to_past: dict[str, Any]  # the arguments of self-attention
    to_memory: dict[str, Any]  # and of cross-attention


@register
class DecoderLayer(Configured):
    """Causal self-attention, attention over `memory`, then a feed-forward network.

    Takes `attention` and the fields of `LayerOptions`. If first called without `memory`, it has no
    cross-attention, as in a language model.
    """

    def build(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.self_attention = self._self_attention(inputs_shape)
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
        training: bool | None = None,
    ) -> Tensor:
        """`mask` `[B, T]` and `memory_mask` `[B, S]` mark padding.

        `attention_mask` `[B, T, T]` narrows the causal mask, and `cross_attention_mask` is `[B, T, S]`.
        `positions` `[B, T]` and `memory_positions` `[B, S]` go to `attend`, as does self-attention's `bias`.
        """
        if self._has_memory != (memory is not None):
            built = "with" if self._has_memory else "without"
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
        self, inputs: Tensor, past: KeysAndValues, memory: KeysAndValues, step: _Step
    ) -> tuple[Tensor, KeysAndValues]:
        """`call` for the newest position alone, `[N, D]`."""
        x = self.self_attention_residual.branch(inputs)
        new = self.self_attention.key_dense(x), self.self_attention.value_dense(x)
        past = _write(past[0], new[0], step), _write(past[1], new[1], step)
        update = self.self_attention._step(x, *past, step.layout, **step.to_past)
        inputs = self.self_attention_residual(inputs, update, training=False)

        x = self.cross_attention_residual.branch(inputs)
        update = self.cross_attention._step(x, *memory, step.layout, **step.to_memory)
        return self._feed(self.cross_attention_residual(inputs, update, training=False), False), past

    def _feed(self, x: Tensor, training: bool | None) -> Tensor:
        update = self.feed_forward(self.feed_forward_residual.branch(x), training=training)
        return self.feed_forward_residual(x, update, training=training)


@register
class Decoder(Stack):
    """A stack of `num_layers` `DecoderLayer`s, with their options, called like one."""

    _layer_class = DecoderLayer
    _causal = True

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

    def _start(self, memory: Tensor, memory_mask: Tensor, beams: Tensor) -> Cache:
        """The cache before the first step, for that many hypotheses a sentence."""
        projected = [layer.cross_attention._keys_and_values(memory) for layer in self.layers]
        past = [(keys[:, :, :0], values[:, :, :0]) for keys, values in projected]
        lineage = ops.zeros((ops.shape(memory)[0] * beams, 0), "bool")
        return Cache(lineage, past, projected, memory_mask[:, None, None, :])

    def _step(self, x: Tensor, now: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """Position `now` of each hypothesis, `[N, D]`. A sentence's hypotheses are neighbours."""
        batch, heads = ops.shape(cache.memory_mask)[0], self._options.num_heads
        beams = ops.shape(x)[0] // batch
        lineage, past = ops.cond(
            now % _GROWTH == 0, lambda: _grown(cache, _GROWTH * beams), lambda: (cache.lineage, cache.past)
        )
        slots = ops.shape(lineage)[1]
        own = now * beams + arange(beams)
        mask = ops.reshape(lineage, (batch, 1, beams, slots)) | ops.equal(own[:, None], arange(slots))
        queries, keys = ops.zeros((1, beams), "int32") + now, arange(slots) // beams
        bias = None if self.relative_bias is None else self.relative_bias(queries[:, :1], keys[None])
        layout = Layout.of(batch, heads, beams)
        step = _Step(
            layout,
            slots,
            arange(batch * heads)[:, None] * (slots // beams) + now,
            {"mask": mask, "bias": bias, "positions": (queries, keys[None])},
            {
                "mask": cache.memory_mask,
                "positions": (queries, arange(ops.shape(cache.memory_mask)[-1])[None]),
            },
        )
        written = []
        for layer, earlier, memory in zip(self.layers, past, cache.memory, strict=True):
            x, longer = layer._step(x, earlier, memory, step)
            written.append(longer)
        return self._finish(x), cache._replace(lineage=ops.reshape(mask, (-1, slots)), past=written)


def _grown(cache: Cache, slots: Tensor) -> tuple[Tensor, list[KeysAndValues]]:
    def longer(x: Tensor, axis: int) -> Tensor:
        shape = [slots if index == axis else size for index, size in enumerate(ops.shape(x))]
        return ops.concatenate([x, ops.zeros(shape, x.dtype)], axis)

    return longer(cache.lineage, 1), [(longer(keys, 2), longer(values, 2)) for keys, values in cache.past]


def _write(past: Tensor, new: Tensor, step: _Step) -> Tensor:
    """In a graph this reuses the memory of `past`, which concatenating would copy at every step."""
    (batch, heads, beams), width = step.layout.shape, past.shape[-1]
    rows = ops.reshape(gather(ops.reshape(new, (-1, width)), step.layout.by_head), (-1, beams * width))
    written = ops.scatter_update(ops.reshape(past, (-1, beams * width)), step.places, rows)
    return ops.reshape(written, (batch, heads, step.slots, width))
