"""What XLIFF's versions, and tools such as Trados and memoQ, say about a segment or a code.

The readers of corpora and of documents share this. Names are compared without their namespaces.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from keras_transformer.files.xml_files import Element, local_name

# These hold the original document's formatting codes, not text. Other inline elements, such as <hi>, <g>,
# <pc> and <mrk>, wrap text.
CODES = frozenset({"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec", "cp"})

_BREAK_TYPE = re.compile(r"(xlf:|x-(html-)?)?(lb|pb|cb|br|tab|line-?break|break|newline)", re.IGNORECASE)
_BREAK_CODE = re.compile(
    r"""(<|&lt;)/?(\w+:)?(br|cr|tab|line-break|hr|p|div|li|td|th|tr|h[1-6])(?![\w:-])  # HTML, Word, ODF
    | <mq:ch\s+val="(\s|&\#)  # memoQ's tag for one character
    | \\(line|par|tab|page|cell)\b  # RTF
    | \A(\s|\\[nrt]|&nbsp;)++\Z""",
    re.IGNORECASE | re.VERBOSE,
)
_HTML_TAG = re.compile(r"</?([A-Za-z][\w-]*)[^<>]*>")
_NATIVE = ("equiv-text", "dispStart", "disp", "equivStart", "equiv")
# Angular's names for HTML's blocks. It calls most other elements TAG_NAME.
_ANGULAR_NAME = re.compile(r"(?:START|CLOSE)_(?:TAG_)?(\w+?)(?:_\d+)?")
_ANGULAR_ELEMENTS = {"paragraph": "p", "list_item": "li", "ordered_list": "ol", "unordered_list": "ul"}
_ANGULAR_ELEMENTS |= {"table_cell": "td", "table_header_cell": "th", "table_row": "tr"}
_ANGULAR_ELEMENTS |= {f"heading_level{level}": f"h{level}" for level in range(1, 7)}
_UNTRANSLATED = ("new", "needs-translation", "initial")
_FINAL = ("final", "signed-off", "reviewed")


def divides_words(code: Element, originals: Mapping[str, str]) -> bool:
    """Whether a code stands for a line break, a tab or the like. `originals` has native codes by id."""
    if any(_BREAK_TYPE.fullmatch(code.get(name, "")) for name in ("type", "ctype", "subType")):
        return True
    if local_name(code.tag) == "cp":
        return bool(re.fullmatch("0*1?[0-9A-Fa-f]", code.get("hex", "")))  # a control character
    own = code.text if (code.text or "").strip() or local_name(code.tag) in ("ph", "ut") else None
    reference = code.get("id") if local_name(code.tag) == "x" else code.get("dataRef")
    natives = own, originals.get(reference), code.get("equiv-text"), code.get("equiv"), code.get("disp")
    return any(_BREAK_CODE.search(native) for native in natives if native)


def html_element(code: Element, originals: Mapping[str, str]) -> tuple[str, str]:
    """The name of the HTML element that a code stands for, and its tag. Each is empty if not known."""
    own = code.text if local_name(code.tag) in CODES else None
    data = originals.get(code.get("dataRefStart") or code.get("dataRef"))
    for native in filter(None, (own, data, *map(code.get, _NATIVE))):
        if tag := _HTML_TAG.fullmatch(native.strip()):
            return tag[1].lower(), tag[0]
    if kind := re.fullmatch(r"x-(?:html-)?([\w-]+)", code.get("ctype", "")):
        return kind[1].lower(), ""
    angular = _ANGULAR_NAME.fullmatch(code.get("equivStart") or code.get("id", ""))
    name = angular[1].lower() if angular else ""
    return _ANGULAR_ELEMENTS.get(name, name), ""


def original_data(unit: Element) -> dict[str, str]:
    """The native codes of an XLIFF 2 unit, by id."""
    return {data.get("id"): data.text or "" for data in unit.iterfind("{*}originalData/{*}data")}


def is_deleted(element: Element) -> bool:
    """Whether this is a tracked deletion."""
    marks = attributes(element)
    return marks.get("mtype") == "x-sdl-deleted" or marks.get("tctype") == "del"


def sentence_marks(element: Element | None) -> dict[str | None, Element]:
    """The sentences that an XLIFF 1.2 tool has marked inside a paragraph, by their numbers."""
    marks = () if element is None else element.iter("{*}mrk")
    return {mark.get("mid"): mark for mark in marks if mark.get("mtype") == "seg"}


def trados_records(unit: Element) -> dict[str | None, Element]:
    """The elements in which Trados keeps each sentence's status, by the sentence's number."""
    lists = (child for child in unit if local_name(child.tag) == "seg-defs")
    return {
        record.get("id", "").replace(" ", "_x0020_"): record
        for records in lists
        for record in records.iterchildren("{*}*")
    }


def attributes(element: Element | None) -> dict[str, str]:
    return {} if element is None else {local_name(name): value for name, value in element.items()}


@dataclass(frozen=True)
class Status:
    """What a file says about one translation."""

    untranslated: bool
    rejected: bool
    locked: bool  # or approved

    @classmethod
    def of(cls, part: Element, target: Element | None, record: Element | None, is_copy: bool) -> "Status":
        """`part` is the <trans-unit> or <segment>, and `is_copy` says that its two texts are the same."""
        unit, marks, trados = attributes(part), attributes(target), attributes(record)
        # A <segment> with no state is "initial" by the standard, but most tools just do not write states.
        state = marks.get("state") or unit.get("state")
        confirmation = trados.get("conf", "Draft")
        not_started = unit.get("status") == "NotStarted" or (
            record is not None
            and ("conf" not in trados or (confirmation, trados.get("origin")) == ("Draft", "source"))
        )
        verdicts = confirmation, unit.get("status", ""), marks.get("state-qualifier", "")
        return cls(
            untranslated=state in _UNTRANSLATED or (not_started and is_copy),
            rejected=any(verdict.lower().startswith("rejected") for verdict in verdicts),
            locked=state in _FINAL
            or unit.get("approved") == "yes"
            or confirmation.startswith("Approved")
            or any(one.get("locked") in ("true", "yes", "locked") for one in (unit, trados)),
        )
