"""Pieces as a person can read them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby, islice

from keras_transformer.text.tokenizer import SPACE_MARK, Tokenizer

START, END = "<s>", "</s>"
_BASE = "\u25cc"  # the dotted circle, on which a lone accent or vowel sign is shown


def labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """One for each id. The pieces of a character spelled in bytes are `한 1/3`, `한 2/3`, `한 3/3`."""
    pieces = [tokenizer.pieces[piece] for piece in ids]
    text = b"".join(pieces).decode(errors="surrogateescape")
    # For each byte: its character's position in the text, and its own in the character.
    places = ((at, part) for at, one in enumerate(text) for part in range(1, _size(one) + 1))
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
        elif len(parts) < _size(character):
            span = parts[0] if len(parts) == 1 else f"{parts[0]}-{parts[-1]}"
            partial = f"{_visible(character)} {span}/{_size(character)}"
        else:
            whole += character
            continue
        shown += [_visible(whole), partial]
        whole = ""
    return " ".join(filter(None, [*shown, _visible(whole)]))


def _size(character: str) -> int:
    return len(character.encode(errors="surrogateescape"))


def _visible(piece: str) -> str:
    # Joiners are invisible too, but between letters they shape them.
    hidden = ("Cc", "Co", "Zs", "Zl", "Zp", *(() if re.search(r"\w", piece) else ("Cf",)))
    piece = piece.replace(" ", SPACE_MARK)
    shown = "".join(code_point(one) if unicodedata.category(one) in hidden else one for one in piece)
    return _BASE + shown if shown and unicodedata.category(shown[0]).startswith("M") else shown
