"""Finding which paragraphs of two versions of a document are the same ones, edited or not."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rapidfuzz import fuzz, process
from rapidfuzz.distance import Indel, Levenshtein

_SIMILAR = 0.55  # Two unrelated sentences of one language have about 0.4 of their letters in common.
_BAND = 40  # Partners are sought only this far from where they are expected, so that time stays linear.
_COMPARED = 1000  # characters
_MOVED = 80  # percent; a paragraph that has both moved and changed must be this similar
_MOST_PAIRS = 100_000  # With more than this, such paragraphs are not sought.


class Paragraph(NamedTuple):
    """What is compared of a paragraph."""

    kind: str  # such as a heading or a list item
    words: str


def partners(
    old: Sequence[Paragraph], new: Sequence[Paragraph], *, moves: bool = False, exact: Collection[int] = ()
) -> tuple[dict[int, int], set[int]]:
    """For each index in `new` that has one, its partner in `old`, and those of them that have moved.

    Without `moves`, all keep their order. The paragraphs of `old` in `exact` pair only if they are unchanged.
    """
    numbers: dict[str, int] = {}
    coded = [[numbers.setdefault(one.words, len(numbers)) for one in side] for side in (old, new)]
    found: dict[int, int] = {}
    gaps: list[tuple[list[int], list[int]]] = [([], [])]
    for step in Levenshtein.opcodes(coded[0], coded[1]):
        before, after = range(step.src_start, step.src_end), range(step.dest_start, step.dest_end)
        if step.tag == "equal":
            found.update(zip(after, before, strict=True))
            gaps.append(([], []))
        else:
            gaps[-1][0].extend(before)
            gaps[-1][1].extend(after)
    moved: dict[int, int] = {}
    if moves:
        waiting: dict[str, deque[int]] = defaultdict(deque)
        for index in (index for rows, _ in gaps for index in rows):
            waiting[old[index].words].append(index)
        for index in (index for _, columns in gaps for index in columns):
            if queue := waiting[new[index].words]:
                moved[index] = queue.popleft()
    taken = {*moved.values(), *exact}
    gaps = [
        ([one for one in rows if one not in taken], [one for one in columns if one not in moved])
        for rows, columns in gaps
    ]
    for rows, columns in gaps:
        pairs = _most_similar([old[one] for one in rows], [new[one] for one in columns])
        found.update((columns[column], rows[row]) for row, column in pairs)
    taken.update(found.values())
    gone = {one: old[one].words[:_COMPARED] for rows, _ in gaps for one in rows if one not in taken}
    come = [one for _, columns in gaps for one in columns if one not in found]
    for index in come if moves and len(gone) * len(come) <= _MOST_PAIRS else ():
        if best := process.extractOne(
            new[index].words[:_COMPARED], gone, scorer=fuzz.ratio, score_cutoff=_MOVED
        ):
            moved[index] = best[2]
            del gone[best[2]]
    return found | moved, set(moved)


def _most_similar(old: list[Paragraph], new: list[Paragraph]) -> Iterator[tuple[int, int]]:
    """The pairs, in order, with the highest sum of similarities."""
    if not (old and new):
        return
    # best[row][column] holds the highest sum for the paragraphs before those two, and the last step to it.
    best: list[dict[int, tuple[float, int, int]]] = []
    reach = _BAND + len(new) // len(old)
    for row in range(len(old) + 1):
        best.append(cells := {} if row else {0: (0.0, 0, 0)})
        middle = row * len(new) // len(old)
        for column in range(max(middle - reach, 0 if row else 1), min(middle + reach, len(new)) + 1):
            steps = [
                (best[row - up][column - left][0], up, left)
                for up, left in ((1, 0), (0, 1))
                if row >= up and column - left in best[row - up]
            ]
            if row and column - 1 in best[row - 1]:
                worth = _worth(old[row - 1], new[column - 1], len(old) == len(new))
                steps += [(best[row - 1][column - 1][0] + worth, 1, 1)] if worth else []
            cells[column] = max(steps)
    row, column = len(old), len(new)
    while row or column:
        _, up, left = best[row][column]
        row, column = row - up, column - left
        if up and left:
            yield row, column


def _worth(old: Paragraph, new: Paragraph, may_be_rewritten: bool) -> float:
    """Their similarity, or 0 if they cannot be partners.

    Where as many paragraphs have come as have gone, one may have been written anew in another's place.
    """
    similarity = Indel.normalized_similarity(*(one.words[:_COMPARED].casefold() for one in (old, new)))
    if similarity >= _SIMILAR:
        return similarity
    return (1 + similarity) / 10 if may_be_rewritten and old.kind == new.kind else 0.0
