"""Sentences and examples as the model is to read them: with stand-ins, and in ordinary case."""

import tensorflow as tf

from keras_transformer.engines.tensorflow.casing import recased
from keras_transformer.engines.tensorflow.glossary import TermFinder
from keras_transformer.engines.tensorflow.guidance import Examples
from keras_transformer.engines.tensorflow.inflection import Inflector
from keras_transformer.engines.tensorflow.parts import traced
from keras_transformer.engines.tensorflow.searcher import RowOptions
from keras_transformer.engines.tensorflow.stand_ins import Attempts, Glossaries, Protected, Wanted, protect
from keras_transformer.engines.tensorflow.tokenizer import SourceEncoder, TextEncoder
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text.protection import is_english, rules_for


class Protector:
    """The graph holds its two larger parts once, for sentences and for examples."""

    def __init__(self, info: ModelInfo, source: SourceEncoder, target: TextEncoder) -> None:
        self._source, self._target, self._directions = source, target, source.directions
        self._rules, self._costs = rules_for(info.tokenizer, info.target_tokenizer), info.tokenizer.costs
        self.finder = TermFinder(Inflector([*self._directions.sources, *self._directions.targets]))
        self.protect = traced(self._protect)
        self.with_stand_ins = traced(lambda protected, texts: protected.with_stand_ins(texts, self._rules))

    def examples(
        self, sources: tf.Tensor, targets: tf.Tensor, rows: tf.Tensor, options: RowOptions
    ) -> Examples:
        """`options` are those of the texts that `rows` counts. An example in capitals is left out."""
        own, no_terms = options.of_sentences(sources, rows), tf.zeros_like(options.glossary)
        found, _ = self.protect(own, no_terms, rows, Attempts.plain(tf.size(rows)))
        source = self._source.prompted(found.text, own.direction)
        target = self._target.encode(self.with_stand_ins(found, targets))
        return Examples.of(source, target, found.text, rows, ~found.capitals)

    def _protect(
        self, options: RowOptions, lines: tf.Tensor, rows: tf.Tensor, attempts: Attempts
    ) -> tuple[Protected, Wanted]:
        """Sentence i has the glossary `lines[rows[i]]`. One with a target prefix keeps its case."""
        direction, recase = options.direction, tf.equal(options.target_prefix, "")
        english = self._directions.of_source(direction, is_english)
        language = self._directions.of_source(direction, self.finder.inflector.number)
        glossaries = Glossaries(self.finder, lines, rows, language, attempts)
        found, terms = protect(options.text, options.protect, recase, english, self._rules, glossaries)
        wanted = options.protect & recase & ~found.capitals
        after_prefix = tf.not_equal(self._source.prefixes(direction), "")
        text, unstressed = recased(found.text, wanted, after_prefix, self._source.tokenizer, self._costs)
        return found._replace(text=text, unstressed=unstressed), terms
