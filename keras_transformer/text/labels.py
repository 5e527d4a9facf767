"""Pieces as a person can read them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from keras_transformer.text.tokenizer import SPACE_MARK, Tokenizer

START, END = "<s>", "</s>"
_BASE = "\u25cc"  # the dotted circle, on which a lone accent or vowel sign is shown


def labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """One for each id. The pieces of a character spelled in bytes are `한 1/3`, `한 2/3`, `한 3/3`."""
    found: list[str] = []
    for in_bytes, run in groupby(ids, lambda piece: _is_part(tokenizer.pieces[piece])):
        if in_bytes:
            found += _byte_labels(b"".join(tokenizer.pieces[piece] for piece in run))
        else:  # a piece that spells nothing, such as <unk>, goes by its name
            found += (_visible(tokenizer.pieces[i].decode()) or tokenizer.piece_names[i] for i in run)
    return found


def code_point(character: str) -> str:
    return f"<U+{ord(character):04X}>"


def _is_part(piece: bytes) -> bool:
    return len(piece) == 1 and not piece.isascii()


def _byte_labels(spelled: bytes) -> Iterator[str]:
    for character in spelled.decode(errors="surrogateescape"):
        own = character.encode(errors="surrogateescape")
        if len(own) == 1:  # a model can write a byte that belongs to no character
            yield f"<0x{own[0]:02X}>"
        else:
            yield from (f"{_visible(character)} {part + 1}/{len(own)}" for part in range(len(own)))


def _visible(piece: str) -> str:
    # Joiners are invisible too, but between letters they shape them.
    hidden = ("Cc", "Co", "Zs", "Zl", "Zp", *(() if re.search(r"\w", piece) else ("Cf",)))
    piece = piece.replace(" ", SPACE_MARK)
    shown = "".join(code_point(one) if unicodedata.category(one) in hidden else one for one in piece)
    return _BASE + shown if shown and unicodedata.category(shown[0]).startswith("M") else shown
