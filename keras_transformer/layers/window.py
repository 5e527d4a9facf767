"""Restricted self-attention (section 4), at a cost that is linear in length.

The T queries are cut into C blocks of L neighbours, and each block is paired with the W keys that any of
them can reach. Every block then goes through `attend` as a row of its own: scores are `[B * C, H, L, W]`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from keras import ops

from keras_transformer.layers.common import Tensor, arange, combine_masks

_SMALLEST_BLOCK = 16  # below this, copying each block's keys costs more than the smaller products save


def within(window: int, queries: Tensor, keys: Tensor) -> Tensor:
    """Indices `[B, T]` and `[B, S]` to the mask `[B, T, S]` of the pairs at most `window` apart."""
    return ops.abs(queries[:, :, None] - keys[:, None, :]) <= window


class Blocks:
    """How to cut one call's tensors into blocks, and join the results. Sizes may be unknown in a graph."""

    def __init__(self, query: Tensor, value: Tensor, window: int, causal: bool) -> None:
        (self._batch, self._queries), self._keys = ops.shape(query)[:2], ops.shape(value)[1]
        self._count = abs(self._queries - 1) // max(window, _SMALLEST_BLOCK) + 1  # 1 for no queries too
        self._length = (self._queries + self._count - 1) // self._count
        self._width = _smaller(self._length + window * (1 if causal else 2), self._keys)
        firsts = arange(self._count)[:, None] * self._length
        # The last block repeats the last query to fill up. At either end the keys slide inwards.
        self._rows = ops.minimum(firsts + arange(self._length), self._queries - 1)  # [C, L]
        self._columns = ops.clip(firsts - window, 0, self._keys - self._width) + arange(self._width)  # [C, W]
        self._band = within(window, self._rows, self._columns)
        if causal:
            self._band = ops.logical_and(self._band, self._rows[:, :, None] >= self._columns[:, None, :])

    def queries(self, x: Tensor) -> Tensor:
        """`[B, H, T, d]` to `[B * C, H, L, d]`."""
        return self._as_rows(ops.take(x, self._rows, axis=2))

    def keys(self, x: Tensor) -> Tensor:
        """`[B, H, S, d]` to `[B * C, H, W, d]`."""
        return self._as_rows(ops.take(x, self._columns, axis=2))

    def positions(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """`[B or 1, T]` and `[B or 1, S]` to `[B * C, L]` and `[B * C, W]`."""
        queries, keys = self.queries(queries[:, None, :, None]), self.keys(keys[:, None, :, None])
        return queries[:, 0, :, 0], keys[:, 0, :, 0]

    def mask(self, masks: Iterable[Tensor | None]) -> Tensor:
        """The band, and each mask cut by itself: two padding masks would join into `[T, S]`."""
        cut = (self._pairs(mask) for mask in masks if mask is not None)
        return self._as_rows(combine_masks(self._band[None, None], *cut))

    def bias(self, bias: Tensor | Callable[[Tensor, Tensor], Tensor] | None) -> Tensor | None:
        """A function, from indices `[C, L]` and `[C, W]` to `[C, H, L, W]`, spares the whole `[T, S]`."""
        if callable(bias):
            return self._as_rows(ops.swapaxes(bias(self._rows, self._columns), 0, 1)[None])
        return None if bias is None else self._as_rows(self._pairs(bias))

    def join(self, x: Tensor) -> Tensor:
        """`[B * C, H, L, d]` to `[B, H, T, d]`."""
        _, heads, _, width = ops.shape(x)
        x = ops.swapaxes(ops.reshape(x, (self._batch, self._count, heads, self._length, width)), 1, 2)
        x = ops.reshape(x, (self._batch, heads, self._count * self._length, width))
        return x[:, :, : self._queries]

    def spread(self, weights: Tensor) -> Tensor:
        """`[B * C, H, L, W]` to `[B, H, T, S]`, only for a caller who asks to see the weights."""
        rows = arange(self._queries)
        offsets = arange(self._keys) - ops.take(self._columns[:, :1], rows // self._length, axis=0)
        inside = ops.logical_and(offsets >= 0, offsets < self._width)
        picked = _pick(self.join(weights), rows[:, None], ops.maximum(offsets, 0))
        return ops.where(inside, picked, ops.zeros((), picked.dtype))

    def _pairs(self, x: Tensor) -> Tensor:
        """What broadcasts to `[B, H, T, S]`, as what broadcasts to `[B, H, C, L, W]`."""
        x = ops.convert_to_tensor(x)[(None,) * (4 - len(x.shape))]
        rows = self._rows[:, :1] if x.shape[2] == 1 else self._rows
        return _pick(x, rows[:, :, None], self._columns[:, None, :])

    def _as_rows(self, x: Tensor) -> Tensor:
        """`[B or 1, H, C, ...]` to `[B * C, H, ...]`."""
        x = ops.swapaxes(x, 1, 2)
        rest = ops.shape(x)[2:]
        x = ops.broadcast_to(x, (self._batch, self._count, *rest))
        return ops.reshape(x, (self._batch * self._count, *rest))


def _pick(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`x[:, :, rows, columns]`. An index past the end means the last, so an axis of size 1 broadcasts."""
    batch, heads, height, width = ops.shape(x)
    index = ops.minimum(rows, height - 1) * width + ops.minimum(columns, width - 1)
    return ops.take(ops.reshape(x, (batch, heads, height * width)), index, axis=2)


def _smaller(a: Any, b: Any) -> Any:
    """A size that is known stays a Python integer, as JAX needs."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else ops.minimum(a, b)
