"""Importing the frameworks without their start-up log."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from keras_transformer.runtime import require_keras


def import_frameworks() -> None:
    """Import Keras and its backend quietly. Set TF_CPP_MIN_LOG_LEVEL=0 to see TensorFlow's log."""
    require_keras()
    gc.set_threshold(50_000)  # collect less often: importing and tracing make millions of lasting objects
    if not find_spec("tensorflow") and find_spec("jax"):
        os.environ.setdefault("KERAS_BACKEND", "jax")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        return
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with _muted_stderr():
        import keras  # noqa: F401
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def _muted_stderr() -> Iterator[None]:
    """TensorFlow's C++ writes its first lines to descriptor 2 before it reads any log setting."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
