"""What HTML and Markdown are both read into: ranges of the source text, and the elements that they make."""

import re
import string
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from keras_transformer.documents.formats.prose import not_prose
from keras_transformer.documents.segments import (
    has_letters,
)

RangeKind = Literal["text", "open", "close", "verbatim", "anchor", "break", "barrier"]

SPACE = " \t\n\r\f"
_SPACES = re.compile(f"[{SPACE}\0]+")
# Tags that only style words. Others, with no prose between them, are separate items, as links in a menu are.
_STYLES = frozenset(["b", "big", "del", "em", "font", "i", "ins", "mark", "s", "small", "strong", "sup", "u"])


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


def without_syntax(texts: list[SourceRange]) -> Iterator[SourceRange]:
    """Neighbouring texts, with a range of its own for each piece that is not prose."""
    # An escaped brace opens nothing, but like a backslash it belongs to no word.
    shown = ["\\" if is_escaped_sign(span) and span.text in "{}" else span.text for span in texts]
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


def is_escaped_sign(span: SourceRange) -> bool:
    return len(span.text) == 1 < span.end - span.start and span.text in string.punctuation


def texts_in(nodes: list[Node]) -> Iterator[SourceRange]:
    for node in nodes:
        if node.kind == "element":
            yield from texts_in(node.children)
        elif node.kind == "text":
            yield node


def is_blank(node: Node) -> bool:
    return node.kind == "text" and not node.text.strip(SPACE)


def is_untranslated(node: Node) -> bool:
    return node.kind == "text" and not node.translate and not is_blank(node)


def is_anchor(node: Node) -> bool:
    if node.kind != "element":
        return node.kind not in ("text", "verbatim")
    if node.open.name == "img" or (node.open.name == "sup" and not has_prose(node)):
        return True
    return all(child.kind != "element" and is_anchor(child) for child in node.children)


def stays_outside(node: Node) -> bool:
    """Whether a node at either end of a run is no part of its sentence."""
    return is_blank(node) or is_anchor(node) or (node.kind == "verbatim" and node.name == "icon")


def holds_words(element: InlineElement) -> bool:
    """Whether its tags go around words of the sentence. If not, it is copied as a whole."""
    if not element.open.translate or is_anchor(element):
        return False
    is_emphasis = element.open.markdown and element.open.name in _STYLES
    return is_emphasis or has_prose(element) or any(map(_is_number, texts_in(element.children)))


def _is_number(span: SourceRange) -> bool:
    return span.translate and any(map(str.isdigit, span.text))


def has_prose(node: Node) -> bool:
    if node.kind == "element":
        return any(map(has_prose, node.children))
    return node.kind == "text" and node.translate and has_letters(node.text)


def read_as_one(elements: list[InlineElement]) -> bool:
    """Whether elements with no prose between them make one segment."""
    styles = [element.open for element in elements if element.open.name in _STYLES]
    # Markdown's emphasis depends on the characters on both sides of it, so it is always inside a slot.
    return any(tag.markdown for tag in styles) or 1 < len(elements) == len(styles)
