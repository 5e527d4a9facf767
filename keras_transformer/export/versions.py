"""The numbered versions under a base path."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from keras_transformer.errors import UserError

if TYPE_CHECKING:
    from keras_transformer.store import Bundle

FORMAT = "keras-transformer export"
FORMAT_VERSION = 1

VERSION_NAME = re.compile(r"[+-]?[0-9]+")
_MAIN_FILES = ("saved_model.pb", "model.bin")


def manifest_of(bundle: "Bundle", **options: object) -> bytes:
    from keras_transformer import store  # which loads Keras

    return store.to_json(
        {"format": FORMAT, "format_version": FORMAT_VERSION, **options, "model": store.describe(bundle)[0]}
    )


def list_versions(base_path: Path) -> dict[int, Path]:
    """As TF Serving sees them: the children whose names are 64-bit integers (`007` is 7), whole or not."""
    return {
        int(child.name): child
        for child in sorted(base_path.iterdir())
        if VERSION_NAME.fullmatch(child.name) and abs(int(child.name)) < 2**63
    }


def next_version(base_path: Path, main_file: str = "saved_model.pb") -> Path:
    """Where the next export goes, whose format `main_file` tells. `base_path` exists afterwards."""
    if base_path.exists() and not base_path.is_dir():
        raise UserError(f"{base_path} is a file. Name a folder to hold the numbered versions.")
    if any(any(base_path.glob(f"[0-9]*/{name}")) for name in _MAIN_FILES if name != main_file):
        raise UserError(f"{base_path} holds exports of another format. Name another folder.")
    if any((base_path / name).exists() for name in _MAIN_FILES):
        raise UserError(f"{base_path} is one version of an export. Name the folder above it.")
    base_path.mkdir(parents=True, exist_ok=True)
    return base_path / str(max([0, *list_versions(base_path)]) + 1)
