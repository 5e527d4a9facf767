"""Merging JSON messages by key. The output is edited where it stands, so its order and comments stay.

The items of an array have no keys, and shift when one is added, so they are merged as paragraphs are.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.report import Origin, Review, Text
from keras_transformer.documents.segments import Segment
from keras_transformer.documents.updates import blocks
from keras_transformer.documents.updates.blocks import Block, KeptBlocks, Unit
from keras_transformer.documents.updates.merge import Key, Merge, Merged, saved_like, text_of

_STRING = r'"(?:[^"\\]|\\.)*+"'
_SPACE = r"(?:\s|//[^\n]*+|/\*(?s:.*?)\*/)*+"
_TOKEN = re.compile(rf"({_SPACE})({_STRING}|[\[\]{{}}:,]|[^\s\[\]{{}}:,/]+|\Z)")
_AROUND_STRINGS = re.compile(f"({_STRING})")
_PLURAL_FORM = re.compile(r"(?:(?<=_)|\A)(?:zero|one|two|few|many)\Z")
_EMPTY = ('""', "null")
_LONGEST_LOAN = 2  # words; a translation that short may well equal its source


@dataclass
class _Value:
    """A value of a JSON text, with what stands before it."""

    line: int
    lead: str  # space and comments
    head: str  # its key and colon, if it is in an object
    text: str = ""
    members: dict[str, "_Value"] | None = None  # if it is an object
    items: list["_Value"] | None = None  # if it is an array
    end: str = ""  # the space and comments before its closing bracket
    trail: str = ""  # those before its comma

    @property
    def plain(self) -> str:
        """What is compared of it. A string's escapes make no difference."""
        return json.loads(self.text) if self.text.startswith('"') else self.text

    def leaves(self, key: Key = ()) -> Iterator[tuple[Key, "_Value"]]:
        if self.members is None:
            yield key, self
        for name, member in (self.members or {}).items():
            yield from member.leaves((*key, name))


class _Known(NamedTuple):
    """A value as the last run left it."""

    source: str | None  # None if the source had no such key
    text: str
    is_persons: bool = False
    review: str | None = None
    spelling: str = ""  # of one under review, since even a space more ends that
    units: list[Any] | None = None  # of an array


class JsonMerge(Merge):
    """A key that is missing or empty is filled. Any other that we did not write is a person's."""

    has_keys = True

    def __init__(self, source: DocumentFile, present: DocumentFile | None, state: Any) -> None:
        self.file, self._known = source, {tuple(key): _Known(*stored) for key, stored in state or []}
        for file in filter(None, [source, present]):
            file.stated()  # This refuses what is not JSON, with its line.
        self._sources = dict(_parse(str(source.content)).leaves())
        self._present = _parse(str(present.content)) if present else None
        values = dict(self._present.leaves()) if self._present else {}
        copies = {
            key
            for key, one in values.items()
            if key in self._sources and self._sources[key].plain == one.plain
        }
        self._began_as_a_copy = 2 * len(copies) > len(values)
        self._kept = {key for key, one in values.items() if self._is_persons(key, one, key in copies)}
        self._prose: set[Key] = set()
        self._state: dict[Key, _Known] = {}
        self._texts: list[Text] = []
        self._arrays: list[KeptBlocks] = []

    def is_wanted(self, segment: Segment) -> bool:
        self._prose.add(segment.key)
        return segment.key not in self._kept

    def is_replaced(self, segment: Segment) -> bool:
        if not segment.content:  # Of what was skipped, only the line is known.
            return any(text.line == segment.line and text.origin is Origin.PERSON for text in self._texts)
        in_array = any(isinstance(step, int) for step in segment.key)
        return in_array and any(kept.covers(segment) for kept in self._arrays)

    def finish(self, fresh: bytes) -> Merged:
        new = _parse(text_of("JSON", fresh, self.file.name))
        text = self._merged((), self._present, new)
        if self._present:
            fresh = saved_like(fresh, self._present.lead + (text or new.text) + self._present.trail)
        return Merged(fresh, [*map(list, self._state.items())], self._texts)

    def _is_persons(self, key: Key, value: _Value, is_copy: bool) -> bool:
        known = self._known.get(key)
        if value.text in _EMPTY:
            return False
        if value.items is not None and key in self._sources and self._sources[key].items is not None:
            return False  # Its items are judged one by one.
        if known:
            return known.is_persons or known.text != value.plain
        return not (is_copy and (self._began_as_a_copy or len(value.plain.split()) > _LONGEST_LOAN))

    def _source(self, key: Key) -> _Value | None:
        """A plural form that only the target language has comes from the source's `other`."""
        other = (*key[:-1], _PLURAL_FORM.sub("other", str(key[-1]))) if key else key
        return self._sources.get(key) or self._sources.get(other)

    def _merged(self, key: Key, own: _Value | None, new: _Value | None) -> str | None:
        """The text of a value, or None to leave it out."""
        if own and own.members is not None and (new is None or new.members is not None):
            return self._object(key, own, new)
        if own and own.items is not None and new and new.items is not None:
            return self._array(key, own, new)
        if own and (leaves := [one for one in own.leaves(key) if one[0] in self._kept]):
            for path, leaf in leaves:
                self._keep(path, leaf, new)
            return own.text
        if new is None:
            return None
        for path, leaf in new.leaves(key):
            source = self._source(path)
            if leaf.items is None:
                self._state[path] = _Known(source.plain if source else None, leaf.plain)
            else:
                self._array(path, None, leaf)
        return own.text if own and own.members is None and own.plain == new.plain else new.text

    def _keep(self, key: Key, own: _Value, new: _Value | None) -> None:
        known, source, spelling = (
            self._known.get(key),
            self._source(key) if new else None,
            own.head + own.text,
        )
        now = source.plain if source else None
        if new and new.text == own.text and key not in self._prose:  # It is a setting that both files share.
            self._state[key] = _Known(now, own.plain)
            return
        review = Review(known.review) if known and known.review and known.spelling == spelling else None
        if known and known.source is not None and known.source != now:
            review = Review.CHANGED if new else Review.REMOVED
        elif review is Review.REMOVED and source:
            review = Review.CHANGED
        self._state[key] = _Known(now, own.plain, True, review, spelling if review else "")
        shown = now or ".".join(map(str, key))
        self._texts.append(Text(source.line if source else 0, shown, own.plain, Origin.PERSON, review=review))

    def _object(self, key: Key, own: _Value, new: _Value | None) -> str | None:
        theirs, ours = own.members or {}, (new and new.members) or {}
        # A new key goes after the one that it follows in the source.
        behind: dict[str | None, list[str]] = {}
        previous = None
        for name in ours:
            if name in theirs:
                previous = name
            else:
                behind.setdefault(previous, []).append(name)
        names = [*behind.get(None, []), *(one for name in theirs for one in (name, *behind.get(name, [])))]
        usual = re.search(r"\n?[ \t]*\Z", [*theirs.values()][-1].lead[-200:]) if theirs else None
        members, comments = [], ""
        for name in names:
            member = theirs.get(name) or ours[name]
            lead = usual[0] if usual and name not in theirs and not member.lead.strip() else member.lead
            if (text := self._merged((*key, name), theirs.get(name), ours.get(name))) is not None:
                members.append(comments + lead + member.head + text + member.trail)
                comments = ""
            elif (lead + member.trail).strip():
                comments += (lead + member.trail).rstrip(" \t")
        if not (members or comments or new or own.end.strip()):
            return None
        end = own.end if theirs or own.end.strip() or new is None else new.end
        return "{" + ",".join(members) + comments + end + "}"

    def _array(self, key: Key, own: _Value | None, new: _Value) -> str:
        machine, present = _blocks(new), _blocks(own)
        sources = blocks.sources_of(machine, _blocks(self._sources.get(key)))
        if (known := self._known.get(key)) and known.units is not None:
            before = [Unit.from_record(stored) for stored in known.units] if present else []
        else:  # With no record, each item translates the source's at its place, unless it is a copy or empty.
            before = [
                Unit(
                    source.parts,
                    item.parts if item.parts[3:4] == ('""',) else source.parts,
                    item.parts,
                    None,
                    place,
                )
                for place, (source, item) in enumerate(zip(sources, present, strict=False))
            ]
        units = blocks.merged(before, present, sources, machine)
        self._arrays.append(kept := KeptBlocks(units, sources))
        self._texts += kept.texts
        items = ("".join(unit.text) for unit in units if unit.text is not None)
        text = "[" + ",".join(items) + (own if own and present else new).end + "]"
        is_persons, source = any(unit.is_edited for unit in units), self._sources.get(key)
        stored = [unit.as_record() for unit in units]
        self._state[key] = _Known(source.plain if source else None, text, is_persons, units=stored)
        return text


def _blocks(array: _Value | None) -> list[Block]:
    """Each item, with every string as a part of its own. A comment counts as its opening syntax."""
    found = []
    for item in (array and array.items) or []:
        comment = item.lead.lstrip()
        parts = (item.lead.removesuffix(comment), comment, *_AROUND_STRINGS.split(item.text + item.trail))
        found.append(Block(item.line, parts))
    return found


def _parse(text: str) -> _Value:
    """The value of valid JSON, which may have comments. `json` keeps neither those nor the layout."""
    tokens = _TOKEN.finditer(text)
    line, counted = 1, 0

    def value(first: re.Match[str], lead: str, head: str) -> _Value:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, first.start(2)), first.start(2)
        found, last = _Value(line, lead, head), first
        if first[2] in ("{", "["):
            found.members, found.items = ({}, None) if first[2] == "{" else (None, [])
            last = next(tokens)
            while last[2] not in ("}", "]"):
                if found.items is not None:
                    found.items.append(member := value(last, last[1], ""))
                else:
                    assert found.members is not None
                    _, start = next(tokens), next(tokens)
                    member = value(start, last[1], text[last.start(2) : start.start(2)])
                    found.members[json.loads(last[2])] = member
                if (last := next(tokens))[2] == ",":
                    member.trail, last = last[1], next(tokens)
            found.end = last[1]
        found.text = text[first.start(2) : last.end()]
        return found

    first = next(tokens)
    root = value(first, first[1], "")
    root.trail = next(tokens)[1]
    return root
