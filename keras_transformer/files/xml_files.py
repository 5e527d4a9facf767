"""An XML file held whole in memory, to be changed and written back. No entity is fetched or expanded."""

import re
from typing import Any, NamedTuple

from lxml import etree

from keras_transformer.errors import UserError
from keras_transformer.files.reading import BYTE_ORDER_MARKS, MAX_DEPTH, decode, line_end

Element = Any  # lxml's element class is private

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"

_OTHER_ENCODING = re.compile(r"""(encoding\s*=\s*["'])(?!utf-8["'])[\w.-]+""", re.IGNORECASE)
_DECLARATION = re.compile(r"\s*(<\?xml\s[^>]*>\s*)?")
_DOCTYPE = re.compile(r"(?:\s+|<\?.*?\?>|<!--.*?-->)*+<!DOCTYPE", re.DOTALL)
_ENTITY = re.compile(r"<!ENTITY[\s%]*([^\s>]*)")
_CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f]")
_NO_CHARACTER = re.compile("[\ud800-\udfff\ufffe\uffff]")


class Enter(NamedTuple):
    """Marks the start of a child that has text inside, in a flat list of an element's content."""

    element: Element


class Leave(NamedTuple):
    """Marks the end of the child that an `Enter` started."""

    element: Element


class XmlFile:
    """A parsed file's `root`, with its declaration, line ends and byte-order mark for writing it back."""

    def __init__(self, data: bytes, name: object) -> None:
        text = "".join(decode([data], name, remedy="Save the file as UTF-8."))
        self._mark = "\ufeff" if data.startswith(BYTE_ORDER_MARKS) else ""
        self._line_end = line_end(text)
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        # An editor leaves blank lines above the declaration, and does not update the encoding in it.
        start = _DECLARATION.match(text)
        assert start
        self._declaration = _OTHER_ENCODING.sub(r"\1UTF-8", start[1] or "")
        self._ending = text[len(text.rstrip()) :]
        self.root = _parse("\n" * start[0].count("\n") + text[start.end() :], name)

    def to_bytes(self) -> bytes:
        """The file in UTF-8, with its own line ends and byte-order mark."""
        body = etree.tostring(self.root.getroottree(), encoding="unicode")
        return (self._mark + self._declaration + body + self._ending).replace("\n", self._line_end).encode()


def _parse(text: str, name: object) -> Element:
    if _DOCTYPE.match(text) and (entity := _ENTITY.search(text)):
        raise entity_refused(name, text.count("\n", 0, entity.start()) + 1, entity[1])
    # `huge_tree` admits the original document that some XLIFF files embed as one long text.
    parser = etree.XMLParser(
        resolve_entities=False, no_network=True, huge_tree=True, collect_ids=False, strip_cdata=False
    )
    try:
        root = etree.fromstring(text.encode(), parser)
    except etree.XMLSyntaxError as error:
        line, problem = error.lineno or 1, re.sub(r",\s*line \d+, column \d+$", "", error.msg)
        if "Excessive depth" in problem:
            raise too_deep(name, line) from None
        at_end = not text.strip() or (line > text.rstrip().count("\n") and not text.rstrip().endswith(">"))
        raise not_well_formed(name, line, problem, at_end or "Premature end" in problem) from None
    for element in root.xpath("/*" * (MAX_DEPTH + 1)):
        raise too_deep(name, element.sourceline)
    for reference in root.iter(etree.Entity):
        raise entity_refused(name, reference.getparent().sourceline, reference.name)
    return root


def local_name(name: object) -> str:
    """A tag's or an attribute's name without its namespace or prefix. Empty for a comment's tag."""
    return name.rpartition("}")[2].rpartition(":")[2] if isinstance(name, str) else ""


def xml_text(text: str) -> str:
    """`text` without the characters that XML forbids."""
    return _NO_CHARACTER.sub("\ufffd", _CONTROL.sub(" ", text))


def not_well_formed(name: object, line: int, problem: str, at_end: bool) -> UserError:
    remedy = "It may be cut short" if at_end else "In text, write & as &amp; and < as &lt;"
    return UserError(
        f"{name}, line {line}: not well-formed XML ({problem.strip():.100}). {remedy}. "
        "Mend it or export it again."
    )


def too_deep(name: object, line: int) -> UserError:
    return UserError(
        f"{name}, line {line}: elements are nested deeper than the limit of {MAX_DEPTH} levels. "
        "Look for tags that are never closed."
    )


def entity_refused(name: object, line: int, entity: str) -> UserError:
    return UserError(
        f"{name}, line {line}: the XML entity {entity!r:.40} is not read, since entities can fetch other "
        "files or expand without bound. Write its text in its place."
    )
