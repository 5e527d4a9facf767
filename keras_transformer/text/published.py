"""The tokenizer of an imported model: its own SentencePiece model, and its own numbering of the pieces."""

import base64
import json
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import sentencepiece

from keras_transformer.text.tokenizer import SPACE_MARK, Tokenizer

LANGUAGE_TOKEN = r"^>>[^<]*<<"  # as in >>fra<<, by which a multilingual OPUS-MT model picks its target


class PublishedTokenizer(Tokenizer):
    """Not lossless: it normalises as its makers chose, and has an unknown piece."""

    def __init__(self, model: bytes) -> None:
        """`model` is what `of` serialised."""
        self._model = model
        stored = json.loads(model)
        self._sentencepiece = base64.b64decode(stored["sentencepiece"])
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=self._sentencepiece)
        self._vocabulary: list[str] = stored["vocabulary"]
        self._marks: list[int] = stored["marks"]
        self._unknown_id: int = stored["unknown_id"]

    @classmethod
    def of(
        cls, sentencepiece_model: bytes, vocabulary: Sequence[str], unknown_id: int, marks: Sequence[int]
    ) -> "PublishedTokenizer":
        """`marks` are the ids that stand for no text, such as padding."""
        stored = {
            "sentencepiece": base64.b64encode(sentencepiece_model).decode(),
            "vocabulary": list(vocabulary),
            "unknown_id": unknown_id,
            "marks": sorted({unknown_id, *marks}),
        }
        return cls(json.dumps(stored).encode())

    @cached_property
    def _ids(self) -> dict[str, int]:
        """By spelling, since SentencePiece gives an unknown character as itself, which may have an id."""
        return {piece: index for index, piece in enumerate(self._vocabulary) if index not in self._marks}

    @cached_property
    def _language_tokens(self) -> list[str]:
        return [piece for piece in self._vocabulary if re.fullmatch(LANGUAGE_TOKEN, piece)]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        leads = [re.findall(LANGUAGE_TOKEN, text) if self._language_tokens else [] for text in texts]
        rests = [text.removeprefix("".join(lead)) for lead, text in zip(leads, texts, strict=True)]
        return [
            [self._ids.get(piece, self._unknown_id) for piece in lead + pieces]
            for lead, pieces in zip(leads, self._processor.encode(rests, out_type=str), strict=True)
        ]

    def _never_chosen(self, size: int) -> np.ndarray:
        # T5 has no Ö. Forbidden its unknown piece there, it says something else altogether, or loops.
        return self._never_written(size) & (np.arange(size) != self._unknown_id)

    def _restore(self, text: str) -> str:
        return text

    @cached_property
    def _pieces(self) -> list[bytes]:
        silent = {*(self._vocabulary[mark] for mark in self._marks), *self._language_tokens}

        def spelling(piece: str) -> bytes:
            if self._processor.is_byte(self._processor.piece_to_id(piece)):
                return bytes.fromhex(piece[3:5])
            return b"" if piece in silent else piece.replace(SPACE_MARK, " ").encode()

        return list(map(spelling, self._vocabulary))


def load_tokenizer(model: bytes) -> Tokenizer:
    """Either kind, from its `_model`. Ours is a protocol buffer, and a published one is JSON."""
    return PublishedTokenizer(model) if model.startswith(b"{") else Tokenizer(model)
