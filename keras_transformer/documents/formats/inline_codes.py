"""Inline codes, the markup inside an XLIFF unit or a Word paragraph, as the marks of segments, and back.

Codes need not nest: a bookmark overlaps a link, a code is closed in the next unit, and a field begins inside
a tracked insertion. Codes that nest become tags. The others keep their order, or end the segment.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby
from typing import Any, NamedTuple

from keras_transformer.documents.segments import (
    Anchor,
    Close,
    Inline,
    Marked,
    Open,
    Verbatim,
    has_letters,
    joined,
)

_MAX_TAGS = 8  # levels of nested tags of one kind; deeper ones are treated as if they did not nest


class Role(Enum):
    """How a code behaves when the words around it are translated."""

    ANCHOR = auto()  # has no words, and moves with its neighbours
    ORDERED = auto()  # an anchor that is half of a pair, so it keeps its order among such anchors
    BREAK = auto()  # an anchor that divides two words
    VERBATIM = auto()  # a word that is copied
    BARRIER = auto()  # ends a segment, so that no word crosses it
    OPEN = auto()  # OPEN and CLOSE enclose a container, such as a link; they are barriers unless they nest
    CLOSE = auto()
    START = auto()  # START and END enclose a range, such as a bookmark; they are ORDERED unless they nest
    END = auto()


class Text(NamedTuple):
    """A run of prose that has the same formatting throughout."""

    text: str
    style: Any = None  # hashable
    translated: bool = False


@dataclass
class InlineCode:
    """A piece of markup. Its `items` are the format's own objects, which rendering returns unchanged."""

    role: Role
    items: list[Any]
    key: Hashable = None  # the same for both halves of a pair
    is_count: bool = False  # as in `Verbatim`


TextOrCode = Text | InlineCode


@dataclass
class _PairedCode:
    """Two codes that nest, and what lies between them."""

    start: InlineCode
    inside: list["_Node"] = field(default_factory=list)
    end: list[Any] = field(default_factory=list)


_Node = TextOrCode | _PairedCode


class CodedText:
    """A paragraph or unit as text and codes. `contents` has a segment for the words between two barriers."""

    def __init__(self, tokens: Sequence[TextOrCode]) -> None:
        _pair_containers(tokens)
        _pair_ranges(tokens)
        self._parts: list[_CodedSegment | list[Any]] = []
        for _, group in groupby(tokens, lambda one: isinstance(one, InlineCode) and one.role is Role.BARRIER):
            part = list(group)
            has_words = any(isinstance(token, Text) and has_letters(token.text) for token in part)
            self._parts.append(_CodedSegment(part) if has_words else _items(part))
        self.contents = [part.content for part in self._parts if isinstance(part, _CodedSegment)]

    def rendered(self, translations: Iterable[Marked | None]) -> Iterator[Any]:
        """The texts and the codes' items to write, given a translation or None for each of `contents`."""
        remaining = iter(translations)
        for part in self._parts:
            yield from part.rendered(next(remaining)) if isinstance(part, _CodedSegment) else part


class _CodedSegment:
    """One segment. Inside each tag the commonest formatting is the base, and any other becomes a tag."""

    def __init__(self, tokens: list[TextOrCode]) -> None:
        self._original = _items(tokens)
        self._codes: dict[int, InlineCode] = {}
        self._tags: dict[int, tuple[list[Any], Any, list[Any]]] = {}  # start, base style, end
        self._spaced: set[int] = set()  # the breaks that were given a space
        self._parts: list[Inline] = []
        nodes = _nested(tokens)
        self._base = _commonest_style(nodes)
        self._add_level(nodes, self._base)
        self.content = joined(self._parts)

    def rendered(self, translation: Marked | None) -> Iterator[Any]:
        if translation is None or translation == self.content:
            yield from self._original
            return
        ordered = (code for code in self._codes.values() if code.role is Role.ORDERED)
        styles = [self._base]
        for part in self._without_added_spaces(translation):
            if isinstance(part, str):
                yield Text(part, styles[-1], translated=True)
            elif isinstance(part, Open):
                yield from self._tags[part.id][0]
                styles.append(self._tags[part.id][1])
            elif isinstance(part, Close):
                yield from self._tags[part.id][2]
                styles.pop()
            else:
                code = self._codes[part.id]
                yield from (next(ordered) if code.role is Role.ORDERED else code).items

    def _without_added_spaces(self, translation: Marked) -> Marked:
        parts = list(translation)
        for place, part in enumerate(parts):
            if isinstance(part, Anchor) and part.id in self._spaced:
                if place and isinstance(before := parts[place - 1], str):
                    parts[place - 1] = before.removesuffix(" ")
                if place + 1 < len(parts) and isinstance(after := parts[place + 1], str):
                    parts[place + 1] = after.removeprefix(" ")
        return joined(parts)

    def _add_level(self, nodes: list[_Node], base: Any) -> None:
        for style, run in groupby(zip(_styles(nodes, base), nodes, strict=True), lambda pair: pair[0]):
            if style != base:
                tag = self._open([], style, [])
            for _, node in run:
                self._add(node, style)
            if style != base:
                self._parts.append(Close(tag))

    def _add(self, node: _Node, style: Any) -> None:
        if isinstance(node, Text):
            self._parts.append(node.text)
        elif isinstance(node, _PairedCode):
            base = _commonest_style(node.inside) or style
            tag = self._open(node.start.items, base, node.end)
            self._add_level(node.inside, base)
            self._parts.append(Close(tag))
        else:
            number = len(self._codes) + len(self._tags)
            self._codes[number] = node
            last = self._parts[-1] if self._parts else " "
            if node.role is Role.BREAK and not (isinstance(last, str) and last[-1].isspace()):
                self._parts.append(" ")
                self._spaced.add(number)
            self._parts.append(
                Verbatim(number, node.is_count) if node.role is Role.VERBATIM else Anchor(number)
            )

    def _open(self, start: list[Any], base: Any, end: list[Any]) -> int:
        number = len(self._codes) + len(self._tags)
        self._tags[number] = start, base, end
        self._parts.append(Open(number))
        return number


def _pair_containers(tokens: Sequence[TextOrCode]) -> None:
    """Turn the OPEN and CLOSE codes that cross, lack a partner or enclose a barrier into barriers."""
    stack: list[InlineCode] = []
    for code in [*(token for token in tokens if isinstance(token, InlineCode)), InlineCode(Role.BARRIER, [])]:
        if code.role is Role.OPEN and len(stack) < _MAX_TAGS:
            stack.append(code)
        elif code.role is Role.CLOSE and stack and stack[-1].key == code.key:
            stack.pop()
        elif code.role in (Role.OPEN, Role.CLOSE, Role.BARRIER):
            for unpaired in (*stack, code):
                unpaired.role = Role.BARRIER
            stack.clear()


def _pair_ranges(tokens: Sequence[TextOrCode]) -> None:
    """Turn the START and END codes that nest into OPEN and CLOSE, and the others into ORDERED anchors."""
    levels: list[dict[Hashable, InlineCode]] = [{}]  # the ranges that have started in each open container
    for code in tokens:
        if isinstance(code, Text):
            continue
        started = levels[-1]
        if code.role is Role.OPEN:
            levels.append({})
        elif code.role is Role.CLOSE:
            levels.pop()
        elif code.role is Role.BARRIER:
            started.clear()
        elif code.role is Role.START:
            code.role = Role.ORDERED
            if len(started) < _MAX_TAGS:
                started.pop(code.key, None)
                started[code.key] = code
        elif code.role is Role.END:
            code.role = Role.ORDERED
            while code.key in started:
                key, start = started.popitem()
                if key == code.key:
                    start.role, code.role = Role.OPEN, Role.CLOSE


def _nested(tokens: list[TextOrCode]) -> list[_Node]:
    """The tokens as a tree. A pair with no text inside becomes one code, as do neighbours with one role."""
    pairs = [_PairedCode(InlineCode(Role.OPEN, []))]
    for token in tokens:
        node: _Node = token
        if isinstance(token, InlineCode):
            if token.role is Role.OPEN:
                pairs.append(_PairedCode(token))
                continue
            node = InlineCode(token.role, list(token.items), is_count=token.is_count)
            if token.role is Role.CLOSE:
                pairs[-1].end = token.items
                node = _collapsed(pairs.pop())
        siblings = pairs[-1].inside
        last = siblings[-1] if siblings else None
        if isinstance(node, InlineCode) and isinstance(last, InlineCode) and last.role is node.role:
            last.items += node.items
        else:
            siblings.append(node)
    return pairs[0].inside


def _collapsed(pair: _PairedCode) -> InlineCode | _PairedCode:
    codes = [node for node in pair.inside if isinstance(node, InlineCode)]
    roles = {code.role for code in codes} - {Role.ANCHOR}
    if len(codes) < len(pair.inside) or len(roles) > 1:
        return pair
    return InlineCode(roles.pop() if roles else Role.ANCHOR, [*pair.start.items, *_items(codes), *pair.end])


def _commonest_style(nodes: list[_Node]) -> Any:
    lengths: Counter[Any] = Counter()
    for node in nodes:
        if isinstance(node, Text):
            lengths[node.style] += len(node.text)
    if lengths:
        return lengths.most_common(1)[0][0]
    inner = (_commonest_style(node.inside) for node in nodes if isinstance(node, _PairedCode))
    return next((style for style in inner if style is not None), None)


def _styles(nodes: list[_Node], base: Any) -> list[Any]:
    """Each node's formatting. Markup has that of the texts on both sides if they agree, or else the base."""
    styles = [base] * len(nodes)
    last = None  # the place of the latest text
    for place, node in enumerate(nodes):
        if isinstance(node, Text):
            first = last + 1 if last is not None and styles[last] == node.style else place
            styles[first : place + 1] = [node.style] * (place + 1 - first)
            last = place
    return styles


def _items(tokens: Iterable[TextOrCode]) -> list[Any]:
    return [item for token in tokens for item in (token.items if isinstance(token, InlineCode) else [token])]
