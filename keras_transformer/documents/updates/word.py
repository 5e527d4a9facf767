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
        units = blocks.merged(
            before, present.blocks if self._present else [], sources, new.blocks, moves=False
        )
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
    # For each paragraph of the present output that has one, its counterpart in the new file.
    placed: dict[Element, Element] = {}
    added: set[Element] = set()
    for unit in units:
        if unit.text is None or unit.present is None:
            continue
        own = present.paragraphs[unit.present]
        if unit.place is None:
            added.add(own)
            continue
        placed[own] = counterpart = new.paragraphs[unit.place]
        if unit.is_edited:
            placed[own] = _adapted(own, counterpart)
            counterpart.getparent().replace(counterpart, placed[own])
    known, previous = set(placed), dict[str, Element]()
    for own, block in zip(present.paragraphs, present.blocks, strict=True):
        if own in added and own not in placed:
            _add(own, previous.get(block.parts[0]), placed, known, new)
        if own in placed:
            previous[block.parts[0]] = placed[own]
    for unit in units:
        if unit.text is None and unit.place is not None:
            _remove(new.paragraphs[unit.place])
    return new.to_bytes()


def _add(
    own: Element, after: Element | None, placed: dict[Element, Element], known: set[Element], new: _Package
) -> None:
    """Add a person's paragraph, or the whole cell, row or table that came with it, and note it as `placed`.

    A note or a comment of theirs has no place, since its reference has none. Only the backup has it.
    """
    whole = own
    for outer in own.iterancestors("{*}tc", "{*}tr", "{*}tbl", "{*}footnote", "{*}endnote", "{*}comment"):
        if not known.isdisjoint(outer.iter(own.tag)):
            break
        whole = outer
    if local_name(whole.tag) in ("footnote", "endnote", "comment"):
        return
    adapted = _adapted(whole, None)
    # A neighbour under the same parent shows where that parent is in the new file.
    neighbours = (
        (side, inner, sibling)
        for side in (True, False)
        for sibling in whole.itersiblings(preceding=side)
        for inner in list(sibling.iter(own.tag))[:: -1 if side else 1]
        if inner in placed
    )
    is_before, inner, sibling = next(neighbours, (True, None, None))
    outer = [] if inner is None else [placed[inner], *placed[inner].iterancestors()]
    depth = 0 if inner is None else [inner, *inner.iterancestors()].index(sibling)
    if sibling is not None and depth < len(outer) and outer[depth].tag == sibling.tag:
        beside = outer[depth]
        following = beside.getnext() if is_before else beside.getprevious()
        if (
            local_name(whole.tag) == "tc"
            and following is not None
            and following.tag == whole.tag
            and not _text(following)
        ):
            following.getparent().replace(following, adapted)  # They filled an empty cell.
        else:
            (beside.addnext if is_before else beside.addprevious)(adapted)
    else:
        adapted = adapted if local_name(whole.tag) in ("p", "tbl") else _adapted(whole := own, None)
        if after is not None:
            [after, *after.iterancestors("{*}tbl")][-1].addnext(adapted)
        elif local_name(own.getroottree().getroot().tag) == "document":
            new.body.insert(0, adapted)
        else:
            return
    placed.update(zip(whole.iter(own.tag), adapted.iter(own.tag), strict=False))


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
