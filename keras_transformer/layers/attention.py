"""Scaled dot-product attention and multi-head attention (section 3.2)."""

import math
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_transformer.checks import check_flag, check_size
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import key_value_heads, rotation
from keras_transformer.layers.cache import AttentionCache, KeyValues
from keras_transformer.layers.common import (
    Positions,
    Shape,
    Tensor,
    combine_masks,
    over_keys,
    over_queries,
    position_wise,
    register,
    spell_out_arguments,
)
from keras_transformer.layers.conversion import read_keras_attention, without_keras_arguments
from keras_transformer.layers.dense import DenseOptions, LayerWithProjections
from keras_transformer.layers.dropout import Dropout
from keras_transformer.layers.fused import can_fuse, fused_attention
from keras_transformer.layers.patterns import Pattern, choose_pattern, counted_positions
from keras_transformer.layers.rotary import rotate

_MASKED = -1e9  # not -inf: a row with nothing to attend to must stay finite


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

    def build(self, query_shape: Shape, key_shape: Shape, value_shape: Shape) -> None:
        """There are no weights."""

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
        scores = ops.matmul(query, ops.swapaxes(key, -1, -2))
        scores = ops.cast(scores, keras.backend.result_type(query.dtype, "float32"))  # for mixed precision
        if bias is not None:
            scores = scores + ops.cast(bias, scores.dtype)
        mask = combine_masks(attention_mask, None if key_mask is None else ops.expand_dims(key_mask, -2))
        weights = ops.cast(_masked_softmax(scores, mask), value.dtype)
        if bias is None and not (training and self.dropout.rate) and can_fuse(query, key, value):
            output = fused_attention(query, key, value, mask)  # XLA drops the weights if nobody reads them
        else:
            output = ops.matmul(self.dropout(weights, training=training), value)
        if mask is not None:
            # A query whose keys are all masked gets zeros. Zeroing the weights before the product would make
            # training store them twice.
            has_keys, zero = ops.any(mask, axis=-1, keepdims=True), ops.zeros((), output.dtype)
            output, weights = ops.where(has_keys, output, zero), ops.where(mask, weights, zero)
        return (output, weights) if return_attention_scores else output

    def compute_output_shape(self, query_shape: Shape, key_shape: Shape, value_shape: Shape) -> Shape:
        return (*query_shape[:-1], value_shape[-1])

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """By running `call` on placeholders, since `compute_output_shape` cannot see its flag."""
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dropout": self.dropout.rate, "scale": self.scale}


@register
class MultiHeadAttention(LayerWithProjections):
    """Section 3.2.2: Concat(head_1, ..., head_h) Wᴼ, called like `keras.layers.MultiHeadAttention`.

    To change what the heads do, override `attend`. To change anything else, override `call`.

    Args:
        num_heads: h.
        key_dim: d_k, the width of one head's queries and keys.
        value_dim: d_v, the width of one head's values; d_k if not given.
        dropout: rate on the attention weights. The paper has none.
        use_bias: whether the four projections have biases.
        scale: whether to divide the scores by sqrt(d_k).
        window: if given, a query attends only to keys at most this many places before or after it
            (section 4), and time and memory are linear in length.
        num_key_value_heads: if given, groups of heads share their keys and values (Ainslie et al. 2023).
        rotary: whether to turn queries and keys by their positions (Su et al. 2021).
        output_shape: of each position's output; as wide as the query if not given.

    The initialisers, regularisers and constraints apply to each of the four projections, as in Keras.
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
        *,
        num_key_value_heads: int | None = None,
        rotary: bool = False,
        output_shape: int | Sequence[int] | None = None,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        activity_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**without_keras_arguments(kwargs))
        self._dense_options = DenseOptions.among(locals())
        self._projection_regularizer = keras.regularizers.get(activity_regularizer)
        self.num_heads = num_heads
        self.key_dim = key_dim
        self.value_dim = key_dim if value_dim is None else value_dim
        self.use_bias = use_bias
        for name in ("num_heads", "key_dim", "value_dim"):
            check_size(name, getattr(self, name))
        if window is not None:
            check_size("window", window)
        self.window = window
        self.num_key_value_heads = key_value_heads(num_heads, num_key_value_heads)
        check_flag("rotary", rotary)
        if rotary:
            rotation(key_dim)  # checks the width
        self.rotary = rotary
        sizes = output_shape if isinstance(output_shape, Sequence | None) else [output_shape]
        self._output_sizes = tuple(sizes or ())
        for size in self._output_sizes:
            check_size("output_shape", size)
        self.dot_product = ScaledDotProductAttention(
            dropout, scale, dtype=self.dtype_policy, name="dot_product"
        )
        self.supports_masking = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "call" in vars(cls):
            spell_out_arguments(cls.call, MultiHeadAttention.call)

    @classmethod
    def from_keras(cls, layer: keras.Layer) -> Self:
        """Ours, with the settings and weights of a built `MultiHeadAttention` or `GroupQueryAttention`."""
        arguments, weights = read_keras_attention(layer)
        ours = cls(**{**arguments, "trainable": True})
        ours.build(*((None, None, len(weights[name][0])) for name in ("query", "value", "key")))
        for name, arrays in weights.items():
            getattr(ours, f"{name}_dense").set_weights(arrays)
        ours.trainable = layer.trainable
        return ours

    def build(self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None) -> None:
        def projection(name: str, inputs: int | None, outputs: Any) -> keras.layers.Dense:
            dense = self._dense_options.dense(
                outputs, use_bias=self.use_bias, dtype=self.dtype_policy, name=name
            )
            dense.build((None, inputs))
            return dense

        for shape in (query_shape, value_shape):
            if len(shape) > 3:
                raise UserError(f"{self.name} takes inputs of shape (batch, length, width), not {shape}.")
        heads, groups = self.num_heads, self.num_key_value_heads
        width = math.prod(self._output_sizes) if self._output_sizes else query_shape[-1]
        self.query_dense = projection("query", query_shape[-1], heads * self.key_dim)
        self.key_dense = projection("key", (key_shape or value_shape)[-1], groups * self.key_dim)
        self.value_dense = projection("value", value_shape[-1], groups * self.value_dim)
        self.output_dense = projection("output", heads * self.value_dim, width)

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

        In decoding, the `Decoder` passes a `cache`. It holds the keys and values of earlier steps, and the
        mask and positions that go with them.
        """

        def project() -> KeyValues:
            keys = self._split_heads(self.key_dense, value if key is None else key, self.key_dim)
            keys = rotate(keys, at[1]) if self.rotary else keys
            return KeyValues(keys, self._split_heads(self.value_dense, value, self.value_dim))

        queries = self._split_heads(self.query_dense, query, self.key_dim)
        if self.rotary:
            at = cache.input_positions if cache else positions or counted_positions(query, value)
            queries = rotate(queries, at[0])
        if cache is None:
            keys, values = project()
            masks = [over_queries(query_mask), over_keys(value_mask), over_keys(key_mask), attention_mask]
            pattern = choose_pattern(query, value, masks, use_causal_mask, self.window, positions)
        else:
            keys, values = cache.update(project)
            pattern = cache.pattern(self.window)
        if (group_size := self.num_heads // self.num_key_value_heads) > 1:
            keys, values = (ops.repeat(x, group_size, axis=1) for x in (keys, values))
        heads, weights = self._attend_in(pattern, queries, keys, values, bias, training)
        output = self._join_heads(self.output_dense, heads)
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

    def _attend_in(
        self, pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, bias: Any, training: bool | None
    ) -> tuple[Tensor, Tensor]:
        return pattern.apply(self.attend, query, key, value, bias, training)

    def _split_heads(self, projection: keras.Layer, x: Tensor, width: int) -> Tensor:
        """Project `[B, T, D]` to `[B, H, T, width]`."""
        shape = (*ops.shape(x)[:2], projection.units // width, width)
        return self._swap_heads_and_positions(ops.reshape(self._project(projection, x), shape))

    def _join_heads(self, projection: keras.Layer, heads: Tensor) -> Tensor:
        """Concatenate `[B, H, T, d_v]`, and project it to `[B, T, D]`."""
        batch, _, length, _ = ops.shape(heads)
        shape = (batch, length, self.num_heads * self.value_dim)
        output = self._project(projection, ops.reshape(self._swap_heads_and_positions(heads), shape))
        return ops.reshape(output, (batch, length, *self._output_sizes)) if self._output_sizes else output

    def _swap_heads_and_positions(self, x: Tensor) -> Tensor:
        return ops.transpose(x, (0, 2, 1, 3))

    def _project(self, projection: keras.Layer, x: Tensor) -> Tensor:
        y = position_wise(projection, x)
        if self._projection_regularizer is not None:  # here, since the projection does not know B
            self.add_loss(self._projection_regularizer(y) / ops.cast(ops.shape(y)[0], y.dtype))
        return y

    def compute_output_shape(
        self, query_shape: Shape, value_shape: Shape, key_shape: Shape | None = None
    ) -> Shape:
        return (*query_shape[:-1], *(self._output_sizes or query_shape[-1:]))

    def compute_output_spec(
        self, query: Tensor, value: Tensor, *args: Any, return_attention_scores: bool = False, **kwargs: Any
    ) -> Any:
        output = keras.KerasTensor(self.compute_output_shape(query.shape, value.shape), self.compute_dtype)
        scores = (query.shape[0], self.num_heads, query.shape[1], value.shape[1])
        return (output, keras.KerasTensor(scores, self.compute_dtype)) if return_attention_scores else output

    def get_config(self) -> dict[str, Any]:
        # A subclass need not take these unless they are used.
        optional = {
            "window": self.window,
            "num_key_value_heads": self.num_key_value_heads < self.num_heads and self.num_key_value_heads,
            "rotary": self.rotary,
            "output_shape": list(self._output_sizes),
            "activity_regularizer": keras.saving.serialize_keras_object(self._projection_regularizer),
        }
        return {
            **super().get_config(),
            "num_heads": self.num_heads,
            "key_dim": self.key_dim,
            "value_dim": self.value_dim,
            "dropout": self.dot_product.dropout.rate,
            "use_bias": self.use_bias,
            "scale": self.dot_product.scale,
            **{name: value for name, value in optional.items() if value},
            **self._dense_options.get_config(),
        }


def _masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        scores = ops.where(mask, scores, _MASKED)
    # Keras takes a softmax over one element for a mistake, and warns.
    return ops.ones_like(scores) if scores.shape[-1] == 1 else ops.softmax(scores)
