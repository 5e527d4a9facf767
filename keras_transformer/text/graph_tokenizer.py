"""A `Tokenizer` as TensorFlow ops, all of which stock TF Serving has."""

import tensorflow as tf
import tensorflow_text

from keras_transformer.text.published import LANGUAGE_TOKEN, PublishedTokenizer
from keras_transformer.text.tokenizer import ESCAPES, Tokenizer


class GraphTokenizer(tf.Module):
    def __init__(self, tokenizer: Tokenizer, out_type: tf.DType = tf.int32) -> None:
        super().__init__()
        self._sentencepiece = tensorflow_text.SentencepieceTokenizer(tokenizer._sentencepiece, out_type)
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
        return self._restore(tf.strings.regex_replace(valid_utf8(texts), "^ ", "", replace_global=False))

    def _restore(self, texts: tf.Tensor) -> tf.Tensor:
        for plain, escaped in reversed(ESCAPES):
            texts = tf.strings.regex_replace(texts, escaped, plain)
        return texts


class PublishedGraphTokenizer(GraphTokenizer):
    def __init__(self, tokenizer: PublishedTokenizer) -> None:
        super().__init__(tokenizer, tf.string)
        pieces, ids = tf.constant(list(tokenizer._ids)), tf.constant(list(tokenizer._ids.values()))
        initializer = tf.lookup.KeyValueTensorInitializer(pieces, ids)
        self._ids = tf.lookup.StaticHashTable(initializer, tokenizer._unknown_id)
        self._multilingual = bool(tokenizer._language_tokens)

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        if not self._multilingual:
            pieces = self._sentencepiece.tokenize(texts)
        else:
            rests = tf.strings.regex_replace(texts, LANGUAGE_TOKEN, "", replace_global=False)
            lengths = tf.strings.length(texts) - tf.strings.length(rests)
            leads = tf.strings.substr(texts, tf.zeros_like(lengths), lengths)
            leads = tf.RaggedTensor.from_row_lengths(
                leads[lengths > 0], tf.cast(lengths > 0, "int64"), validate=False
            )
            pieces = tf.concat([leads, self._sentencepiece.tokenize(rests)], axis=1)
        return pieces.with_values(self._ids.lookup(pieces.values))

    def _restore(self, texts: tf.Tensor) -> tf.Tensor:
        return texts


def in_graph(tokenizer: Tokenizer) -> GraphTokenizer:
    if isinstance(tokenizer, PublishedTokenizer):
        return PublishedGraphTokenizer(tokenizer)
    return GraphTokenizer(tokenizer)


def valid_utf8(texts: tf.Tensor) -> tf.Tensor:
    """Bytes that are no UTF-8 become U+FFFD."""
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")
