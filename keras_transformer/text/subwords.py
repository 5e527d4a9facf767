"""Our lossless SentencePiece vocabulary, and an imported model's. Import them from tokenizer.py."""

import base64
import binascii
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import sentencepiece

from keras_transformer import atomic
from keras_transformer.artifacts import TOKENIZER_FORMAT, to_json
from keras_transformer.checks import as_path, as_texts
from keras_transformer.errors import UserError
from keras_transformer.text.learning import Sample, learn_vocabulary

SPACE_MARK = "\u2581"  # how SentencePiece writes a space

# A space mark in the text itself would come back as a space, so it is spelled with private-use characters.
# Apply in this order, and undo in the reverse.
ESCAPES = (("\ue000", "\ue000\ue002"), (SPACE_MARK, "\ue000\ue001"))

_KINDS: dict[bytes, type["Tokenizer"]] = {}  # the subclasses, by how their `serialized` begins


class Tokenizer:
    """Text to ids and back. `decode(encode(texts))` is `texts` in NFC, whatever characters they hold."""

    unknown_id = 1

    def __init_subclass__(cls, begins: bytes | None = None) -> None:
        if begins:
            _KINDS[begins] = cls

    def __init__(self, model: bytes) -> None:
        """`model` is a serialised SentencePiece model, as `train` makes it."""
        if not isinstance(model, bytes):
            raise UserError("Get a tokenizer from Tokenizer.train(corpus), or from a Translator.")
        self.serialized = self.sentencepiece_model = model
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

    def save(self, path: str | PathLike[str]) -> None:
        """Write one JSON file, atomically."""
        file = as_path(path)
        if file.is_dir():
            raise UserError(f"{file} is a folder. Name a file, such as tokenizer.json.")
        file.parent.mkdir(parents=True, exist_ok=True)
        record = TOKENIZER_FORMAT.stamp({"model": base64.b64encode(self.serialized).decode()})
        atomic.write_bytes(file, to_json(record))

    @staticmethod
    def load(path: str | PathLike[str]) -> "Tokenizer":
        """Read what `save` wrote."""
        file = as_path(path)
        if not file.is_file():
            raise UserError(
                f"There is no file {file}. For a model folder, use Translator.load(folder).tokenizer."
            )
        with suppress(
            LookupError, RuntimeError, TypeError, UnicodeError, binascii.Error, json.JSONDecodeError
        ):
            record = json.loads(file.read_bytes())
            if record["format"] == TOKENIZER_FORMAT.name:
                return load_tokenizer(base64.b64decode(TOKENIZER_FORMAT.upgrade(record, file)["model"]))
        raise UserError(f"{file} is damaged, or Tokenizer.save did not write it.")

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text, without start or end marks."""
        texts = as_texts(texts)
        return self._encode(texts) if texts else []

    def encode_words(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text where it follows a space, as a glossary's term does."""
        return self.encode(texts)  # SentencePiece puts one before every text

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._split([_escape(text) for text in texts], int)

    def _split(self, texts: list[str], out_type: type) -> list[list]:
        if (
            len(texts) > 64
        ):  # for a list, SentencePiece starts threads, which takes as long as dozens of texts
            return self._processor.encode(texts, out_type=out_type)
        return [self._processor.encode(text, out_type=out_type) for text in texts]

    def piece_ends(self, text: str) -> tuple[str, list[int]]:
        """The text as it is tokenised, and the byte of that at which each piece of `encode` ends."""
        text = _escape(text)
        return text, self._piece_ends(text)

    def _piece_ends(self, text: str) -> list[int]:
        return [end for _, end in self._processor.encode_as_offset_mapping(text.encode())["offsets"]]

    def decode(self, ids: Iterable[Iterable[int]]) -> list[str]:
        """The text of each list of ids. Padding and marks leave no trace."""
        rows = list(ids)
        if not all(map(np.iterable, rows)):
            raise UserError("decode takes a list of ids for each text. For one text, pass [ids].")
        return [self._decode([int(piece) for piece in row]) for row in rows]

    def _decode(self, ids: list[int]) -> str:
        if wrong := [piece for piece in ids if not 0 <= piece < self.vocab_size]:
            raise UserError(f"The id {wrong[0]} is outside the vocabulary of {self.vocab_size} pieces.")
        spelled = b"".join(self.pieces[piece] for piece in ids)
        return self._restore(spelled.decode(errors="replace"))

    def _restore(self, text: str) -> str:
        for plain, escaped in reversed(ESCAPES):
            text = text.replace(escaped, plain)
        return text.removeprefix(" ")

    @cached_property
    def pieces(self) -> list[bytes]:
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
    def piece_names(self) -> list[str]:
        """Each id's piece, as SentencePiece writes it."""
        return self._processor.id_to_piece(list(range(self.vocab_size)))

    @cached_property
    def characters(self) -> frozenset[str]:
        """Those that have a piece of their own."""
        return frozenset(name for name in self.piece_names if len(name) == 1) - {SPACE_MARK}

    @property
    def spells_in_bytes(self) -> bool:
        """Whether any other character is spelled in bytes, and not as the unknown piece."""
        return self._processor.is_byte(self._processor.piece_to_id("<0x41>"))

    def is_rarer(self, character: str, than: str) -> bool:
        """Whether it was rarer than another in the corpus, and too rare to be part of any longer piece."""
        ids = self._processor.piece_to_id([character, than])  # characters are numbered by frequency
        return ids[0] > ids[1] and self._all_pieces.count(character) == 1

    @cached_property
    def _all_pieces(self) -> str:
        return "".join(self.piece_names)

    def normalize(self, text: str) -> str:
        """What SentencePiece makes of a text before splitting it."""
        return self._processor.normalize(text).replace(SPACE_MARK, " ")

    def never_written(self, size: int) -> np.ndarray:
        """Which of a model's `size` ids no translation holds: marks, spare ids and control characters."""
        pieces = [*self.pieces, *[b""] * (size - self.vocab_size)]
        return np.array([not piece or (min(piece) < 0x20 and piece != b"\t") for piece in pieces])

    def blank(self, size: int) -> np.ndarray:
        """Which of a model's `size` ids write only white space, or nothing."""
        # Half a character decodes to U+FFFD, which is not blank.
        blank = [not piece.decode(errors="replace").strip() for piece in self.pieces]
        return np.array(blank + [True] * (size - self.vocab_size))

    def never_chosen(self, size: int) -> np.ndarray:
        """Which ids a search may not pick."""
        return self.never_written(size)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (self.serialized,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.serialized == other.serialized

    def __hash__(self) -> int:
        return hash(self.serialized)


def _escape(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    for plain, escaped in ESCAPES:
        text = text.replace(plain, escaped)
    return text


LANGUAGE_TOKEN = r"^>>[^<]*<<"  # as in >>fra<<, by which a multilingual OPUS-MT model picks its target
# MADLAD-400's <2de> and mT5's <extra_id_0> are ordinary pieces to SentencePiece. A model only reads them.
_INSTRUCTION = re.compile(rf"{SPACE_MARK}?<(?:2[A-Za-z][\w-]*|extra_id_\d+)>")


class PublishedTokenizer(Tokenizer, begins=b"{"):
    """Not lossless: it normalises as its makers chose, and has an unknown piece."""

    def __init__(self, model: bytes) -> None:
        """`model` is what `of` serialised."""
        self.serialized = model
        stored = json.loads(model)
        self.piece_names: list[str] = stored["vocabulary"]
        self._marks = frozenset(stored["marks"])
        self.unknown_id = stored["unknown_id"]
        self.sentencepiece_model = self._sentencepiece_model(stored)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=self.sentencepiece_model)

    def _sentencepiece_model(self, stored: dict[str, Any]) -> bytes:
        return base64.b64decode(stored["sentencepiece"])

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
    def ids(self) -> dict[str, int]:
        """By spelling, since SentencePiece gives an unknown character as itself, which may have an id."""
        return {piece: index for index, piece in enumerate(self.piece_names) if index not in self._marks}

    @cached_property
    def language_tokens(self) -> list[str]:
        """Those that may lead a text. A mark may have such a name too, but no text encodes to it."""
        return [piece for piece in self.ids if piece.startswith(">>") and re.fullmatch(LANGUAGE_TOKEN, piece)]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        leads = list(map(self._language_token, texts))
        rests = [text.removeprefix("".join(lead)) for lead, text in zip(leads, texts, strict=True)]
        return [
            [self.ids.get(piece, self.unknown_id) for piece in lead + pieces]
            for lead, pieces in zip(leads, self._split(rests, str), strict=True)
        ]

    def piece_ends(self, text: str) -> tuple[str, list[int]]:
        lead = "".join(self._language_token(text))
        ends = ([0] if lead else []) + self._piece_ends(text.removeprefix(lead))
        return text, [len(lead.encode()) + end for end in ends]

    def _language_token(self, text: str) -> list[str]:
        """The one that leads the text, if any."""
        return re.findall(LANGUAGE_TOKEN, text) if self.language_tokens else []

    def never_chosen(self, size: int) -> np.ndarray:
        # T5 has no Ö. Forbidden its unknown piece there, it often says something else, so the letter is
        # chosen afterwards.
        return self.never_written(size) & (np.arange(size) != self.unknown_id)

    def is_rarer(self, character: str, than: str) -> bool:
        return False  # its corpus was large enough to teach every character that has a piece

    def _restore(self, text: str) -> str:
        return text.removeprefix(" ")

    @cached_property
    def pieces(self) -> list[bytes]:
        silent = {*(self.piece_names[mark] for mark in self._marks), *self.language_tokens}
        return [b"" if piece in silent else self._spelling(piece) for piece in self.piece_names]

    def _spelling(self, piece: str) -> bytes:
        if piece.startswith("<0x") and self._processor.is_byte(self._processor.piece_to_id(piece)):
            return bytes.fromhex(piece[3:5])
        return b"" if _INSTRUCTION.fullmatch(piece) else piece.replace(SPACE_MARK, " ").encode()


def load_tokenizer(model: bytes) -> Tokenizer:
    """Any kind, from its `serialized`. Ours is a protocol buffer, and the others are JSON."""
    starts = [start for start in _KINDS if model.startswith(start)]
    return _KINDS[max(starts, key=len)](model) if starts else Tokenizer(model)
