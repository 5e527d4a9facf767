"""The markup that any catalogue's messages may hold as plain text: Markdown, BBCode, colours and escapes.

A format first finds its own syntax. This turns what is left into marks too, and back into text afterwards.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from keras_transformer.documents.formats.access_keys import find_key, with_key
from keras_transformer.documents.markup.placeholders import COPIED
from keras_transformer.documents.segments import (
    OBJECT,
    Anchor,
    Close,
    Inline,
    Marked,
    Open,
    Verbatim,
    has_letters,
    joined,
    visible,
)

BLOCK = re.compile(r"p|div|[uod]l|li|d[dt]|h[1-6r]|table|t[dhr]|t(?:head|body)|blockquote|section|figure")
ICON = re.compile(r"(?:[\w-]+[-_])?icon")  # an element whose text names a picture
_BLOCK_TAG = re.compile(rf"</?(?:{BLOCK.pattern})[\s/>]", re.IGNORECASE)

_TAG = "\ud801"  # holds the place of a format's tag or anchor, since decoded text has no lone surrogate
_MARKUP = re.compile(
    r"""
      (?P<code> `[^`\n]{1,200}` | (?<![^\s"'“‘(])\\[nrt](?=[\s"'”’),.]) )
    | (?P<sign>\*\*\*?|~~|(?<![\w*])\*)(?=[^\s*.])
      (?P<stressed>[^\n]{1,500}?)(?<=[^\s*])(?P=sign)(?!(?<!\*\*)(?<=\*)\w)
    | !?\[(?P<linked>[^\[\]\n]{1,500})\]\((?:[^()\s]|\([^()\s]*\)){1,2000}(?:\ "[^"]*")?\)
    | \[(?P<name>[a-zA-Z]\w{0,20})(?:[=\ ][^\[\]]{0,500})?\](?P<enclosed>.{0,2000}?)\[/(?P=name)\]
    | (?P<colour> (?:§[a-fk-or] | §\d(?=[^\W\d]{2}|§) | \x1b\[[\d;]*m)+ )
    | (?P<escape> (?:\\[nrt])+ )
    """,
    re.VERBOSE | re.DOTALL,
)
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\|\\\\|\w\\[^\Wnrt]")
_SYNTAX = "*[]\\§`"  # A translation that lacks one of these has broken some markup that we do not know.
_MAX_DEPTH = 8


def is_block_tag(tag: str) -> bool:
    return bool(_BLOCK_TAG.match(tag))


class MessageText:
    """A message, whose `content` is `given` with marks for the markup in its prose.

    `blocks` are the marks of `given` that no sentence crosses. `markers` are those of the catalogue's access
    keys, unless the format has taken the key out itself.
    """

    def __init__(self, given: Marked, blocks: Collection[Inline] = (), markers: Collection[str] = ()) -> None:
        self._blocks = blocks
        self._sources: dict[Inline, Marked] = {}
        self._breaks: list[Marked] = []  # what each newline of the content stands for
        self._spaced: set[Inline] = set()  # the line wraps that were given a space
        self._key = ""
        self._numbers = itertools.count(max((p.id for p in given if not isinstance(p, str)), default=-1) + 1)
        atoms = [atom for part in given for atom in (part if isinstance(part, str) else [part])]
        text = "".join(
            a if isinstance(a, str) else OBJECT if isinstance(a, Verbatim) else _TAG for a in atoms
        )
        place = find_key(re.sub(f"[{_TAG}{OBJECT}]", ">", text), markers) if markers else None
        if place is not None and text[place] in markers and text.count(text[place]) == 1:
            self._key = text[place : place + 2]
            text, atoms = text[:place] + text[place + 1 :], atoms[:place] + atoms[place + 1 :]
        # The star of %-*s is no markup. An address is left to be seen, since it may end a link.
        self._text = COPIED.sub(lambda one: one[0] if one[0][0] == "h" else OBJECT * len(one[0]), text)
        self._atoms = atoms
        self._has_escapes = not _WINDOWS_PATH.search(text)
        self.content = joined(self._parts(0, len(text), 0))
        self._atoms = []

    def fits(self, translation: Marked) -> bool:
        old, new = visible(self.content), visible(translation)
        if any(one != ("\n",) for one in self._breaks) and new.count("\n") != len(self._breaks):
            return False
        if self._key and self._key[0] in new:
            return False
        return all(new.count(sign) >= old.count(sign) for sign in _SYNTAX)

    def restored(self, translation: Marked) -> Marked:
        """A translation that `fits`, with only the format's own marks."""
        parts = with_key(translation, self._key) if self._key else list(translation)
        for place, part in enumerate(parts):
            if part in self._spaced:
                if place and isinstance(before := parts[place - 1], str):
                    parts[place - 1] = before.removesuffix(" ")
                if place + 1 < len(parts) and isinstance(after := parts[place + 1], str):
                    parts[place + 1] = after.removeprefix(" ")
        breaks = iter(self._breaks)
        restored: list[Inline] = []
        for part in parts:
            if isinstance(part, str):
                first, *others = part.split("\n")
                restored.append(first)
                for line in others:
                    restored += [*next(breaks, ("\n",)), line]
            else:
                restored += self._sources.get(part, (part,))
        return joined(restored)

    def _parts(self, start: int, end: int, depth: int) -> Iterator[Inline]:
        for match in _MARKUP.finditer(self._text, start, end) if depth < _MAX_DEPTH else ():
            inner = next((name for name in ("stressed", "linked", "enclosed") if match[name] is not None), "")
            first, last = match.span(inner) if inner else (match.end(), match.end())
            edges = self._text[match.start() : first] + self._text[last : match.end()]
            if _TAG in edges or not _is_balanced(self._atoms[first:last]):
                continue
            if match["escape"] and not self._has_escapes:
                continue
            yield from self._prose(start, match.start())
            number, start = next(self._numbers), match.end()
            if inner:
                yield self._mark(Open(number), match.start(), first)
                yield from self._parts(first, last, depth + 1)
                yield self._mark(Close(number), last, match.end())
            elif match["escape"]:
                yield from self._line_break(match, number)
            else:
                yield self._mark((Verbatim if match["code"] else Anchor)(number), *match.span())
        yield from self._prose(start, end)

    def _mark(self, mark: Inline, start: int, end: int) -> Inline:
        self._sources[mark] = joined(self._atoms[start:end])
        return mark

    def _line_break(self, escape: re.Match[str], number: int) -> Iterator[Inline]:
        """A written \\n ends a line, unless it wraps a sentence: between a word and a small letter."""
        before, after = (
            self._text[max(escape.start() - 2, 0) : escape.start()],
            self._text[escape.end() : escape.end() + 1],
        )
        if escape[0] == "\\n" and before.rstrip(" ")[-1:].isalnum() and after.islower():
            if not before.endswith(" "):
                self._spaced.add(Anchor(number))
                yield " "
            yield self._mark(Anchor(number), *escape.span())
        else:
            self._breaks.append((escape[0],))
            yield "\n"

    def _prose(self, start: int, end: int) -> Iterator[Inline]:
        """The atoms as they are, but each block of HTML begins a line, so that it is translated by itself."""
        for place, atom in enumerate(self._atoms[start:end], start):
            if atom == "\n":
                self._breaks.append(("\n",))
            if self._blocks and atom in self._blocks and self._divides(place):
                self._breaks.append(())
                yield from (atom, "\n") if isinstance(atom, Close) else ("\n", atom)
            else:
                yield atom

    def _divides(self, place: int) -> bool:
        """Whether this is the first block's tag between two texts."""
        earlier = (self._atoms[index] for index in range(place - 1, -1, -1))
        since = itertools.takewhile(lambda atom: atom not in self._blocks, earlier)
        has_text = any(
            isinstance(atom, Verbatim) or (isinstance(atom, str) and atom.strip()) for atom in since
        )
        return has_text and has_letters(self._text[place:])


def _is_balanced(atoms: Sequence[Inline]) -> bool:
    opened, closed = ({atom.id for atom in atoms if isinstance(atom, kind)} for kind in (Open, Close))
    return opened == closed
