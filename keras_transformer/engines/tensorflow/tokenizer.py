"""From text to the ids that the model takes, and back, in ops that stock TF Serving has."""

import hashlib
from functools import cache
from typing import NamedTuple

import tensorflow as tf
import tensorflow_text
from tensorflow_text.python.ops import sentencepiece_tokenizer as sentencepiece_ops

from keras_transformer.engines.tensorflow.directions import GraphDirections
from keras_transformer.engines.tensorflow.text import one_line, valid_utf8
from keras_transformer.inference.options import MAX_SOURCE_PIECES
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text.bpe import ALPHABET, FOLLOWS_SPACE, SPACED, WORD
from keras_transformer.text.tokenizer import (
    ESCAPES,
    LANGUAGE_TOKEN,
    BytePairTokenizer,
    PublishedTokenizer,
    Tokenizer,
)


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


class Encoded(NamedTuple):
    """Texts as subwords."""

    ids: tf.RaggedTensor
    lengths: tf.Tensor  # How many of those the model takes. It is 0 for a blank text.
    cut: tf.Tensor  # Whether the model takes fewer than all.


class TextEncoder:
    """One side of a model: from text to ids, of which the model takes `limit`."""

    def __init__(self, tokenizer: GraphTokenizer, config: TransformerConfig, limit: int) -> None:
        self.tokenizer, self.limit, self._config = tokenizer, limit, config

    def encode(self, texts: tf.Tensor) -> Encoded:
        """The texts must be valid UTF-8."""
        return self._within_limit(self.tokenizer.encode(one_line(texts)).with_row_splits_dtype("int32"))

    def _within_limit(self, ids: tf.RaggedTensor) -> Encoded:
        return Encoded(ids, tf.minimum(ids.row_lengths(), self.limit), ids.row_lengths() > self.limit)

    def padded(self, encoded: Encoded, rows: tf.Tensor) -> tf.Tensor:
        """Those rows as the model takes them: pieces, the end mark, padding."""
        starts, lengths = (tf.gather(x, rows)[:, None] for x in (encoded.ids.row_starts(), encoded.lengths))
        columns = tf.range(tf.reduce_max(lengths) + 1)[None]
        marks = tf.size(encoded.ids.values) + tf.cast(columns > lengths, "int32")
        values = tf.concat([encoded.ids.values, [self._config.eos_id, self._config.pad_id]], axis=0)
        return tf.gather(values, tf.where(columns < lengths, starts + columns, marks))


class SourceEncoder(TextEncoder):
    """The source's side, where each text follows the prompt of its direction."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(in_graph(info.tokenizer), info.config, info.config.most_pieces(MAX_SOURCE_PIECES))
        self.directions = GraphDirections(info.directions)
        self._marked = any(prompt.source_mark is not None for prompt in self.directions.prompts)
        self._prefixed = any(prompt.prefix for prompt in self.directions.prompts)
        self._in_prefix = cache(lambda prefix: len(info.tokenizer.encode([prefix.rstrip()])[0]))

    def prefixes(self, direction: tf.Tensor) -> tf.Tensor:
        return self.directions.of_prompt(direction, lambda prompt: prompt.prefix)

    def marks(self, direction: tf.Tensor) -> tf.Tensor:
        """Each row's source mark, or -1 where there is none."""
        return self.directions.of_prompt(direction, lambda prompt: [*prompt.source_ids([]), -1][0])

    def prompt_lengths(self, direction: tf.Tensor) -> tf.Tensor:
        """How many subwords each row's prompt takes."""
        return self.directions.of_prompt(
            direction, lambda prompt: self._in_prefix(prompt.prefix) + (prompt.source_mark is not None)
        )

    def prepare(self, texts: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        """Valid UTF-8 as the tokenizer gets it."""
        texts = one_line(texts)
        if not self._prefixed:
            return texts
        return tf.where(tf.equal(texts, ""), "", tf.strings.join([self.prefixes(direction), texts]))

    def prompted(self, texts: tf.Tensor, direction: tf.Tensor) -> Encoded:
        """A blank text stays blank."""
        ids = self.tokenizer.encode(self.prepare(texts, direction)).with_row_splits_dtype("int32")
        if self._marked:
            marks = self.marks(direction)
            led = (marks >= 0) & (ids.row_lengths() > 0)
            firsts = tf.RaggedTensor.from_row_lengths(marks[led], tf.cast(led, "int32"), validate=False)
            ids = tf.concat([firsts, ids], axis=1)
        return self._within_limit(ids)

    def decoder_starts(self, direction: tf.Tensor) -> tf.Tensor:
        """What the decoder reads before it writes, `[B, 1 or 2]`: the start mark, and any target's mark."""
        starts = [tf.fill(tf.shape(direction), self._config.bos_id)]
        if self.directions.default.prompt.target_mark is not None:
            starts.append(self.directions.of_prompt(direction, lambda prompt: prompt.target_mark))
        return tf.stack(starts, axis=1)
