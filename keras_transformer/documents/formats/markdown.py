"""CommonMark with GitHub's extensions, read by pulldown-cmark. HTML inside it is read as in an HTML file."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from html import unescape
from typing import Any

import pyromark

from keras_transformer.documents.formats import markdown_syntax as syntax
from keras_transformer.documents.formats import source_ranges
from keras_transformer.documents.formats.html import HtmlDocument
from keras_transformer.documents.formats.markdown_syntax import EMPHASIS, Event
from keras_transformer.documents.formats.source_ranges import RangeKind, Slot, SourceRange, one_line
from keras_transformer.documents.segments import Marked, has_letters

_FRONT_MATTER = re.compile(
    r"---[ \t]*\n(?![ \t]*\n).*?^(?:---|\.\.\.)[ \t]*$|\+\+\+[ \t]*\n.*?^\+\+\+[ \t]*$",
    re.DOTALL | re.MULTILINE,
)
_KINDS: dict[str, RangeKind] = {
    "Code": "verbatim",
    "InlineMath": "verbatim",
    "DisplayMath": "barrier",
    "FootnoteReference": "anchor",
    "HardBreak": "break",
}
_INLINE = {*EMPHASIS, "Link", "Image", "Text", "SoftBreak", "InlineHtml", *_KINDS}
_TITLE = re.compile(r"""\s(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)')\s*\)?\Z""")
_INDENTING, _INDENT = re.compile(syntax.INDENTING), re.compile(" *")
_ADMONITION = re.compile(r'[:!?=][^"]*"(.*)"|::: ?(?:note|tip|info|warning|danger|caution|details) +(\S.*)')
_PLAIN_TITLE = re.compile(r"(?:[^\W_]|[ ,.;:?!'’()/+-])+")
_ESCAPE_OR_ENTITY = re.compile(r"\\([!-/:-@\[-`{-~])|&#?\w+;")


class MarkdownDocument(HtmlDocument):
    """A Markdown file, of which only the prose changes."""

    def ranges(self) -> Iterable[SourceRange]:
        front = match.end() if (match := _FRONT_MATTER.match(self.text)) else 0
        body = "\n" * front + self.text[front:].replace("\r", "\n")
        view, self.hidden = source_ranges.hide_templates(body, syntax.TEMPLATES)
        self._html_view = view = self._with_bodies_as_items(view)
        self._view, self._addresses = syntax.hide_addresses(view)
        self._html_blocks: list[tuple[int, int]] = []
        self._line_openers: set[int] = set()  # where prose could be misread as a block's syntax
        self._labels: set[str] = set()
        self._has_math = False
        self._read_definitions()
        return self._read_events(syntax.events(self._view))

    def write(self, slot: Slot, translation: Marked) -> str | None:
        block = bisect_right(self._html_blocks, slot.start, key=lambda block: block[0]) - 1
        if block >= 0 and slot.start < self._html_blocks[block][1]:
            return super().write(slot, translation)
        surroundings = syntax.Surroundings(
            slot.start in self._line_openers,
            self.text[slot.start - 1 : slot.start],
            self.text[slot.end : slot.end + 1],
            self._labels,
            self._has_math,
        )
        return syntax.write_inline(translation, slot.marks, partial(self.source, slot), surroundings)

    def escape_value(self, prose: str, quote: str) -> str:
        # Markdown reads a table's bars and code's backticks before it reads a tag.
        return super().escape_value(prose, quote).replace("|", "&#124;").replace("`", "&#96;")

    def _with_bodies_as_items(self, view: str) -> str:
        """Disguise `!!! note` as a list item, or the parser would read its indented body as code."""
        parts, done = [], 0
        for span in self.hidden:
            line_start = self.line_starts[self.line(span.start) - 1]
            if _INDENTING.match(self.text, span.start) and _INDENT.fullmatch(view, line_start, span.start):
                parts += [view[done : span.start], "-   "]
                done = span.start + 4
        return "".join([*parts, view[done:]])

    def _add_admonition_title(self, line: SourceRange) -> None:
        """Add a slot for the title in `!!! note "Title"`. It has no escapes, so it must be plain words."""
        if not (match := _ADMONITION.fullmatch(self.text, line.start, line.end)):
            return
        start, end = match.span(match.lastindex or 0)

        def write(_: Slot, translation: Marked) -> str | None:
            return text if _PLAIN_TITLE.fullmatch(text := "".join(map(str, translation))) else None

        if _PLAIN_TITLE.fullmatch(title := self.text[start:end]):
            self.add_slot(Slot(start, end, (title,), write))
        elif has_letters(title):
            self.skipped.append((self.line(start), "a title with markup in it"))

    def _read_definitions(self) -> None:
        definitions = pyromark.reference_definitions(self._view, options=syntax.OPTIONS)
        offset = syntax.offsets(self._view)
        for label, definition in definitions.items():
            self._labels.add(syntax.label_key(label))
            if definition["title"]:
                self._add_title(offset[definition["span"]["start"]], offset[definition["span"]["end"]])

    def _read_events(self, stream: Iterator[Event]) -> Iterator[SourceRange]:
        done = 0  # where the last range ended
        opens_line = False
        for event in stream:
            if event.name == "CodeBlock":
                _skip_to_end(stream, event)
                found = [SourceRange("barrier", event.start, event.start)]
            elif event.name == "HtmlBlock":
                found = self._html_block(event, _skip_to_end(stream, event))
            elif event.name in _INLINE:
                found = self._inline_ranges(event, stream, done)
            else:
                tag = {"Start": "<p>", "End": "</p>"}.get(event.side, "")
                found = [SourceRange("barrier", event.start, event.start, tag=tag)]
            if opens_line and found:
                self._line_openers.add(found[0].start)
            if event.name == "Heading":
                opens_line = not re.compile("#{1,6}[ \t]").match(self._view, event.start)
            else:
                is_block = event.name not in _INLINE and event.name != "TableCell"
                opens_line = is_block or event.name in ("SoftBreak", "HardBreak")
            done = found[-1].end if found else done
            yield from found

    def _inline_ranges(self, event: Event, stream: Iterator[Event], done: int) -> list[SourceRange]:
        start, end = event.start, event.end
        if event.name == "Text":
            # The range of an escaped character leaves out its backslash.
            escaped = start > done and self._view[start - 1] == "\\"
            if self._view[start:end] != event.data:
                return [SourceRange("text", start - escaped, end, text=event.data)]
            found = [SourceRange("text", start, end, text=self.text[start:end])]
            for hidden in (self.hidden, self._addresses):
                found = [*source_ranges.reveal(found, hidden, self.text)]
            for span in found:
                if span.kind == "barrier":
                    self._add_admonition_title(span)
            found = [span for span in found if span.start >= done]
            if escaped and found:
                found[0].start -= 1
            return found
        if event.name == "SoftBreak":
            return [SourceRange("text", start, end, text=" ")]
        if event.name == "InlineHtml":
            view = _unquoted(self._html_view[start : end - 1]) + ">"
            return [*self.html_ranges(view, start)]
        if event.name in _KINDS:
            self._has_math |= event.name.endswith("Math")
            if event.name == "HardBreak":  # with the next line's `>` or indent, which must move with it
                end = match.end() if (match := re.compile("[ \t>]*").match(self._view, end)) else end
            return [SourceRange(_KINDS[event.name], start, end, event.name, markdown=True)]
        if event.name in EMPHASIS:
            width = 2 if event.name == "Strong" or self._view.startswith("~~", start) else 1
            if event.side == "Start":
                return [SourceRange("open", start, start + width, EMPHASIS[event.name], markdown=True)]
            return [SourceRange("close", end - width, end, EMPHASIS[event.name], markdown=True)]
        return [self._link_range(event, stream, done)]

    def _link_range(self, event: Event, stream: Iterator[Event], done: int) -> SourceRange:
        name, opener = ("a", "[") if event.name == "Link" else ("img", "![")
        link: dict[str, Any] = event.data
        if link["link_type"] in ("Autolink", "Email"):
            _skip_to_end(stream, event)
            return SourceRange("verbatim", event.start, event.end, "Autolink", markdown=True)
        if event.side == "Start":
            return SourceRange("open", event.start, event.start + len(opener), name, markdown=True)
        close = SourceRange("close", self._view.index("]", done), event.end, name, markdown=True)
        if link["link_type"] in ("Shortcut", "Collapsed"):
            label = one_line(_unquoted(self.text[event.start + len(opener) : close.start]))
            close.text = f"][{label}]"
        elif link["link_type"] == "Inline" and link["title"]:
            self._add_title(close.start, close.end)
        return close

    def _html_block(self, block: Event, lines: list[Event]) -> list[SourceRange]:
        parts, at = [], block.start
        for line in lines:
            if line.name == "Html":  # what lies between is the `>` or indent of an enclosing block
                parts += [" " * (line.start - at), self._html_view[line.start : line.end]]
                at = line.end
        self._html_blocks.append((block.start, at))
        spans = [*self.html_ranges("".join(parts), block.start)]
        for span in spans:
            if span.kind != "text":  # the first tag is what makes this a block of HTML, so it stays first
                span.kind = "barrier"
                break
        return [SourceRange("barrier", block.start, block.start), *spans, SourceRange("barrier", at, at)]

    def _add_title(self, start: int, end: int) -> None:
        if match := _TITLE.search(self._view, start, end):
            group = 1 if match[1] is not None else 2
            view = _unquoted(self.text[match.start(group) : match.end(group)])
            self.add_value(match.start(group), view, _decode_title, self._write_title)

    def _write_title(self, slot: Slot, translation: Marked) -> str:
        special = re.compile(rf"[\\|`{self.text[slot.end]}]|&(?=#?\w+;)")
        return "".join(
            source_ranges.escape_templates(special.sub(r"\\\g<0>", one_line(part)))
            if isinstance(part, str)
            else self.source(slot, part)
            for part in translation
        )


def _skip_to_end(stream: Iterator[Event], start: Event) -> list[Event]:
    """Consume and return the events inside an element that cannot hold another of its kind."""
    inside = []
    while (event := next(stream)).name != start.name:
        inside.append(event)
    return inside


def _unquoted(source: str) -> str:
    """`source`, with spaces in place of each line end and the `>` of the quotes that go on after it."""
    return re.sub(r"\n[ \t>]*", lambda match: " " * len(match[0]), source)


def _decode_title(source: str) -> str:
    return _ESCAPE_OR_ENTITY.sub(lambda match: match[1] or unescape(match[0]), source)
