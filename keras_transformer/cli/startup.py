"""Opening the model that a command names, and importing the frameworks without their start-up log."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from keras_transformer.artifacts import highest_version
from keras_transformer.errors import Adapted, UserError
from keras_transformer.runtime import require_keras, too_new_gpu_warning
from keras_transformer.translator import Translator, choose_engine

KEY_VARIABLE = "KERAS_TRANSFORMER_API_KEY"


def server_of(name: str) -> str | None:
    """The address in a model's name of the form `HOST:PORT/NAME`, or None if the name is a path."""
    address = name.partition("/")[0]
    _, colon, port = address.rpartition(":")
    return address if colon and port.isdigit() and not Path(name).exists() else None


def open_model(
    name: str,
    engine: str = "auto",
    quantization: str | None = None,
    threads: int | None = None,
    key_variable: str = KEY_VARIABLE,
) -> Translator:
    """`Translator.load`, or the model on a server if `name` is `HOST:PORT/NAME`."""
    if address := server_of(name):
        if not (served := name.partition("/")[2]):
            raise UserError(f"Add the served model's name: {address}/NAME.")
        if engine != "auto" or quantization or threads:
            raise UserError(f"{name} runs on a server, which chooses the engine, precision and threads.")
        return open_served(address, served, key_variable=key_variable)
    path = highest_version(Path(name))
    if choose_engine(path, engine, quantization, threads) == "tensorflow":
        import_frameworks()
        warn_of_too_new_gpu()
    return Translator.load(path, engine=engine, quantization=quantization, threads=threads)


def open_served(
    address: str, name: str, api_key: str | None = None, key_variable: str = KEY_VARIABLE, **options: Any
) -> Translator:
    """The model on a server. `options` are `Client`'s, and the key is by default in `key_variable`."""
    if api_key is None:
        api_key = os.environ.get(key_variable, "").strip() or None
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would log each failed attempt above our message.
    from keras_transformer.client import Client

    return Translator.from_engine(Client(address, name, api_key=api_key, **options).engine)


def import_frameworks() -> None:
    """Import Keras and its backend quietly. Set TF_CPP_MIN_LOG_LEVEL=0 to see TensorFlow's log."""
    require_keras()
    gc.set_threshold(50_000)  # Importing and tracing make millions of lasting objects, so collect less often.
    if not find_spec("tensorflow") and find_spec("jax"):
        os.environ.setdefault("KERAS_BACKEND", "jax")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        return
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with _muted_stderr():
        import keras  # noqa: F401
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)


def warn_of_too_new_gpu() -> None:
    if warning := too_new_gpu_warning():
        warnings.warn(warning, Adapted, stacklevel=2)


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
