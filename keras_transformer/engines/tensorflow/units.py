"""The rules of text/units.py as TensorFlow ops. That file explains them, and is easier to read.

A `Name` is one number here, `2 * unit + plural`, and -1 is none.
"""

import numpy as np
import tensorflow as tf

from keras_transformer.engines.tensorflow.directions import GraphDirections
from keras_transformer.engines.tensorflow.parts import Parts, any_by, following, look_up, matches
from keras_transformer.text.units import LETTERS, NUMBER, QUANTITIES, UNITS, Name, known_names, written_names

_SAME_QUANTITY = np.equal.outer(QUANTITIES, QUANTITIES)


def with_kept_units(
    sentences: tf.Tensor,
    translations: tf.Tensor,
    wanted: tf.Tensor,
    direction: tf.Tensor,
    directions: GraphDirections,
) -> tf.Tensor:
    wanted &= matches(sentences, f"(?s).*(?:{NUMBER}).*")
    languages = list(dict.fromkeys((*directions.sources, *directions.targets)))

    def run() -> tf.Tensor:
        source, target = (
            of(direction, languages.index) for of in (directions.of_source, directions.of_target)
        )
        count = tf.size(sentences)
        texts = tf.where(tf.concat([wanted, wanted], 0), tf.concat([sentences, translations], 0), "")
        parts = Parts.around(texts, LETTERS)
        names, is_long = _names(parts, tf.concat([source, target], 0), languages)
        slots = tf.where(names >= 0, parts.rows * len(UNITS) + names // 2, -1)
        present = any_by(names >= 0, slots, 2 * count * len(UNITS))
        ours, theirs = tf.unstack(tf.reshape(present, [2, count, len(UNITS)]), 2)
        swapped = ~theirs & tf.reduce_any((theirs & ~ours)[:, None] & _SAME_QUANTITY, axis=2)

        table = [
            [written_names(one).get(Name(n // 2, bool(n % 2)), "") for n in range(2 * len(UNITS))]
            for one in languages
        ]
        rows, name = parts.rows % count, tf.maximum(names, 0)
        written = tf.gather_nd(table, tf.stack([tf.gather(target, rows), name], axis=1))
        changes = (
            (names >= 0)
            & tf.gather_nd(swapped, tf.stack([rows, name // 2], axis=1))
            & tf.not_equal(written, "")
        )
        swallowed = following(changes & is_long, False, -1) | following(changes & is_long, False, -2)
        values = tf.where(changes, written, tf.where(swallowed, "", parts.values))
        return tf.where(wanted, parts.join(values, values)[:count], sentences)

    return tf.cond(tf.reduce_any(wanted), run, lambda: sentences)


def _names(parts: Parts, language: tf.Tensor, languages: list[str | None]) -> tuple[tf.Tensor, tf.Tensor]:
    """The name that begins at each part, and whether it has two words."""
    known = {
        f"{index} {text}": 2 * name.unit + name.plural
        for index, one in enumerate(languages)
        for text, name in known_names(one).items()
    }
    small = tf.strings.lower(parts.values, "utf-8")
    one_word = tf.strings.join([tf.as_string(tf.gather(language, parts.rows)), small], " ")
    two_words = tf.strings.join([one_word, following(small, ""), following(small, "", 2)])
    short, long = tf.split(look_up(known, tf.concat([one_word, two_words], 0)), 2)
    is_long = parts.is_span & (long >= 0) & tf.equal(following(parts.rows, -1, 2), parts.rows)
    begins = parts.is_span & ~following(is_long, False, -2)
    return tf.where(begins, tf.where(is_long, long, short), -1), is_long
