"""What this machine can run, and setting the frameworks up for it: memory, threads and NVIDIA GPUs."""

import ctypes
import os
import platform
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from keras_transformer.errors import UserError

_CUSOLVER = "libcusolver.so.11"
_M_ARENA_MAX = -8  # This is its value in malloc.h.
_HEAPS = 256  # This is more than a server's usual number of threads.
_NO_KERAS = "This needs Keras, which is not installed. Install the whole package. Translating needs no Keras."


_inherited_tensorflow = False


def _note_fork() -> None:
    global _inherited_tensorflow
    context = sys.modules.get("tensorflow.python.eager.context")
    _inherited_tensorflow = bool(context and getattr(context.context_safe(), "_initialized", False))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def refuse_inherited_tensorflow() -> None:
    """A fork does not copy TensorFlow's threads, so its next op would wait for them for ever."""
    if _inherited_tensorflow:
        raise UserError(
            "TensorFlow cannot run in a process that was forked after it had started. Use another engine, "
            "as Translator.load does, or start workers with multiprocessing.get_context('spawn')."
        )


def require_keras() -> None:
    refuse_inherited_tensorflow()
    if not find_spec("keras"):
        raise UserError(_NO_KERAS)


def turn_off_telemetry() -> None:
    """ONNX Runtime would report its use to Microsoft, from a thread that also hangs a forked child's exit."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def reuse_tensor_memory() -> None:
    """Make TensorFlow keep freed memory for its next tensors on the CPU, as it does on a GPU.

    With malloc, a train step's buffers are mapped anew each time, and their page faults take a quarter of
    the step. Call this before TensorFlow's first op.
    """
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**26))  # Its own limit would be 64 GB.


def return_tensor_memory() -> None:
    """Make TensorFlow free its memory. In a server, both of its pools would keep an unloaded model's."""
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "false"
    os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
    # Each version needs a heap of its own, and by default threads share heaps once there are eight per core.
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(_HEAPS, 8 * (os.cpu_count() or 1)))


def limit_tensorflow_threads(threads: int | None) -> None:
    """Size TensorFlow's one thread pool, which is fixed once the first op has run."""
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
    refuse_inherited_tensorflow()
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


def prepare_gpus() -> None:
    """Set GPU memory and libraries up. Call this before a framework first lists its devices."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # A fraction is the user's choice of how much JAX takes at its start.
    if not any(f"{prefix}_MEM_FRACTION" in os.environ for prefix in ("XLA_CLIENT", "XLA_PYTHON_CLIENT")):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not _hidden_by_user():
        _load_cusolver()


def _load_cusolver() -> None:
    """TensorFlow 2.21 uses no GPU unless seven libraries open, and has no search path to this one's wheel.

    It asks for the library by name, which also finds one that is already loaded. With the CUDA wheels
    installed, loading it takes about 0.3 seconds and 200 MB.
    """
    own_folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    if any(os.path.isfile(Path(folder, _CUSOLVER)) for folder in own_folders):  # noqa: PTH113, which never raises
        return  # TensorFlow prefers the user's own CUDA, whose parts must not be mixed with the wheels'.
    for folder in sys.path:
        with suppress(OSError):  # If it is nowhere or broken, `unseen_gpu_warning` tells the user.
            ctypes.CDLL(str(Path(folder, "nvidia/cusolver/lib", _CUSOLVER)))
            return


def hide_gpus() -> None:
    """Keep this process on the CPU. Call before a framework first lists its devices."""
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu")


def unseen_gpu_warning() -> str | None:
    """What to tell a user who has an NVIDIA driver, if Keras's backend sees no GPU; otherwise None."""
    if _hidden_by_user() or not _has_driver():
        return None
    import keras

    if keras.backend.backend() == "jax":
        import jax

        if os.environ.get("JAX_PLATFORMS") == "cpu" or jax.default_backend() != "cpu":
            return None
        return (
            "This machine has an NVIDIA driver, but JAX sees no GPU and will use the CPU. "
            'Install its CUDA libraries: pip install "jax[cuda12]".'
        )
    import tensorflow as tf

    if tf.config.list_physical_devices("GPU"):
        return None
    problem = "This machine has an NVIDIA driver, but TensorFlow sees no GPU and will use the CPU."
    if sys.platform == "win32":
        return f"{problem} On Windows, it can use a GPU only inside WSL2."
    return (
        f'{problem} Install its CUDA libraries: pip install "tensorflow[and-cuda]==2.21.*". '
        "If you have, check that nvidia-smi lists a GPU, and set TF_CPP_MIN_LOG_LEVEL=0 to see why."
    )


def too_new_gpu_warning() -> str | None:
    """What to tell a user whose GPU is newer than TensorFlow's kernels; otherwise None.

    TensorFlow warns of this too, but in the log that the commands hide.
    """
    if _hidden_by_user() or not _has_driver():
        return None
    import keras

    if keras.backend.backend() != "tensorflow":
        return None
    import tensorflow as tf

    built_for = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ())  # such as sm_89
    newest = max((int(re.sub(r"\D", "", name)) // 10 for name in built_for), default=None)
    for gpu in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpu)
        major, minor = details.get("compute_capability", (0, 0))
        if newest is not None and major > newest:
            return (
                f"The {details.get('device_name', 'GPU')} has compute capability {major}.{minor}, and this "
                f"TensorFlow has kernels only up to {newest}. It may take half an hour to start, or fail "
                'with a CUDA error. Train on JAX: pip install "jax[cuda12]", and set KERAS_BACKEND=jax. '
                "To stay on the CPU, set CUDA_VISIBLE_DEVICES=-1."
            )
    return None


def _hidden_by_user() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def _has_driver() -> bool:
    """Whether the driver's library loads. It does in WSL2, and not in a container that was given no GPU."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
