"""What every reader takes and gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from keras_transformer.formats.report import Report

MAX_DEPTH = 100  # of XML elements and JSON values

Languages = tuple[str, str]
Row = tuple[str, str, int]  # source and target as the file has them, and their line


@dataclass(frozen=True)
class Options:
    languages: Languages | None = None
    encoding: str | None = None
    columns: tuple[str, str] | None = None


class Reader(Protocol):
    """Constructing a reader looks at the start of its file, so that most mistakes are refused at once."""

    kind: str
    languages: Languages | None

    def rows(self, report: Report) -> Iterator[Row]: ...
