"""How large a document may be. Unlike plain text it is held in memory, where it may take up to 1.5 GB.

Memory goes by the number of tags, cells or messages far more than by length. So the signs that begin those
are counted before anything is parsed, which takes under a second.
"""

import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import AnyStr, NamedTuple

from keras_transformer.errors import UserError

MAX_CHARACTERS = 20_000_000
MAX_BYTES = {"XLIFF": 50_000_000, "DOCX": 100_000_000}


class _Limit(NamedTuple):
    """The most of these `signs` that a document may have."""

    most: int
    signs: Sequence[str]
    what: str


_CUES = _Limit(300_000, ["-->", "<"], "cues and tags")
LIMITS = {
    "HTML": _Limit(500_000, "<&{", "tags, entities and braces"),
    "Markdown": _Limit(400_000, "\n|*_~`[<>{&\\$:+-", "lines and signs of markup"),
    "JSON": _Limit(600_000, '",', "quotes and commas"),
    "PO": _Limit(300_000, ["\nmsg"], "sources and translations"),
    "XLIFF": _Limit(600_000, "<", "XML tags"),
    "DOCX": _Limit(2_000_000, "<", "XML tags"),
    "SRT": _CUES,
    "WebVTT": _CUES,
}


def within_length(kind: str, pieces: Iterable[AnyStr], name: object) -> list[AnyStr]:
    """The pieces of a document. One that is too long is refused before it is read to its end."""
    limit, unit = (MAX_BYTES[kind], "bytes") if kind in MAX_BYTES else (MAX_CHARACTERS, "characters")
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > limit:
            raise UserError(f"{name} is longer than the limit of {limit:,} {unit}. Split it.")
    return kept


def check_markup(kind: str, content: str | bytes, name: object) -> None:
    limit = LIMITS[kind]
    if isinstance(content, str):
        count = sum(map(content.count, limit.signs))
    else:
        pieces = _xml_parts(content, name) if kind == "DOCX" else [content]
        count = sum(piece.count(sign.encode()) for piece in pieces for sign in limit.signs)
    if count > limit.most:
        raise UserError(
            f"{name} has {count:,} {limit.what}, more than the limit of {limit.most:,}. Split it."
        )


def _xml_parts(data: bytes, name: object) -> Iterator[bytes]:
    """A Word file's XML parts. What is wrong with a damaged file is left for its reader to say."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = [entry for entry in archive.infolist() if entry.filename.endswith(".xml")]
            if sum(part.file_size for part in parts) > MAX_BYTES["DOCX"]:
                raise UserError(
                    f"{name} has more than the limit of {MAX_BYTES['DOCX']:,} bytes of XML. Split it."
                )
            for part in parts:
                if part.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    with archive.open(part) as member:
                        yield member.read(part.file_size)
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError):
        return
