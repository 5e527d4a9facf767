"""Texts on which to compare an export with its source, when there is no corpus."""

import random

from keras_transformer.text.tokenizer import Tokenizer


def sample_texts(tokenizer: Tokenizer, count: int = 32, commonest: int | None = 2000) -> list[str]:
    """Strings of the vocabulary's own words, which suit a model of any language."""
    spelled = [piece.decode(errors="ignore") for piece in tokenizer.pieces]
    words = [word for word in spelled if word.startswith(" ") and word.strip()][:commonest] or ["a"]
    rng = random.Random(0)
    return ["".join(rng.choices(words, k=rng.randint(1, 12))).strip() for _ in range(count)]
