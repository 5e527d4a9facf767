"""The files that a folder or a glob stands for."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from keras_transformer.artifacts import RUN_MARK, RUN_RECORD, TRAINING
from keras_transformer.errors import UserError


def is_glob(path: Path) -> bool:
    """A file that exists is never a pattern, whatever signs its name has."""
    return _has_wildcard(str(path)) and not os.path.lexists(path)


def names_several(path: Path) -> bool:
    return os.path.isdir(path) or is_glob(path)  # noqa: PTH112 (Path.is_dir raises if it may not look)


def root_of(path: Path) -> Path:
    """The folder below which its files lie."""
    if is_glob(path):
        return next(up for up in path.parents if not _has_wildcard(str(up)) or up.is_dir())
    return path if path.is_dir() else path.parent


def short_name(path: Path) -> str:
    """What messages call it. Even `.` has a name."""
    if not names_several(path):
        return path.name
    root = root_of(path)
    return Path(root.resolve().name, path.relative_to(root)).as_posix()


def files_of(path: Path) -> list[Path]:
    """The files in a folder and below it. A glob may match both files and folders."""
    if not is_glob(path):
        return list(_files_in(path))
    root = root_of(path)  # Unlike Path.glob, this leaves out hidden files, as a shell does.
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    matches = sorted(root / name for name in names)
    if not matches:
        raise UserError(f"{path} matches no file. Check the pattern and the current folder.")
    found = (file for match in matches for file in (_files_in(match) if match.is_dir() else [match]))
    return list(filter(Path.is_file, dict.fromkeys(found)))


def _has_wildcard(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def _files_in(folder: Path) -> Iterator[Path]:
    """Without hidden ones, and those with which an office program locks a file."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not _is_left_out(Path(parent, name)))
        files = (Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$")))
        yield from filter(Path.is_file, files)


def _is_left_out(folder: Path) -> bool:
    """Installed packages are other people's text, and a run's folder has its validation sets."""
    if folder.name.startswith(".") or folder.name == "node_modules":
        return True
    signs = folder / "pyvenv.cfg", folder / TRAINING / RUN_RECORD, folder / TRAINING / RUN_MARK
    return any(map(os.path.exists, signs))
