"""Many files as one corpus."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from keras_transformer.data.readers.report import (
    Approved,
    Holds,
    NoPairs,
    RawPair,
    Reader,
    Report,
    approved_pairs,
    holds,
)
from keras_transformer.errors import UserError
from keras_transformer.languages.tags import Languages

Item = TypeVar("Item")

# Shares of a corpus's bytes. Whole files are held out until they make up the first, and never more than the
# second. If each file is larger than that, the smallest is taken, unless it exceeds the third.
_ENOUGH, _AT_MOST, _ONE_AT_MOST = 0.025, 0.07, 0.21


class Part(NamedTuple):
    """One file of a collection, or the two that hold a text and its translation."""

    name: str  # its path inside the folder
    paths: tuple[Path, ...]
    open: Callable[[], Reader]
    is_reversed: bool = False


class Collection:
    """The pairs of its `parts`, in order. One damaged file among many is reported, and the rest are read."""

    def __init__(self, parts: Sequence[Part], languages: Languages | None, notes: Sequence[str] = ()) -> None:
        self.parts, self.languages, self._notes = parts, languages, notes
        # The names choose the files to hold out, so a run that resumes must find the same ones.
        names = "\n".join(part.name for part in parts).encode(errors="replace")
        self.kind = f"files {hashlib.sha256(names).hexdigest()[:16]}"

    def rows(self, report: Report) -> Iterator[RawPair]:
        return (row for _, rows in self.by_file(report) for row in rows)

    def by_file(self, report: Report) -> Iterator[tuple[Holds, Iterator[RawPair]]]:
        for part, reader in self._readers(report):
            rows = self._guarded(reader.rows, report)
            yield holds(reader), ((b, a, line) for a, b, line in rows) if part.is_reversed else rows

    def approved(self, report: Report) -> Iterator[Approved]:
        for part, reader in self._readers(report):
            for pair in self._guarded(partial(approved_pairs, reader), report):
                yield pair._replace(source=pair.target, target=pair.source) if part.is_reversed else pair

    def _readers(self, report: Report) -> Iterator[tuple[Part, Reader]]:
        for note in self._notes:
            report.note(note)
        for part in self.parts:
            report.file = part.name
            yield part, part.open()
        report.file = ""

    def _guarded(self, read: Callable[[Report], Iterable[Item]], report: Report) -> Iterator[Item]:
        try:
            yield from read(report)
        except UserError as error:
            if len(self.parts) == 1:
                raise
            if not isinstance(error, NoPairs):
                report.note(f"Passed over the rest of a file. {error}")

    def split(self) -> tuple["Collection", "Collection"] | None:
        """The files to train on, and a few to hold out whole. None if too much would be lost to training.

        Whole folders are preferred, since the files of one program or chapter resemble each other.
        """
        sizes = {part.name: part.paths[-1].stat().st_size for part in self.parts}
        total, held = sum(sizes.values()), list[str]()
        folders = defaultdict(list)
        for name in sizes:
            folders[str(PurePosixPath(name).parent)].append(name)
        for groups in folders, {name: [name] for name in sizes}:
            taken, held = 0, []
            for key in sorted(groups, key=lambda key: zlib.crc32(key.encode(errors="replace"))):
                size = sum(sizes[name] for name in groups[key])
                if taken < _ENOUGH * total and taken + size <= _AT_MOST * total:
                    taken, held = taken + size, held + groups[key]
            if taken >= _ENOUGH * total:
                break
        else:  # What fits is too little for a score.
            others = [name for name in sizes if name not in held]
            smallest = min(others, key=sizes.__getitem__)
            held += [smallest] if sizes[smallest] <= _ONE_AT_MOST * total else []
        if not held:
            return None
        return (
            Collection([part for part in self.parts if part.name not in held], self.languages, self._notes),
            Collection([part for part in self.parts if part.name in held], self.languages),
        )
