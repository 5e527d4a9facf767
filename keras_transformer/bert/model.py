"""BERT (section 3 of its paper), from the Transformer's encoder."""

import random
import warnings
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_transformer import artifacts
from keras_transformer.bert.config import PAD, SETTINGS, BertConfig, Vocabulary, read_pieces
from keras_transformer.bert.training import NEXT, WORDS, BertTrainer, Documents, PretrainingBatches
from keras_transformer.checks import as_texts, check_names, check_size
from keras_transformer.errors import Adapted, UserError
from keras_transformer.layers.base import quantize_projections, quantized_projections
from keras_transformer.layers.common import Shape, Tensor, over_keys, position_wise, register
from keras_transformer.layers.dropout import Dropout
from keras_transformer.layers.embedding import TokenEmbedding
from keras_transformer.layers.encoder import Encoder
from keras_transformer.layers.feed_forward import keras_activation
from keras_transformer.layers.normalization import LayerNormalization
from keras_transformer.layers.positions import PositionalEncoding
from keras_transformer.models.weights import named_weights, plain_model
from keras_transformer.optimization.trainer import BatchSource

if TYPE_CHECKING:  # it imports TensorFlow
    from keras_transformer.bert.wordpiece import WordPiece

_DEVIATION = 0.02  # the standard deviation of the initial matrices


@register
class Bert(BertTrainer):
    """`(token_ids [B, T], segment_ids [B, T])`, as from `tokenize`, to a classifier's logits `[B, C]`.

    Without `labels`, the result is a dict: `sequence` `[B, T, D]` and, if the model has the part, `pooled`
    `[B, D]` and the logits `masked_words` `[B, T, V]` and `next_sentence` `[B, 2]`. A third input,
    `positions` `[B, P]`, keeps `masked_words` to those places.

    Args:
        vocabulary: the WordPiece pieces in the order of their ids, or the path of a `vocab.txt`.
        seed: fixes the dropout masks in `fit`; drawn at random if not given.
        **settings: fields of `BertConfig`.
    """

    def __init__(
        self,
        vocabulary: Sequence[str] | str | PathLike,
        *,
        seed: int | None = None,
        name: str | None = None,
        dtype: Any = None,
        trainable: bool = True,
        **settings: Any,
    ) -> None:
        check_names(settings, SETTINGS, "Bert setting")
        super().__init__(name=name, dtype=dtype, autocast=False)
        pieces = read_pieces(vocabulary)
        self.config = BertConfig(**{"vocab_size": len(pieces) or 1, **settings})
        self.seed = random.getrandbits(31) if seed is None else seed
        self._vocabulary = Vocabulary(pieces, self.config)
        self._wordpiece: WordPiece | None = None
        self.build()  # the config fixes every shape, so the weights can exist at once, in the caller's scope
        self.trainable = trainable  # Keras passes it only to the layers that exist when it is set

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        config, dtype = self.config, self.dtype_policy
        width = config.d_model
        table = {"d_model": width, "pad_id": None, "scale": False, "dtype": dtype}
        self.embedding = TokenEmbedding(config.vocab_size, **table, name="embedding")
        self.segments = TokenEmbedding(config.num_segments, **table, name="segments")
        self.positions = PositionalEncoding("learned", config.max_positions, dtype=dtype, name="positions")
        self.norm = LayerNormalization(config.norm_epsilon, dtype=dtype, name="norm")
        self.dropout = Dropout(config.dropout, dtype=dtype, name="dropout")
        self.encoder = Encoder(config.num_layers, **config.layer_options(), dtype=dtype, name="encoder")
        for layer in (self.embedding, self.segments):
            layer.build((None, None))
        for layer in (self.positions, self.norm, self.encoder):
            layer.build((None, None, width))
        if config.pooler:
            self.pooler = _built_dense(width, width, activation="tanh", dtype=dtype, name="pooler")
        if config.masked_words:
            self.word_head = WordHead(config, dtype=dtype, name="word_head")
        if config.next_sentence:
            self.next_sentence_head = _built_dense(width, 2, dtype=dtype, name="next_sentence_head")
        if config.labels:
            self.classifier = _built_dense(width, len(config.labels), dtype=dtype, name="classifier")
        rng = np.random.default_rng(random.getrandbits(64))  # follows keras.utils.set_random_seed
        for weight in self.weights:
            if weight.ndim == 2:
                weight.assign(_DEVIATION * rng.standard_normal(weight.shape, np.float32))

    @classmethod
    def from_pretrained(cls, name_or_folder: str | PathLike, **settings: Any) -> "Bert":
        """A Hugging Face model with the heads that it has. `labels` makes it a classifier with a new head.

        `settings` are the constructor's. A head that they add is announced with an `Adapted` warning.
        """
        # This import is late, so that using our layers does not need Hugging Face's client.
        from keras_transformer.bert.published import load_published

        bert, new_parts, origin = load_published(cls, name_or_folder, settings)
        if new_parts:
            _warn_of_new_parts(new_parts, origin)
        return bert

    def with_labels(self, labels: Sequence[str]) -> "Bert":
        """A copy whose only head is a new classifier for `labels`."""
        settings = {**self.config.as_record(), "labels": labels}
        copy = Bert(self.vocabulary, seed=self.seed, dtype=self.dtype_policy, **settings)
        ours = named_weights(self)
        for name, weight in named_weights(copy).items():
            if name in ours and not name.startswith("classifier"):
                weight.assign(ours[name].numpy())
        _warn_of_new_parts(["classifier"] if self.config.pooler else ["pooler", "classifier"], self.name)
        return copy

    @property
    def vocabulary(self) -> tuple[str, ...]:
        """The piece that each id stands for."""
        return self._vocabulary.pieces

    def tokenize(
        self, texts: Iterable[str], seconds: Iterable[str] | None = None, *, max_length: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The model's inputs for `texts`, or for pairs with `seconds`, padded to the longest.

        Rows are cut to `max_length`, by default all that the model has positions for, with a warning.
        """
        wordpiece, max_length = self._load_wordpiece(), self._length(max_length)
        texts, seconds = as_texts(texts), None if seconds is None else as_texts(seconds, "seconds")
        if seconds is not None and len(seconds) != len(texts):
            raise UserError(f"There are {len(texts)} texts and {len(seconds)} seconds. They must be pairs.")
        if seconds is not None and self.config.num_segments < 2:
            raise UserError("This Bert has one segment, so it takes no pairs.")
        token_ids, segment_ids, truncated = wordpiece.rows_of_strings(texts, seconds, max_length)
        if truncated.any():
            message = f"{truncated.sum():,} of {len(truncated):,} rows were cut to {max_length} pieces."
            warnings.warn(message, Adapted, stacklevel=2)
        return token_ids, segment_ids

    def pretraining_batches(
        self, documents: Documents, *, batch_size: int = 32, max_length: int | None = None, seed: int = 0
    ) -> BatchSource:
        """What `fit` pre-trains on. A document is a list of sentences; rows have 128 pieces by default."""
        length = self._length(min(128, self.config.max_positions) if max_length is None else max_length)
        batches = PretrainingBatches(self._load_wordpiece(), documents, batch_size, length, seed)
        return batches.for_model(self.config)

    def export(self, base_path: str | PathLike, *, max_length: int | None = None) -> Path:
        """Write the next numbered version of a SavedModel that takes text, and return its folder."""
        if keras.backend.backend() != "tensorflow":
            raise UserError(
                "Exporting needs Keras's TensorFlow backend. Save the model as .keras, and load it with "
                "KERAS_BACKEND=tensorflow."
            )
        from keras_transformer.bert.export import export_saved_model
        from keras_transformer.engines.tensorflow.recording import engine_copy

        plain: Bert = engine_copy(plain_model(self))
        wordpiece, max_length = self._load_wordpiece(), self._length(max_length)
        return export_saved_model(plain, plain._encode, wordpiece, Path(base_path), max_length)

    def _load_wordpiece(self) -> "WordPiece":
        """The tokenizer. It is made on first use, because the rest of the model needs no TensorFlow."""
        if self._wordpiece is None:
            if find_spec("tensorflow") is None or find_spec("tensorflow_text") is None:
                raise UserError(
                    "BERT's tokenizer needs TensorFlow and tensorflow-text, which has wheels for Linux and "
                    "Apple Silicon only. Install both, on Windows under WSL2, or give the model token ids."
                )
            from keras_transformer.bert.wordpiece import WordPiece

            self._wordpiece = WordPiece(self._vocabulary)
        return self._wordpiece

    def _length(self, max_length: int | None) -> int:
        limit = self.config.max_positions
        if max_length is None:
            return limit
        check_size("max_length", max_length, smallest=5)
        if max_length > limit:
            raise UserError(f"max_length is {max_length}, but this Bert has only {limit} positions.")
        return max_length

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        token_ids, segment_ids, positions = _unpack(inputs)
        config = self.config
        outputs = self._encode(token_ids, segment_ids, training)
        if config.labels:
            logits = self.classifier(self.dropout(outputs["pooled"], training=training))
            return ops.cast(logits, self.variable_dtype)
        if config.next_sentence:
            outputs[NEXT] = ops.cast(self.next_sentence_head(outputs["pooled"]), self.variable_dtype)
        if config.masked_words:
            x = self.word_head(outputs["sequence"], positions)
            logits = position_wise(lambda rows: self.embedding(rows, reverse=True), x)
            outputs[WORDS] = ops.cast(logits, self.variable_dtype) + self.word_head.bias
        return outputs

    def _encode(
        self, token_ids: Tensor, segment_ids: Tensor | None, training: bool | None
    ) -> dict[str, Tensor]:
        """The outputs that come before the heads: `sequence`, and `pooled` if there is a pooler."""
        segment_ids = ops.zeros_like(token_ids) if segment_ids is None else segment_ids
        x = self.norm(self.positions(self.embedding(token_ids) + self.segments(segment_ids)))
        mask = over_keys(ops.not_equal(token_ids, self._vocabulary.ids[PAD]))
        x = self.encoder(self.dropout(x, training=training), attention_mask=mask, training=training)
        return {"sequence": x, "pooled": self.pooler(x[:, 0])} if self.config.pooler else {"sequence": x}

    def compute_output_shape(self, input_shape: Any) -> Shape | dict[str, Shape]:
        ids = keras.tree.map_shape_structure(lambda shape: keras.KerasTensor(shape, "int32"), input_shape)
        return keras.tree.map_structure(lambda output: output.shape, self.compute_output_spec(ids))

    def compute_output_spec(self, inputs: Any, **kwargs: Any) -> Any:
        token_ids, _, positions = _unpack(inputs)
        config, rows = self.config, token_ids.shape[0]
        if config.labels:
            return keras.KerasTensor((rows, len(config.labels)), self.variable_dtype)
        outputs = {"sequence": keras.KerasTensor((*token_ids.shape, config.d_model), self.compute_dtype)}
        if config.pooler:
            outputs["pooled"] = keras.KerasTensor((rows, config.d_model), self.compute_dtype)
        if config.next_sentence:
            outputs[NEXT] = keras.KerasTensor((rows, 2), self.variable_dtype)
        if config.masked_words:
            places = token_ids if positions is None else positions
            outputs[WORDS] = keras.KerasTensor((*places.shape, config.vocab_size), self.variable_dtype)
        return outputs

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": artifacts.BERT_FORMAT.version,
            **self.config.as_record(),
            "labels": list(self.config.labels),
            "seed": self.seed,
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "vocabulary": list(self.vocabulary),
            **quantized_projections(self),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Bert":
        arguments = artifacts.BERT_FORMAT.upgrade(config, "This Bert")
        quantized = arguments.pop("quantized", {})
        bert = cls(**arguments)
        quantize_projections(bert, quantized)
        return bert


class WordHead(keras.layers.Layer):
    """The masked-word head, up to the product with the embedding matrix. It also holds the logits' bias."""

    def __init__(self, config: BertConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        width, dtype = config.d_model, self.dtype_policy
        self.dense = _built_dense(
            width, width, activation=keras_activation(config.activation), dtype=dtype, name="dense"
        )
        self.norm = LayerNormalization(config.norm_epsilon, dtype=dtype, name="norm")
        self.norm.build((None, width))
        self.bias = self.add_weight(
            shape=(config.vocab_size,), initializer="zeros", autocast=False, name="bias"
        )
        self.built = True

    def call(self, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        if positions is not None:
            # Pick the positions by a product, since a gather would have a sparse gradient. That costs little
            # beside the logits of the other positions, which it saves.
            chosen = ops.one_hot(ops.cast(positions, "int32"), ops.shape(inputs)[1], dtype=inputs.dtype)
            inputs = ops.matmul(chosen, inputs)
        return self.norm(position_wise(self.dense, inputs))


def _built_dense(inputs: int, outputs: int, **options: Any) -> keras.layers.Dense:
    layer = keras.layers.Dense(outputs, **options)
    layer.build((None, inputs))
    return layer


def _warn_of_new_parts(parts: list[str], origin: str) -> None:
    names = " and the ".join(part.replace("_", " ") for part in parts)
    message = f"New and random, not from {origin}: the {names}. Train the model before you use it."
    warnings.warn(message, Adapted, stacklevel=3)


def _unpack(inputs: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    parts = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
    if not 1 <= len(parts) <= 3 or any(len(getattr(part, "shape", ())) != 2 for part in parts):
        raise UserError("A Bert takes one argument, (token_ids, segment_ids), as from bert.tokenize(texts).")
    token_ids, segment_ids, positions = [*parts, None, None][:3]
    return token_ids, segment_ids, positions
