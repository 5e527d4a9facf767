"""Which keys each query attends to: all that the masks allow (section 3.2.3), or a window (section 4)."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_transformer.layers.common import Positions, Tensor, arange, combine_masks, on_device

Attend = Callable[..., tuple[Tensor, Tensor]]  # `MultiHeadAttention.attend`
Masks = list[Tensor | None]  # each `[T, S]`, `[B, T, S]` or `[B, H, T, S]`; any axis may have size 1

_SMALLEST_BLOCK = 16  # below this, copying each block's keys costs more than the smaller products save


def choose_pattern(
    query: Tensor, value: Tensor, masks: Masks, causal: bool, window: int | None, positions: Positions | None
) -> "Pattern":
    """The pattern for `query` `[B, T, D]` and `value` `[B, S, D]`. Positions count up from 0 if not given."""
    rows, columns = arange(ops.shape(query)[1])[None], arange(ops.shape(value)[1])[None]
    positions = positions or (rows, columns)
    if window is not None:
        return WindowPattern(query, value, masks, causal, window, positions)
    return FullPattern([*masks, _not_later(rows, columns) if causal else None], positions, positions)


class FullPattern:
    """Every query is scored against every key, and the masks hide some pairs.

    `positions` are those of the queries and of all keys. `input_positions` leave out the keys in a cache.
    """

    def __init__(self, masks: Masks, positions: Positions, input_positions: Positions) -> None:
        self.input_positions = input_positions
        self._mask, self._positions = combine_masks(*map(_over_heads, masks)), positions

    def apply(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, bias: Any, training: bool | None
    ) -> tuple[Tensor, Tensor]:
        """The heads' outputs `[B, H, T, d_v]`, and the weights as `attend` gave them."""
        return attend(query, key, value, self._mask, bias=bias, positions=self._positions, training=training)

    def all_weights(self, weights: Tensor) -> Tensor:
        """The weights from `apply` as `[B, H, T, S]`."""
        return weights


class WindowPattern:
    """A query is scored only against the keys near it, so that the cost is linear in length.

    The T queries are cut into C blocks of L neighbours, and each block is paired with the W keys that any of
    them can reach. Every block then goes through `attend` as a row of its own: scores are `[B * C, H, L, W]`.
    """

    def __init__(
        self, query: Tensor, value: Tensor, masks: Masks, causal: bool, window: int, positions: Positions
    ) -> None:
        self.input_positions = positions
        (self._batch, self._queries), self._keys = ops.shape(query)[:2], ops.shape(value)[1]
        self._count = abs(self._queries - 1) // max(window, _SMALLEST_BLOCK) + 1  # at least 1
        self._length = (self._queries + self._count - 1) // self._count
        self._width = _smaller(self._length + window * (1 if causal else 2), self._keys)
        firsts = arange(self._count)[:, None] * self._length
        # The last block repeats the last query to fill up. At either end the keys slide inwards.
        self._rows = ops.minimum(firsts + arange(self._length), self._queries - 1)  # [C, L]
        self._columns = ops.clip(firsts - window, 0, self._keys - self._width) + arange(self._width)  # [C, W]

        band = within(window, self._rows, self._columns)
        if causal:
            band = ops.logical_and(band, _not_later(self._rows, self._columns))
        # Each mask is cut by itself: two padding masks, once combined, would be as large as `[T, S]`.
        cut = (self._pairs(_over_heads(mask)) for mask in masks if mask is not None)
        self._mask = self._as_rows(combine_masks(band[None, None], *cut))
        self._positions = tuple(
            self._blocks(side[:, None, :, None], indices)[:, 0, :, 0]
            for side, indices in zip(positions, (self._rows, self._columns), strict=True)
        )

    def apply(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, bias: Any, training: bool | None
    ) -> tuple[Tensor, Tensor]:
        """The heads' outputs `[B, H, T, d_v]`, and the weights in blocks.

        `bias` may be a function from indices `[C, L]` and `[C, W]` to `[C, H, L, W]`.
        """
        if callable(bias):
            bias = self._as_rows(ops.swapaxes(bias(self._rows, self._columns), 0, 1)[None])
        elif bias is not None:
            bias = self._as_rows(self._pairs(bias))
        query = self._blocks(query, self._rows)
        key, value = self._blocks(key, self._columns), self._blocks(value, self._columns)
        heads, weights = attend(
            query, key, value, self._mask, bias=bias, positions=self._positions, training=training
        )
        return self._join(heads), weights

    def all_weights(self, weights: Tensor) -> Tensor:
        """The weights from `apply` as `[B, H, T, S]`, which is no longer linear in length."""
        rows = arange(self._queries)
        offsets = arange(self._keys) - ops.take(self._columns[:, :1], rows // self._length, axis=0)
        inside = ops.logical_and(offsets >= 0, offsets < self._width)
        picked = _pick(self._join(weights), rows[:, None], ops.maximum(offsets, 0))
        return ops.where(inside, picked, ops.zeros((), picked.dtype))

    def _blocks(self, x: Tensor, indices: Tensor) -> Tensor:
        """`[B, H, T, d]` to `[B * C, H, L, d]`, for the `indices` `[C, L]`."""
        return self._as_rows(ops.take(x, indices, axis=2))

    def _join(self, x: Tensor) -> Tensor:
        """`[B * C, H, L, d]` to `[B, H, T, d]`."""
        _, heads, _, width = ops.shape(x)
        x = ops.swapaxes(ops.reshape(x, (self._batch, self._count, heads, self._length, width)), 1, 2)
        x = ops.reshape(x, (self._batch, heads, self._count * self._length, width))
        return x[:, :, : self._queries]

    def _pairs(self, x: Tensor) -> Tensor:
        """Cut a mask or bias `[B, H, T, S]` to the pairs in reach, `[B, H, C, L, W]`. Any axis may be 1."""
        x = ops.convert_to_tensor(x)[(None,) * (4 - len(x.shape))]
        rows = self._rows[:, :1] if x.shape[2] == 1 else self._rows
        return _pick(x, rows[:, :, None], self._columns[:, None, :])

    def _as_rows(self, x: Tensor) -> Tensor:
        """`[B or 1, H, C, ...]` to `[B * C, H, ...]`."""
        x = ops.swapaxes(x, 1, 2)
        rest = ops.shape(x)[2:]
        x = ops.broadcast_to(x, (self._batch, self._count, *rest))
        return ops.reshape(x, (self._batch * self._count, *rest))


Pattern = FullPattern | WindowPattern


def within(window: int, queries: Tensor, keys: Tensor) -> Tensor:
    """Indices `[B, T]` and `[B, S]` to the mask `[B, T, S]` of the pairs at most `window` apart."""
    return ops.abs(on_device(queries)[:, :, None] - on_device(keys)[:, None, :]) <= window


def _not_later(queries: Tensor, keys: Tensor) -> Tensor:
    """Indices `[B, T]` and `[B, S]` to the causal mask `[B, T, S]`."""
    return on_device(queries)[:, :, None] >= on_device(keys)[:, None, :]


def _over_heads(mask: Tensor | None) -> Tensor | None:
    return ops.expand_dims(mask, 1) if mask is not None and len(mask.shape) == 3 else mask


def _pick(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`x[:, :, rows, columns]`. An index past the end means the last, so an axis of size 1 broadcasts."""
    batch, heads, height, width = ops.shape(x)
    index = on_device(ops.minimum(rows, height - 1) * width) + on_device(ops.minimum(columns, width - 1))
    return ops.take(ops.reshape(x, (batch, heads, height * width)), index, axis=2)


def _smaller(a: Any, b: Any) -> Any:
    """The minimum of two sizes. If both are known it is a Python integer, which JAX needs for a shape."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else ops.minimum(a, b)
