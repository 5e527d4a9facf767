"""Input files as streams of bytes, whether plain, compressed or inside a zip."""

import bz2
import codecs
import gzip
import itertools
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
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


# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Windows programs write the wider encoding under the narrower one's name.
_WIDER = {"iso8859-1": "cp1252", "euc_kr": "cp949", "gb2312": "gb18030", "utf-8-sig": "utf-8"}
_COMMON = {
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "cp949": "Korean",
    "cp932": "Japanese, Shift JIS",
    "gb18030": "Chinese",
}
_ISO_2022_SHIFT = re.compile(rb"\x1b\$[B@()]")


def check_encoding(name: str) -> str:
    """Python's name for the encoding that the user typed."""
    if codec := _codec(name):
        return codec
    raise UserError(f"--encoding {name} is not a known text encoding. {_common_choices()}")


def decode(
    chunks: Iterable[bytes], name: object, encoding: str | None = None, declared: str | None = None
) -> Iterator[str]:
    """The text of `chunks` without a byte-order mark. `declared` is what the file says of itself."""
    chunks, head = iter(chunks), b""
    while len(head) < 4 and b"\n" not in head and (more := next(chunks, b"")):
        head += more
    codec = _choose(head, name, encoding, declared)
    decoder = codecs.getincrementaldecoder(codec)()
    feeds = returns = 0
    at_start = True
    for chunk in itertools.chain([head], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(codec, "replace")
            line = 1 + (feeds + before.count("\n") or returns + before.count("\r"))
            raise UserError(f"{name}, line {line}: {_advice(error, codec)}") from None
        feeds += text.count("\n")
        returns += 0 if feeds else text.count("\r")
        if at_start and text:
            text, at_start = text.lstrip("\ufeff"), False
        if text:
            yield text


def sniff(head: bytes) -> str:
    """The start of a file with its ASCII right, which is enough to tell its format and declared encoding."""
    marked = next((codec for mark, codec in _MARKS.items() if head.startswith(mark)), None)
    wide = _unmarked_utf16(head) if b"\0" in head else None
    return head.decode(marked or wide or "utf-8", "replace").lstrip("\ufeff")


def _choose(head: bytes, name: object, encoding: str | None, declared: str | None) -> str:
    given = check_encoding(encoding) if encoding else None
    for mark, marked in _MARKS.items():
        if head.startswith(mark):
            return marked
    if given in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        return given
    if b"\0" in head and (wide := _unmarked_utf16(head)):
        return wide
    if given in ("utf-16", "utf-32"):
        return f"{given}-le" if b"\0" in head or _as_text(head, "utf-8") is None else "utf-8"
    if head.startswith(b"PK\x03\x04") or head.count(b"\0") > 2 + len(head) // 200:
        raise UserError(f"{name} is not a text file. Save it as text in UTF-8, or pass --encoding.")
    codec = given or _codec(declared or "") or "utf-8"
    if not given and codec.startswith("utf") and _ISO_2022_SHIFT.search(head):
        raise UserError(f"{name} is not UTF-8. Pass its encoding, probably --encoding iso2022_jp.")
    # One --encoding serves several files, and an editor re-saves a file without updating its declaration.
    return "utf-8" if codec.startswith(("utf-16", "utf-32")) or _surely_utf8(head, codec) else codec


def _codec(name: str) -> str | None:
    try:
        "a".encode(name)  # refuses codecs such as base64
    except (LookupError, ValueError):
        return None
    codec = codecs.lookup(name).name
    return None if codec in ("idna", "punycode") else _WIDER.get(codec, codec)


def _as_text(head: bytes, codec: str) -> str | None:
    try:
        return codecs.getincrementaldecoder(codec)().decode(head)
    except UnicodeDecodeError:
        return None


def _surely_utf8(head: bytes, rival: str) -> bool:
    """Other encodings almost never happen to be valid UTF-8, though a few two-byte characters can."""
    text = _as_text(head, "utf-8")
    if text is None or text.isascii():
        return False
    other = _as_text(head, rival)
    return other is None or len(other) == len(head) or len(head) - len(text) >= 8


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16 every line end and space has a zero byte, and its side gives the byte order."""
    if head.count(b"\0") < head.count(b"\n") / 2:
        return None
    spaces = {}
    for codec in ("utf-16-le", "utf-16-be"):
        text = _as_text(head, codec)
        if text and "\0" not in text:
            spaces[codec] = sum(map(text.count, " \t\r\n"))
    best = max(spaces, key=spaces.__getitem__, default=None)
    return best if best and spaces[best] > head.count(b" ") / 10 else None


def _advice(error: UnicodeDecodeError, codec: str) -> str:
    from charset_normalizer import from_bytes

    problem = f"byte 0x{error.object[error.start]:02X} is not valid {codec.upper()}."
    start = error.object.rfind(b"\n", 0, error.start) + 1
    sample = error.object[start : start + 20_000]
    sample = sample[: sample.rfind(b"\n") + 1] or sample
    guess = from_bytes(sample, cp_isolation=[name for name in _COMMON if name != codec]).best()
    # Latin code pages cannot be told apart reliably, so only a change of script is worth a hint.
    hint = ""
    if guess and guess.encoding in _COMMON and guess.encoding not in ("cp1250", "cp1252"):
        hint = f" It looks like {guess.encoding}."
    return (
        f"{problem} Save the file as UTF-8, or name its encoding with --encoding.{hint} {_common_choices()}"
    )


def _common_choices() -> str:
    return "Common ones: " + ", ".join(f"{name} ({use})" for name, use in _COMMON.items()) + "."


MAX_LINE = 10_000_000  # characters; also the largest field or segment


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
    return re.sub("\r\n?", "\n", "".join(decode([data], path)))


def line_batches(texts: Iterable[str], name: object, *, cut: bool = False) -> Iterator[list[str]]:
    """The lines that each piece of text ends. An over-long line is refused, or with `cut` shortened."""
    tail, count = "", 0
    ends_in_cr: bool | None = None
    after_cr = False
    for text in texts:
        if ends_in_cr is None and ("\n" in text or "\r" in tail[-1:] + text[:-1]):
            ends_in_cr = line_end(tail + text) == "\r"
            text, tail = tail + text, ""
        if ends_in_cr:
            text, after_cr = text.removeprefix("\n") if after_cr else text, text.endswith("\r")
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
    """The line end that `text` is written with."""
    feeds, both = text.count("\n"), text.count("\r\n")
    if text.count("\r") - both > 4 * feeds:
        return "\r"
    return "\r\n" if 2 * both > feeds else "\n"


def too_long(name: object, line: int, what: str) -> UserError:
    return UserError(
        f"{name}, line {line}: a {what} is longer than the limit of {MAX_LINE:,} characters. "
        "Check that this is the right file, and split or remove that text."
    )
