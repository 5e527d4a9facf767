"""What a translation may not contain, whatever the model prefers."""

import numpy as np
import tensorflow as tf

from keras_transformer.decoding.beam_search import IMPOSSIBLE, Scores
from keras_transformer.text.tokenizer import Tokenizer


class Rules:
    """No marks, unknown pieces or control characters, and never a translation without text."""

    def __init__(self, tokenizer: Tokenizer, output_size: int, eos_id: int) -> None:
        pieces = [*tokenizer._pieces, *[b""] * (output_size - tokenizer.vocab_size)]
        # Half a character decodes to U+FFFD, which is not blank.
        self._blank = np.array([not piece.decode(errors="replace").strip() for piece in pieces])
        self._always = np.where(tokenizer._never_written(output_size), IMPOSSIBLE, 0.0).astype("float32")
        self._eos_id = eos_id

    def apply(self, logits: tf.Tensor, tokens: tf.Tensor, limits: tf.Tensor) -> Scores:
        """`logits` `[N, V]` follow `tokens` `[N, t]`, in rows with the length limits `[B]`."""
        top = tf.reduce_max(logits, axis=1, keepdims=True)
        normalizer = top[:, 0] + tf.math.log(tf.reduce_sum(tf.exp(logits - top), axis=1))
        scores = Scores(logits + self._always, logits[:, self._eos_id], normalizer)
        return tf.cond(tf.shape(tokens)[1] < 2, lambda: self._opening(scores, tokens, limits), lambda: scores)

    def _opening(self, scores: Scores, tokens: tf.Tensor, limits: tf.Tensor) -> Scores:
        """A lone space may come first, as it does before a rare character. Then text must follow."""
        nothing_yet = tf.reduce_all(tf.gather(self._blank, tokens), axis=1)
        # At the first step there is one hypothesis a row.
        last_chance = tf.cond(tf.shape(tokens)[1] < 1, lambda: limits < 2, lambda: nothing_yet)
        return scores._replace(
            logits=tf.where(last_chance[:, None] & self._blank, IMPOSSIBLE, scores.logits),
            end_logit=tf.where(nothing_yet, IMPOSSIBLE, scores.end_logit),
        )
