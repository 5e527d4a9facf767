"""The key/value cache, with which a step of the decoder computes only its new positions.

The layers hold no state: `Decoder.call` takes a cache, and returns the next one. Beam search keeps K
hypotheses for each sentence, and replaces some of them at every step. To make that cheap, a sentence's
hypotheses share one row of the cache. Each adds its keys and values to that row, and a mask tells which of
the row's entries are its own ancestors'. Replacing a hypothesis copies its part of the mask and nothing else.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from keras_transformer.errors import UserError
from keras_transformer.layers.common import (
    Positions,
    Tensor,
    arange,
    combine_masks,
    keras_mask,
    over_keys,
    over_queries,
    with_keras_mask,
)
from keras_transformer.layers.patterns import FullPattern, within


class KeyValues(NamedTuple):
    """One attention layer's projected keys `[B, H, S, d_k]` and values `[B, H, S, d_v]`."""

    keys: Tensor
    values: Tensor

    def append(self, new: "KeyValues") -> "KeyValues":
        return KeyValues(*(ops.concatenate(pair, axis=2) for pair in zip(self, new, strict=True)))


class AttentionCache:
    """One attention layer's part of the cache, during one step.

    Args:
        stored: the keys and values so far, or None if the memory is yet to be projected.
        grows: true in self-attention, where each step adds its own. The memory is projected only once.
        mask: `[B, T or 1, S]`, over all keys, the new ones included.
        positions: of this step's queries, and of all keys.
    """

    def __init__(self, stored: KeyValues | None, grows: bool, mask: Tensor, positions: Positions) -> None:
        self._stored, self._grows, self._mask, self._positions = stored, grows, mask, positions
        self._updated: KeyValues | None = None

    @property
    def is_complete(self) -> bool:
        """Whether it has all keys and values already, as it has once the memory is projected."""
        return self._stored is not None and not self._grows

    def reuse(self) -> KeyValues:
        """The keys and values of a cache that `is_complete`."""
        self._updated = self._stored
        return self.result()

    def append(self, keys: Tensor, values: Tensor) -> KeyValues:
        """Add the keys and values of the layer's input, and return all of them."""
        new = KeyValues(keys, values)
        self._updated = new if self._stored is None else self._stored.append(new)
        return self._updated

    def pattern(self, window: int | None) -> FullPattern:
        queries, keys = self._positions
        near = None if window is None else within(window, queries, keys)
        # In self-attention, both of the layer's inputs hold only this step's positions.
        return FullPattern([self._mask, near], self._positions, (queries, queries if self._grows else keys))

    def result(self) -> KeyValues:
        if self._updated is None:
            raise UserError(
                "Your attention's `call` takes `cache`, but does not pass it to super().call. "
                "Pass it on, or remove that argument."
            )
        return self._updated


class LayerCache(NamedTuple):
    """What one `DecoderLayer` hands to its attention layers."""

    self_attention: AttentionCache | None = None
    cross_attention: AttentionCache | None = None


class StepInputs(NamedTuple):
    """What the decoder's layers get in one step, and the function that turns their output into its result."""

    inputs: Tensor
    memory: Tensor | None
    positions: Positions | None  # of self-attention's queries and keys; None if they count up from 0
    layers: list[LayerCache] | None
    finish: Callable[[Tensor], tuple[Tensor, "Cache | PrefixCache"]]


class Memory(NamedTuple):
    """The encoder's output, as the cache holds it."""

    states: Tensor  # [B, S, D]
    mask: Tensor  # [B, S]
    projected: tuple[KeyValues, ...]  # by each layer's cross-attention


class Cache(NamedTuple):
    """The keys and values of the positions decoded so far. Get the first one from `Decoder.new_cache`.

    It is a tuple of tensors, and so can pass through `tf.function`, `tf.while_loop` and `jax.jit`. Each of
    its B rows has K hypotheses, and one entry for every position that any of them has decoded. Outside a
    beam search, K is 1.
    """

    length: Tensor  # how many positions each hypothesis has so far
    positions: Tensor  # [entries]: where each entry stands in its sentence
    ancestor_mask: Tensor  # [B, K, entries]: which entries are each hypothesis's own past
    past: tuple[KeyValues, ...]  # of each layer's self-attention
    memory: Memory | tuple[()]

    def begin_step(self, inputs: Tensor, mask: Tensor | None) -> StepInputs:
        """Lay out the new positions `[B * K, T, D]` as `[B, K * T, D]`: a row's hypotheses side by side."""
        batch, beam_size, _ = ops.shape(self.ancestor_mask)
        rows = inputs.shape[0]
        if all(isinstance(size, int) for size in (batch, beam_size, rows)) and rows != batch * beam_size:
            raise UserError(
                f"The cache is for a batch of {batch * beam_size}, but the inputs have {rows} rows."
            )
        count, width = ops.shape(inputs)[1], inputs.shape[-1]
        queries = arange(beam_size * count)
        hypothesis, positions = queries // count, self.length + queries % count

        # As in an uncached call, `mask` hides keys, and a mask that the inputs carry hides queries too.
        carried = keras_mask(inputs)
        real_queries, real_keys = (
            None if one is None else ops.reshape(one, (batch, beam_size * count))
            for one in (carried, carried if mask is None else mask)
        )
        # A query sees its hypothesis's past, and that hypothesis's new positions up to its own.
        sees_new = ops.equal(hypothesis[:, None], hypothesis) & (positions[:, None] >= positions)
        sees_new = ops.broadcast_to(sees_new, (batch, beam_size * count, beam_size * count))
        sees_past = ops.take(self.ancestor_mask, hypothesis, axis=1)
        sees = ops.concatenate([sees_past, combine_masks(sees_new, over_keys(real_keys))], axis=2)
        all_positions = ops.concatenate([self.positions, positions])

        to_past = (combine_masks(sees, over_queries(real_queries)), (positions[None], all_positions[None]))
        own = [AttentionCache(past, True, *to_past) for past in self.past]
        layers = [LayerCache(one) for one in own]
        if self.memory:
            to_memory = (
                combine_masks(over_keys(self.memory.mask), over_queries(real_queries)),
                (positions[None], arange(ops.shape(self.memory.mask)[1])[None]),
            )
            cross = [AttentionCache(projected, False, *to_memory) for projected in self.memory.projected]
            layers = list(map(LayerCache, own, cross))

        def finish(outputs: Tensor) -> tuple[Tensor, "Cache"]:
            by_hypothesis = ops.reshape(sees, (batch, beam_size, count, ops.shape(sees)[2]))
            return ops.reshape(outputs, ops.shape(inputs)), self._replace(
                length=self.length + count,
                positions=all_positions,
                ancestor_mask=by_hypothesis[:, :, -1],  # what each hypothesis's last query sees
                past=tuple(one.result() for one in own),
            )

        side_by_side = ops.reshape(inputs, (batch, beam_size * count, width))
        return StepInputs(
            side_by_side, self.memory.states if self.memory else None, to_past[1], layers, finish
        )

    def reorder(self, parents: Tensor) -> "Cache":
        """The cache of a new beam. `parents` `[B, K]` numbers the old hypotheses across all rows."""
        batch, beam_size, entries = ops.shape(self.ancestor_mask)
        by_hypothesis = ops.reshape(self.ancestor_mask, (batch * beam_size, entries))
        return self._replace(ancestor_mask=ops.take(by_hypothesis, parents, axis=0))

    def keep_rows(self, rows: Tensor) -> "Cache":
        """The cache of only those rows."""
        ancestor_mask, past, memory = keras.tree.map_structure(
            lambda x: ops.take(x, rows, axis=0), (self.ancestor_mask, self.past, self.memory)
        )
        return self._replace(ancestor_mask=ancestor_mask, past=past, memory=memory)


class PrefixCache(NamedTuple):
    """The cache for a user's attention whose `call` does not take one: the decoder's inputs so far.

    Each step runs the layers on all of them again. That is slow, but right whatever that `call` does.
    """

    inputs: Tensor  # [N, length, D]
    mask: Tensor  # [N, length]
    memory: Memory | tuple[()]

    @property
    def length(self) -> Tensor:
        return ops.shape(self.inputs)[1]

    def begin_step(self, inputs: Tensor, mask: Tensor | None) -> StepInputs:
        mask = keras_mask(inputs) if mask is None else mask
        mask = ops.ones(ops.shape(inputs)[:2], "bool") if mask is None else ops.cast(mask, "bool")
        longer = self._replace(
            inputs=ops.concatenate([self.inputs, inputs], axis=1),
            mask=ops.concatenate([self.mask, mask], axis=1),
        )
        memory = with_keras_mask(self.memory.states, self.memory.mask) if self.memory else None
        prefix = with_keras_mask(longer.inputs, longer.mask)
        return StepInputs(prefix, memory, None, None, lambda outputs: (outputs[:, self.length :], longer))
