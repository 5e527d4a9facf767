"""CommonMark with GitHub's extensions, read by pulldown-cmark. HTML inside it is read as in an HTML file."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from html import unescape
from typing import Any

import pyromark

from keras_transformer.documents.formats import templates
from keras_transformer.documents.formats.html import HtmlDocument
from keras_transformer.documents.formats.markdown_syntax import (
    EMPHASIS,
    INDENTING,
    OPTIONS,
    TEMPLATES,
    Event,
    Place,
    events,
    hide_addresses,
    label_key,
    offsets,
    write_inline,
)
from keras_transformer.documents.formats.source_ranges import Kind, Piece, Slot, has_letters, one_line
from keras_transformer.documents.segments import Marked

_FRONT_MATTER = re.compile(
    r"---[ \t]*\n(?![ \t]*\n).*?^(?:---|\.\.\.)[ \t]*$|\+\+\+[ \t]*\n.*?^\+\+\+[ \t]*$",
    re.DOTALL | re.MULTILINE,
)
_KINDS: dict[str, Kind] = {
    "Code": "word",
    "InlineMath": "word",
    "DisplayMath": "edge",
    "FootnoteReference": "point",
    "HardBreak": "break",
}
_INLINE = {*EMPHASIS, "Link", "Image", "Text", "SoftBreak", "InlineHtml", *_KINDS}
_TITLE = re.compile(r"""\s(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)')\s*\)?\Z""")
_INDENTING, _INDENT = re.compile(INDENTING), re.compile(" *")
_ADMONITION = re.compile(r'[:!?=][^"]*"(.*)"|::: ?(?:note|tip|info|warning|danger|caution|details) +(\S.*)')
_PLAIN_TITLE = re.compile(r"(?:[^\W_]|[ ,.;:?!'’()/+-])+")
_ESCAPE_OR_ENTITY = re.compile(r"\\([!-/:-@\[-`{-~])|&#?\w+;")


class MarkdownDocument(HtmlDocument):
    """A Markdown file, of which only the prose changes."""

    def pieces(self) -> Iterable[Piece]:
        front = match.end() if (match := _FRONT_MATTER.match(self.text)) else 0
        view, self.hidden = templates.hide("\n" * front + self.text[front:].replace("\r", "\n"), TEMPLATES)
        self._html_view = view = self._with_bodies_as_items(view)
        self._view, self._addresses = hide_addresses(view)
        self._html_blocks: list[tuple[int, int]] = []
        self._line_openers: set[int] = set()  # the prose that a block's syntax could take the place of
        self._labels: set[str] = set()
        self._has_math = False
        self._read_definitions()
        return self._read_events(events(self._view))

    def write(self, slot: Slot, translation: Marked) -> str | None:
        block = bisect_right(self._html_blocks, slot.start, key=lambda block: block[0]) - 1
        if block >= 0 and slot.start < self._html_blocks[block][1]:
            return super().write(slot, translation)
        place = Place(
            slot.start in self._line_openers,
            self.text[slot.start - 1 : slot.start],
            self.text[slot.end : slot.end + 1],
            self._labels,
            self._has_math,
        )
        return write_inline(translation, slot.marks, partial(self.source, slot), place)

    def escape_value(self, prose: str, quote: str) -> str:
        # These two are read before the tag is.
        return super().escape_value(prose, quote).replace("|", "&#124;").replace("`", "&#96;")

    def _with_bodies_as_items(self, view: str) -> str:
        """The parser takes the indented body of `!!! note` for code, so show it that line as a list item."""
        parts, done = [], 0
        for piece in self.hidden:
            line_start = self.line_starts[self.line(piece.start) - 1]
            if _INDENTING.match(self.text, piece.start) and _INDENT.fullmatch(view, line_start, piece.start):
                parts += [view[done : piece.start], "-   "]
                done = piece.start + 4
        return "".join([*parts, view[done:]])

    def _add_admonition_title(self, line: Piece) -> None:
        """Offer the title in `!!! note "Title"`, if any. It has no escapes, so it must be plain words."""
        if not (match := _ADMONITION.fullmatch(self.text, line.start, line.end)):
            return
        start, end = match.span(match.lastindex or 0)

        def write(_: Slot, translation: Marked) -> str | None:
            return text if _PLAIN_TITLE.fullmatch(text := "".join(map(str, translation))) else None

        if _PLAIN_TITLE.fullmatch(title := self.text[start:end]):
            self.add(Slot(start, end, (title,), write))
        elif has_letters(title):
            self.skipped.append((self.line(start), "a title with markup in it"))

    def _read_definitions(self) -> None:
        definitions = pyromark.reference_definitions(self._view, options=OPTIONS)
        offset = offsets(self._view)
        for label, definition in definitions.items():
            self._labels.add(label_key(label))
            if definition["title"]:
                self._add_title(offset[definition["span"]["start"]], offset[definition["span"]["end"]])

    def _read_events(self, stream: Iterator[Event]) -> Iterator[Piece]:
        done = 0  # where the last piece ended
        opens_line = False
        for event in stream:
            if event.name == "CodeBlock":
                _skip_to_end(stream, event)
                found = [Piece("edge", event.start, event.start)]
            elif event.name == "HtmlBlock":
                found = self._html_block(event, _skip_to_end(stream, event))
            elif event.name in _INLINE:
                found = self._inline_pieces(event, stream, done)
            else:
                tag = {"Start": "<p>", "End": "</p>"}.get(event.side, "")
                found = [Piece("edge", event.start, event.start, tag=tag)]
            if opens_line and found:
                self._line_openers.add(found[0].start)
            if event.name == "Heading":
                opens_line = not re.compile("#{1,6}[ \t]").match(self._view, event.start)
            else:
                is_block = event.name not in _INLINE and event.name != "TableCell"
                opens_line = is_block or event.name in ("SoftBreak", "HardBreak")
            done = found[-1].end if found else done
            yield from found

    def _inline_pieces(self, event: Event, stream: Iterator[Event], done: int) -> list[Piece]:
        start, end = event.start, event.end
        if event.name == "Text":
            # The range of an escaped character leaves out its backslash.
            escaped = start > done and self._view[start - 1] == "\\"
            if self._view[start:end] != event.data:
                return [Piece("text", start - escaped, end, text=event.data)]
            whole = [Piece("text", start, end, text=self.text[start:end])]
            found = [
                *templates.reveal(templates.reveal(whole, self.hidden, self.text), self._addresses, self.text)
            ]
            for piece in found:
                if piece.kind == "edge":
                    self._add_admonition_title(piece)
            found = [piece for piece in found if piece.start >= done]
            if escaped and found:
                found[0].start -= 1
            return found
        if event.name == "SoftBreak":
            return [Piece("text", start, end, text=" ")]
        if event.name == "InlineHtml":
            view = _unquoted(self._html_view[start : end - 1]) + ">"
            return [*self.html_pieces(view, start)]
        if event.name in _KINDS:
            self._has_math |= event.name.endswith("Math")
            if event.name == "HardBreak":  # with the next line's `>` or indent, which must move with it
                end = match.end() if (match := re.compile("[ \t>]*").match(self._view, end)) else end
            return [Piece(_KINDS[event.name], start, end, event.name, markdown=True)]
        if event.name in EMPHASIS:
            width = 2 if event.name == "Strong" or self._view.startswith("~~", start) else 1
            if event.side == "Start":
                return [Piece("open", start, start + width, EMPHASIS[event.name], markdown=True)]
            return [Piece("close", end - width, end, EMPHASIS[event.name], markdown=True)]
        return [self._link_piece(event, stream, done)]

    def _link_piece(self, event: Event, stream: Iterator[Event], done: int) -> Piece:
        name, opener = ("a", "[") if event.name == "Link" else ("img", "![")
        link: dict[str, Any] = event.data
        if link["link_type"] in ("Autolink", "Email"):
            _skip_to_end(stream, event)
            return Piece("word", event.start, event.end, "Autolink", markdown=True)
        if event.side == "Start":
            return Piece("open", event.start, event.start + len(opener), name, markdown=True)
        close = Piece("close", self._view.index("]", done), event.end, name, markdown=True)
        if link["link_type"] in ("Shortcut", "Collapsed"):
            label = one_line(_unquoted(self.text[event.start + len(opener) : close.start]))
            close.text = f"][{label}]"
        elif link["link_type"] == "Inline" and link["title"]:
            self._add_title(close.start, close.end)
        return close

    def _html_block(self, block: Event, lines: list[Event]) -> list[Piece]:
        parts, at = [], block.start
        for line in lines:
            if line.name == "Html":  # what lies between is the `>` or indent of an enclosing block
                parts += [" " * (line.start - at), self._html_view[line.start : line.end]]
                at = line.end
        self._html_blocks.append((block.start, at))
        pieces = [*self.html_pieces("".join(parts), block.start)]
        for piece in pieces:
            if piece.kind != "text":  # the first tag is what makes this a block of HTML, so it stays first
                piece.kind = "edge"
                break
        return [Piece("edge", block.start, block.start), *pieces, Piece("edge", at, at)]

    def _add_title(self, start: int, end: int) -> None:
        if match := _TITLE.search(self._view, start, end):
            group = 1 if match[1] is not None else 2
            view = _unquoted(self.text[match.start(group) : match.end(group)])
            self.add_value(match.start(group), view, _decode_title, self._write_title)

    def _write_title(self, slot: Slot, translation: Marked) -> str:
        special = re.compile(rf"[\\|`{self.text[slot.end]}]|&(?=#?\w+;)")
        return "".join(
            templates.escape(special.sub(r"\\\g<0>", one_line(part)))
            if isinstance(part, str)
            else self.source(slot, part)
            for part in translation
        )


def _skip_to_end(stream: Iterator[Event], start: Event) -> list[Event]:
    """The events inside an element that cannot hold another of its kind."""
    inside = []
    while (event := next(stream)).name != start.name:
        inside.append(event)
    return inside


def _unquoted(source: str) -> str:
    """`source`, with spaces in place of each line end and the `>` of the quotes that go on after it."""
    return re.sub(r"\n[ \t>]*", lambda match: " " * len(match[0]), source)


def _decode_title(source: str) -> str:
    return _ESCAPE_OR_ENTITY.sub(lambda match: match[1] or unescape(match[0]), source)
