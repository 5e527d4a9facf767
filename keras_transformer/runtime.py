"""What this machine can run. The ONNX engine runs anywhere; the graph needs TensorFlow and its text ops."""

import ctypes
import os
import platform
from importlib.util import find_spec

from keras_transformer.errors import UserError

_M_ARENA_MAX = -8  # from malloc.h
_HEAPS = 256  # more than a server's usual number of threads
_NO_KERAS = (
    "This needs Keras, which is not installed. Install the whole package, or translate on the ONNX engine."
)


def require_keras() -> None:
    if not find_spec("keras"):
        raise UserError(_NO_KERAS)


def reuse_tensor_memory() -> None:
    """Make TensorFlow keep freed memory for its next tensors on the CPU, as it does on a GPU.

    With malloc, a train step's buffers are mapped anew each time, and their page faults take a quarter of
    the step. Call this before TensorFlow's first op.
    """
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**26))  # its own limit would be 64 GB


def return_tensor_memory() -> None:
    """The opposite, for a server: both of TensorFlow's pools would keep an unloaded model's memory."""
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "false"
    os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
    # Each version needs a heap of its own, and by default threads share heaps once there are eight per core.
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(_HEAPS, 8 * (os.cpu_count() or 1)))


def limit_tensorflow_threads(threads: int | None) -> None:
    """The process has one pool, whose size is fixed when the first op runs."""
    if threads is None:
        return
    require_decoding()
    import tensorflow as tf

    try:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    except RuntimeError:
        raise UserError("TensorFlow has started, so its number of threads can no longer change.") from None


def decoding_obstacle() -> str | None:
    """Why the TensorFlow graph cannot run in this process, or None if it can."""
    if not find_spec("keras"):
        return _NO_KERAS
    import keras

    if keras.backend.backend() != "tensorflow":
        return (
            "The TensorFlow engine and the SavedModel need Keras's TensorFlow backend, not "
            f"{keras.backend.backend()}. Install TensorFlow and set KERAS_BACKEND=tensorflow."
        )
    return _text_obstacle()


def require_decoding() -> None:
    if obstacle := decoding_obstacle():
        raise UserError(obstacle)


def load_text_ops() -> None:
    """Register the tokenizer's ops, without which an exported model cannot load."""
    if obstacle := _text_obstacle():
        raise UserError(obstacle)
    import tensorflow_text  # noqa: F401


def _text_obstacle() -> str | None:
    if find_spec("tensorflow_text") is not None:
        return None
    return (
        "The TensorFlow engine and the SavedModel need tensorflow-text, which is not installed. It has "
        "wheels for x86-64 Linux and Apple Silicon only, so on Windows use WSL2. Training and the ONNX "
        "engine work without it."
    )
