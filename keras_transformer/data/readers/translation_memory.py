"""Corpora from translation tools: TMX, XLIFF and gettext. Each is parsed unit by unit, in constant memory."""

import io
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from lxml import etree

from keras_transformer.data.readers.report import Pair, RawPair, ReadOptions, Report
from keras_transformer.errors import UserError, argument, excerpt, listing
from keras_transformer.files import xliff_dialects as dialects
from keras_transformer.files.gettext import Entry, Plurals, declared_charset, read_entries
from keras_transformer.files.reading import MAX_DEPTH, MAX_LINE, InputFile, decode, read_lines, too_long
from keras_transformer.files.xml_files import (
    XML_LANG,
    Element,
    entity_refused,
    local_name,
    not_well_formed,
    too_deep,
)
from keras_transformer.languages.tags import (
    Languages,
    compatible,
    matching,
    missing_languages,
    normal_tag,
    only_languages,
    short_tags,
)

_SAMPLE_UNITS = 2000
_MAX_TAGS = 100
_EMBEDDED_FILES = ("internal-file", "skeleton")  # these hold the original document, of any size

_GAP = "\0"  # marks where a code stood; XML cannot hold this character
_GAP_AFTER_SPACE = re.compile(r"(?<= )\0[\0 ]*")  # removing this leaves one space
_BREAK = "\x01"  # marks a code that divides two words
_AROUND_CODES = re.compile(r"[\0\x01 ]+")
_INDENTATION = re.compile(r"\n(?:\t|  )\s*")
# XML forbids control characters, yet translation tools export those that Word leaves in text.
_CONTROL = re.compile(
    r"[\0-\x08\x0b\x0c\x0e-\x1f]|&#(?:x0*(?:[0-8BbCcEeFf]|1[\dA-Fa-f])|0*(?:[0-8]|1[124-9]|2\d|3[01]));"
)
_DECLARATION = re.compile(r"\A(\s*)<\?xml\s[^>]*>")


class _Variants(NamedTuple):
    """One text in each of the languages that a unit has."""

    tags: tuple[str, ...]  # "" where the file does not say
    texts: tuple[str, ...]
    line: int
    source: str | None  # the declared source language
    unfit: str | None = None  # why the unit is skipped, if it is


class _Memory(ABC):
    """What TMX and XLIFF share: finding the two languages among each unit's."""

    kind: str

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._encoding = file, options.encoding
        self.languages = options.languages or self._own_languages()

    @abstractmethod
    def _units(self) -> Iterator[_Variants]: ...

    def rows(self, report: Report) -> Iterator[RawPair]:
        seen: set[str] = set()
        paired = False
        for tags, texts, line, _, unfit in self._units():
            sources, targets = self._places(tags)
            for places in (sources, targets):
                found = [tags[index] for index in places]
                if len(set(map(normal_tag, found))) > 1:
                    raise UserError(
                        f"{self._file}, line {line}: this unit has {listing(found)}. "
                        f"Choose with {argument('languages', 'SRC', 'TGT')}."
                    )
            if sources and targets and sources != targets:
                paired = True
                source, target = texts[sources[0]], texts[targets[0]]
                if not unfit and source.strip() and target.strip():
                    yield source, target, line
                    continue
                reason = unfit or "untranslated, or nothing but formatting"
            else:
                if len(seen) < _MAX_TAGS:
                    seen.update(filter(None, tags))
                reason = "a unit lacking one of the languages"
            report.skip(reason, f"line {line}: {excerpt(next(filter(None, texts), ''))} ({listing(tags)})")
        if seen and not paired and self.languages:
            raise missing_languages(self._file, self.languages, sorted(seen))

    def _places(self, tags: tuple[str, ...]) -> tuple[list[int], list[int]]:
        """The indices of the tags that match the source language, and of those that match the target's."""
        return _places(tags, self.languages) if self.languages else ([0], [1])

    def _own_languages(self) -> Languages | None:
        """The languages of the first units. If none of those is translated, read on until one is."""
        combinations: dict[tuple[str, ...], None] = {}
        source = None
        translated = False
        for count, unit in enumerate(self._units(), 1):
            combinations[tuple(filter(None, unit.tags))] = None
            source = source or unit.source
            translated = translated or len(unit.tags) > 1
            if count >= _SAMPLE_UNITS and translated:
                break
        if not combinations:
            raise UserError(f"{self._file} has no translation units. Check that the export included some.")
        if self.kind == "XLIFF" and all(len(set(tags)) < 2 for tags in combinations):
            return None  # XLIFF marks the source and target even if it does not name their languages
        return only_languages(self._file, list(combinations), source)


class Tmx(_Memory):
    """TMX: each <tu> has a <tuv> for each of any number of languages."""

    kind = "TMX"

    def _units(self) -> Iterator[_Variants]:
        source = None
        for unit in _read_units(self._file, self._encoding, ("header", "tu")):
            if unit.tag == "header":
                source = unit.get("srclang")
                continue
            variants = list(unit.iterchildren("tuv"))
            yield _Variants(
                tuple([variant.get(XML_LANG) or variant.get("lang", "") for variant in variants]),
                tuple([_text_of(variant.find("seg"), {}) for variant in variants]),
                unit.sourceline,
                unit.get("srclang") or source,
            )


class Xliff(_Memory):
    """XLIFF 1.2 and 2: each unit has a source and a target, whose languages the file may leave out."""

    kind = "XLIFF"

    def _places(self, tags: tuple[str, ...]) -> tuple[list[int], list[int]]:
        if self.languages and (not all(tags) or tags[0] == tags[1]):
            backwards = matching(tags[:1], self.languages[1]) and not matching(tags[:1], self.languages[0])
            return ([1], [0]) if backwards else ([0], [1])
        return super()._places(tags)

    def _units(self) -> Iterator[_Variants]:
        trados_tags: dict[str, str] = {}  # the native codes that a header defines, by id
        for unit in _read_units(self._file, self._encoding, ("trans-unit", "unit", "tag")):
            if unit.tag == "tag":
                trados_tags[unit.get("id")] = unit.findtext("ph", "")
                continue
            originals = dialects.original_data(unit) if unit.tag == "unit" else trados_tags
            for part in unit.findall("segment") or [unit]:
                yield from self._aligned(unit, part, originals)

    def _aligned(self, unit: Element, part: Element, originals: Mapping[str, str]) -> Iterator[_Variants]:
        source, target = part.find("source"), part.find("target")
        context: dict[str, str] = {}  # the attributes of the unit and of the elements around it
        for element in [unit, *unit.iterancestors()]:
            context = dict(element.items()) | context
        marks = {} if target is None else target.attrib
        tags = (
            context.get("source-language") or context.get("srcLang", ""),
            context.get("target-language") or context.get("trgLang") or marks.get(XML_LANG, ""),
        )
        # XLIFF 1.2 tools align sentences inside a paragraph with numbered marks.
        sources, targets = map(dialects.sentence_marks, (part.find("seg-source"), target))
        records = dialects.trados_records(unit) if sources else {}
        sides = [(sources[key], targets.get(key), records.get(key)) for key in sources] if targets else []
        for first, second, record in sides or [(source, target, None)]:
            texts = _text_of(first, originals), _text_of(second, originals)
            status = dialects.Status.of(part, target, record, is_copy=texts[0] == texts[1])
            unfit = None
            if context.get("translate") == "no":
                unfit = "marked as not to be translated"
            elif status.untranslated:
                unfit = "marked as not yet translated"
            elif status.rejected:
                unfit = "marked as rejected"
            yield _Variants(tags, texts, unit.sourceline, tags[0], unfit)


@lru_cache(maxsize=256)
def _places(tags: tuple[str, ...], languages: Languages) -> tuple[list[int], list[int]]:
    return matching(tags, *languages), matching(tags, *reversed(languages))


def _text_of(element: Element | None, originals: Mapping[str, str]) -> str:
    """The text of a segment without its formatting codes and its tracked deletions."""
    if element is None:
        return ""
    text = element.text or ""
    if len(element):
        text = "".join(_pieces(element, originals))
        if _BREAK in text:
            text = _AROUND_CODES.sub(lambda run: " " if _BREAK in run[0] else run[0], text)
        text = _GAP_AFTER_SPACE.sub("", text).replace(_GAP, "")
    return _INDENTATION.sub(" ", text) if "\n" in text else text


def _pieces(element: Element, originals: Mapping[str, str]) -> Iterator[str]:
    yield element.text or ""
    for child in element:
        if child.tag not in dialects.CODES and not dialects.is_deleted(child):
            yield from _pieces(child, originals)
        elif dialects.divides_words(child, originals):
            yield _BREAK
        else:
            yield _GAP
        yield child.tail or ""


def _read_units(file: InputFile, encoding: str | None, tags: Collection[str]) -> Iterator[Element]:
    """Each element named in `tags`, with namespaces dropped. No entity is fetched or expanded."""
    # `recover` lets undeclared namespace prefixes pass. Every fatal error is still raised below.
    parser = etree.XMLPullParser(
        ("start", "end"),
        recover=True,
        resolve_entities=False,
        huge_tree=True,
        collect_ids=False,
        remove_comments=True,
        remove_pis=True,
    )
    path: list[str] = []  # the names of the open elements
    unit = None  # the open unit
    line, pending = 1, 0  # the line reached, and the bytes fed since the last tag outside a unit
    for data in itertools.chain(_xml_chunks(file, encoding), [b""]):
        if data:
            parser.feed(data)
        else:
            parser.close()
        line, pending = line + data.count(b"\n"), pending + len(data)
        finished = []  # the elements that this chunk closes, apart from those inside a unit
        for event, element in parser.read_events():
            if unit is None:
                pending = 0
            if event == "start":
                path.append(local_name(element.tag))
                if len(path) == 1 and (dtd := element.getroottree().docinfo.internalDTD):
                    _refuse_entities(file, element, dtd.iterentities())
                if len(path) > MAX_DEPTH:
                    raise too_deep(file, element.sourceline)
                if unit is None and path[-1] in tags:
                    unit = element
            else:
                element.tag = path.pop()
                if unit is None or unit is element:
                    finished.append(element)
                    unit = None
        for error in parser.feed_error_log.filter_from_fatals():
            raise not_well_formed(file, error.line, error.message, at_end=not data and error.line >= line)
        if pending > MAX_LINE and not (path and path[-1] in _EMBEDDED_FILES):
            raise too_long(file, line if unit is None else unit.sourceline, "unit or tag")
        for element in finished:
            if element.tag in tags:
                _refuse_entities(file, element, element.iter(etree.Entity))
                yield element
            # Free what has been read. The parser may still be appending to the last child, so keep that.
            if element.getprevious() is not None and element.getparent() is not None:
                element.getparent().remove(element.getprevious())


def _xml_chunks(file: InputFile, encoding: str | None) -> Iterator[bytes]:
    """The file in UTF-8, without its declaration and its control characters.

    An editor leaves blank lines above the declaration, and does not update the encoding in it.
    """
    texts = decode(file.chunks(), file, encoding)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)  # lxml counts only LF as a line end
    held = _DECLARATION.sub(r"\1", next(texts, ""))
    for text in texts:
        # A character reference at the very end may go on in the next piece.
        cut = held.find("&", max(len(held) - 10, 0))
        ready, held = (held, text) if cut < 0 else (held[:cut], held[cut:] + text)
        if data := _CONTROL.sub(" ", newlines.decode(ready)).encode():
            yield data
    yield _CONTROL.sub(" ", newlines.decode(held, final=True)).encode() or b" "


def _refuse_entities(file: InputFile, element: Element, entities: Iterator[Any]) -> None:
    for entity in entities:
        raise entity_refused(file, element.sourceline, entity.name)


class PoCorpus:
    """A catalogue's finished translations as pairs, one for each plural form."""

    kind = "PO"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._encoding = file, options.encoding
        header = next((entry.header for entry in self._entries()), None) or {}
        self._plurals = Plurals.declared(header) or Plurals()
        source, target = header.get("x-source-language") or "en", header.get("language", "").partition("@")[0]
        self.languages = wanted = options.languages
        self._backwards = False
        if target and not wanted:
            self.languages = None if source == target else short_tags(source, target)
        elif target and wanted and not compatible(target, wanted[1]):
            self._backwards = compatible(target, wanted[0])
            if not self._backwards:
                raise missing_languages(file, wanted, (source, target))

    def rows(self, report: Report) -> Iterator[RawPair]:
        for entry in self._entries():
            if entry.obsolete:
                report.skip("obsolete", f"line {entry.line}")
            elif entry.sources and "fuzzy" in entry.flags and any(entry.targets):
                report.skip("fuzzy", Pair(entry.sources[0], entry.targets[0], entry.line))
            else:
                for source, target in self._forms(entry):
                    if source.strip() and target.strip():
                        yield (
                            (target, source, entry.line) if self._backwards else (source, target, entry.line)
                        )
                    else:
                        report.skip("untranslated", Pair(source, target, entry.line))

    def _entries(self) -> Iterator[Entry]:
        lines = read_lines(self._file, self._encoding, declared_charset(self._file.head()))
        return read_entries(lines, self._file)

    def _forms(self, entry: Entry) -> list[tuple[str, str]]:
        if len(entry.targets) == 1:  # a language with one form uses it for both numbers
            return [(source, entry.targets[0]) for source in entry.sources]
        plurals = replace(self._plurals, count=len(entry.targets))
        return [(plurals.pick(entry.sources, form), target) for form, target in enumerate(entry.targets)]
