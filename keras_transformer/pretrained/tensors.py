"""A checkpoint's tensors, and the account of which have been used: none may be skipped silently."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np

from keras_transformer.errors import UserError

Loaders: TypeAlias = dict[str, Callable[[], np.ndarray]]  # a tensor is read only when it is taken

_SHOWN = 8


class Tensors:
    """float32 arrays under PyTorch's names and in its layouts: a linear weight is `[outputs, inputs]`."""

    def __init__(self, loaders: Loaders, origin: str) -> None:
        self._loaders = {_present_name(name): load for name, load in loaders.items()}
        self._origin = origin
        self._unused = set(self._loaders)

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def names(self) -> list[str]:
        """All of them, taken or not."""
        return sorted(self._loaders)

    def take(self, name: str) -> np.ndarray:
        if name not in self._loaders:
            raise UserError(f"{self._origin} has no tensor {name}, which its config.json calls for.")
        self._unused.discard(name)
        return np.array(self._loaders[name](), dtype="float32", order="C")

    def ignore(self, *patterns: str) -> None:
        """Mark as unneeded the tensors whose whole name matches one of these regular expressions."""
        for pattern in patterns:
            self._unused = {name for name in self._unused if not re.fullmatch(pattern, name)}

    def finish(self) -> None:
        """Refuse the checkpoint if a tensor was neither taken nor ignored."""
        if unused := sorted(self._unused):
            more = f" and {len(unused) - _SHOWN} more" if len(unused) > _SHOWN else ""
            raise UserError(
                f"{self._origin} has tensors that this architecture has no place for: "
                f"{', '.join(unused[:_SHOWN])}{more}. It is an unsupported variant, or does not fit its "
                "config.json."
            )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure as damage to `path`. Bad bytes can make a parser raise almost anything."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).rstrip(".") or type(error).__name__
        raise UserError(f"{path} is damaged or cut short: {reason}. Download or copy it again.") from None


def _present_name(name: str) -> str:
    """The first BERT checkpoints kept TensorFlow's names for these, even in PyTorch files."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
