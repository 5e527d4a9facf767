"""The compiled kernels, if they were built, and the structs of c/program.h as Python sees them."""

import ctypes
import os
import zlib
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from keras_transformer.checks import check_choice
from keras_transformer.errors import UserError
from keras_transformer.progress import logger

_SOURCES = Path(__file__).parent / "c"
_VARIABLE = "KERAS_TRANSFORMER_KERNELS"


class Instruction(ctypes.Structure):
    """One operation over a batch's rows."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("operation", "x", "y", "other", "inputs", "outputs")),
        *((name, ctypes.c_int) for name in ("activation", "is_signed", "layer")),
        *((name, ctypes.c_int) for name in ("heads", "groups", "d_k", "d_v")),
        ("number", ctypes.c_float),
        *((name, ctypes.c_void_p) for name in ("matrix", "sums", "scales", "bias")),
    )


class Model(ctypes.Structure):
    """Where the instructions are, and the sizes of a batch's buffers."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("encoder", "decoder", "output")),
        *((name, ctypes.c_int) for name in ("slots", "widest", "layers", "key_value_width")),
        *((name, ctypes.c_int) for name in ("cached_bytes", "logit_rows")),
    )


@cache
def _extension() -> Any:
    try:
        module = import_module("keras_transformer.engines.cpu.native._kernels")
    except ModuleNotFoundError:
        return None
    except ImportError as error:
        logger.warning(f"The native kernels are built, but do not load ({error}). Install again.")
        return None
    # A clone may have changed since its build, and older kernels would misread what they are given.
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))
    if sources and zlib.crc32(sources) >> 1 != module.SOURCES_CRC:
        logger.warning("The native kernels are older than their sources. To use them, install again.")
        return None
    return module


def is_built() -> bool:
    return _extension() is not None


def kernels() -> Any:
    if not is_built():
        raise UserError(
            "The native kernels are not built. They need GCC or Clang, and Python's headers: install those, "
            "and then this package again. Or load the model with the ONNX engine."
        )
    return _extension()


def instruction_sets() -> list[str]:
    """Those that this processor has, the fastest first."""
    return kernels().INSTRUCTION_SETS.split()


def chosen_instruction_set() -> str:
    name = os.environ.get(_VARIABLE) or instruction_sets()[0]
    check_choice(_VARIABLE, name, instruction_sets())
    return name
