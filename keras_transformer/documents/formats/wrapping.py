"""Cutting marked prose into lines, for formats that wrap a sentence or share it between cues."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import takewhile

from keras_transformer.documents.segments import Close, Inline, Marked, Open, Verbatim, joined

Gap = tuple[int, int]  # where the spaces between two words start and stop in `visible` text; it may be empty

_UNSPACED = "\u3041-\u30fa\u3400-\u9fff"  # kana and Han, where a line may end after any character
_GAP = re.compile(
    r"\{[^{}]{0,200}\}|`[^`]{0,200}`"  # a placeholder or code is not cut
    r"|(?P<gap>(?<=\S) ++(?=[^\s\-–—!?:;,.%»])"  # nor does a line start with a sign, or seem a new speaker's
    rf"|(?<=[{_UNSPACED}、。，])(?=[{_UNSPACED}]))"
)


def visible(parts: Sequence[Inline]) -> str:
    """The prose, with one character for each Verbatim."""
    return "".join(
        part if isinstance(part, str) else "\ufffc" for part in parts if isinstance(part, str | Verbatim)
    )


def gaps_near(text: str, places: Sequence[float]) -> list[Gap]:
    """A gap near each of `places`, in order and none twice. Fewer if `text` has too few words."""
    gaps = [match.span() for match in _GAP.finditer(text) if match["gap"] is not None]
    if len(gaps) <= len(places):
        return gaps
    chosen, first = [], 0
    for number, place in enumerate(places):
        last = len(gaps) - (len(places) - number)  # the later places need a gap each
        index = bisect_left(gaps, place, first, last, key=lambda gap: gap[1])
        if index > first and place - gaps[index - 1][1] < gaps[index][0] - place:
            index -= 1
        chosen.append(gaps[index])
        first = index + 1
    return chosen


def cut(parts: Sequence[Inline], gaps: Sequence[Gap]) -> list[Marked]:
    """The pieces between `gaps`. A tag may open in one piece and close in another."""
    atoms = [atom for part in parts for atom in (part if isinstance(part, str) else [part])]
    shown = [index for index, atom in enumerate(atoms) if isinstance(atom, str | Verbatim)]
    pieces: list[Marked] = []
    carried: list[Inline] = []
    position = 0
    for start, stop in gaps:
        end, following = shown[start - 1] + 1, shown[stop]
        marks = [atom for atom in atoms[end:following] if not isinstance(atom, str)]
        closing = list(takewhile(lambda mark: isinstance(mark, Close), marks))
        pieces.append(joined([*carried, *atoms[position:end], *closing]))
        carried, position = [*marks[len(closing) :]], following
    return [*pieces, joined([*carried, *atoms[position:]])]


def wrap(parts: Sequence[Inline], count: int) -> list[Marked]:
    """Up to `count` lines of about equal length."""
    if count == 1:
        return [joined(parts)]
    text = visible(parts)
    return cut(parts, gaps_near(text, [len(text) * line / count for line in range(1, count)]))


def self_contained(pieces: Sequence[Marked]) -> list[Marked]:
    """`pieces`, with a tag that runs from one into the next closed and opened again."""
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
