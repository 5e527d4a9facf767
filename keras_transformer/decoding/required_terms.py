"""Choosing a beam whose outputs must hold given terms: dynamic beam allocation.

See Post and Vilar 2018, and Hu et al. 2019. Candidates are sorted into banks by how many of the terms' tokens
they hold. The beam takes each bank's best, then each bank's second, and so on. A hypothesis that has placed
an unlikely term therefore need not outscore those that put it off.

Beside the usual shapes: C terms in a row, of at most L tokens, and X candidates for each hypothesis.
"""

import tensorflow as tf

from keras_transformer.decoding.beam_search import IMPOSSIBLE, Beams, Selection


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
        children: with `ids`, what `likeliest_children` gave.
        end_log_probs: `[B, K]`, of each hypothesis if it ends here.
        log_probs: `[N, V]`, of the next token.
        terms: `[B, C, L]`, padded with -1, for the rows that are still in the batch.
    """
    batch, beam_size = tf.unstack(tf.shape(beams.log_probs))
    met, begun = _progress(beams.ids, terms)

    # Beside the likeliest tokens, try the next token of each missing term, unless it is one of them.
    depths = tf.range(1, tf.shape(terms)[2] + 1)
    reached = tf.reduce_max(tf.where(begun, depths, 1), axis=-1, keepdims=True)
    forced = tf.reduce_sum(tf.where(tf.equal(depths, reached), tf.maximum(terms[:, None], 0), 0), axis=-1)
    forced_log_probs = tf.gather(log_probs, tf.reshape(forced, [batch * beam_size, -1]), batch_dims=1)
    forced_totals = beams.log_probs[:, :, None] + tf.reshape(forced_log_probs, tf.shape(forced))
    totals = tf.concat([children, tf.where(met, IMPOSSIBLE, forced_totals)], axis=2)
    ids = tf.concat([ids, tf.where(met, -1, forced)], axis=2)  # [B, K, X]
    repeated = tf.equal(ids[..., :, None], ids[..., None, :]) & _earlier(tf.shape(ids)[2])
    totals = tf.where(tf.reduce_any(repeated, axis=-1), IMPOSSIBLE, totals)

    # A candidate's bank counts the tokens of its whole terms, and of the one that it is furthest into.
    sizes = tf.reduce_sum(tf.cast(terms >= 0, "int32"), axis=-1)[:, None, None]  # [B, 1, 1, C]
    continues = begun[:, :, None] & tf.equal(terms[:, None, None], ids[..., None, None])  # [B, K, X, C, L]
    depth = tf.reduce_max(tf.where(continues, depths, 0), axis=-1)
    whole = met[:, :, None] | tf.equal(depth, sizes)
    banks = tf.reduce_sum(tf.where(whole, sizes, 0), -1) + tf.reduce_max(tf.where(whole, 0, depth), -1)

    best = _allocate(tf.reshape(totals, [batch, -1]), tf.reshape(banks, [batch, -1]), beam_size)
    new_log_probs, new_ids = (
        tf.gather(tf.reshape(x, [batch, -1]), best, batch_dims=1) for x in (totals, ids)
    )

    # The length limit ends every hypothesis, but one that lacks a term counts only if there is no other.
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
    # Rank in the bank comes first, and among equals the fuller bank.
    turn = tf.reduce_sum(tf.cast(ahead_in_bank, "int32"), axis=-1) * (tf.reduce_max(banks) + 1) - banks
    turn = tf.where(ranked > IMPOSSIBLE / 2, turn, 2**30)
    turn = tf.where(tf.equal(tf.range(count), 0), -(2**30), turn)
    return tf.gather(order, tf.math.top_k(-turn, beam_size).indices, batch_dims=1)


def _progress(history: tf.Tensor, terms: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether each hypothesis holds each term `[B, K, C]`, and ends in its first j tokens `[B, K, C, L]`."""
    length, longest = tf.shape(history)[2], tf.shape(terms)[2]
    padded = tf.pad(history, [[0, 0], [0, 0], [longest, longest]], constant_values=-2)
    windows = tf.gather(padded, tf.range(longest + length + 1)[:, None] + tf.range(longest), axis=2)
    wanted = terms[:, None, :, None, :]
    agrees = tf.equal(windows[:, :, None], wanted)  # [B, K, C, start, L]
    met = tf.reduce_any(tf.reduce_all(agrees | (wanted < 0), axis=-1), axis=-1)
    at_the_end = tf.gather(agrees, longest + length - tf.range(longest), axis=3)
    return met, tf.reduce_all(at_the_end | ~_earlier(longest), axis=-1) & (terms[:, None] >= 0)


def _earlier(count: tf.Tensor) -> tf.Tensor:
    """`[i, j]` is true where j comes before i."""
    return tf.range(count)[:, None] > tf.range(count)
