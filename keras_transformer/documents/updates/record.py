"""The hidden file beside an output that says what we wrote there.

It is JSON Lines. A run appends to it as it goes, so that nothing is translated twice however the run ends.
A run that finishes writes it anew, with one line for each file, so that it merges well in version control.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from keras_transformer import atomic
from keras_transformer.artifacts import Format
from keras_transformer.errors import UserError
from keras_transformer.progress import logger

FORMAT = Format("keras-transformer record")
SUFFIX = ".keras-transformer"
_DIGITS = 24
_LONGEST_NAME = 50  # characters of the output's name, which keeps the record's within 255 bytes


@dataclass
class Entry:
    """What we know of one file of the output."""

    source_path: str  # relative to the record
    source: str  # This and the next are digests of the two files, as they were after the last run.
    output: str
    is_edited: bool = False  # whether the output then had a person's text in it
    settings: str = ""  # a digest of what else the output depends on; empty for a copy
    direction: str = ""
    state: Any = None  # for the format's merge
    findings: list[Any] = field(default_factory=list)  # the texts that need attention
    translations: dict[str, Any] = field(default_factory=dict)  # by a digest of the segment


def digest(data: bytes | str) -> str:
    encoded = data if isinstance(data, bytes) else data.encode(errors="surrogatepass")
    return hashlib.sha256(encoded).hexdigest()[:_DIGITS]


def file_digest(path: Path) -> str | None:
    """`digest` of a file of any size, or None if there is none."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
    except (FileNotFoundError, NotADirectoryError):
        return None


def json_bytes(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace") + b"\n"


def beside(output: Path, suffix: str = SUFFIX) -> Path:
    name = output.name
    if len(name) > _LONGEST_NAME:
        name = name[: _LONGEST_NAME // 2] + digest(name)
    return output.with_name(f".{name}{suffix}")


@contextmanager
def locked(path: Path, output: Path) -> Iterator[None]:
    """Refuse a second run on the same output. The system drops the lock however a process ends."""
    import filelock

    lock_path = path.with_name(path.name + ".lock")
    try:
        held = filelock.FileLock(lock_path).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another run is writing {output}. Wait for it, or give -o another path.") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()


class Record:
    """A record, open for one run. Names are the output files' paths, relative to the output folder.

    `afresh` is for --overwrite, and names the run's settings. Only an interrupted run with the same ones
    then counts as having translated anything.
    """

    def __init__(self, path: Path, afresh: str | None = None) -> None:
        self.path, self._afresh = path, afresh
        self.entries: dict[str, Entry] = {}
        self.translations: dict[str, Any] = {}  # of all files, since a paragraph may move to another
        self.trusted: set[str] = set()  # the files to update, and not to overwrite
        self._announced: dict[str, Entry] = {}  # The run ended before it could say that it had written these.
        self._length = 0  # the bytes of the whole lines
        self.is_tidy = self._is_marked = True
        self._file: BinaryIO | None = None
        self._last_afresh: str | None = None
        self._mode = 0o666
        if path.exists():
            self._read()
        if afresh and self._last_afresh != afresh:
            self.translations, self.trusted, self._is_marked = {}, set(), False

    def entry(self, name: str, output: str | None) -> Entry | None:
        """What we know of a file, whose digest is now `output`."""
        announced = self._announced.get(name)
        if announced and announced.output == output:
            self._append({"written": name})
            self._confirm(name)
        return self.entries.get(name)

    def is_overwritten(self, name: str) -> bool:
        return bool(self._afresh) and name not in self.trusted

    def restrict(self, mode: int) -> None:
        """Let no one read the record who may not read a file with this mode, since it holds the text."""
        self._mode &= mode | 0o622
        if self._file:
            self._apply_mode(self.path)

    def remember(self, translations: dict[str, Any]) -> None:
        if translations:
            self._append({"translations": translations})
            self.translations.update(translations)

    @contextmanager
    def writing(self, name: str, entry: Entry, output: Path) -> Iterator[None]:
        """The block writes the `output` that `entry` describes. A run may end at any point in between.

        If it is killed, the next one tells by the output's digest. Should that have been edited meanwhile,
        the older entry holds, under which our new text passes for a person's. So nothing is lost.
        """
        self._append({"file": name, "announced": True, **vars(entry)}, sync=entry.state is not None)
        self._announced[name] = entry
        try:
            yield
            self.entry(name, entry.output)
        except BaseException:
            with suppress(OSError):
                self.entry(name, file_digest(output))
            raise

    def forget(self, name: str) -> None:
        self._append({"forgotten": name})
        del self.entries[name]

    def finish(self) -> None:
        """Write the record anew, without what only an unfinished run needs."""
        self.close()
        if self.is_tidy:
            return
        if not self.entries:
            self.path.unlink(missing_ok=True)
            return
        with atomic.writing(self.path) as scratch, scratch.open("wb") as file:
            self._apply_mode(scratch)
            file.write(json_bytes(FORMAT.stamp({})))
            file.writelines(
                json_bytes({"file": name, **vars(one)}) for name, one in sorted(self.entries.items())
            )

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # A full disk has been reported already.
                self._file.close()
            self._file = None

    def _append(self, line: dict[str, Any], sync: bool = False) -> None:
        lines: list[dict[str, Any]] = []
        if self._file is None:
            self._file = self.path.open("ab")
            self._apply_mode(self.path)
            self._file.truncate(self._length)
            lines += [] if self._length else [FORMAT.stamp({})]
            lines += [] if self._is_marked else [{"afresh": self._afresh}]
            self.is_tidy = False
        self._file.write(b"".join(map(json_bytes, [*lines, line])))
        self._file.flush()
        if sync:
            os.fsync(self._file.fileno())

    def _apply_mode(self, path: Path) -> None:
        with suppress(OSError):  # Some file systems have no modes.
            path.chmod(path.stat().st_mode & self._mode)

    def _confirm(self, name: str) -> None:
        self.entries[name] = self._announced.pop(name)
        self.trusted.add(name)

    def _read(self) -> None:
        with self.path.open("rb") as file:
            for number, line in enumerate(_whole_lines(file), 1):
                try:
                    stored = json.loads(line)
                    if number == 1:
                        FORMAT.upgrade(stored, self.path)
                    else:
                        self._take(stored)
                except UserError:
                    raise
                except (ValueError, TypeError, KeyError, AttributeError):
                    raise UserError(
                        f"{self.path}, line {number}: this record of what was translated is damaged. Restore "
                        "it, or after a conflict in version control keep the older side. Without it, only "
                        "catalogues can be updated, and other files need --overwrite."
                    ) from None
                self._length += len(line)

    def _take(self, line: dict[str, Any]) -> None:
        self.is_tidy &= "file" in line and "announced" not in line
        if "file" in line:
            name, is_announced = line.pop("file"), line.pop("announced", False)
            self._announced[name] = entry = Entry(**line)
            self.translations.update(entry.translations)
            if not is_announced:
                self._confirm(name)
        elif "written" in line:
            self._confirm(line["written"])
        elif "forgotten" in line:
            del self.entries[line["forgotten"]]
        elif "afresh" in line:
            self._last_afresh = line["afresh"]
            if self._afresh:
                self.translations, self.trusted = {}, set()
        else:
            self.translations.update(line["translations"])


def _whole_lines(file: Iterable[bytes]) -> Iterator[bytes]:
    """A full disk or a power cut may leave the last line unfinished."""
    return (line for line in file if line.endswith(b"\n"))


@contextmanager
def recording(output: Path, is_folder: bool, afresh: str | None) -> Iterator[Record]:
    """The record of `output`, which must be a resolved path. It is tidied if the block succeeds."""
    path = beside(output) if output.name else output / SUFFIX
    # A folder that is mounted into a container has no lasting place beside it.
    inside = output / SUFFIX
    if is_folder and (inside.exists() or output.is_mount() or not os.access(output.parent, os.W_OK)):
        path = inside
    with locked(path, output):
        record = Record(path, afresh)
        try:
            yield record
            record.finish()
        except BaseException:
            if not record.is_tidy:
                logger.info(f"{output} is unfinished. The same command goes on from here.")
            raise
        finally:
            record.close()
