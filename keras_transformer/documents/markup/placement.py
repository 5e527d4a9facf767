"""Putting a text's tags and anchors into its translation, given a word alignment.

The tags form a tree. Each divides its own span of the translation among its children, so the result always
nests, and every mark keeps its parent. Tags are placed first, and anchors then go between them and the words.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from keras_transformer.documents.markup.word_alignment import Evidence, Token, split_words
from keras_transformer.documents.segments import Anchor, Close, Open

Placed = tuple[int, Open | Close | Anchor]  # a mark, and its offset in a text

# A tag's span gains `_GAIN` for each word that is aligned to the tag, and loses `_PENALTY` for any other.
_GAIN = {Evidence.WEAK: -0.01, Evidence.MAIN: 1.0, Evidence.SAME: 1.5, Evidence.STAND_IN: 4.0}
_PENALTY = {Evidence.WEAK: 0.2, Evidence.MAIN: 0.8, Evidence.SAME: 1.2, Evidence.STAND_IN: 2.0}
_NEARBY = 3  # how many words on each side are candidates for a tag that has no aligned word
_MOST_SIGNS = 12  # the most punctuation marks between a tag and the next word of its sentence
_REACH = 12  # how many tokens an anchor may move from the first estimate of its place


@dataclass(eq=False)
class _Mark:
    """A tag or an anchor in the tree of marks. The root has no mark, and covers the whole text."""

    mark: Open | Anchor | None
    start: int  # in the source, as is `end`
    end: int
    children: list["_Mark"] = field(default_factory=list)
    own: range = range(0)  # its tokens in the source
    span: range = range(0)  # its tokens in the translation
    new_start: int = 0  # in the translation, as is `new_end`
    new_end: int = 0


class _Unit(NamedTuple):
    """What an anchor cannot split: a token of the translation, or a sibling tag with all its tokens."""

    start: int
    end: int
    origin: int  # its offset in the source
    words: int
    first: Token
    last: Token


def place_marks(
    marks: Sequence[Placed],
    source: Sequence[Token],
    target: Sequence[Token],
    lengths: tuple[int, int],
    pinned: Collection[int],
) -> list[Placed] | None:
    """The `marks` of the source, with their offsets in the translation and in their order there.

    Args:
        target: the translation's tokens, aligned to `source`.
        lengths: the characters in the source and in the translation.
        pinned: the starts of the target tokens that must stay inside exactly the tags that they were in.
            If their order in the translation allows no such tags, the result is None.
    """
    source, target = split_words(sorted({offset for offset, _ in marks}), source, target)
    starts = [token.start for token in source]
    root = _Mark(None, 0, lengths[0], span=range(len(target)), new_end=lengths[1])
    root.own, path = range(len(source)), [root]
    for offset, mark in marks:
        if isinstance(mark, Close):
            node = path.pop()
            node.end = offset
        else:
            node = _Mark(mark, offset, offset)
            path[-1].children.append(node)
            if isinstance(mark, Open):
                path.append(node)
        node.own = range(bisect_left(starts, node.start), bisect_left(starts, node.end))

    placed: list[Placed] = []
    waiting: list[_Mark | Placed] = [root]
    while waiting:
        item = waiting.pop()
        if not isinstance(item, _Mark):
            placed.append(item)
            continue
        if item.mark:
            placed.append((item.new_start, item.mark))
        if isinstance(item.mark, Open):
            waiting.append((item.new_end, Close(item.mark.id)))
        if item.children:
            if not _TagPlacer(item, source, target, pinned).place():
                return None
            _place_anchors(item, _units(item, source, target), source)
            waiting += sorted(item.children, key=lambda child: (child.new_start, child.new_end))[::-1]
    return placed


class _TagPlacer:
    """Gives each tag directly inside `parent` a `span`. A span grows from its best-aligned word."""

    def __init__(
        self, parent: _Mark, source: Sequence[Token], target: Sequence[Token], pinned: Collection[int]
    ) -> None:
        self._parent, self._source, self._target, self._pinned = parent, source, target, pinned
        self._tags = [child for child in parent.children if child.own]
        self._linked: dict[_Mark, list[int]] = {tag: [] for tag in self._tags}
        self._taken: set[int] = set()
        starts = [tag.start for tag in self._tags]
        for index in parent.span if starts else ():
            origin = target[index].origin.start
            tag = self._tags[bisect_right(starts, origin) - 1]
            if tag.start <= origin < tag.end:
                self._linked[tag].append(index)
            elif target[index].start in pinned:
                self._taken.add(index)

    def place(self) -> bool:
        """Set the spans. Returns False if no spans can keep the pinned tokens in their tags."""
        if len(self._tags) == 1 and self._tags[0].own == self._parent.own:
            self._tags[0].span = self._parent.span
            return True
        for tag, linked in self._linked.items():
            if pins := [index for index in linked if self._target[index].start in self._pinned]:
                if not self._taken.isdisjoint(range(pins[0], pins[-1] + 1)):
                    return False
                self._take(tag, pins[0], pins[-1])
        for tag in self._tags:
            if not tag.span:
                self._seed_from_links(tag)
        self._seed_from_neighbours([tag for tag in self._tags if not tag.span])
        placed = sorted((tag for tag in self._tags if tag.span), key=lambda tag: tag.span.start)
        for tag in placed:
            self._grow(tag)
        if self._words(self._parent) == sum(map(self._words, self._tags)):
            self._take_the_rest(placed)
        for step in (1, -1):
            for tag in placed:
                self._take_punctuation(tag, step)
        return True

    def _words(self, node: _Mark) -> int:
        """How many words `node` holds in the source."""
        return sum(self._source[index].is_word for index in node.own)

    def _take(self, tag: _Mark, *indices: int) -> None:
        """Extend the span of `tag` over the tokens at `indices`."""
        ends = [*indices, *tag.span[:1], *tag.span[-1:]]
        tag.span = range(min(ends), max(ends) + 1)
        self._taken.update(tag.span)

    def _free(self, tag: _Mark, step: int) -> range:
        """The tokens next to `tag` that no tag has taken, going right for a `step` of 1 and left for -1."""
        start = stop = tag.span.stop if step > 0 else tag.span.start - 1
        while stop in self._parent.span and stop not in self._taken:
            stop += step
        return range(start, stop, step)

    def _seed_from_links(self, tag: _Mark) -> None:
        """Take the best-aligned word in the best run of words that are linked to the tag."""
        has_words = self._words(tag) > 0
        linked = [
            index
            for index in self._linked[tag]
            if index not in self._taken
            and (self._target[index].is_word if has_words else self._target[index].evidence >= Evidence.SAME)
        ]
        runs: list[list[int]] = []
        for index in linked:
            if not runs or any(self._target[between].is_word for between in range(runs[-1][-1] + 1, index)):
                runs.append([])
            runs[-1].append(index)
        if runs:
            best = max(runs, key=lambda run: sum(_gain(self._target[index]) for index in run))
            self._take(tag, max(best, key=lambda index: self._target[index].evidence))

    def _seed_from_neighbours(self, tags: list[_Mark]) -> None:
        """Seed the tags that have no link. Their word is usually part of a neighbour's, as in a compound."""
        target = self._target
        words = [index for index in self._parent.span if target[index].is_word] if tags else []
        if len(words) < len(self._tags):  # There are too few words to give each tag one.
            return
        words.sort(key=lambda index: target[index].origin.start)
        origins = [target[index].origin.start for index in words]
        for tag in tags:
            if not self._words(tag) or self._is_an_ending(tag):
                continue
            own, middle = self._source[tag.own.start], bisect_left(origins, tag.start)
            nearby = [
                index
                for index in words[max(middle - _NEARBY, 0) : middle + _NEARBY]
                if index not in self._taken
                and target[index].evidence < Evidence.SAME
                and target[index].origin.sentence == own.sentence
            ]
            if nearby:
                self._take(tag, max(nearby, key=lambda index: _compound_score(target[index], own, tag)))

    def _is_an_ending(self, tag: _Mark) -> bool:
        """Whether it holds just a word's ending, as in 1<sup>st</sup>. No other word should get it."""
        before = self._source[tag.own.start - 1]
        short = tag.end - tag.start <= 2 and self._source[tag.own.start].text.isascii()
        return short and before.is_word and before.end == tag.start

    def _grow(self, tag: _Mark) -> None:
        """Extend the span in each direction, to the word at which the total gain is highest."""
        linked, whole = set(self._linked[tag]), self._is_whole_sentences(tag)
        for step in (1, -1):
            total = best = 0.0
            reach = []
            for index in self._free(tag, step):
                token = self._target[index]
                if not token.is_word:
                    continue
                if index not in linked:
                    total -= _PENALTY[token.evidence]
                else:
                    total += 1 if whole else _gain(token)
                if total > best:
                    best, reach = total, [index]
            self._take(tag, *reach)

    def _is_whole_sentences(self, tag: _Mark) -> bool:
        """Whether the tag holds all the words of its first and last sentence."""
        for edge, step in ((tag.own[0], -1), (tag.own[-1], 1)):
            for index in range(edge + step, edge + step * _MOST_SIGNS, step):
                if not 0 <= index < len(self._source):
                    break
                token = self._source[index]
                if token.is_word and token.sentence == self._source[edge].sentence:
                    return False
        return True

    def _take_the_rest(self, placed: list[_Mark]) -> None:
        """Give the remaining words to the tags. This is for a source whose words are all inside tags."""
        for tag, step in [*((tag, -1) for tag in placed), *((tag, 1) for tag in placed)]:
            free = self._free(tag, step)
            if words := [index for index in free if self._target[index].is_word]:
                before = (
                    self._target[free[-1] - 1] if step < 0 and free[-1] > self._parent.span.start else None
                )
                # Words that end the sentence of the tag before are left to that one.
                if before and before.sentence != self._target[tag.span.start].sentence:
                    words = [index for index in words if self._target[index].sentence != before.sentence]
                self._take(tag, *words)

    def _take_punctuation(self, tag: _Mark, step: int) -> None:
        """Add the punctuation beside the span if the tag has some at that end, or holds whole sentences."""
        signs = []
        for index in tag.own[::-step]:
            if self._source[index].is_word:
                break
            signs.append(self._source[index])
        texts = {sign.text for sign in signs}
        outside = tag.own[-1] + 1 if step > 0 else tag.own[0] - 1
        edge = self._source[outside - step]
        beyond = self._source[outside] if 0 <= outside < len(self._source) else None
        unlimited = self._is_whole_sentences(tag) and not (beyond and beyond.sentence == edge.sentence)
        for index in tag.span[::-step]:  # Punctuation that the span already has is not added again.
            if self._target[index].is_word or not signs:
                break
            signs.pop()
        reach = []
        for count, index in enumerate(self._free(tag, step)):
            token, inner = self._target[index], self._target[index - step]
            touches = token.start == inner.end or token.end == inner.start
            wanted = (touches or token.text in texts) if count < len(signs) else (touches and unlimited)
            if token.is_word or not wanted:
                break
            reach = [index]
        self._take(tag, *reach)


def _gain(token: Token) -> float:
    """A short word that is linked to a longer one gains less: it is often an article before that word."""
    doubtful = token.evidence is Evidence.MAIN and 1 < len(token.text) < min(4, len(token.origin.text))
    return _GAIN[token.evidence] * (0.7 if doubtful else 1)


def _compound_score(token: Token, word: Token, tag: _Mark) -> float:
    """How likely `token`, which is linked to a neighbour of `word`, also translates `word`."""
    origin = token.origin
    distance = max(origin.start - tag.end, tag.start - origin.end, 0)
    contains = len(word.text) > 2 and word.text.casefold() in token.text.casefold()
    surplus = min(len(token.text) - len(origin.text), len(word.text) + 2)
    return (
        20 * contains + surplus + 3 * (token.evidence is Evidence.WEAK) - 6 * (distance > 1) - distance / 10
    )


def _units(parent: _Mark, source: Sequence[Token], target: Sequence[Token]) -> list[_Unit]:
    """The units in `parent`. Also sets each placed tag's offsets, keeping the space inside its ends."""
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


def _place_anchors(parent: _Mark, units: list[_Unit], source: Sequence[Token]) -> None:
    """Put the anchors, and the tags that got no words, between the units, in the order that they had."""
    points = [child for child in parent.children if not child.span]
    # For a source token that follows a tag, the space before it starts at that tag.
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


def _cuts(points: list[_Mark], parent: _Mark, units: list[_Unit], source: Sequence[Token]) -> Iterator[int]:
    """For each of `points`, the marks that have no words, how many units come before it.

    Anchors divide the source's words into groups, such as cues. Each group gets a word, if there are enough.
    """
    worded = [index for index, unit in enumerate(units) if unit.words]
    origins = sorted(units[index].origin for index in worded)
    counts = list(accumulate((source[index].is_word for index in parent.own), initial=0))
    dividers: dict[int, _Mark] = {}  # by the number of words before them
    for point in points:
        words = counts[point.own.start - parent.own.start]
        inside = isinstance(point.mark, Anchor) and 0 < words < counts[-1]
        # A lone anchor that touches its word is a footnote mark, which follows that word anywhere.
        if inside and (len(points) > 1 or source[point.own.start - 1].end < point.start):
            dividers.setdefault(words, point)
    waiting, cut, given = set(dividers.values()), 0, 0  # `given` counts the words of the earlier groups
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


def _best_cut(point: _Mark, units: list[_Unit], choices: range, before: Token, after: Token) -> int:
    """The cut that leaves the fewest words on the wrong side, and is most like that in the source."""
    costs, wrong = {}, 0.0
    for cut in choices:
        left = units[cut - 1] if cut else None
        right = units[cut] if cut < len(units) else None
        if left and cut > choices.start:
            weight = left.words if left.last.evidence or left.words > 1 else left.words / 2
            wrong += weight if left.origin >= point.start else -weight
        cost = wrong
        if left and right and left.last.end == right.first.start:
            # Nothing comes between a word and its comma, or into a hyphenated word, unless it did before.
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
