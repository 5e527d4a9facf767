"""A document and its translation as a corpus. They are read as `translate` reads them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rapidfuzz import fuzz

from keras_transformer.data.readers.report import Pair, RawPair, ReadOptions, Report
from keras_transformer.documents.corpora.blocks import Block, matches
from keras_transformer.documents.corpora.model_text import Unfit, paired_lines
from keras_transformer.documents.file import KINDS, DocumentFile
from keras_transformer.documents.formats.json_strings import JsonString, read_strings
from keras_transformer.documents.formats.slots import SourceRangeDocument
from keras_transformer.documents.formats.subtitles import TIMING
from keras_transformer.documents.markup.translating import STAND_IN, ModelText, model_text
from keras_transformer.documents.segments import Document
from keras_transformer.errors import excerpt
from keras_transformer.files.reading import InputFile
from keras_transformer.languages.detection import foreign_language
from keras_transformer.languages.tags import primary

Key = tuple[str | int, ...]

_BILINGUAL = ("PO", "XLIFF")
_LOOKED_BACK = 400  # the characters before a block that may hold its landmarks
_LANDMARK = re.compile(r"(?a)\w[\w./#-]{2,}\w|\d+")
_BLOCK_TAG = re.compile(
    r"(?i)<(h[1-6]|p|li|d[dt]|t[dh]|title|(?:fig)?caption|summary|label|option|button)[\s>]"
)
_VALUE_OF = re.compile(r"""([\w-]+) ?= ?["']?\Z|^([\w-]+): +["']?\Z""", re.MULTILINE)
_MARKDOWN_LEAD = re.compile(r"[ \t>]*(?:(?P<heading>#{1,6}) |(?P<item>[-*+]|\d+[.)]) |(?P<cell>\|))")
_ALIKE = 85  # percent; a target this like its source is an earlier version of that, and no translation
_NO_PARTNER = "a block of the {} with no sure partner"
_UNTRANSLATED = "untranslated"


def kind_of(path: Path) -> str | None:
    """The format of a document in one language."""
    kind = KINDS.get(InputFile(path).suffix)
    return None if kind in _BILINGUAL else kind


def open_pair(source: Path, target: Path, options: ReadOptions) -> "Pages":
    return (Messages if kind_of(source) == "JSON" else Pages)(source, target, options)


class Pages:
    """Two pages, Word files or subtitle files, whose blocks are paired by their structure."""

    kind, holds = "documents", "pages"

    def __init__(self, source: Path, target: Path, options: ReadOptions) -> None:
        self._paths, self._encoding, self.languages = (source, target), options.encoding, options.languages

    def rows(self, report: Report) -> Iterator[RawPair]:
        sources, targets = (read_blocks(path, self._encoding) for path in self._paths)
        found = matches(sources, targets)
        for side, (name, blocks) in enumerate([("source", sources), ("target", targets)]):
            paired = {match[side] for match in found}
            for block in (block for index, block in enumerate(blocks) if index not in paired):
                place = f"line {block.line}" if side else f"line {block.line} of its source"
                report.skip(_NO_PARTNER.format(name), f"{place}: {excerpt(block.prose)}")
        for source, target in ((sources[row], targets[column]) for row, column in found):
            whole = Pair(source.prose, target.prose, target.line)
            if self._is_untranslated(source.prose, target.prose):
                report.skip(_UNTRANSLATED, whole)
                continue
            try:
                yield from ((*line, target.line) for line in paired_lines(source.text, target.text, True))
            except Unfit as reason:
                report.skip(str(reason), whole)

    def _is_untranslated(self, source: str, target: str) -> bool:
        if source == target or not self.languages:
            return source == target or (source.count(" ") > 3 and fuzz.ratio(source, target) >= _ALIKE)
        ours, theirs = map(primary, self.languages)
        if ours == theirs or source.count(" ") <= 3:
            return False
        return fuzz.ratio(source, target) >= _ALIKE or foreign_language(target, [theirs]) == ours


class Messages(Pages):
    """Two JSON files of messages, which are paired by their keys."""

    holds = "messages"

    def rows(self, report: Report) -> Iterator[RawPair]:
        sources, targets = (_messages(path, self._encoding) for path in self._paths)
        ours, theirs = _items(sources), _items(targets)
        for key, source in sources.items():
            # An array's items have only their places, which mean nothing once one is added.
            target = targets.get(key) if ours[_array_of(key)] == theirs[_array_of(key)] else None
            if not target:
                reason = _NO_PARTNER.format("source") if key in targets else _UNTRANSLATED
                report.skip(reason, f"line {source.line} of its source: {excerpt(source.text)}")
            elif self._is_untranslated(source.text, target.text):
                report.skip(_UNTRANSLATED, Pair(source.text, target.text, target.line))
            else:
                yield source.text, target.text, target.line
        for target in (targets[key] for key in targets if key not in sources):
            report.skip(_NO_PARTNER.format("target"), f"line {target.line}: {excerpt(target.text)}")


def _read(path: Path, encoding: str | None) -> DocumentFile:
    return DocumentFile.read(str(kind_of(path)), InputFile.at(path).chunks(), path, encoding)


def _messages(path: Path, encoding: str | None) -> dict[Key, JsonString]:
    """The strings that are prose. Rails puts them all under the language's code, which is left out."""
    file = _read(path, encoding)
    prose = {segment.key for segment in file.open().segments}
    strings = [one for one in read_strings(str(file.content), path)[0] if one.path in prose]
    outermost = {one.path[:1] for one in strings}
    skipped = outermost == {(path.stem,)} and all(len(one.path) > 1 for one in strings)
    return {one.path[skipped:]: one for one in strings}


def _array_of(key: Key) -> Key | None:
    return next((key[:place] for place, part in enumerate(key) if isinstance(part, int)), None)


def _items(messages: dict[Key, JsonString]) -> dict[Key | None, set[int]]:
    """The places that each outermost array has."""
    items: dict[Key | None, set[int]] = defaultdict(set)
    for key in messages:
        if (array := _array_of(key)) is not None:
            items[array].add(int(key[len(array)]))
    return items


def read_blocks(path: Path, encoding: str | None) -> list[Block]:
    file = _read(path, encoding)
    document = file.open()
    if isinstance(document, SourceRangeDocument):
        blocks = _page_blocks(document, is_markdown=file.kind == "Markdown")
    else:
        blocks = _plain_blocks(document, file.content.split("\n") if isinstance(file.content, str) else [])
    return [block for block in blocks if block.text.lines]


def _page_blocks(page: SourceRangeDocument, is_markdown: bool) -> Iterator[Block]:
    done = 0
    for segment, slot in zip(page.segments, page.slots, strict=True):
        text = model_text(slot.content, partial(page.source, slot))
        before = page.text[max(min(done, slot.start), slot.start - _LOOKED_BACK) : slot.start]
        line = page.text[max(page.line_starts[segment.line - 1], slot.start - _LOOKED_BACK) : slot.start]
        if value := _VALUE_OF.search(line[-40:]):
            kind = value[1] or value[2]
        elif is_markdown and (lead := _MARKDOWN_LEAD.match(line)):
            kind = lead["heading"] or str(lead.lastgroup)
        else:
            kind = "".join(_BLOCK_TAG.findall(before)[-1:]).lower()
        source = before + " " + page.text[slot.start : slot.end]
        yield Block(segment.line, text, kind, _landmarks(source, text))
        done = max(done, slot.end)


def _plain_blocks(document: Document, lines: list[str]) -> Iterator[Block]:
    """Those of a Word file, or of subtitles with these `lines`, where a block has the timing of its cue."""
    for segment in document.segments:
        text = model_text(segment.content, lambda _: "")
        earlier = (lines[index] for index in range(min(segment.line, len(lines)) - 1, -1, -1))
        timing = next((match[0] for line in earlier if (match := TIMING.match(line))), "")
        timing = re.sub(r"\D", "", timing)
        yield Block(segment.line, text, "", _landmarks(" ".join([timing, *text.lines]), text), timing)


def _landmarks(source: str, text: ModelText) -> frozenset[str]:
    """Any word may be one, since only those count that both pages have."""
    words = _LANDMARK.findall(STAND_IN.sub("", source).lower())
    return frozenset([*words, *filter(None, text.originals.values())])
