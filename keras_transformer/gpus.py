"""Whether the frameworks see this machine's NVIDIA GPUs."""

import ctypes
import os
import sys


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
