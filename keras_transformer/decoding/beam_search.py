"""Beam search (section 6.1) over any step function, as one TensorFlow loop.

A row's result depends on that row alone: limits and stopping are per row, and a row that is done leaves
the batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

IMPOSSIBLE = -1e9  # the log-probability of what must not happen; finite, so that no sum is NaN


class Scores(NamedTuple):
    """What may follow each of N hypotheses. Only the few best logits are ever normalised."""

    logits: tf.Tensor  # [N, V]; IMPOSSIBLE for the end mark and for what is not allowed
    end_logit: tf.Tensor  # [N]; IMPOSSIBLE if the hypothesis may not end here
    normalizer: tf.Tensor  # [N]; log-probability = logit - normalizer


# (tokens [N, t], state per hypothesis [N, ...], state per row [B, ...]) -> scores, state per hypothesis
Step = Callable[[tf.Tensor, Any, Any], tuple[Scores, Any]]


class Pool(NamedTuple):
    """Each row's K best finished hypotheses, best first."""

    scores: tf.Tensor  # [B, K]; IMPOSSIBLE or less where there is none
    tokens: tf.Tensor  # [B, K, longest limit], padded with the end mark
    cut: tf.Tensor  # [B, K]; ended by the limit, against the model's choice


class Options(NamedTuple):
    """Each `[B]`."""

    limit: tf.Tensor  # most tokens before the end mark
    alpha: tf.Tensor
    n_best: tf.Tensor  # how many of the pool must be final before the row stops; at most K


class _Rows(NamedTuple):
    """The rows that are still being searched, with k live hypotheses each: 1 at first, then K."""

    index: tf.Tensor  # [B], in the caller's batch
    options: Options
    pool: Pool
    state: Any
    tokens: tf.Tensor  # [B, k, t]
    log_probs: tf.Tensor  # [B, k], best first
    parents: tf.Tensor  # [B, k], the row of the state per hypothesis that each one continues


def length_penalty(length: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Wu et al. 2016, equation 14. The length counts the end mark."""
    return tf.pow((5.0 + tf.cast(length, "float32")) / 6.0, alpha)


def beam_search(
    step: Step, beam_state: Any, row_state: Any, beam_size: tf.Tensor, options: Options, eos_id: int
) -> Pool:
    """Search from one empty hypothesis a row. A beam of 1 is greedy decoding."""
    batch = tf.shape(options.limit)[0]
    empty = Pool(
        tf.fill([batch, beam_size], IMPOSSIBLE),
        tf.fill([batch, beam_size, tf.reduce_max(options.limit)], eos_id),
        tf.zeros([batch, beam_size], "bool"),
    )
    index = tf.range(batch)
    start = _Rows(
        index,
        options,
        empty,
        row_state,
        tf.zeros([batch, 1, 0], "int32"),
        tf.zeros([batch, 1]),
        index[:, None],
    )

    def advance(rows: _Rows, beam_state: Any, results: Pool) -> tuple[_Rows, Any, Pool]:
        shape = tf.shape(rows.tokens)
        scores, beam_state = step(
            tf.reshape(rows.tokens, [shape[0] * shape[1], shape[2]]), beam_state, rows.state
        )
        rows = _extend(rows, scores, beam_size, eos_id)
        done = _is_done(rows, beam_size)
        rows, results = tf.cond(
            tf.reduce_any(done), lambda: _retire(rows, results, done), lambda: (rows, results)
        )
        parents = tf.reshape(rows.parents, [-1])
        return rows, tf.nest.map_structure(lambda x: tf.gather(x, parents), beam_state), results

    def loose(tensors: Any) -> Any:
        return tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), tensors)

    def growing(tensors: Any) -> Any:  # a model's state keeps its width, and may change in all else
        return tf.nest.map_structure(lambda x: loose(x)[:-1].concatenate(x.shape[-1:]), tensors)

    invariants = loose(start)._replace(state=growing(row_state)), growing(beam_state), loose(empty)
    return tf.while_loop(
        lambda rows, *_: tf.size(rows.index) > 0, advance, (start, beam_state, empty), invariants
    )[2]


def _extend(rows: _Rows, scores: Scores, beam_size: tf.Tensor, eos_id: int) -> _Rows:
    """Keep the K best continuations alive, and pool the hypotheses that end here."""
    batch, live, length = tf.unstack(tf.shape(rows.tokens))
    so_far = tf.reshape(rows.log_probs, [-1]) - scores.normalizer
    width = tf.minimum(beam_size, tf.shape(scores.logits)[1])
    logits, candidates = tf.math.top_k(scores.logits, width)
    totals = tf.reshape(so_far[:, None] + logits, [batch, live * width])
    log_probs, best = tf.math.top_k(totals, tf.minimum(beam_size, live * width))
    parents = best // width + tf.range(batch)[:, None] * live
    newest = tf.gather(tf.reshape(candidates, [batch, live * width]), best, batch_dims=1)
    history = tf.gather(tf.reshape(rows.tokens, [batch * live, length]), parents)

    # An ending counts if it would have had a place in the beam, or if the limit leaves no choice.
    endings = tf.reshape(so_far + scores.end_logit, [batch, live])
    at_limit = (length >= rows.options.limit)[:, None]
    has_place = (endings >= log_probs[:, -1:]) | (live * width < beam_size)
    counts = (has_place | at_limit) & (endings > IMPOSSIBLE / 2)

    def pool_endings() -> Pool:
        pool = rows.pool
        penalty = length_penalty(length + 1, rows.options.alpha)[:, None]
        padding = [[0, 0], [0, 0], [0, tf.shape(pool.tokens)[2] - length]]
        ended = Pool(
            tf.where(counts, endings / penalty, IMPOSSIBLE),
            tf.pad(rows.tokens, padding, constant_values=eos_id),
            at_limit & tf.reshape(scores.end_logit < logits[:, 0], [batch, live]),
        )
        merged = Pool(*(tf.concat(pair, axis=1) for pair in zip(pool, ended, strict=True)))
        order = tf.math.top_k(merged.scores, beam_size).indices
        return Pool(*(tf.gather(part, order, batch_dims=1) for part in merged))

    return rows._replace(
        pool=tf.cond(tf.reduce_any(counts), pool_endings, lambda: rows.pool),
        tokens=tf.concat([history, newest[:, :, None]], axis=2),
        log_probs=log_probs,
        parents=parents,
    )


def _is_done(rows: _Rows, beam_size: tf.Tensor) -> tf.Tensor:
    """Whether no live hypothesis can still enter the n best. Its log-probability can only fall."""
    options = rows.options
    ceiling = rows.log_probs[:, 0] / length_penalty(options.limit + 1, options.alpha)
    to_beat = tf.gather(rows.pool.scores, options.n_best - 1, batch_dims=1)
    found = to_beat > IMPOSSIBLE / 2
    return (found & ((to_beat >= ceiling) | (beam_size < 2))) | (tf.shape(rows.tokens)[2] > options.limit)


def _retire(rows: _Rows, results: Pool, done: tf.Tensor) -> tuple[_Rows, Pool]:
    going, staying = tf.where(done)[:, 0], tf.where(~done)[:, 0]
    places = tf.gather(rows.index, going)[:, None]
    results = tf.nest.map_structure(
        lambda result, part: tf.tensor_scatter_nd_update(result, places, tf.gather(part, going)),
        results,
        rows.pool,
    )
    return tf.nest.map_structure(lambda x: tf.gather(x, staying), rows), results
