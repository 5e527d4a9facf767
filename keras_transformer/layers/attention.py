"""Scaled dot-product attention and multi-head attention (section 3.2)."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_transformer.checks import check_size
from keras_transformer.layers.common import (
    Shape,
    Tensor,
    arange,
    combine_masks,
    gather,
    over_keys,
    position_wise,
    register,
)
from keras_transformer.layers.dropout import Dropout
from keras_transformer.layers.linear import Linear, matmul
from keras_transformer.layers.window import Blocks, within

Positions = tuple[Tensor, Tensor]  # of the queries `[B or 1, T]` and of the keys `[B or 1, S]`

_MASKED = -1e9  # not -inf: a row with nothing to attend to must stay finite
_recorded: ContextVar[dict[int, Tensor] | None] = ContextVar("recorded", default=None)


class Layout(NamedTuple):
    """Row orders that turn `[B, K, H]` into `[B, H, K]` and back: in a step, cheaper than transposing."""

    shape: tuple[Tensor, int, Tensor]  # B, H, K
    by_head: Tensor
    by_hypothesis: Tensor

    @classmethod
    def of(cls, batch: Tensor, heads: int, beams: Tensor) -> "Layout":
        index = arange(batch * heads * beams)
        first, rest = index - index % (heads * beams), index % (heads * beams)
        by_head, by_hypothesis = (
            first + rest % a * b + rest // a for a, b in ((beams, heads), (heads, beams))
        )
        return cls((batch, heads, beams), by_head, by_hypothesis)


@contextmanager
def recording_weights() -> Iterator[dict[int, Tensor]]:
    """Collect the weights `[B, H, T, S]` of every `MultiHeadAttention` called inside, under its `id`."""
    weights: dict[int, Tensor] = {}
    token = _recorded.set(weights)
    try:
        yield weights
    finally:
        _recorded.reset(token)


@register
class ScaledDotProductAttention(keras.layers.Layer):
    """Equation 1: softmax(Q Kᵀ / sqrt(d_k)) V, over any leading dimensions.

    Args:
        dropout: rate on the attention weights. The paper has none.
        scale: whether to divide by sqrt(d_k).
    """

    def __init__(self, dropout: float = 0.0, scale: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = scale
        self.dropout = Dropout(dropout, dtype=self.dtype_policy, name="dropout")
        self.supports_masking = True
        self.built = True

    def call(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        bias: Tensor | None = None,
        key_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        """`[..., T, d_k]`, `[..., S, d_k]`, `[..., S, d_v]` to `[..., T, d_v]`.

        `attention_mask` and `bias`, which is added to the scores, broadcast to `[..., T, S]`.
        """
        if self.scale:
            query = query * query.shape[-1] ** -0.5
        scores = ops.cast(matmul(query, key, transposed=True), _softmax_dtype(query))
        if bias is not None:
            scores = scores + ops.cast(bias, scores.dtype)
        mask = combine_masks(attention_mask, None if key_mask is None else ops.expand_dims(key_mask, -2))
        if mask is None:
            weights = _softmax(scores)
        else:
            weights = ops.where(mask, _softmax(ops.where(mask, scores, _MASKED)), 0.0)
        weights = ops.cast(weights, value.dtype)
        output = matmul(self.dropout(weights, training=training), value)
        return (output, weights) if return_attention_scores else output

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dropout": self.dropout.rate, "scale": self.scale}


@register
class MultiHeadAttention(keras.layers.Layer):
    """Section 3.2.2, called like `keras.layers.MultiHeadAttention`. To change it, override `attend`.

    Args:
        num_heads: h.
        key_dim: d_k, the width of one head's queries and keys.
        value_dim: d_v, the width of one head's values; d_k if not given.
        dropout: rate on the attention weights. The paper has none.
        use_bias: whether the four projections have biases.
        scale: whether to divide the scores by sqrt(d_k).
        window: if given, a query attends only to keys at most this many places before or after it
            (section 4), and time and memory are linear in length.
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        scale: bool = True,
        window: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.key_dim = key_dim
        self.value_dim = key_dim if value_dim is None else value_dim
        self.use_bias = use_bias
        for name in ("num_heads", "key_dim", "value_dim"):
            check_size(name, getattr(self, name))
        if window is not None:
            check_size("window", window)
        self.window = window
        self.dot_product = ScaledDotProductAttention(
            dropout, scale, dtype=self.dtype_policy, name="dot_product"
        )
        self.supports_masking = True

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        def projection(name: str, inputs: int | None, outputs: int | None) -> Linear:
            dense = Linear(outputs, use_bias=self.use_bias, dtype=self.dtype_policy, name=name)
            dense.build((None, inputs))
            return dense

        keys, values = self.num_heads * self.key_dim, self.num_heads * self.value_dim
        self.query_dense = projection("query", query_shape[-1], keys)
        self.key_dense = projection("key", (key_shape or value_shape)[-1], keys)
        self.value_dense = projection("value", value_shape[-1], values)
        self.output_dense = projection("output", values, query_shape[-1])

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        positions: Positions | None = None,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        """What every head does. Training, cached decoding and the export all come through here.

        With a `window`, each row is a block of neighbouring queries with the keys in their reach.

        Args:
            query: `[B, H, T, d_k]`.
            key: `[B, H, S, d_k]`.
            value: `[B, H, S, d_v]`.
            mask: None, or booleans that broadcast to `[B, H, T, S]`.
            bias: None, or floats to add to the scores, that broadcast likewise.
            positions: where each query and key stands in its sentence. An override must use these, not
                indices: rows may hold several sentences in training, and one step's queries in decoding.

        Returns:
            The heads' outputs `[B, H, T, d_v]` and the attention weights `[B, H, T, S]`.
        """
        return self.dot_product(
            query, key, value, attention_mask=mask, bias=bias, return_attention_scores=True, training=training
        )

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        bias: Tensor | None = None,
        positions: Positions | None = None,
    ) -> Tensor:
        """`[B, T, D]` attends to `[B, S, D']`. `attention_mask` is `[T, S]` or `[B, (H,) T, S]`."""
        rows, columns = _indices(query), _indices(value)
        masks = [
            None if query_mask is None else ops.expand_dims(query_mask, -1),
            over_keys(value_mask),
            over_keys(key_mask),
            attention_mask,
        ]
        queries = self._split_heads(self.query_dense, query, self.key_dim)
        keys, values = self._keys_and_values(value, key)
        positions, recorded = positions or (rows, columns), _recorded.get()
        if self.window is None:
            masks.append(ops.expand_dims(rows, -1) >= over_keys(columns) if use_causal_mask else None)
            mask = combine_masks(*map(_over_heads, masks))
            heads, weights = self.attend(
                queries, keys, values, mask, bias=bias, positions=positions, training=training
            )
        else:
            blocks = Blocks(query, value, self.window, use_causal_mask)
            heads, weights = self.attend(
                blocks.queries(queries),
                blocks.keys(keys),
                blocks.keys(values),
                blocks.mask(map(_over_heads, masks)),
                bias=blocks.bias(bias),
                positions=blocks.positions(*positions),
                training=training,
            )
            heads = blocks.join(heads)
            weights = blocks.spread(weights) if return_attention_scores or recorded is not None else None
        joined = (*ops.shape(query)[:-1], self.num_heads * self.value_dim)
        output = position_wise(self.output_dense, ops.reshape(ops.transpose(heads, (0, 2, 1, 3)), joined))
        if recorded is not None:
            recorded[id(self)] = weights
        return (output, weights) if return_attention_scores else output

    def _keys_and_values(self, value: Tensor, key: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`[B, H, S, d_k]` and `[B, H, S, d_v]`."""
        keys = self._split_heads(self.key_dense, value if key is None else key, self.key_dim)
        return keys, self._split_heads(self.value_dense, value, self.value_dim)

    def _split_heads(self, projection: Linear, x: Tensor, width: int) -> Tensor:
        heads = ops.reshape(position_wise(projection, x), (*ops.shape(x)[:2], self.num_heads, width))
        return ops.transpose(heads, (0, 2, 1, 3))

    def _step(self, query: Tensor, keys: Tensor, values: Tensor, layout: Layout, **context: Any) -> Tensor:
        """`call` in decoding, for one position `[N, D]` of each hypothesis, and projected keys and values.

        A sentence's K hypotheses are its queries, so keys and values are never copied per hypothesis.
        """
        if self.window is not None:
            context["mask"] = combine_masks(
                context["mask"], within(self.window, *context["positions"])[:, None]
            )
        queries = ops.reshape(self.query_dense(query), (-1, self.key_dim))
        queries = ops.reshape(gather(queries, layout.by_head), (*layout.shape, self.key_dim))
        heads = ops.reshape(
            self.attend(queries, keys, values, **context, training=False)[0], (-1, self.value_dim)
        )
        joined = ops.reshape(gather(heads, layout.by_hypothesis), (-1, self.num_heads * self.value_dim))
        return self.output_dense(joined)

    def compute_output_spec(
        self, query: Tensor, value: Tensor, *args: Any, return_attention_scores: bool = False, **kwargs: Any
    ) -> Any:
        output = keras.KerasTensor(query.shape, self.compute_dtype)
        scores = (query.shape[0], self.num_heads, query.shape[1], value.shape[1])
        return (output, keras.KerasTensor(scores, self.compute_dtype)) if return_attention_scores else output

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_heads": self.num_heads,
            "key_dim": self.key_dim,
            "value_dim": self.value_dim,
            "dropout": self.dot_product.dropout.rate,
            "use_bias": self.use_bias,
            "scale": self.dot_product.scale,
            **({} if self.window is None else {"window": self.window}),
        }


def _softmax(scores: Tensor) -> Tensor:
    # Keras takes a softmax over one element for a mistake, and warns.
    return ops.ones_like(scores) if scores.shape[-1] == 1 else ops.softmax(scores)


def _softmax_dtype(x: Tensor) -> str:
    return keras.backend.result_type(x.dtype, "float32")


def _indices(sequence: Tensor) -> Tensor:
    return ops.expand_dims(arange(ops.shape(sequence)[1]), 0)


def _over_heads(mask: Tensor | None) -> Tensor | None:
    return ops.expand_dims(mask, 1) if mask is not None and len(mask.shape) == 3 else mask
