"""Text as lines. Unlike `str.splitlines`, a stray CR, form feed or U+2028 inside a line does not end it."""

import itertools
from collections.abc import Iterable, Iterator

from keras_transformer.errors import UserError
from keras_transformer.text.archives import InputFile
from keras_transformer.text.encodings import decode

MAX_LINE = 10_000_000  # characters; also the largest field or segment


def read_lines(file: InputFile, encoding: str | None = None, declared: str | None = None) -> Iterator[str]:
    """The lines of `file`, without their ends."""
    texts = decode(file.chunks(), file, encoding, declared)
    return itertools.chain.from_iterable(line_batches(texts, file))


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
