"""The encoder (section 3.1, and the left half of figure 1)."""

from keras_transformer.layers.blocks import Stack, TransformerBlock
from keras_transformer.layers.common import Shape, Tensor, pair_of, register


@register
class EncoderLayer(TransformerBlock):
    """Self-attention, then a feed-forward network."""

    def build(self, inputs_shape: Shape) -> None:
        self.self_attention = self._attention("self_attention", inputs_shape)
        self.self_attention_residual = self._residual("self_attention", inputs_shape)
        self.feed_forward = self._feed_forward(inputs_shape)
        self.feed_forward_residual = self._residual("feed_forward", inputs_shape)

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        positions: Tensor | None = None,
        bias: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        """`mask` `[B, T]` is true at real positions, and `attention_mask` `[B, T, T]` at allowed pairs.

        `positions` `[B, T]` and `bias` go to `attend`.
        """
        x = inputs

        y = self.self_attention_residual.sublayer_input(x)
        y = self.self_attention(
            y,
            y,
            value_mask=mask,
            attention_mask=attention_mask,
            bias=bias,
            positions=pair_of(positions, positions),
            return_attention_scores=return_attention_scores,
            training=training,
        )
        y, scores = y if return_attention_scores else (y, None)
        x = self.self_attention_residual(x, y, training=training)

        y = self.feed_forward_residual.sublayer_input(x)
        y = self.feed_forward(y, training=training)
        x = self.feed_forward_residual(x, y, training=training)

        return (x, scores) if return_attention_scores else x


@register
class Encoder(Stack):
    """A stack of `num_layers` `EncoderLayer`s, called like one."""

    _layer_class = EncoderLayer
    _causal = False

    def build(self, inputs_shape: Shape) -> None:
        self._build_layers(inputs_shape)

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        positions: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        context = {"mask": mask, "attention_mask": attention_mask, "positions": positions}
        x, bias, scores = inputs, self._bias(inputs), []
        for layer in self.layers:
            x = layer(
                x, **context, bias=bias, return_attention_scores=return_attention_scores, training=training
            )
            if return_attention_scores:
                x, layer_scores = x
                scores.append(layer_scores)
        x = self._normalize_output(x)
        return (x, scores) if return_attention_scores else x
