"""The word alignment of engines/cpu/alignment.py, which explains it, as TensorFlow ops."""

import tensorflow as tf

from keras_transformer.engines.tensorflow.chunks import Table, in_chunks, take_rows
from keras_transformer.engines.tensorflow.parts import counted, indices, padded, traced
from keras_transformer.engines.tensorflow.scorer import Scorer
from keras_transformer.engines.tensorflow.text import words
from keras_transformer.layers.graph_tokenizer import valid_utf8
from keras_transformer.text.protection import FILLER

Sides = tuple[tf.Tensor, tf.Tensor]  # The source's tensor, and the target's.

BUDGET = 1_024  # The most positions in a chunk. Each has a row of logits, and the weights of every head.


def no_words() -> Table:
    """A table of words has five numbers for each: start, end, source start, source end and confidence."""
    return Table(tf.zeros([0], "int32"), tf.zeros([0, 5]))


class Aligner:
    """Links the words of sentences to those of their translations."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._source, self._target = scorer, scorer.source, scorer.target
        self.word_links, self._eos_id = traced(self._word_links), scorer.source.config.eos_id

    def sizes(self, read: tf.Tensor, direction: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """What each sentence counts for in a chunk."""
        return tf.maximum(self._source.prompted(read, direction).lengths, counted(ids != self._eos_id))

    def _word_links(
        self, read: tf.Tensor, direction: tf.Tensor, ids: tf.Tensor, texts: Sides, outlines: Sides
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each translated word's confidence, and its links to the source's. Each side has a spare word."""
        target = ids[:, : tf.reduce_max(counted(ids != self._eos_id))]
        log_probs, links = self._scorer.links(self._source.prompted(read, direction), direction, target)
        in_source = _columns(self._source_overlap(read, direction, tf.shape(links)[2]), outlines[0], texts[0])
        in_target = _columns(self._target_overlap(target), outlines[1], texts[1])
        confidences = tf.exp(tf.reduce_sum(in_target * log_probs[:, :, None], axis=1))
        return confidences, tf.matmul(in_target, links @ in_source, transpose_a=True)

    def describe_words(
        self,
        read: tf.Tensor,
        direction: tf.Tensor,
        ids: tf.Tensor,
        texts: Sides,
        outlines: Sides,
        offsets: Sides,
    ) -> Table:
        """Each translated word's confidence, and the source word that it is linked to most, by sentence.

        Args:
            read: the sentences with their stand-ins.
            ids: each sentence's translation, padded with the end mark.
            texts: the user's sentences, and their translations as the user gets them.
            outlines: those texts, with fillers for copied words. All words of a span count as their stand-in.
            offsets: where the texts start in their paragraphs.
        """

        def run(rows: tf.Tensor) -> Table:
            confidences, between_words = self.word_links(
                *take_rows((read, direction, ids, texts, outlines), rows)
            )
            source_spans, target_spans = map(_spans, *take_rows((texts, offsets), rows))
            strongest = tf.argmax(between_words, axis=2, output_type="int32")
            spans = tf.concat([target_spans, tf.gather(source_spans, strongest, batch_dims=1)], axis=2)
            numbers = tf.concat([tf.cast(spans, "float32"), confidences[:, :, None]], axis=2)
            real = tf.cast(tf.where(target_spans[:, :, 1] > target_spans[:, :, 0]), "int32")
            return Table(real[:, 0], tf.gather_nd(numbers, real))

        sizes = self.sizes(read, direction, ids)
        return in_chunks(run, no_words(), sizes, BUDGET, wanted=counted(ids != self._eos_id) > 0).by_row()

    def _source_overlap(self, texts: tf.Tensor, direction: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
        """A mark overlaps no word, and the prefix's words are left out."""
        prepared, ends = self._source.tokenizer.piece_ends(self._source.prepare(texts, direction))
        ends = tf.pad(tf.cast(ends.to_tensor(), "int32"), [[0, 0], [1, width]])
        marked = self._source.marks(direction)[:, None] >= 0
        overlap = _overlap(prepared, tf.where(marked, ends[:, :width], ends[:, 1 : width + 1]))
        in_prefix = tf.cast(words(self._source.prefixes(direction))[0].row_lengths(), "int32")
        count = tf.shape(overlap)[2]
        columns = tf.minimum(tf.range(count) + in_prefix[:, None], count)
        return tf.gather(tf.pad(overlap, [[0, 0], [0, 0], [0, 1]]), columns, axis=2, batch_dims=1)

    def _target_overlap(self, ids: tf.Tensor) -> tf.Tensor:
        spelled = self._target.tokenizer.spell(ids)
        texts = valid_utf8(tf.strings.reduce_join(spelled, axis=1))
        overlap = _overlap(texts, tf.cumsum(tf.strings.length(spelled), axis=1))
        # Replacing a stray byte lengthens the text, and the last word would then reach into the padding.
        return tf.where(tf.equal(ids, self._eos_id)[:, :, None], 0.0, overlap)


def _overlap(texts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """1.0 where a piece overlaps a word, `[B, pieces, words]`. `ends` `[B, pieces]` are offsets in bytes."""
    word_ends = tf.cast(words(texts)[2].to_tensor(), "int32")
    # A word takes in the space before it, which may be a piece of its own.
    starts, word_starts = (tf.pad(x, [[0, 0], [1, 0]])[:, :-1] for x in (ends, word_ends))
    overlap = (starts[:, :, None] < word_ends[:, None]) & (ends[:, :, None] > word_starts[:, None])
    return tf.cast(overlap, "float32")


def copied_words(copied: tf.Tensor, texts: Sides, offsets: Sides) -> Table:
    """Each word of a sentence that was `copied` whole, aligned to the one in its place."""
    rows = indices(copied)

    def describe() -> Table:
        source_spans, spans = map(_spans, *take_rows((texts, offsets), rows))
        # A term's translation may have more words than the sentence.
        last = counted(source_spans[:, :, 1] > source_spans[:, :, 0], axis=1) - 1
        places = tf.maximum(tf.minimum(tf.range(tf.shape(spans)[1]), last[:, None]), 0)
        source_spans = tf.gather(source_spans, places, batch_dims=1)
        numbers = tf.cast(tf.concat([spans, source_spans, tf.ones_like(spans[:, :, :1])], axis=2), "float32")
        real = tf.cast(tf.where(spans[:, :, 1] > spans[:, :, 0]), "int32")
        return Table(tf.gather(rows, real[:, 0]), tf.gather_nd(numbers, real))

    return tf.cond(tf.size(rows) > 0, describe, no_words)


def _columns(overlap: tf.Tensor, outlines: tf.Tensor, texts: tf.Tensor) -> tf.Tensor:
    """`overlap` with a column for each word of `texts`, and a spare. Normalising may lose a word."""
    count = tf.cast(tf.reduce_max(words(texts)[0].row_lengths()), "int32") + 1
    outlined = padded(words(outlines)[0].to_tensor(), count, "")[:, :count]
    indices = tf.maximum(tf.cumsum(tf.cast(tf.not_equal(outlined, FILLER), "int32"), axis=1) - 1, 0)
    return tf.gather(tf.pad(overlap, [[0, 0], [0, 0], [0, count]]), indices, axis=2, batch_dims=1)


def byte_spans(texts: tf.Tensor) -> tf.Tensor:
    """Each word's start and end, `[B, words + 1, 2]`. Padding is empty."""
    spans = tf.stack([part.to_tensor() for part in words(texts)[1:]], axis=2)
    return tf.cast(tf.pad(spans, [[0, 0], [0, 1], [0, 0]]), "int32")


def _spans(texts: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
    """The same in characters, after the `offsets`."""
    flat = tf.reshape(byte_spans(texts), [tf.size(texts), -1])
    counts = tf.strings.length(tf.strings.substr(texts[:, None], tf.zeros_like(flat), flat), "UTF8_CHAR")
    return tf.reshape(counts, [tf.size(texts), -1, 2]) + offsets[:, None, None]
