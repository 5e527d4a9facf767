"""Bytes to text. An encoding is known or the file is refused: a wrong guess would garble it silently."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator

from keras_transformer.errors import UserError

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
