"""XLIFF 1.2 and 2 as a document: each missing translation is filled in and marked for review."""

import copy
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lxml import etree

from keras_transformer.documents.formats.inline_codes import (
    CodedText,
    EmbeddedMarkup,
    InlineCode,
    Role,
    Text,
    TextOrCode,
)
from keras_transformer.documents.segments import DeclaredLanguages, Document, Marked, Segment, has_letters
from keras_transformer.errors import UserError, listing
from keras_transformer.files import xliff_dialects as dialects
from keras_transformer.files.xml_files import (
    XML_LANG,
    XML_SPACE,
    Element,
    Enter,
    Leave,
    XmlFile,
    local_name,
    xml_text,
)
from keras_transformer.languages.tags import Languages, compatible

_STARTS, _ENDS = ("bpt", "bx", "sc", "sm"), ("ept", "ex", "ec", "em")
_ANGULAR_TAG = re.compile(r"(START|CLOSE)_(\w+?)(?:_\d+)?")  # the ids of <x> for <b> and </b>
_SPACE = re.compile(r"[ \t\n]+")


@dataclass
class _Untranslated:
    """A source that lacks its translation."""

    part: Element  # the <trans-unit> or <segment>
    source: Element  # its <source>, or one sentence of its <seg-source>
    record: Element | None  # Trados's status for that sentence
    coded: CodedText
    embedded: EmbeddedMarkup
    keeps_order: bool  # whether one of its codes has canReorder="no"


class XliffDocument(Document):
    """An XLIFF file. Only its targets, their states and its target language change."""

    _filled: bool

    def __init__(self, data: bytes, name: object, languages: Languages | None) -> None:
        self._data, self._name = data, name
        self._language = languages[1] if languages else None
        self._read()
        self._owners = [entry for entry in self._untranslated for _ in entry.coded.contents]  # by segment
        self.segments = [
            Segment(entry.source.sourceline, content, _key(entry.part))
            for entry in self._untranslated
            for content in entry.coded.contents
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

    def fits(self, index: int, translation: Marked) -> bool:
        """False if a program that shows the target would find new markup in it, or codes out of order."""
        entry, source = self._owners[index], self.segments[index].content
        old, new = ([part for part in one if not isinstance(part, str)] for one in (source, translation))
        if entry.keeps_order and old != new:
            return False
        prose = ("".join(part for part in one if isinstance(part, str)) for one in (source, translation))
        before, after = (Counter(entry.embedded.reserved.findall(text)) for text in prose)
        return after <= before

    def render(self, translations: Sequence[Marked | None]) -> bytes:
        """A source that has several segments gets a target only if all of them are translated."""
        if not self._untranslated or (translations and all(one is None for one in translations)):
            return self._data
        if self._filled:  # Filling changed the tree, so a second call starts from a new one.
            self._read()
        self._filled = True
        remaining = iter(translations)
        for _, group in itertools.groupby(self._untranslated, lambda entry: entry.part):
            given = [(entry, list(itertools.islice(remaining, len(entry.coded.contents)))) for entry in group]
            if whole := [(entry, own) for entry, own in given if None not in own]:
                self._fill(whole)
        return self._file.to_bytes()

    def _read(self) -> None:
        """Parse the file, and find the sources in it that lack a translation."""
        self._file = XmlFile(self._data, self._name)
        self._filled = False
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
        self._protected: set[str] = set()  # the open <sm translate="no"> of the current unit
        self._originals: dict[str, str] = {}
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
        self._originals = {tag.get("id"): tag.findtext("{*}ph", "") for tag in trados_tags}
        for unit in file.iter(self._ns + ("unit" if self._is_2 else "trans-unit")):
            if _inherited(unit, "translate") == "no":
                continue
            self._protected.clear()
            if not self._is_2:
                self._read_part(unit)
                continue
            self._originals = dialects.original_data(unit)
            for part in unit.iterchildren(self._ns + "segment", self._ns + "ignorable"):
                self._read_part(part)

    def _read_part(self, part: Element) -> None:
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
            embedded = EmbeddedMarkup("".join(own.itertext()))
            tokens = list(self._tokens(own, embedded))  # for every source, to keep track of <sm> and <em>
            is_copy = _text(own) == _text(targets.get(number)) if targets else whole_is_copy
            is_empty = _is_empty(targets.get(number)) if targets else whole_is_empty
            status = dialects.Status.of(part, target, records.get(number), is_copy)
            wanted = not status.locked and (is_empty or status.untranslated)
            if not wanted or _is_empty(own) or local_name(part.tag) == "ignorable":
                continue
            if targets and number not in targets:
                self.skipped.append((own.sourceline, "its target has no mark for this sentence"))
                continue
            if any(has_letters(_text(sub)) for sub in own.iter(self._ns + "sub")):
                self.skipped.append((own.sourceline, "text inside a code (<sub>)"))
            keeps_order = any(code.get("canReorder", "yes") != "yes" for code in own.iter("{*}*"))
            entry = _Untranslated(part, own, records.get(number), CodedText(tokens), embedded, keeps_order)
            self._untranslated.append(entry)

    def _tokens(self, element: Element, embedded: EmbeddedMarkup) -> Iterator[TextOrCode]:
        keeps_space = _inherited(element, XML_SPACE) == "preserve"
        yield from self._text_tokens(element.text, embedded, keeps_space)
        for child in element:
            name = local_name(child.tag)
            if not name or dialects.is_deleted(child):
                pass  # a comment, or text that is no longer part of the source
            elif name not in ("g", "pc", "mrk"):
                yield self._code(child, name)
            elif child.get("translate") == "no" or child.get("mtype") == "protected":
                yield InlineCode(Role.VERBATIM, [child])
            else:
                yield InlineCode(Role.OPEN, [Enter(child)], child)
                yield from self._tokens(child, embedded)
                yield InlineCode(Role.CLOSE, [Leave(child)], child)
            yield from self._text_tokens(child.tail, embedded, keeps_space)

    def _text_tokens(
        self, text: str | None, embedded: EmbeddedMarkup, keeps_space: bool
    ) -> Iterator[TextOrCode]:
        if text and self._protected:
            yield InlineCode(Role.VERBATIM, [text])
        elif text:
            for token in embedded.tokens(text):
                if isinstance(token, Text) and not keeps_space and "\n" in token.text:
                    token = Text(_SPACE.sub(_unwrapped, token.text))
                yield token

    def _code(self, code: Element, name: str) -> InlineCode:
        key = code.get("startRef") or code.get("rid") or code.get("id")
        if name == "sm" and code.get("translate") == "no":
            self._protected.add(key)
        elif name == "em":
            self._protected.discard(key)
        if name in _STARTS or name in _ENDS:
            return InlineCode(Role.START if name in _STARTS else Role.END, [code], ("code", key))
        if name == "x" and (tag := _ANGULAR_TAG.fullmatch(code.get("id", ""))):
            return InlineCode(Role.START if tag[1] == "START" else Role.END, [code], ("tag", tag[2]))
        if name == "it":
            return InlineCode(Role.ORDERED, [code])
        if dialects.divides_words(code, self._originals):
            return InlineCode(Role.BREAK, [code])
        is_formatting = code.get("type") == "fmt"
        return InlineCode(Role.ANCHOR if is_formatting else Role.VERBATIM, [code])  # usually a variable

    def _fill(self, given: list[tuple[_Untranslated, list[Marked | None]]]) -> None:
        """Write the translations of one <trans-unit> or <segment>, and mark it for review."""
        part = given[0][0].part
        source, divided = part.find(self._ns + "source"), part.find(self._ns + "seg-source")
        target = part.find(self._ns + "target")
        if target is None:
            target = self._new_target(part, source, source if divided is None else divided)
        if given[0][0].source is not source and not dialects.sentence_marks(target):
            self._divide(target, divided)
        sentences = dialects.sentence_marks(target)
        for entry, translations in given:
            place = target if entry.source is source else sentences[entry.source.get("mid")]
            _write(place, entry.coded.rendered(translations), entry.embedded)
            if entry.record is not None:
                entry.record.attrib.update({"conf": "Draft", "origin": "mt"})
        if self._is_2:  # "translated" is the state before "reviewed"
            part.attrib.update({"state": "translated", "subState": "mt:needs-review"})
        else:
            target.attrib.update({"state": "needs-review-translation", "state-qualifier": "leveraged-mt"})
        if "{MQXliff}status" in part.attrib:
            part.set("{MQXliff}status", "MachineTranslated")
        holder = self._file.root if self._is_2 else next(part.iterancestors(self._ns + "file"))
        attribute = "trgLang" if self._is_2 else "target-language"
        if self._language and not holder.get(attribute):
            holder.set(attribute, self._language)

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


def _write(place: Element, items: Iterable[Any], embedded: EmbeddedMarkup) -> None:
    """Replace what `place` holds with the result of `CodedText.rendered`."""
    place.text, place[:] = None, []
    parent, last = place, None  # text goes after `last`, or else at the start of `parent`
    for is_text, run in itertools.groupby(items, lambda item: isinstance(item, str | Text)):
        if is_text:
            text = xml_text("".join(embedded.escaped(i.text) if isinstance(i, Text) else i for i in run))
            if last is None:
                parent.text = text
            else:
                last.tail = text
            continue
        for item in run:
            if isinstance(item, Enter):
                parent, last = etree.SubElement(parent, item.element.tag, item.element.attrib), None
            elif isinstance(item, Leave):
                parent, last = parent.getparent(), parent
            else:
                last = copy.deepcopy(item)
                last.tail = None
                parent.append(last)


def _unwrapped(space: re.Match[str]) -> str:
    """A line end before indentation is an editor's wrap, and becomes a space. Any other is kept."""
    return " " if "\n" in space[0] and not space[0].endswith("\n") else space[0]


def _inherited(element: Element, attribute: str) -> str | None:
    holders = itertools.chain([element], element.iterancestors())
    return next((holder.get(attribute) for holder in holders if attribute in holder.attrib), None)


def _text(element: Element | None) -> str:
    return "" if element is None else "".join(element.itertext()).strip()


def _is_empty(element: Element | None) -> bool:
    """Whether there is no text and no placeholder."""
    if element is None:
        return True
    return not _text(element) and all(local_name(one.tag) not in dialects.CODES for one in element.iter())
