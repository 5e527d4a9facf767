"""From a file to its lines: unpacking, decoding and splitting, each streamed and within a limit."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import os
import re
import select
import stat
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

from keras_transformer.checks import as_path
from keras_transformer.errors import UserError, argument, either
from keras_transformer.files.charsets import detect, is_mostly_utf8
from keras_transformer.progress import logger

MAX_LINE = 10_000_000  # characters; also the largest field, entry or unit
MAX_DEPTH = 100  # of XML elements and JSON values
MAX_EXPANSION = 250  # real text expands 3 to 30 times
_ALWAYS_ALLOWED = 32 << 20  # bytes that a file may expand to, whatever the ratio
_CHUNK = 1 << 18
_PIPE_CHUNK = 1 << 16

BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
COMPILED_CATALOGUE = (b"\xde\x12\x04\x95", b"\x95\x04\x12\xde")  # how a .mo file begins, in each byte order
COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz)$", re.IGNORECASE)
# The first bytes choose the decompressor, because a browser may unpack a download and keep its name.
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
    rb"PAR1\x15": "a Parquet file. Convert it to JSON Lines or CSV",
}
_PACKAGING = re.compile(r"(^|/)(__MACOSX/|\.|(README|LICEN[CS]E|COPYING|_about)[^/]*$)", re.IGNORECASE)

# Other bytes mean the same in every encoding that is detected. UTF-16 has NULs, and ISO 2022 has ESC $.
_BEYOND_ASCII = re.compile(rb"[\0\x1b\x80-\xff](?<!\x1b(?!\$))")  # This is three times as fast as `|`.
_OPENING = 4096  # the bytes in which chardet looks for the charset that HTML or XML declares
# Runs have stored these encodings under other names, which they compare on resuming.
_STORED_NAMES = {"iso8859-1": "cp1252", "euc_kr": "cp949", "gb2312": "gb18030", "utf-8-sig": "utf-8"}
# A lone CR is a stray one if its line goes on to end in LF.
_LINE_END = re.compile(r"\r?\n|(?<!\r)\r(?![^\r\n]*+\r*+\n)")
_COMMON_ENCODINGS = (
    "Common ones: cp1252 (Western European), cp1250 (Central European), cp1251 (Cyrillic), cp949 (Korean), "
    "cp932 (Japanese, Shift JIS), gb18030 (Chinese), utf-16-le (UTF-16 with no byte-order mark)."
)

_warn_once = lru_cache(maxsize=256)(logger.warning)  # a corpus is read several times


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
        """The first chunk, from which the format is recognised."""
        return next(self.chunks(), b"")

    def members(self) -> list["InputFile"]:
        """The files in this zip, without read-me files and the like."""
        with self._explained(), zipfile.ZipFile(self.path) as archive:
            names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        return [InputFile(self.path, name) for name in names if not _PACKAGING.search(name)]

    def unzipped(self) -> "InputFile":
        """The only file in this zip, or this file if it is not a zip."""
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
    """The input of `translate`: a file, or a stream whose first bytes are kept to recognise its format."""

    def __init__(self, path: Path | None) -> None:
        self._path = None if str(path) == "-" else path
        self.file = InputFile.at(self._path) if self._path and not is_stream(self._path) else None
        self.name = str(self._path or "standard input")
        self.suffix = self.file.suffix if self.file else ""
        self._reading: Any = None  # This is the open stream, once it is read.
        self._stream = self._arriving()
        self._head = b""

    def head(self) -> bytes:
        """The first bytes. A terminal gives none, because a person types only plain text."""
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

    def has_more(self) -> bool:
        """Whether the next lines, or the end, can be read without waiting for a writer."""
        with suppress(OSError, ValueError):  # Windows cannot tell.
            return bool(self.file or self._reading is None or select.select([self._reading], [], [], 0)[0])
        return False

    def is_same_as(self, output: Path | None) -> bool:
        """Whether `output`, or else standard output, is this very file under any name."""
        with suppress(OSError, ValueError):
            own = self._path.stat() if self._path else os.fstat(sys.stdin.fileno())
            other = output.stat() if output else os.fstat(sys.stdout.fileno())
            return stat.S_ISREG(own.st_mode) and os.path.samestat(own, other)
        return False

    def _arriving(self) -> Iterator[bytes]:
        """Yield whatever has arrived without waiting for more, so that a pipe is answered line by line."""
        with ExitStack() as stack:
            self._reading = stack.enter_context(self._path.open("rb")) if self._path else sys.stdin.buffer
            while chunk := self._reading.read1(_PIPE_CHUNK):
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
    """Refuse an unknown encoding, or a codec such as base64. Returns the name that a run stores for it."""
    with suppress(LookupError, ValueError):
        "a".encode(name)
        if (codec := codecs.lookup(name).name) not in ("idna", "punycode"):
            return _STORED_NAMES.get(codec, codec)
    raise UserError(f"{argument('encoding', name)} is not a known text encoding. {_COMMON_ENCODINGS}")


def decode(
    chunks: Iterable[bytes],
    name: object,
    encoding: str | None = None,
    declared: str | None = None,
    remedy: str | None = None,
) -> Iterator[str]:
    """The text as it arrives, in `encoding` or else the detected one, without a byte-order mark.

    ASCII says nothing about an encoding, so detection waits for the first chunk that has other bytes.
    `declared` is a gettext catalogue's charset. A byte that does not fit is refused, with `remedy`.
    """
    remedy = remedy or (
        f"Save the file as UTF-8, or name its encoding with {argument('encoding')}. {_COMMON_ENCODINGS}"
    )
    # chardet reads the declarations of HTML and XML by itself, but not gettext's.
    opening = f'<meta charset="{declared}">'.encode() if declared else b""
    codec, detected, line, at_start = encoding or "ascii", False, 1, True
    decoder = codecs.getincrementaldecoder(codec)()
    chunks = iter(chunks)
    for chunk in itertools.chain(chunks, [b""]):
        if not detected and (first := _BEYOND_ASCII.search(chunk)):
            chunk, detected = _to_line_end(chunk, first.start(), chunks), True
            # Skip to the first accent, or chardet's statistics might see nothing but ASCII.
            start = max(first.start() - 100, 0)
            sample = (opening + chunk[:start])[:_OPENING] + chunk[start:]
            codec = _choose_encoding(sample, name, encoding, remedy)
            decoder = decoder if encoding else codecs.getincrementaldecoder(codec)()
        elif detected and not encoding and not codec.lower().startswith("utf") and is_mostly_utf8(chunk):
            raise UserError(f"{name} begins in {codec}, but after line {line - 1} it is in UTF-8. {remedy}")
        opening += chunk[: max(_OPENING - len(opening), 0)]
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += _count_lines(error.object[: error.start].decode(codec, "replace"))
            problem = f"byte 0x{error.object[error.start]:02X} is not valid {codec.upper()}"
            raise UserError(f"{name}, line {line}: {problem}. {remedy}") from None
        except UnicodeError as error:  # UTF-16 was named, but there is no byte-order mark
            raise UserError(f"{name}: {error}. {remedy}") from None
        line += _count_lines(text)
        if at_start and text:
            text, at_start = text.lstrip("\ufeff"), False
        if text:
            yield text


def _to_line_end(chunk: bytes, start: int, rest: Iterator[bytes]) -> bytes:
    """`chunk`, extended until a line ends after `start`, because it may end inside a character."""
    while not re.search(b"[\r\n]", chunk[start:]) and len(chunk) <= _CHUNK and (more := next(rest, b"")):
        chunk += more
    return chunk


def _choose_encoding(sample: bytes, name: object, encoding: str | None, remedy: str) -> str:
    """`encoding`, or else the detected one. Only Unicode is certain, so another guess gets a warning."""
    if sample.startswith(COMPILED_CATALOGUE):
        raise UserError(f"{name} is a compiled gettext catalogue. Pass the .po file it was made from.")
    found = detect(sample)
    codec = encoding or found
    if not codec:
        raise UserError(f"{name} is not a text file. {remedy}")
    if found and not codecs.lookup(codec).name.startswith("utf"):
        if not encoding:
            _warn_once(f"{name} is not UTF-8, so it is read as {codec}, which may be wrong. {remedy}")
        elif found.startswith("utf"):
            _warn_once(f"{name} looks like {found}, but is read as {codec}, as {argument('encoding')} says.")
    return codec


def _count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


def preview(head: bytes) -> str:
    """The start of a file, decoded well enough to tell its format: only the ASCII is sure to be right."""
    found = detect(head[:_OPENING]) if b"\0" in head[:_OPENING] else None  # only UTF-16 and UTF-32 need it
    return head.decode(found or "utf-8", "replace").lstrip("\ufeff")


def read_lines(file: InputFile, encoding: str | None = None, declared: str | None = None) -> Iterator[str]:
    """The lines of `file`, without their ends."""
    texts = decode(file.chunks(), file, encoding, declared)
    return itertools.chain.from_iterable(line_batches(texts, file))


def read_text(path: str | os.PathLike[str], *, max_bytes: int | None = None) -> str:
    """The whole of a small text file, with its line ends as \\n."""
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
    texts, start = iter(texts), ""
    while (
        "\n" not in start and start.count("\r") < 3 and len(start) <= MAX_LINE and (more := next(texts, ""))
    ):
        start += more
    newlines = io.IncrementalNewlineDecoder(None, translate=line_end(start) == "\r")
    tail, count = "", 0  # the unfinished line, and the number of lines before it
    for text in itertools.chain([start], texts, [""]):
        lines = newlines.decode(text, final=not text).split("\n")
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
    """How the first line of `text` ends."""
    match = _LINE_END.search(text)
    return match[0] if match else "\n"


def too_long(name: object, line: int, what: str) -> UserError:
    return UserError(
        f"{name}, line {line}: a {what} is longer than the limit of {MAX_LINE:,} characters. "
        "Check that this is the right file, and split or remove that text."
    )
