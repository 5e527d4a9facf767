"""Markdown and MDX, read by pulldown-cmark. HTML inside it is read as in an HTML file."""

import heapq
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from html import unescape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyromark

from keras_transformer.documents.formats import headings, sites, templates
from keras_transformer.documents.formats import markdown_syntax as syntax
from keras_transformer.documents.formats.front_matter import TITLE_IN_ADDRESS, FrontMatter
from keras_transformer.documents.formats.html import HtmlDocument
from keras_transformer.documents.formats.markdown_extensions import EXPRESSION, Extensions
from keras_transformer.documents.formats.markdown_syntax import EMPHASIS, Event, skip_to_end
from keras_transformer.documents.formats.slots import Slot
from keras_transformer.documents.formats.source_ranges import RangeKind, SourceRange, decoded, one_line
from keras_transformer.documents.segments import Close, Mark, Marked, Open, visible
from keras_transformer.languages.tags import Languages

_KINDS: dict[str, RangeKind] = {
    "Code": "verbatim",
    "InlineMath": "verbatim",
    "DisplayMath": "barrier",
    "FootnoteReference": "anchor",
    "HardBreak": "break",
}
_INLINE = {*EMPHASIS, "Link", "Image", "Text", "SoftBreak", "InlineHtml", *_KINDS}
_TITLE = re.compile(r"""\s(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)')\s*\)?\Z""")
_ESCAPE_OR_ENTITY = re.compile(r"\\[!-/:-@\[-`{-~]|&#?\w+;")
# CommonMark sees prose in these, but other parsers see an item such as `a.` or `iv.`, a row, or a definition.
_ITEM = re.compile(r"(?::|(?:[a-zA-Z#]|[ivx]{2,5}|[IVX]{2,5})[.)])[ \t]+")
_NEW_BLOCK = re.compile(
    rf"\s[ \t>]*(?:{_ITEM.pattern}|(?:[-*+|]|\d{{1,9}}[.)]|#{{1,6}})[ \t]+|\[[^\[\]\n^]+\]:[ \t].*)"
)
_PARAMETER = re.compile(r'\s(?:alt|caption|description|label|subtitle|summary|text|title)="([^"\\\n]*)"')
_ABBREVIATION = re.compile(r"\*\[[^\]]+\]:[ \t]*(.+)")
_IN_TAG = re.compile(rf"""("[^"]*"|'[^']*')|{EXPRESSION}""")
_COMPONENT = re.compile(r"</?([A-Z][\w.]*)")
_CODE_COMPONENT = re.compile(r"(?:Inline)?Code(?:Block)?|Kbd|Math|Mermaid|Pre")


class MarkdownDocument(HtmlDocument):
    """A Markdown file, of which only the prose changes. Its headings also get their old ids."""

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        self._is_file = Path(str(name)).is_file()
        is_mdx = str(name).lower().endswith(".mdx")
        self._site = sites.site_of(Path(str(name))) if self._is_file else sites.Site(is_mdx=is_mdx)
        super().__init__(text, name, languages)

    def ranges(self) -> Iterable[SourceRange]:
        self._front = FrontMatter(self.text)
        found = self._extensions("\n" * self._front.end + self.text[self._front.end :].replace("\r", "\n"))
        self._front.add_slots(self, self._site)
        self.hidden, self._html_view = found.hidden, found.view
        self._view, self._addresses = syntax.hide_addresses(found.view)
        if self._site.builder == "mkdocs":
            self._view = syntax.with_references_closed_up(self._view)
        self._html_blocks: list[tuple[int, int]] = []
        self._line_openers: set[int] = set()  # where prose could be misread as a block's syntax
        self._title_lines = set(map(self.line, found.title_ends))
        self._labels = set(map(syntax.label_key, found.labels))
        self._headings: list[headings.Heading] = []
        self._has_math = False
        self._read_definitions()
        stream = (syntax.mdx_events if self._site.is_mdx else syntax.events)(self._view, self._labels)
        spans = heapq.merge(self._read_events(stream), found.blocks, key=lambda span: span.start)
        ranges = list(_with_attributes(map(self._revealed, spans), self.text))
        if self._site.has_snippets:
            ranges = _with_possible_labels(ranges)
        if self._site.tab_ids:
            self._headings += headings.read_tabs(ranges, self.text, self._site)
        return ranges

    def _extensions(self, body: str) -> Extensions:
        """With no configuration to go by, the page's own syntax may show what it is written for."""
        found = Extensions(body, self._site)
        if not self._site.builder and not self._site.is_mdx:
            if found.has_shortcodes or self._front.syntax == "toml":
                self._site = sites.HUGO
            elif found.has_mdx:
                self._site = replace(self._site, is_mdx=True)
                return Extensions(body, self._site)
        return found

    def write(self, slot: Slot, translation: Marked) -> str | None:
        block = bisect_right(self._html_blocks, slot.start, key=lambda block: block[0]) - 1
        if block >= 0 and slot.start < self._html_blocks[block][1]:
            return super().write(slot, translation)

        def view(mark: Mark) -> str:
            node = slot.marks[mark.id]
            if node.kind == "element" and isinstance(mark, Open | Close):
                node = node.open if isinstance(mark, Open) else node.close
            return self._view[node.start : node.end]

        surroundings = syntax.Surroundings(
            slot.start in self._line_openers,
            self.text[slot.start - 1 : slot.start],
            self.text[slot.end : slot.end + 1],
            self._labels,
            self._has_math,
            slot.escapes or {},
            self._site,
        )
        return syntax.write_inline(translation, slot.marks, partial(self.source, slot), view, surroundings)

    def additions(self, changes: Mapping[int, Marked]) -> Iterator[tuple[int, int, str]]:
        """The ids of the headings. Other pages may link to a file, but a string has only its own links."""
        linked = set(map(unquote, re.findall(r"""(?:\(|["']|\]: *)#([^\s)"']+)""", self.text)))
        starts = [slot.start for slot in self.slots]
        for heading, names, competes in headings.anchors(self._headings, self._site) if changes else ():
            slots = range(bisect_left(starts, heading.start), bisect_left(starts, heading.end))
            # An id in braces replaces the builder's own. An element with the same id would be a second one.
            is_reworded = any(
                visible(changes[index]).lower() != visible(self.slots[index].content).lower()
                for index in slots
                if index in changes
            )
            if is_reworded or competes or (slots and heading.level and self._site.has_attributes):
                wanted = [name for name in names if self._is_file or name in linked]
                yield (
                    heading.end,
                    heading.end,
                    "".join(headings.written(heading, one, self._site) for one in wanted),
                )

    def escape_value(self, escaped: str, quote: str) -> str:
        # Markdown reads a table's bars and code's backticks before it reads a tag.
        return super().escape_value(escaped, quote).replace("|", "&#124;").replace("`", "&#96;")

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
        heading: list[SourceRange] | None = None  # the content so far of a heading that is being read
        swallowed: set[int] = set()  # where elements start inside a range that is copied whole
        for event in stream:
            if event.name == "CodeBlock":
                skip_to_end(stream, event)
                found = [SourceRange("barrier", event.start, event.start, event.name)]
            elif event.name == "HtmlBlock":
                found = self._html_block(event, skip_to_end(stream, event))
            elif event.name not in _INLINE:
                tag = {"Start": "<p>", "End": "</p>"}.get(event.side, "")
                at = done if event.side == "End" else event.start
                found = [SourceRange("barrier", at, at, event.name if event.side != "End" else "", tag=tag)]
            elif (
                event.start in swallowed
                if event.side == "End"
                else event.start < done and event.name != "Text"
            ):
                swallowed.add(event.start)
                continue
            else:
                found = self._inline_ranges(event, stream, done)
                if heading is not None:
                    heading += found
            if (event.name, event.side) == ("Paragraph", "Start") and (item := _ITEM.match(self._view, at)):
                found.append(SourceRange("barrier", at, item.end(), "line"))
            if opens_line and found:
                self._line_openers.add(found[0].start)
            if event.name == "Heading":
                opens_line = not re.compile("#{1,6}[ \t]").match(self._view, event.start)
                if heading:
                    self._add_heading(event, heading)
                heading = [] if event.side == "Start" else None
            else:
                is_block = event.name not in _INLINE and event.name != "TableCell"
                opens_line = is_block or event.name in ("SoftBreak", "HardBreak")
            done = max(done, found[-1].end) if found else done
            yield from found

    def _add_heading(self, event: Event, spans: list[SourceRange]) -> None:
        if self._view[event.start] != "#" and (spans[-1].kind, spans[-1].name) == ("barrier", "template"):
            return  # A rule under a line such as `:::` underlines nothing.
        level = int(str(event.data["level"])[-1])
        is_title = level == 1 and not self._headings and "title" not in self._front.keys
        self._headings.append(headings.read_heading(level, spans, self.text, self._site))
        if is_title and self._site.builder == "mkdocs" and not self._front.fixes_address(self._site):
            self.skipped.append((self.line(event.start), TITLE_IN_ADDRESS))
            for span in spans:
                span.kind = "verbatim" if span.kind == "text" else span.kind

    def _inline_ranges(self, event: Event, stream: Iterator[Event], done: int) -> list[SourceRange]:
        start, end = event.start, event.end
        if event.name == "Text":
            return [span for span in self._text_ranges(event, done) if span.end > done]
        if event.name.endswith("Break"):
            if block := _NEW_BLOCK.match(self._view, end - 1):
                return [SourceRange("barrier", start, block.end(), "line")]
            if self.line(start) in self._title_lines:
                return [SourceRange("barrier", start, end, "line")]
        if event.name == "SoftBreak":
            return [SourceRange("text", start, end, text=" ")]
        if event.name == "InlineHtml":
            view = _unquoted(self._html_view[start : end - 1]) + ">"
            return [*self.html_ranges(view, start)]
        if event.name in _KINDS:
            self._has_math |= event.name.endswith("Math")
            if event.name == "HardBreak":  # with the next line's `>` or indent, which must move with it
                end = match.end() if (match := re.compile("[ \t>]*").match(self._view, end)) else end
            # The view may have masked part of the code, and a heading's id is made from the real thing.
            code = self.text[start:end].strip("`") if event.name == "Code" else ""
            code = code[1:-1] if code.startswith(" ") and code.endswith(" ") else code
            return [SourceRange(_KINDS[event.name], start, end, event.name, code, markdown=True)]
        if event.name in EMPHASIS:
            width = 2 if event.name == "Strong" or self._view.startswith("~~", start) else 1
            if event.side == "Start":
                return [SourceRange("open", start, start + width, EMPHASIS[event.name], markdown=True)]
            return [SourceRange("close", end - width, end, EMPHASIS[event.name], markdown=True)]
        return [self._link_range(event, stream, done)]

    def _text_ranges(self, event: Event, done: int) -> list[SourceRange]:
        start, end = event.start, event.end
        found: list[SourceRange] = []
        if self._view[start:end] != event.data:
            return [SourceRange("text", start, end, text=event.data)]
        # The range of an escaped character leaves out its backslash.
        if start > done and self._view[start - 1] == "\\":
            found.append(SourceRange("text", start - 1, start + 1, text=event.data[0]))
            start += 1
        start = max(start, done)
        rest = [SourceRange("text", start, end, text=self.text[start:end])] if start < end else []
        for hidden in (self.hidden, self._addresses):
            rest = [*templates.reveal(rest, hidden, self.text)]
        return found + rest

    def _link_range(self, event: Event, stream: Iterator[Event], done: int) -> SourceRange:
        name, opener = ("a", "[") if event.name == "Link" else ("img", "![")
        link: dict[str, Any] = event.data
        link_type = link["link_type"].removesuffix("Unknown")
        if link_type in ("Autolink", "Email"):
            skip_to_end(stream, event)
            return SourceRange("verbatim", event.start, event.end, "Autolink", markdown=True)
        if event.side == "Start":
            return SourceRange("open", event.start, event.start + len(opener), name, markdown=True)
        bracket = self._view.find("]", min(done, event.end - 1), event.end)
        close = SourceRange("close", bracket if bracket >= 0 else event.end, event.end, name, markdown=True)
        if link_type in ("Shortcut", "Collapsed"):
            label = one_line(_unquoted(self.text[event.start + len(opener) : close.start]))
            close.text = f"][{label}]"
        elif link_type == "Inline" and link["title"]:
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

    def _revealed(self, span: SourceRange) -> SourceRange:
        """Read what was hidden from the parser, now that it is known to stand outside code."""
        if span.name == "tag":
            return self._tag(span)
        if span.name == "template":
            source = self.text[span.start : span.end]
            values = [*filter(None, [_ABBREVIATION.fullmatch(source)])]
            if re.match(r"\{\{[<%]\s*\w", source):
                values += _PARAMETER.finditer(source, 0, source.find("}}"))
            for value in values:
                self.add_value(decoded(span.start + value.start(1), value[1], None, str), self._write_plain)
        return span

    def _tag(self, hidden: SourceRange) -> SourceRange:
        """A tag of JSX, or of an element that holds Markdown."""
        source = self.text[hidden.start : hidden.end]
        view = _IN_TAG.sub(lambda part: part[1] or templates.mask(len(part[0])), source)
        if component := _COMPONENT.match(view):  # HTML would take <Link> and <Title> for its own elements.
            view = view[: component.start(1)] + "x" * len(component[1]) + view[component.end() :]
        spans = [*self.html_ranges(view, hidden.start)]
        if len(spans) != 1 or not spans[0].tag:
            return replace(hidden, kind="barrier", name="template")
        [span] = spans
        if source.endswith("/>"):
            span.tag += f"</{span.name}>"
            span.kind = ("verbatim" if component else "anchor") if span.kind == "open" else span.kind
        elif component and span.kind == "open" and _CODE_COMPONENT.fullmatch(component[1]):
            span.tag = f"<{span.name} translate=no>"
        span.name = component[1] if component else span.name
        span.kind = "barrier" if hidden.kind == "barrier" else span.kind
        return span

    def _add_title(self, start: int, end: int) -> None:
        if match := _TITLE.search(self._view, start, end):
            group = 1 if match[1] is not None else 2
            view = _unquoted(self.text[match.start(group) : match.end(group)])
            spans = self.value_ranges(match.start(group), view, _ESCAPE_OR_ENTITY, _unescaped)
            self.add_value(spans, self._write_title)

    def _write_title(self, slot: Slot, translation: Marked) -> str:
        special = re.compile(rf"[\\|`{{{self.text[slot.end]}]|&(?=#?\w+;)")
        return "".join(
            special.sub(lambda sign: syntax.escaped_sign(sign[0], {}), one_line(part))
            if isinstance(part, str)
            else self.source(slot, part)
            for part in translation
        )

    def _write_plain(self, slot: Slot, translation: Marked) -> str | None:
        """For a place that has no escapes, such as a shortcode's parameter."""
        if any(isinstance(part, str) and re.search(r"[\\{}<>`|]", part) for part in translation):
            return None
        return "".join(
            one_line(part).replace('"', "'") if isinstance(part, str) else self.source(slot, part)
            for part in translation
        )


def _with_attributes(spans: Iterable[SourceRange], text: str) -> Iterator[SourceRange]:
    """Join a list such as `{ .button }` to the link, picture or code that it touches, to move with it."""
    last: SourceRange | None = None
    for span in spans:
        touches = last and last.end == span.start and last.kind in ("close", "verbatim")
        if last and touches and span.name == "attributes":
            last.end = span.end
            last.text += text[span.start : span.end] if last.kind == "close" and last.text else ""
            continue
        if last:
            yield last
        last = span
    if last:
        yield last


def _with_possible_labels(spans: list[SourceRange]) -> list[SourceRange]:
    """Copy `[words]` that the page does not define, since those very words may be a label in another file."""
    kept: list[SourceRange] = []
    for span in spans:
        kept.append(span)
        is_bracket = span.text == "]" and span.end == span.start + 1
        if is_bracket and len(kept) > 2 and kept[-3].text == "[" and kept[-2].kind == "text":
            kept[-3:] = [SourceRange("verbatim", kept[-3].start, span.end, "name")]
    return kept


def _unquoted(source: str) -> str:
    """`source`, with spaces in place of each line end and the `>` of the quotes that go on after it."""
    return re.sub(r"\n[ \t>]*", lambda match: " " * len(match[0]), source)


def _unescaped(escape: str) -> str:
    return escape[1] if escape.startswith("\\") else unescape(escape)
