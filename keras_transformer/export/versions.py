"""The numbered versions under a base path."""

from pathlib import Path

from keras_transformer.errors import UserError


def versions(base_path: Path) -> dict[int, Path]:
    """TF Serving takes every child whose name is a number for a version."""
    children = base_path.iterdir() if base_path.is_dir() else ()
    return {int(child.name): child for child in children if child.name.isascii() and child.name.isdigit()}


def next_version(base_path: Path) -> Path:
    """Where the next export goes. `base_path` exists afterwards."""
    if base_path.exists() and not base_path.is_dir():
        raise UserError(f"{base_path} is a file. Name a folder to hold the numbered versions.")
    if (base_path / "saved_model.pb").exists():
        raise UserError(f"{base_path} is one version of an export. Name the folder above it.")
    base_path.mkdir(parents=True, exist_ok=True)
    return base_path / str(max(versions(base_path), default=0) + 1)
