"""Two text files whose lines correspond."""

import itertools
from collections.abc import Iterator

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Options, Row
from keras_transformer.formats.files import InputFile, read_lines
from keras_transformer.formats.languages import known_tag, short_tags
from keras_transformer.formats.report import Report
from keras_transformer.progress import counted


class ParallelText:
    kind = "parallel text"

    def __init__(self, source: InputFile, target: InputFile, options: Options) -> None:
        self._files = source.unzipped(), target.unzipped()
        self._encoding = options.encoding
        self._aligned = False
        self.languages = options.languages or _named_languages(*self._files)

    def rows(self, report: Report) -> Iterator[Row]:
        self._check_alignment()
        source, target = (read_lines(file, self._encoding) for file in self._files)
        return zip(source, target, itertools.count(1))

    def _check_alignment(self) -> None:
        """Count before the first pair is given out, since any pair may be misaligned if the counts differ."""
        if self._aligned:
            return
        (sources, last_source), (targets, last_target) = map(self._count, self._files)
        # Editors leave blank lines at the end of one file and not the other.
        if max(last_source, last_target) > min(sources, targets):
            raise UserError(
                f"{self._files[0]} has {counted(sources, 'line')} but {self._files[1]} has {targets:,}. "
                "Line N of one must translate line N of the other: find the missing or extra lines."
            )
        self._aligned = True

    def _count(self, file: InputFile) -> tuple[int, int]:
        """The number of lines, and the number of the last that is not blank."""
        count = last = 0
        for count, line in enumerate(read_lines(file, self._encoding), 1):
            if line and not line.isspace():
                last = count
        return count, last


def _named_languages(source: InputFile, target: InputFile) -> tuple[str, str] | None:
    """The languages in names such as train.en and train.de.gz, or en.txt and de.txt."""
    first, second = (
        known_tag(file.plain_name.lower().removesuffix(".txt").rpartition(".")[2])
        for file in (source, target)
    )
    return short_tags(first, second) if first and second and first != second else None
