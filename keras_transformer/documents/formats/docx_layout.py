"""What a Word document's layout assumes about its text: the direction of writing, and a drop cap's letter."""

import copy
import itertools
import re
import unicodedata
from collections.abc import Iterator

import regex
from lxml import etree

from keras_transformer.files.xml_files import XML_SPACE, Element, local_name

# Word refuses properties that are out of the schema's order. These are the ones that come after each.
_FOLLOWERS = {
    ("rPr", "rtl"): "cs em lang eastAsianLayout specVanish oMath rPrChange",
    ("rPr", "lang"): "eastAsianLayout specVanish oMath rPrChange",
    (
        "pPr",
        "bidi",
    ): "adjustRightInd snapToGrid spacing ind contextualSpacing mirrorIndents suppressOverlap jc "
    "textDirection textAlignment textboxTightWrap outlineLvl divId cnfStyle rPr sectPr pPrChange",
    ("tblPr", "bidiVisual"): "tblStyleRowBandSize tblStyleColBandSize tblW jc tblCellSpacing tblInd "
    "tblBorders shd tblLayout tblCellMar tblLook tblCaption tblDescription tblPrChange",
    ("sectPr", "bidi"): "rtlGutter docGrid printerSettings sectPrChange",
}
_INITIAL = regex.compile(r"\W*\X")  # with any quotation mark before it
_LEFT_TO_RIGHT = re.compile(r"L(?:[^R]*L)?")


def property_of(holder: Element, kind: str, name: str) -> Element:
    """The property `name` among the `kind` of properties that `holder` has. It is added if it is missing."""
    w = holder.tag.removesuffix(local_name(holder.tag))
    properties = holder if local_name(holder.tag) == kind else holder.find(w + kind)
    if properties is None:
        properties = etree.SubElement(holder, w + kind)
        holder.insert(0, properties)
    if (found := properties.find(w + name)) is None:
        found, followers = etree.SubElement(properties, w + name), _FOLLOWERS[kind, name].split()
        for later in list(properties)[:-1]:
            if local_name(later.tag) in followers or not str(later.tag).startswith(w):
                later.addprevious(found)
                break
    return found


def turn(holder: Element, right_to_left: bool) -> None:
    """Set the direction of a run, a paragraph, a table's columns or a section, whatever its style says."""
    w = holder.tag.removesuffix(own := local_name(holder.tag))
    kind, name = {"r": ("rPr", "rtl"), "p": ("pPr", "bidi"), "tbl": ("tblPr", "bidiVisual")}.get(
        own, ("sectPr", "bidi")
    )
    switch = property_of(holder, kind, name)
    switch.attrib.clear()
    if not right_to_left:
        switch.set(w + "val", "0")
    if own == "r":
        # Word keeps bold, italics and size apart for the two directions.
        for plain in ("b", "i", "sz"):
            first, second = (switch.getparent().find(w + one) for one in (plain, plain + "Cs"))
            given, missing = (first, second) if right_to_left else (second, first)
            if given is not None and missing is None:
                twin = copy.deepcopy(given)
                twin.tag = w + plain + ("Cs" if right_to_left else "")
                (given.addnext if right_to_left else given.addprevious)(twin)


def by_direction(text: str) -> Iterator[tuple[str, bool]]:
    """The stretches of a right-to-left text, each with whether it runs that way. A Latin name does not."""
    kinds = "".join({"L": "L", "R": "R", "AL": "R"}.get(unicodedata.bidirectional(one), "N") for one in text)
    edges = [0, *(edge for match in _LEFT_TO_RIGHT.finditer(kinds) for edge in match.span()), len(text)]
    for index, (start, end) in enumerate(itertools.pairwise(edges)):
        if start < end:
            yield text[start:end], index % 2 == 0


class DropCaps:
    """Moves each drop cap into the paragraph that it begins. Word keeps it in a paragraph of its own."""

    def __init__(self, root: Element) -> None:
        w = self._w = root.tag.removesuffix(local_name(root.tag))
        self._moved: list[tuple[Element, str, Element]] = []  # the cap's <w:t>, its text, the paragraph
        for frame in root.iter(w + "framePr"):
            paragraph = frame.getparent().getparent()
            following = next(paragraph.itersiblings(w + "p"), None)
            if frame.get(w + "dropCap") not in ("drop", "margin") or following is None:
                continue
            caps, first = self._texts(paragraph), self._texts(following)[:1]
            if caps and first:
                text = "".join(cap.text for cap in caps)
                self._moved.append((caps[0], text, following))
                first[0].text = text + first[0].text
                for cap in caps:
                    cap.text = None

    def restore(self) -> None:
        """Move the first letter of each of those paragraphs, which may now be translated, into its frame."""
        for cap, old, paragraph in self._moved:
            for first in self._texts(paragraph)[:1]:
                initial = _INITIAL.match(first.text)
                cap.text = old if first.text.startswith(old) or not initial else initial[0]
                first.text = first.text.removeprefix(cap.text)
                first.set(XML_SPACE, "preserve")

    def _texts(self, paragraph: Element) -> list[Element]:
        """The paragraph's own texts, and not those of a text box in it."""
        texts = (text for text in paragraph.iter(self._w + "t") if text.text)
        return [text for text in texts if next(text.iterancestors(self._w + "p")) is paragraph]
