"""Where the marks with no words of their own go in a translation, once the tags beside them have theirs."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from keras_transformer.documents.markup.word_alignment import Token
from keras_transformer.documents.segments import Anchor, Open

_REACH = 12  # words and signs on each side of its first estimate, among which an anchor looks


@dataclass(eq=False)
class Node:
    """A tag, an anchor, or with no mark the whole text."""

    mark: Open | Anchor | None
    start: int  # in the source, as is `end`
    end: int
    children: list["Node"] = field(default_factory=list)
    own: range = range(0)  # its tokens in the source
    span: range = range(0)  # its tokens in the translation
    new_start: int = 0
    new_end: int = 0


class _Unit(NamedTuple):
    """What an anchor cannot split: a token, or a tag beside it with all its tokens."""

    start: int
    end: int
    origin: int
    words: int
    first: Token
    last: Token


def set_offsets(parent: Node, source: Sequence[Token], target: Sequence[Token]) -> None:
    """Set `new_start` and `new_end` of each child of `parent`. The tags among them have their `span`."""
    _place_points(parent, _units(parent, source, target), source)


def _units(parent: Node, source: Sequence[Token], target: Sequence[Token]) -> list[_Unit]:
    """Set the offsets of the tags that have a span, each with the space that it had inside its ends."""
    tags = {child.span.start: child for child in parent.children if child.span}
    units: list[_Unit] = []
    index = parent.span.start
    while index < parent.span.stop:
        first = target[index]
        if not (tag := tags.get(index)):
            units.append(_Unit(first.start, first.end, first.origin.start, first.is_word, first, first))
            index += 1
            continue
        index = tag.span.stop
        last = target[index - 1]
        lowest = units[-1].end if units else parent.new_start
        highest = target[index].start if index < parent.span.stop else parent.new_end
        tag.new_start = max(first.start - (source[tag.own[0]].start - tag.start), lowest)
        tag.new_end = min(last.end + (tag.end - source[tag.own[-1]].end), highest)
        words = sum(target[inner].is_word for inner in tag.span)
        units.append(_Unit(tag.new_start, tag.new_end, tag.start, words, first, last))
    return units


def _place_points(parent: Node, units: list[_Unit], source: Sequence[Token]) -> None:
    """Put the anchors, and the tags that got no words, between the units, in the order that they had."""
    points = [child for child in parent.children if not child.span]
    # Where the space before a source token starts, if that is at a tag.
    after_tags = {tag.own.stop: tag.end for tag in parent.children if tag.span}
    after_tags[parent.own.start] = parent.start
    offset = parent.new_start
    for point, cut in zip(points, _cuts(points, parent, units, source), strict=True):
        start = units[cut - 1].end if cut else parent.new_start
        end = units[cut].start if cut < len(units) else parent.new_end
        index = point.own.start
        space_before = point.start - (after_tags[index] if index in after_tags else source[index - 1].end)
        point.new_start = max(offset, min(start + max(space_before, 0), end))
        space_inside = 0 if point.own else point.end - point.start
        point.new_end = offset = min(point.new_start + space_inside, end)


def _cuts(points: list[Node], parent: Node, units: list[_Unit], source: Sequence[Token]) -> Iterator[int]:
    """For each point, how many units come before it.

    Anchors divide the source's words into stretches, such as cues. As far as words suffice, each gets one.
    """
    worded = [index for index, unit in enumerate(units) if unit.words]
    origins = sorted(units[index].origin for index in worded)
    counts = list(accumulate((source[index].is_word for index in parent.own), initial=0))
    dividers: dict[int, Node] = {}  # by the number of words before them
    for point in points:
        words = counts[point.own.start - parent.own.start]
        inside = isinstance(point.mark, Anchor) and 0 < words < counts[-1]
        # A lone anchor that touches its word is a footnote mark, which follows that word anywhere.
        if inside and (len(points) > 1 or source[point.own.start - 1].end < point.start):
            dividers.setdefault(words, point)
    waiting, cut, given = set(dividers.values()), 0, 0  # `given` counts the words of the earlier stretches
    for point in points:
        lowest, highest, rank = cut, len(units), bisect_left(origins, point.start)
        suffice = len(worded) - given > len(waiting)
        if point in waiting and given < len(worded) and (suffice or rank > given):
            lowest = max(cut, worded[given] + 1)
        if waiting and worded:
            highest = max(lowest, worded[-len(waiting) if suffice else -1])
        if point.own.start == parent.own.stop:
            cut = len(units)
        elif point.own.start > parent.own.start:
            estimate = min(max(worded[rank - 1] + 1 if rank else 0, lowest), highest)
            choices = range(max(estimate - _REACH, lowest), min(estimate + _REACH, highest) + 1)
            cut = _best_cut(point, units, choices, source[point.own.start - 1], source[point.own.start])
        if point in waiting:
            waiting.remove(point)
            given = bisect_left(worded, cut)
        yield cut


def _best_cut(point: Node, units: list[_Unit], choices: range, before: Token, after: Token) -> int:
    """The place that leaves the fewest words on the wrong side, and is most like that in the source."""
    costs, wrong = {}, 0.0
    for cut in choices:
        left = units[cut - 1] if cut else None
        right = units[cut] if cut < len(units) else None
        if left and cut > choices.start:
            weight = left.words if left.last.evidence or left.words > 1 else left.words / 2
            wrong += weight if left.origin >= point.start else -weight
        cost = wrong
        if left and right and left.last.end == right.first.start:
            # Nothing comes between a word and its sign, or into a hyphenated word, unless it did before.
            same_kinds = (left.last.is_word, right.first.is_word) == (before.is_word, after.is_word)
            cost += 0 if before.end == after.start and same_kinds else 4
        if left and left.last.origin is before and left.last.evidence:
            cost -= 6 if before.end == point.start else 0.5
        if right and right.first.origin is after and right.first.evidence:
            cost -= 0.5
        if left and not left.last.is_word and not before.is_word:
            cost -= 0.75
        costs[cut] = cost
    return min(costs, key=costs.__getitem__)
