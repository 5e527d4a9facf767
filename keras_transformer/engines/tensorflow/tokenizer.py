"""From text to the ids that a translator's model takes, with its prompts, limits and marks."""

from functools import cache
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.directions import GraphDirections
from keras_transformer.engines.tensorflow.text import one_line
from keras_transformer.inference.options import MAX_SOURCE_PIECES
from keras_transformer.layers.graph_tokenizer import GraphTokenizer, in_graph
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.stored import ModelInfo


class Encoded(NamedTuple):
    """Texts as subwords."""

    ids: tf.RaggedTensor
    lengths: tf.Tensor  # How many of those the model takes. It is 0 for a blank text.
    cut: tf.Tensor  # Whether the model takes fewer than all.


class TextEncoder:
    """One side of a model: from text to ids, of which the model takes `limit`."""

    def __init__(self, tokenizer: GraphTokenizer, config: TransformerConfig, limit: int) -> None:
        self.tokenizer, self.limit, self.config = tokenizer, limit, config

    def encode(self, texts: tf.Tensor) -> Encoded:
        """The texts must be valid UTF-8."""
        return self._within_limit(self.tokenizer.encode(one_line(texts)).with_row_splits_dtype("int32"))

    def _within_limit(self, ids: tf.RaggedTensor) -> Encoded:
        return Encoded(ids, tf.minimum(ids.row_lengths(), self.limit), ids.row_lengths() > self.limit)

    def padded(self, encoded: Encoded, rows: tf.Tensor) -> tf.Tensor:
        """Those rows as the model takes them: pieces, the end mark, padding."""
        starts, lengths = (tf.gather(x, rows)[:, None] for x in (encoded.ids.row_starts(), encoded.lengths))
        columns = tf.range(tf.reduce_max(lengths) + 1)[None]
        marks = tf.size(encoded.ids.values) + tf.cast(columns > lengths, "int32")
        values = tf.concat([encoded.ids.values, [self.config.eos_id, self.config.pad_id]], axis=0)
        return tf.gather(values, tf.where(columns < lengths, starts + columns, marks))


class SourceEncoder(TextEncoder):
    """The source's side, where each text follows the prompt of its direction."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(in_graph(info.tokenizer), info.config, info.config.most_pieces(MAX_SOURCE_PIECES))
        self.directions = GraphDirections(info.directions)
        self._marked = any(prompt.source_mark is not None for prompt in self.directions.prompts)
        self._prefixed = any(prompt.prefix for prompt in self.directions.prompts)
        self._in_prefix = cache(lambda prefix: len(info.tokenizer.encode([prefix.rstrip()])[0]))

    def prefixes(self, direction: tf.Tensor) -> tf.Tensor:
        return self.directions.of_prompt(direction, lambda prompt: prompt.prefix)

    def marks(self, direction: tf.Tensor) -> tf.Tensor:
        """Each row's source mark, or -1 where there is none."""
        return self.directions.of_prompt(direction, lambda prompt: [*prompt.source_ids([]), -1][0])

    def prompt_lengths(self, direction: tf.Tensor) -> tf.Tensor:
        """How many subwords each row's prompt takes."""
        return self.directions.of_prompt(
            direction, lambda prompt: self._in_prefix(prompt.prefix) + (prompt.source_mark is not None)
        )

    def prepare(self, texts: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        """Valid UTF-8 as the tokenizer gets it."""
        texts = one_line(texts)
        if not self._prefixed:
            return texts
        return tf.where(tf.equal(texts, ""), "", tf.strings.join([self.prefixes(direction), texts]))

    def prompted(self, texts: tf.Tensor, direction: tf.Tensor) -> Encoded:
        """A blank text stays blank."""
        ids = self.tokenizer.encode(self.prepare(texts, direction)).with_row_splits_dtype("int32")
        if self._marked:
            marks = self.marks(direction)
            led = (marks >= 0) & (ids.row_lengths() > 0)
            firsts = tf.RaggedTensor.from_row_lengths(marks[led], tf.cast(led, "int32"), validate=False)
            ids = tf.concat([firsts, ids], axis=1)
        return self._within_limit(ids)

    def decoder_starts(self, direction: tf.Tensor) -> tf.Tensor:
        """What the decoder reads before it writes, `[B, 1 or 2]`: the start mark, and any target's mark."""
        starts = [tf.fill(tf.shape(direction), self.config.bos_id)]
        if self.directions.default.prompt.target_mark is not None:
            starts.append(self.directions.of_prompt(direction, lambda prompt: prompt.target_mark))
        return tf.stack(starts, axis=1)
