"""Every kind of tokenizer. engines/tensorflow/tokenizer.py does the same inside a graph.

Import them from here, so that `load_tokenizer` knows them all.
"""

import random

from keras_transformer.text.byte_pairs import BytePairTokenizer
from keras_transformer.text.learning import Sample, learn_vocabulary
from keras_transformer.text.subwords import (
    ESCAPES,
    LANGUAGE_TOKEN,
    SPACE_MARK,
    PublishedTokenizer,
    Tokenizer,
    load_tokenizer,
)

__all__ = [
    "ESCAPES",
    "LANGUAGE_TOKEN",
    "SPACE_MARK",
    "BytePairTokenizer",
    "PublishedTokenizer",
    "Sample",
    "Tokenizer",
    "learn_vocabulary",
    "load_tokenizer",
    "sample_texts",
]


def sample_texts(tokenizer: Tokenizer, count: int = 32, commonest: int | None = 2000) -> list[str]:
    """Strings of the vocabulary's own words, to try a model of any language on when there is no corpus."""
    spelled = [piece.decode(errors="ignore") for piece in tokenizer.pieces]
    words = [word for word in spelled if word.startswith(" ") and word.strip()][:commonest] or ["a"]
    rng = random.Random(0)
    return ["".join(rng.choices(words, k=rng.randint(1, 12))).strip() for _ in range(count)]
