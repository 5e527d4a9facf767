"""Which of a glossary's terms each sentence calls for."""

import tensorflow as tf
import tensorflow_text

from keras_transformer.engines.tensorflow.text import UNSPACED, one_line, words
from keras_transformer.inference.options import MAX_TERM_WORDS


def called_for(sentences: tf.Tensor, rows: tf.Tensor, glossaries: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Target terms, and the sentence of each. Sentence i has the glossary `glossaries[rows[i]]`.

    A source term matches whole words, and if it has no capitals, in any case. Of overlapping terms the one
    that starts first wins, and then the longest.
    """
    lines = tf.strings.split(glossaries, "\n")
    sources = tf.strings.regex_replace(lines.values, r"(?s)\t.*", "")
    targets = one_line(tf.strings.regex_replace(lines.values, r"(?s)^[^\t]*\t?([^\t]*).*", r"\1"))
    spelled = tf.strings.reduce_join(_words(sources), axis=1, separator=" ")
    keys = tf.strings.join([tf.as_string(lines.value_rowids()), spelled], " ")
    keys = tf.where(tf.equal(targets, ""), "", keys)

    # Every run of words is looked up at once. One that crosses a sentence's end holds a line break.
    found = _words(sentences)
    owners, count, ahead = (
        tf.cast(found.value_rowids(), "int32"),
        tf.size(found.values),
        tf.range(MAX_TERM_WORDS),
    )
    places = tf.minimum(tf.range(count)[:, None] + ahead, count)
    inside = tf.equal(tf.gather(tf.pad(owners, [[0, 1]], constant_values=-1), places), owners[:, None])
    following = tf.where(inside, tf.gather(tf.concat([found.values, [""]], 0), places), "\n")
    runs = [tf.as_string(tf.gather(rows, owners))]
    for word in tf.unstack(following, MAX_TERM_WORDS, axis=1):
        runs.append(tf.strings.join([runs[-1], word], " "))
    as_written = tf.reshape(tf.stack(runs[1:], axis=1), [-1])
    distinct, ids = tf.unique(tf.concat([keys, as_written, tf.strings.lower(as_written, "utf-8")], 0))
    terms = tf.size(keys)
    term_of = tf.math.unsorted_segment_min(tf.range(terms), ids[:terms], tf.size(distinct))
    exact, lowered = tf.unstack(tf.reshape(tf.gather(term_of, ids[terms:]), [2, count, MAX_TERM_WORDS]), 2)
    matches = tf.where(exact < terms, exact, lowered)

    lengths = tf.reduce_max(tf.where(matches < terms, ahead + 1, 0), axis=1)
    behind = tf.gather(tf.pad(lengths, [[MAX_TERM_WORDS, 0]]), tf.range(count)[:, None] + ahead)
    starts = tf.where((lengths > 0) & tf.reduce_all(behind <= MAX_TERM_WORDS - ahead, axis=1))[:, 0]
    chosen = tf.gather(tf.gather(matches, starts), tf.gather(lengths, starts) - 1, batch_dims=1)
    return tf.gather(targets, chosen), tf.gather(owners, starts)


def _words(texts: tf.Tensor) -> tf.RaggedTensor:
    # Korean writes particles onto its nouns, so a term may end after any syllable.
    texts = tf.strings.regex_replace(tensorflow_text.normalize_utf8(texts, "NFC"), "’", "'")
    return words(texts, UNSPACED + r"\p{Hangul}")[0]
