"""The units of a large XML file, one at a time and in constant memory."""

import io
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from lxml import etree

from keras_transformer.files.reading import MAX_DEPTH, MAX_LINE, InputFile, decode, too_long
from keras_transformer.files.xml_files import Element, entity_refused, local_name, not_well_formed, too_deep

_EMBEDDED_FILES = ("internal-file", "skeleton")  # these hold the original document, of any size

# XML forbids control characters, yet translation tools export those that Word leaves in text.
_CONTROL = re.compile(
    r"[\0-\x08\x0b\x0c\x0e-\x1f]|&#(?:x0*(?:[0-8BbCcEeFf]|1[\dA-Fa-f])|0*(?:[0-8]|1[124-9]|2\d|3[01]));"
)
_DECLARATION = re.compile(r"\A(\s*)<\?xml\s[^>]*>")


def read_units(file: InputFile, encoding: str | None, tags: Collection[str]) -> Iterator[Element]:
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
