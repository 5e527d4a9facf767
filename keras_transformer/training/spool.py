"""Where cleaned pairs wait, on disk, until the vocabulary is learnt."""

import pickle
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keras_transformer.data.readers.report import Pair, Report
from keras_transformer.errors import UserError
from keras_transformer.languages.tags import Languages


class Spool:
    """One corpus's cleaned pairs, in a temporary file that has no name and so outlives no process."""

    def __init__(self, name: str, folder: Path, route: Languages | None = None) -> None:
        self.name, self.route, self.count, self.report = name, route, 0, Report()
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`drain` closes it)

    def append(self, chunk: list[Pair]) -> None:
        pickle.dump(list(map(tuple, chunk)), self._file)  # plain tuples pickle faster than named ones
        self.count += len(chunk)

    def copy(self, name: str) -> "Spool":
        """The same pairs, with an empty report."""
        other = Spool(name, self._folder, self.route)
        self._file.seek(0)
        shutil.copyfileobj(self._file, other._file)
        other.count = self.count
        return other

    def drain(self) -> Iterator[Pair]:
        with self._file as file:
            file.seek(0)
            while file.peek(1):
                yield from map(Pair._make, pickle.load(file))

    def nothing_left(self) -> UserError:
        return UserError("\n  ".join([f"{self.name} has no pair to train on.", *self.report.lines()]))
