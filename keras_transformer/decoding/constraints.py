"""Constraints on a hypothesis's next token: forbidden tokens, n-gram repeats, prefixes, sampling and terms.

Terms are placed by dynamic beam allocation (Post and Vilar 2018; Hu et al. 2019). Candidates are sorted into
banks by how many of the terms' tokens they hold. The beam takes each bank's best, then each bank's second,
and so on. A hypothesis that has placed an unlikely term therefore need not outscore those that put it off.
Beside the usual shapes, a row has C terms of at most L tokens, and a hypothesis has X candidates.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_transformer.decoding.beam_search import Beams, Selection
from keras_transformer.decoding.sampling import draw
from keras_transformer.inference.options import IMPOSSIBLE, RANGES

_LONGEST_NGRAM = int(RANGES["no_repeat_ngram"][1])


class Candidates(NamedTuple):
    """The next tokens of the N hypotheses. A constraint forbids tokens, and changes no other probability."""

    log_probs: tf.Tensor  # [N, V]; IMPOSSIBLE or less for the end token and for what is forbidden
    end_log_probs: tf.Tensor  # [N]; IMPOSSIBLE if not even the length limit may end the hypothesis here
    may_end: tf.Tensor  # [N]; whether it may end before the limit


class TokenFilter(NamedTuple):
    """Forbids certain tokens in every output, and forbids an output that is entirely blank."""

    forbidden: np.ndarray  # [V]; the end token is among them, since ending is scored separately
    blank: np.ndarray  # [V]
    eos_id: int

    def apply(self, log_probs: tf.Tensor) -> Candidates:
        end_log_probs = tf.gather(log_probs, self.eos_id, axis=1)
        # The mask is added after the other use of `log_probs`, so that TensorFlow can add it in place.
        with tf.control_dependencies([end_log_probs]):
            allowed = tf.nn.bias_add(log_probs, np.where(self.forbidden, IMPOSSIBLE, 0.0).astype("float32"))
        return Candidates(allowed, end_log_probs, tf.ones_like(end_log_probs, "bool"))

    def is_at_start(self, beams: Beams) -> tf.Tensor:
        """Whether `without_blank_start` has anything to do."""
        return tf.shape(beams.ids)[2] < 2

    def without_blank_start(self, beams: Beams, candidates: Candidates, max_length: tf.Tensor) -> Candidates:
        """One blank may come first, as a space does before a rare character. Then text must follow.

        `max_length` has a value for each row of the caller's batch.
        """

        def forbid() -> Candidates:
            nothing_yet = tf.reduce_all(tf.gather(self.blank, _hypotheses(beams)), axis=1)
            is_last = (tf.size(beams.ids) > 0) | (_per_hypothesis(max_length, beams) < 2)
            needs_text = nothing_yet & is_last
            return candidates._replace(
                log_probs=tf.cond(
                    tf.reduce_any(needs_text),
                    lambda: tf.where(needs_text[:, None] & self.blank, IMPOSSIBLE, candidates.log_probs),
                    lambda: candidates.log_probs,
                ),
                end_log_probs=tf.where(nothing_yet, IMPOSSIBLE, candidates.end_log_probs),
            )

        return tf.cond(self.is_at_start(beams), forbid, lambda: candidates)


class Strictness(NamedTuple):
    """What a sentence's second search forbids: the unknown piece, and making a longer word of a stand-in."""

    unknown_id: int
    stand_ins: np.ndarray  # [n, L], padded on the left with -1
    is_suffix: np.ndarray  # [V]; whether a token continues a word

    def apply(self, beams: Beams, candidates: Candidates) -> Candidates:
        longest = self.stand_ins.shape[1]
        last = tf.pad(_hypotheses(beams), [[0, 0], [longest, 0]], constant_values=-2)[:, None, -longest:]
        after_one = tf.reduce_any(tf.reduce_all(tf.equal(last, self.stand_ins) | (self.stand_ins < 0), 2), 1)
        forbidden = (after_one[:, None] & self.is_suffix) | (
            np.arange(len(self.is_suffix)) == self.unknown_id
        )
        return candidates._replace(log_probs=tf.where(forbidden, IMPOSSIBLE, candidates.log_probs))


class Prefix(NamedTuple):
    """How each row's output must begin: with `ids`, and then with any of the tokens in `then`."""

    given: tf.Tensor  # [B]
    ids: tf.Tensor  # [B, P], padded with -1
    then: tf.Tensor  # [B, V]; may be [B, 0] if no row has a prefix


class Sampling(NamedTuple):
    """How each row draws its tokens. All rows of a batch sample, or none."""

    temperature: tf.Tensor  # 0 is off
    top_k: tf.Tensor  # 0 is off
    top_p: tf.Tensor
    key: tf.Tensor  # a string; each random number is a hash of it and of the step's number


class Constraints(NamedTuple):
    """The constraints that a request may set. Each tensor has a value for each row of the caller's batch."""

    no_repeat_ngram: tf.Tensor  # no run of so many tokens may occur twice; 0 is off
    prefix: Prefix
    sampling: Sampling

    def any_in_use(self) -> tf.Tensor:
        return tf.reduce_any((self.no_repeat_ngram > 0) | self.prefix.given | (self.sampling.temperature > 0))

    def apply(self, beams: Beams, candidates: Candidates) -> Candidates:
        fresh = tf.cond(
            tf.reduce_any(self.no_repeat_ngram > 0),
            lambda: _without_repeats(beams, candidates, self.no_repeat_ngram),
            lambda: candidates,
        )
        begun = tf.cond(
            tf.reduce_any(self.prefix.given) & (tf.shape(beams.ids)[2] <= tf.shape(self.prefix.ids)[1]),
            lambda: _with_prefix(beams, fresh, candidates.log_probs, self.prefix),
            lambda: fresh,
        )
        return tf.cond(
            tf.reduce_any(self.sampling.temperature > 0),
            lambda: _sampled(beams, begun, self.sampling),
            lambda: begun,
        )


def _without_repeats(beams: Beams, candidates: Candidates, ngram: tf.Tensor) -> Candidates:
    """Forbid each earlier token that followed the same n - 1 tokens as the next one will."""
    ids, ngram = _hypotheses(beams), _per_hypothesis(ngram, beams)
    padded = tf.pad(ids, [[0, 0], [_LONGEST_NGRAM, 0]], constant_values=-1)
    back = tf.range(1, _LONGEST_NGRAM)
    # The tokens before each position so far, and before the next one: [N, t + 1, longest n - 1].
    before = tf.gather(padded, _LONGEST_NGRAM + tf.range(tf.shape(ids)[1] + 1)[:, None] - back, axis=1)
    same = tf.equal(before[:, :-1], before[:, -1:]) | (back >= ngram[:, None, None])
    places = tf.cast(tf.where(tf.reduce_all(same, axis=-1) & (ngram[:, None] > 0)), "int32")
    banned = tf.stack([places[:, 0], tf.gather_nd(ids, places)], axis=1)
    impossible = tf.fill(tf.shape(banned)[:1], IMPOSSIBLE)
    return candidates._replace(
        log_probs=tf.tensor_scatter_nd_update(candidates.log_probs, banned, impossible)
    )


def _with_prefix(beams: Beams, candidates: Candidates, with_repeats: tf.Tensor, prefix: Prefix) -> Candidates:
    """A prefix is kept even where it repeats itself, so its tokens are taken from `with_repeats`."""
    length = tf.shape(beams.ids)[2]
    count = tf.reduce_sum(tf.cast(prefix.ids >= 0, "int32"), axis=1)
    next_id = tf.pad(prefix.ids, [[0, 0], [0, 1]], constant_values=-1)[:, length, None]
    allowed = tf.equal(next_id, tf.range(tf.shape(with_repeats)[1]))
    allowed |= tf.equal(length, count)[:, None] & prefix.then
    free = ~prefix.given | (length > count)
    allowed, free = _per_hypothesis(allowed, beams), _per_hypothesis(free, beams)
    log_probs = tf.where(free[:, None], candidates.log_probs, tf.where(allowed, with_repeats, IMPOSSIBLE))
    return candidates._replace(log_probs=log_probs, may_end=candidates.may_end & free)


def _sampled(beams: Beams, candidates: Candidates, sampling: Sampling) -> Candidates:
    """Draw one token for each row, which has a single hypothesis, and forbid all others."""
    temperature, top_k, top_p, key = (tf.gather(option, beams.rows) for option in sampling)
    # The end token is one more column, after the vocabulary.
    log_probs = tf.concat([candidates.log_probs, candidates.end_log_probs[:, None]], axis=1)
    size = tf.shape(log_probs)[1]
    drawn = draw(log_probs, temperature, top_k, top_p, key, tf.shape(beams.ids)[2])
    only_drawn = tf.where(tf.equal(drawn[:, None], tf.range(size - 1)), candidates.log_probs, IMPOSSIBLE)
    return candidates._replace(log_probs=only_drawn, may_end=tf.equal(drawn, size - 1))


def _hypotheses(beams: Beams) -> tf.Tensor:
    """The live hypotheses of all rows, `[N, t]`."""
    batch, beam_size, length = tf.unstack(tf.shape(beams.ids))
    return tf.reshape(beams.ids, [batch * beam_size, length])


def _per_hypothesis(per_row: tf.Tensor, beams: Beams) -> tf.Tensor:
    """Repeat the value for each row of the caller's batch for each of that row's live hypotheses."""
    rows = tf.broadcast_to(beams.rows[:, None], tf.shape(beams.log_probs))
    return tf.gather(per_row, tf.reshape(rows, [-1]))


def select_with_terms(
    beams: Beams,
    children: tf.Tensor,
    ids: tf.Tensor,
    end_log_probs: tf.Tensor,
    log_probs: tf.Tensor,
    terms: tf.Tensor,
) -> Selection:
    """Like `most_likely`, but only a hypothesis that holds all its row's terms may end.

    Args:
        children: the log-probabilities that `likeliest_children` gave, and `ids` their tokens.
        end_log_probs: `[B, K]`, each hypothesis's log-probability if it ends here.
        log_probs: `[N, V]`, the next token's log-probabilities.
        terms: `[B, C, L]`, padded with -1, for the rows that are still in the batch.
    """
    batch = tf.size(beams.rows)
    met, begun = _progress(beams.ids, terms)

    # Beside the likeliest tokens, try the next token of each missing term, unless it is one of them.
    depths = tf.range(1, tf.shape(terms)[2] + 1)
    reached = tf.reduce_max(tf.where(begun, depths, 1), axis=-1, keepdims=True)
    forced = tf.reduce_sum(tf.where(tf.equal(depths, reached), tf.maximum(terms[:, None], 0), 0), axis=-1)
    forced_log_probs = tf.gather(log_probs, tf.reshape(forced, [tf.size(beams.log_probs), -1]), batch_dims=1)
    forced_totals = beams.log_probs[:, :, None] + tf.reshape(forced_log_probs, tf.shape(forced))
    totals = tf.concat([children, tf.where(begun[..., 0], forced_totals, IMPOSSIBLE)], axis=2)
    ids = tf.concat([ids, tf.where(begun[..., 0], forced, -1)], axis=2)  # [B, K, X]
    repeated = tf.equal(ids[..., :, None], ids[..., None, :]) & _earlier(tf.shape(ids)[2])
    totals = tf.where(tf.reduce_any(repeated, axis=-1), IMPOSSIBLE, totals)

    # A candidate's bank counts the tokens of its whole terms, and of the one that it is furthest into.
    sizes = tf.reduce_sum(tf.cast(terms >= 0, "int32"), axis=-1)[:, None, None]  # [B, 1, 1, C]
    continues = begun[:, :, None] & tf.equal(terms[:, None, None], ids[..., None, None])  # [B, K, X, C, L]
    depth = tf.reduce_max(tf.where(continues, depths, 0), axis=-1)
    whole = met[:, :, None] | tf.equal(depth, sizes)
    banks = tf.reduce_sum(tf.where(whole, sizes, 0), -1) + tf.reduce_max(tf.where(whole, 0, depth), -1)

    best = _allocate(tf.reshape(totals, [batch, -1]), tf.reshape(banks, [batch, -1]), beams.size)
    new_log_probs, new_ids = (
        tf.gather(tf.reshape(x, [batch, -1]), best, batch_dims=1) for x in (totals, ids)
    )

    # The length limit ends every hypothesis. One that lacks a term is kept only if no other can finish.
    complete = tf.reduce_all(met, axis=-1)
    has_other = tf.reduce_any(complete & (end_log_probs > IMPOSSIBLE / 2), axis=1, keepdims=True)
    has_other |= beams.finished.scores[:, :1] > IMPOSSIBLE
    return Selection(
        new_log_probs,
        parents=best // tf.shape(ids)[2],
        ids=tf.maximum(new_ids, 0),
        end_log_probs=tf.where(complete | ~has_other, end_log_probs, IMPOSSIBLE),
        may_end=complete,
        prefers_end=end_log_probs >= children[:, :, 0],
    )


def _allocate(log_probs: tf.Tensor, banks: tf.Tensor, beam_size: tf.Tensor) -> tf.Tensor:
    """The indices `[B, K]` of the candidates that stay: the likeliest, and then the banks in turn."""
    count = tf.shape(log_probs)[1]
    ranked, order = tf.math.top_k(log_probs, count)
    banks = tf.gather(banks, order, batch_dims=1)
    ahead_in_bank = tf.equal(banks[:, :, None], banks[:, None, :]) & _earlier(count)
    # Sort by rank within the bank. Among equal ranks, the bank with more of the terms comes first.
    turn = tf.reduce_sum(tf.cast(ahead_in_bank, "int32"), axis=-1) * (tf.reduce_max(banks) + 1) - banks
    turn = tf.where(ranked > IMPOSSIBLE / 2, turn, 2**30)
    turn = tf.where(tf.equal(tf.range(count), 0), -(2**30), turn)
    return tf.gather(order, tf.math.top_k(-turn, tf.minimum(beam_size, count)).indices, batch_dims=1)


def _progress(history: tf.Tensor, terms: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether each hypothesis holds each term `[B, K, C]`, and ends in its first j tokens `[B, K, C, L]`.

    A term that is listed twice must occur twice. Only its next occurrence can be under way.
    """
    length, longest = tf.shape(history)[2], tf.shape(terms)[2]
    padded = tf.pad(history, [[0, 0], [0, 0], [longest, longest]], constant_values=-2)
    windows = tf.gather(padded, tf.range(longest + length + 1)[:, None] + tf.range(longest), axis=2)
    wanted = terms[:, None, :, None, :]
    agrees = tf.equal(windows[:, :, None], wanted)  # [B, K, C, start, L]
    occurrences = tf.reduce_sum(tf.cast(tf.reduce_all(agrees | (wanted < 0), axis=-1), "int32"), axis=-1)
    same = tf.reduce_all(tf.equal(terms[:, :, None], terms[:, None]), axis=-1) & _earlier(tf.shape(terms)[1])
    before = tf.reduce_sum(tf.cast(same, "int32"), axis=-1)[:, None]  # [B, 1, C]
    met, is_next = (occurrences > before) | (terms[:, None, :, 0] < 0), tf.equal(occurrences, before)
    at_the_end = tf.gather(agrees, longest + length - tf.range(longest), axis=3)
    begun = tf.reduce_all(at_the_end | ~_earlier(longest), axis=-1) & (terms[:, None] >= 0)
    return met, begun & is_next[..., None]


def _earlier(count: tf.Tensor) -> tf.Tensor:
    """`[i, j]` is true where j comes before i."""
    return tf.range(count)[:, None] > tf.range(count)
