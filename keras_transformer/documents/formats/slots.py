"""Finding segments among the ranges of a page's source text, and replacing them.

Everything outside a changed segment is copied from the source, and so is the markup inside one.
"""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from keras_transformer.documents.formats import source_ranges as ranges
from keras_transformer.documents.formats.source_ranges import (
    SPACE,
    InlineElement,
    Node,
    SourceRange,
    one_line,
)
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

MAX_DEPTH = 100
_STARRED = re.compile(r"(\*{1,3})([^*\s][^*]*+)(?<=\S)(\1)")
_ORDINARY = ".,-()!'\""  # An exporter may escape these where it need not.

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
        if not (nodes := list[Node](self.only_prose(spans))):
            return
        slot = Slot(nodes[0].start, nodes[-1].end, (), write, escapes=self._escapes(nodes))
        parts: list[Inline] = []
        for node in nodes:
            if node.kind == "text":
                parts += _with_emphasis(node, slot.marks)
            else:
                parts.append(Verbatim(len(slot.marks)))
                slot.marks.append(node)
        slot.content = joined(parts)
        self.add_slot(slot)

    def only_prose(self, spans: Iterable[SourceRange]) -> Iterator[SourceRange]:
        """`spans`, with whatever is not recognisably prose cut out of their texts."""
        for is_prose, group in groupby(spans, lambda span: span.kind == "text" and span.translate):
            for span in ranges.without_syntax(list(group)) if is_prose else group:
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
        for is_untranslated, group in groupby(nodes, ranges.is_untranslated):
            run = list(group)
            if is_untranslated:
                continue
            elements = [node for node in run if node.kind == "element" and ranges.has_prose(node)]
            has_bare_prose = any(ranges.has_prose(node) for node in run if node.kind != "element")
            if has_bare_prose or ranges.read_as_one(elements):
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
            kept = [index for index, node in enumerate(nodes) if not ranges.stays_outside(node)]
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
        texts = list(ranges.texts_in(nodes))
        escapes = {
            span.text: self.text[span.start : span.end] for span in texts if ranges.is_escaped_sign(span)
        }
        if not escapes:
            return None
        bare = "".join(span.text for span in texts if not ranges.is_escaped_sign(span))
        return {sign: escape for sign, escape in escapes.items() if sign not in _ORDINARY or sign not in bare}

    def _inline(self, nodes: list[Node], marks: list[Node]) -> Iterator[Inline]:
        for node in nodes:
            if node.kind == "text" and not ranges.is_untranslated(node):
                yield node.text
                continue
            number = len(marks)
            marks.append(node)
            if node.kind == "break":
                yield from (" ", Anchor(number))
            elif node.kind == "element" and ranges.holds_words(node):
                yield from (Open(number), *self._inline(node.children, marks), Close(number))
            else:
                yield Anchor(number) if ranges.is_anchor(node) else Verbatim(number)
                if node.kind == "element":
                    self._add_slots(node.children, node)


def _with_emphasis(text: SourceRange, marks: list[Node]) -> Iterator[Inline]:
    """A value may be shown as Markdown, so the stars around its words become tags, which go into `marks`."""
    done = 0
    for match in _STARRED.finditer(text.text):
        first, last = (
            SourceRange("anchor", text.start + match.start(n), text.start + match.end(n)) for n in (1, 3)
        )
        marks.append(InlineElement(first, last, []))
        yield one_line(text.text[done : match.start()])
        yield from (Open(len(marks) - 1), one_line(match[2]), Close(len(marks) - 1))
        done = match.end()
    yield one_line(text.text[done:])


def _opener(opened: list[tuple[int, SourceRange]], close: SourceRange) -> int | None:
    """The depth of the tag that `close` ends. HTML cannot end what Markdown began."""
    for depth in reversed(range(len(opened))):
        tag = opened[depth][1]
        if (tag.name, tag.markdown) == (close.name, close.markdown):
            return depth
        if tag.markdown:
            break
    return None


def _unpaired_before(slot: Slot, content: Marked) -> dict[int, int]:
    """How many unpaired tags come before each mark. A mark that crossed one would change its parent."""
    layout, count = {}, 0
    for part in content:
        if not isinstance(part, str | Close):
            layout[part.id] = count
            node = slot.marks[part.id]
            count += node.kind in ("open", "close", "barrier")
    return layout
