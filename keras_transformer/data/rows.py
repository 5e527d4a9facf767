"""Endless series of rows for `Batches`. A row holds several pairs, and follows from a seed and its number."""

from functools import cached_property
from random import Random

import numpy as np

from keras_transformer.data.encoded import EncodedCorpus, Encoding, IdPair
from keras_transformer.data.variations import TextPair, Variations

_SAMPLE = 5000  # pairs from which `Variations` learns


class PackedRows:
    """One corpus, shuffled anew for each pass."""

    def __init__(self, corpus: EncodedCorpus, width: int, seed: int) -> None:
        self.corpus = corpus
        self._seed = seed
        row_of = pack(corpus.source.lengths + 1, corpus.target.lengths + 1, width, seed)
        # Row r holds the pairs _pairs[_bounds[r] : _bounds[r + 1]].
        self._pairs = np.argsort(row_of, kind="stable")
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


class VariedRows:
    """Random pairs of one corpus, each in a new variation. They are tokenised as they are drawn."""

    def __init__(self, corpus: EncodedCorpus, encoding: Encoding, width: int, seed: int) -> None:
        self._corpus, self._encoding, self._width, self._seed = corpus, encoding, width, seed
        self._draws = 2 + int(2 * width / (1 + corpus.target.lengths.mean()))  # twice what would fill a row

    def row(self, number: int) -> list[IdPair]:
        rng = Random(f"{self._seed} {number}")
        drawn = [self._corpus.pair(rng.randrange(len(self._corpus))) for _ in range(self._draws)]
        row, room = [], np.full(2, self._width)
        for pair in (self._varied(one, rng) for one in drawn):
            sizes = np.add(list(map(len, pair)), 1)
            if (sizes <= np.minimum(room, self._encoding.max_length)).all():
                row.append(pair)
                room -= sizes
        return row or drawn[:1]

    def _varied(self, pair: IdPair, rng: Random) -> IdPair:
        """Unchanged, if an imported vocabulary cannot spell the pair or its variation."""
        encoding, texts = self._encoding, self._texts(pair)
        varied = self._variations.vary(texts, rng)
        again, ids = zip(*encoding.ids([texts[0], varied[0]], [texts[1], varied[1]]), strict=True)
        is_exact = all(map(np.array_equal, again, pair))
        is_spelled = encoding.source.unknown_id not in ids[0] and encoding.target.unknown_id not in ids[1]
        return (ids[0], ids[1]) if is_exact and is_spelled else pair

    def _texts(self, pair: IdPair) -> TextPair:
        [source], [target] = self._encoding.source.decode([pair[0]]), self._encoding.target.decode([pair[1]])
        return source.removeprefix(self._encoding.prompt.prefix), target

    @cached_property
    def _variations(self) -> Variations:
        indices = range(0, len(self._corpus), len(self._corpus) // _SAMPLE + 1)
        return Variations(self._texts(self._corpus.pair(index)) for index in indices)


def pack(source_sizes: np.ndarray, target_sizes: np.ndarray, width: int, seed: int) -> np.ndarray:
    """The row, from 0, that each pair goes into. Neither side of a row holds more than `width` tokens.

    This is best-fit decreasing for many rows at once: in each round, every open row takes one of the largest
    pairs that still fit it.
    """
    sizes = np.maximum(source_sizes, target_sizes)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    by_size = shuffled[np.argsort(sizes[shuffled], kind="stable")]
    left = np.bincount(sizes, minlength=width + 1)  # how many pairs of each size have no row yet
    starts = np.cumsum(left) - left
    row_of = np.empty(len(sizes), "int64")
    rows = 0
    while left.any():
        # Opening an eighth of the rows still needed leaves small pairs for filling the later ones.
        count = max(1, int(left @ np.arange(width + 1)) // width // 8)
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
