"""A published model's tensors: how they become our weights, and the three kinds of file that hold them.

Those are safetensors, HDF5 and PyTorch files. No code in them is run.
"""

import hashlib
import math
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import h5py
import ml_dtypes  # also lets NumPy, and so safetensors, read bfloat16
import numpy as np
from safetensors import safe_open

from keras_transformer.errors import UserError
from keras_transformer.models.tensor_file import Deferred

Loaders: TypeAlias = dict[str, Callable[[], np.ndarray]]  # each reads its tensor on demand

_SHOWN = 8  # unused tensors that an error names
_H5_VARIABLES = {"kernel": "weight", "embeddings": "weight", "gamma": "weight", "beta": "bias"}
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


class Tensors:
    """float32 arrays under PyTorch's names and in its layouts: a linear weight is `[outputs, inputs]`.

    It notes which have been taken, so that none is skipped silently. `origin` names them in errors.
    """

    def __init__(self, paths: list[Path], read: Callable[[Path], Loaders], origin: str) -> None:
        self._loaders: dict[str, tuple[Path, Callable[[], np.ndarray]]] = {}
        for path in paths:
            with _reading(path):
                self._loaders |= {_modern_name(name): (path, load) for name, load in read(path).items()}
        self.origin = origin
        self._unused = set(self._loaders)

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def names(self) -> list[str]:
        """The names of all tensors, taken or not."""
        return sorted(self._loaders)

    def claim(self, name: str) -> None:
        """Note that this tensor will be taken."""
        if name not in self._loaders:
            raise UserError(f"{self.origin} has no tensor {name}, which its config.json calls for.")
        self._unused.discard(name)

    def take(self, name: str) -> np.ndarray:
        """Read a tensor. The array may be read-only."""
        self.claim(name)
        path, load = self._loaders[name]
        with _reading(path):
            return np.asarray(load(), dtype="float32", order="C")

    def are_equal(self, one: str, other: str) -> bool:
        """Compare two tensors by their hashes, so that they need not be in memory together."""
        return self._digest(one) == self._digest(other)

    def _digest(self, name: str) -> tuple[tuple[int, ...], bytes]:
        array = self.take(name)
        return array.shape, hashlib.sha256(array.reshape(-1).data).digest()

    def ignore(self, *patterns: str) -> None:
        """Mark as unneeded the tensors whose whole name matches one of these regular expressions."""
        for pattern in patterns:
            self._unused = {name for name in self._unused if not re.fullmatch(pattern, name)}

    def finish(self) -> None:
        """Refuse the checkpoint if a tensor was neither taken nor ignored."""
        if unused := sorted(self._unused):
            more = f" and {len(unused) - _SHOWN} more" if len(unused) > _SHOWN else ""
            raise UserError(
                f"{self.origin} has tensors that this architecture has no place for: "
                f"{', '.join(unused[:_SHOWN])}{more}. It is an unsupported variant, or does not fit its "
                "config.json."
            )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Report a failure as damage to `path`. Bad bytes can make a parser raise almost anything."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).rstrip(".") or type(error).__name__
        raise UserError(f"{path} is damaged or cut short: {reason}. Download or copy it again.") from None


def _modern_name(name: str) -> str:
    """The first BERT checkpoints kept TensorFlow's names for these, even in PyTorch files."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


class TensorSource(NamedTuple):
    """The published tensor that a weight comes from, and what is done to it on the way."""

    name: str
    change: Callable[[np.ndarray], np.ndarray] = np.asarray


def tied_name(tensors: Tensors, names: list[str], advice: str = "Only tied ones can be read.") -> str:
    """A name of the one matrix that a checkpoint stores under any or all of these."""
    first, *copies = [name for name in names if name in tensors] or names[:1]
    for name in copies:
        if not tensors.are_equal(name, first):
            raise UserError(f"The checkpoint's {name} differs from its {first}. {advice}")
    return first


def map_weights(
    shapes: Iterable[tuple[str, tuple[int, ...]]],
    tensors: Tensors,
    layer_names: Mapping[str, str],
    special: Mapping[str, TensorSource],
) -> dict[str, Deferred]:
    """Our weights. Every tensor must be used or ignored, and be finite and of the right shape.

    Args:
        shapes: each weight's name, as in `named_weights`, and its shape.
        layer_names: maps a regular expression for the path of one of our layers to the published layer's
            name, which may refer to its groups.
        special: maps a regular expression for a weight's name to its source, where that is no plain copy. A
            source without a name is the usual tensor.
    """
    weights = {}
    for ours, shape in shapes:
        source = next(
            (one for pattern, one in special.items() if re.fullmatch(pattern, ours)), TensorSource("")
        )
        source = source._replace(name=source.name or _their_name(ours, layer_names))
        tensors.claim(source.name)
        weights[ours] = Deferred(shape, partial(_checked, tensors, source, shape, ours.endswith(".kernel")))
    tensors.finish()
    if "embedding.table" in weights:
        # Check this one now, because a wrong vocab_size would make the tokenizer huge.
        weights["embedding.table"].load()
    return weights


def _checked(tensors: Tensors, source: TensorSource, shape: tuple[int, ...], transposed: bool) -> np.ndarray:
    array = source.change(tensors.take(source.name))
    array = array.T if transposed else array
    if array.shape != shape:
        raise UserError(
            f"{source.name} of {tensors.origin} has shape {array.shape}, where the model's settings call for "
            f"{shape}. Check its config.json."
        )
    if not np.isfinite([array.min(), array.max()]).all():
        raise UserError(f"{tensors.origin} is damaged: {source.name} holds values that are not finite.")
    return array


def _their_name(ours: str, layer_names: Mapping[str, str]) -> str:
    layer, _, variable = ours.rpartition(".")
    for pattern, theirs in layer_names.items():
        if match := re.fullmatch(pattern, layer):
            return match.expand(theirs) + (".bias" if variable in ("bias", "beta") else ".weight")
    raise UserError(f"These settings add the weight {ours}, which the published model does not have.")


def read_safetensors(path: Path) -> Loaders:
    def load(name: str) -> np.ndarray:
        # The file is mapped, and what has been read of it counts as our memory until it is closed.
        with safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    with safe_open(path, "numpy") as file:
        return {name: partial(load, name) for name in file.keys()}  # noqa: SIM118


def read_h5(path: Path) -> Loaders:
    """`tf_model.h5`, as the TensorFlow models of transformers 2 to 4 wrote it."""
    loaders: Loaders = {}

    def add(place: str, item: h5py.HLObject) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        if item.external or item.is_virtual:
            raise UserError(f"{path} takes {place} from another file, which a checkpoint may not do.")
        name = _torch_name(place)
        if name in loaders:
            raise UserError(f"{path} has two tensors that stand for {name}; one is {place}.")
        loaders[name] = lambda: item[()].T if place.endswith("/kernel:0") else item[()]

    h5py.File(path, "r").visititems(add)
    return loaders


def _torch_name(place: str) -> str:
    """PyTorch's name for the weight at LAYER/SCOPE/.../VARIABLE:0. The scopes spell it, as in these:

    encoder/tf_t5with_lm_head_model/encoder/block_._0/layer_._0/SelfAttention/q/kernel:0
    model/tf_marian_mt_model/model/encoder/layers.0/fc1/bias:0
    mlm___cls/tf_bert_for_pre_training/mlm___cls/predictions/transform/LayerNorm/gamma:0
    """
    *scopes, variable = place.removesuffix(":0").split("/")
    scopes = [scope for scope in scopes[1:] if not scope.startswith("tf_")]
    for shared in ("model.shared", "shared"):  # its scope is repeated or nested, depending on the release
        if shared in scopes:
            scopes = [shared]
    # `a___b` stands for b, and `a_._0` for a.0.
    scopes = [scope.rpartition("___")[2].replace("_._", ".") for scope in scopes]
    return ".".join([*scopes, _H5_VARIABLES.get(variable, variable)])


class _Storage(NamedTuple):
    """A flat array in a PyTorch file, which one or more tensors share."""

    kind: str
    key: str
    size: int  # in bytes


class _View(NamedTuple):
    """A tensor in a PyTorch file: a strided view of a storage. Its offset and strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_Fetch = Callable[[_Storage], bytes | np.ndarray]


class _Unpickler(pickle.Unpickler):
    """Admits only the few names that describe tensors, and gives the pickle inert stand-ins for those."""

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
        return self.storages.setdefault(key, _Storage(kind, key, length * _DTYPES[kind].itemsize))


def read_torch(path: Path) -> Loaders:
    """`pytorch_model.bin`, without PyTorch.

    A pickle describes the tensors, and the storages' bytes lie outside it: in a zip archive since PyTorch
    1.6, and after the pickle before that.
    """
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
        file.seek(0)
        state, fetch = _open_zip(path) if zipped else _open_legacy(file, path)
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(view, _View) for name, view in state.items()
    ):
        raise UserError(f"{path} is not a model's state_dict: it holds other things than named tensors.")
    return {name: partial(_load_view, name, view, fetch) for name, view in state.items()}


def _open_zip(path: Path) -> tuple[Any, _Fetch]:
    archive = zipfile.ZipFile(path)
    root = archive.namelist()[0].partition("/")[0]
    if f"{root}/byteorder" in archive.namelist():
        _check_order(path, little=archive.read(f"{root}/byteorder") == b"little")
    state = _Unpickler(archive.open(f"{root}/data.pkl"), path).load()
    return state, lambda storage: archive.open(f"{root}/data/{storage.key}").read(storage.size)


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
        starts[key] = end + 8  # each storage begins with its length
        end = starts[key] + unpickler.storages[key].size
    if end > path.stat().st_size:
        raise ValueError(f"it should have {end:,} bytes")
    return state, lambda storage: np.fromfile(path, "uint8", storage.size, offset=starts[storage.key])


def _check_order(path: Path, little: bool) -> None:
    if not little:
        raise UserError(f"{path} was written on a big-endian machine. Save it there as safetensors.")


def _load_view(name: str, view: _View, fetch: _Fetch) -> np.ndarray:
    flat = np.frombuffer(fetch(view.storage), _DTYPES[view.storage.kind])
    if not _fits(view, len(flat)):
        raise ValueError(f"{name} reaches outside its data")
    strides = [stride * flat.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(flat[view.offset :], view.shape, strides, writeable=False)


def _fits(view: _View, length: int) -> bool:
    """Whether `view` stays inside its storage. `as_strided` would read whatever memory lies beyond."""
    if not all(type(number) is int and number >= 0 for number in (view.offset, *view.shape, *view.strides)):
        return False
    steps = zip(view.shape, view.strides, strict=True)
    last = view.offset + sum((size - 1) * stride for size, stride in steps)
    # Strides of 0 would let a few bytes claim any amount of memory.
    return 0 in view.shape or (last < length and math.prod(view.shape) <= length)
