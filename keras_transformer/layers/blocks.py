"""What the encoder and the decoder share (section 3.1): the residual block, and stacks of layers.

`TransformerBlock` and `Stack` hold Keras's contract for encoder.py and decoder.py.
"""

from typing import Any, ClassVar

import keras
from keras import ops

from keras_transformer.checks import check_flag, check_size
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import LayerOptions, check_buckets, without_default_base
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.base import DenseOptions, LayerWithProjections
from keras_transformer.layers.common import Positions, Shape, Tensor, arange, take_options, takes_options_of
from keras_transformer.layers.dropout import Dropout
from keras_transformer.layers.feed_forward import FeedForward
from keras_transformer.layers.normalization import LayerNormalization
from keras_transformer.layers.positions import RelativeBias

AttentionClass = type[MultiHeadAttention]


class Residual(keras.layers.Layer):
    """LayerNorm(x + Dropout(Sublayer(x))), around every sub-layer (sections 3.1 and 5.4).

    Pre-norm departs from the paper, and computes x + Dropout(Sublayer(LayerNorm(x))).
    """

    def call(self, x: Tensor, sublayer_output: Tensor, training: bool | None = None) -> Tensor:
        x = x + self.dropout(sublayer_output, training=training)
        return self.norm(x) if self.placement == "post" else x

    def sublayer_input(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.placement == "pre" else x

    def __init__(self, norm: Any, placement: str, dropout: float, **kwargs: Any) -> None:
        """`norm` is a `LayerNormalization`, or None if its `placement` is "absent"."""
        super().__init__(**kwargs)
        self.norm = norm
        self.placement = placement
        self.dropout = Dropout(dropout, dtype=self.dtype_policy, name="dropout")
        self.supports_masking = True
        self.built = True


class TransformerBlock(LayerWithProjections):
    """The base of encoder and decoder layers and stacks. It holds the options, and builds the sub-layers."""

    @takes_options_of(LayerOptions, DenseOptions)
    def __init__(
        self, *, attention: AttentionClass | str | None = None, rotary: bool = False, **kwargs: Any
    ) -> None:
        """The defaults are the paper's base model. From `norm` on, any other value departs from the paper.

        Args:
            d_model: the input's width, which is checked if given.
            d_ff: the inner width of the feed-forward network.
            num_heads: h.
            d_k: the width of one head's queries and keys; d_model / num_heads if not given.
            d_v: the width of one head's values; likewise.
            dropout: rate on each sub-layer's output.
            norm: "post" normalises after each residual connection; "pre", each sub-layer's input and the
                stack's output; "absent", nothing.
            norm_epsilon: added to the variance.
            rms_norm: whether to normalise without the mean, as T5 does.
            activation: of the feed-forward network, by its name in Keras.
            use_bias: whether projections have biases.
            attention_dropout: rate on the attention weights.
            activation_dropout: rate on the feed-forward network's inner activations.
            window: restricts self-attention to keys at most this far away (section 4).
            attention: a subclass of `MultiHeadAttention` to use in its place.
            num_key_value_heads: if given, groups of heads share their keys and values.
            gated: whether the feed-forward network multiplies its activations by a second projection.
            rotary: whether self-attention rotates its queries and keys by their positions.
            rotary_base: the pair of dimensions i then turns by position / rotary_base^(2i / d_k).

        The initialisers, regularisers and constraints apply to every projection, as in Keras's `Dense`.
        """
        options = take_options(LayerOptions, kwargs)
        super().__init__(**kwargs)
        self._options = LayerOptions(**options)
        self.attention_class = attention_class(attention)
        check_flag("rotary", rotary)
        self.rotary = rotary

    def _attention(self, name: str, shape: Shape, memory_shape: Shape | None = None) -> MultiHeadAttention:
        """Attention over the memory, or without `memory_shape`, self-attention."""
        options, width, is_self_attention = self._options, shape[-1], memory_shape is None
        if len(shape) != 3 or width is None or options.d_model not in (None, width):
            wanted = options.d_model or "d_model"
            raise UserError(f"{self.name} takes floats of shape (batch, length, {wanted}), not {shape}.")
        d_k, d_v = options.head_widths(width)
        layer = self.attention_class(
            num_heads=options.num_heads,
            key_dim=d_k,
            value_dim=d_v,
            dropout=options.attention_dropout,
            use_bias=options.use_bias,
            window=options.window if is_self_attention else None,
            rotary=self.rotary and is_self_attention,
            **without_default_base({"rotary_base": options.rotary_base} if is_self_attention else {}),
            num_key_value_heads=options.num_key_value_heads,
            **vars(self._dense_options),
            dtype=self.dtype_policy,
            name=name,
        )
        layer.build(shape, memory_shape or shape)
        return layer

    def _feed_forward(self, shape: Shape) -> FeedForward:
        options = self._options
        layer = FeedForward(
            options.d_ff,
            options.activation,
            options.activation_dropout,
            options.use_bias,
            gated=options.gated,
            **vars(self._dense_options),
            dtype=self.dtype_policy,
            name="feed_forward",
        )
        layer.build(shape)
        return layer

    def _norm(self, name: str, shape: Shape) -> LayerNormalization:
        layer = LayerNormalization(
            self._options.norm_epsilon, self._options.rms_norm, dtype=self.dtype_policy, name=name
        )
        layer.build(shape)
        return layer

    def _residual(self, name: str, shape: Shape) -> Residual:
        placement, dropout = self._options.norm, self._options.dropout
        norm = None if placement == "absent" else self._norm(f"{name}_norm", shape)
        return Residual(norm, placement, dropout, dtype=self.dtype_policy, name=f"{name}_residual")

    def _scores_spec(self, inputs: Tensor, memory: Tensor | None) -> Any:
        """A placeholder for the weights with which `inputs` attend to `memory`, or else to themselves."""
        keys = inputs if memory is None else memory
        shape = (inputs.shape[0], self._options.num_heads, inputs.shape[1], keys.shape[1])
        return keras.KerasTensor(shape, self.compute_dtype)

    def compute_output_shape(self, inputs_shape: Shape, memory_shape: Shape | None = None) -> Shape:
        return inputs_shape

    def compute_output_spec(
        self,
        inputs: Tensor,
        memory: Tensor | None = None,
        return_attention_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        output = keras.KerasTensor(inputs.shape, self.compute_dtype)
        return (output, self._scores_spec(inputs, memory)) if return_attention_scores else output

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **self._options.layer_options(),
            "attention": attention_name(self.attention_class),
            "rotary": self.rotary,
        }


class Stack(TransformerBlock):
    """The base of the encoder and the decoder: N identical layers. Pre-norm adds a final normalisation."""

    _layer_class: ClassVar[type[TransformerBlock]]
    _causal: ClassVar[bool]

    @takes_options_of(TransformerBlock.__init__)
    def __init__(
        self,
        num_layers: int = 6,
        *,
        relative_buckets: int | None = None,
        max_distance: int = 128,
        **kwargs: Any,
    ) -> None:
        """A stack passes its other arguments to its layers. `help(EncoderLayer)` explains those.

        Args:
            num_layers: N.
            relative_buckets: if given, all layers' self-attention shares a learned bias by distance, as in
                T5, with this many values for each head.
            max_distance: from here on, all distances share one of those values.
        """
        super().__init__(**kwargs)
        check_size("num_layers", num_layers)
        self.num_layers, self.relative_buckets, self.max_distance = num_layers, relative_buckets, max_distance
        self.relative_bias = None
        if relative_buckets is not None:
            check_buckets(relative_buckets, max_distance)
            sizes = self._options.num_heads, relative_buckets, max_distance
            self.relative_bias = RelativeBias(
                *sizes, self._causal, dtype=self.dtype_policy, name="relative_bias"
            )

    def _build_layers(self, shape: Shape, *more_shapes: Shape | None) -> None:
        options = {**self._options.layer_options(), **vars(self._dense_options)}
        options.update(attention=self.attention_class, rotary=self.rotary)
        self.layers = [
            self._layer_class(**options, dtype=self.dtype_policy, name=f"layer_{index}")
            for index in range(self.num_layers)
        ]
        for layer in self.layers:
            layer.build(shape, *more_shapes)
        self.final_norm = self._norm("final_norm", shape) if self._options.norm == "pre" else None

    def _bias(self, inputs: Tensor, positions: Positions | None = None) -> Any:
        """Self-attention's bias by distance, between `positions` or else between the indices of `inputs`.

        Indices are right for packed rows too: within one sentence, they differ as positions do.
        """
        if self.relative_bias is None:
            return None
        if positions is not None:
            return self.relative_bias(*positions)
        if self._options.window is not None:
            return self.relative_bias.__call__  # the window calls this for only the pairs in reach
        indices = arange(ops.shape(inputs)[1])[None]
        return self.relative_bias(indices, indices)

    def _scores_spec(self, inputs: Tensor, memory: Tensor | None) -> Any:
        return [
            layer.compute_output_spec(inputs, memory, return_attention_scores=True)[1]
            for layer in self.layers
        ]

    def _normalize_output(self, x: Tensor) -> Tensor:
        return x if self.final_norm is None else self.final_norm(x)

    def get_config(self) -> dict[str, Any]:
        names = ("num_layers", "relative_buckets", "max_distance")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def attention_name(attention: AttentionClass) -> str:
    return str(keras.saving.get_registered_name(attention))


def attention_class(attention: AttentionClass | str | None) -> AttentionClass:
    """Resolve an `attention=` argument: a class, or the name that it was saved under."""
    if isinstance(attention, str):
        name, attention = attention, keras.saving.get_registered_object(attention)
        if attention is None:
            raise UserError(
                f"This model uses the attention class {name!r}, which is not registered. Decorate it with "
                "@keras.saving.register_keras_serializable() and import it before loading the model."
            )
    attention = attention or MultiHeadAttention
    if not (isinstance(attention, type) and issubclass(attention, MultiHeadAttention)):
        raise UserError(f"attention is {attention!r}; it must be a subclass of MultiHeadAttention.")
    return attention
