"""Scaled dot-product attention and multi-head attention (section 3.2).

Their constructors, weights and configs are in base.py.
"""

from typing import Any

import keras
from keras import ops

from keras_transformer.layers.base import DotProductBase, MultiHeadBase
from keras_transformer.layers.cache import AttentionCache
from keras_transformer.layers.common import (
    Positions,
    Tensor,
    check_attention_mask,
    combine_masks,
    over_keys,
    register,
    spell_out_call,
)

MASKED_SCORE = -1e9  # with the paper's -inf, a fully masked row would be NaN


@register
class ScaledDotProductAttention(DotProductBase):
    """Equation 1: Attention(Q, K, V) = softmax(Q Kᵀ / sqrt(d_k)) V, over any leading dimensions."""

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
        """`[..., T, d_k]`, `[..., S, d_k]` and `[..., S, d_v]` to `[..., T, d_v]`.

        `attention_mask` and `bias`, which is added to the scores, broadcast to `[..., T, S]`.
        """
        check_attention_mask(attention_mask, query, value)
        mask = combine_masks(attention_mask, over_keys(key_mask))
        d_k = query.shape[-1]

        query = query * d_k**-0.5 if self.scale else query
        scores = ops.matmul(query, ops.swapaxes(key, -1, -2))
        weights = ops.cast(_masked_softmax(scores, mask, bias), value.dtype)
        output = ops.matmul(self.dropout(weights, training=training), value)

        if bias is None and not (training and self.dropout.rate) and _can_fuse(query, key, value):
            output = _fused_attention(query, key, value, mask)  # XLA then drops whatever is unused above
        if mask is not None:
            output, weights = _zero_where_masked(output, weights, mask)
        return (output, weights) if return_attention_scores else output


@register
class MultiHeadAttention(MultiHeadBase):
    """Section 3.2.2: Concat(head_1, ..., head_h) W^O, where head_i = Attention(Q W_i^Q, K W_i^K, V W_i^V).

    It is called like `keras.layers.MultiHeadAttention`. To change what the heads do, override `attend`. To
    change anything else, override `call`.
    """

    _dot_product_class = ScaledDotProductAttention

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
        cache: AttentionCache | None = None,
    ) -> Tensor:
        """`[B, T, D]` attends to `[B, S, D']`. `attention_mask` is `[T, S]` or `[B, (H,) T, S]`.

        In decoding, the `Decoder` passes a `cache` with the keys and values of earlier steps.
        """
        key = value if key is None else key
        masks = query_mask, value_mask, key_mask, attention_mask
        pattern = self._pattern(query, value, masks, use_causal_mask, positions, cache)
        query_positions, key_positions = pattern.input_positions

        # Q W_i^Q, K W_i^K and V W_i^V, for all heads at once.
        queries = self._split_heads(self._project(self.query_dense, query), self.key_dim)
        queries = self._rotate_if_rotary(queries, query_positions)
        if cache is not None and cache.is_complete:  # the memory is projected only once
            keys, values = cache.reuse()
        else:
            keys = self._split_heads(self._project(self.key_dense, key), self.key_dim)
            keys = self._rotate_if_rotary(keys, key_positions)
            values = self._split_heads(self._project(self.value_dense, value), self.value_dim)
            if cache is not None:
                keys, values = cache.append(keys, values)
        keys, values = self._repeat_if_grouped(keys), self._repeat_if_grouped(values)

        # head_i = Attention(...), and then Concat(head_1, ..., head_h) W^O.
        heads, weights = pattern.apply(self.attend, queries, keys, values, bias, training)
        output = self._to_output_shape(self._project(self.output_dense, self._concatenate_heads(heads)))
        return (output, pattern.all_weights(weights)) if return_attention_scores else output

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
        """What every head does: equation 1.

        Args:
            query: `[B, H, T, d_k]`.
            key: `[B, H, S, d_k]`.
            value: `[B, H, S, d_v]`.
            mask: None, or booleans that broadcast to `[B, H, T, S]`.
            bias: None, or floats to add to the scores, that broadcast likewise.
            positions: where each query and key stands in its sentence. An override must use these, not
                indices: a row may hold several sentences in training, a beam's hypotheses in decoding, and
                with a `window`, one block of neighbouring queries.

        Returns:
            The heads' outputs `[B, H, T, d_v]` and the attention weights `[B, H, T, S]`.
        """
        return self.dot_product(
            query, key, value, attention_mask=mask, bias=bias, return_attention_scores=True, training=training
        )

    def _split_heads(self, x: Tensor, width: int) -> Tensor:
        """`[B, T, H * width]` to `[B, H, T, width]`."""
        return self._swap_heads_and_positions(
            ops.reshape(x, (*ops.shape(x)[:2], x.shape[-1] // width, width))
        )

    def _concatenate_heads(self, heads: Tensor) -> Tensor:
        """`[B, H, T, d_v]` to `[B, T, H * d_v]`."""
        batch, _, length, _ = ops.shape(heads)
        return ops.reshape(
            self._swap_heads_and_positions(heads), (batch, length, self.num_heads * self.value_dim)
        )

    def _swap_heads_and_positions(self, x: Tensor) -> Tensor:
        return ops.transpose(x, (0, 2, 1, 3))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "call" in vars(cls):
            spell_out_call(cls.call, MultiHeadAttention.call)


def _masked_softmax(scores: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """The softmax over the keys, in at least float32. Masked pairs get no weight (section 3.2.3)."""
    scores = ops.cast(scores, keras.backend.result_type(scores.dtype, "float32"))
    if bias is not None:
        scores = scores + ops.cast(bias, scores.dtype)
    if mask is not None:
        scores = ops.where(mask, scores, MASKED_SCORE)
    # Keras takes a softmax over one element for a mistake, and warns.
    return ops.ones_like(scores) if scores.shape[-1] == 1 else ops.softmax(scores)


def _zero_where_masked(output: Tensor, weights: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Give zeros to a query whose keys are all masked.

    This follows the product with the values, because zeroing the weights first would make training store them
    twice.
    """
    has_keys, zero = ops.any(mask, axis=-1, keepdims=True), ops.zeros((), output.dtype)
    return ops.where(has_keys, output, zero), ops.where(mask, weights, zero)


def _can_fuse(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether cuDNN takes these `[B, H, length, d]`. Keras falls back by itself on a GPU that is too old."""
    if not _on_jax_gpu() or len(query.shape) != 4 or key.shape != value.shape:
        return False
    is_half = keras.backend.standardize_dtype(query.dtype) in ("bfloat16", "float16")
    sizes_fit = all(isinstance(size, int) and size % 8 == 0 for size in (*query.shape[2:], key.shape[2]))
    return is_half and sizes_fit and query.shape[:2] == key.shape[:2]


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Equation 1 as one GPU kernel, which never stores the scores (Dao et al. 2022). Only JAX offers one.

    The `query` must already be scaled.
    """
    if mask is not None:
        mask = mask[(None,) * (4 - len(mask.shape))]
        mask = ops.broadcast_to(mask, (query.shape[0], mask.shape[1], query.shape[2], key.shape[2]))
    by_position = (ops.swapaxes(x, 1, 2) for x in (query, key, value))
    return ops.swapaxes(ops.dot_product_attention(*by_position, mask=mask, scale=1.0), 1, 2)


def _on_jax_gpu() -> bool:
    if keras.backend.backend() != "jax":
        return False
    import jax

    # cuDNN's kernel cannot be split between devices in every way that `keras.distribution` may ask.
    return jax.default_backend() == "gpu" and keras.distribution.distribution() is None
