"""From pieces to words: each translated word's confidence, and the source word that it attended to most."""

import tensorflow as tf

from keras_transformer.engines.tensorflow.text import words


def pieces_in_words(texts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """1.0 where a piece overlaps a word, `[B, pieces, words]`. `ends` `[B, pieces]` are offsets in bytes."""
    word_ends = tf.cast(words(texts)[2].to_tensor(), "int32")
    # A word takes in the space before it, which may be a piece of its own.
    starts, word_starts = (tf.pad(x, [[0, 0], [1, 0]])[:, :-1] for x in (ends, word_ends))
    overlap = (starts[:, :, None] < word_ends[:, None]) & (ends[:, :, None] > word_starts[:, None])
    return tf.cast(overlap, "float32")


def describe_words(
    log_probs: tf.Tensor,
    attention: tf.Tensor,
    overlaps: tuple[tf.Tensor, tf.Tensor],
    texts: tuple[tf.Tensor, tf.Tensor],
    offsets: tuple[tf.Tensor, tf.Tensor],
) -> tf.Tensor:
    """For each row one string, with five numbers a word: start, end, source start, source end, confidence.

    `log_probs` is `[B, T]` and `attention` `[B, T, S]`. The pairs are of source and target: what
    `pieces_in_words` gave, the user's strings, and where those start in their paragraphs.
    """
    source, target = (_spans(*side) for side in zip(texts, offsets, strict=True))
    # Normalising may, rarely, change the number of words.
    source_overlap, target_overlap = (
        tf.pad(overlap, [[0, 0], [0, 0], [0, tf.shape(spans)[1]]])[:, :, : tf.shape(spans)[1]]
        for overlap, spans in zip(overlaps, (source, target), strict=True)
    )
    confidences = tf.exp(tf.reduce_sum(target_overlap * log_probs[:, :, None], axis=1))
    between_words = tf.matmul(target_overlap, attention @ source_overlap, transpose_a=True)
    aligned = tf.gather(source, tf.argmax(between_words, axis=2, output_type="int32"), batch_dims=1)
    numbers = [tf.as_string(tf.concat([target, aligned], axis=2)), tf.as_string(confidences[:, :, None])]
    each = tf.strings.join([tf.strings.reduce_join(tf.concat(numbers, axis=2), axis=2, separator=" "), " "])
    return tf.strings.reduce_join(tf.where(target[:, :, 1] > target[:, :, 0], each, ""), axis=1)


def as_tensors(described: tf.Tensor, most: int) -> dict[str, tf.Tensor]:
    """The first `most` words of each row of `describe_words`, padded with -1. Until here rows are strings,
    so that a long one does not make all others wide."""
    numbers = tf.strings.split(described)[:, : 5 * most]
    table = numbers.with_values(tf.strings.to_number(numbers.values)).to_tensor(-1.0)
    table = tf.reshape(table, [tf.size(described), tf.shape(table)[1] // 5, 5])
    return {"alignments": tf.cast(table[:, :, :4], "int32"), "confidences": table[:, :, 4]}


def _spans(texts: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
    """Each word's start and end in characters, `[B, words + 1, 2]`. Padding is empty."""
    in_bytes = tf.pad(
        tf.stack([part.to_tensor() for part in words(texts)[1:]], axis=2), [[0, 0], [0, 1], [0, 0]]
    )
    flat = tf.cast(tf.reshape(in_bytes, [tf.size(texts), -1]), "int32")
    counts = tf.strings.length(tf.strings.substr(texts[:, None], tf.zeros_like(flat), flat), "UTF8_CHAR")
    return tf.reshape(counts, tf.shape(in_bytes)) + offsets[:, None, None]
