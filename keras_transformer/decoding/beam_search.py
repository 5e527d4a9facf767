"""Beam search (section 6.1) over any step function, as one TensorFlow loop.

Each of the B rows starts with one live hypothesis, and then keeps K. Apart from them, it keeps its K best
finished ones. A row's result depends on that row alone: limits and stopping are per row, and rows that are
done leave the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_transformer.checks import check_amount, check_size
from keras_transformer.errors import UserError
from keras_transformer.inference.options import IMPOSSIBLE

_BLOCK_WIDTHS, _LEAST_FOR_BLOCKS = range(8, 257), 2048


class Finished(NamedTuple):
    """Each row's K best finished hypotheses, best first."""

    ids: tf.Tensor  # [B, K, T], padded with the end mark
    scores: tf.Tensor  # [B, K]; IMPOSSIBLE where there is no hypothesis
    cut: tf.Tensor  # [B, K]; whether the length limit ended it, against the model's choice


class Beams(NamedTuple):
    """The state of the search, for the rows that are still in the batch."""

    rows: tf.Tensor  # [B]: their places in the caller's batch
    ids: tf.Tensor  # [B, K, t]: the live hypotheses, without the start mark
    log_probs: tf.Tensor  # [B, K], best first
    finished: Finished
    score_ceiling: tf.Tensor  # [B]: only lower scores may still join `finished`. IMPOSSIBLE once done

    @property
    def size(self) -> tf.Tensor:
        """K, even while a row has fewer live hypotheses."""
        return tf.shape(self.finished.scores)[1]


class Selection(NamedTuple):
    """How the beam goes on. Each is `[B, K]`; the first three describe the new beam, the rest the old."""

    log_probs: tf.Tensor
    parents: tf.Tensor  # which of its row's old hypotheses each new one continues
    ids: tf.Tensor  # and with which token
    end_log_probs: tf.Tensor  # of each old hypothesis, if it ends here
    may_end: tf.Tensor  # whether it may end here; the length limit ends it even so
    prefers_end: tf.Tensor  # whether ending is likelier than each of its continuations


class _Limits(NamedTuple):
    """The options of the rows that are still in the batch."""

    max_length: tf.Tensor
    penalty_length_cap: tf.Tensor
    alpha: tf.Tensor
    n_best: tf.Tensor


Step = Callable[[tf.Tensor, Any], tuple[Any, Any]]  # ids [N, 1] and cache to [N, V] and the next cache
Select = Callable[[Beams, Any], Selection]  # from a step's first result, which only this function reads


def beam_search(
    step: Step,
    cache: Any,
    start_ids: Any,
    eos_id: int,
    max_length: Any,
    beam_size: int = 4,
    length_penalty: float = 0.6,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The best sequences of any model that gives logits one step at a time. It runs in `tf.function` too.

    Args:
        step: takes each hypothesis's newest id `[N, 1]` and the cache, and returns logits `[N, V]` and the
            next cache. N is B at first, then up to B * K, and falls as rows finish, so whatever differs by
            row must travel in the cache.
        cache: from `Decoder.new_cache(B)`, or tensors with one row each, or a tuple or dict of those.
        start_ids: `[B]`, the first input of each row.
        eos_id: the end mark.
        max_length: the most ids before the end mark, which is then forced. One number, or one for each row.
        beam_size: K. A beam of 1 is greedy decoding.
        length_penalty: the paper's alpha. A score is the log-probability over ((5 + length) / 6) ** alpha,
            both with the end mark.

    Returns:
        Ids `[B, K, max_length]`, best first, without the start mark and padded with `eos_id`, and scores
        `[B, K]`. Where a row has fewer than K possible sequences, the other scores are -1e9.
    """
    start_ids = _check_arguments(start_ids, eos_id, max_length, beam_size, length_penalty)

    def log_probs_step(ids: tf.Tensor, cache: Any) -> tuple[tf.Tensor, Any]:
        logits, cache = step(ids, cache)
        logits = tf.cast(logits, "float32")
        if logits.shape.rank not in (2, None):
            raise UserError(f"step returned logits of shape {logits.shape}, not [N, V]. Take logits[:, -1].")
        if logits.shape.rank and logits.shape[1] is not None and eos_id >= logits.shape[1]:
            raise UserError(f"eos_id is {eos_id}, but step returned logits for only {logits.shape[1]} ids.")
        return tf.nn.log_softmax(logits), cache

    def for_each_row(value: Any, dtype: str) -> tf.Tensor:
        return tf.broadcast_to(tf.cast(value, dtype), tf.shape(start_ids))

    found = search(
        log_probs_step,
        () if cache is None else cache,
        start_ids,
        eos_id=eos_id,
        beam_size=beam_size,
        max_length=for_each_row(max_length, "int32"),
        alpha=for_each_row(length_penalty, "float32"),
        n_best=for_each_row(beam_size, "int32"),
    )
    return found.ids, found.scores


def search(
    step: Step,
    cache: Any,
    start_ids: tf.Tensor,
    *,
    eos_id: int,
    beam_size: tf.Tensor | int,
    max_length: tf.Tensor,
    alpha: tf.Tensor,
    n_best: tf.Tensor,
    penalty_length_cap: tf.Tensor | None = None,
    horizon: int | None = None,
    select: Select | None = None,
) -> Finished:
    """The search itself. `step` gives log-probabilities, and the options that are tensors are `[B]`.

    Args:
        n_best: a row stops once this many of its finished hypotheses cannot be beaten.
        penalty_length_cap: past this length, the length penalty favours no further tokens.
        horizon: stop sooner, by assuming that no live hypothesis gains from more than this many more tokens.
        select: chooses the next beam, in place of the K likeliest continuations.
    """
    cap = max_length if penalty_length_cap is None else tf.minimum(penalty_length_cap, max_length)
    select = select or partial(_select_likeliest, eos_id)

    def until_rows_leave(beams: Beams, newest: tf.Tensor, cache: Any, results: Finished) -> tuple:
        """The steps that share one batch. Whatever depends only on that is worked out once."""
        limits = _Limits(*(tf.gather(option, beams.rows) for option in (max_length, cap, alpha, n_best)))
        rows, shortest = tf.range(tf.size(beams.rows))[:, None], tf.reduce_min(limits.max_length)

        def advance(
            beams: Beams, newest: tf.Tensor, cache: Any, is_ending: tf.Tensor, goes_on: tf.Tensor
        ) -> tuple:
            _, live, length = tf.unstack(tf.shape(beams.ids))
            log_probs, cache = step(tf.reshape(newest, [-1, 1]), cache)
            selection = select(beams, log_probs)

            # Hypotheses that end here compete with those that finished earlier. Most steps come before any.
            is_ending |= tf.reduce_any(selection.may_end) | (length >= shortest)
            finished, ceiling, goes_on = tf.cond(
                is_ending,
                lambda: _settle(beams, selection, length, limits, horizon, eos_id),
                lambda: (beams.finished, beams.score_ceiling, goes_on),
            )

            # The others grow by a token.
            history = tf.gather(beams.ids, selection.parents, batch_dims=1)
            ids = tf.concat([history, tf.expand_dims(selection.ids, 2)], axis=2)
            beams = Beams(beams.rows, ids, selection.log_probs, finished, ceiling)
            return beams, selection.ids, _reorder(cache, selection.parents + rows * live), is_ending, goes_on

        state = beams, newest, cache, tf.reduce_any(beams.finished.scores > IMPOSSIBLE), tf.constant(True)
        state = tf.while_loop(lambda *state: state[-1], advance, state, (*shapes[:3], *_any_size(state[3:])))
        return _retire_done_rows(state[0], state[1], state[2], results)

    batch = tf.size(start_ids)
    nothing = Finished(
        tf.fill([batch, beam_size, tf.maximum(tf.reduce_max(max_length), 0)], eos_id),
        tf.fill([batch, beam_size], IMPOSSIBLE),
        tf.fill([batch, beam_size], False),
    )
    beams = Beams(
        tf.range(batch),
        tf.zeros([batch, 1, 0], "int32"),
        tf.zeros([batch, 1]),
        nothing,
        tf.fill([batch], -IMPOSSIBLE),
    )
    newest, cache = start_ids[:, None], tf.nest.map_structure(tf.convert_to_tensor, cache)
    shapes = _any_size(beams), _any_size(newest), cache_shapes(cache), _any_size(nothing)
    state = beams, newest, cache, nothing
    return tf.while_loop(lambda beams, *_: tf.size(beams.rows) > 0, until_rows_leave, state, shapes)[-1]


def likeliest_children(beams: Beams, log_probs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each hypothesis's K likeliest continuations `[B, K, K]`: their log-probabilities and last ids."""
    best, ids = _top_k(log_probs, beams.size)
    shape = tf.concat([tf.shape(beams.log_probs), [-1]], axis=0)
    return tf.expand_dims(beams.log_probs, 2) + tf.reshape(best, shape), tf.reshape(ids, shape)


def _top_k(values: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """TensorFlow's own takes five times as long as a maximum, so it gets only the k best blocks."""
    size = values.shape[1] or 0
    # `top_k` reads one maximum for each block, and then k whole blocks. Choose the width at which that is the
    # fewest values for the paper's beam of 4.
    widths = (width for width in _BLOCK_WIDTHS if size % width == 0)
    block = min(widths, key=lambda width: size / width + 4 * width, default=0)
    if size < _LEAST_FOR_BLOCKS or not block:
        return tf.math.top_k(values, tf.minimum(k, tf.shape(values)[1]))
    blocks = tf.reshape(values, [-1, size // block, block])
    chosen = tf.math.top_k(tf.reduce_max(blocks, axis=2), tf.minimum(k, size // block)).indices
    left = tf.reshape(tf.gather(blocks, chosen, batch_dims=1), [tf.shape(values)[0], -1])
    best, places = tf.math.top_k(left, tf.minimum(k, size))
    return best, tf.gather(chosen, places // block, batch_dims=1) * block + places % block


def most_likely(beams: Beams, children: tf.Tensor, ids: tf.Tensor, end_log_probs: tf.Tensor) -> Selection:
    """The K best of `likeliest_children`. A hypothesis may end if its ending would be among them."""
    batch, live, each = tf.unstack(tf.shape(children))
    by_row = tf.stack([batch, -1])
    log_probs, best = tf.math.top_k(tf.reshape(children, by_row), tf.minimum(beams.size, live * each))
    return Selection(
        log_probs,
        parents=best // each,
        ids=tf.gather(tf.reshape(ids, by_row), best, batch_dims=1),
        end_log_probs=end_log_probs,
        may_end=end_log_probs >= log_probs[:, -1:],
        prefers_end=end_log_probs >= children[:, :, 0],
    )


def _select_likeliest(eos_id: int, beams: Beams, log_probs: tf.Tensor) -> Selection:
    end_log_probs = beams.log_probs + tf.reshape(log_probs[:, eos_id], tf.shape(beams.log_probs))
    going_on = tf.where(tf.equal(tf.range(tf.shape(log_probs)[1]), eos_id), IMPOSSIBLE, log_probs)
    return most_likely(beams, *likeliest_children(beams, going_on), end_log_probs)


def _length_penalty(length: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Wu et al. 2016, equation 14, for `length` tokens and the end mark."""
    return tf.pow((5.0 + tf.cast(length + 1, "float32")) / 6.0, alpha)


def _settle(
    beams: Beams, selection: Selection, length: tf.Tensor, limits: _Limits, horizon: int | None, eos_id: int
) -> tuple[Finished, tf.Tensor, tf.Tensor]:
    """The finished hypotheses, the score ceiling, and whether the batch goes on with the same rows."""
    at_limit, cap = length >= limits.max_length, limits.penalty_length_cap
    penalty = _length_penalty(tf.minimum(length, cap), limits.alpha)
    finished = _add_finished(beams, selection, penalty, at_limit[:, None], eos_id)

    # A log-probability can only fall, so a live hypothesis does best by going on at no further cost.
    longest = cap if horizon is None else tf.minimum(cap, length + 1 + horizon)
    best_possible = selection.log_probs[:, 0] / _length_penalty(longest, limits.alpha)
    ceiling = _score_ceiling(finished.scores, best_possible, limits.n_best, at_limit)
    ceiling = tf.minimum(beams.score_ceiling, ceiling)

    # Removing rows copies the whole cache, so wait until 1/8 of the batch is done.
    return finished, ceiling, 8 * tf.reduce_sum(tf.cast(ceiling <= IMPOSSIBLE, "int32")) < tf.size(ceiling)


def _add_finished(
    beams: Beams, selection: Selection, penalty: tf.Tensor, at_limit: tf.Tensor, eos_id: int
) -> Finished:
    scores, ends = selection.end_log_probs / penalty[:, None], selection.may_end | at_limit
    counts = ends & (selection.end_log_probs > IMPOSSIBLE / 2) & (scores < beams.score_ceiling[:, None])
    padding = [[0, 0], [0, 0], [0, tf.shape(beams.finished.ids)[2] - tf.shape(beams.ids)[2]]]
    new = Finished(
        tf.pad(beams.ids, padding, constant_values=eos_id),
        tf.where(counts, scores, IMPOSSIBLE),
        at_limit & ~(selection.may_end & selection.prefers_end),
    )
    both = Finished(*(tf.concat(pair, axis=1) for pair in zip(beams.finished, new, strict=True)))
    best = tf.math.top_k(both.scores, beams.size).indices
    return Finished(*(tf.gather(part, best, batch_dims=1) for part in both))


def _score_ceiling(
    scores: tf.Tensor, best_possible: tf.Tensor, n_best: tf.Tensor, at_limit: tf.Tensor
) -> tf.Tensor:
    """Mark a row done once `n_best` finished hypotheses beat the best score that a live one can reach.

    While the search goes on for the others, nothing may overtake a best hypothesis that is already settled.
    Asking for more alternatives therefore never changes the first, even with a `horizon`.
    """
    greedy = tf.shape(scores)[1] < 2  # it stops at its first end mark
    settled = (scores > IMPOSSIBLE / 2) & ((scores >= best_possible[:, None]) | greedy)
    done = at_limit | (tf.reduce_sum(tf.cast(settled, "int32"), axis=1) >= n_best)
    return tf.where(done, IMPOSSIBLE, tf.where(settled[:, 0], scores[:, 0], -IMPOSSIBLE))


def _retire_done_rows(beams: Beams, newest: tf.Tensor, cache: Any, results: Finished) -> tuple:
    """Move the rows that are done from the batch to `results`."""
    done = beams.score_ceiling <= IMPOSSIBLE
    going, staying = (tf.cast(tf.where(rows)[:, 0], "int32") for rows in (done, ~done))
    places = tf.gather(beams.rows, going)[:, None]
    with_them = tf.nest.map_structure(
        lambda result, part: tf.tensor_scatter_nd_update(result, places, tf.gather(part, going)),
        results,
        beams.finished,
    )
    rest = tf.nest.map_structure(lambda x: tf.gather(x, staying), (beams, newest))
    return *rest, _keep_rows(cache, staying, tf.shape(newest)[1]), with_them


def _reorder(cache: Any, parents: tf.Tensor) -> Any:
    """The cache of a new beam. `parents` `[B, K]` numbers the old hypotheses across all rows."""
    return _map_cache(cache, lambda part: part.reorder(parents), tf.reshape(parents, [-1]))


def _keep_rows(cache: Any, rows: tf.Tensor, beam_size: tf.Tensor) -> Any:
    hypotheses = tf.reshape(rows[:, None] * beam_size + tf.range(beam_size), [-1])
    return _map_cache(cache, lambda part: part.keep_rows(rows), hypotheses)


def _map_cache(cache: Any, by_itself: Callable[[Any], Any], hypotheses: tf.Tensor) -> Any:
    """A decoder's cache rearranges itself. Any other tensor has a row for each hypothesis, or is a scalar."""

    def visit(part: Any) -> Any:
        if hasattr(part, "reorder"):
            return by_itself(part)
        if keras.tree.is_nested(part):
            return None  # which makes `traverse` look inside
        part = tf.convert_to_tensor(part)
        return part if part.shape.rank == 0 else tf.gather(part, hypotheses)

    return keras.tree.traverse(visit, cache)


def _any_size(tensors: Any) -> Any:
    return tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), tensors)


def cache_shapes(cache: Any) -> Any:
    """What stays the same from step to step: only the width of the cache's vectors, which layers need."""

    def shape(x: tf.Tensor) -> tf.TensorShape:
        is_vectors = x.dtype.is_floating and x.shape.rank > 1
        return _any_size(x)[:-1] + x.shape[-1:] if is_vectors else _any_size(x)

    return tf.nest.map_structure(shape, cache)


def _check_arguments(start_ids: Any, eos_id: int, max_length: Any, beam_size: Any, alpha: Any) -> tf.Tensor:
    """Returns `start_ids` as a tensor. Other arguments that are tensors have no value to check in a graph."""
    if keras.backend.backend() != "tensorflow":
        raise UserError(f"beam_search needs KERAS_BACKEND=tensorflow, not {keras.backend.backend()}.")
    check_size("eos_id", eos_id, smallest=0)
    if not tf.is_tensor(beam_size):
        check_size("beam_size", beam_size)
    if not tf.is_tensor(alpha):
        check_amount("length_penalty", alpha, zero=True)
    limits = tf.get_static_value(max_length)  # AutoGraph cannot convert `:=` in a condition.
    if limits is not None:
        for limit in np.ravel(limits).tolist():
            check_size("max_length", limit)
    start_ids = tf.convert_to_tensor(start_ids)
    if start_ids.shape.rank != 1 or not start_ids.dtype.is_integer:
        raise UserError(
            f"start_ids is {start_ids.dtype.name} of shape {start_ids.shape}; give one whole number a row."
        )
    return tf.cast(start_ids, "int32")
