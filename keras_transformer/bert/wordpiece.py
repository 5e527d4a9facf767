"""BERT's tokenizer as TensorFlow ops, which Python and the export share.

tensorflow-text's own BERT tokenizers fold case and normalise by other rules than the published models were
trained with, so only its WordPiece step is used.
"""

import re

import numpy as np
import tensorflow as tf
import tensorflow_text

from keras_transformer.bert.config import CLS, MARKS, PAD, SEP, UNK, Vocabulary

_PUNCTUATION = r"[!-/:-@\[-`{-~\p{P}]"
_CHINESE = (
    r"[\x{4E00}-\x{9FFF}\x{3400}-\x{4DBF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}"
    r"\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}]"
)
_LONGEST_WORD = 100  # characters; a longer one is unknown
# A mark that is spelled out in the text, as [MASK], passes the cleaning as one private-use character.
_STAND_INS = {mark: chr(0xE000 + index) for index, mark in enumerate(MARKS)}
_TEXTS_AT_ONCE = 4096


class WordPiece:
    """Normalises text, splits it into words, and those into the pieces of `vocabulary`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._ids, self._config = vocabulary.ids, vocabulary.config
        entries = self._ids | {stand_in: self._ids[mark] for mark, stand_in in _STAND_INS.items()}
        with tf.init_scope():
            content = tf.lookup.KeyValueTensorInitializer(
                list(entries), list(entries.values()), tf.string, tf.int64
            )
            self.table = tf.lookup.StaticHashTable(content, self._ids[UNK])
        self._splitter = tensorflow_text.WordpieceTokenizer(
            self.table, max_bytes_per_word=4 * _LONGEST_WORD, token_out_type=tf.int32, unknown_token=UNK
        )

    def pieces(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids of all texts `[B]`, end to end, and the bounds `[B + 1]` of each text's."""
        words = tensorflow_text.regex_split(self._normalise(texts), f" |{_PUNCTUATION}", _PUNCTUATION)
        too_long = tf.strings.length(words.values, unit="UTF8_CHAR") > _LONGEST_WORD
        ids = self._splitter.tokenize(tf.where(too_long, UNK, words.values))
        return ids.values, tf.cast(tf.gather(ids.row_splits, words.row_splits), tf.int32)

    def pieces_of_many(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """`pieces` for a whole corpus. It works in chunks, so that only the ids take memory."""
        ids, lengths = [np.zeros(0, "int32")], [np.zeros(1, "int64")]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            found, bounds = self.pieces(_as_tensor(texts[start : start + _TEXTS_AT_ONCE]))
            ids.append(found.numpy())
            lengths.append(np.diff(bounds))
        return np.concatenate(ids), np.concatenate(lengths).cumsum()

    def rows(self, texts: tf.Tensor, seconds: tf.Tensor | None, max_length: int) -> tuple[tf.Tensor, ...]:
        """`[CLS] text [SEP]` or `[CLS] text [SEP] second [SEP]`, padded to the longest row.

        Returns the token ids `[B, T]`, the segment ids `[B, T]`, and whether each row was cut to fit `[B]`.
        """
        count, marks = tf.size(texts), 2 if seconds is None else 3
        ids, bounds = self.pieces(texts if seconds is None else tf.concat([texts, seconds], 0))
        starts, lengths = bounds[:-1, None], (bounds[1:] - bounds[:-1])[:, None]
        first = lengths[:count]  # this and `second` are the texts' lengths, [B, 1]
        second = tf.zeros_like(first) if seconds is None else lengths[count:]

        room = max_length - marks
        truncated = first + second > room
        # Cut the longer text first, down to half of the room.
        half = tf.where(first > second, room - room // 2, room // 2)
        first = tf.minimum(first, tf.maximum(room - second, half))
        ends = first + tf.minimum(second, room - first) + marks

        # Find the index in `ids` for each place in each row, then write the marks and padding over the rest.
        place = tf.range(tf.maximum(tf.reduce_max(ends), marks))[None]
        in_second = (place > first + 1) & (place < ends)
        index = starts[:count] + place - 1
        if seconds is not None:
            index = tf.where(in_second, starts[count:] + place - first - 2, index)
        # Append one id, so that marks and padding have something to gather even if all texts are blank.
        tokens = tf.gather(tf.pad(ids, [[0, 1]]), tf.maximum(tf.minimum(index, tf.size(ids)), 0))
        tokens = tf.where((place == first + 1) | (place == ends - 1), self._ids[SEP], tokens)
        tokens = tf.where(place == 0, self._ids[CLS], tf.where(place < ends, tokens, self._ids[PAD]))
        return tokens, tf.cast(in_second, tf.int32), truncated[:, 0]

    def rows_of_strings(self, texts: list[str], seconds: list[str] | None, length: int) -> list[np.ndarray]:
        """`rows`, from Python's strings to NumPy's arrays."""
        found = self.rows(_as_tensor(texts), None if seconds is None else _as_tensor(seconds), length)
        return [part.numpy() for part in found]

    def _normalise(self, texts: tf.Tensor) -> tf.Tensor:
        config, replace = self._config, tf.strings.regex_replace
        texts = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")  # bad bytes become U+FFFD
        texts = replace(texts, r"\p{Co}", "\ufffd")
        for mark, stand_in in _STAND_INS.items():
            texts = replace(texts, re.escape(mark), f" {stand_in} ")
        texts = replace(texts, r"[\t\n\r\p{Z}]", " ")
        texts = replace(texts, r"[\p{Cc}\p{Cf}\x{FFFD}]", "")
        if config.split_chinese:
            texts = replace(texts, _CHINESE, r" \0 ")
        if config.lower_case if config.strip_accents is None else config.strip_accents:
            texts = replace(tensorflow_text.normalize_utf8(texts, "NFD"), r"\p{Mn}", "")
        if config.lower_case:
            # Lower Σ and ASCII first. Unicode's rules would give ς at a word's end, and ı for I in Turkish.
            texts = tf.strings.lower(tf.strings.lower(replace(texts, "Σ", "σ")), "utf-8")
        return texts


def _as_tensor(texts: list[str]) -> tf.Tensor:
    return tf.constant([text.encode(errors="ignore") for text in texts], tf.string)  # drops lone surrogates
