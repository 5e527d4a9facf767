"""Where commands read and write: a file, a pipe or a terminal."""

import io
import itertools
import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import typer

from keras_transformer import atomic
from keras_transformer.errors import UserError
from keras_transformer.formats.files import InputFile, decode, line_batches

_PIPE_CHUNK = 1 << 16


class Input:
    """A file, which can be read twice, or a stream, whose first bytes are kept to tell its format."""

    def __init__(self, path: Path | None) -> None:
        self._path = None if str(path) == "-" else path
        is_stream = self._path is None or _is_stream(self._path)
        self.file = None if is_stream or path is None else InputFile.at(path)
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


def check_output(output: Path | None, source: Input | None = None) -> None:
    """Refuse an output that cannot or must not be written, before any work is done."""
    if source and source.is_same_as(output):
        raise UserError(f"{output or 'Standard output'} is the input file. Write to another file with -o.")
    if output is None or _is_stream(output):
        return
    if output.is_dir():
        raise UserError(f"{output} is a folder. Give -o the name of a file.")
    if not output.parent.is_dir():
        raise UserError(f"The folder {output.parent} does not exist. Create it, or give -o another path.")
    if not os.access(output.resolve().parent, os.W_OK):
        raise UserError(f"The folder of {output} is not writable. Give -o another path.")


@contextmanager
def open_output(output: Path | None) -> Iterator[TextIO]:
    """Standard output for None, or else a file that appears whole or not at all."""
    if output is None:
        with utf8_stdout() as stdout:
            yield stdout
        return
    try:
        with ExitStack() as stack:
            # Renaming over /dev/null or a named pipe would destroy it.
            path = output if _is_stream(output) else stack.enter_context(atomic.writing(output.resolve()))
            yield stack.enter_context(path.open("w", encoding="utf-8", newline=""))
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error.strerror}. Give -o another path.") from None


@contextmanager
def utf8_stdout() -> Iterator[TextIO]:
    """Standard output in UTF-8 whatever the locale, ending quietly if a reader such as `head` leaves."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, which would fail again and print an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(0) from None


def json_line(record: Mapping[str, object]) -> str:
    """Readable JSON that is one line even to `str.splitlines`."""
    line = json.dumps(record, ensure_ascii=False)
    return line.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029") + "\n"


def _is_stream(path: Path) -> bool:
    with suppress(OSError):
        return path.is_fifo() or path.is_char_device()
    return False
