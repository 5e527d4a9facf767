"""Lines, words and sentences, as TensorFlow ops."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow_text.python.ops.regex_split_ops import gen_regex_split_ops

from keras_transformer.engines.tensorflow.parts import (
    Parts,
    characters,
    cut_at,
    loop,
    matches,
    replace,
    traced,
)
from keras_transformer.engines.tensorflow.wrapping import shield_continued_lines
from keras_transformer.text import patterns
from keras_transformer.text import sentences as rules
from keras_transformer.text.patterns import BREAK, END, SHIELD, SPACE, UNSPACED

_NOWHERE = 2**62
_PLACES = 2**20  # This is more than a text has characters.


def one_line(texts: tf.Tensor) -> tf.Tensor:
    spaced = replace(texts, rf"[{BREAK}]+", " ")
    return replace(spaced, patterns.OUTER_SPACE, "")


def words(texts: tf.Tensor, single: str = UNSPACED) -> tuple[tf.RaggedTensor, ...]:
    """Each text's words, with their starts and ends in bytes."""
    word = patterns.word(single)
    # The public function would add some hundred ops that check the result.
    *columns, splits = gen_regex_split_ops.regex_split_with_offsets(texts, rf"({word}|(?s:.))", f"({word})")
    return tuple(tf.RaggedTensor.from_row_splits(column, splits, validate=False) for column in columns)


def split_sentences(
    texts: tf.Tensor,
    wanted: tf.Tensor,
    too_long: Callable[[tf.Tensor], tf.Tensor],
    languages: Sequence[str | None] = (None,),
    language: tf.Tensor | None = None,
) -> Parts:
    """The leads and sentences of the `wanted` texts, and the others whole. They add up to the text.

    A sentence that is `too_long` is halved until its parts are not. Of several `languages`, each text has the
    one that `language` indexes.
    """
    texts = marked = replace(texts, f"[{END}{SHIELD}]", " ")
    for index, own_rules in enumerate(map(rules.abbreviations, languages)):
        if len(languages) == 1:
            marked = _mark(marked, own_rules, SHIELD)
        elif own_rules:
            own = tf.equal(language, index)
            marked = tf.where(own, _mark(tf.where(own, marked, ""), own_rules, SHIELD), marked)
    marked = _mark(shield_continued_lines(_mark(marked, rules.SHIELDED, SHIELD)), rules.ENDS, END)
    marked = tf.where(wanted, _mark(replace(marked, SHIELD, ""), rules.LEADS, END), texts)

    def halve(marked: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        parts = Parts.split(marked, END)
        long = tf.gather(wanted, parts.rows) & (characters(parts.values) > 1) & too_long(parts.values)

        has_long = tf.reduce_any(long)
        return tf.cond(
            has_long,
            lambda: parts.rejoin(halved(parts.values, long, tf.zeros_like(long)), END),
            lambda: marked,
        ), has_long

    marked, _ = loop(lambda _, has_cut: has_cut, halve, marked, tf.constant(True))
    return Parts.split(marked, END)


def clauses(sentences: tf.Tensor) -> tf.Tensor:
    """With `END` wherever a clause may end."""
    return _mark(sentences, [cut[:2] for cut in rules.CLAUSES], END)


@traced
def halved(sentences: tf.Tensor, wanted: tf.Tensor, only_clauses: tf.Tensor) -> tf.Tensor:
    """With `END` between the halves of each that is `wanted`."""
    count, sizes = tf.size(sentences), characters(sentences)
    for_clauses, for_others = (tf.where(own, sentences, "") for own in (wanted, wanted & ~only_clauses))
    marked = [
        _mark(for_clauses if cut in rules.CLAUSES else for_others, [cut[:2]], END) for cut in rules.CUTS
    ]
    parts = Parts.split(tf.concat(marked, 0), END)
    rows, (places, _) = parts.rows % count, parts.bounds("UTF8_CHAR")
    size, penalty = (
        tf.gather(sizes, rows),
        tf.gather([cut.penalty for cut in rules.CUTS], parts.rows // count),
    )
    costs = 100 * tf.maximum(2 * places - size, size - 2 * places) + penalty * size
    # A cost and its place are one number, so that the least also says where it is.
    keys = tf.cast(costs, "int64") * _PLACES + tf.cast(places, "int64")
    best = tf.math.unsorted_segment_min(keys, tf.where(parts.places > 0, rows, -1), count)
    places = tf.where(best < _NOWHERE, tf.cast(best % _PLACES, "int32"), sizes // 2)
    return tf.where(wanted, tf.strings.join(cut_at(sentences, places), END), sentences)


def _mark(texts: tf.Tensor, pairs: Sequence[tuple[str, str]], mark: str) -> tf.Tensor:
    for before, after in pairs:
        texts = replace(texts, f"({before})({after})", rf"\1{mark}\2")
    return texts


def with_signs(sentences: tf.Tensor, translations: tf.Tensor) -> tf.Tensor:
    """`translations` is `[sentences, N]`."""
    for has_sign, pattern, replacement in rules.SIGNS:
        translations = tf.where(
            matches(sentences, has_sign)[:, None], replace(translations, pattern, replacement), translations
        )
    return translations


def with_gaps(
    sentences: tf.Tensor, translations: tf.Tensor, keep_breaks: tf.Tensor, last: tf.Tensor
) -> tf.Tensor:
    """`translations` `[sentences, N]`, each followed by its sentence's breaks and tabs, or by a space."""
    gaps = replace(sentences, rf"(?s)^.*[^{SPACE}]", "")
    breaks = matches(gaps, rf"(?s).*[{rules.BREAK_OR_TAB}].*") & keep_breaks
    space = tf.where(last[:, None] | matches(translations, rules.NEEDS_NO_SPACE), "", " ")
    return tf.strings.join([translations, tf.where(breaks[:, None], gaps[:, None], space)])
