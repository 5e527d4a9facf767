"""Several pairs in each row: how wide the rows are, and which pairs go together.

A stored run finds its place in the data by packing it again, so a change to any result here needs a new
version of `PACKING`.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from keras_transformer.data.encoded import EncodedCorpus, IdPair

PACKING = 2  # In version 1, all rows were as wide as the longest pair, and `pack` filled them.

_MOST_WIDTHS = 3  # each makes a shape of batch, which XLA must compile
_SMALLEST_SAVING = 0.035  # the share of the time that a further width must save
_COSTLY_WIDTH = 3.5  # in a row of this many times d_model, attention takes as long as the rest of a step
_WIDEST_TIGHT_ROW = 128  # `pack_tightly` takes longer by the square of the width, and gains less


def widest_row(corpora: Sequence[EncodedCorpus], tokens: int) -> int:
    """The width that holds any pair, and about three mean sentences, since narrow rows pack badly."""
    sides = _sides(corpora)
    longest, mean = max(int(one.max()) for one in sides) + 1, max(one.mean() for one in sides) + 1
    return _rounded(max(longest, round(3 * mean)), tokens)


def row_widths(corpora: Sequence[EncodedCorpus], tokens: int, d_model: int) -> list[int]:
    """The falling widths with which a pass is quickest, since attention's cost for a token grows with them.

    They do not depend on the hardware, so that a run has the same batches wherever it goes on.
    """
    widest = widest_row(corpora, tokens)
    sizes = (np.maximum(one.source.lengths, one.target.lengths) + 1 for one in corpora)
    by_size = sum(np.bincount(one, minlength=widest + 1) for one in sizes) * np.arange(widest + 1)
    total = int(by_size.sum())
    above = (total - np.cumsum(by_size)).tolist()  # the tokens of the pairs that are longer than each width

    def cost(widths: Sequence[int]) -> float:
        done, seconds = 0, 0.0
        for width, narrower in zip(widths, [*widths[1:], 0], strict=True):
            taken = max(above[narrower] - done, tokens)  # a width has at least one batch in each pass
            seconds += taken * (1 + width / (_COSTLY_WIDTH * d_model)) * tokens / (tokens - tokens % width)
            done += taken
        return seconds

    steps = range(_narrowest_row(corpora), widest, max(8, widest // 32))
    rounded = {_rounded(step, tokens) for step in steps}
    choices = sorted((width for width in rounded if width < widest and above[width]), reverse=True)
    best = [widest]
    for count in range(1, min(_MOST_WIDTHS, len(choices) + 1)):
        widths = min(([widest, *some] for some in itertools.combinations(choices, count)), key=cost)
        if cost(widths) < (1 - _SMALLEST_SAVING) * cost(best):
            best = widths
    return best


def _narrowest_row(corpora: Sequence[EncodedCorpus]) -> int:
    """Two mean sentences fill a row well if lengths vary, since a long one then finds a short one."""
    return max(round((2 if one.std() > one.mean() / 4 else 3) * (one.mean() + 1)) for one in _sides(corpora))


def _sides(corpora: Sequence[EncodedCorpus]) -> list[np.ndarray]:
    return [side.lengths for corpus in corpora for side in (corpus.source, corpus.target)]


def _rounded(width: int, tokens: int) -> int:
    """Among the next multiples of 8, prefer one that leaves at most 1/32 of a batch's `tokens` unused."""
    narrowest = min(tokens, width)
    widths = [width for width in range(narrowest, min(tokens, narrowest + 16) + 1) if width % 8 == 0]
    return min(widths or [narrowest], key=lambda width: (tokens % width > tokens // 32, width))


class PackedRows:
    """An endless series of one corpus's packed rows, shuffled anew for each epoch."""

    def __init__(self, corpus: EncodedCorpus, members: np.ndarray, row_of: np.ndarray, seed: int) -> None:
        """`members` are the indices of the pairs that it holds, and `row_of` their rows."""
        self.corpus, self.members = corpus, members
        self.target_tokens = int(corpus.target.lengths[members].sum(dtype="int64")) + len(members)
        self._seed = seed
        # Row r holds the pairs _pairs[_bounds[r] : _bounds[r + 1]].
        self._pairs = members[np.argsort(row_of, kind="stable")]
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
        self._order = -1, np.empty(0, "int64")  # the latest epoch, and its order of rows

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def row(self, number: int) -> list[IdPair]:
        epoch, index = divmod(number, len(self))
        cached_epoch, order = self._order
        if cached_epoch != epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(len(self))
            self._order = epoch, order
        pairs = self._pairs[self._bounds[order[index]] : self._bounds[order[index] + 1]]
        return list(map(self.corpus.pair, pairs.tolist()))


def packed_rows(
    corpus: EncodedCorpus, widths: Sequence[int], seed: int, fewest_tokens: int, tightly: bool
) -> list[PackedRows]:
    """The corpus's rows for each of the falling `widths`. Each pair is in one of them, and some may be empty.

    Wide rows take the pairs that need them. Shorter pairs fill their gaps, and make up `fewest_tokens`.
    """
    left, found = np.arange(len(corpus)), []
    for width, narrower in zip(widths, [*widths[1:], 0], strict=True):
        sizes = corpus.source.lengths[left] + 1, corpus.target.lengths[left] + 1
        if tightly and not narrower and width <= _WIDEST_TIGHT_ROW:
            row_of = pack_tightly(*sizes, width, seed)
        else:
            row_of = pack(*sizes, width, seed, narrower, fewest_rows=fewest_tokens // width)
        found.append(PackedRows(corpus, left[row_of >= 0], row_of[row_of >= 0], seed))
        left = left[row_of < 0]
    return found


def pack(
    source_sizes: np.ndarray,
    target_sizes: np.ndarray,
    width: int,
    seed: int,
    above: int = 0,
    fewest_rows: int = 0,
) -> np.ndarray:
    """The row, from 0, that each pair goes into. Neither side of a row holds more than `width` tokens.

    This is best-fit decreasing for many rows at once: in each round, every open row takes one of the largest
    pairs that still fit it. Once the pairs `above` that size are placed and there are `fewest_rows`, no more
    rows are opened, and the other pairs get -1.
    """
    sizes = np.maximum(source_sizes, target_sizes)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    by_size = shuffled[np.argsort(sizes[shuffled], kind="stable")]
    left = np.bincount(sizes, minlength=width + 1)  # how many pairs of each size have no row yet
    starts = np.cumsum(left) - left
    row_of = np.full(len(sizes), -1, "int64")
    rows = 0
    needs_room = np.where(np.arange(width + 1) > above, np.arange(width + 1), 0)
    while left[above + 1 :].any() or (rows < fewest_rows and left.any()):
        # Opening an eighth of the rows still needed leaves small pairs for filling the later ones.
        count = max(1, int(left @ needs_room) // width // 8)
        source_room, target_room = np.full(count, width), np.full(count, width)
        waiting = np.arange(count)
        while len(waiting):
            room = np.minimum(source_room, target_room)[waiting]
            served = []
            for space in np.unique(room):
                takers = waiting[room == space]
                while len(takers) and (size := _largest(left, space)):
                    some, takers = takers[: left[size]], takers[left[size] :]
                    left[size] -= len(some)
                    pairs = by_size[starts[size] + left[size] :][: len(some)]
                    row_of[pairs] = rows + some
                    source_room[some] -= source_sizes[pairs]
                    target_room[some] -= target_sizes[pairs]
                    served.append(some)
            waiting = np.concatenate(served) if served else waiting[:0]
        rows += count
    return row_of


def _largest(left: np.ndarray, space: int) -> int:
    """The largest size that is left and fits, or 0."""
    sizes = np.flatnonzero(left[: space + 1])
    return int(sizes[-1]) if len(sizes) else 0


def pack_tightly(source_sizes: np.ndarray, target_sizes: np.ndarray, width: int, seed: int) -> np.ndarray:
    """As `pack`, but a pair with a long source is evened out by one with a long target, and the reverse.

    The main side is the one with more tokens. A row takes a pair whose main side is the largest that fits. Of
    those, it takes the one that comes nearest to leaving as much room on the other side, but not less.
    """
    other, main = sorted((source_sizes, target_sizes), key=np.sum)
    kinds = main.astype("int64") * (width + 1) + other
    shuffled = np.random.default_rng(seed).permutation(len(kinds))
    by_kind = shuffled[np.argsort(kinds[shuffled], kind="stable")]
    counts = np.bincount(kinds, minlength=(width + 1) ** 2)
    left, starts = (one.reshape(width + 1, -1) for one in (counts, np.cumsum(counts) - counts))
    row_of = np.empty(len(kinds), "int64")
    rows = 0
    while left.any():
        count = max(1, int(left.sum(axis=1) @ np.arange(width + 1)) // width // 8)
        waiting = {(width, width): [rows + np.arange(count)]}  # the open rows, by their room on each side
        while waiting:
            room, other_room = max(waiting)
            takers = np.concatenate(waiting.pop((room, other_room)))
            fitting = left[: room + 1, : other_room + 1]
            while len(takers) and (size := _largest(fitting.sum(axis=1), room)):
                even = max(0, other_room - (room - size))
                other_size = _largest(fitting[size], even) or int(np.flatnonzero(fitting[size])[0])
                kind = size, other_size
                some, takers = takers[: left[kind]], takers[left[kind] :]
                left[kind] -= len(some)
                row_of[by_kind[starts[kind] + left[kind] :][: len(some)]] = some
                waiting.setdefault((room - size, other_room - other_size), []).append(some)
        rows += count
    return row_of
