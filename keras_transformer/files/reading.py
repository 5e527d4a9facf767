"""From a file to its lines: unpacking, decoding and splitting, each streamed and within a limit."""

import bz2
import codecs
import gzip
import itertools
import lzma
import os
import re
import stat
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import chardet

from keras_transformer.checks import as_path
from keras_transformer.errors import UserError, argument, either

MAX_LINE = 10_000_000  # characters; also the largest field, entry or unit
MAX_DEPTH = 100  # of XML elements and JSON values
MAX_EXPANSION = 250  # real text compresses 3 to 30 times
_ALWAYS_ALLOWED = 32 << 20  # bytes that a file may expand to, whatever the ratio
_CHUNK = 1 << 18
_PIPE_CHUNK = 1 << 16

COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz)$", re.IGNORECASE)
# Keyed by the first bytes, since a browser may unpack a download and keep its name. xopen trusts the name.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_UNSUPPORTED = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as .xlsx or .docx, unprotected",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it and pass the files inside",
    rb"7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd": "a 7z, RAR or Zstandard archive. Unpack it first",
    rb"%PDF-\d": "a PDF. Save its text as a plain text file",
    rb"\xde\x12\x04\x95|\x95\x04\x12\xde": "a compiled gettext catalogue. Pass the .po file it was made from",
    rb"PAR1\x15": "a Parquet file. Convert it to JSON Lines or CSV",
}
_PACKAGING = re.compile(r"(^|/)(__MACOSX/|\.|(README|LICEN[CS]E|COPYING|_about)[^/]*$)", re.IGNORECASE)

# The encodings that bytes can give proof of. Any other is never guessed: it has to be named.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# These use only seven bits, so they would pass for UTF-8 if nobody looked for them.
_ISO_2022 = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")
# Windows programs write the superset under the standard's name, so browsers read it that way too.
_SUPERSETS = {"iso8859-1": "cp1252", "euc_kr": "cp949", "gb2312": "gb18030", "utf-8-sig": "utf-8"}
_COMMON_ENCODINGS = (
    "Common ones: cp1252 (Western European), cp1250 (Central European), cp1251 (Cyrillic), cp949 (Korean), "
    "cp932 (Japanese, Shift JIS), gb18030 (Chinese), utf-16-le (UTF-16 with no byte-order mark)."
)

# An error handler for the five bytes that Latin-1 has and cp1252 leaves undefined.
_AS_LATIN_1 = "keras_transformer.latin-1"
codecs.register_error(_AS_LATIN_1, lambda error: (chr(error.object[error.start]), error.start + 1))  # type: ignore[arg-type]


@dataclass(frozen=True)
class InputFile:
    """A file on disk, or one member of a zip."""

    path: Path
    member: str | None = None

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "InputFile":
        """The file at `path`, which must be a readable, regular file."""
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
        return COMPRESSED_SUFFIX.sub("", PurePosixPath(self.member).name if self.member else self.path.name)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.plain_name).suffix.lower()

    def is_zip(self) -> bool:
        return self.head().startswith((b"PK\x03\x04", b"PK\x05\x06"))

    def head(self) -> bytes:
        """The first chunk, by which the format and the encoding are told."""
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
                f"Unpack it, or if it is a whole corpus pass it {either('to from_file', 'with --corpus')}."
            )
        return members[0]

    def chunks(self) -> Iterator[bytes]:
        """The content, decompressed."""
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
            unpacked, held = 0, []
            while chunk := stream.read(_CHUNK):
                for magic, description in _UNSUPPORTED.items():
                    if not unpacked and re.match(magic, chunk):
                        raise UserError(f"{self} is {description}.")
                packed, unpacked = raw.tell() - start, unpacked + len(chunk)
                check_expansion(self, packed, unpacked)
                # While the ratio is too high, hold the chunks back, so that no time goes on parsing a bomb.
                held.append(chunk)
                if unpacked <= MAX_EXPANSION * packed:
                    yield from held
                    held = []
            yield from held

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the errors of the unpacking libraries into messages."""
        try:
            yield
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"{self} cannot be read: {error.strerror}.") from None
        except (
            EOFError,
            OSError,
            UnicodeDecodeError,
            zlib.error,
            lzma.LZMAError,
            zipfile.BadZipFile,
        ) as error:
            raise UserError(f"{self} is damaged or cut short ({error}). Copy or download it again.") from None
        except RuntimeError as error:  # zipfile's error for a password or an unknown method
            raise UserError(f"{self} cannot be unpacked ({error}). Unpack it yourself first.") from None


class Input:
    """What is to be translated: a file, or a stream, whose first bytes are kept to tell its format."""

    def __init__(self, path: Path | None) -> None:
        self._path = None if str(path) == "-" else path
        self.file = InputFile.at(self._path) if self._path and not is_stream(self._path) else None
        self.name = str(self._path or "standard input")
        self.suffix = self.file.suffix if self.file else ""
        self._stream = self._arriving()
        self._head = b""

    def head(self) -> bytes:
        """The first bytes. From a terminal there are none: a person types plain text."""
        if self.file:
            return self.file.head()
        if not self._head and (self._path or not sys.stdin.isatty()):
            self._head = next(self._stream, b"")
        return self._head

    def chunks(self) -> Iterator[bytes]:
        return self.file.chunks() if self.file else filter(None, itertools.chain([self._head], self._stream))

    def lines(self, encoding: str | None) -> Iterator[list[str]]:
        """The lines, in lists of as many as have arrived."""
        return line_batches(decode(self.chunks(), self.name, encoding), self.name, cut=True)

    def is_same_as(self, output: Path | None) -> bool:
        """Whether `output`, or else standard output, is this very file under any name."""
        with suppress(OSError, ValueError):
            own = self._path.stat() if self._path else os.fstat(sys.stdin.fileno())
            other = output.stat() if output else os.fstat(sys.stdout.fileno())
            return stat.S_ISREG(own.st_mode) and os.path.samestat(own, other)
        return False

    def _arriving(self) -> Iterator[bytes]:
        """Whatever has arrived, without waiting for more: one line from a person, many from a program."""
        with ExitStack() as stack:
            stream: Any = stack.enter_context(self._path.open("rb")) if self._path else sys.stdin.buffer
            while chunk := stream.read1(_PIPE_CHUNK):
                yield chunk


def is_stream(path: Path) -> bool:
    with suppress(OSError):
        return path.is_fifo() or path.is_char_device()
    return False


def check_expansion(file: InputFile, packed: int, unpacked: int) -> None:
    if unpacked > max(_ALWAYS_ALLOWED, MAX_EXPANSION * packed):
        raise UserError(
            f"{file} expands to more than {MAX_EXPANSION} times its size, which real text does not. "
            "If you trust it, unpack it and pass the text inside."
        )


def check_encoding(name: str) -> str:
    """Python's name for the encoding in which a file is read if the user calls it `name`."""
    codec = _codec(name)
    if codec is None:
        raise UserError(f"{argument('encoding', name)} is not a known text encoding. {_COMMON_ENCODINGS}")
    return _SUPERSETS.get(codec, codec)


def decode(
    chunks: Iterable[bytes],
    name: object,
    encoding: str | None = None,
    declared: str | None = None,
    remedy: str | None = None,
) -> Iterator[str]:
    """The text of each chunk as soon as it arrives, without a byte-order mark.

    Text that is plainly Unicode is read as such, because one `encoding` serves several files, and an editor
    re-saves a file without updating what it has `declared`. Other text is read in the first of those two that
    is given, or else as UTF-8. A byte that does not fit is refused, with `remedy`.
    """
    usual = f"Save the file as UTF-8, or name its encoding with {argument('encoding')}. {_COMMON_ENCODINGS}"
    chunks, head, remedy = iter(chunks), b"", remedy or usual
    while len(head) < _CHUNK and not re.search(b"[\r\n]", head) and (more := next(chunks, b"")):
        head += more
    if not encoding and declared and _codec(declared) not in (None, *_UNICODE):
        encoding = declared
    found, named = _detect(head), check_encoding(encoding or "utf-8")
    if found in _ISO_2022 and not encoding:
        raise UserError(f"{name} is not UTF-8. Pass its encoding, probably {argument('encoding', found)}.")
    # "utf-16" and "utf-32" name no byte order, so they say nothing new.
    codec = found if found in _UNICODE else "utf-8" if named in ("utf-16", "utf-32") else named
    start = head.decode(codec, "replace")
    if start.startswith("PK\x03\x04") or start.count("\0") > 2 + len(start) // 200:
        raise UserError(f"{name} is not a text file. {remedy}")

    latin_1 = codec == "cp1252" and _codec(encoding or "") == "iso8859-1"
    decoder = codecs.getincrementaldecoder(codec)(_AS_LATIN_1 if latin_1 else "strict")
    end = "\r" if line_end(start) == "\r" else "\n"
    line, at_start = 1, True
    for chunk in itertools.chain([head], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(codec, "replace").count(end)
            problem = f"byte 0x{error.object[error.start]:02X} is not valid {codec.upper()}"
            raise UserError(f"{name}, line {line}: {problem}. {remedy}") from None
        line += text.count(end)
        if at_start and text:
            text, at_start = text.lstrip("\ufeff"), False
        if text:
            yield text


def preview(head: bytes) -> str:
    """The start of a file with its ASCII right, which is enough to tell its format and declared encoding."""
    return head.decode(_detect(head) or "utf-8", "replace").lstrip("\ufeff")


def _codec(name: str) -> str | None:
    """Python's name for a text encoding. None for an unknown name, or a codec such as base64."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return None
    codec = codecs.lookup(name).name
    return None if codec in ("idna", "punycode") else codec


def _detect(head: bytes) -> str | None:
    """The encoding that the bytes give proof of, if any."""
    candidates = ("ascii", *_UNICODE, *_ISO_2022)
    return chardet.detect(
        head, max_bytes=_CHUNK, include_encodings=candidates, no_match_encoding=None, compat_names=False
    )["encoding"]


def read_lines(file: InputFile, encoding: str | None = None, declared: str | None = None) -> Iterator[str]:
    """The lines of `file`, without their ends."""
    texts = decode(file.chunks(), file, encoding, declared)
    return itertools.chain.from_iterable(line_batches(texts, file))


def read_text(path: str | os.PathLike[str], *, max_bytes: int | None = None) -> str:
    """The whole of a small text file in UTF-8, UTF-16 or UTF-32, with its line ends as \\n."""
    try:
        with as_path(path).open("rb") as file:
            data = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if max_bytes is not None and len(data) > max_bytes:
        raise UserError(f"{path} is larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    return re.sub("\r\n?", "\n", "".join(decode([data], path, remedy="Save it as text in UTF-8.")))


def line_batches(texts: Iterable[str], name: object, *, cut: bool = False) -> Iterator[list[str]]:
    """For each piece of text, the lines that it completes. An over-long line is refused, or `cut` short.

    `io.TextIOWrapper` would not do. It cannot hand over just the lines that have arrived in a pipe, and it
    would end a line at a stray CR, which shifts one side of a corpus against the other.
    """
    tail, count = "", 0  # the unfinished line, and the number of lines before it
    ends_in_cr: bool | None = None  # unknown until the first line has ended
    after_cr = False
    for text in texts:
        if ends_in_cr is None and ("\n" in text or "\r" in tail[-1:] + text[:-1]):
            ends_in_cr = line_end(tail + text) == "\r"
            text, tail = tail + text, ""
        if ends_in_cr:
            if after_cr:  # a CRLF may be split between two pieces
                text = text.removeprefix("\n")
            after_cr = text.endswith("\r")
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        lines = text.split("\n")
        lines[0] = tail + lines[0]
        if len(lines[0]) > MAX_LINE:
            if not cut:
                raise too_long(name, count + 1, "line")
            lines[0] = lines[0][:MAX_LINE]
        tail = lines.pop()
        if lines:
            count += len(lines)
            # Files joined with `cat` have a byte-order mark at each seam.
            yield [line.rstrip("\r").lstrip("\ufeff") for line in lines]
    if tail and tail != "\x1a":  # DOS's end-of-file mark
        yield [tail.rstrip("\r")]


def line_end(text: str) -> str:
    """The line end that `text` is written with. A few stray CRs do not count."""
    lf, crlf = text.count("\n"), text.count("\r\n")
    if text.count("\r") - crlf > 4 * lf:
        return "\r"
    return "\r\n" if 2 * crlf > lf else "\n"


def too_long(name: object, line: int, what: str) -> UserError:
    return UserError(
        f"{name}, line {line}: a {what} is longer than the limit of {MAX_LINE:,} characters. "
        "Check that this is the right file, and split or remove that text."
    )
