"""The Transformer (section 3, figure 1)."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_transformer.artifacts import TRANSFORMER_FORMAT
from keras_transformer.checks import check_size
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import EXTRA_LENGTH
from keras_transformer.layers.base import quantize_projections, quantized_projections
from keras_transformer.layers.blocks import AttentionClass, attention_class, attention_name
from keras_transformer.layers.cache import Cache, PrefixCache
from keras_transformer.layers.common import (
    Shape,
    Tensor,
    arange,
    on_device,
    over_keys,
    register,
    with_keras_mask,
)
from keras_transformer.layers.decoder import Decoder
from keras_transformer.layers.dropout import Dropout
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.encoder import Encoder
from keras_transformer.layers.normalization import LayerNormalization
from keras_transformer.layers.positions import PositionalEncoding
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.lora import enable_lora
from keras_transformer.models.trained_on import FitRecord, TrainedOn
from keras_transformer.optimization.chunked_loss import ChunkedObjective
from keras_transformer.optimization.losses import SequenceLoss
from keras_transformer.optimization.metrics import TokenAccuracy
from keras_transformer.optimization.schedules import default_adam
from keras_transformer.optimization.trainer import SequenceModel


@register
class Transformer(SequenceModel):
    """`(source_ids [B, S], decoder_input_ids [B, T])` to logits `[B, T, V]`. Padding goes on the right.

    Args:
        config: the sizes and options.
        attention: a subclass of `MultiHeadAttention` to use in all three places.
        seed: fixes the dropout masks in `fit`; drawn at random if not given.
    """

    config: TransformerConfig
    source_positions: Callable
    target_positions: Callable
    _lora_rank: int | None = None
    _objective_class = ChunkedObjective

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
        self.fit_record = FitRecord()

        dtype = self.dtype_policy
        stack = {**config.layer_options(), "attention": self.attention_class, "dtype": dtype}
        positions = {"kind": config.positions, "max_positions": config.max_positions, "dtype": dtype}
        embedding = {
            "d_model": config.d_model,
            "pad_id": None,
            "scale": config.scale_embeddings,
            "dtype": dtype,
        }
        self.embedding = TokenEmbedding(config.vocab_size, **embedding, name="embedding")
        if config.target_vocab_size:
            self.target_embedding = TokenEmbedding(config.output_size, **embedding, name="target_embedding")
        if config.positions == "relative":
            stack.update(relative_buckets=config.relative_buckets, max_distance=config.max_distance)
        if config.positions == "rotary":
            stack.update(rotary=True)
        if config.positions in ("relative", "rotary", "absent"):
            self.source_positions = self.target_positions = _no_positions
        else:
            self.source_positions = PositionalEncoding(**positions, name="source_positions")
            self.target_positions = PositionalEncoding(**positions, name="target_positions")
        self.source_dropout = Dropout(config.dropout, dtype=dtype, name="source_dropout")
        self.target_dropout = Dropout(config.dropout, dtype=dtype, name="target_dropout")
        self.encoder = Encoder(config.num_layers, **stack, name="encoder")
        self.decoder = Decoder(config.num_decoder_layers or config.num_layers, **stack, name="decoder")
        if not config.tie_embeddings:
            self.output_layer = TokenEmbedding(config.output_size, **embedding, name="output_layer")
        if config.embedding_norm:
            norm = {"epsilon": config.norm_epsilon, "rms": config.rms_norm, "dtype": dtype}
            self.source_norm = LayerNormalization(**norm, name="source_norm")
            self.target_norm = LayerNormalization(**norm, name="target_norm")
        self.build()  # the config fixes every shape, so the weights can exist at once, in the caller's scope

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        shape = (None, None, self.config.d_model)
        self.embedding.build(shape[:2])
        if self.config.target_vocab_size:
            self.target_embedding.build(shape[:2])
        if not self.config.tie_embeddings:
            self.output_layer.build()
        for positions in (self.source_positions, self.target_positions):
            if isinstance(positions, PositionalEncoding):
                positions.build(shape)
        if self.config.embedding_norm:
            self.source_norm.build(shape)
            self.target_norm.build(shape)
        if self.config.output_bias:
            self.output_bias = self.add_weight(
                shape=(self.config.output_size,), initializer="zeros", autocast=False, name="output_bias"
            )
        self.encoder.build(shape)
        self.decoder.build(shape, shape)

    @property
    def output_embedding(self) -> TokenEmbedding:
        """The decoder's embedding. In the paper, it is also the output layer (section 3.4)."""
        return self.target_embedding if self.config.target_vocab_size else self.embedding

    @property
    def output_table(self) -> keras.Variable:
        """The output layer's matrix `[V, D]`."""
        return (self.output_embedding if self.config.tie_embeddings else self.output_layer).table

    def call(self, inputs: tuple[Tensor, ...], training: bool | None = None) -> Tensor:
        if not isinstance(inputs, tuple | list) or len(inputs) not in (2, 4):
            raise UserError("A Transformer takes one argument, the pair (source_ids, decoder_input_ids).")
        # `corpus.batches` packs several pairs into each row, and adds the segments of both sides.
        source, target, source_segments, target_segments = (*inputs, None, None)[:4]
        memory = self.encode(source, segments=source_segments, training=training)
        return self.decode(
            target, memory, segments=target_segments, memory_segments=source_segments, training=training
        )

    def encode(
        self, source_ids: Tensor, *, segments: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        """The left half of figure 1: ids `[B, S]` to the memory `[B, S, D]`, with padding as its Keras mask.

        In packed rows, `segments` `[B, S]` numbers each token's sentence from 1, and is 0 for padding.
        """
        _check_batched(source_ids)
        real = ops.not_equal(source_ids, self.config.pad_id)
        mask = over_keys(real) if segments is None else _same_sentence(segments, segments)
        positions = _positions(segments)
        x = self.source_positions(self.embedding(source_ids), positions)
        if self.config.embedding_norm:
            x = self.source_norm(x)
        x = self.source_dropout(x, training=training)
        memory = self.encoder(x, attention_mask=mask, positions=positions, training=training)
        return with_keras_mask(memory, real) if segments is None else memory

    def decode(
        self,
        ids: Tensor,
        memory: Tensor | None = None,
        *,
        memory_mask: Tensor | None = None,
        cache: Cache | PrefixCache | None = None,
        segments: Tensor | None = None,
        memory_segments: Tensor | None = None,
        training: bool | None = None,
    ) -> Tensor:
        """The right half of figure 1: ids `[B, T]` and the memory to logits `[B, T, V]`.

        With a `cache` from `decoder.new_cache` in place of the memory, `ids` are the next positions, and the
        result is `(logits, longer cache)`. Padding in `ids` needs no mask: the causal mask hides it.
        """
        _check_batched(ids)
        positions, start = _positions(segments), 0 if cache is None else cache.length
        x = self.target_positions(self.output_embedding(ids), positions, start=start)
        if self.config.embedding_norm:
            x = self.target_norm(x)
        output = self.decoder(
            self.target_dropout(x, training=training),
            memory,
            memory_mask=memory_mask,
            attention_mask=_same_sentence(segments, segments),
            cross_attention_mask=_same_sentence(segments, memory_segments),
            positions=positions,
            memory_positions=_positions(memory_segments),
            cache=cache,
            training=training,
        )
        return self.logits(output) if cache is None else (self.logits(output[0]), output[1])

    def logits(self, x: Tensor) -> Tensor:
        """The linear layer at the top of figure 1: the decoder's output `[B, T, D]` to `[B, T, V]`."""
        layer = self.output_embedding if self.config.tie_embeddings else self.output_layer
        logits = ops.cast(layer(x, reverse=True), self.variable_dtype)
        return logits + self.output_bias if self.config.output_bias else logits

    def generate(
        self,
        source_ids: Tensor,
        *,
        max_length: Tensor | None = None,
        beam_size: int = 4,
        length_penalty: float = 0.6,
    ) -> tuple[Tensor, Tensor]:
        """Beam search (section 6.1): ids `[B, S]` to ids `[B, K, T]` and scores `[B, K]`, best first.

        By default an output is at most 50 tokens longer than its source. See `beam_search` for the rest.
        """
        from keras_transformer import beam_search  # only this method needs TensorFlow

        config, source_ids = self.config, ops.convert_to_tensor(source_ids, "int32")
        batch = ops.shape(source_ids)[0]
        if max_length is None:
            is_text = ops.not_equal(source_ids, config.pad_id) & ops.not_equal(source_ids, config.eos_id)
            max_length = ops.sum(ops.cast(is_text, "int32"), axis=-1) + EXTRA_LENGTH
        if config.position_limit is not None:
            max_length = ops.minimum(max_length, config.position_limit - 1)  # the start token takes one

        def step(ids: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
            logits, cache = self.decode(ids, cache=cache, training=False)
            return logits[:, -1], cache

        return beam_search(
            step,
            self.decoder.new_cache(batch, self.encode(source_ids, training=False)),
            ops.full((batch,), config.bos_id, "int32"),
            eos_id=config.eos_id,
            max_length=max_length,
            beam_size=beam_size,
            length_penalty=length_penalty,
        )

    def enable_lora(self, rank: int) -> None:
        """Freeze every weight, and give each projection a trainable adapter of that rank (Hu et al. 2021)."""
        check_size("rank", rank)
        if self._lora_rank or self.compiled:
            raise UserError(
                "Call enable_lora once, and before compile(). Load a .keras file with compile=False."
            )
        with self._scope():
            enable_lora(self, rank)
        self._lora_rank = rank

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: Any = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Keras's `export`, from ids of any lengths to logits. For text, see `Translator.export`."""
        ids = [
            keras.InputSpec("int32", (None, None), name=name) for name in ("source_ids", "decoder_input_ids")
        ]
        super().export(filepath, format, verbose, input_signature or [tuple(ids)], **kwargs)

    def compute_mask(self, inputs: tuple[Tensor, ...], previous_mask: Any = None) -> Tensor | None:
        # Some models start with the padding id, which is then no padding.
        real = ops.not_equal(inputs[1], self.config.pad_id)
        return ops.concatenate([ops.ones_like(real[:, :1]), real[:, 1:]], axis=1)

    def compute_output_shape(self, input_shape: tuple[Shape, ...]) -> Shape:
        return (*input_shape[1], self.config.output_size)

    def compute_output_spec(self, inputs: tuple[Tensor, ...], **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor((*inputs[1].shape, self.config.output_size), self.variable_dtype)

    def compile(self, optimizer: Any = None, loss: Any = None, metrics: Any = None, **kwargs: Any) -> None:
        """Keras's `compile`. What is left out is the paper's: Adam with warm-up, label smoothing, accuracy.

        A model that is narrower than the paper's base model warms up sooner; see `default_adam`.
        `jit_compile="auto"` uses XLA for `corpus.batches`, which have few shapes; True uses it always.
        `r_drop` weighs the disagreement of two passes with different dropout (Liang et al. 2021).
        """
        config = self.config
        with self._scope():
            super().compile(
                default_adam(config.d_model, config.norm == "pre") if optimizer is None else optimizer,
                SequenceLoss(config.label_smoothing, config.pad_id) if loss is None else loss,
                metrics=[TokenAccuracy(config.pad_id)] if metrics is None else metrics,
                **kwargs,
            )

    def _record_training(self, data: Any) -> None:
        if trained_on := getattr(data, "trained_on", None):  # `corpus.batches` and `corpus.dataset` have it
            self.fit_record.add(trained_on)

    def get_config(self) -> dict[str, Any]:
        trained_on = self.fit_record.trained_on
        return {
            "format_version": TRANSFORMER_FORMAT.version,
            "config": self.config.as_record(),
            "attention": attention_name(self.attention_class),
            "seed": self.seed,
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            **({"lora_rank": self._lora_rank} if self._lora_rank else {}),
            **({"trained_on": dataclasses.asdict(trained_on)} if trained_on else {}),
            **quantized_projections(self),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Transformer":
        arguments = TRANSFORMER_FORMAT.upgrade(config, "This Transformer")
        rank, quantized = arguments.pop("lora_rank", None), arguments.pop("quantized", {})
        trained_on = arguments.pop("trained_on", None)
        model = cls(TransformerConfig(**arguments.pop("config")), **arguments)
        if trained_on:
            model.fit_record.add(TrainedOn.from_record(trained_on))
        if rank:
            model.enable_lora(rank)
        quantize_projections(model, quantized)
        return model


def _no_positions(x: Tensor, positions: Tensor | None = None, start: Tensor = 0) -> Tensor:
    return x


def _same_sentence(queries: Tensor | None, keys: Tensor | None) -> Tensor | None:
    """Segments `[B, T]` and `[B, S]` to the mask `[B, T, S]` that keeps packed sentences apart."""
    if queries is None or keys is None:
        return None
    return ops.equal(ops.expand_dims(on_device(queries), 2), ops.expand_dims(on_device(keys), 1))


def _check_batched(ids: Tensor) -> None:
    if getattr(ids, "ndim", None) == 1:
        raise UserError(
            f"Ids have the shape (batch, length), not {ids.shape}. For one sentence, pass ids[None]."
        )


def _positions(segments: Tensor | None) -> Tensor | None:
    """In packed rows, how many tokens of its own sentence come before each token."""
    if segments is None:
        return None
    index = on_device(arange(ops.shape(segments)[1]))
    earlier = ops.expand_dims(index, 1) > ops.expand_dims(index, 0)
    before = ops.cast(ops.logical_and(_same_sentence(segments, segments), earlier), "float32")
    return ops.cast(ops.sum(before, axis=-1), "int32")
