"""The rules of text/inflection.py as TensorFlow ops. That file explains them, and is easier to read."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.chunks import take_rows
from keras_transformer.engines.tensorflow.parts import characters, cut_at, indices, look_up, matches, replace
from keras_transformer.languages.tags import primary
from keras_transformer.text import inflection as rules
from keras_transformer.text.inflection import Changes, Form

_AS_IT_IS = "= ="  # This stands for no ending, and leads to the word itself after its inner changes.


class Forms(NamedTuple):
    """Other forms of some words, in one list. A word's are together, the nearest first."""

    texts: tf.Tensor
    needs_verb: tf.Tensor
    owners: tf.Tensor


class Inflector:
    """The rules for some languages. In a tensor, a language is its `number`."""

    def __init__(self, languages: Iterable[str | None]) -> None:
        self._languages = sorted({primary(one) for one in languages if one and rules.endings(one)})

    def number(self, language: str | None) -> int:
        """It is -1 if the language has no rules."""
        code = primary(language or "")
        return self._languages.index(code) if code in self._languages else -1

    def is_german(self, language: tf.Tensor) -> tf.Tensor:
        return tf.equal(language, self.number("de")) & (language >= 0)

    def dictionary_forms(self, words: tf.Tensor, language: tf.Tensor) -> Forms:
        language = tf.where(matches(words, rules.UNINFLECTED), -1, language)
        return self._rewritten(words, language, rules.endings, rules.INNER_CHANGES)

    def inflected_forms(self, terms: tf.Tensor, language: tf.Tensor) -> Forms:
        """A term's own forms are not together here."""
        count, first = tf.size(terms), replace(terms, "(?s) .*", "")
        words, rests = tf.concat([terms, first], 0), replace(terms, "^[^ ]*", "")
        found = self._rewritten(words, tf.tile(language, [2]), rules.inflected_endings, rules.WITH_UMLAUT)
        texts = found.texts + tf.gather(tf.concat([tf.zeros_like(terms), rests], 0), found.owners)
        owners = tf.concat([tf.range(count), found.owners % count], 0)
        return Forms(tf.concat([terms, texts], 0), tf.zeros_like(owners, "bool"), owners)

    def _rewritten(
        self,
        words: tf.Tensor,
        language: tf.Tensor,
        table_of: Callable[[str], dict[str, list[Form]]],
        steps: Changes,
    ) -> Forms:
        table = {_AS_IT_IS: [Form("")]}
        for number, code in enumerate(self._languages):
            table |= {f"{number} {ending}": forms for ending, forms in table_of(code).items()}
        versions = [words]
        for changes in steps if "de" in self._languages else ():
            versions.append(versions[-1])
            for pattern, replacement in changes:
                versions[-1] = replace(versions[-1], pattern, replacement)
        stacked = tf.stack(versions, axis=1)
        is_own = tf.equal(tf.range(len(versions)), 0) & (language >= 0)[:, None]
        is_changed = self.is_german(language)[:, None] & tf.not_equal(stacked, words[:, None])

        # Each version is cut in every place. A size of -1 stands for the version itself.
        sizes = tf.range(-1, rules.LONGEST_ENDING + 1)
        wanted = is_changed[:, :, None] | (is_own[:, :, None] & (sizes >= 0))
        places = tf.cast(tf.where(wanted & (sizes <= characters(stacked)[:, :, None])), "int32")
        owners, texts, size = places[:, 0], tf.gather_nd(stacked, places[:, :2]), places[:, 2] - 1
        heads, tails = cut_at(texts, characters(texts) - tf.maximum(size, 0))
        keys = tf.strings.join(
            [tf.as_string(tf.gather(language, owners)), tf.strings.lower(tails, "utf-8")], " "
        )
        entry = look_up({key: index for index, key in enumerate(table)}, tf.where(size < 0, _AS_IT_IS, keys))
        entry, heads, owners = take_rows((entry, heads, owners), indices(entry >= 0))

        starts = tf.constant([0, *accumulate(map(len, table.values()))])
        own = tf.ragged.range(
            tf.gather(starts, entry), tf.gather(starts, entry + 1), row_splits_dtype="int32"
        )
        endings, needs_verb = (
            tf.gather(tf.constant(column), own.values)
            for column in zip(*(form for forms in table.values() for form in forms), strict=True)
        )
        heads, owners = take_rows((heads, owners), own.value_rowids())
        found = Forms(heads + endings, needs_verb, owners)
        return take_rows(found, indices(matches(found.texts, rules.LONG_ENOUGH)))
