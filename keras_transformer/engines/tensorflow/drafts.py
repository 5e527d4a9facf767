"""From sentences to drafts, with the second attempts of text/terms.py, text/coverage.py and text/units.py.

Every attempt is a turn of one loop, so that the graph holds the search only once.
"""

import re
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.alignment import Aligner
from keras_transformer.engines.tensorflow.chunks import take_rows
from keras_transformer.engines.tensorflow.guidance import Examples
from keras_transformer.engines.tensorflow.parts import (
    Parts,
    characters,
    indices,
    loop,
    matches,
    order_of,
    replace,
)
from keras_transformer.engines.tensorflow.protector import Protector
from keras_transformer.engines.tensorflow.scorer import Scorer
from keras_transformer.engines.tensorflow.searcher import Found, RowOptions, Searcher
from keras_transformer.engines.tensorflow.stand_ins import Attempts, Protected
from keras_transformer.engines.tensorflow.terms import Drafted, TermChecker, with_terms_shown
from keras_transformer.engines.tensorflow.text import clauses, halved, one_line
from keras_transformer.engines.tensorflow.units import with_kept_units
from keras_transformer.engines.tensorflow.wrapping import unwrapped
from keras_transformer.inference.options import trusted_length
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text import coverage
from keras_transformer.text.patterns import END
from keras_transformer.text.protection import small_letters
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


class _Searched(NamedTuple):
    """Sentences after a search for each."""

    protected: Protected
    given: tf.Tensor  # The protected text with the terms that are shown.
    found: Found
    lacks_terms: tf.Tensor
    attempts: Attempts  # These are the next ones where it lacks terms.


class Drafter:
    """What `CpuEngine` does between splitting and restoring."""

    def __init__(self, info: ModelInfo, searcher: Searcher, scorer: Scorer, aligner: Aligner) -> None:
        source, target = scorer.source, scorer.target
        self._info, self._source, self._target = info, source, target
        self._searcher, self._scorer, self._directions = searcher, scorer, source.directions
        self.protector, self._eos_id = Protector(info, source, target), info.config.eos_id
        self._checker = TermChecker(self.protector.finder, aligner, scorer, self._directions)

    def draft(self, sentences: Parts, paragraphs: RowOptions, examples: Examples) -> Drafts:
        """`paragraphs` has the options of each row of `sentences`. A sentence may become several."""
        texts, count = sentences.values, tf.size(sentences.values)

        def attempt(firsts: Drafts, drafts: Drafts, progress: _Progress) -> tuple[Drafts, Drafts, _Progress]:
            pending, is_first_turn = indices(progress.pending), progress.cuts_left[0] >= coverage.MOST_CUTS
            own, own_progress = take_rows((drafts, progress), pending)
            own, own_progress = self._attempt(own, own_progress, paragraphs, examples)
            drafts, progress = tf.nest.map_structure(
                lambda old, new: tf.tensor_scatter_nd_update(old, pending[:, None], new),
                (self._as_wide_as(drafts, own), progress),
                (self._as_wide_as(own, drafts), own_progress),
            )
            firsts = tf.cond(is_first_turn, lambda: own._replace(text=texts), lambda: firsts)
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

    def _as_wide_as(self, drafts: Drafts, other: Drafts) -> Drafts:
        return drafts._replace(found=drafts.found.widened(other.found.width, self._eos_id))

    def _better_parts(self, firsts: Drafts, parts: Drafts, origin: tf.Tensor) -> Drafts:
        """The parts of each sentence, or its first draft where too much of those is uncovered."""
        count = tf.size(firsts.text)
        sizes = tf.where(parts.found.truncated, characters(parts.text), 0)
        uncovered = tf.cast(tf.math.unsorted_segment_sum(sizes, origin, count), "float64")
        stands = uncovered > coverage.MOST_UNCOVERED * tf.cast(characters(firsts.text), "float64")
        both = tf.nest.map_structure(
            lambda *columns: tf.concat(columns, 0), self._as_wide_as(firsts, parts), parts
        )
        kept = indices(tf.concat([stands, ~tf.gather(stands, origin)], 0))
        origins = tf.gather(tf.concat([tf.range(count), origin], 0), kept)
        return take_rows(both, tf.gather(kept, order_of(origins)))

    def _attempt(
        self, old: Drafts, progress: _Progress, paragraphs: RowOptions, examples: Examples
    ) -> tuple[Drafts, _Progress]:
        options, label = paragraphs.of_sentences(old.text, old.row), progress.label
        is_second = tf.not_equal(progress.reworded, "")
        searched = self._search_with_terms(options, old.row, progress, paragraphs.glossary, examples)
        protected, given, found = searched[:3]
        text = tf.where(is_second, progress.reworded, given)
        options = options._replace(text=tf.strings.join([label, text]))
        source = self._source.prompted(options.text, options.direction)

        # Whoever limits the length, draws a sample or forbids splitting wants the model as it is.
        checked = options.split & options.protect & (source.lengths > 0)
        checked &= tf.equal(options.max_length, 0) & tf.equal(options.temperature, 0)
        pieces = source.lengths - self._source.prompt_lengths(options.direction)
        is_long, best = 2 * pieces > trusted_length(self._info), found.translations[:, 0]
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
        is_better = is_second & ~incomplete & ~swapped & has_label & ~searched.lacks_terms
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
            is_cut | again,
            progress.cuts_left - 1,
            tf.where(again & incomplete, coverage.LABEL, ""),
            tf.where(again, one_line(kept), ""),
            Attempts(*(tf.where(again[:, None], one, tf.zeros_like(one)) for one in searched.attempts)),
        )

    def _search_with_terms(
        self,
        options: RowOptions,
        rows: tf.Tensor,
        progress: _Progress,
        glossaries: tf.Tensor,
        examples: Examples,
    ) -> _Searched:
        """Search, and again with more force for each term that is not used. A second attempt has one turn."""
        texts, is_second = _for_model(options), tf.not_equal(progress.reworded, "")
        none, direction = tf.zeros_like(is_second), options.direction

        def turn(wanted: tf.Tensor, old: _Searched) -> tuple[tf.Tensor, _Searched]:
            protected, terms = self.protector.protect(
                options._replace(text=texts), glossaries, rows, old.attempts
            )
            has_terms = tf.size(terms.owners) > 0
            given = tf.cond(
                has_terms, lambda: with_terms_shown(protected.text, terms), lambda: protected.text
            )
            own = options._replace(
                text=progress.label + tf.where(is_second, progress.reworded, given),
                target_prefix=self.protector.with_stand_ins(protected, options.target_prefix),
            )
            found = self._searcher.search_protected(
                own, terms, protected, (examples, rows), wanted, old.found
            )
            found = self._with_capitals(own, found)

            def check() -> tuple[tf.Tensor, Attempts]:
                drafted = Drafted(protected.text, direction, found.translations[:, 0], found.best_ids)
                tried = take_rows(terms, indices(tf.gather(wanted, terms.owners)))
                return self._checker.next_attempts(drafted, tried, old.attempts)

            lacks, attempts = tf.cond(has_terms, check, lambda: (none, old.attempts))
            again = lacks & ~is_second
            attempts = Attempts(
                *(tf.where(again[:, None], *pair) for pair in zip(attempts, old.attempts, strict=True))
            )
            lacks = tf.where(wanted, lacks, old.lacks_terms)
            return again, _Searched(_with_leads(options, protected), given, found, lacks, attempts)

        blank = _Searched(Protected.plain(texts), texts, Found.blank(options), none, progress.attempts)
        return loop(lambda wanted, _: tf.reduce_any(wanted), turn, ~none, blank)[1]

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


def _for_model(options: RowOptions) -> tf.Tensor:
    texts = tf.where(options.split, unwrapped(options.text), options.text)
    return tf.where(is_lead(options.text, options.split), "", texts)


def _with_leads(options: RowOptions, protected: Protected) -> Protected:
    return protected._replace(copied=protected.copied | is_lead(options.text, options.split))


def _cut(texts: tf.Tensor, wanted: tf.Tensor, is_long: tf.Tensor) -> tf.Tensor:
    """Put `END` between the halves of each `wanted` sentence that has several clauses, or is long."""
    has_clauses = tf.not_equal(clauses(texts), texts)
    return halved(texts, wanted & (has_clauses | is_long), has_clauses)
