"""Word documents: the parts of the zip that hold prose are rewritten, and the others are kept as they are.

python-docx is not used, because it reads no footnotes, text boxes or tracked insertions, and rewrites every
part that it knows.
"""

import copy
import io
import itertools
import posixpath
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from babel.core import get_global

from keras_transformer.documents.formats.docx_layout import DropCaps, turn
from keras_transformer.documents.formats.docx_paragraphs import Field, Paragraph, control_holds_prose
from keras_transformer.documents.segments import DeclaredLanguages, Document, Marked, Segment, has_letters
from keras_transformer.errors import UserError
from keras_transformer.files.reading import MAX_EXPANSION
from keras_transformer.files.xml_files import Element, XmlFile, local_name, xml_text
from keras_transformer.languages.tags import Languages, is_right_to_left, normal_tag, primary

MAX_UNPACKED = 500_000_000  # bytes
MAX_PARTS = 10_000
_ALWAYS_ALLOWED = 32 << 20  # bytes that a file may expand to, whatever the ratio

_PROSE_PARTS = ("footnotes", "endnotes", "header", "footer", "comments")
_STORIES = ("txbxContent", "footnote", "endnote", "comment")  # no field reaches into or out of these
_SCRIPT_ATTRIBUTES = {  # Word keeps a proofing language for each of three kinds of script
    **dict.fromkeys(["Hans", "Hant", "Jpan", "Kore"], "eastAsia"),
    **dict.fromkeys(["Thai", "Deva", "Beng", "Taml"], "bidi"),
}


class DocxDocument(Document):
    """A .docx file. A segment's line is its paragraph's number, counted through the body, then the notes."""

    def __init__(self, data: bytes, name: object, languages: Languages | None) -> None:
        self._data, self._name = data, name
        self._language = _language_attributes(languages[1]) if languages else {}
        was, now = map(is_right_to_left, languages) if languages else (False, False)
        self._right_to_left = now if now or was else None
        self._turns = was != now
        self._entries, self._members = _unpack(data, name)
        self._parts = self._find_parts()
        self.segments: list[Segment] = []
        self.skipped: list[tuple[int, str]] = []
        self._counts: list[int] = []  # how many segments each part has
        numbers = itertools.count(1)
        for part in self._parts:
            root, before = self._parse(part).root, len(self.segments)
            if part == self._parts[0] and local_name(root.tag) != "document":
                raise UserError(f"{name} is an Office file, but no Word document. Save its text as .docx.")
            DropCaps(root)
            for number, contents, skipped, _ in _read_part(root, numbers):
                self.segments += [Segment(number, content) for content in contents]
                self.skipped += [(number, reason) for reason in dict.fromkeys(skipped)]
            self._counts.append(len(self.segments) - before)

    @classmethod
    def stated(cls, content: bytes, name: object) -> DeclaredLanguages:
        return DeclaredLanguages(cls(content, name, None).proofing_language())

    def proofing_language(self) -> str | None:
        """The language of most of the body. A run has its own, or its paragraph style's, or the default."""
        root = self._parse(self._parts[0]).root
        w = root.tag.removesuffix("document")
        by_style: dict[str | None, Element] = {}  # None is for a paragraph without a style
        defaults = []
        for part in self._related(self._parts[0], ["styles"]):
            styles = self._parse(part).root
            defaults += styles.findall(f"{w}docDefaults/{w}rPrDefault/{w}rPr/{w}lang")
            for mark in styles.iterfind(f"{w}style[@{w}type='paragraph']/{w}rPr/{w}lang"):
                style = mark.getparent().getparent()
                is_default = style.get(w + "default") in ("1", "true")
                by_style[None if is_default else style.get(w + "styleId")] = mark
        letters = Counter[str]()
        for run in root.iter(w + "r"):
            text = [one for t in run.iterchildren(w + "t") for one in t.text or "" if one.isalpha()]
            paragraph = next(run.iterancestors(w + "p"), run)
            style = paragraph.find(f"{w}pPr/{w}pStyle")
            own = by_style.get(None if style is None else style.get(w + "val"))
            marks = [run.find(f"{w}rPr/{w}lang"), own, by_style.get(None), *defaults]
            for attribute, count in Counter(map(_script_attribute, text)).items():
                tags = (mark.get(w + attribute) for mark in marks if mark is not None)
                letters[next(filter(None, tags), "")] += count
        [(commonest, _)] = letters.most_common(1) or [("", 0)]
        return None if primary(commonest) in ("", "x", "zxx", "und") else commonest

    def render(self, translations: Sequence[Marked | None]) -> bytes:
        changes = map(self.changes(translations).get, itertools.count())  # None for an unchanged segment
        rewritten = {}
        for part, count in zip(self._parts, self._counts, strict=True):
            own = list(itertools.islice(changes, count))
            if any(change is not None for change in own):
                rewritten[part] = self._rewrite(part, iter(own))
        if not rewritten:
            return self._data
        output, members = io.BytesIO(), self._members | rewritten
        with zipfile.ZipFile(output, "w") as archive:
            for entry in self._entries:
                archive.writestr(copy.copy(entry), members[entry.filename])
        return output.getvalue()

    def _rewrite(self, part: str, changes: Iterator[Marked | None]) -> bytes:
        file = self._parse(part)  # a fresh tree, since it is changed
        drop_caps = DropCaps(file.root)
        for _, contents, _, holder in _read_part(file.root, itertools.count(1)):
            own = list(itertools.islice(changes, len(contents)))
            if all(change is None for change in own):
                continue
            if isinstance(holder, Paragraph):
                holder.rebuild(holder.coded.rendered(own), self._language, self._right_to_left)
            else:
                holder.set("descr", xml_text("".join(map(str, own[0] or ()))))
        drop_caps.restore()
        w = file.root.tag.removesuffix(local_name(file.root.tag))
        for holder in list(file.root.iter(w + "tbl", w + "sectPr")) if self._turns else ():
            if holder.getparent().tag != w + "sectPrChange":
                turn(holder, bool(self._right_to_left))
        _renumber_format_changes(file.root)
        return file.to_bytes()

    def _parse(self, part: str) -> XmlFile:
        return XmlFile(self._members[part], f"{self._name} ({part})")

    def _find_parts(self) -> list[str]:
        """The main part, and then the others that hold prose. Their names differ between programs."""
        main = self._related("", ["officeDocument"])
        if not main:
            raise UserError(f"{self._name} is a zip, but no Word document. Save it as .docx in Word.")
        return list(dict.fromkeys([main[0], *self._related(main[0], _PROSE_PARTS)]))

    def _related(self, part: str, kinds: Sequence[str]) -> list[str]:
        folder, base = posixpath.split(part)
        names = {name.lower(): name for name in self._members}  # the standard ignores case
        listing = names.get(posixpath.join(folder, "_rels", base + ".rels").lower())
        found = defaultdict(list)
        for relation in self._parse(listing).root.iterchildren("{*}Relationship") if listing else ():
            kind = relation.get("Type", "").rpartition("/")[2]
            if kind in kinds and relation.get("TargetMode") != "External":
                path = posixpath.normpath(posixpath.join("/", folder, relation.get("Target", ""))).lstrip("/")
                name = names.get(path.lower()) or names.get(unquote(path).lower())
                if not name:
                    raise _damaged(self._name, f"it lacks {path:.80}")
                found[kind].append(name)
        return [name for kind in kinds for name in sorted(found[kind])]


def _read_part(
    root: Element, numbers: Iterator[int]
) -> Iterator[tuple[int, list[Marked], list[str], Paragraph | Element]]:
    """For each paragraph or picture's alt text: its number, segments, reasons to skip text, and holder."""
    w = root.tag.removesuffix(local_name(root.tag))
    stories = [w + name for name in _STORIES]
    fields: dict[Element, list[Field]] = defaultdict(list)
    left_out: set[Element] = set()
    number = 0
    wanted = (w + "p", w + "sdt", w + "del", w + "moveFrom", w + "altChunk", "{*}docPr", "{*}graphicData")
    for element in list(root.iter(*wanted)):
        name, skipped = local_name(element.tag), list[str]()
        if name == "p":
            number = next(numbers)
        place = number
        if element in left_out:
            continue
        if name == "p" and len(element):
            paragraph = Paragraph(element, fields[next(element.iterancestors(*stories), root)])
            yield number, paragraph.coded.contents, paragraph.skipped, paragraph
        elif name == "docPr" and has_letters(element.get("descr", "")):
            yield number, [(element.get("descr"),)], [], element
        elif name in ("del", "moveFrom") or (name == "sdt" and not control_holds_prose(element, skipped)):
            left_out.update(element.iter(*wanted))
            if element.find(f"{w}sdtContent/{w}p") is not None:
                place += 1  # its first paragraph is yet to be counted
        elif name == "altChunk":
            skipped.append("an embedded file, which Word merges in when it saves the document")
        elif name == "graphicData" and element.get("uri", "").endswith(("/chart", "/chartex", "/diagram")):
            skipped.append("the text of a chart or a SmartArt graphic")
        if skipped:
            yield max(place, 1), [], skipped, element


def _renumber_format_changes(root: Element) -> None:
    """Give each tracked change of formatting its own id. Splitting a run copies the change with its id."""
    w = root.tag.removesuffix(local_name(root.tag))
    if changes := list(root.iter(w + "rPrChange")):
        taken, seen = {element.get(w + "id") for element in root.iter("{*}*")}, set()
        free = (str(number) for number in itertools.count(1_000_000) if str(number) not in taken)
        for change in changes:
            if change.get(w + "id") in seen:
                change.set(w + "id", next(free))
            seen.add(change.get(w + "id"))


def _script_attribute(letter: str) -> str:
    """The attribute of <w:lang> that holds this letter's language."""
    if unicodedata.east_asian_width(letter) == "W":
        return "eastAsia"
    is_complex = unicodedata.bidirectional(letter) in ("R", "AL") or "\u0900" <= letter <= "\u0eff"  # to Lao
    return "bidi" if is_complex else "val"


def _language_attributes(tag: str) -> dict[str, str]:
    """The attributes of <w:lang>. Word needs a region to pick a dictionary, so take the likeliest."""
    language, *rest = normal_tag(tag).split("-")
    likely = get_global("likely_subtags")
    known = likely.get("_".join([language, *map(str.title, rest)])) or likely.get(language)
    if not known:
        return {}
    _, script, region = known.split("_")
    region = next((part.upper() for part in rest if len(part) == 2), region)
    attribute = "bidi" if is_right_to_left(tag) else _SCRIPT_ATTRIBUTES.get(script, "val")
    return {attribute: f"{language}-{region}"}


def _unpack(data: bytes, name: object) -> tuple[list[zipfile.ZipInfo], dict[str, bytes]]:
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{name} is an old .doc file, or has a password. Save it as .docx, with no password.")
    if not data.startswith(b"PK"):
        raise UserError(f"{name} is not a Word document, whatever its name. Save it as .docx in Word.")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            _check_entries(entries, len(data), name)
            members = {}
            for entry in entries:
                with archive.open(entry) as member:  # a limited read, in case the entry's size is false
                    members[entry.filename] = member.read(entry.file_size + 1)
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError) as error:
        raise _damaged(name, str(error)) from None
    return entries, members


def _check_entries(entries: list[zipfile.ZipInfo], packed: int, name: object) -> None:
    unpacked = sum(entry.file_size for entry in entries)
    if unpacked > max(_ALWAYS_ALLOWED, MAX_EXPANSION * packed):
        raise UserError(
            f"{name} expands to more than {MAX_EXPANSION} times its size, which a real document does not. "
            "If you trust it, save its text as a plain text file."
        )
    if unpacked > MAX_UNPACKED or len(entries) > MAX_PARTS:
        raise UserError(
            f"{name} is over the limit of {MAX_UNPACKED:,} bytes or {MAX_PARTS:,} parts when unpacked. "
            "Split it, or compress its pictures."
        )
    if any(entry.flag_bits & 1 for entry in entries):
        raise UserError(f"{name} is a zip with a password. Save the document with no password.")
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise _damaged(name, "it is packed in a way that Word does not read")
    if len({entry.filename for entry in entries}) < len(entries):
        raise _damaged(name, "two of its parts have the same name")


def _damaged(name: object, problem: str) -> UserError:
    return UserError(f"{name} is damaged or cut short ({problem:.100}). Copy it again, or repair it in Word.")
