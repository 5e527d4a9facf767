"""One paragraph of a Word document: its runs as text and codes, and rebuilding it from a translation."""

import copy
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lxml import etree

from keras_transformer.documents.formats.docx_layout import by_direction, property_of, turn
from keras_transformer.documents.formats.inline_codes import CodedText, InlineCode, Role, Text, TextOrCode
from keras_transformer.documents.segments import has_letters
from keras_transformer.files.xml_files import XML_SPACE, Element, Enter, Leave, local_name, xml_text

_CONTAINERS = {"hyperlink", "ins", "moveTo", "smartTag", "customXml", "dir", "bdo", "sdt", "fldSimple"}
_PROPERTIES = {"pPr", "smartTagPr", "customXmlPr", "fldData"}
_RANGE = re.compile(r"(bookmark|commentRange|perm|move\w+Range|customXml\w+Range)(Start|End)")
_ROLES = {
    **dict.fromkeys(["tab", "ptab", "br", "cr", "oMathPara"], Role.BARRIER),
    **dict.fromkeys(["oMath", "sym", "object", "pgNum", "ruby", "fldSimple", "sdt"], Role.VERBATIM),
    **dict.fromkeys(["del", "moveFrom"], Role.ORDERED),  # each may hold a part of a deleted field
}
_CHARACTERS = {"noBreakHyphen": "\u2011", "softHyphen": "\xad"}
_CHARACTER_NAMES = {character: name for name, character in _CHARACTERS.items()}
_PROSE_FIELDS = ("HYPERLINK", "TOC", "INDEX", "FORMTEXT")  # any other field's result is a value
_VALUE_CONTROLS = {"date", "checkbox", "picture", "equation", "citation", "bibliography"}
_FIXED_CONTROLS = {"dataBinding", "dropDownList", "comboBox"}  # Word takes their text from elsewhere
_CODE_STYLE = re.compile(
    r"(Source|Inline|HTML)?Code(Block|Char)?|VerbatimChar|SourceText|HTMLPreformatted|PreformattedText"
)
_INVISIBLE = {"lang", "noProof", "webHidden", "hint", "id"}  # these split runs, but change nothing visible
_INVISIBLE_ON_SPACE = {"b", "bCs", "i", "iCs", "color"}


@dataclass(frozen=True)
class _Style:
    """A run's properties. Two are equal if they look the same."""

    looks: frozenset[tuple[str, frozenset[tuple[str, str]]]]
    properties: Element | None = field(compare=False)

    @classmethod
    def of(cls, properties: Element | None) -> "_Style":
        looks = set()
        for element in () if properties is None else properties.iterdescendants("{*}*"):
            name = local_name(element.tag)
            values = frozenset(item for item in element.items() if local_name(item[0]) not in _INVISIBLE)
            if name not in _INVISIBLE and (values or name != "rFonts"):
                looks.add((name if element.getparent() is properties else f"inner {name}", values))
        return cls(frozenset(looks), properties)


class _InRun(NamedTuple):
    """An element that has to be inside a run."""

    element: Element
    style: _Style


@dataclass(eq=False)
class Field:
    """A Word field that has begun, such as a page number or a link. It may end in a later paragraph."""

    in_prose: bool  # whether it is in prose, and not in another field's instruction or value
    instruction: str = ""
    shows_prose: bool = False


class Paragraph:
    """A <w:p> as `coded` text. Reading it updates `fields`, the stack of open fields."""

    def __init__(self, element: Element, fields: list[Field]) -> None:
        self._element, self._fields = element, fields
        self._w = element.tag.removesuffix("p")
        self._stale: list[Element] = []  # what a rebuilt paragraph no longer needs
        self._tokens: list[TextOrCode] = []
        self._held: list[Any] = []  # the items of a field that is being read
        self._held_from: Field | None = None  # that field, if it began in this paragraph
        self.skipped: list[str] = []
        if not self._in_prose() and _has_words(element):
            self.skipped.append("the result of a field, such as a bibliography")
        self._read(element)
        self._release(Role.BARRIER)
        is_code = _CODE_STYLE.fullmatch(self._value(element, "pPr", "pStyle") or "")
        self.coded = CodedText([] if is_code else _merged(self._tokens))

    def _value(self, element: Element, *path: str, attribute: str = "val") -> str | None:
        """An attribute of a descendant. None if there is no such element."""
        for name in path:
            element = next(element.iterchildren(self._w + name), None)
            if element is None:
                return None
        return element.get(self._w + attribute, "")

    def _in_prose(self) -> bool:
        return not self._fields or self._fields[-1].shows_prose

    def _add(self, token: TextOrCode) -> None:
        if self._in_prose():
            self._tokens.append(token)
        else:
            self._held += token.items if isinstance(token, InlineCode) else [token]

    def _read(self, parent: Element) -> None:
        for child in parent:
            name = local_name(child.tag) if str(child.tag).startswith(self._w) else None
            if name == "r":
                self._read_run(child)
            elif name == "proofErr":
                self._stale.append(child)
            elif name in _CONTAINERS and self._holds_prose(child, name):
                self._add(InlineCode(Role.OPEN, [Enter(child)], child))
                self._read(_content(child))
                self._add(InlineCode(Role.CLOSE, [Leave(child)], child))
            elif name and (edge := _RANGE.fullmatch(name)):
                role = Role.START if edge[2] == "Start" else Role.END
                self._add(InlineCode(role, [child], (edge[1], child.get(self._w + "id"))))
            elif name not in _PROPERTIES:
                self._add(InlineCode(self._role(child), [child]))

    def _holds_prose(self, container: Element, name: str) -> bool:
        if name == "fldSimple":
            return _shows_prose(container.get(self._w + "instr", ""))
        return name != "sdt" or control_holds_prose(container, [])

    def _role(self, element: Element) -> Role:
        """The role of something that is kept whole."""
        name = local_name(element.tag)
        if name == "ruby":
            self.skipped.append("text with a phonetic guide")
        if name in _ROLES:
            return _ROLES[name]
        if name == "drawing":
            return Role.VERBATIM if element.find("{*}inline") is not None else Role.ANCHOR
        if next(element.iter(self._w + "p"), None) is None and element.find(f".//{self._w}t") is not None:
            if _has_words(element):
                self.skipped.append(f"text inside <{name:.40}>")
            return Role.VERBATIM  # Word stores emoji like this
        return Role.ANCHOR

    def _read_run(self, run: Element) -> None:
        notes = run.iterchildren(self._w + "footnoteReference", self._w + "endnoteReference")
        if any(note.get(self._w + "customMarkFollows") in ("1", "true", "on") for note in notes):
            self._add(InlineCode(Role.ANCHOR, [run]))  # its text is the note's mark
            return
        self._stale.append(run)
        style = _Style.of(next(run.iterchildren(self._w + "rPr"), None))
        role = self._role_of_text(style.properties)
        for child in run:
            name = local_name(child.tag)
            if name == "t" or name in _CHARACTERS:
                if text := _CHARACTERS.get(name) or _shown_text(child):
                    self._add(InlineCode(role, [Text(text, style)]) if role else Text(text, style))
            elif name == "fldChar":
                self._read_field_mark(_InRun(child, style))
            elif name not in ("rPr", "lastRenderedPageBreak"):
                if name == "instrText" and self._fields and len(self._fields[-1].instruction) < 100:
                    self._fields[-1].instruction += child.text or ""
                self._add(InlineCode(self._role(child), [_InRun(child, style)]))

    def _role_of_text(self, properties: Element | None) -> Role | None:
        """The role of a run's text if it is hidden, a symbol or code. None if it is prose."""
        if properties is None:
            return None
        if self._value(properties, "vanish") not in (None, "0", "false", "off"):
            return Role.ANCHOR
        font = self._value(properties, "rFonts", attribute="ascii") or ""
        is_symbol = font == "Symbol" or font.startswith(("Wingdings", "Webdings"))
        is_code = _CODE_STYLE.fullmatch(self._value(properties, "rStyle") or "")
        return Role.VERBATIM if is_symbol or is_code else None

    def _read_field_mark(self, mark: _InRun) -> None:
        """Read a <w:fldChar>. A field is a flat series: begin, instruction, separate, result, end."""
        kind, fields = mark.element.get(self._w + "fldCharType"), self._fields
        self._held.append(mark)
        if kind == "begin":
            fields.append(Field(self._in_prose()))
            if fields[-1].in_prose:
                self._held_from = fields[-1]
        elif not fields:
            self._release(Role.BARRIER)
        elif kind == "separate":
            fields[-1].shows_prose = fields[-1].in_prose and _shows_prose(fields[-1].instruction)
            if fields[-1].shows_prose:
                self._release(Role.OPEN if self._held_from is fields[-1] else Role.BARRIER, fields[-1])
        elif (ended := fields.pop()).shows_prose:
            self._release(Role.CLOSE, ended)
        elif ended.in_prose:
            is_invisible = ended.instruction.upper().split()[:1] in (["XE"], ["TC"], ["TA"], ["SET"])
            role = Role.ANCHOR if is_invisible else Role.VERBATIM
            self._release(role if self._held_from is ended else Role.BARRIER)

    def _release(self, role: Role, key: Field | None = None) -> None:
        """Make one code of the held items. It is a barrier if it has only half of a container."""
        steps = (isinstance(item, Enter) - isinstance(item, Leave) for item in self._held)
        depths = list(itertools.accumulate(steps))
        if depths:
            is_whole = min(depths) >= 0 and depths[-1] == 0
            self._tokens.append(InlineCode(role if is_whole else Role.BARRIER, self._held, key))
        self._held, self._held_from = [], None

    def rebuild(self, items: Iterable[Any], language: dict[str, str], right_to_left: bool | None) -> None:
        """Replace the content with what `coded.rendered` gave.

        `language` has <w:lang>'s attributes, and `right_to_left` is None if the direction of writing stays.
        Elements are moved rather than copied, since a text box has paragraphs of its own to be rebuilt.
        """
        parents = [self._element]
        for item in items:
            if isinstance(item, Enter):
                parents[-1].append(item.element)
                parents.append(_content(item.element))
            elif isinstance(item, Leave):
                parents.pop()
            elif isinstance(item, _InRun):
                self._new_run(parents[-1], item.style, {}).append(item.element)
            elif isinstance(item, Text):
                for text, backwards in by_direction(item.text) if right_to_left else [(item.text, False)]:
                    run = self._new_run(parents[-1], item.style, language if item.translated else {})
                    if backwards or (
                        run.find(f"{self._w}rPr/{self._w}rtl") is not None and right_to_left is not None
                    ):
                        turn(run, backwards)
                    self._write_text(run, text)
            else:
                parents[-1].append(item)
        for element in self._stale:
            element.getparent().remove(element)
        if right_to_left is not None:
            turn(self._element, right_to_left)

    def _new_run(self, parent: Element, style: _Style, language: dict[str, str]) -> Element:
        run = etree.SubElement(parent, self._w + "r")
        if style.properties is not None:
            run.append(copy.deepcopy(style.properties))
        if language:
            proofing = property_of(run, "rPr", "lang")
            proofing.attrib.update({self._w + name: value for name, value in language.items()})
        return run

    def _write_text(self, run: Element, text: str) -> None:
        for piece in filter(None, re.split("([\u2011\xad])", re.sub("[\r\n]", " ", xml_text(text)))):
            if piece in _CHARACTER_NAMES:
                etree.SubElement(run, self._w + _CHARACTER_NAMES[piece])
            else:
                etree.SubElement(run, self._w + "t", {XML_SPACE: "preserve"}).text = piece


def control_holds_prose(control: Element, skipped: list[str]) -> bool:
    """Whether a content control's text is translated. Prose that cannot be is added to `skipped`."""
    kinds = {local_name(child.tag) for child in control.iterfind("{*}sdtPr/*")}
    if kinds & _FIXED_CONTROLS and not kinds & _VALUE_CONTROLS and _has_words(control):
        skipped.append("a content control that shows a list's entry or stored data")
    return not kinds & (_FIXED_CONTROLS | _VALUE_CONTROLS) and control.find("{*}sdtContent") is not None


def _has_words(element: Element) -> bool:
    return any(has_letters(text.text or "") for text in element.iter("{*}t"))


def _shows_prose(instruction: str) -> bool:
    return instruction.lstrip().upper().startswith(_PROSE_FIELDS)


def _content(container: Element) -> Element:
    return container.find("{*}sdtContent") if local_name(container.tag) == "sdt" else container


def _shown_text(element: Element) -> str:
    return "".join(element.itertext()).replace("\n", " ")


def _merged(tokens: list[TextOrCode]) -> list[TextOrCode]:
    """Join runs that look the same. A plain space between two bold words joins them too."""
    tokens = list(_joined_runs(tokens))
    for place in range(1, len(tokens) - 1):
        before, space, after = tokens[place - 1 : place + 2]
        if isinstance(before, Text) and isinstance(space, Text) and isinstance(after, Text):
            differences = {name for name, _ in before.style.looks ^ space.style.looks}
            if space.text.isspace() and before.style == after.style and differences <= _INVISIBLE_ON_SPACE:
                tokens[place] = Text(space.text, before.style)
    return list(_joined_runs(tokens))


def _joined_runs(tokens: list[TextOrCode]) -> Iterator[TextOrCode]:
    for style, run in itertools.groupby(tokens, lambda one: one.style if isinstance(one, Text) else None):
        if style is None:
            yield from run
        else:
            yield Text("".join(token.text for token in run if isinstance(token, Text)), style)
