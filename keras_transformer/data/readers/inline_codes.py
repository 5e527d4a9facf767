"""The text of a TMX or XLIFF segment: without its inline codes to train on, and with them for a memory."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from keras_transformer.files import xliff_dialects as dialects
from keras_transformer.files.xml_files import Element

_GAP = "\0"  # marks where a code stood; XML cannot hold this character
_GAP_AFTER_SPACE = re.compile(r"(?<= )\0[\0 ]*")  # removing this leaves one space
_BREAK = "\x01"  # marks a code that divides two words
_AROUND_CODES = re.compile(r"[\0\x01 ]+")
_INDENTATION = re.compile(r"\n(?:\t|  )\s*")

_OPENING, _CLOSING, _ALONE = ("bpt", "bx", "sc"), ("ept", "ex", "ec"), ("ph", "x")
_WRAPPING = ("g", "pc", "hi")


class _Code(NamedTuple):
    """An inline code. It has the same `name` in each language, and so do the two of a pair."""

    name: tuple[str, int]
    pattern: str  # its numbered tag


def text_of(element: Element | None, originals: Mapping[str, str]) -> str:
    """The text of a segment without its formatting codes and its tracked deletions."""
    if element is None:
        return ""
    if not len(element):
        return _unindented(element.text or "")
    return _joined(
        [piece if isinstance(piece, str) else _gap(piece) for piece in _pieces(element, originals)]
    )


def tagged_texts(source: Element, target: Element, originals: Mapping[str, str]) -> tuple[str, str]:
    """The two texts, with a numbered tag for each code that both have whole: <1>words</1>, <2/>."""
    first, second = (list(_named(side, originals)) for side in (source, target))
    counts = Counter(piece.name for piece in first + second if isinstance(piece, _Code))
    numbers: dict[tuple[str, int], int] = {}

    def written(piece: str | _Code) -> str:
        if isinstance(piece, str):
            return piece
        is_alone = piece.pattern.endswith("/>")
        if counts[piece.name] != (2 if is_alone else 4):
            return _GAP
        return piece.pattern.format(numbers.setdefault(piece.name, len(numbers) + 1))

    return _joined(list(map(written, first))), _joined(list(map(written, second)))


def _pieces(element: Element, originals: Mapping[str, str]) -> Iterator[str | Element]:
    """Text and codes. An element that wraps text comes both before and after that."""
    yield element.text or ""
    for child in element:
        if child.tag not in dialects.CODES and not dialects.is_deleted(child):
            edge = [child] if child.tag in _WRAPPING else []
            yield from (*edge, *_pieces(child, originals), *edge)
        elif dialects.divides_words(child, originals):
            yield _BREAK
        else:
            yield _GAP if dialects.is_deleted(child) else child
        yield child.tail or ""


def _gap(code: Element) -> str:
    return "" if code.tag in _WRAPPING else _GAP


def _named(segment: Element, originals: Mapping[str, str]) -> Iterator[str | _Code]:
    """Codes with no number of their own are told apart by their content, and then by their order."""
    seen = Counter[str]()
    opened: dict[object, tuple[str, int]] = {}
    for piece in _pieces(segment, originals):
        if isinstance(piece, str):
            yield piece
            continue
        number = piece.get("i") or piece.get("rid") or piece.get("startRef") or piece.get("id")
        reference = piece if piece.tag in _WRAPPING else number
        if piece.tag in (*_CLOSING, *_WRAPPING) and reference in opened:
            yield _Code(opened.pop(reference), "</{}>")
        elif piece.tag in (*_OPENING, *_WRAPPING, *_ALONE):
            content = piece.get("type") if piece.tag in _WRAPPING else piece.text
            label = f"{piece.tag} {piece.get('x') or number or content}"
            seen[label] += 1
            if piece.tag not in _ALONE:
                opened[reference] = label, seen[label]
            yield _Code((label, seen[label]), "<{}/>" if piece.tag in _ALONE else "<{}>")
        else:
            yield _GAP


def _joined(pieces: list[str]) -> str:
    text = "".join(pieces)
    if _BREAK in text:
        text = _AROUND_CODES.sub(lambda run: " " if _BREAK in run[0] else run[0], text)
    return _unindented(_GAP_AFTER_SPACE.sub("", text).replace(_GAP, ""))


def _unindented(text: str) -> str:
    return _INDENTATION.sub(" ", text) if "\n" in text else text
