"""Merging Word documents: people's paragraphs go into the translation of the new source.

Word rewrites a whole file when it saves one, so paragraphs are compared by their words and emphasis alone.
Other edits, such as to styles or pictures, cannot be merged, so an edited file is also kept as a backup.
"""

import copy
import io
import re
import zipfile
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.segments import Segment
from keras_transformer.documents.updates import blocks
from keras_transformer.documents.updates.blocks import Block, KeptBlocks, Unit
from keras_transformer.documents.updates.merge import Merge, Merged
from keras_transformer.documents.updates.record import digest
from keras_transformer.files.xml_files import Element, XmlFile, local_name

_KINDS = ("document", "footnotes", "endnotes", "header", "footer", "comments")  # as paragraphs are numbered
_PART = re.compile(rf"word/({'|'.join(_KINDS)})\d*\.xml")
_EMPHASIS = {"b": "**", "i": "*", "u": "_"}
_NUMBERED = re.compile(r"(footnote|endnote|comment)(Reference|RangeStart|RangeEnd)")


class _Package:
    """A Word file's paragraphs that have text. A text box counts as part of the paragraph that holds it."""

    def __init__(self, data: bytes, name: object) -> None:
        self._data = data
        self.blocks: list[Block] = []
        self.paragraphs: list[Element] = []
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            found = [match for match in map(_PART.fullmatch, archive.namelist()) if match]
            found.sort(key=lambda match: (_KINDS.index(match[1]), match[0]))
            self._parts = {match[0]: XmlFile(archive.read(match[0]), name) for match in found}
        self.body: Element = self._parts[found[0][0]].root.find("{*}body") if found else None
        numbers = count(1)
        for match in found:
            root = self._parts[match[0]].root
            tag = root.tag.removesuffix(local_name(root.tag)) + "p"
            for paragraph, number in zip(root.iter(tag), numbers, strict=False):
                if next(paragraph.iterancestors(tag), None) is None and (text := _text(paragraph)).strip():
                    self.blocks.append(Block(number, (match[1], "", text)))
                    self.paragraphs.append(paragraph)

    def to_bytes(self) -> bytes:
        output = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(self._data)) as old, zipfile.ZipFile(output, "w") as new:
            for entry in old.infolist():
                part = self._parts.get(entry.filename)
                new.writestr(copy.copy(entry), part.to_bytes() if part else old.read(entry))
        return output.getvalue()


class WordMerge(Merge):
    """Merges paragraph by paragraph."""

    def __init__(self, source: DocumentFile, present: DocumentFile | None, state: Any) -> None:
        self.file, self._present = source, present
        self._state = state or {"units": [], "fresh": None, "written": None}
        if present:
            present.open()  # This refuses a damaged file, or one past the limits, before it is unpacked here.

    def finish(self, fresh: bytes) -> Merged:
        present_data = self._present.content if self._present else fresh
        assert isinstance(present_data, bytes) and isinstance(self.file.content, bytes)
        new, present = _Package(fresh, self.file.name), _Package(present_data, self.file.name)
        sources = blocks.sources_of(new.blocks, _Package(self.file.content, self.file.name).blocks)
        before = [Unit.from_record(stored) for stored in self._state["units"]]
        units = blocks.merged(before, present.blocks if self._present else [], sources, new.blocks)
        self._kept = KeptBlocks(units, sources)
        written, needs_backup = self._state["written"], False
        if self._present and digest(fresh) == self._state["fresh"] and _are_all_present(units):
            data = present_data
        else:
            needs_backup = bool(self._present) and digest(present_data) != written
            data = _with_edits(new, present, units) if any(unit.is_edited for unit in units) else fresh
            written = digest(data)
        state = {"units": [unit.as_record() for unit in units], "fresh": digest(fresh), "written": written}
        return Merged(data, state, self._kept.texts, needs_backup)

    def is_replaced(self, segment: Segment) -> bool:
        return self._kept.covers(segment)


def _are_all_present(units: list[Unit]) -> bool:
    return all(unit.text is None or unit.present is not None for unit in units)


def _with_edits(new: _Package, present: _Package, units: list[Unit]) -> bytes:
    # For each kind of part, these are its first paragraph and the latest one that has been placed.
    first = {block.parts[0]: one for block, one in zip(new.blocks[::-1], new.paragraphs[::-1], strict=True)}
    last: dict[str, Element] = {}
    deleted = []
    for unit in units:
        counterpart = None if unit.fresh is None else new.paragraphs[unit.fresh]
        kind = (unit.text or unit.machine or ("",))[0]
        placed = counterpart
        if unit.text is None:
            deleted.append(counterpart)
        elif unit.is_edited and unit.present is not None:
            placed = _adapted(present.paragraphs[unit.present], counterpart)
            if counterpart is not None:
                counterpart.addprevious(placed)
                counterpart.getparent().remove(counterpart)
            elif kind in last:
                last[kind].addnext(placed)
            elif kind == "document":
                new.body.insert(0, placed)
            elif kind in first:
                first[kind].addprevious(placed)
            else:
                continue  # The new file has no such part, so only the backup has this paragraph.
        last[kind] = placed
    for paragraph in deleted:
        _remove(paragraph)
    return new.to_bytes()


def _remove(paragraph: Element) -> None:
    """A cell or a note must end with a paragraph, and a section's last one holds its page layout."""
    following = paragraph.getnext()
    is_last = following is None and local_name(paragraph.getparent().tag) != "body"
    if is_last or paragraph.find("{*}pPr/{*}sectPr") is not None:
        paragraph[:] = paragraph.findall("{*}pPr")
    else:
        paragraph.getparent().remove(paragraph)


def _adapted(paragraph: Element, counterpart: Element | None) -> Element:
    """A copy for the new file, in which styles, links, pictures and notes have other ids."""
    paragraph = copy.deepcopy(paragraph)
    paragraph.tail = None
    for section in paragraph.findall("{*}pPr/{*}sectPr"):
        section.getparent().remove(section)
    if counterpart is not None and (properties := counterpart.find("{*}pPr")) is not None:
        paragraph[:] = [
            copy.deepcopy(properties),
            *(one for one in paragraph if local_name(one.tag) != "pPr"),
        ]
    own, theirs = _references(paragraph), _references(counterpart)
    for (tag, attribute), elements in own.items():
        others = theirs.get((tag, attribute), [])
        for index, element in enumerate(elements):
            if len(others) == len(elements):
                element.set(attribute, others[index].get(attribute))
            elif local_name(tag) == "hyperlink":
                del element.attrib[attribute]
            else:
                # A picture's reference lies deep inside the drawing, all of which must go.
                outer = [element, *element.iterancestors("{*}drawing", "{*}pict", "{*}object")][-1]
                if outer.getparent() is not None:
                    outer.getparent().remove(outer)
    return paragraph


def _references(paragraph: Element | None) -> dict[tuple[str, str], list[Element]]:
    """The elements that point to another part of the file, by their tag and the attribute that does."""
    found: dict[tuple[str, str], list[Element]] = {}
    for element in () if paragraph is None else paragraph.iterdescendants("{*}*"):
        is_numbered = _NUMBERED.fullmatch(local_name(element.tag))
        for attribute in element.attrib:
            if "/relationships}" in attribute or (is_numbered and local_name(attribute) == "id"):
                found.setdefault((element.tag, attribute), []).append(element)
    return found


def _text(paragraph: Element) -> str:
    """Its words, with signs for emphasis. How they are divided into runs makes no difference."""
    pieces = []
    for signs, group in groupby(_pieces(paragraph), lambda piece: piece[0]):
        pieces += [signs, *(text for _, text in group), signs]
    return "".join(pieces)


def _pieces(paragraph: Element) -> Iterator[tuple[str, str]]:
    for element in paragraph.iter("{*}t", "{*}docPr"):
        if text := element.get("descr") or element.text:
            properties = element.getparent().iterfind("{*}rPr/*")
            on = {local_name(one.tag) for one in properties if not {"0", "false", "none"} & {*one.values()}}
            yield "".join(sign for name, sign in _EMPHASIS.items() if name in on), text
