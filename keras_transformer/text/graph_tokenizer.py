"""A `Tokenizer` as TensorFlow ops, all of which stock TF Serving has."""

import tensorflow as tf
import tensorflow_text

from keras_transformer.text.tokenizer import ESCAPES, Tokenizer


class GraphTokenizer(tf.Module):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._sentencepiece = tensorflow_text.SentencepieceTokenizer(tokenizer._model)
        # Ids past the vocabulary, as in a model with more rows than pieces, all spell nothing.
        self._pieces = tf.constant([*tokenizer._pieces, b""])

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Valid UTF-8 `[B]` to ids `[B, None]`."""
        texts = tensorflow_text.normalize_utf8(texts, "NFC")
        for plain, escaped in ESCAPES:
            texts = tf.strings.regex_replace(texts, plain, escaped)
        return self._sentencepiece.tokenize(texts)

    def decode(self, ids: tf.Tensor) -> tf.Tensor:
        """Ids `[..., T]` to valid UTF-8 `[...]`. Padding and marks leave no trace."""
        # SentencePiece's own detokeniser prints a mark for the unknown piece, and crashes on a stray id.
        texts = tf.strings.reduce_join(
            tf.gather(self._pieces, tf.minimum(ids, len(self._pieces) - 1)), axis=-1
        )
        texts = tf.strings.regex_replace(valid_utf8(texts), "^ ", "", replace_global=False)
        for plain, escaped in reversed(ESCAPES):
            texts = tf.strings.regex_replace(texts, escaped, plain)
        return texts


def valid_utf8(texts: tf.Tensor) -> tf.Tensor:
    """Bytes that are no UTF-8 become U+FFFD."""
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")
