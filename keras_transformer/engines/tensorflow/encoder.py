"""From text to the ids that the model takes."""

from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.text import one_line
from keras_transformer.engines.tensorflow.tokenizer import GraphTokenizer
from keras_transformer.models.config import TransformerConfig


class Encoded(NamedTuple):
    """Texts as pieces."""

    ids: tf.RaggedTensor
    lengths: tf.Tensor  # how many of those the model takes; 0 for a blank text
    cut: tf.Tensor  # whether that is not all


class TextEncoder:
    """One side of a model, source or target: from text to the ids that the model takes, within its limit."""

    def __init__(
        self,
        tokenizer: GraphTokenizer,
        config: TransformerConfig,
        limit: int,
        prefix: str = "",
        prefix_length: int = 0,
    ) -> None:
        self.tokenizer, self.prefix, self._config = tokenizer, prefix, config
        self.prefix_length = prefix_length  # in pieces
        self.limit = config.most_pieces(limit)

    def prepare(self, texts: tf.Tensor) -> tf.Tensor:
        """Valid UTF-8 as the tokenizer gets it."""
        texts = one_line(texts)
        return (
            tf.where(tf.equal(texts, ""), "", tf.strings.join([self.prefix, texts])) if self.prefix else texts
        )

    def encode(self, texts: tf.Tensor) -> Encoded:
        ids = self.tokenizer.encode(self.prepare(texts)).with_row_splits_dtype("int32")
        return Encoded(ids, tf.minimum(ids.row_lengths(), self.limit), ids.row_lengths() > self.limit)

    def padded(self, encoded: Encoded, rows: tf.Tensor) -> tf.Tensor:
        """Those rows as the model takes them: pieces, the end mark, padding."""
        starts, lengths = (tf.gather(x, rows)[:, None] for x in (encoded.ids.row_starts(), encoded.lengths))
        columns = tf.range(tf.reduce_max(lengths) + 1)[None]
        marks = tf.size(encoded.ids.values) + tf.cast(columns > lengths, "int32")
        values = tf.concat([encoded.ids.values, [self._config.eos_id, self._config.pad_id]], axis=0)
        return tf.gather(values, tf.where(columns < lengths, starts + columns, marks))
