"""Files and folders that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SUFFIX = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a scratch name beside `path`. What is made there becomes `path` if the block succeeds."""
    scratch = path.parent / f".{uuid.uuid4().hex}{_SUFFIX}"
    try:
        yield scratch
        for part in [*scratch.rglob("*"), scratch]:
            _flush(part)
        scratch.replace(path)
        _flush(path.parent)
    finally:
        _remove(scratch)


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as scratch:
        scratch.write_bytes(content)


def remove_leftovers(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must be its only writer."""
    for path in folder.glob(f".{'?' * 32}{_SUFFIX}"):
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def _flush(path: Path) -> None:
    """Without this, a power cut can leave the new name pointing at an empty file."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
