"""The units of a translation memory as small trees, streamed, and the text inside them."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from keras_transformer.errors import UserError
from keras_transformer.formats.base import MAX_DEPTH
from keras_transformer.formats.files import MAX_LINE, InputFile, decode, sniff, too_long

# These hold the original document's formatting codes, not text. Other inline elements, such as <hi>, <g>,
# <pc> and <mrk>, wrap text.
_CODES = {"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec"}
_INHERITED = ("srclang", "source-language", "target-language", "srcLang", "trgLang", "translate")
_SEAM = "\0"  # where a code stood; XML cannot hold this character
_SPACED_SEAM = re.compile(r"(?<= )\0[\0 ]*")
_INDENTATION = re.compile(r"\n(?:\t|  )\s*")
# XML forbids control characters, yet translation tools export those that Word leaves in text.
_CONTROL = re.compile(
    r"[\0-\x08\x0b\x0c\x0e-\x1f]|&#(?:x0*(?:[0-8BbCcEeFf]|1[\dA-Fa-f])|0*(?:[0-8]|1[124-9]|2\d|3[01]));"
)
_DECLARED = re.compile(r"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


class Unit(NamedTuple):
    element: Element
    line: int
    context: dict[str, str]  # what the file's header and the elements around it declare


def read_units(file: InputFile, encoding: str | None, tags: Collection[str]) -> Iterator[Unit]:
    """Each element named in `tags`. Namespace prefixes are dropped. No entity is fetched or expanded."""
    declared = _DECLARED.match(sniff(file.head()))
    scanner = _Scanner(file, tags)
    held = ""
    for text in decode(file.chunks(), file, encoding, declared[1] if declared else None):
        text = held + text
        cut = text.find("&", max(len(text) - 10, 0))  # a character reference may go on in the next piece
        text, held = (text, "") if cut < 0 else (text[:cut], text[cut:])
        yield from scanner.feed(text)
    yield from scanner.feed(held, final=True)


def text_of(element: Element | None) -> str:
    """The text of a segment without its formatting codes."""
    if element is None:
        return ""
    text = element.text or ""
    if len(element):
        text = _SPACED_SEAM.sub("", "".join(_pieces(element))).replace(_SEAM, "")
    return _INDENTATION.sub(" ", text) if "\n" in text else text


def _pieces(element: Element) -> Iterator[str]:
    yield element.text or ""
    for child in element:
        if child.tag not in _CODES:
            yield from _pieces(child)
        elif {child.get("type"), child.get("ctype"), child.get("subType")} & {"lb", "xlf:lb"}:
            yield " " + _SEAM  # a line break divides two words
        else:
            yield _SEAM
        yield child.tail or ""


class _Scanner:
    """Expat with handlers. ElementTree's own streaming parser gives no line numbers and expands entities."""

    def __init__(self, file: InputFile, tags: Collection[str]) -> None:
        self._file, self._tags = file, tags
        self._contexts: list[dict[str, str]] = [{}]
        self._builder: TreeBuilder | None = None
        self._units: list[Unit] = []
        self._depth = self._fed = self._blank_lines = 0
        self._unit_depth = self._unit_line = self._unit_start = 0
        parser = self._parser = expat.ParserCreate("utf-8")
        parser.buffer_text = parser.specified_attributes = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._refuse_entity

    def feed(self, text: str, *, final: bool = False) -> list[Unit]:
        if not self._fed:  # XML allows nothing before its declaration, but editors leave blank lines there
            self._blank_lines += text[: len(text) - len(text.lstrip())].count("\n")
            text = text.lstrip()
        data = _CONTROL.sub(" ", text).encode()
        self._fed += len(data)
        try:
            self._parser.Parse(data, final)
        except expat.ExpatError as error:
            remedy = "It may be cut short" if final else "In text, write & as &amp; and < as &lt;"
            raise UserError(
                f"{self._file}, line {error.lineno + self._blank_lines}: not well-formed XML "
                f"({expat.ErrorString(error.code)}). {remedy}. Mend it or export it again."
            ) from None
        if self._fed - (self._unit_start if self._builder else self._parser.CurrentByteIndex) > MAX_LINE:
            raise too_long(self._file, self._unit_line if self._builder else self._line(), "unit or tag")
        units, self._units = self._units, []
        return units

    def _line(self) -> int:
        return self._parser.CurrentLineNumber + self._blank_lines

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise UserError(
                f"{self._file}, line {self._line()}: elements are nested deeper than the limit of "
                f"{MAX_DEPTH} levels. Look for tags that are never closed."
            )
        name = name.rpartition(":")[2]
        if self._builder is None:
            if name not in self._tags:
                attributes = {key: attributes[key] for key in _INHERITED if key in attributes}
                if name == "header":
                    self._contexts[-1].update(attributes)
                self._contexts.append(self._contexts[-1] | attributes)
                return
            self._builder = TreeBuilder()
            self._parser.CharacterDataHandler = self._builder.data
            self._unit_depth, self._unit_line = self._depth, self._line()
            self._unit_start = self._parser.CurrentByteIndex
        self._builder.start(name, attributes)

    def _end(self, name: str) -> None:
        if self._builder is None:
            self._contexts.pop()
        else:
            element = self._builder.end(name.rpartition(":")[2])
            if self._depth == self._unit_depth:
                self._units.append(Unit(element, self._unit_line, self._contexts[-1]))
                self._builder = self._parser.CharacterDataHandler = None
        self._depth -= 1

    def _refuse_entity(self, name: str, *_: object) -> NoReturn:
        raise UserError(
            f"{self._file}, line {self._line()}: the XML entity {name!r:.40} is not read, since entities can "
            "fetch other files or expand without bound. Write its text in its place."
        )
