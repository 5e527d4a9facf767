"""A model's weights as a safetensors file, given out one tensor at a time."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy


@dataclass(frozen=True)
class Deferred:
    """A float32 array that is made anew each time that NumPy asks for it, and so takes no memory between."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]

    dtype = np.dtype("float32")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.load(), dtype)


Weights: TypeAlias = Mapping[str, np.ndarray | Deferred]


@dataclass(frozen=True)
class WeightsFile:
    """In parts, the bytes of `safetensors.numpy.save`, which would hold two more copies of the weights."""

    weights: Weights

    def __iter__(self) -> Iterator[bytes | memoryview]:
        if any(weight.dtype != "float32" for weight in self.weights.values()):
            arrays = {name: np.asarray(one, order="C") for name, one in self.weights.items()}
            yield safetensors.numpy.save(arrays)
            return
        entries, end = {}, 0
        for name in sorted(self.weights):
            shape = self.weights[name].shape
            start, end = end, end + 4 * math.prod(shape)
            entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, end)}
        header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
        header += b" " * (-len(header) % 8)
        yield len(header).to_bytes(8, "little") + header
        for name in entries:
            yield np.ascontiguousarray(self.weights[name], "<f4").reshape(-1).data
