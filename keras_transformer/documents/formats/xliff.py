"""XLIFF 1.2 and 2 as a document: each missing translation is filled in and marked for review."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lxml import etree

from keras_transformer.documents.formats import approvals
from keras_transformer.documents.formats.access_keys import markers_of
from keras_transformer.documents.formats.message_values import Values
from keras_transformer.documents.formats.xliff_sources import (
    UnitReader,
    XliffSource,
    inherited,
    renumber_copies,
)
from keras_transformer.documents.segments import (
    DeclaredLanguages,
    Document,
    Lookup,
    Marked,
    Segment,
    has_letters,
)
from keras_transformer.errors import UserError, listing
from keras_transformer.files import xliff_dialects as dialects
from keras_transformer.files.xml_files import (
    XML_LANG,
    XML_SPACE,
    Element,
    XmlFile,
    local_name,
    xml_text,
)
from keras_transformer.languages.tags import Languages, compatible


@dataclass
class _Untranslated:
    """A source that lacks its translation."""

    part: Element  # the <trans-unit> or <segment>
    source: Element  # its <source>, or one sentence of its <seg-source>
    record: Element | None  # Trados's status for that sentence
    parsed: XliffSource | None  # None if it is the same in every language
    indices: range  # of its segments
    keeps_order: bool  # whether one of its codes has canReorder="no"


class XliffDocument(Document):
    """An XLIFF file. Only its targets, their states and its target language change."""

    _filled: bool

    def __init__(self, data: bytes, name: object, languages: Languages | None) -> None:
        self._data, self._name = data, name
        self._languages, self._language = languages, languages[1] if languages else None
        self._approved: dict[int, str] = {}  # by the place in `_untranslated`
        self._read()
        self._owners = [entry for entry in self._untranslated for _ in entry.indices]  # by segment
        self.segments = [
            Segment(entry.source.sourceline, text.content, _key(entry.part), samples)
            for entry in self._untranslated
            if entry.parsed
            for text, samples in zip(entry.parsed.texts, entry.parsed.samples, strict=True)
        ]

    @classmethod
    def stated(cls, content: bytes, name: object) -> DeclaredLanguages:
        root = XmlFile(content, name).root
        files = list(root.iterchildren("{*}file"))
        sources = [root.get("srcLang"), *(file.get("source-language") for file in files)]
        targets = [root.get("trgLang"), *(file.get("target-language") for file in files)]
        if not any(targets):
            targets = [target.get(XML_LANG) for target in root.iterfind(".//{*}trans-unit/{*}target")]
        source, target = _single_language(sources, "source", name), _single_language(targets, "target", name)
        return DeclaredLanguages(source, target)

    def approve(self, lookup: Lookup) -> dict[int, str]:
        for place, entry in enumerate(self._untranslated):
            source = entry.source.text or ""
            target = None if len(entry.source) else lookup(source, None)
            if target is not None and approvals.is_valid(source, target, self._languages):
                self._approved[place] = target
        return {
            index: text
            for place, text in self._approved.items()
            for index in self._untranslated[place].indices
        }

    def fits(self, index: int, translation: Marked) -> bool:
        """False if a program that shows the target would find new markup in it, or codes out of order."""
        entry, source = self._owners[index], self.segments[index].content
        old, new = ([part for part in one if not isinstance(part, str)] for one in (source, translation))
        if entry.keeps_order and old != new:
            return False
        return entry.parsed is not None and entry.parsed.fits(index - entry.indices.start, translation)

    def render(self, translations: Sequence[Marked | None]) -> bytes:
        """A source that has several segments gets a target only if all of them are translated."""
        needs_no_model = self._approved or self.copied or not translations
        if not self._untranslated or (not needs_no_model and all(one is None for one in translations)):
            return self._data
        if self._filled:  # Filling changed the tree, so a second call starts from a new one.
            self._read()
        self._filled = True
        for _, group in itertools.groupby(enumerate(self._untranslated), lambda pair: pair[1].part):
            given: list[tuple[_Untranslated, str | list[Marked]]] = []
            for place, entry in group:
                own = [one for index in entry.indices if (one := translations[index]) is not None]
                if place in self._approved or len(own) == len(entry.indices):
                    given.append((entry, self._approved.get(place, own)))
            if given:
                self._fill(given)
        return self._file.to_bytes()

    def _read(self) -> None:
        """Parse the file, and find the sources in it that lack a translation."""
        self._file = XmlFile(self._data, self._name)
        self._filled, self.copied = False, 0
        self._untranslated: list[_Untranslated] = []
        self.skipped: list[tuple[int, str]] = []
        root, name = self._file.root, self._name
        if local_name(root.tag) != "xliff":
            raise UserError(f"{name} is XML, but not XLIFF: it begins with <{local_name(root.tag):.40}>.")
        version = root.get("version") or ("2.0" if "srcLang" in root.attrib else "1.2")
        if not version.startswith(("1.", "2.")):
            raise UserError(f"{name} is XLIFF {version:.20}, which is not read. Export it as 1.2 or 2.0.")
        self._is_2 = version.startswith("2.")
        self._ns = root.tag.removesuffix("xliff")
        sources = [_text(source) for source in root.iter(self._ns + "source")]
        self._markers, self._values = markers_of(sources), Values(sources, self._languages)
        self._check_language(root, "trgLang")
        for file in root.iterchildren(self._ns + "file"):
            self._read_file(file)
        if self._is_2 and self._untranslated and not (root.get("trgLang") or self._language):
            raise UserError(
                f"{name} has no trgLang, which its targets need, and the model's languages are not known. "
                'Add one, such as trgLang="de", to <xliff>, or give --languages.'
            )

    def _check_language(self, element: Element, attribute: str) -> None:
        stated = element.get(attribute)
        if stated and self._language and not compatible(stated, self._language):
            raise UserError(
                f"{self._name}, line {element.sourceline}: the target language is {stated:.40}, but the "
                f"model translates into {self._language}. Use another model, or correct the file."
            )

    def _read_file(self, file: Element) -> None:
        self._check_language(file, "target-language")
        trados_tags = file.iterfind("{*}header/{*}tag-defs/{*}tag")
        originals = {tag.get("id"): tag.findtext("{*}ph", "") for tag in trados_tags}
        for unit in file.iter(self._ns + ("unit" if self._is_2 else "trans-unit")):
            if inherited(unit, "translate") == "no":
                continue
            reader = UnitReader(dialects.original_data(unit) if self._is_2 else originals)
            for part in (
                unit.iterchildren(self._ns + "segment", self._ns + "ignorable") if self._is_2 else [unit]
            ):
                self._read_part(part, reader)

    def _read_part(self, part: Element, reader: UnitReader) -> None:
        source, target = part.find(self._ns + "source"), part.find(self._ns + "target")
        if source is None:
            raise UserError(f"{self._name}, line {part.sourceline}: this unit has no <source>. Add one.")
        if target is not None:
            self._check_language(target, XML_LANG)
        sentences = dialects.sentence_marks(part.find(self._ns + "seg-source"))
        # If the target is not divided into sentences, its state as a whole counts for each source sentence.
        targets = dialects.sentence_marks(target) if sentences else {}
        records = dialects.trados_records(part)
        whole_is_copy = _text(source) == _text(target)
        whole_is_empty = _is_empty(target)
        for number, own in (sentences or {None: source}).items():
            tokens, embedded = reader.read(own)  # for every source, to keep track of <sm> and <em>
            is_copy = _text(own) == _text(targets.get(number)) if targets else whole_is_copy
            is_empty = _is_empty(targets.get(number)) if targets else whole_is_empty
            status = dialects.Status.of(part, target, records.get(number), is_copy)
            # People type into a target without changing its state, so only a copy of the source is replaced.
            wanted = not status.locked and (is_empty or (status.untranslated and is_copy))
            if not wanted or _is_empty(own) or local_name(part.tag) == "ignorable":
                continue
            if targets and number not in targets:
                self.skipped.append((own.sourceline, "its target has no mark for this sentence"))
                continue
            if any(has_letters(_text(sub)) for sub in own.iter(self._ns + "sub")):
                self.skipped.append((own.sourceline, "text inside a code (<sub>)"))
            keeps_order = any(code.get("canReorder", "yes") != "yes" for code in own.iter("{*}*"))
            is_fixed = not len(own) and self._values.is_fixed(own.text)
            try:
                parsed = None if is_fixed else XliffSource(tokens, embedded, self._languages, self._markers)
            except ValueError as problem:
                self.skipped.append((own.sourceline, f"it is not a valid ICU message: {problem}"))
                continue
            self.copied += is_fixed
            first = self._untranslated[-1].indices.stop if self._untranslated else 0
            indices = range(first, first + (len(parsed.texts) if parsed else 0))
            self._untranslated.append(
                _Untranslated(part, own, records.get(number), parsed, indices, keeps_order)
            )

    def _fill(self, given: list[tuple[_Untranslated, str | list[Marked]]]) -> None:
        """Write the translations or approved texts of one <trans-unit> or <segment>, and mark it."""
        part = given[0][0].part
        source, divided = part.find(self._ns + "source"), part.find(self._ns + "seg-source")
        target = part.find(self._ns + "target")
        if target is None:
            target = self._new_target(part, source, source if divided is None else divided)
        if given[0][0].source is not source and not dialects.sentence_marks(target):
            self._divide(target, divided)
        sentences = dialects.sentence_marks(target)
        matches = []
        for entry, own in given:
            place = target if entry.source is source else sentences[entry.source.get("mid")]
            if entry.parsed and not isinstance(own, str):
                entry.parsed.write(place, own)
            else:
                place.text, place[:] = xml_text(own) if isinstance(own, str) else entry.source.text, []
            matches.append(1.0 if isinstance(own, str) else approvals.similarity(self.matches, entry.indices))
            if entry.record is not None:
                _mark_for_trados(entry.record, matches[-1])
        if self._is_2:
            renumber_copies(target, part.getparent())
        self._mark(part, target, is_exact=min(matches) >= 1)
        holder = self._file.root if self._is_2 else next(part.iterancestors(self._ns + "file"))
        attribute = "trgLang" if self._is_2 else "target-language"
        if self._language and not holder.get(attribute):
            holder.set(attribute, self._language)

    def _mark(self, part: Element, target: Element, is_exact: bool) -> None:
        """Say that a target is an exact match of the memory, or else the model's and in need of review."""
        if self._is_2:  # "translated" is the state before "reviewed"
            part.attrib.update(
                {"state": "translated", "subState": "tm:exact-match" if is_exact else "mt:needs-review"}
            )
        elif is_exact:
            target.attrib.update({"state": "translated", "state-qualifier": "exact-match"})
        else:
            target.attrib.update({"state": "needs-review-translation", "state-qualifier": "leveraged-mt"})
        if "{MQXliff}status" in part.attrib:
            part.set("{MQXliff}status", "PreTranslated" if is_exact else "MachineTranslated")

    def _new_target(self, part: Element, source: Element, previous: Element) -> Element:
        """An empty target after `previous`, indented as the source is."""
        target = etree.SubElement(part, self._ns + "target")
        if XML_SPACE in source.attrib:
            target.set(XML_SPACE, source.get(XML_SPACE))
        indentation = part.text if source.getprevious() is None else source.getprevious().tail
        target.tail, previous.tail = previous.tail, indentation if (indentation or "").isspace() else None
        part.insert(part.index(previous) + 1, target)
        return target

    def _divide(self, target: Element, divided: Element) -> None:
        """Give `target` the structure of a <seg-source>. Its sentences are empty, apart from locked ones."""
        part = target.getparent()
        records = dialects.trados_records(part)
        target.text = divided.text
        target[:] = [copy.deepcopy(child) for child in divided]
        for number, mark in dialects.sentence_marks(target).items():
            if not dialects.Status.of(part, target, records.get(number), is_copy=True).locked:
                mark.text, mark[:] = None, []


def _key(part: Element) -> tuple[str, str]:
    """The names of the file and the unit that hold a <trans-unit> or <segment>."""
    file, unit = next(part.iterancestors("{*}file")), next(part.iterancestors("{*}unit"), part)
    return file.get("id") or file.get("original") or "", unit.get("id", "")


def _single_language(stated: Iterable[str | None], side: str, name: object) -> str | None:
    languages = list(dict.fromkeys(one.strip() for one in stated if one and one.strip() not in ("", "und")))
    if not all(compatible(one, languages[0]) for one in languages):
        raise UserError(
            f"{name} has several {side} languages: {listing(languages)}. Split it into one file for each."
        )
    return languages[0] if languages else None


def _mark_for_trados(record: Element, match: float) -> None:
    record.attrib.update(
        {"conf": "Translated", "origin": "tm"} if match >= 1 else {"conf": "Draft", "origin": "mt"}
    )
    if match:
        record.set("percent", str(approvals.percent(match)))


def _text(element: Element | None) -> str:
    return "" if element is None else "".join(element.itertext()).strip()


def _is_empty(element: Element | None) -> bool:
    """Whether there is no text and no placeholder."""
    if element is None:
        return True
    return not _text(element) and all(local_name(one.tag) not in dialects.CODES for one in element.iter())
