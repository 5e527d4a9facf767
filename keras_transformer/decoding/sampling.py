"""Drawing sequences at random from any step function, with a temperature, top-k and top-p."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_transformer.checks import check_amount, check_size
from keras_transformer.decoding.beam_search import Step, beam_search
from keras_transformer.errors import UserError
from keras_transformer.inference.options import LEAST_TEMPERATURE

_NOT_DRAWN = -100.0  # This logit loses to the drawn token's 0, yet lets the length limit end the row.


def sample(
    step: Step,
    cache: Any,
    start_ids: Any,
    eos_id: int,
    max_length: Any,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = 1.0,
    seed: Any = None,
) -> tf.Tensor:
    """One random sequence for each row. The first five arguments are those of `beam_search`.

    Each of the others is one number or one for each row, and may be a tensor. They apply in this order.

    Args:
        temperature: divides the logits. 0 is greedy decoding.
        top_k: only this many of the likeliest tokens may be drawn. None or 0 sets no limit.
        top_p: only the fewest likeliest tokens that have this share of the remaining probability may be
            drawn (Holtzman et al. 2020).
        seed: a whole number that fixes the draws. A row with a seed of its own draws the same in any batch.
            Without one, every call draws anew, in a graph too.

    Returns:
        Ids `[B, max_length]`, without the start mark and padded with `eos_id`.
    """
    start_ids = tf.convert_to_tensor(start_ids)
    per_row = partial(_per_row, start_ids)
    options = (
        tf.maximum(per_row("temperature", temperature, partial(check_amount, zero=True)), LEAST_TEMPERATURE),
        per_row("top_k", 0 if top_k is None else top_k, partial(check_size, smallest=0), "int64"),
        per_row("top_p", 1.0 if top_p is None else top_p, _check_share),
        _keys(start_ids, seed),
    )

    def drawing_step(ids: tf.Tensor, state: tuple) -> tuple[tf.Tensor, tuple]:
        cache, rows, position = state
        logits, cache = step(ids, cache)
        logits = tf.cast(logits, "float32")
        if logits.shape.rank in (2, None):  # `beam_search` refuses any other, and says what to do.
            own_temperature, own_top_k, own_top_p, key = (tf.gather(one, rows) for one in options)
            own_top_k = tf.cast(tf.minimum(own_top_k, tf.shape(logits, "int64")[1]), "int32")
            drawn = draw(logits, own_temperature, own_top_k, own_top_p, key, position)
            is_drawn = tf.equal(drawn[:, None], tf.range(tf.shape(logits)[1]))
            is_drawn.set_shape(logits.shape)
            logits = tf.where(is_drawn, 0.0, _NOT_DRAWN)
        return logits, (cache, rows, position + 1)

    # A greedy search over the drawn tokens keeps the limits, and drops finished rows from the batch.
    cache, rows = () if cache is None else cache, tf.range(tf.size(start_ids))
    ids, _ = beam_search(drawing_step, (cache, rows, tf.constant(0)), start_ids, eos_id, max_length, 1, 0.0)
    return ids[:, 0]


def draw(
    logits: tf.Tensor,
    temperature: tf.Tensor,
    top_k: tf.Tensor,
    top_p: tf.Tensor,
    key: tf.Tensor,
    position: tf.Tensor,
) -> tf.Tensor:
    """A column of `logits` `[B, V]` for each row. Its random number is a hash of its `key` and `position`.

    A token that is as likely as one within `top_k` or `top_p` may be drawn too.
    """
    size = tf.shape(logits)[1]
    probs = tf.nn.softmax(logits / temperature[:, None])
    narrowed = (top_k > 0) | (top_p < 1)

    def likeliest_only() -> tf.Tensor:
        count = tf.where(top_k > 0, tf.minimum(top_k, size), size)
        ranked = tf.math.top_k(probs, tf.reduce_max(count)).values
        ranked = tf.where(tf.range(tf.shape(ranked)[1]) < count[:, None], ranked, 0.0)
        enough = top_p[:, None] * tf.reduce_sum(ranked, axis=1, keepdims=True)
        needed = (tf.cumsum(ranked, axis=1, exclusive=True) < enough) & (ranked > 0)
        least = tf.reduce_min(tf.where(needed, ranked, ranked[:, :1]), axis=1, keepdims=True)
        return tf.where((probs >= least) | ~narrowed[:, None], probs, 0.0)

    kept = tf.cond(tf.reduce_any(narrowed), likeliest_only, lambda: probs)
    cumulative = tf.cumsum(tf.cast(kept, "float64"), axis=1)
    seed = tf.strings.join([key, tf.as_string(position)], " ")
    uniform = (tf.cast(tf.strings.to_hash_bucket_fast(seed, 2**48), "float64") + 0.5) / 2**48
    return tf.reduce_sum(tf.cast(cumulative < uniform[:, None] * cumulative[:, -1:], "int32"), axis=1)


def _keys(start_ids: tf.Tensor, seed: Any) -> tf.Tensor:
    """A string for each row, from which its random numbers follow."""
    if seed is None:
        # `tf.random.uniform` would store the global seed in an export, and all its servers would draw alike.
        bounds = {"minval": tf.constant(0, "int64"), "maxval": tf.constant(2**62, "int64")}
        seed = tf.raw_ops.RandomUniformInt(shape=tf.zeros([0], "int32"), **bounds)
    seeds = _per_row(start_ids, "seed", seed, _check_seed, "int64")
    # Rows that share one seed must still differ from each other.
    rows = tf.range(tf.size(start_ids)) * tf.cast(tf.equal(tf.rank(seed), 0), "int32")
    return tf.strings.join([tf.as_string(seeds), tf.as_string(rows)], " ")


def _per_row(
    start_ids: tf.Tensor, name: str, value: Any, check: Callable[[str, Any], None], dtype: str = "float32"
) -> tf.Tensor:
    """`value` as `[B]`. A tensor in a graph has only its type and shape to check."""
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    if known is not None:
        for one in np.ravel(np.asarray(known, object)).tolist():
            check(name, one.item() if isinstance(one, np.generic) else one)
    if not tf.is_tensor(value):
        value = tf.constant(np.asarray(value, dtype))
    if dtype == "int64" and not value.dtype.is_integer:
        raise UserError(f"{name} is {value.dtype.name}; it must be a whole number.")
    if value.shape.rank and not value.shape.is_compatible_with([start_ids.shape.num_elements()]):
        raise UserError(f"{name} has the shape {value.shape}; give one number, or one for each row.")
    return tf.broadcast_to(tf.cast(value, dtype), [tf.size(start_ids)])


def _check_share(name: str, value: Any) -> None:
    check_amount(name, value, zero=True)
    if value > 1:
        raise UserError(f"{name} is {value!r}; it must be a share, at most 1.")


def _check_seed(name: str, value: Any) -> None:
    check_size(name, value, smallest=0)
    if value >= 2**63:
        raise UserError(f"{name} is {value!r}; it must be below 2**63.")
