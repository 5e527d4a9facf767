"""The source of an XLIFF unit as prose and codes, and its target from a translation."""

import copy
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lxml import etree

from keras_transformer.documents.formats import icu
from keras_transformer.documents.formats.embedded_markup import EmbeddedMarkup, holds_no_prose
from keras_transformer.documents.formats.inline_codes import CodedText, InlineCode, Role, Text, TextOrCode
from keras_transformer.documents.formats.message_markup import BLOCK, MessageText
from keras_transformer.documents.segments import Marked, Sample, Verbatim, is_count
from keras_transformer.files import xliff_dialects as dialects
from keras_transformer.files.xml_files import XML_SPACE, Element, Enter, Leave, local_name, xml_text
from keras_transformer.languages.tags import Languages

_STARTS, _ENDS = ("bpt", "bx", "sc", "sm"), ("ept", "ex", "ec", "em")
_ANGULAR_TAG = re.compile(r"(START|CLOSE)_(\w+?)(?:_\d+)?")  # the ids of <x> for <b> and </b>
_SPACE = re.compile(r"[ \t\n]+")


class UnitReader:
    """Reads the sources of one unit in order, since a span that is not to be translated may cover several."""

    def __init__(self, originals: Mapping[str, str]) -> None:
        self._originals = originals  # native codes by id
        self._protected: set[str] = set()  # the open <sm translate="no">
        self._literal: tuple[object, Role] | None = None  # the open code whose text is no prose

    def read(self, source: Element) -> tuple[list[TextOrCode], EmbeddedMarkup]:
        embedded = EmbeddedMarkup("".join(source.itertext()))
        self._literal = None
        return list(self._tokens(source, embedded)), embedded

    def _tokens(self, element: Element, embedded: EmbeddedMarkup) -> Iterator[TextOrCode]:
        keeps_space = inherited(element, XML_SPACE) == "preserve"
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
                html, tag = dialects.html_element(child, self._originals)
                if role := holds_no_prose(html, tag):
                    yield InlineCode(role, [child])
                else:
                    is_block = BLOCK.fullmatch(html)
                    yield InlineCode(Role.BARRIER if is_block else Role.OPEN, [Enter(child)], child)
                    yield from self._tokens(child, embedded)
                    yield InlineCode(Role.BARRIER if is_block else Role.CLOSE, [Leave(child)], child)
            yield from self._text_tokens(child.tail, embedded, keeps_space)

    def _text_tokens(
        self, text: str | None, embedded: EmbeddedMarkup, keeps_space: bool
    ) -> Iterator[TextOrCode]:
        if text and (self._protected or self._literal):
            yield InlineCode(self._literal[1] if self._literal else Role.VERBATIM, [text])
        elif text:
            for token in embedded.tokens(text):
                if isinstance(token, Text) and not keeps_space and "\n" in token.text:
                    token = Text(_SPACE.sub(_unwrapped, token.text))
                yield token

    def _code(self, code: Element, name: str) -> InlineCode:
        own = self._plain_code(code, name)
        if self._literal:
            key, role = self._literal
            if own.role is Role.END and own.key == key:
                self._literal = None
            return InlineCode(role, [code])
        html, tag = dialects.html_element(code, self._originals)
        if own.role in (Role.START, Role.END) and BLOCK.fullmatch(html):
            return InlineCode(Role.BARRIER, [code])
        if (
            own.role is Role.START
            and (literal := holds_no_prose(html, tag))
            and self._is_closed(code, own.key)
        ):
            self._literal = own.key, literal
            return InlineCode(literal, [code])
        return own

    def _is_closed(self, start: Element, key: object) -> bool:
        return any(_half(one, local_name(one.tag)) == (Role.END, key) for one in start.itersiblings("{*}*"))

    def _plain_code(self, code: Element, name: str) -> InlineCode:
        if name == "sm" and code.get("translate") == "no":
            self._protected.add(code.get("id"))
        elif name == "em":
            self._protected.discard(code.get("startRef"))
        if half := _half(code, name):
            return InlineCode(half[0], [code], half[1])
        if name == "it":
            return InlineCode(Role.ORDERED, [code])
        if dialects.divides_words(code, self._originals):
            return InlineCode(Role.BREAK, [code])
        is_formatting = code.get("type") == "fmt"
        return InlineCode(Role.ANCHOR if is_formatting else Role.VERBATIM, [code])  # usually a variable


class XliffSource:
    """A source, whose `texts` are its segments: one for each block, and for each branch of an ICU message.

    Raises ValueError, with the cause, if it has a plural or select but is not a valid ICU message.
    """

    def __init__(
        self,
        tokens: list[TextOrCode],
        embedded: EmbeddedMarkup,
        languages: Languages | None,
        markers: Collection[str],
    ) -> None:
        self._embedded = embedded
        self._codes = [token for token in tokens if isinstance(token, InlineCode)]
        text = self._as_text(tokens)
        self._doubles = "''" in text
        self._icu = icu.parse(text, languages, needs_other=False)  # Angular needs none
        self._runs: list[CodedText] = []
        self.samples: list[tuple[Sample, ...]] = []  # by segment
        if self._icu is None:
            self._runs.append(CodedText(tokens))
            self.samples += [()] * len(self._runs[0].contents)
        for run in icu.text_runs(self._icu or ()):
            self._add_run(run)
        self.texts = [MessageText(content, (), markers) for run in self._runs for content in run.contents]
        # What a program that shows the text would take for markup.
        self._reserved = re.compile(r"<[/!?A-Za-z]\w*" + ("" if self._icu is None else "|[{}#]"))

    def fits(self, index: int, translation: Marked) -> bool:
        """False if a program that shows the target would find new markup in it."""
        text = self.texts[index]
        prose = (
            "".join(part for part in one if isinstance(part, str)) for one in (text.content, translation)
        )
        before, after = (Counter(self._reserved.findall(one)) for one in prose)
        return after <= before and text.fits(translation)

    def write(self, place: Element, translations: Sequence[Marked]) -> None:
        """Replace what `place` holds with the translation."""
        remaining = map(MessageText.restored, self.texts, translations)
        runs = [list(run.rendered(itertools.islice(remaining, len(run.contents)))) for run in self._runs]
        _write(place, runs[0] if self._icu is None else self._in_branches(self._icu, runs), self._embedded)

    def _as_text(self, tokens: list[TextOrCode]) -> str:
        """The source for ICU's parser, with each code as a number."""
        parts, numbers, firsts = [], itertools.count(), dict[object, int]()
        for token in tokens:
            if isinstance(token, Text):
                parts.append(token.text)
            elif token.role is Role.VERBATIM:
                number, item = next(numbers), token.items[0]
                name = item if isinstance(item, str) else item.get("equiv") or item.get("id")
                parts.append(icu.VALUE.format(number, firsts.setdefault(name, number)))
            else:
                parts.append(icu.TAG.format(next(numbers)))
        return "".join(parts)

    def _add_run(self, run: icu.Message) -> None:
        tokens: list[TextOrCode] = []
        arguments = [part for part in run if isinstance(part, icu.Argument)]
        numbers = [argument.numbers for argument in arguments if argument.numbers]
        for part in run:
            if not isinstance(part, icu.Argument):
                tokens.append(Text(str(part)))
                continue
            code = icu.CODE.fullmatch(part.source)
            own = self._codes[int(code[1])] if code else InlineCode(Role.VERBATIM, [part.source])
            tokens.append(replace(own, is_count=bool(part.numbers) if numbers else is_count(part.source)))
        items = [item for token in tokens if isinstance(token, InlineCode) for item in token.items]
        depths = [0, *itertools.accumulate(isinstance(one, Enter) - isinstance(one, Leave) for one in items)]
        if (min(depths) < 0 or depths[-1]) and not self._is_outermost(run):
            raise ValueError("a tag begins in one branch and ends outside it")
        self._runs.append(CodedText(tokens))
        contents = self._runs[-1].contents
        counts = [[part for part in one if isinstance(part, Verbatim) and part.is_count] for one in contents]
        # A count that touches another code has become one mark with it, and then it gets no number.
        remaining = iter(numbers if sum(map(len, counts)) == len(numbers) else ())
        self.samples += [
            tuple(Sample(mark, 0, own) for mark, own in zip(marks, remaining, strict=False))
            for marks in counts
        ]

    def _is_outermost(self, run: icu.Message) -> bool:
        return all(part in (self._icu or ()) for part in run)

    def _in_branches(self, message: icu.Message, runs: list[list[Any]]) -> Iterator[Any]:
        """The items of each run, with ICU's syntax around them."""
        items: list[Any] = []

        def as_part(item: Any) -> icu.Part:
            if isinstance(item, Text):
                return item.text
            items.append(item)
            return icu.Argument(icu.TAG.format(len(items) - 1), None)

        text = icu.write(message, (tuple(map(as_part, run)) for run in runs), self._doubles)
        for index, piece in enumerate(re.split(icu.TAG.format(r"(\d+)"), text)):
            yield items[int(piece)] if index % 2 else Text(piece)


def inherited(element: Element, attribute: str) -> str | None:
    holders = itertools.chain([element], element.iterancestors())
    return next((holder.get(attribute) for holder in holders if attribute in holder.attrib), None)


def renumber_copies(target: Element, unit: Element) -> None:
    """XLIFF 2 wants an id of its own for each copy of a code, such as those in a new plural form."""
    taken = {element.get("id") for element in unit.iter("{*}*")}
    free = (name for number in itertools.count(1) if (name := f"c{number}") not in taken)
    latest: dict[str, str] = {}  # the id of each code's latest copy
    for code in target.iterdescendants("{*}*"):
        if code.get("startRef") in latest:
            code.set("startRef", latest[code.get("startRef")])
        if (own := code.get("id")) in latest:
            code.set("id", next(free))
            has_data = any(name.startswith("dataRef") for name in code.attrib)
            if not has_data and local_name(code.tag) in ("ph", "pc", "sc"):
                code.set("copyOf", own)
        if own is not None:
            latest[own] = code.get("id")


def _half(code: Element, name: str) -> tuple[Role, object] | None:
    """Whether a code starts or ends a pair, and what names the pair."""
    if name in _STARTS or name in _ENDS:
        key = code.get("startRef") or code.get("rid") or code.get("id")
        return Role.START if name in _STARTS else Role.END, ("code", key)
    if name == "x" and (tag := _ANGULAR_TAG.fullmatch(code.get("id", ""))):
        return Role.START if tag[1] == "START" else Role.END, ("tag", tag[2])
    return None


def _write(place: Element, items: Iterable[Any], embedded: EmbeddedMarkup) -> None:
    """Replace what `place` holds with these texts and items of codes."""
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
