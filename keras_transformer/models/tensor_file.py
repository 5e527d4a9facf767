"""Reading a safetensors file an array at a time, so that opening a model needs no second copy of it."""

import hashlib
import json
import math
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_transformer import artifacts
from keras_transformer.errors import UserError

_DTYPES = {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (2, 4, 8)}
_DTYPES |= {"I8": "i1", "U8": "u1", "BOOL": "?", "C64": "<c8"}  # A user's own attention may hold any of them.


@dataclass(frozen=True)
class Deferred:
    """An array that is loaded each time that NumPy asks for it, and so takes no memory in between."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    dtype: np.dtype = np.dtype("float32")  # noqa: RUF009, since a dtype is immutable

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.load(), dtype)

    def __reduce__(self) -> tuple:
        return np.asarray, (self.load(),)


def open_tensors(path: Path, sha256: str) -> dict[str, np.ndarray | Deferred]:
    """The file's arrays. They can be loaded for as long as they exist, even if the file is deleted."""
    file = _OpenFile(path, sha256)
    try:
        # A safetensors file is the length of its header, that header in JSON, and then the plain arrays.
        length = int.from_bytes(file.read(0, (8,), np.dtype("uint8")).tobytes(), "little")
        header = json.loads(file.read(8, (length,), np.dtype("uint8")).tobytes())
        arrays: dict[str, np.ndarray | Deferred] = {}
        for name in sorted(set(header) - {"__metadata__"}):
            shape, dtype = tuple(header[name]["shape"]), np.dtype(_DTYPES[header[name]["dtype"]])
            start = 8 + length + header[name]["data_offsets"][0]
            file.check_range(start, shape, dtype)
            arrays[name] = Deferred(shape, partial(file.read, start, shape, dtype), dtype)
    except (ValueError, LookupError, TypeError) as error:
        raise artifacts.Damaged(f"{path} is damaged, or is another program's: {error}.") from None
    # On Windows, a file that stays open could not be replaced.
    return {name: np.asarray(one) for name, one in arrays.items()} if os.name == "nt" else arrays


class _OpenFile:
    """A file whose hash was right, and that has not been written to since."""

    def __init__(self, path: Path, sha256: str) -> None:
        self._path, self._file, self._lock = path, path.open("rb"), threading.Lock()
        weakref.finalize(self, self._file.close)
        self._stamp = self._current_stamp()
        artifacts.check_hash(path, hashlib.file_digest(self._file, "sha256").hexdigest(), sha256)

    def check_range(self, start: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if min((start, *shape)) < 0 or start + math.prod(shape) * dtype.itemsize > self._stamp[0]:
            raise ValueError("it is shorter than its header says")

    def read(self, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        self.check_range(start, shape, dtype)
        array = np.empty(shape, dtype)
        left = array.reshape(-1).view("uint8").data
        while left and (count := self._read_into(left, start)):
            left, start = left[count:], start + count
        if left or self._current_stamp() != self._stamp:
            raise UserError(f"{self._path} has changed since it was loaded. Load it again.")
        return array

    def _read_into(self, place: memoryview, start: int) -> int:
        if hasattr(os, "preadv"):  # Forked processes share the file's position, which this does not use.
            return os.preadv(self._file.fileno(), [place[: 2**30]], start)
        with self._lock:
            self._file.seek(start)
            return self._file.readinto(place)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
