"""Files and folders that appear whole or not at all."""

import os
import shutil
import signal
import stat
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

_SUFFIX = ".partial"
_LOCK = ".keras-transformer.lock"
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

_unfinished: dict[Path, int] = {}  # each scratch name's process id, so that a forked child leaves it alone


def writing(path: Path, mode: int | None = None, alone: bool = False) -> AbstractContextManager[Path]:
    """Yield a scratch name beside `path`. What is made there becomes `path` if the block succeeds.

    A file gets `mode`, or else the permissions of the one that it replaces, and until then only its owner can
    read it. A writer that knows itself `alone` always uses one name, and so removes what a killed one left.
    """
    name = uuid.uuid5(uuid.NAMESPACE_URL, ascii(path.name)) if alone else uuid.uuid4()
    scratch = path.parent / f".{name.hex}{_SUFFIX}"
    _remove(scratch)
    return _writing(scratch, path, mode)


@contextmanager
def taking_turns(folder: Path) -> Iterator[Callable[[Path], AbstractContextManager[Path]]]:
    """Wait until no other such block is running in `folder`, and yield a `writing` for its children.

    The system drops the lock however a process ends. All holders use one scratch name, so each can remove
    what a killed one left, without touching what other writers are making there.
    """
    import filelock  # Only writers should pay for this import.

    with filelock.FileLock(folder / _LOCK):
        try:
            scratch = folder / f".{'0' * 32}{_SUFFIX}"
            _remove(scratch)
            yield partial(_writing, scratch)
        finally:
            # A waiter notices that its file is gone, and opens a new one. Windows deletes it on release.
            with suppress(OSError):
                (folder / _LOCK).unlink()


@contextmanager
def _writing(scratch: Path, path: Path, mode: int | None = None) -> Iterator[Path]:
    replaced = path.stat() if path.is_file() else None
    with _removed_at_end(scratch):
        if replaced or mode is not None:
            scratch.touch(0o600, exist_ok=False)
        yield scratch
        for part in [*scratch.rglob("*"), scratch]:
            _flush(part)
        if replaced:
            _copy_permissions(replaced, scratch)
        if mode is not None:
            with suppress(OSError):  # some file systems have no modes
                scratch.chmod(mode)
        scratch.replace(path)
        _flush(path.parent)


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as scratch:
        scratch.write_bytes(content)


def remove_leftovers(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must be its only writer."""
    for path in folder.glob(f".{'?' * 32}{_SUFFIX}"):
        _remove(path)


@contextmanager
def _removed_at_end(scratch: Path) -> Iterator[None]:
    """Remove `scratch` after the block, or when a signal is about to end the process without unwinding it.

    A signal that the program handles or ignores, as `train` and `nohup` do, is left to it. The handler is
    set for the block only, since Python runs one only after the current call into native code has returned.
    """
    taken = []
    if threading.current_thread() is threading.main_thread():  # only the main thread may set a handler
        taken = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    try:
        _unfinished[scratch] = os.getpid()
        for number in taken:
            signal.signal(number, _remove_and_end)
        yield
    finally:
        try:
            _remove(scratch)
        finally:
            _unfinished.pop(scratch, None)
            for number in taken:
                if signal.getsignal(number) is _remove_and_end:
                    signal.signal(number, signal.SIG_DFL)


def _remove_and_end(number: int, _: object) -> None:
    for scratch, process in list(_unfinished.items()):
        if process == os.getpid():
            with suppress(OSError):
                _remove(scratch)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # as process 1 of a container, we would survive the signal


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    mode = old.st_mode & 0o777
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root may give a file away
            os.chown(path, old.st_uid, -1)
        try:
            os.chown(path, -1, old.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # another group gets no more than everyone
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def _flush(path: Path) -> None:
    """Sync `path` to disk. Otherwise a power cut can leave the new name pointing at an empty file."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
