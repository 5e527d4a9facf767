"""What a request may ask of each step: no repeats, a given beginning, a random choice."""

from typing import NamedTuple

import tensorflow as tf

from keras_transformer.decoding.candidates import IMPOSSIBLE, Scores
from keras_transformer.decoding.rules import per_hypothesis
from keras_transformer.inference.options import RANGES


class Controls(NamedTuple):
    """Per row."""

    ngram: tf.Tensor  # no run of so many tokens may occur twice; 0 is off
    forced: tf.Tensor  # [B, P], the first tokens, padded with -1
    stem: tf.Tensor  # how the token after those must begin; "" is off
    temperature: tf.Tensor  # 0 is off
    top_k: tf.Tensor  # 0 is off
    top_p: tf.Tensor
    key: tf.Tensor  # a string, of which the random numbers are a hash

    def any_in_use(self) -> tf.Tensor:
        return tf.reduce_any((self.ngram > 0) | tf.not_equal(self.stem, "") | (self.temperature > 0))


def control(scores: Scores, tokens: tf.Tensor, controls: Controls, pieces: tf.Tensor) -> Scores:
    """Narrow `scores` for the hypotheses `tokens` `[N, t]`. `pieces` `[V]` spells each id."""
    ngram = per_hypothesis(controls.ngram, tokens)
    fresh = tf.cond(tf.reduce_any(ngram > 0), lambda: _without_repeats(scores, tokens, ngram), lambda: scores)
    begun = tf.cond(
        tf.reduce_any(tf.not_equal(controls.stem, ""))
        & (tf.shape(tokens)[1] <= tf.shape(controls.forced)[1]),
        lambda: _with_beginning(fresh, scores.logits, tokens, controls, pieces),
        lambda: fresh,
    )
    return tf.cond(
        tf.reduce_any(controls.temperature > 0), lambda: _sampled(begun, tokens, controls), lambda: begun
    )


def _without_repeats(scores: Scores, tokens: tf.Tensor, ngram: tf.Tensor) -> Scores:
    """Forbid each earlier token that followed the same n - 1 tokens as the next one will."""
    length, most = tf.shape(tokens)[1], int(RANGES["no_repeat_ngram"][1])
    padded = tf.pad(tokens, [[0, 0], [most, 0]], constant_values=-1)
    back = tf.range(1, most)
    before = tf.gather(padded, most + tf.range(length + 1)[:, None] - back, axis=1)  # [N, t + 1, most - 1]
    same = tf.equal(before[:, :-1], before[:, -1:]) | (back >= ngram[:, None, None])
    places = tf.cast(tf.where(tf.reduce_all(same, axis=-1) & (ngram[:, None] > 0)), "int32")
    banned = tf.stack([places[:, 0], tf.gather_nd(tokens, places)], axis=1)
    logits = tf.tensor_scatter_nd_update(scores.logits, banned, tf.fill(tf.shape(banned)[:1], IMPOSSIBLE))
    return scores._replace(logits=logits)


def _with_beginning(
    scores: Scores, unblocked: tf.Tensor, tokens: tf.Tensor, controls: Controls, pieces: tf.Tensor
) -> Scores:
    """The user may have stopped typing inside a piece, so the last one is any that begins like it."""
    length = tf.shape(tokens)[1]
    forced = tf.pad(controls.forced, [[0, 0], [0, 1]], constant_values=-1)
    count = tf.reduce_sum(tf.cast(forced >= 0, "int32"), axis=1)
    free = tf.equal(controls.stem, "") | (length > count)
    exact = tf.equal(forced[:, length, None], tf.range(tf.size(pieces)))

    def beginning_alike() -> tf.Tensor:
        sizes = tf.strings.length(controls.stem)[:, None]
        return tf.equal(tf.strings.substr(pieces[None], tf.zeros_like(sizes), sizes), controls.stem[:, None])

    at_stem = tf.equal(length, count) & ~free
    allowed = tf.cond(
        tf.reduce_any(at_stem), lambda: exact | (at_stem[:, None] & beginning_alike()), lambda: exact
    )
    allowed, free = per_hypothesis(allowed, tokens), per_hypothesis(free, tokens)
    logits = tf.where(free[:, None], scores.logits, tf.where(allowed, unblocked, IMPOSSIBLE))
    return scores._replace(logits=logits, may_end=scores.may_end & free)


def _sampled(scores: Scores, tokens: tf.Tensor, controls: Controls) -> Scores:
    """Leave one choice to each row, which has one hypothesis. The end mark is the last column."""
    logits = tf.concat([scores.logits, scores.end_logit[:, None]], axis=1)
    size = tf.shape(logits)[1]
    odds = tf.nn.softmax(logits / controls.temperature[:, None])

    def likeliest() -> tf.Tensor:
        top_k = tf.where(controls.top_k > 0, tf.minimum(controls.top_k, size), size)
        ranked = tf.math.top_k(odds, tf.reduce_max(top_k)).values
        ranked = tf.where(tf.range(tf.shape(ranked)[1]) < top_k[:, None], ranked, 0.0)
        enough = controls.top_p[:, None] * tf.reduce_sum(ranked, axis=1, keepdims=True)
        needed = (tf.cumsum(ranked, axis=1, exclusive=True) < enough) & (ranked > 0)
        least = tf.reduce_min(tf.where(needed, ranked, ranked[:, :1]), axis=1, keepdims=True)
        return tf.where((odds >= least) | ~narrowed[:, None], odds, 0.0)

    narrowed = (controls.top_k > 0) | (controls.top_p < 1)
    sums = tf.cumsum(tf.cast(tf.cond(tf.reduce_any(narrowed), likeliest, lambda: odds), "float64"), axis=1)
    hashed = tf.strings.to_hash_bucket_fast(
        tf.strings.join([controls.key, tf.as_string(tf.shape(tokens)[1])], " "), 2**48
    )
    uniform = (tf.cast(hashed, "float64") + 0.5) / 2**48
    drawn = tf.reduce_sum(tf.cast(sums < uniform[:, None] * sums[:, -1:], "int32"), axis=1)
    logits = tf.where(tf.equal(drawn[:, None], tf.range(size - 1)), scores.logits, IMPOSSIBLE)
    return scores._replace(logits=logits, may_end=tf.equal(drawn, size - 1))
