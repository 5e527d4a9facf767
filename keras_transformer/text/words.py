"""Lines and words, as TensorFlow ops."""

import tensorflow as tf
import tensorflow_text

BREAK = r"\n\r\v\f\x{85}\x{2028}\x{2029}"
SPACE = rf"\s\p{{Z}}{BREAK}"
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


def one_line(texts: tf.Tensor) -> tf.Tensor:
    spaced = tf.strings.regex_replace(texts, rf"[{BREAK}]+", " ")
    return tf.strings.regex_replace(spaced, rf"^[{SPACE}\x{{FEFF}}]+|[{SPACE}]+$", "")


def words(texts: tf.Tensor, single: str = UNSPACED) -> tuple[tf.RaggedTensor, ...]:
    """Each text's words, with their starts and ends in bytes.

    A word is a run of letters and digits, or any other one character, as are those of the scripts `single`.
    """
    word = rf"(?:[^\P{{L}}{single}]|[\p{{N}}\p{{M}}])+|[^{SPACE}\p{{C}}]\p{{M}}*"
    return tuple(tensorflow_text.regex_split_with_offsets(texts, rf"{word}|(?s:.)", word))
