"""What HTML and Markdown share: finding segments among the ranges of a source text, and replacing them.

Everything outside a changed segment is copied from the source, and so is the markup inside one.
"""

import re
import string
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Literal

from keras_transformer.documents.formats.prose import not_prose
from keras_transformer.documents.segments import (
    Anchor,
    Close,
    Document,
    Inline,
    Mark,
    Marked,
    Open,
    Segment,
    Verbatim,
    has_letters,
    joined,
    visible,
)
from keras_transformer.errors import UserError

RangeKind = Literal["text", "open", "close", "verbatim", "anchor", "break", "barrier"]

MAX_DEPTH = 100
SPACE = " \t\n\r\f"
_SPACES = re.compile(f"[{SPACE}\0]+")
# Tags that only style words. Others, with no prose between them, are separate items, as links in a menu are.
_STYLES = frozenset(["b", "big", "del", "em", "font", "i", "ins", "mark", "s", "small", "strong", "sup", "u"])
_ORDINARY = ".,-()!'\""


@dataclass(slots=True)
class SourceRange:
    """A range of the source text, and what it is. No segment crosses a barrier."""

    kind: RangeKind
    start: int
    end: int
    name: str = ""  # the HTML element that it is, or stands for
    text: str = ""  # a text's prose; for the `]` of a Markdown link, the ending to use if its words change
    tag: str = ""  # the HTML that a browser gets for it, if that opens or closes an element
    markdown: bool = False  # whether it is written in Markdown, and not in HTML
    translate: bool = True  # whether a text, or the content of the element that this opens, is prose
    translate_attributes: bool = True


@dataclass(slots=True)
class InlineElement:
    """An inline element whose tags nest with the others."""

    open: SourceRange
    close: SourceRange
    children: list["Node"]
    kind: Literal["element"] = "element"

    @property
    def start(self) -> int:
        return self.open.start

    @property
    def end(self) -> int:
        return self.close.end


Node = SourceRange | InlineElement
Writer = Callable[["Slot", Marked], str | None]  # gives None if that translation cannot be written


@dataclass(slots=True)
class Slot:
    """A range of the source that a translation replaces."""

    start: int
    end: int
    content: Marked
    write: Writer
    marks: list[Node] = field(default_factory=list)  # by id
    tail: str = ""  # written after the translation
    # Each sign that the source escapes, and how. Some program may read it as syntax, so it is escaped again.
    escapes: Mapping[str, str] | None = None


class SourceRangeDocument(Document):
    """A source text with slots. One may lie inside another's mark, as an image's `alt` in a paragraph."""

    def __init__(self, text: str, name: object) -> None:
        self.text, self.name = text, name
        self.skipped: list[tuple[int, str]] = []
        self.copied = 0  # how many pieces are no prose, such as code, formulas and templates' tags
        self.line_starts = array("q", [0, *(match.end() for match in re.finditer("\n", text))])
        self.replacements: list[tuple[int, int, str]] = []  # changes to other text, such as a language code
        self.slots: list[Slot] = []
        self._edits: list[tuple[int, int, str]] = []  # the edits of a render so far, last range first

    def line(self, position: int) -> int:
        return bisect_right(self.line_starts, position)

    def add_slot(self, slot: Slot) -> None:
        if has_letters(visible(slot.content)):
            self.slots.append(slot)

    def add_value(self, spans: Iterable[SourceRange], write: Writer) -> None:
        """Add a slot for text that has no tags, such as an attribute's value."""
        if not (nodes := list[Node](self.without_syntax(spans))):
            return
        slot = Slot(nodes[0].start, nodes[-1].end, (), write, escapes=self._escapes(nodes))
        parts: list[Inline] = []
        for node in nodes:
            if node.kind == "text":
                parts.append(one_line(node.text))
            else:
                parts.append(Verbatim(len(slot.marks)))
                slot.marks.append(node)
        slot.content = joined(parts)
        self.add_slot(slot)

    def without_syntax(self, spans: Iterable[SourceRange]) -> Iterator[SourceRange]:
        """`spans`, with whatever is not recognisably prose cut out of their texts."""
        for is_prose, group in groupby(spans, lambda span: span.kind == "text" and span.translate):
            for span in _cut(list(group)) if is_prose else group:
                is_code = span.kind == "verbatim" or span.name in ("template", "CodeBlock", "attributes")
                self.copied += is_code or (not is_prose and span.kind == "text" and has_letters(span.text))
                yield span

    def find_segments(self, spans: Iterable[SourceRange]) -> None:
        """Make slots of the running prose, and set `segments`. Any other slots must be added first."""
        for run in self._runs(spans):
            self._add_slots(run)
        self.slots.sort(key=lambda slot: slot.start)
        self.segments = [Segment(self.line(slot.start), slot.content) for slot in self.slots]

    def write(self, slot: Slot, translation: Marked) -> str | None:
        """The source text for a translation of running prose, or None if it cannot be written."""
        raise NotImplementedError

    def source(self, slot: Slot, mark: Mark) -> str:
        """A mark's text, with the translations of any slots inside it."""
        node = slot.marks[mark.id]
        if node.kind == "element" and isinstance(mark, Open | Close):
            node = node.open if isinstance(mark, Open) else node.close
        return self._copy(node.start, node.end)

    def fits(self, index: int, translation: Marked) -> bool:
        return self._written(self.slots[index], translation) is not None

    def render(self, translations: Sequence[Marked | None]) -> str:
        changes = self.changes(translations)
        return self.spliced(changes, [*self.replacements, *self.additions(changes)])[0]

    def additions(self, changes: Mapping[int, Marked]) -> Iterable[tuple[int, int, str]]:
        """Like `replacements`, but they depend on which segments change."""
        return ()

    def spliced(
        self, changes: Mapping[int, Marked], others: Iterable[tuple[int, int, str]] = ()
    ) -> tuple[str, list[tuple[int, int, str]]]:
        """The text with these changes, and the outermost edits that made it, in order."""
        waiting: list[tuple[int, int, str | int]] = [*others]
        waiting += [(self.slots[index].start, self.slots[index].end, index) for index in changes]
        # Go backwards through the text, so that a slot is written after those inside it.
        for start, end, change in sorted(waiting, key=lambda change: (-change[0], change[1])):
            written = (
                change if isinstance(change, str) else self._written(self.slots[change], changes[change])
            )
            if written is not None:
                while self._edits and self._edits[-1][0] < end:
                    self._edits.pop()
                self._edits.append((start, end, written))
        text = self._copy(0, len(self.text) + 1)  # with anything that is added at the very end
        edits, self._edits = self._edits[::-1], []
        return text, edits

    def _written(self, slot: Slot, translation: Marked) -> str | None:
        if _unpaired_before(slot, translation) != _unpaired_before(slot, slot.content):
            return None
        written = slot.write(slot, translation)
        return None if written is None else written + slot.tail

    def _copy(self, start: int, end: int) -> str:
        """The source from `start` to `end`, with the edits that have been made there."""
        first, last = (bisect_left(self._edits, 1 - at, key=lambda edit: -edit[0]) for at in (end, start))
        parts = []
        for edit_start, edit_end, text in reversed(self._edits[first:last]):
            parts += [self.text[start:edit_start], text]
            start = edit_end
        return "".join([*parts, self.text[start:end]])

    def _runs(self, spans: Iterable[SourceRange]) -> Iterator[list[Node]]:
        """The nodes between each two barriers. A tag that is unclosed or misnested there stays unpaired."""
        run: list[Node] = []
        opened: list[tuple[int, SourceRange]] = []  # with their places in `run`
        for span in spans:
            if span.kind == "barrier" and not any(tag.markdown for _, tag in opened):
                yield run
                run, opened = [], []
                continue
            if span.kind == "close" and (depth := _opener(opened, span)) is not None:
                (place, tag), is_innermost = opened[depth], depth == len(opened) - 1
                del opened[depth:]
                if is_innermost or span.markdown:
                    run[place:] = [InlineElement(tag, span, run[place + 1 :])]
                    continue
            if span.kind == "open":
                opened.append((len(run), span))
                if len(opened) > MAX_DEPTH:
                    raise UserError(
                        f"{self.name}, line {self.line(span.start)}: inline markup is nested more than "
                        f"{MAX_DEPTH} deep. Close the tags that were left open."
                    )
            run.append(span)
        yield run

    def _add_slots(self, nodes: list[Node], parent: InlineElement | None = None) -> None:
        """Make slots of `nodes`. If `parent` is given, they are its whole content."""
        if parent and parent.close.text:
            self._add_run(nodes, parent)
            return
        for is_untranslated, group in groupby(nodes, _is_untranslated):
            run = list(group)
            if is_untranslated:
                continue
            elements = [node for node in run if node.kind == "element" and _has_prose(node)]
            has_bare_prose = any(_has_prose(node) for node in run if node.kind != "element")
            if has_bare_prose or _read_as_one(elements):
                self._add_run(run)
            else:
                for element in elements:
                    self._add_slots(element.children, element)

    def _add_run(self, nodes: list[Node], link: InlineElement | None = None) -> None:
        slot = Slot(0, 0, (), self.write)
        if link:
            # `[words]` is also the link's label, so other words need the form `[words][label]`.
            slot.start, slot.end, slot.tail = link.open.end, link.end, link.close.text
        else:
            kept = [index for index, node in enumerate(nodes) if not _stays_outside(node)]
            for node in nodes[: kept[0]] + nodes[kept[-1] + 1 :] if kept else nodes:
                if node.kind == "element":
                    self._add_slots(node.children, node)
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
        slot.content, slot.escapes = joined(parts), self._escapes(nodes)
        self.add_slot(slot)

    def _escapes(self, nodes: list[Node]) -> dict[str, str] | None:
        texts = list(_texts(nodes))
        escapes = {span.text: self.text[span.start : span.end] for span in texts if _is_escaped_sign(span)}
        if not escapes:
            return None
        bare = "".join(span.text for span in texts if not _is_escaped_sign(span))
        return {sign: escape for sign, escape in escapes.items() if sign not in _ORDINARY or sign not in bare}

    def _inline(self, nodes: list[Node], marks: list[Node]) -> Iterator[Inline]:
        for node in nodes:
            if node.kind == "text" and not _is_untranslated(node):
                yield node.text
                continue
            number = len(marks)
            marks.append(node)
            if node.kind == "break":
                yield from (" ", Anchor(number))
            elif node.kind == "element" and _holds_words(node):
                yield from (Open(number), *self._inline(node.children, marks), Close(number))
            else:
                yield Anchor(number) if _is_anchor(node) else Verbatim(number)
                if node.kind == "element":
                    self._add_slots(node.children, node)


def one_line(prose: str) -> str:
    return _SPACES.sub(" ", prose)


def decoded(
    start: int, source: str, escapes: re.Pattern[str] | None, decode: Callable[[str], str]
) -> Iterator[SourceRange]:
    """`source` as texts, in which each of its `escapes` has a range of its own."""
    done = 0
    for match in escapes.finditer(source) if escapes else ():
        if done < match.start():
            yield SourceRange("text", start + done, start + match.start(), text=source[done : match.start()])
        yield SourceRange("text", start + match.start(), start + match.end(), text=decode(match[0]))
        done = match.end()
    if done < len(source):
        yield SourceRange("text", start + done, start + len(source), text=source[done:])


def _cut(texts: list[SourceRange]) -> Iterator[SourceRange]:
    """Neighbouring texts, with a range of its own for each piece that is not prose."""
    # An escaped brace opens nothing, but like a backslash it belongs to no word.
    shown = ["\\" if _is_escaped_sign(span) and span.text in "{}" else span.text for span in texts]
    if not (pieces := not_prose("".join(shown))):
        yield from texts
        return
    starts = [0, *accumulate(map(len, shown))]

    def between(first: int, last: int) -> Iterator[SourceRange]:
        for index in range(bisect_right(starts, first) - 1, bisect_left(starts, last)):
            span, at = texts[index], starts[index]
            start, end = max(first - at, 0), min(last - at, len(span.text))
            if len(span.text) == span.end - span.start and start < end:
                yield replace(span, start=span.start + start, end=span.start + end, text=span.text[start:end])
            elif first <= at < last:  # An escape cannot be divided.
                yield span

    done = 0
    for first, last, kind in pieces:
        yield from between(done, first)
        if inside := list(between(first, last)):
            yield SourceRange(kind, inside[0].start, inside[-1].end, "name")
        done = last
    yield from between(done, starts[-1])


def _is_escaped_sign(span: SourceRange) -> bool:
    return len(span.text) == 1 < span.end - span.start and span.text in string.punctuation


def _texts(nodes: list[Node]) -> Iterator[SourceRange]:
    for node in nodes:
        if node.kind == "element":
            yield from _texts(node.children)
        elif node.kind == "text":
            yield node


def _opener(opened: list[tuple[int, SourceRange]], close: SourceRange) -> int | None:
    """The depth of the tag that `close` ends. HTML cannot end what Markdown began."""
    for depth in reversed(range(len(opened))):
        tag = opened[depth][1]
        if (tag.name, tag.markdown) == (close.name, close.markdown):
            return depth
        if tag.markdown:
            break
    return None


def _is_blank(node: Node) -> bool:
    return node.kind == "text" and not node.text.strip(SPACE)


def _is_untranslated(node: Node) -> bool:
    return node.kind == "text" and not node.translate and not _is_blank(node)


def _is_anchor(node: Node) -> bool:
    if node.kind != "element":
        return node.kind not in ("text", "verbatim")
    if node.open.name == "img" or (node.open.name == "sup" and not _has_prose(node)):
        return True
    return all(child.kind != "element" and _is_anchor(child) for child in node.children)


def _stays_outside(node: Node) -> bool:
    """Whether a node at either end of a run is no part of its sentence."""
    return _is_blank(node) or _is_anchor(node) or (node.kind == "verbatim" and node.name == "icon")


def _holds_words(element: InlineElement) -> bool:
    """Whether its tags go around words of the sentence. If not, it is copied as a whole."""
    if not element.open.translate or _is_anchor(element):
        return False
    is_emphasis = element.open.markdown and element.open.name in _STYLES
    return is_emphasis or _has_prose(element) or any(map(_is_number, _texts(element.children)))


def _is_number(span: SourceRange) -> bool:
    return span.translate and any(map(str.isdigit, span.text))


def _has_prose(node: Node) -> bool:
    if node.kind == "element":
        return any(map(_has_prose, node.children))
    return node.kind == "text" and node.translate and has_letters(node.text)


def _read_as_one(elements: list[InlineElement]) -> bool:
    """Whether elements with no prose between them make one segment."""
    styles = [element.open for element in elements if element.open.name in _STYLES]
    # Markdown's emphasis depends on the characters on both sides of it, so it is always inside a slot.
    return any(tag.markdown for tag in styles) or 1 < len(elements) == len(styles)


def _unpaired_before(slot: Slot, content: Marked) -> dict[int, int]:
    """How many unpaired tags come before each mark. A mark that crossed one would change its parent."""
    layout, count = {}, 0
    for part in content:
        if not isinstance(part, str | Close):
            layout[part.id] = count
            node = slot.marks[part.id]
            count += node.kind in ("open", "close", "barrier")
    return layout
