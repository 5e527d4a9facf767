"""Opening a model folder, an export or a served model, by the name that the user gave."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_transformer.artifacts import Kind, highest_version, kind_of
from keras_transformer.errors import Caller, UserError
from keras_transformer.inference.base import BaseTranslator
from keras_transformer.runtime import limit_tensorflow_threads
from keras_transformer.translator import Translator, choose_engine


def open_model(
    name: str,
    engine: str = "auto",
    quantization: str | None = None,
    threads: int | None = None,
    before_tensorflow: Callable[[], None] = lambda: None,
) -> BaseTranslator:
    """A model folder, an export (a version, or a base path's highest), or `HOST:PORT/NAME` on a server.

    The rest is as in `Translator.load`. `before_tensorflow` is called only if TensorFlow is going to load.
    """
    path = highest_version(Path(name))
    address, _, served = name.partition("/")
    _, colon, port = address.rpartition(":")
    if kind_of(path) is Kind.MISSING and colon and port.isdigit():
        if not served:
            raise UserError(f"Add the served model's name: {address}/NAME.")
        if engine != "auto" or quantization or threads:
            raise UserError(f"{name} runs on a server, which chooses the engine, precision and threads.")
        return open_served(address, served)
    if kind_of(path) is Kind.SAVED_MODEL:
        if engine == "onnx" or quantization == "int8":
            raise UserError(f"{name} is a SavedModel, which only TensorFlow runs. Name its model folder.")
        before_tensorflow()
        from keras_transformer.export.saved_model import open_saved_model

        limit_tensorflow_threads(threads)
        return open_saved_model(path)
    if choose_engine(path, engine, quantization, threads) == "tensorflow":
        before_tensorflow()
    return Translator.load(path, engine=engine, quantization=quantization, threads=threads)


def open_served(address: str, name: str, api_key: str | None = None, **options: Any) -> BaseTranslator:
    """A `Client`, whose key is by default the one in KERAS_TRANSFORMER_API_KEY."""
    if api_key is None:
        api_key = os.environ.get("KERAS_TRANSFORMER_API_KEY", "").strip() or None
    if Caller.on_command_line:  # gRPC would log every failed attempt, above our one message about them
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from keras_transformer.client import Client

    return Client(address, name, api_key=api_key, **options)
