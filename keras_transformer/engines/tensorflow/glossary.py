"""Finding a glossary's terms in sentences, as text/glossary.py does."""

from functools import partial
from typing import NamedTuple

import tensorflow as tf
import tensorflow_text

from keras_transformer.engines.tensorflow.chunks import take_rows
from keras_transformer.engines.tensorflow.inflection import Inflector
from keras_transformer.engines.tensorflow.parts import first_by, indices, matches, padded, replace, traced
from keras_transformer.engines.tensorflow.text import one_line, words
from keras_transformer.text import patterns
from keras_transformer.text.glossary import MAX_TERM_WORDS
from keras_transformer.text.inflection import INFINITIVE
from keras_transformer.text.patterns import INVISIBLE
from keras_transformer.text.protection import CLOSE, OPEN


class Occurrences(NamedTuple):
    """Where terms stand, in bytes, with their entries and their sentences."""

    starts: tf.Tensor
    ends: tf.Tensor
    sources: tf.Tensor
    targets: tf.Tensor
    is_inflected: tf.Tensor
    owners: tf.Tensor


class TermFinder:
    """`find(marked, rows, glossaries, language)`: sentence i has the glossary `glossaries[rows[i]]`."""

    def __init__(self, inflector: Inflector) -> None:
        self.inflector = inflector
        self.find = traced(partial(_find, inflector))


def _find(
    inflector: Inflector, marked: tf.Tensor, rows: tf.Tensor, glossaries: tf.Tensor, language: tf.Tensor
) -> Occurrences:
    lines = tf.strings.split(glossaries, "\n")
    sources = tensorflow_text.normalize_utf8(replace(lines.values, r"(?s)\t.*", ""), "NFC")
    targets = one_line(replace(lines.values, r"(?s)^[^\t]*\t?([^\t]*).*", r"\1"))
    in_terms = _words(sources)[0]
    labels = tf.where(tf.equal(targets, ""), "-", tf.as_string(lines.value_rowids()))  # No row has "-".
    keys = tf.strings.join([labels, tf.strings.reduce_join(in_terms, axis=1, separator=" ")], " ")
    of_verbs = tf.where(matches(targets, INFINITIVE), labels, "-")
    known = [
        _key(tf.gather(own, in_terms.value_rowids()), in_terms.values, tf.constant(is_verb))
        for own, is_verb in ((labels, False), (of_verbs, True))
    ]

    # Every run of words is looked up at once. One that crosses a sentence's end holds a line break.
    found, word_starts, word_ends = _words(marked)
    owners, count, ahead = (
        tf.cast(found.value_rowids(), "int32"),
        tf.size(found.values),
        tf.range(MAX_TERM_WORDS),
    )
    places = tf.minimum(tf.range(count)[:, None] + ahead, count)
    inside = tf.equal(tf.gather(tf.pad(owners, [[0, 1]], constant_values=-1), places), owners[:, None])
    own_labels = tf.as_string(tf.gather(rows, owners))
    plain = _dictionary_forms(
        inflector, found.values, tf.gather(language, owners), own_labels, tf.concat(known, 0)
    )
    versions = padded(tf.stack([found.values, plain]), 1, "")
    runs = [tf.stack([own_labels, own_labels])]
    for word in tf.unstack(
        tf.where(inside, tf.gather(versions, places, axis=1), "\n"), MAX_TERM_WORDS, axis=2
    ):
        runs.append(tf.strings.join([runs[-1], word], " "))
    with_case = tf.reshape(tf.stack(runs[1:], axis=2), [-1])
    distinct, ids = tf.unique(tf.concat([keys, with_case, tf.strings.lower(with_case, "utf-8")], 0))
    terms = tf.size(keys)
    term_of = first_by(ids[:terms], tf.size(distinct))
    exact, lowered = tf.unstack(tf.reshape(tf.gather(term_of, ids[terms:]), [2, 2, count, MAX_TERM_WORDS]), 2)
    as_written, inflected = tf.unstack(tf.where(exact < terms, exact, lowered), 2)
    entries = tf.where(as_written < terms, as_written, inflected)

    lengths = tf.reduce_max(tf.where(entries < terms, ahead + 1, 0), axis=1)
    behind = tf.gather(tf.pad(lengths, [[MAX_TERM_WORDS, 0]]), tf.range(count)[:, None] + ahead)
    firsts = tf.where((lengths > 0) & tf.reduce_all(behind <= MAX_TERM_WORDS - ahead, axis=1))[:, 0]
    lengths, owners = tf.gather(lengths, firsts), tf.gather(owners, firsts)
    chosen, literal = (
        tf.gather(tf.gather(one, firsts), lengths - 1, batch_dims=1) for one in (entries, as_written)
    )
    starts = tf.cast(tf.gather(word_starts.values, firsts), "int32")
    ends = tf.cast(tf.gather(word_ends.values, tf.cast(firsts, "int32") + lengths - 1), "int32")
    sources, targets = take_rows((sources, targets), chosen)
    return _outside_spans(marked, Occurrences(starts, ends, sources, targets, literal >= terms, owners))


def _key(labels: tf.Tensor, texts: tf.Tensor, is_verb: tf.Tensor) -> tf.Tensor:
    return tf.strings.join([labels, tf.where(is_verb, " verb ", " any "), tf.strings.lower(texts, "utf-8")])


def _dictionary_forms(
    inflector: Inflector, texts: tf.Tensor, language: tf.Tensor, labels: tf.Tensor, known: tf.Tensor
) -> tf.Tensor:
    """For each word, the first form whose key is `known`, or else the word itself."""
    forms, needs_verb, owners = inflector.dictionary_forms(texts, language)
    _, ids = tf.unique(tf.concat([known, _key(tf.gather(labels, owners), forms, needs_verb)], 0))
    is_known = ids[tf.size(known) :] <= tf.reduce_max(ids[: tf.size(known)])
    first = first_by(tf.where(is_known, owners, -1), tf.size(texts))
    return tf.gather(
        tf.concat([forms, texts], 0), tf.minimum(first, tf.size(forms) + tf.range(tf.size(texts)))
    )


def _outside_spans(marked: tf.Tensor, found: Occurrences) -> Occurrences:
    """Each with the marks of its spans, and without those that begin or end inside one."""
    # All sentences' bytes in one row, each sentence followed by a space.
    joined = tf.strings.join([" ", tf.strings.reduce_join(marked, separator=" "), " "])
    places = tf.range(tf.strings.length(joined))
    data = tf.strings.substr(joined, places, tf.ones_like(places))
    opens, closes = (tf.cast(tf.equal(data, mark), "int32") for mark in (OPEN, CLOSE))
    depth = tf.cumsum(opens - closes, exclusive=True)
    offsets = 1 + tf.gather(tf.cumsum(tf.strings.length(marked) + 1, exclusive=True), found.owners)
    starts = found.starts - tf.gather(opens, offsets + found.starts - 1)
    ends = found.ends + tf.gather(closes, offsets + found.ends)
    outside = tf.equal(tf.gather(depth, offsets + starts) + tf.gather(depth, offsets + ends), 0)
    return take_rows(found._replace(starts=starts, ends=ends), indices(outside))


def _words(texts: tf.Tensor) -> tuple[tf.RaggedTensor, ...]:
    found, starts, ends = words(texts, patterns.TERM_BOUNDARIES)
    spelled = replace(replace(found.values, "’", "'"), f"[{INVISIBLE}]", "")
    return found.with_values(spelled), starts, ends
