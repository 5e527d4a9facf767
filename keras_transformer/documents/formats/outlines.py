"""Compares the structure of a translated page with its source's, to find the translations that change it.

Each translation is written so that it parses by itself. This finds what only shows in the whole page, such
as two signs in different paragraphs that make a template's tag together.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate

from keras_transformer.documents.formats.slots import SourceRangeDocument
from keras_transformer.documents.formats.source_ranges import SourceRange
from keras_transformer.documents.segments import Marked

_CAREFUL_ROUNDS = 3
_SAME = {"HardBreak": "br"}  # The writer may choose either.


class Outline:
    """Everything in a text but its prose: where each such range starts, and a number for what it is."""

    def __init__(self, spans: Iterable[SourceRange], text: str) -> None:
        self._starts, self._kinds = array("q"), array("q")
        for span in spans:
            if span.kind != "text":
                source = text[span.start : span.end] if span.name == "address" else ""
                self._starts.append(span.start)
                self._kinds.append(
                    hash((_SAME.get(span.name, span.name), span.kind == "close", source)) >> 24
                )

    def parts(self, bounds: Sequence[int]) -> list[int]:
        """A checksum for the ranges before `bounds`, and from each to the next. Their order is free."""
        sums = [0] * (len(bounds) + 1)
        for start, kind in zip(self._starts, self._kinds, strict=True):
            sums[bisect_right(bounds, start)] += kind
        return sums


def misfits(
    document: SourceRangeDocument,
    changes: Mapping[int, Marked],
    source: Outline,
    read: Callable[[str], Outline],
) -> set[int]:
    """The `changes` to leave out, for the page to keep its `source`'s outline. It is read at most 5 times."""
    kept, starts = dict(changes), [slot.start for slot in document.slots]
    for attempt in range(_CAREFUL_ROUNDS + 2):
        text, edits = document.spliced(kept)
        if not edits:
            break
        shifts = accumulate((len(new) - (end - start) for start, end, new in edits), initial=0)
        old = source.parts([start for start, _, _ in edits])
        new = read(text).parts([edit[0] + shift for edit, shift in zip(edits, shifts, strict=False)])
        differing = {max(part - 1, 0) for part in range(len(old)) if old[part] != new[part]}
        if not differing:
            break
        if attempt > _CAREFUL_ROUNDS:
            return set(changes)
        for part in differing:
            # One stray sign can change all that follows it, so at first only a stretch's start is blamed.
            if attempt == _CAREFUL_ROUNDS or part - 1 not in differing:
                start, end, _ = edits[part]
                for index in range(bisect_left(starts, start), bisect_left(starts, end)):
                    kept.pop(index, None)
    return changes.keys() - kept.keys()
