"""`pytorch_model.bin`, read without PyTorch and without running its pickled code.

The pickle may name only the few things that describe tensors, and gets inert stand-ins for those. Each tensor
is a strided view of a storage, whose bytes lie outside the pickle: in a zip archive since PyTorch 1.6, and
after the pickle before that.
"""

import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from keras_transformer.errors import UserError
from keras_transformer.pretrained.tensors import Loaders, reading

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES: dict[str, np.dtype] = {
    "DoubleStorage": np.dtype("float64"),
    "FloatStorage": np.dtype("float32"),
    "HalfStorage": np.dtype("float16"),
    "BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "LongStorage": np.dtype("int64"),
    "IntStorage": np.dtype("int32"),
    "ByteStorage": np.dtype("uint8"),
    "BoolStorage": np.dtype("bool"),
}


class _Storage(NamedTuple):
    kind: str
    key: str
    length: int  # in elements, like a view's offset and strides


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_Fetch = Callable[[_Storage], bytes]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes of what it is given, so it gets nothing that is shared and mutable.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", kind if kind in _DTYPES:
                return kind
        raise UserError(
            f"{self.path} is refused: it asks for {module}.{name}, which is no plain tensor and could run "
            "code. If you trust the file, load it with transformers and save it as safetensors."
        )

    def persistent_load(self, reference: Any) -> _Storage:
        tag, kind, key, _device, length, *slice_of_another = reference
        if tag != "storage" or kind not in _DTYPES or any(slice_of_another):
            raise ValueError("a storage is of an unknown kind")
        return self.storages.setdefault(key, _Storage(kind, key, length))


def read_torch(path: Path) -> Loaders:
    with reading(path), path.open("rb") as file:
        zipped = file.read(2) == b"PK"
        file.seek(0)
        state, fetch = (_open_zip if zipped else _open_legacy)(file, path)
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(view, _View) for name, view in state.items()
    ):
        raise UserError(f"{path} is not a model's state_dict: it holds other things than named tensors.")
    return {name: partial(_load, path, name, view, fetch) for name, view in state.items()}


def _open_zip(file: IO[bytes], path: Path) -> tuple[Any, _Fetch]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/byteorder" in archive.namelist():
            _check_order(path, little=archive.read(f"{root}/byteorder") == b"little")
        with archive.open(f"{root}/data.pkl") as description:
            state = _Unpickler(description, path).load()

    def fetch(storage: _Storage) -> bytes:
        with zipfile.ZipFile(path) as archive, archive.open(f"{root}/data/{storage.key}") as data:
            return data.read(_size(storage))

    return state, fetch


def _open_legacy(file: IO[bytes], path: Path) -> tuple[Any, _Fetch]:
    def unpickle() -> Any:
        return _Unpickler(file, path).load()

    if unpickle() != _LEGACY_MAGIC:
        raise ValueError("it does not start as a PyTorch file does")
    _protocol, system = unpickle(), unpickle()
    _check_order(path, little=system["little_endian"])
    unpickler = _Unpickler(file, path)
    state, keys = unpickler.load(), unpickle()
    starts, end = {}, file.tell()
    for key in keys:
        starts[key] = end + 8  # after its length
        end = starts[key] + _size(unpickler.storages[key])
    if end > path.stat().st_size:
        raise ValueError(f"it should have {end:,} bytes")

    def fetch(storage: _Storage) -> bytes:
        with path.open("rb") as data:
            data.seek(starts[storage.key])
            return data.read(_size(storage))

    return state, fetch


def _check_order(path: Path, little: bool) -> None:
    if not little:
        raise UserError(f"{path} was written on a big-endian machine. Save it there as safetensors.")


def _size(storage: _Storage) -> int:
    return storage.length * _DTYPES[storage.kind].itemsize


def _load(path: Path, name: str, view: _View, fetch: _Fetch) -> np.ndarray:
    with reading(path):
        flat = np.frombuffer(fetch(view.storage), _DTYPES[view.storage.kind])
        if not _fits(view, len(flat)):
            raise ValueError(f"{name} reaches outside its data")
        strides = [stride * flat.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(flat[view.offset :], view.shape, strides, writeable=False)


def _fits(view: _View, length: int) -> bool:
    """`as_strided` checks nothing, and would read this process's other memory."""
    if not all(type(number) is int and number >= 0 for number in (view.offset, *view.shape, *view.strides)):
        return False
    steps = zip(view.shape, view.strides, strict=True)
    last = view.offset + sum((size - 1) * stride for size, stride in steps)
    # Strides of 0 would let a few bytes claim any amount of memory.
    return 0 in view.shape or (last < length and math.prod(view.shape) <= length)
