"""Beam search (section 6.1) over any step function, as one TensorFlow loop.

A row's result depends on that row alone: limits and stopping are per row, and rows that are done leave the
batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from keras_transformer.decoding.candidates import IMPOSSIBLE, Choice, Scores, most_likely, with_terms

# A length penalty rewards every further token, so in theory a hypothesis could win by going on to the limit
# with certainty at each step. Only loops do that. The search gives each this many free tokens, and no more.
HORIZON = 6

# (tokens [N, t], state per hypothesis [N, ...], state per row [B, ...]) -> scores, and both states
Step = Callable[[tf.Tensor, Any, Any], tuple[Scores, Any, Any]]


class Pool(NamedTuple):
    """Each row's K best finished hypotheses, best first."""

    scores: tf.Tensor  # [B, K]; IMPOSSIBLE or less where there is none
    tokens: tf.Tensor  # [B, K, longest limit], padded with the end mark
    cut: tf.Tensor  # [B, K]; ended by the limit, against the model's choice


class Options(NamedTuple):
    limit: tf.Tensor  # [B]; most tokens before the end mark
    alpha: tf.Tensor  # [B]
    n_best: tf.Tensor  # [B]; how many of the pool must be final before the row stops; at most K
    rewarded: tf.Tensor  # [B]; the length past which the penalty rewards no more; at most the limit
    terms: Any = ()  # [B, C, L]; sequences that must occur, padded with -1. All rows have some, or C is 0


class _Rows(NamedTuple):
    """The rows that are still in the batch."""

    index: tf.Tensor  # [B], in the caller's batch
    options: Options
    pool: Pool
    roof: tf.Tensor  # [B]; only lower scores may still enter the pool. IMPOSSIBLE once the row is done
    state: Any
    tokens: tf.Tensor  # [B, K, t]
    log_probs: tf.Tensor  # [B, K], best first
    parents: tf.Tensor  # [B, K], the row of the state per hypothesis that each one continues


def length_penalty(length: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Wu et al. 2016, equation 14. The length counts the end mark."""
    return tf.pow((5.0 + tf.cast(length, "float32")) / 6.0, alpha)


def beam_search(
    step: Step, beam_state: Any, row_state: Any, beam_size: tf.Tensor, options: Options, eos_id: int
) -> Pool:
    """Search from K empty hypotheses a row, of which one is possible. A beam of 1 is greedy decoding."""
    batch = tf.shape(options.limit)[0]
    beams = tf.zeros([batch, beam_size], "int32")
    empty = Pool(
        tf.fill([batch, beam_size], IMPOSSIBLE),
        tf.fill([batch, beam_size, tf.reduce_max(options.limit)], eos_id),
        tf.cast(beams, "bool"),
    )
    log_probs = tf.where(beams + tf.range(beam_size) > 0, IMPOSSIBLE, 0.0)
    roof, tokens = tf.fill([batch], -IMPOSSIBLE), tf.zeros([batch, beam_size, 0], "int32")
    start = _Rows(tf.range(batch), options, empty, roof, row_state, tokens, log_probs, beams)

    def advance(rows: _Rows, beam_state: Any, results: Pool) -> tuple[_Rows, Any, Pool]:
        shape = tf.shape(rows.tokens)
        tokens = tf.reshape(rows.tokens, [shape[0] * shape[1], shape[2]])
        scores, beam_state, state = step(tokens, beam_state, rows.state)
        rows = _close(_extend(rows._replace(state=state), scores, eos_id))
        done = rows.roof <= IMPOSSIBLE
        # Leaving copies the others' caches, so rows that are done wait until they are a few.
        enough = 8 * tf.reduce_sum(tf.cast(done, "int32")) >= shape[0]
        rows, results = tf.cond(enough, lambda: _retire(rows, results, done), lambda: (rows, results))
        parents = tf.reshape(rows.parents, [-1])
        return rows, tf.nest.map_structure(lambda x: tf.gather(x, parents), beam_state), results

    def invariant(x: tf.Tensor) -> tf.TensorShape:
        width = x.shape[-1] if x.shape.rank > 2 and x.dtype.is_floating else None  # a cache keeps its width
        return tf.TensorShape([*[None] * (x.shape.rank - 1), width])

    initial = start, beam_state, empty
    invariants = tf.nest.map_structure(invariant, initial)
    return tf.while_loop(lambda rows, *_: tf.size(rows.index) > 0, advance, initial, invariants)[2]


def _extend(rows: _Rows, scores: Scores, eos_id: int) -> _Rows:
    """Keep K continuations alive, and pool the hypotheses that end here."""
    batch, beam_size, length = tf.unstack(tf.shape(rows.tokens))
    so_far = rows.log_probs - tf.reshape(scores.normalizer, [batch, beam_size])
    endings = so_far + tf.reshape(scores.end_logit, [batch, beam_size])
    plain, terms = partial(most_likely, so_far, scores.logits, endings), rows.options.terms
    constrained = partial(with_terms, so_far, scores.logits, rows.tokens, terms)
    choice: Choice = tf.cond(tf.size(terms) > 0, constrained, plain) if tf.is_tensor(terms) else plain()
    parents = choice.parents + tf.range(batch)[:, None] * beam_size
    history = tf.gather(tf.reshape(rows.tokens, [batch * beam_size, length]), parents)
    may_end = choice.may_end & tf.reshape(scores.may_end, [batch, beam_size])
    at_limit = (length >= rows.options.limit)[:, None]

    def pool_endings() -> Pool:
        penalty = length_penalty(tf.minimum(length, rows.options.rewarded) + 1, rows.options.alpha)
        pool, found = rows.pool, endings / penalty[:, None]
        possible = (endings > IMPOSSIBLE / 2) & (found < rows.roof[:, None])
        # The limit ends all hypotheses, but one that lacks its terms is only a last resort.
        has_none = (pool.scores[:, :1] <= IMPOSSIBLE) & ~tf.reduce_any(choice.complete & possible, 1, True)
        counts = possible & (may_end | (at_limit & (choice.complete | has_none)))
        padding = [[0, 0], [0, 0], [0, tf.shape(pool.tokens)[2] - length]]
        ended = Pool(
            tf.where(counts, found, IMPOSSIBLE),
            tf.pad(rows.tokens, padding, constant_values=eos_id),
            at_limit & (~may_end | (endings < choice.best_child)),
        )
        merged = Pool(*(tf.concat(pair, axis=1) for pair in zip(pool, ended, strict=True)))
        order = tf.math.top_k(merged.scores, beam_size).indices
        return Pool(*(tf.gather(part, order, batch_dims=1) for part in merged))

    return rows._replace(
        pool=tf.cond(tf.reduce_any(may_end | at_limit), pool_endings, lambda: rows.pool),
        tokens=tf.concat([history, choice.tokens[:, :, None]], axis=2),
        log_probs=choice.log_probs,
        parents=parents,
    )


def _close(rows: _Rows) -> _Rows:
    """Lower the roof as live hypotheses, whose log-probability can only fall, lose their chances.

    The best is final first, so that asking for more alternatives never changes it.
    """
    options, scores = rows.options, rows.pool.scores
    _, beam_size, length = tf.unstack(tf.shape(rows.tokens))
    longest = tf.minimum(options.rewarded, length + HORIZON)
    hope = rows.log_probs[:, 0] / length_penalty(longest + 1, options.alpha)
    final = (scores > IMPOSSIBLE / 2) & ((scores >= hope[:, None]) | (beam_size < 2))
    done = (tf.reduce_sum(tf.cast(final, "int32"), axis=1) >= options.n_best) | (length > options.limit)
    roof = tf.where(done, IMPOSSIBLE, tf.where(final[:, 0], scores[:, 0], -IMPOSSIBLE))
    return rows._replace(roof=tf.minimum(rows.roof, roof))


def _retire(rows: _Rows, results: Pool, done: tf.Tensor) -> tuple[_Rows, Pool]:
    going, staying = tf.where(done)[:, 0], tf.where(~done)[:, 0]
    places = tf.gather(rows.index, going)[:, None]
    results = tf.nest.map_structure(
        lambda result, part: tf.tensor_scatter_nd_update(result, places, tf.gather(part, going)),
        results,
        rows.pool,
    )
    return tf.nest.map_structure(lambda x: tf.gather(x, staying), rows), results
