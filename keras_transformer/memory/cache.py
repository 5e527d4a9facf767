"""Stored indexes, in the user's cache folder: memory/ORIGIN/CONTENT.

CONTENT is a digest of all that decides the entries, so an index is never stale. ORIGIN is one of the files'
names, and holds only its latest index, from which the next is made. Anything here may be deleted at any time.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import platformdirs

from keras_transformer import __version__
from keras_transformer.atomic import taking_turns, write_bytes
from keras_transformer.errors import UserError
from keras_transformer.memory.index import Index
from keras_transformer.progress import logger

FORMAT_VERSION = 1  # Raise this whenever an index would hold anything else for the same files.
MOST_BYTES = 2**31
MOST_IDLE_SECONDS = 30 * 24 * 3600
LEAST_BYTES = 100_000  # Smaller files are indexed in an instant, and leave no copy behind.

_warn_once = lru_cache(maxsize=16)(logger.warning)


class Content:
    """Files as they are now, with the `settings` that say how they are read."""

    def __init__(self, files: Sequence[Path], settings: object) -> None:
        self._files, self._states = files, file_states(files)
        self.size = sum(size for size, *_ in self._states)
        try:
            self.digest = _digest([settings, [(path.name, _file_digest(path)) for path in files]])
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None

    @property
    def is_unchanged(self) -> bool:
        return file_states(self._files) == self._states


def file_states(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """What changes when a file does, its size first."""
    states: list[tuple[int, ...]] = []
    for path in files:
        try:
            found = path.stat()
            states.append((found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino))
        except OSError:
            states.append((0,))
    return states


def index_of(origin: object, content: Content, part: object, fill: Callable[[Index], None]) -> Index:
    """The stored index of that `part` of the content, or else a new one that `fill` has read it into."""
    if content.size >= LEAST_BYTES:
        try:
            return _stored(_root() / _name(origin, part), _name(content.digest, part), content, fill)
        except UserError:
            raise
        except (OSError, ValueError) as error:  # Tantivy raises the second, as for a full disk.
            _warn_once(f"The memory's index cannot be stored, so each start makes it again: {error}")
    index = Index()
    fill(index)
    return index


def record_of(origin: object, content: Content, make: Callable[[], Any]) -> Any:
    """What `make` finds out about the content, which must be fit for JSON."""
    if content.size < LEAST_BYTES:
        return make()
    name = _name(content.digest, "record")
    with suppress(OSError, ValueError):
        os.utime(path := _root() / _digest(origin) / name)
        return json.loads(path.read_bytes())
    record = make()
    with suppress(OSError):
        if content.is_unchanged:
            shutil.rmtree(home := _root() / _digest(origin), ignore_errors=True)
            home.mkdir()
            write_bytes(home / name, json.dumps(record).encode())
    return record


def _name(*parts: object) -> str:
    """Another release neither opens this one's indexes nor builds on them."""
    return _digest([FORMAT_VERSION, __version__, version("tantivy"), *parts])


def _stored(home: Path, name: str, content: Content, fill: Callable[[Index], None]) -> Index:
    for folder in home.parent.glob(f"*/{name}"):
        if (found := _opened(folder)) is not None:
            return found
    home.mkdir(exist_ok=True)
    with taking_turns(home) as writing:
        if (found := _opened(home / name)) is not None:  # Another process has just made it.
            return found
        earlier = _indexes(home)
        with writing(home / name) as scratch:
            index = _successor(earlier, scratch)
            fill(index)
            index.store()
            del index  # Windows cannot rename a folder whose files are open.
            for folder in earlier:
                shutil.rmtree(folder, ignore_errors=True)
        index = Index(home / name)
        if not content.is_unchanged:  # It may hold some of the new content, which its name would deny.
            shutil.rmtree(home / name, ignore_errors=True)
    _make_room(home)
    return index


def _opened(folder: Path) -> Index | None:
    """None if it is missing or damaged."""
    with suppress(OSError, ValueError, EOFError):
        if any(folder.iterdir()):
            os.utime(folder)
            return Index(folder)
    return None


def _successor(earlier: list[Path], scratch: Path) -> Index:
    """A copy of an earlier index of the same files, which has most of the entries, or else an empty one."""
    with suppress(OSError):
        if earlier and (old := _opened(earlier[0])) is not None and not old.is_worn:
            return Index(shutil.copytree(earlier[0], scratch))
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    return Index(scratch)


def _indexes(home: Path) -> list[Path]:
    return list(home.glob("[!.]*"))


def _make_room(kept: Path) -> None:
    """Delete the indexes that were used longest ago. A process that has one open goes on using it."""
    homes = []
    for home in kept.parent.iterdir():
        with suppress(OSError):
            used = max(path.stat().st_mtime for path in [home, *home.iterdir()])
            homes.append((home == kept, used, sum(path.stat().st_size for path in home.glob("*/*")), home))
    total, now = 0, time.time()
    for is_kept, used, size, home in sorted(homes, reverse=True):
        total += size
        if not is_kept and (total > MOST_BYTES or now - used > MOST_IDLE_SECONDS):
            shutil.rmtree(home, ignore_errors=True)


def _root() -> Path:
    """An index holds the users' text, and decides what they are told is approved, so it is theirs alone."""
    root = platformdirs.user_cache_path("keras-transformer", appauthor=False) / "memory"
    root.mkdir(0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid"):
        if root.stat().st_uid != os.getuid():
            raise OSError(f"{root} belongs to another user")
        root.chmod(0o700)
    return root


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
