"""What every document format has in common: segments of prose with inline marks, and the `Document` class.

A mark says only what kind of markup stands at its place. The format keeps the markup itself, and finds it
again by the mark's `id`, which is unique within a segment. An Open and its Close share one id.
"""

import html
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypeVar

ENTITY = re.compile(r"&(?:[A-Za-z]\w{1,30}|#\d{1,7}|#[xX][\da-fA-F]{1,6});")
OBJECT = "\ufffc"  # Unicode's object replacement character, which holds a Verbatim's place in plain text

_TAG_NAME = re.compile(r"<(/?)([A-Za-z][\w:-]*|\d+(?=>))[^<>]*(?<!/)>")
_UNSPACED = "\u3041-\u30fa\u3400-\u9fff"  # kana and Han, where a line may end after any character
# A line never breaks inside a placeholder or code, nor before punctuation. A dash would mean a new speaker.
_GAP = re.compile(
    r"\{[^{}]{0,200}\}|`[^`]{0,200}`"
    r"|(?P<gap>(?<=\S) ++(?=[^\s\-–—!?:;,.%»])"
    rf"|(?<=[{_UNSPACED}、。，])(?=[{_UNSPACED}]))"
)
_COUNT = re.compile(
    r"#|%(?:\(\w+\)|\d+\$)?'?\d*(?:[hlzj]{0,2}[diu]|<PRI[diu]\w+>)"
    r"|[$%]?\{\{?\s*(?:(?:n|num|number|total|(?:\w*_)?count|\w*Count)\b[^{}]*|\w*(?::,?d|,\s*number\s*))\}\}?"
)


@dataclass(frozen=True)
class Open:
    """The start of a tag that goes around words, such as bold or a link."""

    id: int


@dataclass(frozen=True)
class Close:
    """The end of such a tag."""

    id: int


@dataclass(frozen=True)
class Anchor:
    """A position between words that has no words of its own, such as a footnote mark or a line break."""

    id: int


@dataclass(frozen=True)
class Verbatim:
    """A part of the sentence that is never translated, such as code or a variable."""

    id: int
    is_count: bool = False  # see `is_count`


Mark = Open | Close | Anchor | Verbatim
# A string is prose as a reader sees it, with no entities or escapes. The format escapes it when it writes.
Inline = str | Mark
Marked = tuple[Inline, ...]  # its tags nest, and it has no empty string and no two strings in a row
Part = TypeVar("Part")


class Sample(NamedTuple):
    """The number that the model gets in place of a count, so that it writes one particular plural form."""

    placeholder: str | Verbatim
    occurrence: int  # which of several equal placeholders it is, from 0
    numbers: tuple[str, ...]  # all of that form; a later one is tried if the model loses an earlier one


class Segment(NamedTuple):
    """Prose that is translated as a whole: a paragraph, a cell, a message. It may have several sentences."""

    line: int  # where it begins, for messages; in a format without lines, the paragraph's number
    content: Marked
    # The message that it is part of, in a format with keys: the path to a JSON value, a PO entry's context
    # and msgid, or an XLIFF unit's file and id.
    key: tuple[str | int, ...] = ()
    samples: tuple[Sample, ...] = ()
    romanized: bool = False  # Serbian is wanted in Latin letters, whichever the model writes


# A function of a message's source and context, which gives the translation that a person approved, or None.
Lookup = Callable[[str, str | None], str | None]


class DeclaredLanguages(NamedTuple):
    """The languages that a document says it is in, and is to be translated into."""

    source: str | None = None
    target: str | None = None


class Document:
    """A file in memory, divided into the segments to translate and everything else.

    A format's constructor takes the file's content, its name for messages, and the model's languages or None.
    It sets `segments`. A format must implement `render`, and overrides the other members where it needs to.
    """

    segments: Sequence[Segment]
    skipped: Sequence[tuple[int, str]] = ()  # the line and the reason, for any prose that is in no segment
    copied: int = 0  # how many values are no prose, and stay as they are

    @cached_property
    def matches(self) -> dict[int, float]:
        """By segment, the similarity of the memory's best match. At 1.0, the translation is the memory's."""
        return {}

    @classmethod
    def stated(cls, content: Any, name: object) -> DeclaredLanguages:
        """The languages that a file declares. They are read first, because they choose the direction."""
        return DeclaredLanguages()

    def declare(self, language: str) -> None:
        """Record the target language that was chosen for the file, if its header leaves that open."""

    def approve(self, lookup: Lookup) -> dict[int, str]:
        """Fill whole messages with what `lookup` has for them. Returns those texts, by their segments."""
        return {}

    def fits(self, index: int, translation: Marked) -> bool:
        """Whether the file stays valid with `translation` in place of the segment at `index`."""
        return True

    def misfits(self, translations: Sequence[Marked | None]) -> set[int]:
        """The segments whose translations each `fits`, but change the structure of the file as a whole."""
        return set()

    def render(self, translations: Sequence[Marked | None]) -> str | bytes:
        """The file with each segment's translation in its place. None leaves a segment as it is.

        A translation has each of its segment's marks exactly once, and inside the same tags, though marks
        may have changed places. Its prose may hold any character.
        """
        raise NotImplementedError

    def changes(self, translations: Sequence[Marked | None]) -> dict[int, Marked]:
        """The translations that differ from their segments, by the segment's index. No others are written."""
        pairs = enumerate(zip(self.segments, translations, strict=True))
        return {index: new for index, (segment, new) in pairs if new is not None and new != segment.content}


def is_count(placeholder: str) -> bool:
    """Whether a placeholder clearly stands for a number of things, as `%d`, `{count}` and ICU's `#` do."""
    return bool(_COUNT.fullmatch(placeholder))


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def decode_entities(text: str) -> str:
    """Like `html.unescape`, but an entity must end in a semicolon, so `?a=1&copy=2` stays as it is."""
    return ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def joined(parts: Iterable[Part | str]) -> tuple[Part | str, ...]:
    """`parts`, with neighbouring strings joined and empty ones left out."""
    content: list[Part | str] = []
    for is_prose, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        content += filter(None, ["".join(map(str, run))]) if is_prose else run
    return tuple(content)


def respaced(source: Marked, translation: Marked) -> Marked:
    """Restore the spaces on both sides of an anchor, such as a picture. The model reads the two as one."""
    spaced = {
        mark
        for before, mark, after in zip(source, source[1:], source[2:], strict=False)
        if isinstance(mark, Anchor) and str(before).endswith(" ") and str(after).startswith(" ")
    }
    parts = list(translation)
    for index in range(1, len(parts) - 1):
        before, mark, after = parts[index - 1 : index + 2]
        between_prose = mark in spaced and isinstance(before, str) and isinstance(after, str)
        if between_prose and str(before).endswith(" ") != str(after).startswith(" "):
            parts[index - 1], parts[index + 1] = str(before).rstrip(" ") + " ", " " + str(after).lstrip(" ")
    return tuple(parts)


def worded_tags(content: Marked) -> set[int]:
    """The ids of the tags that enclose more than space and punctuation."""
    worded: set[int] = set()
    opened: list[int] = []
    for part in content:
        if isinstance(part, Open):
            opened.append(part.id)
        elif isinstance(part, Close):
            opened.pop()
        elif not isinstance(part, str) or any(map(str.isalnum, part)):
            worded.update(opened)
    return worded


def visible(parts: Sequence[Inline]) -> str:
    """The prose without its marks, but with `OBJECT` for each Verbatim."""
    shown = (part for part in parts if isinstance(part, str | Verbatim))
    return "".join(part if isinstance(part, str) else OBJECT for part in shown)


def _gaps_near(text: str, places: Sequence[float]) -> list[tuple[int, int]]:
    """The span of a different gap between words near each of `places`. A short `text` gives fewer."""
    gaps = [match.span() for match in _GAP.finditer(text) if match["gap"] is not None]
    if len(gaps) <= len(places):
        return gaps
    chosen, first = [], 0
    for number, place in enumerate(places):
        last = len(gaps) - (len(places) - number)  # Each later place needs a gap of its own.
        index = bisect_left(gaps, place, first, last, key=lambda gap: gap[1])
        if index > first and place - gaps[index - 1][1] < gaps[index][0] - place:
            index -= 1
        chosen.append(gaps[index])
        first = index + 1
    return chosen


def cut(parts: Sequence[Inline], places: Sequence[float]) -> list[Marked]:
    """Cut between words near `places`, which are offsets in the `visible` text. A tag may span a cut."""
    atoms = [atom for part in parts for atom in (part if isinstance(part, str) else [part])]
    shown = [index for index, atom in enumerate(atoms) if isinstance(atom, str | Verbatim)]
    pieces: list[Marked] = []
    carried: list[Inline] = []
    position = 0
    for start, stop in _gaps_near(visible(parts), places):
        end, following = shown[start - 1] + 1, shown[stop]
        marks = [atom for atom in atoms[end:following] if not isinstance(atom, str)]
        closing = list(takewhile(lambda mark: isinstance(mark, Close), marks))
        pieces.append(joined([*carried, *atoms[position:end], *closing]))
        carried, position = [*marks[len(closing) :]], following
    return [*pieces, joined([*carried, *atoms[position:]])]


def wrap(parts: Sequence[Inline], count: int) -> list[Marked]:
    """Break marked prose into at most `count` lines of about equal length."""
    if count == 1:
        return [joined(parts)]
    length = len(visible(parts))
    return cut(parts, [length * line / count for line in range(1, count)])


def self_contained(pieces: Sequence[Marked]) -> list[Marked]:
    """Close each tag that is open at the end of a piece, and open it again in the next piece."""
    whole: list[Marked] = []
    stack: list[Open] = []
    for piece in pieces:
        reopened = tuple(stack)
        for part in piece:
            if isinstance(part, Open):
                stack.append(part)
            elif isinstance(part, Close):
                stack.pop()
        whole.append((*reopened, *piece, *(Close(tag.id) for tag in reversed(stack))))
    return whole


class MarkTable:
    """Makes the marks of text whose tags need not balance, such as a cue, and keeps each mark's source."""

    def __init__(self) -> None:
        self._text: dict[Inline, str] = {}

    def __getitem__(self, mark: Inline) -> str:
        return self._text[mark]

    def add(self, kind: Callable[[int], Anchor | Verbatim], text: str) -> Inline:
        mark = kind(len(self._text))
        self._text[mark] = text
        return mark

    def pair(self, tags: Mapping[int, str]) -> dict[int, Inline]:
        """Make an Open or a Close for each tag that has a partner. Both mappings are keyed by position."""
        marks: dict[int, Inline] = {}
        for start, end in paired_tags(tags):
            number = len(self._text)
            marks[start], marks[end] = Open(number), Close(number)
            self._text |= {marks[start]: tags[start], marks[end]: tags[end]}
        return marks


def paired_tags(tags: Mapping[int, str]) -> Iterator[tuple[int, int]]:
    """The keys of each start tag and its end tag. A tag that is left open inside a pair gets no partner."""
    stack: list[tuple[str, int]] = []
    unclosed: Counter[str] = Counter()
    for position, tag in tags.items():
        if not (match := _TAG_NAME.fullmatch(tag)):
            continue
        name = match[2].lower()
        if not match[1]:
            stack.append((name, position))
            unclosed[name] += 1
            continue
        while unclosed[name]:
            other, start = stack.pop()
            unclosed[other] -= 1
            if other == name:
                yield start, position
                break
