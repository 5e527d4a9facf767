"""Going on where the translation of plain text stopped. The input may be a pipe, or larger than memory."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from keras_transformer.artifacts import Format
from keras_transformer.documents.outcomes import Translate
from keras_transformer.documents.updates.record import SUFFIX, beside, digest, json_bytes, locked
from keras_transformer.inference.requests import Request
from keras_transformer.inference.results import Hypothesis, Translation, Word
from keras_transformer.progress import logger

_FORMAT = Format("keras-transformer unfinished text")


@contextmanager
def resuming(output: Path, settings: str, translate: Translate) -> Iterator[Translate]:
    """`translate`, with its answers noted beside `output` until the block succeeds.

    A run with the same `settings` gets those answers back, for as long as it asks the same in the same order.
    """
    path = beside(output, f"{SUFFIX}-unfinished")
    with locked(path, output):
        is_done = False
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
        try:
            journal = _Journal(file, json_bytes(_FORMAT.stamp({"settings": settings})), translate)
            try:
                yield journal.translate
                is_done = True
            finally:
                is_done |= not journal.has_answers
                if not is_done:
                    logger.info(f"{output} is unfinished. The same command goes on from here.")
        finally:
            with suppress(OSError):  # A full disk has been reported already.
                file.close()
            if is_done:
                path.unlink()


class _Journal:
    """A file with a line for each answer. It is read up to the first that does not fit, and then written."""

    def __init__(self, file: BinaryIO, header: bytes, translate: Translate) -> None:
        self._file, self._translate = file, translate
        self._is_replaying = self.has_answers = file.readline() == header
        if not self._is_replaying:
            self._cut(0)
            file.write(header)

    def translate(self, requests: list[Request]) -> list[Translation]:
        results: list[Translation] = []
        for request in requests:
            if not (self._is_replaying and (result := self._replayed(request))):
                break
            results.append(result)
        if rest := requests[len(results) :]:
            new = self._translate(rest)
            pairs = zip(map(request_digest, rest), map(dataclasses.asdict, new), strict=True)
            self._file.write(b"".join(map(json_bytes, pairs)))
            self._file.flush()
            self.has_answers = True
            results += new
        return results

    def _replayed(self, request: Request) -> Translation | None:
        start, line = self._file.tell(), self._file.readline()
        with suppress(ValueError, TypeError, KeyError):
            asked, stored = json.loads(line)
            if asked == request_digest(request) and line.endswith(b"\n"):
                return stored_translation(stored)
        self._cut(start)
        return None

    def _cut(self, length: int) -> None:
        self._is_replaying = False
        self._file.seek(length)
        self._file.truncate()


def request_digest(request: Request) -> str:
    return digest(repr((request.text, request.start, request.direction.languages)))


def stored_translation(stored: dict[str, Any]) -> Translation:
    """The reverse of `dataclasses.asdict`."""
    nested: dict[str, Any] = {
        "alternatives": tuple(Hypothesis(**one) for one in stored["alternatives"]),
        "words": tuple(Word(**one) for one in stored["words"]),
        "warnings": tuple(stored["warnings"]),
    }
    return Translation(**(stored | nested))
