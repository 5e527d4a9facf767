"""Our lossless tokenizer, those of imported models, and readable labels for their subwords ("pieces").

layers/graph_tokenizer.py encodes and decodes in the same way inside a graph.
"""

import base64
import binascii
import json
import random
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, groupby, islice
from os import PathLike
from typing import Any

import numpy as np
import sentencepiece

from keras_transformer import atomic
from keras_transformer.artifacts import TOKENIZER_FORMAT, to_json
from keras_transformer.checks import as_path, as_texts, well_formed
from keras_transformer.errors import UserError
from keras_transformer.text import bpe
from keras_transformer.text.bpe import SPACE_MARK, Merge, Sample
from keras_transformer.text.patterns import matches

# A space mark in the text itself would come back as a space, so it is spelled with private-use characters.
# Apply in this order, and undo in the reverse.
ESCAPES = (("\ue000", "\ue000\ue002"), (SPACE_MARK, "\ue000\ue001"))

LANGUAGE_TOKEN = r"^>>[^<]*<<"  # as in >>fra<<, by which a multilingual OPUS-MT model picks its target
START, END = "<s>", "</s>"  # the labels of the first and last token of a sentence

# MADLAD-400's <2de> and mT5's <extra_id_0> are ordinary pieces to SentencePiece. A model only reads them.
_INSTRUCTION = re.compile(rf"{SPACE_MARK}?<(?:2[A-Za-z][\w-]*|extra_id_\d+)>")
_DOTTED_CIRCLE = "\u25cc"  # the base on which a lone accent or vowel sign is shown


class Tokenizer:
    """Text to ids and back. `decode(encode(texts))` is `texts` in NFC, whatever characters they hold."""

    unknown_id = 1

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
        return cls(bpe.learn_vocabulary([_escape(well_formed(text)) for text in texts], vocab_size))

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
        damaged = LookupError, RuntimeError, TypeError, UnicodeError, binascii.Error, json.JSONDecodeError
        with suppress(*damaged):
            record = json.loads(file.read_bytes())
            if record["format"] == TOKENIZER_FORMAT.name:
                return load_tokenizer(base64.b64decode(TOKENIZER_FORMAT.upgrade(record, file)["model"]))
        raise UserError(f"{file} is damaged, or Tokenizer.save did not write it.")

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text, without start or end tokens."""
        return self._encode(list(map(well_formed, as_texts(texts))))

    def encode_words(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text where it follows a space, as a glossary's term does."""
        return self.encode(texts)  # SentencePiece puts one before every text

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._split([_escape(text) for text in texts], int)

    def _split(self, texts: list[str], out_type: type) -> list[list]:
        # Given a list, SentencePiece starts threads, which takes as long as encoding dozens of texts.
        if len(texts) > 64:
            return self._processor.encode(texts, out_type=out_type)
        return [self._processor.encode(text, out_type=out_type) for text in texts]

    def piece_ends(self, text: str) -> tuple[str, list[int]]:
        """The text as it is tokenised, and the byte offset in it at which each piece of `encode` ends."""
        text = _escape(text)
        return text, self._piece_ends(text)

    def _piece_ends(self, text: str) -> list[int]:
        return [end for _, end in self._processor.encode_as_offset_mapping(text.encode())["offsets"]]

    def decode(self, ids: Iterable[Iterable[int]]) -> list[str]:
        """The text of each list of ids. Special tokens, such as padding, are left out."""
        rows = list(ids)
        if not all(map(np.iterable, rows)):
            raise UserError("decode takes a list of ids for each text. For one text, pass [ids].")
        return [self._decode([int(piece) for piece in row]) for row in rows]

    def _decode(self, ids: list[int]) -> str:
        pieces, size = self.pieces, self.vocab_size
        if wrong := [piece for piece in ids if not 0 <= piece < size]:
            raise UserError(f"The id {wrong[0]} is outside the vocabulary of {size} pieces.")
        spelled = b"".join([pieces[piece] for piece in ids])
        return self._restore(spelled.decode(errors="replace"))

    def _restore(self, text: str) -> str:
        for plain, escaped in reversed(ESCAPES):
            text = text.replace(escaped, plain)
        return text.removeprefix(" ")

    @cached_property
    def pieces(self) -> list[bytes]:
        """What each id adds to the text. Special tokens and the unknown piece add nothing."""
        processor = self._processor
        return [
            b"" if processor.is_control(index) or processor.is_unknown(index) else self._spelling(piece)
            for index, piece in enumerate(self.piece_names)
        ]

    def _spelling(self, piece: str) -> bytes:
        if piece.startswith("<0x") and self._processor.is_byte(self._processor.piece_to_id(piece)):
            return bytes.fromhex(piece[3:5])  # <0x41>
        return piece.replace(SPACE_MARK, " ").encode()

    @cached_property
    def piece_names(self) -> list[str]:
        """Each id's piece, as SentencePiece writes it."""
        return self._processor.id_to_piece(list(range(self._processor.get_piece_size())))

    @cached_property
    def characters(self) -> frozenset[str]:
        """The characters that have a piece of their own."""
        return frozenset(name for name in self.piece_names if len(name) == 1) - {SPACE_MARK}

    @property
    def spells_in_bytes(self) -> bool:
        """Whether any other character is spelled in bytes, and not as the unknown piece."""
        return self._processor.is_byte(self._processor.piece_to_id("<0x41>"))

    @cached_property
    def costs(self) -> np.ndarray:
        """Roughly each id's negative log-probability, by Zipf's law. Integers add up alike everywhere."""
        ids = self._processor.piece_to_id(self.piece_names)
        scores = np.array(self._processor.get_score(ids))
        ranks = np.argsort(np.argsort(-scores, kind="stable"))
        spelled = np.array(self._processor.is_byte(ids)) | np.array(self._processor.is_unknown(ids))
        costs = np.round(100 * np.log(10 * (1 + np.where(spelled, len(ranks), ranks)))).astype("int32")
        # A lone space is free, or "he" would cost more than "He" only because it is spelled after one.
        return np.where([piece == b" " for piece in self.pieces], 0, costs).astype("int32")

    def is_rarer(self, character: str, than: str) -> bool:
        """Whether `character` was rarer than `than` in the corpus, and is part of no longer piece."""
        ids = self._processor.piece_to_id([character, than])  # characters are numbered by frequency
        return ids[0] > ids[1] and self._all_pieces.count(character) == 1

    @cached_property
    def _all_pieces(self) -> str:
        return "".join(self.piece_names)

    def normalize(self, text: str) -> str:
        """What SentencePiece makes of a text before splitting it."""
        return self._processor.normalize(text).replace(SPACE_MARK, " ")

    def never_written(self, size: int) -> np.ndarray:
        """Which of a model's `size` ids no translation holds: special and spare ids, control characters."""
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


class PublishedTokenizer(Tokenizer):
    """An imported model's SentencePiece tokenizer. It loses text: it normalises, and has an unknown piece."""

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
        """Each piece's id. The model may have one even for a character that SentencePiece does not know."""
        return {piece: index for index, piece in enumerate(self.piece_names) if index not in self._marks}

    @cached_property
    def language_tokens(self) -> list[str]:
        """The tokens that may lead a text. Special tokens are left out, since no text encodes to them."""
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
        """A list of the language token that leads the text, or an empty list."""
        return re.findall(LANGUAGE_TOKEN, text) if self.language_tokens else []

    def never_chosen(self, size: int) -> np.ndarray:
        # T5 has no Ö. If its unknown piece is forbidden there, it often writes another word. So the search
        # may choose that piece, and the engine picks the letter afterwards.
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
        return b"" if _INSTRUCTION.fullmatch(piece) else super()._spelling(piece)


class BytePairTokenizer(PublishedTokenizer):
    """BART's and GPT-2's byte-level BPE. It is lossless, and puts no space before a text's first word."""

    @classmethod
    def of(  # type: ignore[override]
        cls, vocabulary: Mapping[str, int], merges: Sequence[Merge], marks: Sequence[int], unknown_id: int
    ) -> "BytePairTokenizer":
        """From vocab.json and merges.txt. `marks` are the ids that stand for no text, such as padding."""
        names, silent = bpe.ordered_subwords(vocabulary, merges, {unknown_id, *marks})
        stored = {
            "merges": bpe.usable_merges(merges),  # `load_tokenizer` needs this key to come first
            "vocabulary": names,
            "unknown_id": unknown_id,
            "marks": silent,
        }
        return cls(json.dumps(stored).encode())

    def _sentencepiece_model(self, stored: dict[str, Any]) -> bytes:
        self.merges: list[Merge] = [(left, right) for left, right in stored["merges"]]
        return bpe.model_from_merges(self.piece_names, self.merges, self.unknown_id)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        # A space is no letter of the alphabet, so it keeps words apart, and comes out as the unknown piece.
        rows = self._split([" ".join(bpe.byte_level_words(text)) for text in texts], int)
        return [[piece for piece in row if piece != self.unknown_id] for row in rows]

    def encode_words(self, texts: Iterable[str]) -> list[list[int]]:
        return self.encode([f" {text}" if matches(bpe.FOLLOWS_SPACE, text) else text for text in texts])

    def _restore(self, text: str) -> str:
        return text

    def piece_ends(self, text: str) -> tuple[str, list[int]]:
        return text, list(accumulate(len(self.pieces[piece]) for piece in self._encode([text])[0]))

    def _spelling(self, piece: str) -> bytes:
        return bpe.subword_bytes(piece)

    @cached_property
    def characters(self) -> frozenset[str]:
        spelled = (piece.removeprefix(b" ").decode(errors="surrogateescape") for piece in self.pieces)
        return frozenset(one for one in spelled if len(one) == 1 and not "\udc80" <= one <= "\udcff") - {" "}

    @property
    def spells_in_bytes(self) -> bool:
        return True

    def normalize(self, text: str) -> str:
        return text


def load_tokenizer(model: bytes) -> Tokenizer:
    """Restore any tokenizer from its `serialized`. Ours is a protocol buffer, and the others are JSON."""
    if model.startswith(b'{"merges"'):
        return BytePairTokenizer(model)
    return PublishedTokenizer(model) if model.startswith(b"{") else Tokenizer(model)


def sample_texts(tokenizer: Tokenizer, count: int = 32) -> list[str]:
    """Strings of the vocabulary's own words, to try a model of any language on when there is no corpus."""
    spelled = [piece.decode(errors="ignore") for piece in tokenizer.pieces]
    words = [word for word in spelled if word.startswith(" ") and word.strip()][:2000] or ["a"]
    rng = random.Random(0)
    return ["".join(rng.choices(words, k=rng.randint(1, 12))).strip() for _ in range(count)]


def labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """A readable label for each id. The bytes of one character are `한 1/3`, `한 2/3` and `한 3/3`."""
    pieces = [tokenizer.pieces[piece] for piece in ids]
    text = b"".join(pieces).decode(errors="surrogateescape")
    # For each byte: its character's position in the text, and its own in the character.
    places = ((at, part) for at, one in enumerate(text) for part in range(1, _byte_count(one) + 1))
    # A piece that spells nothing, such as <unk> or a language's tag, goes by its name.
    return [
        _label(text, islice(places, len(piece))) or tokenizer.piece_names[index]
        for index, piece in zip(ids, pieces, strict=True)
    ]


def code_point(character: str) -> str:
    return f"<U+{ord(character):04X}>"


def _label(text: str, places: Iterable[tuple[int, int]]) -> str:
    """A byte-level piece may hold whole characters and parts of others, as in `▁ 한 1-2/3`."""
    shown, whole = [], ""
    for at, run in groupby(places, lambda place: place[0]):
        character, parts = text[at], [part for _, part in run]
        if "\udc80" <= character <= "\udcff":  # a model can write a byte that belongs to no character
            partial = f"<0x{ord(character) - 0xDC00:02X}>"
        elif len(parts) < _byte_count(character):
            span = parts[0] if len(parts) == 1 else f"{parts[0]}-{parts[-1]}"
            partial = f"{_visible(character)} {span}/{_byte_count(character)}"
        else:
            whole += character
            continue
        shown += [_visible(whole), partial]
        whole = ""
    return " ".join(filter(None, [*shown, _visible(whole)]))


def _byte_count(character: str) -> int:
    return len(character.encode(errors="surrogateescape"))


def _visible(piece: str) -> str:
    # Joiners are invisible too, but between letters they shape them.
    hidden = ("Cc", "Co", "Zs", "Zl", "Zp", *(() if re.search(r"\w", piece) else ("Cf",)))
    piece = piece.replace(" ", SPACE_MARK)
    shown = "".join(code_point(one) if unicodedata.category(one) in hidden else one for one in piece)
    return _DOTTED_CIRCLE + shown if shown and unicodedata.category(shown[0]).startswith("M") else shown
