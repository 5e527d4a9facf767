"""Making this machine's NVIDIA GPUs visible to the frameworks, and noticing when they are not."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

_CUSOLVER = "libcusolver.so.11"


def prepare_gpus() -> None:
    """Call before a framework first lists its devices. It may have been imported already."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # A fraction is the user's choice of how much JAX takes at its start.
    if not any(f"{prefix}_MEM_FRACTION" in os.environ for prefix in ("XLA_CLIENT", "XLA_PYTHON_CLIENT")):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not _hidden_by_user():
        _load_cusolver()


def _load_cusolver() -> None:
    """TensorFlow 2.21 uses no GPU unless seven libraries open, and has no search path to this one's wheel.

    It asks for the library by name, which also finds one that is already loaded.
    """
    own_folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    if any(os.path.isfile(Path(folder, _CUSOLVER)) for folder in own_folders):  # noqa: PTH113, which never raises
        return  # TensorFlow prefers the user's own CUDA, whose parts must not be mixed with the wheels'
    for folder in sys.path:
        with suppress(OSError):  # not here, or broken, which `unseen_gpu_warning` leads to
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


def _hidden_by_user() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def _has_driver() -> bool:
    """Asks for its library, which is also there in WSL2, and is not in a container that was given no GPU."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
