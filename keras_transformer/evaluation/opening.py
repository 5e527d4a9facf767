"""Opening a model folder, an export or a served model, by the name that the user gave."""

from pathlib import Path

from keras_transformer.artifacts import Kind, kind_of, list_versions
from keras_transformer.errors import UserError
from keras_transformer.inference.base import BaseTranslator


def open_model(name: str) -> BaseTranslator:
    """A model folder, an export (a version, or a base path's highest), or `HOST:PORT/NAME` on a server."""
    path = Path(name)
    address, _, served = name.partition("/")
    _, colon, port = address.rpartition(":")
    if kind_of(path) is Kind.MISSING and colon and port.isdigit():
        if not served:
            raise UserError(f"Add the served model's name: {address}/NAME.")
        from keras_transformer.client import Client

        return Client(address, served)
    if kind_of(path) is Kind.VERSIONS:
        versions = list_versions(path)
        path = versions[max(versions)]
    if kind_of(path) is Kind.SAVED_MODEL:
        from keras_transformer.export.saved_model import SavedModelRunner

        return BaseTranslator(SavedModelRunner(path))
    from keras_transformer.translator import Translator

    return Translator.load(path)
