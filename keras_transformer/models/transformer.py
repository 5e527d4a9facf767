"""The Transformer (section 3, figure 1)."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.artifacts import TRANSFORMER_FORMAT
from keras_transformer.errors import UserError
from keras_transformer.layers.common import Tensor, arange, over_keys, register
from keras_transformer.layers.decoder import Cache, Decoder
from keras_transformer.layers.dropout import Dropout
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.encoder import Encoder
from keras_transformer.layers.positions import PositionalEncoding
from keras_transformer.layers.stacking import AttentionClass, attention_class, attention_name
from keras_transformer.models.config import TransformerConfig
from keras_transformer.optimization.losses import SequenceLoss
from keras_transformer.optimization.metrics import TokenAccuracy
from keras_transformer.optimization.schedules import WarmupSchedule, paper_adam
from keras_transformer.optimization.trainer import SequenceModel


@register
class Transformer(SequenceModel):
    """`(source_ids [B, S], decoder_input_ids [B, T])` to logits `[B, T, V]`. Padding goes on the right.

    Args:
        config: the sizes and options.
        attention: a subclass of `MultiHeadAttention` to use in all three places.
        seed: of the dropout masks in `fit`; drawn at random if not given.
    """

    config: TransformerConfig
    source_positions: Callable
    target_positions: Callable

    def __init__(
        self,
        config: TransformerConfig,
        *,
        attention: AttentionClass | str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if not isinstance(config, TransformerConfig):
            raise UserError(f"config is {config!r}; pass a TransformerConfig, as from its preset().")
        self.config = config
        self.seed = random.getrandbits(31) if seed is None else seed
        self.attention_class = attention_class(attention)

        dtype = self.dtype_policy
        stack = {**config.layer_options(), "attention": self.attention_class, "dtype": dtype}
        positions = {"kind": config.positions, "max_positions": config.max_positions, "dtype": dtype}
        embedding = {"d_model": config.d_model, "pad_id": None, "dtype": dtype}
        self.embedding = TokenEmbedding(config.vocab_size, **embedding, name="embedding")
        if config.target_vocab_size:
            self.target_embedding = TokenEmbedding(config.output_size, **embedding, name="target_embedding")
        if config.positions == "relative":
            stack.update(relative_buckets=config.relative_buckets, max_distance=config.max_distance)
        if config.positions in ("relative", "absent"):
            self.source_positions = self.target_positions = _no_positions
        else:
            self.source_positions = PositionalEncoding(**positions, name="source_positions")
            self.target_positions = PositionalEncoding(**positions, name="target_positions")
        self.source_dropout = Dropout(config.dropout, dtype=dtype, name="source_dropout")
        self.target_dropout = Dropout(config.dropout, dtype=dtype, name="target_dropout")
        self.encoder = Encoder(config.num_layers, **stack, name="encoder")
        self.decoder = Decoder(config.num_decoder_layers or config.num_layers, **stack, name="decoder")
        self.build()  # the config fixes every shape, so the weights can exist at once, in the caller's scope

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        shape = (None, None, self.config.d_model)
        self.embedding.build()
        if self.config.target_vocab_size:
            self.target_embedding.build()
        for positions in (self.source_positions, self.target_positions):
            if isinstance(positions, PositionalEncoding):
                positions.build(shape)
        if self.config.output_bias:
            self.output_bias = self.add_weight(
                shape=(self.config.output_size,), initializer="zeros", autocast=False, name="output_bias"
            )
        self.encoder.build(shape)
        self.decoder.build(shape, shape)

    @property
    def output_embedding(self) -> TokenEmbedding:
        return self.target_embedding if self.config.target_vocab_size else self.embedding

    def call(self, inputs: tuple[Tensor, ...], training: bool | None = None) -> Tensor:
        # `corpus.batches` adds two inputs, which number the sentences in each row from 1; padding is 0.
        if not isinstance(inputs, tuple | list) or len(inputs) not in (2, 4):
            raise UserError("A Transformer takes one argument, the pair (source_ids, decoder_input_ids).")
        return self._logits(self._states(inputs, training))

    def _states(self, inputs: tuple[Tensor, ...], training: bool | None) -> Tensor:
        """The decoder's output `[B, T, D]`."""
        source, target, *segments = inputs
        if segments:
            source_mask, target_mask = (_same_sentence(side, side) for side in segments)
            cross_mask = _same_sentence(segments[1], segments[0])
            source_positions, target_positions = _positions(source_mask), _positions(target_mask)
        else:
            source_mask = cross_mask = over_keys(ops.not_equal(source, self.config.pad_id))
            target_mask = source_positions = target_positions = None  # the causal mask hides padding

        memory = self._encode(source, source_mask, source_positions, training)
        x = self.target_positions(self.output_embedding(target), target_positions)
        return self.decoder(
            self.target_dropout(x, training=training),
            memory,
            attention_mask=target_mask,
            cross_attention_mask=cross_mask,
            positions=target_positions,
            memory_positions=source_positions,
            training=training,
        )

    def _encode(
        self, source: Tensor, mask: Tensor, positions: Tensor | None, training: bool | None
    ) -> Tensor:
        x = self.source_dropout(self.source_positions(self.embedding(source), positions), training=training)
        return self.encoder(x, attention_mask=mask, positions=positions, training=training)

    def _logits(self, x: Tensor) -> Tensor:
        logits = ops.cast(self.output_embedding(x, reverse=True), self.variable_dtype)
        return logits + self.output_bias if self.config.output_bias else logits

    def _memory(self, source: Tensor) -> Tensor:
        """The encoder's output for `[B, S]`, outside training."""
        return self._encode(source, over_keys(ops.not_equal(source, self.config.pad_id)), None, False)

    def _start(self, source: Tensor, beams: Tensor, memory: Tensor) -> Cache:
        """The cache for the first `_step`."""
        return self.decoder._start(memory, ops.not_equal(source, self.config.pad_id), beams)

    def _step(self, tokens: Tensor, now: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """The decoder's output `[N, D]` for the tokens `[N]` at position `now`, and the new cache."""
        x = self.output_embedding(ops.expand_dims(tokens, 1))
        x = self.target_positions(x, start=now)
        return self.decoder._step(ops.squeeze(x, 1), now, cache)

    def compute_mask(self, inputs: tuple[Tensor, ...], previous_mask: Any = None) -> Tensor | None:
        # Some models start with the padding id, which is then no padding.
        real = ops.not_equal(inputs[1], self.config.pad_id)
        return ops.concatenate([ops.ones_like(real[:, :1]), real[:, 1:]], axis=1)

    def compute_output_spec(self, inputs: tuple[Tensor, ...], **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor((*inputs[1].shape, self.config.output_size), self.variable_dtype)

    def compile(self, optimizer: Any = None, loss: Any = None, metrics: Any = None, **kwargs: Any) -> None:
        """Keras's `compile`. What is left out is the paper's: Adam with warm-up, label smoothing, accuracy.

        `jit_compile="auto"` uses XLA for `corpus.batches`, which have one shape; True uses it always.
        `r_drop` weighs the disagreement of two passes with different dropout (Liang et al. 2021).
        """
        config = self.config
        with self._scope():
            super().compile(
                paper_adam(WarmupSchedule(config.d_model)) if optimizer is None else optimizer,
                SequenceLoss(config.label_smoothing, config.pad_id) if loss is None else loss,
                metrics=[TokenAccuracy(config.pad_id)] if metrics is None else metrics,
                **kwargs,
            )

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": TRANSFORMER_FORMAT.version,
            "config": dataclasses.asdict(self.config),
            "attention": attention_name(self.attention_class),
            "seed": self.seed,
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Transformer":
        arguments = TRANSFORMER_FORMAT.upgrade(config, "This Transformer")
        return cls(TransformerConfig(**arguments.pop("config")), **arguments)


def _no_positions(x: Tensor, positions: Tensor | None = None, start: Tensor = 0) -> Tensor:
    return x


def _same_sentence(queries: Tensor, keys: Tensor) -> Tensor:
    return ops.equal(ops.expand_dims(queries, 2), ops.expand_dims(keys, 1))


def _positions(same_sentence: Tensor) -> Tensor:
    """How many tokens of its own sentence come before each token."""
    index = arange(ops.shape(same_sentence)[1])
    earlier = ops.expand_dims(index, 1) > ops.expand_dims(index, 0)
    return ops.sum(ops.cast(ops.logical_and(same_sentence, earlier), "int32"), axis=-1)
