"""What a translation may not contain, whatever the model prefers."""

import numpy as np
import tensorflow as tf

from keras_transformer.decoding.candidates import IMPOSSIBLE, Scores
from keras_transformer.text.tokenizer import Tokenizer


class Rules:
    """No marks or control characters, and never a translation without text."""

    def __init__(self, tokenizer: Tokenizer, output_size: int, eos_id: int) -> None:
        self.pieces = [*tokenizer.pieces, *[b""] * (output_size - tokenizer.vocab_size)]
        self.never = tokenizer.never_written(output_size)
        self._forbidden = tokenizer.never_chosen(output_size)
        # Half a character decodes to U+FFFD, which is not blank.
        self.blank = np.array([not piece.decode(errors="replace").strip() for piece in self.pieces])
        self._eos_id = eos_id

    def apply(self, logits: tf.Tensor, tokens: tf.Tensor, limits: tf.Tensor) -> Scores:
        """`logits` `[N, V]` follow `tokens` `[N, t]`, in rows with the length limits `[B]`."""
        top = tf.reduce_max(logits, axis=1, keepdims=True)
        normalizer = top[:, 0] + tf.math.log(tf.reduce_sum(tf.exp(logits - top), axis=1))
        end_logit = logits[:, self._eos_id]
        with tf.control_dependencies([normalizer, end_logit]):  # as their last reader, this needs no copy
            allowed = logits + np.where(self._forbidden, IMPOSSIBLE, 0.0).astype("float32")
        scores = Scores(allowed, end_logit, tf.ones_like(normalizer, "bool"), normalizer)
        return tf.cond(tf.shape(tokens)[1] < 2, lambda: self._opening(scores, tokens, limits), lambda: scores)

    def _opening(self, scores: Scores, tokens: tf.Tensor, limits: tf.Tensor) -> Scores:
        """A lone space may come first, as it does before a rare character. Then text must follow."""
        nothing_yet = tf.reduce_all(tf.gather(self.blank, tokens), axis=1)
        last_chance = nothing_yet & ((tf.shape(tokens)[1] > 0) | (per_hypothesis(limits, tokens) < 2))
        return scores._replace(
            logits=tf.where(last_chance[:, None] & self.blank, IMPOSSIBLE, scores.logits),
            end_logit=tf.where(nothing_yet, IMPOSSIBLE, scores.end_logit),
        )


def per_hypothesis(per_row: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    """`[B, ...]` to `[N, ...]`, for the hypotheses `tokens` `[N, t]`."""
    count = tf.shape(tokens)[0]
    return tf.gather(per_row, tf.range(count) // (count // tf.shape(per_row)[0]))
