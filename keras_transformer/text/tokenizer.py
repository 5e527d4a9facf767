"""A lossless SentencePiece vocabulary. `graph_tokenizer` does the same inside a TensorFlow graph."""

import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import sentencepiece

from keras_transformer.checks import as_texts
from keras_transformer.errors import UserError
from keras_transformer.text.vocabulary import Sample, learn_vocabulary

SPACE_MARK = "\u2581"  # how SentencePiece writes a space

# A space mark in the text itself would come back as a space, so it is spelled with private-use characters.
# Apply in this order, and undo in the reverse.
ESCAPES = (("\ue000", "\ue000\ue002"), (SPACE_MARK, "\ue000\ue001"))


class Tokenizer:
    """Text to ids and back. `decode(encode(texts))` is `texts` in NFC, whatever characters they hold."""

    def __init__(self, model: bytes) -> None:
        """`model` is a serialised SentencePiece model, as `train` makes it."""
        if not isinstance(model, bytes):
            raise UserError("Get a tokenizer from Tokenizer.train(corpus), or from a Translator.")
        self._model = self._sentencepiece = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    @classmethod
    def train(cls, corpus: Iterable[tuple[str, str]] | Iterable[str], vocab_size: int = 8000) -> "Tokenizer":
        """Learn byte-pair pieces from both sides of a corpus, or from plain texts. A large one is sampled.

        A small corpus gives fewer than `vocab_size` pieces, with a warning.
        """
        if isinstance(corpus, str):
            raise UserError("Tokenizer.train takes a ParallelCorpus or a list of texts, not one string.")
        sample: Sample[Any] = Sample()
        sample.extend(corpus)
        texts = [text for item in sample.items for text in ([item] if isinstance(item, str) else item)]
        return cls(learn_vocabulary([_escape(text) for text in texts], vocab_size))

    @property
    def vocab_size(self) -> int:
        return len(self._pieces)

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text, without start or end marks."""
        texts = as_texts(texts)
        return self._encode(texts) if texts else []

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._processor.encode([_escape(text) for text in texts])

    def decode(self, ids: Iterable[Iterable[int]]) -> list[str]:
        """The text of each list of ids. Padding and marks leave no trace."""
        return [self._decode([int(piece) for piece in row]) for row in ids]

    def _decode(self, ids: list[int]) -> str:
        if wrong := [piece for piece in ids if not 0 <= piece < self.vocab_size]:
            raise UserError(f"The id {wrong[0]} is outside the vocabulary of {self.vocab_size} pieces.")
        spelled = b"".join(self._pieces[piece] for piece in ids)
        return self._restore(spelled.decode(errors="replace").removeprefix(" "))

    def _restore(self, text: str) -> str:
        for plain, escaped in reversed(ESCAPES):
            text = text.replace(escaped, plain)
        return text

    @cached_property
    def _pieces(self) -> list[bytes]:
        """What each id adds to the text. For padding, marks and the unknown piece, that is nothing."""
        processor = self._processor

        def spelling(piece_id: int) -> bytes:
            piece = processor.id_to_piece(piece_id)
            if processor.is_byte(piece_id):
                return bytes.fromhex(piece[3:5])  # <0x41>
            if processor.is_control(piece_id) or processor.is_unknown(piece_id):
                return b""
            return piece.replace(SPACE_MARK, " ").encode()

        return [spelling(piece_id) for piece_id in range(processor.get_piece_size())]

    @cached_property
    def _vocabulary(self) -> list[str]:
        """Each id's piece, as SentencePiece writes it."""
        return self._processor.id_to_piece(list(range(self.vocab_size)))

    def _never_written(self, size: int) -> np.ndarray:
        """Which of a model's `size` ids no translation holds: marks, spare ids and control characters."""
        pieces = [*self._pieces, *[b""] * (size - self.vocab_size)]
        return np.array([not piece or (min(piece) < 0x20 and piece != b"\t") for piece in pieces])

    def _never_chosen(self, size: int) -> np.ndarray:
        """Which ids a search may not pick."""
        return self._never_written(size)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (self._model,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._model == other._model

    def __hash__(self) -> int:
        return hash(self._model)


def _escape(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    for plain, escaped in ESCAPES:
        text = text.replace(plain, escaped)
    return text
