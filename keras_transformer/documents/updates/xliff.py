"""Merging an XLIFF file with a new version of its source, unit by unit."""

import copy
from collections import Counter
from collections.abc import Collection

from lxml import etree

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.report import Review
from keras_transformer.documents.updates.catalogues import CatalogueMerge, Message
from keras_transformer.documents.updates.merge import Key
from keras_transformer.errors import UserError
from keras_transformer.files.xliff_dialects import CODES, sentence_marks
from keras_transformer.files.xml_files import Element, XmlFile, local_name

_STATES = ("state", "subState", "state-qualifier", "approved")


class XliffMerge(CatalogueMerge):
    """A person's target whose source has changed is marked for review. If it no longer fits, it is a note."""

    def messages(self, file: DocumentFile) -> dict[Key, Message]:
        return {key: _message(unit) for key, unit in _units(_parsed(file).root).items()}

    def combined(
        self,
        source: DocumentFile,
        present: DocumentFile,
        kept: Collection[Key],
        emptied: Collection[Key],
        reviews: dict[Key, Review],
    ) -> DocumentFile:
        file, theirs = _parsed(source), _parsed(present).root
        if file.root.tag != theirs.tag:
            raise UserError(f"{present.name} is not in the same version of XLIFF as {source.name}.")
        _take_language(file.root, theirs)
        new, old = _units(file.root), _units(theirs)
        for key in emptied:
            _empty(new[key])
            _empty(old.get(key, new[key]))
        for key, unit in old.items():
            if key not in kept:
                continue
            if key not in new:
                _append(file.root, key, copy.deepcopy(unit))
            elif _message(unit).source == _message(new[key]).source:
                _replace(new[key], copy.deepcopy(unit), reviews.get(key) is Review.CHANGED)
            elif not _take_stale(new[key], unit):
                reviews[key] = Review.SET_ASIDE
        return source.with_content(file.to_bytes(), source.name)


def _parsed(file: DocumentFile) -> XmlFile:
    assert isinstance(file.content, bytes)
    parsed = XmlFile(file.content, file.name)
    if local_name(parsed.root.tag) != "xliff":
        raise UserError(
            f"{file.name} is XML, but not XLIFF: it begins with <{local_name(parsed.root.tag):.40}>."
        )
    return parsed


def _files(root: Element) -> dict[str, list[Element]]:
    """By name. A single file needs none, so it may be renamed."""
    files, named = root.findall("{*}file"), dict[str, list[Element]]()
    for file in files:
        named.setdefault((file.get("id") or file.get("original", "")) if len(files) > 1 else "", []).append(
            file
        )
    return named


def _units(root: Element) -> dict[Key, Element]:
    found: dict[Key, Element] = {}
    seen = Counter[Key]()  # Ids should not repeat, but some tools' do.
    for name, files in _files(root).items():
        for unit in (unit for file in files for unit in file.iter("{*}trans-unit", "{*}unit")):
            key = (name, unit.get("id", ""))
            found[(*key, seen[key])] = unit
            seen[key] += 1
    return found


def _parts(unit: Element) -> list[Element]:
    """The elements that hold a source and its target."""
    return unit.findall("{*}segment") or [unit]


def _notes(unit: Element) -> list[Element]:
    return [*unit.iterfind("{*}note"), *unit.iterfind("{*}notes/{*}note"), *unit.iterfind("{*}alt-trans")]


def _message(unit: Element) -> Message:
    parts = _parts(unit)
    targets = [target for part in parts if (target := part.find("{*}target")) is not None]
    sentences = [one for target in targets for one in list(sentence_marks(target).values()) or [target]]
    holders = [unit, *parts, *targets, *unit.iterfind("{*}seg-defs/*")]
    return Message(
        unit.sourceline or 0,
        " ".join(_text(part.find("{*}source")) for part in parts),
        tuple(filter(None, map(_text, sentences))),
        " ".join(one.get(name) for one in holders for name in (*_STATES, "conf") if one.get(name)),
        frozenset(map(_text, _notes(unit))),
    )


def _text(element: Element | None) -> str:
    """Its words and the ids of its codes, however an editor has wrapped it."""
    if element is None:
        return ""
    pieces = [element.text or ""]
    for child in element:
        name, inner = local_name(child.tag), _text(child) if local_name(child.tag) else ""
        pieces += [f"{{{child.get('id', name)}}}" if name in CODES else inner, child.tail or ""]
    return " ".join(filter(None, "".join(pieces).replace("\n", " ").replace("\t", " ").split(" ")))


def _codes(element: Element) -> set[tuple[str, str | None]]:
    inside = element.iterdescendants("{*}*")
    return {(local_name(one.tag), one.get("id")) for one in inside if local_name(one.tag) != "mrk"}


def _take_language(root: Element, theirs: Element) -> None:
    stated = [theirs.get("trgLang"), *(file.get("target-language") for file in theirs.iterfind("{*}file"))]
    if language := next(filter(None, stated), None):
        holders = (
            [(root, "trgLang")]
            if stated[0]
            else [(one, "target-language") for one in root.iterfind("{*}file")]
        )
        for holder, attribute in holders:
            holder.set(attribute, language)


def _empty(unit: Element) -> None:
    for target in (target for part in _parts(unit) for target in part.iterfind("{*}target")):
        for place in list(sentence_marks(target).values()) or [target]:
            place.text, place[:] = None, []


def _append(root: Element, key: Key, unit: Element) -> None:
    files = _files(root)
    if not files:
        raise UserError("The source has no <file>, so the translations in the output have no place in it.")
    file = files.get(str(key[0]), [*files.values()][-1])[-1]
    holder = file.find("{*}body") if file.find("{*}body") is not None else file
    if len(holder):
        unit.tail, holder[-1].tail = holder[-1].tail, holder.text
    holder.append(unit)


def _replace(unit: Element, theirs: Element, is_stale: bool) -> None:
    """Put their unit in its place, with the source's new notes and its places in the program."""
    _take_notes(theirs, unit)
    if groups := unit.findall("{*}context-group"):
        old_groups = theirs.findall("{*}context-group")
        after = old_groups[-1] if old_groups else theirs[-1]
        for group in reversed(groups):
            after.addnext(group)
        for group in old_groups:
            theirs.remove(group)
    if is_stale:
        _mark_for_review(theirs)
    theirs.tail = unit.tail
    unit.getparent().replace(unit, theirs)


def _take_stale(unit: Element, theirs: Element) -> bool:
    """Give `unit` their translation of its earlier source. Returns whether that could stay a target."""
    _take_notes(unit, theirs)
    parts, targets = _parts(unit), [part.find("{*}target") for part in _parts(theirs)]
    sources = [part.find("{*}source") for part in parts]
    if not (text := " ".join(_message(theirs).targets)):
        return True
    fits = len(parts) == len(targets) and unit.find("{*}seg-source") is None and not _message(unit).targets
    pairs = list(zip(sources, targets, strict=False))
    if not fits or any(old is None or new is None or _codes(old) - _codes(new) for new, old in pairs):
        note = etree.Element(unit.tag.removesuffix(local_name(unit.tag)) + "note")
        note.text = f"Translation of an earlier source: {text}"
        _add_note(unit, note)
        return False
    for part, (source, target) in zip(parts, pairs, strict=True):
        taken = copy.deepcopy(target)
        if (empty := part.find("{*}target")) is None:
            source.addnext(taken)
            taken.tail, source.tail = source.tail, part.text
        else:
            taken.tail = empty.tail
            part.replace(empty, taken)
    _mark_for_review(unit)
    return True


def _mark_for_review(unit: Element) -> None:
    unit.attrib.pop("approved", None)
    for part in _parts(unit):
        if part is not unit:
            part.attrib.update({"state": "translated", "subState": "mt:source-changed"})
        elif (target := part.find("{*}target")) is not None:
            target.set("state", "needs-review-translation")
            target.attrib.pop("state-qualifier", None)


def _take_notes(unit: Element, other: Element) -> None:
    has = set(map(_text, _notes(unit)))
    for note in _notes(other):
        if _text(note) not in has:
            _add_note(unit, copy.deepcopy(note))


def _add_note(unit: Element, note: Element) -> None:
    if local_name(unit.tag) == "trans-unit":
        note.tail, unit[-1].tail = unit[-1].tail, unit.text
        unit.append(note)
        return
    if (notes := unit.find("{*}notes")) is None:  # XLIFF 2 wants them before the unit's own content.
        notes = etree.Element(unit.tag.removesuffix("unit") + "notes")
        next(unit.iterchildren(unit.tag.removesuffix("unit") + "*"), unit[0]).addprevious(notes)
    notes.append(note)
