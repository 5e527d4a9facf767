"""From sentences to drafts, with the second attempts of text/terms.py, text/coverage.py and text/units.py.

Every attempt is a turn of one loop, so that the graph holds the search only once.
"""

import re
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.alignment import Aligner
from keras_transformer.engines.tensorflow.chunks import take_rows
from keras_transformer.engines.tensorflow.guidance import Examples, choose
from keras_transformer.engines.tensorflow.parts import Parts, characters, indices, matches, replace
from keras_transformer.engines.tensorflow.protector import Protector
from keras_transformer.engines.tensorflow.scorer import Scorer
from keras_transformer.engines.tensorflow.searcher import Found, Guidance, RowOptions, Searcher
from keras_transformer.engines.tensorflow.stand_ins import Attempts, Protected, Wanted
from keras_transformer.engines.tensorflow.terms import TermChecker, with_terms_shown
from keras_transformer.engines.tensorflow.text import clauses, halved, one_line
from keras_transformer.engines.tensorflow.tokenizer import SourceEncoder, TextEncoder
from keras_transformer.engines.tensorflow.units import with_kept_units
from keras_transformer.engines.tensorflow.wrapping import unwrapped
from keras_transformer.inference.options import SearchDefaults, trusted_length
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


class Controls(NamedTuple):
    """The texts' glossaries and examples. A graph that takes neither has none of their ops."""

    glossaries: tf.Tensor
    examples: Examples


class _Searched(NamedTuple):
    """Sentences after a search for each."""

    protected: Protected
    given: tf.Tensor  # The protected text with the terms that are shown.
    found: Found
    lacks_terms: tf.Tensor
    attempts: Attempts  # These are the next ones where it lacks terms.


class Drafter:
    """What `CpuEngine` does between splitting and restoring."""

    def __init__(
        self,
        info: ModelInfo,
        source: SourceEncoder,
        target: TextEncoder,
        searcher: Searcher,
        scorer: Scorer,
        aligner: Aligner,
    ) -> None:
        self._info, self._source, self._target = info, source, target
        self._searcher, self._scorer, self._directions = searcher, scorer, source.directions
        self.protector, self._eos_id = Protector(info, source, target), info.config.eos_id
        self._checker = TermChecker(self.protector.finder, aligner, scorer, self._directions)
        self._protects = any(map(SearchDefaults(**info.search).protects, self._directions.targets))

    def draft(
        self, sentences: Parts, paragraphs: RowOptions, controls: Controls | None, constrained: bool
    ) -> Drafts:
        """`paragraphs` has the options of each row of `sentences`. A sentence may become several."""
        texts, count = sentences.values, tf.size(sentences.values)
        if controls is None and not self._protects:
            options = _options(paragraphs, texts, sentences.rows)
            protected = _with_leads(options, Protected.plain(_for_model(options)))
            source = self._source.prompted(protected.text, options.direction)
            return Drafts(
                texts, sentences.rows, protected, self._searcher.search(options, source, constrained, None)
            )

        def attempt(firsts: Drafts, drafts: Drafts, progress: _Progress) -> tuple[Drafts, Drafts, _Progress]:
            pending, is_first_turn = indices(progress.pending), progress.cuts_left[0] >= coverage.MOST_CUTS
            own, own_progress = take_rows((drafts, progress), pending)
            own, own_progress = self._attempt(own, own_progress, paragraphs, controls, constrained)
            found, own_found = Found.of_one_width(drafts.found, own.found, self._eos_id)
            drafts, progress = tf.nest.map_structure(
                lambda old, new: tf.tensor_scatter_nd_update(old, pending[:, None], new),
                (drafts._replace(found=found), progress),
                (own._replace(found=own_found), own_progress),
            )
            firsts = tf.cond(is_first_turn, lambda: own._replace(text=texts), lambda: firsts)
            parts = Parts.split(drafts.text, END)  # A sentence that is to be cut has the place marked.
            drafts, progress = take_rows((drafts, progress), parts.rows)
            return firsts, drafts._replace(text=parts.values), progress

        nothing, everything = tf.zeros_like(texts), tf.ones([count], "bool")
        blank = Drafts(texts, sentences.rows, Protected.plain(texts), Found.blank(count, 1, self._eos_id))
        state = (
            blank,
            blank,
            _Progress(
                tf.range(count),
                everything,
                tf.fill([count], coverage.MOST_CUTS),
                nothing,
                nothing,
                Attempts.plain(count),
            ),
        )
        shapes = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), state)
        firsts, drafts, progress = tf.while_loop(
            lambda *state: tf.reduce_any(state[2].pending), attempt, state, shapes
        )
        was_cut = tf.size(drafts.text) > count
        drafts = tf.cond(was_cut, lambda: self._better_parts(firsts, drafts, progress.origin), lambda: drafts)
        return self._with_stress(drafts, tf.gather(paragraphs.direction, drafts.row))

    def _better_parts(self, firsts: Drafts, parts: Drafts, origin: tf.Tensor) -> Drafts:
        """The parts of each sentence, or its first draft where too much of those is uncovered."""
        count = tf.size(firsts.text)
        sizes = tf.where(parts.found.ranked.truncated, characters(parts.text), 0)
        uncovered = tf.cast(tf.math.unsorted_segment_sum(sizes, origin, count), "float64")
        stands = uncovered > coverage.MOST_UNCOVERED * tf.cast(characters(firsts.text), "float64")
        found = Found.of_one_width(firsts.found, parts.found, self._eos_id)
        both = tf.nest.map_structure(
            lambda *columns: tf.concat(columns, 0),
            firsts._replace(found=found[0]),
            parts._replace(found=found[1]),
        )
        kept = indices(tf.concat([stands, ~tf.gather(stands, origin)], 0))
        origins = tf.gather(tf.concat([tf.range(count), origin], 0), kept)
        return take_rows(both, tf.gather(kept, tf.argsort(origins, stable=True)))

    def _attempt(
        self,
        old: Drafts,
        progress: _Progress,
        paragraphs: RowOptions,
        controls: Controls | None,
        constrained: bool,
    ) -> tuple[Drafts, _Progress]:
        options, label = _options(paragraphs, old.text, old.row), progress.label
        is_second = tf.not_equal(progress.reworded, "")
        searched = self._search_with_terms(options, old.row, progress, controls, constrained)
        protected, given, found = searched[:3]
        text = tf.where(is_second, progress.reworded, given)
        options = options._replace(text=tf.strings.join([label, text]))
        source = self._source.prompted(options.text, options.direction)

        # Whoever limits the length, draws a sample or forbids splitting wants the model as it is.
        checked = options.split & options.protect & (source.lengths > 0)
        checked &= tf.equal(options.max_length, 0) & tf.equal(options.temperature, 0)
        pieces = source.lengths - self._source.prompt_lengths(options.direction)
        is_long, best = 2 * pieces > trusted_length(self._info), found.ranked.translations[:, 0]
        stops_short = is_long & matches(options.text, coverage.FINISHED) & matches(best, coverage.UNFINISHED)
        incomplete = found.ranked.truncated | (checked & stops_short)
        suspect = checked & ~incomplete & (is_second | self._is_suspect(options, found))
        incomplete |= self._scorer.is_uncovered(
            one_line(text), label, options.direction, found.best_ids, suspect
        )
        kept = with_kept_units(given, best, checked, options.direction, self._directions)
        swapped = tf.not_equal(kept, given)

        found = found._replace(ranked=found.ranked._replace(truncated=incomplete))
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
        controls: Controls | None,
        constrained: bool,
    ) -> _Searched:
        """Search, and again with more force for each term that is not used. A second attempt has one turn."""
        texts, is_second = _for_model(options), tf.not_equal(progress.reworded, "")
        none, eos_id = tf.zeros_like(is_second), self._eos_id

        def search(protected: Protected, given: tf.Tensor, terms: Wanted | None, wanted: tf.Tensor) -> Found:
            own = options._replace(text=progress.label + tf.where(is_second, progress.reworded, given))
            return self._search(own, rows, protected, terms, controls, wanted, constrained)

        if controls is None:
            protected = _with_leads(options, self.protector.protect(texts, options))
            found = search(protected, protected.text, None, ~none)
            return _Searched(protected, protected.text, found, none, progress.attempts)

        def turn(wanted: tf.Tensor, old: _Searched) -> tuple[tf.Tensor, _Searched]:
            protected, terms = self.protector.with_terms(
                texts, options, controls.glossaries, rows, old.attempts
            )
            given = with_terms_shown(protected.text, terms)
            found = Found.where(wanted, search(protected, given, terms, wanted), old.found, eos_id)
            lacks, attempts = self._checker.next_attempts(
                protected.text,
                options.direction,
                found.ranked.translations[:, 0],
                found.best_ids,
                take_rows(terms, indices(tf.gather(wanted, terms.owners))),
                old.attempts,
            )
            again = lacks & ~is_second
            attempts = Attempts(
                *(tf.where(again[:, None], *pair) for pair in zip(attempts, old.attempts, strict=True))
            )
            lacks = tf.where(wanted, lacks, old.lacks_terms)
            return again, _Searched(_with_leads(options, protected), given, found, lacks, attempts)

        blank = Found.blank(tf.size(texts), 0, eos_id)
        state = ~none, _Searched(Protected.plain(texts), texts, blank, none, progress.attempts)
        shapes = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), state)
        return tf.while_loop(lambda wanted, _: tf.reduce_any(wanted), turn, state, shapes)[1]

    def _search(
        self,
        options: RowOptions,
        rows: tf.Tensor,
        protected: Protected,
        terms: Wanted | None,
        controls: Controls | None,
        wanted: tf.Tensor,
        constrained: bool,
    ) -> Found:
        source, guidance = self._source.prompted(options.text, options.direction), None
        if constrained:
            prefixes = self.protector.with_stand_ins(protected.originals, options.target_prefix)
            options = options._replace(target_prefix=prefixes)
        if controls:
            ids, skipped = (
                source.ids[:, : self._source.limit].to_tensor(-1),
                self._source.prompt_lengths(options.direction),
            )
            guidance = Guidance(
                controls.examples, choose(controls.examples, options.text, ids, skipped, rows)
            )
        term_ids = self._searcher.encode_terms(terms, tf.size(options.text))
        found = self._searcher.search_protected(
            options, source, constrained, term_ids, protected, guidance, wanted
        )
        letters_of = partial(small_letters, self._info.target_tokenizer)
        if not any(map(letters_of, self._directions.targets)):
            return found
        letters = self._directions.of_target(options.direction, letters_of)
        chosen = self._scorer.choose_letters(
            options.text, found.ranked.translations, options.direction, letters
        )
        return found._replace(ranked=found.ranked._replace(translations=chosen))

    def _is_suspect(self, options: RowOptions, found: Found) -> tf.Tensor:
        sources, direction = one_line(options.text), options.direction
        usual_ratio = self._directions.of_target(direction, coverage.usual_length)
        usual_ratio /= self._directions.of_source(direction, coverage.usual_length)
        written, given = (
            tf.cast(tf.maximum(characters(texts), 1), "float32")
            for texts in (found.ranked.translations[:, 0], sources)
        )
        oddness = tf.math.log(written / (given * usual_ratio))
        length = tf.reduce_sum(tf.cast(tf.not_equal(found.best_ids, self._eos_id), "float32"), axis=1)
        mean_log_prob = (
            found.ranked.scores[:, 0] * ((6 + length) / 6) ** options.length_penalty / (length + 1)
        )
        doubt = tf.where(matches(sources, coverage.HAS_DOUBTFUL_END), coverage.DOUBTFUL_END, 0.0)
        return tf.maximum(oddness, -oddness) - coverage.DOUBT * mean_log_prob + doubt > coverage.SUSPECT

    def _after_second(
        self, old: Found, new: Found, label: tf.Tensor, is_second: tf.Tensor, is_better: tf.Tensor
    ) -> Found:
        """A second attempt counts, without its label, only where it `is_better`."""
        bare = replace(new.ranked.translations, f"^{re.escape(coverage.LABEL)}", "", replace_global=False)
        texts = tf.where(tf.equal(label, "")[:, None], new.ranked.translations, bare)
        ids = self._target.encode(texts[:, 0]).ids[:, : self._target.limit].to_tensor(self._eos_id)
        better = Found(new.ranked._replace(translations=texts), ids, old.lost)
        return Found.where(is_second, Found.where(is_better, better, old, self._eos_id), new, self._eos_id)

    def _with_stress(self, drafts: Drafts, direction: tf.Tensor) -> Drafts:
        ranked, protected = drafts.found.ranked, drafts.protected
        best = self._scorer.restore_stress(
            protected.text, protected.unstressed, direction, ranked.translations[:, 0]
        )
        # The last alternative repeats, so the best may stand in several columns.
        is_best = tf.equal(ranked.translations, ranked.translations[:, :1])
        ranked = ranked._replace(translations=tf.where(is_best, best[:, None], ranked.translations))
        return drafts._replace(found=drafts.found._replace(ranked=ranked))


def is_lead(texts: tf.Tensor, split: tf.Tensor) -> tf.Tensor:
    return split & matches(texts, LEAD)


def _options(paragraphs: RowOptions, texts: tf.Tensor, rows: tf.Tensor) -> RowOptions:
    """Each sentence's. A glossary and examples may be large, so they are not repeated for each."""
    nothing = tf.zeros_like(paragraphs.glossary)
    return take_rows(paragraphs._replace(glossary=nothing, examples=nothing), rows)._replace(text=texts)


def _for_model(options: RowOptions) -> tf.Tensor:
    texts = tf.where(options.split, unwrapped(options.text), options.text)
    return tf.where(is_lead(options.text, options.split), "", texts)


def _with_leads(options: RowOptions, protected: Protected) -> Protected:
    return protected._replace(copied=protected.copied | is_lead(options.text, options.split))


def _cut(texts: tf.Tensor, wanted: tf.Tensor, is_long: tf.Tensor) -> tf.Tensor:
    """Put `END` between the halves of each `wanted` sentence that has several clauses, or is long."""
    has_clauses = tf.not_equal(clauses(texts), texts)
    return halved(texts, wanted & (has_clauses | is_long), only_clauses=has_clauses)
