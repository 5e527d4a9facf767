"""Finding which blocks of a page and of its translation belong together, when the two have drifted apart.

A pair is scored by what a translation keeps: the kind of block, its length, and landmarks such as code,
links, numbers and names. All alignments that keep the blocks' order are then weighed, and a pair is taken
only if nearly all of that weight has it. A wrong pair is worse than none.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np

from keras_transformer.data.cleaning import length_in_letters
from keras_transformer.data.sentence_pairs import count_sentences, deviation
from keras_transformer.documents.markup.translating import STAND_IN, ModelText

Match = tuple[int, int]  # the index of a source block, and of its translation

# Scores are natural logarithms of how much likelier something is in a true pair than in any two blocks.
_GAP = -3.0  # a block without a partner
_SAME_KIND, _OTHER_KIND = 1.0, -6.0
_LANDMARK, _MOST_FOR_LANDMARKS = 2.5, 8.0  # The first is for one that only these two blocks have.
_CONFLICT = -2.0
_SURE = 0.9  # the probability that a pair needs
_EVIDENCE = 1.2  # the landmarks' score with which a pair needs no neighbours to speak for it
_MOST_DEVIATIONS, _WITH_OTHER_SENTENCES = 2.2, 1.2  # of a pair's lengths
_MOST_CELLS = 1_000_000  # Longer pages are aligned in parts.
_LEAST_SORTED = 4
_NUMBER = re.compile(r"\d+")


class Block(NamedTuple):
    """A segment of a page, and what its translation will have in common with it."""

    line: int
    text: ModelText
    kind: str  # such as a heading of some level, a list item, or an attribute's name
    landmarks: frozenset[str]
    timing: str = ""  # a subtitle's

    @property
    def prose(self) -> str:
        return " ".join(self.text.lines)

    @property
    def numbers(self) -> set[str]:
        return set(_NUMBER.findall(STAND_IN.sub("", self.prose)))


def matches(sources: Sequence[Block], targets: Sequence[Block]) -> list[Match]:
    """The pairs that are sure, in order."""
    if not (sources and targets):
        return []
    if len(sources) * len(targets) > _MOST_CELLS:
        row, column = _middle(sources, targets)
        later = matches(sources[row:], targets[column:])
        return matches(sources[:row], targets[:column]) + [(i + row, j + column) for i, j in later]
    evidence = _evidence(sources, targets)
    kinds = np.equal.outer(*([hash(block.kind) for block in side] for side in (sources, targets)))
    scores = evidence + np.where(kinds, _SAME_KIND, _OTHER_KIND) + _CONFLICT * _conflicts(sources, targets)
    ours, theirs = (np.array([length_in_letters(one.prose) for one in side]) for side in (sources, targets))
    ratio = 1.0
    for _ in range(2):  # The first round finds how much longer this language is.
        deviations = deviation(ours[:, None], theirs[None, :], ratio)
        # Translators add and omit, so a length that is far off counts for less than Gauss would have it.
        found = _likely(scores + 1 - 3 * np.log1p(deviations**2 / 4))
        own = [(i, j) for i, j in found if sources[i].prose != targets[j].prose]
        ratio = (sum(theirs[j] for _, j in own) + 300) / (sum(ours[i] for i, _ in own) + 300)
    fitting = [(i, j) for i, j in found if kinds[i, j] and _agree(sources[i], targets[j], deviations[i, j])]
    # A neighbour that is missing or does not fit may mean that a paragraph was split, moved or written anew.
    known = {(-1, -1), (len(sources), len(targets)), *fitting}
    unordered = set(_sorted_runs(sources, targets, found))
    is_same_page = 2 * len(fitting) >= min(len(sources), len(targets))
    return [
        (i, j)
        for i, j in fitting
        if evidence[i, j] >= (_EVIDENCE if is_same_page else _MOST_FOR_LANDMARKS)
        or (is_same_page and {(i - 1, j - 1), (i + 1, j + 1)} <= known and (i, j) not in unordered)
    ]


def _shared(ours: Iterable[Set[str]], theirs: Iterable[Set[str]]) -> list[tuple[list[int], list[int]]]:
    """For each string that both sides have, the places of the sets that hold it."""
    places: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, sets in enumerate([ours, theirs]):
        for index, strings in enumerate(sets):
            for string in strings:
                places[string][side].append(index)
    return sorted(filter(all, places.values()))


def _shared_landmarks(
    sources: Sequence[Block], targets: Sequence[Block]
) -> list[tuple[list[int], list[int]]]:
    return _shared(*((block.landmarks for block in side) for side in (sources, targets)))


def _evidence(sources: Sequence[Block], targets: Sequence[Block]) -> np.ndarray:
    """For each two blocks, the score of the landmarks that they share. A rare one counts most."""
    found = np.zeros((len(sources), len(targets)))
    for rows, columns in _shared_landmarks(sources, targets):
        found[np.ix_(rows, columns)] += _LANDMARK / max(len(rows), len(columns))
    return np.minimum(found, _MOST_FOR_LANDMARKS)


def _conflicts(sources: Sequence[Block], targets: Sequence[Block]) -> np.ndarray:
    """For each two blocks, 1 if only one has things to copy, and 1 more if their numbers all differ."""
    code = np.not_equal.outer(*([bool(one.text.originals) for one in side] for side in (sources, targets)))
    ours, theirs = ([block.numbers for block in side] for side in (sources, targets))
    numbers = np.logical_and.outer(list(map(bool, ours)), list(map(bool, theirs)))
    for rows, columns in _shared(ours, theirs):
        numbers[np.ix_(rows, columns)] = False
    return code.astype(int) + numbers


def _likely(scores: np.ndarray) -> list[Match]:
    """The pairs whose probability is at least `_SURE`, by the forward-backward algorithm."""
    gains = scores - 2 * _GAP  # With this, a block without a partner scores 0.
    before, after = _forward(gains), _forward(gains[::-1, ::-1])[::-1, ::-1]
    chances = before[:-1, :-1] + gains + after[1:, 1:] - before[-1, -1]
    return [(int(i), int(j)) for i, j in np.argwhere(chances >= np.log(_SURE))]


def _forward(gains: np.ndarray) -> np.ndarray:
    """The logarithm of the summed weight of all alignments of the first i sources and the first j targets."""
    sums = np.zeros((gains.shape[0] + 1, gains.shape[1] + 1))
    for row, own in enumerate(gains):
        sums[row + 1, 1:] = np.logaddexp(sums[row, 1:], np.logaddexp.accumulate(sums[row, :-1] + own))
    return sums


def _agree(source: Block, target: Block, deviations: float) -> bool:
    """Whether nothing shows that one of the two has changed since it was translated."""
    if source.timing != target.timing or (
        source.numbers - target.numbers and target.numbers - source.numbers
    ):
        return False
    for one, other in (source, target), (target, source):
        whole = " ".join([other.prose, *other.text.originals.values()])
        lacking = sum(own.strip("`") not in whole for own in one.text.originals.values())
        if lacking and len(one.text.originals) > len(other.text.originals):
            return False
    has_as_many = count_sentences(source.prose) == count_sentences(target.prose)
    return deviations <= (_MOST_DEVIATIONS if has_as_many else _WITH_OTHER_SENTENCES)


def _sorted_runs(sources: Sequence[Block], targets: Sequence[Block], found: list[Match]) -> Iterator[Match]:
    """The pairs of lists that each language sorts by its own words, so that their places say nothing."""
    for _, group in itertools.groupby(found, lambda match: sources[match[0]].kind):
        run = list(group)
        sides = [sources[i].prose.casefold() for i, _ in run], [targets[j].prose.casefold() for _, j in run]
        # Languages differ in where they sort a letter with an accent, so a few may be out of place.
        falls = max(
            sum(first[:1] > second[:1] for first, second in itertools.pairwise(side)) for side in sides
        )
        has_many = all(len({text[:1] for text in side}) >= _LEAST_SORTED for side in sides)
        if has_many and falls <= len(run) // 8:
            yield from run


def _middle(sources: Sequence[Block], targets: Sequence[Block]) -> Match:
    """Where to cut both pages: at a landmark near the middle that each has once, or else in the middle."""
    shared = _shared_landmarks(sources, targets)
    single = [(rows[0], columns[0]) for rows, columns in shared if len(rows) == len(columns) == 1]
    near = sorted(single, key=lambda match: (abs(2 * match[0] - len(sources)), match))[:9]
    row, column = sorted(near, key=lambda match: match[1] - match[0])[len(near) // 2] if near else (0, 0)
    is_central = len(sources) <= 10 * row <= 9 * len(sources)
    return (row, column) if is_central else (len(sources) // 2, len(targets) // 2)
