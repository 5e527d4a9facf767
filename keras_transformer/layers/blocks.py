"""What the encoder and the decoder share (section 3.1): residual connections and stacking."""

from typing import Any, ClassVar

import keras
from keras import ops

from keras_transformer.checks import check_flag, check_size
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import OPTION_NAMES, LayerOptions, check_buckets
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.layers.common import Positions, Shape, Tensor, arange
from keras_transformer.layers.dense import DenseOptions, LayerWithProjections
from keras_transformer.layers.dropout import Dropout
from keras_transformer.layers.feed_forward import FeedForward
from keras_transformer.layers.normalization import LayerNormalization
from keras_transformer.layers.positions import RelativeBias

AttentionClass = type[MultiHeadAttention]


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


def _layer_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a constructor's `locals()` that are fields of `LayerOptions`."""
    return {name: arguments[name] for name in OPTION_NAMES}


class Residual(keras.layers.Layer):
    """LayerNorm(x + Dropout(Sublayer(x))), or with pre-norm x + Dropout(Sublayer(LayerNorm(x)))."""

    def __init__(self, norm: LayerNormalization | None, options: LayerOptions, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.norm = norm
        self.pre_norm = options.norm == "pre"
        self.dropout = Dropout(options.dropout, dtype=self.dtype_policy, name="dropout")
        self.supports_masking = True
        self.built = True

    def branch(self, x: Tensor) -> Tensor:
        """The sub-layer's input."""
        return self.norm(x) if self.norm is not None and self.pre_norm else x

    def call(self, x: Tensor, update: Tensor, training: bool | None = None) -> Tensor:
        x = x + self.dropout(update, training=training)
        return x if self.norm is None or self.pre_norm else self.norm(x)


class TransformerBlock(LayerWithProjections):
    """The base of encoder and decoder layers and stacks: `[B, T, D]` to `[B, T, D]`."""

    def __init__(
        self,
        *,
        d_model: int | None = None,
        d_ff: int = 2048,
        num_heads: int = 8,
        d_k: int | None = None,
        d_v: int | None = None,
        dropout: float = 0.1,
        norm: str = "post",
        norm_epsilon: float = 1e-6,
        rms_norm: bool = False,
        activation: str = "relu",
        use_bias: bool = True,
        attention_dropout: float = 0.0,
        activation_dropout: float = 0.0,
        window: int | None = None,
        attention: AttentionClass | str | None = None,
        num_key_value_heads: int | None = None,
        gated: bool = False,
        rotary: bool = False,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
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
            rotary: whether self-attention turns its queries and keys by their positions.

        The initialisers, regularisers and constraints apply to every projection, as in Keras's `Dense`.
        """
        super().__init__(**kwargs)
        self._options = LayerOptions(**_layer_options(locals()))
        self._dense_options = DenseOptions.among(locals())
        self.attention_class = attention_class(attention)
        check_flag("rotary", rotary)
        self.rotary = rotary
        self.supports_masking = True

    def _width(self, shape: Shape) -> int:
        width = shape[-1]
        if len(shape) != 3 or width is None or self._options.d_model not in (None, width):
            wanted = self._options.d_model or "d_model"
            raise UserError(f"{self.name} takes floats of shape (batch, length, {wanted}), not {shape}.")
        return width

    def _self_attention(self, shape: Shape) -> MultiHeadAttention:
        return self._attention(
            "self_attention", shape, shape, window=self._options.window, rotary=self.rotary
        )

    def _attention(self, name: str, shape: Shape, memory_shape: Shape, **more: Any) -> MultiHeadAttention:
        d_k, d_v = self._options.head_widths(self._width(shape))
        more["num_key_value_heads"] = self._options.num_key_value_heads
        layer = self.attention_class(
            num_heads=self._options.num_heads,
            key_dim=d_k,
            value_dim=d_v,
            dropout=self._options.attention_dropout,
            use_bias=self._options.use_bias,
            dtype=self.dtype_policy,
            name=name,
            # A subclass need not take these unless they are used.
            **{name: value for name, value in more.items() if value},
            **self._dense_options.given(),
        )
        layer.build(shape, memory_shape)
        return layer

    def _feed_forward(self, shape: Shape) -> FeedForward:
        options = self._options
        layer = FeedForward(
            options.d_ff,
            options.activation,
            options.activation_dropout,
            options.use_bias,
            gated=options.gated,
            **self._dense_options.given(),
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
        norm = None if self._options.norm == "absent" else self._norm(f"{name}_norm", shape)
        return Residual(norm, self._options, dtype=self.dtype_policy, name=f"{name}_residual")

    def _attend(self, attention: MultiHeadAttention, scores: bool, *inputs: Tensor, **more: Any) -> tuple:
        """The attention layer's output, and its weights or None. A user's `call` need not take the flag."""
        if scores:
            return attention(*inputs, **more, return_attention_scores=True)
        return attention(*inputs, **more), None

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
            **self._options.as_stored(),
            "attention": attention_name(self.attention_class),
            **({"rotary": True} if self.rotary else {}),
            **self._dense_options.get_config(),
        }


class Stack(TransformerBlock):
    """`num_layers` identical layers; after pre-norm layers, one more normalisation."""

    _layer_class: ClassVar[type[TransformerBlock]]
    _causal: ClassVar[bool]

    def __init__(
        self,
        num_layers: int = 6,
        *,
        d_model: int | None = None,
        d_ff: int = 2048,
        num_heads: int = 8,
        d_k: int | None = None,
        d_v: int | None = None,
        dropout: float = 0.1,
        norm: str = "post",
        norm_epsilon: float = 1e-6,
        rms_norm: bool = False,
        activation: str = "relu",
        use_bias: bool = True,
        attention_dropout: float = 0.0,
        activation_dropout: float = 0.0,
        window: int | None = None,
        attention: AttentionClass | str | None = None,
        num_key_value_heads: int | None = None,
        gated: bool = False,
        rotary: bool = False,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        relative_buckets: int | None = None,
        max_distance: int = 128,
        **kwargs: Any,
    ) -> None:
        """Takes the arguments of its layers, which `help(EncoderLayer)` explains, and these.

        Args:
            num_layers: N.
            relative_buckets: if given, all layers' self-attention shares a learned bias by distance, as in
                T5, with this many values for each head.
            max_distance: from here on, all distances share one of those values.
        """
        options = {**_layer_options(locals()), **DenseOptions.among(locals()).given()}
        super().__init__(**options, attention=attention, rotary=rotary, **kwargs)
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
        options = {**self._options.layer_options(), **self._dense_options.given()}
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

        Indices serve for packed rows too: within one sentence, they differ by as much as positions do.
        """
        if self.relative_bias is None:
            return None
        if positions is not None:
            return self.relative_bias(*positions)
        if self._options.window is not None:
            return self.relative_bias.__call__  # a function, so that only the pairs in reach are computed
        indices = arange(ops.shape(inputs)[1])[None]
        return self.relative_bias(indices, indices)

    def _scores_spec(self, inputs: Tensor, memory: Tensor | None) -> Any:
        return [
            layer.compute_output_spec(inputs, memory, return_attention_scores=True)[1]
            for layer in self.layers
        ]

    def _finish(self, x: Tensor) -> Tensor:
        return x if self.final_norm is None else self.final_norm(x)

    def get_config(self) -> dict[str, Any]:
        names = ("num_layers", "relative_buckets", "max_distance")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
