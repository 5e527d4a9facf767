"""Input files as streams of bytes, whether plain, compressed or inside a zip."""

import bz2
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from keras_transformer.checks import as_path
from keras_transformer.errors import UserError

# Text shrinks 3 to 30 times. Small files are let through whatever their ratio.
MAX_EXPANSION = 250
_ALWAYS_ALLOWED = 32 << 20
_CHUNK = 1 << 18

_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz)$", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_UNSUPPORTED = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as .xlsx or .csv, unprotected",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it and pass the files inside",
    rb"7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd": "a 7z, RAR or Zstandard archive. Unpack it first",
    rb"%PDF-\d": "a PDF. Save its text as a plain text file",
    rb"\xde\x12\x04\x95|\x95\x04\x12\xde": "a compiled gettext catalogue. Pass the .po file it was made from",
    rb"PAR1\x15": "a Parquet file. Convert it to JSON Lines or CSV",
}
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_PACKAGING = re.compile(r"(^|/)(__MACOSX/|\.|(README|LICEN[CS]E|COPYING|_about)[^/]*$)", re.IGNORECASE)


@dataclass(frozen=True)
class InputFile:
    """A file on disk, or one member of a zip."""

    path: Path
    member: str | None = None

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "InputFile":
        file = cls(as_path(path))
        try:
            if file.path.is_dir():
                raise UserError(f"{path} is a folder. Name a file inside it.")
            if not file.path.exists():
                raise UserError(f"{path} does not exist. Check the name and the current folder.")
            if not file.path.is_file():
                raise UserError(f"{path} is a pipe or a device, but must be read twice. Save it to a file.")
            file.path.open("rb").close()
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        return file

    def __str__(self) -> str:
        return f"{self.path} ({self.member})" if self.member else str(self.path)

    @property
    def plain_name(self) -> str:
        """The base name without a compression suffix."""
        return _COMPRESSED_SUFFIX.sub("", PurePosixPath(self.member).name if self.member else self.path.name)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.plain_name).suffix.lower()

    def is_zip(self) -> bool:
        return self.head().startswith(_ZIP_MAGIC)

    def head(self) -> bytes:
        return next(self.chunks(), b"")

    def members(self) -> list["InputFile"]:
        """The files in this zip, without read-me files and the like."""
        with self._explained(), zipfile.ZipFile(self.path) as archive:
            names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        return [InputFile(self.path, name) for name in names if not _PACKAGING.search(name)]

    def unzipped(self) -> "InputFile":
        """The only file in this zip, or this file if it is no zip."""
        if self.member or not self.is_zip():
            return self
        members = self.members()
        if len(members) != 1:
            raise UserError(
                f"{self} is a zip of {len(members)} files, where one text file is needed. "
                "Unpack it, or if it is a whole corpus pass it with --corpus."
            )
        return members[0]

    def chunks(self) -> Iterator[bytes]:
        """The content, decompressed. Compression is told by the first bytes, since names lie."""
        with self._explained(), ExitStack() as stack:
            stream: Any = stack.enter_context(self.path.open("rb"))
            raw, start = stream, 0
            if self.member:
                archive = stack.enter_context(zipfile.ZipFile(raw))
                entry = archive.getinfo(self.member)
                check_expansion(self, entry.compress_size, entry.file_size)
                stream, start = stack.enter_context(archive.open(self.member)), entry.header_offset
            for magic, decompressor in _DECOMPRESSORS.items():
                if re.match(magic, stream.peek(16)):
                    stream = stack.enter_context(decompressor(stream))
                    break
            size, held = 0, []
            while chunk := stream.read(_CHUNK):
                if not size:
                    self._refuse_unsupported(chunk)
                size += len(chunk)
                check_expansion(self, raw.tell() - start, size)
                # Hold back what may prove too much, so that the refusal does not wait for a parser.
                held.append(chunk)
                if size <= MAX_EXPANSION * (raw.tell() - start):
                    yield from held
                    held = []
            yield from held

    def _refuse_unsupported(self, head: bytes) -> None:
        for magic, description in _UNSUPPORTED.items():
            if re.match(magic, head):
                raise UserError(f"{self} is {description}.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"{self} cannot be read: {error.strerror}.") from None
        except (*_DAMAGE, UnicodeDecodeError) as error:
            raise UserError(f"{self} is damaged or cut short ({error}). Copy or download it again.") from None
        except RuntimeError as error:  # zipfile's error for a password or an unknown method
            raise UserError(f"{self} cannot be unpacked ({error}). Unpack it yourself first.") from None


def check_expansion(file: InputFile, packed: int, unpacked: int) -> None:
    if unpacked > max(_ALWAYS_ALLOWED, MAX_EXPANSION * packed):
        raise UserError(
            f"{file} expands to more than {MAX_EXPANSION} times its size, which real text does not. "
            "If you trust it, unpack it and pass the text inside."
        )
