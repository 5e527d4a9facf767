"""BART's byte-level BPE, which is GPT-2's (Radford et al. 2019).

A text is cut into words, each byte is written as a letter, and neighbouring pieces of a word are merged, by
the order of a list of pairs. SentencePiece does the merging, as it also runs inside a graph.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import re2
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from keras_transformer.errors import UserError
from keras_transformer.text.sentences import UNSPACED
from keras_transformer.text.splitting import matches
from keras_transformer.text.subwords import SPACE_MARK, PublishedTokenizer

Pair = tuple[str, str]

# The letter for each byte: a printable one of Latin-1 is itself, and the others are numbered from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
ALPHABET = "".join(chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b) for b in range(256))
_BYTES = {ord(letter): byte for byte, letter in enumerate(ALPHABET)}

# GPT-2's pattern looks ahead, to leave the last of a run of spaces to the next word. RE2 cannot, so a text is
# first cut around each SPACED, and the parts are cut into WORDs.
_SPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
SPACED = f"[{_SPACE}][^{_SPACE}]+"
WORD = rf"'(?:s|t|re|ve|m|ll|d)| ?\p{{L}}+| ?\p{{N}}+| ?[^{_SPACE}\p{{L}}\p{{N}}]+|[{_SPACE}]+"
FOLLOWS_SPACE = f"(?s)[^{UNSPACED}].*"  # a term in a script without spaces does not
_SPACED, _WORD = re2.compile(f"({SPACED})".encode()), re2.compile(WORD.encode())


class BytePairTokenizer(PublishedTokenizer, begins=b'{"merges"'):
    """Lossless, and it changes no character. A text's first word has no space before it."""

    @classmethod
    def of(  # type: ignore[override]
        cls, vocabulary: Mapping[str, int], merges: Sequence[Pair], marks: Sequence[int], unknown_id: int
    ) -> "BytePairTokenizer":
        """From vocab.json and merges.txt. `marks` are the ids that stand for no text, such as padding."""
        names = {index: piece for piece, index in vocabulary.items()}
        if len(names) < len(vocabulary) or not all(type(index) is int and index >= 0 for index in names):
            raise UserError("A vocabulary must give each piece an id of its own, from 0 up.")
        size = max([unknown_id, *marks, *names]) + 1
        silent = {unknown_id, *marks, *(index for index in range(size) if index not in names)}
        written = {piece for piece, index in vocabulary.items() if index not in silent}
        for piece in (*ALPHABET, *map("".join, merges)):
            if piece not in written:
                raise UserError(f"The vocabulary lacks {piece!r:.40}. It needs every byte and every merge.")
        stored = {
            "merges": _usable(merges),  # first, which is how load_tokenizer knows this kind
            "vocabulary": [names.get(index, f"<unused {index}>") for index in range(size)],
            "unknown_id": unknown_id,
            "marks": sorted(silent),
        }
        return cls(json.dumps(stored).encode())

    def _sentencepiece_model(self, stored: dict[str, Any]) -> bytes:
        """One with the same ids. It merges whichever neighbours make the piece with the highest score."""
        self.merges: list[Pair] = [(left, right) for left, right in stored["merges"]]
        scores = dict.fromkeys(ALPHABET, 0) | {"".join(pair): -rank for rank, pair in enumerate(self.merges)}
        model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        model.trainer_spec.model_type = model.trainer_spec.BPE
        # With no rule at all, tensorflow-text logs a line at every load. This one never applies.
        sentencepiece.set_min_log_level(2)
        rule = sentencepiece.SentencePieceNormalizer(norm_map=[(SPACE_MARK, " ")])
        model.normalizer_spec.ParseFromString(rule.serialized_normalizer_spec())
        model.normalizer_spec.add_dummy_prefix = False
        kinds = model.SentencePiece
        for index, piece in enumerate(self.piece_names):
            if piece in scores:
                model.pieces.add(piece=piece, score=scores[piece])
            else:
                model.pieces.add(
                    piece=piece, type=kinds.UNKNOWN if index == self.unknown_id else kinds.CONTROL
                )
        return model.SerializeToString()

    def _encode(self, texts: list[str]) -> list[list[int]]:
        # A space is no letter of the alphabet, so it keeps words apart, and comes out as the unknown piece.
        rows = self._split([" ".join(_words(text)) for text in texts], int)
        return [[piece for piece in row if piece != self.unknown_id] for row in rows]

    def encode_words(self, texts: Iterable[str]) -> list[list[int]]:
        return self.encode([f" {text}" if matches(FOLLOWS_SPACE, text) else text for text in texts])

    def _restore(self, text: str) -> str:
        return text

    def piece_ends(self, text: str) -> tuple[str, list[int]]:
        return text, list(accumulate(len(self.pieces[piece]) for piece in self._encode([text])[0]))

    def _spelling(self, piece: str) -> bytes:
        if not _BYTES.keys() >= set(map(ord, piece)):  # an added token is stored as plain text
            return piece.encode()
        return piece.translate(_BYTES).encode("latin-1")

    @cached_property
    def characters(self) -> frozenset[str]:
        spelled = (piece.removeprefix(b" ").decode(errors="surrogateescape") for piece in self.pieces)
        return frozenset(one for one in spelled if len(one) == 1 and not "\udc80" <= one <= "\udcff") - {" "}

    @property
    def spells_in_bytes(self) -> bool:
        return True

    def normalize(self, text: str) -> str:
        return text


def _words(text: str) -> list[str]:
    """In the letters of the alphabet."""
    words = (word for part in _SPACED.split(text.encode()) if part for word in _WORD.findall(part))
    return [word.decode("latin-1").translate(ALPHABET) for word in words]


def _usable(merges: Sequence[Pair]) -> list[Pair]:
    """Those that can happen, of which no two make the same piece.

    The letters of a piece merge in the same order wherever it arises. So a merge happens only if it is the
    last step for those letters alone, and to rank pieces, as SentencePiece does, is to rank pairs.
    """
    ranks = {(left, right): rank for rank, (left, right) in enumerate(merges)}

    def is_last_step(pair: Pair) -> bool:
        pieces = list("".join(pair))
        while len(pieces) > 2:
            rank, at = min((ranks.get(one, len(merges)), at) for at, one in enumerate(pairwise(pieces)))
            if rank == len(merges):
                return False
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return tuple(pieces) == pair

    return sorted(filter(is_last_step, ranks), key=ranks.__getitem__)
