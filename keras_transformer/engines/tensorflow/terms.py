"""The attempts of text/terms.py as TensorFlow ops. That file explains them, and is easier to read."""

from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.alignment import BUDGET, Aligner, byte_spans
from keras_transformer.engines.tensorflow.chunks import in_chunks, take_rows
from keras_transformer.engines.tensorflow.directions import GraphDirections
from keras_transformer.engines.tensorflow.glossary import TermFinder
from keras_transformer.engines.tensorflow.parts import (
    any_by,
    characters,
    counted,
    cut_at,
    first_by,
    first_places,
    indices,
    matches,
    padded,
    replace,
    sizes_by,
    with_spans_replaced,
)
from keras_transformer.engines.tensorflow.scorer import Scorer
from keras_transformer.engines.tensorflow.stand_ins import Attempts, Wanted
from keras_transformer.engines.tensorflow.text import words
from keras_transformer.text import inflection
from keras_transformer.text import terms as rules
from keras_transformer.text.terms import MOST_TRIED, PLAIN


def with_terms_shown(texts: tf.Tensor, terms: Wanted) -> tf.Tensor:
    shown = take_rows(terms, indices(terms.force > PLAIN))
    return with_spans_replaced(texts, shown.owners, *_in_bytes(texts, shown), shown.written)


def _in_bytes(texts: tf.Tensor, terms: Wanted) -> tuple[tf.Tensor, tf.Tensor]:
    own = tf.gather(texts, terms.owners)
    return tf.strings.length(cut_at(own, terms.starts)[0]), tf.strings.length(cut_at(own, terms.ends)[0])


class Drafted(NamedTuple):
    """Sentences with their stand-ins, and their best drafts."""

    texts: tf.Tensor
    direction: tf.Tensor
    translations: tf.Tensor
    ids: tf.Tensor


class TermChecker:
    """Finds the terms that translations lack, and says how to try each again."""

    def __init__(
        self, finder: TermFinder, aligner: Aligner, scorer: Scorer, directions: GraphDirections
    ) -> None:
        self._finder, self._aligner, self._scorer, self._directions = finder, aligner, scorer, directions

    def next_attempts(
        self, drafted: Drafted, terms: Wanted, attempts: Attempts
    ) -> tuple[tf.Tensor, Attempts]:
        """Whether each translation lacks one of the `terms`, and `attempts` with more force there."""
        count = tf.size(drafted.texts)

        def run(rows: tf.Tensor) -> tf.Tensor:
            places = tf.tensor_scatter_nd_update(tf.fill([count], -1), rows[:, None], tf.range(tf.size(rows)))
            own = terms._replace(owners=tf.gather(places, terms.owners))
            own = take_rows(own, indices(own.owners >= 0))
            unused = self._unused(take_rows(drafted, rows), own)
            slots = any_by(unused, own.owners * MOST_TRIED + own.numbers, tf.size(rows) * MOST_TRIED)
            return tf.reshape(slots, [-1, MOST_TRIED])

        sizes = self._aligner.sizes(drafted.texts, drafted.direction, drafted.ids)
        has_terms = any_by(terms.owners >= 0, terms.owners, count)
        unused = in_chunks(run, tf.zeros([count, MOST_TRIED], "bool"), sizes, BUDGET, wanted=has_terms)
        slots = tf.stack([terms.owners, terms.numbers], axis=1)
        needs_form = indices(tf.gather_nd(unused, slots) & terms.is_inflected & tf.equal(terms.force, PLAIN))

        def with_forms() -> tf.Tensor:
            forms = self._likeliest_forms(drafted, take_rows(terms, needs_form))
            return tf.tensor_scatter_nd_update(attempts.forms, tf.gather(slots, needs_form), forms)

        forms = tf.cond(tf.size(needs_form) > 0, with_forms, lambda: attempts.forms)
        return tf.reduce_any(unused, axis=1), Attempts(attempts.forces + tf.cast(unused, "int32"), forms)

    def _language(self, drafted: Drafted, terms: Wanted) -> tf.Tensor:
        direction = tf.gather(drafted.direction, terms.owners)
        return self._directions.of_target(direction, self._finder.inflector.number)

    def _likeliest_forms(self, drafted: Drafted, terms: Wanted) -> tf.Tensor:
        forms, _, owners = self._finder.inflector.inflected_forms(
            terms.targets, self._language(drafted, terms)
        )
        starts, ends = _in_bytes(drafted.texts, terms)
        texts, direction = take_rows((drafted.texts, drafted.direction), terms.owners)
        sources = tf.gather(tf.strings.substr(texts, starts, ends - starts), owners)
        totals = self._scorer.score(sources, forms, tf.gather(direction, owners)).log_probability
        is_best = totals >= tf.gather(tf.math.unsorted_segment_max(totals, owners, tf.size(texts)), owners)
        best = first_by(tf.where(is_best, owners, -1), tf.size(texts))
        return tf.gather(forms, tf.minimum(best, tf.size(forms) - 1))

    def _unused(self, drafted: Drafted, terms: Wanted) -> tf.Tensor:
        sides, language = (drafted.texts, drafted.translations), self._language(drafted, terms)
        _, links = self._aligner.word_links(drafted.texts, drafted.direction, drafted.ids, sides, sides)
        links, sources, spans = take_rows((links, *map(byte_spans, sides)), terms.owners)
        is_inside = _overlaps(sources, *_in_bytes(drafted.texts, terms))[:, None]
        own = tf.reduce_sum(tf.where(is_inside, links, 0.0), axis=2)
        other = tf.reduce_max(tf.where(is_inside, 0.0, links), axis=2)

        translations, count = tf.gather(drafted.translations, terms.owners), tf.size(terms.owners)
        is_parted = self._finder.inflector.is_german(language) & matches(
            translations, inflection.HAS_LONE_PARTICLE
        )
        verbs = tf.where(is_parted, replace(terms.targets, *inflection.PARTICLE), terms.targets)
        backwards = tf.strings.join([terms.targets, "\t", terms.sources, "\n", verbs, "\t", terms.sources])
        found = self._finder.find(translations, tf.range(count), backwards, language)
        is_whole = any_by(
            _overlaps(tf.gather(spans, found.owners), found.starts, found.ends), found.owners, count
        )

        written = tf.gather(padded(words(sides[1])[0].to_tensor(), 1, ""), terms.owners)
        is_compound = ~is_whole & _compounds_with(terms.targets, written, language >= 0)
        is_compound &= tf.not_equal(terms.force, rules.FORCED)[:, None]
        uses = sizes_by(found.owners, count)
        uses += counted(is_compound, axis=1)
        is_compound &= (other >= rules.OTHER_SHARE * own) | (language < 0)[:, None]
        is_own = (own >= rules.OWN_SHARE * other) | (terms.force > PLAIN)[:, None]
        _, same = tf.unique(tf.strings.join([tf.as_string(terms.owners), terms.targets], " "))
        needed = tf.gather(sizes_by(same, count), same)
        return (uses < needed) | ~tf.reduce_any((is_whole | is_compound) & is_own, axis=1)


def _overlaps(spans: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """Whether each of a row's `spans` `[n, words, 2]` overlaps that row's start and end."""
    return (spans[:, :, 0] < ends[:, None]) & (starts[:, None] < spans[:, :, 1])


def _compounds_with(targets: tf.Tensor, written: tf.Tensor, has_endings: tf.Tensor) -> tf.Tensor:
    """Whether each word in a row of `written` holds that row's target and more."""
    least = characters(targets) + tf.where(has_endings, rules.LEAST_OTHER_PART, 1)
    parts = tf.broadcast_to(replace(targets, *rules.IN_COMPOUND)[:, None], tf.shape(written))
    candidates = tf.where(characters(written) >= least[:, None], written, "")
    places = first_places(*(tf.reshape(tf.strings.lower(one, "utf-8"), [-1]) for one in (candidates, parts)))
    return tf.reshape(places >= 0, tf.shape(written))
