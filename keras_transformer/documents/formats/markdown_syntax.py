"""Markdown's syntax: the parser's events, and writing a translation so that it parses as it is meant."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyromark
from pyromark import Options

from keras_transformer.documents.formats.sites import Site
from keras_transformer.documents.formats.source_ranges import Node, SourceRange, one_line
from keras_transformer.documents.segments import Close, Inline, Mark, Marked, Open, joined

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
_MAX_INDENTS = 20
_ADDRESS = re.compile(
    r"""(?<![^\W_])(?:https?://|www\.)(?:[^\s<>\[\]{}()`|"\\]|\([^\s<>\[\]{}()`|"\\]*\))+(?<![?!.,:;*_~'])"""
)
_FOOTNOTE = re.compile(r"\[\^[^\[\]]{1,999}\]")
_REFERENCE = re.compile(
    r"(?P<words>\[(?!\^)(?:[^\[\]]|\[[^\[\]]*+\])*+\])"
    r"(?:\[[^\[\]]*+\]|(?P<gap> |\n[ \t]*)\[(?=[^\[\]^]++\](?![:(\[])))?"
)
_ATTRIBUTE_LIST = re.compile(r"\{[^{}]*\}\Z")

_SPECIAL = r"""
      [`|\[\]{] | \\(?![^\W_]) | <(?![ ]) | &(?=\#?\w+;)
    | (?<![ ])\* | \*(?![ ]) | (?<![^\W_])_ | _(?![^\W_])
    | :(?=//) | (?<=\bwww)\.            # GitHub links these
    | :(?=[a-z][\w+-]*:) | (?<=\^)\^ | (?<==)=(?=\w) | (?<=\+)\+(?=\w)    # icons, and MkDocs's marks and keys
"""
# `(~5)`, ` $5` and `[sic]` are usually harmless. _STRICT, which escapes them too, is tried next.
_LIGHT = re.compile(rf"(?P<plain>\[-?\w[\w .,-]+\](?![(\[:]|\Z)) | (?<=[^ (])[$~] | {_SPECIAL}", re.VERBOSE)
_STRICT = re.compile(rf"(?P<plain>(?!)) | [$~*_] | {_SPECIAL}", re.VERBOSE)
_DIRECTIVE = re.compile(r":(?=[^\W\d_])")  # For Docusaurus, `:word` is one.
# The last character of a match would make a block of the line, in Markdown or in some extension.
_OPENS_BLOCK = re.compile(r"\d{1,9}[.)](?= |\Z)|[>#=+:-]|([!?/%@^])(?=\1)|i(?=mport )|e(?=xport )")
_BACKSLASHED = "\\`*_{}[]()>#+-.!|"  # Python-Markdown would show a backslash before any other sign.
_ENTITIES = {"<": "&lt;", "&": "&amp;", "\xa0": "&nbsp;"}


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
    escapes: Mapping[str, str]  # see `Slot`
    site: Site


def offsets(text: str) -> Sequence[int]:
    """For each offset in the UTF-8 of `text`, the offset in `text`."""
    if text.isascii():
        return range(len(text) + 1)
    encoded = np.frombuffer(text.encode() + b" ", np.uint8)
    return memoryview(np.cumsum(encoded & 0xC0 != 0x80, dtype=np.int64) - 1)  # type: ignore[arg-type]


def events(text: str, labels: Collection[str] = ()) -> Iterator[Event]:
    """The parser's events. `[words][label]` is always a link, since a plug-in may define its label."""

    def resolve(link: Any) -> tuple[str, str] | None:
        label = link["reference"]
        is_link = label_key(label) in labels or (
            link["link_type"] != "Shortcut" and not label.startswith("^")
        )
        return ("", "") if is_link else None

    offset = offsets(text)
    opened: list[Event] = []
    for found, span in pyromark.events_with_range(text, options=OPTIONS, broken_link_callback=resolve):
        name, data = _name_and_data(found)
        start, end = offset[span["start"]], offset[span["end"]]
        if name == "End":
            yield opened.pop()._replace(side="End")
        elif name == "Start":
            name, data = _name_and_data(data)
            if name in ("Link", "Image") and data["link_type"].startswith("Collapsed"):
                end += 2 * (not text.endswith("[]", 0, end))  # the parser's range leaves them out
            opened.append(Event(name, "Start", data, start, end))
            yield opened[-1]
        else:
            yield Event(name, "", data, start, end)


def mdx_events(text: str, labels: Collection[str], depth: int = 0) -> Iterator[Event]:
    """MDX has no indented code, so what the parser takes for that is parsed again without its indent."""
    stream = events(text, labels)
    for event in stream:
        if event.name != "CodeBlock" or event.data != "Indented" or depth == _MAX_INDENTS:
            yield event
            continue
        lines = [line for line in skip_to_end(stream, event) if line.start < line.end]
        starts = [0, *accumulate(line.end - line.start for line in lines[:-1])]
        for inner in mdx_events("".join(text[line.start : line.end] for line in lines), labels, depth + 1):
            first, last = (
                bisect_right(starts, at) - 1 for at in (inner.start, max(inner.end - 1, inner.start))
            )
            start, end = inner.start - starts[first], inner.end - starts[last]
            yield inner._replace(start=lines[first].start + start, end=lines[last].start + end)


def skip_to_end(stream: Iterator[Event], start: Event) -> list[Event]:
    """Consume and return the events inside an element that cannot hold another of its kind."""
    inside = []
    while (event := next(stream)).name != start.name:
        inside.append(event)
    return inside


def hide_addresses(text: str) -> tuple[str, list[SourceRange]]:
    """Mask the signs of emphasis and formulas inside bare URLs. Returns that text, and the URLs' ranges."""
    found = []

    def mask(match: re.Match[str]) -> str:
        found.append(SourceRange("verbatim", *match.span(), "address"))
        return re.sub("[_*~$&]", "x", match[0])

    return _ADDRESS.sub(mask, text), found


def with_references_closed_up(view: str) -> str:
    """Python-Markdown allows a space or a line end in `[words] [label]`. This moves it into the label."""

    def closed_up(match: re.Match[str]) -> str:
        is_task = match["words"] in ("[ ]", "[x]", "[X]")
        return f"{match['words']}[{' ' * len(match['gap'])}" if match["gap"] and not is_task else match[0]

    return _REFERENCE.sub(closed_up, view)


def label_key(label: str) -> str:
    return " ".join(label.split()).casefold()


def write_inline(
    translation: Marked,
    marks: Sequence[Node],
    source: Callable[[Mark], str],
    view: Callable[[Mark], str],
    around: Surroundings,
) -> str | None:
    """The plainest Markdown that parses as `translation`, or None if there is none.

    Whether `_` or `*` is emphasis depends on the characters beside it, which a translation changes. `source`
    gives a mark's text, and `view` the same as the parser is to see it.
    """
    parts = _tidy(translation, marks, view)
    ways = [(_LIGHT, ""), (_LIGHT, "*"), (_STRICT, "*")]
    if around.site.builder != "hugo":  # By default, Hugo leaves HTML out.
        ways += [(_LIGHT, "html"), (_STRICT, "html")]
    for special, style in ways:
        texts = [part if isinstance(part, str) else _mark_text(part, marks, view, style) for part in parts]
        # Parsers differ on which dollar signs make a formula, so escape all of them if any two could pair.
        if special is _LIGHT and _could_pair_dollars("".join(texts), around):
            special = _STRICT
        for index, part in enumerate(parts):
            if isinstance(part, str):
                before = texts[index - 1] if index else "\n" if around.opens_line else around.before
                after = texts[index + 1] if index + 1 < len(parts) else around.after
                texts[index] = _escape(part, special, before, after, around)
        if _parses(parts, texts, marks, around):
            # For MkDocs even `#12` begins a heading, and with a backslash it would not link to its issue.
            is_guarded = around.site.builder == "mkdocs" and around.opens_line and texts[0].startswith("#")
            return ("&#32;" if is_guarded else "") + "".join(
                text if isinstance(part, str) else _mark_text(part, marks, source, style)
                for part, text in zip(parts, texts, strict=True)
            )
    return None


def _could_pair_dollars(text: str, around: Surroundings) -> bool:
    return "$" in text and (around.has_math or bool(re.search(r"\S\$", text)))


def _name_and_data(event: Any) -> tuple[str, Any]:
    return (event, None) if isinstance(event, str) else next(iter(event.items()))


def _is_emphasis(node: Node) -> bool:
    return node.kind == "element" and node.open.markdown and node.open.name in EMPHASIS.values()


def _name(part: Inline, marks: Sequence[Node]) -> str:
    return "" if isinstance(part, str) else getattr(marks[part.id], "name", "")


def _is_linked(part: Inline, marks: Sequence[Node], view: Callable[[Mark], str]) -> bool:
    """Whether it is an address, a mention or an issue, whose link would take in a word that touches it."""
    name = _name(part, marks)
    return name == "address" or (
        name == "name" and not isinstance(part, str) and bool({"@", "#"} & {*view(part)})
    )


def _tidy(translation: Marked, marks: Sequence[Node], view: Callable[[Mark], str]) -> Marked:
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
    ends_line = [_name(part, marks) == "HardBreak" for part in tidy]
    for index, part in enumerate(tidy):
        if isinstance(part, str):
            part = one_line(part)
            if index and _is_linked(tidy[index - 1], marks, view):
                part = re.sub(r"\A-(?=\w)|\A(?=\w)", " ", part)
            part = part.lstrip(" ") if index == 0 or ends_line[index - 1] else part
            tidy[index] = part.rstrip(" ") if index == len(tidy) - 1 or ends_line[index + 1] else part
    return joined(tidy)


def _mark_text(mark: Mark, marks: Sequence[Node], source: Callable[[Mark], str], style: str) -> str:
    """How a mark is written. A `style` of "*" or "html" overrides the source's way to write emphasis."""
    node = marks[mark.id]
    if node.kind != "element":
        return "<br />" if style == "html" and node.name == "HardBreak" else source(mark)
    if isinstance(mark, Close) and node.close.text:
        return node.close.text
    if not (style and _is_emphasis(node) and isinstance(mark, Open | Close)):
        return source(mark)
    if style == "html" and not _ATTRIBUTE_LIST.search(source(Close(mark.id))):
        return f"<{node.open.name}>" if isinstance(mark, Open) else f"</{node.open.name}>"
    return re.sub(r"\A_+", lambda signs: "*" * len(signs[0]), source(mark))


def _escape(prose: str, special: re.Pattern[str], before: str, after: str, around: Surroundings) -> str:
    places = {match.start() for match in special.finditer(prose) if not match["plain"]}
    places |= {place for place, sign in enumerate(prose) if sign in around.escapes or sign == "\xa0"}
    if around.site.is_mdx:
        places |= {match.start() for match in _DIRECTIVE.finditer(prose)}
    if re.search(r"\n[ \t>]*\Z", before):
        places |= {opener.end() - 1} if (opener := _OPENS_BLOCK.match(prose)) else set()
    elif before.endswith("]") and prose[0] in "(:":
        places.add(0)
    # A `!` would make an image of a link, and a heading's last `#` would be dropped.
    if (prose[-1] == "!" and after.startswith("[")) or re.search(r"(?<![^ ])#+\Z", prose):
        places.add(len(prose) - 1)
    signs = list(prose)
    for place in places:
        signs[place] = escaped_sign(prose[place], around.escapes)
    return "".join(signs)


def escaped_sign(sign: str, escapes: Mapping[str, str]) -> str:
    """A way to write `sign` that every builder shows as text."""
    if sign in escapes and sign != "{":
        return escapes[sign]
    # A backslash would not hide a brace from a template engine, and `\[` or `\(` may begin a formula.
    if sign in _BACKSLASHED and sign not in "{[(":
        return "\\" + sign
    return _ENTITIES.get(sign, f"&#{ord(sign)};")


def _parses(parts: Marked, texts: list[str], marks: Sequence[Node], around: Surroundings) -> bool:
    """Whether the parser finds each mark where it was written, and nothing but text elsewhere."""
    lead = "" if around.opens_line else ". "
    # The `>` of an enclosing quote is not part of the paragraph.
    texts = [re.sub(r"\n[ \t>]*", "\n", text) for text in texts]
    view = lead + "".join(texts)
    elements, starts, opaque = set(), set(), bytearray(len(view))
    opened, at = [], len(lead)
    for part, text in zip(parts, texts, strict=True):
        start, at = at, at + len(text)
        if isinstance(part, str):
            continue
        node = marks[part.id]
        if isinstance(part, Open | Close) and text[0] not in "<{":
            end = start + len(_ATTRIBUTE_LIST.sub("", text))
            if not _is_portable(text[0], view[start - 1 : start], view[end : end + 1], part, around.site):
                return False
            if isinstance(part, Open):
                opened.append(start)
            else:
                elements.add((opened.pop(), end))
        else:
            opaque[start:at] = b"\1" * len(text)
            is_parsed = node.kind == "element" or node.markdown or (text[0] == "<" and node.name != "name")
            if is_parsed and text[0] != "{":
                starts.add(start)
    footnotes = "".join(f"\n\n{label}: x" for label in dict.fromkeys(_FOOTNOTE.findall(view)))
    stream = events(view + footnotes, around.labels)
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


def _is_portable(sign: str, left: str, right: str, tag: Open | Close, site: Site) -> bool:
    """Whether the site's own parser takes a sign between these characters as pulldown-cmark does."""
    outer, inner = (left, right) if isinstance(tag, Open) else (right, left)
    if sign == "~" and ("~" in (left, right) or (outer.isalnum() and not inner.isalnum())):
        return False  # GitHub does not let `a~~(b)~~` pass.
    # Material's usual settings allow no emphasis inside a word.
    return not (site.builder == "mkdocs" and sign in "*_~" and outer.isalnum())
