"""The steps of engines/guidance.py as TensorFlow ops. engines/cpu/guidance.py is easier to read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.decoding.beam_search import Beams
from keras_transformer.engines import guidance as rules
from keras_transformer.engines.tensorflow.chunks import in_chunks, take_rows
from keras_transformer.engines.tensorflow.parts import (
    Parts,
    counted,
    first_by,
    indices,
    matches,
    places_in_rows,
    replace,
    sizes_by,
)
from keras_transformer.engines.tensorflow.tokenizer import Encoded
from keras_transformer.inference.options import IMPOSSIBLE
from keras_transformer.text import negation
from keras_transformer.text.patterns import END

_COMPARED_AT_ONCE = 512  # So many subwords of sentences, each against all of its text's examples.
_PAIR = 2**24  # This is more than a vocabulary has subwords, so a pair of them is one number.


class Examples(NamedTuple):
    """Approved pairs of sentences, in the order of their texts."""

    sources: tf.Tensor  # [E, S], with the prompt, and padded with -1
    targets: tf.Tensor  # [E, T], without marks, and padded likewise
    negations: tf.Tensor
    rows: tf.Tensor  # The text that each is for.

    @classmethod
    def none(cls) -> "Examples":
        return cls(*(tf.zeros([0] * rank, "int32") for rank in (2, 2, 1, 1)))

    @classmethod
    def of(
        cls, source: Encoded, target: Encoded, texts: tf.Tensor, rows: tf.Tensor, usable: tf.Tensor
    ) -> "Examples":
        """Those that are `usable` and fit, each once. `texts` are the sources."""
        for side in (source, target):
            usable &= ~side.cut & (side.lengths > 0) & (side.lengths <= rules.MOST_PIECES)
        kept = indices(usable)
        ids = [side.ids[:, : rules.MOST_PIECES].to_tensor(-1) for side in (source, target)]
        found = take_rows(cls(ids[0], ids[1], negations(texts), rows), kept)
        spelled = tf.as_string(tf.concat([found.rows[:, None], found.sources, found.targets], axis=1))
        distinct, which = tf.unique(tf.strings.reduce_join(spelled, axis=1, separator=" "))
        return take_rows(found, first_by(which, tf.size(distinct)))


class Chosen(NamedTuple):
    """The examples that guide each sentence. Both are `[sentences, MOST_READ]`."""

    places: tf.Tensor  # Their indices among the `Examples`, padded with -1.
    bases: tf.Tensor  # Their bases for a log vote.


Guidance = tuple[Examples, tf.Tensor]  # All texts' examples, and the text that each sentence belongs to.


def sentence_pairs(
    lines: tf.Tensor, split: Callable[[tf.Tensor, tf.Tensor], Parts]
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The sources and targets in each text's `lines`, and their rows. `split` takes strings and rows."""
    parts = Parts.split(lines, "\n")
    found, rows = take_rows((parts.values, parts.rows), indices(matches(parts.values, r"(?s).*\t.*")))
    found, rows = take_rows((found, rows), indices(places_in_rows(rows, parts.count) < rules.MAX_EXAMPLES))
    sides = [replace(found, r"(?s)^([^\t]*)\t([^\t]*).*", group) for group in (r"\1", r"\2")]
    both = split(tf.concat(sides, 0), tf.tile(rows, [2]))
    counts = sizes_by(both.rows, both.count)
    marked = both.rejoin(both.values, END)
    both = Parts.split(
        tf.where(tf.tile(tf.equal(*tf.split(counts, 2)), [2]), marked, replace(marked, END, "")), END
    )
    sources, targets = tf.split(both.values, 2)
    rows = tf.gather(rows, both.rows[: tf.size(sources)])
    return take_rows(
        (sources, targets, rows), indices(places_in_rows(rows, parts.count) < rules.MAX_EXAMPLES)
    )


def negations(texts: tf.Tensor) -> tf.Tensor:
    spaced = replace(tf.strings.join([" ", texts, " "]), *negation.SPACING)
    return tf.strings.length(replace(spaced, negation.NEGATION, r"\0.")) - tf.strings.length(spaced)


def choose(guidance: Guidance, texts: tf.Tensor, source: Encoded, prompt_lengths: tf.Tensor) -> Chosen:
    shape = tf.stack([tf.size(texts), rules.MOST_READ])
    none = Chosen(tf.fill(shape, -1), tf.zeros(shape))
    chosen = partial(_choose, guidance, texts, source, prompt_lengths, none)
    return tf.cond(tf.size(guidance[0].rows) > 0, chosen, lambda: none)


def _choose(
    guidance: Guidance, texts: tf.Tensor, source: Encoded, prompts: tf.Tensor, none: Chosen
) -> Chosen:
    examples, rows = guidance
    ids, lengths = source.ids[:, : tf.reduce_max(source.lengths)].to_tensor(-1), source.lengths
    count = tf.reduce_max(tf.concat([rows, examples.rows], 0)) + 1
    counts = sizes_by(examples.rows, count)
    firsts, counts = take_rows((tf.cumsum(counts, exclusive=True), counts), rows)

    def run(chunk: tf.Tensor) -> Chosen:
        own_firsts, own_counts, skipped = take_rows((firsts, counts, prompts), chunk)
        columns = tf.range(tf.reduce_max(own_counts))
        is_real = columns < own_counts[:, None]
        places = own_firsts[:, None] + tf.where(is_real, columns, 0)
        own = _without_prompts(tf.gather(ids, chunk)[:, None], skipped)
        others = _without_prompts(tf.gather(examples.sources, places), skipped)
        percents = tf.where(is_real, _similarities(own, others), 0)
        is_opposite = tf.not_equal(
            tf.gather(examples.negations, places), negations(tf.gather(texts, chunk))[:, None]
        )
        bases = rules.BASE + rules.BY_SIMILARITY * tf.cast(percents, "float32") / 100
        bases -= tf.where(is_opposite & (percents >= rules.CLOSE_SIMILARITY), rules.BY_NEGATION, 0.0)
        is_real &= tf.reduce_max(percents, axis=1, keepdims=True) >= rules.LEAST_SIMILARITY
        best = _most_worth(_with_pairs(own), _with_pairs(others), percents, is_real)
        places, bases = (tf.gather(one, tf.maximum(best, 0), batch_dims=1) for one in (places, bases))
        return Chosen(tf.where(best < 0, -1, places), bases)

    return in_chunks(run, none, lengths, _COMPARED_AT_ONCE, wanted=(counts > 0) & (lengths > prompts))


def _without_prompts(ids: tf.Tensor, skipped: tf.Tensor) -> tf.Tensor:
    """`[sentences, E, S]` without each sentence's first ids, and no wider than it must be."""
    columns = tf.minimum(tf.range(tf.reduce_max(counted(ids >= 0))) + skipped[:, None], tf.shape(ids)[2])
    return tf.gather(tf.pad(ids, [[0, 0], [0, 0], [0, 1]], constant_values=-1), columns, axis=2, batch_dims=1)


def _similarities(own: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    """In percent, `[sentences, E]`."""

    def sparse(ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        places = tf.where(ids >= 0)
        return places, tf.gather_nd(ids, places), tf.shape(ids, "int64")

    repeated = tf.tile(own, [1, tf.shape(others)[1], 1])
    distances = tf.edit_distance(
        *(tf.SparseTensor(*sparse(one)) for one in (repeated, others)), normalize=False
    )
    longer = tf.maximum(counted(own >= 0), counted(others >= 0))
    return 100 * (longer - tf.cast(tf.reshape(distances, tf.shape(longer)), "int32")) // longer


def _with_pairs(ids: tf.Tensor) -> tf.Tensor:
    """The subwords, and each two in a row as one number. Padding stays -1."""
    edged = tf.cast(tf.pad(ids, [[0, 0], [0, 0], [1, 1]], constant_values=-1), "int64")
    before, after = edged[:, :, :-1], edged[:, :, 1:]
    return tf.concat(
        [edged, tf.where((before < 0) & (after < 0), after, (before + 2) * _PAIR + after + 1)], axis=2
    )


def _most_worth(own: tf.Tensor, others: tf.Tensor, percents: tf.Tensor, is_left: tf.Tensor) -> tf.Tensor:
    """The columns of the examples that are chosen in turn, `[sentences, MOST_READ]`, padded with -1."""
    has = tf.reduce_any(tf.equal(own[:, :, :, None], others[:, :, None]), axis=3)
    uncovered, columns, chosen = own >= 0, tf.range(tf.shape(others)[1]), []
    for _ in range(rules.MOST_READ):
        covered = counted(has & uncovered, axis=2)
        worths = tf.where(
            is_left, 100 * covered // counted(own >= 0) + rules.SIMILARITY_WORTH * percents // 100, -1
        )
        worth, best = tf.math.top_k(worths)  # Of equal ones, it takes the first.
        chosen.append(tf.where(worth >= rules.LEAST_WORTH, best, -1))
        uncovered &= ~tf.gather(has, best, batch_dims=1)
        is_left &= tf.not_equal(columns, best)
    return tf.concat(chosen, axis=1)


class Guide(NamedTuple):
    """The entries of a batch's sentences, each padded to N."""

    ids: tf.Tensor  # [B, N]; padding repeats the first
    slots: tf.Tensor  # [B, N]; a sentence's entries share one if they have the same subword
    earlier: tf.Tensor  # [B, N]; how often the entry's example has had its subword before
    log_probs: tf.Tensor  # [B, N]
    bases: tf.Tensor  # [B, N]
    keys: tf.Tensor  # [B, N, D]
    means: tf.Tensor  # [B, 1, D]
    deviations: tf.Tensor  # [B, 1, D]

    @classmethod
    def none(cls) -> "Guide":
        numbers, vectors = tf.zeros([0, 0]), tf.zeros([0, 0, 0])
        ids = tf.zeros([0, 0], "int32")
        return cls(ids, ids, ids, numbers, numbers, vectors, vectors, vectors)

    @classmethod
    def of(cls, ids: tf.Tensor, log_probs: tf.Tensor, states: tf.Tensor, bases: tf.Tensor) -> "Guide":
        """From each example's `ids` `[B * MOST_READ, T]`, padded with -1, and the `Chosen` ones' `bases`."""
        columns, count = tf.range(tf.shape(ids)[1]), tf.shape(bases)[0]
        is_earlier = tf.equal(ids[:, :, None], ids[:, None]) & (columns[:, None] > columns)
        earlier = counted(is_earlier, axis=2)
        bases = tf.broadcast_to(tf.reshape(bases, [-1, 1]), tf.shape(ids))
        ids, earlier, log_probs, bases = (
            tf.reshape(x, [count, -1]) for x in (ids, earlier, log_probs, bases)
        )
        states, is_real = tf.reshape(states, [count, -1, states.shape[2]]), ids >= 0
        shares = tf.cast(is_real, "float32")[:, :, None]
        shares /= tf.reduce_sum(shares, axis=1, keepdims=True)
        means = tf.reduce_sum(shares * states, axis=1, keepdims=True)
        variances = tf.reduce_sum(shares * tf.square(states - means), axis=1, keepdims=True)
        variances += rules.DAMPING * tf.reduce_mean(variances, axis=2, keepdims=True) + 1e-12
        ids, deviations = tf.where(is_real, ids, ids[:, :1]), 1 / tf.math.rsqrt(variances)
        rows = tf.cast(tf.range(count)[:, None], "int64")
        slots = tf.reshape(
            tf.unique(tf.reshape(rows * _PAIR + tf.cast(ids, "int64"), [-1]))[1], tf.shape(ids)
        )
        bases = tf.where(is_real, bases, IMPOSSIBLE)
        return cls(
            ids, slots, earlier, log_probs, bases, _unit((states - means) / deviations), means, deviations
        )

    def mix(self, beams: Beams, log_probs: tf.Tensor, states: tf.Tensor) -> tf.Tensor:
        """The model's `log_probs` with the votes, for the rows that are still searched."""
        rows, batch, entries = beams.rows, tf.size(beams.rows), tf.shape(self.ids)[1]
        # The states go back to the whole batch's rows, since picking rows of the keys would copy them all.
        states = tf.reshape(states, [batch, -1, tf.shape(states)[1]])
        states = tf.math.unsorted_segment_sum(states, rows, tf.shape(self.ids)[0])
        cosines = tf.matmul(self.keys, _unit((states - self.means) / self.deviations), transpose_b=True)
        cosines, ids, slots, earlier, before, bases = take_rows(
            (cosines, *self[:5]), rows
        )  # cosines: [B, N, K]

        hypotheses = tf.reshape(tf.range(tf.shape(log_probs)[0]), [batch, 1, -1])
        places = tf.stack([hypotheses + 0 * ids[:, :, None], ids[:, :, None] + 0 * hypotheses], axis=3)
        own = tf.gather_nd(log_probs, places)
        falls = tf.math.log(1 + tf.maximum(before[:, :, None] - own, 0.0))
        written = counted(tf.equal(ids[:, :, None, None], beams.ids[:, None]), axis=3)
        repeats = tf.cast(tf.maximum(written - earlier[:, :, None], 0), "float32")
        votes = tf.exp(
            bases[:, :, None] + rules.BY_STATE * cosines - rules.BY_FALL * falls - rules.BY_REPEAT * repeats
        )
        totals = tf.gather(tf.math.unsorted_segment_sum(votes, slots, tf.shape(self.ids)[0] * entries), slots)
        mixed = tf.tensor_scatter_nd_update(log_probs, places, tf.math.log(tf.exp(own) + totals + 1e-30))
        return mixed - tf.reshape(tf.math.log(1 + tf.reduce_sum(votes, axis=1)), [-1, 1])


def _unit(x: tf.Tensor) -> tf.Tensor:
    return x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), axis=-1, keepdims=True) + 1e-12)
