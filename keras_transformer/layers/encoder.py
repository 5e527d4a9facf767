"""The encoder (section 3.1, and the left half of figure 1)."""

from keras_transformer.layers.blocks import Stack, TransformerBlock
from keras_transformer.layers.common import Shape, Tensor, register


@register
class EncoderLayer(TransformerBlock):
    """Self-attention, then a feed-forward network."""

    def build(self, inputs_shape: Shape) -> None:
        self.self_attention = self._self_attention(inputs_shape)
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
        """`mask` `[B, T]` marks padding, `attention_mask` is `[B, T, T]`, the rest goes to `attend`."""
        x = self.self_attention_residual.branch(inputs)
        update, scores = self._attend(
            self.self_attention,
            return_attention_scores,
            x,
            x,
            value_mask=mask,
            attention_mask=attention_mask,
            bias=bias,
            positions=None if positions is None else (positions, positions),
            training=training,
        )
        x = self.self_attention_residual(inputs, update, training=training)
        update = self.feed_forward(self.feed_forward_residual.branch(x), training=training)
        x = self.feed_forward_residual(x, update, training=training)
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
                x, own_scores = x
                scores.append(own_scores)
        return (self._finish(x), scores) if return_attention_scores else self._finish(x)
