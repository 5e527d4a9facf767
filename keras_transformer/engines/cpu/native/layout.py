"""Weights in the memory layout that the kernels read. It is the same for every instruction set."""

import math

import numpy as np

from keras_transformer.engines.weights import BLOCK

PANEL = 16  # A matrix is stored as panels of so many columns.
_LINE = 64
_HUGE_PAGE = 2**21
_REGION = 2**26  # Only the pages that are written to take memory.


class Arena:
    """Lays arrays end to end in large regions, for which NumPy asks the system for huge pages.

    A step reads every weight once, so with small pages it would wait for their addresses' translation.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, "uint8")

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype | str) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            region = np.zeros(max(size, _REGION) + _HUGE_PAGE, "uint8")
            self._free = region[-region.ctypes.data % _HUGE_PAGE :]
        array, self._free = self._free[:size], self._free[rounded_up(size, _LINE) :]
        return array.view(dtype).reshape(shape)

    def padded(self, array: np.ndarray, width: int | None = None) -> np.ndarray:
        """A copy whose rows are `width` long, or by default as they are."""
        copy = self.zeros((*array.shape[:-1], width or array.shape[-1]), array.dtype)
        copy[..., : array.shape[-1]] = array
        return copy

    def panels(self, kernel: np.ndarray) -> np.ndarray:
        """A matrix as `[panels, depth, PANEL, rows]`. A line has one row of floats, or four of int8."""
        (inputs, outputs), together = kernel.shape, 4 // kernel.itemsize
        depth = rounded_up(inputs, together) // together
        packed = self.zeros((rounded_up(outputs, BLOCK) // PANEL, depth, PANEL, together), kernel.dtype)
        whole, left = divmod(outputs, PANEL)
        for index in range(together):
            rows = kernel[index::together]
            place = packed[:, : len(rows), :, index]
            place[:whole] = rows[:, : whole * PANEL].reshape(len(rows), whole, PANEL).swapaxes(0, 1)
            if left:
                place[whole, :, :left] = rows[:, -left:]
        return packed


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def stride_of(width: int) -> int:
    """As in c/program.h."""
    return rounded_up(width, BLOCK) + PANEL
