"""Packing several pairs into each row, so that all batches have one shape and almost no padding."""

import numpy as np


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
