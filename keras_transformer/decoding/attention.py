"""Every head's weights for one sentence and its translation: what is returned, and the limits."""

from dataclasses import dataclass, field

import numpy as np

from keras_transformer.decoding.settings import EXTRA_LENGTH
from keras_transformer.errors import UserError

# A head's weights grow with the square of these.
MAX_PIECES = {"text": 100, "target": 100 + EXTRA_LENGTH}
MAX_CHARACTERS = 2000  # known without loading a model


@dataclass(frozen=True, eq=False)
class Attention:
    """In each array, `[layer, head, i, j]` is the weight that position i gives to position j.

    The decoder's position i reads `decoder_input[i]` and predicts `target[i]`.
    """

    text: str
    translation: str
    truncated: bool  # the search stopped at its length limit
    source: tuple[str, ...]  # S pieces: the prefix's, the text's and the end mark
    target: tuple[str, ...]  # T pieces: the translation's and the end mark
    decoder_input: tuple[str, ...]  # T pieces: the start mark and the translation's
    encoder: np.ndarray = field(repr=False)  # [layers, H, S, S]
    decoder: np.ndarray = field(repr=False)  # [layers, H, T, T]
    cross: np.ndarray = field(repr=False)  # [layers, H, T, S]


def check_texts(text: str, target: str | None) -> None:
    """What can be refused before any slow work."""
    for name, value in {"text": text, **({} if target is None else {"target": target})}.items():
        if not isinstance(value, str):
            raise UserError(f"The {name} is {type(value).__name__}. Pass one string: 'A dog runs.'.")
        check_length(name, len(value), MAX_CHARACTERS, "characters")
        if not value.strip():
            raise UserError(f"The {name} is blank. Give one sentence.")


def check_length(name: str, size: int, most: int, unit: str) -> None:
    if size > most:
        raise UserError(
            f"The {name} has {size:,} {unit}; attention is shown for at most {most:,}. Give a shorter one."
        )
