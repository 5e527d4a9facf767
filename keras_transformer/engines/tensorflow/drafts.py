"""From sentences to drafts, with the second attempts of text/terms.py, text/coverage.py and text/units.py.

Every attempt is a turn of one loop, so that the graph holds the search only once.
"""

import re
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.alignment import Aligner
from keras_transformer.engines.tensorflow.casing import recased
from keras_transformer.engines.tensorflow.chunks import put_rows, take_rows
from keras_transformer.engines.tensorflow.glossary import TermFinder
from keras_transformer.engines.tensorflow.guidance import Examples
from keras_transformer.engines.tensorflow.inflection import Inflector
from keras_transformer.engines.tensorflow.parts import (
    Parts,
    characters,
    indices,
    loop,
    matches,
    order_of,
    replace,
    traced,
)
from keras_transformer.engines.tensorflow.scorer import Scorer
from keras_transformer.engines.tensorflow.searcher import Found, RowOptions, Searcher
from keras_transformer.engines.tensorflow.stand_ins import Attempts, Glossaries, Protected, Wanted, protect
from keras_transformer.engines.tensorflow.terms import Drafted, TermChecker, with_terms_shown
from keras_transformer.engines.tensorflow.text import clauses, halved, one_line
from keras_transformer.engines.tensorflow.units import with_kept_units
from keras_transformer.engines.tensorflow.wrapping import unwrapped
from keras_transformer.inference.options import trusted_length
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text import coverage
from keras_transformer.text.patterns import END
from keras_transformer.text.protection import is_english, rules_for, small_letters
from keras_transformer.text.sentences import LEAD


class Drafts(NamedTuple):
    """Sentences, and the model's translations of them, which still have their stand-ins."""

    text: tf.Tensor
    row: tf.Tensor  # The paragraph that it belongs to.
    protected: Protected
    found: Found


class _Progress(NamedTuple):
    """What is left to do for each sentence."""

    origin: tf.Tensor  # The index of the sentence that it is, or is a part of.
    pending: tf.Tensor
    cuts_left: tf.Tensor
    label: tf.Tensor
    reworded: tf.Tensor  # If it is not "", the next attempt translates the label and this.
    attempts: Attempts


class Drafter:
    """What `CpuEngine` does between splitting and restoring."""

    def __init__(self, info: ModelInfo, searcher: Searcher, scorer: Scorer, aligner: Aligner) -> None:
        source, target = scorer.source, scorer.target
        self._info, self._source, self._target = info, source, target
        self._searcher, self._scorer, self._directions = searcher, scorer, source.directions
        self._rules, self._eos_id = rules_for(info.tokenizer, info.target_tokenizer), info.config.eos_id
        self._finder = TermFinder(Inflector([*self._directions.sources, *self._directions.targets]))
        self._checker = TermChecker(self._finder, aligner, scorer, self._directions)
        self._protected = traced(self._protect)
        self._with_stand_ins = traced(lambda protected, texts: protected.with_stand_ins(texts, self._rules))

    def draft(self, sentences: Parts, paragraphs: RowOptions, examples: Examples) -> Drafts:
        """`paragraphs` has the options of each row of `sentences`. A sentence may become several."""
        texts, count = sentences.values, tf.size(sentences.values)

        def attempt(firsts: Drafts, drafts: Drafts, progress: _Progress) -> tuple[Drafts, Drafts, _Progress]:
            pending = indices(progress.pending)
            own, before = take_rows((drafts, progress), pending)
            own, after = self._attempt(own, before, paragraphs, examples)
            firsts, drafts = (self._as_wide_as(one, own) for one in (firsts, drafts))
            own, uncut = self._as_wide_as(own, drafts), indices(before.cuts_left >= coverage.MOST_CUTS)
            drafts, progress = put_rows((drafts, progress), (own, after), pending)
            firsts = put_rows(firsts, *take_rows((own, before.origin), uncut))._replace(text=texts)
            parts = Parts.split(drafts.text, END)  # A sentence that is to be cut has the place marked.
            drafts, progress = take_rows((drafts, progress), parts.rows)
            return firsts, drafts._replace(text=parts.values), progress

        nothing, everything = tf.zeros_like(texts), tf.ones([count], "bool")
        options, cuts = paragraphs.of_sentences(texts, sentences.rows), tf.fill([count], coverage.MOST_CUTS)
        blank = Drafts(texts, sentences.rows, Protected.plain(texts), Found.blank(options))
        progress = _Progress(tf.range(count), everything, cuts, nothing, nothing, Attempts.plain(count))
        firsts, drafts, progress = loop(
            lambda *state: tf.reduce_any(state[2].pending), attempt, blank, blank, progress
        )
        was_cut = tf.size(drafts.text) > count
        drafts = tf.cond(was_cut, lambda: self._better_parts(firsts, drafts, progress.origin), lambda: drafts)
        return self._with_stress(drafts, tf.gather(paragraphs.direction, drafts.row))

    def examples(
        self, sources: tf.Tensor, targets: tf.Tensor, rows: tf.Tensor, options: RowOptions
    ) -> Examples:
        """`options` are those of the texts that `rows` counts. An example in capitals is left out."""
        own, no_terms = options.of_sentences(sources, rows), tf.zeros_like(options.glossary)
        found, _ = self._protected(own, no_terms, rows, Attempts.plain(tf.size(rows)))
        source = self._source.prompted(found.text, own.direction)
        target = self._target.encode(self._with_stand_ins(found, targets))
        return Examples.of(source, target, found.text, rows, ~found.capitals)

    def _protect(
        self, options: RowOptions, lines: tf.Tensor, rows: tf.Tensor, attempts: Attempts
    ) -> tuple[Protected, Wanted]:
        """Sentence i has the glossary `lines[rows[i]]`. One with a target prefix keeps its case."""
        direction, recase = options.direction, tf.equal(options.target_prefix, "")
        english = self._directions.of_source(direction, is_english)
        language = self._directions.of_source(direction, self._finder.inflector.number)
        glossaries = Glossaries(self._finder, lines, rows, language, attempts)
        found, terms = protect(options.text, options.protect, recase, english, self._rules, glossaries)
        wanted = options.protect & recase & ~found.capitals
        after_prefix = tf.not_equal(self._source.prefixes(direction), "")
        text, unstressed = recased(
            found.text, wanted, after_prefix, self._source.tokenizer, self._info.tokenizer.costs
        )
        return found._replace(text=text, unstressed=unstressed), terms

    def _as_wide_as(self, drafts: Drafts, other: Drafts) -> Drafts:
        return drafts._replace(found=drafts.found.widened(other.found.width, self._eos_id))

    def _better_parts(self, firsts: Drafts, parts: Drafts, origin: tf.Tensor) -> Drafts:
        """The parts of each sentence, or its first draft where too much of those is uncovered."""
        count = tf.size(firsts.text)
        sizes = tf.where(parts.found.truncated, characters(parts.text), 0)
        uncovered = tf.cast(tf.math.unsorted_segment_sum(sizes, origin, count), "float64")
        stands = uncovered > coverage.MOST_UNCOVERED * tf.cast(characters(firsts.text), "float64")
        both = tf.nest.map_structure(lambda *columns: tf.concat(columns, 0), firsts, parts)
        kept = indices(tf.concat([stands, ~tf.gather(stands, origin)], 0))
        origins = tf.gather(tf.concat([tf.range(count), origin], 0), kept)
        return take_rows(both, tf.gather(kept, order_of(origins)))

    def _attempt(
        self, old: Drafts, progress: _Progress, paragraphs: RowOptions, examples: Examples
    ) -> tuple[Drafts, _Progress]:
        """Search once. A first attempt that lacks a term is repeated with more force, and not checked."""
        options, label = paragraphs.of_sentences(old.text, old.row), progress.label
        is_second, is_copy = tf.not_equal(progress.reworded, ""), is_lead(old.text, options.split)
        plain = options._replace(
            text=tf.where(is_copy, "", tf.where(options.split, unwrapped(old.text), old.text))
        )
        protected, terms = self._protected(plain, paragraphs.glossary, old.row, progress.attempts)
        protected, has_terms = (
            protected._replace(copied=protected.copied | is_copy),
            tf.size(terms.owners) > 0,
        )
        given = tf.cond(has_terms, lambda: with_terms_shown(protected.text, terms), lambda: protected.text)
        text = tf.where(is_second, progress.reworded, given)
        prefixes = self._with_stand_ins(protected, options.target_prefix)
        options = options._replace(text=label + text, target_prefix=prefixes)
        found = self._searcher.search(options, terms, protected, (examples, old.row))
        found = self._with_capitals(options, found)

        best = found.translations[:, 0]
        drafted = Drafted(protected.text, options.direction, best, found.best_ids)
        check = partial(self._checker.next_attempts, drafted, terms, progress.attempts)
        lacks_terms, attempts = tf.cond(has_terms, check, lambda: (tf.zeros_like(is_copy), progress.attempts))
        repeats, source = lacks_terms & ~is_second, self._source.prompted(options.text, options.direction)

        # Whoever limits the length, draws a sample or forbids splitting wants the model as it is.
        checked = options.split & options.protect & (source.lengths > 0) & ~repeats
        checked &= tf.equal(options.max_length, 0) & tf.equal(options.temperature, 0)
        pieces = source.lengths - self._source.prompt_lengths(options.direction)
        is_long = 2 * pieces > trusted_length(self._info)
        stops_short = is_long & matches(options.text, coverage.FINISHED) & matches(best, coverage.UNFINISHED)
        incomplete = found.truncated | (checked & stops_short)
        suspect = checked & ~incomplete & (is_second | self._is_suspect(options, found))
        incomplete |= self._scorer.is_uncovered(
            one_line(text), label, options.direction, found.best_ids, suspect
        )
        kept = with_kept_units(given, best, checked, options.direction, self._directions)
        swapped = tf.not_equal(kept, given)

        found = found._replace(truncated=incomplete)
        has_label = tf.equal(label, "") | matches(best, f"(?s){re.escape(coverage.LABEL)}.*")
        is_better = is_second & ~incomplete & ~swapped & has_label & ~lacks_terms
        found = tf.cond(
            tf.reduce_any(is_second),
            lambda: self._after_second(old.found, found, label, is_second, is_better),
            lambda: found,
        )
        may_cut = checked & ~is_second & incomplete & (progress.cuts_left > 0)
        texts = tf.cond(tf.reduce_any(may_cut), lambda: _cut(old.text, may_cut, is_long), lambda: old.text)
        is_cut = tf.not_equal(texts, old.text)
        again = checked & ~is_second & ~is_cut & (incomplete | swapped)
        return Drafts(texts, old.row, protected, found), _Progress(
            progress.origin,
            is_cut | again | repeats,
            progress.cuts_left - tf.cast(~repeats, "int32"),
            tf.where(again & incomplete, coverage.LABEL, ""),
            tf.where(again, one_line(kept), ""),
            Attempts(*(tf.where(is_cut[:, None], tf.zeros_like(one), one) for one in attempts)),
        )

    def _with_capitals(self, options: RowOptions, found: Found) -> Found:
        letters_of = partial(small_letters, self._info.target_tokenizer)
        if not any(map(letters_of, self._directions.targets)):
            return found
        letters = self._directions.of_target(options.direction, letters_of)
        chosen = self._scorer.choose_letters(options.text, found.translations, options.direction, letters)
        return found._replace(translations=chosen)

    def _is_suspect(self, options: RowOptions, found: Found) -> tf.Tensor:
        sources, direction = one_line(options.text), options.direction
        usual_ratio = self._directions.of_target(direction, coverage.usual_length)
        usual_ratio /= self._directions.of_source(direction, coverage.usual_length)
        written, given = (
            tf.cast(tf.maximum(characters(texts), 1), "float32")
            for texts in (found.translations[:, 0], sources)
        )
        oddness = tf.math.log(written / (given * usual_ratio))
        length = tf.reduce_sum(tf.cast(tf.not_equal(found.best_ids, self._eos_id), "float32"), axis=1)
        mean_log_prob = found.scores[:, 0] * ((6 + length) / 6) ** options.length_penalty / (length + 1)
        doubt = tf.where(matches(sources, coverage.HAS_DOUBTFUL_END), coverage.DOUBTFUL_END, 0.0)
        return tf.maximum(oddness, -oddness) - coverage.DOUBT * mean_log_prob + doubt > coverage.SUSPECT

    def _after_second(
        self, old: Found, new: Found, label: tf.Tensor, is_second: tf.Tensor, is_better: tf.Tensor
    ) -> Found:
        """A second attempt counts, without its label, only where it `is_better`."""
        bare = replace(new.translations, f"^{re.escape(coverage.LABEL)}", "", replace_global=False)
        texts = tf.where(tf.equal(label, "")[:, None], new.translations, bare)
        ids = self._target.encode(texts[:, 0]).ids[:, : self._target.limit].to_tensor(self._eos_id)
        options = new._replace(translations=texts, best_ids=ids, lost=old.lost), old, new
        widest = tf.reduce_max([one.width for one in options])
        choice = tf.where(is_better, 0, tf.where(is_second, 1, 2))
        return tf.nest.map_structure(
            lambda *each: tf.gather(tf.stack(each, axis=1), choice, batch_dims=1),
            *(one.widened(widest, self._eos_id) for one in options),
        )

    def _with_stress(self, drafts: Drafts, direction: tf.Tensor) -> Drafts:
        texts, protected = drafts.found.translations, drafts.protected
        best = self._scorer.restore_stress(protected.text, protected.unstressed, direction, texts[:, 0])
        # The last alternative repeats, so the best may stand in several columns.
        texts = tf.where(tf.equal(texts, texts[:, :1]), best[:, None], texts)
        return drafts._replace(found=drafts.found._replace(translations=texts))


def is_lead(texts: tf.Tensor, split: tf.Tensor) -> tf.Tensor:
    return split & matches(texts, LEAD)


def _cut(texts: tf.Tensor, wanted: tf.Tensor, is_long: tf.Tensor) -> tf.Tensor:
    """Put `END` between the halves of each `wanted` sentence that has several clauses, or is long."""
    has_clauses = tf.not_equal(clauses(texts), texts)
    return halved(texts, wanted & (has_clauses | is_long), has_clauses)
