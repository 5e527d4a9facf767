"""A `Tokenizer` in ops that stock TF Serving has, for `TextTokenizer` and for a translator's SavedModel.

This is the only file of the layers that needs TensorFlow, so the others import it on first use.
"""

import hashlib

import tensorflow as tf
import tensorflow_text
from tensorflow_text.python.ops import sentencepiece_tokenizer as sentencepiece_ops

from keras_transformer.text.bpe import ALPHABET, FOLLOWS_SPACE, SPACED, WORD
from keras_transformer.text.tokenizer import (
    ESCAPES,
    LANGUAGE_TOKEN,
    BytePairTokenizer,
    PublishedTokenizer,
    Tokenizer,
)


def valid_utf8(texts: tf.Tensor) -> tf.Tensor:
    """Bytes that are no UTF-8 become U+FFFD."""
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")


class _SharedModel(sentencepiece_ops._SentencepieceModelResource):  # noqa: SLF001
    """The stock resource belongs to its kernel, and dies when `set_random_seed` clears the kernel cache."""

    def _create_resource(self) -> tf.Tensor:
        name = f"sentencepiece-{hashlib.sha256(self._model).hexdigest()}"
        return sentencepiece_ops.gen_sentencepiece_tokenizer.sentencepiece_op(
            model=self._model, shared_name=name
        )


class GraphTokenizer(tf.Module):
    """Encodes and decodes as the `Tokenizer` does, inside a graph."""

    def __init__(self, tokenizer: Tokenizer, out_type: tf.DType = tf.int32) -> None:
        super().__init__()
        self._sentencepiece = tensorflow_text.SentencepieceTokenizer(tokenizer.sentencepiece_model, out_type)
        self._sentencepiece._model_resource = _SharedModel(tokenizer.sentencepiece_model, None)  # noqa: SLF001
        # Ids past the vocabulary, as in a model with more rows than pieces, all spell nothing.
        self._pieces = tf.constant([*tokenizer.pieces, b""])
        self._unknown_id = tokenizer.unknown_id

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Valid UTF-8 `[B]` to ids `[B, None]`."""
        return self._sentencepiece.tokenize(self._escape(texts))

    def encode_words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """The ids of each text where it follows a space, as a glossary's term does."""
        return self.encode(texts)

    def piece_ends(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.RaggedTensor]:
        """The texts as they are tokenised, and the byte of those at which each piece of `encode` ends."""
        texts = self._escape(texts)
        return texts, self._sentencepiece.tokenize_with_offsets(texts)[2]

    def _escape(self, texts: tf.Tensor) -> tf.Tensor:
        texts = tensorflow_text.normalize_utf8(texts, "NFC")
        for plain, escaped in ESCAPES:
            texts = tf.strings.regex_replace(texts, plain, escaped)
        return texts

    def spell(self, ids: tf.Tensor) -> tf.Tensor:
        """The bytes that each id adds to a text."""
        nothing = len(self._pieces) - 1
        return tf.gather(self._pieces, tf.where(ids < 0, nothing, tf.minimum(ids, nothing)))

    def decode(self, ids: tf.Tensor, unknown: tf.Tensor | str = "") -> tf.Tensor:
        """Ids `[..., T]` to valid UTF-8 `[...]`. Padding and marks leave no trace."""
        # SentencePiece's own detokeniser prints a mark for the unknown piece, and crashes on a stray id.
        spelled = tf.where(tf.equal(ids, self._unknown_id), unknown, self.spell(ids))
        return self._restore(valid_utf8(tf.strings.reduce_join(spelled, axis=-1)))

    def _restore(self, texts: tf.Tensor) -> tf.Tensor:
        texts = _without_first_space(texts)
        for plain, escaped in reversed(ESCAPES):
            texts = tf.strings.regex_replace(texts, escaped, plain)
        return texts


class PublishedGraphTokenizer(GraphTokenizer):
    """The same for an imported model, which numbers its pieces in its own way."""

    def __init__(self, tokenizer: PublishedTokenizer) -> None:
        super().__init__(tokenizer, tf.string)
        pieces, ids = tf.constant(list(tokenizer.ids)), tf.constant(list(tokenizer.ids.values()))
        initializer = tf.lookup.KeyValueTensorInitializer(pieces, ids)
        self._ids = tf.lookup.StaticHashTable(initializer, tokenizer.unknown_id)
        self._multilingual = bool(tokenizer.language_tokens)

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        leads, rests = self._language_tokens(texts)
        pieces = self._after(leads, leads, self._sentencepiece.tokenize(rests))
        return pieces.with_values(self._ids.lookup(pieces.values))

    def piece_ends(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.RaggedTensor]:
        leads, rests = self._language_tokens(texts)
        ends, sizes = self._sentencepiece.tokenize_with_offsets(rests)[2], tf.strings.length(leads)
        shifted = tf.cast(ends.values, "int32") + tf.gather(sizes, ends.value_rowids())
        return texts, self._after(leads, sizes, ends.with_values(shifted))

    def _language_tokens(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each text's leading token or "", and the rest."""
        rests = (
            tf.strings.regex_replace(texts, LANGUAGE_TOKEN, "", replace_global=False)
            if self._multilingual
            else texts
        )
        sizes = tf.strings.length(texts) - tf.strings.length(rests)
        return tf.strings.substr(texts, tf.zeros_like(sizes), sizes), rests

    def _after(self, leads: tf.Tensor, firsts: tf.Tensor, rests: tf.RaggedTensor) -> tf.RaggedTensor:
        """`rests`, with `firsts` before the rows that have a language token."""
        if not self._multilingual:
            return rests
        led = tf.not_equal(leads, "")
        return tf.concat(
            [tf.RaggedTensor.from_row_lengths(firsts[led], tf.cast(led, "int64"), validate=False), rests], 1
        )

    def _restore(self, texts: tf.Tensor) -> tf.Tensor:
        return _without_first_space(texts)


class BytePairGraphTokenizer(GraphTokenizer):
    """The same for byte-level BPE."""

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        # regex_split stops at NUL, so it gets another control character, and gives only the words' lengths.
        parts = tensorflow_text.regex_split(tf.strings.regex_replace(texts, r"\x00", "\x01"), SPACED, SPACED)
        words = tensorflow_text.regex_split(parts.values, WORD, WORD)
        codes = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(texts), tf.uint8), "int32")
        letters = tf.gather(tf.constant(list(map(ord, ALPHABET))), codes)
        in_words = tf.RaggedTensor.from_row_lengths(letters, tf.strings.length(words.values), validate=False)
        ids = self._sentencepiece.tokenize(tf.strings.unicode_encode(in_words, "UTF-8"))
        splits = tf.gather(ids.row_splits, tf.gather(words.row_splits, parts.row_splits))
        return tf.RaggedTensor.from_row_splits(ids.values, splits, validate=False)

    def encode_words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        spaced = tf.strings.regex_full_match(texts, FOLLOWS_SPACE)
        return self.encode(tf.where(spaced, tf.strings.join([" ", texts]), texts))

    def piece_ends(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.RaggedTensor]:
        ids = self.encode(texts)
        ends = tf.cumsum(tf.strings.length(self.spell(ids.values)))
        starts = tf.cumsum(tf.strings.length(texts), exclusive=True)
        return texts, ids.with_values(ends - tf.gather(starts, ids.value_rowids()))

    def _restore(self, texts: tf.Tensor) -> tf.Tensor:
        return texts


def _without_first_space(texts: tf.Tensor) -> tf.Tensor:
    """SentencePiece puts one before every text."""
    return tf.strings.regex_replace(texts, "^ ", "", replace_global=False)


def in_graph(tokenizer: Tokenizer) -> GraphTokenizer:
    if isinstance(tokenizer, BytePairTokenizer):
        return BytePairGraphTokenizer(tokenizer)
    if isinstance(tokenizer, PublishedTokenizer):
        return PublishedGraphTokenizer(tokenizer)
    return GraphTokenizer(tokenizer)
