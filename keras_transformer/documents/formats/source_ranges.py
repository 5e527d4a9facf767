"""What HTML and Markdown share: finding the segments among a text's pieces, and splicing translations in.

Everything outside a changed segment is copied from the source, and so is the markup inside one.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from keras_transformer.documents.segments import (
    Anchor,
    Close,
    Inline,
    Marked,
    Open,
    Segment,
    Verbatim,
    joined,
)
from keras_transformer.errors import UserError

Kind = Literal["text", "open", "close", "word", "point", "break", "edge"]

MAX_DEPTH = 100
SPACE = " \t\n\r\f"
_SPACES = re.compile(f"[{SPACE}\0]+")
# Tags that only style words. Others, with no prose between them, are separate items, as links in a menu are.
_STYLES = frozenset(["b", "big", "del", "em", "font", "i", "ins", "mark", "s", "small", "strong", "sup", "u"])


@dataclass(slots=True)
class Piece:
    """A stretch of the source. A word is Verbatim and a point an Anchor; no sentence crosses an edge."""

    kind: Kind
    start: int
    end: int
    name: str = ""  # the HTML element that it is, or stands for
    text: str = ""  # of a text, the prose; of Markdown's `]`, what must follow it if the link's words change
    tag: str = ""  # the HTML that a browser gets for it, if that opens or closes an element
    markdown: bool = False
    translate: bool = True  # whether a text, or the content of the element that this opens, is prose
    translate_attributes: bool = True


@dataclass(slots=True)
class Pair:
    """An inline element whose tags nest with the others."""

    open: Piece
    close: Piece
    children: list["Node"]

    @property
    def start(self) -> int:
        return self.open.start

    @property
    def end(self) -> int:
        return self.close.end


Node = Piece | Pair
Writer = Callable[["Slot", Marked], str | None]  # gives None if that translation cannot be written


@dataclass(slots=True)
class Slot:
    """A range of the source that a translation replaces."""

    start: int
    end: int
    content: Marked
    write: Writer
    marks: list[Node] = field(default_factory=list)  # by id
    tail: str = ""


class SplicedDocument:
    """A text with slots. A slot may lie inside another's mark, as an image's `alt` does in a paragraph."""

    def __init__(self, text: str, name: object) -> None:
        self.text, self.name = text, name
        self.segments: list[Segment] = []
        self.skipped: list[tuple[int, str]] = []
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._slots: list[Slot] = []
        self._settings: list[tuple[int, int, str]] = []
        self._edits: list[tuple[int, int, str]] = []  # while rendering, the last in the text comes first

    def line(self, position: int) -> int:
        return bisect_right(self.line_starts, position)

    def add(self, slot: Slot) -> None:
        if any(isinstance(part, str) and has_letters(part) for part in slot.content):
            self._slots.append(slot)

    def replace(self, start: int, end: int, text: str) -> None:
        """Changes something that is no prose, such as the declared language."""
        self._settings.append((start, end, text))

    def read(self, pieces: Iterable[Piece]) -> None:
        """Finds the segments. Comes after any `add`."""
        for run in self._runs(pieces):
            self._offer(run)
        self._slots.sort(key=lambda slot: slot.start)
        self.segments = [Segment(self.line(slot.start), slot.content) for slot in self._slots]

    def write(self, slot: Slot, translation: Marked) -> str | None:
        """The source text for a translation of running prose, or None if there is none."""
        raise NotImplementedError

    def source(self, slot: Slot, mark: Open | Close | Anchor | Verbatim) -> str:
        """A mark's text, with the translations of any slots inside it."""
        node = slot.marks[mark.id]
        if isinstance(node, Pair) and isinstance(mark, Open | Close):
            node = node.open if isinstance(mark, Open) else node.close
        return self._copy(node.start, node.end)

    def fits(self, index: int, translation: Marked) -> bool:
        return self._written(self._slots[index], translation) is not None

    def render(self, translations: Sequence[Marked | None]) -> str:
        changes: list[tuple[int, int, str | tuple[Slot, Marked]]] = [*self._settings]
        for slot, translation in zip(self._slots, translations, strict=True):
            if translation is not None and translation != slot.content:
                changes.append((slot.start, slot.end, (slot, translation)))
        # Backwards, so that a slot is written after those inside it.
        for start, end, change in sorted(changes, key=lambda change: (-change[0], change[1])):
            written = change if isinstance(change, str) else self._written(*change)
            if written is not None:
                while self._edits and self._edits[-1][0] < end:
                    self._edits.pop()
                self._edits.append((start, end, written))
        text = self._copy(0, len(self.text))
        self._edits = []
        return text

    def _written(self, slot: Slot, translation: Marked) -> str | None:
        if _layout(slot, translation) != _layout(slot, slot.content):
            return None
        written = slot.write(slot, translation)
        return None if written is None else written + slot.tail

    def _copy(self, start: int, end: int) -> str:
        first, last = (bisect_left(self._edits, 1 - at, key=lambda edit: -edit[0]) for at in (end, start))
        parts = []
        for edit_start, edit_end, text in reversed(self._edits[first:last]):
            parts += [self.text[start:edit_start], text]
            start = edit_end
        return "".join([*parts, self.text[start:end]])

    def _runs(self, pieces: Iterable[Piece]) -> Iterator[list[Node]]:
        """The stretches between edges. A tag that is unclosed there, or misnested, stays a lone piece."""
        run: list[Node] = []
        opened: list[tuple[int, Piece]] = []  # with their places in `run`
        for piece in pieces:
            if piece.kind == "edge" and not any(tag.markdown for _, tag in opened):
                yield run
                run, opened = [], []
                continue
            if piece.kind == "close" and (depth := _opener(opened, piece)) is not None:
                (place, tag), is_innermost = opened[depth], depth == len(opened) - 1
                del opened[depth:]
                if is_innermost or piece.markdown:
                    run[place:] = [Pair(tag, piece, run[place + 1 :])]
                    continue
            if piece.kind == "open":
                opened.append((len(run), piece))
                if len(opened) > MAX_DEPTH:
                    raise UserError(
                        f"{self.name}, line {self.line(piece.start)}: inline markup is nested more than "
                        f"{MAX_DEPTH} deep. Close the tags that were left open."
                    )
            run.append(piece)
        yield run

    def _offer(self, nodes: list[Node], link: Pair | None = None) -> None:
        """Makes slots of `nodes`, which are all the content of `link` if that is given."""
        if link and link.close.text:
            self._add_run(nodes, link)
            return
        for is_left, group in groupby(nodes, _is_left):
            run = list(group)
            if is_left:
                continue
            pairs = [node for node in run if isinstance(node, Pair) and _has_prose(node)]
            if any(_has_prose(node) for node in run if isinstance(node, Piece)) or _read_as_one(pairs):
                self._add_run(run)
            else:
                for pair in pairs:
                    self._offer(pair.children, pair)

    def _add_run(self, nodes: list[Node], link: Pair | None = None) -> None:
        slot = Slot(0, 0, (), self.write)
        if link:
            # `[words]` is also the link's label, so other words need the form `[words][label]`.
            slot.start, slot.end, slot.tail = link.open.end, link.end, link.close.text
        else:
            kept = [index for index, node in enumerate(nodes) if not (_is_blank(node) or _is_point(node))]
            for node in nodes[: kept[0]] + nodes[kept[-1] + 1 :] if kept else nodes:
                if isinstance(node, Pair):
                    self._offer(node.children, node)
            if not kept:
                return
            nodes = nodes[kept[0] : kept[-1] + 1]
            source = self.text[nodes[0].start : nodes[-1].end]
            slot.start = nodes[-1].end - len(source.lstrip(SPACE))
            slot.end = nodes[0].start + len(source.rstrip(SPACE))
        parts = [one_line(p) if isinstance(p, str) else p for p in joined([*self._inline(nodes, slot.marks)])]
        if parts and isinstance(parts[0], str):
            parts[0] = parts[0].lstrip(" ")
        if parts and isinstance(parts[-1], str):
            parts[-1] = parts[-1].rstrip(" ")
        slot.content = joined(parts)
        self.add(slot)

    def _inline(self, nodes: list[Node], marks: list[Node]) -> Iterator[Inline]:
        for node in nodes:
            if isinstance(node, Piece) and node.kind == "text" and not _is_left(node):
                yield node.text
                continue
            number = len(marks)
            marks.append(node)
            if isinstance(node, Piece) and node.kind == "break":
                yield from (" ", Anchor(number))
            elif isinstance(node, Pair) and node.open.translate and not _is_point(node):
                yield from (Open(number), *self._inline(node.children, marks), Close(number))
            else:
                yield Anchor(number) if _is_point(node) else Verbatim(number)
                if isinstance(node, Pair):
                    self._offer(node.children, node)


def one_line(prose: str) -> str:
    return _SPACES.sub(" ", prose)


def has_letters(prose: str) -> bool:
    return any(map(str.isalpha, prose))


def _opener(opened: list[tuple[int, Piece]], close: Piece) -> int | None:
    """The depth of the tag that `close` ends. HTML cannot end what Markdown began."""
    for depth in reversed(range(len(opened))):
        tag = opened[depth][1]
        if (tag.name, tag.markdown) == (close.name, close.markdown):
            return depth
        if tag.markdown:
            break
    return None


def _is_blank(node: Node) -> bool:
    return isinstance(node, Piece) and node.kind == "text" and not node.text.strip(SPACE)


def _is_left(node: Node) -> bool:
    return isinstance(node, Piece) and node.kind == "text" and not node.translate and not _is_blank(node)


def _is_point(node: Node) -> bool:
    if isinstance(node, Piece):
        return node.kind not in ("text", "word")
    if node.open.name == "img" or (node.open.name == "sup" and not _has_prose(node)):
        return True
    return all(isinstance(child, Piece) and _is_point(child) for child in node.children)


def _has_prose(node: Node) -> bool:
    if isinstance(node, Pair):
        return any(map(_has_prose, node.children))
    return node.kind == "text" and node.translate and has_letters(node.text)


def _read_as_one(pairs: list[Pair]) -> bool:
    """Whether elements with no prose between them make one segment."""
    styles = [pair.open for pair in pairs if pair.open.name in _STYLES]
    # Markdown's emphasis depends on the characters on both sides of it, so it is always inside a slot.
    return any(tag.markdown for tag in styles) or 1 < len(pairs) == len(styles)


def _layout(slot: Slot, content: Marked) -> dict[int, int]:
    """For each mark, how many lone tags come before it. A mark that crossed one would change its parent."""
    layout, count = {}, 0
    for part in content:
        if not isinstance(part, str | Close):
            layout[part.id] = count
            node = slot.marks[part.id]
            count += isinstance(node, Piece) and node.kind in ("open", "close", "edge")
    return layout
