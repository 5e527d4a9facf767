"""Telling the encoding of some bytes."""

# chardet's statistics use only this many bytes. In a longer sample, one bad byte would rule out UTF-8.
_SAMPLE = 16_384
_LEAST_UTF8 = 4  # characters; fewer may be valid by chance


def detect(sample: bytes) -> str | None:
    """The encoding of `sample`, or None if it is not text."""
    import chardet

    # A stray byte is then refused with its line, and does not garble all the rest.
    if is_mostly_utf8(sample):
        return "utf-8"
    # With the DOS, Macintosh and mainframe code pages as rivals, short files in cp1252 are misread.
    eras = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
    return chardet.detect(
        sample, encoding_era=eras, max_bytes=_SAMPLE, prefer_superset=True, compat_names=False
    )["encoding"]


def is_mostly_utf8(data: bytes) -> bool:
    """Whether most of what is not ASCII is valid UTF-8, which in another encoding is rare."""
    text = data.decode(errors="replace")
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return valid >= max(4 * invalid, _LEAST_UTF8) and b"\0" not in data
