"""The Transformer as inference runs it, written once over a `Builder`: the encoder, and a decoder step.

It follows layers/ and models/transformer.py. A builder knows only operations, and keeps any cache itself.
"""

from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from keras_transformer.engines.weights import Array, Matrix, Weights
from keras_transformer.hyperparameters import inner_width, rotation, sinusoid_table, sinusoids_of
from keras_transformer.inference.options import MAX_OUTPUT_PIECES
from keras_transformer.models.config import TransformerConfig

Value = TypeVar("Value")  # It stands for a row of numbers for each token.

_POSITIONS = MAX_OUTPUT_PIECES + 2  # A translation follows the start mark and any language's mark.


class Heads(NamedTuple):
    """The sizes of an attention layer."""

    heads: int
    groups: int  # G counts the heads of keys and values.
    d_k: int
    d_v: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """Those of a token's queries, keys and values."""
        return self.heads * self.d_k, self.groups * self.d_k, self.groups * self.d_v


class Positions(NamedTuple):
    """How a stack tells its tokens' order."""

    encodings: Array | None = None  # They are added to the embeddings, `[positions, D]`.
    rotation: tuple[Array, Array] | None = None  # Cosines and signed sines, `[positions, 1, d_k]`.
    biases: Array | None = None  # They are added to self-attention's scores, as `Weights.biases` describes.
    # For a builder that computes sinusoids or a rotation itself, this is what `sinusoids_of` gives.
    waves: tuple[np.ndarray, np.ndarray, int] | None = None


class Builder(Protocol[Value]):
    """Collects the operations of the encoder or the decoder. A `layer` is always one of the decoder's."""

    def embed(self, table: Matrix, factor: float, positions: Positions) -> Value:
        """The first operation. The `positions` hold for all that follow."""

    def normalize(self, x: Value, gamma: Array, beta: Array | None, epsilon: float) -> Value:
        """LayerNorm, or RMSNorm if there is no beta."""

    def product(self, x: Value, matrix: Matrix) -> Value: ...

    def activate(self, name: str, x: Value, width: int) -> Value:
        """Keras's activation of that name."""

    def add(self, x: Value, update: Value) -> Value:
        """The `update` is the result of the last operation, a product, and has no other use."""

    def multiply(self, x: Value, other: Value) -> Value: ...

    def self_attention(self, joined: Value, heads: Heads, layer: int | None) -> Value:
        """From queries, keys and values side by side. In a `layer`, it looks only back, through the cache."""

    def remember(self, joined: Value, heads: Heads, layer: int) -> None:
        """Keep the source's keys and values for that layer's `cross_attention`."""

    def cross_attention(self, queries: Value, heads: Heads, layer: int) -> Value: ...

    def predict(self, states: Value, matrix: Matrix) -> None:
        """The last operation. It gives the log-probabilities of the next token."""


def describe(
    encoder: Builder[Value], decoder: Builder[Value], config: TransformerConfig, weights: Weights
) -> None:
    Writer(encoder, config, weights).encoder()
    Writer(decoder, config, weights).decoder()


def heads_of(config: TransformerConfig) -> Heads:
    groups = config.num_key_value_heads or config.num_heads
    return Heads(config.num_heads, groups, *config.head_widths(config.d_model))


class Writer(Generic[Value]):
    """Gives a builder a stack's operations. Each `name` is a layer's path among the model's weights."""

    def __init__(self, builder: Builder[Value], config: TransformerConfig, weights: Weights) -> None:
        self._builder, self._config, self._weights = builder, config, weights
        self._d_model, self._heads = config.d_model, heads_of(config)
        self._decoder_layers = range(config.num_decoder_layers or config.num_layers)

    def encoder(self) -> None:
        """Source ids to the memory's keys and values, for each layer of the decoder."""
        x = self._embed("encoder", "embedding.table", self._config.vocab_size, "source")
        for index in range(self._config.num_layers):
            x = self._self_attention(f"encoder.layers.{index}.self_attention", x, None)
            x = self._feed_forward(f"encoder.layers.{index}.feed_forward", x)
        memory = self._final_norm("encoder", x)
        for index in self._decoder_layers:
            joined = self._project(f"decoder.layers.{index}.cross_attention", memory, "key", "value")
            self._builder.remember(joined, self._heads, index)

    def decoder(self) -> None:
        """Target ids to the log-probabilities of what follows each."""
        config = self._config
        table = "target_embedding.table" if config.target_vocab_size else "embedding.table"
        x = self._embed("decoder", table, config.output_size, "target")
        for index in self._decoder_layers:
            x = self._self_attention(f"decoder.layers.{index}.self_attention", x, index)
            x = self._cross_attention(f"decoder.layers.{index}.cross_attention", x, index)
            x = self._feed_forward(f"decoder.layers.{index}.feed_forward", x)
        output = self._weights.output(table if config.tie_embeddings else "output_layer.table")
        self._builder.predict(self._final_norm("decoder", x), output)

    def _embed(self, stack: str, table: str, size: int, side: str) -> Value:
        config = self._config
        factor = self._d_model**0.5 if config.scale_embeddings else 1.0
        x = self._builder.embed(self._weights.table(table, size), factor, self._positions(stack, side))
        return self._norm(f"{side}_norm", x) if config.embedding_norm else x

    def _positions(self, stack: str, side: str) -> Positions:
        config, kind = self._config, self._config.positions
        biases = self._weights.biases(stack) if kind == "relative" or config.window else None
        if kind in ("relative", "absent"):
            return Positions(biases=biases)
        if kind == "rotary":
            rates, _, signs = rotation(self._heads.d_k, config.rotary_base)
            angles = np.arange(_POSITIONS, dtype="float32")[:, None, None] * rates
            tables = Array("rotary.cosines", np.cos(angles)), Array("rotary.sines", np.sin(angles) * signs)
            return Positions(rotation=tables, biases=biases, waves=(rates, signs < 0, 0))
        if kind == "learned":
            encodings = self._weights.array(f"{side}_positions.table", config.max_positions, self._d_model)
            return Positions(encodings, biases=biases)
        encodings = Array("sinusoids", sinusoid_table(kind, self._d_model, _POSITIONS))
        return Positions(encodings, biases=biases, waves=sinusoids_of(kind, self._d_model))

    def _self_attention(self, name: str, x: Value, layer: int | None) -> Value:
        joined = self._project(name, self._branch(name, x), "query", "key", "value")
        return self._attention_output(name, x, self._builder.self_attention(joined, self._heads, layer))

    def _cross_attention(self, name: str, x: Value, layer: int) -> Value:
        queries = self._project(name, self._branch(name, x), "query")
        return self._attention_output(name, x, self._builder.cross_attention(queries, self._heads, layer))

    def _project(self, name: str, x: Value, *parts: str) -> Value:
        widths = dict(zip(("query", "key", "value"), self._heads.widths, strict=True))
        return self._builder.product(
            x, self._weights.projection(name, {part: widths[part] for part in parts})
        )

    def _attention_output(self, name: str, x: Value, heads: Value) -> Value:
        width = self._heads.heads * self._heads.d_v
        return self._residual(name, x, self._dense(f"{name}.output_dense", heads, width, self._d_model))

    def _feed_forward(self, name: str, x: Value) -> Value:
        config, branch = self._config, self._branch(name, x)
        width = inner_width(config.d_ff, config.activation)
        inner = self._dense(f"{name}.inner", branch, self._d_model, config.d_ff)
        hidden = self._builder.activate(config.activation, inner, config.d_ff)
        if config.gated:
            hidden = self._builder.multiply(hidden, self._dense(f"{name}.gate", branch, self._d_model, width))
        signed = config.gated or config.activation != "relu"
        return self._residual(name, x, self._dense(f"{name}.outer", hidden, width, self._d_model, signed))

    def _dense(self, name: str, x: Value, inputs: int, outputs: int, signed: bool = True) -> Value:
        return self._builder.product(x, self._weights.dense(name, inputs, outputs, signed))

    def _branch(self, name: str, x: Value) -> Value:
        return self._norm(f"{name}_residual.norm", x) if self._config.norm == "pre" else x

    def _residual(self, name: str, x: Value, update: Value) -> Value:
        x = self._builder.add(x, update)
        return self._norm(f"{name}_residual.norm", x) if self._config.norm == "post" else x

    def _final_norm(self, stack: str, x: Value) -> Value:
        return self._norm(f"{stack}.final_norm", x) if self._config.norm == "pre" else x

    def _norm(self, name: str, x: Value) -> Value:
        gamma = self._weights.array(f"{name}.gamma", self._d_model)
        beta = None if self._config.rms_norm else self._weights.array(f"{name}.beta", self._d_model)
        return self._builder.normalize(x, gamma, beta, float(self._config.norm_epsilon))
