"""TSV and CSV."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Options, Row
from keras_transformer.formats.files import MAX_LINE, InputFile, read_lines, too_long
from keras_transformer.formats.report import Report
from keras_transformer.formats.table import (
    SAMPLE_ROWS,
    Record,
    find_header,
    find_layout,
    first_few,
    first_rows,
    is_filled,
    table_rows,
    usual_width,
)

_SEPARATORS = "\t;,"
_SAMPLE_LINES = 2000
_STRAY_CR = "\ud800"  # stands in for a CR inside a line, which `csv` would take for the end of a row


class DelimitedText:
    kind = "delimited text"

    def __init__(self, file: InputFile, options: Options) -> None:
        self._file, self._encoding = file, options.encoding
        separator = find_separator(file, options)
        if separator is None:
            raise UserError(
                f"{file} is not a corpus in one file: its lines have no tabs, commas or semicolons in step. "
                "Pass one language a file as --source F --target F, or a TSV, CSV, XLSX, JSON Lines, TMX, "
                "XLIFF or PO file."
            )
        self._separator = separator
        self._quoted = separator != "\t" or _tabs_are_quoted(file, options.encoding)
        sample = first_rows(self._records())
        self._layout = find_layout(str(file), sample, options)
        self.languages = self._layout.columns.languages

    def rows(self, report: Report) -> Iterator[Row]:
        return table_rows(self._records(), self._layout, report, delimited=True)

    def _records(self) -> Iterator[Record]:
        lines = read_lines(self._file, self._encoding)
        if self._quoted:
            return _parse(lines, self._separator, self._file)
        return ((number, line.split("\t")) for number, line in enumerate(lines, 1))


def find_separator(file: InputFile, options: Options) -> str | None:
    """The separator that gives a header, or else the steadiest number of cells. None for running text."""
    lines = first_few(read_lines(file, options.encoding), len, _SAMPLE_LINES)
    text = "\n".join(lines)
    scores = {}
    for separator in _SEPARATORS:
        sample = _sample(lines, separator)
        width = usual_width(sample)
        if not width:
            continue
        has_header = find_header(sample, options) is not None
        # A title has no separator, and the rows of a TSV need not be equally long.
        body = list(itertools.dropwhile(lambda record: len(record[1]) < 2, sample[:5])) + sample[5:]
        fitting = sum(len(cells) == width or (separator == "\t" and len(cells) > 1) for _, cells in body)
        steadiness = fitting / len(body)
        punctuation = separator != "\t" and 2 * text.count(f"{separator} ") > text.count(separator)
        if separator == "\t":
            plausible = 2 * sum(len(cells) > 1 for _, cells in sample) >= len(sample)
        else:
            steady = steadiness >= 0.9 and len(body) > len(sample) / 2
            signs = steady + _divides(sample) + (file.suffix in (".csv", ".tsv"))
            plausible = signs >= 2 and steadiness >= 0.5
        if has_header or plausible:
            rows = fitting / len(sample)
            scores[separator] = (has_header, round(rows - 0.2 * punctuation, 2))
    return max(scores, key=scores.__getitem__, default=None)


def _divides(sample: list[Record]) -> bool:
    """Whether the separators are more than the commas of sentences, which a space follows."""
    spaced = [cells[1].startswith(" ") for _, cells in sample if len(cells) > 1]
    return 2 * sum(spaced) < len(spaced)


def _sample(lines: list[str], separator: str) -> list[Record]:
    """The first rows if `separator` is the right one. A row that is no valid CSV is split plainly."""
    sample: list[Record] = []
    start = 0
    while start < len(lines) and len(sample) < SAMPLE_ROWS:
        cells, length = lines[start].split(separator), 1
        if '"' in lines[start]:
            reader = _reader(lines[start : start + 50], separator, skip_space=False)
            with suppress(csv.Error):
                cells, length = next(reader), reader.line_num
        if is_filled((start, cells)):
            sample.append((start + 1, cells))
        start += length
    return sample


def _reader(lines: Iterable[str], separator: str, *, skip_space: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    ended = (line.replace("\r", _STRAY_CR) + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, strict=True, skipinitialspace=skip_space)


def _parse(lines: Iterable[str], separator: str, file: InputFile) -> Iterator[Record]:
    reader = _reader(lines, separator, skip_space=True)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.replace(_STRAY_CR, "\r") for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(file, line, "quoted field") from None
        raise UserError(
            f"{file}, line {line}: a quote opens a field here but does not close it at the field's end. "
            'Put quotes around the whole field and double those inside it: "She said ""no""."'
        ) from None


def _tabs_are_quoted(file: InputFile, encoding: str | None) -> bool:
    """Whether a TSV's quotes are a spreadsheet's, or part of the text as in most corpora.

    They are a spreadsheet's only if all of them, in the whole file, are where a spreadsheet puts them.
    """
    first = enumerate(first_few(read_lines(file, encoding), len))
    width = usual_width([(number, line.split("\t")) for number, line in first])
    lines = read_lines(file, encoding)
    escaped = needless = bare_text = bare_comma = any_quote = False
    for line in lines:
        bare = line
        if '"' in line:
            any_quote = True
            record = _quoted_record(line, lines, width)
            if record is None:
                return False
            quoted, bare = record
            escaped = escaped or any(re.search('["\t\n\r]', cell) for cell in quoted)
            needless = needless or any("," not in cell for cell in quoted)
        bare_comma = bare_comma or "," in bare
        bare_text = bare_text or ("\t" in line and any(map(str.isalpha, bare)))
    # Excel also quotes every cell that has a comma, and other programs every cell of text.
    return any_quote and (escaped or not bare_text or not (needless or bare_comma))


def _quoted_record(line: str, lines: Iterator[str], width: int) -> tuple[list[str], str] | None:
    """The quoted cells of the row that starts at `line`, and the rest of it. None if badly quoted."""
    taken, size, open_quote = [line], len(line), line.count('"') % 2
    while open_quote:
        more = next(lines, None)
        if more is None or (size := size + len(more) + 1) > MAX_LINE:
            return None
        taken.append(more)
        open_quote ^= more.count('"') % 2
    if len(taken) > 1 and min(line.count("\t"), taken[-1].count("\t")) >= width - 1:
        return None  # whole rows, each with a lone quote
    cell = re.compile(r'(?<![^\t])"((?:[^"]++|"")*+)"(?![^\t])')
    text = "\n".join(taken)
    bare = cell.sub("", text)
    return None if '"' in bare else (cell.findall(text), bare)
