"""Merging the formats that are running text: Markdown, HTML, subtitles and plain text.

The blocks are found by their look, without the formats' parsers, because people may write anything in the
output. They always add up to the text, so a wrong cut can make a merge coarser but loses nothing.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.report import Review
from keras_transformer.documents.segments import Segment, paired_tags
from keras_transformer.documents.updates import blocks
from keras_transformer.documents.updates.blocks import Block, KeptBlocks, Parts, Unit
from keras_transformer.documents.updates.cues import cue_parts, mend_cues
from keras_transformer.documents.updates.merge import Merge, Merged, saved_like, text_of

_BLOCK_TAGS = (
    "address|article|aside|blockquote|body|button|caption|d[dlt]|details|div|fieldset|figcaption|figure|"
    "footer|form|h[1-6r]|head|header|html|legend|li|link|main|meta|nav|[ou]l|option|p|section|select|summary|"
    "t[dhr]|table|tbody|tfoot|thead|title"
)
_RAW_TAGS = "pre|script|style|svg|textarea"
_ATTRIBUTES = r"""(?:"[^"<]*+"|'[^'<]*+'|[^<>])*+>"""
_HTML_TOKEN = re.compile(
    rf"<!--.*?(?:-->|\Z)|(?P<raw><({_RAW_TAGS})(?=[\s>]).*?(?:</\2\s*>|\Z))"
    rf"|<(?P<side>/?)(?:{_BLOCK_TAGS})(?=[\s/>]){_ATTRIBUTES}",
    re.DOTALL | re.IGNORECASE,
)
_START_TAG = re.compile(rf"(?:<(?:{_BLOCK_TAGS}|{_RAW_TAGS})(?=[\s/>]){_ATTRIBUTES})?", re.IGNORECASE)

_MARKER = r"(?:[-*+]|\d{1,9}[.)]|#{1,6})[ \t]+"
_MARKDOWN_LEAD = re.compile(rf"[ \t>]*+(?:{_MARKER})*+")
_FENCE = re.compile(r"(`{3,}+(?!.*`)|~{3,}+)(.*)")
_OWN_LINE = r"#{1,6}\s|\||!!!|\?\?\?|:::|===\s|---\s*$|\+\+\+\s*$"
_OWN_LINE += rf"|</?(?:{_BLOCK_TAGS})(?=[\s>]){_ATTRIBUTES}\s*$"
_IS_OWN_LINE = re.compile(_OWN_LINE).match
_BEGINS_BLOCK = re.compile(rf"{_OWN_LINE}|{_MARKER}|:\s|\[[^\]]+\]:|</?(?:{_BLOCK_TAGS})[\s>]").match
_SETTING = re.compile(r"\s*[\w.\"'-]+\s*[:=]")
_IS_TABLE_RULE = re.compile(r"(?=.*\|)[ |:]*+-[-| :]*$").match
_TAG = re.compile(r"(</?([A-Za-z][\w-]*+)(?=[\s>])[^<>]*+(?<!/)>)|`[^`]*+`")
_VOID = re.compile("(?i)area|br|col|embed|hr|img|input|link|meta|source|track|wbr")
_CELL_END = re.compile(r"(?<=\|)(?<!\\\|)")
_SENTENCE_END = re.compile(r"[.!?:;…。！？][\"'”’“»«)\]]*\s*\Z")
_WRAPPED = 40  # characters; a shorter line is not taken for a wrapped one
_BLANK = " \t\n"


class _Layout(NamedTuple):
    """How a format's text falls into blocks."""

    starts: Callable[[str], Iterable[int]]  # where each begins, after the space that is its first part
    parts: Callable[[str], Parts]  # its other parts
    separator: str  # what goes before a block that was the first, and no longer is
    mend: Callable[[list[Unit]], None] = lambda _: None  # whatever else the format needs after a merge


class PageMerge(Merge):
    """Merges paragraph by paragraph, or cue by cue."""

    def __init__(self, source: DocumentFile, present: DocumentFile | None, state: Any) -> None:
        self.file, self._layout = source, _LAYOUTS[source.kind]
        self._present = str(present.content) if present else ""
        self._before = [Unit.from_record(stored) for stored in state or []]

    def finish(self, fresh: bytes) -> Merged:
        source, text = str(self.file.content), text_of(self.file.kind, fresh, self.file.name)
        machine, sources = self._blocks(text), self._blocks(source)
        if len(sources) != len(machine) and source.count("\n") == text.count("\n"):
            starts = [start for start, _ in _lines(source)]  # The translation went line for line.
            sources = self._blocks(source, [starts[block.line - 1] for block in machine])
        sources = blocks.sources_of(machine, sources)
        units = blocks.merged(self._before, self._blocks(self._present), sources, machine)
        is_fresh = all(unit.text == unit.machine and unit.place == place for place, unit in enumerate(units))
        data = fresh
        if not is_fresh:
            self._layout.mend(units)
            shown = [unit for unit in units if unit.text is not None]
            data = saved_like(fresh, self._joined(shown) + text.removeprefix(_without_last_lines(text)))
        self._kept = KeptBlocks(units, sources)
        return Merged(data, [unit.as_record() for unit in units], self._kept.texts)

    def is_replaced(self, segment: Segment) -> bool:
        return self._kept.covers(segment)

    def _blocks(self, text: str, starts: Iterable[int] | None = None) -> list[Block]:
        text = _without_last_lines(text)
        given = self._layout.starts(text) if starts is None else starts
        found: list[Block] = []
        gap, line = "", 1
        for start, end in pairwise(sorted({0, *(min(one, len(text)) for one in given), len(text)})):
            piece = text[start:end]
            rest = _without_last_lines(piece)
            # A block's indentation is its own, so the space before it ends with the last line break.
            body = rest[rest.rfind("\n", 0, len(rest) - len(rest.lstrip(_BLANK))) + 1 :]
            if body:
                before = rest.removesuffix(body)
                space, *parts = self._layout.parts(body)
                found.append(Block(line + before.count("\n"), (gap + before + space, *parts)))
                gap = ""
            gap += piece[len(rest) :]
            line += piece.count("\n")
        return found

    def _joined(self, units: list[Unit]) -> str:
        """The blocks' text, with the space mended between two that a merge has made neighbours."""
        pieces: list[str] = []
        for previous, unit in zip([None, *units], units, strict=False):
            gap, *parts = unit.text or ("",)
            if previous is None:
                gap = gap if 0 in (unit.place, unit.present) else gap.lstrip("\n")
            elif self._layout.separator and not _were_neighbours(previous, unit):
                if "\n" not in gap:
                    gap = self._layout.separator + gap
                elif len(self._blocks(pieces[-1] + gap + "".join(parts))) < 2:
                    gap = "\n" + gap
            pieces.append(gap + "".join(parts))
        return "".join(pieces)


def likeness(state: Any, source: str) -> float:
    """The share of a source's lines that an earlier one had, whose merge left this `state`."""
    before = "\n".join("".join(Unit.from_record(stored).source or ()) for stored in state)
    old, new = ({line.strip() for line in text.splitlines()} - {""} for text in (before, source))
    return sum(map(len, old & new)) / max(sum(map(len, old)), sum(map(len, new)), 1)


def _were_neighbours(first: Unit, second: Unit) -> bool:
    """Whether they were, in the version that the space before the second one comes from."""
    is_own = second.machine is None or second.place is None or (second.text or "")[0] != second.machine[0]
    before, after = (first.present, second.present) if is_own else (first.place, second.place)
    return before is not None and after == before + 1


def _without_last_lines(text: str) -> str:
    """Without the blank ones, that is. Spaces at the end of a block's own line are its own."""
    words = text.rstrip(_BLANK)
    return words and words + text[len(words) :].partition("\n")[0]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    start = 0
    for line in text.split("\n"):
        yield start, line
        start += len(line) + 1


def _markdown_starts(text: str) -> Iterator[int]:
    fence, front_matter, has_ended, in_table = "", "", True, False
    for start, line in _lines(text):
        bare = line.lstrip(" \t>")
        found = _FENCE.match(line, _lead_length(line))
        if fence:
            has_ended = bool(found and found[1].startswith(fence) and not found[2].strip())
            fence = "" if has_ended else fence
        elif bare:
            in_table = in_table or bool(_IS_TABLE_RULE(bare))
            if (
                in_table
                or has_ended
                or found
                or _BEGINS_BLOCK(bare)
                or (front_matter and _SETTING.match(line))
            ):
                yield start
            if line.rstrip() in ("---", "+++") and (not start or line.rstrip() == front_matter):
                front_matter = "" if start else line.rstrip()
            fence, has_ended = found[1] if found else "", bool(_IS_OWN_LINE(bare))
        else:
            has_ended, in_table = True, False
            if line.strip():  # A quote's blank line is a block too, or it would be part of the one before.
                yield start


def _lead_length(line: str) -> int:
    return lead.end() if (lead := _MARKDOWN_LEAD.match(line)) else 0


def _markdown_parts(block: str) -> Parts:
    lead, body = block[: _lead_length(block)], block[_lead_length(block) :]
    is_row = "\n" not in body and (body.startswith("|") or " | " in re.sub("`[^`]*+`", "", body))
    return "", lead, *(_CELL_END.split(body) if is_row else [body])


def _mend_markdown(units: list[Unit]) -> None:
    """A block whose source is gone stands apart, unless it is an item or a row like the one before it."""
    _drop_lone_tags(units)
    for previous, unit in pairwise(unit for unit in units if unit.text is not None):
        if unit.review is Review.REMOVED and unit.text and previous.text and unit.text[0] == "\n":
            is_row, is_item = len(unit.text) == len(previous.text) > 3, unit.text[1] and previous.text[1]
            if not (is_row or is_item or _SETTING.match(unit.text[2])):
                unit.text = ("\n\n", *unit.text[1:])


def _drop_lone_tags(units: list[Unit]) -> None:
    """Where a block's source is gone, so are the partners of any tags that it opened or closed."""
    for unit in units:
        if unit.review is Review.REMOVED and unit.text and not _FENCE.match(unit.text[2]):
            found = {
                (number, tag.start()): tag
                for number, part in enumerate(unit.text)
                for tag in _TAG.finditer(part)
                if tag[1] and not _VOID.fullmatch(tag[2])
            }
            paired = {
                one for pair in paired_tags(dict(enumerate(tag[0] for tag in found.values()))) for one in pair
            }
            parts = list(unit.text)
            for index, ((number, start), tag) in reversed(list(enumerate(found.items()))):
                if index not in paired:
                    parts[number] = parts[number][:start] + parts[number][tag.end() :]
            unit.text = (*parts[:-1], _without_last_lines(parts[-1]))


def _html_starts(text: str) -> Iterator[int]:
    for token in _HTML_TOKEN.finditer(text):
        if token["raw"] or token["side"] == "":
            yield token.start()
        if token["raw"] or token["side"] == "/":
            yield token.end()


def _html_parts(block: str) -> Parts:
    indent = len(block) - len(block.lstrip(_BLANK))
    lead = tag.end() if (tag := _START_TAG.match(block, indent)) else indent
    end = re.search(rf"(?i)(?:</(?:{_BLOCK_TAGS})\s*>\s*)?\Z", block[lead:][-40:])
    body_end = len(block) - len(end[0] if end else "")
    return block[:indent], block[indent:lead], block[lead:body_end], block[body_end:]


def _cue_starts(text: str) -> Iterator[int]:
    return (gap.end() for gap in re.finditer(r"\n[ \t]*+\n", text))


def _text_starts(text: str) -> Iterator[int]:
    """Each line is a block, unless it goes on with a sentence that was wrapped."""
    for (_, above), (start, line) in pairwise(_lines(text)):
        if len(above) < _WRAPPED or _SENTENCE_END.search(above[-_WRAPPED:]) or not line.strip():
            yield start


_CUES = _Layout(_cue_starts, cue_parts, "\n\n", mend_cues)
_LAYOUTS = {
    "Markdown": _Layout(_markdown_starts, _markdown_parts, "\n\n", _mend_markdown),
    "HTML": _Layout(_html_starts, _html_parts, "", _drop_lone_tags),
    "SRT": _CUES,
    "WebVTT": _CUES,
    "text": _Layout(_text_starts, lambda block: ("", "", block), "\n"),
}
