"""Where commands write: a file, a pipe or a terminal."""

import errno
import io
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

import typer

from keras_transformer import atomic
from keras_transformer.errors import UserError
from keras_transformer.files.reading import COMPRESSED_SUFFIX, Input, is_stream
from keras_transformer.progress import logger


def check_output(output: Path | None, source: Input | None = None, flag: str = "-o") -> None:
    """Refuse an output that cannot or must not be written, before any work is done."""
    if source and source.is_same_as(output):
        raise UserError(f"{output or 'Standard output'} is the input file. Write to another file with -o.")
    if output is None or is_stream(output):
        return
    if output.is_dir():
        raise UserError(f"{output} is a folder. Give {flag} the name of a file.")
    if COMPRESSED_SUFFIX.search(output.name):
        logger.warning(f"{output} will not be compressed, despite its name.")
    if not output.parent.is_dir():
        raise UserError(f"The folder {output.parent} does not exist. Create it, or give {flag} another path.")
    if not os.access(output.resolve().parent, os.W_OK):
        raise UserError(f"The folder of {output} is not writable. Give {flag} another path.")


@contextmanager
def open_output(output: Path | None, alone: bool = False) -> Iterator[TextIO]:
    """Standard output for None, or else a file that appears whole or not at all. `alone` is atomic's."""
    if output is None:
        with utf8_stdout() as stdout:
            yield stdout
        return
    try:
        with ExitStack() as stack:
            # Renaming over /dev/null or a named pipe would destroy it.
            path = (
                output
                if is_stream(output)
                else stack.enter_context(atomic.writing(output.resolve(), alone=alone))
            )
            yield stack.enter_context(path.open("w", encoding="utf-8", newline=""))
    except OSError as error:
        remedy = "Make room, and run it again" if error.errno == errno.ENOSPC else "Choose another path"
        raise UserError(f"{output} cannot be written: {error.strerror}. {remedy}.") from None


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
    """One line of JSON. Unicode's line separators are escaped, because `str.splitlines` breaks at them."""
    line = json.dumps(record, ensure_ascii=False)
    return line.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029") + "\n"
