"""Putting a text's tags and anchors into its translation, given which words correspond.

The tags are a tree. Each shares out its own stretch of the translation among its children, so the result
always nests, and every mark keeps its parent.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from itertools import takewhile

from keras_transformer.documents.markup.anchors import Node, set_offsets
from keras_transformer.documents.markup.word_alignment import Evidence, Token
from keras_transformer.documents.segments import Anchor, Close, Open

Placed = tuple[int, Open | Close | Anchor]  # a mark, and its offset in a text

# What a tag gains by taking in a word of its own. Any other word costs `_STRANGER`.
_GAIN = {Evidence.SPARE: -0.01, Evidence.MAIN: 1.0, Evidence.SAME: 1.5, Evidence.FIXED: 4.0}
_STRANGER = {Evidence.SPARE: 0.2, Evidence.MAIN: 0.8, Evidence.SAME: 1.2, Evidence.FIXED: 2.0}
_NEARBY = 3  # words on each side, among which a tag looks if none is linked to it
_MOST_SIGNS = 12  # in a row, between a tag and the next word of its sentence


def place(
    marks: Sequence[Placed],
    source: Sequence[Token],
    target: Sequence[Token],
    lengths: tuple[int, int],
    pinned: Collection[int],
) -> list[Placed] | None:
    """The `marks` of the source, with their offsets in the translation and in their order there.

    Args:
        target: linked to `source`.
        lengths: of the two texts.
        pinned: the starts of the target tokens that must stay inside exactly the tags that they were in.
            If their order in the translation allows no such tags, the result is None.
    """
    source, target = _split_words(marks, source, target)
    starts = [token.start for token in source]
    root = Node(None, 0, lengths[0], span=range(len(target)), new_end=lengths[1])
    root.own, path = range(len(source)), [root]
    for offset, mark in marks:
        if isinstance(mark, Close):
            node = path.pop()
            node.end = offset
        else:
            node = Node(mark, offset, offset)
            path[-1].children.append(node)
            if isinstance(mark, Open):
                path.append(node)
        node.own = range(bisect_left(starts, node.start), bisect_left(starts, node.end))

    placed: list[Placed] = []
    waiting: list[Node | Placed] = [root]
    while waiting:
        item = waiting.pop()
        if not isinstance(item, Node):
            placed.append(item)
            continue
        if item.mark:
            placed.append((item.new_start, item.mark))
        if isinstance(item.mark, Open):
            waiting.append((item.new_end, Close(item.mark.id)))
        if item.children:
            if not _Tags(item, source, target, pinned).place():
                return None
            set_offsets(item, source, target)
            waiting += sorted(item.children, key=lambda child: (child.new_start, child.new_end))[::-1]
    return placed


def _split_words(
    marks: Sequence[Placed], source: Sequence[Token], target: Sequence[Token]
) -> tuple[list[Token], list[Token]]:
    """Cut each word with a mark inside, such as CO<sub>2</sub>, and its translation where that matches."""
    offsets = sorted({offset for offset, _ in marks})
    parts = {
        token: _cut(token, offsets[bisect_right(offsets, token.start) : bisect_left(offsets, token.end)])
        for token in source
    }
    result: list[Token] = []
    for token in target:
        word, own = token.origin, parts[token.origin]
        if len(own) == 1:
            result.append(token)
            continue
        # Without a match, the word goes with its stem: its number, or else its longest part.
        stem = own[0] if word.text[0].isdigit() else max(own, key=lambda part: len(part.text))
        head = _in_common(word.text, token.text)
        tail = _in_common(word.text[::-1], token.text[::-1])
        head = max(head, int(token.evidence > Evidence.SPARE))  # a drop cap or an access key
        before = [part for part in own if part.start < stem.start and part.end - word.start <= head]
        after = [part for part in own if part.start > stem.start and word.end - part.start <= tail]
        cuts = [token.start + part.end - word.start for part in before]
        cuts += [token.end - (word.end - part.start) for part in after]
        if cuts != sorted({cut for cut in cuts if token.start < cut < token.end}):
            before, after, cuts = [], [], []
        for piece, origin in zip(_cut(token, cuts), [*before, stem, *after], strict=True):
            piece.origin, piece.evidence = origin, token.evidence
            result.append(piece)
    return [part for own in parts.values() for part in own], result


def _in_common(one: str, other: str) -> int:
    """How many letters the two begin with, whatever their case."""
    return sum(takewhile(bool, (a.lower() == b.lower() for a, b in zip(one, other, strict=False))))


def _cut(token: Token, offsets: list[int]) -> list[Token]:
    if not offsets:
        return [token]
    return [
        Token(token.text[start - token.start : end - token.start], start, token.is_word, token.sentence)
        for start, end in zip([token.start, *offsets], [*offsets, token.end], strict=True)
    ]


class _Tags:
    """Gives each tag directly inside `parent` a `span`. Each starts from its surest word, and then grows."""

    def __init__(
        self, parent: Node, source: Sequence[Token], target: Sequence[Token], pinned: Collection[int]
    ) -> None:
        self._parent, self._source, self._target, self._pinned = parent, source, target, pinned
        self._tags = [child for child in parent.children if child.own]
        self._hits: dict[Node, list[int]] = {tag: [] for tag in self._tags}
        self._taken: set[int] = set()
        starts = [tag.start for tag in self._tags]
        for index in parent.span if starts else ():
            origin = target[index].origin.start
            tag = self._tags[bisect_right(starts, origin) - 1]
            if tag.start <= origin < tag.end:
                self._hits[tag].append(index)
            elif target[index].start in pinned:
                self._taken.add(index)

    def place(self) -> bool:
        """False if the pinned tokens are in an order that no tags fit."""
        if len(self._tags) == 1 and self._tags[0].own == self._parent.own:
            self._tags[0].span = self._parent.span
            return True
        for tag, hits in self._hits.items():
            if pins := [index for index in hits if self._target[index].start in self._pinned]:
                if not self._taken.isdisjoint(range(pins[0], pins[-1] + 1)):
                    return False
                self._take(tag, pins[0], pins[-1])
        for tag in self._tags:
            if not tag.span:
                self._start_from_a_hit(tag)
        self._start_from_neighbours([tag for tag in self._tags if not tag.span])
        placed = sorted((tag for tag in self._tags if tag.span), key=lambda tag: tag.span.start)
        for tag in placed:
            self._grow(tag)
        if self._words(self._parent) == sum(map(self._words, self._tags)):
            self._take_the_rest(placed)
        for step in (1, -1):
            for tag in placed:
                self._take_punctuation(tag, step)
        return True

    def _words(self, node: Node) -> int:
        return sum(self._source[index].is_word for index in node.own)

    def _take(self, tag: Node, *indices: int) -> None:
        ends = [*indices, *tag.span[:1], *tag.span[-1:]]
        tag.span = range(min(ends), max(ends) + 1)
        self._taken.update(tag.span)

    def _free(self, tag: Node, step: int) -> range:
        """The tokens from `tag` outwards, to the right for a `step` of 1, as far as nobody has them."""
        start = stop = tag.span.stop if step > 0 else tag.span.start - 1
        while stop in self._parent.span and stop not in self._taken:
            stop += step
        return range(start, stop, step)

    def _start_from_a_hit(self, tag: Node) -> None:
        """Take the surest word in the best run of words that are linked to the tag."""
        has_words = self._words(tag) > 0
        hits = [
            index
            for index in self._hits[tag]
            if index not in self._taken
            and (self._target[index].is_word if has_words else self._target[index].evidence >= Evidence.SAME)
        ]
        runs: list[list[int]] = []
        for index in hits:
            if not runs or any(self._target[between].is_word for between in range(runs[-1][-1] + 1, index)):
                runs.append([])
            runs[-1].append(index)
        if runs:
            best = max(runs, key=lambda run: sum(_gain(self._target[index]) for index in run))
            self._take(tag, max(best, key=lambda index: self._target[index].evidence))

    def _start_from_neighbours(self, tags: list[Node]) -> None:
        """A word that nothing is linked to is mostly part of a neighbour's translation, as in a compound."""
        target = self._target
        words = [index for index in self._parent.span if target[index].is_word] if tags else []
        if len(words) < len(self._tags):  # some must stay empty anyway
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
                self._take(tag, max(nearby, key=lambda index: _may_include(target[index], own, tag)))

    def _is_an_ending(self, tag: Node) -> bool:
        """Whether it holds just a word's ending, as in 1<sup>st</sup>. No other word should get it."""
        before = self._source[tag.own.start - 1]
        short = tag.end - tag.start <= 2 and self._source[tag.own.start].text.isascii()
        return short and before.is_word and before.end == tag.start

    def _grow(self, tag: Node) -> None:
        """Extend the span each way as far as that gains most."""
        hits, whole = set(self._hits[tag]), self._is_whole_sentences(tag)
        for step in (1, -1):
            total = best = 0.0
            reach = []
            for index in self._free(tag, step):
                token = self._target[index]
                if not token.is_word:
                    continue
                if index not in hits:
                    total -= _STRANGER[token.evidence]
                else:
                    total += 1 if whole else _gain(token)
                if total > best:
                    best, reach = total, [index]
            self._take(tag, *reach)

    def _is_whole_sentences(self, tag: Node) -> bool:
        """Whether it leaves out no word of its first and last sentence."""
        for edge, step in ((tag.own[0], -1), (tag.own[-1], 1)):
            for index in range(edge + step, edge + step * _MOST_SIGNS, step):
                if not 0 <= index < len(self._source):
                    break
                token = self._source[index]
                if token.is_word and token.sentence == self._source[edge].sentence:
                    return False
        return True

    def _take_the_rest(self, placed: list[Node]) -> None:
        """Every word of the source is in one of the tags, so every word of the translation should be."""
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

    def _take_punctuation(self, tag: Node, step: int) -> None:
        """Take in the signs beside the span if the tag has signs at that end, or holds whole sentences."""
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
        for index in tag.span[::-step]:  # less the signs that it has already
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
    """A small word with a longer source word is often a pronoun or an article that looked ahead."""
    doubtful = token.evidence is Evidence.MAIN and 1 < len(token.text) < min(4, len(token.origin.text))
    return _GAIN[token.evidence] * (0.7 if doubtful else 1)


def _may_include(token: Token, word: Token, tag: Node) -> float:
    """How likely `token`, which is linked to a neighbour of `word`, also translates `word`."""
    origin = token.origin
    distance = max(origin.start - tag.end, tag.start - origin.end, 0)
    contains = len(word.text) > 2 and word.text.casefold() in token.text.casefold()
    surplus = min(len(token.text) - len(origin.text), len(word.text) + 2)
    return (
        20 * contains + surplus + 3 * (token.evidence is Evidence.SPARE) - 6 * (distance > 1) - distance / 10
    )
