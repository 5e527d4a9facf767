"""Corpora from translation tools: TMX, XLIFF and gettext. Each is parsed unit by unit, in constant memory."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import NamedTuple

from keras_transformer.data.readers.inline_codes import tagged_texts, text_of
from keras_transformer.data.readers.report import (
    Approved,
    NoPairs,
    Pair,
    PluralPair,
    RawPair,
    ReadOptions,
    Report,
)
from keras_transformer.data.readers.xml_units import read_units
from keras_transformer.errors import UserError, argument, excerpt, listing
from keras_transformer.files import xliff_dialects as dialects
from keras_transformer.files.gettext import Entry, Plurals, compiled_entries, declared_charset, read_entries
from keras_transformer.files.reading import InputFile, read_lines
from keras_transformer.files.xml_files import (
    XML_LANG,
    Element,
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
_COUNTS = (*map(str, range(1, 200)), "0", "1000000")  # enough to show each plural form of any language
_CONTEXT_TYPE = re.compile(r"(?:x-)?(?:gettext-|po-)?(?:context|msgctxt)", re.IGNORECASE)
_MACHINES = ("MT!", "AT!")  # Trados writes these as the author of a machine translation.
_UNREVIEWED = "not yet reviewed"


class Variants(NamedTuple):
    """One text in each of the languages that a unit has."""

    tags: tuple[str, ...]  # "" where the file does not say
    texts: tuple[str, ...]
    line: int
    source: str | None  # the declared source language
    unfit: str | None = None  # why the unit is skipped, if it is
    # Only a memory reads these: the unit or segment, the element of each text, and the native codes by id.
    element: Element = None
    segments: Sequence[Element] = ()
    originals: Mapping[str, str] = {}
    is_draft: bool = False


class UnitReader(ABC):
    """What TMX, XLIFF and TBX share: finding the two languages among each unit's."""

    kind: str

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._encoding = file, options.encoding
        self.languages = options.languages
        self.languages = self.languages or self._own_languages()

    @abstractmethod
    def units(self) -> Iterator[Variants]: ...

    def rows(self, report: Report) -> Iterator[RawPair]:
        return ((unit.texts[one], unit.texts[other], unit.line) for unit, one, other in self._paired(report))

    def approved(self, report: Report) -> Iterator[Approved]:
        for unit, one, other in self._paired(report):
            texts = unit.texts[one], unit.texts[other]
            if not unit.segments:
                yield Approved(*texts)
                continue
            source, target = unit.segments[one], unit.segments[other]
            # In TMX, a variant may say for itself who changed it and when.
            records = [source.getparent().attrib, target.getparent().attrib, unit.element.attrib]
            if unit.is_draft or any(
                (one.get("changeid") or one.get("creationid")) in _MACHINES for one in records
            ):
                report.skip(_UNREVIEWED, Pair(*texts, unit.line))
                continue
            date = max(_seconds(one.get("changedate") or one.get("creationdate")) for one in records)
            if len(source) or len(target):
                texts = tagged_texts(source, target, unit.originals)
            yield Approved(*texts, _context(unit.element), date)

    def _paired(self, report: Report) -> Iterator[tuple[Variants, int, int]]:
        """The units that have a pair, each with the index of its source and of its target."""
        seen: set[str] = set()
        paired = False
        for unit in self.units():
            tags, texts, line, _, unfit = unit[:5]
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
                    yield unit, sources[0], targets[0]
                    continue
                reason = unfit or "untranslated, or nothing but formatting"
            else:
                if len(seen) < _MAX_TAGS:
                    seen.update(filter(None, tags))
                reason = "a unit lacking one of the languages"
            report.skip(reason, f"line {line}: {excerpt(next(filter(None, texts), ''))} ({listing(tags)})")
        if seen and not paired and self.languages:
            raise NoPairs(*missing_languages(self._file, self.languages, sorted(seen)).args)

    def _places(self, tags: tuple[str, ...]) -> tuple[list[int], list[int]]:
        """The indices of the tags that match the source language, and of those that match the target's."""
        return _places(tags, self.languages) if self.languages else ([0], [1])

    def _own_languages(self) -> Languages | None:
        """The languages of the first units. If none of those is translated, read on until one is."""
        combinations: dict[tuple[str, ...], None] = {}
        source = None
        translated = False
        for count, unit in enumerate(self.units(), 1):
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


class Tmx(UnitReader):
    """TMX: each <tu> has a <tuv> for each of any number of languages."""

    kind = "TMX"

    def units(self) -> Iterator[Variants]:
        source = None
        for unit in read_units(self._file, self._encoding, ("header", "tu")):
            if unit.tag == "header":
                source = unit.get("srclang")
                continue
            variants = list(unit.iterchildren("tuv"))
            segments = [variant.find("seg") for variant in variants]
            yield Variants(
                tuple([variant.get(XML_LANG) or variant.get("lang", "") for variant in variants]),
                tuple([text_of(segment, {}) for segment in segments]),
                unit.sourceline,
                unit.get("srclang") or source,
                element=unit,
                segments=segments,
            )


class Xliff(UnitReader):
    """XLIFF 1.2 and 2: each unit has a source and a target, whose languages the file may leave out."""

    kind = "XLIFF"

    def _places(self, tags: tuple[str, ...]) -> tuple[list[int], list[int]]:
        if self.languages and (not all(tags) or tags[0] == tags[1]):
            backwards = matching(tags[:1], self.languages[1]) and not matching(tags[:1], self.languages[0])
            return ([1], [0]) if backwards else ([0], [1])
        return super()._places(tags)

    def units(self) -> Iterator[Variants]:
        trados_tags: dict[str, str] = {}  # the native codes that a header defines, by id
        for unit in read_units(self._file, self._encoding, ("trans-unit", "unit", "tag")):
            if unit.tag == "tag":
                trados_tags[unit.get("id")] = unit.findtext("ph", "")
                continue
            originals = dialects.original_data(unit) if unit.tag == "unit" else trados_tags
            for part in unit.findall("segment") or [unit]:
                yield from self._aligned(unit, part, originals)

    def _aligned(self, unit: Element, part: Element, originals: Mapping[str, str]) -> Iterator[Variants]:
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
            texts = text_of(first, originals), text_of(second, originals)
            status = dialects.Status.of(part, target, record, is_copy=texts[0] == texts[1])
            unfit = None
            if context.get("translate") == "no":
                unfit = "marked as not to be translated"
            elif status.untranslated:
                unfit = "marked as not yet translated"
            elif status.rejected:
                unfit = "marked as rejected"
            is_draft = not status.locked and _awaits_review(part, target, record)
            yield Variants(
                tags, texts, unit.sourceline, tags[0], unfit, unit, (first, second), originals, is_draft
            )


def _awaits_review(part: Element, target: Element | None, record: Element | None) -> bool:
    """Whether a target is marked as a draft or a guess: by XLIFF itself, by Trados or by memoQ."""
    unit, marks = dialects.attributes(part), dialects.attributes(target)
    state = marks.get("state") or unit.get("state") or ""
    if state.startswith(("needs-", "x-needs-")) or "review" in unit.get("subState", "").replace(
        "reviewed", ""
    ):
        return True
    if record is not None:
        return dialects.attributes(record).get("conf", "Draft") == "Draft"
    guessed = marks.get("state-qualifier", "").endswith(("-mt", "-suggestion", "fuzzy-match"))
    drafted = unit.get("status") in ("PreTranslated", "PartiallyEdited", "MachineTranslated", "Assembled")
    return drafted or (guessed and state != "translated")


def _context(unit: Element) -> str:
    """What a tool has kept of gettext's msgctxt, or the like."""
    for element in unit.iter("prop", "context"):
        if _CONTEXT_TYPE.fullmatch(element.get("type") or element.get("context-type", "")):
            return element.text or ""
    return ""


def _seconds(date: str | None) -> int:
    """A time in ISO 8601 as seconds since 1970, or 0 for anything else, such as a template's YEAR-MO-DA."""
    with suppress(ValueError, OverflowError):
        if date:
            found = datetime.fromisoformat(date.strip())
            return max(int(found.replace(tzinfo=found.tzinfo or UTC).timestamp()), 0)
    return 0


@lru_cache(maxsize=256)
def _places(tags: tuple[str, ...], languages: Languages) -> tuple[list[int], list[int]]:
    return matching(tags, *languages), matching(tags, *reversed(languages))


class PoCorpus:
    """A catalogue's finished translations as pairs, one for each plural form."""

    kind = "PO"
    holds = "messages"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._encoding = file, options.encoding
        header = next((entry.header for entry in self._entries()), None) or {}
        self._plurals = Plurals.declared(header) or Plurals()
        source = header.get("x-source-language") or "en"
        target = re.split("[.@]", header.get("language", ""))[0]  # without the rest of zh_TW.Big5 or sr@latin
        source = "en" if source.partition(".")[0].upper() in ("C", "POSIX") else source
        self._date = _seconds(header.get("po-revision-date"))
        self.languages = wanted = options.languages
        self._backwards = False
        if target and not wanted:
            self.languages = None if source == target else short_tags(source, target)
        elif target and wanted and not compatible(target, wanted[1]):
            self._backwards = compatible(target, wanted[0])
            if not self._backwards:
                raise missing_languages(file, wanted, (source, target))

    def rows(self, report: Report) -> Iterator[RawPair]:
        for source, target, entry, form in self._finished(report):
            pair = source, target, entry.line
            if len(entry.sources) == 1 or self._backwards or len(entry.targets) != self._plurals.count:
                yield pair
            else:
                yield PluralPair.of(pair, entry.sources, self._numbers[form])

    @cached_property
    def _numbers(self) -> list[tuple[str, ...]]:
        """The numbers for each of an entry's `_forms`."""
        return (Plurals() if self._plurals.count == 1 else self._plurals).numbers(_COUNTS)

    def approved(self, report: Report) -> Iterator[Approved]:
        for source, target, entry, _ in self._finished(report):
            # Of several plurals, none is the translation of msgid_plural for every number.
            if len(entry.targets) <= 2 or entry.sources[0] in (source, target):
                yield Approved(source, target, entry.context or "", self._date)

    def _finished(self, report: Report) -> Iterator[tuple[str, str, Entry, int]]:
        for entry in self._entries():
            if entry.obsolete:
                report.skip("obsolete", f"line {entry.line}")
            elif entry.sources and "fuzzy" in entry.flags and any(entry.targets):
                report.skip("fuzzy", Pair(entry.sources[0], entry.targets[0], entry.line))
            else:
                for form, (source, target) in enumerate(self._forms(entry)):
                    if source.strip() and target.strip():
                        yield (
                            (target, source, entry, form)
                            if self._backwards
                            else (source, target, entry, form)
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


class MoCorpus(PoCorpus):
    """A compiled catalogue. Its entries may be anywhere in the file, so that is read whole."""

    kind = "MO"

    def _entries(self) -> Iterator[Entry]:
        return compiled_entries(b"".join(self._file.chunks()), self._file, self._encoding)
