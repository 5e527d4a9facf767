"""Sentences and examples as the model is to read them: with stand-ins, and in ordinary case."""

import tensorflow as tf

from keras_transformer.engines.tensorflow.casing import recased
from keras_transformer.engines.tensorflow.chunks import take_rows
from keras_transformer.engines.tensorflow.glossary import TermFinder
from keras_transformer.engines.tensorflow.guidance import Examples
from keras_transformer.engines.tensorflow.inflection import Inflector
from keras_transformer.engines.tensorflow.searcher import RowOptions
from keras_transformer.engines.tensorflow.stand_ins import Attempts, Glossaries, Protected, Wanted, protect
from keras_transformer.engines.tensorflow.tokenizer import SourceEncoder, TextEncoder
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text.protection import is_english, rules_for

_TEXTS, _FLAGS, _NUMBERS = (tf.TensorSpec([None], kind) for kind in ("string", "bool", "int32"))
_TEXT_TABLE, _NUMBER_TABLE = (tf.TensorSpec([None, None], kind) for kind in ("string", "int32"))


class Protector:
    """Each of its larger parts is traced once, and shared by all signatures."""

    def __init__(self, info: ModelInfo, source: SourceEncoder, target: TextEncoder) -> None:
        self._source, self._target, self._directions = source, target, source.directions
        self._rules, self._costs = rules_for(info.tokenizer, info.target_tokenizer), info.tokenizer.costs
        self.finder = TermFinder(Inflector([*self._directions.sources, *self._directions.targets]))
        sentences = [_TEXTS, _FLAGS, _FLAGS, _NUMBERS]
        glossaries = [_TEXTS, _NUMBERS, Attempts(_NUMBER_TABLE, _TEXT_TABLE)]
        self._without_terms, self._with_terms, self._recased, self.with_stand_ins = (
            tf.function(function, input_signature=specs, autograph=False)
            for function, specs in (
                (
                    lambda texts, wanted, recase, direction: self._protect(
                        texts, wanted, recase, direction, None
                    )[0],
                    sentences,
                ),
                (self._protect_with_terms, [*sentences, *glossaries]),
                (self._recase, [_TEXTS, _FLAGS, _NUMBERS]),
                (self._put_stand_ins, [_TEXT_TABLE, _TEXTS]),
            )
        )

    def protect(self, texts: tf.Tensor, options: RowOptions) -> Protected:
        return self._without_terms(texts, *_settings(options))

    def with_terms(
        self, texts: tf.Tensor, options: RowOptions, lines: tf.Tensor, rows: tf.Tensor, attempts: Attempts
    ) -> tuple[Protected, Wanted]:
        """Sentence i has the glossary `lines[rows[i]]`."""
        return self._with_terms(texts, *_settings(options), lines, rows, attempts)

    def examples(
        self, sources: tf.Tensor, targets: tf.Tensor, rows: tf.Tensor, options: RowOptions
    ) -> Examples:
        """`options` are those of the texts that `rows` counts. An example in capitals is left out."""
        wanted, recase, direction = take_rows(_settings(options), rows)
        found = self._without_terms(sources, wanted, recase, direction)
        target = self._target.encode(self.with_stand_ins(found.originals, targets))
        return Examples.of(
            self._source.prompted(found.text, direction), target, found.text, rows, ~found.capitals
        )

    def _protect_with_terms(
        self,
        texts: tf.Tensor,
        wanted: tf.Tensor,
        recase: tf.Tensor,
        direction: tf.Tensor,
        lines: tf.Tensor,
        rows: tf.Tensor,
        attempts: Attempts,
    ) -> tuple[Protected, Wanted]:
        language = self._directions.of_source(direction, self.finder.inflector.number)
        return self._protect(
            texts, wanted, recase, direction, Glossaries(self.finder, lines, rows, language, attempts)
        )

    def _protect(
        self,
        texts: tf.Tensor,
        wanted: tf.Tensor,
        recase: tf.Tensor,
        direction: tf.Tensor,
        glossaries: Glossaries | None,
    ) -> tuple[Protected, Wanted]:
        english = self._directions.of_source(direction, is_english)
        found, terms = protect(texts, wanted, recase, english, self._rules, glossaries)
        text, unstressed = self._recased(found.text, wanted & recase & ~found.capitals, direction)
        return found._replace(text=text, unstressed=unstressed), terms

    def _recase(
        self, texts: tf.Tensor, wanted: tf.Tensor, direction: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        after_prefix = tf.not_equal(self._source.prefixes(direction), "")
        return recased(texts, wanted, after_prefix, self._source.tokenizer, self._costs)

    def _put_stand_ins(self, originals: tf.Tensor, translations: tf.Tensor) -> tf.Tensor:
        return (
            Protected.plain(translations)
            ._replace(originals=originals)
            .with_stand_ins(translations, self._rules)
        )


def _settings(options: RowOptions) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Whether each row is protected, whether its case may change, and its direction."""
    return options.protect, tf.equal(options.target_prefix, ""), options.direction
