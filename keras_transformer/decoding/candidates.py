"""Which K continuations of a row's K hypotheses stay in the beam."""

from typing import NamedTuple

import tensorflow as tf

from keras_transformer.inference.options import MAX_BEAM_SIZE

IMPOSSIBLE = -1e9  # the log-probability of what must not happen; finite, so that no sum is NaN
BLOCK = 128  # logits are searched in blocks of so many


class Scores(NamedTuple):
    """What may follow each of N hypotheses. Only the few best logits are ever normalised."""

    logits: tf.Tensor  # [N, V]; IMPOSSIBLE for the end mark and for what is not allowed
    end_logit: tf.Tensor  # [N]; IMPOSSIBLE if not even the length limit may end the hypothesis here
    may_end: tf.Tensor  # [N]; whether it may end before the limit
    normalizer: tf.Tensor  # [N]; log-probability = logit - normalizer


class Choice(NamedTuple):
    """Each `[B, K]`. The first three describe the new beam, best first, and the rest the old one."""

    log_probs: tf.Tensor
    parents: tf.Tensor
    tokens: tf.Tensor
    best_child: tf.Tensor  # the log-probability of the likeliest continuation
    complete: tf.Tensor  # whether it holds all its terms
    may_end: tf.Tensor


def most_likely(so_far: tf.Tensor, logits: tf.Tensor, endings: tf.Tensor) -> Choice:
    """The paper's choice. A hypothesis may end if its ending would have had a place in the beam."""
    batch, beam_size = tf.unstack(tf.shape(so_far))
    totals, tokens = _best_children(so_far, logits)
    log_probs, best = tf.math.top_k(tf.reshape(totals, [batch, -1]), beam_size)
    chosen = tf.gather(tf.reshape(tokens, [batch, -1]), best, batch_dims=1)
    complete, may_end = tf.ones_like(so_far, "bool"), endings >= log_probs[:, -1:]
    return Choice(log_probs, best // tf.shape(tokens)[2], chosen, totals[:, :, 0], complete, may_end)


def with_terms(so_far: tf.Tensor, logits: tf.Tensor, history: tf.Tensor, terms: tf.Tensor) -> Choice:
    """Dynamic beam allocation (Post and Vilar 2018; Hu et al. 2019), for `terms` `[B, C, L]`.

    Candidates are banked by how many of the terms' tokens they hold. The beam takes each bank's best, then
    each bank's second, so hypotheses that have placed a term need not outscore those that put it off.
    """
    batch, beam_size = tf.unstack(tf.shape(so_far))
    sizes = tf.reduce_sum(tf.cast(terms >= 0, "int32"), axis=-1)[:, None]  # [B, 1, C]
    met, begun = _progress(history, terms)
    depths = tf.range(1, tf.shape(terms)[2] + 1)

    # Beside the likeliest tokens, try the next token of each missing term.
    totals, tokens = _best_children(so_far, logits)
    reached = tf.reduce_max(tf.where(begun, depths, 1), axis=-1, keepdims=True)
    forced = tf.reduce_sum(tf.where(tf.equal(depths, reached), tf.maximum(terms[:, None], 0), 0), axis=-1)
    forced_logits = tf.gather(logits, tf.reshape(forced, [batch * beam_size, -1]), batch_dims=1)
    forced_totals = so_far[:, :, None] + tf.reshape(forced_logits, tf.shape(forced))
    totals = tf.concat([totals, tf.where(met, IMPOSSIBLE, forced_totals)], axis=2)
    tokens = tf.concat([tokens, tf.where(met, -1, forced)], axis=2)  # [B, K, X]
    repeated = tf.equal(tokens[..., :, None], tokens[..., None, :]) & _earlier(tf.shape(tokens)[2])
    totals = tf.where(tf.reduce_any(repeated, axis=-1), IMPOSSIBLE, totals)

    continues = begun[:, :, None] & tf.equal(terms[:, None, None], tokens[..., None, None])  # [B, K, X, C, L]
    depth = tf.reduce_max(tf.where(continues, depths, 0), axis=-1)
    held = met[:, :, None] | tf.equal(depth, sizes[:, None])
    banks = tf.reduce_sum(tf.where(held, sizes[:, None], 0), -1) + tf.reduce_max(tf.where(held, 0, depth), -1)

    width = tf.shape(tokens)[2]
    ranked, order = tf.math.top_k(tf.reshape(totals, [batch, -1]), beam_size * width)
    banks = tf.gather(tf.reshape(banks, [batch, -1]), order, batch_dims=1)
    ahead = tf.equal(banks[:, :, None], banks[:, None, :]) & _earlier(beam_size * width)
    turn = tf.reduce_sum(tf.cast(ahead, "int32"), axis=-1) * (tf.reduce_max(banks) + 1) - banks
    turn = tf.pad(
        tf.where(ranked > IMPOSSIBLE / 2, turn, 2**30)[:, 1:], [[0, 0], [1, 0]], constant_values=-(2**30)
    )
    best = tf.gather(order, tf.math.top_k(-turn, beam_size).indices, batch_dims=1)  # the likeliest first
    log_probs, chosen = (tf.gather(tf.reshape(x, [batch, -1]), best, batch_dims=1) for x in (totals, tokens))
    complete = tf.reduce_all(met, axis=-1)
    return Choice(log_probs, best // width, tf.maximum(chosen, 0), totals[:, :, 0], complete, complete)


def _best_children(so_far: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each hypothesis's K likeliest continuations `[B, K, K]`: log-probabilities and tokens."""
    batch, beam_size = tf.unstack(tf.shape(so_far))
    best, tokens = top_k(logits, tf.minimum(beam_size, tf.shape(logits)[1]))
    shape = [batch, beam_size, -1]
    return so_far[:, :, None] + tf.reshape(best, shape), tf.reshape(tokens, shape)


def top_k(logits: tf.Tensor, k: tf.Tensor, block: int = BLOCK) -> tuple[tf.Tensor, tf.Tensor]:
    """The k largest lie in the k blocks with the largest maxima, which are far cheaper than a ranking."""
    count, rest = divmod(logits.shape[1] or 0, block)
    if rest or count < (k if isinstance(k, int) else MAX_BEAM_SIZE):
        return tf.math.top_k(logits, k)
    blocks = tf.reshape(logits, [-1, count, block])
    chosen = tf.math.top_k(tf.reduce_max(blocks, axis=2), k).indices
    best, places = tf.math.top_k(tf.reshape(tf.gather(blocks, chosen, batch_dims=1), [-1, k * block]), k)
    return best, tf.gather(chosen, places // block, batch_dims=1) * block + places % block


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
    return tf.range(count)[:, None] > tf.range(count)
