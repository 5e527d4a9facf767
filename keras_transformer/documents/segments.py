"""What every document format has in common: segments of prose with inline markup, and how they are put back.

A format says only what kind of thing each bit of markup is. It keeps the markup itself, and finds it again by
its `id`, which is unique within a segment. Open and Close share one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol

from keras_transformer.errors import UserError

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
    """A point that is no word of the sentence, such as a footnote mark, a line break or a time stamp."""

    id: int


@dataclass(frozen=True)
class Verbatim:
    """A part of the sentence that is never translated, such as code or a variable."""

    id: int
    is_count: bool = False  # see `is_count`


# A string is prose as a reader sees it, with no entities or escapes. The format escapes it when it writes.
Inline = str | Open | Close | Anchor | Verbatim
Marked = tuple[Inline, ...]  # its tags nest, and it has no empty string and no two strings in a row


class Segment(NamedTuple):
    """Prose that is translated as a whole: a paragraph, a cell, a message. It may have several sentences."""

    line: int  # where it begins, for messages; in a format without lines, the paragraph's number
    content: Marked


class DeclaredLanguages(NamedTuple):
    """The languages that a document says it is in, and is to be translated into."""

    source: str | None = None
    target: str | None = None


class NeedsLanguage(UserError):
    """A sound document that can be written only once its target language is known."""


class Document(Protocol):
    """A file in memory, taken apart into what is translated and what is not."""

    segments: Sequence[Segment]

    def render(self, translations: Sequence[Marked | None]) -> str | bytes:
        """The file with each segment's translation in its place. None leaves a segment as it is.

        A translation has each of its segment's marks exactly once, and inside the same tags, though marks
        may have changed places. Its prose may hold any character.
        """


def is_count(placeholder: str) -> bool:
    """Whether it plainly stands for a number of things, as `%d`, `{count}` and ICU's `#` do."""
    return bool(_COUNT.fullmatch(placeholder))


def joined(parts: Sequence[Inline]) -> Marked:
    """`parts`, with neighbouring strings joined and empty ones left out."""
    content: list[Inline] = []
    for is_prose, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        content += filter(None, ["".join(map(str, run))]) if is_prose else run
    return tuple(content)


def respaced(source: Marked, translation: Marked) -> Marked:
    """The model reads two spaces as one. An anchor with one on each side, such as a picture, keeps both."""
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
    """The tags that are around more than space and punctuation."""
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
