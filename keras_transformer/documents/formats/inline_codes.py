"""From a flat run of text and codes to segments whose tags nest, and back. XLIFF and Word share this.

Their markup need not nest: a bookmark overlaps a link, a code is closed in the next unit, and a field begins
inside a tracked insertion. What nests becomes a tag, and the rest keeps its order or its place.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby
from typing import Any, NamedTuple

from keras_transformer.documents.segments import Anchor, Close, Inline, Marked, Open, Verbatim, joined

_MAX_TAGS = 8  # of one kind inside each other; deeper ones are treated as if they did not nest


class Role(Enum):
    """How a code behaves when the words around it are translated."""

    ANCHOR = auto()  # a point that moves with its neighbours
    ORDERED = auto()  # an anchor that never overtakes another such, since it is half of a pair
    BREAK = auto()  # an anchor that divides two words
    VERBATIM = auto()
    BARRIER = auto()  # ends a segment, so that no word crosses it
    OPEN = auto()  # these two are barriers unless they nest
    CLOSE = auto()
    START = auto()  # these two are ordered anchors unless they nest
    END = auto()


class Text(NamedTuple):
    """Prose in one formatting."""

    text: str
    style: Any = None  # hashable
    translated: bool = False


@dataclass
class Code:
    """Markup. Its `items` are the format's own, and come back as they are."""

    role: Role
    items: list[Any]
    key: Hashable = None  # the same for both halves of a pair
    is_count: bool = False  # as in `Verbatim`


Token = Text | Code


@dataclass
class _Pair:
    """Two codes that nest, and what lies between them."""

    start: Code
    inside: list["Token | _Pair"] = field(default_factory=list)
    end: list[Any] = field(default_factory=list)


class Passage:
    """A paragraph or a unit. Each stretch between barriers that has words is one of its `contents`."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        _pair_containers(tokens)
        _pair_ranges(tokens)
        self._parts: list[_Stretch | list[Any]] = []
        for _, group in groupby(tokens, lambda token: _is(token, Role.BARRIER)):
            part = list(group)
            self._parts.append(_Stretch(part) if any(map(_has_words, part)) else _items(part))
        self.contents = [part.content for part in self._parts if isinstance(part, _Stretch)]

    def rendered(self, translations: Iterable[Marked | None]) -> Iterator[Any]:
        """Texts and the codes' items, with a translation or None for each of the contents."""
        remaining = iter(translations)
        for part in self._parts:
            yield from part.rendered(next(remaining)) if isinstance(part, _Stretch) else part


class _Stretch:
    """One segment. At each level the commonest formatting is the base, and any other is a tag."""

    def __init__(self, tokens: list[Token]) -> None:
        self._original = _items(tokens)
        self._points: dict[int, Code] = {}
        self._tags: dict[int, tuple[list[Any], Any, list[Any]]] = {}  # the start, the base inside, the end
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
        ordered = (code for code in self._points.values() if code.role is Role.ORDERED)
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
                code = self._points[part.id]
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

    def _add_level(self, nodes: list[Token | _Pair], base: Any) -> None:
        for style, run in groupby(zip(_styles(nodes, base), nodes, strict=True), lambda pair: pair[0]):
            if style != base:
                tag = self._open([], style, [])
            for _, node in run:
                self._add(node, style)
            if style != base:
                self._parts.append(Close(tag))

    def _add(self, node: Token | _Pair, style: Any) -> None:
        if isinstance(node, Text):
            self._parts.append(node.text)
        elif isinstance(node, _Pair):
            base = _commonest_style(node.inside) or style
            tag = self._open(node.start.items, base, node.end)
            self._add_level(node.inside, base)
            self._parts.append(Close(tag))
        else:
            number = len(self._points) + len(self._tags)
            self._points[number] = node
            last = self._parts[-1] if self._parts else " "
            if node.role is Role.BREAK and not (isinstance(last, str) and last[-1].isspace()):
                self._parts.append(" ")
                self._spaced.add(number)
            self._parts.append(
                Verbatim(number, node.is_count) if node.role is Role.VERBATIM else Anchor(number)
            )

    def _open(self, start: list[Any], base: Any, end: list[Any]) -> int:
        number = len(self._points) + len(self._tags)
        self._tags[number] = start, base, end
        self._parts.append(Open(number))
        return number


def _pair_containers(tokens: Sequence[Token]) -> None:
    """Make barriers of the OPEN and CLOSE codes that cross, lack a partner or have a barrier inside."""
    stack: list[Code] = []
    for code in [*(token for token in tokens if isinstance(token, Code)), Code(Role.BARRIER, [])]:
        if code.role is Role.OPEN and len(stack) < _MAX_TAGS:
            stack.append(code)
        elif code.role is Role.CLOSE and stack and stack[-1].key == code.key:
            stack.pop()
        elif code.role in (Role.OPEN, Role.CLOSE, Role.BARRIER):
            for unpaired in (*stack, code):
                unpaired.role = Role.BARRIER
            stack.clear()


def _pair_ranges(tokens: Sequence[Token]) -> None:
    """Make OPEN and CLOSE of the START and END codes that nest among those, and anchors of the others."""
    levels: list[dict[Hashable, Code]] = [{}]  # the ranges that have started in each open container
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


def _nested(tokens: list[Token]) -> list[Token | _Pair]:
    """The tokens as a tree. A pair with no text inside is one point, and so are like points in a row."""
    pairs = [_Pair(Code(Role.OPEN, []))]
    for token in tokens:
        node: Token | _Pair = token
        if isinstance(token, Code):
            if token.role is Role.OPEN:
                pairs.append(_Pair(token))
                continue
            node = Code(token.role, list(token.items), is_count=token.is_count)
            if token.role is Role.CLOSE:
                pairs[-1].end = token.items
                node = _collapsed(pairs.pop())
        siblings = pairs[-1].inside
        last = siblings[-1] if siblings else None
        if isinstance(node, Code) and isinstance(last, Code) and last.role is node.role:
            last.items += node.items
        else:
            siblings.append(node)
    return pairs[0].inside


def _collapsed(pair: _Pair) -> Code | _Pair:
    codes = [node for node in pair.inside if isinstance(node, Code)]
    roles = {code.role for code in codes} - {Role.ANCHOR}
    if len(codes) < len(pair.inside) or len(roles) > 1:
        return pair
    return Code(roles.pop() if roles else Role.ANCHOR, [*pair.start.items, *_items(codes), *pair.end])


def _commonest_style(nodes: list[Token | _Pair]) -> Any:
    lengths: Counter[Any] = Counter()
    for node in nodes:
        if isinstance(node, Text):
            lengths[node.style] += len(node.text)
    if lengths:
        return lengths.most_common(1)[0][0]
    inner = (_commonest_style(node.inside) for node in nodes if isinstance(node, _Pair))
    return next((style for style in inner if style is not None), None)


def _styles(nodes: list[Token | _Pair], base: Any) -> list[Any]:
    """Each node's formatting. Markup has that of the texts on both sides if they agree, or else the base."""
    styles = [base] * len(nodes)
    last = None  # the place of the latest text
    for place, node in enumerate(nodes):
        if isinstance(node, Text):
            first = last + 1 if last is not None and styles[last] == node.style else place
            styles[first : place + 1] = [node.style] * (place + 1 - first)
            last = place
    return styles


def _items(tokens: Iterable[Token]) -> list[Any]:
    return [item for token in tokens for item in (token.items if isinstance(token, Code) else [token])]


def _is(token: Token, role: Role) -> bool:
    return isinstance(token, Code) and token.role is role


def _has_words(token: Token) -> bool:
    return isinstance(token, Text) and any(map(str.isalpha, token.text))
