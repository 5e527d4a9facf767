"""The base path on disk: a folder of numbered versions. Needs no TensorFlow, so mistakes show at once."""

from pathlib import Path

from keras_transformer.artifacts import VERSION_NAME, list_versions
from keras_transformer.checks import as_path
from keras_transformer.errors import UserError


def fingerprint(folder: Path) -> frozenset[tuple[Path, int, int]]:
    """A value that changes whenever anything in `folder` does."""
    try:
        stats = {path: path.stat() for path in [folder, *folder.rglob("*")]}
    except OSError:  # being copied or deleted right now
        return frozenset()
    return frozenset((path, stat.st_size, stat.st_ctime_ns) for path, stat in stats.items())


def local_path(base_path: str | Path) -> Path:
    if "://" in str(base_path) or "\0" in str(base_path):
        raise UserError(f"{base_path} is not a local folder. Copy or mount the model on this machine.")
    return as_path(base_path)


def check_base_path(base_path: str | Path) -> Path:
    """Return `base_path` as an absolute path, if it holds a version."""
    path = local_path(base_path)
    try:
        if path.is_dir() and list_versions(path):
            return path.absolute()
        raise UserError(_why_no_versions(path))
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None


def _why_no_versions(path: Path) -> str:
    export = f"Write one with `keras-transformer export MODEL {path}`."
    if not path.exists():
        return f"{path} does not exist, so there is no model to serve. {export}"
    if not path.is_dir():
        return f"{path} is a file. Give the folder that holds the numbered versions (1, 2, ...)."
    if (path / "saved_model.pb").exists():
        whole = path.resolve()
        if VERSION_NAME.fullmatch(whole.name):
            return f"{path} is one version of a model. Give the folder above it: {whole.parent}"
        return f"{path} is a SavedModel with no version number. Move it to BASE_PATH/1 and serve BASE_PATH."
    if (path / "manifest.json").exists():
        return (
            f"{path} is a training folder, which cannot be served as it is. "
            f"Run `keras-transformer export {path} BASE_PATH`, then serve BASE_PATH."
        )
    if below := sorted({found.parents[1] for found in path.glob("*/*/saved_model.pb")}):
        return f"{path} holds models, not versions. Give one model's folder: {', '.join(map(str, below))}"
    return f"{path} holds no model version (a folder named 1, 2, ...). {export}"
