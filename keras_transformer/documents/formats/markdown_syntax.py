"""Markdown's syntax: the parser's events, and writing a translation so that it parses as it is meant."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyromark
from pyromark import Options

from keras_transformer.documents.formats import source_ranges
from keras_transformer.documents.formats.source_ranges import Node, SourceRange, one_line
from keras_transformer.documents.segments import Anchor, Close, Inline, Mark, Marked, Open, joined

OPTIONS = (
    Options.ENABLE_TABLES
    | Options.ENABLE_FOOTNOTES
    | Options.ENABLE_STRIKETHROUGH
    | Options.ENABLE_TASKLISTS
    | Options.ENABLE_MATH
    | Options.ENABLE_GFM
    | Options.ENABLE_DEFINITION_LIST
)
EMPHASIS = {"Emphasis": "em", "Strong": "strong", "Strikethrough": "del"}
INDENTING = r"(?:!!!|\?\?\?\+?) (?=[a-z]{3})|===[+!]? (?=\"[^\"\n])"  # MkDocs's admonitions and tabs
# The syntax that site generators add to Markdown.
_SITE_STATEMENTS = [
    rf"(?<![^\n ])(?::::|{INDENTING})(?:[\w +-]*(?:\"[^\"\n]*\")?)$",  # `:::tip`, `!!! note "Title"`
    r"^(?:\[TOC\]|--8<--[^\n]*|import [^\n]*? from ['\"][^\s'\"]+['\"];?)$",
    r"\{(?:[#.]\w|:[ .#])[^{}`\n]*\}",  # {#id}, {: .class}
]
_SITE_VALUES = [
    r"(?<![\w:]):[a-z][a-z\d_]+:(?![\w:`])",  # an emoji's name
    r"(?<!\\)\[\[[^\[\]`\n]+\]\](?![(\[:\]])",  # wiki links
    r"(?<!\\)\\[(\[](?=[^`\n]{0,200}?(?:[_^=]|\\[a-z]))(?:[^\\`\n]|\\[a-zA-Z{},;])*\\[)\]]",  # LaTeX
]
TEMPLATES = source_ranges.template_pattern(_SITE_STATEMENTS, _SITE_VALUES)
_ADDRESS = re.compile(
    r"""(?<![^\W_])(?:https?://|www\.)(?:[^\s<>\[\]{}()`|"\\]|\([^\s<>\[\]{}()`|"\\]*\))+(?<![?!.,:;*_~'])"""
)
_LABEL = re.compile(r"\[((?:\\.|[^\[\]\\]){1,999})\]")

_SPECIAL = r"""
      [`|\[\]] | \\(?![^\W_]) | <(?![ ]) | &(?=\#?\w+;)
    | (?<![ ])\* | \*(?![ ]) | (?<![^\W_])_ | _(?![^\W_])
    | :(?=//) | (?<=\bwww)\.            # GitHub links these
"""
# `(~5)`, ` $5` and `[sic]` are usually harmless. _STRICT, which escapes them too, is tried next.
_LIGHT = re.compile(rf"(?P<plain>\[\w[\w .,]+\](?![(\[:]|\Z)) | (?<=[^ (])[$~] | {_SPECIAL}", re.VERBOSE)
_STRICT = re.compile(rf"(?P<plain>(?!)) | [$~*_] | {_SPECIAL}", re.VERBOSE)
_OPENS_BLOCK = re.compile(r"\A(?:\d{1,9}(?=[.)](?: |\Z))|(?=[>#=+:-]|!!!|\?\?\?))")


class Event(NamedTuple):
    """Something that the parser found. An element's Start and End both have its whole range."""

    name: str
    side: str  # Start, End or empty
    data: Any
    start: int
    end: int


class Surroundings(NamedTuple):
    """What surrounds a segment, as far as it affects how the segment is parsed."""

    opens_line: bool
    before: str  # one character or none
    after: str
    labels: Collection[str]  # the document's reference definitions
    has_math: bool  # whether the document has a formula, whose `$` a stray one could pair with


def offsets(text: str) -> Sequence[int]:
    """For each offset in the UTF-8 of `text`, the offset in `text`."""
    if text.isascii():
        return range(len(text) + 1)
    encoded = np.frombuffer(text.encode() + b" ", np.uint8)
    return memoryview(np.cumsum(encoded & 0xC0 != 0x80, dtype=np.int64) - 1)  # type: ignore[arg-type]


def events(text: str) -> Iterator[Event]:
    offset = offsets(text)
    opened: list[Event] = []
    for found, span in pyromark.events_with_range(text, options=OPTIONS):
        name, data = _name_and_data(found)
        start, end = offset[span["start"]], offset[span["end"]]
        if name == "End":
            yield opened.pop()._replace(side="End")
        elif name == "Start":
            name, data = _name_and_data(data)
            if name in ("Link", "Image") and data["link_type"] == "Collapsed":
                end += 2 * (not text.endswith("[]", 0, end))  # the parser's range leaves them out
            opened.append(Event(name, "Start", data, start, end))
            yield opened[-1]
        else:
            yield Event(name, "", data, start, end)


def hide_addresses(text: str) -> tuple[str, list[SourceRange]]:
    """Mask the signs of emphasis and formulas inside bare URLs. Returns that text, and the URLs' ranges."""
    found = []

    def mask(match: re.Match[str]) -> str:
        found.append(SourceRange("verbatim", *match.span(), "template"))
        return re.sub("[_*~$&]", "x", match[0])

    return _ADDRESS.sub(mask, text), found


def label_key(label: str) -> str:
    return " ".join(label.split()).casefold()


def write_inline(
    translation: Marked, marks: Sequence[Node], source: Callable[[Mark], str], around: Surroundings
) -> str | None:
    """The plainest Markdown that parses as `translation`, or None if there is none.

    Whether `_` or `*` is emphasis depends on the characters beside it, which a translation changes.
    """
    parts = _tidy(translation, marks)
    for special, style in ((_LIGHT, ""), (_LIGHT, "*"), (_STRICT, "*"), (_LIGHT, "html"), (_STRICT, "html")):
        texts = [part if isinstance(part, str) else _mark_text(part, marks, source, style) for part in parts]
        # Parsers differ on which dollar signs make a formula, so escape all of them if any two could pair.
        if special is _LIGHT and _could_pair_dollars("".join(texts), around):
            special = _STRICT
        for index, part in enumerate(parts):
            if isinstance(part, str):
                before = texts[index - 1] if index else "\n" if around.opens_line else around.before
                after = texts[index + 1] if index + 1 < len(parts) else around.after
                texts[index] = _escape(part, special, before, after)
        if _parses(parts, texts, marks, around):
            return "".join(texts)
    return None


def _could_pair_dollars(text: str, around: Surroundings) -> bool:
    return "$" in text and (around.has_math or bool(re.search(r"\S\$", text)))


def _name_and_data(event: Any) -> tuple[str, Any]:
    return (event, None) if isinstance(event, str) else next(iter(event.items()))


def _is_emphasis(node: Node) -> bool:
    return node.kind == "element" and node.open.markdown and node.open.name in EMPHASIS.values()


def _tidy(translation: Marked, marks: Sequence[Node]) -> Marked:
    """`translation` without the spaces that would change its meaning: inside emphasis, and around a line."""
    parts: list[Inline] = []
    for part in translation:
        if not isinstance(part, str):
            parts.append(part)
        else:  # split off the outer spaces, so that they can move
            parts += filter(None, re.split(r"(\A | \Z)", one_line(part)))
    for side, order in ((Open, reversed(range(1, len(parts)))), (Close, range(len(parts) - 1))):
        step = -1 if side is Open else 1
        for index in order:
            tag = parts[index + step]
            if parts[index] == " " and isinstance(tag, side) and _is_emphasis(marks[tag.id]):
                parts[index], parts[index + step] = tag, " "
    tidy = list(joined(parts))
    ends_line = [
        isinstance(part, Anchor) and getattr(marks[part.id], "name", "") == "HardBreak" for part in tidy
    ]
    for index, part in enumerate(tidy):
        if isinstance(part, str):
            part = one_line(part)
            part = part.lstrip(" ") if index == 0 or ends_line[index - 1] else part
            tidy[index] = part.rstrip(" ") if index == len(tidy) - 1 or ends_line[index + 1] else part
    return joined(tidy)


def _mark_text(mark: Mark, marks: Sequence[Node], source: Callable[[Mark], str], style: str) -> str:
    """How a mark is written. A `style` of "*" or "html" overrides the source's way to write emphasis."""
    node = marks[mark.id]
    if node.kind != "element":
        return "<br>" if style == "html" and node.name == "HardBreak" else source(mark)
    if isinstance(mark, Close) and node.close.text:
        return node.close.text
    if not (style and _is_emphasis(node) and isinstance(mark, Open | Close)):
        return source(mark)
    if style == "html":
        return f"<{node.open.name}>" if isinstance(mark, Open) else f"</{node.open.name}>"
    return source(mark).replace("_", "*")


def _escape(prose: str, special: re.Pattern[str], before: str, after: str) -> str:
    text = special.sub(lambda match: match["plain"] or "\\" + match[0], prose)
    if re.search(r"\n[ \t>]*\Z", before):
        text = _OPENS_BLOCK.sub(r"\g<0>\\", text)
    elif before.endswith("]") and text[0] in "(:":
        text = "\\" + text
    # A `!` would make an image of a link, and a heading's last `#` would be dropped.
    if (text[-1] == "!" and after.startswith("[")) or re.search(r"(?<![^ ])#+\Z", text):
        text = f"{text[:-1]}\\{text[-1]}"
    return source_ranges.escape_templates(text).replace("\xa0", "&nbsp;")


def _parses(parts: Marked, texts: list[str], marks: Sequence[Node], around: Surroundings) -> bool:
    """Whether the parser finds each mark where it was written, and nothing but text elsewhere."""
    lead = "" if around.opens_line else ". "
    # The `>` of an enclosing quote is not part of the paragraph.
    texts = [re.sub(r"\n[ \t>]*", "\n", text) for text in texts]
    view = hide_addresses(source_ranges.hide_templates(lead + "".join(texts), TEMPLATES)[0])[0]
    elements, starts, opaque = set(), set(), bytearray(len(view))
    opened, at = [], len(lead)
    for part, text in zip(parts, texts, strict=True):
        start, at = at, at + len(text)
        if isinstance(part, str):
            continue
        node = marks[part.id]
        if isinstance(part, Open | Close) and text[0] != "<":
            # pulldown-cmark lets `a~~(b)~~` pass, but GitHub does not.
            left, right = view[start - 1 : start], view[at : at + 1]
            outer, inner = (left, right) if isinstance(part, Open) else (right, left)
            if text[0] == "~" and ("~" in (left, right) or (outer.isalnum() and not inner.isalnum())):
                return False
            if isinstance(part, Open):
                opened.append(start)
            else:
                elements.add((opened.pop(), at))
        else:
            opaque[start:at] = b"\1" * len(text)
            if node.kind == "element" or (node.kind != "text" and node.name != "template"):
                starts.add(start)
    labels = [label for label in _LABEL.findall(view) if label[0] == "^" or label_key(label) in around.labels]
    stream = events(view + "".join(f"\n\n[{label}]: x" for label in dict.fromkeys(labels)))
    first = next(stream, None)
    if not first or first.name != "Paragraph" or first.start or view[first.end :].strip():
        return False
    for event in stream:
        if event.name == "Paragraph":
            break
        if event.name in ("Text", "SoftBreak") or event.side == "End":
            continue
        if event.side and (event.start, event.end) in elements:
            elements.remove((event.start, event.end))
        elif all(opaque[event.start : event.end]):
            starts.discard(event.start)
        else:
            return False
    return not elements and not starts
