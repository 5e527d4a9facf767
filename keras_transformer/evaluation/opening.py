"""Whatever can translate, by the name that the user gave."""

from pathlib import Path

from keras_transformer.artifacts import list_versions
from keras_transformer.errors import UserError
from keras_transformer.inference.base import BaseTranslator


def open_model(name: str) -> BaseTranslator:
    """A model folder, an export (a version, or a base path's highest), or `HOST:PORT/NAME` on a server."""
    path = Path(name)
    address, _, served = name.partition("/")
    if not path.exists() and address.rpartition(":")[2].isdigit() and ":" in address:
        if not served:
            raise UserError(f"Add the served model's name: {address}/NAME.")
        from keras_transformer.client import Client

        return Client(address, served)
    numbered = list_versions(path) if path.is_dir() else {}
    if numbered and not (path / "manifest.json").exists():
        path = numbered[max(numbered)]
    if (path / "saved_model.pb").exists():
        from keras_transformer.export.loading import SavedModelRunner

        return BaseTranslator(SavedModelRunner(path))
    from keras_transformer.translator import Translator

    return Translator.load(path)
